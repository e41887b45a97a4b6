//! Step 4: what an attempt's end means, and the backoff before the next.

use std::time::Duration;

use tower::BoxError;

use super::{Call, Flight, Stop, TICK};
use crate::{
    call::{
        events,
        limits::TELLING_SILENCE,
        neighbours::Mirror,
        opening::{Opening, classify},
        record::Record,
        route::report_on,
        transport::{Inspect, Transport, outcome},
    },
    error::TimedOut,
    host::{LONGEST_WAIT, lock},
    policy::{Attempt, Outcome, Policy, Verdict, errors},
    replay::{Reader, Replayer},
    stats::{StopReason, WaitCause},
    time::Time,
};

/// With a zero backoff, one retry in this many still sleeps, so that the runtime can go idle.
const SPIN_LIMIT: u32 = 64;

/// What follows an attempt.
pub(in crate::call) enum Step {
    Deliver(StopReason),
    /// Deliver its reply, unless another attempt succeeds.
    Hold,
    Backoff(Time),
    Stop(Stop),
}

impl Call {
    /// Takes the attempt at `index` out of flight: judges it, unless the policy has given its
    /// `verdict`, then records it, tells its host, and says what follows.
    pub(in crate::call) fn attempt_ended<B>(
        &mut self,
        transport: &impl Transport,
        index: usize,
        result: &Result<impl Inspect, BoxError>,
        verdict: Option<Verdict>,
        body: &Replayer<B>,
        now: Time,
    ) -> (Step, Reader) {
        let (config, outcome) = (transport.config(), outcome(result));
        let answered_by = result.as_ref().ok().and_then(Inspect::answered_by);
        let (mut flight, silence) = self.land(index, body, now);

        let mut attempt = self.attempt(config, &flight, outcome);
        let verdict = verdict.unwrap_or_else(|| {
            attempt.body_unread = self.flights.is_empty()
                && outcome.is_clients_error()
                && body.upload.seal_if_unread();
            classify(transport, &attempt)
        });
        // What no retry at one member can help, another member may.
        let member_is_unusable = matches!(verdict, Verdict::Permanent)
            && flight.leg.member.is_some()
            && attempt.error().is_some_and(errors::is_unusable_host);
        let verdict = if member_is_unusable { Verdict::transient(&attempt) } else { verdict };
        let verdict = self.weigh_proof(verdict, &attempt, answered_by);
        if verdict.is_transient() && self.flights.is_empty() {
            body.upload.pause();
        }

        let summary = Record::summarise(config, &attempt, &verdict, now - flight.sent);
        let report =
            report_on(config, &attempt, &verdict, answered_by, (flight.leg.path, flight.sent))
                .filter(|_| !self.was_hasty(outcome, silence));
        let Opening { head, limits, .. } = &self.opening;
        let is_seen = self.attempts > 1 || limits.record_stats;
        self.record.attempt_ended(config, summary, is_seen, || flight.leg.name(head));

        if outcome.is_answer() && !verdict.is_transient() && limits.exact_timeout().is_none() {
            flight.leg.answered(silence, matches!(verdict, Verdict::Success), now);
        }
        let refusal = self
            .route
            .attempt_ended(config, head, flight.leg, report, now)
            .filter(|_| limits.retries > 0);
        // To the throttle a refusal is a wait, and uses no retry.
        self.tries -= u32::from(refusal.is_some());

        let retry = match verdict {
            _ if member_is_unusable && self.route.best_untried(now).is_none() => {
                Err(StopReason::Permanent)
            }
            Verdict::Transient { unprocessed, .. } => {
                self.may_retry(unprocessed, body).and(match refusal {
                    None => Ok(WaitCause::Backoff),
                    Some(true) => Ok(WaitCause::Throttle),
                    Some(false) => Err(StopReason::RateLimited),
                })
            }
            _ => Err(StopReason::Permanent),
        };
        (self.step_after(transport, outcome, verdict, retry, now), flight.reader)
    }

    /// Removes the attempt at `index`, and says for how long its host had been silent.
    fn land<B>(&mut self, index: usize, body: &Replayer<B>, now: Time) -> (Flight, Duration) {
        let mut flight = self.flights.remove(index);
        self.previous = flight.number;
        self.route.credit_hedge(&mut flight.leg, flight.sent, now);
        if let Some(member) = &flight.leg.member
            && let Some(mirror) = self.opening.head.extensions().get::<Mirror>()
        {
            *lock(&mirror.answered) = Some(member.place);
        }
        let silence =
            self.stopwatch.silence_before_answer(flight.sent, body.upload.progress(), now);
        if let Some(oldest) = self.flights.first() {
            self.stopwatch.oldest_is_now(oldest.sent);
            body.upload.prefer(oldest.reader);
        }
        (flight, silence)
    }

    /// Settles whether a transient failure proves that the request was not processed.
    fn weigh_proof(
        &self,
        mut verdict: Verdict,
        attempt: &Attempt<'_>,
        answered_by: Option<&str>,
    ) -> Verdict {
        if let Verdict::Transient { unprocessed, .. } = &mut verdict {
            // What the second hop of a redirect says is no proof about the first.
            *unprocessed = (*unprocessed || self.opening.limits.repeat.trusts_refusal(attempt))
                && !attempt.was_redirected(answered_by);
        }
        verdict
    }

    /// Whether the request's own deadline passed so soon that it says nothing about the host.
    fn was_hasty(&self, outcome: Outcome<'_>, silence: Duration) -> bool {
        matches!(outcome.timed_out(), Some(TimedOut::Deadline(_)))
            && self.opening.limits.has_own_deadline
            && silence < TELLING_SILENCE
    }

    /// Whether a retry can follow a transient failure, or why not.
    pub(super) fn may_retry<B>(
        &self,
        unprocessed: bool,
        body: &Replayer<B>,
    ) -> Result<(), StopReason> {
        let limits = &self.opening.limits;
        match self.tries > limits.retries {
            _ if !limits.repeat.allows(unprocessed) => Err(StopReason::UnsafeToRepeat),
            true if self.has_skipped => Err(StopReason::BudgetExhausted),
            true => Err(StopReason::RetriesExhausted),
            false => body.check(),
        }
    }

    /// `retry` is what a retry would wait for, or why there can be none.
    fn step_after(
        &mut self,
        transport: &impl Transport,
        outcome: Outcome<'_>,
        verdict: Verdict,
        retry: Result<WaitCause, StopReason>,
        now: Time,
    ) -> Step {
        let (config, is_answer) = (transport.config(), outcome.is_answer());
        let reason = match (verdict, retry) {
            (Verdict::Success, _) if is_answer => return Step::Deliver(StopReason::Success),
            (Verdict::Permanent, _) if is_answer => return Step::Hold,
            (Verdict::Stop(error), _) => return Step::Stop(Stop(StopReason::Policy, Some(error))),
            (_, Err(reason @ StopReason::UnsafeToRepeat)) if is_answer => {
                return Step::Deliver(reason);
            }
            (Verdict::Transient { .. }, _) if now >= self.deadline() => StopReason::Deadline,
            (_, Err(reason)) => reason,
            _ if matches!(outcome.timed_out(), Some(TimedOut::Silence(_))) => StopReason::Deadline,
            (_, Ok(cause)) => match self.backoff(transport, outcome, cause, now) {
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
    pub(super) fn backoff(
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
}
