//! Every decision of one call. An outcome and the time go in, and the next step comes out.
//!
//! ```text
//!  open
//!   |                                                             check_attempt
//!   v                                                               |     ^
//!  ask_leave --> address --> prepare --> body, readiness --> sending --> in flight
//!   ^     |                                                                 |
//!   |     '-- refused --> give_up <-- no retry can follow --.               v
//!   |                                                       |         attempt_ended --> deliver
//!   '-------------------- backoff <------------------ after_failure <-------'
//! ```
//!
//! The methods below come in that order. None of them polls, and none needs a runtime.

use std::{task::Waker, time::Duration};

use http::{Request, Uri, request::Parts};
use tower::{BoxError, timeout::error::Elapsed};

use super::{
    config::Config,
    drain::LAST_DRAIN,
    events,
    last::Last,
    limits::{Client, Limits},
    neighbours::{ResendCount, Resumed},
    record::{Record, Summary},
    stopwatch::{Reading, Stopwatch},
    transport::Reply,
};
use crate::{
    error::{BoxFuture, Details, Explained, RetryError, TimedOut},
    host::{Answer, Ask, LONGEST_WAIT, Lane, Refusal},
    policy::{Attempt, Outcome, Policy, Verdict, errors, safety::Repeat},
    replay::{Reader, Replayable, Replayer, RequestHead},
    settings::RetryAfter,
    stats::{RetryStats, StopReason},
    time::Time,
};

/// With a zero backoff, one retry in this many still sleeps, so that the runtime can go idle.
const SPIN_LIMIT: u32 = 64;
const TICK: Duration = Duration::from_millis(1);

/// What follows an attempt.
pub(super) enum Next {
    Deliver(StopReason),
    /// Wait until then, and ask for leave. `hold` keeps the response unread meanwhile.
    Backoff {
        until: Time,
        hold: bool,
    },
    GiveUp(Stop),
}

pub(super) enum Leave {
    Granted,
    /// Ask again when woken, or at this time.
    Wait(Time),
    Refused(Stop),
}

/// Why a call gives up. The error, if any, replaces the last attempt's as the source.
pub(super) struct Stop(pub(super) StopReason, pub(super) Option<BoxError>);

/// How a call that gave up ends.
pub(super) enum End<R> {
    Reply(R),
    /// The error still needs the body of the last response, which may take until then.
    Error(RetryError, Time),
}

pub(super) struct Call {
    head: RequestHead,
    limits: Limits,
    /// The first poll.
    started: Time,
    attempts: u32,
    /// Made only once someone needs it. A first-try success to a healthy host has none.
    record: Option<Box<Record>>,
}

impl Call {
    /// Keeps the request's head.
    #[inline(always)]
    pub(super) fn new<B>(limits: Limits, request: &Request<B>) -> Self {
        let head = RequestHead::of(request);
        Self { head, limits, started: Time::LongAgo, attempts: 0, record: None }
    }

    /// Takes hold of the request's body.
    #[inline(always)]
    pub(super) fn open<B: Replayable>(
        &mut self,
        (config, policy): (&Config, &impl Policy),
        body: &mut B,
        resumed: Option<Resumed>,
    ) -> Replayer<B> {
        let wants_replay = self.limits.may_retry() || resumed.is_some();
        let replay = if wants_replay { policy.clone_body(&self.head, body) } else { None };
        let body = Replayer::new(&self.head, body, replay, config.settings.replay_limit);
        if self.limits.exact_timeout().is_some() {
            body.upload.time_every_frame();
        }
        if let Some(resumed) = resumed.filter(|_| body.check().is_ok()) {
            self.limits.retries = 1;
            self.record(config).resume(resumed);
        } else if self.is_watched_from_the_start(config) {
            self.record(config);
        }
        body
    }

    #[inline]
    fn is_watched_from_the_start(&self, config: &Config) -> bool {
        let (settings, live) = (&config.settings, &config.live);
        self.limits.record_stats
            || config.events.watch_every_call()
            || settings.throttle
            || live.endpoints.is_some()
            || settings.circuit_breaker && live.may_know(&self.head)
            || self.limits.client == Client::Tower && live.connections.are_suspect()
    }

    /// The cause of the cut, if this call asks for the rest of a download.
    pub(super) fn resumes(&self) -> Option<&Resumed> {
        self.record.as_ref()?.resumed.as_ref()
    }

    /// Starts the clock, the first time that the call is polled.
    #[inline]
    pub(super) fn start(&mut self, config: &Config, now: impl FnOnce() -> Time) {
        if self.started == Time::LongAgo {
            self.started = now();
            if let Some(record) = &mut self.record {
                record.stopwatch.start(&self.limits, &config.settings, self.started);
            }
        }
    }

    /// Whether the first attempt may go without waiting.
    #[inline]
    pub(super) fn has_leave(&mut self, config: &Config, now: impl FnOnce() -> Time) -> bool {
        if self.record.is_none() || self.resumes().is_some() {
            return self.record.is_none();
        }
        let ask = self.question(config, Duration::ZERO);
        let (head, record) = self.head_and_record(config);
        matches!(record.route.ask(config, head, ask, None, now()), Answer::Go)
    }

    /// Asks the host for leave to send the next attempt. `last` is how the one before it went.
    pub(super) fn ask_leave(
        &mut self,
        (config, policy): (&Config, &impl Policy),
        last: Outcome<'_>,
        waker: &Waker,
        now: Time,
    ) -> Leave {
        let (deadline, mut backoff) = (self.deadline(), Duration::ZERO);
        let reason = loop {
            if now >= deadline {
                break StopReason::Deadline;
            }
            let ask = self.question(config, backoff);
            let (head, record) = self.head_and_record(config);
            let refusal = match record.route.ask(config, head, ask, Some(waker), now) {
                Answer::Go => {
                    record.stop_waiting(now);
                    return Leave::Granted;
                }
                Answer::Wait(until) => {
                    record.wait_in_queue(config, head, now);
                    return Leave::Wait(until.min(deadline));
                }
                Answer::Refused(refusal) => refusal,
            };
            match refusal {
                Refusal::CircuitOpen => break StopReason::CircuitOpen,
                Refusal::TooLate(wait) => {
                    record.named_delay = Some(wait);
                    break if deadline == Time::Never {
                        StopReason::RateLimited
                    } else {
                        StopReason::Deadline
                    };
                }
                _ if record.tries == 0 && ask.throttle => break StopReason::RateLimited,
                _ if record.tries == 0 => break StopReason::CircuitOpen,
                Refusal::Patience if record.tries < ask.retries && !ask.patience.is_zero() => {}
                Refusal::Patience | Refusal::QueueFull => break StopReason::BudgetExhausted,
            }
            // A refusal skips one retry, so that the call lasts as long as plain retrying would.
            record.tries += 1;
            match self.backoff((config, policy), last, Duration::MAX, now) {
                Some(delay) => backoff = delay.max(TICK),
                None => break StopReason::BudgetExhausted,
            }
        };
        Leave::Refused(Stop(reason, None))
    }

    fn question(&self, config: &Config, backoff: Duration) -> Ask {
        let (settings, retries) = (&config.settings, self.limits.retries);
        Ask {
            lane: Lane::First,
            attempts: self.attempts,
            refusals: 0,
            timed_out: false,
            is_last: retries > 1 && self.tries() == retries,
            retries,
            passes: config.live.budget.passes,
            budget: !settings.no_budget,
            breaker: settings.circuit_breaker,
            throttle: settings.throttle,
            patience: config.live.budget.patience,
            backoff,
            deadline: self.deadline(),
        }
    }

    /// Chooses the member that the next attempt goes to, if the request belongs to a group.
    #[inline]
    pub(super) fn address(&mut self, uri: &mut Uri, now: impl FnOnce() -> Time) {
        let repeatable = self.limits.repeat == Repeat::Always && self.tries() < self.limits.retries;
        if let Some(record) = &mut self.record {
            record.route.address(uri, repeatable, now);
        }
    }

    /// A retry's head, or else the hook's future that makes it.
    pub(super) fn prepare(
        &mut self,
        config: &Config,
        last: Outcome<'_>,
        now: Time,
    ) -> Result<Parts, BoxFuture<Parts>> {
        let mut head = self.head.to_parts();
        self.address(&mut head.uri, || now);
        match &config.hooks.prepare_retry {
            Some(hook) => Err(hook(head, &self.attempt(config, last))),
            None => Ok(head),
        }
    }

    /// Whether the hook has moved the attempt to a host whose leave it does not have.
    pub(super) fn was_moved(&mut self, config: &Config, head: &Parts) -> bool {
        self.record(config).route.follow(config, &head.uri)
    }

    /// When the user's own code, a hook or a body factory, must have finished if it starts now.
    pub(super) fn hook_deadline(&self, config: &Config, now: Time) -> Time {
        match self.limits.deadline {
            Some(_) => self.deadline(),
            None => now + self.limits.default_deadline(&config.settings),
        }
    }

    /// The deadline that the user set. Nothing else limits a wait for readiness, since a queue
    /// below may be long and healthy.
    #[inline]
    pub(super) fn deadline(&self) -> Time {
        match (self.limits.deadline, self.started) {
            (Some(deadline), Time::At(_)) => self.started + deadline,
            _ => Time::Never,
        }
    }

    /// Notes that an attempt goes out. `last` is how the one before it went. It is `None`
    /// only for a first attempt that had nothing to wait for.
    #[inline]
    pub(super) fn sending<B>(
        &mut self,
        config: &Config,
        request: &mut Request<B>,
        last: Option<Outcome<'_>>,
        now: impl FnOnce() -> Time,
    ) {
        if self.record.is_some() || last.is_some() {
            return self.sending_on_record(config, request, last, now());
        }
        self.attempts = 1;
        events::sending(config, || &self.head, 1);
    }

    fn sending_on_record<B>(
        &mut self,
        config: &Config,
        request: &mut Request<B>,
        last: Option<Outcome<'_>>,
        now: Time,
    ) {
        let (limits, resends) = (self.limits, self.number());
        if let Some(last) = last.filter(|_| resends > 0) {
            events::retrying(limits.client, &self.attempt(config, last), request.uri());
            request.extensions_mut().insert(ResendCount(resends));
        }
        let (head, record) = self.head_and_record(config);
        let may_differ =
            record.route.is_in_group() || resends > 0 && config.hooks.prepare_retry.is_some();
        record.sending(config, head, may_differ.then(|| request.uri()), now);
        record.stopwatch.start(&limits, &config.settings, now);
        if let Some(link) = record.route.hedge_link(config.events.metrics) {
            request.extensions_mut().insert(link);
        }
        if limits.client == Client::Tower {
            record.connection.watch(&config.live.connections, request);
        }
        self.attempts += 1;
        events::sending(config, || RequestHead::of(request), resends.saturating_add(1));
    }

    /// When the attempt in flight must be checked. A call in a queue is checked whenever it wakes.
    #[inline]
    pub(super) fn next_check(&self, config: &Config) -> (Time, bool) {
        let (look, in_queue) = match &self.record {
            Some(record) => (record.stopwatch.next_look, record.route.waits_to_cut()),
            None => (Stopwatch::first_look(&self.limits, &config.settings, self.started), false),
        };
        (if self.limits.deadline.is_some() { look.min(self.deadline()) } else { look }, in_queue)
    }

    pub(super) fn response_moved(&mut self, config: &Config, now: Time) {
        let limits = self.limits;
        self.record(config).stopwatch.response_moved(&limits, now);
    }

    /// Says whether the attempt in flight is cut. By default it is only to make way for a retry,
    /// since cutting it loses its answer and does not undo its effect.
    pub(super) fn check_attempt<B>(
        &mut self,
        (config, policy): (&Config, &impl Policy),
        body: &Replayer<B>,
        waker: &Waker,
        now: Time,
    ) -> Option<TimedOut> {
        let (limits, deadline) = (self.limits, self.deadline());
        let record = self.record(config);
        let signs = (body.upload.progress(), record.route.excuses(now));
        let reading = record.stopwatch.read((&limits, &config.settings), deadline, signs, now);
        if limits.client == Client::Tower && !matches!(reading, Reading::InTime) {
            record.connection.went_silent(&config.live.connections);
        }
        let cut = match reading {
            Reading::Over(timed_out) => return Some(timed_out),
            Reading::Overdue(silence) => Some(TimedOut::Cut(silence)),
            Reading::InTime => None,
        };
        let cut = cut.filter(|cut| self.could_retry((config, policy), cut, body, now));
        let ask = self.question(config, Duration::ZERO);
        let record = self.record(config);
        match cut.map(|_| record.route.ask_to_cut(ask, waker, now)) {
            Some(Answer::Go) => return cut,
            Some(Answer::Wait(until)) => {
                record.stopwatch.next_look = record.stopwatch.next_look.min(until);
            }
            Some(Answer::Refused(_)) | None => record.route.withdraw(),
        }
        None
    }

    /// Whether a retry would follow a cut now, and have as much time as this attempt has had.
    fn could_retry<B>(
        &mut self,
        (config, policy): (&Config, &impl Policy),
        cut: &TimedOut,
        body: &Replayer<B>,
        now: Time,
    ) -> bool {
        let had = now - self.record(config).stopwatch.sent;
        if self.limits.is_write
            || self.deadline() - now < had
            || self.no_retry(false, body).is_some()
        {
            return false;
        }
        // The policy is asked once, and its verdict is kept for the cut.
        let verdict = self.record(config).verdict_on_cut.take().unwrap_or_else(|| {
            classify(config, policy, &self.attempt(config, Outcome::Error(cut)))
        });
        self.record(config).verdict_on_cut.insert(verdict).is_transient()
    }

    /// Judges an attempt, and tells its host. `answered_by` is the URL that a client which follows
    /// redirects ended at.
    #[inline]
    pub(super) fn attempt_ended<B>(
        &mut self,
        (config, policy): (&Config, &impl Policy),
        outcome: Outcome<'_>,
        answered_by: Option<&str>,
        body: &Replayer<B>,
        now: impl Fn() -> Time,
    ) -> Next {
        let kept_verdict =
            self.record.as_mut().and_then(|record| record.landed(config, outcome, &now));
        let mut attempt = self.attempt(config, outcome);
        attempt.body_unread = outcome.is_clients_error() && body.upload.seal_if_unread();
        let verdict = kept_verdict.unwrap_or_else(|| classify(config, policy, &attempt));
        let reason = match verdict {
            Verdict::Success if outcome.is_answer() => StopReason::Success,
            Verdict::Permanent if outcome.is_answer() => StopReason::Permanent,
            _ => {
                return self.after_failure(
                    (config, policy),
                    outcome,
                    verdict,
                    answered_by,
                    body,
                    now(),
                );
            }
        };
        if self.record.is_some() || config.live.may_know(&self.head) {
            self.report(config, outcome, &verdict, false, now());
        }
        Next::Deliver(reason)
    }

    #[cold]
    fn after_failure<B>(
        &mut self,
        (config, policy): (&Config, &impl Policy),
        outcome: Outcome<'_>,
        mut verdict: Verdict,
        answered_by: Option<&str>,
        body: &Replayer<B>,
        now: Time,
    ) -> Next {
        // What no retry at one member can help, another member may.
        let member_is_unusable = matches!(verdict, Verdict::Permanent)
            && self.record(config).route.is_in_group()
            && self.attempt(config, outcome).error().is_some_and(errors::is_unusable_host);
        if member_is_unusable {
            verdict = Verdict::transient(&self.attempt(config, outcome));
        }
        let mut no_retry = Some(StopReason::Permanent);
        if let Verdict::Transient { unprocessed, .. } = &mut verdict {
            let attempt = self.attempt(config, outcome);
            *unprocessed |= self.limits.repeat.trusts_refusal(&attempt);
            // What the second hop says is no proof about the first.
            *unprocessed = *unprocessed && !attempt.was_redirected(answered_by);
            body.upload.pause();
            no_retry = self.no_retry(*unprocessed, body);
        }
        self.report(config, outcome, &verdict, no_retry.is_none(), now);
        if member_is_unusable && !self.record(config).route.can_fail_over() {
            no_retry = Some(StopReason::Permanent);
        }

        let timed_out = outcome.timed_out();
        let reason = match (verdict, no_retry) {
            (Verdict::Stop(error), _) => {
                return Next::GiveUp(Stop(StopReason::Policy, Some(error)));
            }
            (_, Some(reason @ StopReason::UnsafeToRepeat)) if outcome.is_answer() => {
                return Next::Deliver(reason);
            }
            (Verdict::Transient { .. }, _) if now >= self.deadline() => StopReason::Deadline,
            (_, Some(reason)) => reason,
            _ if matches!(timed_out, Some(TimedOut::Silence(_))) => StopReason::Deadline,
            _ => {
                // An attempt that was cut for a retry must get one.
                let is_cut = matches!(timed_out, Some(TimedOut::Cut(_)));
                let longest = if is_cut { self.time_left(config, now) / 2 } else { Duration::MAX };
                let longest = if self.record(config).route.can_fail_over() {
                    Duration::ZERO
                } else {
                    longest
                };
                match self.backoff((config, policy), outcome, longest, now) {
                    Some(delay) => return self.back_off(config, outcome, delay, now),
                    None => StopReason::Deadline,
                }
            }
        };
        Next::GiveUp(Stop(reason, None))
    }

    /// Why no retry can follow a transient failure, if none can.
    fn no_retry<B>(&self, unprocessed: bool, body: &Replayer<B>) -> Option<StopReason> {
        if !self.limits.repeat.allows(unprocessed) {
            Some(StopReason::UnsafeToRepeat)
        } else if self.tries() > self.limits.retries {
            Some(StopReason::RetriesExhausted)
        } else {
            body.check().err()
        }
    }

    fn report(
        &mut self,
        config: &Config,
        outcome: Outcome<'_>,
        verdict: &Verdict,
        retrying: bool,
        now: Time,
    ) {
        let took = now - self.record(config).stopwatch.sent;
        let attempt = self.attempt(config, outcome);
        events::attempt_ended(config, &attempt, took);
        let summary = Summary::of(config, &attempt, verdict, took);
        let (keep_stats, is_write) = (self.limits.record_stats, self.limits.is_write);
        let (head, record) = self.head_and_record(config);
        // A write is never cut, and is often far slower than the requests that are.
        if outcome.is_answer() && !verdict.is_transient() && !is_write {
            record.route.answered(record.stopwatch.long_silence(&config.settings, now), now);
        }
        record.report(config, head, summary, retrying, keep_stats, now);
    }

    /// The wait before the next retry, cut to `longest`, unless it would reach the deadline.
    fn backoff(
        &mut self,
        (config, policy): (&Config, &impl Policy),
        outcome: Outcome<'_>,
        longest: Duration,
        now: Time,
    ) -> Option<Duration> {
        let (settings, mut left) = (&config.settings, self.time_left(config, now));
        let record = self.record(config);
        let named = record.delay_for_retry;
        // The throttle is there to wait for a window to end, so that is not held against the call.
        let is_throttled = named.is_some()
            && settings.throttle
            && settings.retry_after() != RetryAfter::Ignore
            && self.limits.deadline.is_none();
        if is_throttled {
            left = left.max(LONGEST_WAIT);
        }
        let backoff = &mut self.record(config).backoff;
        let delay = match named.and_then(|named| backoff.named(settings, named, left)) {
            Some(delay) => delay,
            None if longest.is_zero() => longest,
            None => {
                let proposed = backoff.exponential(settings);
                policy.backoff(&self.attempt(config, outcome), proposed)
            }
        };
        let delay = Some(delay.min(longest)).filter(|&delay| delay < left)?;
        let waited = &mut self.record(config).waited;
        *waited = waited.saturating_add(if is_throttled { Duration::ZERO } else { delay });
        Some(delay)
    }

    fn time_left(&mut self, config: &Config, now: Time) -> Duration {
        match self.limits.deadline {
            Some(_) => self.deadline() - now,
            None => {
                let waited = self.record(config).waited;
                self.limits.default_deadline(&config.settings).saturating_sub(waited)
            }
        }
    }

    fn back_off(
        &mut self,
        config: &Config,
        outcome: Outcome<'_>,
        mut delay: Duration,
        now: Time,
    ) -> Next {
        if self.attempts.is_multiple_of(SPIN_LIMIT) {
            delay = delay.max(TICK);
        }
        let (head, record) = self.head_and_record(config);
        record.back_off(config, head, delay, now);
        events::backing_off(config, &self.attempt(config, outcome), delay);
        Next::Backoff { until: now + delay, hold: self.returns_last_response(config) }
    }

    fn returns_last_response(&self, config: &Config) -> bool {
        config.settings.return_last_response && self.resumes().is_none()
    }

    /// Ends the call with the reply of the attempt that was just judged.
    #[inline]
    pub(super) fn deliver<B>(
        &mut self,
        config: &Config,
        reason: StopReason,
        reply: &mut impl Reply,
        body: &Replayer<B>,
    ) {
        body.upload.deliver(Reader::Newest);
        if let Some(ended) = self.record.as_ref().map(|record| record.last_ended) {
            let stats = self.close(config, reason, ended);
            if stats.attempts > 1 || self.limits.record_stats {
                reply.attach(stats);
            }
        }
    }

    pub(super) fn give_up<R: Reply, B>(
        &mut self,
        config: &Config,
        Stop(mut reason, mut source): Stop,
        last: &mut Last<R, R::Body>,
        body: &Replayer<B>,
        now: Time,
    ) -> End<R> {
        // Whatever the client made of it, a failed request body is the real cause.
        if source.is_none() && body.upload.has_failed() {
            (reason, source) = (StopReason::BodyFailed, body.upload.take_failure(last.error()));
        }
        let past_deadline = reason == StopReason::Deadline && now >= self.deadline();
        if self.number() == 0 {
            // With no attempt to report, the hook hears of what kept the first from being sent.
            last.set_error(match (source.take(), self.limits.deadline) {
                (Some(source), _) => source,
                (_, Some(deadline)) if past_deadline => Box::new(TimedOut::Deadline(deadline)),
                _ => Explained::permanent(reason.to_string()),
            });
        }
        let stats = self.close(config, reason, now);
        let attempt = self.attempt(config, last.outcome());
        if self.resumes().is_none() {
            events::gave_up(config, self.limits.client, &attempt, &stats);
        }
        let timed_out = past_deadline || source.is_none() && attempt.is_timeout();
        if source.is_none()
            && self.returns_last_response(config)
            && let Some(mut reply) = last.take_reply()
        {
            body.upload.deliver(Reader::Newest);
            reply.attach(stats);
            return End::Reply(reply);
        }
        let elapsed =
            |error: BoxError| if error.is::<TimedOut>() { Elapsed::new().into() } else { error };
        let source = source.or_else(|| last.take_error().map(elapsed));
        let retry_after = self.record(config).named_delay;
        let details =
            Details { stats, source, response: None, truncated: false, retry_after, timed_out };
        End::Error(RetryError(Box::new(details)), self.deadline().min(now + LAST_DRAIN))
    }

    fn close(&mut self, config: &Config, reason: StopReason, now: Time) -> RetryStats {
        let (attempts, started) = (self.attempts, self.started);
        let (head, record) = self.head_and_record(config);
        record.close(head, reason, attempts, started, now)
    }

    /// The latest attempt, as policies and hooks see it.
    #[inline]
    fn attempt<'a>(&'a self, config: &'a Config, outcome: Outcome<'a>) -> Attempt<'a> {
        Attempt {
            number: self.number(),
            moved_to: self.record.as_ref().and_then(|record| record.route.moved_to.as_ref()),
            deadline: self.deadline(),
            wall_clock: config.hooks.wall_clock.as_deref(),
            redirects_disabled: config.settings.redirects_disabled,
            ..Attempt::new(&self.head, outcome)
        }
    }

    /// The number of the latest attempt. The rest of a download goes on with its count.
    #[inline]
    fn number(&self) -> u32 {
        self.attempts.saturating_add(self.record.as_ref().map_or(0, |record| record.earlier()))
    }

    /// How many attempts count against the retries, skipped ones included.
    #[inline]
    fn tries(&self) -> u32 {
        self.record.as_ref().map_or(self.attempts, |record| record.tries)
    }

    fn record(&mut self, config: &Config) -> &mut Record {
        self.head_and_record(config).1
    }

    fn head_and_record(&mut self, config: &Config) -> (&RequestHead, &mut Record) {
        let new = || Record::new(config, &self.head, &self.limits, self.attempts, self.started);
        (&self.head, self.record.get_or_insert_with(new))
    }
}

impl Drop for Call {
    #[inline]
    fn drop(&mut self) {
        if let Some(record) = self.record.as_mut().filter(|record| record.watchers.is_some()) {
            record.close(
                &self.head,
                StopReason::Cancelled,
                self.attempts,
                self.started,
                Time::now(),
            );
        }
    }
}

#[inline]
fn classify(config: &Config, policy: &impl Policy, attempt: &Attempt<'_>) -> Verdict {
    let verdict = policy.classify(attempt);
    match config.hooks.retry_if.as_ref().map(|retry_if| (retry_if(attempt), verdict.is_transient()))
    {
        Some((true, false)) => Verdict::transient(attempt),
        Some((false, true)) => Verdict::Permanent,
        _ => verdict,
    }
}
