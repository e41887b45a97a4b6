//! One call's dealings with hosts: where its attempts go, their leave to go, and their reports.

use std::{
    sync::{Arc, Mutex},
    task::Waker,
    time::Duration,
};

use http::Uri;

use super::{config::Config, events, limits::Limits, neighbours::HedgeLink};
use crate::{
    host::{
        Answer, Budget, Choice, Controller, CopyNeed, Endpoints, Health, HealthNeed, Key, Lease,
        OVERDUE, Origin, Path, Refusals, Report, RetryNeed, RetryPace, Silence, Standing, Throttle,
        ThrottleNeed, Ticket, Willing, lock,
    },
    policy::{Attempt, Failure, Verdict, hints::parse_quota, safety::Repeat},
    replay::RequestHead,
    settings::RetryAfter,
    stats::WaitCause,
    time::Time,
};

/// How many of a call's latest members it tries to avoid.
const MAX_TRIED: usize = 64;

pub(super) struct Route {
    path: Path,
    group: Option<Endpoints>,
    tried: Vec<Key>,
    /// How many attempts a rate limit has refused, and what the throttle keeps of them.
    refused: u32,
    refusals: Refusals,
    /// When the throttle first held the call back.
    held_since: Time,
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
    health: Ticket<Health>,
    copy: Option<Box<Ticket<Silence>>>,
    throttle: Option<Box<Ticket<Throttle>>>,
    retry_pace: Option<Box<Ticket<RetryPace>>>,
    member: Option<Lease>,
    hedge: Option<Arc<HedgeLink>>,
    /// Its URI, if that is not the request's own.
    pub(super) moved_to: Option<Uri>,
    /// Its origin, once someone has asked for it.
    name: Option<Arc<str>>,
}

/// A call that wants to send its next attempt.
pub(super) struct Asking<'a> {
    pub(super) request: &'a RequestHead,
    pub(super) limits: &'a Limits,
    /// How many attempts it has made, and how many count against its retries.
    pub(super) attempts: u32,
    pub(super) tries: u32,
    /// How long it would be waiting anyway.
    pub(super) backoff: Duration,
    pub(super) deadline: Time,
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
        Self {
            path,
            group,
            tried: Vec::new(),
            refused: 0,
            refusals: Refusals::default(),
            held_since: Time::NEVER,
            copies_freely: false,
            next: Some(leg),
        }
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
    pub(super) fn can_fail_over(&self, now: Time) -> bool {
        self.next.as_ref().is_some_and(|leg| leg.cause != Cause::Retry(Failure::Limit))
            && self.best_untried(now).is_some()
    }

    fn best_untried(&self, now: Time) -> Option<Standing> {
        let leg = self.next.as_ref()?;
        // A hook may have taken the call out of its group.
        let group = self.group.as_ref().filter(|group| group.key == leg.host)?;
        group.best_untried(&leg.budget, &self.tried, now)
    }

    /// Asks each gate in turn for leave to send the next attempt. Also says which one answered.
    pub(super) fn ask(
        &mut self,
        config: &Config,
        call: &Asking<'_>,
        waker: Option<&Waker>,
        now: Time,
    ) -> (Answer, WaitCause) {
        // A member that has not been failing has no need of the budget's protection.
        let is_rationed =
            self.leg().cause != Cause::First && self.best_untried(now) != Some(Standing::Well);
        let passes =
            Some(config.live.budget.passes).filter(|_| is_rationed && !config.settings.no_budget);
        let willing = Willing {
            patience: config.live.budget.patience,
            backoff: call.backoff,
            to_queue: config.settings.throttle,
        };
        if let answer @ (Answer::Wait(_) | Answer::Denied(_)) =
            self.ask_to_copy(call, passes, waker, now)
        {
            return (answer, WaitCause::Budget);
        }
        let leg = self.leg();
        let failure = match leg.cause {
            Cause::Retry(failure) => Some(failure).filter(|&failure| failure != Failure::Limit),
            Cause::First | Cause::Copy => None,
        };
        let (health, breaker) = (&config.live.budget.gates.health, config.settings.circuit_breaker);
        let is_gated = match failure {
            None => breaker && health.may_hold(leg.host),
            Some(_) => is_rationed && (breaker || passes.is_some()),
        };
        let need = HealthNeed {
            failure,
            attempts: call.attempts,
            retries: call.limits.retries,
            passes,
            breaker,
            willing,
        };
        if !is_gated {
            leg.health.withdraw(health);
        } else if let answer @ (Answer::Wait(_) | Answer::Denied(_)) =
            leg.health.ask(health, &need, waker, now)
        {
            let is_open =
                breaker && (failure.is_none() || config.live.budget.gates.is_down(leg.host, now));
            return (answer, if is_open { WaitCause::Breaker } else { WaitCause::Budget });
        }
        match config.settings.throttle {
            true => (self.ask_throttle(config, call, waker, now), WaitCause::Throttle),
            false => (self.ask_retry_pace(config, call, willing, waker, now), WaitCause::Budget),
        }
    }

    fn ask_to_copy(
        &mut self,
        call: &Asking<'_>,
        passes: Option<u32>,
        waker: Option<&Waker>,
        now: Time,
    ) -> Answer {
        let leg = self.next.as_mut().filter(|leg| leg.cause == Cause::Copy && !self.copies_freely);
        let (Some(leg), Some(passes)) = (leg, passes) else { return Answer::Go(None) };
        let ticket = leg.copy.get_or_insert_with(|| Box::new(Ticket::new(leg.host)));
        let need = CopyNeed { attempts: call.attempts, may_probe: passes > 0 };
        let answer = ticket.ask(&leg.budget.gates.silences, &need, waker, now);
        self.copies_freely = ticket.permit() == Some(0);
        answer
    }

    fn ask_throttle(
        &mut self,
        config: &Config,
        call: &Asking<'_>,
        waker: Option<&Waker>,
        now: Time,
    ) -> Answer {
        let (throttles, limits) = (&config.live.budget.gates.throttles, call.limits);
        let repeatable =
            limits.retries > 0 && matches!(limits.repeat, Repeat::Always | Repeat::IfRefused);
        let need = ThrottleNeed {
            path: self.path,
            repeatable,
            is_last_try: self.refusals.is_last_try(),
            deadline: call.deadline,
            held_since: self.held_since,
        };
        let leg = self.leg();
        if !throttles.may_hold(leg.host) {
            return Answer::Go(None);
        }
        let ticket =
            leg.throttle.get_or_insert_with(|| limit_ticket(config, call.request, leg.host));
        let answer = ticket.ask(throttles, &need, waker, now);
        if let Answer::Wait(_) = answer {
            self.held_since = self.held_since.min(now);
        }
        answer
    }

    fn ask_retry_pace(
        &mut self,
        config: &Config,
        call: &Asking<'_>,
        willing: Willing,
        waker: Option<&Waker>,
        now: Time,
    ) -> Answer {
        let need = RetryNeed {
            attempts: call.attempts,
            refusals: self.refused,
            is_last: call.limits.retries > 1 && call.tries == call.limits.retries,
            passes: config.live.budget.passes,
            deadline: call.deadline,
            willing,
        };
        let leg = self.leg();
        if config.settings.no_budget || leg.cause != Cause::Retry(Failure::Limit) {
            return Answer::Go(None);
        }
        let ticket =
            leg.retry_pace.get_or_insert_with(|| limit_ticket(config, call.request, leg.host));
        ticket.ask(&config.live.budget.gates.retry_paces, &need, waker, now)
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
            (leg.host, leg.health) = (host, Ticket::new(host));
            (leg.copy, leg.throttle, leg.retry_pace) = (None, None, None);
        }
        moved
    }

    /// Notes that an attempt goes out, to `moved_to` if that is not the request's own URI.
    pub(super) fn sending(&mut self, moved_to: Option<&Uri>, now: Time) -> Box<Leg> {
        let mut leg = self.next.take().expect("an attempt is planned");
        if let Some(mut ticket) = leg.copy.take() {
            // Its tokens are spent, however it ends.
            ticket.report(&leg.budget.gates.silences, false, None, now, |_, _, _| ());
        }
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
        leg.budget.gates.slowness(leg.host, self.path, now)
    }

    /// Tells the host of an answer that came after `silence`.
    pub(super) fn answered(&self, leg: &Leg, silence: Duration, wins: bool, now: Time) {
        let (silences, copy_won) = (&leg.budget.gates.silences, wins && leg.cause == Cause::Copy);
        if silence > OVERDUE || silences.may_hold(leg.host) {
            let hear = |host: &mut Silence, _, _| host.answered(self.path, silence, copy_won, now);
            Ticket::new(leg.host).report(silences, false, None, now, hear);
        }
    }

    /// What the host is told of an attempt. An error that no retry can help says nothing about it.
    pub(super) fn report_on(
        &self,
        config: &Config,
        attempt: &Attempt<'_>,
        verdict: &Verdict,
        answered_by: Option<&str>,
        sent: Time,
    ) -> Option<Report> {
        let (settings, responded) = (&config.settings, attempt.outcome.is_answer());
        let report = Report { path: self.path, sent, responded, ..Report::default() };
        let obeyed = match *verdict {
            Verdict::Transient { delay, .. } if settings.retry_after() != RetryAfter::Ignore => {
                delay
            }
            _ => None,
        };
        let failure = verdict.is_transient().then(|| Failure::of(attempt, obeyed));
        // A member that is closed for a while is no reason to slow down with the others.
        let is_closed =
            self.group.is_some() && attempt.status().is_some_and(|it| it.is_server_error());
        let failure = failure
            .map(|it| if is_closed && it == Failure::Limit { Failure::Overload } else { it });
        let headers =
            attempt.response().filter(|_| settings.throttle).map(|response| response.headers);
        let quota = headers.and_then(|headers| parse_quota(headers, || attempt.wall_time()));
        let origin = |uri: &Uri| Origin::of_uri(uri).map(Origin::key);
        let is_foreign =
            |url: &str| url.parse().is_ok_and(|url| origin(&url) != origin(attempt.sent_to()));
        if (failure == Some(Failure::Limit) || quota.is_some())
            && answered_by.is_some_and(is_foreign)
        {
            // The limit is that of a redirect's target.
            return Some(Report { failure: failure.map(|_| Failure::Fault), ..report });
        }
        // Without the throttle, a crowd is not held for longer than a lone call's retries last.
        let longest =
            if settings.throttle { Duration::MAX } else { settings.max_delay.saturating_mul(3) };
        let delay = obeyed.map(|delay| delay.min(longest));
        (verdict.is_transient() || responded).then_some(Report { failure, delay, quota, ..report })
    }

    /// Tells the host how an attempt went. Its leg becomes that of any retry, in place of one that
    /// was planned. If the throttle takes it for a refusal, says whether the call should go on.
    pub(super) fn attempt_ended(
        &mut self,
        config: &Config,
        request: &RequestHead,
        leg: Box<Leg>,
        report: Option<Report>,
        now: Time,
    ) -> Option<bool> {
        let (leg, gates) = (self.next.insert(leg), &*config.live.budget.gates);
        gates.sweep(now);
        let Some(report) = report else {
            leg.hand_in();
            return None;
        };
        let (is_limit, stays) = (report.failure == Some(Failure::Limit), report.failure.is_some());
        leg.cause = report.failure.map_or(Cause::First, Cause::Retry);
        self.refused += u32::from(is_limit);
        if !is_limit {
            leg.report_to_member(config, &report, now);
        }
        let (member, host) = (leg.member.take(), leg.host);
        // A healthy host's name is never needed. A group's must not be read under a table's lock.
        let name = match (&self.group, &member) {
            _ if !(stays || report.quota.is_some() || gates.health.may_hold(host)) => None,
            (Some(group), Some(_)) => Some(group.name()),
            _ => leg.name(request),
        };
        let changed = |change: Option<_>| {
            change
                .into_iter()
                .for_each(|change| events::host_changed(config, host, name.as_deref(), change));
        };

        let mut is_shedding = false;
        if is_limit {
            leg.health.hand_in(&gates.health);
        } else if stays || gates.health.may_hold(host) {
            changed(leg.health.report(
                &gates.health,
                stays,
                name.as_ref(),
                now,
                |health, permit, crowd| {
                    let change = health.hear(&report, permit, crowd, false, now);
                    is_shedding = health.is_shedding();
                    change
                },
            ));
        }

        if !config.settings.throttle {
            if is_limit || !stays && gates.retry_paces.may_hold(host) {
                let ticket =
                    leg.retry_pace.get_or_insert_with(|| limit_ticket(config, request, host));
                let hear =
                    |pace: &mut RetryPace, permit, crowd| pace.hear(&report, permit, crowd, now);
                changed(ticket.report(&gates.retry_paces, stays, name.as_ref(), now, hear));
            } else if let Some(ticket) = &mut leg.retry_pace {
                ticket.hand_in(&gates.retry_paces);
            }
            return None;
        }
        if !stays {
            gates.tally.count(host, report.sent);
        }
        let may_be_refusal = is_limit || report.failure == Some(Failure::Overload);
        if !(may_be_refusal || report.quota.is_some() || gates.throttles.may_hold(host)) {
            return None;
        }
        let ticket = leg.throttle.get_or_insert_with(|| limit_ticket(config, request, host));
        let signs = (gates.tally.read(host, report.sent), is_shedding || self.refusals.are_many());
        let (change, last_accepted) = ticket.report(
            &gates.throttles,
            stays,
            name.as_ref(),
            now,
            |throttle, permit, crowd| {
                (throttle.hear(&report, permit, crowd, signs, now), throttle.last_accepted())
            },
        );
        changed(change);
        let refusal = self.refusals.note(&report, last_accepted, now)?;
        self.held_since = self.held_since.min(now);
        Some(refusal)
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
            throttle: None,
            retry_pace: None,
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
        let gates = &self.budget.gates;
        self.health.hand_in(&gates.health);
        self.copy.iter_mut().for_each(|ticket| ticket.hand_in(&gates.silences));
        self.throttle.iter_mut().for_each(|ticket| ticket.hand_in(&gates.throttles));
        self.retry_pace.iter_mut().for_each(|ticket| ticket.hand_in(&gates.retry_paces));
    }
}

impl Drop for Leg {
    fn drop(&mut self) {
        self.hand_in();
    }
}

/// A ticket to the rate limit that the request counts against.
fn limit_ticket<C: Controller>(
    config: &Config,
    request: &RequestHead,
    host: Key,
) -> Box<Ticket<C>> {
    Box::new(Ticket::new(match &config.hooks.rate_limit_key {
        Some(identify) => host.for_tenant(|hasher| identify(request, hasher)),
        None => host.for_credentials(request),
    }))
}
