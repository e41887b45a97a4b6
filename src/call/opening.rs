//! What every call starts with, and all that a first try which succeeds ever needs.

use std::time::Duration;

use crate::{
    call::{
        config::Config,
        limits::{Client, Limits},
        route::Asking,
        transport::Transport,
    },
    host::Key,
    policy::{Attempt, Outcome, Policy, Verdict, hints::may_hold_quota},
    replay::{Replayer, RequestHead},
    time::Time,
};

/// All that a call needs for its first try.
pub(super) struct Opening {
    pub(super) head: RequestHead,
    pub(super) limits: Limits,
    /// The first poll.
    pub(super) started: Time,
}

impl Opening {
    #[inline(always)]
    pub(super) fn new(head: RequestHead, limits: Limits) -> Self {
        Self { head, limits, started: Time::LONG_AGO }
    }

    /// Whether the first attempt may simply go, with nobody to ask and nobody to tell.
    #[inline]
    pub(super) fn is_plain(&self, config: &Config) -> bool {
        let (settings, live) = (&config.settings, &config.live);
        !(self.limits.record_stats
            || config.events.watch_every_call()
            || live.endpoints.is_some()
            || (settings.throttle || settings.circuit_breaker)
                && live.may_know(&self.head, Time::LONG_AGO)
            || self.limits.client == Client::Tower && live.connections.are_suspect())
    }

    /// Whether an answer that ends the call is no news to anyone. If so, it has been counted.
    #[inline]
    pub(super) fn ends_plainly(&self, config: &Config, answer: Outcome<'_>) -> bool {
        let (live, throttle) = (&config.live, config.settings.throttle);
        let announces =
            || matches!(answer, Outcome::Response(head) if may_hold_quota(head.headers));
        let is_plain = !(live.may_know(&self.head, self.started) || throttle && announces());
        if is_plain && throttle {
            live.budget
                .gates
                .tally
                .count(Key::of_request(&self.head, live.unnamed_host), self.started);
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

    pub(super) fn asking<'a>(
        &'a self,
        config: &'a Config,
        attempts: u32,
        tries: u32,
        backoff: Duration,
    ) -> Asking<'a> {
        let (request, limits, deadline) = (&self.head, &self.limits, self.deadline());
        Asking { config, request, limits, attempts, tries, backoff, deadline }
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

    #[inline]
    pub(super) fn classify<B>(
        &self,
        transport: &impl Transport,
        outcome: Outcome<'_>,
        body: &Replayer<B>,
    ) -> Verdict {
        let body_unread = outcome.is_clients_error() && body.upload.seal_if_unread();
        classify(transport, &Attempt { body_unread, ..self.attempt(transport.config(), outcome) })
    }
}

#[inline]
pub(super) fn classify(transport: &impl Transport, attempt: &Attempt<'_>) -> Verdict {
    let verdict = transport.policy().classify(attempt);
    let retry_if = transport.config().hooks.retry_if.as_ref();
    match retry_if.map(|retry_if| (retry_if(attempt), verdict.is_transient())) {
        Some((true, false)) => Verdict::transient(attempt),
        Some((false, true)) => Verdict::Permanent,
        _ => verdict,
    }
}
