//! Groups and the breaker, at any traffic and with members that differ.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{Request, Uri};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_http_retry::{Endpoint, Endpoints, RetryLayer};

use super::{
    plain::{Plain, Throttle},
    world::{Answer, Bucket, Client, Hit, REFUSED, Req, Run, World},
};

pub const MEMBERS: [&str; 3] = ["http://a.test/", "http://b.test/", "http://c.test/"];

/// A scenario's name, the least that a test accepts, and its percentage for a seed.
pub type Scenario = (&'static str, f64, fn(u64) -> f64);

pub const SCENARIOS: [Scenario; 7] = [
    ("One of three is dead, and a POST comes every 10 s: % success", 90.0, |seed| {
        let posts = World { head: |_| Request::post(MEMBERS[0]), ..World::poisson(0.1, 4e3, seed) };
        all(run(posts, balanced(), first_answers(Answer::new(REFUSED, 0.001))))
    }),
    ("`in_order`, the first hangs, and callers leave after 5 s: % success", 93.0, |seed| {
        let world = World { leave_after: Some(5.0), ..World::poisson(5.0, 1200.0, seed) };
        all(run(world, in_order(), first_answers(Answer::new(200, 1e4))))
    }),
    ("One of three answers every request with a quick 429: % success", 99.0, |seed| {
        all(run(
            World::poisson(100.0, 60.0, seed),
            balanced(),
            first_answers(Answer::new(429, 0.001)),
        ))
    }),
    ("`in_order`, and the first is out of quota: % success", 100.0, |seed| {
        let spent = Answer::new(429, 0.02).header("retry-after", 3600);
        all(run(World::poisson(20.0, 120.0, seed), in_order(), first_answers(spent)))
    }),
    (
        "Three keys and a throttled batch: % of their quotas used, or 0 if a call is lost",
        80.0,
        |seed| {
            let keys = ["0", "1", "2"].map(|key| Endpoint::new(MEMBERS[0]).header("api-key", key));
            let layer =
                RetryLayer::default().throttle().endpoints(Endpoints::balanced(keys).unwrap());
            let mut quotas = [10.0, 20.0, 30.0].map(|rate| Bucket::new(rate, rate));
            let run = run(World::batch(6000, 50, seed), layer, move |mut hit| {
                let key = usize::from(hit.request.headers()["api-key"].as_bytes()[0] - b'0');
                hit.answer(if quotas[key].admits(hit.at) { 200 } else { 429 })
            });
            if run.lost() > 0.0 { 0.0 } else { 100.0 * 99.0 / run.duration() }
        },
    ),
    (
        "The breaker, 20 calls a second to a broken path: % success on a quiet, healthy one",
        100.0,
        |seed| {
            let head =
                |call| Request::get(["http://a.test/bad", "http://a.test/good"][call % 41 / 40]);
            let world = World { head, ..World::poisson(20.5, 200.0, seed) };
            let server = |mut hit: Hit<'_>| hit.answer(if hit.call % 41 == 40 { 200 } else { 500 });
            run(world, RetryLayer::default().circuit_breaker(), server)
                .success(|call| call.id % 41 == 40)
        },
    ),
    (
        "The breaker, a silent host, and callers that leave after 5 s: % of calls not sent",
        90.0,
        |seed| {
            let world = World { leave_after: Some(5.0), ..World::poisson(20.0, 300.0, seed) };
            let layer = RetryLayer::default().circuit_breaker();
            100.0 * (1.0 - run(world, layer, |_| Answer::new(200, 1e4)).load())
        },
    ),
];

fn balanced() -> RetryLayer {
    RetryLayer::default().endpoints(Endpoints::balanced(MEMBERS).unwrap())
}

fn in_order() -> RetryLayer {
    RetryLayer::default().endpoints(Endpoints::in_order(MEMBERS).unwrap())
}

fn first_answers(answer: Answer) -> impl FnMut(Hit<'_>) -> Answer + Send {
    move |mut hit| if hit.host == "a.test" { answer.clone() } else { hit.answer(200) }
}

fn all(run: Run) -> f64 {
    run.success(|_| true)
}

fn run(
    world: World,
    layer: RetryLayer,
    server: impl FnMut(Hit<'_>) -> Answer + Send + 'static,
) -> Run {
    let client = |server, seed| layer.clone().jitter_seed(seed).layer(server).map_err(Into::into);
    world.run(|server, seed| Client::new(client(server, seed)), server)
}

/// Three members, of which one or two are in trouble, at 1 call a minute to 1000 a second.
#[derive(Clone, Debug)]
pub struct DrawnGroup {
    world: World,
    pub is_balanced: bool,
    pub is_post: bool,
    latency: f64,
    /// Each member's share of failures, their status and their latency.
    faults: [(f64, u16, f64); 3],
}

impl DrawnGroup {
    pub fn new(seed: u64, calls: f64) -> Self {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let mut spread = |low: f64, high: f64| rng.random_range(low.ln()..high.ln()).exp();
        let (rate, latency) = (spread(1.0 / 60.0, 1000.0), spread(0.005, 2.0));
        let mut faults = [(0.0, 200, 0.0); 3];
        for _ in 0..2 {
            let kinds = [(REFUSED, 0.001), (500, latency), (503, 0.001), (429, 0.001), (504, 1e4)];
            let (status, latency) = kinds[rng.random_range(0..kinds.len())];
            faults[rng.random_range(0..3)] =
                (rng.random_range(0.05..2f64).min(1.0), status, latency);
        }
        let is_post = rng.random_bool(0.3);
        let head: fn(usize) -> _ =
            if is_post { |_| Request::post(MEMBERS[0]) } else { |_| Request::get(MEMBERS[0]) };
        let world = World { head, ..World::poisson(rate, calls / rate, seed) };
        Self { world, is_balanced: rng.random(), is_post, latency, faults }
    }

    /// The percentages of calls that succeed with a group, and with round robin under plain retrying.
    pub fn score(&self) -> (f64, f64) {
        let Self { faults, latency, .. } = *self;
        let server = move |mut hit: Hit<'_>| {
            let (share, status, after) = faults[usize::from(hit.host.as_bytes()[0] - b'a')];
            if hit.rng.random_bool(share) {
                hit.answer_in(status, after)
            } else {
                hit.answer_in(200, latency)
            }
        };
        let round_robin = |server, seed| {
            let turn = Arc::new(AtomicUsize::new(0));
            let address = move |mut request: Req| {
                *request.uri_mut() = Uri::from_static(MEMBERS[turn.fetch_add(1, Relaxed) % 3]);
                request
            };
            let once = ServiceBuilder::new().timeout(Duration::from_secs(10)).map_request(address);
            match self.is_post {
                true => Client::new(once.service(server)),
                false => Client::new(tower::retry::Retry::new(
                    Plain::new(seed, Throttle::None),
                    once.service(server),
                )),
            }
        };
        let layer = if self.is_balanced { balanced() } else { in_order() };
        (all(run(self.world, layer, server)), all(self.world.run(round_robin, server)))
    }
}
