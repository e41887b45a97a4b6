//! The rules for a host that limits its rate: a learned pace, pauses and the announced quota.

use std::time::Duration;

use super::{
    quota::Allowance,
    rules::{Ask, Change, Crowd, FORGET_AFTER, Permit, Refusal, Report, Rules},
};
use crate::{
    policy::{Failure, hints::Quota},
    time::Time,
};

/// The longest that `throttle` waits for a host with no deadline set. GitHub's window is an hour.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(65 * 60);
/// A host is asked again after a little more than a day, whatever it said.
const LONGEST_PAUSE: Duration = Duration::from_secs(25 * 60 * 60);
/// For this long after a host is seen to shed load, its 503s count as refusals. nginx limits a rate
/// that way. They cannot always count, since slowing down does not help a host that is just flaky.
const SHEDDING: Duration = Duration::from_secs(30);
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
const USUAL_DELAY: Duration = Duration::from_secs(1);
/// How much the rate grows in a second, before and after the first paced refusal.
const FAST_GROWTH: f64 = 1.5;
const SLOW_GROWTH: f64 = 1.02;
/// What a refusal leaves of the rate, at least and at most.
const CUT: (f64, f64) = (0.5, 0.9);
const MAX_RATE: f64 = 1e6;
/// Timers fire late, so turns that were missed by this much can still be taken.
const CATCH_UP: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(crate) struct Pace {
    /// Set while the limit is being met.
    limit: Option<Limit>,
    quota: Allowance,
    /// How many attempts the host has accepted since `counting_since`, for the first guess.
    accepted: u32,
    counting_since: Option<Time>,
    last_served: Time,
    last_news: Time,
    shedding_until: Time,
}

struct Limit {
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
    inferred: bool,
    first_turn_since_cut: Option<Time>,
    last_turn: Time,
    paused_until: Time,
    spares: Spares<ACCEPTED_PER_SPARE>,
    reprieves: Spares<ACCEPTED_PER_REPRIEVE>,
    /// Too many calls are retrying for them to simply go.
    crowded: bool,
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

impl Limit {
    fn interval(&self) -> Duration {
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
        let due = if ask.is_last { (due + room).max(self.clear_at) } else { due };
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
    fn time_for(&self, calls: usize) -> Duration {
        let growth = self.growth(false).ln();
        let seconds = (calls as f64 * self.interval().as_secs_f64() * growth).ln_1p() / growth;
        Duration::try_from_secs_f64(seconds).unwrap_or_default()
    }
}

impl Pace {
    /// The attempts a second that the host is being sent, while it limits them.
    pub(super) fn rate(&self) -> Option<f64> {
        Some(1.0 / self.limit.as_ref()?.interval().as_secs_f64())
    }

    /// Until when nothing is sent.
    pub(super) fn paused_until(&self) -> Time {
        let paused = self.limit.as_ref().map_or(Time::LongAgo, |limit| limit.paused_until);
        paused.max(self.quota.used_up_until())
    }

    fn accepted(&mut self, paced: bool, waiting: usize, now: Time) {
        let Some(limit) = &mut self.limit else {
            (self.accepted, self.last_served) = (self.accepted.saturating_add(1), now);
            return;
        };
        limit.spares.earn(0);
        limit.reprieves.earn(waiting);
        if paced || !limit.crowded {
            (self.last_served, limit.cuts_in_a_row) = (self.last_served.max(now), 0);
            limit.since_cut.0 = limit.since_cut.0.saturating_add(1);
        }
        if limit.last_cut.is_none() && now < limit.first_met + limit.delay {
            self.accepted = self.accepted.saturating_add(1);
            self.guess();
        }
    }

    /// What the host accepted around its first refusal, over the delay that it named.
    fn guess(&mut self) {
        let (Some(limit), Some(since)) = (&mut self.limit, self.counting_since) else { return };
        let span = (limit.first_met - since).saturating_add(limit.delay);
        limit.rate = limit.rate.max(f64::from(self.accepted) / span.as_secs_f64());
    }

    fn refused(&mut self, report: &Report, paced: bool, now: Time) -> Option<Change> {
        let delay = report.delay.unwrap_or(USUAL_DELAY).min(LONGEST_PAUSE);
        let is_news = self.limit.is_none();
        let limit = self.limit.get_or_insert(Limit {
            rate: 1.0,
            delay: USUAL_DELAY,
            round_trip: Duration::ZERO,
            first_met: now,
            last_met: now,
            last_cut: None,
            first_turn_since_cut: None,
            last_turn: Time::LongAgo,
            paused_until: Time::LongAgo,
            clear_at: now,
            since_cut: (0, 0),
            cuts_in_a_row: 0,
            searching: true,
            inferred: true,
            spares: Spares(0),
            reprieves: Spares(0),
            crowded: false,
        });
        (limit.last_met, limit.delay) = (now, limit.delay.max(delay.min(LONGEST_WAIT)));
        limit.inferred &= report.failure == Some(Failure::Overload);
        limit.round_trip = now - report.sent;
        limit.clear_at = now + delay + limit.round_trip.saturating_mul(2);
        if is_news {
            self.last_served = self.last_served.max(now + delay);
            if report.throttle {
                limit.paused_until = now + delay;
            }
            self.guess();
            return Some(Change::Limited);
        }
        if !paced {
            return None;
        }
        limit.since_cut.1 = limit.since_cut.1.saturating_add(1);
        // Attempts that were sent before a cut do not cut again.
        if limit.last_cut.is_some_and(|cut| report.sent < cut) {
            return None;
        }
        limit.cut(report.sent, now);
        // A pause for a single refusal would waste most of a limit that has a small burst.
        if limit.cuts_in_a_row >= 2 {
            limit.paused_until = limit.paused_until.max(now + delay);
        }
        if limit.cuts_in_a_row <= 2 {
            self.last_served = self.last_served.max(now + delay);
        }
        None
    }
}

fn takes_spares(ask: &Ask) -> bool {
    ask.refusals == 1 && !ask.throttle
}

impl Rules for Pace {
    /// First come, first served. Last retries wait apart for a better moment, and so do calls
    /// that may take a spare turn.
    fn rank(ask: &Ask) -> (usize, u32) {
        (if takes_spares(ask) { 2 } else { ask.is_last.into() }, 0)
    }

    fn admit(&mut self, ask: &Ask, crowd: Crowd, now: Time) -> Result<Permit, Time> {
        if ask.throttle {
            self.quota.admit(crowd.in_flight, now)?;
        }
        let mut paced = false;
        if let Some(limit) = &mut self.limit {
            let refused_again = ask.attempts > 1 && crowd.calls > ask.passes;
            limit.crowded &= crowd.calls > 1;
            limit.crowded |= ask.throttle || crowd.calls > SMALL_CROWD || refused_again;
            paced = limit.crowded && !(takes_spares(ask) && limit.spares.take());
            if paced {
                limit.take_turn(ask, crowd.waiting > 0, now)?;
            }
        }
        Ok(if paced { Permit::Turn } else { Permit::Free })
    }

    fn refuses(&self, ask: &Ask, ahead: usize, now: Time) -> Option<Refusal> {
        let pause = self.paused_until() - now;
        let queue = self.limit.as_ref().map_or(Duration::ZERO, |limit| limit.time_for(ahead));
        let too_late = match ask.deadline {
            Time::Never => pause > LONGEST_WAIT,
            deadline => now + pause + queue >= deadline,
        };
        too_late.then_some(Refusal::TooLate(pause.saturating_add(queue)))
    }

    fn reprieves(&mut self, ask: &Ask) -> bool {
        !ask.throttle && self.limit.as_mut().is_some_and(|limit| limit.reprieves.take())
    }

    fn hear(&mut self, report: &Report, permit: Permit, crowd: Crowd, now: Time) -> Option<Change> {
        self.counting_since.get_or_insert(report.sent);
        if report.throttle || report.failure.is_some() {
            self.last_news = now;
        }
        if let Some(quota) = report.quota {
            self.quota.hear(
                Quota { reset: quota.reset.min(LONGEST_PAUSE), ..quota },
                report.sent,
                now,
            );
        }
        let paced = permit == Permit::Turn;
        if report.failure.is_none() {
            let forgotten = |limit: &mut Limit| {
                limit.inferred && now >= self.shedding_until
                    || crowd.waiting == 0 && now > limit.last_met + limit.delay + FORGET_AFTER
            };
            if self.limit.take_if(forgotten).is_some() {
                (self.accepted, self.counting_since) = (0, Some(now));
            }
            self.accepted(paced, crowd.waiting, now);
            return None;
        }
        if report.shedding {
            self.shedding_until = now + SHEDDING;
        }
        if report.failure == Some(Failure::Overload) && now >= self.shedding_until {
            return None;
        }
        // The quota says all that there is to learn from a refusal that it explains.
        let explained = report.quota.is_some_and(|quota| {
            quota.left == 0
                && report.delay.is_none_or(|delay| delay <= quota.reset.saturating_add(USUAL_DELAY))
        });
        if explained { None } else { self.refused(report, paced, now) }
    }

    fn last_served(&self) -> Time {
        let turn = self.limit.as_ref().map_or(Duration::ZERO, Limit::interval);
        let slow_turn = if turn > USUAL_DELAY { turn } else { Duration::ZERO };
        (self.last_served + slow_turn).max(self.quota.reset)
    }

    /// Refusals come quickly, so an attempt that is still out has most likely been accepted.
    fn expects_success(&self, _: Time) -> bool {
        true
    }

    fn remembers(&self) -> bool {
        self.last_news != Time::LongAgo
    }

    fn is_stale(&self, now: Time) -> bool {
        now - self.last_news.max(self.paused_until()).max(self.quota.reset) > FORGET_AFTER
    }
}
