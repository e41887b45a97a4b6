//! Step 1: waiting for the host's leave to send an attempt.

use std::{task::Waker, time::Duration};

use super::{Call, TICK};
use crate::{
    host::Hold,
    policy::{Outcome, Policy},
    stats::{StopReason, WaitCause},
    time::Time,
};

pub(crate) enum Leave {
    Granted,
    /// Ask again when woken, or at this time.
    Wait(Time),
    Denied(StopReason),
}

impl Call {
    /// Whether the first attempt may go without waiting.
    pub(crate) fn has_leave(&mut self, now: Time) -> bool {
        !self.is_resumed() && self.ask_gates(Duration::ZERO, None, now).is_ok()
    }

    /// Asks the host for leave to send the next attempt. `last` is how the one before it went.
    pub(crate) fn ask_leave(
        &mut self,
        policy: &impl Policy,
        last: Outcome<'_>,
        waker: &Waker,
        now: Time,
    ) -> Leave {
        let (deadline, mut backoff) = (self.deadline(), Duration::ZERO);
        if now >= deadline {
            return Leave::Denied(StopReason::Deadline);
        }
        while let Err((hold, cause)) = self.ask_gates(backoff, Some(waker), now) {
            let may_skip = self.has_retries_to_spare() && !self.config.budget.patience.is_zero();
            return Leave::Denied(match (hold, cause) {
                (Hold::Wait(until), _) => {
                    let host = self.next.name.as_deref();
                    let log_at = self.record.wait_in_queue(&self.config, host, cause, now);
                    return Leave::Wait(until.min(log_at).min(deadline));
                }
                (Hold::TooLate(pause), _) => {
                    self.record.named_delay = Some(pause);
                    self.out_of_time(cause)
                }
                (_, WaitCause::Throttle) => StopReason::RateLimited,
                (Hold::Denied, WaitCause::Breaker) => StopReason::CircuitOpen,
                _ if self.tries == 0 => StopReason::CircuitOpen,
                // The retry is skipped, so that the call lasts as long as plain retrying would.
                (Hold::OutOfPatience, _) if may_skip => {
                    self.tries += 1;
                    if let Some(delay) = self.backoff(policy, last, WaitCause::Backoff, now) {
                        backoff = delay.max(TICK);
                        let millis = backoff.as_millis().try_into().unwrap_or(u32::MAX);
                        self.skipped_millis = self.skipped_millis.saturating_add(millis);
                        continue;
                    }
                    StopReason::BudgetExhausted
                }
                _ => StopReason::BudgetExhausted,
            });
        }
        self.record.stop_waiting(now);
        Leave::Granted
    }

    /// Why a call ends whose next wait would be too long.
    pub(super) fn out_of_time(&self, cause: WaitCause) -> StopReason {
        match cause {
            WaitCause::Throttle if self.deadline() == Time::NEVER => StopReason::RateLimited,
            _ => StopReason::Deadline,
        }
    }
}
