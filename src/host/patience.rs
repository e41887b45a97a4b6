//! How long retries wait in a queue before they are turned away.
//!
//! A call waits for its patience. After that it stays while the host answers, unless the queue keeps
//! growing: a batch's queue is steady or shrinks, but a gateway's may grow without end.

use std::time::Duration;

use super::gate::Line;
use crate::time::Time;

/// A busy host that is failing shows it more often than this.
pub(super) const QUIET: Duration = Duration::from_secs(2);
/// A queue keeps growing if it has set new records for this long, and is a quarter longer than it
/// was when its calls began to wait past their patience.
const GROWTH: Duration = Duration::from_secs(5);

/// How long a call is willing to wait.
#[derive(Clone, Copy)]
pub(crate) struct Willing {
    pub(crate) patience: Duration,
    /// It would be waiting this long anyway, for a backoff.
    pub(crate) backoff: Duration,
    /// A queue that keeps growing is no reason to leave.
    pub(crate) to_queue: bool,
}

#[derive(Default)]
pub(super) struct Patience {
    last_turned_away: Time,
    /// That was for want of room at a host that answers, and not for an outage.
    crowded: bool,
    record: Record,
}

/// The greatest length that the queue has had while its host was answering.
#[derive(Default)]
struct Record {
    len: usize,
    set: Time,
    rising_since: Time,
    /// The length when a call first outwaited its patience.
    baseline: Option<usize>,
}

impl Patience {
    /// Hears that the host has served a call, while `waiting` others are in the queue.
    pub(super) fn served(&mut self, waiting: usize, now: Time) {
        if !self.crowded {
            self.last_turned_away = Time::LONG_AGO;
        }
        // A pool of workers makes a queue that wobbles, so a record needs a margin.
        if waiting > self.record.len + 2 {
            let rising = now - self.record.set < GROWTH;
            let rising_since = if rising { self.record.rising_since } else { now };
            self.record = Record { len: waiting, set: now, rising_since, ..self.record };
        }
    }

    /// When a call that cannot go yet must ask again, unless it is turned away now. `answering`
    /// says that the host is still serving calls.
    pub(super) fn review(
        &mut self,
        line: &mut Line<'_>,
        willing: Willing,
        answering: bool,
        now: Time,
    ) -> Option<Time> {
        let is_turning_away = now - self.last_turned_away < QUIET;
        if line.is_new {
            // Once others have waited in vain, there is no point in waiting as long again.
            let patience = if is_turning_away { Duration::ZERO } else { willing.patience };
            *line.patient_until() = now + patience.max(willing.backoff);
            if line.crowd.waiting == 0 {
                self.record = Record::default();
            }
        }
        if now < *line.patient_until() {
            return Some(*line.patient_until());
        }
        let answering = answering && !willing.patience.is_zero();
        let overflows = |this: &mut Self| {
            this.grows(line.crowd.waiting, now) || this.crowded && is_turning_away
        };
        if answering && (willing.to_queue || !overflows(self)) {
            return Some(Time::NEVER);
        }
        (self.last_turned_away, self.crowded) = (now, answering);
        None
    }

    fn grows(&mut self, len: usize, now: Time) -> bool {
        let Record { set, rising_since, baseline, .. } = &mut self.record;
        len > *baseline.get_or_insert(len) * 5 / 4
            && now - *set < GROWTH
            && *set - *rising_since >= GROWTH
    }
}
