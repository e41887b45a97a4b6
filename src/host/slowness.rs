//! How long a host may be silent and still answer.
//!
//! A cut attempt's work goes on, so cutting attempts that are only slow can overload a healthy host.

use std::time::Duration;

use super::table::Entry;
use crate::time::Time;

/// An answer is remembered for one to three of these, since slow calls may come rarely.
const PERIOD: Duration = Duration::from_secs(10 * 60);

/// After this many quick answers in a row, the slow ones were exceptions.
const PLAINLY_QUICK: u32 = 20;

/// The longest silence before an answer, in this period and in the one before.
#[derive(Default)]
pub(super) struct Slowness {
    current: Duration,
    previous: Duration,
    period_ends: Time,
    quick_in_a_row: u32,
}

impl Slowness {
    pub(super) fn read(&mut self, now: Time) -> Duration {
        if now >= self.period_ends {
            let previous =
                if now < self.period_ends + PERIOD { self.current } else { Duration::ZERO };
            *self = Self { current: Duration::ZERO, previous, period_ends: now + PERIOD, ..*self };
        }
        self.current.max(self.previous)
    }

    /// Hears of an answer, and of the silence before it if that was long.
    pub(super) fn hear(&mut self, silence: Option<Duration>, now: Time) {
        self.read(now);
        self.current = self.current.max(silence.unwrap_or_default());
        self.quick_in_a_row = if silence.is_some() { 0 } else { self.quick_in_a_row + 1 };
        if self.quick_in_a_row == PLAINLY_QUICK {
            *self = Self::default();
        }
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
