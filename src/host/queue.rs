//! The calls that wait at one gate.
//!
//! The first call of a lane is woken, takes its own permit, and wakes the next as it goes. So the
//! cost of a call does not depend on how many wait, and nothing is handed to a call that may have
//! been cancelled.
//!
//! A call may also stop being polled, and nothing is spawned that could notice. So the second call
//! and the last keep an eye on the first, and the others look ever more rarely.

use std::{collections::BTreeMap, ops::Bound, task::Waker, time::Duration};

use crate::time::{LATE, Time};

const MAX_WAITING: usize = 1_000_000;
/// A call that has not come this long after it was due is not being polled.
const ABSENT: Duration = Duration::from_millis(100);

/// A call's lane, and its rank there. Lanes do not hold each other up, and low ranks go first.
pub(super) type Rank = (u8, u32);
/// Within a rank, calls go in the order in which they came.
pub(super) type Place = (Rank, u64);

#[derive(Default)]
pub(super) struct Queue {
    waiters: BTreeMap<Place, Waiter>,
    joined: u64,
}

struct Waiter {
    waker: Option<Waker>,
    due: Time,
}

impl Queue {
    pub(super) fn len(&self) -> usize {
        self.waiters.len()
    }

    pub(super) fn is_full(&self) -> bool {
        self.len() >= MAX_WAITING
    }

    pub(super) fn next_place(&mut self) -> Place {
        self.joined += 1;
        ((0, 0), self.joined)
    }

    /// If others come before `place`, when its call should look again. It has waited `since` then.
    pub(super) fn behind(&mut self, place: Place, since: Time, now: Time) -> Option<Time> {
        let (lane, mut absent) = (place.0.0, 0);
        let ahead = ((lane, 0), 0)..place;
        // An absent call takes its place again when it is next polled.
        while let Some((&first, waiter)) = self.waiters.range(ahead.clone()).next()
            && now - waiter.due > ABSENT
        {
            self.waiters.remove(&first);
            absent += 1;
        }
        if absent > 0 {
            // A whole stream of calls may be absent, so ever more are tried at a time.
            self.wake(lane, 2 * absent, now);
        }
        let mut ahead = self.waiters.range(ahead);
        let first_due = ahead.next()?.1.due.max(now);
        let mut after = self.waiters.range((Bound::Excluded(place), Bound::Unbounded));
        let keeps_watch =
            ahead.next().is_none() || after.next().is_none_or(|(next, _)| next.0.0 != lane);
        let rarely = now + LATE.max((now - since).saturating_mul(4));
        Some(if keeps_watch && first_due != Time::NEVER { first_due + ABSENT * 2 } else { rarely })
    }

    /// Puts a call at its place until it is woken, or comes back by itself at `until`.
    pub(super) fn wait(&mut self, place: Place, waker: &Waker, until: Time) {
        self.waiters.insert(place, Waiter { waker: Some(waker.clone()), due: until });
    }

    pub(super) fn leave(&mut self, place: Place, now: Time) {
        if self.waiters.remove(&place).is_some() {
            self.wake(place.0.0, 2, now);
        }
    }

    /// Wakes the first call of each lane, and the one that keeps an eye on it.
    pub(super) fn wake_first(&mut self, now: Time) {
        let mut from = 0;
        while let Some((&((lane, _), _), _)) = self.waiters.range(((from, 0), 0)..).next() {
            self.wake(lane, 2, now);
            from = lane + 1;
        }
    }

    fn wake(&mut self, lane: u8, count: usize, now: Time) {
        for (_, waiter) in self.waiters.range_mut(((lane, 0), 0)..((lane + 1, 0), 0)).take(count) {
            waiter.due = waiter.due.min(now);
            waiter.waker.take().into_iter().for_each(Waker::wake);
        }
    }
}
