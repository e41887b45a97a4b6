//! Every library, with 3 retries, the same backoff, and `Retry-After` where it can be read.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use backon::Retryable;
use benches::{ms, secs};
use seatbelt::{RecoveryInfo, ResilienceContext};
use tower::{
    BoxError, Layer, Service, ServiceBuilder, ServiceExt, retry::Retry, service_fn,
    timeout::Timeout,
};
use tower_http_retry::{Budget, RetryLayer};
use tower_resilience_adaptive::{AdaptiveLimiterLayer, Aimd};
use tower_resilience_circuitbreaker::CircuitBreakerLayer;
use tower_resilience_retry::{FnInterval, RetryBudgetBuilder};

use crate::{
    plain::{Plain, Throttle, backoff, hint},
    world::{Client, Dice, Req, Res},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    Ours,
    OursWithoutPasses,
    Throttled,
    WithBreaker,
    NoRetries,
    Tower,
    TowerTps,
    TowerGrpcThrottle,
    ResilienceBucket,
    ResilienceAimd,
    Backon,
    // These read the system's clock, so they run in real time.
    Seatbelt,
    SeatbeltBreaker,
    ResilienceBreaker,
    ResilienceAdaptive,
    AwsAdaptive,
}

use Contender::*;

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Ours => "Default",
            OursWithoutPasses => "`passes(0)`",
            Throttled => "`throttle()`",
            WithBreaker => "`circuit_breaker()`",
            NoRetries => "No retries",
            Tower => "Plain",
            TowerTps => "tower + TpsBudget",
            TowerGrpcThrottle => "tower + gRPC throttle",
            ResilienceBucket => "tower-resilience + bucket",
            ResilienceAimd => "tower-resilience + AIMD",
            Backon => "backon",
            Seatbelt => "seatbelt retry",
            SeatbeltBreaker => "seatbelt retry + breaker",
            ResilienceBreaker => "tower-resilience breaker",
            ResilienceAdaptive => "tower-resilience adaptive",
            AwsAdaptive => "AWS SDK adaptive",
        }
    }

    /// Makes clients with no attempt timeout but the library's own default.
    pub fn untimed(self) -> impl Fn(Client, u64) -> Client {
        move |server, seed| self.wrap(server, None, seed)
    }

    pub fn timed(self, timeout: Duration) -> impl Fn(Client, u64) -> Client {
        move |server, seed| self.wrap(server, Some(timeout), seed)
    }

    fn wrap(self, server: Client, timeout: Option<Duration>, seed: u64) -> Client {
        let timed = timeout
            .map_or(server.clone(), |timeout| Client::new(Timeout::new(server.clone(), timeout)));
        let ours = |layer: RetryLayer| {
            let layer = timeout.into_iter().fold(layer, RetryLayer::attempt_timeout);
            Client::new(layer.jitter_seed(seed).layer(server).map_err(Into::into))
        };
        let plain =
            |throttle, inner: Client| Client::new(Retry::new(Plain::new(seed, throttle), inner));
        match self {
            Ours => ours(RetryLayer::default()),
            OursWithoutPasses => ours(RetryLayer::default().budget(Budget::default().passes(0))),
            Throttled => ours(RetryLayer::default().throttle()),
            WithBreaker => ours(RetryLayer::default().circuit_breaker()),
            NoRetries => timed,
            Tower => plain(Throttle::None, timed),
            TowerTps => plain(Throttle::Tps(Arc::default()), timed),
            TowerGrpcThrottle => plain(Throttle::Grpc(Arc::new(Mutex::new(10.0))), timed),
            ResilienceBucket | ResilienceAimd => self.resilience(timed, Dice::new(seed)),
            Backon => backon(timed, Dice::new(seed)),
            Seatbelt | SeatbeltBreaker => self.seatbelt(timed, Dice::new(seed)),
            ResilienceBreaker => {
                let breaker =
                    CircuitBreakerLayer::builder().failure_classifier(failed).build().unwrap();
                plain(
                    Throttle::None,
                    Client::new(breaker.layer(timed).map_err(|_| "failed".into())),
                )
            }
            ResilienceAdaptive => plain(Throttle::None, adaptive(timed)),
            AwsAdaptive => crate::aws::adaptive(timed),
        }
    }

    /// Its backoff cannot see the response, so it cannot honour Retry-After.
    fn resilience(self, inner: Client, dice: Dice) -> Client {
        let layer = tower_resilience_retry::RetryLayer::<Req, Res, BoxError>::builder()
            .max_attempts(4)
            .backoff(FnInterval::new(move |retry| backoff(&dice, retry)))
            .retry_on_response(|response| !response.status().is_success());
        if self == ResilienceAimd {
            let budget = RetryBudgetBuilder::new().aimd().build().unwrap();
            return Client::new(layer.budget(budget).build().layer(inner));
        }
        // Its refill reads the system clock, so its default of 10 a second is fed in from here.
        let bucket =
            RetryBudgetBuilder::new().token_bucket().tokens_per_second(0.0).build().unwrap();
        let layer = layer.budget(bucket.clone());
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(ms(100)).await;
                bucket.deposit();
            }
        });
        Client::new(layer.build().layer(inner))
    }

    /// Its default backoff is far shorter than the others', so it gets their base, with its own jitter.
    fn seatbelt(self, inner: Client, dice: Dice) -> Client {
        let context = ResilienceContext::new(tick::Clock::new_tokio());
        let recovery = move |result: &Result<Res, BoxError>| match result
            .as_ref()
            .ok()
            .and_then(|response| hint(&dice, response))
        {
            Some(delay) => RecoveryInfo::retry().delay(delay),
            None if failed(result) => RecoveryInfo::retry(),
            None => RecoveryInfo::never(),
        };
        let for_breaker = recovery.clone();
        let retry = seatbelt::retry::Retry::layer("retry", &context)
            .max_retry_attempts(3)
            .base_delay(ms(300))
            .clone_input()
            .recovery_with(move |result, _| recovery(result));
        let breaker = seatbelt::breaker::Breaker::layer("breaker", &context)
            .recovery_with(move |result, _| for_breaker(result))
            .rejected_input_error(|_, _| "open".into());
        match self {
            Seatbelt => Client::new(retry.layer(inner)),
            _ => Client::new(ServiceBuilder::new().layer(retry).layer(breaker).service(inner)),
        }
    }
}

fn failed(result: &Result<Res, BoxError>) -> bool {
    !result.as_ref().is_ok_and(|response| response.status().is_success())
}

fn backon(inner: Client, dice: Dice) -> Client {
    Client::new(service_fn(move |request: Req| {
        let (inner, hints) = (inner.clone(), dice.clone());
        let attempt = move || {
            let (response, hints) = (inner.clone().call(request.clone()), hints.clone());
            async move {
                let response = response.await.map_err(|_| None)?;
                if response.status().is_success() {
                    Ok(response)
                } else {
                    Err(hint(&hints, &response))
                }
            }
        };
        let delays = [0, 1, 2].map(|retry| backoff(&dice, retry)).into_iter();
        let retrying =
            attempt.retry(delays).adjust(|hint, delay| delay.map(|delay| hint.unwrap_or(delay)));
        async { retrying.await.map_err(|_| "gave up".into()) }
    }))
}

/// The limiter learns only from errors, so a refusal is one to it, and a response again above it.
fn adaptive(inner: Client) -> Client {
    use tower_resilience_adaptive::AdaptiveError;
    let refusals = service_fn(move |request: Req| {
        let response = inner.clone().call(request);
        async {
            match response.await {
                Ok(response) if response.status().is_success() => Ok(response),
                other => Err(other.ok().map(Box::new)),
            }
        }
    });
    let aimd = Aimd::builder().latency_threshold(secs(10)).build().unwrap();
    let limited =
        AdaptiveLimiterLayer::new(aimd).layer(tower::util::BoxCloneSyncService::new(refusals));
    Client::new(service_fn(move |request: Req| {
        let response = limited.clone().oneshot(request);
        async {
            match response.await {
                Ok(response) => Ok(response),
                Err(AdaptiveError::Service(Some(refusal))) => Ok(*refusal),
                Err(_) => Err("failed".into()),
            }
        }
    }))
}
