//! Where one call's attempts go, and which gates they must pass. Each has a [`Leg`] for that.

use std::{
    sync::{Arc, Mutex},
    task::Waker,
    time::Duration,
};

use http::{Request, Uri};

use super::{
    config::Config,
    leg::{Cause, Leg, LimitKey},
    limits::Limits,
    neighbours::{HedgeLink, Mirror},
};
use crate::{
    host::{
        Answer, Choice, CopyNeed, Endpoints, HealthNeed, Key, Member, Origin, Path, Refusals,
        Report, RetryNeed, Standing, ThrottleNeed, Willing, lock, remove_secrets,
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
    group: Option<Box<Grouped>>,
    refusals: Refusals,
    /// This is the one call a minute whose copies need no token.
    copies_freely: bool,
    /// The next attempt's leg. Until that is sent, it still names the attempt before it.
    next: Option<Box<Leg>>,
}

/// A call that belongs to a group.
struct Grouped {
    endpoints: Endpoints,
    /// The origin that the request named, and how much of its path is a member's prefix.
    named: Option<Key>,
    prefix_len: usize,
    tried: Vec<Key>,
}

impl Grouped {
    /// The place of the member that began a download. Its last retry may go to another.
    fn stays_at(&self, call: &Asking<'_>) -> Option<u64> {
        let wanted = call.request.extensions().get::<Mirror>()?.wanted;
        wanted.filter(|_| self.tried.is_empty() || call.tries < call.limits.retries)
    }
}

/// A call that wants to send its next attempt.
pub(super) struct Asking<'a> {
    pub(super) config: &'a Config,
    pub(super) request: &'a RequestHead,
    pub(super) limits: &'a Limits,
    /// How many attempts it has made, and how many count against its retries.
    pub(super) attempts: u32,
    pub(super) tries: u32,
    /// How long it would be waiting anyway.
    pub(super) backoff: Duration,
    pub(super) deadline: Time,
}

impl Asking<'_> {
    fn willing(&self) -> Willing {
        let (patience, to_queue) =
            (self.config.live.budget.patience, self.config.settings.throttle);
        Willing { patience, backoff: self.backoff, to_queue }
    }
}

impl Route {
    /// A call that has `resumed` a download starts with a retry.
    pub(super) fn new(config: &Config, request: &RequestHead, resumed: bool) -> Self {
        let named = Origin::of_request(request).map(Origin::key);
        let group = config.live.endpoints.as_ref().and_then(|endpoints| {
            let prefix_len = endpoints.locate(named, request.path())?;
            Some(Box::new(Grouped {
                endpoints: endpoints.clone(),
                named,
                prefix_len,
                tried: Vec::new(),
            }))
        });
        let host = group.as_ref().map(|group| group.endpoints.key).or(named);
        let cause = if resumed { Cause::Retry(Failure::Fault) } else { Cause::First };
        let leg =
            Leg::new(config, host.unwrap_or(config.live.unnamed_host), Path::of(request), cause);
        Self { group, refusals: Refusals::default(), copies_freely: false, next: Some(leg) }
    }

    fn leg(&mut self) -> &mut Leg {
        self.next.as_mut().expect("an attempt is planned")
    }

    /// The group and the next attempt's leg, unless a hook has taken that attempt out of the group.
    fn grouped(&self) -> Option<(&Grouped, &Leg)> {
        self.group
            .as_deref()
            .zip(self.next.as_deref())
            .filter(|(group, leg)| group.endpoints.key == leg.host)
    }

    pub(super) fn is_planning(&self) -> bool {
        self.next.is_some()
    }

    /// Plans a copy of the attempt that is on the `silent` leg.
    pub(super) fn plan_copy(&mut self, config: &Config, silent: &Leg) {
        let host = self.group.as_ref().map_or(silent.host, |group| group.endpoints.key);
        self.next.get_or_insert_with(|| {
            let mut leg = Leg::new(config, host, silent.path, Cause::Copy);
            (leg.moved_to, leg.name) = (silent.moved_to.clone(), silent.name.clone());
            leg
        });
    }

    pub(super) fn drop_plan(&mut self) {
        self.next = None;
    }

    /// The standing of the best member that the call has not tried, and that is not aside.
    pub(super) fn best_untried(&self, now: Time) -> Option<Standing> {
        let (group, leg) = self.grouped()?;
        let untried =
            |member: &Member, standing| (!group.tried.contains(&member.key)).then_some(standing);
        group.endpoints.least(&leg.gates, now, untried)
    }

    /// How soon another member can take the retry, if the call need not wait for the one that failed.
    pub(super) fn failover_in(&self, call: &Asking<'_>, now: Time) -> Option<Duration> {
        let (group, leg) = self.grouped().filter(|(group, _)| group.stays_at(call).is_none())?;
        if leg.cause != Cause::Retry(Failure::Limit) {
            return self.best_untried(now).map(|_| Duration::ZERO);
        }
        // The members may share a quota after all, so the last retry waits out the delay.
        (call.tries < call.limits.retries).then_some(())?;
        let limit = LimitKey::new(call.config, call.request);
        group
            .endpoints
            .least(&leg.gates, now, |member, _| Some(self.free_at(call, &limit, member, now) - now))
    }

    /// Asks each gate in turn for leave to send the next attempt. Also says which one answered.
    pub(super) fn ask(
        &mut self,
        call: &Asking<'_>,
        waker: Option<&Waker>,
        now: Time,
    ) -> (Answer, WaitCause) {
        match self.ask_budget(call, waker, now) {
            (Answer::Go(_), _) => {}
            held => return held,
        }
        // A member is chosen only now, when it is known which are back.
        let (limit, mut passed) = (LimitKey::new(call.config, call.request), Vec::new());
        if self.leg().member.is_none() {
            self.choose_member(call, &limit, &passed, Time::NEVER, now);
        }
        let cause =
            if call.config.settings.throttle { WaitCause::Throttle } else { WaitCause::Budget };
        loop {
            let answer = self.ask_limit(call, &limit, waker, now);
            let leg = self.next.as_deref().expect("an attempt is planned");
            let Some(member) = &leg.member else { return (answer, cause) };
            // A member that turns the call away, or has asked for a pause, is left for a better one.
            let better_before = match answer {
                Answer::Denied(_) if cause == WaitCause::Throttle => Time::NEVER,
                Answer::Wait(_) => leg.gates.paused_until(limit.at(member.key, Some(member)), now),
                _ => Time::LONG_AGO,
            };
            if better_before <= now {
                return (answer, cause);
            }
            passed.push(member.key);
            if !self.choose_member(call, &limit, &passed, better_before, now) {
                return (answer, cause);
            }
        }
    }

    /// Asks the gates that spare a host which is failing or silent.
    fn ask_budget(
        &mut self,
        call: &Asking<'_>,
        waker: Option<&Waker>,
        now: Time,
    ) -> (Answer, WaitCause) {
        let (settings, cause) = (&call.config.settings, self.leg().cause);
        // A member that has not been failing has no need of the budget's protection.
        let is_rationed = cause != Cause::First && self.best_untried(now) != Some(Standing::Well);
        let passes =
            Some(call.config.live.budget.passes).filter(|_| is_rationed && !settings.no_budget);
        if let (Cause::Copy, Some(passes), false) = (cause, passes, self.copies_freely) {
            let need = CopyNeed { attempts: call.attempts, may_probe: passes > 0 };
            match self.leg().ask_silence(&need, waker, now) {
                (Answer::Go(_), is_free) => self.copies_freely = is_free,
                (held, _) => return (held, WaitCause::Budget),
            }
        }
        let (failure, breaker) = match cause {
            Cause::Retry(Failure::Limit) | Cause::First | Cause::Copy => {
                (None, settings.circuit_breaker)
            }
            Cause::Retry(failure) => (Some(failure), settings.circuit_breaker && is_rationed),
        };
        let (leg, attempts, retries) = (self.leg(), call.attempts, call.limits.retries);
        let need = HealthNeed {
            path: leg.path,
            failure,
            attempts,
            retries,
            passes,
            breaker,
            willing: call.willing(),
        };
        let is_gated = breaker || failure.is_some() && passes.is_some();
        let (answer, is_open) = leg.ask_health(is_gated.then_some(&need), waker, now);
        (answer, if is_open || failure.is_none() { WaitCause::Breaker } else { WaitCause::Budget })
    }

    fn ask_limit(
        &mut self,
        call: &Asking<'_>,
        limit: &LimitKey<'_>,
        waker: Option<&Waker>,
        now: Time,
    ) -> Answer {
        if call.config.settings.throttle {
            let need = self.throttle_need(call);
            let answer = self.leg().ask_throttle(limit, &need, waker, now);
            if let Answer::Wait(_) = answer {
                self.refusals.held(now);
            }
            return answer;
        }
        if call.config.settings.no_budget || self.leg().cause != Cause::Retry(Failure::Limit) {
            return Answer::Go(None);
        }
        let need = RetryNeed {
            attempts: call.attempts,
            refusals: self.refusals.count,
            is_last: call.limits.retries > 1 && call.tries == call.limits.retries,
            passes: call.config.live.budget.passes,
            deadline: call.deadline,
            willing: call.willing(),
        };
        self.leg().ask_retry_pace(limit, &need, waker, now)
    }

    fn throttle_need(&self, call: &Asking<'_>) -> ThrottleNeed {
        let Limits { retries, repeat, .. } = *call.limits;
        ThrottleNeed {
            path: self.next.as_ref().expect("an attempt is planned").path,
            repeatable: retries > 0 && matches!(repeat, Repeat::Always | Repeat::IfRefused),
            is_last_try: self.refusals.is_last_try(),
            deadline: call.deadline,
            held_since: self.refusals.held_since,
        }
    }

    /// When a member's rate limit has room for the call.
    fn free_at(&self, call: &Asking<'_>, limit: &LimitKey<'_>, member: &Member, now: Time) -> Time {
        let (gates, key) = (&call.config.live.budget.gates, || limit.at(member.key, Some(member)));
        let need = self.throttle_need(call);
        match call.config.settings.throttle {
            true if gates.throttles.may_hold(member.key) => {
                gates.throttles.update(key(), now, |gate| {
                    let waiting = gate.waiting();
                    gate.controller.free_at(&need, waiting, now)
                })
            }
            false if gates.retry_paces.may_hold(member.key) => {
                gates.retry_paces.update(key(), now, |gate| gate.controller.free_at(need.path))
            }
            _ => Time::LONG_AGO,
        }
    }

    /// Gives the next attempt a member that it has not `passed`, and that is free `before` then.
    /// Says whether there was one.
    fn choose_member(
        &mut self,
        call: &Asking<'_>,
        limit: &LimitKey<'_>,
        passed: &[Key],
        before: Time,
        now: Time,
    ) -> bool {
        let Some((group, leg)) = self.grouped() else { return false };
        let stay = group.stays_at(call);
        if call.config.hooks.rate_limit_key.is_some() {
            // The user's hook must not run under the group's lock.
            limit.tenant();
        }
        let free_at = |member: &Member| {
            let is_open_to_it =
                passed.is_empty() || stay.is_none() && !passed.contains(&member.key);
            Some(self.free_at(call, limit, member, now))
                .filter(|&at| is_open_to_it && (passed.is_empty() || at < before))
        };
        let repeatable = call.limits.repeat == Repeat::Always && call.tries < call.limits.retries;
        let choice = Choice { tried: &group.tried, stay, repeatable, free_at: &free_at };
        group
            .endpoints
            .choose(&leg.gates, &choice, now)
            .map(|member| self.leg().move_to_member(member))
            .is_some()
    }

    /// Moves the request's own `uri` to the next attempt's member, if it has one.
    pub(super) fn address(&self, uri: &mut Uri) {
        if let Some((group, Leg { member: Some(member), .. })) = self.grouped() {
            member.address(uri, group.prefix_len);
        }
    }

    /// Follows the URI that a hook has left. Says whether the leave was another host's.
    pub(super) fn follow(&mut self, config: &Config, uri: &Uri) -> bool {
        let (host, leg) =
            (Origin::of_uri(uri).map_or(config.live.unnamed_host, Origin::key), self.leg());
        let is_moved = leg.member.as_ref().map_or(host != leg.host, |member| !member.receives(uri));
        if is_moved {
            leg.move_to_host(host);
        }
        is_moved
    }

    /// Notes that `request` goes out, and gives its leg. `is_prepared` says that a hook has made it.
    pub(super) fn sending<B>(
        &mut self,
        request: &mut Request<B>,
        is_prepared: bool,
        now: Time,
    ) -> Box<Leg> {
        let mut leg = self.take_leg();
        leg.sending((is_prepared || leg.member.is_some()).then(|| request.uri()), now);
        if let Some(group) = &mut self.group {
            let (origin, has_headers) = match &leg.member {
                Some(member) => (member.origin, member.has_headers()),
                None => (leg.host, group.endpoints.has_headers_at(leg.host)),
            };
            if has_headers && Some(origin) != group.named {
                remove_secrets(request.headers_mut());
            }
            group.tried.drain(..group.tried.len().saturating_sub(MAX_TRIED));
            group.tried.extend(leg.member.as_ref().map(|member| member.key));
        }
        if leg.member.is_some() || leg.gauged.metrics {
            let group = self.group.as_ref().zip(leg.member.as_ref()).map(|(group, member)| {
                (group.endpoints.clone(), member.origin, member.is_plain().then_some(member.key))
            });
            let link = HedgeLink {
                group,
                gates: leg.gates.clone(),
                gauged: leg.gauged,
                winner: Mutex::default(),
            };
            request.extensions_mut().insert(leg.hedge.insert(Arc::new(link)).clone());
        }
        leg
    }

    pub(super) fn take_leg(&mut self) -> Box<Leg> {
        self.next.take().expect("an attempt is planned")
    }

    /// If another member's hedge won, the attempt becomes that member's, and the first has failed.
    pub(super) fn credit_hedge(&mut self, leg: &mut Leg, sent: Time, now: Time) {
        let Some(winner) = leg.hedge.take().and_then(|link| lock(&link.winner).take()) else {
            return;
        };
        if leg.member.as_ref().is_some_and(|loser| loser.key != winner.key) {
            self.group.iter_mut().for_each(|group| group.tried.push(winner.key));
            leg.report_to_member(&leg.silent_since(sent), now);
        }
        leg.moved_to.iter_mut().for_each(|uri| winner.address(uri, 0));
        leg.name = Some(winner.name.clone());
        leg.move_to_member(winner);
    }

    /// Tells the host how an attempt went. Its leg becomes that of any retry, in place of one that
    /// was planned. If the throttle takes it for a refusal, says whether the call should go on.
    pub(super) fn attempt_ended(
        &mut self,
        config: &Config,
        request: &RequestHead,
        mut leg: Box<Leg>,
        report: Option<Report>,
        now: Time,
    ) -> Option<bool> {
        leg.gates.sweep(now);
        let (limit, mut refusal) = (LimitKey::new(config, request), None);
        if let Some(report) = &report {
            leg.cause = report.failure.map_or(Cause::First, Cause::Retry);
            self.refusals.count += u32::from(report.failure == Some(Failure::Limit));
            let is_shedding = leg.report_to_health(report, |leg| self.host_name(leg, request), now);
            if config.settings.throttle {
                let accepted = leg.report_to_throttle(
                    &limit,
                    report,
                    is_shedding || self.refusals.are_many(),
                    now,
                );
                refusal = accepted.and_then(|accepted| self.refusals.note(report, accepted, now));
            } else {
                leg.report_to_retry_pace(&limit, report, now);
            }
        } else {
            leg.hand_in();
        }
        match &self.group {
            // A hook moves one attempt, and not the call.
            Some(group) if leg.host != group.endpoints.key => leg.move_to_host(group.endpoints.key),
            _ => leg.member = None,
        }
        self.next = Some(leg);
        refusal
    }

    /// The name of the host or group whose health the attempt on `leg` depends on.
    pub(super) fn host_name(&self, leg: &mut Leg, request: &RequestHead) -> Option<Arc<str>> {
        match &self.group {
            Some(group) if leg.member.is_some() => Some(group.endpoints.name()),
            _ => leg.name(request),
        }
    }

    /// The URI of the attempt that the next one follows, if that is not the request's own.
    pub(super) fn moved_to(&self) -> Option<&Uri> {
        self.next.as_ref()?.moved_to.as_deref()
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

/// What the host is told of an attempt. An error that no retry can help says nothing about it.
/// `answered_by` is the URL that a client which follows redirects ended at.
pub(super) fn report_on(
    config: &Config,
    attempt: &Attempt<'_>,
    verdict: &Verdict,
    answered_by: Option<&str>,
    (path, sent): (Path, Time),
) -> Option<Report> {
    let (settings, responded) = (&config.settings, attempt.outcome.is_answer());
    let report = Report { path, sent, responded, ..Report::default() };
    let obeyed = match *verdict {
        Verdict::Transient { delay, .. } if settings.retry_after() != RetryAfter::Ignore => delay,
        _ => None,
    };
    let failure = verdict.is_transient().then(|| Failure::of(attempt, obeyed));
    let headers = attempt.response().filter(|_| settings.throttle).map(|response| response.headers);
    let quota = headers.and_then(|headers| parse_quota(headers, || attempt.wall_time()));
    let origin = |uri: &Uri| Origin::of_uri(uri).map(Origin::key);
    let is_foreign =
        |url: &str| url.parse().is_ok_and(|url| origin(&url) != origin(attempt.sent_to()));
    if (failure == Some(Failure::Limit) || quota.is_some()) && answered_by.is_some_and(is_foreign) {
        // The limit is that of a redirect's target.
        return Some(Report { failure: failure.map(|_| Failure::Fault), ..report });
    }
    // Without the throttle, a crowd is not held for longer than a lone call's retries last.
    let longest =
        if settings.throttle { Duration::MAX } else { settings.max_delay.saturating_mul(3) };
    let delay = obeyed.map(|delay| delay.min(longest));
    (verdict.is_transient() || responded).then_some(Report { failure, delay, quota, ..report })
}
