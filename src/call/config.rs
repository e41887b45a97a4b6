//! Everything that a layer's setters set.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use http::request::Parts;
use rand::{SeedableRng, rngs::SmallRng};
use tower::BoxError;

use crate::{
    host::budget::Budget,
    host::table::Host,
    policy::attempt::{Attempt, Setting},
    policy::backoff::Backoff,
    policy::safety::{Repeat, Safety},
    replay::head::RequestHead,
    settings::RetryOptions,
    stats::RetryStats,
};

/// The shortest default deadline.
const MIN_DEADLINE: Duration = Duration::from_secs(120);

pub(crate) type BoxFuture<T> = std::pin::Pin<Box<dyn Future<Output = Result<T, BoxError>> + Send>>;
pub(crate) type Predicate = dyn Fn(&Attempt<'_>) -> bool + Send + Sync;
type OnRequest = dyn Fn(&RequestHead, u32) + Send + Sync;
type OnAttempt = dyn Fn(&Attempt<'_>, Duration) + Send + Sync;
type OnGiveUp = dyn Fn(&Attempt<'_>, &RetryStats) + Send + Sync;
type Prepare = dyn Fn(Parts, &Attempt<'_>) -> BoxFuture<Parts> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Config {
    pub(crate) retries: u32,
    /// `Duration::MAX` stands for no limit, here and in the deadline.
    pub(crate) attempt_timeout: Duration,
    pub(crate) deadline: Option<Duration>,
    pub(crate) backoff: Backoff,
    pub(crate) next_seed: Option<Arc<AtomicU64>>,
    pub(crate) safety: Safety,
    pub(crate) replay_limit: usize,
    pub(crate) budget: Option<Budget>,
    /// The budget's key for requests that name no host.
    pub(crate) unnamed_host: Host,
    pub(crate) return_last_response: bool,
    pub(crate) record_stats: bool,
    pub(crate) setting: Setting,
    pub(crate) retry_if: Option<Arc<Predicate>>,
    pub(crate) prepare_retry: Option<Arc<Prepare>>,
    pub(crate) on_request: Option<Arc<OnRequest>>,
    pub(crate) on_attempt: Option<Arc<OnAttempt>>,
    pub(crate) on_retry: Option<Arc<OnAttempt>>,
    pub(crate) on_give_up: Option<Arc<OnGiveUp>>,
}

/// The limits of one call: the layer's, overridden by the request's own options.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) retries: u32,
    pub(crate) repeat: Repeat,
    pub(crate) attempt_timeout: Duration,
    pub(crate) deadline: Duration,
    /// The user set the deadline, so a moving upload does not extend it.
    pub(crate) hard_deadline: bool,
    pub(crate) record_stats: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            retries: 3,
            attempt_timeout: Duration::from_secs(10),
            deadline: None,
            backoff: Backoff::default(),
            next_seed: None,
            safety: Safety::default(),
            replay_limit: crate::replay::DEFAULT_LIMIT,
            budget: Some(Budget::default()),
            unnamed_host: Host::unique(),
            return_last_response: false,
            record_stats: false,
            setting: Setting::default(),
            retry_if: None,
            prepare_retry: None,
            on_request: None,
            on_attempt: None,
            on_retry: None,
            on_give_up: None,
        }
    }
}

impl Config {
    #[inline]
    pub(crate) fn limits(&self, options: &RetryOptions, repeat: Repeat) -> Limits {
        let retries = options.retries.unwrap_or(self.retries);
        let attempt_timeout = options.attempt_timeout.unwrap_or(self.attempt_timeout);
        let deadline = options.deadline.or(self.deadline);
        // Long enough never to cut what the other settings ask for.
        let default_deadline = || {
            let attempt =
                if attempt_timeout == Duration::MAX { Duration::ZERO } else { attempt_timeout };
            let rounds = attempt.saturating_add(self.backoff.max).saturating_mul(retries);
            rounds.saturating_add(attempt).max(MIN_DEADLINE)
        };
        Limits {
            retries,
            repeat,
            attempt_timeout,
            deadline: deadline.unwrap_or_else(default_deadline),
            hard_deadline: deadline.is_some(),
            record_stats: self.record_stats,
        }
    }

    /// Randomness for one call.
    pub(crate) fn rng(&self) -> SmallRng {
        let seed =
            self.next_seed.as_ref().map_or_else(rand::random, |seed| seed.fetch_add(1, Relaxed));
        SmallRng::seed_from_u64(seed)
    }

    pub(crate) fn host(&self, request: &RequestHead) -> Host {
        self.unnamed_host.unless(request.origin())
    }
}

impl Limits {
    pub(crate) fn may_retry(&self) -> bool {
        self.retries > 0 && self.repeat != Repeat::Never
    }
}
