//! The rules for a host that limits its rate: the limit that it has shown, and the quota that it
//! announces.

use std::time::Duration;

use super::{
    limit::{LONGEST_WAIT, Limit, USUAL_DELAY, takes_spares},
    quota::Allowance,
    rules::{Ask, Change, Crowd, FORGET_AFTER, Permit, Refusal, Report, Rules},
};
use crate::{
    policy::{Failure, hints::Quota},
    time::Time,
};

/// A host is asked again after a little more than a day, whatever it said.
const LONGEST_PAUSE: Duration = Duration::from_secs(25 * 60 * 60);
/// For this long after a host is seen to shed load, its 503s count as refusals. nginx limits a rate
/// that way. They cannot always count, since slowing down does not help a host that is just flaky.
const SHEDDING: Duration = Duration::from_secs(30);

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

impl Pace {
    /// The attempts a second that the host is being sent, while it limits them.
    pub(super) fn rate(&self) -> Option<f64> {
        Some(1.0 / self.limit.as_ref()?.interval().as_secs_f64())
    }

    /// Until when nothing is sent.
    pub(super) fn paused_until(&self) -> Time {
        let paused = self.limit.as_ref().map_or(Time::LONG_AGO, |limit| limit.paused_until);
        paused.max(self.quota.used_up_until())
    }

    fn accepted(&mut self, permit: Permit, crowd: Crowd, now: Time) {
        self.accepted = self.accepted.saturating_add(1);
        if self.limit.as_mut().is_none_or(|limit| limit.accepted(permit, crowd)) {
            self.last_served = self.last_served.max(now);
        }
        self.guess(now);
    }

    fn refused(&mut self, report: &Report, permit: Permit, now: Time) -> Option<Change> {
        let delay = report.delay.unwrap_or(USUAL_DELAY).min(LONGEST_PAUSE);
        if self.limit.as_mut().is_none_or(|limit| limit.refused(report, permit, delay, now)) {
            self.last_served = self.last_served.max(now + delay);
        }
        self.limit.is_none().then(|| {
            self.limit = Some(Limit::new(report, delay, now));
            self.guess(now);
            Change::Limited
        })
    }

    fn guess(&mut self, now: Time) {
        if let (Some(limit), Some(since)) = (&mut self.limit, self.counting_since) {
            limit.guess(self.accepted, since, now);
        }
    }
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
        self.limit.as_mut().map_or(Ok(Permit::Free), |limit| limit.admit(ask, crowd, now))
    }

    fn refuses(&self, ask: &Ask, ahead: usize, now: Time) -> Option<Refusal> {
        let pause = self.paused_until() - now;
        let queue = self.limit.as_ref().map_or(Duration::ZERO, |limit| limit.time_for(ahead));
        let too_late = match ask.deadline {
            Time::NEVER => pause > LONGEST_WAIT,
            deadline => now + pause + queue >= deadline,
        };
        too_late.then_some(Refusal::TooLate(pause.saturating_add(queue)))
    }

    fn reprieves(&mut self, ask: &Ask) -> bool {
        !ask.throttle && self.limit.as_mut().is_some_and(Limit::take_reprieve)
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
        if report.failure.is_none() {
            let forgotten = |limit: &mut Limit| {
                limit.inferred && now >= self.shedding_until
                    || crowd.waiting == 0 && limit.is_stale(now)
            };
            if self.limit.take_if(forgotten).is_some() {
                (self.accepted, self.counting_since) = (0, Some(now));
            }
            self.accepted(permit, crowd, now);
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
        if explained { None } else { self.refused(report, permit, now) }
    }

    fn last_served(&self) -> Time {
        let turn = self.limit.as_ref().map_or(Duration::ZERO, Limit::interval);
        let slow_turn = if turn > USUAL_DELAY { turn } else { Duration::ZERO };
        let window_ends = self.limit.as_ref().map_or(Time::LONG_AGO, Limit::window_ends);
        (self.last_served + slow_turn).max(self.quota.reset).max(window_ends)
    }

    /// Refusals come quickly, so an attempt that is still out has most likely been accepted.
    fn expects_success(&self, _: Time) -> bool {
        true
    }

    fn remembers(&self) -> bool {
        self.last_news != Time::LONG_AGO
    }

    fn is_stale(&self, now: Time) -> bool {
        now - self.last_news.max(self.paused_until()).max(self.quota.reset) > FORGET_AFTER
    }
}
