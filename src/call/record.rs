//! What a call has done: its attempts and its waits, for its stats and for those who watch.

use std::time::Duration;

use super::{config::Config, leg::Leg, logs, meters};
use crate::{
    host::Guard,
    policy::{Attempt, Verdict},
    stats::{AttemptRecord, RetryStats, WaitCause},
    time::{LATE, Time},
};

pub(super) struct Record {
    /// The delay that the host last named, and whether that was for the latest attempt.
    pub(super) named_delay: Option<Duration>,
    delay_is_fresh: bool,
    stats: RetryStats,
    /// When the backoff before the next attempt began.
    backed_off: Option<Time>,
    queued: Option<Queued>,
    waiting: Option<Guard>,
}

struct Queued {
    cause: WaitCause,
    since: Time,
    is_logged: bool,
}

impl Record {
    pub(super) fn new() -> Self {
        let (named_delay, delay_is_fresh, backed_off, queued, waiting) = Default::default();
        Self { named_delay, delay_is_fresh, stats: RetryStats::EMPTY, backed_off, queued, waiting }
    }

    pub(super) fn delay_for_retry(&self) -> Option<Duration> {
        self.named_delay.filter(|_| self.delay_is_fresh)
    }

    pub(super) fn backoffs(&self) -> Duration {
        self.stats.waited_for(WaitCause::Backoff)
    }

    pub(super) fn back_off(
        &mut self,
        config: &Config,
        host: Option<&str>,
        cause: WaitCause,
        delay: Duration,
        now: Time,
    ) {
        self.stats.add_delay(cause, delay);
        self.backed_off = Some(now);
        if delay > LATE && self.delay_is_fresh {
            logs::waiting(host, format_args!("{delay:?}, as the host has asked"));
        }
        self.waiting = self.waiting.take().or_else(|| meters::waiting(config, host));
    }

    /// How long the attempt that now goes out has waited since the last. A copy has not.
    pub(super) fn take_wait(&mut self, now: Time) -> Duration {
        now - self.backed_off.take().unwrap_or(now)
    }

    /// Notes that the call is in a queue. Says when to call this again, to log a long wait.
    pub(super) fn wait_in_queue(
        &mut self,
        config: &Config,
        host: Option<&str>,
        cause: WaitCause,
        now: Time,
    ) -> Time {
        if let Some(other) = self.queued.take_if(|queued| queued.cause != cause) {
            self.stats.add_delay(other.cause, now - other.since);
        }
        self.waiting = self.waiting.take().or_else(|| meters::waiting(config, host));
        let queued = self.queued.get_or_insert(Queued { cause, since: now, is_logged: false });
        if !queued.is_logged && now >= queued.since + LATE {
            logs::waiting(host, format_args!("for {cause}"));
            queued.is_logged = true;
        }
        if queued.is_logged { Time::NEVER } else { queued.since + LATE }
    }

    pub(super) fn stop_waiting(&mut self, now: Time) {
        if let Some(queued) = self.queued.take() {
            self.stats.add_delay(queued.cause, now - queued.since);
        }
        self.waiting = None;
    }

    /// `is_seen` says that someone will get the stats even if the attempt ends the call well.
    pub(super) fn attempt_ended(
        &mut self,
        config: &Config,
        leg: &Leg,
        attempt: &Attempt<'_>,
        verdict: &Verdict,
        is_seen: bool,
        now: Time,
    ) {
        meters::count_attempt(config, leg.name.as_deref(), || attempt.label());
        let entry = show(config, leg, attempt, now);
        let (delay, unprocessed, is_final) = match *verdict {
            Verdict::Transient { delay, unprocessed } => (delay, unprocessed, false),
            Verdict::Stop(_) => (attempt.retry_after(), false, false),
            Verdict::Success | Verdict::Permanent => (None, false, attempt.outcome.is_answer()),
        };
        if entry.status.is_some() || delay.is_some() {
            self.named_delay = delay;
        }
        self.delay_is_fresh = delay.is_some();
        if is_seen || !is_final {
            self.stats.record(AttemptRecord { unprocessed, ..entry });
        }
    }

    /// An attempt was dropped, since another had succeeded.
    pub(super) fn attempt_overtaken(
        &mut self,
        config: &Config,
        leg: &Leg,
        attempt: &Attempt<'_>,
        now: Time,
    ) {
        meters::count_attempt(config, leg.name.as_deref(), || "overtaken".into());
        self.stats.record(show(config, leg, attempt, now));
    }

    /// An attempt was dropped with its call.
    pub(super) fn attempt_abandoned(&mut self, config: &Config, leg: &Leg) {
        meters::count_attempt(config, leg.name.as_deref(), || "cancelled".into());
        self.stats.abandoned = true;
    }

    pub(super) fn close(&mut self, now: Time) -> RetryStats {
        self.stop_waiting(now);
        std::mem::replace(&mut self.stats, RetryStats::EMPTY)
    }
}

/// Shows an attempt to the `on_attempt` hook, and gives its entry in the history.
fn show(config: &Config, leg: &Leg, attempt: &Attempt<'_>, now: Time) -> AttemptRecord {
    let has_error = attempt.error().is_some() || attempt.is_failed_stream();
    config.hooks.on_attempt.iter().for_each(|hook| hook(attempt, now - leg.sent));
    AttemptRecord {
        number: leg.number,
        sent_to: leg.name.clone(),
        duration: now - leg.sent,
        status: attempt.status(),
        error: has_error.then(|| attempt.to_string().into()),
        delay: None,
        unprocessed: false,
    }
}
