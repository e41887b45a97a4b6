//! The errors that this crate makes, and the walk through any error's sources.

use std::{error::Error, fmt, io, iter, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Response, StatusCode};
use tower::BoxError;

use crate::stats::{RetryStats, StopReason};

pub(crate) type DynError = dyn Error + 'static;
pub(crate) type SharedError = Arc<dyn Error + Send + Sync>;

/// A call that ended in an error or a timeout, or gave up on a retryable status.
///
/// Its message is one line, such as `gave up after 4 attempts: 503 Service Unavailable`, and
/// [`source`](Error::source) is the inner error, if there was one. Neither the message nor the
/// `Debug` output holds a URL, a header value, body bytes or the text of your own errors.
pub struct RetryError(pub(crate) Box<Details>);

pub(crate) struct Details {
    pub(crate) stats: RetryStats,
    pub(crate) source: Option<BoxError>,
    pub(crate) response: Option<Response<Bytes>>,
    pub(crate) truncated: bool,
    pub(crate) retry_after: Option<Duration>,
    pub(crate) timed_out: bool,
}

impl RetryError {
    pub(crate) fn new(stats: RetryStats, source: Option<BoxError>) -> Self {
        let (response, truncated, retry_after, timed_out) = Default::default();
        Self(Box::new(Details { stats, source, response, truncated, retry_after, timed_out }))
    }

    /// An error that came before there was a call.
    #[cold]
    pub(crate) fn before_call(reason: StopReason, source: BoxError) -> Self {
        let mut stats = RetryStats::EMPTY;
        stats.reason = reason;
        Self::new(stats, Some(source))
    }

    /// Finds the `RetryError` in another error: a `reqwest_middleware::Error`, a `tonic::Status`,
    /// a `BoxError` (pass `&*error`) or anything else that has one among its sources.
    pub fn find<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a Self> {
        chain(error).find_map(|link| link.downcast_ref())
    }

    /// How many requests were sent.
    pub fn attempts(&self) -> u32 {
        self.0.stats.attempts()
    }

    /// The status of the last response, even if a later attempt got none.
    pub fn status(&self) -> Option<StatusCode> {
        self.0.stats.last_status()
    }

    /// The last response, even if a later attempt got none, with up to 64 KiB of its body.
    pub fn response(&self) -> Option<&Response<Bytes>> {
        self.0.response.as_ref()
    }

    /// Whether [`response`](Self::response) holds only the start of its body, because the body was
    /// too long, too slow or broken.
    pub fn is_response_truncated(&self) -> bool {
        self.0.truncated
    }

    /// Why there was no further attempt.
    pub fn reason(&self) -> StopReason {
        self.0.stats.reason()
    }

    /// Whether the last attempt timed out, or the deadline passed during the call.
    ///
    /// A call that stopped early, because its next wait would have passed the deadline, did not
    /// time out. Its [`reason`](Self::reason) is still [`StopReason::Deadline`].
    pub fn is_timeout(&self) -> bool {
        self.0.timed_out
    }

    /// The delay that the host last asked for, in full.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after
    }

    /// What each attempt did.
    pub fn stats(&self) -> &RetryStats {
        &self.0.stats
    }

    /// Takes the inner error. For this layer's timeouts it is tower's `Elapsed`.
    pub fn into_source(self) -> Option<BoxError> {
        self.0.source
    }
}

impl fmt::Display for RetryError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (attempts, reason) = (self.attempts(), self.reason());
        write!(f, "gave up after {attempts} attempt{}: ", if attempts == 1 { "" } else { "s" })?;
        match (self.stats().last_to_end(), reason) {
            (None, _) => write!(f, "{reason}"),
            (_, StopReason::BodyFailed) => {
                match self.source().and_then(|source| source.downcast_ref::<Explained>()) {
                    Some(explained) => write!(f, "{explained}"),
                    None => write!(f, "{reason}"),
                }
            }
            (Some(last), StopReason::RetriesExhausted | StopReason::Permanent) => {
                write!(f, "{last}")
            }
            (Some(last), _) => write!(f, "{last} ({reason})"),
        }
    }
}

debug_shows!(RetryError, |it| message: it.to_string(), stats: it.stats());

impl Error for RetryError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

/// An error in this crate's own words, which are safe to print.
pub(crate) struct Explained {
    message: String,
    source: Option<BoxError>,
    pub(crate) transient: bool,
}

impl Explained {
    pub(crate) fn permanent(message: impl Into<String>) -> BoxError {
        Box::new(Self { message: message.into(), source: None, transient: false })
    }

    pub(crate) fn transient(message: String, source: Option<BoxError>) -> BoxError {
        Box::new(Self { message, source, transient: true })
    }
}

impl fmt::Display for Explained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Explained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message.fmt(f)
    }
}

impl Error for Explained {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}

/// Which of a call's own limits ended an attempt. Users see tower's `Elapsed` in its place.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TimedOut {
    AttemptTimeout(Duration),
    Deadline(Duration),
    /// An operation was dropped to make way for its retry.
    Operation(Duration),
    /// The attempt goes on, and another is sent beside it.
    Overdue(Duration),
    /// The default limit, which ends the call.
    Silence(Duration),
}

impl fmt::Display for TimedOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (limit, which) = match self {
            Self::AttemptTimeout(limit) => (limit, "(set by `attempt_timeout`)"),
            Self::Deadline(limit) => (limit, "(set by `deadline`)"),
            Self::Operation(limit) => (limit, "(the default; see `attempt_timeout`)"),
            Self::Overdue(limit) => return write!(f, "no answer yet after {limit:?}"),
            Self::Silence(limit) => (limit, "without progress (the default; see `deadline`)"),
        };
        write!(f, "timed out after {limit:?} {which}")
    }
}

impl Error for TimedOut {}

/// An error and its sources, outermost first.
pub(crate) fn chain(error: &DynError) -> impl Iterator<Item = &DynError> {
    /// Chains are a handful of links long, unless one is a cycle.
    const MAX_LINKS: usize = 32;
    iter::successors(Some(error), |&error| wrapped(error).or_else(|| error.source()))
        .take(MAX_LINKS)
}

/// The error inside a wrapper whose `source()` skips it.
fn wrapped(error: &DynError) -> Option<&DynError> {
    #[cfg(feature = "reqwest")]
    match error.downcast_ref() {
        Some(reqwest_middleware::Error::Middleware(inner)) => return Some(inner.as_ref()),
        Some(reqwest_middleware::Error::Reqwest(inner)) => return Some(inner),
        None => {}
    }
    match error.downcast_ref::<SharedError>() {
        Some(shared) => Some(&**shared),
        None => Some(error.downcast_ref::<io::Error>()?.get_ref()?),
    }
}

/// A future that can fail, with its type erased.
pub(crate) type BoxFuture<T> = std::pin::Pin<Box<dyn Future<Output = Result<T, BoxError>> + Send>>;
