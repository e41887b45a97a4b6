//! Which member of its group each attempt goes to.

use std::time::Duration;

use http::{HeaderMap, Uri};

use super::Call;
use crate::{
    call::{config::Config, leg::Cause, neighbours::Mirror},
    host::{Choice, Endpoints, Hold, Key, Member, Standing, lock, remove_secrets},
    policy::{Failure, safety::Repeat},
    replay::RequestHead,
    time::Time,
};

/// How many of a call's latest members it tries to avoid.
const MAX_TRIED: usize = 64;

/// A call that belongs to a group.
pub(super) struct Grouped {
    pub(super) endpoints: Endpoints,
    /// The origin that the request named, and how much of its path is a member's prefix.
    named: Option<Key>,
    prefix_len: usize,
    tried: Vec<Key>,
}

impl Grouped {
    pub(super) fn of(
        config: &Config,
        named: Option<Key>,
        request: &RequestHead,
    ) -> Option<Box<Self>> {
        let endpoints = config.endpoints.as_ref()?;
        let prefix_len = endpoints.locate(named, request.path())?;
        Some(Box::new(Self { endpoints: endpoints.clone(), named, prefix_len, tried: Vec::new() }))
    }
}

impl Call {
    /// The group, unless a hook has taken the next attempt out of it.
    fn group(&self) -> Option<&Grouped> {
        self.group.as_deref().filter(|group| group.endpoints.key == self.next.host)
    }

    fn mirror(&self) -> Option<&Mirror> {
        self.opening.head.extensions().get()
    }

    /// The place of the member that began a download. Its last retry may go to another.
    fn stays_at(&self, group: &Grouped) -> Option<u64> {
        self.mirror()?.wanted.filter(|_| group.tried.is_empty() || self.has_retries_to_spare())
    }

    /// The standing of the best member that the call has not tried, and that is not aside.
    pub(super) fn best_untried(&self, now: Time) -> Option<Standing> {
        let Grouped { endpoints, tried, .. } = self.group()?;
        let untried =
            |member: &Member, standing| (!tried.contains(&member.key)).then_some(standing);
        endpoints.least(self.config.gates(), now, untried)
    }

    /// How soon another member can take the retry, if the call need not wait for the one that failed.
    pub(super) fn failover_in(&self, now: Time) -> Option<Duration> {
        let group = self.group().filter(|group| self.stays_at(group).is_none())?;
        if self.next.cause != Cause::Retry(Failure::Limit) {
            return self.best_untried(now).map(|_| Duration::ZERO);
        }
        // The members may share a quota after all, so the last retry waits out the delay.
        self.has_retries_to_spare().then_some(())?;
        let free_in = |member: &Member, _| Some(self.free_at(member, now) - now);
        group.endpoints.least(self.config.gates(), now, free_in)
    }

    /// When a member's rate limit has room for the call.
    fn free_at(&self, member: &Member, now: Time) -> Time {
        let (gates, need) = (self.config.gates(), self.throttle_need());
        match self.config.settings.throttle {
            true if gates.throttles.may_hold(member.key) => {
                gates.throttles.update(self.limit_at(member), now, |gate| {
                    let waiting = gate.waiting();
                    gate.controller.free_at(&need, waiting, now)
                })
            }
            false if gates.retry_paces.may_hold(member.key) => {
                let limit = self.limit_at(member);
                gates.retry_paces.update(limit, now, |gate| gate.controller.free_at(self.path))
            }
            _ => Time::LONG_AGO,
        }
    }

    /// Gives the next attempt a member that it has not `passed`, and that is free `before` then.
    /// Says whether there was one.
    pub(super) fn choose_member(&mut self, passed: &[Key], before: Time, now: Time) -> bool {
        let Some(group) = self.group() else { return false };
        if self.config.hooks.rate_limit_key.is_some() {
            // The user's hook must not run under the group's lock.
            self.tenant();
        }
        let stay = self.stays_at(group);
        let free_at = |member: &Member| {
            let is_better = |at| at < before && stay.is_none() && !passed.contains(&member.key);
            Some(self.free_at(member, now)).filter(|&at| passed.is_empty() || is_better(at))
        };
        let repeatable =
            self.opening.limits.repeat == Repeat::Always && self.has_retries_to_spare();
        let choice = Choice { tried: &group.tried, stay, repeatable, free_at: &free_at };
        let member = group.endpoints.choose(self.config.gates(), &choice, now);
        member.map(|member| self.next.move_to_member(member)).is_some()
    }

    /// Leaves a member whose throttle turns the call away, or that has asked for a pause. Says
    /// whether another is better.
    pub(super) fn find_better_member(
        &mut self,
        hold: Hold,
        passed: &mut Vec<Key>,
        now: Time,
    ) -> bool {
        let Some(member) = &self.next.member else { return false };
        let before = match hold {
            _ if !self.config.settings.throttle => return false,
            Hold::Wait(_) => self.config.gates().paused_until(self.limit(), now),
            _ => Time::NEVER,
        };
        passed.push(member.key);
        before > now && self.choose_member(passed, before, now)
    }

    /// Moves the request's own `uri` to the next attempt's member, if it has one.
    pub(crate) fn address(&self, uri: &mut Uri) {
        if let (Some(group), Some(member)) = (&self.group, &self.next.member) {
            member.address(uri, group.prefix_len);
        }
    }

    /// Notes that the next attempt goes out, and keeps another origin's secrets from its member.
    pub(super) fn go_to_member(&mut self, headers: &mut HeaderMap) {
        let Some(group) = &mut self.group else { return };
        let (origin, has_headers) = match &self.next.member {
            Some(member) => (member.origin, member.has_headers()),
            None => (self.next.host, group.endpoints.has_headers_at(self.next.host)),
        };
        if has_headers && Some(origin) != group.named {
            remove_secrets(headers);
        }
        group.tried.drain(..group.tried.len().saturating_sub(MAX_TRIED));
        group.tried.extend(self.next.member.as_ref().map(|member| member.key));
    }

    /// Settles which member has answered. If another's hedge won, the first has failed.
    pub(super) fn credit_member(&mut self, now: Time) {
        let leg = &mut self.next;
        if let Some(winner) = leg.hedge.take().and_then(|link| lock(&link.winner).take()) {
            if leg.member.as_ref().is_some_and(|loser| loser.key != winner.key) {
                self.group.iter_mut().for_each(|group| group.tried.push(winner.key));
                leg.tell_member(&self.config, &leg.silent(), now);
            }
            leg.moved_to.iter_mut().for_each(|uri| winner.address(uri, 0));
            leg.name = Some(winner.name.clone());
            leg.move_to_member(winner);
        }
        if let (Some(member), Some(mirror)) = (&self.next.member, self.mirror()) {
            *lock(&mirror.answered) = Some(member.place);
        }
    }

    /// Gives the next attempt back to the group: a hook moves one attempt, and not the call.
    pub(super) fn rejoin_group(&mut self) {
        match &self.group {
            Some(group) if self.group().is_none() => self.next.move_to_host(group.endpoints.key),
            _ => self.next.member = None,
        }
    }
}
