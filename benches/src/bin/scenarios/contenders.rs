//! Every library, with 3 retries, the same backoff, and `Retry-After` where it can be read.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use backon::Retryable;
use benches::{ms, secs};
use http::{Request, Response};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tower::{
    BoxError, Layer, Service, ServiceExt,
    retry::budget::{Budget as _, TpsBudget},
    service_fn,
    timeout::Timeout,
    util::BoxCloneSyncService,
};
use tower_http_retry::{Budget, RetryLayer};
use tower_resilience_retry::{FnInterval, RetryBudgetBuilder};

pub type Req = Request<String>;
pub type Res = Response<String>;
pub type Client = BoxCloneSyncService<Req, Res, BoxError>;

#[derive(Clone, Copy)]
pub enum Contender {
    Ours,
    OursWithoutPasses,
    NoRetries,
    Tower,
    TowerTps,
    TowerGrpcThrottle,
    Resilience,
    ResilienceBucket,
    ResilienceAimd,
    Backon,
}

use Contender::*;

pub const ALL: [Contender; 10] = [
    Ours,
    OursWithoutPasses,
    NoRetries,
    Tower,
    TowerTps,
    TowerGrpcThrottle,
    Resilience,
    ResilienceBucket,
    ResilienceAimd,
    Backon,
];

/// Seeded randomness that tasks share.
#[derive(Clone)]
pub struct Dice(Arc<Mutex<SmallRng>>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(SmallRng::seed_from_u64(seed))))
    }

    pub fn roll<T>(&self, roll: impl FnOnce(&mut SmallRng) -> T) -> T {
        roll(&mut self.0.lock().unwrap())
    }

    fn backoff(&self, retry: usize) -> Duration {
        self.roll(|rng| rng.random_range(Duration::ZERO..=ms(300 << retry)))
    }

    fn hint(&self, response: &Res) -> Option<Duration> {
        let hint = secs(response.headers().get("retry-after")?.to_str().ok()?.parse().ok()?);
        Some(self.roll(|rng| rng.random_range(hint..=hint + hint / 10)))
    }
}

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Ours => "tower-http-retry",
            OursWithoutPasses => "with `passes(0)`",
            NoRetries => "No retries",
            Tower => "tower",
            TowerTps => "tower + TpsBudget",
            TowerGrpcThrottle => "tower + gRPC throttle",
            Resilience => "tower-resilience",
            ResilienceBucket => "tower-resilience + bucket",
            ResilienceAimd => "tower-resilience + AIMD",
            Backon => "backon",
        }
    }

    pub fn wrap(self, server: Client, timeout: Duration, seed: u64) -> Client {
        let (dice, timed) = (Dice::new(seed), Timeout::new(server.clone(), timeout));
        let ours = |layer: RetryLayer| {
            Client::new(
                layer.attempt_timeout(timeout).jitter_seed(seed).layer(server).map_err(Into::into),
            )
        };
        let tower = |throttle| {
            Client::new(tower::retry::Retry::new(
                TowerPolicy { retries: 0, dice: dice.clone(), throttle },
                timed.clone(),
            ))
        };
        match self {
            Ours => ours(RetryLayer::default()),
            OursWithoutPasses => ours(RetryLayer::default().budget(Budget::default().passes(0))),
            NoRetries => Client::new(timed),
            Tower => tower(Throttle::None),
            TowerTps => tower(Throttle::Tps(Arc::default())),
            TowerGrpcThrottle => tower(Throttle::Grpc(Arc::new(Mutex::new(10.0)))),
            Resilience | ResilienceBucket | ResilienceAimd => {
                // Its backoff cannot see the response, so it cannot honour Retry-After.
                let mut layer = tower_resilience_retry::RetryLayer::<Req, Res, BoxError>::builder()
                    .max_attempts(4)
                    .backoff(FnInterval::new(move |retry| dice.backoff(retry)))
                    .retry_on_response(|response| !response.status().is_success());
                if let ResilienceAimd = self {
                    layer = layer.budget(RetryBudgetBuilder::new().aimd().build().unwrap());
                } else if let ResilienceBucket = self {
                    // Its refill reads the system clock, so its default of 10 a second is fed in from here.
                    let bucket = RetryBudgetBuilder::new()
                        .token_bucket()
                        .tokens_per_second(0.0)
                        .build()
                        .unwrap();
                    layer = layer.budget(bucket.clone());
                    tokio::spawn(async move {
                        loop {
                            tokio::time::sleep(ms(100)).await;
                            bucket.deposit();
                        }
                    });
                }
                Client::new(layer.build().layer(timed))
            }
            Backon => Client::new(service_fn(move |request: Req| {
                let (timed, dice, hints) = (timed.clone(), dice.clone(), dice.clone());
                let attempt = move || {
                    let (response, hints) =
                        (Client::new(timed.clone()).call(request.clone()), hints.clone());
                    async move {
                        let response = response.await.map_err(|_| None)?;
                        if response.status().is_success() {
                            Ok(response)
                        } else {
                            Err(hints.hint(&response))
                        }
                    }
                };
                let delays = [0, 1, 2].map(|retry| dice.backoff(retry)).into_iter();
                let retrying = attempt
                    .retry(delays)
                    .adjust(|hint, delay| delay.map(|delay| hint.unwrap_or(delay)));
                async { retrying.await.map_err(|_| "gave up".into()) }
            })),
        }
    }
}

#[derive(Clone)]
enum Throttle {
    None,
    Tps(Arc<TpsBudget>),
    /// gRFC A6, with its example of 10 tokens and a ratio of 0.1.
    Grpc(Arc<Mutex<f64>>),
}

#[derive(Clone)]
struct TowerPolicy {
    retries: usize,
    dice: Dice,
    throttle: Throttle,
}

impl tower::retry::Policy<Req, Res, BoxError> for TowerPolicy {
    type Future = tokio::time::Sleep;

    fn retry(&mut self, _: &mut Req, result: &mut Result<Res, BoxError>) -> Option<Self::Future> {
        let succeeded = result.as_ref().is_ok_and(|response| response.status().is_success());
        let wanted = !succeeded && self.retries < 3;
        let allowed = match &self.throttle {
            Throttle::None => true,
            Throttle::Tps(budget) => {
                // Of the two usual readings, depositing for every call saves the more calls.
                if self.retries == 0 {
                    budget.deposit();
                }
                wanted && budget.withdraw()
            }
            Throttle::Grpc(tokens) => {
                let mut tokens = tokens.lock().unwrap();
                *tokens = (*tokens + if succeeded { 0.1 } else { -1.0 }).clamp(0.0, 10.0);
                *tokens > 5.0
            }
        };
        (wanted && allowed).then(|| {
            let hint = result.as_ref().ok().and_then(|response| self.dice.hint(response));
            self.retries += 1;
            tokio::time::sleep(hint.unwrap_or_else(|| self.dice.backoff(self.retries - 1)))
        })
    }

    fn clone_request(&mut self, request: &Req) -> Option<Req> {
        Some(request.clone())
    }
}
