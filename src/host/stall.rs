//! A host that has stopped answering in time, and has a queue of abandoned work to get through.

use std::time::Duration;

use super::table::FORGET_AFTER;
use crate::time::Time;

pub(super) struct Stall {
    last_timeout: Time,
    /// How long the attempt that timed out had taken.
    pub(super) timeout: Duration,
    /// An answer this slow stood in a queue, which more calls would push past the timeout.
    queued: Duration,
    slow_answers: u32,
}

impl Stall {
    pub(super) fn new(last_timeout: Time, timeout: Duration) -> Self {
        Self { last_timeout, timeout, queued: timeout / 2, slow_answers: 0 }
    }

    /// The host's first answers prove little, and a rush of retries would stall it again.
    pub(super) fn is_recent(&self, now: Time) -> bool {
        now < self.last_timeout + FORGET_AFTER
    }

    /// Whether an answer that `took` this long leaves room for such a rush.
    pub(super) fn has_room(&self, took: Duration, now: Time) -> bool {
        took < self.timeout / 8 || !self.is_recent(now)
    }

    /// Whether an answer that `took` this long shows that there is no room for the calls that wait.
    pub(super) fn shows_a_queue(&mut self, took: Duration, waiting: usize, now: Time) -> bool {
        self.queued = self.queued.min(took + self.timeout / 4);
        let matters = waiting > 0 || now < self.last_timeout + self.timeout.saturating_mul(3);
        matters && took > self.queued
    }

    /// Whether such an answer earns a token, which only every fifth does.
    pub(super) fn trickles(&mut self) -> bool {
        self.slow_answers = self.slow_answers.wrapping_add(1);
        self.slow_answers.is_multiple_of(5)
    }
}
