//! Which outcomes and which requests are retried.

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn only_transient_statuses_are_retried() {
    for code in 100..=999 {
        let server = mock([status(code), status(200)]);
        let response = server.via(steady(), get()).await.unwrap();
        let transient = [408, 429].contains(&code) || code / 100 == 5 && code != 501;
        assert_eq!(response.status(), if transient { 200 } else { code });
        assert_eq!(response.extensions().get::<RetryStats>().is_some(), transient, "{code}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_list_replaces_the_statuses_but_not_the_errors() {
    let layer = RetryLayer::new(DefaultPolicy::new().statuses([StatusCode::CONFLICT]));
    let server = mock([status(409), reset(), status(503)]);
    assert_eq!(server.via(layer, get()).await.unwrap().status(), 503);
    assert_eq!(server.sent(), 3);
}

#[tokio::test(start_paused = true)]
async fn retry_if_replaces_the_verdict_and_keeps_the_hint_and_the_safety_check() {
    let layer = steady().retry_if(|attempt| attempt.status().is_some_and(|status| status == 403));
    let server = mock([status(403).header("retry-after", "2"), status(503)]);
    assert_eq!(server.via(layer.clone(), get()).await.unwrap().status(), 503);
    assert_eq!(server.times(), [0, 2000]);
    assert_eq!(mock([status(403), status(200)]).via(layer, post()).await.unwrap().status(), 403);
}

#[tokio::test(start_paused = true)]
async fn only_idempotent_methods_are_retried_by_default() {
    for name in [
        "GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY", "POST", "PATCH", "CONNECT",
        "LOCK",
    ] {
        let repeated = !["POST", "PATCH", "CONNECT", "LOCK"].contains(&name);
        let copied = repeated && !["PUT", "DELETE"].contains(&name);
        for (fault, repeated) in [(status(503), repeated), (refused(), repeated), (hang(), copied)]
        {
            let server = mock([fault, status(200)]);
            _ = server.via(steady(), request(name.parse().unwrap(), "/", Body::empty())).await;
            assert_eq!(server.sent(), if repeated { 2 } else { 1 }, "{name}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_post_gets_its_response_untouched_or_an_error_that_says_why() {
    let response = mock([status(503).body([data("busy")])]).via(steady(), post()).await.unwrap();
    assert!(response.extensions().is_empty());
    assert_eq!(text(response.into_body()).await, "busy");
    assert_eq!(
        mock([reset()]).via(steady(), post()).await.unwrap_err().reason(),
        StopReason::UnsafeToRepeat
    );
}

#[tokio::test(start_paused = true)]
async fn each_unsafe_mode_adds_to_the_one_before() {
    use UnsafeMethods::*;
    let cases = [(refused(), None), (reset(), Some("k")), (reset(), Some("")), (status(503), None)];
    for (mode, expected) in [
        (Never, [1, 1, 1, 1]),
        (WhenUnprocessed, [2, 1, 1, 1]),
        (WithIdempotencyKey, [2, 2, 1, 1]),
        (Always, [2, 2, 2, 2]),
    ] {
        for ((fault, key), expected) in cases.clone().into_iter().zip(expected) {
            let server = mock([fault, status(200)]);
            let request = key.map_or_else(post, |key| with_header(post(), "idempotency-key", key));
            _ = server.via(steady().unsafe_methods(mode), request).await;
            assert_eq!(server.sent(), expected, "{mode:?} {key:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_generated_key_is_one_per_call_and_never_replaces_the_callers() {
    let (server, layer) = (mock([status(503)]), steady().retries(1).generate_idempotency_keys());
    for request in [post(), post(), with_header(post(), "idempotency-key", "mine"), get()] {
        server.via(layer.clone(), request).await.unwrap_err();
    }
    let keys = server.headers("idempotency-key");
    assert!(keys[0] == keys[1] && keys[2] == keys[3] && keys[0] != keys[2], "{keys:?}");
    assert_eq!(keys[0].split('-').map(str::len).collect::<Vec<_>>(), [8, 4, 4, 4, 12]);
    assert_eq!(keys[4..], ["mine", "mine", "", ""]);
}

#[tokio::test(start_paused = true)]
async fn a_request_can_be_marked_safe_or_unsafe() {
    let marked = |safe| RetryOptions::new().safe_to_repeat(safe);
    let server = mock([status(503)]);
    server.via(steady(), with(post(), marked(true).retries(1))).await.unwrap_err();
    assert_eq!(server.sent(), 2);
    let server = mock([refused()]);
    server
        .via(steady().unsafe_methods(UnsafeMethods::Always), with(get(), marked(false)))
        .await
        .unwrap_err();
    assert_eq!(server.sent(), 1);
}

#[tokio::test(start_paused = true)]
async fn stacked_layers_do_not_multiply() {
    let server = mock([status(503)]);
    let error = steady().layer(steady().layer(server.clone())).send(get()).await.unwrap_err();
    assert_eq!((server.sent(), error.attempts(), error.reason()), (4, 1, StopReason::Permanent));
}

#[tokio::test(start_paused = true)]
async fn a_short_policy_handles_github() {
    struct Custom;
    impl Policy for Custom {
        fn classify(&self, attempt: &Attempt<'_>) -> Verdict {
            match (attempt.status(), attempt.retry_after()) {
                (Some(StatusCode::FORBIDDEN), delay @ Some(_)) => {
                    Verdict::Transient { delay, unprocessed: true }
                }
                _ => DefaultPolicy::new().classify(attempt),
            }
        }
    }
    let server = mock([
        status(403).header("retry-after", "2"),
        status(503).header("x-should-retry", "false"),
    ]);
    let response = server.via(RetryLayer::new(Custom).jitter(Jitter::None), get()).await.unwrap();
    assert_eq!(
        (response.status().as_u16(), stats(&response).reason()),
        (503, StopReason::Permanent)
    );
    assert_eq!(server.times(), [0, 2000]);
}

#[tokio::test(start_paused = true)]
async fn a_policy_picks_the_backoff_refuses_a_body_and_need_not_be_send() {
    struct Custom(std::rc::Rc<Duration>);
    impl Policy for Custom {
        fn backoff(&self, attempt: &Attempt<'_>, _: Duration) -> Duration {
            *self.0 * attempt.number()
        }
        fn clone_body<B: Replayable>(&self, request: &RequestHead, body: &B) -> Option<Replay<B>> {
            (request.method() != Method::PUT).then(|| body.replay())
        }
    }
    let (server, layer) = (mock([status(503)]), RetryLayer::new(Custom(secs(1).into())));
    server.via(layer.clone(), get()).await.unwrap_err();
    assert_eq!(server.times(), [0, 1000, 3000, 6000]);
    let error = server.via(layer, put(Body::from("x"))).await.unwrap_err();
    assert_eq!((error.attempts(), error.reason()), (1, StopReason::BodyNotReplayable));
}

#[tokio::test(start_paused = true)]
async fn every_attempt_has_the_same_head() {
    let uris = [
        "https://me:pw@A.test:8443/p/%20?q=1&r",
        "http://a.test",
        "http://a.test?q",
        "/only?path",
        "//two",
        "*",
        "/",
        "a.test:443",
        "://empty.scheme",
        "ws://[::1]/é",
    ];
    // Around the size at which a head is no longer packed, and far above it.
    for (uri, filler) in
        uris.iter().flat_map(|uri| [0, 3900, 3990, 4096, 1 << 20].map(|filler| (uri, filler)))
    {
        let mut secret = http::HeaderValue::from_bytes(b"caf\xe9\t!").unwrap();
        secret.set_sensitive(true);
        let request = Request::put(*uri).version(http::Version::HTTP_2).extension(7u8);
        let request = request
            .header("x-b", "1")
            .header("authorization", secret)
            .header("x-b", "")
            .header("x-a", "x".repeat(filler));
        let server = mock([status(503), status(200)]);
        server.via(steady(), request.body(Full::from("hello")).unwrap()).await.unwrap();
        let seen = server.seen.map(|Seen { head, body, .. }| {
            let headers: Vec<_> = head
                .headers
                .iter()
                .map(|(n, v)| (n.clone(), v.clone(), v.is_sensitive()))
                .collect();
            let line = format!(
                "{} {} {:?} {:?}",
                head.method,
                head.uri,
                head.version,
                head.extensions.get::<u8>()
            );
            (line, head.uri.clone(), headers, body.bytes.clone())
        });
        assert!(seen[0] == seen[1], "{uri} with {filler}");
    }
}

#[tokio::test(start_paused = true)]
async fn x_should_retry_overrides_the_status_but_not_safety_or_limits() {
    let advice = |code, value| status(code).header("x-should-retry", value);
    for (step, request, sent) in [
        (advice(409, "True"), get(), 4),
        (advice(429, "false"), get(), 1),
        (advice(503, "maybe"), get(), 4),
        (advice(200, "true"), get(), 1),
        (advice(503, "true"), post(), 1),
    ] {
        let server = mock([step]);
        _ = server.via(steady(), request).await;
        assert_eq!(server.sent(), sent);
    }
}

#[tokio::test(start_paused = true)]
async fn only_when_refused_takes_a_refusal_as_proof() {
    use UnsafeMethods::*;
    let steps = [
        refused(),
        status(429),
        status(529).header("x-should-retry", "true"),
        status(503),
        reset(),
    ];
    for (mode, expected) in [
        (WhenRefused, [2, 2, 2, 1, 1]),
        (WhenUnprocessed, [2, 1, 1, 1, 1]),
        (WithIdempotencyKey, [2, 1, 1, 1, 1]),
    ] {
        for (step, expected) in steps.clone().into_iter().zip(expected) {
            let server = mock([step, status(200)]);
            _ = server.via(steady().unsafe_methods(mode), post()).await;
            assert_eq!(server.sent(), expected, "{mode:?}");
        }
    }
}

#[test]
fn a_policy_can_be_tested_with_no_runtime() {
    let head = RequestHead::from(&get());
    let response = Response::builder().status(429).header("retry-after", "7").body(()).unwrap();
    let attempt = Attempt::from_response(&head, &response).with_number(3);
    assert!(
        matches!(Verdict::transient(&attempt), Verdict::Transient { delay, unprocessed: false } if delay == Some(secs(7)))
    );
    assert_eq!((attempt.number(), attempt.sent_to(), attempt.time_left()), (3, head.uri(), None));
    let error = io::Error::from(io::ErrorKind::ConnectionRefused);
    let verdict = DefaultPolicy::new().classify(&Attempt::from_error(&head, &error));
    assert!(matches!(verdict, Verdict::Transient { delay: None, unprocessed: true }));
}

#[tokio::test(start_paused = true)]
async fn stripes_advice_is_obeyed() {
    for (code, advice, sent) in [(409, "true", 2), (500, "false", 1)] {
        let server = mock([status(code).header("stripe-should-retry", advice), status(200)]);
        server.via(steady(), get()).await.unwrap();
        assert_eq!(server.sent(), sent);
    }
}

#[tokio::test(start_paused = true)]
async fn a_list_of_statuses_may_hold_a_success() {
    let server = mock([status(202), status(200)]);
    let polling = RetryLayer::new(DefaultPolicy::new().statuses([StatusCode::ACCEPTED]));
    assert_eq!(server.via(polling, get()).await.unwrap().status(), 200);
}
