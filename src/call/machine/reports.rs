//! What the host's gates are told of the attempt that has just ended.

use std::time::Duration;

use http::Uri;

use super::Call;
use crate::{
    call::{changes::announce, leg::Cause},
    host::{Health, OVERDUE, Origin, Report, RetryPace, Silence, Throttle, Ticket},
    policy::{Attempt, Failure, Verdict, hints::parse_quota},
    settings::RetryAfter,
    time::Time,
};

impl Call {
    /// An error that no retry can help says nothing about the host, and has no report.
    /// `answered_by` is the URL that a client which follows redirects ended at.
    pub(super) fn report_on(
        &self,
        attempt: &Attempt<'_>,
        verdict: &Verdict,
        answered_by: Option<&str>,
    ) -> Option<Report> {
        let (settings, responded) = (&self.config.settings, attempt.outcome.is_answer());
        let report =
            Report { path: self.path, sent: self.next.sent, responded, ..Report::default() };
        let obeyed = match *verdict {
            Verdict::Transient { delay, .. } if settings.retry_after() != RetryAfter::Ignore => {
                delay
            }
            _ => None,
        };
        let failure = verdict.is_transient().then(|| Failure::of(attempt, obeyed));
        let response = attempt.response().filter(|_| settings.throttle);
        let quota = response.and_then(|head| parse_quota(head.headers, || attempt.wall_time()));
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

    /// Tells the host of an answer that came after `silence`, and `wins` the call or not.
    pub(super) fn tell_silence(&self, silence: Duration, wins: bool, now: Time) {
        let gates = &self.config.gates().silences;
        if silence > OVERDUE || gates.may_hold(self.next.host) {
            let copy_won = wins && self.next.cause == Cause::Copy;
            let hear = |host: &mut Silence, _, _| host.answered(self.path, silence, copy_won, now);
            Ticket::new(gates, self.next.host).report(false, None, now, hear);
        }
    }

    /// If the throttle takes the attempt for a refusal, says whether the call should go on.
    pub(super) fn tell_gates(&mut self, report: Option<Report>, now: Time) -> Option<bool> {
        self.config.gates().sweep(now);
        let Some(report) = report else {
            (self.next.health, self.next.throttle, self.next.retry_pace) = (None, None, None);
            return None;
        };
        self.next.cause = report.failure.map_or(Cause::First, Cause::Retry);
        self.refusals.count += u32::from(report.is_refusal());
        let is_shedding = self.tell_health(&report, now);
        if !self.config.settings.throttle {
            self.tell_retry_pace(&report, now);
            return None;
        }
        let accepted = self.tell_throttle(&report, is_shedding || self.refusals.are_many(), now)?;
        self.refusals.note(&report, accepted, now)
    }

    /// Says whether the host is shedding load.
    pub(super) fn tell_health(&mut self, report: &Report, now: Time) -> bool {
        let (gates, leg) = (&self.config.gates().health, &mut self.next);
        if report.is_refusal() {
            leg.health = None;
            return false;
        }
        leg.tell_member(&self.config, report, now);
        if report.failure.is_none() && !gates.may_hold(leg.host) {
            return false;
        }
        let group = self.group.as_ref().filter(|_| leg.member.is_some());
        let group = group.map(|group| group.endpoints.name());
        let name = group.as_ref().or(leg.name.as_ref());
        let hear = |health: &mut Health, permit, crowd| {
            (health.hear(report, permit, crowd, now), health.is_shedding())
        };
        let ticket = leg.health.get_or_insert_with(|| Ticket::new(gates, leg.host));
        let (change, is_shedding) = ticket.report(report.failure.is_some(), name, now, hear);
        announce(&self.config, leg.host, name.map(|name| &**name), change);
        is_shedding
    }

    fn tell_retry_pace(&mut self, report: &Report, now: Time) {
        let (gates, is_refusal) = (&self.config.gates().retry_paces, report.is_refusal());
        if !(is_refusal || report.failure.is_none() && gates.may_hold(self.next.limited_by)) {
            self.next.retry_pace = None;
            return;
        }
        let (limit, leg) = (self.limit(), &mut self.next);
        let hear = |pace: &mut RetryPace, permit, crowd| pace.hear(report, permit, crowd, now);
        let ticket = leg.retry_pace.get_or_insert_with(|| Ticket::new(gates, limit));
        let change = ticket.report(is_refusal, leg.name.as_ref(), now, hear);
        announce(&self.config, limit, leg.name.as_deref(), change);
    }

    /// Says when the limit last accepted an attempt, if the throttle had anything to hear.
    fn tell_throttle(&mut self, report: &Report, is_shedding: bool, now: Time) -> Option<Time> {
        let (gates, host) = (self.config.gates(), self.next.limited_by);
        if report.failure.is_none() {
            gates.tally.count(host, report.sent);
        }
        let is_news = matches!(report.failure, Some(Failure::Limit | Failure::Overload))
            || report.quota.is_some();
        (is_news || gates.throttles.may_hold(host)).then_some(())?;
        let (limit, leg) = (self.limit(), &mut self.next);
        let signs = (gates.tally.read(host, report.sent), is_shedding);
        let hear = |throttle: &mut Throttle, permit, crowd| {
            (throttle.hear(report, permit, crowd, signs, now), throttle.last_accepted)
        };
        let ticket = leg.throttle.get_or_insert_with(|| Ticket::new(&gates.throttles, limit));
        let (change, accepted) =
            ticket.report(report.failure.is_some(), leg.name.as_ref(), now, hear);
        announce(&self.config, limit, leg.name.as_deref(), change);
        Some(accepted)
    }
}
