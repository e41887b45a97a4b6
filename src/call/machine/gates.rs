//! The gates that an attempt must pass, in order: its host's silence, health and rate limit.

use std::{task::Waker, time::Duration};

use super::Call;
use crate::{
    call::leg::Cause,
    host::{
        CopyNeed, HealthNeed, Hold, Key, Member, RetryNeed, Standing, ThrottleNeed, Ticket, Willing,
    },
    policy::{Failure, safety::Repeat},
    stats::WaitCause,
    time::Time,
};

type Asked = Result<(), (Hold, WaitCause)>;

impl Call {
    /// Asks each gate for leave to send the next attempt, which would wait for `backoff` anyway.
    pub(super) fn ask_gates(
        &mut self,
        backoff: Duration,
        waker: Option<&Waker>,
        now: Time,
    ) -> Asked {
        let (settings, budget) = (&self.config.settings, &self.config.budget);
        let willing = Willing { patience: budget.patience, backoff, to_queue: settings.throttle };
        // A member that has not been failing has no need of the budget's protection.
        let is_rationed =
            self.next.cause != Cause::First && self.best_untried(now) != Some(Standing::Well);
        let passes = Some(budget.passes).filter(|_| is_rationed && !settings.no_budget);
        let failure = match self.next.cause {
            Cause::Retry(Failure::Limit) | Cause::First | Cause::Copy => None,
            Cause::Retry(failure) => Some(failure),
        };
        let breaker = settings.circuit_breaker && (is_rationed || failure.is_none());
        let (path, attempts, retries) = (self.path, self.attempts, self.opening.limits.retries);
        let need = HealthNeed { path, failure, attempts, retries, passes, breaker, willing };
        self.ask_silence(passes, waker, now)?;
        self.ask_health(&need, waker, now)?;

        // A member is chosen only now, when it is known which are back.
        let mut passed = Vec::new();
        if self.next.member.is_none() {
            self.choose_member(&passed, Time::NEVER, now);
        }
        loop {
            let asked = match self.config.settings.throttle {
                true => self.ask_throttle(waker, now),
                false => self.ask_retry_pace(willing, waker, now),
            };
            if !asked.is_err_and(|(hold, _)| self.find_better_member(hold, &mut passed, now)) {
                return asked;
            }
        }
    }

    fn ask_silence(&mut self, passes: Option<u32>, waker: Option<&Waker>, now: Time) -> Asked {
        if let (Cause::Copy, Some(passes), false) = (self.next.cause, passes, self.copies_freely) {
            let need = CopyNeed { attempts: self.attempts, may_probe: passes > 0 };
            let new = || Ticket::new(&self.config.gates().silences, self.next.host);
            let ticket = self.next.silence.get_or_insert_with(new);
            ticket.ask(&need, waker, now)?;
            self.copies_freely = ticket.permit == Some(0);
        }
        Ok(())
    }

    fn ask_health(&mut self, need: &HealthNeed, waker: Option<&Waker>, now: Time) -> Asked {
        let (gates, host) = (&self.config.gates().health, self.next.host);
        let is_gated = match need.failure {
            Some(_) => need.breaker || need.passes.is_some(),
            None => need.breaker && gates.may_hold(host),
        };
        if !is_gated {
            self.next.health.iter_mut().for_each(|ticket| ticket.withdraw(true));
            return Ok(());
        }
        self.next.health.get_or_insert_with(|| Ticket::new(gates, host)).ask(need, waker, now)
    }

    fn ask_throttle(&mut self, waker: Option<&Waker>, now: Time) -> Asked {
        let gates = &self.config.gates().throttles;
        if !gates.may_hold(self.next.limited_by) {
            return Ok(());
        }
        let (need, limit) = (self.throttle_need(), self.limit());
        let ticket = self.next.throttle.get_or_insert_with(|| Ticket::new(gates, limit));
        let asked = ticket.ask(&need, waker, now);
        if let Err((Hold::Wait(_), _)) = asked {
            self.refusals.held(now);
        }
        asked
    }

    pub(super) fn throttle_need(&self) -> ThrottleNeed {
        let limits = &self.opening.limits;
        ThrottleNeed {
            path: self.path,
            repeatable: limits.retries > 0
                && matches!(limits.repeat, Repeat::Always | Repeat::IfRefused),
            is_last_try: self.refusals.is_last_try(),
            deadline: self.deadline(),
            held_since: self.refusals.held_since,
        }
    }

    fn ask_retry_pace(&mut self, willing: Willing, waker: Option<&Waker>, now: Time) -> Asked {
        if self.config.settings.no_budget || self.next.cause != Cause::Retry(Failure::Limit) {
            return Ok(());
        }
        let need = RetryNeed {
            attempts: self.attempts,
            refusals: self.refusals.count,
            is_last: self.opening.limits.retries > 1 && !self.has_retries_to_spare(),
            passes: self.config.budget.passes,
            deadline: self.deadline(),
            willing,
        };
        let (gates, limit) = (&self.config.gates().retry_paces, self.limit());
        self.next.retry_pace.get_or_insert_with(|| Ticket::new(gates, limit)).ask(&need, waker, now)
    }

    /// The key of the rate limit that the next attempt counts against.
    pub(super) fn limit(&self) -> Key {
        match &self.next.member {
            Some(member) => self.limit_at(member),
            None => self.next.limited_by.with_tenant(self.tenant()),
        }
    }

    /// A member with headers has a credential of its own.
    pub(super) fn limit_at(&self, member: &Member) -> Key {
        let is_own = member.has_headers() && self.config.hooks.rate_limit_key.is_none();
        if is_own { member.key } else { member.key.with_tenant(self.tenant()) }
    }

    pub(super) fn tenant(&self) -> u64 {
        *self.tenant.get_or_init(|| match &self.config.hooks.rate_limit_key {
            Some(identify) => Key::hash_of(|hasher| identify(&self.opening.head, hasher)),
            None => Key::credentials_of(&self.opening.head),
        })
    }
}
