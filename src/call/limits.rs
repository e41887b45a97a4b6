//! The limits of one call: the layer's settings, overridden by the request's own options.

use std::time::Duration;

use http::Request;

use crate::{
    host::OVERDUE,
    policy::safety::{Repeat, add_idempotency_key},
    settings::{RetryOptions, Settings},
};

/// With no deadline set, the longest silence of a read.
const SILENCE: Duration = Duration::from_secs(2 * 60);
/// The same for a write, which silence never sends again.
pub(crate) const WRITE_SILENCE: Duration = Duration::from_secs(10 * 60);

/// A caller that leaves sooner than this may only be hasty, so its attempt has not failed.
pub(super) const TELLING_SILENCE: Duration = Duration::from_secs(3);

/// The kind of thing that is retried.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Client {
    /// A tower service, which may be hyper's pooling client.
    Tower,
    /// A client whose pool is out of reach.
    #[cfg(any(feature = "grpc", feature = "reqwest"))]
    Opaque,
    /// Not HTTP. Dropping it may do harm, so it has default timeouts only if they are retried.
    Operation { retry_timeouts: bool, with_stats: bool },
}

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) client: Client,
    pub(super) retries: u32,
    pub(super) repeat: Repeat,
    /// Two attempts at once can do no harm. A write's could land after the caller's next write.
    pub(super) is_read: bool,
    /// `None` is the default rules and `Duration::MAX` is no limit, here and in the deadline.
    pub(super) attempt_timeout: Option<Duration>,
    pub(super) deadline: Option<Duration>,
    /// The deadline is the request's own, and so says little about the host.
    pub(super) has_own_deadline: bool,
    /// The host must hear if the caller leaves an attempt that is silent.
    breaker: bool,
    pub(super) record_stats: bool,
}

impl Limits {
    /// Also gives the request its idempotency key, since that decides whether it may be repeated.
    #[inline]
    pub(super) fn new<B>(
        client: Client,
        settings: &Settings,
        options: &RetryOptions,
        request: &mut Request<B>,
    ) -> Self {
        if settings.generate_idempotency_keys {
            add_idempotency_key(request);
        }
        let repeat = Repeat::of(request, settings, options.safe_to_repeat);
        let mut limits = Self {
            client,
            retries: options.retries.unwrap_or(settings.retries).min(u32::MAX - 1),
            repeat,
            is_read: repeat == Repeat::Always && request.method().is_safe(),
            attempt_timeout: options.attempt_timeout.or(settings.attempt_timeout),
            deadline: options.deadline.or(settings.deadline),
            has_own_deadline: options.deadline.is_some(),
            breaker: settings.circuit_breaker,
            record_stats: match client {
                Client::Operation { with_stats, .. } => with_stats,
                _ => settings.record_stats,
            },
        };
        if !limits.has_default_timeouts() {
            limits.attempt_timeout.get_or_insert(Duration::MAX);
        }
        limits
    }

    #[inline]
    fn has_default_timeouts(&self) -> bool {
        !matches!(self.client, Client::Operation { retry_timeouts: false, .. })
    }

    #[inline]
    pub(super) fn may_retry(&self) -> bool {
        self.retries > 0 && self.repeat != Repeat::Never
    }

    /// The attempt timeout that the user set.
    #[inline]
    pub(super) fn exact_timeout(&self) -> Option<Duration> {
        self.attempt_timeout.filter(|&timeout| timeout != Duration::MAX)
    }

    /// Whether a silence that goes on ends the call. The user's own limits replace that rule.
    #[inline]
    fn limits_silence(&self) -> bool {
        match (self.attempt_timeout, self.deadline) {
            (None, None | Some(Duration::MAX)) => true,
            (Some(Duration::MAX), None) => self.has_default_timeouts(),
            _ => false,
        }
    }

    pub(super) fn silence(&self) -> Duration {
        match self.is_read {
            _ if !self.limits_silence() => Duration::MAX,
            true => SILENCE,
            false => WRITE_SILENCE,
        }
    }

    /// Whether a copy is sent beside an attempt that stays silent.
    pub(super) fn is_copied(&self) -> bool {
        let is_http = !matches!(self.client, Client::Operation { .. });
        self.is_read && is_http && self.attempt_timeout.is_none()
    }

    /// How long after it was sent an attempt must first be looked at.
    #[inline]
    pub(super) fn first_look(&self) -> Duration {
        let look = match self.attempt_timeout {
            Some(timeout) if !self.limits_silence() => timeout,
            _ => OVERDUE,
        };
        let look = if self.breaker { look.min(TELLING_SILENCE) } else { look };
        self.deadline.map_or(look, |deadline| deadline.min(look))
    }

    /// With no deadline set, how long a call may spend in backoffs. It is long enough never to cut
    /// what the other settings ask for.
    pub(super) fn default_deadline(&self, settings: &Settings) -> Duration {
        let attempt = match self.attempt_timeout {
            Some(Duration::MAX) => Duration::ZERO,
            timeout => timeout.unwrap_or(OVERDUE),
        };
        let rounds = attempt.saturating_add(settings.max_delay).saturating_mul(self.retries);
        rounds.saturating_add(attempt).max(SILENCE)
    }
}
