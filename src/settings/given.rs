//! The settings that a file or the environment can give.

use std::time::Duration;

use super::{Jitter, RetryAfter, Settings, UnsafeMethods};

/// Every scalar setting of a [`RetryLayer`](crate::RetryLayer) and its [`Budget`](crate::Budget),
/// as plain data. [`RetryLayer::settings`](crate::RetryLayer::settings) applies those that are given.
///
/// Each field is named as its setter. `Duration::MAX` stands for no limit. With the `serde` feature
/// it can be read and written, in the format that the [guide](crate::guide::production) describes.
///
/// ```
/// use tower_http_retry::{RetryLayer, RetrySettings};
///
/// let settings = RetrySettings { retries: Some(5), throttle: Some(true), ..Default::default() };
/// let layer = RetryLayer::default().settings(settings);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "each field is documented at its setter")]
pub struct RetrySettings {
    pub retries: Option<u32>,
    pub attempt_timeout: Option<Duration>,
    pub deadline: Option<Duration>,
    pub base_delay: Option<Duration>,
    pub max_delay: Option<Duration>,
    pub jitter: Option<Jitter>,
    pub jitter_seed: Option<u64>,
    pub retry_after: Option<RetryAfter>,
    pub unsafe_methods: Option<UnsafeMethods>,
    /// `true` also sets `unsafe_methods`, unless that is given too.
    pub generate_idempotency_keys: Option<bool>,
    pub redirects_disabled: Option<bool>,
    pub replay_limit: Option<usize>,
    pub passes: Option<u32>,
    pub patience: Option<Duration>,
    pub no_budget: Option<bool>,
    pub throttle: Option<bool>,
    pub circuit_breaker: Option<bool>,
    pub return_last_response: Option<bool>,
    pub record_stats: Option<bool>,
    /// It has an effect only with the `metrics` feature.
    pub record_metrics: Option<bool>,
}

impl RetrySettings {
    pub(crate) fn apply_to(&self, settings: &mut Settings) {
        if self.generate_idempotency_keys == Some(true) {
            settings.unsafe_methods = UnsafeMethods::WithIdempotencyKey;
        }
        macro_rules! apply {
            ($($field:ident),*) => {
                $(if let Some(value) = self.$field {
                    settings.$field = value.into();
                })*
            };
        }
        apply!(retries, attempt_timeout, deadline, base_delay, max_delay, jitter, retry_after);
        apply!(unsafe_methods, generate_idempotency_keys, redirects_disabled, replay_limit);
        apply!(no_budget, throttle, circuit_breaker, return_last_response, record_stats);
        #[cfg(feature = "metrics")]
        apply!(record_metrics);
    }
}
