//! Plain retrying, as a tower policy: 3 retries, this crate's backoff, and `Retry-After`.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use rand::RngExt;
use tower::{
    BoxError,
    retry::budget::{Budget, TpsBudget},
};

use super::world::{Dice, Req, Res};

#[derive(Clone)]
pub enum Throttle {
    None,
    Tps(Arc<TpsBudget>),
    /// gRFC A6, with its example of 10 tokens and a ratio of 0.1.
    Grpc(Arc<Mutex<f64>>),
}

#[derive(Clone)]
pub struct Plain {
    retries: usize,
    dice: Dice,
    throttle: Throttle,
}

impl Plain {
    pub fn new(seed: u64, throttle: Throttle) -> Self {
        Self { retries: 0, dice: Dice::new(seed), throttle }
    }
}

pub fn backoff(dice: &Dice, retry: usize) -> Duration {
    dice.roll(|rng| rng.random_range(Duration::ZERO..=Duration::from_millis(300 << retry)))
}

pub fn hint(dice: &Dice, response: &Res) -> Option<Duration> {
    let hint =
        Duration::from_secs(response.headers().get("retry-after")?.to_str().ok()?.parse().ok()?);
    Some(dice.roll(|rng| rng.random_range(hint..=hint + hint / 10)))
}

impl tower::retry::Policy<Req, Res, BoxError> for Plain {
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
            let hint = result.as_ref().ok().and_then(|response| hint(&self.dice, response));
            self.retries += 1;
            tokio::time::sleep(hint.unwrap_or_else(|| backoff(&self.dice, self.retries - 1)))
        })
    }

    fn clone_request(&mut self, request: &Req) -> Option<Req> {
        Some(request.clone())
    }
}
