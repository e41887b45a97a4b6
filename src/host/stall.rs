//! A host that has stopped answering in time, and has a queue of abandoned work to get through.

use std::time::Duration;

use super::rules::Crowd;
use crate::time::Time;

const RECOVERY: Duration = Duration::from_secs(60);

pub(super) struct Stall {
    last_timeout: Time,
    /// How long the attempt that timed out had taken.
    pub(super) limit: Duration,
    /// An answer this slow stood in a queue, which more calls would push past the timeout.
    queued: Duration,
}

impl Stall {
    pub(super) fn new(last_timeout: Time, limit: Duration) -> Self {
        Self { last_timeout, limit, queued: limit / 2 }
    }

    /// The host's first answers prove little, and a rush of retries would stall it again.
    pub(super) fn is_recent(&self, now: Time) -> bool {
        now < self.last_timeout + RECOVERY
    }

    /// Whether an answer that `took` this long leaves room for such a rush.
    pub(super) fn has_room(&self, took: Duration, now: Time) -> bool {
        took < self.limit / 8 || !self.is_recent(now)
    }

    /// Whether an answer that `took` this long shows that there is no room for the calls that wait.
    pub(super) fn shows_a_queue(&mut self, took: Duration, crowd: Crowd, now: Time) -> bool {
        self.queued = self.queued.min(took + self.limit / 4);
        let matters = crowd.waiting > 0 || now < self.last_timeout + self.limit.saturating_mul(3);
        matters && took > self.queued
    }
}
