//! The rate at which attempts are sent to a host that has refused some, and their turns.
//!
//! It starts as a guess, grows while calls wait, and slows down when a paced attempt is refused.

use std::time::Duration;

use super::{report::Report, table::FORGET_AFTER};
use crate::time::Time;

/// The delay that a refusal is taken to mean when it names none.
pub(super) const USUAL_DELAY: Duration = Duration::from_secs(1);
/// A host is asked again after a little more than a day, whatever it said.
pub(super) const LONGEST_PAUSE: Duration = Duration::from_secs(25 * 60 * 60);
/// How much the rate grows in a second: fast to find the limit, and slowly once it is near.
const FAST_GROWTH: f64 = 1.5;
const SLOW_GROWTH: f64 = 1.02;
/// After this long with no refusal, the limit is further off than it was.
const CALM: Duration = Duration::from_secs(20);
/// What a refusal leaves of the rate. Less would waste the limit, and more would meet it too often.
const SLOWDOWN: f64 = 0.85;
/// Timers fire late, so turns that were missed by this much can still be taken.
const CATCH_UP: Duration = Duration::from_millis(5);

pub(super) struct Pace {
    /// Attempts a second.
    rate: f64,
    /// The longest delay that the host has named.
    delay: Duration,
    /// How many attempts the host had accepted around its first refusal, and since when.
    accepted: (u32, Time),
    first_refusal: Time,
    last_refusal: Time,
    /// How long the latest refusal took.
    round_trip: Duration,
    /// When its delay is over, and there has been time to hear of any other.
    pub(super) clear_at: Time,
    last_slowdown: Time,
    pub(super) slowdowns_in_a_row: u32,
    /// No refusal has yet shown where the limit lies.
    searching: bool,
    first_turn_since_slowdown: Option<Time>,
    last_turn: Time,
    pub(super) paused_until: Time,
    /// The first of the refusals since which nothing has been accepted, and its delay.
    pub(super) closed: Option<(Time, Duration)>,
    /// The longest that the host has been closed before it accepted again.
    longest_closed: Duration,
}

pub(super) fn delay_of(refusal: &Report) -> Duration {
    refusal.delay.unwrap_or(USUAL_DELAY).min(LONGEST_PAUSE)
}

impl Pace {
    /// The pace after a first `refusal`, at a host that has `accepted` so many since some time.
    pub(super) fn new(refusal: &Report, accepted: (u32, Time), now: Time) -> Self {
        let mut pace = Self {
            rate: 1.0,
            delay: USUAL_DELAY,
            accepted,
            first_refusal: now,
            last_refusal: now,
            round_trip: Duration::ZERO,
            clear_at: now,
            last_slowdown: Time::LONG_AGO,
            slowdowns_in_a_row: 0,
            searching: true,
            first_turn_since_slowdown: None,
            last_turn: Time::LONG_AGO,
            paused_until: Time::LONG_AGO,
            closed: None,
            longest_closed: Duration::ZERO,
        };
        pace.refused(refusal, false, now);
        pace.guess(now);
        pace
    }

    /// Until the first slowdown, the rate is what the host has accepted around its first refusal,
    /// over that time and the delay that it named.
    fn guess(&mut self, now: Time) {
        if self.last_slowdown == Time::LONG_AGO && now < self.first_refusal + self.delay {
            let span = (self.first_refusal - self.accepted.1).saturating_add(self.delay);
            self.rate = self.rate.max(f64::from(self.accepted.0) / span.as_secs_f64());
        }
    }

    /// Hears of an accepted attempt. `shows_room` says that it competed with those that wait.
    pub(super) fn accepted(&mut self, sent: Time, shows_room: bool, now: Time) {
        self.accepted.0 = self.accepted.0.saturating_add(1);
        self.guess(now);
        if shows_room && self.closed.is_none_or(|(since, _)| sent >= since) {
            self.reopened(sent);
        }
    }

    fn reopened(&mut self, at: Time) {
        let closed_for = self.closed.take().map_or(Duration::ZERO, |(since, _)| at - since);
        (self.longest_closed, self.slowdowns_in_a_row) = (self.longest_closed.max(closed_for), 0);
    }

    /// When the limit surely has room, if nothing is sent until then. That is within `window`,
    /// unless the host has named a longer delay.
    pub(super) fn rested_at(&self, window: Duration) -> Time {
        self.last_turn
            + self.delay.max(self.longest_closed).saturating_mul(2).min(window).max(self.delay)
    }

    /// Hears of a refusal, which had a turn if it `was_paced`. Says whether it slowed the pace.
    pub(super) fn refused(&mut self, refusal: &Report, was_paced: bool, now: Time) -> bool {
        let delay = delay_of(refusal);
        (self.last_refusal, self.delay, self.round_trip) =
            (now, self.delay.max(delay), now - refusal.sent);
        self.clear_at = now + delay + self.round_trip.saturating_mul(2);
        // An attempt that was sent before the last slowdown says nothing about the new rate.
        let slows = was_paced && refusal.sent >= self.last_slowdown;
        if slows {
            self.slow_down(refusal.sent, delay, now);
        }
        self.closed.get_or_insert((now, delay));
        slows
    }

    fn slow_down(&mut self, sent: Time, delay: Duration, now: Time) {
        // What the rate has grown since the attempt was sent is taken back too.
        let grown = self.growth(false).powf(self.round_trip.as_secs_f64());
        self.rate = SLOWDOWN / grown / self.interval().as_secs_f64();
        self.last_slowdown = now;
        // An earlier turn that has not been refused by now was accepted, however slow its answer.
        if self.first_turn_since_slowdown.take().is_some_and(|first| sent > first + self.round_trip)
        {
            self.reopened(sent);
        }
        self.slowdowns_in_a_row = self.slowdowns_in_a_row.saturating_add(1);
        // A pause for a single refusal would waste most of a limit that has a small burst.
        if self.slowdowns_in_a_row >= 2 {
            self.paused_until = self.paused_until.max(now + delay);
        }
        // Refusals that no slowdown stops mean a closed window, and say nothing about the rate.
        self.searching = self.slowdowns_in_a_row >= 3;
    }

    pub(super) fn interval(&self) -> Duration {
        // One attempt for each named delay is always slow enough, and time counts in microseconds.
        let interval = Duration::try_from_secs_f64(1.0 / self.rate).unwrap_or(self.delay);
        interval.clamp(Duration::from_micros(1), self.delay)
    }

    /// Until when a member is avoided: for its delay, and for longer the longer it has been closed.
    pub(super) fn avoid_until(&self) -> Time {
        let avoid = |(since, _)| self.clear_at + (self.last_refusal - since).min(FORGET_AFTER);
        self.closed.map_or(Time::LONG_AGO, avoid).max(self.paused_until)
    }

    pub(super) fn next_turn(&self) -> Time {
        (self.last_turn + self.interval()).max(self.paused_until)
    }

    /// Takes the turn that was `due`. If calls are `waiting` the rate grows, and quickly if there
    /// `is_room` or has been no refusal for a while.
    pub(super) fn take_turn(&mut self, due: Time, waiting: usize, is_room: bool, now: Time) {
        self.last_turn = if now - due < CATCH_UP { due } else { now };
        self.first_turn_since_slowdown.get_or_insert(now);
        if waiting > 0 {
            let growth = self.growth(is_room || now > self.clear_at + CALM);
            let seconds = self.interval().as_secs_f64();
            self.rate = growth.powf(seconds.min(1.0)) / seconds;
        }
    }

    /// How much the rate grows in a second. If refusals take longer than that, so does the growth.
    fn growth(&self, fast: bool) -> f64 {
        let growth = if fast || self.searching { FAST_GROWTH } else { SLOW_GROWTH };
        growth.powf(1.0 / self.round_trip.as_secs_f64().max(1.0))
    }

    pub(super) fn forget_at(&self) -> Time {
        self.clear_at.max(self.paused_until).max(self.last_refusal + self.delay) + FORGET_AFTER
    }
}
