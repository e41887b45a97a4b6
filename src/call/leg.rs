//! One attempt: where it goes, what it holds there, and when it was sent.

use std::sync::Arc;

use http::Uri;

use super::{changes::tell_member, config::Config, connection::Connection, neighbours::HedgeLink};
use crate::{
    host::{Health, Key, Lease, Report, RetryPace, Silence, Throttle, Ticket},
    policy::{Attempt, Failure},
    replay::Reader,
    time::Time,
};

/// Dropping it gives back whatever it holds.
#[derive(Default)]
pub(super) struct Leg {
    pub(super) cause: Cause,
    /// Its number, its origin, and its URI if that is not the request's own. Until it is sent, they
    /// are those of the attempt before it.
    pub(super) number: u32,
    pub(super) name: Option<Arc<str>>,
    pub(super) moved_to: Option<Box<Uri>>,

    /// The host, or the group, whose health it depends on.
    pub(super) host: Key,
    pub(super) health: Option<Box<Ticket<Health>>>,
    pub(super) silence: Option<Box<Ticket<Silence>>>,
    /// The host, or the member, whose rate limit it counts against.
    pub(super) limited_by: Key,
    pub(super) throttle: Option<Box<Ticket<Throttle>>>,
    pub(super) retry_pace: Option<Box<Ticket<RetryPace>>>,
    pub(super) member: Option<Lease>,

    pub(super) sent: Time,
    pub(super) reader: Reader,
    pub(super) connection: Connection,
    pub(super) hedge: Option<Arc<HedgeLink>>,
    /// Whether the policy allows a copy of it, once it has been asked.
    pub(super) may_copy: Option<bool>,
}

/// Why an attempt is sent.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Cause {
    #[default]
    First,
    Retry(Failure),
    Copy,
}

impl Leg {
    /// The plan for a copy of this attempt.
    pub(super) fn copy(&self) -> Self {
        let (number, name, moved_to) = (self.number, self.name.clone(), self.moved_to.clone());
        let (cause, host) = (Cause::Copy, self.host);
        Self { cause, number, name, moved_to, host, limited_by: host, ..Self::default() }
    }

    /// Gives back all that it holds, and becomes an attempt at `host`.
    pub(super) fn move_to_host(&mut self, host: Key) {
        (self.host, self.health, self.silence, self.member) = (host, None, None, None);
        (self.limited_by, self.throttle, self.retry_pace) = (host, None, None);
    }

    pub(super) fn move_to_member(&mut self, member: Lease) {
        if member.key != self.limited_by {
            (self.limited_by, self.throttle, self.retry_pace) = (member.key, None, None);
        }
        self.member = Some(member);
    }

    /// Turns what the first attempt would look like into this one.
    pub(super) fn describe<'a>(&'a self, first: Attempt<'a>) -> Attempt<'a> {
        Attempt { number: self.number, moved_to: self.moved_to.as_deref(), ..first }
    }

    /// The report on it, if it has been silent since it was sent.
    pub(super) fn silent(&self) -> Report {
        Report { sent: self.sent, failure: Some(Failure::Timeout), ..Report::default() }
    }

    pub(super) fn tell_member(&self, config: &Config, report: &Report, now: Time) {
        self.member.iter().for_each(|member| tell_member(config, member, report, now));
    }
}
