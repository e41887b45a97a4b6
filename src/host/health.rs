//! The rules for a host that fails: passes, tokens, probes and the breaker.

use std::time::Duration;

use super::{
    breaker::Breaker,
    rules::{Ask, Change, Crowd, FORGET_AFTER, Lane, Permit, Refusal, Report, Rules},
    stall::Stall,
    tokens::{Tokens, probe_every},
};
use crate::{policy::Failure, time::Time};

/// After this many successes in a row, each earns a whole token.
const PLAINLY_WELL: u32 = 20;
/// This many failures in a row show an outage or a stall, and not just a flaky or busy host.
const STALL: u32 = 10;
/// A host that is down fails its attempts more often than this.
const NO_BAD_NEWS: Duration = Duration::from_secs(2);
const COSTLY_PROBE_EVERY: Duration = Duration::from_secs(1);
/// For this long after a 429, a host counts as being at its rate limit.
const AT_LIMIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Health {
    tokens: [Tokens; Lane::ALL.len()],
    pub(super) breaker: Breaker,
    successes_in_a_row: u32,
    /// The latest failure was a response, such as a 504, and not a silence.
    responds: bool,
    last_success: Time,
    /// A host that is still failing will have failed again by then.
    bad_news_due: Time,
    last_news: Time,
    pub(super) last_limit: Time,
    stall: Option<Box<Stall>>,
}

impl Health {
    pub(super) fn failed_lately(&self) -> bool {
        self.last_news != Time::LONG_AGO && self.successes_in_a_row < PLAINLY_WELL
    }

    /// Whether the host has used up the tokens for overload while it was also answering.
    pub(super) fn is_shedding(&self) -> bool {
        self.tokens[Lane::Overload as usize].is_empty(Lane::Overload)
            && self.breaker.failures_in_a_row < STALL
    }

    fn is_at_limit(&self, now: Time) -> bool {
        now - self.last_limit < AT_LIMIT
    }

    fn needs_no_token(&self, ask: &Ask, crowd: Crowd, now: Time) -> bool {
        let is_slow = self.breaker.failures_in_a_row > ask.retries
            || self.stall.as_ref().is_some_and(|stall| stall.is_recent(now));
        match ask.lane {
            // These waited for the circuit to close, and must not all arrive at once.
            Lane::First => false,
            _ if !ask.budget || self.last_news == Time::LONG_AGO => true,
            // Each client of a fleet is a lone caller, and their passes would keep a slow host down.
            Lane::Timeout if is_slow => false,
            // The retries that are still out have been taken, by a host that is slow to answer.
            Lane::Fault if crowd.in_flight > 0 && now >= self.bad_news_due => true,
            _ => crowd.calls <= ask.passes,
        }
    }

    /// Rewards each lane for a success, which went on `permit`.
    fn earn(&mut self, permit: Permit, took: Duration, crowd: Crowd, now: Time) {
        let at_limit = self.is_at_limit(now);
        let has_room = self.stall.as_ref().is_none_or(|stall| stall.has_room(took, now));
        let plainly_well = self.successes_in_a_row >= PLAINLY_WELL;
        for (tokens, lane) in self.tokens.iter_mut().zip(Lane::ALL) {
            let had_one = permit == Permit::Token(lane);
            let was_its_retry = had_one || permit == Permit::Probe(lane);
            let in_full = match lane {
                // All that a circuit has held back is more than its host should get at once.
                Lane::First => false,
                // At a limit each retry takes another call's turn, so retries must pay their own way.
                Lane::Fault if at_limit && !was_its_retry => continue,
                Lane::Fault => at_limit || plainly_well,
                Lane::Timeout => has_room && (was_its_retry || plainly_well),
                Lane::Overload => plainly_well,
            };
            tokens.earn(lane, had_one, in_full, crowd.waiting);
        }
    }
}

impl Rules for Health {
    /// First retries go first, so that a route that always fails cannot starve the others.
    fn rank(ask: &Ask) -> (usize, u32) {
        (ask.lane as usize, ask.attempts)
    }

    fn exempts(&self, ask: &Ask) -> bool {
        ask.lane == Lane::First && self.breaker.opened.is_none()
    }

    fn admit(&mut self, ask: &Ask, crowd: Crowd, now: Time) -> Result<Permit, Time> {
        if ask.breaker && self.breaker.opened.is_some() {
            return self.breaker.trial(now).map(|()| Permit::Free);
        }
        if self.needs_no_token(ask, crowd, now) {
            return Ok(Permit::Free);
        }
        let at_limit = self.is_at_limit(now);
        let tokens = &mut self.tokens[ask.lane as usize];
        if tokens.take(ask.lane, if self.responds { crowd.waiting } else { 0 }) {
            return Ok(Permit::Token(ask.lane));
        }
        if ask.passes == 0 && ask.lane != Lane::First {
            return Err(Time::NEVER);
        }
        // A probe will probably fail, which wastes a call's last retry, or a turn at a rate limit.
        let least = if ask.is_last || at_limit { COSTLY_PROBE_EVERY } else { Duration::ZERO };
        let every = probe_every(ask.lane).max(least);
        tokens.probe(ask.lane, every, self.last_news, now)
    }

    fn refuses(&self, ask: &Ask, _: usize, now: Time) -> Option<Refusal> {
        let opened = self.breaker.opened.filter(|_| ask.breaker)?;
        (now >= opened + ask.patience).then_some(Refusal::CircuitOpen)
    }

    fn give_back(&mut self, permit: Permit) {
        match permit {
            Permit::Token(lane) => self.tokens[lane as usize].give_back(),
            Permit::Probe(lane) => self.tokens[lane as usize].unprobe(),
            Permit::Free | Permit::Turn => {}
        }
    }

    fn hear(&mut self, report: &Report, permit: Permit, crowd: Crowd, now: Time) -> Option<Change> {
        let took = now - report.sent;
        if report.failure == Some(Failure::Timeout) && self.breaker.failures_in_a_row >= STALL {
            self.stall = Some(Box::new(Stall::new(now, took)));
        }
        if report.failure.is_some() {
            (self.successes_in_a_row, self.last_news, self.responds) = (0, now, report.responded);
            self.bad_news_due =
                self.bad_news_due.max(now + NO_BAD_NEWS.max(took.saturating_add(took / 2)));
            return self.breaker.failed(report.member, now);
        }
        if self.last_news != Time::LONG_AGO {
            self.last_news = now;
        }
        // An answer that outlasts the limit shows that the timeouts were another caller's.
        self.stall.take_if(|stall| took > stall.limit);
        if self.stall.as_mut().is_some_and(|stall| stall.shows_a_queue(took, crowd, now)) {
            // The host may always be this slow, so the calls that wait must still get through.
            self.tokens.iter_mut().for_each(Tokens::trickle);
            self.last_success = now;
            return self.breaker.succeeded();
        }
        self.earn(permit, took, crowd, now);
        (self.last_success, self.successes_in_a_row) =
            (now, self.successes_in_a_row.saturating_add(1));
        self.breaker.succeeded()
    }

    fn last_served(&self) -> Time {
        self.last_success
    }

    fn expects_success(&self, now: Time) -> bool {
        now - self.last_news >= NO_BAD_NEWS
    }

    fn remembers(&self) -> bool {
        self.failed_lately() || !self.tokens.iter().all(Tokens::is_full)
    }

    fn is_stale(&self, now: Time) -> bool {
        now - self.last_news > FORGET_AFTER
    }
}
