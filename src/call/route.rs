//! One call's dealings with hosts: where its attempts go, their leave to go, and their reports.

use std::{
    sync::{Arc, Mutex},
    task::Waker,
    time::Duration,
};

use http::Uri;

use super::{config::Config, events, neighbours::HedgeLink};
use crate::{
    host::{
        Answer, Ask, Budget, Choice, Endpoints, Key, Lane, Lease, Origin, Path, Permit, Report,
        Standing, Ticket, lock,
    },
    policy::{Attempt, Failure, Verdict, hints::parse_quota},
    replay::RequestHead,
    settings::RetryAfter,
    time::Time,
};

/// How long a first attempt waits for its turn while others are being turned away. Some must wait,
/// or turns would go unused.
const SHORT_WAIT: Duration = Duration::from_secs(1);
/// How many of a call's latest members it tries to avoid.
const MAX_TRIED: usize = 64;

pub(super) struct Route {
    path: Path,
    group: Option<Endpoints>,
    tried: Vec<Key>,
    /// How many attempts a rate limit has refused.
    refusals: u32,
    /// This is the one call a minute whose copies need no token.
    copies_freely: bool,
    /// The next attempt's leg. Until it is sent, it still names the attempt before it.
    next: Option<Box<Leg>>,
}

/// One attempt's dealings with its host. Dropping it gives back whatever it holds.
pub(super) struct Leg {
    budget: Budget,
    /// The host, or the group, whose gates it uses.
    host: Key,
    cause: Cause,
    health: Ticket,
    copy: Option<Box<Ticket>>,
    limit: Option<Ticket>,
    member: Option<Lease>,
    hedge: Option<Arc<HedgeLink>>,
    /// Its URI, if that is not the request's own.
    pub(super) moved_to: Option<Uri>,
    /// Its origin, once someone has asked for it.
    name: Option<Arc<str>>,
}

/// Why an attempt is sent.
#[derive(Clone, Copy, PartialEq)]
enum Cause {
    First,
    Retry(Failure),
    Copy,
}

impl Route {
    /// A call that has `resumed` a download starts with a retry.
    pub(super) fn new(config: &Config, request: &RequestHead, resumed: bool) -> Self {
        let addressed = Origin::of_request(request).map(Origin::key);
        let group = config.live.endpoints.as_ref().filter(|group| group.covers(addressed)).cloned();
        let host = group.as_ref().map(|group| group.key).or(addressed);
        let cause = if resumed { Cause::Retry(Failure::Fault) } else { Cause::First };
        let leg = Leg::new(&config.live.budget, host.unwrap_or(config.live.unnamed_host), cause);
        let path = Path::of(request);
        Self { path, group, tried: Vec::new(), refusals: 0, copies_freely: false, next: Some(leg) }
    }

    fn leg(&mut self) -> &mut Leg {
        self.next.as_mut().expect("an attempt is planned")
    }

    pub(super) fn is_planning(&self) -> bool {
        self.next.is_some()
    }

    /// Plans a copy of the attempt that is on the `silent` leg.
    pub(super) fn plan_copy(&mut self, silent: &Leg) {
        self.next.get_or_insert_with(|| {
            let mut leg = Leg::new(&silent.budget, silent.host, Cause::Copy);
            (leg.moved_to, leg.name) = (silent.moved_to.clone(), silent.name.clone());
            leg
        });
    }

    pub(super) fn drop_plan(&mut self) {
        self.next = None;
    }

    /// Whether the next attempt can go to a healthy member that the call has not tried.
    pub(super) fn can_fail_over(&self) -> bool {
        self.next.as_ref().is_some_and(|leg| leg.cause != Cause::Retry(Failure::Limit))
            && self.best_untried().is_some()
    }

    fn best_untried(&self) -> Option<Standing> {
        let leg = self.next.as_ref()?;
        // A hook may have taken the call out of its group.
        let group = self.group.as_ref().filter(|group| group.key == leg.host)?;
        group.best_untried(&leg.budget, &self.tried)
    }

    pub(super) fn question(
        config: &Config,
        attempts: u32,
        retries: u32,
        is_last: bool,
        backoff: Duration,
        deadline: Time,
    ) -> Ask {
        Ask {
            lane: Lane::First,
            attempts,
            refusals: 0,
            is_last,
            retries,
            passes: config.live.budget.passes,
            budget: !config.settings.no_budget,
            breaker: config.settings.circuit_breaker,
            throttle: config.settings.throttle,
            patience: config.live.budget.patience,
            backoff,
            deadline,
        }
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
        // A member that has not been failing has no need of the budget's protection.
        let is_rationed =
            self.leg().cause != Cause::First && self.best_untried() != Some(Standing::Well);
        let (leg, budget) =
            (self.next.as_mut().expect("an attempt is planned"), &config.live.budget);
        if leg.cause == Cause::Copy && ask.budget && is_rationed && !self.copies_freely {
            let ticket = leg.copy.get_or_insert_with(|| Box::new(Ticket::new(leg.host)));
            match ticket.ask(budget.silences(), &ask, waker, now) {
                Answer::Go => self.copies_freely = ticket.granted() == Some(Permit::Free),
                answer => return answer,
            }
        }
        let lane = match leg.cause {
            Cause::First | Cause::Copy | Cause::Retry(Failure::Limit) => Lane::First,
            Cause::Retry(Failure::Fault) => Lane::Fault,
            Cause::Retry(Failure::Overload) => Lane::Overload,
            Cause::Retry(Failure::Timeout) => Lane::Timeout,
        };
        let is_gated = match lane {
            Lane::First => ask.breaker && budget.health().may_hold(leg.host),
            _ => (ask.budget || ask.breaker) && is_rationed,
        };
        if !is_gated {
            leg.health.withdraw(budget.health());
        } else if let answer @ (Answer::Wait(_) | Answer::Refused(_)) =
            leg.health.ask(budget.health(), &Ask { lane, ..ask }, waker, now)
        {
            return answer;
        }
        if !(ask.throttle || ask.budget && leg.cause == Cause::Retry(Failure::Limit)) {
            return Answer::Go;
        }
        let backoff =
            if leg.cause == Cause::First { SHORT_WAIT.min(ask.patience) } else { ask.backoff };
        let ticket = leg.limit.get_or_insert_with(|| limit_ticket(config, request, leg.host));
        ticket.ask(budget.limits(), &Ask { backoff, refusals: self.refusals, ..ask }, waker, now)
    }

    /// Sends the next attempt to a member, if the request belongs to a group.
    pub(super) fn address(&mut self, uri: &mut Uri, repeatable: bool, now: Time) {
        let (Some(group), Some(leg)) = (&self.group, &mut self.next) else { return };
        let stay = self.tried.last().copied().filter(|_| leg.cause == Cause::Retry(Failure::Limit));
        let member =
            group.choose(&leg.budget, &Choice { tried: &self.tried, stay, repeatable }, now);
        member.address(uri);
        leg.member = Some(member);
    }

    /// Follows the URI that a hook has left. Says whether the leave was another host's.
    pub(super) fn follow(&mut self, config: &Config, uri: &Uri) -> bool {
        let addressed = Origin::of_uri(uri).map_or(config.live.unnamed_host, Origin::key);
        let (group, leg) = (self.group.as_ref().map(|group| group.key), self.leg());
        leg.member.take_if(|member| member.key() != addressed);
        let host = group.filter(|_| leg.member.is_some()).unwrap_or(addressed);
        let moved = host != leg.host;
        if moved {
            leg.hand_in();
            (leg.host, leg.health, leg.copy, leg.limit) = (host, Ticket::new(host), None, None);
        }
        moved
    }

    /// Notes that an attempt goes out, to `moved_to` if that is not the request's own URI.
    pub(super) fn sending(&mut self, moved_to: Option<&Uri>) -> Box<Leg> {
        let mut leg = self.next.take().expect("an attempt is planned");
        leg.health.sent();
        leg.limit.iter_mut().for_each(Ticket::sent);
        // A copy's token is spent however it ends.
        leg.copy.take().into_iter().for_each(|mut ticket| ticket.spend(leg.budget.silences()));
        if moved_to.is_some() || leg.moved_to.is_some() {
            leg.moved_to = moved_to.cloned();
            leg.name = leg.member.as_ref().map(|member| member.name().clone());
        }
        if let Some(member) = &leg.member {
            self.tried.drain(..self.tried.len().saturating_sub(MAX_TRIED));
            self.tried.push(member.key());
        }
        leg
    }

    pub(super) fn is_in_group(&self) -> bool {
        self.next.as_deref().is_some_and(Leg::is_in_group)
    }

    /// What a hedge below needs to know of the attempt, if anything.
    pub(super) fn hedge_link(&self, leg: &mut Leg, metered: bool) -> Option<Arc<HedgeLink>> {
        let group = self.group.as_ref().zip(leg.member.as_ref());
        let group = group.map(|(group, member)| (group.clone(), leg.budget.clone(), member.key()));
        leg.hedge = (metered || group.is_some())
            .then(|| Arc::new(HedgeLink { group, metered, winner: Mutex::default() }));
        leg.hedge.clone()
    }

    /// If another member's hedge won, the attempt becomes that member's, and the first has failed.
    pub(super) fn credit_hedge(&mut self, config: &Config, leg: &mut Leg, sent: Time, now: Time) {
        let Some(winner) = leg.hedge.take().and_then(|link| lock(&link.winner).take()) else {
            return;
        };
        if leg.member.as_ref().is_some_and(|loser| loser.key() != winner.key()) {
            self.tried.push(winner.key());
            leg.fell_silent(config, sent, now);
        }
        leg.moved_to.iter_mut().for_each(|uri| winner.address(uri));
        (leg.name, leg.member) = (Some(winner.name().clone()), Some(winner));
    }

    /// The longest that the request's path has lately taken to answer, if that was long.
    pub(super) fn slowness(&self, leg: &Leg, now: Time) -> Duration {
        leg.budget.slowness(leg.host, self.path, now)
    }

    /// Tells the host of an answer that came after `silence`.
    pub(super) fn answered(&self, leg: &Leg, silence: Duration, wins: bool, now: Time) {
        leg.budget.answered(leg.host, self.path, silence, wins && leg.cause == Cause::Copy, now);
    }

    /// What the host is told of an attempt. An error that no retry can help says nothing about it.
    pub(super) fn report_on(
        config: &Config,
        attempt: &Attempt<'_>,
        verdict: &Verdict,
        sent: Time,
    ) -> Option<Report> {
        let settings = &config.settings;
        let obeyed = match *verdict {
            Verdict::Transient { delay, .. } if settings.retry_after() != RetryAfter::Ignore => {
                delay
            }
            _ => None,
        };
        // Without the throttle, a crowd is not held for longer than a lone call's retries last.
        let longest =
            if settings.throttle { Duration::MAX } else { settings.max_delay.saturating_mul(3) };
        let headers =
            attempt.response().filter(|_| settings.throttle).map(|response| response.headers);
        let failure = verdict.is_transient().then(|| Failure::of(attempt, obeyed));
        (verdict.is_transient() || attempt.outcome.is_answer()).then(|| Report {
            failure,
            responded: attempt.outcome.is_answer(),
            server_error: attempt.status().is_some_and(|status| status.is_server_error()),
            sent,
            delay: obeyed.map(|delay| delay.min(longest)),
            quota: headers.and_then(|headers| parse_quota(headers, || attempt.wall_time())),
            throttle: settings.throttle,
            ..Report::default()
        })
    }

    /// Tells the host how an attempt went. Its leg becomes that of any retry, in place of one that
    /// was planned. `retrying` says that the call wants one.
    pub(super) fn attempt_ended(
        &mut self,
        config: &Config,
        request: &RequestHead,
        leg: Box<Leg>,
        report: Option<Report>,
        retrying: bool,
        now: Time,
    ) {
        let leg = self.next.insert(leg);
        let Some(mut report) = report else { return leg.hand_in() };
        // A member that is closed for a while is no reason to slow down with the others.
        if leg.is_in_group() && report.failure == Some(Failure::Limit) && report.server_error {
            report.failure = Some(Failure::Overload);
        }
        let is_limit = report.failure == Some(Failure::Limit);
        leg.cause = report.failure.map_or(Cause::First, Cause::Retry);
        self.refusals += u32::from(is_limit);
        if !is_limit {
            leg.report_to_member(config, &report, now);
        }
        let (member, host, budget) = (leg.member.take(), leg.host, &config.live.budget);
        // A healthy host's name is never needed. A group's must not be read under a table's lock.
        let is_news =
            report.failure.is_some() || report.quota.is_some() || budget.health().may_hold(host);
        let name = match (&self.group, &member) {
            _ if !is_news => None,
            (Some(group), Some(_)) => Some(group.name()),
            _ => leg.name(request),
        };
        let (health, limits) = (budget.health(), budget.limits());
        let mut changes = [None; 2];
        if is_limit {
            leg.health.hand_in(health);
            budget.met_limit(host, now);
        } else {
            changes[0] = leg.health.report(health, &report, retrying, name.as_ref(), now);
        }
        let may_be_limit = report.throttle && report.failure == Some(Failure::Overload);
        if is_limit || may_be_limit || report.failure.is_none() && limits.may_hold(host) {
            let report = Report { shedding: may_be_limit && budget.is_shedding(host), ..report };
            let ticket = leg.limit.get_or_insert_with(|| limit_ticket(config, request, host));
            changes[1] = ticket.report(limits, &report, retrying, name.as_ref(), now);
        } else if let Some(ticket) = &mut leg.limit {
            ticket.hand_in(limits);
        }
        for change in changes.into_iter().flatten() {
            events::host_changed(config, host, name.as_deref(), change);
        }
    }

    /// The URI of the attempt that the next one follows, if that is not the request's own.
    pub(super) fn moved_to(&self) -> Option<&Uri> {
        self.next.as_ref()?.moved_to.as_ref()
    }

    /// The origin of that attempt.
    pub(super) fn name(&mut self, request: &RequestHead) -> Option<Arc<str>> {
        self.next.as_mut()?.name(request)
    }

    /// Gives back whatever the next attempt holds.
    pub(super) fn close(&mut self) {
        if let Some(leg) = &mut self.next {
            leg.hand_in();
            leg.member = None;
        }
    }
}

impl Leg {
    fn new(budget: &Budget, host: Key, cause: Cause) -> Box<Self> {
        Box::new(Self {
            budget: budget.clone(),
            host,
            cause,
            health: Ticket::new(host),
            copy: None,
            limit: None,
            member: None,
            hedge: None,
            moved_to: None,
            name: None,
        })
    }

    pub(super) fn is_in_group(&self) -> bool {
        self.member.is_some()
    }

    pub(super) fn name(&mut self, request: &RequestHead) -> Option<Arc<str>> {
        if self.name.is_none() {
            let origin = self.moved_to.as_ref().map_or(Origin::of_request(request), Origin::of_uri);
            self.name = origin.map(Origin::name);
        }
        self.name.clone()
    }

    /// The attempt is late. That counts against a member, but must not open a circuit, since the
    /// host may only be slow.
    pub(super) fn fell_silent(&self, config: &Config, sent: Time, now: Time) {
        let report = Report { failure: Some(Failure::Timeout), sent, ..Report::default() };
        self.report_to_member(config, &report, now);
    }

    fn report_to_member(&self, config: &Config, report: &Report, now: Time) {
        if let Some(member) = &self.member
            && let Some(change) = member.report(&self.budget, report, now)
        {
            events::host_changed(config, member.key(), Some(member.name()), change);
        }
    }

    fn hand_in(&mut self) {
        self.health.hand_in(self.budget.health());
        self.copy.iter_mut().for_each(|ticket| ticket.hand_in(self.budget.silences()));
        self.limit.iter_mut().for_each(|ticket| ticket.hand_in(self.budget.limits()));
    }
}

impl Drop for Leg {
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
