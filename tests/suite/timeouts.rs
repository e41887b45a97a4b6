//! The attempt timeout, the deadline and cancellation.

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_hung_attempt_is_dropped_and_the_next_gets_a_whole_timeout() {
    let server = mock([hang(), status(200).after(ms(900))]);
    server.via(steady().attempt_timeout(secs(1)), get()).await.unwrap();
    assert_eq!((server.times(), server.seen.map(|seen| seen.overlap)), (vec![0, 1300], vec![0, 0]));
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_cannot_be_copied_runs_on_alone() {
    let once = || with(get(), RetryOptions::new().safe_to_repeat(false));
    let too_long = || query(streamed([data("ab"), data("cd")]));
    for (layer, request, seconds) in [
        (steady(), post(), 600),
        (steady(), put(Body::empty()), 600),
        (steady().unsafe_methods(UnsafeMethods::Always), post(), 600),
        (steady(), once(), 600),
        (steady(), with_header(get(), "upgrade", "websocket"), 600),
        (steady().attempt_timeout(None), get(), 120),
        (steady().retries(0).deadline(None), get(), 120),
        (steady().replay_limit(3), too_long(), 120),
        (steady().retry_if(|attempt| !attempt.is_timeout()), get(), 120),
        (steady().deadline(secs(3600)), post(), 3600),
    ] {
        let server = mock([hang()]);
        let error = server.via(layer, request).await.unwrap_err();
        assert_eq!((server.sent(), server.elapsed(), error.is_timeout()), (1, secs(seconds), true));
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_in_memory_gets_a_second_for_each_32_kib() {
    let server = mock([hang()]);
    server.via(steady().retries(1), query(Full::new(pattern(100 << 15)))).await.unwrap_err();
    assert_eq!((server.times(), server.elapsed()), (vec![0, 110_000], secs(220)));
}

#[tokio::test(start_paused = true)]
async fn a_crowd_of_long_polls_is_mostly_left_to_finish() {
    let server = mock([status(200).after(secs(30))]);
    let client = steady().layer(server.clone());
    let results = futures_util::future::join_all((0..100).map(|_| client.send(get()))).await;
    assert!(results.iter().all(Result::is_ok) && server.sent() < 130, "{}", server.sent());
}

#[tokio::test(start_paused = true)]
async fn the_clock_starts_at_the_first_poll() {
    let mut client = steady().deadline(secs(2)).layer(mock([status(200).after(secs(1))]));
    let future = tower::Service::call(&mut client, get());
    sleep(secs(11)).await;
    future.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_deadline_cuts_an_attempt_short() {
    let server = mock([status(503), hang()]);
    let error = server.via(steady().deadline(secs(2)), get()).await.unwrap_err();
    assert_eq!(
        (server.elapsed(), error.reason(), error.is_timeout()),
        (secs(2), StopReason::Deadline, true)
    );
    assert_eq!(error.stats().history()[1].error(), Some("timed out after 2s (set by `deadline`)"));
    assert_eq!(error.status(), Some(StatusCode::SERVICE_UNAVAILABLE));
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_would_reach_the_deadline_is_not_started() {
    let server = mock([status(503)]);
    let error = server.via(steady().deadline(ms(900)), get()).await.unwrap_err();
    assert_eq!(
        (server.elapsed(), error.attempts(), error.reason()),
        (ms(300), 2, StopReason::Deadline)
    );
}

#[tokio::test(start_paused = true)]
async fn the_default_deadline_follows_the_other_settings() {
    let slow = RetryOptions::new().attempt_timeout(secs(600)).retries(5);
    let error = mock([hang()]).via(steady(), with(get(), slow)).await.unwrap_err();
    assert_eq!((error.attempts(), error.stats().history()[5].duration()), (6, secs(600)));
}

#[tokio::test(start_paused = true)]
async fn a_request_can_lift_or_tighten_the_limits() {
    let server = mock([status(200).after(secs(86400))]);
    let unlimited = RetryOptions::new().attempt_timeout(None).deadline(None);
    assert!(server.via(steady().deadline(secs(1)), with(get(), unlimited)).await.is_ok());
    let error =
        server.via(steady(), with(get(), RetryOptions::new().deadline(ms(50)))).await.unwrap_err();
    assert_eq!(error.stats().elapsed(), ms(50));
}

#[tokio::test(start_paused = true)]
async fn the_timeouts_end_at_the_response_head() {
    let server = mock([status(200).body([Piece::Pause(secs(3600)), data("late")])]);
    assert_eq!(text(server.via(steady(), get()).await.unwrap().into_body()).await, "late");
}

#[tokio::test(start_paused = true)]
async fn the_deadline_covers_the_hook() {
    let layer = steady().deadline(secs(5)).prepare_retry(|_, _| std::future::pending());
    let error = mock([status(503)]).via(layer, get()).await.unwrap_err();
    assert_eq!(
        (error.stats().elapsed(), error.reason(), error.is_timeout()),
        (secs(5), StopReason::Deadline, true)
    );
}

#[tokio::test(start_paused = true)]
async fn dropping_the_future_ends_the_call() {
    for step in [hang(), status(503)] {
        let server = mock([step]);
        let layer = steady().on_give_up(|_, _| panic!("a cancelled call does not give up"));
        tokio::time::timeout(ms(100), server.via(layer, get())).await.unwrap_err();
        sleep(secs(600)).await;
        assert_eq!((server.sent(), server.running()), (1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_zero_backoff_lets_other_tasks_run_and_the_deadline_fire() {
    let server = mock([refused()]);
    let other = tokio::spawn({
        let server = server.clone();
        async move { server.sent() }
    });
    let layer = steady().base_delay(Duration::ZERO).retries(u32::MAX).deadline(ms(20));
    assert_eq!(server.via(layer, get()).await.unwrap_err().reason(), StopReason::Deadline);
    assert!(other.await.unwrap() <= 2 && server.sent() > 1000);
}

#[tokio::test(start_paused = true)]
async fn an_inner_future_that_spends_the_coop_budget_still_times_out() {
    let greedy = service_fn(async |_: Request<Body>| -> Result<Response<Body>, BoxError> {
        for _ in 0..1_000_000 {
            tokio::task::coop::consume_budget().await;
        }
        Ok(Response::default())
    });
    let call =
        tokio::spawn(steady().retries(0).attempt_timeout(secs(10)).layer(greedy).send(get()));
    tokio::task::yield_now().await;
    tokio::time::advance(secs(11)).await;
    assert!(call.await.unwrap().unwrap_err().is_timeout());
}

#[test]
fn a_call_can_be_made_outside_the_runtime() {
    let future = tower::Service::call(&mut steady().layer(mock([status(204)])), get());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    assert_eq!(runtime.block_on(future).unwrap().status(), 204);
}

#[tokio::test(start_paused = true)]
async fn a_deadline_is_the_reason_even_with_no_retries_left() {
    let layer = steady().retries(0).deadline(secs(5));
    assert_eq!(mock([hang()]).via(layer, get()).await.unwrap_err().reason(), StopReason::Deadline);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_nobody_polls_is_not_silent() {
    let server = service_fn(async |_| {
        sleep(secs(1)).await;
        status(200).after(secs(5)).run().await
    });
    let mut call = Box::pin(steady().retries(0).layer(server).send(get()));
    assert!(futures_util::poll!(&mut call).is_pending());
    sleep(secs(500)).await;
    call.await.unwrap();
}

/// A client that takes one frame of the request body after each of `pauses`, and never answers.
async fn taking(request: Request<Body>, pauses: &[u64]) -> Result<Response<Body>, BoxError> {
    let mut body = request.into_body();
    for &pause in pauses {
        sleep(secs(pause)).await;
        body.frame().await;
    }
    hang().run().await
}

#[tokio::test(start_paused = true)]
async fn an_attempt_timeout_counts_from_the_last_frame_that_the_client_took() {
    let client =
        steady().retries(0).attempt_timeout(secs(10)).layer(service_fn(|it| taking(it, &[0, 3])));
    let error = client.send(put(streamed(vec![data("a"); 9]))).await.unwrap_err();
    assert_eq!(error.stats().elapsed(), secs(13));
}

#[tokio::test(start_paused = true)]
async fn a_streamed_body_gets_a_second_for_each_32_kib_that_may_be_on_its_way() {
    for (frames, allowance) in [(1, 32), (3, 96), (16, 160)] {
        let (server, body) = (mock([hang()]), streamed(vec![data(pattern(1 << 20)); frames]));
        server.via(steady(), put(body)).await.unwrap_err();
        assert_eq!(server.elapsed(), secs(600 + allowance), "{frames} MiB");
    }
}

#[tokio::test(start_paused = true)]
async fn a_read_whose_source_has_paused_is_copied_once_it_has_been_sent() {
    let server = mock([hang(), status(200)]);
    let body = streamed([data("a"), Piece::Pause(secs(25)), data("b")]);
    server.via(steady(), query(body)).await.unwrap();
    assert_eq!(server.times(), [0, 35_000]);
}

#[tokio::test(start_paused = true)]
async fn a_call_is_a_timeout_only_if_its_deadline_is_what_ended_it() {
    let layer = || steady().deadline(secs(1));
    let early = mock([status(503).header("retry-after", "5")]).via(layer(), get()).await;
    let failing = layer().prepare_retry(|_, _| async { Err("no token".into()) });
    let after_a_timeout = mock([hang()]).via(failing.attempt_timeout(ms(100)), get()).await;
    assert!(!early.unwrap_err().is_timeout() && !after_a_timeout.unwrap_err().is_timeout());
}

#[tokio::test(start_paused = true)]
async fn the_deadline_covers_a_body_factory() {
    let factory = BodyFactory::<Body>::new(std::future::pending);
    let request = with(put(Body::from("file")), factory);
    let error = mock([status(503)]).via(steady().deadline(secs(5)), request).await.unwrap_err();
    assert_eq!((error.reason(), error.stats().elapsed()), (StopReason::Deadline, secs(5)));
}
