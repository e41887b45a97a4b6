//! What a call has done: its stats, and what its watchers are told.

use std::{sync::Arc, time::Duration};

use super::{
    config::{Config, Events},
    events::{self, Label, Waiting},
};
use crate::{
    policy::{Attempt, Verdict},
    replay::RequestHead,
    stats::{AttemptRecord, RetryStats, StopReason, WaitCause},
    time::{LATE, Time},
};

/// The origin of an attempt. It is made only for someone who looks.
type Name = Option<Arc<str>>;

pub(super) struct Record {
    /// The delay that the host last named, and the one that the latest attempt named.
    pub(super) named_delay: Option<Duration>,
    pub(super) delay_for_retry: Option<Duration>,
    /// Who must hear of the call's end, even if it is cancelled.
    watchers: Option<Arc<Events>>,
    stats: RetryStats,
    /// When the backoff before the next attempt began.
    backed_off: Time,
    queued: Option<Queued>,
    waiting: Option<Box<Waiting>>,
}

struct Queued {
    cause: WaitCause,
    since: Time,
    log_at: Time,
}

/// What is kept of an attempt that has ended.
pub(super) struct Summary {
    entry: AttemptRecord,
    label: Label,
    delay: Option<Duration>,
    is_final: bool,
}

impl Record {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            named_delay: None,
            delay_for_retry: None,
            watchers: config.events.watch_the_end().then(|| config.events.clone()),
            stats: RetryStats::new(),
            backed_off: Time::NEVER,
            queued: None,
            waiting: None,
        }
    }

    pub(super) fn is_watched(&self) -> bool {
        self.watchers.is_some()
    }

    pub(super) fn back_off(
        &mut self,
        config: &Config,
        cause: WaitCause,
        delay: Duration,
        mut name: impl FnMut() -> Name,
        now: Time,
    ) {
        self.stats.add_delay(cause, delay);
        self.backed_off = now;
        if delay > LATE && self.delay_for_retry.is_some() {
            events::waiting(name().as_deref(), format_args!("{delay:?}, as the host has asked"));
        }
        self.start_waiting(config, name, now);
    }

    /// How long the attempt that now goes out has waited since the last. A copy has not.
    pub(super) fn take_wait(&mut self, now: Time) -> Duration {
        now - std::mem::replace(&mut self.backed_off, Time::NEVER).min(now)
    }

    /// Notes that the call is in a queue. Says when to call this again, to log a long wait.
    pub(super) fn wait_in_queue(
        &mut self,
        config: &Config,
        cause: WaitCause,
        mut name: impl FnMut() -> Name,
        now: Time,
    ) -> Time {
        if let Some(other) = self.queued.take_if(|queued| queued.cause != cause) {
            self.stats.add_delay(other.cause, now - other.since);
        }
        let queued = self.queued.get_or_insert(Queued { cause, since: now, log_at: now + LATE });
        if now >= queued.log_at {
            events::waiting(name().as_deref(), format_args!("for {cause}"));
            queued.log_at = Time::NEVER;
        }
        let log_at = queued.log_at;
        self.start_waiting(config, name, now);
        log_at
    }

    fn start_waiting(&mut self, config: &Config, name: impl FnOnce() -> Name, now: Time) {
        if config.events.metrics && self.waiting.is_none() {
            self.waiting = Some(Box::new(Waiting::begin(name(), now)));
        }
    }

    pub(super) fn stop_waiting(&mut self, now: Time) {
        if let Some(queued) = self.queued.take() {
            self.stats.add_delay(queued.cause, now - queued.since);
        }
        self.waiting.take().into_iter().for_each(|waiting| waiting.end(now));
    }

    /// Shows an attempt to the `on_attempt` hook, and takes what is kept of it.
    pub(super) fn summarise(
        config: &Config,
        attempt: &Attempt<'_>,
        verdict: &Verdict,
        duration: Duration,
    ) -> Summary {
        events::attempt_ended(config, attempt, duration);
        let (delay, unprocessed) = match *verdict {
            Verdict::Transient { delay, unprocessed } => (delay, unprocessed),
            Verdict::Stop(_) => (attempt.retry_after(), false),
            Verdict::Success | Verdict::Permanent => (None, false),
        };
        let entry = AttemptRecord {
            number: attempt.number,
            sent_to: None,
            duration,
            status: attempt.status(),
            error: (attempt.error().is_some() || attempt.is_failed_stream())
                .then(|| attempt.to_string().into()),
            delay: None,
            unprocessed,
        };
        let is_final =
            attempt.outcome.is_answer() && matches!(verdict, Verdict::Success | Verdict::Permanent);
        Summary { entry, label: Label::of(attempt), delay, is_final }
    }

    /// `is_seen` says that the caller will get the stats even if the attempt is a success.
    pub(super) fn attempt_ended(
        &mut self,
        config: &Config,
        Summary { entry, label, delay, is_final }: Summary,
        is_seen: bool,
        name: impl FnOnce() -> Name,
    ) {
        if entry.status.is_some() || delay.is_some() {
            self.named_delay = delay;
        }
        self.delay_for_retry = delay;
        if !is_final || is_seen || self.is_watched() {
            let sent_to = name();
            events::count_attempt(&config.events, sent_to.as_deref(), label);
            self.stats.record(AttemptRecord { sent_to, ..entry });
        }
    }

    /// An attempt was dropped, since another had succeeded.
    pub(super) fn attempt_overtaken(&mut self, config: &Config, summary: Summary, sent_to: Name) {
        events::count_attempt(&config.events, sent_to.as_deref(), Label::Word("overtaken"));
        self.stats.record(AttemptRecord { sent_to, ..summary.entry });
    }

    /// An attempt was dropped with its call.
    pub(super) fn attempt_abandoned(&mut self, sent_to: Option<&str>) {
        self.stats.abandoned = true;
        if let Some(watchers) = &self.watchers {
            events::count_attempt(watchers, sent_to, Label::Word("cancelled"));
        }
    }

    pub(super) fn close(
        &mut self,
        reason: StopReason,
        attempts: u32,
        elapsed: Duration,
        now: Time,
    ) -> RetryStats {
        self.stop_waiting(now);
        let mut stats = std::mem::replace(&mut self.stats, RetryStats::new());
        (stats.attempts, stats.reason, stats.elapsed) = (attempts, reason, elapsed);
        stats
    }

    /// `resumed` says that the call only asked for the rest of a download.
    pub(super) fn tell_end(
        &mut self,
        head: &RequestHead,
        stats: &RetryStats,
        resumed: bool,
        name: impl FnOnce() -> Name,
    ) {
        if let Some(watchers) = self.watchers.take() {
            events::call_ended(&watchers, head, name().as_deref(), stats, resumed);
        }
    }
}
