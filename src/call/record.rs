//! What a call keeps once it is more than a first-try success: its history, and what it holds.

use std::{sync::Arc, time::Duration};

use http::Uri;

use super::{
    config::{Config, Events},
    connection::Connection,
    events::{self, Waiting},
    limits::Limits,
    neighbours::Resumed,
    route::Route,
    stopwatch::Stopwatch,
};
use crate::{
    error::TimedOut,
    host::Report,
    policy::{Attempt, Backoff, Failure, Outcome, Verdict, hints::parse_quota},
    replay::RequestHead,
    settings::RetryAfter,
    stats::{AttemptRecord, RetryStats, StopReason},
    time::Time,
};

pub(super) struct Record {
    pub(super) route: Route,
    pub(super) stopwatch: Stopwatch,
    pub(super) backoff: Backoff,
    pub(super) connection: Connection,
    pub(super) resumed: Option<Resumed>,
    /// How many attempts count against the retries.
    pub(super) tries: u32,
    /// How much of the default deadline the backoffs have used.
    pub(super) waited: Duration,
    /// The delay that the host last named, and the one that the latest attempt named.
    pub(super) named_delay: Option<Duration>,
    pub(super) delay_for_retry: Option<Duration>,
    pub(super) verdict_on_cut: Option<Verdict>,
    pub(super) last_ended: Time,
    /// Who must hear of the call's end, even if it is cancelled.
    pub(super) watchers: Option<Arc<Events>>,
    stats: RetryStats,
    /// The host of the attempt in flight, if there is one and it is watched.
    in_flight: Option<Option<Arc<str>>>,
    queued_since: Option<Time>,
    waiting: Option<Waiting>,
}

/// What is kept of a judged attempt, and what its host is told.
pub(super) struct Summary {
    entry: AttemptRecord,
    label: events::Label,
    delay: Option<Duration>,
    /// An error that no retry can help says nothing about the host.
    report: Option<Report>,
    is_final: bool,
}

impl Summary {
    pub(super) fn of(
        config: &Config,
        attempt: &Attempt<'_>,
        verdict: &Verdict,
        took: Duration,
    ) -> Self {
        let settings = &config.settings;
        let (delay, unprocessed) = match *verdict {
            Verdict::Transient { delay, unprocessed } => (delay, unprocessed),
            Verdict::Stop(_) => (attempt.retry_after(), false),
            Verdict::Success | Verdict::Permanent => (None, false),
        };
        let obeyed = delay.filter(|_| settings.retry_after() != RetryAfter::Ignore);
        // Without the throttle, a crowd is not held for longer than a lone call's retries last.
        let longest =
            if settings.throttle { Duration::MAX } else { settings.max_delay.saturating_mul(3) };
        let headers =
            attempt.response().filter(|_| settings.throttle).map(|response| response.headers);
        let report = (verdict.is_transient() || attempt.outcome.is_answer()).then(|| Report {
            failure: verdict.is_transient().then(|| Failure::of(attempt, obeyed)),
            responded: attempt.outcome.is_answer(),
            delay: obeyed.map(|delay| delay.min(longest)),
            quota: headers.and_then(|headers| parse_quota(headers, || attempt.wall_time())),
            throttle: settings.throttle,
            ..Report::default()
        });
        let (status, error) =
            (attempt.status(), attempt.error().map(|_| attempt.to_string().into()));
        Self {
            entry: AttemptRecord {
                sent_to: None,
                duration: took,
                status,
                error,
                delay: None,
                unprocessed,
            },
            label: events::Label::of(attempt),
            delay,
            report,
            is_final: attempt.outcome.is_answer()
                && matches!(verdict, Verdict::Success | Verdict::Permanent),
        }
    }
}

impl Record {
    /// The record of a call that has made `attempts` attempts, the first of them at `started`.
    pub(super) fn new(
        config: &Config,
        head: &RequestHead,
        limits: &Limits,
        attempts: u32,
        started: Time,
    ) -> Box<Self> {
        let mut stopwatch = Stopwatch::default();
        stopwatch.start(limits, &config.settings, started);
        Box::new(Self {
            route: Route::new(config, head, started),
            stopwatch,
            backoff: Backoff::new(config.live.seed()),
            connection: Connection::default(),
            resumed: None,
            tries: attempts,
            waited: Duration::ZERO,
            named_delay: None,
            delay_for_retry: None,
            verdict_on_cut: None,
            last_ended: started,
            watchers: config.events.watch_the_end().then(|| config.events.clone()),
            stats: RetryStats::new(),
            in_flight: None,
            queued_since: None,
            waiting: None,
        })
    }

    /// Makes the call's one attempt a retry of the download that was cut.
    pub(super) fn resume(&mut self, resumed: Resumed) {
        (self.tries, self.resumed) = (1, Some(resumed));
        self.route.follow_fault();
    }

    #[inline]
    pub(super) fn earlier(&self) -> u32 {
        self.resumed.as_ref().map_or(0, |resumed| resumed.earlier)
    }

    pub(super) fn back_off(
        &mut self,
        config: &Config,
        head: &RequestHead,
        delay: Duration,
        now: Time,
    ) {
        self.stats.add_delay(delay);
        self.start_waiting(config, head, now);
    }

    pub(super) fn wait_in_queue(&mut self, config: &Config, head: &RequestHead, now: Time) {
        self.queued_since.get_or_insert(now);
        self.start_waiting(config, head, now);
    }

    fn start_waiting(&mut self, config: &Config, head: &RequestHead, now: Time) {
        if config.events.metrics && self.waiting.is_none() {
            self.waiting = Some(Waiting::begin(self.route.name(head), now));
        }
    }

    pub(super) fn stop_waiting(&mut self, now: Time) {
        if let Some(since) = self.queued_since.take() {
            self.stats.add_delay(now - since);
        }
        self.waiting.take().into_iter().for_each(|waiting| waiting.end(now));
    }

    pub(super) fn sending(
        &mut self,
        config: &Config,
        head: &RequestHead,
        moved_to: Option<&Uri>,
        now: Time,
    ) {
        self.tries += 1;
        self.route.sending(moved_to, now);
        if self.watchers.is_some() {
            let host = self.in_flight.insert(self.route.name(head));
            if self.resumed.is_some() {
                events::resume_sent(config, host.as_deref());
            }
        }
    }

    /// Notes that the attempt is over. Gives the policy's verdict, if it has been asked already.
    pub(super) fn landed(
        &mut self,
        config: &Config,
        outcome: Outcome<'_>,
        now: impl FnOnce() -> Time,
    ) -> Option<Verdict> {
        self.route.credit_hedge(config, now);
        let (timed_out, verdict) = (outcome.timed_out(), self.verdict_on_cut.take());
        self.stopwatch.timeouts += u32::from(timed_out.is_some());
        if let Some(TimedOut::Cut(_)) = timed_out {
            return verdict;
        }
        self.route.withdraw();
        None
    }

    pub(super) fn report(
        &mut self,
        config: &Config,
        head: &RequestHead,
        Summary { mut entry, label, delay, report, is_final }: Summary,
        retrying: bool,
        keep_stats: bool,
        now: Time,
    ) {
        if let Some(host) = self.in_flight.take() {
            events::count_attempt(&config.events, host.as_deref(), label);
        }
        if entry.status.is_some() || delay.is_some() {
            self.named_delay = delay;
        }
        (self.delay_for_retry, self.last_ended) = (delay, now);
        if let Some(mut report) = report {
            // A member that is closed for a while is no reason to slow down with the others.
            if self.route.is_in_group()
                && report.failure == Some(Failure::Limit)
                && entry.status.is_some_and(|status| status.is_server_error())
            {
                report.failure = Some(Failure::Overload);
            }
            self.route.report(config, head, report, retrying, now);
        }
        // Nobody sees the stats of a first-try success, unless they asked to.
        if !is_final || self.tries > 1 || keep_stats || config.events.on_end.is_some() {
            entry.sent_to = self.route.name(head);
            self.stats.record(entry);
        }
    }

    /// Ends the call, and gives back what it held.
    pub(super) fn close(
        &mut self,
        head: &RequestHead,
        reason: StopReason,
        attempts: u32,
        started: Time,
        now: Time,
    ) -> RetryStats {
        self.stop_waiting(now);
        self.route.close();
        let mut stats = std::mem::replace(&mut self.stats, RetryStats::new());
        (stats.attempts, stats.reason) = (attempts, reason);
        stats.elapsed = if started == Time::LongAgo { Duration::ZERO } else { now - started };
        if let Some(watchers) = self.watchers.take() {
            if let Some(host) = self.in_flight.take() {
                stats.abandoned = true;
                events::count_attempt(&watchers, host.as_deref(), events::Label::CANCELLED);
            }
            let host = self.route.name(head);
            events::call_ended(&watchers, head, host.as_deref(), &stats, self.resumed.is_some());
        }
        stats
    }
}
