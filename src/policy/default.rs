//! The policy that needs no tuning.

use http::StatusCode;

use super::{Attempt, Policy, Verdict, errors};

/// Retries 408, 429, every 5xx but 501, timeouts, transport errors, and a stream that
/// [begins with an error](crate::BufferResponseLayer::until_first_event).
///
/// On a 4xx or 5xx, `x-should-retry` or `stripe-should-retry` overrides the status. With the
/// [throttle](crate::RetryLayer::throttle), a 403 with `Retry-After` or a spent quota counts as a 429.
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
        let transient = match (attempt.status(), attempt.error()) {
            _ if attempt.is_failed_stream() => true,
            (Some(status), _) if status.as_u16() < 400 && !self.retries(status) => {
                return Verdict::Success;
            }
            (Some(status), _) => attempt.should_retry().unwrap_or_else(|| {
                self.retries(status)
                    || attempt.is_refusal() && self.retries(StatusCode::TOO_MANY_REQUESTS)
            }),
            (_, Some(error)) => {
                errors::status(error).is_none_or(|status| self.retries(status))
                    && attempt.error_class().is_some_and(|class| class.transient)
            }
            (None, None) => return Verdict::Success,
        };
        if transient { Verdict::transient(attempt) } else { Verdict::Permanent }
    }
}
