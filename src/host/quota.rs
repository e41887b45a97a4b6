//! What is left of the quota that a host announces in its headers.

use std::time::Duration;

use crate::{policy::hints::Quota, time::Time};

/// Resets are given in whole seconds, so two answers about one window may differ by this much.
const ROUNDING: Duration = Duration::from_millis(1500);

#[derive(Default)]
pub(super) struct Allowance {
    left: u64,
    pub(super) reset: Time,
    /// When the window before this one ended. Answers to requests from before then are old news.
    began: Time,
    /// The most that a window has been seen to hold, or 0 if no quota is known.
    size: u64,
}

impl Allowance {
    /// Whether one more attempt fits beside those `in_flight`, or else when the quota is reset.
    pub(super) fn admit(&self, in_flight: u32, now: Time) -> Result<(), Time> {
        let (left, reset) =
            if now < self.reset { (self.left, self.reset) } else { (self.size, Time::NEVER) };
        if self.size == 0 || left > u64::from(in_flight) { Ok(()) } else { Err(reset) }
    }

    /// When the quota is reset, if nothing is left of it.
    pub(super) fn used_up_until(&self) -> Time {
        if self.left == 0 { self.reset } else { Time::LONG_AGO }
    }

    pub(super) fn hear(&mut self, quota: Quota, sent: Time, now: Time) {
        self.size = self.size.max(quota.left.saturating_add(1));
        let (reset, is_over) = (now + quota.reset, now >= self.reset);
        if is_over {
            self.began = self.reset;
        }
        if sent < self.began {
            // Old news may still tell of the new window, but we cannot know.
        } else if is_over || reset > self.reset + ROUNDING {
            (self.left, self.reset) = (quota.left, reset);
        } else {
            // Answers overtake each other, and the lowest count is the latest.
            (self.left, self.reset) = (self.left.min(quota.left), self.reset.min(reset));
        }
    }
}
