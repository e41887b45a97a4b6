//! Every decision of one call. An outcome and the time go in, and the next step comes out.
//!
//! ```text
//!  leave --> send --> watch --> judge --> end
//!   ^  ^                |         |
//!   |  '---- a copy ----'         |
//!   '---------- a backoff --------'
//! ```
//!
//! Each step is a file. None of them polls, and none needs a runtime. Beside them, `gates` asks the
//! host for `leave`, `reports` tells it what `judge` has found, and `members` is for groups.

mod end;
mod gates;
mod judge;
mod leave;
mod members;
mod reports;
mod send;
mod watch;

use std::{
    cell::OnceCell,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tower::BoxError;

use self::members::Grouped;
pub(super) use self::{end::End, judge::Step, leave::Leave, watch::Watch};
use super::{
    config::Config,
    leg::{Cause, Leg},
    opening::Opening,
    record::Record,
    stopwatch::Stopwatch,
};
use crate::{
    host::{Origin, Path, Refusals},
    policy::{Attempt, Backoff, Failure, Outcome},
    stats::StopReason,
    time::Time,
};

const TICK: Duration = Duration::from_millis(1);

/// Why a call gives up. The error, if any, replaces the last attempt's as the source.
pub(super) struct Stop(pub(super) StopReason, pub(super) Option<BoxError>);

pub(super) struct Call {
    config: Arc<Config>,
    opening: Opening,
    path: Path,
    /// What tells the request's rate limit from the host's others, once that is needed.
    tenant: OnceCell<u64>,
    group: Option<Box<Grouped>>,

    /// The attempts in flight, oldest first.
    flights: Vec<Leg>,
    /// The attempt that is planned. One that ends comes back here, and becomes its own retry.
    next: Leg,

    /// If it asks for the rest of a download, how many requests that has made.
    earlier: u32,
    /// How many attempts have been sent, and how many count against the retries.
    attempts: u32,
    tries: u32,
    refusals: Refusals,
    /// The backoffs of the retries that the budget has denied it, which it spent in the queue.
    skipped_millis: u32,
    /// This is the one call a minute whose copies need no token.
    copies_freely: bool,
    was_silent: bool,
    is_over: bool,

    stopwatch: Stopwatch,
    backoff: Backoff,
    record: Record,
}

impl Call {
    /// A call that has sent nothing. After `earlier` requests of a download, it starts with a retry.
    pub(super) fn new(config: &Arc<Config>, opening: Opening, earlier: u32) -> Box<Self> {
        let origin = Origin::of_request(&opening.head);
        let named = origin.map(Origin::key);
        let group = Grouped::of(config, named, &opening.head);
        let host = group.as_ref().map(|group| group.endpoints.key).or(named);
        let cause = if earlier > 0 { Cause::Retry(Failure::Fault) } else { Cause::First };
        let name = origin.map(Origin::name);
        let mut next = Leg { cause, number: earlier, name, ..Leg::default() };
        next.move_to_host(host.unwrap_or(config.unnamed_host));
        let seed = config.next_seed.as_ref().map(|seed| seed.fetch_add(1, Relaxed));
        Box::new(Self {
            config: config.clone(),
            path: Path::of(&opening.head),
            opening,
            tenant: OnceCell::new(),
            group,
            flights: Vec::new(),
            next,
            earlier,
            attempts: 0,
            tries: (earlier > 0).into(),
            refusals: Refusals::default(),
            skipped_millis: 0,
            copies_freely: false,
            was_silent: false,
            is_over: false,
            stopwatch: Stopwatch::default(),
            backoff: Backoff::new(seed.unwrap_or_else(rand::random)),
            record: Record::new(),
        })
    }

    /// A call whose plain first attempt is out.
    pub(super) fn in_flight(config: &Arc<Config>, opening: Opening) -> Box<Self> {
        let mut call = Self::new(config, opening, 0);
        call.take_off(call.opening.started);
        call
    }

    pub(super) fn start(&mut self, now: Time) {
        if self.opening.start(|| now) {
            self.flights.iter_mut().for_each(|flight| flight.sent = now);
            self.stopwatch.sent(&self.opening.limits, true, now);
        }
    }

    pub(super) fn deadline(&self) -> Time {
        self.opening.deadline()
    }

    pub(super) fn flights(&self) -> &[Leg] {
        &self.flights
    }

    pub(super) fn returns_last_response(&self) -> bool {
        self.config.settings.return_last_response && !self.is_resumed()
    }

    pub(super) fn is_resumed(&self) -> bool {
        self.earlier > 0
    }

    fn has_retries_left(&self) -> bool {
        self.tries <= self.opening.limits.retries
    }

    /// Whether another retry could follow the next attempt.
    fn has_retries_to_spare(&self) -> bool {
        self.tries < self.opening.limits.retries
    }

    /// The attempt that the next one follows.
    fn previous<'a>(&'a self, outcome: Outcome<'a>) -> Attempt<'a> {
        self.next.describe(self.opening.attempt(&self.config, outcome))
    }
}
