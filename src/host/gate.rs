//! A set of rules with the queue that waits on them, and one call's ticket to both.

use std::{any::Any, sync::Arc, task::Waker, time::Duration};

use super::{
    key::Key,
    queue::{Place, Queue},
    rules::{Ask, Change, Crowd, Permit, Refusal, Report, Rules},
    table::{Entry, Table},
};
use crate::time::Time;

/// The least time between two looks that a waiting call takes by itself.
const LOOK_AGAIN: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Gate<R> {
    pub(super) name: Option<Arc<str>>,
    pub(super) rules: R,
    pub(super) queue: Queue,
    /// How many tickets have joined.
    calls: u32,
    in_flight: u32,
    /// Dropped when the host is back, or forgotten.
    pub(super) while_down: Option<Box<dyn Any + Send>>,
}

impl<R: Rules> Entry for Gate<R> {
    fn is_in_use(&self) -> bool {
        self.calls > 0
    }

    fn is_worth_keeping(&self) -> bool {
        self.rules.remembers()
    }
}

impl<R: Rules> Gate<R> {
    fn crowd(&self) -> Crowd {
        Crowd { calls: self.calls, waiting: self.queue.len(), in_flight: self.in_flight }
    }

    fn take_back(&mut self, permit: Permit) {
        self.in_flight -= 1;
        self.rules.give_back(permit);
    }

    pub(super) fn forget_if_stale(&mut self, now: Time) {
        if self.calls == 0 && self.rules.is_stale(now) {
            *self = Self { name: self.name.take(), ..Self::default() };
        }
    }

    /// Hears of an attempt, whether or not its call has joined.
    pub(super) fn hear(&mut self, report: &Report, permit: Permit, now: Time) -> Option<Change> {
        self.forget_if_stale(now);
        let change = self.rules.hear(report, permit, self.crowd(), now);
        if change == Some(Change::Back) {
            self.while_down = None;
        }
        if report.failure.is_none() && self.rules.last_served() >= now {
            self.queue.served(now);
        }
        self.queue.wake_first(|| now);
        change
    }

    fn answer(
        &mut self,
        wait: &Wait,
        ask: &Ask,
        is_new: bool,
        now: Time,
    ) -> Result<Permit, Answer> {
        if is_new && self.rules.exempts(ask) {
            return Ok(Permit::Free);
        }
        // A call that is not first looks ever more rarely, in case the first is never polled.
        let mut until = now + LOOK_AGAIN.max((now - wait.since).saturating_mul(4));
        if self.queue.is_first(wait.place, now) {
            match self.rules.admit(ask, self.crowd(), now) {
                Ok(permit) => return Ok(permit),
                Err(due) => until = due.min(now + LOOK_AGAIN),
            }
        }
        let ahead = if is_new { self.queue.len() } else { 0 };
        if let Some(refusal) = self.rules.refuses(ask, ahead, now) {
            return Err(Answer::Refused(refusal));
        }
        // A slow host is given the time to answer the attempts that are on their way.
        let answering = now - self.rules.last_served() < ask.patience
            || self.in_flight > 0 && self.rules.expects_success(now);
        let answering = answering && !ask.patience.is_zero();
        let expired = now >= wait.expires;
        if is_new && self.queue.is_full() {
            return Err(Answer::Refused(Refusal::QueueFull));
        }
        if expired && self.queue.turns_away(answering, now) {
            let reprieve = self.rules.reprieves(ask).then_some(Permit::Free);
            return reprieve.ok_or(Answer::Refused(Refusal::Patience));
        }
        Err(Answer::Wait(if expired { until } else { until.min(wait.expires) }))
    }
}

pub(crate) enum Answer {
    Go,
    /// Ask again when woken, or at this time.
    Wait(Time),
    Refused(Refusal),
}

/// What one call holds at one gate. It must be [returned](Self::hand_in).
pub(crate) struct Ticket {
    key: Key,
    joined: bool,
    wait: Option<Wait>,
    /// Leave for the next attempt, and what the attempt in flight went on.
    granted: Option<Permit>,
    in_flight: Option<Permit>,
}

#[derive(Clone, Copy)]
struct Wait {
    place: Place,
    since: Time,
    expires: Time,
}

impl Ticket {
    pub(crate) fn new(key: Key) -> Self {
        Self { key, joined: false, wait: None, granted: None, in_flight: None }
    }

    /// Asks for leave to send the next attempt. With no `waker`, the call does not join the queue.
    pub(crate) fn ask<R: Rules>(
        &mut self,
        gates: &Table<Gate<R>>,
        ask: &Ask,
        waker: Option<&Waker>,
        now: Time,
    ) -> Answer {
        if self.granted.is_some() {
            return Answer::Go;
        }
        gates.update(self.key, |gate| {
            self.join(gate, now);
            let was_waiting = self.wait.take();
            let wait = was_waiting.unwrap_or_else(|| {
                let patience =
                    if gate.queue.is_refusing(now) { Duration::ZERO } else { ask.patience };
                let expires = now + patience.max(ask.backoff);
                Wait { place: gate.queue.next_place(R::rank(ask)), since: now, expires }
            });
            let answer = gate.answer(&wait, ask, was_waiting.is_none(), now);
            match (&answer, waker) {
                (&Err(Answer::Wait(until)), Some(waker)) => {
                    gate.queue.wait(wait.place, waker, until);
                    self.wait = Some(wait);
                }
                _ if was_waiting.is_some() => {
                    gate.queue.leave(wait.place);
                    gate.queue.wake_first(|| now);
                }
                _ => {}
            }
            self.granted = answer.as_ref().ok().copied();
            gate.in_flight += u32::from(self.granted.is_some());
            answer.err().unwrap_or(Answer::Go)
        })
    }

    pub(crate) fn granted(&self) -> Option<Permit> {
        self.granted
    }

    /// Uses up the leave that was granted, and leaves the gate.
    pub(crate) fn spend<R: Rules>(&mut self, gates: &Table<Gate<R>>) {
        self.granted = self.granted.map(|_| Permit::Free);
        self.hand_in(gates);
    }

    pub(crate) fn sent(&mut self) {
        self.in_flight = self.granted.take();
    }

    /// Tells the gate how the attempt went. A call that `stays` counts among the gate's calls.
    pub(crate) fn report<R: Rules>(
        &mut self,
        gates: &Table<Gate<R>>,
        report: &Report,
        stays: bool,
        name: Option<&Arc<str>>,
        now: Time,
    ) -> Option<Change> {
        let permit = self.in_flight.take();
        if !self.joined && !stays && report.failure.is_none() && !gates.may_hold(self.key) {
            return None;
        }
        gates.update(self.key, |gate| {
            if stays {
                self.join(gate, now);
            }
            if gate.name.is_none() {
                gate.name = name.cloned();
            }
            gate.in_flight -= u32::from(permit.is_some());
            let change = gate.hear(report, permit.unwrap_or_default(), now);
            if report.failure.is_none() {
                self.part(gate);
            }
            change
        })
    }

    /// Leaves the queue, and gives back leave that was not used.
    pub(crate) fn withdraw<R: Rules>(&mut self, gates: &Table<Gate<R>>) {
        if self.wait.is_some() || self.granted.is_some() {
            gates.update(self.key, |gate| self.withdraw_from(gate));
        }
    }

    /// Gives back everything.
    pub(crate) fn hand_in<R: Rules>(&mut self, gates: &Table<Gate<R>>) {
        if self.joined {
            gates.update(self.key, |gate| self.part(gate));
        }
    }

    fn join<R: Rules>(&mut self, gate: &mut Gate<R>, now: Time) {
        if !std::mem::replace(&mut self.joined, true) {
            gate.forget_if_stale(now);
            gate.calls += 1;
        }
    }

    fn part<R: Rules>(&mut self, gate: &mut Gate<R>) {
        gate.calls -= u32::from(std::mem::take(&mut self.joined));
        self.in_flight.take().into_iter().for_each(|permit| gate.take_back(permit));
        self.withdraw_from(gate);
    }

    fn withdraw_from<R: Rules>(&mut self, gate: &mut Gate<R>) {
        self.granted.take().into_iter().for_each(|permit| gate.take_back(permit));
        self.wait.take().into_iter().for_each(|wait| gate.queue.leave(wait.place));
        gate.queue.wake_first(Time::now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::{Lane, health::Health};

    #[test]
    fn a_million_calls_may_wait_and_no_more() {
        let ask = Ask {
            lane: Lane::Fault,
            attempts: 1,
            refusals: 0,
            is_last: false,
            retries: 3,
            passes: 3,
            budget: true,
            breaker: false,
            throttle: false,
            patience: Duration::from_secs(10),
            backoff: Duration::ZERO,
            deadline: Time::NEVER,
        };
        let (gates, key, now) = (Table::<Gate<Health>>::default(), Key::unique(), Time::now());
        gates.update(key, |gate| {
            gate.calls = 999_999;
            for _ in 0..gate.calls {
                let place = gate.queue.next_place(Health::rank(&ask));
                gate.queue.wait(place, Waker::noop(), Time::NEVER);
            }
        });
        let join = || Ticket::new(key).ask(&gates, &ask, Some(Waker::noop()), now);
        assert!(matches!(join(), Answer::Wait(_)));
        assert!((0..100).all(|_| matches!(join(), Answer::Refused(Refusal::QueueFull))));
    }
}
