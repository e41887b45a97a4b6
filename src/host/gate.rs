//! A controller with the queue that waits on it, and one attempt's ticket to both.

use std::{sync::Arc, task::Waker, time::Duration};

use super::{
    key::Key,
    queue::{Place, Queue, Rank},
    table::{Entry, Table},
};
use crate::time::Time;

pub(crate) trait Controller: Default {
    /// What it must know of a call that wants to send.
    type Need;
    /// What it lets an attempt through on.
    type Permit: Copy;

    /// Says whether an attempt may go now. It calls [`Line::is_first`] before it gives a permit.
    fn ask(&mut self, need: &Self::Need, line: &mut Line<'_>, now: Time) -> Answer<Self::Permit>;

    /// Takes back a permit whose attempt was not sent, or was cancelled.
    fn give_back(&mut self, _: Self::Permit) {}

    /// When all that it knows is out of date. That is long ago if it knows nothing.
    fn forget_at(&self) -> Time;
}

pub(crate) enum Answer<P = ()> {
    /// The attempt may go, on a permit unless it needs none.
    Go(Option<P>),
    /// Ask again when woken, or at this time.
    Wait(Time),
    Denied(Denial),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Denial {
    OutOfPatience,
    QueueFull,
    CircuitOpen,
    /// The host has asked for a pause of this length, which is too long for the call.
    TooLate(Duration),
    /// The host has accepted nothing for so long that its refusals are no rate limit.
    StaysClosed,
}

#[derive(Default)]
pub(crate) struct Gate<C> {
    pub(super) name: Option<Arc<str>>,
    pub(crate) controller: C,
    pub(super) queue: Queue,
    calls: u32,
    in_flight: u32,
}

/// How many calls are using a gate.
#[derive(Clone, Copy)]
pub(crate) struct Crowd {
    /// Those that wait, have a permit, or are in a backoff after a failure.
    pub(super) calls: u32,
    pub(super) waiting: usize,
    /// Attempts that have a permit, and have not been heard of.
    pub(super) in_flight: u32,
}

/// The queue, as one call in it or about to join it sees it.
pub(crate) struct Line<'a> {
    queue: &'a mut Queue,
    wait: &'a mut Wait,
    now: Time,
    /// When the call must look again in case those before it are not being polled.
    look_again: Time,
    pub(super) is_new: bool,
    pub(super) crowd: Crowd,
}

#[derive(Clone, Copy)]
struct Wait {
    place: Place,
    since: Time,
    patient_until: Time,
}

impl Line<'_> {
    /// Gives the call its `rank`, and says whether no other comes before it.
    pub(super) fn is_first(&mut self, rank: Rank) -> bool {
        if rank != self.wait.place.0 {
            self.queue.leave(self.wait.place, self.now);
            self.wait.place.0 = rank;
        }
        let behind = self.queue.behind(self.wait.place, self.wait.since, self.now);
        self.look_again = behind.unwrap_or(Time::NEVER);
        behind.is_none()
    }

    /// When the call's patience ends, for a controller that sets that.
    pub(super) fn patient_until(&mut self) -> &mut Time {
        &mut self.wait.patient_until
    }
}

impl<C: Controller> Entry for Gate<C> {
    fn forget_at(&self) -> Option<Time> {
        (self.calls == 0).then(|| self.controller.forget_at())
    }
}

impl<C> Gate<C> {
    pub(crate) fn waiting(&self) -> usize {
        self.queue.len()
    }

    fn crowd(&self) -> Crowd {
        Crowd { calls: self.calls, waiting: self.queue.len(), in_flight: self.in_flight }
    }
}

/// What one attempt holds at one gate. It must be [handed in](Self::hand_in).
pub(crate) struct Ticket<C: Controller> {
    key: Key,
    joined: bool,
    wait: Option<Wait>,
    permit: Option<C::Permit>,
}

impl<C: Controller> Ticket<C> {
    pub(crate) fn new(key: Key) -> Self {
        Self { key, joined: false, wait: None, permit: None }
    }

    /// Asks for leave to send. With no `waker`, the call does not join the queue.
    pub(crate) fn ask(
        &mut self,
        gates: &Table<Gate<C>>,
        need: &C::Need,
        waker: Option<&Waker>,
        now: Time,
    ) -> Answer {
        if self.permit.is_some() {
            return Answer::Go(Some(()));
        }
        gates.update(self.key, now, |gate| {
            let (had_joined, was_waiting) = (self.joined, self.wait.take());
            self.set_joined(gate, true);
            let new =
                || Wait { place: gate.queue.next_place(), since: now, patient_until: Time::NEVER };
            let (mut wait, is_new) = (was_waiting.unwrap_or_else(new), was_waiting.is_none());
            let (crowd, queue) = (gate.crowd(), &mut gate.queue);
            let mut line =
                Line { queue, wait: &mut wait, now, look_again: Time::NEVER, is_new, crowd };
            let answer = match gate.controller.ask(need, &mut line, now) {
                Answer::Wait(_) if is_new && line.queue.is_full() => {
                    Answer::Denied(Denial::QueueFull)
                }
                Answer::Wait(until) => Answer::Wait(until.min(line.look_again)),
                Answer::Denied(denial) => Answer::Denied(denial),
                Answer::Go(permit) => {
                    self.permit = permit;
                    gate.in_flight += u32::from(permit.is_some());
                    self.set_joined(gate, had_joined || permit.is_some());
                    Answer::Go(permit.map(drop))
                }
            };
            match (&answer, waker) {
                (&Answer::Wait(until), Some(waker)) => {
                    gate.queue.wait(wait.place, waker, until);
                    self.wait = Some(wait);
                }
                _ => gate.queue.leave(wait.place, now),
            }
            answer
        })
    }

    /// Lets the controller `hear` how the attempt went, and on which permit. A call that `stays`
    /// for a retry counts among the gate's calls.
    pub(crate) fn report<T>(
        &mut self,
        gates: &Table<Gate<C>>,
        stays: bool,
        name: Option<&Arc<str>>,
        now: Time,
        hear: impl FnOnce(&mut C, Option<C::Permit>, Crowd) -> T,
    ) -> T {
        gates.update(self.key, now, |gate| {
            let permit = self.permit.take();
            gate.in_flight -= u32::from(permit.is_some());
            gate.name = gate.name.take().or_else(|| name.cloned());
            self.set_joined(gate, stays);
            let crowd = gate.crowd();
            let heard = hear(&mut gate.controller, permit, crowd);
            gate.queue.wake_first(now);
            heard
        })
    }

    pub(crate) fn permit(&self) -> Option<C::Permit> {
        self.permit
    }

    /// Leaves the queue, and gives back a permit that has not been reported on.
    pub(crate) fn withdraw(&mut self, gates: &Table<Gate<C>>) {
        if self.wait.is_some() || self.permit.is_some() {
            self.give_up(gates, self.joined);
        }
    }

    /// The same, and no longer counts among the gate's calls.
    pub(crate) fn hand_in(&mut self, gates: &Table<Gate<C>>) {
        if self.joined {
            self.give_up(gates, false);
        }
    }

    fn give_up(&mut self, gates: &Table<Gate<C>>, stays: bool) {
        let now = Time::now();
        gates.update(self.key, now, |gate| {
            self.set_joined(gate, stays);
            if let Some(permit) = self.permit.take() {
                gate.in_flight -= 1;
                gate.controller.give_back(permit);
                gate.queue.wake_first(now);
            }
            self.wait.take().into_iter().for_each(|wait| gate.queue.leave(wait.place, now));
        });
    }

    fn set_joined(&mut self, gate: &mut Gate<C>, joined: bool) {
        gate.calls = gate.calls + u32::from(joined) - u32::from(self.joined);
        self.joined = joined;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Shut;

    impl Controller for Shut {
        type Need = ();
        type Permit = ();

        fn ask(&mut self, (): &(), _: &mut Line<'_>, _: Time) -> Answer {
            Answer::Wait(Time::NEVER)
        }

        fn forget_at(&self) -> Time {
            Time::LONG_AGO
        }
    }

    #[test]
    fn a_million_calls_may_wait_and_no_more() {
        let (gates, key, now) = (Table::<Gate<Shut>>::default(), Key::unique(), Time::now());
        let join = || Ticket::new(key).ask(&gates, &(), Some(Waker::noop()), now);
        assert!((0..1_000_000).all(|_| matches!(join(), Answer::Wait(_))));
        assert!((0..100).all(|_| matches!(join(), Answer::Denied(Denial::QueueFull))));
    }
}
