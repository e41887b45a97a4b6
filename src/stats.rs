//! The record of a call.

use std::{fmt, sync::Arc, time::Duration};

use http::StatusCode;

/// Older attempts are dropped from the history, but still counted.
const MAX_HISTORY: usize = 64;

/// Why a call made no further attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StopReason {
    /// The last attempt succeeded.
    Success,
    /// The last attempt failed in a way that a retry would not help.
    Permanent,
    /// Every retry was used.
    RetriesExhausted,
    /// The deadline passed, or would have passed during the next wait.
    Deadline,
    /// The host's [`Budget`](crate::Budget) refused the retry.
    BudgetExhausted,
    /// The host is down. See [`circuit_breaker`](crate::RetryLayer::circuit_breaker).
    CircuitOpen,
    /// The host's rate limit left no room for the call. See
    /// [`throttle`](crate::RetryLayer::throttle).
    RateLimited,
    /// The request is not safe to repeat. See [`UnsafeMethods`](crate::UnsafeMethods).
    UnsafeToRepeat,
    /// The request body grew past [`replay_limit`](crate::RetryLayer::replay_limit).
    BodyTooLarge,
    /// The body's type or the policy refused to replay the request body.
    BodyNotReplayable,
    /// The request body, or its factory, failed.
    BodyFailed,
    /// [`prepare_retry`](crate::RetryLayer::prepare_retry) failed.
    PrepareFailed,
    /// The inner service's `poll_ready` failed.
    NotReady,
    /// The policy returned [`Verdict::Stop`](crate::Verdict::Stop).
    Policy,
    /// The call's future was dropped. Only [`on_end`](crate::RetryLayer::on_end) sees this.
    Cancelled,
}

impl StopReason {
    /// Its label in the metrics, and its text.
    pub(crate) fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Success => ("success", "the call succeeded"),
            Self::Permanent => ("permanent", "a retry would not help"),
            Self::RetriesExhausted => ("retries_exhausted", "no retries are left"),
            Self::Deadline => ("deadline", "no time is left"),
            Self::BudgetExhausted => ("budget_exhausted", "the host's retry budget is spent"),
            Self::CircuitOpen => ("circuit_open", "the host is down, and its circuit is open"),
            Self::RateLimited => ("rate_limited", "the host's rate limit leaves no room"),
            Self::Cancelled => ("cancelled", "the call was cancelled"),
            Self::UnsafeToRepeat => ("unsafe_to_repeat", "the request is not safe to repeat"),
            Self::BodyTooLarge => ("body_too_large", "the request body is over the replay limit"),
            Self::BodyNotReplayable => {
                ("body_not_replayable", "the request body cannot be replayed")
            }
            Self::BodyFailed => ("body_failed", "the request body failed"),
            Self::PrepareFailed => ("prepare_failed", "prepare_retry failed"),
            Self::NotReady => ("not_ready", "the inner service failed to become ready"),
            Self::Policy => ("policy", "the policy stopped the call"),
        }
    }
}

impl fmt::Display for StopReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.words().1)
    }
}

/// What a call may wait for between attempts. See [`RetryStats::waited_for`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WaitCause {
    /// Its own backoff, or without the throttle a delay that the server named.
    Backoff,
    /// The host's [`Budget`](crate::Budget).
    Budget,
    /// The host's rate limit, with the [`throttle`](crate::RetryLayer::throttle).
    Throttle,
    /// The [`circuit_breaker`](crate::RetryLayer::circuit_breaker).
    Breaker,
}

impl fmt::Display for WaitCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Backoff => "a backoff",
            Self::Budget => "the host's retry budget",
            Self::Throttle => "the host's rate limit",
            Self::Breaker => "the host's circuit to close",
        })
    }
}

/// What a call did. It is in every [`RetryError`](crate::RetryError), and in the extensions of a
/// response that followed a retry or that the call gave up with.
///
/// [`record_stats`](crate::RetryLayer::record_stats) adds it to every other response.
#[derive(Clone, Debug)]
pub struct RetryStats {
    pub(crate) attempts: u32,
    pub(crate) elapsed: Duration,
    /// The nanoseconds for each [`WaitCause`].
    waited_nanos: [u64; 4],
    pub(crate) reason: StopReason,
    last_status: Option<StatusCode>,
    earlier_applied: bool,
    pub(crate) abandoned: bool,
    history: Vec<AttemptRecord>,
    /// Attempts may overlap, so this is where in the history the last to end is.
    last_to_end: usize,
}

impl RetryStats {
    pub(crate) const EMPTY: Self = Self {
        attempts: 0,
        elapsed: Duration::ZERO,
        waited_nanos: [0; 4],
        reason: StopReason::Success,
        last_status: None,
        earlier_applied: false,
        abandoned: false,
        history: Vec::new(),
        last_to_end: 0,
    };

    pub(crate) fn record(&mut self, attempt: AttemptRecord) {
        self.earlier_applied |= self.last_to_end().is_some_and(|last| !last.unprocessed);
        self.last_status = attempt.status.or(self.last_status);
        if self.history.len() == MAX_HISTORY {
            self.history.remove(0);
        }
        // Many calls may be waiting at once, so each keeps no spare room.
        self.history.reserve_exact(1);
        self.last_to_end = self.history.partition_point(|other| other.number < attempt.number);
        self.history.insert(self.last_to_end, attempt);
    }

    pub(crate) fn last_to_end(&self) -> Option<&AttemptRecord> {
        self.history.get(self.last_to_end)
    }

    /// Notes a wait, after the last attempt if there was one.
    pub(crate) fn add_delay(&mut self, cause: WaitCause, delay: Duration) {
        let waited = self.waited_for(cause).saturating_add(delay);
        self.waited_nanos[cause as usize] = waited.as_nanos().try_into().unwrap_or(u64::MAX);
        if let Some(last) = self.history.get_mut(self.last_to_end) {
            last.delay = Some(last.delay.unwrap_or_default().saturating_add(delay));
        }
    }

    /// How many requests were sent.
    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    /// The time from the start of the call until it stopped.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// The time spent in backoffs, and in waiting for the budget, the throttle or the breaker.
    pub fn total_backoff(&self) -> Duration {
        self.waited_nanos.into_iter().map(Duration::from_nanos).sum()
    }

    /// The part of [`total_backoff`](Self::total_backoff) that had this `cause`.
    pub fn waited_for(&self, cause: WaitCause) -> Duration {
        Duration::from_nanos(self.waited_nanos[cause as usize])
    }

    /// The status of the last response, even if a later attempt got none.
    pub fn last_status(&self) -> Option<StatusCode> {
        self.last_status
    }

    /// Why there was no further attempt.
    pub fn reason(&self) -> StopReason {
        self.reason
    }

    /// Whether the server may have acted on an attempt before the last one.
    ///
    /// If so, a 412 after a conditional PUT, or a 404 after a DELETE, may be this call's own doing.
    pub fn earlier_attempt_may_have_applied(&self) -> bool {
        self.earlier_applied
    }

    /// Whether the call was cancelled with an attempt in flight, of which
    /// [`on_attempt`](crate::RetryLayer::on_attempt) will not hear.
    pub fn abandoned_an_attempt(&self) -> bool {
        self.abandoned
    }

    /// The last 64 attempts, in the order in which they were sent. One that lost to a copy, or a
    /// copy that lost, has an [`error`](AttemptRecord::error) that says so.
    pub fn history(&self) -> &[AttemptRecord] {
        &self.history
    }
}

/// One attempt in [`RetryStats::history`]. It displays as its status or error.
#[derive(Clone, Debug)]
pub struct AttemptRecord {
    pub(crate) number: u32,
    pub(crate) sent_to: Option<Arc<str>>,
    pub(crate) duration: Duration,
    pub(crate) status: Option<StatusCode>,
    pub(crate) error: Option<Box<str>>,
    pub(crate) delay: Option<Duration>,
    pub(crate) unprocessed: bool,
}

impl AttemptRecord {
    /// Where the attempt went, such as `https://example.com`, if its request named a host.
    pub fn sent_to(&self) -> Option<&str> {
        self.sent_to.as_deref()
    }

    /// The time from sending the request until its response head, error or timeout.
    pub fn duration(&self) -> Duration {
        self.duration
    }

    /// The response's status, if there was a response.
    pub fn status(&self) -> Option<StatusCode> {
        self.status
    }

    /// A line on the error or timeout, or on a stream that began with an error.
    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    /// The wait that followed this attempt, if any, including waits for the budget.
    pub fn delay(&self) -> Option<Duration> {
        self.delay
    }
}

impl fmt::Display for AttemptRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.status, self.error()) {
            (Some(status), None) => status.fmt(f),
            (_, error) => f.write_str(error.unwrap_or("succeeded")),
        }
    }
}
