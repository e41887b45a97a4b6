//! Step 3: timing the attempts in flight, and asking for a copy of a silent read.

use std::{
    task::{Context, Waker},
    time::Duration,
};

use super::Call;
use crate::{
    call::{events, limits::Client, opening::classify, stopwatch::Reading, transport::Transport},
    error::TimedOut,
    host::Answer,
    policy::{Outcome, safety::is_upgrade},
    replay::Replayer,
    time::Time,
};

/// What a look at the attempts in flight has found.
pub(in crate::call) enum Watch {
    /// Nothing. Look again when woken, or at this time.
    Until(Time),
    /// The same, and a copy has leave to go.
    Copy(TimedOut, Time),
    /// These end them all.
    TimedOut(TimedOut),
    BodyFailed,
}

impl Call {
    pub(in crate::call) fn response_moved(&mut self, index: usize, now: Time) {
        if self.opening.limits.exact_timeout().is_none() {
            self.stopwatch.response_moved(self.flights[index].sent, now);
        }
    }

    /// Looks at the attempts in flight. `is_idle` says that no further attempt is planned.
    pub(in crate::call) fn watch<B>(
        &mut self,
        transport: &impl Transport,
        body: &Replayer<B>,
        is_idle: bool,
        cx: &Context<'_>,
        now: Time,
    ) -> Watch {
        let (config, deadline) = (transport.config(), self.deadline());
        match self.flights.len() {
            0 => return Watch::Until(Time::NEVER),
            // The attempt that took the body's error has ended, and the others can only fail.
            _ if !is_idle && body.upload.has_failed() => return Watch::BodyFailed,
            _ if body.upload.failed_unnoticed(cx) => return Watch::BodyFailed,
            // A call in the queue for a copy is woken for its turn.
            _ if is_idle && self.route.is_planning() => {}
            _ if now >= self.stopwatch.next_look.min(deadline) => {}
            _ => return Watch::Until(self.stopwatch.next_look.min(deadline)),
        }
        // Only now is it worth decoding the headers.
        let (head, mut limits) = (&self.opening.head, self.opening.limits);
        limits.is_read &= !is_upgrade(head.method(), head.headers());
        let slowness = match limits.client {
            Client::Operation { .. } => Duration::ZERO,
            _ => self.flights[0].leg.slowness(now),
        };
        let reading = self.stopwatch.read(&limits, deadline, body.upload.progress(), slowness, now);
        if limits.client == Client::Tower && !matches!(reading, Reading::InTime) {
            self.was_silent = true;
            self.flights
                .iter_mut()
                .for_each(|it| it.connection.went_silent(&config.live.connections));
        }
        let until = self.stopwatch.next_look.min(deadline);
        match reading {
            Reading::Over(timed_out) => Watch::TimedOut(timed_out),
            Reading::Overdue(silence) if self.restarts_operation(body, now) => {
                self.stopwatch.double();
                Watch::TimedOut(TimedOut::Operation(silence))
            }
            Reading::Overdue(silence) if is_idle && limits.is_copied() => {
                match self.ask_to_copy(transport, body, TimedOut::Overdue(silence), cx.waker(), now)
                {
                    Ok(overdue) => Watch::Copy(overdue, until),
                    Err(due) => Watch::Until(until.min(due)),
                }
            }
            _ if is_idle => {
                self.route.drop_plan();
                Watch::Until(until)
            }
            _ => Watch::Until(until),
        }
    }

    /// Operations never overlap. One that is overdue is dropped, if its retry would have as much
    /// time as it has had.
    fn restarts_operation<B>(&self, body: &Replayer<B>, now: Time) -> bool {
        matches!(self.opening.limits.client, Client::Operation { .. })
            && self.opening.limits.attempt_timeout.is_none()
            && self.may_retry(false, body).is_ok()
            && self.deadline() - now >= now - self.flights[0].sent
    }

    /// Asks the policy and the host for a copy of a silent read, or says when to ask again.
    fn ask_to_copy<B>(
        &mut self,
        transport: &impl Transport,
        body: &Replayer<B>,
        overdue: TimedOut,
        waker: &Waker,
        now: Time,
    ) -> Result<TimedOut, Time> {
        let (config, outcome) = (transport.config(), Outcome::Error(&overdue));
        let newest = self.flights.last().expect("an attempt is silent");
        if self.may_copy.is_none() {
            self.may_copy =
                Some(classify(transport, &self.attempt(config, newest, outcome)).is_transient());
            // That counts against a member, but must not open a circuit: the host may only be slow.
            newest.leg.report_to_member(&newest.leg.silent_since(newest.sent), now);
        }
        if self.may_copy != Some(true)
            || self.may_retry(false, body).is_err()
            || !body.can_overlap()
        {
            self.route.drop_plan();
            return Err(Time::NEVER);
        }
        self.previous = newest.number;
        self.route.plan_copy(config, &newest.leg);
        match self.ask(config, Duration::MAX, Some(waker), now).0 {
            Answer::Go(_) => {
                self.stopwatch.double();
                events::backing_off(
                    config,
                    &self.previous_attempt(config, outcome),
                    Duration::ZERO,
                );
                Ok(overdue)
            }
            Answer::Wait(until) => Err(until),
            Answer::Denied(_) => {
                self.route.drop_plan();
                Err(Time::NEVER)
            }
        }
    }
}
