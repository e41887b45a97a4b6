//! Rate limits: the pace of retries, and `throttle()`.

use futures_util::{StreamExt, future::join_all, stream};

use crate::support::*;

fn throttled() -> RetryLayer {
    RetryLayer::default().jitter_seed(1).throttle()
}

fn limited(seconds: u64) -> Step {
    status(429).header("retry-after", &seconds.to_string())
}

/// A host that takes `size` requests in each `window`, and perhaps announces that.
#[derive(Clone)]
struct Windows {
    size: u64,
    window: Duration,
    announced: bool,
    names_delay: bool,
    started: Instant,
    /// The current window, its count, and the refusals so far.
    state: Arc<Mutex<(u64, u64, usize)>>,
}

impl Windows {
    fn new(size: u64, window: Duration, announced: bool) -> Self {
        Self {
            size,
            window,
            announced,
            names_delay: true,
            started: Instant::now(),
            state: Arc::default(),
        }
    }

    fn step(&self) -> Step {
        let (at, window) = (self.started.elapsed().as_secs(), self.window.as_secs());
        let (current, used, refused) = &mut *self.state.lock().unwrap();
        (*current, *used) = (at / window, if at / window == *current { *used + 1 } else { 1 });
        *refused += usize::from(*used > self.size);
        let reset = window - at % window;
        let refusal = if self.names_delay { limited(reset) } else { status(429) };
        let step = if *used > self.size { refusal } else { status(200) }.after(ms(20));
        let quota = format!("\"all\";r={};t={reset}", self.size.saturating_sub(*used));
        if self.announced { step.header("ratelimit", &quota) } else { step }
    }

    fn refused(&self) -> usize {
        self.state.lock().unwrap().2
    }

    /// How many of `calls` are lost, made by `workers` at a time.
    async fn batch(&self, layer: RetryLayer, calls: usize, workers: usize) -> usize {
        let client = layer.layer(service_fn(|_| self.step().run()));
        let results = stream::iter(0..calls).map(|_| client.send(get())).buffer_unordered(workers);
        results.filter(|result| std::future::ready(result.is_err())).count().await
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_loses_no_call_to_a_rate_limit_by_default() {
    for (size, window, workers) in [(100, 1, 200), (600, 60, 50), (600, 60, 1), (10, 1, 15)] {
        let host = Windows::new(size, secs(window), false);
        let lost = host
            .batch(RetryLayer::default().jitter_seed(1), 4 * size as usize + 500, workers)
            .await;
        assert_eq!(lost, 0, "{size} in {window} s, {workers} workers");
    }
}

#[tokio::test(start_paused = true)]
async fn the_throttle_learns_the_limit() {
    let (host, layer) = (Windows::new(100, secs(1), false), throttled());
    assert_eq!(host.batch(layer.clone(), 3000, 200).await, 0);
    assert!(
        host.refused() < 250 && host.started.elapsed() < secs(38),
        "{} in {:?}",
        host.refused(),
        host.started.elapsed()
    );
    let [state] = &layer.hosts()[..] else { panic!("{:?}", layer.hosts()) };
    assert!(
        state.host == "http://a.test" && (70.0..130.0).contains(&state.rate.unwrap()),
        "{state:?}"
    );

    sleep(secs(120)).await;
    let (roomy, started) = (Windows::new(10_000, secs(1), false), Instant::now());
    roomy.batch(layer.clone(), 1000, 1000).await;
    assert!(started.elapsed() < ms(100) && layer.hosts().is_empty(), "the pace is forgotten");
}

#[tokio::test(start_paused = true)]
async fn an_announced_quota_is_never_exceeded_even_over_an_hour() {
    for window in [1, 60, 3600] {
        let host = Windows::new(100, secs(window), true);
        assert_eq!((host.batch(throttled(), 400, 50).await, host.refused()), (0, 0));
        assert!(host.started.elapsed() < secs(3 * window + 2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_delay_of_up_to_an_hour_is_waited_for_and_a_longer_one_ends_calls_at_once() {
    let server = mock([limited(3600), limited(3600), status(200)]);
    server.via(throttled().jitter(Jitter::None), get()).await.unwrap();
    assert_eq!(server.times(), [0, 3_600_000, 7_200_000]);

    for step in [limited(86_400), status(200).header("ratelimit", "\"day\";r=0;t=86400")] {
        let (server, layer) = (mock([step]), throttled());
        _ = server.via(layer.clone(), get()).await;
        let error = server.via(layer, get()).await.unwrap_err();
        assert_eq!(
            (error.attempts(), error.retry_after(), error.is_timeout()),
            (0, Some(secs(86_400)), false)
        );
        assert_eq!((server.sent(), server.elapsed()), (1, Duration::ZERO));
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_turn_cannot_come_before_its_deadline_ends_at_once() {
    let (server, layer) = (mock([limited(30), status(200)]), throttled());
    server.via(layer.clone(), post()).await.unwrap();
    let error = server.via(layer.clone().deadline(secs(29)), get()).await.unwrap_err();
    assert_eq!((error.reason(), server.elapsed()), (StopReason::Deadline, Duration::ZERO));
    server.via(layer.deadline(secs(31)), get()).await.unwrap();
    assert_eq!(server.times(), [0, 30_000]);
}

#[tokio::test(start_paused = true)]
async fn one_tenants_limit_never_holds_up_another() {
    let by_path = throttled().rate_limit_key(|request| request.uri().path().to_owned());
    type Tenant = fn(&str) -> Request<Body>;
    let tenants: [(_, Tenant); 4] = [
        (throttled(), |name| with_header(post(), "authorization", name)),
        (throttled(), |name| {
            with_header(with_header(post(), "x-api-key", name), "x-pad", &"x".repeat(5000))
        }),
        (throttled(), |name| with_header(with_header(post(), "api-key", name), "api-key", name)),
        (by_path, |name| request(Method::POST, &format!("http://a.test/{name}"), Body::empty())),
    ];
    for (layer, tenant) in tenants {
        let server = mock([limited(30), status(200)]);
        for name in ["one", "two", "one"] {
            server.via(layer.clone(), tenant(name)).await.unwrap();
        }
        assert_eq!(server.times(), [0, 0, 30_000]);
    }
}

#[tokio::test(start_paused = true)]
async fn by_default_a_first_attempt_is_never_held() {
    let (server, layer) = (mock([limited(5)]), steady());
    let crowd = tokio::spawn(join_all((0..100).map(|_| layer.layer(server.clone()).send(get()))));
    sleep(secs(8)).await;
    let other = mock([status(200)]);
    other.via(layer, get()).await.unwrap();
    assert_eq!(other.elapsed(), Duration::ZERO);
    assert!(crowd.await.unwrap().iter().all(Result::is_err) && server.elapsed() < secs(60));
    assert!(server.sent() < 150, "{}", server.sent());
}

#[tokio::test(start_paused = true)]
async fn with_no_patience_a_named_delay_is_the_only_wait() {
    let (server, layer) =
        (mock([limited(1)]), steady().budget(Budget::default().patience(Duration::ZERO)));
    join_all((0..100).map(|_| server.via(layer.clone(), get()))).await;
    assert!(server.elapsed() <= secs(3), "{:?}", server.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_holds_no_permit_and_a_dropped_or_idle_one_strands_nobody() {
    let (server, layer) = (mock([limited(5), status(200)]), throttled());
    let client =
        ServiceBuilder::new().layer(layer.clone()).concurrency_limit(1).service(server.clone());
    client.send(post()).await.unwrap();

    let (mut idle, mut dropped) = (Box::pin(client.send(get())), Box::pin(client.send(get())));
    assert!(
        futures_util::poll!(&mut idle).is_pending()
            && futures_util::poll!(&mut dropped).is_pending()
    );
    let mut ready = ServiceExt::<Request<Body>>::ready_oneshot(client.clone()).await.unwrap();
    let last = tokio::spawn(tower::Service::call(&mut ready, get()));
    sleep(ms(1)).await;
    assert_eq!(layer.hosts()[0].waiting, 3);
    drop(dropped);
    last.await.unwrap().unwrap();
    assert!(server.elapsed() < secs(10));
    idle.await.unwrap();
    assert_eq!(layer.hosts()[0].waiting, 0);
}

#[tokio::test(start_paused = true)]
async fn operations_are_throttled_too() {
    let (retrier, started) = (throttled().retries(0).retrier(), Instant::now());
    let slow_down = |_: &&str| Verdict::Transient { delay: Some(secs(7)), unprocessed: true };
    retrier.run(async || Err::<(), _>("slow down"), slow_down).await.unwrap_err();
    assert_eq!(retrier.run(async || Ok(started.elapsed()), slow_down).await.unwrap(), secs(7));
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_is_polled_as_rarely_in_a_long_queue_as_in_a_short_one() {
    let polls_per_call = async |calls: usize| {
        let (host, polls) = (Windows::new(100, secs(1), true), Arc::new(AtomicUsize::new(0)));
        let client = throttled().layer(service_fn(move |_| host.step().run()));
        client.send(get()).await.unwrap();
        let counted = (0..calls).map(|_| {
            let (mut call, polls) = (Box::pin(client.send(get())), polls.clone());
            std::future::poll_fn(move |cx| {
                polls.fetch_add(1, SeqCst);
                call.as_mut().poll(cx)
            })
        });
        assert!(
            counted.collect::<tokio::task::JoinSet<_>>().join_all().await.iter().all(Result::is_ok)
        );
        polls.load(SeqCst) as f64 / calls as f64
    };
    let (short, long) = (polls_per_call(1000).await, polls_per_call(100_000).await);
    assert!(long < short + 3.5, "{short} and {long}");
}

/// A host that admits `rate` requests a second and `burst` at once, and takes `latency` over them.
fn bucket(
    rate: f64,
    burst: f64,
    latency: Duration,
    refusal: Step,
) -> impl FnMut(
    Request<Body>,
) -> futures_util::future::BoxFuture<'static, Result<Response<Body>, BoxError>>
+ Clone {
    let state = Arc::new(Mutex::new((burst, Instant::now())));
    move |_| {
        let (tokens, last) = &mut *state.lock().unwrap();
        (*tokens, *last) =
            ((*tokens + last.elapsed().as_secs_f64() * rate).min(burst), Instant::now());
        let admitted = *tokens >= 1.0;
        *tokens -= f64::from(u8::from(admitted));
        Box::pin(
            if admitted { status(200).after(latency) } else { refusal.clone().after(ms(20)) }.run(),
        )
    }
}

#[tokio::test(start_paused = true)]
async fn no_call_is_lost_when_answers_take_longer_than_the_patience() {
    for seconds in [8, 15, 30, 60] {
        let server = service_fn(bucket(1.0, 5.0, secs(seconds), limited(1)));
        let client = throttled().unsafe_methods(UnsafeMethods::WhenRefused).layer(server);
        let results = join_all((0..100).map(|_| client.send(post()))).await;
        assert_eq!(results.iter().filter(|result| result.is_err()).count(), 0, "{seconds} s");
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_answers_503_is_learned_and_a_flaky_host_is_not_slowed() {
    let client = throttled().layer(service_fn(bucket(100.0, 20.0, ms(20), status(503))));
    let started = Instant::now();
    let results: Vec<_> =
        stream::iter(0..5000).map(|_| client.send(get())).buffer_unordered(100).collect().await;
    assert_eq!(results.iter().filter(|result| result.is_err()).count(), 0);
    assert!(started.elapsed() < secs(75), "{:?}", started.elapsed());

    let mut rng = SmallRng::seed_from_u64(1);
    let flaky =
        mock((0..6000).map(|_| status(if rng.random_bool(0.1) { 503 } else { 200 }).after(ms(20))));
    let client = throttled().layer(flaky.clone());
    stream::iter(0..5000).for_each_concurrent(100, async |_| _ = client.send(get()).await).await;
    assert!(flaky.elapsed() < secs(5), "{:?}", flaky.elapsed());
}

#[tokio::test(start_paused = true)]
async fn an_absurd_delay_neither_panics_nor_closes_the_host_for_good() {
    let forever = "99999999999999999999";
    let quota =
        status(429).header("x-ratelimit-remaining", "0").header("x-ratelimit-reset", forever);
    for step in [status(429).header("retry-after", forever), quota] {
        let (server, layer) = (mock([step, status(200)]), throttled());
        server.via(layer.clone(), get()).await.unwrap_err();
        sleep(secs(2 * 86_400)).await;
        server.via(layer, get()).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_copy_keeps_to_the_limit() {
    let server =
        mock([status(200).after(secs(15)), status(200).header("ratelimit", "a;r=0;t=7200")]);
    let client = throttled().layer(server.clone());
    assert!(
        join_all([get(), get()].map(|request| client.send(request)))
            .await
            .iter()
            .all(Result::is_ok)
    );
    assert_eq!(server.sent(), 2);
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_was_overtaken_does_not_refill_the_quota() {
    let left = |left: u8| status(200).header("ratelimit", &format!("\"minute\";r={left};t=60"));
    let server = mock([left(5).after(ms(20)), left(0).after(ms(10)), status(200)]);
    let layer = throttled();
    let call = || server.via(layer.clone(), get());
    assert!(matches!(tokio::join!(call(), call()), (Ok(_), Ok(_))));
    call().await.unwrap();
    assert_eq!(server.times(), [0, 0, 60_000]);
}

#[tokio::test(start_paused = true)]
async fn a_window_of_up_to_a_minute_is_outwaited_when_its_429_names_no_delay() {
    for (size, window) in [(20, 1), (100, 5), (100, 15), (60, 60), (600, 60)] {
        for workers in [1, 4, 50, 2000] {
            let host = Windows { names_delay: false, ..Windows::new(size, secs(window), false) };
            let calls = size as usize * 8;
            let lost = host.batch(throttled(), calls, workers).await;
            let took = host.started.elapsed().as_secs_f64() / (7 * window) as f64;
            let prompt = took < 1.6 || window == 1 && took < 2.0;
            assert!(lost == 0 && prompt, "{size} in {window} s, {workers}: {lost} lost, {took}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_is_not_met_for_a_minute_is_forgotten() {
    let (layer, server) = (throttled(), mock([limited(1), status(200)]));
    for (until, limits) in [(58, 1), (65, 0)] {
        while server.elapsed() < secs(until) {
            server.via(layer.clone(), get()).await.unwrap();
            sleep(secs(1)).await;
        }
        assert_eq!(layer.hosts().len(), limits);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_call_does_not_hold_on_to_the_quota() {
    let announcing = status(200).header("ratelimit", "\"all\";r=2;t=600");
    let (layer, server) = (throttled(), mock([announcing, hang(), hang(), status(200)]));
    let call = || server.via(layer.clone(), get());
    call().await.unwrap();
    let staying = tokio::spawn(layer.layer(server.clone()).send(get()));
    tokio::task::yield_now().await;
    tokio::time::timeout(secs(1), call()).await.unwrap_err();
    call().await.unwrap();
    assert_eq!(server.elapsed(), secs(1));
    staying.abort();
}

#[tokio::test(start_paused = true)]
async fn a_hung_attempt_is_copied_while_the_limit_has_room() {
    let server = mock([hang(), status(200)]);
    server.via(throttled(), get()).await.unwrap();
    assert_eq!(server.elapsed().as_secs(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_small_crowd_simply_goes_even_after_a_large_one() {
    let layer = steady();
    let crowd = async |calls| {
        let servers = Vec::from_iter((0..calls).map(|_| mock([limited(1), status(200)])));
        join_all(servers.iter().map(|server| server.via(layer.clone(), get()))).await;
        servers[0].elapsed()
    };
    assert_eq!(crowd(20).await, secs(1));
    assert!(crowd(40).await > secs(2));
    assert_eq!((crowd(1).await, crowd(20).await), (secs(1), secs(1)));
}

#[tokio::test(start_paused = true)]
async fn a_retry_after_that_is_longer_than_the_quotas_reset_is_obeyed_by_all() {
    let refusal = limited(30).header("ratelimit", "\"all\";r=0;t=5");
    let (layer, server) = (throttled().retries(0), mock([refusal, status(200)]));
    server.via(layer.clone(), get()).await.unwrap_err();
    server.via(layer, get()).await.unwrap();
    assert_eq!(server.times(), [0, 30_000]);
}

fn at(path: &str) -> Request<Body> {
    request(Method::GET, &format!("http://a.test/{path}"), Body::empty())
}

#[tokio::test(start_paused = true)]
async fn a_refusal_uses_no_retry_but_the_request_must_be_safe_to_repeat() {
    let spent = || status(403).header("x-ratelimit-remaining", "0");
    let refusals = [
        status(429),
        status(503).header("retry-after", "2"),
        status(403).header("retry-after", "2"),
        spent().header("x-ratelimit-reset", "2"),
        // The window ended while the answer was on its way.
        spent().header("x-ratelimit-reset", "1000000000"),
    ];
    for refusal in refusals {
        let server =
            || mock(vec![refusal.clone(); 6].into_iter().chain([status(500), status(200)]));
        let response = server().via(throttled().retries(1), get()).await.unwrap();
        let waited =
            [WaitCause::Backoff, WaitCause::Throttle].map(|it| stats(&response).waited_for(it));
        assert!(stats(&response).attempts() == 8 && waited[1] > secs(5) && !waited[0].is_zero());
        for (layer, request) in [(throttled().retries(0), get()), (throttled(), post())] {
            let server = server();
            _ = server.via(layer, request).await;
            assert_eq!(server.sent(), 1);
        }
    }
    for (layer, step) in [(throttled(), status(403)), (steady(), spent())] {
        assert_eq!(mock([step, status(200)]).via(layer, get()).await.unwrap().status(), 403);
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_that_accepts_nothing_ends_its_calls_after_a_minute_and_is_then_tried_afresh() {
    for (refusal, delay) in [(status(429), 1), (limited(30), 30)] {
        let (layer, server) = (throttled(), mock([refusal.after(ms(10))]));
        let results = join_all((0..100).map(|_| server.via(layer.clone(), get()))).await;
        assert!(
            results.iter().all(|it| it.as_ref().unwrap_err().reason() == StopReason::RateLimited)
        );
        assert!(
            (secs(delay + 60)..secs(delay + 95)).contains(&server.elapsed()),
            "{:?}",
            server.elapsed()
        );
        let next = mock([status(200)]);
        next.via(layer, get()).await.unwrap();
        assert_eq!(next.times(), [0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_pause_holds_only_its_own_path_which_is_tried_once_a_minute() {
    let spent =
        status(200).header("x-ratelimit-remaining", "0").header("x-ratelimit-reset", "57600");
    for step in [status(503).header("retry-after", "86400"), spent] {
        let (layer, closed) = (throttled(), mock([step.clone(), step, status(200)]));
        for _ in 0..125 {
            _ = closed.via(layer.clone(), at("closed")).await;
            mock([status(200)]).via(layer.clone(), at("open")).await.unwrap();
            sleep(secs(1)).await;
        }
        assert_eq!(
            Vec::from_iter(closed.times().iter().map(|at| at / 1000)),
            [0, 60, 120, 121, 122, 123, 124]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_loop_whose_body_makes_another_call_finishes() {
    let host = Windows::new(10, secs(1), true);
    let client = throttled().layer(service_fn(|_| host.step().run()));
    let mut results = stream::iter(0..200).map(|_| client.send(get())).buffer_unordered(16);
    while let Some(result) = results.next().await {
        assert!(result.is_ok() && client.send(get()).await.is_ok());
    }
    assert!(host.started.elapsed() < secs(120), "{:?}", host.started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn long_polls_do_not_hold_up_other_calls() {
    let host = Windows::new(10, secs(1), true);
    let (layer, polls) = (throttled(), mock([status(200).after(secs(100))]));
    host.batch(layer.clone(), 1, 1).await;
    let options = RetryOptions::new().attempt_timeout(None);
    let _polls: Vec<_> = (0..10)
        .map(|_| tokio::spawn(layer.layer(polls.clone()).send(with(get(), options))))
        .collect();
    sleep(secs(3)).await;
    assert_eq!(
        (host.batch(layer, 5, 5).await, polls.sent(), host.started.elapsed().as_secs()),
        (0, 10, 3)
    );
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_not_polled_cost_the_others_no_time_and_few_polls() {
    let (host, polls) = (Windows::new(1000, secs(300), true), Arc::new(AtomicUsize::new(0)));
    let (server, started) = (host.clone(), Instant::now());
    let client = throttled().layer(service_fn(move |_| server.step().run()));
    client.send(get()).await.unwrap();
    let calls = (0..2900).map(|n| {
        let (mut call, polls) = (Box::pin(client.send(get())), polls.clone());
        let mut call = std::future::poll_fn(move |cx| {
            polls.fetch_add(1, SeqCst);
            call.as_mut().poll(cx)
        });
        async move {
            if n % 100 == 99 {
                // It is away when a window opens.
                if let Ok(result) = tokio::time::timeout(secs(290), &mut call).await {
                    return result;
                }
                sleep(secs(60)).await;
            }
            call.await
        }
    });
    assert!(calls.collect::<tokio::task::JoinSet<_>>().join_all().await.iter().all(Result::is_ok));
    assert!(
        started.elapsed() < secs(610) && polls.load(SeqCst) < 2900 * 15,
        "{:?} {polls:?}",
        started.elapsed()
    );
}

#[tokio::test(start_paused = true)]
async fn requests_that_are_signed_one_by_one_share_their_signers_limit() {
    for signed in [
        "AWS4-HMAC-SHA256 Credential=WHO/20270104/eu-west-1/s3/aws4_request, Signature=NONCE",
        r#"OAuth oauth_consumer_key="app", oauth_nonce="NONCE", oauth_token="WHO""#,
        "SharedKey WHO:NONCE",
    ] {
        let (layer, server) = (throttled(), mock([limited(30), status(200)]));
        for (who, nonce) in [("one", "a"), ("two", "b"), ("one", "c")] {
            let value = signed.replace("WHO", who).replace("NONCE", nonce);
            server.via(layer.clone(), with_header(post(), "authorization", &value)).await.unwrap();
        }
        assert_eq!(server.times(), [0, 0, 30_000], "{signed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_quota_of_tokens_or_from_a_cache_holds_nothing_back() {
    let tokens = status(200)
        .header("x-ratelimit-remaining-tokens", "0")
        .header("x-ratelimit-reset-tokens", "6m0s");
    for step in [tokens, status(200).header("ratelimit", "a;r=0;t=60").header("age", "5")] {
        let (layer, server) = (throttled(), mock([step]));
        for _ in 0..2 {
            server.via(layer.clone(), get()).await.unwrap();
        }
        assert_eq!(server.times(), [0, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn without_the_budget_a_crowd_that_was_refused_is_not_paced() {
    let server = mock(vec![limited(1); 100].into_iter().chain([status(200)]));
    let client = steady().no_budget().layer(server.clone());
    assert!(join_all((0..100).map(|_| client.send(get()))).await.iter().all(Result::is_ok));
    assert_eq!(server.elapsed(), secs(1));
}

#[tokio::test(start_paused = true)]
async fn a_delay_that_is_ignored_pauses_nobody_for_that_long() {
    let server = mock([limited(600), status(200)]);
    server.via(throttled().retry_after(RetryAfter::Ignore), get()).await.unwrap();
    assert!(server.elapsed() < secs(5));
}

#[tokio::test(start_paused = true)]
async fn a_403_is_a_refusal_only_with_a_sign_of_a_limit_and_if_429s_are_retried() {
    let only_503 =
        || RetryLayer::new(DefaultPolicy::new().statuses([StatusCode::SERVICE_UNAVAILABLE]));
    for (layer, step, sent) in [
        (steady(), status(403), 1),
        (steady(), status(403).header("retry-after", "0"), 2),
        (steady(), status(403).header("retry-after-ms", "10"), 2),
        (only_503(), status(403).header("retry-after", "1"), 1),
    ] {
        let server = mock([step, status(200)]);
        server.via(layer.throttle(), get()).await.unwrap();
        assert_eq!(server.sent(), sent);
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_503_beside_accepted_calls_is_free_of_charge() {
    for (failure, others_are_served, attempts) in
        [(503, true, 10..=12), (503, false, 4..=4), (500, true, 4..=4)]
    {
        let layer = throttled().max_delay(ms(500));
        // A quota keeps the host in the throttle's mind.
        let served = mock([status(200).header("ratelimit", "\"all\";r=9000;t=600").after(ms(100))]);
        let others = async {
            for _ in 0..if others_are_served { 600 } else { 0 } {
                served.via(layer.clone(), get()).await.unwrap();
            }
        };
        let failing = mock([status(failure).after(ms(150))]);
        let (failed, ()) = tokio::join!(failing.via(layer.clone(), get()), others);
        let made = failed.unwrap_err().attempts();
        assert!(attempts.contains(&made), "{made} after {failure}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_sent_once_is_held_whatever_its_path() {
    let layer = throttled();
    let refused = mock([limited(30)]).via(layer.clone().retries(0), at("limited")).await;
    assert_eq!(refused.unwrap_err().reason(), StopReason::RetriesExhausted);
    let server = mock([status(200)]);
    let (read, write) = (server.via(layer.clone(), at("other")), server.via(layer.clone(), post()));
    let once = server.via(layer.clone().retries(0), at("other"));
    _ = tokio::join!(read, write, once);
    let times = server.times();
    assert!(times[0] == 0 && times[1] >= 30_000 && times[2] >= 30_000, "{times:?}");
}

#[tokio::test(start_paused = true)]
async fn a_spent_quota_holds_its_own_path_and_writes_until_the_reset() {
    let layer = throttled();
    let spent = status(200).header("ratelimit", "\"all\";r=0;t=30");
    mock([spent]).via(layer.clone(), at("limited")).await.unwrap();
    let calls = [at("other"), at("limited"), post()].map(async |call| {
        let server = mock([status(200)]);
        server.via(layer.clone(), call).await.unwrap();
        server.elapsed().as_secs()
    });
    assert_eq!(join_all(calls).await, [0, 30, 30]);
}

#[tokio::test(start_paused = true)]
async fn with_a_deadline_a_pause_of_over_65_minutes_is_waited_for_or_blamed_on_it() {
    for (deadline, reason) in [(3 * 3600, StopReason::Success), (60, StopReason::Deadline)] {
        let layer = throttled().deadline(secs(deadline)).record_stats();
        mock([limited(2 * 3600)]).via(layer.clone().retries(0), get()).await.unwrap_err();
        let result = mock([status(200)]).via(layer, get()).await;
        assert_eq!(result.as_ref().map_or_else(RetryError::stats, stats).reason(), reason);
    }
}

#[tokio::test(start_paused = true)]
async fn headers_that_are_no_credential_do_not_split_a_limit() {
    let (layer, server) = (throttled(), mock([limited(30), status(200)]));
    let call = |id| with_header(get(), "x-request-id", id);
    server.via(layer.clone().retries(0), call("1")).await.unwrap_err();
    server.via(layer, call("2")).await.unwrap();
    assert_eq!(server.times(), [0, 30_000]);
}
