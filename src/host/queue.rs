//! The calls that wait at one gate, and how long they are willing to.
//!
//! Only the first call of each lane is woken, takes its own leave, and wakes the next as it goes.
//! So the cost of a call does not depend on how many wait, and nothing is ever handed to a call
//! that may have been cancelled.

use std::{collections::BTreeMap, task::Waker, time::Duration};

use crate::time::Time;

const MAX_WAITING: usize = 1_000_000;
/// A first call that is this late is not being polled, and loses its precedence.
const LATE: Duration = Duration::from_millis(100);
/// Calls are patient again after this long without a refusal.
const QUIET: Duration = Duration::from_secs(2);
/// A queue keeps growing if it has set new records for this long, and is a quarter longer than it
/// was when its calls began to wait past their patience.
const GROWTH: Duration = Duration::from_secs(5);

/// A call's lane, rank and number, which is the order in which calls go.
pub(super) type Place = (usize, u32, u64);

#[derive(Default)]
pub(super) struct Queue {
    waiters: BTreeMap<Place, Waiter>,
    joined: u64,
    last_refusal: Time,
    /// The refusals are for want of room at a host that answers, and not for an outage.
    crowded: bool,
    record: Record,
}

struct Waiter {
    waker: Option<Waker>,
    expected_at: Time,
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

impl Queue {
    pub(super) fn len(&self) -> usize {
        self.waiters.len()
    }

    /// The place that a call would get.
    pub(super) fn next_place(&mut self, (lane, rank): (usize, u32)) -> Place {
        self.joined += 1;
        (lane, rank, self.joined)
    }

    pub(super) fn is_full(&self) -> bool {
        self.len() >= MAX_WAITING
    }

    /// Whether no call that is still being polled comes before this place.
    pub(super) fn is_first(&self, place: Place, now: Time) -> bool {
        let first = self.waiters.range((place.0, 0, 0)..place).next();
        first.is_none_or(|(_, first)| now - first.expected_at > LATE)
    }

    /// Puts a call at its place until it is woken, or comes back by itself at `until`.
    pub(super) fn wait(&mut self, place: Place, waker: &Waker, until: Time) {
        self.waiters.insert(place, Waiter { waker: Some(waker.clone()), expected_at: until });
    }

    pub(super) fn leave(&mut self, place: Place) {
        if self.waiters.remove(&place).is_some() && self.waiters.is_empty() {
            self.record = Record::default();
        }
    }

    pub(super) fn wake_first(&mut self, now: impl FnOnce() -> Time) {
        if self.waiters.is_empty() {
            return;
        }
        let now = now();
        let mut lane = 0;
        while let Some((place, first)) = self.waiters.range_mut((lane, 0, 0)..).next() {
            first.expected_at = first.expected_at.min(now);
            first.waker.take().into_iter().for_each(Waker::wake);
            lane = place.0 + 1;
        }
    }

    /// Hears that the host has served a call.
    pub(super) fn served(&mut self, now: Time) {
        if !self.crowded {
            self.last_refusal = Time::LONG_AGO;
        }
        // A pool of workers makes a queue that wobbles, so a record needs a margin.
        if self.len() > self.record.len + 2 {
            let rising = now - self.record.set < GROWTH;
            let rising_since = if rising { self.record.rising_since } else { now };
            self.record = Record { len: self.len(), set: now, rising_since, ..self.record };
        }
    }

    /// Whether calls have lately run out of patience, so that new ones should have none.
    pub(super) fn is_refusing(&self, now: Time) -> bool {
        now - self.last_refusal < QUIET
    }

    /// Whether a call that has run out of patience must go. A batch's queue is steady or shrinks,
    /// and loses nothing while its host is `answering`. A gateway's may grow without end.
    pub(super) fn turns_away(&mut self, answering: bool, now: Time) -> bool {
        let (len, Record { set, rising_since, baseline, .. }) = (self.len(), &mut self.record);
        let rising = now - *set < GROWTH && *set - *rising_since >= GROWTH;
        let growing = answering && len > *baseline.get_or_insert(len) * 5 / 4 && rising;
        let turn_away = !answering || growing || self.crowded && self.is_refusing(now);
        if turn_away {
            (self.last_refusal, self.crowded) = (now, answering);
        }
        turn_away
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second in which a queue of 1000 that gains `step` calls a second turns one away.
    fn turns_away_at(step: usize) -> Option<u64> {
        let (mut queue, start) = (Queue::default(), Time::now());
        (0..20).find(|&second| {
            while queue.len() < 1000 + step * second as usize {
                let place = queue.next_place((0, 0));
                queue.wait(place, Waker::noop(), Time::NEVER);
            }
            let now = start + Duration::from_secs(second);
            queue.served(now);
            queue.turns_away(true, now)
        })
    }

    #[test]
    fn a_queue_turns_calls_away_once_it_has_grown_for_5_s_and_by_a_quarter() {
        assert_eq!([0, 10, 25, 1000].map(turns_away_at), [None, None, Some(11), Some(5)]);
    }
}
