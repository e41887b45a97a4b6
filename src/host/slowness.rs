//! How long a host may be silent and still answer.
//!
//! A cut attempt's work goes on, so cutting attempts that are only slow can overload a healthy host.

use std::time::Duration;

use super::table::Entry;
use crate::time::Time;

/// An answer is remembered for one to three of these, since slow calls may come rarely.
const PERIOD: Duration = Duration::from_secs(10 * 60);

/// The longest silence before an answer, in this period and in the one before.
#[derive(Default)]
pub(super) struct Slowness {
    current: Duration,
    previous: Duration,
    period_ends: Time,
}

impl Slowness {
    pub(super) fn read(&mut self, now: Time) -> Duration {
        if now >= self.period_ends {
            let previous =
                if now < self.period_ends + PERIOD { self.current } else { Duration::ZERO };
            *self = Self { current: Duration::ZERO, previous, period_ends: now + PERIOD };
        }
        self.current.max(self.previous)
    }

    pub(super) fn hear(&mut self, silence: Duration, now: Time) {
        self.read(now);
        self.current = self.current.max(silence);
    }
}

impl Entry for Slowness {
    fn is_in_use(&self) -> bool {
        false
    }

    fn is_worth_keeping(&self) -> bool {
        !self.current.max(self.previous).is_zero()
    }
}
