//! What a caller learns of a call.

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn giving_up_on_a_status_keeps_the_last_response() {
    let busy = status(503).header("retry-after", "1").body([data("try "), data("later")]);
    let error = mock([status(500), busy]).via(steady(), get()).await.unwrap_err();
    assert_eq!(error.to_string(), "gave up after 4 attempts: 503 Service Unavailable");
    let response = error.response().unwrap();
    assert_eq!(
        (&response.body()[..], &response.headers()["retry-after"]),
        (&b"try later"[..], &1.into())
    );
    assert!(!error.is_response_truncated() && !error.is_timeout() && error.source().is_none());
    assert_eq!(
        (error.reason(), error.retry_after()),
        (StopReason::RetriesExhausted, Some(secs(1)))
    );
    assert_eq!(size_of::<RetryError>(), size_of::<usize>());
    assert!(RetryError::find(&*BoxError::from(io::Error::other(error))).is_some());
}

#[tokio::test(start_paused = true)]
async fn the_last_response_outlives_a_later_timeout() {
    let server = mock([status(503).header("retry-after", "1").body([data("busy")]), hang()]);
    let error = server.via(steady(), get()).await.unwrap_err();
    assert!(error.is_timeout());
    assert_eq!(
        (&error.response().unwrap().body()[..], error.retry_after()),
        (&b"busy"[..], Some(secs(1)))
    );
}

#[tokio::test(start_paused = true)]
async fn the_kept_body_is_bounded_in_bytes_and_time() {
    let empty_frames = vec![data(""); 1000];
    for (pieces, kept, truncated, waited) in [
        (vec![data(pattern(65_536))], 65_536, false, 0),
        (vec![data(pattern(65_536)), data("x")], 65_536, true, 0),
        (vec![data(pattern(1 << 24)), STALL], 65_536, true, 0),
        (vec![data(pattern(5)), STALL], 5, true, 1),
        (vec![data(pattern(5)), CUT], 5, true, 0),
        (empty_frames, 0, false, 0),
    ] {
        let server = mock([status(503).body(pieces)]);
        let error = server.via(steady().retries(0), get()).await.unwrap_err();
        assert_eq!(error.response().unwrap().body(), &pattern(kept));
        assert_eq!((error.is_response_truncated(), server.elapsed()), (truncated, secs(waited)));
    }
    let server = mock([status(503).body([STALL])]);
    server.via(steady().deadline(ms(200)), get()).await.unwrap_err();
    assert_eq!(server.elapsed(), ms(200));
}

#[tokio::test(start_paused = true)]
async fn return_last_response_gives_it_whole_with_stats() {
    let server = mock([status(503).body([data(pattern(1 << 20))])]);
    let response = server.via(steady().return_last_response(), get()).await.unwrap();
    assert_eq!(
        (stats(&response).attempts(), stats(&response).reason()),
        (4, StopReason::RetriesExhausted)
    );
    assert_eq!(Read::all(response.into_body()).await.bytes, pattern(1 << 20));

    let error =
        mock([status(503), reset()]).via(steady().return_last_response(), get()).await.unwrap_err();
    assert_eq!(error.status(), Some(StatusCode::SERVICE_UNAVAILABLE));
}

#[tokio::test(start_paused = true)]
async fn stats_tell_each_attempt() {
    let server =
        mock([status(503).after(ms(20)), reset().after(ms(30)), status(200).after(ms(40))]);
    let response = server.via(steady(), get()).await.unwrap();
    let stats = stats(&response);
    assert_eq!((stats.attempts(), stats.elapsed(), stats.total_backoff()), (3, ms(990), ms(900)));
    assert_eq!((stats.last_status(), stats.reason()), (Some(StatusCode::OK), StopReason::Success));
    let history: Vec<_> =
        stats.history().iter().map(|a| (a.duration(), a.to_string(), a.delay())).collect();
    let expected = [
        (20, "503 Service Unavailable", Some(300)),
        (30, "connection reset", Some(600)),
        (40, "200 OK", None),
    ];
    assert_eq!(
        history,
        expected.map(|(took, what, delay)| (ms(took), what.to_owned(), delay.map(ms)))
    );
}

#[tokio::test(start_paused = true)]
async fn stats_on_a_first_try_are_opt_in() {
    for (code, reason) in
        [(200, StopReason::Success), (399, StopReason::Success), (400, StopReason::Permanent)]
    {
        let response = mock([status(code)]).via(steady().record_stats(), get()).await.unwrap();
        assert_eq!((stats(&response).attempts(), stats(&response).reason()), (1, reason));
        assert!(!stats(&response).earlier_attempt_may_have_applied());
    }
}

#[tokio::test(start_paused = true)]
async fn stats_say_whether_an_earlier_attempt_may_have_applied() {
    for (script, applied) in
        [(vec![refused()], false), (vec![reset()], true), (vec![hang(), refused()], true)]
    {
        let server = mock(script.into_iter().chain([status(412)]));
        let layer = steady().attempt_timeout(secs(10));
        let response = server.via(layer, put(Body::empty())).await.unwrap();
        assert_eq!(stats(&response).earlier_attempt_may_have_applied(), applied);
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_that_is_its_own_source_does_not_hang_the_call() {
    #[derive(Debug)]
    struct Cycle;
    impl std::fmt::Display for Cycle {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("again")
        }
    }
    impl Error for Cycle {
        fn source(&self) -> Option<&(dyn Error + 'static)> {
            Some(self)
        }
    }
    assert_eq!(mock([fail(|| Cycle.into())]).via(steady(), get()).await.unwrap_err().attempts(), 4);
}

#[tokio::test(start_paused = true)]
async fn timeouts_from_below_are_timeouts() {
    let below = [
        fail(|| io::Error::new(io::ErrorKind::TimedOut, "x").into()),
        fail(|| tower::timeout::error::Elapsed::new().into()),
    ];
    for step in below {
        let error = mock([step]).via(steady(), get()).await.unwrap_err();
        assert!(error.is_timeout());
        assert_eq!(error.to_string(), "gave up after 4 attempts: timed out");
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_stays_an_error_whatever_the_policy_says() {
    struct Optimist;
    impl Policy for Optimist {
        fn classify(&self, _: &Attempt<'_>) -> Verdict {
            Verdict::Success
        }
    }
    let error = mock([reset()]).via(RetryLayer::new(Optimist), get()).await.unwrap_err();
    assert_eq!((error.attempts(), error.reason()), (1, StopReason::Permanent));
}

#[tokio::test(start_paused = true)]
async fn the_hint_is_that_of_the_last_response() {
    let server = mock([status(429).header("retry-after", "1"), reset(), status(503)]);
    let error = server.via(steady().retries(2), get()).await.unwrap_err();
    let statuses: Vec<_> =
        error.stats().history().iter().map(|a| a.status().map(u16::from)).collect();
    assert_eq!((error.retry_after(), statuses), (None, vec![Some(429), None, Some(503)]));
}

#[tokio::test(start_paused = true)]
async fn a_status_is_no_error_in_the_history() {
    let error = mock([status(503), reset()]).via(steady().retries(1), get()).await.unwrap_err();
    let errors = Vec::from_iter(error.stats().history().iter().map(AttemptRecord::error));
    assert_eq!(errors, [None, Some("connection reset")]);
}

#[tokio::test(start_paused = true)]
async fn a_named_delay_is_waited_for_only_after_the_attempt_that_named_it() {
    let server = mock([status(503).header("retry-after", "5"), reset(), status(200)]);
    server.via(steady(), get()).await.unwrap();
    assert_eq!(server.times(), [0, 5000, 5600]);
}

#[tokio::test(start_paused = true)]
async fn a_response_that_was_held_for_the_caller_is_in_the_error_if_the_retry_gets_none() {
    let server = mock([status(503).body([data("busy")]), reset()]);
    let error = server.via(steady().retries(1).return_last_response(), get()).await.unwrap_err();
    assert_eq!(error.response().unwrap().body(), "busy");
}
