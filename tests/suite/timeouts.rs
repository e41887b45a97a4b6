//! The attempt timeout, the deadline and cancellation.

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_hung_attempt_is_dropped_and_the_next_gets_a_whole_timeout() {
    let server = mock([hang(), status(200).after(ms(900))]);
    server.via(steady().attempt_timeout(secs(1)), get()).await.unwrap();
    assert_eq!((server.times(), server.seen.map(|seen| seen.overlap)), (vec![0, 1300], vec![0, 0]));
}

#[tokio::test(start_paused = true)]
async fn the_defaults_are_four_attempts_of_ten_seconds() {
    let server = mock([hang()]);
    let error = server.via(steady(), get()).await.unwrap_err();
    assert_eq!(server.times(), [0, 10_300, 20_900, 32_100]);
    assert_eq!(error.to_string(), "gave up after 4 attempts: timed out after 10s");
    assert!(error.is_timeout() && error.source().unwrap().is::<tower::timeout::error::Elapsed>());
}

#[tokio::test(start_paused = true)]
async fn the_deadline_cuts_an_attempt_short() {
    let server = mock([status(503), hang()]);
    let error = server.via(steady().deadline(secs(2)), get()).await.unwrap_err();
    assert_eq!(
        (server.elapsed(), error.reason(), error.is_timeout()),
        (secs(2), StopReason::Deadline, true)
    );
    assert_eq!(error.stats().history()[1].error(), Some("timed out after 2s"));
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

    for (retries, deadline) in [(3, 120), (10, 200)] {
        let server = mock([hang()]);
        server.via(steady().retries(retries).attempt_timeout(None), get()).await.unwrap_err();
        assert_eq!(server.elapsed(), secs(deadline));
    }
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
    let call = tokio::spawn(steady().retries(0).layer(greedy).send(get()));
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
