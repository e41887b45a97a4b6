//! Step 4: what an attempt's end means, and the backoff before the next.

use std::time::Duration;

use tower::BoxError;

use super::{Call, Stop, TICK};
use crate::{
    call::{
        limits::TELLING_SILENCE,
        opening::classify,
        transport::{Inspect, outcome},
    },
    error::TimedOut,
    host::LONGEST_WAIT,
    policy::{Attempt, Outcome, Policy, Verdict, errors},
    replay::Replayer,
    stats::{StopReason, WaitCause},
    time::Time,
};

/// With a zero backoff, one retry in this many still sleeps, so that the runtime can go idle.
const SPIN_LIMIT: u32 = 64;

/// What follows an attempt.
pub(crate) enum Step {
    Deliver(StopReason),
    /// Deliver its reply, unless another attempt succeeds.
    Hold,
    Backoff(Time),
    Stop(Stop),
}

impl Call {
    /// Takes the attempt at `index` out of flight: judges it, unless the policy has given its
    /// `verdict`, then records it, tells its host, and says what follows.
    pub(crate) fn attempt_ended<B>(
        &mut self,
        policy: &impl Policy,
        index: usize,
        result: &Result<impl Inspect, BoxError>,
        verdict: Option<Verdict>,
        body: &Replayer<B>,
        now: Time,
    ) -> Step {
        let (silence, outcome) = (self.land(index, body, now), outcome(result));
        let answered_by = result.as_ref().ok().and_then(Inspect::answered_by);
        let (config, limits, is_alone) =
            (&self.config, self.opening.limits, self.flights.is_empty());

        let mut attempt = self.next.describe(self.opening.attempt(config, outcome));
        let verdict = verdict.unwrap_or_else(|| {
            attempt.body_unread =
                is_alone && outcome.is_clients_error() && body.upload.seal_if_unread();
            classify(config, policy, &attempt)
        });
        // What no retry at one member can help, another member may.
        let member_is_unusable = matches!(verdict, Verdict::Permanent)
            && self.next.member.is_some()
            && attempt.error().is_some_and(errors::is_unusable_host);
        let verdict = if member_is_unusable { Verdict::transient(&attempt) } else { verdict };
        let verdict = self.weigh_proof(verdict, &attempt, answered_by);
        if verdict.is_transient() && is_alone {
            body.upload.pause();
        }

        let is_seen = self.attempts > 1 || limits.record_stats || config.hooks.on_end.is_some();
        self.record.attempt_ended(config, &self.next, &attempt, &verdict, is_seen, now);
        let report = self.report_on(&attempt, &verdict, answered_by);
        let report = report.filter(|_| !self.was_hasty(outcome, silence));
        if outcome.is_answer() && !verdict.is_transient() && limits.exact_timeout().is_none() {
            self.tell_silence(silence, matches!(verdict, Verdict::Success), now);
        }
        let refusal = self.tell_gates(report, now).filter(|_| limits.retries > 0);
        // To the throttle a refusal is a wait, and uses no retry.
        self.tries -= u32::from(refusal.is_some());
        self.rejoin_group();

        let retry = match verdict {
            _ if member_is_unusable && self.best_untried(now).is_none() => {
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
        self.step_after(policy, outcome, verdict, retry, now)
    }

    /// Puts the attempt at `index` in place of any that was planned. Says for how long its host had
    /// been silent.
    fn land<B>(&mut self, index: usize, body: &Replayer<B>, now: Time) -> Duration {
        self.next = self.flights.remove(index);
        // Many calls may be waiting at once, so each keeps no spare room.
        self.flights.shrink_to_fit();
        self.credit_member(now);
        let silence =
            self.stopwatch.silence_before_answer(self.next.sent, body.upload.progress(), now);
        if let Some(oldest) = self.flights.first() {
            self.stopwatch.oldest_is_now(oldest.sent);
            body.upload.prefer(oldest.reader);
        }
        silence
    }

    /// Settles whether a transient failure proves that the request was not processed.
    fn weigh_proof(
        &self,
        mut verdict: Verdict,
        attempt: &Attempt<'_>,
        url: Option<&str>,
    ) -> Verdict {
        if let Verdict::Transient { unprocessed, .. } = &mut verdict {
            // What the second hop of a redirect says is no proof about the first.
            *unprocessed = (*unprocessed || self.opening.limits.repeat.trusts_refusal(attempt))
                && !attempt.was_redirected(url);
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
        match self.has_retries_left() {
            _ if !self.opening.limits.repeat.allows(unprocessed) => Err(StopReason::UnsafeToRepeat),
            false if self.skipped_millis > 0 => Err(StopReason::BudgetExhausted),
            false => Err(StopReason::RetriesExhausted),
            true => body.check(),
        }
    }

    /// `retry` is what a retry would wait for, or why there can be none.
    fn step_after(
        &mut self,
        policy: &impl Policy,
        outcome: Outcome<'_>,
        verdict: Verdict,
        retry: Result<WaitCause, StopReason>,
        now: Time,
    ) -> Step {
        let (is_answer, stop) = (outcome.is_answer(), |reason| Step::Stop(Stop(reason, None)));
        let cause = match (verdict, retry) {
            (Verdict::Success, _) if is_answer => return Step::Deliver(StopReason::Success),
            (Verdict::Permanent, _) if is_answer => return Step::Hold,
            (Verdict::Stop(error), _) => return Step::Stop(Stop(StopReason::Policy, Some(error))),
            (_, Err(reason @ StopReason::UnsafeToRepeat)) if is_answer => {
                return Step::Deliver(reason);
            }
            (Verdict::Transient { .. }, _) if now >= self.deadline() => {
                return stop(StopReason::Deadline);
            }
            (_, Err(reason)) => return stop(reason),
            (_, Ok(cause)) => cause,
        };
        if let Some(TimedOut::Silence(_)) = outcome.timed_out() {
            return stop(StopReason::Deadline);
        }
        let Some(mut delay) = self.backoff(policy, outcome, cause, now) else {
            return stop(self.out_of_time(cause));
        };
        if self.attempts.is_multiple_of(SPIN_LIMIT) {
            delay = delay.max(TICK);
        }
        self.record.back_off(&self.config, self.next.name.as_deref(), cause, delay, now);
        if let Some(hook) = &self.config.hooks.on_retry {
            hook(&self.previous(outcome), delay);
        }
        Step::Backoff(now + delay)
    }

    /// The wait before the next retry, unless it would reach the deadline.
    pub(super) fn backoff(
        &mut self,
        policy: &impl Policy,
        last: Outcome<'_>,
        cause: WaitCause,
        now: Time,
    ) -> Option<Duration> {
        let (settings, limits) = (&self.config.settings, &self.opening.limits);
        let waited = self.record.backoffs() + Duration::from_millis(self.skipped_millis.into());
        let left = match (limits.deadline, cause) {
            (Some(deadline), _) if deadline != Duration::MAX => self.deadline() - now,
            (_, WaitCause::Throttle) => LONGEST_WAIT,
            (Some(_), _) => Duration::MAX,
            (None, _) => limits.default_deadline(settings).saturating_sub(waited),
        };
        let named = self.record.delay_for_retry();
        let delay = match named.and_then(|named| self.backoff.named(settings, named, left)) {
            Some(delay) => delay,
            None => {
                let proposed = self.backoff.exponential(settings);
                policy.backoff(&self.previous(last), proposed)
            }
        };
        Some(delay.min(self.failover_in(now).unwrap_or(delay))).filter(|&delay| delay < left)
    }
}
