//! `circuit_breaker()`.

use crate::support::*;

/// Makes 200 calls a second for `seconds`, to a host that takes the step that `host` gives for the
/// time and the call's number. Gives the results in order, and the number of attempts.
async fn steady_load(
    layer: RetryLayer,
    seconds: u64,
    host: fn(Duration, u64) -> u16,
) -> (Vec<Result<Response<Body>, RetryError>>, usize) {
    let (started, attempts, mut calls) = (Instant::now(), Log::new(), Vec::new());
    let log = attempts.clone();
    let client =
        layer.jitter_seed(1).circuit_breaker().layer(service_fn(move |request: Request<Body>| {
            log.push(());
            status(host(started.elapsed(), *request.extensions().get().unwrap()))
                .after(ms(20))
                .run()
        }));
    for n in 0..seconds * 200 {
        calls.push(tokio::spawn(client.send(with(get(), n))));
        sleep(ms(5)).await;
    }
    let results = futures_util::future::join_all(calls).await;
    (results.into_iter().map(Result::unwrap).collect(), attempts.len())
}

#[tokio::test(start_paused = true)]
async fn a_dead_host_is_spared_and_calls_fail_at_once_until_it_is_back() {
    let layer = RetryLayer::default();
    let (results, attempts) =
        steady_load(layer.clone(), 65, |at, _| if at < secs(60) { 503 } else { 200 }).await;
    assert!(attempts - results.iter().flatten().count() < 360, "{attempts}");
    let error = results[30 * 200 + 1].as_ref().unwrap_err();
    assert_eq!(
        error.to_string(),
        "gave up after 0 attempts: the host is down, and its circuit is open"
    );
    assert_eq!(
        (error.reason(), error.stats().elapsed()),
        (StopReason::CircuitOpen, Duration::ZERO)
    );
    assert!(results[63 * 200..].iter().all(Result::is_ok) && layer.hosts().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_blip_is_still_hidden() {
    let (results, _) =
        steady_load(RetryLayer::default(), 12, |at, _| if at < secs(9) { 503 } else { 200 }).await;
    assert!(results.iter().filter(|result| result.is_err()).count() < 10);
}

#[tokio::test(start_paused = true)]
async fn with_no_patience_it_is_the_classic_breaker() {
    let layer = RetryLayer::default().budget(Budget::default().patience(Duration::ZERO));
    let (results, _) = steady_load(layer.clone(), 3, |_, _| 500).await;
    assert_eq!(results[401].as_ref().unwrap_err().stats().elapsed(), Duration::ZERO);
    assert!(layer.hosts()[0].down_for.unwrap() >= ms(1900));
}

#[tokio::test(start_paused = true)]
async fn a_broken_route_a_short_burst_and_a_rate_limit_never_open_it() {
    let hosts: [fn(Duration, u64) -> u16; 3] = [
        |_, call| if call % 20 == 0 { 200 } else { 500 },
        |at, _| if at < ms(900) { 500 } else { 200 },
        |_, _| 429,
    ];
    for host in hosts {
        let (results, attempts) =
            steady_load(RetryLayer::default().retries(0).record_stats(), 15, host).await;
        let waited = |result: &Result<Response<Body>, RetryError>| {
            result.as_ref().map_or_else(RetryError::stats, stats).total_backoff()
        };
        assert!(attempts == results.len() && results.iter().all(|result| waited(result).is_zero()));
    }
}

#[tokio::test(start_paused = true)]
async fn the_calls_that_waited_out_a_stall_do_not_cause_another() {
    // The server does 500 requests a second in order, abandoned ones too, and stops from 1 s to 11 s.
    let (started, late) = (Instant::now(), Log::new());
    let (free_at, log) = (Arc::new(Mutex::new(secs(0))), late.clone());
    let server = service_fn(move |_: Request<Body>| {
        let (now, mut free_at) = (started.elapsed(), free_at.lock().unwrap());
        *free_at = (*free_at).max(now) + ms(2);
        if (secs(1)..secs(11)).contains(&*free_at) {
            *free_at = secs(11);
        }
        if now > secs(13) && *free_at - now > secs(1) {
            log.push(now);
        }
        status(200).after(*free_at - now).run()
    });
    let layer = RetryLayer::default().jitter_seed(1).attempt_timeout(secs(1)).circuit_breaker();
    let client = layer.layer(server);
    for _ in 0..30 * 200 {
        (0..2).for_each(|_| drop(tokio::spawn(client.send(get()))));
        sleep(ms(5)).await;
    }
    assert_eq!(late.len(), 0, "attempts that waited past their timeout");
    assert!(client.send(get()).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn after_a_lull_a_call_still_fails_at_once_unless_it_is_the_trial() {
    let layer = RetryLayer::default();
    steady_load(layer.clone(), 15, |_, _| 503).await;
    sleep(secs(20)).await;
    let server = mock([status(503).after(ms(20))]);
    let call = || server.via(layer.clone().circuit_breaker(), get());
    let (trial, other) = tokio::join!(call(), call());
    let (trial, other) = (trial.unwrap_err(), other.unwrap_err());
    assert_eq!((trial.attempts(), trial.reason()), (1, StopReason::CircuitOpen));
    assert_eq!((other.attempts(), other.stats().elapsed()), (0, Duration::ZERO));
}

#[tokio::test(start_paused = true)]
async fn hasty_callers_do_not_open_it_but_callers_that_leave_a_silent_host_do() {
    let (server, layer) = (mock([status(200).after(ms(200))]), steady().circuit_breaker());
    for _ in 0..100 {
        let hasty = with(get(), RetryOptions::new().deadline(ms(100)));
        server.via(layer.clone(), hasty).await.unwrap_err();
        _ = tokio::time::timeout(ms(100), server.via(layer.clone(), get())).await;
    }
    assert!(server.sent() == 200 && layer.hosts().iter().all(|host| host.down_for.is_none()));

    let server = mock([hang()]);
    for _ in 0..12 {
        _ = tokio::time::timeout(secs(5), server.via(layer.clone(), get())).await;
    }
    assert!(layer.hosts()[0].down_for.is_some());
}

#[tokio::test(start_paused = true)]
async fn it_holds_back_retries_with_no_budget_too() {
    let (results, attempts) = steady_load(RetryLayer::default().no_budget(), 15, |_, _| 500).await;
    assert!(attempts < results.len() / 2, "{attempts}");
    let waited = results[300].as_ref().unwrap_err().stats();
    assert!(waited.waited_for(WaitCause::Breaker) > secs(5));
    assert_eq!(
        (waited.reason(), waited.waited_for(WaitCause::Budget)),
        (StopReason::CircuitOpen, secs(0))
    );
}

#[tokio::test(start_paused = true)]
async fn the_layers_deadline_counts_however_short_and_a_requests_own_after_3_s() {
    let own = with(get(), RetryOptions::new().deadline(secs(4)));
    let of_the_attempt =
        with(get(), RetryOptions::new().deadline(secs(4)).attempt_timeout(ms(100)));
    for (layer, call) in
        [(steady().deadline(ms(100)), get()), (steady(), own), (steady(), of_the_attempt)]
    {
        let layer = layer.retries(0).circuit_breaker();
        mock([hang()]).via(layer.clone(), call).await.unwrap_err();
        assert_eq!(layer.hosts()[0].failures_in_a_row, 1);
    }
}
