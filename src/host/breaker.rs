//! Whether a host is down, and when to try it again.

use std::{any::Any, time::Duration};

use super::{key::Path, paths::Paths, report::Change};
use crate::time::Time;

/// A host is down after this many failures in a row, over this long. A flaky host has successes in
/// between.
pub(super) const FAILURES: u32 = 10;
const SPAN: Duration = Duration::from_secs(1);
/// A member of a group is put aside sooner, since that costs nothing while another answers.
const MEMBER_FAILURES: u32 = 5;
/// The bounds of the time between trials, which is a tenth of the outage's age.
pub(super) const TRIAL_EVERY: (Duration, Duration) =
    (Duration::from_millis(100), Duration::from_secs(2));

/// Something that is kept only for what its drop does.
pub(crate) type Guard = Box<dyn Any + Send>;

#[derive(Default)]
pub(super) struct Breaker {
    pub(super) failures_in_a_row: u32,
    failing_since: Time,
    /// Those that have failed. An open circuit holds back no others.
    pub(super) paths: Paths,
    pub(super) opened: Option<Time>,
    last_trial: Time,
    /// Dropped when the host is back, or forgotten.
    pub(super) while_down: Option<Guard>,
}

impl Breaker {
    pub(super) fn succeeded(&mut self) -> Option<Change> {
        std::mem::take(self).opened.map(|_| Change::Back)
    }

    pub(super) fn failed(&mut self, path: Path, member: bool, now: Time) -> Option<Change> {
        self.paths.add(path);
        if self.failures_in_a_row == 0 {
            self.failing_since = now;
        }
        // The wait for the next trial starts when the last has failed, however long that took.
        self.last_trial = now;
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        let (down, change) = match self.failures_in_a_row {
            failures if member => (failures >= MEMBER_FAILURES, Change::PutAside),
            failures => (failures >= FAILURES && now - self.failing_since >= SPAN, Change::Down),
        };
        (down && self.opened.is_none()).then(|| {
            self.opened = Some(now);
            change
        })
    }

    pub(super) fn next_trial(&self) -> Time {
        let age = self.last_trial - self.failing_since;
        self.last_trial + (age / 10).clamp(TRIAL_EVERY.0, TRIAL_EVERY.1)
    }

    /// Sends a trial, or says when one is due.
    pub(super) fn trial(&mut self, now: Time) -> Result<(), Time> {
        if now < self.next_trial() {
            return Err(self.next_trial());
        }
        self.last_trial = now;
        Ok(())
    }
}
