//! A rate limit that a host has shown by its refusals, and the turns that keep to it.

use std::time::Duration;

use super::rules::{Ask, Crowd, FORGET_AFTER, Permit, Report};
use crate::{policy::Failure, time::Time};

/// The longest that `throttle` waits for a host with no deadline set. GitHub's window is an hour.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(65 * 60);
/// After this long with no refusal, the limit is further off than it was.
const CALM: Duration = Duration::from_secs(20);
/// Up to this many retries simply go when their own delay is over.
const SMALL_CROWD: u32 = 20;
/// A host that refuses a share of all requests would slow retries to a trickle, though they are a
/// small part of its traffic. So what it accepts earns two kinds of spare turn: a rare one for a
/// call that has been refused only once, and a commoner one for a call that would otherwise be lost.
const ACCEPTED_PER_SPARE: usize = 8;
const ACCEPTED_PER_REPRIEVE: usize = 3;
/// The delay that a limit is taken to mean when it names none.
pub(super) const USUAL_DELAY: Duration = Duration::from_secs(1);
/// Such a limit may count by the minute, so the throttle outwaits it for this long.
const LONGEST_WINDOW: Duration = Duration::from_secs(61);
/// How much the rate grows in a second, before and after the first paced refusal.
const FAST_GROWTH: f64 = 1.5;
const SLOW_GROWTH: f64 = 1.02;
/// What a refusal leaves of the rate, at least and at most.
const CUT: (f64, f64) = (0.5, 0.9);
const MAX_RATE: f64 = 1e6;
/// Timers fire late, so turns that were missed by this much can still be taken.
const CATCH_UP: Duration = Duration::from_millis(5);

pub(super) struct Limit {
    /// Attempts a second.
    rate: f64,
    /// The longest delay that the host has named.
    delay: Duration,
    /// How long the latest refusal took.
    round_trip: Duration,
    first_met: Time,
    last_met: Time,
    /// When the latest refusal's delay is over, and there has been time to hear of any other.
    clear_at: Time,
    last_cut: Option<Time>,
    /// How many paced attempts have been accepted, and refused, since the last cut.
    since_cut: (u32, u32),
    cuts_in_a_row: u32,
    /// No refusal has yet shown where the limit lies.
    searching: bool,
    /// Only 503s have shown it.
    pub(super) inferred: bool,
    first_turn_since_cut: Option<Time>,
    last_turn: Time,
    pub(super) paused_until: Time,
    spares: Spares<ACCEPTED_PER_SPARE>,
    reprieves: Spares<ACCEPTED_PER_REPRIEVE>,
    /// When the throttle's attempts began to be refused with no delay named, if none has been
    /// accepted since.
    closed_since: Option<Time>,
    /// It has stayed closed for longer than any window, so its refusals are something else.
    waited_in_vain: bool,
    /// Too many calls are retrying for them to simply go.
    crowded: bool,
}

impl Limit {
    /// The limit that a first refusal shows. Only a throttle pauses for it.
    pub(super) fn new(report: &Report, delay: Duration, now: Time) -> Self {
        let mut limit = Self {
            rate: 1.0,
            delay: USUAL_DELAY,
            round_trip: Duration::ZERO,
            first_met: now,
            last_met: now,
            clear_at: now,
            last_cut: None,
            since_cut: (0, 0),
            cuts_in_a_row: 0,
            searching: true,
            inferred: true,
            first_turn_since_cut: None,
            last_turn: Time::LONG_AGO,
            paused_until: if report.throttle { now + delay } else { Time::LONG_AGO },
            spares: Spares(0),
            reprieves: Spares(0),
            closed_since: None,
            waited_in_vain: false,
            crowded: false,
        };
        limit.met(report, delay, now);
        limit
    }

    /// Until the first cut, the rate is what the host has `accepted` around its first refusal, over
    /// the delay that it named.
    pub(super) fn guess(&mut self, accepted: u32, since: Time, now: Time) {
        if self.last_cut.is_none() && now < self.first_met + self.delay {
            let span = (self.first_met - since).saturating_add(self.delay);
            self.rate = self.rate.max(f64::from(accepted) / span.as_secs_f64());
        }
    }

    /// Gives leave for one attempt, or says when its turn is.
    pub(super) fn admit(&mut self, ask: &Ask, crowd: Crowd, now: Time) -> Result<Permit, Time> {
        let refused_again = ask.attempts > 1 && crowd.calls > ask.passes;
        self.crowded &= crowd.calls > 1;
        self.crowded |= ask.throttle || crowd.calls > SMALL_CROWD || refused_again;
        if !self.crowded || takes_spares(ask) && self.spares.take() {
            return Ok(Permit::Free);
        }
        self.take_turn(ask, crowd.waiting > 0, now).map(|()| Permit::Turn)
    }

    pub(super) fn take_reprieve(&mut self) -> bool {
        self.reprieves.take()
    }

    /// Hears of an accepted attempt. Says whether it shows that the waiting calls can get through.
    pub(super) fn accepted(&mut self, permit: Permit, crowd: Crowd) -> bool {
        self.spares.earn(0);
        self.reprieves.earn(crowd.waiting);
        let counts = permit == Permit::Turn || !self.crowded;
        if counts {
            self.closed_since = None;
            (self.cuts_in_a_row, self.since_cut.0) = (0, self.since_cut.0.saturating_add(1));
        }
        counts
    }

    /// Hears of a further refusal. Says whether the waiting calls should outwait its `delay`.
    pub(super) fn refused(
        &mut self,
        report: &Report,
        permit: Permit,
        delay: Duration,
        now: Time,
    ) -> bool {
        self.met(report, delay, now);
        if permit != Permit::Turn {
            return false;
        }
        self.since_cut.1 = self.since_cut.1.saturating_add(1);
        // Attempts that were sent before a cut do not cut again.
        if self.last_cut.is_some_and(|cut| report.sent < cut) {
            return false;
        }
        self.cut(report.sent, now);
        if let Some(since) = self.closed_for_a_window(now) {
            self.paused_until = (now + (now - since) / 2).min(self.window_ends());
        }
        // A pause for a single refusal would waste most of a limit that has a small burst.
        if self.cuts_in_a_row >= 2 {
            self.paused_until = self.paused_until.max(now + delay);
        }
        self.cuts_in_a_row <= 2
    }

    pub(super) fn is_stale(&self, now: Time) -> bool {
        now > self.last_met + self.delay + FORGET_AFTER
    }

    /// The waiting calls have reason to hope until then.
    pub(super) fn window_ends(&self) -> Time {
        self.closed_since.map_or(Time::LONG_AGO, |since| since + LONGEST_WINDOW)
    }

    /// Since when the host has been closed, if that is too long for a bucket and not for a window.
    fn closed_for_a_window(&self, now: Time) -> Option<Time> {
        self.closed_since
            .filter(|&since| now >= since + USUAL_DELAY * 2 && now < self.window_ends())
    }

    fn met(&mut self, report: &Report, delay: Duration, now: Time) {
        let unexplained =
            report.throttle && report.delay.is_none() && report.failure == Some(Failure::Limit);
        self.waited_in_vain |= self.closed_since.is_some() && now >= self.window_ends();
        self.closed_since =
            self.closed_since.or(Some(now)).filter(|_| unexplained && !self.waited_in_vain);
        (self.last_met, self.delay) = (now, self.delay.max(delay.min(LONGEST_WAIT)));
        self.inferred &= report.failure == Some(Failure::Overload);
        self.round_trip = now - report.sent;
        self.clear_at = now + delay + self.round_trip.saturating_mul(2);
    }

    pub(super) fn interval(&self) -> Duration {
        // One attempt for each named delay is always slow enough.
        Duration::try_from_secs_f64(1.0 / self.rate).unwrap_or(self.delay).min(self.delay)
    }

    /// How much the rate grows in a second. It must not run ahead of the news of its effect.
    fn growth(&self, fast: bool) -> f64 {
        let growth = if fast || self.searching { FAST_GROWTH } else { SLOW_GROWTH };
        growth.powf(1.0 / self.round_trip.as_secs_f64().max(1.0))
    }

    /// Takes the next turn, or says when it is.
    fn take_turn(&mut self, ask: &Ask, others_wait: bool, now: Time) -> Result<(), Time> {
        let interval = self.interval();
        let due = (self.last_turn + interval).max(self.paused_until);
        // A last retry must not be refused. It leaves room for first attempts that do not queue.
        let room = if ask.throttle { Duration::ZERO } else { interval };
        let window_ends = self.closed_for_a_window(now).map(|_| self.window_ends());
        let clear_at = window_ends.filter(|&at| at < ask.deadline).unwrap_or(self.clear_at);
        let due = if ask.is_last { (due + room).max(clear_at) } else { due };
        if now < due {
            return Err(due);
        }
        self.last_turn = if now - due < CATCH_UP { due } else { now };
        self.first_turn_since_cut.get_or_insert(now);
        if others_wait {
            // Retries get only what first attempts leave, which is all of it once none is refused.
            let alone = !ask.throttle && now > self.clear_at + USUAL_DELAY;
            let (growth, seconds) =
                (self.growth(alone || now > self.clear_at + CALM), interval.as_secs_f64());
            self.rate = (growth.powf(seconds.min(1.0)) / seconds).min(MAX_RATE);
        }
        Ok(())
    }

    /// Slows down after the refusal of a paced attempt that went out at `sent`.
    fn cut(&mut self, sent: Time, now: Time) {
        // Growth since then was a mistake. A few imagined successes keep a short run from counting
        // for much.
        let then = self.growth(false).powf(-(now - sent).as_secs_f64());
        let (accepted, refused) = std::mem::take(&mut self.since_cut);
        let share = 1.0 - f64::from(refused) / (f64::from(accepted) + f64::from(refused) + 10.0);
        self.rate *= (then * share.min(CUT.1)).max(CUT.0);
        self.last_cut = Some(now);
        // An earlier turn that has not been refused by now was accepted, however slow its answer.
        if self.first_turn_since_cut.take().is_some_and(|first| sent > first + self.round_trip) {
            self.cuts_in_a_row = 0;
        }
        self.cuts_in_a_row = self.cuts_in_a_row.saturating_add(1);
        // Refusals that no cut stops are an outage, and say nothing of the limit.
        self.searching = self.cuts_in_a_row >= 3;
    }

    /// The least time in which `calls` can leave, if the rate only ever grows.
    pub(super) fn time_for(&self, calls: usize) -> Duration {
        let growth = self.growth(false).ln();
        let seconds = (calls as f64 * self.interval().as_secs_f64() * growth).ln_1p() / growth;
        Duration::try_from_secs_f64(seconds).unwrap_or_default()
    }
}

pub(super) fn takes_spares(ask: &Ask) -> bool {
    ask.refusals == 1 && !ask.throttle
}

/// Turns outside the pace, each earned by `PRICE` accepted attempts.
struct Spares<const PRICE: usize>(usize);

impl<const PRICE: usize> Spares<PRICE> {
    /// Enough is saved for a small crowd, and for the calls that are `waiting` to use it.
    fn earn(&mut self, waiting: usize) {
        self.0 = (self.0 + 1).min((SMALL_CROWD as usize + waiting) * PRICE);
    }

    fn take(&mut self) -> bool {
        self.0.checked_sub(PRICE).map(|left| self.0 = left).is_some()
    }
}
