//! Settings for one request.

use std::time::Duration;

use http::Extensions;

/// A request extension that overrides the layer's settings for that request.
///
/// ```
/// use std::time::Duration;
/// use tower_http_retry::RetryOptions;
///
/// // A search that is a POST, but changes nothing.
/// let options = RetryOptions::new().safe_to_repeat(true).deadline(Duration::from_secs(5));
/// let request = http::Request::post("https://example.com/search").extension(options).body(());
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RetryOptions {
    pub(crate) retries: Option<u32>,
    // `Duration::MAX` stands for no limit.
    pub(crate) attempt_timeout: Option<Duration>,
    pub(crate) deadline: Option<Duration>,
    pub(crate) safe_to_repeat: Option<bool>,
}

impl RetryOptions {
    /// Options that override nothing.
    pub fn new() -> Self {
        Self::default()
    }

    #[inline]
    pub(crate) fn of(extensions: &Extensions) -> Self {
        extensions.get().copied().unwrap_or_default()
    }

    /// These options, with `other`'s where they are silent. Either can forbid a repeat.
    #[cfg(feature = "reqwest")]
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            retries: self.retries.or(other.retries),
            attempt_timeout: self.attempt_timeout.or(other.attempt_timeout),
            deadline: self.deadline.or(other.deadline),
            safe_to_repeat: self.safe_to_repeat.into_iter().chain(other.safe_to_repeat).min(),
        }
    }

    /// Overrides [`RetryLayer::retries`](crate::RetryLayer::retries).
    #[must_use]
    pub fn retries(mut self, retries: u32) -> Self {
        self.retries = Some(retries);
        self
    }

    /// Overrides [`RetryLayer::attempt_timeout`](crate::RetryLayer::attempt_timeout).
    #[must_use]
    pub fn attempt_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.attempt_timeout = Some(timeout.into().unwrap_or(Duration::MAX));
        self
    }

    /// Overrides [`RetryLayer::deadline`](crate::RetryLayer::deadline).
    #[must_use]
    pub fn deadline(mut self, deadline: impl Into<Option<Duration>>) -> Self {
        self.deadline = Some(deadline.into().unwrap_or(Duration::MAX));
        self
    }

    /// Says whether this request may be sent twice, whatever its method and
    /// [`UnsafeMethods`](crate::UnsafeMethods) say. With `false` it is not hedged or resumed either.
    #[must_use]
    pub fn safe_to_repeat(mut self, safe: bool) -> Self {
        self.safe_to_repeat = Some(safe);
        self
    }
}
