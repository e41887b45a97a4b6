//! Random faults, bodies, settings, cancellations and layers, against the crate's promises.
//!
//! `CASES=1000000 cargo test --release --all-features simulation` runs a long one.

use futures_util::future::join_all;
use tokio::sync::Semaphore;
use tower::{limit::ConcurrencyLimit, util::BoxCloneSyncService};

use crate::support::*;

type Stack = BoxCloneSyncService<Request<Body>, Response<Body>, BoxError>;

const GROUP: [&str; 3] = ["http://a.test", "http://b.test", "http://c.test"];
const FILE: &str = "the whole response";

/// One call, and what the server saw of it. It travels as a request extension.
struct Plan {
    method: Method,
    key: bool,
    may_go_to: &'static [&'static str],
    body: Bytes,
    /// Each request for this call, other than a resume: when it came, and if it was processed.
    arrivals: Log<(Instant, bool)>,
}

fn layered<S>(service: S) -> Stack
where
    S: tower::Service<Request<Body>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
    S::Response: axum::response::IntoResponse,
{
    Stack::new(
        service.map_response(axum::response::IntoResponse::into_response).map_err(Into::into),
    )
}

fn server(seed: u64) -> Stack {
    let rng = Arc::new(Mutex::new(SmallRng::seed_from_u64(!seed)));
    Stack::new(service_fn(move |request: Request<Body>| {
        let (mut rng, (head, mut body)) = (rng.lock().unwrap(), request.into_parts());
        let plan = head.extensions.get::<Arc<Plan>>().expect("extensions are kept").clone();
        assert!(
            head.method == plan.method
                && plan.may_go_to.iter().any(|origin| head.uri == *format!("{origin}/p?q"))
                && head.headers["x-id"] == "7",
            "seed {seed}"
        );

        let range = head
            .headers
            .get("range")
            .map(|range| range.to_str().unwrap()[6..].split('-').next().unwrap().parse().unwrap());
        let good = match range {
            None => status(200).header("content-length", &FILE.len().to_string()),
            Some(start) => status(206).header(
                "content-range",
                &format!("bytes {start}-{}/{}", FILE.len() - 1, FILE.len()),
            ),
        };
        let rest = &FILE[range.unwrap_or(0)..];
        let good = |pieces: Vec<Piece>| good.clone().header("etag", "\"1\"").body(pieces);
        let (fault, some) =
            (rng.random_range(0..11), data(&rest[..rng.random_range(0..rest.len())]));
        let step = match fault {
            0 => refused(),
            1 => reset(),
            2 => status(503).body([data("busy"), pick(&mut rng, &[STALL, CUT, data("")])]),
            3 => status(429).header("retry-after", pick(&mut rng, &["0", "1", "500"])),
            4 => status(404).header("ratelimit", pick(&mut rng, &["a;r=0;t=1", "a;r=2;t=30"])),
            5 | 6 => good(vec![some, pick(&mut rng, &[STALL, CUT])]),
            _ => good(vec![data(rest)]),
        };
        let step = if fault == 7 {
            hang()
        } else {
            step.after(ms(pick(&mut rng, &[0, 5, 80, 900, 15_000])))
        };
        if range.is_none() {
            plan.arrivals.push((Instant::now(), fault != 0));
        }
        let frames = if fault == 0 { 0 } else { pick(&mut rng, &[0, 1, 3, usize::MAX]) };
        async move {
            let mut read = Read::default();
            read.more(&mut body, frames).await;
            // As hyper does, go on with the upload after the response.
            tokio::spawn(async move {
                read.more(&mut body, usize::MAX).await;
                plan.wrong_body(&read);
            });
            step.run().await
        }
    }))
}

static WRONG_BODIES: AtomicUsize = AtomicUsize::new(0);

impl Plan {
    fn wrong_body(&self, read: &Read) {
        let right =
            self.body.starts_with(&read.bytes) && (!read.clean_end || read.bytes == self.body);
        WRONG_BODIES.fetch_add(usize::from(!right), SeqCst);
    }
}

async fn one_case(seed: u64) -> usize {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let (hedge, buffer, resume) =
        (rng.random_bool(0.3), rng.random_bool(0.3), rng.random_bool(0.4));
    let mode = pick(
        rng,
        &[UnsafeMethods::Never, UnsafeMethods::WhenUnprocessed, UnsafeMethods::WithIdempotencyKey],
    );
    let retries = pick(rng, &[0, 1, 3, 6]);
    // A limit that is `None` is left to the default.
    let deadline = rng.random_bool(0.6).then(|| ms(pick(rng, &[0, 400, 3000, 60_000])));
    let attempt_timeout =
        rng.random_bool(0.5).then(|| pick(rng, &[Duration::MAX, ms(50), secs(10)]));
    let budget = Budget::default().passes(pick(rng, &[0, 3]));
    let mut retry = RetryLayer::default()
        .jitter_seed(seed)
        .retries(retries)
        .settings(RetrySettings { deadline, attempt_timeout, ..Default::default() })
        .base_delay(ms(pick(rng, &[0, 20, 300])))
        .retry_after(pick(rng, &[RetryAfter::Capped, RetryAfter::Strict, RetryAfter::Ignore]))
        .replay_limit(pick(rng, &[0, 25, 1000]))
        .unsafe_methods(mode)
        .budget(budget.clone())
        .record_stats();
    if rng.random_bool(0.3) {
        retry = retry.return_last_response();
    }
    if rng.random_bool(0.2) {
        retry = retry.prepare_retry(|head, _| async {
            sleep(ms(30)).await;
            Ok(head)
        });
    }

    let grouped = rng.random_bool(0.4);
    if grouped {
        let group = if rng.random_bool(0.5) {
            Endpoints::balanced(GROUP)
        } else {
            Endpoints::in_order(GROUP)
        };
        retry = retry.endpoints(group.unwrap());
    }
    let (throttle, circuit_breaker) = (Some(rng.random_bool(0.3)), Some(rng.random_bool(0.3)));
    let ends = Log::new();
    let log = ends.clone();
    retry = retry
        .settings(RetrySettings { throttle, circuit_breaker, ..Default::default() })
        .on_end(move |head, _| _ = head.headers().get("range").is_none().then(|| log.push(())));

    let permits = pick(rng, &[1, 2, 100]);
    let semaphore = Arc::new(Semaphore::new(permits));
    let mut stack = Stack::new(ConcurrencyLimit::with_semaphore(server(seed), semaphore.clone()));
    if buffer {
        stack = layered(BufferResponseLayer::default().layer(stack));
    }
    if hedge {
        stack = layered(
            HedgeLayer::default()
                .fixed_delay(ms(40))
                .max_extra_load(1.0)
                .hedge_writes()
                .layer(stack),
        );
    }
    let client = retry.layer(stack);
    let mut stack = layered(service_fn(move |request| client.send(request)));
    if resume && !buffer {
        stack = layered(ResumeLayer::default().layer(stack));
    }

    let calls = (0..pick(rng, &[1, 2, 8, 30])).map(|_| {
        let method =
            pick(rng, &[Method::GET, Method::GET, Method::QUERY, Method::PUT, Method::POST]);
        let body = pattern(if method == Method::GET { 0 } else { 50 });
        let pieces: Vec<_> = body
            .chunks(10)
            .flat_map(|chunk| [data(chunk.to_vec()), Piece::Pause(ms(pick(rng, &[0, 10, 70])))])
            .collect();
        let may_go_to: &[&str] = match rng.random_range(0..4) {
            0 => &["http://outside.test"],
            _ if grouped => &GROUP,
            _ => &GROUP[..1],
        };
        let uri = format!("{}/p?q", may_go_to[0]);
        let mut request = Request::builder().method(&method).uri(uri).header("x-id", 7);
        let sent = match if body.is_empty() { 0 } else { rng.random_range(0..4) } {
            0 => Body::from(body.clone()),
            1 => streamed(pieces),
            2 => streamed(pieces.into_iter().take(4).chain([CUT])),
            _ => {
                let again = pieces.clone();
                request = request.extension(BodyFactory::new(move || {
                    std::future::ready(Ok(streamed(again.clone())))
                }));
                streamed(pieces)
            }
        };
        let plan = Arc::new(Plan {
            method,
            key: rng.random_bool(0.2),
            may_go_to,
            body,
            arrivals: Log::new(),
        });
        if plan.key {
            request = request.header("idempotency-key", "k");
        }
        let call = stack.clone().oneshot(request.extension(plan.clone()).body(sent).unwrap());
        let cancel = ms(pick(rng, &[3, 100, 700, 12_000, 1 << 30, 1 << 30, 1 << 30]));
        async move {
            let started = Instant::now();
            let result = tokio::time::timeout(cancel, call).await.ok();
            assert!(started.elapsed() <= deadline.unwrap_or(secs(100_000)), "seed {seed}: it ends");
            let ended = Instant::now();
            let attempts = result.as_ref().map(|result| match result {
                Ok(response) => stats(response).attempts(),
                Err(error) => RetryError::find(&**error).unwrap().attempts(),
            });
            if let Some(Ok(response)) =
                result.filter(|result| result.as_ref().is_ok_and(|r| r.status() == 200))
            {
                let read =
                    tokio::time::timeout(secs(100_000), Read::all(response.into_body())).await;
                assert!(read.is_ok() || !(resume || buffer), "seed {seed}: the body hangs");
                assert!(
                    read.iter().all(|read| FILE.as_bytes().starts_with(&read.bytes)
                        && (!read.clean_end || read.bytes == FILE.as_bytes())),
                    "seed {seed}"
                );
            }
            (plan, attempts, ended)
        }
    });
    let ended = join_all(calls.collect::<Vec<_>>()).await;
    sleep(secs(60)).await;

    assert_eq!(ends.len(), ended.len(), "seed {seed}: each call ends once");
    let mut retried = 0;
    for (plan, attempts, ended) in ended {
        assert_eq!(Arc::strong_count(&plan), 1, "seed {seed}: something still holds the request");
        let arrivals = plan.arrivals.take();
        let copies = if hedge && plan.method != Method::POST { 2 } else { 1 };
        let sent = arrivals.len() as u32;
        assert!(
            (sent <= (retries + 1) * copies || throttle == Some(true) && retries > 0)
                && arrivals.iter().all(|(at, _)| *at <= ended),
            "seed {seed}"
        );
        assert!(
            attempts.is_none_or(|attempts| (attempts..=attempts * copies).contains(&sent)),
            "seed {seed}: the stats are true"
        );
        if plan.method == Method::POST && !(plan.key && mode == UnsafeMethods::WithIdempotencyKey) {
            let counted =
                arrivals.iter().filter(|(_, processed)| *processed || mode == UnsafeMethods::Never);
            assert!(counted.count() <= 1, "seed {seed}: an unsafe request was repeated");
        }
        retried += usize::from(sent > 1);
    }
    assert_eq!(
        (WRONG_BODIES.load(SeqCst), semaphore.available_permits()),
        (0, permits),
        "seed {seed}"
    );
    // A call that left anything behind would keep its host's entry, however well the host is.
    let healthy =
        RetryLayer::default().budget(budget.clone()).layer(service_fn(|_| status(200).run()));
    sleep(secs(1000)).await;
    for origin in GROUP.into_iter().chain(["http://outside.test"]) {
        healthy.send(request(Method::GET, origin, Body::empty())).await.unwrap();
    }
    let left = format!("failing_hosts: {} ", usize::from(grouped));
    let debug = format!("{budget:?}");
    assert!(debug.contains("failing_hosts: 0") || debug.contains(&left), "seed {seed}: {debug}");
    assert_eq!(budget.hosts(), [], "seed {seed}");
    retried
}

#[tokio::test(start_paused = true)]
async fn every_promise_holds() {
    let mut retried = 0;
    for seed in cases(1500) {
        retried += one_case(seed).await;
    }
    assert!(retried as u64 > cases(1500).end / 4, "the cases exercise retries");
}
