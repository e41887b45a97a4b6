//! What every call starts with, and all that a first try which succeeds ever needs.

use super::{
    config::Config,
    limits::{Client, Limits},
};
use crate::{
    host::Key,
    policy::{Attempt, Outcome, Policy, Verdict, hints::may_hold_quota},
    replay::RequestHead,
    time::Time,
};

/// All that a call needs for its first try.
pub(super) struct Opening {
    pub(super) head: RequestHead,
    pub(super) limits: Limits,
    /// The first poll, or long ago until then.
    pub(super) started: Time,
}

impl Opening {
    /// Whether the first attempt may simply go, with nobody to ask and nobody to tell.
    #[inline]
    pub(super) fn is_plain(&self, config: &Config) -> bool {
        let (settings, hooks) = (&config.settings, &config.hooks);
        !(self.limits.record_stats
            || settings.record_metrics
            || hooks.on_request.is_some()
            || hooks.on_attempt.is_some()
            || hooks.on_end.is_some()
            || config.endpoints.is_some()
            || (settings.throttle || settings.circuit_breaker)
                && config.may_know(&self.head, Time::LONG_AGO)
            || self.limits.client == Client::Tower && config.connections.are_suspect())
    }

    /// Whether an answer that ends the call is no news to anyone. If so, it has been counted.
    #[inline]
    pub(super) fn ends_plainly(&self, config: &Config, answer: Outcome<'_>) -> bool {
        let throttle = config.settings.throttle;
        let announces =
            || matches!(answer, Outcome::Response(head) if may_hold_quota(head.headers));
        let is_plain = !(config.may_know(&self.head, self.started) || throttle && announces());
        if is_plain && throttle {
            let host = Key::of_request(&self.head, config.unnamed_host);
            config.gates().tally.count(host, self.started);
        }
        is_plain
    }

    /// Starts the clock, the first time that the call is polled. Says whether it did.
    #[inline]
    pub(super) fn start(&mut self, now: impl FnOnce() -> Time) -> bool {
        let is_first = self.started == Time::LONG_AGO;
        if is_first {
            self.started = now();
        }
        is_first
    }

    #[inline]
    pub(super) fn first_look(&self) -> Time {
        self.started + self.limits.first_look()
    }

    /// The deadline that the user set. Nothing else limits a wait for readiness, since a queue
    /// below may be long and healthy.
    #[inline]
    pub(super) fn deadline(&self) -> Time {
        match self.limits.deadline {
            Some(deadline) if self.started != Time::LONG_AGO => self.started + deadline,
            _ => Time::NEVER,
        }
    }

    /// The first attempt, as policies and hooks see it.
    #[inline]
    pub(super) fn attempt<'a>(&'a self, config: &'a Config, outcome: Outcome<'a>) -> Attempt<'a> {
        Attempt {
            deadline: self.deadline(),
            wall_clock: config.hooks.wall_clock.as_deref(),
            redirects_disabled: config.settings.redirects_disabled,
            throttled: config.settings.throttle,
            ..Attempt::new(&self.head, outcome)
        }
    }
}

#[inline]
pub(super) fn classify(config: &Config, policy: &impl Policy, attempt: &Attempt<'_>) -> Verdict {
    let (verdict, retry_if) = (policy.classify(attempt), config.hooks.retry_if.as_ref());
    match retry_if.map(|retry_if| (retry_if(attempt), verdict.is_transient())) {
        Some((true, false)) => Verdict::transient(attempt),
        Some((false, true)) => Verdict::Permanent,
        _ => verdict,
    }
}
