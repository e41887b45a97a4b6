//! The controller for a rate limit without `throttle()`. It holds back only retries after a refusal.
//!
//! A few simply go when their own delay is over. A crowd would all be refused again, so it takes
//! turns. Each refusal uses up a retry, so a call's last one waits for a good moment.

use std::time::Duration;

use super::{
    gate::{Answer, Controller, Crowd, Hold, Line},
    key::Path,
    pace::{Pace, USUAL_DELAY, delay_of},
    paths::Paths,
    patience::{Patience, Willing},
    report::{Change, Report},
    tokens::Tokens,
};
use crate::time::{LATE, Time};

/// Up to this many retries are no crowd.
const SMALL_CROWD: u32 = 20;
/// A host that refuses a share of all requests would slow retries to a trickle, though they are a
/// small part of its traffic. So what it accepts pays for two kinds of extra turn: a spare for a
/// call that has been refused only once, and a reprieve for one that would otherwise be lost.
const SPARE: i64 = 8;
const REPRIEVE: i64 = 3;

pub(crate) struct RetryNeed {
    /// How many attempts the call has made, and how many of them were refused.
    pub(crate) attempts: u32,
    pub(crate) refusals: u32,
    /// The attempt would be the last of several retries.
    pub(crate) is_last: bool,
    pub(crate) passes: u32,
    pub(crate) deadline: Time,
    pub(crate) willing: Willing,
}

#[derive(Default)]
pub(crate) struct RetryPace {
    pub(super) pace: Option<Pace>,
    paths: Paths,
    patience: Patience,
    spares: Tokens<0, SPARE>,
    reprieves: Tokens<0, REPRIEVE>,
    is_crowded: bool,
    /// When the host last served a call of the kind that waits, or has said that it will.
    last_served: Time,
}

impl RetryPace {
    /// When a call to `path` may expect to be accepted.
    pub(crate) fn free_at(&self, path: Path) -> Time {
        self.pace
            .as_ref()
            .filter(|_| self.paths.covers(path))
            .map_or(Time::LONG_AGO, Pace::avoid_until)
    }

    /// Hears of a success or a refusal. `was_paced` is the attempt's permit.
    pub(crate) fn hear(
        &mut self,
        report: &Report,
        was_paced: Option<bool>,
        crowd: Crowd,
        now: Time,
    ) -> Option<Change> {
        let was_paced = was_paced == Some(true);
        if report.failure.is_some() {
            return self.refused(report, was_paced, now);
        }
        if crowd.waiting == 0 && now > self.forget_at() {
            *self = Self::default();
        }
        let pace = self.pace.as_mut().filter(|_| self.paths.covers(report.path))?;
        let shows_room = was_paced || !self.is_crowded;
        pace.accepted(report.sent, shows_room, now);
        self.spares.earn(1, 0);
        self.reprieves.earn(1, crowd.waiting);
        if shows_room {
            self.last_served = self.last_served.max(now);
            self.patience.served(crowd.waiting, now);
        }
        None
    }

    fn refused(&mut self, refusal: &Report, was_paced: bool, now: Time) -> Option<Change> {
        self.paths.add(refusal.path);
        // The waiting calls outwait the first delays, but not those of a host that stays closed.
        let is_early =
            |pace: &mut Pace| pace.refused(refusal, was_paced, now) && pace.slowdowns_in_a_row <= 2;
        if self.pace.as_mut().is_none_or(is_early) {
            self.last_served = self.last_served.max(now + delay_of(refusal));
        }
        self.pace.is_none().then(|| {
            self.pace = Some(Pace::new(refusal, (0, refusal.sent), now));
            Change::Limited
        })
    }

    /// Gives the first call of a lane its permit, or says when its turn is.
    fn admit(&mut self, need: &RetryNeed, crowd: Crowd, now: Time) -> Result<bool, Time> {
        let Some(pace) = &mut self.pace else { return Ok(false) };
        let refused_again = need.attempts > 1 && crowd.calls > need.passes;
        self.is_crowded &= crowd.calls > 1;
        self.is_crowded |= crowd.calls > SMALL_CROWD || refused_again;
        if !self.is_crowded || need.refusals == 1 && self.spares.take(SPARE, 0) {
            return Ok(false);
        }
        let due = match pace.next_turn() {
            // It leaves a turn free for first attempts, which do not queue.
            due if need.is_last => (due + pace.interval()).max(pace.clear_at),
            due => due,
        };
        if now < due {
            return Err(due);
        }
        // Retries get only what first attempts leave, which is all of it once none is refused.
        pace.take_turn(due, crowd.waiting, now > pace.clear_at + USUAL_DELAY, now);
        Ok(true)
    }
}

impl Controller for RetryPace {
    type Need = RetryNeed;
    /// Whether the attempt had a turn of the pace.
    type Permit = bool;

    fn ask(&mut self, need: &RetryNeed, line: &mut Line<'_>, now: Time) -> Answer<bool> {
        let mut until = Time::NEVER;
        // Last retries wait apart, and so do calls that may take a spare.
        if line.is_first((if need.refusals == 1 { 2 } else { need.is_last.into() }, 0)) {
            match self.admit(need, line.crowd, now) {
                Ok(was_paced) => return Ok(Some(was_paced)),
                Err(due) => until = due.min(now + LATE),
            }
        }
        let Some(pace) = &self.pace else { return Err(Hold::Wait(until)) };
        if pace.paused_until >= need.deadline {
            return Err(Hold::TooLate(pace.paused_until - now));
        }
        // Refusals come quickly, so an attempt that is still out has most likely been accepted.
        let slow_turn =
            Some(pace.interval()).filter(|&turn| turn > USUAL_DELAY).unwrap_or(Duration::ZERO);
        let answering = now - (self.last_served + slow_turn) < need.willing.patience
            || line.crowd.in_flight > 0;
        match self.patience.review(line, need.willing, answering, now) {
            Some(review) => Err(Hold::Wait(until.min(review))),
            None if self.reprieves.take(REPRIEVE, 0) => Ok(Some(false)),
            None => Err(Hold::OutOfPatience),
        }
    }

    fn forget_at(&self) -> Time {
        self.pace.as_ref().map_or(Time::LONG_AGO, Pace::forget_at)
    }
}
