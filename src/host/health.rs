//! The controller for a host that fails: passes, tokens, probes and the breaker.
//!
//! A few retries at a time go on *passes*. Any other pays tokens, which successes earn, and gets them
//! back if it succeeds. With none left, an occasional retry goes as a *probe*.

use std::time::Duration;

use super::{
    breaker::{Breaker, FAILURES},
    gate::{Answer, Controller, Crowd, Hold, Line},
    key::Path,
    patience::{Patience, QUIET, Willing},
    report::{Change, Report},
    stall::Stall,
    table::FORGET_AFTER,
    tokens::Tokens,
};
use crate::{
    policy::Failure,
    stats::WaitCause,
    time::{LATE, Time},
};

/// After this many successes in a row, each pays for a whole retry.
pub(super) const PLAINLY_WELL: u32 = 20;
/// For each this many waiting calls, one more retry of a timeout may go on credit. A client with so
/// many is not one of a large fleet.
const CALLS_PER_LOAN: usize = 30;

pub(crate) struct HealthNeed {
    pub(crate) path: Path,
    /// How the attempt before it failed. `None` is a first attempt or a copy.
    pub(crate) failure: Option<Failure>,
    /// How many attempts the call has made, and how many retries it may make.
    pub(crate) attempts: u32,
    pub(crate) retries: u32,
    /// `None` with no budget.
    pub(crate) passes: Option<u32>,
    pub(crate) breaker: bool,
    pub(crate) willing: Willing,
}

/// Each lane has its own tokens.
#[derive(Clone, Copy, PartialEq)]
enum Lane {
    /// First attempts that waited for a circuit to close, and must not all arrive at once.
    Release,
    Failure,
    /// The host may still be working on an attempt that timed out, so these are far scarcer.
    Timeout,
}

/// What an attempt's lane was paid. A probe pays nothing.
#[derive(Clone, Copy)]
pub(crate) struct Permit(Option<(Lane, i64)>);

/// The lane and the cost of an attempt that follows `failure`.
fn terms(failure: Option<Failure>) -> (Lane, i64) {
    match failure {
        None | Some(Failure::Limit) => (Lane::Release, 10),
        Some(Failure::Fault) => (Lane::Failure, 2),
        Some(Failure::Overload) => (Lane::Failure, 5),
        Some(Failure::Timeout) => (Lane::Timeout, 2),
    }
}

#[derive(Default)]
pub(crate) struct Health {
    releases: Tokens<100, 10>,
    failures: Tokens<40, 5>,
    timeouts: Tokens<2, 2>,
    pub(super) breaker: Breaker,
    patience: Patience,
    successes_in_a_row: u32,
    /// The latest failure was a response, such as a 504, and not a silence.
    responds: bool,
    last_success: Time,
    /// A host that is still failing will have failed again by then.
    next_failure_due: Time,
    /// The latest outcome, once there has been a failure.
    last_news: Time,
    stall: Option<Box<Stall>>,
}

impl Health {
    fn failed_lately(&self) -> bool {
        self.last_news != Time::LONG_AGO && self.successes_in_a_row < PLAINLY_WELL
    }

    /// Whether 503s have used up the tokens of a host that is also answering.
    pub(crate) fn is_shedding(&self) -> bool {
        !self.failures.has(terms(Some(Failure::Overload)).1)
            && self.breaker.failures_in_a_row < FAILURES
    }

    pub(crate) fn hear(
        &mut self,
        report: &Report,
        permit: Option<Permit>,
        crowd: Crowd,
        now: Time,
    ) -> Option<Change> {
        let took = now - report.sent;
        let Some(failure) = report.failure else {
            return self.succeeded(permit.and_then(|permit| permit.0), took, crowd.waiting, now);
        };
        if failure == Failure::Timeout && self.breaker.failures_in_a_row >= FAILURES {
            self.stall = Some(Box::new(Stall::new(now, took)));
        }
        (self.successes_in_a_row, self.last_news, self.responds) = (0, now, report.responded);
        self.next_failure_due =
            self.next_failure_due.max(now + QUIET.max(took.saturating_add(took / 2)));
        self.breaker.failed(report.path, false, now)
    }

    fn succeeded(
        &mut self,
        paid: Option<(Lane, i64)>,
        took: Duration,
        waiting: usize,
        now: Time,
    ) -> Option<Change> {
        if self.last_news != Time::LONG_AGO {
            self.last_news = now;
        }
        self.last_success = now;
        self.patience.served(waiting, now);
        // An answer that outlasts the timeout shows that the timeouts were another caller's.
        self.stall.take_if(|stall| took > stall.timeout);
        if let Some(stall) = self.stall.as_mut()
            && stall.shows_a_queue(took, waiting, now)
        {
            // The host may always be this slow, so the calls that wait must still get through.
            if stall.trickles() {
                self.failures.earn(i64::from(!self.failures.is_full()), 0);
                self.timeouts.earn(i64::from(!self.timeouts.is_full()), 0);
            }
            self.releases.earn(i64::from(!self.releases.is_full()), 0);
            return self.breaker.succeeded();
        }
        let refund = |lane| paid.filter(|paid| paid.0 == lane).map(|(_, tokens)| tokens);
        let plainly_well = self.successes_in_a_row >= PLAINLY_WELL;
        let has_room = self.stall.as_ref().is_none_or(|stall| stall.has_room(took, now));
        let reward = |failure, in_full| if in_full { terms(Some(failure)).1 } else { 1 };
        let for_timeouts =
            reward(Failure::Timeout, has_room && (plainly_well || refund(Lane::Timeout).is_some()));
        self.releases.earn(1 + refund(Lane::Release).unwrap_or(0), waiting);
        self.failures.earn(
            reward(Failure::Overload, plainly_well) + refund(Lane::Failure).unwrap_or(0),
            waiting,
        );
        self.timeouts.earn(for_timeouts + refund(Lane::Timeout).unwrap_or(0), waiting);
        self.successes_in_a_row = self.successes_in_a_row.saturating_add(1);
        self.breaker.succeeded()
    }

    /// Since when an open circuit has been holding back calls like this one.
    fn circuit_opened(&self, need: &HealthNeed) -> Option<Time> {
        self.breaker.opened.filter(|_| need.breaker && self.breaker.paths.covers(need.path))
    }

    fn needs_no_token(&self, need: &HealthNeed, crowd: Crowd, now: Time) -> bool {
        let is_slow = self.breaker.failures_in_a_row > need.retries
            || self.stall.as_ref().is_some_and(|stall| stall.is_recent(now));
        match (need.failure, need.passes) {
            (None | Some(Failure::Limit), _) => false,
            (_, None) => true,
            _ if self.last_news == Time::LONG_AGO => true,
            // Each client of a fleet is a lone caller, and their passes would keep a slow host down.
            (Some(Failure::Timeout), _) if is_slow => false,
            // The retries that are out have not failed, so the host is at work on them.
            (Some(Failure::Fault), _) if crowd.in_flight > 0 && now >= self.next_failure_due => {
                true
            }
            (_, Some(passes)) => crowd.calls <= passes,
        }
    }

    /// Gives the first call of a lane its permit, or says when it may have one.
    fn admit(&mut self, need: &HealthNeed, crowd: Crowd, now: Time) -> Result<Permit, Time> {
        if self.circuit_opened(need).is_some() {
            return self.breaker.trial(now).map(|()| Permit(None));
        }
        if self.needs_no_token(need, crowd, now) {
            return Ok(Permit(None));
        }
        let (lane, cost) = terms(need.failure);
        let loan = if self.responds { crowd.waiting / CALLS_PER_LOAN } else { 0 };
        let has_paid = match lane {
            Lane::Release => self.releases.take(cost, 0),
            Lane::Failure => self.failures.take(cost, 0),
            Lane::Timeout => self.timeouts.take(cost, loan),
        };
        let (every, last_news) = (Duration::from_millis, self.last_news);
        match lane {
            _ if has_paid => return Ok(Permit(Some((lane, cost)))),
            Lane::Release => self.releases.probe(every(1000), last_news, now)?,
            _ if need.passes == Some(0) => return Err(Time::NEVER),
            Lane::Failure => self.failures.probe(every(100), last_news, now)?,
            Lane::Timeout => self.timeouts.probe(every(30_000), last_news, now)?,
        }
        Ok(Permit(Some((lane, 0))))
    }
}

impl Controller for Health {
    type Need = HealthNeed;
    type Permit = Permit;

    fn ask(&mut self, need: &HealthNeed, line: &mut Line<'_>, now: Time) -> Answer<Permit> {
        let (lane, opened) = (terms(need.failure).0, self.circuit_opened(need));
        if lane == Lane::Release && line.is_new && opened.is_none() {
            return Ok(None);
        }
        let mut until = Time::NEVER;
        // First retries go first, so that a route that always fails cannot starve the others.
        if line.is_first((lane as u8, need.attempts)) {
            match self.admit(need, line.crowd, now) {
                Ok(permit) => return Ok(Some(permit)),
                // Passes also come free with no news, as other calls leave.
                Err(due) => until = due.min(now + LATE),
            }
        }
        if opened.is_some_and(|opened| now >= opened + need.willing.patience) {
            return Err(Hold::Denied);
        }
        // A slow host is given the time to answer the attempts that are on their way.
        let answering = now - self.last_success < need.willing.patience
            || line.crowd.in_flight > 0 && now - self.last_news >= QUIET;
        let review = self.patience.review(line, need.willing, answering, now);
        Err(review.map_or(Hold::OutOfPatience, |review| Hold::Wait(until.min(review))))
    }

    fn cause(&self, need: &HealthNeed) -> WaitCause {
        let is_rationed = need.failure.is_some() && self.circuit_opened(need).is_none();
        if is_rationed { WaitCause::Budget } else { WaitCause::Breaker }
    }

    fn give_back(&mut self, Permit(paid): Permit) {
        match paid {
            Some((Lane::Release, tokens)) => self.releases.give_back(tokens),
            Some((Lane::Failure, tokens)) => self.failures.give_back(tokens),
            Some((Lane::Timeout, tokens)) => self.timeouts.give_back(tokens),
            None => {}
        }
    }

    fn forget_at(&self) -> Time {
        let is_full = self.releases.is_full() && self.failures.is_full() && self.timeouts.is_full();
        if is_full && !self.failed_lately() {
            Time::LONG_AGO
        } else {
            self.last_news + FORGET_AFTER
        }
    }
}
