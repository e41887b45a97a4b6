//! One attempt's dealings with its host: its leave from each gate, and its report to each.

use std::{sync::Arc, task::Waker, time::Duration};

use http::Uri;

use super::{
    config::Config,
    events::{self, Gauged},
    neighbours::HedgeLink,
};
use crate::{
    host::{
        Answer, Change, Controller, CopyNeed, Gates, Health, HealthNeed, Key, Lease, Member,
        OVERDUE, Origin, Path, Report, RetryNeed, RetryPace, Silence, Throttle, ThrottleNeed,
        Ticket,
    },
    policy::Failure,
    replay::RequestHead,
    time::Time,
};

/// Dropping it gives back whatever it holds.
pub(super) struct Leg {
    pub(super) gates: Arc<Gates>,
    pub(super) gauged: Gauged,
    /// The host, or the group, whose health it depends on.
    pub(super) host: Key,
    /// The host, or the member, whose rate limit it counts against.
    limited_by: Key,
    pub(super) path: Path,
    pub(super) cause: Cause,
    health: Ticket<Health>,
    copy: Option<Box<Ticket<Silence>>>,
    throttle: Option<Box<Ticket<Throttle>>>,
    retry_pace: Option<Box<Ticket<RetryPace>>>,
    pub(super) member: Option<Lease>,
    pub(super) hedge: Option<Arc<HedgeLink>>,
    /// Its URI, if that is not the request's own.
    pub(super) moved_to: Option<Box<Uri>>,
    /// Its origin, once someone has asked for it.
    pub(super) name: Option<Arc<str>>,
}

/// Why an attempt is sent.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cause {
    First,
    Retry(Failure),
    Copy,
}

impl Leg {
    pub(super) fn new(config: &Config, host: Key, path: Path, cause: Cause) -> Box<Self> {
        Box::new(Self {
            gates: config.live.budget.gates.clone(),
            gauged: Gauged::of(config),
            host,
            limited_by: host,
            path,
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

    pub(super) fn move_to_host(&mut self, host: Key) {
        self.hand_in();
        (self.host, self.health, self.copy, self.member) = (host, Ticket::new(host), None, None);
        (self.limited_by, self.throttle, self.retry_pace) = (host, None, None);
    }

    pub(super) fn move_to_member(&mut self, member: Lease) {
        if member.key != self.limited_by {
            self.hand_in_limits();
            (self.limited_by, self.throttle, self.retry_pace) = (member.key, None, None);
        }
        self.member = Some(member);
    }

    /// Also says whether the copy goes without paying.
    pub(super) fn ask_silence(
        &mut self,
        need: &CopyNeed,
        waker: Option<&Waker>,
        now: Time,
    ) -> (Answer, bool) {
        let ticket = self.copy.get_or_insert_with(|| Box::new(Ticket::new(self.host)));
        (ticket.ask(&self.gates.silences, need, waker, now), ticket.permit() == Some(0))
    }

    /// Also says whether an open circuit is in the way. With no `need`, nothing is.
    pub(super) fn ask_health(
        &mut self,
        need: Option<&HealthNeed>,
        waker: Option<&Waker>,
        now: Time,
    ) -> (Answer, bool) {
        let health = &self.gates.health;
        let Some(need) = need.filter(|need| need.failure.is_some() || health.may_hold(self.host))
        else {
            self.health.withdraw(health);
            return (Answer::Go(None), false);
        };
        let answer = self.health.ask(health, need, waker, now);
        let is_open =
            || health.update(self.host, now, |gate| gate.controller.circuit_opened(need).is_some());
        let is_open = need.breaker && !matches!(answer, Answer::Go(_)) && is_open();
        (answer, is_open)
    }

    pub(super) fn ask_throttle(
        &mut self,
        limit: &LimitKey<'_>,
        need: &ThrottleNeed,
        waker: Option<&Waker>,
        now: Time,
    ) -> Answer {
        if !self.gates.throttles.may_hold(self.limited_by) {
            return Answer::Go(None);
        }
        let ticket =
            self.throttle.get_or_insert_with(|| limit.ticket(self.limited_by, &self.member));
        ticket.ask(&self.gates.throttles, need, waker, now)
    }

    pub(super) fn ask_retry_pace(
        &mut self,
        limit: &LimitKey<'_>,
        need: &RetryNeed,
        waker: Option<&Waker>,
        now: Time,
    ) -> Answer {
        let ticket =
            self.retry_pace.get_or_insert_with(|| limit.ticket(self.limited_by, &self.member));
        ticket.ask(&self.gates.retry_paces, need, waker, now)
    }

    /// Notes that the attempt goes out, to `moved_to` if that is not the request's own URI.
    pub(super) fn sending(&mut self, moved_to: Option<&Uri>, now: Time) {
        if let Some(mut ticket) = self.copy.take() {
            // A copy's tokens are spent, however it ends.
            ticket.report(&self.gates.silences, false, None, now, |_, _, _| ());
        }
        if moved_to.is_some() || self.moved_to.is_some() {
            self.moved_to = moved_to.cloned().map(Box::new);
            self.name = self.member.as_ref().map(|member| member.name.clone());
        }
    }

    /// The longest that the request's path has lately taken to answer, if that was long.
    pub(super) fn slowness(&self, now: Time) -> Duration {
        self.gates.slowness(self.host, self.path, now)
    }

    /// Tells the host of an answer that came after `silence`, and `wins` the call or not.
    pub(super) fn answered(&self, silence: Duration, wins: bool, now: Time) {
        if silence > OVERDUE || self.gates.silences.may_hold(self.host) {
            let copy_won = wins && self.cause == Cause::Copy;
            let hear = |host: &mut Silence, _, _| host.answered(self.path, silence, copy_won, now);
            Ticket::new(self.host).report(&self.gates.silences, false, None, now, hear);
        }
    }

    /// The report on an attempt that has been silent since it was `sent`.
    pub(super) fn silent_since(&self, sent: Time) -> Report {
        Report { path: self.path, sent, failure: Some(Failure::Timeout), ..Report::default() }
    }

    pub(super) fn report_to_member(&self, report: &Report, now: Time) {
        self.member.iter().for_each(|member| {
            events::report_to_member(&self.gates, self.gauged, member, report, now)
        });
    }

    /// `name` is that of the host or group. Says whether the host is shedding load.
    pub(super) fn report_to_health(
        &mut self,
        report: &Report,
        name: impl FnOnce(&mut Self) -> Option<Arc<str>>,
        now: Time,
    ) -> bool {
        if report.failure == Some(Failure::Limit) {
            self.health.hand_in(&self.gates.health);
            return false;
        }
        self.report_to_member(report, now);
        if report.failure.is_none() && !self.gates.health.may_hold(self.host) {
            return false;
        }
        let (name, stays) = (name(self), report.failure.is_some());
        let (change, is_shedding) = self.health.report(
            &self.gates.health,
            stays,
            name.as_ref(),
            now,
            |health, permit, crowd| (health.hear(report, permit, crowd, now), health.is_shedding()),
        );
        self.tell(change, name);
        is_shedding
    }

    pub(super) fn report_to_retry_pace(
        &mut self,
        limit: &LimitKey<'_>,
        report: &Report,
        now: Time,
    ) {
        let is_refusal = report.failure == Some(Failure::Limit);
        if !(is_refusal
            || report.failure.is_none() && self.gates.retry_paces.may_hold(self.limited_by))
        {
            return self.hand_in_limits();
        }
        let name = is_refusal.then(|| self.name(limit.request)).flatten();
        let ticket =
            self.retry_pace.get_or_insert_with(|| limit.ticket(self.limited_by, &self.member));
        let hear = |pace: &mut RetryPace, permit, crowd| pace.hear(report, permit, crowd, now);
        let change = ticket.report(&self.gates.retry_paces, is_refusal, name.as_ref(), now, hear);
        self.tell(change, name);
    }

    /// Says when the limit last accepted an attempt, if the throttle had anything to hear.
    pub(super) fn report_to_throttle(
        &mut self,
        limit: &LimitKey<'_>,
        report: &Report,
        is_shedding: bool,
        now: Time,
    ) -> Option<Time> {
        if report.failure.is_none() {
            self.gates.tally.count(self.limited_by, report.sent);
        }
        let is_news = matches!(report.failure, Some(Failure::Limit | Failure::Overload))
            || report.quota.is_some();
        (is_news || self.gates.throttles.may_hold(self.limited_by)).then_some(())?;
        let name = is_news.then(|| self.name(limit.request)).flatten();
        let signs = (self.gates.tally.read(self.limited_by, report.sent), is_shedding);
        let ticket =
            self.throttle.get_or_insert_with(|| limit.ticket(self.limited_by, &self.member));
        let (change, last_accepted) = ticket.report(
            &self.gates.throttles,
            report.failure.is_some(),
            name.as_ref(),
            now,
            |it, permit, crowd| (it.hear(report, permit, crowd, signs, now), it.last_accepted()),
        );
        self.tell(change, name);
        Some(last_accepted)
    }

    fn tell(&self, change: Option<Change>, name: Option<Arc<str>>) {
        if let Some(change) = change {
            events::host_changed(&self.gates, self.gauged, self.host, name.as_deref(), change);
        }
    }

    pub(super) fn name(&mut self, request: &RequestHead) -> Option<Arc<str>> {
        if self.name.is_none() {
            let origin =
                self.moved_to.as_deref().map_or(Origin::of_request(request), Origin::of_uri);
            self.name = origin.map(Origin::name);
        }
        self.name.clone()
    }

    pub(super) fn hand_in(&mut self) {
        self.health.hand_in(&self.gates.health);
        self.copy.iter_mut().for_each(|ticket| ticket.hand_in(&self.gates.silences));
        self.hand_in_limits();
    }

    fn hand_in_limits(&mut self) {
        self.throttle.iter_mut().for_each(|ticket| ticket.hand_in(&self.gates.throttles));
        self.retry_pace.iter_mut().for_each(|ticket| ticket.hand_in(&self.gates.retry_paces));
    }
}

impl Drop for Leg {
    fn drop(&mut self) {
        self.hand_in();
    }
}

/// Says which of a host's rate limits a request counts against.
pub(super) struct LimitKey<'a> {
    config: &'a Config,
    request: &'a RequestHead,
    /// Its part of the key, which is made at most once, and under no lock.
    tenant: std::cell::OnceCell<u64>,
}

impl<'a> LimitKey<'a> {
    pub(super) fn new(config: &'a Config, request: &'a RequestHead) -> Self {
        Self { config, request, tenant: Default::default() }
    }

    pub(super) fn tenant(&self) -> u64 {
        *self.tenant.get_or_init(|| match &self.config.hooks.rate_limit_key {
            Some(identify) => Key::hash_of(|hasher| identify(self.request, hasher)),
            None => Key::credentials_of(self.request),
        })
    }

    /// A member with headers has a credential of its own.
    pub(super) fn at(&self, host: Key, member: Option<&Member>) -> Key {
        let is_own =
            member.is_some_and(Member::has_headers) && self.config.hooks.rate_limit_key.is_none();
        if is_own { host } else { host.with_tenant(self.tenant()) }
    }

    fn ticket<C: Controller>(&self, host: Key, member: &Option<Lease>) -> Box<Ticket<C>> {
        Box::new(Ticket::new(self.at(host, member.as_deref())))
    }
}
