//! One call's dealings with hosts: where its attempts go, their leave to go, and their reports.

use std::{
    sync::{Arc, Mutex},
    task::Waker,
    time::Duration,
};

use http::Uri;

use super::{config::Config, events, neighbours::HedgeLink, stopwatch::Excuses};
use crate::{
    host::{
        Answer, Ask, Budget, Choice, Endpoints, Key, Lane, Lease, Origin, Report, Standing, Ticket,
        lock,
    },
    policy::Failure,
    replay::RequestHead,
    time::Time,
};

/// How long a first attempt waits for its turn while others are being turned away. Some must wait,
/// or turns would go unused.
const SHORT_WAIT: Duration = Duration::from_secs(1);
/// How many of a call's latest members it tries to avoid.
const MAX_TRIED: usize = 64;

/// Dropping it gives back whatever the call holds.
pub(super) struct Route {
    budget: Budget,
    /// The host, or the group, whose gates the call is using.
    host: Key,
    health: Ticket,
    limit: Option<Ticket>,
    group: Option<Endpoints>,
    member: Option<Lease>,
    tried: Vec<Key>,
    hedge: Option<Arc<HedgeLink>>,
    /// The URI of the latest attempt, if it is not the request's own.
    pub(super) moved_to: Option<Uri>,
    /// The origin of the latest attempt, once someone has asked for it.
    name: Option<Arc<str>>,
    sent: Time,
    /// How the latest attempt failed.
    failure: Option<Failure>,
    /// How many attempts a rate limit has refused.
    refusals: u32,
}

impl Route {
    pub(super) fn new(config: &Config, request: &RequestHead, now: Time) -> Self {
        let addressed = Origin::of_request(request).map(Origin::key);
        let group = config.live.endpoints.as_ref().filter(|group| group.covers(addressed)).cloned();
        let host = group.as_ref().map(|group| group.key).or(addressed);
        let host = host.unwrap_or(config.live.unnamed_host);
        Self {
            budget: config.live.budget.clone(),
            host,
            health: Ticket::new(host),
            limit: None,
            group,
            member: None,
            tried: Vec::new(),
            hedge: None,
            moved_to: None,
            name: None,
            sent: now,
            failure: None,
            refusals: 0,
        }
    }

    /// Makes the next attempt a retry, after a failure that happened elsewhere.
    pub(super) fn follow_fault(&mut self) {
        self.failure = Some(Failure::Fault);
    }

    /// Whether the next attempt can go to a healthy member that the call has not tried.
    pub(super) fn can_fail_over(&self) -> bool {
        self.failure != Some(Failure::Limit) && self.best_untried().is_some()
    }

    fn best_untried(&self) -> Option<Standing> {
        // A hook may have taken the call out of its group.
        self.group
            .as_ref()
            .filter(|group| group.key == self.host)?
            .best_untried(&self.budget, &self.tried)
    }

    /// Asks for leave to send the next attempt. `ask` holds the call's part of the question.
    pub(super) fn ask(
        &mut self,
        config: &Config,
        request: &RequestHead,
        ask: Ask,
        waker: Option<&Waker>,
        now: Time,
    ) -> Answer {
        let lane = match self.failure {
            None | Some(Failure::Limit) => Lane::First,
            Some(Failure::Fault) => Lane::Fault,
            Some(Failure::Overload) => Lane::Overload,
            Some(Failure::Timeout) => Lane::Timeout,
        };
        match self.ask_health(Ask { lane, ..ask }, waker, now) {
            Answer::Go if ask.throttle || ask.budget && self.failure == Some(Failure::Limit) => {}
            answer => return answer,
        }
        let is_first = self.failure.is_none();
        let backoff = if is_first { SHORT_WAIT.min(ask.patience) } else { ask.backoff };
        let ticket = self.limit.get_or_insert_with(|| limit_ticket(config, request, self.host));
        ticket.ask(
            self.budget.limits(),
            &Ask { backoff, refusals: self.refusals, ..ask },
            waker,
            now,
        )
    }

    /// Asks for leave to retry an attempt that is still in flight. It waits for as long as it takes.
    pub(super) fn ask_to_cut(&mut self, ask: Ask, waker: &Waker, now: Time) -> Answer {
        let limit = self.limit.as_ref().filter(|_| ask.throttle);
        if limit.is_some_and(|limit| self.budget.is_holding_back(limit.key(), now)) {
            self.withdraw();
            return Answer::Wait(Time::Never);
        }
        let timed_out = self.failure == Some(Failure::Timeout);
        let ask = Ask { lane: Lane::Cut, backoff: Duration::MAX, timed_out, ..ask };
        self.ask_health(ask, Some(waker), now)
    }

    fn ask_health(&mut self, ask: Ask, waker: Option<&Waker>, now: Time) -> Answer {
        let gated = match ask.lane {
            Lane::First => ask.breaker && self.budget.health().may_hold(self.host),
            // A member that has not been failing has no need of the budget's protection.
            _ => (ask.budget || ask.breaker) && self.best_untried() != Some(Standing::Well),
        };
        if gated {
            return self.health.ask(self.budget.health(), &ask, waker, now);
        }
        self.withdraw();
        Answer::Go
    }

    /// What may explain a silence of the attempt in flight.
    pub(super) fn excuses(&self, now: Time) -> Excuses {
        let (slowness, waiting) =
            (self.budget.slowness(self.host, now), self.budget.waiting(self.host));
        Excuses { slowness, overdue_calls: waiting as u32 }
    }

    pub(super) fn answered(&self, silence: Option<Duration>, now: Time) {
        self.budget.answered(self.host, silence, now);
    }

    /// Whether the call is in its host's queue while an attempt is in flight.
    pub(super) fn waits_to_cut(&self) -> bool {
        self.health.is_waiting()
    }

    pub(super) fn withdraw(&mut self) {
        self.health.withdraw(self.budget.health());
    }

    /// Sends the next attempt to a member, if the request belongs to a group.
    pub(super) fn address(&mut self, uri: &mut Uri, repeatable: bool, now: impl FnOnce() -> Time) {
        let Some(group) = &self.group else { return };
        let stay = self.tried.last().copied().filter(|_| self.failure == Some(Failure::Limit));
        let member =
            group.choose(&self.budget, &Choice { tried: &self.tried, stay, repeatable }, now());
        member.address(uri);
        self.member = Some(member);
    }

    /// Follows the URI that a hook has left. Says whether the leave was another host's.
    pub(super) fn follow(&mut self, config: &Config, uri: &Uri) -> bool {
        let addressed = Origin::of_uri(uri).map_or(config.live.unnamed_host, Origin::key);
        self.member.take_if(|member| member.key() != addressed);
        let group = self.group.as_ref().filter(|_| self.member.is_some());
        let host = group.map_or(addressed, |group| group.key);
        let moved = host != self.host;
        if moved {
            self.hand_in();
            (self.host, self.health, self.limit) = (host, Ticket::new(host), None);
        }
        moved
    }

    /// Notes that an attempt goes out, to `moved_to` if that is not the request's own URI.
    pub(super) fn sending(&mut self, moved_to: Option<&Uri>, now: Time) {
        self.health.sent();
        self.limit.iter_mut().for_each(Ticket::sent);
        if moved_to.is_some() || self.moved_to.is_some() {
            self.moved_to = moved_to.cloned();
            self.name = self.member.as_ref().map(|member| member.name().clone());
        }
        if let Some(member) = &self.member {
            self.tried.drain(..self.tried.len().saturating_sub(MAX_TRIED));
            self.tried.push(member.key());
        }
        self.sent = now;
    }

    pub(super) fn is_in_group(&self) -> bool {
        self.member.is_some()
    }

    /// What a hedge below needs to know of the attempt, if anything.
    pub(super) fn hedge_link(&mut self, metered: bool) -> Option<Arc<HedgeLink>> {
        let group = self.group.as_ref().zip(self.member.as_ref());
        let group = group.map(|(group, member)| (group.clone(), self.budget.clone(), member.key()));
        self.hedge = (metered || group.is_some())
            .then(|| Arc::new(HedgeLink { group, metered, winner: Mutex::default() }));
        self.hedge.clone()
    }

    /// If another member's hedge won, the attempt becomes that member's, and the first has failed.
    pub(super) fn credit_hedge(&mut self, config: &Config, now: impl FnOnce() -> Time) {
        let winner = self.hedge.take().and_then(|link| lock(&link.winner).take());
        let (Some(winner), Some(uri)) = (winner, &mut self.moved_to) else { return };
        winner.address(uri);
        self.name = Some(winner.name().clone());
        let winner_key = winner.key();
        if let Some(loser) = self.member.replace(winner).filter(|loser| loser.key() != winner_key) {
            self.tried.push(winner_key);
            let report =
                Report { failure: Some(Failure::Timeout), sent: self.sent, ..Report::default() };
            self.report_to_member(config, &loser, &report, now());
        }
    }

    /// The origin of the latest attempt.
    pub(super) fn name(&mut self, request: &RequestHead) -> Option<Arc<str>> {
        if self.name.is_none() {
            let origin = self.moved_to.as_ref().map_or(Origin::of_request(request), Origin::of_uri);
            self.name = origin.map(Origin::name);
        }
        self.name.clone()
    }

    /// Tells the host how the attempt went. `retrying` says that the call wants another.
    pub(super) fn report(
        &mut self,
        config: &Config,
        request: &RequestHead,
        report: Report,
        retrying: bool,
        now: Time,
    ) {
        let (report, is_limit) =
            (Report { sent: self.sent, ..report }, report.failure == Some(Failure::Limit));
        self.failure = report.failure;
        self.refusals += u32::from(is_limit);
        let (member, host) = (self.member.take(), self.host);
        if let Some(member) = member.as_ref().filter(|_| !is_limit) {
            self.report_to_member(config, member, &report, now);
        }
        // A healthy host's name is never needed. A group's must not be read under a table's lock.
        let is_news = report.failure.is_some()
            || report.quota.is_some()
            || self.budget.health().may_hold(host);
        let name = match (&self.group, &member) {
            _ if !is_news => None,
            (Some(group), Some(_)) => Some(group.name()),
            _ => self.name(request),
        };
        let (health, limits) = (self.budget.health(), self.budget.limits());
        let mut changes = [None; 2];
        if is_limit {
            self.health.hand_in(health);
            self.budget.met_limit(host, now);
        } else {
            changes[0] = self.health.report(health, &report, retrying, name.as_ref(), now);
        }
        let may_be_limit = report.throttle && report.failure == Some(Failure::Overload);
        if is_limit || may_be_limit || report.failure.is_none() && limits.may_hold(host) {
            let report =
                Report { shedding: may_be_limit && self.budget.is_shedding(host), ..report };
            let ticket = self.limit.get_or_insert_with(|| limit_ticket(config, request, host));
            changes[1] = ticket.report(limits, &report, retrying, name.as_ref(), now);
        } else if let Some(ticket) = &mut self.limit {
            ticket.hand_in(limits);
        }
        for change in changes.into_iter().flatten() {
            events::host_changed(config, host, name.as_deref(), change);
        }
    }

    fn report_to_member(&self, config: &Config, member: &Lease, report: &Report, now: Time) {
        if let Some(change) = member.report(&self.budget, report, now) {
            events::host_changed(config, member.key(), Some(member.name()), change);
        }
    }

    /// Gives back whatever the call holds.
    pub(super) fn close(&mut self) {
        self.hand_in();
        (self.member, self.hedge) = (None, None);
    }

    fn hand_in(&mut self) {
        self.health.hand_in(self.budget.health());
        self.limit.iter_mut().for_each(|ticket| ticket.hand_in(self.budget.limits()));
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        self.hand_in();
    }
}

fn limit_ticket(config: &Config, request: &RequestHead, host: Key) -> Ticket {
    Ticket::new(match &config.hooks.rate_limit_key {
        Some(identify) => host.for_tenant(|hasher| identify(request, hasher)),
        None => host.for_credentials(request),
    })
}
