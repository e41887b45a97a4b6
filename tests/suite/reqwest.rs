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

fn plain() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

#[tokio::test]
async fn a_requests_own_extensions_are_obeyed_and_survive() {
    fn keeps<'a>(
        request: reqwest::Request,
        extensions: &'a mut http::Extensions,
        next: Next<'a>,
    ) -> futures_util::future::BoxFuture<'a, reqwest_middleware::Result<reqwest::Response>> {
        let request = Request::<reqwest::Body>::try_from(request).unwrap();
        assert_eq!(request.extensions().get(), Some(&7u8));
        assert_eq!(request.extensions().get::<ResendCount>(), extensions.get());
        next.run(request.try_into().unwrap(), extensions)
    }
    let client = builder(redirect::Policy::default()).with(quick()).with(keeps).build();
    for (safe, sent) in [(false, 1), (true, 4)] {
        let script = mock([status(503)]);
        let request = with(
            with(script.serve().request(Method::PUT, "value"), 7u8),
            RetryOptions::new().safe_to_repeat(safe),
        );
        let mut shared = http::Extensions::new();
        shared.insert(RetryOptions::new().safe_to_repeat(true));
        _ = client.execute_with_extensions(request.try_into().unwrap(), &mut shared).await;
        assert_eq!(script.sent(), sent);
    }
}

fn cut_json() -> Step {
    status(200).header("content-length", "5").body([data("[1,"), Piece::Pause(ms(10)), CUT])
}

#[tokio::test]
async fn a_body_that_is_cut_below_the_layer_is_retried_and_bad_json_is_not() {
    fn parses<'a>(
        request: reqwest::Request,
        extensions: &'a mut http::Extensions,
        next: Next<'a>,
    ) -> futures_util::future::BoxFuture<'a, reqwest_middleware::Result<reqwest::Response>> {
        Box::pin(async {
            let numbers: Vec<u8> = next.run(request, extensions).await?.json().await?;
            Ok(Response::new(numbers).into())
        })
    }
    let client = builder(redirect::Policy::default()).with(quick()).with(parses).build();
    let script = mock([cut_json(), status(200).body([data("not json")])]);
    let error = client.get(script.serve().url).send().await.unwrap_err();
    assert_eq!(
        error.to_string(),
        "gave up after 2 attempts: the response body could not be decoded"
    );
}

#[tokio::test]
async fn a_refusal_is_no_proof_after_a_redirect() {
    let client = retrying(quick().unsafe_methods(UnsafeMethods::WhenRefused));
    for (first, posts) in [(status(429), 3), (status(303).header("location", "/receipt"), 1)] {
        let script = mock([first, status(429), status(200)]);
        client.post(script.serve().url + "order?n=1#top").body("order").send().await.unwrap();
        assert_eq!(
            script.seen.take().iter().filter(|seen| seen.head.method == Method::POST).count(),
            posts
        );
    }
}

/// Sends a request through one of the two forms of a stack.
type Sender = tower::util::BoxCloneSyncService<reqwest::Request, reqwest::Response, BoxError>;

/// Retrying, hedging and buffering: as middleware, and around the plain client.
fn api_stacks(retry: RetryLayer) -> [Sender; 2] {
    let (hedge, buffer) = (
        || HedgeLayer::default().fixed_delay(ms(200)).max_extra_load(1.0),
        BufferResponseLayer::default(),
    );
    [
        Sender::new(
            ClientBuilder::new(plain())
                .with(retry.clone())
                .with(hedge())
                .with(buffer)
                .build()
                .map_err(Into::into),
        ),
        Sender::new(retry.layer(hedge().layer(buffer.layer(plain()))).map_err(Into::into)),
    ]
}

#[tokio::test]
async fn hedging_and_buffering_work_and_the_response_keeps_what_reqwest_knows() {
    let retry = quick().retry_if(|attempt| {
        attempt.response().is_none_or(|response| response.body().unwrap() == "busy")
    });
    for stack in api_stacks(retry) {
        let moved = status(307).header("location", "/new");
        let script = mock([
            cut_json(),
            status(200).body([data("busy")]),
            hang(),
            moved,
            status(200).body([data("[1,"), data("2]")]),
        ]);
        let url = script.serve().url;
        let response = stack.oneshot(plain().get(&url).build().unwrap()).await.unwrap();
        assert_eq!(
            (response.url().path(), response.content_length(), response.version()),
            ("/new", Some(5), http::Version::HTTP_11)
        );
        assert_eq!(format!("http://{}/", response.remote_addr().unwrap()), url);
        assert_eq!(response.extensions().get(), Some(&Hedged::HedgeWon));
        assert_eq!(response.extensions().get::<RetryStats>().unwrap().attempts(), 3);
        assert_eq!(response.json::<Vec<u8>>().await.unwrap(), [1, 2]);
    }
}

#[tokio::test]
async fn an_upgrade_works_through_every_layer() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    for stack in api_stacks(quick()) {
        let request = plain()
            .get(crate::sockets::plus_one().url)
            .header("upgrade", "plus-one")
            .build()
            .unwrap();
        let mut io = ResumeLayer::default()
            .layer(stack)
            .oneshot(request)
            .await
            .unwrap()
            .upgrade()
            .await
            .unwrap();
        io.write_u8(6).await.unwrap();
        assert_eq!(io.read_u8().await.unwrap(), 7);
    }
}

#[tokio::test]
async fn without_a_retry_layer_an_error_is_still_reqwests_own() {
    let (_port, closed) = closed_port();
    let client = ClientBuilder::new(plain())
        .with_init(ResumeLayer::default())
        .with(HedgeLayer::default())
        .with(BufferResponseLayer::default())
        .build();
    assert!(client.get(closed).send().await.unwrap_err().is_connect());
    assert!(client.get("no url").send().await.unwrap_err().is_builder());
}

#[tokio::test]
async fn downloads_are_resumed_and_prepared() {
    let (file, signatures) = (pattern(500_000), Log::new());
    let log = signatures.clone();
    let server = serve(move |_, request| {
        log.push(request.headers().contains_key("signature"));
        crate::resume::ranged(&file, request.headers(), 200_000, |_| 500_000)
            .header("etag", "\"1\"")
            .run()
    });
    let retry = quick().prepare_retry(|mut head, _| async {
        head.headers.insert("signature", 1.into());
        Ok(head)
    });
    let url = server.url + "file?q";
    let client =
        ClientBuilder::new(plain()).with_init(ResumeLayer::default()).with(retry.clone()).build();
    let around_client = ResumeLayer::default().layer(retry.layer(plain()));
    for through_middleware in [true, false] {
        let response = match through_middleware {
            true => client.get(&url).send().await.unwrap(),
            false => {
                around_client.clone().oneshot(plain().get(&url).build().unwrap()).await.unwrap()
            }
        };
        assert_eq!((response.url().as_str(), response.content_length()), (&url[..], Some(500_000)));
        assert!(
            response.remote_addr().is_some() && response.bytes().await.unwrap() == pattern(500_000)
        );
        assert_eq!(signatures.take()[..3], [false, true, true]);
    }
    let held = ResumeFrom::new(450_000, "\"1\"".parse().unwrap());
    let response = client.get(&url).with_extension(held).send().await.unwrap();
    assert!(
        response.status() == 206 && response.bytes().await.unwrap() == pattern(500_000)[450_000..]
    );
}

#[tokio::test]
async fn a_body_that_reqwest_has_decoded_is_never_joined_to_raw_bytes() {
    // A gzip member with one stored block.
    let header: &[u8] = &[0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 3, 1, 0x10, 0x27, 0xef, 0xd8];
    let zipped = Bytes::from([header, &pattern(10_000), &[0; 8]].concat());
    let server = serve(move |n, request| {
        let step = crate::resume::ranged(
            &zipped,
            request.headers(),
            if n == 0 { 5000 } else { usize::MAX },
            |_| zipped.len(),
        );
        // A 206 may leave the coding out, and then reqwest does not decode it.
        if n == 0 { step.header("content-encoding", "gzip") } else { step }
            .header("etag", "\"1\"")
            .run()
    });
    let client = ClientBuilder::new(plain()).with_init(ResumeLayer::default()).build();
    let error = client.get(server.url).send().await.unwrap().bytes().await.unwrap_err();
    assert!(chain(&error).contains("perhaps because they were decompressed"), "{}", chain(&error));
}

#[tokio::test]
async fn the_plain_client_fails_over_and_is_throttled() {
    let ((_port, dead), script) =
        (closed_port(), mock([status(200).header("ratelimit", "a;r=0;t=9000")]));
    let group = Endpoints::in_order([&dead, &script.serve().url]).unwrap();
    let client = quick().endpoints(group).throttle().layer(plain());
    let request = || plain().get(format!("{dead}p?q")).build().unwrap();
    let response = client.execute(request()).await.unwrap();
    assert!(
        !response.url().as_str().starts_with(&dead) && response.url().as_str().ends_with("/p?q")
    );
    client.execute(request()).await.unwrap_err();
    assert_eq!(script.sent(), 1, "its quota is spent");
}

#[tokio::test]
async fn a_member_may_spell_out_its_default_port() {
    let hosts = crate::endpoints::Hosts::new([('a', status(429))]);
    let proxy = hosts.clone();
    let proxy = serve(move |_, request| proxy.service().oneshot(request.map(Body::new)));
    let client = reqwest::Client::builder().proxy(reqwest::Proxy::http(&proxy.url).unwrap());
    let group = Endpoints::in_order(["http://a.test:80", "http://b.test:80"]).unwrap();
    let layer = quick().endpoints(group).unsafe_methods(UnsafeMethods::WhenRefused);
    let client = ClientBuilder::new(client.build().unwrap()).with(layer).build();
    assert_eq!(client.post("http://a.test/").send().await.unwrap().status(), 200);
    assert_eq!(hosts.asked(), "ab");
}

#[tokio::test]
async fn a_stored_gzip_file_that_is_cut_fails_at_once_with_the_cause() {
    let header: &[u8] = &[0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 3, 1, 0x10, 0x27, 0xef, 0xd8];
    let (zipped, requests) =
        (Bytes::from([header, &pattern(10_000), &[0; 8]].concat()), Log::new());
    let log = requests.clone();
    let server = serve(move |n, request| {
        log.push(());
        let cut_at = if n == 0 { 5000 } else { usize::MAX };
        let step = crate::resume::ranged(&zipped, request.headers(), cut_at, |_| zipped.len());
        step.header("content-encoding", "gzip").header("etag", "\"1\"").run()
    });
    let client = ClientBuilder::new(plain()).with_init(ResumeLayer::default()).build();
    let error = client.get(server.url).send().await.unwrap().bytes().await.unwrap_err();
    assert!(chain(&error).contains("decompresses") && requests.len() == 2, "{}", chain(&error));
}

#[tokio::test]
async fn with_reqwests_own_retry_off_each_attempt_is_one_stream() {
    let streams = Log::new();
    let log = streams.clone();
    let server = accept(move |_, stream| {
        let log = log.clone();
        async move {
            let mut connection = h2::server::handshake(stream).await.unwrap();
            while let Some(Ok((_, mut respond))) = connection.accept().await {
                log.push(());
                respond.send_reset(h2::Reason::REFUSED_STREAM);
            }
        }
    });
    let client = reqwest::Client::builder()
        .no_proxy()
        .http2_prior_knowledge()
        .retry(reqwest::retry::never())
        .build()
        .unwrap();
    let error = quick()
        .layer(client.clone())
        .execute(client.get(server.url).build().unwrap())
        .await
        .unwrap_err();
    assert_eq!((error.attempts(), streams.len()), (4, 4));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_the_throttle_holds_back_gives_up_its_permit() {
    let server = mock([status(429).header("retry-after", "5"), status(200)]);
    let inner = service_fn(move |_: reqwest::Request| {
        let response = server.clone().oneshot(get());
        async { Ok::<reqwest::Response, BoxError>(response.await?.map(|_| "").into()) }
    });
    let limited = ServiceBuilder::new().concurrency_limit(1).service(inner);
    let client = steady().retries(0).throttle().layer(limited);
    let call = |url: &str| {
        client.clone().oneshot(reqwest::Request::new(Method::GET, url.parse().unwrap()))
    };
    call("http://a.test").await.unwrap_err();
    let (started, held) = (Instant::now(), tokio::spawn(call("http://a.test")));
    sleep(secs(1)).await;
    call("http://b.test").await.unwrap();
    assert_eq!(started.elapsed(), secs(1));
    held.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_download_whose_redirect_changes_is_not_joined() {
    let server = serve(|n, request| match request.uri().path() {
        "/" => status(302).header("location", &format!("/v{n}.img")).run(),
        _ => crate::resume::ranged(&pattern(900), request.headers(), 500, |_| 900)
            .header("etag", "\"1\"")
            .run(),
    });
    let client = ClientBuilder::new(plain()).with_init(ResumeLayer::default()).build();
    let error = client.get(server.url).send().await.unwrap().bytes().await.unwrap_err();
    assert!(chain(&error).contains("another file"), "{}", chain(&error));
}

#[tokio::test]
async fn a_refusal_by_a_redirects_target_does_not_pause_the_first_host() {
    let target = mock([status(429).header("retry-after", "3000")]).serve();
    let first = mock([status(302).header("location", &target.url), status(200)]).serve();
    let layer = quick().throttle().deadline(secs(20));
    let client = retrying(layer.clone());
    client.get(&first.url).send().await.unwrap_err();
    assert_eq!(client.get(&first.url).send().await.unwrap().status(), 200);
    assert!(layer.hosts().iter().all(|host| host.paused_for.is_none()));
}

#[tokio::test]
async fn a_download_keeps_the_options_that_were_set_before_its_initialiser() {
    let script = mock([status(503)]);
    let client = builder(redirect::Policy::none())
        .with_init(reqwest_middleware::Extension(RetryOptions::new().retries(1)))
        .with_init(ResumeLayer::default())
        .with(quick())
        .build();
    client.get(script.serve().url).send().await.unwrap_err();
    assert_eq!(script.sent(), 2);
}
