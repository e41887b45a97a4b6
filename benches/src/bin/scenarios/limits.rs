//! Batches and steady traffic into rate limits.

use crate::{
    Scenario,
    world::{Answer, Bucket, Hit, World},
};

#[derive(Clone, Copy)]
pub enum Limit {
    /// A rate and a burst. It says `Retry-After: 1` if it `names_delay`.
    Bucket { rate: f64, burst: f64, names_delay: bool },
    /// So many requests in each window of so many seconds, perhaps with quota headers.
    Window { size: u64, seconds: f64, announced: bool },
}

#[derive(Clone, Copy)]
pub struct Batch {
    pub calls: usize,
    pub workers: usize,
    pub clients: usize,
    pub latency: f64,
    pub limit: Limit,
}

const fn bucket(rate: f64, burst: f64, names_delay: bool) -> Limit {
    Limit::Bucket { rate, burst, names_delay }
}

const fn window(size: u64, seconds: f64, announced: bool) -> Limit {
    Limit::Window { size, seconds, announced }
}

pub const USUAL: Batch = Batch {
    calls: 5000,
    workers: 200,
    clients: 1,
    latency: 0.02,
    limit: bucket(100.0, 100.0, true),
};
const BY_THE_MINUTE: Batch =
    Batch { calls: 3000, workers: 50, limit: window(600, 60.0, false), ..USUAL };

pub const BATCHES: [(&str, Batch); 9] = [
    ("100/s, burst 100", USUAL),
    ("100/s, burst 5", Batch { limit: bucket(100.0, 5.0, true), ..USUAL }),
    ("100/s, burst 5, no `Retry-After`", Batch { limit: bucket(100.0, 5.0, false), ..USUAL }),
    (
        "10/s, answers take 2 s",
        Batch { calls: 2000, workers: 100, latency: 2.0, limit: bucket(10.0, 10.0, true), ..USUAL },
    ),
    ("600 a minute", BY_THE_MINUTE),
    ("100 a second", Batch { limit: window(100, 1.0, false), ..USUAL }),
    ("100/s, four clients", Batch { calls: 10_000, clients: 4, ..USUAL }),
    ("600 a minute, announced", Batch { limit: window(600, 60.0, true), ..BY_THE_MINUTE }),
    ("100 a second, announced", Batch { limit: window(100, 1.0, true), ..USUAL }),
];

impl Limit {
    pub fn server(self, latency: f64) -> impl FnMut(Hit<'_>) -> Answer {
        let (mut bucket, mut window, mut used) = (None, 0, 0);
        move |mut hit| match self {
            Self::Bucket { rate, burst, names_delay } => {
                match bucket.get_or_insert(Bucket::new(rate, burst)).admits(hit.at) {
                    true => hit.answer_in(200, latency),
                    false => Answer {
                        retry_after: names_delay.then_some(1),
                        ..hit.answer_in(429, latency)
                    },
                }
            }
            Self::Window { size, seconds, announced } => {
                let current = (hit.at / seconds) as u64;
                (window, used) = (current, if current == window { used + 1 } else { 1 });
                let reset = ((window + 1) as f64 * seconds - hit.at).ceil() as u64;
                Answer {
                    retry_after: (used > size).then_some(reset),
                    quota: announced.then_some((size.saturating_sub(used), reset)),
                    ..hit.answer_in(if used > size { 429 } else { 200 }, latency)
                }
            }
        }
    }
}

impl Batch {
    /// The least time in which the limit lets every call through.
    fn ideal(&self) -> f64 {
        self.latency
            + match self.limit {
                Limit::Bucket { rate, burst, .. } => (self.calls as f64 - burst) / rate,
                Limit::Window { size, seconds, .. } => {
                    ((self.calls as u64 - 1) / size) as f64 * seconds
                }
            }
    }

    /// Calls lost, requests refused, and the time over the ideal.
    pub fn scenario(self) -> Scenario {
        Box::new(move |who, seed, paused| {
            let world = World {
                clients: self.clients,
                paused,
                ..World::batch(self.calls, self.workers, seed)
            };
            let run = world.run(who.untimed(), self.limit.server(self.latency));
            vec![run.lost(), run.count(429), run.duration() / self.ideal()]
        })
    }
}

/// Calls completed and attempts wasted, of `calls` at once into 50 a second.
pub fn at_once(calls: usize) -> Scenario {
    Box::new(move |who, seed, _| {
        let run = World::batch(calls, calls, seed)
            .run(who.untimed(), bucket(50.0, 50.0, true).server(0.02));
        vec![run.count(200), run.count(429)]
    })
}

/// At twice a limit of 100/s, after the first minute: the mean time to fail, and the percentage of
/// the limit that is used. Then the attempts for each call.
pub fn gateway() -> Scenario {
    Box::new(|who, seed, _| {
        let run = World::poisson(200.0, 180.0, seed).run(who.untimed(), USUAL.limit.server(0.02));
        let failed = run.calls.iter().filter(|call| call.at > 60.0 && !call.succeeded);
        let served =
            run.attempts.iter().filter(|(at, status)| (60.0..180.0).contains(at) && *status == 200);
        let to_fail = crate::mean(failed.map(|call| call.latency).collect());
        vec![to_fail, served.count() as f64 / 120.0, run.load()]
    })
}
