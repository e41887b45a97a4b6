//! The rules of the retry budget.

use futures_util::future::join_all;

use crate::support::*;

fn to(host: &str) -> Request<Body> {
    request(Method::GET, &format!("http://{host}/"), Body::empty())
}

/// A budget of tokens alone, which refuses at once.
fn tokens() -> RetryLayer {
    steady().retries(1).budget(Budget::default().passes(0).patience(Duration::ZERO))
}

/// How many retries `calls` concurrent calls to a dead host send.
async fn retries(layer: &RetryLayer, host: &str, calls: usize) -> usize {
    let server = mock([status(503).after(ms(10))]);
    join_all((0..calls).map(|_| server.via(layer.clone(), to(host)))).await;
    server.sent() - calls
}

async fn succeed(layer: &RetryLayer, step: Step, calls: usize) {
    for _ in 0..calls {
        mock([step.clone()]).via(layer.clone(), to("a")).await.unwrap();
    }
}

/// How many retries a host that has been well is sent, of a crowd that all fail.
async fn at_first() -> usize {
    let sent = retries(&tokens(), "a", 100).await;
    assert!((3..30).contains(&sent), "{sent}");
    sent
}

#[tokio::test(start_paused = true)]
async fn a_dead_host_gets_a_few_retries_and_then_only_what_successes_earn() {
    let layer = tokens();
    assert_eq!(
        [retries(&layer, "a", 100).await, retries(&layer, "a", 100).await],
        [at_first().await, 0]
    );
    succeed(&layer, status(404), 10).await;
    assert!((1..5).contains(&retries(&layer, "a", 100).await));
    succeed(&layer, status(200), 1000).await;
    assert_eq!(retries(&layer, "a", 100).await, at_first().await);
}

#[tokio::test(start_paused = true)]
async fn a_host_that_is_overloaded_gets_fewer_retries_than_a_broken_one_and_a_slow_one_fewest() {
    let mut sent = Vec::new();
    for code in [502, 503, 504] {
        let (layer, server) = (tokens(), mock([status(code).after(ms(10))]));
        join_all((0..100).map(|_| server.via(layer.clone(), to("a")))).await;
        sent.push(server.sent());
    }
    assert!(sent[0] > sent[1] && sent[1] > sent[2] && sent[2] > 100, "{sent:?}");
}

#[tokio::test(start_paused = true)]
async fn retries_that_succeed_or_are_dropped_do_not_use_up_the_budget() {
    let layer = tokens();
    for _ in 0..100 {
        mock([status(503), status(200)]).via(layer.clone(), to("a")).await.unwrap();
    }
    for _ in 0..100 {
        let server = mock([status(503), hang()]);
        tokio::time::timeout(ms(400), server.via(layer.clone(), to("a"))).await.unwrap_err();
        assert_eq!(server.sent(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn calls_wait_past_their_patience_while_the_host_answers_others() {
    let layer = steady().retries(1).budget(Budget::default().passes(0));
    retries(&layer.clone().deadline(secs(1)), "a", 50).await;
    let server = mock([status(503), status(200)]);
    let others = succeed(&layer, status(200).after(secs(8)), 30);
    let (result, ()) = tokio::join!(server.via(layer.clone(), to("a")), others);
    assert!(result.is_ok() && server.times()[1] > 15_000, "{:?}", server.times());
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_retries_were_skipped_blames_the_budget() {
    let (layer, server) = (RetryLayer::default().jitter_seed(1), mock([status(503)]));
    let calls = (0..2000).map(async |n| {
        sleep(ms(n * 20)).await;
        server.via(layer.clone(), get()).await.unwrap_err()
    });
    for error in join_all(calls).await {
        let reasons = [StopReason::BudgetExhausted, StopReason::RetriesExhausted];
        assert_eq!(error.reason(), reasons[usize::from(error.attempts() == 4)]);
    }
}

#[tokio::test(start_paused = true)]
async fn hosts_that_get_no_more_calls_are_forgotten_as_other_calls_pass() {
    let layer = steady().retries(0);
    for n in 0..9000 {
        mock([status(500)]).via(layer.clone(), to(&format!("h{n}"))).await.unwrap_err();
    }
    assert!(format!("{layer:?}").contains("failing_hosts: 9000"));
    sleep(secs(3600)).await;
    succeed(&layer, status(200), 1).await;
    assert!(format!("{layer:?}").contains("failing_hosts: 0"));
}

#[tokio::test(start_paused = true)]
async fn failures_earn_nothing_and_a_refusal_has_its_own_reason() {
    let layer = tokens();
    retries(&layer, "a", 20).await;
    for _ in 0..10 {
        mock([status(503)])
            .via(layer.clone(), request(Method::POST, "http://a/", Body::empty()))
            .await
            .unwrap();
    }
    let error = mock([status(503)]).via(layer.clone(), to("a")).await.unwrap_err();
    assert_eq!((error.attempts(), error.reason()), (1, StopReason::BudgetExhausted));
    let response = mock([status(503).body([data("busy")])])
        .via(layer.return_last_response(), to("a"))
        .await
        .unwrap();
    assert_eq!(text(response.into_body()).await, "busy");
}

#[tokio::test(start_paused = true)]
async fn up_to_three_callers_always_get_all_their_retries() {
    let layer = steady().base_delay(ms(10));
    // A crowd empties the bucket and leaves, with the dry spell still on.
    tokio::time::timeout(ms(500), retries(&layer, "a", 100)).await.unwrap_err();
    for calls in [1, 3, 1, 2] {
        assert_eq!(retries(&layer.clone().deadline(ms(200)), "a", calls).await, 3 * calls);
    }
    assert!(retries(&layer.clone().deadline(ms(200)), "a", 4).await < 12);
    assert_eq!(retries(&layer.no_budget(), "a", 100).await, 300);
}

#[tokio::test(start_paused = true)]
async fn a_crowd_probes_a_dead_host_ten_times_a_second_whatever_the_settings() {
    let layer = || RetryLayer::default().jitter_seed(1);
    for (layer, step, expected) in [
        (layer(), status(503), 150..=250),
        (layer().retries(1), status(503), 150..=250),
        (layer().base_delay(ms(50)), status(503), 150..=250),
        (layer().deadline(ms(250)), status(503), 80..=150),
        // A host that may still be working on its requests is left almost alone.
        (layer().attempt_timeout(secs(1)), hang(), 1..=6),
    ] {
        let (server, mut calls) = (mock([step]), tokio::task::JoinSet::new());
        let client = layer.layer(server.clone());
        for _ in 0..5000 {
            calls.spawn(client.send(to("a")));
            sleep(ms(2)).await;
        }
        calls.join_all().await;
        assert!(expected.contains(&(server.sent() - 5000)), "{} with {layer:?}", server.sent());
    }
}

#[tokio::test(start_paused = true)]
async fn hosts_are_isolated_and_layers_can_share_a_budget() {
    let budget = Budget::default().passes(0).patience(Duration::ZERO);
    let (one, other) = (tokens().budget(budget.clone()), tokens().budget(budget));
    let fresh = at_first().await;
    assert_eq!(retries(&one, "a", 50).await, fresh);
    assert_eq!([retries(&other, "a", 50).await, retries(&other, "b", 50).await], [0, fresh]);
    assert_eq!(retries(&tokens(), "a", 50).await, fresh);
}

#[tokio::test(start_paused = true)]
async fn every_spelling_of_an_origin_is_one_host() {
    let layer = steady().retries(0);
    let secure = ["https://A/x", "https://me:pw@a", "https://a:443", "https://a:80"];
    for uri in secure.into_iter().chain(["http://a", "http://a:80", "http://a:443"]) {
        let call = request(Method::GET, uri, Body::empty());
        mock([status(500)]).via(layer.clone(), call).await.unwrap_err();
    }
    let hosts = layer.hosts().into_iter().map(|it| format!("{} {}", it.host, it.failures_in_a_row));
    assert_eq!(
        std::collections::BTreeSet::from_iter(hosts),
        ["http://a 2", "http://a:443 1", "https://a 3", "https://a:80 1"].map(String::from).into()
    );
}

#[tokio::test(start_paused = true)]
async fn requests_with_no_host_have_a_bucket_for_each_service() {
    let layer = tokens();
    for server in [mock([status(503)]), mock([status(503)])] {
        let client = layer.layer(server.clone());
        join_all((0..50).map(|_| client.send(request(Method::GET, "/", Body::empty())))).await;
        assert_eq!(server.sent(), 50 + at_first().await);
    }
}

#[tokio::test(start_paused = true)]
async fn calls_wait_out_their_patience_and_later_ones_only_their_own_backoffs() {
    let layer = steady().budget(Budget::default().passes(0));
    let waited = async || {
        let error = mock([status(503)]).via(layer.clone(), to("a")).await.unwrap_err();
        assert_eq!((error.reason(), error.attempts()), (StopReason::BudgetExhausted, 1));
        assert_eq!(error.stats().total_backoff(), error.stats().elapsed());
        error.stats().elapsed()
    };
    retries(&layer.clone().retries(1), "a", at_first().await).await;
    assert_eq!(waited().await, ms(10_000 + 2100));
    assert_eq!(waited().await, ms(2100));
    sleep(secs(2)).await;
    assert_eq!(waited().await, ms(10_000 + 2100), "the refusals have stopped");

    sleep(secs(2)).await;
    let error =
        mock([status(503)]).via(layer.clone().deadline(secs(1)), to("a")).await.unwrap_err();
    assert_eq!((error.stats().elapsed(), error.reason()), (secs(1), StopReason::Deadline));

    sleep(secs(61)).await;
    assert_eq!(
        retries(&layer.retries(1), "a", 50).await,
        at_first().await,
        "a host that was left alone starts afresh"
    );
}

#[tokio::test(start_paused = true)]
async fn a_crowd_of_slow_calls_survives_a_dropped_connection_or_a_blip_of_timeouts() {
    for (failure, blip, latency) in [
        (reset(), ms(1), secs(8)),
        (reset(), ms(1), secs(30)),
        (status(503), ms(1), secs(30)),
        (status(504), secs(2), ms(500)),
    ] {
        let started = Instant::now();
        let server = service_fn(|_| {
            if started.elapsed() < blip {
                failure.clone().after(ms(5))
            } else {
                status(200).after(latency)
            }
            .run()
        });
        let client = RetryLayer::default().jitter_seed(1).attempt_timeout(None).layer(server);
        let results = join_all((0..200).map(|_| client.send(to("a")))).await;
        assert_eq!(results.iter().filter(|result| result.is_err()).count(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn no_call_spends_its_last_retry_on_a_probe_during_a_blip() {
    for retries in [2, 3] {
        let started = Instant::now();
        let server =
            service_fn(|_| status(if started.elapsed() < ms(2500) { 503 } else { 200 }).run());
        let client = RetryLayer::default().retries(retries).jitter_seed(1).layer(server);
        let calls = (0..500).map(async |n| {
            sleep(ms(n * 10)).await;
            client.send(to("a")).await
        });
        // The first calls may spend their last retry on a token, before those run out.
        assert!(join_all(calls).await[30..].iter().all(Result::is_ok));
    }
}

#[tokio::test(start_paused = true)]
async fn retries_work_again_within_a_second_of_recovery() {
    let layer = RetryLayer::default().jitter_seed(1);
    retries(&layer, "a", 1000).await;
    succeed(&layer, status(200).after(ms(10)), 100).await;
    let flaky =
        (0..20).map(|_| layer.layer(mock([status(503), status(200).after(ms(10))])).send(to("a")));
    assert!(join_all(flaky).await.iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn a_few_calls_retry_timeouts_freely_until_a_whole_calls_attempts_have_failed() {
    for (failed_before, expected) in [(0, 3), (1, 2)] {
        let layer = steady().budget(Budget::default().patience(Duration::ZERO));
        for _ in 0..failed_before {
            mock([status(504)]).via(layer.clone().retries(0), to("a")).await.unwrap_err();
        }
        // Without passes there is one token and one probe.
        let servers = [(); 3].map(|()| mock([status(504), status(200).after(secs(1))]));
        let results = join_all(servers.iter().map(|server| server.via(layer.clone(), to("a"))));
        assert_eq!(results.await.iter().flatten().count(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_busy_host_that_refuses_a_few_of_all_requests_loses_no_call() {
    let dice = Arc::new(Mutex::new(SmallRng::seed_from_u64(1)));
    let server = service_fn(move |_: Request<Body>| {
        status(if dice.lock().unwrap().random_bool(0.05) { 429 } else { 200 }).after(ms(20)).run()
    });
    let (client, mut calls) = (RetryLayer::default().jitter_seed(1).layer(server), Vec::new());
    for _ in 0..30 * 500 {
        calls.push(tokio::spawn(client.send(get())));
        sleep(ms(2)).await;
    }
    let results = futures_util::future::join_all(calls).await;
    assert_eq!(results.iter().filter(|result| result.as_ref().unwrap().is_err()).count(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_budget_that_is_set_last_is_on_and_a_wait_for_it_is_counted_as_that() {
    let layer = steady().no_budget().budget(Budget::default());
    let server = mock([status(503)]);
    let errors = join_all((0..100).map(|_| server.via(layer.clone(), get()))).await;
    let stats = errors[99].as_ref().unwrap_err().stats();
    assert!(stats.waited_for(WaitCause::Budget) >= secs(9), "{stats:?}");
    assert_eq!(stats.waited_for(WaitCause::Breaker), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_long_calm_saves_up_only_a_few_retries() {
    let layer = tokens();
    for _ in 0..200 {
        mock([status(500)]).via(layer.clone().retries(0), to("a")).await.unwrap_err();
        succeed(&layer, status(200), 10).await;
    }
    assert!(retries(&layer, "a", 1000).await < 50);
}

#[tokio::test(start_paused = true)]
async fn the_backoffs_of_skipped_retries_count_against_the_default_limit() {
    struct Slow;
    impl Policy for Slow {
        fn backoff(&self, _: &Attempt<'_>, _: Duration) -> Duration {
            secs(50)
        }
    }
    let layer = RetryLayer::new(Slow).retries(10).max_delay(secs(1));
    let server = mock([status(503)]);
    let client = layer.budget(Budget::default().passes(0)).layer(server.clone());
    join_all((0..100).map(|_| client.send(get()))).await;
    // Two minutes of backoffs, and the budget's patience.
    assert!(server.elapsed() <= secs(130), "{:?}", server.elapsed());
}
