//! Every decision of one call. An outcome and the time go in, and the next step comes out.
//!
//! ```text
//!  ask_leave --> prepare --> body, readiness --> sending --> in flight --> attempt_ended --> deliver
//!   ^  ^  |                                                      |           |     |
//!   |  |  '-- refused --> give_up <------------------------------|-----------'     |
//!   |  '------------------- a copy is due <------------------- watch               |
//!   '-------------------------------------- backoff <------------------------------'
//! ```
//!
//! The methods below come in that order. None of them polls, and none needs a runtime.

use std::{
    task::{Context, Waker},
    time::Duration,
};

use http::{Request, Uri, request::Parts};
use tower::{BoxError, timeout::error::Elapsed};

use super::{
    config::Config,
    connection::Connection,
    drain::LAST_DRAIN,
    events,
    last::Last,
    leg::Leg,
    limits::{Client, Limits, TELLING_SILENCE},
    neighbours::{Mirror, ResendCount, Resumed},
    record::Record,
    route::{Asking, Route, report_on},
    stopwatch::{Reading, Stopwatch},
    transport::{Inspect, Reply, Transport, outcome},
};
use crate::{
    error::{BoxFuture, Details, Explained, RetryError, TimedOut},
    host::{Answer, Denial, Key, LONGEST_WAIT, lock},
    policy::{
        Attempt, Backoff, Outcome, Policy, Verdict, errors, hints::may_hold_quota,
        safety::is_upgrade,
    },
    replay::{Reader, Replayer, RequestHead},
    stats::{RetryStats, StopReason, WaitCause},
    time::Time,
};

/// With a zero backoff, one retry in this many still sleeps, so that the runtime can go idle.
const SPIN_LIMIT: u32 = 64;
const TICK: Duration = Duration::from_millis(1);

pub(super) enum Leave {
    Granted,
    /// Ask again when woken, or at this time.
    Wait(Time),
    Denied(StopReason),
}

/// What a look at the attempts in flight has found.
pub(super) enum Watch {
    /// Nothing. Look again when woken, or at this time.
    Until(Time),
    /// The same, and a copy has leave to go.
    Copy(TimedOut, Time),
    /// These end them all.
    TimedOut(TimedOut),
    BodyFailed,
}

/// What follows an attempt.
pub(super) enum Step {
    Deliver(StopReason),
    /// Deliver its reply, unless another attempt succeeds.
    Hold,
    Backoff(Time),
    Stop(Stop),
}

/// Why a call gives up. The error, if any, replaces the last attempt's as the source.
pub(super) struct Stop(pub(super) StopReason, pub(super) Option<BoxError>);

/// How a call that gave up ends.
pub(super) enum End<R> {
    Reply(R),
    /// The error still needs the body of the last response, which may take until then.
    Error(RetryError, Time),
}

/// All that a call needs for its first try.
pub(super) struct Opening {
    pub(super) head: RequestHead,
    limits: Limits,
    /// The first poll.
    started: Time,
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
    fn deadline(&self) -> Time {
        match self.limits.deadline {
            Some(deadline) if self.started != Time::LONG_AGO => self.started + deadline,
            _ => Time::NEVER,
        }
    }

    fn asking<'a>(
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
    fn attempt<'a>(&'a self, config: &'a Config, outcome: Outcome<'a>) -> Attempt<'a> {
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

pub(super) struct Call {
    opening: Opening,
    resumed: Option<Resumed>,
    /// How many attempts have been sent.
    attempts: u32,
    /// How many count against the retries.
    tries: u32,
    /// The budget has denied it a retry.
    has_skipped: bool,
    /// The attempts in flight, oldest first.
    flights: Vec<Flight>,
    /// The number of the attempt that has last ended or fallen silent.
    previous: u32,
    /// Whether the policy allows a copy of the newest attempt, once it has been asked.
    may_copy: Option<bool>,
    was_silent: bool,
    stopwatch: Stopwatch,
    backoff: Backoff,
    /// How much of the default deadline the backoffs have used.
    waited: Duration,
    route: Route,
    record: Record,
}

struct Flight {
    number: u32,
    sent: Time,
    reader: Reader,
    connection: Connection,
    leg: Box<Leg>,
}

impl Call {
    /// A call that has sent nothing. The rest of a download goes on with its count of attempts.
    pub(super) fn new(config: &Config, opening: Opening, resumed: Option<Resumed>) -> Self {
        Self {
            attempts: 0,
            tries: resumed.is_some().into(),
            flights: Vec::with_capacity(1),
            previous: resumed.as_ref().map_or(0, |resumed| resumed.earlier),
            has_skipped: false,
            may_copy: None,
            was_silent: false,
            stopwatch: Stopwatch::default(),
            backoff: Backoff::new(config.live.seed()),
            waited: Duration::ZERO,
            route: Route::new(config, &opening.head, resumed.is_some()),
            record: Record::new(config),
            opening,
            resumed,
        }
    }

    /// A call whose plain first attempt is out.
    pub(super) fn in_flight(config: &Config, opening: Opening) -> Self {
        let (sent, mut call) = (opening.started, Self::new(config, opening, None));
        let leg = call.route.take_leg();
        call.take_off(Reader::FIRST, Connection::default(), leg, sent);
        call
    }

    pub(super) fn start(&mut self, now: Time) {
        if self.opening.start(|| now) {
            self.flights.iter_mut().for_each(|flight| flight.sent = now);
            self.stopwatch.sent(&self.opening.limits, true, now);
        }
    }

    /// Whether the first attempt may go without waiting.
    pub(super) fn has_leave(&mut self, config: &Config, now: Time) -> bool {
        self.resumed.is_none()
            && matches!(self.ask(config, Duration::ZERO, None, now).0, Answer::Go(_))
    }

    /// Asks the host for leave to send the next attempt. `last` is how the one before it went.
    pub(super) fn ask_leave(
        &mut self,
        transport: &impl Transport,
        last: Outcome<'_>,
        waker: &Waker,
        now: Time,
    ) -> Leave {
        let (config, deadline, mut backoff) = (transport.config(), self.deadline(), Duration::ZERO);
        while now < deadline {
            let (denial, cause) = match self.ask(config, backoff, Some(waker), now) {
                (Answer::Go(_), _) => {
                    self.record.stop_waiting(now);
                    return Leave::Granted;
                }
                (Answer::Wait(until), cause) => {
                    let name = || self.route.name(&self.opening.head);
                    let log_at = self.record.wait_in_queue(config, cause, name, now);
                    return Leave::Wait(until.min(log_at).min(deadline));
                }
                (Answer::Denied(denial), cause) => (denial, cause),
            };
            if let Some(reason) = self.reason_for(config, denial, cause) {
                return Leave::Denied(reason);
            }
            // The retry is skipped, so that the call lasts as long as plain retrying would.
            (self.tries, self.has_skipped) = (self.tries + 1, true);
            match self.backoff(transport, last, WaitCause::Backoff, now) {
                Some(delay) => backoff = delay.max(TICK),
                None => return Leave::Denied(StopReason::BudgetExhausted),
            }
        }
        Leave::Denied(StopReason::Deadline)
    }

    fn ask(
        &mut self,
        config: &Config,
        backoff: Duration,
        waker: Option<&Waker>,
        now: Time,
    ) -> (Answer, WaitCause) {
        self.route.ask(&self.opening.asking(config, self.attempts, self.tries, backoff), waker, now)
    }

    /// Why a denial ends the call, unless it costs just one retry.
    fn reason_for(
        &mut self,
        config: &Config,
        denial: Denial,
        cause: WaitCause,
    ) -> Option<StopReason> {
        let may_skip =
            self.tries < self.opening.limits.retries && !config.live.budget.patience.is_zero();
        Some(match (denial, cause) {
            (Denial::TooLate(pause), _) => {
                self.record.named_delay = Some(pause);
                self.out_of_time(cause)
            }
            (_, WaitCause::Throttle) => StopReason::RateLimited,
            (Denial::CircuitOpen, _) => StopReason::CircuitOpen,
            _ if self.tries == 0 => StopReason::CircuitOpen,
            (Denial::OutOfPatience, _) if may_skip => return None,
            _ => StopReason::BudgetExhausted,
        })
    }

    /// Why a call ends whose next wait would be too long.
    fn out_of_time(&self, cause: WaitCause) -> StopReason {
        match cause {
            WaitCause::Throttle if self.deadline() == Time::NEVER => StopReason::RateLimited,
            _ => StopReason::Deadline,
        }
    }

    /// Makes `head` ready to send, or gives the hook's future that will.
    pub(super) fn prepare(
        &mut self,
        config: &Config,
        head: &mut Option<Box<Parts>>,
        addressed: bool,
        last: Outcome<'_>,
    ) -> Option<BoxFuture<Parts>> {
        let hook = config.hooks.prepare_retry.as_ref().filter(|_| head.is_none());
        let made = head.get_or_insert_with(|| Box::new(self.opening.head.to_parts()));
        if !addressed {
            self.route.address(&mut made.uri);
        }
        Some(hook?(*head.take()?, &self.previous_attempt(config, last)))
    }

    /// Moves the request's own `uri` to the member that has given leave, if one has.
    pub(super) fn address(&self, uri: &mut Uri) {
        self.route.address(uri);
    }

    /// Whether the hook has moved the attempt to a host whose leave it does not have.
    pub(super) fn was_moved(&mut self, config: &Config, head: &Parts) -> bool {
        self.route.follow(config, &head.uri)
    }

    /// When the user's own code, a hook or a body factory, must have finished if it starts now.
    pub(super) fn hook_deadline(&self, config: &Config, now: Time) -> Time {
        match self.opening.limits.deadline {
            Some(_) => self.deadline(),
            None => now + self.opening.limits.default_deadline(&config.settings),
        }
    }

    /// Notes that an attempt goes out, and gives its number. `last` is how the one before it went.
    pub(super) fn sending<B>(
        &mut self,
        config: &Config,
        request: &mut Request<B>,
        last: Outcome<'_>,
        reader: Reader,
        now: Time,
    ) -> u32 {
        let (client, resends) = (self.opening.limits.client, self.newest_number());
        if resends > 0 {
            let (wait, elapsed) = (self.record.take_wait(now), now - self.opening.started);
            events::retrying(
                client,
                &self.previous_attempt(config, last),
                request.uri(),
                wait,
                elapsed,
            );
            request.extensions_mut().insert(ResendCount(resends));
        }
        let mut leg =
            self.route.sending(request, resends > 0 && config.hooks.prepare_retry.is_some(), now);
        if self.resumed.is_some() {
            events::resume_sent(config, || leg.name(&self.opening.head));
        }
        let was_silent = std::mem::take(&mut self.was_silent);
        let connection = match client {
            Client::Tower => config.live.connections.watch(request, was_silent),
            _ => Connection::default(),
        };
        let number = self.take_off(reader, connection, leg, now);
        events::sending(config, request, number);
        // Last of all, so that no hook sees them.
        let member = self.flights.last().and_then(|flight| flight.leg.member.as_ref());
        if let Some(member) = member.filter(|it| it.has_headers() && it.receives(request.uri())) {
            member.set_headers(request.headers_mut());
        }
        number
    }

    fn take_off(
        &mut self,
        reader: Reader,
        connection: Connection,
        leg: Box<Leg>,
        now: Time,
    ) -> u32 {
        (self.attempts, self.tries, self.may_copy) = (self.attempts + 1, self.tries + 1, None);
        self.stopwatch.sent(&self.opening.limits, self.flights.is_empty(), now);
        let number = self.newest_number();
        self.flights.push(Flight { number, sent: now, reader, connection, leg });
        number
    }

    pub(super) fn response_moved(&mut self, index: usize, now: Time) {
        if self.opening.limits.exact_timeout().is_none() {
            self.stopwatch.response_moved(self.flights[index].sent, now);
        }
    }

    /// Looks at the attempts in flight. `is_idle` says that no further attempt is planned.
    pub(super) fn watch<B>(
        &mut self,
        transport: &impl Transport,
        body: &Replayer<B>,
        is_idle: bool,
        cx: &Context<'_>,
        now: Time,
    ) -> Watch {
        let (config, deadline) = (transport.config(), self.deadline());
        match self.flights.len() {
            0 => return Watch::Until(Time::NEVER),
            // The attempt that took the body's error has ended, and the others can only fail.
            _ if !is_idle && body.upload.has_failed() => return Watch::BodyFailed,
            _ if body.upload.failed_unnoticed(cx) => return Watch::BodyFailed,
            // A call in the queue for a copy is woken for its turn.
            _ if is_idle && self.route.is_planning() => {}
            _ if now >= self.stopwatch.next_look.min(deadline) => {}
            _ => return Watch::Until(self.stopwatch.next_look.min(deadline)),
        }
        // Only now is it worth decoding the headers.
        let (head, mut limits) = (&self.opening.head, self.opening.limits);
        limits.is_read &= !is_upgrade(head.method(), head.headers());
        let slowness = match limits.client {
            Client::Operation { .. } => Duration::ZERO,
            _ => self.flights[0].leg.slowness(now),
        };
        let reading = self.stopwatch.read(&limits, deadline, body.upload.progress(), slowness, now);
        if limits.client == Client::Tower && !matches!(reading, Reading::InTime) {
            self.was_silent = true;
            self.flights
                .iter_mut()
                .for_each(|it| it.connection.went_silent(&config.live.connections));
        }
        let until = self.stopwatch.next_look.min(deadline);
        match reading {
            Reading::Over(timed_out) => Watch::TimedOut(timed_out),
            Reading::Overdue(silence) if self.restarts_operation(body, now) => {
                self.stopwatch.double();
                Watch::TimedOut(TimedOut::Operation(silence))
            }
            Reading::Overdue(silence) if is_idle && limits.is_copied() => {
                match self.ask_to_copy(transport, body, TimedOut::Overdue(silence), cx.waker(), now)
                {
                    Ok(overdue) => Watch::Copy(overdue, until),
                    Err(due) => Watch::Until(until.min(due)),
                }
            }
            _ if is_idle => {
                self.route.drop_plan();
                Watch::Until(until)
            }
            _ => Watch::Until(until),
        }
    }

    /// Operations never overlap. One that is overdue is dropped, if its retry would have as much
    /// time as it has had.
    fn restarts_operation<B>(&self, body: &Replayer<B>, now: Time) -> bool {
        matches!(self.opening.limits.client, Client::Operation { .. })
            && self.opening.limits.attempt_timeout.is_none()
            && self.no_retry(false, body).is_none()
            && self.deadline() - now >= now - self.flights[0].sent
    }

    /// Asks the policy and the host for a copy of a silent read, or says when to ask again.
    fn ask_to_copy<B>(
        &mut self,
        transport: &impl Transport,
        body: &Replayer<B>,
        overdue: TimedOut,
        waker: &Waker,
        now: Time,
    ) -> Result<TimedOut, Time> {
        let (config, outcome) = (transport.config(), Outcome::Error(&overdue));
        let newest = self.flights.last().expect("an attempt is silent");
        if self.may_copy.is_none() {
            self.may_copy =
                Some(classify(transport, &self.attempt(config, newest, outcome)).is_transient());
            // That counts against a member, but must not open a circuit: the host may only be slow.
            newest.leg.report_to_member(&newest.leg.silent_since(newest.sent), now);
        }
        if self.may_copy != Some(true)
            || self.no_retry(false, body).is_some()
            || !body.can_overlap()
        {
            self.route.drop_plan();
            return Err(Time::NEVER);
        }
        self.previous = newest.number;
        self.route.plan_copy(config, &newest.leg);
        match self.ask(config, Duration::MAX, Some(waker), now).0 {
            Answer::Go(_) => {
                self.stopwatch.double();
                events::backing_off(
                    config,
                    &self.previous_attempt(config, outcome),
                    Duration::ZERO,
                );
                Ok(overdue)
            }
            Answer::Wait(until) => Err(until),
            Answer::Denied(_) => {
                self.route.drop_plan();
                Err(Time::NEVER)
            }
        }
    }

    /// Judges the attempt at `index`, unless the policy has given its `verdict`, and tells its host.
    pub(super) fn attempt_ended<B>(
        &mut self,
        transport: &impl Transport,
        index: usize,
        result: &Result<impl Inspect, BoxError>,
        verdict: Option<Verdict>,
        body: &Replayer<B>,
        now: Time,
    ) -> (Step, Reader) {
        let (config, outcome, mut flight) =
            (transport.config(), outcome(result), self.flights.remove(index));
        self.route.credit_hedge(&mut flight.leg, flight.sent, now);
        let silence =
            self.stopwatch.silence_before_answer(flight.sent, body.upload.progress(), now);
        let is_alone = self.flights.is_empty();
        if let Some(oldest) = self.flights.first() {
            self.stopwatch.oldest_is_now(oldest.sent);
            body.upload.prefer(oldest.reader);
        }

        let mut attempt = self.attempt(config, &flight, outcome);
        let mut verdict = verdict.unwrap_or_else(|| {
            attempt.body_unread =
                is_alone && outcome.is_clients_error() && body.upload.seal_if_unread();
            classify(transport, &attempt)
        });
        // What no retry at one member can help, another member may.
        let member_is_unusable = matches!(verdict, Verdict::Permanent)
            && flight.leg.member.is_some()
            && attempt.error().is_some_and(errors::is_unusable_host);
        if member_is_unusable {
            verdict = Verdict::transient(&attempt);
        }
        let answered_by = result.as_ref().ok().and_then(Inspect::answered_by);
        if let Verdict::Transient { unprocessed, .. } = &mut verdict {
            *unprocessed |= self.opening.limits.repeat.trusts_refusal(&attempt);
            // What the second hop says is no proof about the first.
            *unprocessed = *unprocessed && !attempt.was_redirected(answered_by);
            if is_alone {
                body.upload.pause();
            }
        }

        let summary = Record::summarise(config, &attempt, &verdict, now - flight.sent);
        let was_hasty = matches!(outcome.timed_out(), Some(TimedOut::Deadline(_)))
            && self.opening.limits.has_own_deadline
            && silence < TELLING_SILENCE;
        let report =
            report_on(config, &attempt, &verdict, answered_by, (flight.leg.path, flight.sent))
                .filter(|_| !was_hasty);
        if let (Some(mirror), Some(member)) =
            (self.opening.head.extensions().get::<Mirror>(), &flight.leg.member)
        {
            *lock(&mirror.answered) = Some(member.place);
        }
        let (head, limits) = (&self.opening.head, &self.opening.limits);
        let is_seen = self.attempts > 1 || limits.record_stats;
        self.record.attempt_ended(config, summary, is_seen, || flight.leg.name(head));
        if outcome.is_answer() && !verdict.is_transient() && limits.exact_timeout().is_none() {
            flight.leg.answered(silence, matches!(verdict, Verdict::Success), now);
        }
        let refusal = self
            .route
            .attempt_ended(config, head, flight.leg, report, now)
            .filter(|_| limits.retries > 0);
        self.previous = flight.number;
        // To the throttle a refusal is a wait, and uses no retry.
        self.tries -= u32::from(refusal.is_some());
        let no_retry = match verdict {
            _ if member_is_unusable && self.route.best_untried(now).is_none() => {
                Some(StopReason::Permanent)
            }
            Verdict::Transient { unprocessed, .. } => self
                .no_retry(unprocessed, body)
                .or((refusal == Some(false)).then_some(StopReason::RateLimited)),
            _ => Some(StopReason::Permanent),
        };
        let cause = if refusal.is_some() { WaitCause::Throttle } else { WaitCause::Backoff };
        (self.step_after(transport, outcome, verdict, no_retry.ok_or(cause), now), flight.reader)
    }

    /// Why no retry can follow a transient failure, if none can.
    fn no_retry<B>(&self, unprocessed: bool, body: &Replayer<B>) -> Option<StopReason> {
        if !self.opening.limits.repeat.allows(unprocessed) {
            Some(StopReason::UnsafeToRepeat)
        } else if self.tries > self.opening.limits.retries {
            Some(if self.has_skipped {
                StopReason::BudgetExhausted
            } else {
                StopReason::RetriesExhausted
            })
        } else {
            body.check().err()
        }
    }

    /// `no_retry` is why no retry can follow, or else the cause of the wait for one.
    fn step_after(
        &mut self,
        transport: &impl Transport,
        outcome: Outcome<'_>,
        verdict: Verdict,
        no_retry: Result<StopReason, WaitCause>,
        now: Time,
    ) -> Step {
        let (config, is_answer) = (transport.config(), outcome.is_answer());
        let reason = match (verdict, no_retry) {
            (Verdict::Success, _) if is_answer => return Step::Deliver(StopReason::Success),
            (Verdict::Permanent, _) if is_answer => return Step::Hold,
            (Verdict::Stop(error), _) => return Step::Stop(Stop(StopReason::Policy, Some(error))),
            (_, Ok(reason @ StopReason::UnsafeToRepeat)) if is_answer => {
                return Step::Deliver(reason);
            }
            (Verdict::Transient { .. }, _) if now >= self.deadline() => StopReason::Deadline,
            (_, Ok(reason)) => reason,
            _ if matches!(outcome.timed_out(), Some(TimedOut::Silence(_))) => StopReason::Deadline,
            (_, Err(cause)) => match self.backoff(transport, outcome, cause, now) {
                Some(delay) => {
                    let must_sleep = self.attempts.is_multiple_of(SPIN_LIMIT);
                    let delay = if must_sleep { delay.max(TICK) } else { delay };
                    self.record.back_off(
                        config,
                        cause,
                        delay,
                        || self.route.name(&self.opening.head),
                        now,
                    );
                    events::backing_off(config, &self.previous_attempt(config, outcome), delay);
                    return Step::Backoff(now + delay);
                }
                None => self.out_of_time(cause),
            },
        };
        Step::Stop(Stop(reason, None))
    }

    /// The wait before the next retry, unless it would reach the deadline.
    fn backoff(
        &mut self,
        transport: &impl Transport,
        last: Outcome<'_>,
        cause: WaitCause,
        now: Time,
    ) -> Option<Duration> {
        let (config, limits) = (transport.config(), &self.opening.limits);
        let (settings, named) = (&config.settings, self.record.delay_for_retry);
        let left = match (limits.deadline, cause) {
            (Some(deadline), _) if deadline != Duration::MAX => self.deadline() - now,
            (_, WaitCause::Throttle) => LONGEST_WAIT,
            (Some(_), _) => Duration::MAX,
            (None, _) => limits.default_deadline(settings).saturating_sub(self.waited),
        };
        let delay = match named.and_then(|named| self.backoff.named(settings, named, left)) {
            Some(delay) => delay,
            None => {
                let proposed = self.backoff.exponential(settings);
                transport.policy().backoff(&self.previous_attempt(config, last), proposed)
            }
        };
        let failover = self.route.failover_in(
            &self.opening.asking(config, self.attempts, self.tries, Duration::ZERO),
            now,
        );
        let delay = failover.map_or(delay, |failover| failover.min(delay));
        if cause == WaitCause::Backoff {
            self.waited = self.waited.saturating_add(delay);
        }
        (delay < left).then_some(delay)
    }

    /// Ends the call with `reply`. The attempts that were still in flight have been dropped.
    pub(super) fn deliver(
        &mut self,
        config: &Config,
        reason: StopReason,
        reply: &mut impl Reply,
        now: Time,
    ) {
        for mut flight in std::mem::take(&mut self.flights) {
            let overtaken = Explained::permanent("dropped, since another attempt succeeded");
            let attempt = self.attempt(config, &flight, Outcome::Error(&*overtaken));
            let summary =
                Record::summarise(config, &attempt, &Verdict::Permanent, now - flight.sent);
            self.record.attempt_overtaken(config, summary, flight.leg.name(&self.opening.head));
        }
        let stats = self.close(reason, now);
        if stats.attempts > 1 || self.opening.limits.record_stats {
            reply.attach(stats);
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
        let (limits, deadline) = (self.opening.limits, self.deadline());
        let past_deadline = reason == StopReason::Deadline && now >= deadline;
        if self.newest_number() == 0 {
            // With no attempt to report, the hook hears of what kept the first from being sent.
            last.set_error(match (source.take(), limits.deadline) {
                (Some(source), _) => source,
                (_, Some(deadline)) if past_deadline => Box::new(TimedOut::Deadline(deadline)),
                _ => Explained::permanent(reason.to_string()),
            });
        }
        let stats = self.close(reason, now);
        let attempt = self.previous_attempt(config, last.outcome());
        if self.resumed.is_none() {
            events::gave_up(config, limits.client, &attempt, &stats);
        }
        let timed_out = past_deadline || source.is_none() && attempt.is_timeout();
        if source.is_none()
            && let Some(mut reply) = last.take_reply()
        {
            body.upload.deliver(body.upload.newest());
            reply.attach(stats);
            return End::Reply(reply);
        }
        last.discard();
        let elapsed =
            |error: BoxError| if error.is::<TimedOut>() { Elapsed::new().into() } else { error };
        let source = source.or_else(|| last.take_error().map(elapsed));
        let retry_after = self.record.named_delay;
        let details =
            Details { stats, source, response: None, truncated: false, retry_after, timed_out };
        End::Error(RetryError(Box::new(details)), deadline.min(now + LAST_DRAIN))
    }

    fn close(&mut self, reason: StopReason, now: Time) -> RetryStats {
        let Opening { head, started, .. } = &self.opening;
        let mut name = None;
        for mut flight in self.flights.drain(..) {
            name = flight.leg.name(head);
            self.record.attempt_abandoned(name.as_deref());
        }
        let elapsed = if *started == Time::LONG_AGO { Duration::ZERO } else { now - *started };
        let stats = self.record.close(reason, self.attempts, elapsed, now);
        self.route.close();
        self.record
            .tell_end(head, &stats, self.resumed.is_some(), || name.or(self.route.name(head)));
        stats
    }

    pub(super) fn deadline(&self) -> Time {
        self.opening.deadline()
    }

    /// The cause of the break, if this call asks for the rest of a download.
    pub(super) fn resumes(&self) -> Option<&Resumed> {
        self.resumed.as_ref()
    }

    pub(super) fn returns_last_response(&self, config: &Config) -> bool {
        config.settings.return_last_response && self.resumed.is_none()
    }

    pub(super) fn flights(&self) -> usize {
        self.flights.len()
    }

    pub(super) fn number_in_flight(&self, index: usize) -> Option<u32> {
        Some(self.flights.get(index)?.number)
    }

    /// The reader of the request body that no later one may leave behind.
    pub(super) fn oldest_reader(&self) -> Option<Reader> {
        Some(self.flights.first()?.reader)
    }

    fn newest_number(&self) -> u32 {
        self.attempts.saturating_add(self.resumed.as_ref().map_or(0, |resumed| resumed.earlier))
    }

    fn attempt<'a>(
        &'a self,
        config: &'a Config,
        flight: &'a Flight,
        outcome: Outcome<'a>,
    ) -> Attempt<'a> {
        let (number, moved_to) = (flight.number, flight.leg.moved_to.as_deref());
        Attempt { number, moved_to, ..self.opening.attempt(config, outcome) }
    }

    /// The attempt that the next one follows.
    fn previous_attempt<'a>(&'a self, config: &'a Config, outcome: Outcome<'a>) -> Attempt<'a> {
        let (number, moved_to) = (self.previous, self.route.moved_to());
        Attempt { number, moved_to, ..self.opening.attempt(config, outcome) }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if self.flights.is_empty() && !self.record.is_watched() {
            return;
        }
        let now = Time::now();
        for Flight { leg, sent, .. } in &mut self.flights {
            // A host that never answers shows only in callers that leave.
            if (leg.gauged.breaker || leg.member.is_some())
                && self.stopwatch.silence_of(*sent, now) >= TELLING_SILENCE
            {
                let name = |leg: &mut Leg| self.route.host_name(leg, &self.opening.head);
                leg.report_to_health(&leg.silent_since(*sent), name, now);
            }
        }
        self.close(StopReason::Cancelled, now);
    }
}

#[inline]
fn classify(transport: &impl Transport, attempt: &Attempt<'_>) -> Verdict {
    let verdict = transport.policy().classify(attempt);
    let retry_if = transport.config().hooks.retry_if.as_ref();
    match retry_if.map(|retry_if| (retry_if(attempt), verdict.is_transient())) {
        Some((true, false)) => Verdict::transient(attempt),
        Some((false, true)) => Verdict::Permanent,
        _ => verdict,
    }
}
