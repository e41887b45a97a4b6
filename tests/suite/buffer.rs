//! Reading the response within the attempt.

use crate::support::*;

fn buffered<S>(server: S) -> BufferResponse<S> {
    BufferResponseLayer::default().layer(server)
}

#[tokio::test(start_paused = true)]
async fn a_cut_or_stalled_body_is_a_failed_attempt() {
    let whole = status(200).body([data("wh"), data("o"), data("le"), Piece::Trailers(checksum())]);
    let server =
        mock([status(200).body([data("wh"), CUT]), status(200).body([data("wh"), STALL]), whole]);
    let tagged = tower::util::MapResponse::new(server.clone(), |mut response: Response<Body>| {
        response.extensions_mut().insert(7u8);
        response
    });
    let response = steady().layer(buffered(tagged)).send(get()).await.unwrap();
    assert_eq!((server.times(), response.extensions().get()), (vec![0, 300, 10_300], Some(&7u8)));
    assert_eq!(
        stats(&response).history()[0].error(),
        Some("the response body failed: connection reset")
    );
    assert_eq!(response.body().size_hint().exact(), None, "trailers need chunked framing");
    let expected = Read { bytes: b"whole".into(), trailers: Some(checksum()), clean_end: true };
    assert_eq!(Read::all(response.into_body()).await, expected);
}

#[tokio::test(start_paused = true)]
async fn a_post_whose_response_breaks_was_processed() {
    let server = mock([status(200).body([Piece::Fail(io::ErrorKind::ConnectionRefused)])]);
    let client = steady().unsafe_methods(UnsafeMethods::WhenUnprocessed).layer(buffered(server));
    assert_eq!(client.send(post()).await.unwrap_err().attempts(), 1);
}

#[tokio::test(start_paused = true)]
async fn past_the_limit_comes_a_quick_error_that_is_not_retried() {
    let half = data(vec![0; 8 << 20]);
    let response = buffered(mock([status(200).body([half.clone(), half.clone()])]))
        .oneshot(get())
        .await
        .unwrap();
    assert_eq!(response.into_body().into_bytes().len(), 16 << 20);
    let server = mock([status(200).body([half.clone(), half, data("x"), STALL])]);
    let error = steady().layer(buffered(server.clone())).send(get()).await.unwrap_err();
    assert_eq!(
        error.to_string(),
        "gave up after 1 attempt: the response body is over the buffer limit of 16777216 bytes"
    );

    let declared =
        service_fn(async |_| Ok::<_, BoxError>(Response::new(Claiming(play([STALL]), 11))));
    BufferResponseLayer::default().limit(10).layer(declared).oneshot(get()).await.unwrap_err();
    assert_eq!(server.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_policy_reads_the_body_and_the_caller_still_gets_it() {
    struct Quota(fn() -> Verdict);
    impl Policy for Quota {
        fn classify(&self, attempt: &Attempt<'_>) -> Verdict {
            match attempt.response().and_then(|response| response.body()) {
                Some(body) if body.ends_with(br#""quota_gone"}"#) => self.0(),
                _ => DefaultPolicy::new().classify(attempt),
            }
        }
    }
    const GONE: &str = r#"{"code":"quota_gone"}"#;
    let server =
        || buffered(mock([status(429).body([data("{}")]), status(429).body([data(GONE)])]));
    let response =
        RetryLayer::new(Quota(|| Verdict::Permanent)).layer(server()).send(get()).await.unwrap();
    assert_eq!((stats(&response).attempts(), text(response.into_body()).await.as_str()), (2, GONE));

    let error = RetryLayer::new(Quota(|| Verdict::Stop("pay up".into())))
        .layer(server())
        .send(get())
        .await
        .unwrap_err();
    assert_eq!(
        (error.reason(), error.source().unwrap().to_string()),
        (StopReason::Policy, "pay up".into())
    );
    assert_eq!(error.response().unwrap().body(), GONE);
}

#[tokio::test(start_paused = true)]
async fn tunnels_pass_through_unread() {
    for (method, code) in [(Method::GET, 101), (Method::CONNECT, 200)] {
        let server = mock([status(code).body([data("a"), Piece::Pause(secs(60)), data("b")])]);
        let response = buffered(server.clone())
            .oneshot(request(method, "a.test:1", Body::empty()))
            .await
            .unwrap();
        assert_eq!(server.elapsed(), Duration::ZERO);
        assert_eq!(Read::all(response.into_body()).await.bytes, b"ab");
    }
}

#[tokio::test]
async fn a_real_cut_is_retried_and_a_head_response_has_no_body_to_wait_for() {
    for version in BOTH {
        let cut =
            status(200).header("content-length", "4").body([data("ab"), Piece::Pause(ms(10)), CUT]);
        let huge = status(200).header("content-length", "999999999999");
        let server = mock([cut, status(200).body([data("abcd")]), huge]).serve();
        let client = quick().layer(buffered(client(version)));
        assert_eq!(client.send(server.get()).await.unwrap().into_body().into_bytes(), "abcd");
        assert!(
            client
                .send(server.request(Method::HEAD, Body::empty()))
                .await
                .unwrap()
                .body()
                .is_end_stream()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_head_of_a_failure_decides_whatever_becomes_of_its_body() {
    let slow = [data("no"), Piece::Pause(secs(60)), data("pe")];
    for (pieces, bytes, clean_end) in [
        (vec![data("no"), CUT], "no", false),
        (slow.into(), "nope", true),
        (vec![data("no"), data("t today")], "not today", true),
    ] {
        let server = mock([
            status(429).header("retry-after", "7").body([data("x"), CUT]),
            status(403).body(pieces),
        ]);
        let response = steady()
            .layer(BufferResponseLayer::default().limit(4).layer(server.clone()))
            .send(get())
            .await
            .unwrap();
        assert_eq!((response.status().as_u16(), server.times()), (403, vec![0, 7000]));
        assert_eq!(
            Read::all(response.into_body()).await,
            Read { bytes: bytes.into(), trailers: None, clean_end }
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_response_that_keeps_moving_is_not_cut_unless_a_timeout_is_set() {
    let trickle = |bytes| {
        status(200)
            .body(Vec::from_iter((0..100).flat_map(|_| [Piece::Pause(secs(9)), data(bytes)])))
    };
    let server = mock([trickle("x")]);
    steady().layer(buffered(server.clone())).send(get()).await.unwrap();
    assert_eq!(server.sent(), 1);
    assert!(
        steady()
            .attempt_timeout(secs(60))
            .layer(buffered(server))
            .send(get())
            .await
            .unwrap_err()
            .is_timeout()
    );
    assert!(
        steady().layer(buffered(mock([trickle("")]))).send(get()).await.unwrap_err().is_timeout()
    );
}

#[tokio::test(start_paused = true)]
async fn a_response_with_no_body_may_declare_any_length() {
    for (method, code) in [(Method::HEAD, 200), (Method::GET, 304)] {
        let server = service_fn(|_| async move {
            Response::builder().status(code).body(Claiming(play([]), 100 << 20))
        });
        let response = buffered(server).oneshot(request(method, "/", Body::empty())).await.unwrap();
        assert!(response.body().is_end_stream());
    }
}

#[tokio::test(start_paused = true)]
async fn a_failures_body_is_read_for_as_long_as_it_keeps_moving() {
    let slow = [data("a"), Piece::Pause(secs(4)), data("b"), Piece::Pause(secs(4)), data("c")];
    let response = buffered(mock([status(400).body(slow)])).oneshot(get()).await.unwrap();
    assert_eq!(response.into_body().into_bytes(), "abc");
}

#[tokio::test(start_paused = true)]
async fn a_body_of_very_many_frames_or_with_an_absurd_length_is_read() {
    let body = Claiming(play(vec![data("a"); 10_000]), 1 << 60);
    let body = Arc::new(Mutex::new(Some(body)));
    let server = service_fn(|_| {
        std::future::ready(Response::builder().body(body.lock().unwrap().take().unwrap()))
    });
    let read = BufferResponseLayer::default().limit(usize::MAX).layer(server).oneshot(get());
    let response = tokio::time::timeout(secs(1), read).await.unwrap().unwrap();
    assert_eq!(response.into_body().into_bytes().len(), 10_000);
}
