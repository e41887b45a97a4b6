//! What a gate's rules hear, and what they are asked.

use std::time::Duration;

use crate::{
    policy::{Failure, hints::Quota},
    time::Time,
};

/// A host that has been left alone for this long starts afresh.
pub(super) const FORGET_AFTER: Duration = Duration::from_secs(60);

/// Decides when attempts may go. The time is always an argument.
pub(crate) trait Rules: Default {
    /// The lane that a call waits in, and its rank there. The lowest rank goes first.
    fn rank(ask: &Ask) -> (usize, u32);

    /// Whether a call that has just come may pass those that wait.
    fn exempts(&self, _: &Ask) -> bool {
        false
    }

    /// Gives leave for one attempt, or says when to ask again if nothing else happens.
    fn admit(&mut self, ask: &Ask, crowd: Crowd, now: Time) -> Result<Permit, Time>;

    /// Why waiting is pointless for a call with `ahead` others before it, if it is.
    fn refuses(&self, ask: &Ask, ahead: usize, now: Time) -> Option<Refusal>;

    /// Whether a call that has run out of patience may send its attempt after all.
    fn reprieves(&mut self, _: &Ask) -> bool {
        false
    }

    /// Takes back a permit whose attempt was not sent, or was cancelled.
    fn give_back(&mut self, _: Permit) {}

    /// Hears how an attempt went.
    fn hear(&mut self, report: &Report, permit: Permit, crowd: Crowd, now: Time) -> Option<Change>;

    /// The last time at which the host served a call of the kind that waits. It may lie ahead.
    fn last_served(&self) -> Time;

    /// Whether the attempts in flight are likely to succeed, though none has yet.
    fn expects_success(&self, now: Time) -> bool;

    /// Whether the rules know anything that they would not know afresh.
    fn remembers(&self) -> bool;

    /// Whether all that they know is out of date.
    fn is_stale(&self, now: Time) -> bool;
}

/// A call's request to send one attempt.
#[derive(Clone, Copy)]
pub(crate) struct Ask {
    pub(crate) lane: Lane,
    /// How many attempts the call has made.
    pub(crate) attempts: u32,
    /// How many of them a rate limit has refused.
    pub(crate) refusals: u32,
    /// The attempt would be the last of several retries.
    pub(crate) is_last: bool,
    pub(crate) retries: u32,
    pub(crate) passes: u32,
    /// Which rules the call's layer obeys.
    pub(crate) budget: bool,
    pub(crate) breaker: bool,
    pub(crate) throttle: bool,
    pub(crate) patience: Duration,
    /// How long the call would be waiting anyway, for a backoff.
    pub(crate) backoff: Duration,
    pub(crate) deadline: Time,
}

/// Calls wait in lanes, so that those which lack one kind of token do not hold up the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lane {
    First,
    Fault,
    Overload,
    Timeout,
}

impl Lane {
    pub(super) const ALL: [Self; 4] = [Self::First, Self::Fault, Self::Overload, Self::Timeout];
}

/// How many calls are using a gate.
#[derive(Clone, Copy)]
pub(crate) struct Crowd {
    pub(super) calls: u32,
    pub(super) waiting: usize,
    /// Attempts that were let through, and have not been heard of.
    pub(super) in_flight: u32,
}

/// What an attempt was let through on.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Permit {
    #[default]
    Free,
    Token(Lane),
    Probe(Lane),
    /// A turn of a rate limit's pace.
    Turn,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Refusal {
    /// The call ran out of patience.
    Patience,
    QueueFull,
    CircuitOpen,
    /// Its turn is at least this far away, which is too late.
    TooLate(Duration),
}

/// How an attempt went.
#[derive(Clone, Copy, Default)]
pub(crate) struct Report {
    /// `None` is a success.
    pub(crate) failure: Option<Failure>,
    /// A response came, whatever its status.
    pub(crate) responded: bool,
    pub(crate) server_error: bool,
    pub(crate) sent: Time,
    /// The delay that a limit named.
    pub(crate) delay: Option<Duration>,
    pub(crate) quota: Option<Quota>,
    pub(crate) throttle: bool,
    /// The host is turning so many requests away, among its answers, that it must have a limit.
    pub(crate) shedding: bool,
    /// The host is one of a group's members, so there are others to turn to.
    pub(crate) member: bool,
}

/// A change in a host's state that is worth telling.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Change {
    Limited,
    Down,
    PutAside,
    Back,
}
