//! The layer as a reqwest middleware.

use reqwest::{multipart::Form, redirect};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Next};

use crate::support::*;

fn builder(redirects: redirect::Policy) -> ClientBuilder {
    ClientBuilder::new(reqwest::Client::builder().no_proxy().redirect(redirects).build().unwrap())
}

fn retrying(layer: RetryLayer) -> ClientWithMiddleware {
    builder(redirect::Policy::default()).with(layer).build()
}

#[tokio::test]
async fn every_kind_of_body_is_sent_again_unchanged() {
    let (script, client) =
        (mock((0..5).flat_map(|_| [status(503), status(200)])), retrying(quick()));
    let url = script.serve().url + "a%20b?q=1#fragment";
    let stream = || reqwest::Body::wrap(play([data("a"), Piece::Pause(ms(1)), data("b")]));
    let factory = BodyFactory::new(move || async move { Ok(stream()) });
    for request in [
        client.get(&url).bearer_auth("token"),
        client.put(&url).body(pattern(3 << 20)),
        client.put(&url).body(stream()),
        client.put(&url).multipart(Form::new().text("name", "value")),
        client.put(&url).body(factory.body().await.unwrap()).with_extension(factory),
    ] {
        let response = request.send().await.unwrap();
        assert_eq!(response.extensions().get::<RetryStats>().unwrap().attempts(), 2);
        let seen = script.seen.map(|seen| {
            (seen.head.uri.clone(), seen.head.headers.clone(), seen.body.bytes.clone())
        });
        let [.., first, second] = &seen[..] else { unreachable!() };
        assert!(
            first == second && first.0 == "/a%20b?q=1" && (seen.len() == 2) == first.2.is_empty()
        );
    }
}

#[tokio::test]
async fn a_307_keeps_its_body_and_the_final_url() {
    let moved = status(307).header("location", "/new");
    let script = mock([status(503), moved, status(200)]);
    let response = retrying(quick()).put(script.serve().url).json(&[1, 2]).send().await.unwrap();
    assert_eq!((response.status().as_u16(), response.url().path()), (200, "/new"));
    assert_eq!(script.seen.map(|seen| seen.body.bytes.clone()), [b"[1,2]"; 3]);
}

#[tokio::test]
async fn a_post_whose_redirect_is_refused_is_sent_once() {
    let (_port, closed) = closed_port();
    let layer = quick().unsafe_methods(UnsafeMethods::WhenUnprocessed);
    let script = mock([status(303).header("location", &closed)]);
    let error =
        retrying(layer.clone()).post(script.serve().url).body("order").send().await.unwrap_err();
    assert_eq!(
        (script.sent(), RetryError::find(&error).unwrap().reason()),
        (1, StopReason::UnsafeToRepeat)
    );

    let direct = builder(redirect::Policy::none()).with(layer.redirects_disabled()).build();
    let error = direct.post(closed).body("order").send().await.unwrap_err();
    assert_eq!(RetryError::find(&error).unwrap().attempts(), 4);
}

#[tokio::test]
async fn errors_hold_the_response_and_never_the_url() {
    let (_port, closed) = closed_port();
    let busy = mock([status(503).body([data("busy")])]).serve().url;
    let looping = mock([status(302).header("location", "/secret")]).serve().url;
    for (url, attempts) in
        [(closed.clone(), 4), (busy, 4), (looping, 1), (closed.replace("http", "ftp"), 1)]
    {
        let error = retrying(quick()).get(url + "secret?secret").send().await.unwrap_err();
        let ours = RetryError::find(&error).unwrap();
        assert_eq!(ours.attempts(), attempts, "{ours}");
        assert!(ours.response().is_none_or(|response| response.body() == "busy"));
        assert!(!format!("{error} {ours:?} {}", chain(ours)).contains("secret"));
    }
}

#[tokio::test]
async fn a_requests_own_timeout_and_options_apply_to_every_attempt() {
    let request = retrying(quick()).get(mock([hang()]).serve().url).timeout(ms(30));
    let error = request.with_extension(RetryOptions::new().retries(1)).send().await.unwrap_err();
    let error = RetryError::find(&error).unwrap();
    assert!(error.is_timeout() && error.attempts() == 2);

    let slow = mock([status(200).after(ms(100))]).serve().url;
    retrying(quick().attempt_timeout(ms(1))).get(slow).timeout(secs(30)).send().await.unwrap();

    let stalling = mock([status(503), status(200).body([STALL])]).serve().url;
    let response = retrying(quick()).get(stalling).timeout(ms(300)).send().await.unwrap();
    assert!(response.bytes().await.unwrap_err().is_timeout());
}

#[tokio::test]
async fn other_middleware_sees_each_attempt_and_keeps_its_extensions() {
    fn count<'a>(
        request: reqwest::Request,
        extensions: &'a mut http::Extensions,
        next: Next<'a>,
    ) -> futures_util::future::BoxFuture<'a, reqwest_middleware::Result<reqwest::Response>> {
        assert!(request.body().is_none());
        *extensions.get_or_insert_default::<u32>() += 1;
        next.run(request, extensions)
    }
    let client = builder(redirect::Policy::default())
        .with(quick())
        .with(quick().attempt_timeout(ms(200)))
        .with(count)
        .build();
    let request = client.get(mock([hang(), status(503)]).serve().url).build().unwrap();
    let mut extensions = http::Extensions::new();
    client.execute_with_extensions(request, &mut extensions).await.unwrap_err();
    assert_eq!(extensions.get(), Some(&4u32), "stacked layers do not multiply");
}

#[tokio::test]
async fn a_status_that_middleware_made_an_error_is_judged_as_a_status() {
    fn strict<'a>(
        request: reqwest::Request,
        extensions: &'a mut http::Extensions,
        next: Next<'a>,
    ) -> futures_util::future::BoxFuture<'a, reqwest_middleware::Result<reqwest::Response>> {
        Box::pin(async {
            next.run(request, extensions)
                .await?
                .error_for_status()
                .map_err(reqwest_middleware::Error::middleware)
        })
    }
    let client = builder(redirect::Policy::default()).with(quick()).with(strict).build();
    let error = client
        .get(mock([status(503), status(404)]).serve().url + "secret")
        .send()
        .await
        .unwrap_err();
    assert_eq!(error.to_string(), "gave up after 2 attempts: 404 Not Found");
    assert!(!chain(&error).contains("secret"));
}
