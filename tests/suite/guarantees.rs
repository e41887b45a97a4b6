//! The README's first four guarantees, with the default timeouts, in random worlds that have hangs,
//! slow routes, deadlines, callers that stop polling, and a server that finishes abandoned work.

use futures_util::future::join_all;

use crate::support::*;

/// One attempt as the server saw it. Times count from the start of its call.
#[derive(Clone, Debug)]
struct Sent {
    at: Duration,
    status: u16,
    /// When the server is done with it, whether or not the client has stayed.
    done: Duration,
    /// When the client took the answer or left.
    closed: Option<Duration>,
}

#[derive(Clone, Debug)]
struct Call {
    #[expect(dead_code, reason = "a failure prints it")]
    seed: u64,
    method: Method,
    retries: u32,
    deadline: Option<Duration>,
    /// The caller polls once, and then not for this long.
    away: Duration,
    sent: Vec<Sent>,
    ended: Duration,
    succeeded: bool,
}

type Shared = (Instant, Arc<Mutex<Call>>);

/// Notes when the client's end of an attempt goes.
struct Open(Shared, usize);

impl Drop for Open {
    fn drop(&mut self) {
        let (started, call) = &self.0;
        call.lock().unwrap().sent[self.1].closed = Some(started.elapsed());
    }
}

async fn world(seed: u64) -> Vec<Call> {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let [hangs, fails] = [(); 2].map(|()| pick(rng, &[0.0, 0.1, 0.5]));
    let slow = pick(rng, &[9, 12, 25, 45, 100, 300]);
    let dice = Arc::new(Mutex::new(SmallRng::seed_from_u64(!seed)));
    let server = service_fn(move |request: Request<Body>| {
        let (rng, shared) = (&mut *dice.lock().unwrap(), request.extensions().get::<Shared>());
        let (started, call) = shared.unwrap().clone();
        let code = if rng.random_bool(fails) { pick(rng, &[404, 429, 500, 503, 504]) } else { 200 };
        let takes = match request.uri().path() {
            _ if rng.random_bool(hangs) => secs(1 << 20),
            "/slow" => ms(rng.random_range(slow * 800..slow * 1200)),
            _ => ms(rng.random_range(1..900)),
        };
        let (at, mut locked) = (started.elapsed(), call.lock().unwrap());
        locked.sent.push(Sent { at, status: code, done: at + takes, closed: None });
        let (open, done) = (Open((started, call.clone()), locked.sent.len() - 1), sleep(takes));
        async move {
            let (_open, ()) = (open, done.await);
            status(code).run().await
        }
    });
    let client = RetryLayer::default().jitter_seed(seed).layer(server);
    let spread = pick(rng, &[1, 10_000, 1_000_000]);
    let calls = (0..pick(rng, &[1, 3, 40])).map(|_| {
        let call = Call {
            seed,
            method: pick(
                rng,
                &[Method::GET, Method::GET, Method::PUT, Method::DELETE, Method::POST],
            ),
            retries: pick(rng, &[0, 1, 3, 3, 6]),
            deadline: pick(rng, &[None, None, Some(secs(15)), Some(secs(30)), Some(secs(400))]),
            away: secs(pick(rng, &[0, 0, 0, 0, 20, 700])),
            sent: Vec::new(),
            ended: Duration::ZERO,
            succeeded: false,
        };
        let uri = pick(rng, &["http://a.test/quick", "http://a.test/slow"]);
        let options = RetryOptions::new().retries(call.retries);
        let options = call.deadline.into_iter().fold(options, RetryOptions::deadline);
        let request = with(request(call.method.clone(), uri, Body::empty()), options);
        let (start, client) = (ms(rng.random_range(0..spread)), &client);
        async move {
            sleep(start).await;
            let (started, away, call) = (Instant::now(), call.away, Arc::new(Mutex::new(call)));
            let mut sending = Box::pin(client.send(with(request, (started, call.clone()))));
            assert!(futures_util::poll!(&mut sending).is_pending());
            sleep(away).await;
            let succeeded = sending.as_mut().await.is_ok_and(|response| response.status() == 200);
            let ended = started.elapsed();
            // The future is kept, to show that it holds and sends nothing more.
            sleep(secs(1000)).await;
            Call { ended, succeeded, ..call.lock().unwrap().clone() }
        }
    });
    join_all(calls.collect::<Vec<_>>()).await
}

/// Checks every call. `check` says whether a call put the guarantee to the test.
async fn for_all(check: impl Fn(&Call) -> bool) {
    let mut tested = 0;
    for seed in cases(400) {
        tested += world(seed).await.iter().filter(|call| check(call)).count() as u64;
    }
    assert!(tested > cases(400).end / 4, "only {tested} calls");
}

#[tokio::test(start_paused = true)]
async fn an_attempt_is_cancelled_only_for_a_success_or_a_limit() {
    for_all(|call| {
        let silence = secs(if call.method.is_safe() { 120 } else { 600 });
        let cancelled = call.sent.iter().filter(|sent| sent.closed.unwrap() < sent.done);
        let Some(oldest) = cancelled.clone().next() else { return false };
        let limit = call.deadline.unwrap_or(oldest.at + silence);
        assert!(call.succeeded || call.ended >= limit, "{call:?}");
        assert!(cancelled.clone().all(|sent| sent.closed == Some(call.ended)), "{call:?}");
        true
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_write_is_repeated_only_after_its_attempt_has_ended() {
    for_all(|call| {
        let in_turn = call.sent.windows(2).all(|pair| pair[0].done <= pair[1].at);
        assert!(call.method.is_safe() || in_turn, "{call:?}");
        assert!(call.method != Method::POST || call.sent.len() == 1, "{call:?}");
        !call.method.is_safe() && call.sent[0].done > secs(10)
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_first_attempt_goes_at_once_and_the_others_are_within_the_retries() {
    for_all(|call| {
        let most = call.retries as usize + 1;
        assert!(call.sent[0].at.is_zero() && call.sent.len() <= most, "{call:?}");
        most > 1 && call.sent.len() == most
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_first_attempt_has_the_whole_deadline_and_nothing_is_sent_after_it() {
    for_all(|call| {
        let (Some(deadline), first) = (call.deadline, &call.sent[0]) else { return false };
        assert!(call.sent.iter().all(|sent| sent.at < deadline), "{call:?}");
        assert!(call.ended <= deadline.max(call.away), "{call:?}");
        let in_time = first.status == 200 && first.done < deadline;
        assert!(!in_time || call.succeeded && call.ended <= first.done.max(call.away), "{call:?}");
        in_time && first.done > secs(10)
    })
    .await;
}
