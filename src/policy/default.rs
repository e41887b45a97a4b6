//! The policy that needs no tuning.

use http::StatusCode;

use super::{Policy, Verdict};
use crate::{policy::attempt::Attempt, policy::cause};

/// Retries 408, 429, every 5xx but 501, timeouts and transport errors.
///
/// Unknown errors count as transport errors. It does not retry a bad certificate, URI, scheme or
/// version, a failing request body, shed load, or a [`RetryError`](crate::RetryError) from below.
#[derive(Clone, Debug, Default)]
pub struct DefaultPolicy {
    statuses: Option<Vec<StatusCode>>,
}

impl DefaultPolicy {
    /// The default policy. It costs nothing to make, so a custom policy can call it in place.
    pub const fn new() -> Self {
        Self { statuses: None }
    }

    /// Retries these statuses and no others. Errors are classified as before.
    ///
    /// ```
    /// use http::StatusCode;
    /// use tower_http_retry::{DefaultPolicy, RetryLayer};
    ///
    /// let statuses = [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE];
    /// let layer = RetryLayer::new(DefaultPolicy::new().statuses(statuses));
    /// ```
    #[must_use]
    pub fn statuses(mut self, statuses: impl IntoIterator<Item = StatusCode>) -> Self {
        self.statuses = Some(statuses.into_iter().collect());
        self
    }

    #[inline]
    fn retries(&self, status: StatusCode) -> bool {
        match &self.statuses {
            Some(statuses) => statuses.contains(&status),
            None => matches!(status.as_u16(), 408 | 429 | 500 | 502..=599),
        }
    }
}

impl Policy for DefaultPolicy {
    #[inline]
    fn classify(&self, attempt: &Attempt<'_>) -> Verdict {
        match attempt.status() {
            Some(status) if self.retries(status) => Verdict::transient(attempt),
            Some(status) if status.as_u16() < 400 => Verdict::Success,
            Some(_) => Verdict::Permanent,
            None => match attempt.cause() {
                Some(_)
                    if attempt
                        .error()
                        .and_then(cause::status)
                        .is_some_and(|s| !self.retries(s)) =>
                {
                    Verdict::Permanent
                }
                Some(cause) if cause.transient => {
                    Verdict::Transient { delay: None, unprocessed: cause.unsent }
                }
                Some(_) => Verdict::Permanent,
                None => Verdict::Success,
            },
        }
    }
}
