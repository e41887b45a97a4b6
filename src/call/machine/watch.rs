//! Step 3: timing the attempts in flight, and asking for a copy of a silent read.

use std::{
    task::{Context, Waker},
    time::Duration,
};

use super::Call;
use crate::{
    call::{
        leg::{Cause, Leg},
        limits::Client,
        opening::classify,
        stopwatch::Reading,
    },
    error::TimedOut,
    host::Hold,
    policy::{Outcome, Policy, safety::is_upgrade},
    replay::Replayer,
    time::Time,
};

/// What a look at the attempts in flight has found.
pub(crate) enum Watch {
    /// Nothing. Look again when woken, or at this time.
    Until(Time),
    /// The same, and a copy has leave to go.
    Copy(TimedOut, Time),
    /// These end them all.
    TimedOut(TimedOut),
    BodyFailed,
}

impl Call {
    pub(crate) fn response_moved(&mut self, index: usize, now: Time) {
        if self.opening.limits.exact_timeout().is_none() {
            self.stopwatch.response_moved(self.flights[index].sent, now);
        }
    }

    /// Looks at the attempts in flight. `is_idle` says that no further attempt is planned.
    pub(crate) fn watch<B>(
        &mut self,
        policy: &impl Policy,
        body: &Replayer<B>,
        is_idle: bool,
        cx: &Context<'_>,
        now: Time,
    ) -> Watch {
        let deadline = self.deadline();
        match self.flights.len() {
            0 => return Watch::Until(Time::NEVER),
            // The attempt that took the body's error has ended, and the others can only fail.
            _ if !is_idle && body.upload.has_failed() => return Watch::BodyFailed,
            _ if body.upload.failed_unnoticed(cx) => return Watch::BodyFailed,
            // A call in the queue for a copy is woken for its turn.
            _ if is_idle && self.next.cause == Cause::Copy => {}
            _ if now >= self.stopwatch.next_look.min(deadline) => {}
            _ => return Watch::Until(self.stopwatch.next_look.min(deadline)),
        }
        // Only now is it worth decoding the headers.
        let (head, mut limits) = (&self.opening.head, self.opening.limits);
        limits.is_read &= !is_upgrade(head.method(), head.headers());
        let slowness = match limits.client {
            Client::Operation { .. } => Duration::ZERO,
            _ => self.config.gates().slowness(self.flights[0].host, self.path, now),
        };
        let reading = self.stopwatch.read(&limits, deadline, body.upload.progress(), slowness, now);
        if limits.client == Client::Tower && !matches!(reading, Reading::InTime) {
            self.was_silent = true;
            let all = &self.config.connections;
            self.flights.iter_mut().for_each(|flight| flight.connection.went_silent(all));
        }
        let until = self.stopwatch.next_look.min(deadline);
        match reading {
            Reading::Over(timed_out) => Watch::TimedOut(timed_out),
            Reading::Overdue(silence) if self.restarts_operation(body, now) => {
                self.stopwatch.double();
                Watch::TimedOut(TimedOut::Operation(silence))
            }
            Reading::Overdue(silence) if is_idle && limits.is_copied() => {
                let overdue = TimedOut::Overdue(silence);
                match self.ask_to_copy(policy, body, Outcome::Error(&overdue), cx.waker(), now) {
                    Ok(()) => Watch::Copy(overdue, until),
                    Err(Hold::Wait(due)) => Watch::Until(until.min(due)),
                    Err(_) => self.drop_copy(until),
                }
            }
            _ if is_idle => self.drop_copy(until),
            _ => Watch::Until(until),
        }
    }

    fn drop_copy(&mut self, until: Time) -> Watch {
        self.next = Leg::default();
        Watch::Until(until)
    }

    /// Operations never overlap. One that is overdue is dropped, if its retry would have as much
    /// time as it has had.
    fn restarts_operation<B>(&self, body: &Replayer<B>, now: Time) -> bool {
        matches!(self.opening.limits.client, Client::Operation { .. })
            && self.opening.limits.attempt_timeout.is_none()
            && self.may_retry(false, body).is_ok()
            && self.deadline() - now >= now - self.flights[0].sent
    }

    /// Asks the policy and the host for a copy of the newest attempt, which is `overdue`.
    fn ask_to_copy<B>(
        &mut self,
        policy: &impl Policy,
        body: &Replayer<B>,
        overdue: Outcome<'_>,
        waker: &Waker,
        now: Time,
    ) -> Result<(), Hold> {
        let may_retry = self.may_retry(false, body).is_ok() && body.can_overlap();
        let silent = self.flights.last_mut().expect("an attempt is silent");
        if silent.may_copy.is_none() {
            let attempt = silent.describe(self.opening.attempt(&self.config, overdue));
            silent.may_copy = Some(classify(&self.config, policy, &attempt).is_transient());
            // That counts against a member, but must not open a circuit: the host may only be slow.
            silent.tell_member(&self.config, &silent.silent(), now);
        }
        if silent.may_copy != Some(true) || !may_retry {
            return Err(Hold::Denied);
        }
        if self.next.cause != Cause::Copy {
            self.next = silent.copy();
            self.rejoin_group();
        }
        self.ask_gates(Duration::MAX, Some(waker), now).map_err(|(hold, _)| hold)?;
        self.stopwatch.double();
        if let Some(hook) = &self.config.hooks.on_retry {
            hook(&self.previous(overdue), Duration::ZERO);
        }
        Ok(())
    }
}
