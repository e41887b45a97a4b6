//! Worlds that nobody tuned on, in which the default layer meets plain retrying and no retries.

use std::{ops::Range, time::Duration};

use http::Request;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tower::{Layer, ServiceExt, timeout::Timeout};
use tower_http_retry::RetryLayer;

use super::{
    plain::{Plain, Throttle},
    world::{Answer, Bucket, Client, Load, REFUSED, Run, World},
};

const HANG: Duration = Duration::from_secs(10_000);

#[derive(Clone, Debug)]
pub struct Drawn {
    pub world: World,
    pub latency: f64,
    /// When every attempt fails, and how.
    pub blip: Option<(Range<f64>, u16)>,
    /// The share of attempts that fail, and how.
    pub flaky: Option<(f64, u16)>,
    /// One call in this many goes to a route that always answers 500.
    pub broken_route: Option<usize>,
    /// Requests a second, and the burst.
    pub limit: Option<(f64, f64)>,
    /// The share of attempts that get no answer.
    pub hangs: Option<f64>,
    /// How long `/slow` takes, which one call in ten asks for.
    pub slow_route: Option<f64>,
    pub deadline: Option<Duration>,
}

/// The percentages of calls that succeeded, and the attempts for each call.
#[derive(Debug)]
pub struct Scores {
    pub ours: (f64, f64),
    pub plain: (f64, f64),
    pub bare: f64,
    /// Three standard errors of a difference between two of the percentages, and half a point.
    pub noise: f64,
    /// The host never said that it was overloaded, no attempt hung, and at most half of plain retrying's attempts failed.
    pub promised: bool,
}

impl Drawn {
    /// A world of at most about `max_calls` calls.
    pub fn new(seed: u64, max_calls: f64) -> Self {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let mut spread = |low: f64, high: f64| rng.random_range(low.ln()..high.ln()).exp();
        let (rate, latency) = (spread(1.0, 3000f64.min(max_calls / 20.0)), spread(0.001, 5.0));
        let (clients, blip_length) = (spread(1.0, 101.0) as usize, spread(0.2, 20.0));
        let (limit, burst) = (rate * spread(0.3, 3.0), spread(1.0, 200.0));
        let seconds = (max_calls / rate).min(300.0);
        let workers = (rate * latency).ceil() as usize;
        let load = match rng.random_bool(0.5) {
            true => Load::Poisson { rate, seconds },
            false => Load::Batch { calls: (rate * seconds) as usize, workers },
        };
        let mut failure = || [500, 502, 503, 504, REFUSED][rng.random_range(0..5)];
        let (in_blip, when_flaky) = (failure(), failure());
        let (faults, start) = (rng.random_range(1..16), rng.random_range(0.0..5.0));
        Self {
            world: World {
                clients,
                head: |call| Request::get(["http://a.test/", "http://a.test/slow"][call % 10 / 9]),
                idle: rng.random_bool(0.2).then_some((100, 60.0)),
                ..World::new(load, seed)
            },
            latency,
            blip: (faults & 1 != 0).then_some((start..start + blip_length, in_blip)),
            flaky: (faults & 2 != 0).then(|| (rng.random_range(0.01..0.6), when_flaky)),
            broken_route: (faults & 4 != 0 && rng.random_bool(0.6))
                .then(|| rng.random_range(3..50)),
            limit: (faults & 8 != 0 && rng.random_bool(0.6)).then_some((limit, burst)),
            hangs: rng.random_bool(0.3).then(|| rng.random_range(0.01..0.4)),
            slow_route: rng.random_bool(0.3).then(|| rng.random_range(8.0..70.0)),
            deadline: rng.random_bool(0.3).then(|| Duration::from_secs(rng.random_range(15..90))),
        }
    }

    pub fn score(&self) -> Scores {
        let ours = self.run(|server, seed| {
            let layer = self.deadline.into_iter().fold(RetryLayer::default(), RetryLayer::deadline);
            Client::new(layer.jitter_seed(seed).layer(server).map_err(Into::into))
        });
        // The peers get the attempt timeout that someone who knew this world would choose.
        let slowest = self.slow_route.unwrap_or(0.0).max(self.latency) * 1.6;
        let attempt_timeout = Duration::from_secs_f64(slowest.max(10.0));
        let limited = |client| Client::new(Timeout::new(client, self.deadline.unwrap_or(HANG / 2)));
        let plain = self.run(|server, seed| {
            let (policy, server) =
                (Plain::new(seed, Throttle::None), Timeout::new(server, attempt_timeout));
            limited(Client::new(tower::retry::Retry::new(policy, server)))
        });
        let bare = self.run(|server, _| limited(server)).success(|_| true);
        let figures = |run: &Run| (run.success(|_| true), run.load());
        let share = plain.success(|_| true).min(ours.success(|_| true)) / 100.0;
        let overloaded = [&ours, &plain].iter().any(|run| run.count(503) + run.count(429) > 0.0);
        Scores {
            ours: figures(&ours),
            plain: figures(&plain),
            bare,
            noise: 0.5 + 300.0 * (2.0 * share * (1.0 - share) / plain.calls.len() as f64).sqrt(),
            promised: !overloaded
                && self.hangs.is_none()
                && plain.count(200) >= plain.attempts.len() as f64 / 2.0,
        }
    }

    fn run(&self, wrap: impl Fn(Client, u64) -> Client) -> Run {
        let (drawn, mut bucket) =
            (self.clone(), self.limit.map(|(rate, burst)| Bucket::new(rate, burst)));
        self.world.run(wrap, move |mut hit| {
            let status = match (&drawn.blip, drawn.flaky) {
                (Some((blip, status)), _) if blip.contains(&hit.at) => *status,
                _ if bucket.as_mut().is_some_and(|bucket| !bucket.admits(hit.at)) => 429,
                _ if drawn.broken_route.is_some_and(|every| hit.call % every == 0) => 500,
                (_, Some((share, status))) if hit.rng.random_bool(share) => status,
                _ => 200,
            };
            let latency = match drawn.slow_route.filter(|_| hit.request.uri().path() == "/slow") {
                _ if drawn.hangs.is_some_and(|share| hit.rng.random_bool(share)) => {
                    return Answer::new(504, HANG.as_secs_f64());
                }
                slow => slow.filter(|_| status == 200).unwrap_or(drawn.latency),
            };
            let answer = hit.answer_in(status, latency);
            if status == 429 { answer.header("retry-after", 1) } else { answer }
        })
    }
}

impl Scores {
    /// By how many points the layer falls short of the bare client, or of plain retrying where
    /// it is expected to match that, beyond the noise.
    pub fn shortfall(&self) -> f64 {
        let promised = if self.promised { self.plain.0.max(self.bare) } else { self.bare };
        promised - self.ours.0 - self.noise
    }
}
