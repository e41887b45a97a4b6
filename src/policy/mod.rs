//! What an outcome means. A policy says whether an attempt failed; whether its request is safe to
//! repeat is decided apart, in `safety`.

mod attempt;
mod backoff;
mod default;
mod describe;
pub(crate) mod errors;
pub(crate) mod failure;
pub(crate) mod hints;
#[cfg(feature = "hyper")]
mod phrases;
pub(crate) mod safety;

use std::time::Duration;

use tower::BoxError;

pub use self::{
    attempt::{Attempt, ResponseHead},
    default::DefaultPolicy,
};
pub(crate) use self::{
    attempt::{FailedStream, Outcome, WallClock, WholeBody},
    backoff::Backoff,
    describe::{describe, explain},
    failure::Failure,
};
use crate::replay::{Replay, Replayable, RequestHead};

/// Classifies attempts, picks the backoff and says how a body is replayed.
///
/// Every method has a default, so a policy overrides only what it changes. A policy cannot make an
/// unsafe request repeat by accident: [`UnsafeMethods`](crate::UnsafeMethods) is checked after it.
///
/// ```
/// use http::StatusCode;
/// use tower_http_retry::{Attempt, DefaultPolicy, Policy, RetryAfter, RetryLayer, Verdict};
///
/// /// GitHub throttles with a 403 that names a delay.
/// struct GitHub;
///
/// impl Policy for GitHub {
///     fn classify(&self, attempt: &Attempt<'_>) -> Verdict {
///         match (attempt.status(), attempt.retry_after()) {
///             (Some(StatusCode::FORBIDDEN), delay @ Some(_)) => {
///                 Verdict::Transient { delay, unprocessed: true }
///             }
///             _ => DefaultPolicy::new().classify(attempt),
///         }
///     }
/// }
///
/// // GitHub may ban a client that comes back before the time that it named.
/// let layer = RetryLayer::new(GitHub).retry_after(RetryAfter::Strict);
/// ```
pub trait Policy {
    /// Says how an attempt went. It is called for every outcome, timeouts included.
    fn classify(&self, attempt: &Attempt<'_>) -> Verdict {
        DefaultPolicy::new().classify(attempt)
    }

    /// Picks the wait after a transient failure. `proposed` is the layer's exponential backoff.
    ///
    /// It is not called when the server's own delay is used.
    fn backoff(&self, attempt: &Attempt<'_>, proposed: Duration) -> Duration {
        let _ = attempt;
        proposed
    }

    /// Says how the request's body is made again. With `None` the request is sent once.
    fn clone_body<B: Replayable>(&self, request: &RequestHead, body: &B) -> Option<Replay<B>> {
        let _ = request;
        Some(body.replay())
    }
}

/// How an attempt went.
#[derive(Debug)]
pub enum Verdict {
    /// It worked. The caller gets the response.
    Success,
    /// It failed, and a retry would not help. The caller gets the response, or the error.
    Permanent,
    /// It failed, and a retry may help.
    Transient {
        /// The delay that the server asked for, usually [`Attempt::retry_after`].
        delay: Option<Duration>,
        /// The server certainly did not act on the request. With
        /// [`WhenUnprocessed`](crate::UnsafeMethods::WhenUnprocessed), that lets a POST be retried.
        unprocessed: bool,
    },
    /// End the call with a [`RetryError`](crate::RetryError) whose source is this error.
    Stop(BoxError),
}

impl Verdict {
    /// Whether a retry may help.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Transient { .. })
    }

    /// A transient failure with the server's own delay, and with what the attempt itself shows of
    /// whether the request was processed.
    pub fn transient(attempt: &Attempt<'_>) -> Self {
        Self::Transient { delay: attempt.retry_after(), unprocessed: attempt.is_unprocessed() }
    }
}

/// `true` is a transient failure that may have been processed, and `false` a permanent one.
///
/// It names no delay. To honour a response's `Retry-After`, use [`Verdict::transient`].
impl From<bool> for Verdict {
    fn from(transient: bool) -> Self {
        if transient {
            Self::Transient { delay: None, unprocessed: false }
        } else {
            Self::Permanent
        }
    }
}
