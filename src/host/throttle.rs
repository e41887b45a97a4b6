//! The controller for a rate limit with `throttle()`. It holds back every attempt.
//!
//! An attempt needs a turn of the pace, and room in the quota if the host announces one. Both are
//! estimates, so they decide only when it is sent: a refused call comes back to the queue, and the
//! queue drops a call only on the host's own word.

use std::time::Duration;

use super::{
    gate::{Answer, Controller, Crowd, Hold, Line},
    key::Path,
    pace::{Pace, USUAL_DELAY, delay_of},
    paths::Paths,
    quota::Allowance,
    report::{Change, Report},
    silence::REMEMBER,
    table::FORGET_AFTER,
};
use crate::{policy::Failure, stats::WaitCause, time::Time};

/// The longest pause that a call with no deadline waits for. GitHub's window is an hour.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(65 * 60);
/// Windows that name no delay are taken to be no longer than this.
const LONGEST_WINDOW: Duration = Duration::from_secs(60);
/// A request that is refused this often while others are accepted will always be, as one is that
/// needs more tokens than the limit has. It may also have been unlucky, so for its last try the
/// others are held back until the limit has room.
const HOPELESS: u32 = 10;

pub(crate) struct ThrottleNeed {
    pub(crate) path: Path,
    /// It may be sent again after a refusal. Any other request is lost to one.
    pub(crate) repeatable: bool,
    pub(crate) is_last_try: bool,
    pub(crate) deadline: Time,
    /// When the call first waited or was refused, if it has.
    pub(crate) held_since: Option<Time>,
}

#[derive(Clone, Copy)]
pub(crate) enum Permit {
    /// The attempt's number among those that were let through, and whether it had a turn.
    Counted { serial: u64, was_paced: bool },
    /// It goes during a very long pause, to see whether that still holds.
    Trial,
}

#[derive(Default)]
pub(crate) struct Throttle {
    paths: Paths,
    pub(super) pace: Option<Pace>,
    quota: Option<Allowance>,
    sent: u64,
    /// When the host last accepted an attempt that its limit applies to.
    pub(crate) last_accepted: Time,
    /// About the longest that such an answer has lately taken.
    answer_time: Duration,
    last_news: Time,
    /// If only 503s have started the pace, until when the host is taken to be shedding load.
    shedding_until: Option<Time>,
    /// The calls that were held before this time have waited in vain.
    gave_up: Time,
}

/// One call's refusals.
#[derive(Default)]
pub(crate) struct Refusals {
    pub(crate) count: u32,
    /// When the throttle first held the call back, or it was first refused.
    pub(crate) held_since: Option<Time>,
    last: Time,
    /// How many of them came while the host was accepting other calls.
    among_accepted: u32,
}

impl Refusals {
    pub(crate) fn held(&mut self, now: Time) {
        self.held_since.get_or_insert(now);
    }

    /// Whether one more refusal ends the call.
    pub(crate) fn is_last_try(&self) -> bool {
        self.among_accepted + 1 >= HOPELESS
    }

    /// Whether two more do. If they are 503s, the host must be shedding load.
    pub(crate) fn are_many(&self) -> bool {
        self.among_accepted + 2 >= HOPELESS
    }

    /// Notes a failure. Says whether it is a refusal, and if so whether the call should go on.
    pub(crate) fn note(&mut self, report: &Report, last_accepted: Time, now: Time) -> Option<bool> {
        let since = std::mem::replace(&mut self.last, now).max(report.sent);
        let others_accepted = last_accepted + USUAL_DELAY > since;
        (report.is_refusal() || report.failure == Some(Failure::Overload) && others_accepted).then(
            || {
                self.held(now);
                let goes_on = !self.is_last_try();
                self.among_accepted += u32::from(others_accepted);
                goes_on
            },
        )
    }
}

impl Throttle {
    /// Until when the host has asked to be sent nothing.
    pub(super) fn paused_until(&self) -> Time {
        let spent = self.quota.as_ref().map_or(Time::LONG_AGO, Allowance::spent_until);
        self.pace.as_ref().map_or(spent, |pace| pace.paused_until.max(spent))
    }

    /// `tally` says how many attempts the host has accepted lately, and since when. `is_shedding`
    /// says that it turns so many away with a 503 that it must have a limit, as nginx does.
    pub(crate) fn hear(
        &mut self,
        report: &Report,
        permit: Option<Permit>,
        crowd: Crowd,
        (tally, is_shedding): ((u32, Time), bool),
        now: Time,
    ) -> Option<Change> {
        let (serial, was_paced) = match permit {
            Some(Permit::Counted { serial, was_paced }) => (Some(serial), was_paced),
            Some(Permit::Trial) if report.failure.is_none() => {
                self.start_afresh();
                (None, false)
            }
            _ => (None, false),
        };
        self.hear_quota(report, serial, now);
        let is_refusal = match report.failure {
            None => {
                self.accepted(report, was_paced, crowd.waiting, now);
                return None;
            }
            Some(Failure::Limit) => true,
            // Slowing down does not help a host that is just flaky, so most 503s must not count.
            Some(Failure::Overload) => {
                is_shedding || self.shedding_until.is_some_and(|until| now < until)
            }
            Some(Failure::Fault | Failure::Timeout) => return None,
        };
        self.last_news = now;
        if report.is_refusal() {
            self.shedding_until = None;
        } else if is_shedding && (self.pace.is_none() || self.shedding_until.is_some()) {
            self.shedding_until = Some(now + FORGET_AFTER / 2);
        }
        if is_refusal { self.refused(report, was_paced, crowd, tally, now) } else { None }
    }

    fn hear_quota(&mut self, report: &Report, serial: Option<u64>, now: Time) {
        let Some(new) = Allowance::of(report, serial, self.sent, now) else {
            // An attempt that got no response may not have counted.
            return self
                .quota
                .iter_mut()
                .filter(|_| !report.responded && serial.is_some())
                .for_each(Allowance::give_back);
        };
        if report.quota.is_some_and(|quota| quota.left == 0) {
            self.paths.add(report.path);
        }
        self.last_news = now;
        match &mut self.quota {
            Some(quota) => quota.hear(new, (serial, self.sent), report.sent),
            None => self.quota = Some(new),
        }
    }

    fn accepted(&mut self, report: &Report, was_paced: bool, waiting: usize, now: Time) {
        let is_over = |pace: &mut Pace| {
            self.shedding_until.is_some_and(|until| now >= until)
                || waiting == 0 && now > pace.forget_at()
        };
        if self.pace.take_if(is_over).is_some() {
            self.shedding_until = None;
            if self.paused_until() < now {
                self.paths = Paths::default();
            }
        }
        if self.pace.is_none() || was_paced || self.paths.covers(report.path) {
            self.last_accepted = now;
            self.answer_time = (now - report.sent).max(self.answer_time - self.answer_time / 16);
            self.pace.iter_mut().for_each(|pace| pace.accepted(report.sent, was_paced, now));
        }
    }

    fn refused(
        &mut self,
        refusal: &Report,
        was_paced: bool,
        crowd: Crowd,
        tally: (u32, Time),
        now: Time,
    ) -> Option<Change> {
        self.paths.add(refusal.path);
        let Some(pace) = &mut self.pace else {
            self.pace.insert(Pace::new(refusal, tally, now)).paused_until = now + delay_of(refusal);
            return Some(Change::Limited);
        };
        let slowed = pace.refused(refusal, was_paced, now);
        let (since, first_delay) = pace.closed?;
        let give_up_at = since + first_delay + LONGEST_WINDOW;
        // An attempt that is still out may have been accepted, and be slow to answer.
        if refusal.sent >= give_up_at + if crowd.in_flight > 0 { REMEMBER } else { Duration::ZERO }
        {
            self.start_afresh();
            self.gave_up = now;
        } else if slowed && refusal.delay.is_none() && pace.slowdowns_in_a_row >= 2 {
            pace.paused_until = pace.paused_until.max((now + (now - since) / 2).min(give_up_at));
        }
        None
    }

    /// The pace and the quota, as far as they apply to a call.
    fn limits_of(&mut self, need: &ThrottleNeed) -> (Option<&mut Pace>, Option<&mut Allowance>) {
        let is_limited = !need.repeatable || self.paths.covers(need.path);
        let quota = self.quota.as_mut().filter(|quota| {
            !need.repeatable
                || quota.path == need.path
                || is_limited && self.paths.covers(quota.path)
        });
        (self.pace.as_mut().filter(|_| is_limited), quota)
    }

    /// When a call that comes after those `waiting` may expect to be accepted.
    pub(crate) fn free_at(&mut self, need: &ThrottleNeed, waiting: usize, now: Time) -> Time {
        let (pace, quota) = self.limits_of(need);
        let turn = |pace: &mut Pace| {
            pace.avoid_until().max(pace.next_turn())
                + pace.interval().saturating_mul(waiting as u32)
        };
        pace.map(turn)
            .max(quota.map(|quota| quota.room_at(need.repeatable, now)))
            .unwrap_or_default()
    }

    fn start_afresh(&mut self) {
        *self = Self { sent: self.sent, last_news: self.last_news, ..Self::default() };
    }
}

impl Controller for Throttle {
    type Need = ThrottleNeed;
    type Permit = Permit;

    fn ask(&mut self, need: &ThrottleNeed, line: &mut Line<'_>, now: Time) -> Answer<Permit> {
        if need.held_since.is_some_and(|since| since <= self.gave_up) {
            return Err(Hold::Denied);
        }
        let since_news = now - self.last_news;
        let (answer_time, (pace, mut quota)) = (self.answer_time, self.limits_of(need));
        if pace.is_none() && quota.is_none() {
            return Ok(None);
        }

        let spent_until = quota.as_ref().map_or(Time::LONG_AGO, |quota| quota.spent_until());
        let pause =
            pace.as_ref().map_or(spent_until, |pace| pace.paused_until.max(spent_until)) - now;
        if pause > LONGEST_WAIT && since_news >= FORGET_AFTER {
            self.last_news = now;
            return Ok(Some(Permit::Trial));
        }
        if now + pause >= need.deadline || pause > LONGEST_WAIT && need.deadline == Time::NEVER {
            return Err(Hold::TooLate(pause));
        }

        // A call whose answer may come too late lets the others go first. Otherwise a queue that
        // is longer than their deadlines would give every turn to a call that is about to end.
        let is_short_of_time = now + answer_time.saturating_mul(2) >= need.deadline;
        if !line.is_first((0, if need.is_last_try { 0 } else { 1 + u32::from(is_short_of_time) })) {
            return Err(Hold::Wait(Time::NEVER));
        }
        let room_at =
            quota.as_mut().map_or(Time::LONG_AGO, |quota| quota.room_at(need.repeatable, now));
        let turn = pace.as_ref().map_or(Time::LONG_AGO, |pace| match need.is_last_try {
            true => pace.next_turn().max(pace.rested_at(LONGEST_WINDOW)),
            false => pace.next_turn(),
        });
        if now < turn.max(room_at) {
            return Err(Hold::Wait(turn.max(room_at)));
        }
        let was_paced =
            pace.map(|pace| pace.take_turn(turn, line.crowd.waiting, false, now)).is_some();
        quota.into_iter().for_each(Allowance::take);
        self.sent += 1;
        Ok(Some(Permit::Counted { serial: self.sent, was_paced }))
    }

    fn cause(&self, _: &ThrottleNeed) -> WaitCause {
        WaitCause::Throttle
    }

    fn give_back(&mut self, _: Permit) {
        self.quota.iter_mut().for_each(Allowance::give_back);
    }

    fn forget_at(&self) -> Time {
        let paced = self.pace.as_ref().map_or(Time::LONG_AGO, Pace::forget_at);
        let announced = self.quota.as_ref().map_or(Time::LONG_AGO, Allowance::full_at);
        paced.max(self.last_news.max(announced) + FORGET_AFTER)
    }
}
