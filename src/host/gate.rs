//! A controller with the queue that waits on it, and one attempt's ticket to both.

use std::{sync::Arc, task::Waker, time::Duration};

use super::{
    key::Key,
    queue::{Place, Queue, Rank},
    table::{Entry, Table},
};
use crate::{stats::WaitCause, time::Time};

pub(crate) trait Controller: Default {
    /// What it must know of a call that wants to send.
    type Need;
    /// What it lets an attempt through on.
    type Permit: Copy;

    /// Says whether an attempt may go now. It calls [`Line::is_first`] before it gives a permit.
    fn ask(&mut self, need: &Self::Need, line: &mut Line<'_>, now: Time) -> Answer<Self::Permit>;

    /// What a call that it holds back is told that it waits for.
    fn cause(&self, _: &Self::Need) -> WaitCause {
        WaitCause::Budget
    }

    /// Takes back a permit whose attempt was not sent, or was cancelled.
    fn give_back(&mut self, _: Self::Permit) {}

    /// When all that it knows is out of date. That is long ago if it knows nothing.
    fn forget_at(&self) -> Time;
}

/// An attempt that may go has a permit, unless it needs none.
pub(crate) type Answer<P> = Result<Option<P>, Hold>;

/// Why an attempt may not go now.
#[derive(Clone, Copy)]
pub(crate) enum Hold {
    /// Ask again when woken, or at this time.
    Wait(Time),
    /// This retry has waited for long enough, though the call's next may do better.
    OutOfPatience,
    /// The host has asked for a pause of this length, which is too long for the call.
    TooLate(Duration),
    /// Waiting would not help.
    Denied,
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

    /// Makes a ticket count among the calls, or not.
    fn count(&mut self, joined: &mut bool, joins: bool) {
        self.calls = self.calls + u32::from(joins) - u32::from(std::mem::replace(joined, joins));
    }
}

/// What one attempt holds at one gate. Dropping it gives that back.
pub(crate) struct Ticket<C: Controller> {
    gates: Arc<Table<Gate<C>>>,
    key: Key,
    /// It counts among the gate's calls.
    joined: bool,
    wait: Option<Wait>,
    pub(crate) permit: Option<C::Permit>,
}

impl<C: Controller> Ticket<C> {
    pub(crate) fn new(gates: &Arc<Table<Gate<C>>>, key: Key) -> Box<Self> {
        Box::new(Self { gates: gates.clone(), key, joined: false, wait: None, permit: None })
    }

    /// Asks for leave to send. With no `waker`, the call does not join the queue.
    pub(crate) fn ask(
        &mut self,
        need: &C::Need,
        waker: Option<&Waker>,
        now: Time,
    ) -> Result<(), (Hold, WaitCause)> {
        if self.permit.is_some() {
            return Ok(());
        }
        self.gates.update(self.key, now, |gate| {
            let (had_joined, is_new) = (self.joined, self.wait.is_none());
            gate.count(&mut self.joined, true);
            let new =
                || Wait { place: gate.queue.next_place(), since: now, patient_until: Time::NEVER };
            let mut wait = self.wait.take().unwrap_or_else(new);
            let (crowd, queue) = (gate.crowd(), &mut gate.queue);
            let mut line =
                Line { queue, wait: &mut wait, now, look_again: Time::NEVER, is_new, crowd };
            let answer = gate.controller.ask(need, &mut line, now).map_err(|hold| match hold {
                Hold::Wait(_) if is_new && line.queue.is_full() => Hold::Denied,
                Hold::Wait(until) => Hold::Wait(until.min(line.look_again)),
                hold => hold,
            });
            if let (Err(Hold::Wait(until)), Some(waker)) = (answer, waker) {
                gate.queue.wait(wait.place, waker, until);
                self.wait = Some(wait);
            } else {
                gate.queue.leave(wait.place, now);
            }
            self.permit = answer.map_err(|hold| (hold, gate.controller.cause(need)))?;
            gate.in_flight += u32::from(self.permit.is_some());
            gate.count(&mut self.joined, had_joined || self.permit.is_some());
            Ok(())
        })
    }

    /// Lets the controller `hear` how the attempt went, and on which permit. A call that `stays`
    /// for a retry counts among the gate's calls.
    pub(crate) fn report<T>(
        &mut self,
        stays: bool,
        name: Option<&Arc<str>>,
        now: Time,
        hear: impl FnOnce(&mut C, Option<C::Permit>, Crowd) -> T,
    ) -> T {
        self.gates.update(self.key, now, |gate| {
            gate.in_flight -= u32::from(self.permit.is_some());
            gate.name = gate.name.take().or_else(|| name.cloned());
            gate.count(&mut self.joined, stays);
            let crowd = gate.crowd();
            let heard = hear(&mut gate.controller, self.permit.take(), crowd);
            gate.queue.wake_first(now);
            heard
        })
    }

    /// Leaves the queue, and gives back a permit that has not been reported on. A call that
    /// `stays` still counts among the gate's calls.
    pub(crate) fn withdraw(&mut self, stays: bool) {
        if !self.joined || stays && self.wait.is_none() && self.permit.is_none() {
            return;
        }
        let now = Time::now();
        self.gates.update(self.key, now, |gate| {
            gate.count(&mut self.joined, stays);
            if let Some(permit) = self.permit.take() {
                gate.in_flight -= 1;
                gate.controller.give_back(permit);
                gate.queue.wake_first(now);
            }
            if let Some(wait) = self.wait.take() {
                gate.queue.leave(wait.place, now);
            }
        });
    }
}

impl<C: Controller> Drop for Ticket<C> {
    fn drop(&mut self) {
        self.withdraw(false);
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

        fn ask(&mut self, (): &(), _: &mut Line<'_>, _: Time) -> Answer<()> {
            Err(Hold::Wait(Time::NEVER))
        }

        fn forget_at(&self) -> Time {
            Time::LONG_AGO
        }
    }

    #[test]
    fn a_million_calls_may_wait_and_no_more() {
        let (gates, key) = (Arc::<Table<Gate<Shut>>>::default(), Key::unique());
        let mut tickets = Vec::from_iter((0..1_000_100).map(|_| Ticket::new(&gates, key)));
        for (n, ticket) in tickets.iter_mut().enumerate() {
            let (hold, _) = ticket.ask(&(), Some(Waker::noop()), Time::now()).unwrap_err();
            assert_eq!(matches!(hold, Hold::Wait(_)), n < 1_000_000);
        }
    }
}
