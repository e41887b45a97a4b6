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

#[tokio::test(start_paused = true)]
async fn there_are_twenty_tokens_and_five_successes_earn_one() {
    let layer = tokens();
    assert_eq!(retries(&layer, "a", 100).await, 20);
    succeed(&layer, status(200), 9).await;
    assert_eq!(retries(&layer, "a", 100).await, 1);
    succeed(&layer.clone().record_stats(), status(404), 1).await;
    assert_eq!(retries(&layer, "a", 100).await, 1);
    succeed(&layer, status(200), 1000).await;
    assert_eq!(retries(&layer, "a", 100).await, 20);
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
async fn a_retry_that_succeeds_gives_its_token_back() {
    let layer = tokens();
    for _ in 0..100 {
        mock([status(503), status(200)]).via(layer.clone(), to("a")).await.unwrap();
    }
    assert_eq!(retries(&layer, "a", 100).await, 20);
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
        (layer(), status(503), 190..=225),
        (layer().retries(1), status(503), 190..=225),
        (layer().base_delay(ms(50)), status(503), 190..=225),
        (layer().deadline(ms(250)), status(503), 100..=135),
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
async fn a_dropped_call_gives_back_its_token_or_its_probe() {
    let layer = steady().retries(1).budget(Budget::default().passes(1).patience(Duration::ZERO));
    // This call keeps the host's entry alive, so that a leak would show.
    let staying =
        tokio::spawn(layer.clone().base_delay(secs(15)).layer(mock([status(503)])).send(to("a")));
    for _ in 0..3 {
        let servers = [(); 30].map(|()| mock([status(503), hang()]));
        let hung = servers.iter().map(|server| server.via(layer.clone(), to("a")));
        tokio::time::timeout(secs(1), join_all(hung)).await.unwrap_err();
        assert_eq!(servers.iter().filter(|server| server.sent() == 2).count(), 21);
    }
    staying.abort();
    staying.await.unwrap_err();
    // Twenty successes show that the host is well. They would not earn back twenty leaked tokens.
    succeed(&layer, status(200), 20).await;
    assert_eq!(layer.hosts(), []);
}

#[tokio::test(start_paused = true)]
async fn hosts_are_isolated_and_layers_can_share_a_budget() {
    let budget = Budget::default().passes(0).patience(Duration::ZERO);
    let (one, other) = (tokens().budget(budget.clone()), tokens().budget(budget));
    assert_eq!(retries(&one, "a", 50).await, 20);
    assert_eq!(retries(&other, "user:pw@A:80", 50).await, 0);
    assert_eq!(retries(&other, "a:81", 50).await, 20);
    assert_eq!(retries(&tokens(), "a", 50).await, 20);
}

#[tokio::test(start_paused = true)]
async fn requests_with_no_host_have_a_bucket_for_each_service() {
    let layer = tokens();
    for server in [mock([status(503)]), mock([status(503)])] {
        let client = layer.layer(server.clone());
        join_all((0..50).map(|_| client.send(request(Method::GET, "/", Body::empty())))).await;
        assert_eq!(server.sent(), 70);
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
    retries(&layer.clone().retries(1), "a", 20).await;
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
        20,
        "a host that was left alone starts afresh"
    );
}

#[tokio::test(start_paused = true)]
async fn each_kind_of_failure_has_its_own_tokens_and_its_own_reward() {
    let layer = tokens();
    let retried = async |code| {
        let server = mock([status(code).after(ms(10))]);
        join_all((0..50).map(|_| server.via(layer.clone(), to("a")))).await;
        server.sent() - 50
    };
    assert_eq!([retried(500).await, retried(529).await, retried(504).await], [20, 20, 1]);
    assert_eq!([retried(502).await, retried(503).await, retried(408).await], [0, 0, 0]);
    succeed(&layer, status(200), 10).await;
    assert_eq!([retried(502).await, retried(503).await, retried(408).await], [5, 2, 5]);
    succeed(&layer, status(200), 25).await;
    assert_eq!(retried(503).await, 4 + 5, "after twenty in a row, each earns a whole token");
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
async fn many_failing_hosts_are_forgotten_and_the_busy_one_is_not() {
    let layer = tokens().base_delay(Duration::ZERO);
    retries(&layer, "busy", 20).await;
    for n in 0..25_000 {
        assert_eq!(retries(&layer, &format!("h{n}"), 1).await, 1);
        if n % 1000 == 0 {
            assert_eq!(retries(&layer, "busy", 1).await, 0);
        }
    }
    let debug = format!("{layer:?}");
    let hosts: usize =
        debug.split("failing_hosts: ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    assert!((5000..=10_000).contains(&hosts));
}

#[tokio::test(start_paused = true)]
async fn retries_of_a_broken_route_do_not_use_up_a_rate_limit() {
    // The limit has room for every call's first attempt, and for little else.
    let (started, used) = (Instant::now(), Arc::new(Mutex::new([0; 200])));
    let server = service_fn(move |request: Request<Body>| {
        let used = &mut used.lock().unwrap()[started.elapsed().as_secs() as usize];
        *used += 1;
        let answer = *request.extensions().get::<u16>().unwrap();
        status(if *used > 205 { 429 } else { answer }).after(ms(20)).run()
    });
    let (client, mut calls) = (RetryLayer::default().jitter_seed(1).layer(server), Vec::new());
    for n in 0..30 * 200 {
        let answer: u16 = if n % 8 == 0 { 500 } else { 200 };
        let call = tokio::spawn(client.send(with(get(), answer)));
        calls.extend((answer == 200).then_some(call));
        sleep(ms(5)).await;
    }
    let results = futures_util::future::join_all(calls).await;
    let lost = results.iter().filter(|result| result.as_ref().unwrap().is_err()).count();
    assert!(lost < results.len() / 20, "{lost} of {}", results.len());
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
async fn calls_keep_waiting_for_tokens_while_the_host_answers_others() {
    let layer = steady().budget(Budget::default().passes(0));
    let servers = [(); 21].map(|()| mock([status(503), status(503), status(200)]));
    let waiting = join_all(servers.iter().map(|server| server.via(layer.clone(), to("a"))));
    let others = succeed(&layer, status(200).after(secs(3)), 30);
    let (results, ()) = tokio::join!(waiting, others);
    assert!(results.iter().all(Result::is_ok));
    assert!(servers.iter().all(|server| server.times()[2] >= 15_000));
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
