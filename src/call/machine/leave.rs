//! Step 1: waiting for the host's leave to send an attempt.

use std::{task::Waker, time::Duration};

use super::{Call, TICK};
use crate::{
    call::{config::Config, transport::Transport},
    host::{Answer, Denial},
    policy::Outcome,
    stats::{StopReason, WaitCause},
    time::Time,
};

pub(in crate::call) enum Leave {
    Granted,
    /// Ask again when woken, or at this time.
    Wait(Time),
    Denied(StopReason),
}

impl Call {
    /// Whether the first attempt may go without waiting.
    pub(in crate::call) fn has_leave(&mut self, config: &Config, now: Time) -> bool {
        self.resumed.is_none()
            && matches!(self.ask(config, Duration::ZERO, None, now).0, Answer::Go(_))
    }

    /// Asks the host for leave to send the next attempt. `last` is how the one before it went.
    pub(in crate::call) fn ask_leave(
        &mut self,
        transport: &impl Transport,
        last: Outcome<'_>,
        waker: &Waker,
        now: Time,
    ) -> Leave {
        let (config, deadline, mut backoff) = (transport.config(), self.deadline(), Duration::ZERO);
        if now >= deadline {
            return Leave::Denied(StopReason::Deadline);
        }
        loop {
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
    }

    pub(super) fn ask(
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
    pub(super) fn out_of_time(&self, cause: WaitCause) -> StopReason {
        match cause {
            WaitCause::Throttle if self.deadline() == Time::NEVER => StopReason::RateLimited,
            _ => StopReason::Deadline,
        }
    }
}
