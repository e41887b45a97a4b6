//! Settings, as plain data.

mod given;
mod options;
#[cfg(feature = "serde")]
mod text;

use std::time::Duration;

pub use self::{given::RetrySettings, options::RetryOptions};

/// The same as axum's default limit on request bodies.
pub(crate) const DEFAULT_REPLAY_LIMIT: usize = 2 * 1024 * 1024;

/// A layer's settings, with the defaults filled in.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) retries: u32,
    /// `None` is the default rules and `Duration::MAX` is no limit, here and in the deadline.
    pub(crate) attempt_timeout: Option<Duration>,
    pub(crate) deadline: Option<Duration>,
    pub(crate) base_delay: Duration,
    pub(crate) max_delay: Duration,
    pub(crate) jitter: Jitter,
    pub(crate) retry_after: Option<RetryAfter>,
    /// gRPC's pushback is obeyed to the letter, zero included, and restarts the backoff (gRFC A6).
    pub(crate) pushback: bool,
    pub(crate) unsafe_methods: UnsafeMethods,
    pub(crate) generate_idempotency_keys: bool,
    pub(crate) redirects_disabled: bool,
    pub(crate) replay_limit: usize,
    pub(crate) no_budget: bool,
    pub(crate) throttle: bool,
    pub(crate) circuit_breaker: bool,
    pub(crate) return_last_response: bool,
    pub(crate) record_stats: bool,
    pub(crate) record_metrics: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            retries: 3,
            attempt_timeout: None,
            deadline: None,
            base_delay: Duration::from_millis(300),
            max_delay: Duration::from_secs(20),
            jitter: Jitter::default(),
            retry_after: None,
            pushback: false,
            unsafe_methods: UnsafeMethods::default(),
            generate_idempotency_keys: false,
            redirects_disabled: false,
            replay_limit: DEFAULT_REPLAY_LIMIT,
            no_budget: false,
            throttle: false,
            circuit_breaker: false,
            return_last_response: false,
            record_stats: false,
            record_metrics: false,
        }
    }
}

impl Settings {
    pub(crate) fn retry_after(&self) -> RetryAfter {
        let implied = if self.throttle { RetryAfter::Strict } else { RetryAfter::Capped };
        self.retry_after.unwrap_or(implied)
    }
}

/// How a backoff is randomised, so that calls that failed together do not retry together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Jitter {
    /// Anything from zero to the whole backoff.
    #[default]
    Full,
    /// From half of the backoff to all of it.
    Equal,
    /// Exactly the backoff.
    None,
}

/// What to do with a delay that the server asks for, in `Retry-After` or a header like it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RetryAfter {
    /// Wait that long, but at most about [`max_delay`](crate::RetryLayer::max_delay).
    #[default]
    Capped,
    /// Never retry early: wait in full, or stop at once if that would pass the deadline.
    Strict,
    /// Use the ordinary backoff.
    Ignore,
}

/// When a request whose method is not idempotent, such as POST or PATCH, may be retried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum UnsafeMethods {
    /// It is sent once, whatever went wrong.
    #[default]
    Never,
    /// When the server certainly did not act on it: the connection failed, the HTTP/2 stream was
    /// refused or cut off by GOAWAY (feature `http2`), or the policy says so.
    ///
    /// Do not use this above a redirect follower: a failure on the second hop would look like proof
    /// about the first. With the `reqwest` feature, reqwest's own follower is allowed for.
    WhenUnprocessed,
    /// As `WhenUnprocessed`, and after a 429 or an answer with `x-should-retry: true`.
    ///
    /// Use it for an API that turns a request away before it acts on it. A gateway that passes on
    /// a 429 from further down may have acted already.
    WhenRefused,
    /// As `WhenUnprocessed`, and whenever it has an `Idempotency-Key` header. The server must
    /// honour that header.
    WithIdempotencyKey,
    /// Like any other request. The server may act on it more than once.
    Always,
}
