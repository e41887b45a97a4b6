//! Every decision of one call. An outcome and the time go in, and the next step comes out.
//!
//! ```text
//!  leave --> send --> watch --> judge --> end
//!   ^  ^                |         |
//!   |  '---- a copy ----'         |
//!   '---------- a backoff --------'
//! ```
//!
//! Each step is a file. None of them polls, and none needs a runtime.

pub(super) mod end;
pub(super) mod judge;
pub(super) mod leave;
mod send;
pub(super) mod watch;

use std::time::Duration;

use tower::BoxError;

use crate::{
    call::{
        config::Config, connection::Connection, leg::Leg, neighbours::Resumed, opening::Opening,
        record::Record, route::Route, stopwatch::Stopwatch,
    },
    policy::{Attempt, Backoff, Outcome},
    replay::Reader,
    stats::StopReason,
    time::Time,
};

const TICK: Duration = Duration::from_millis(1);

/// Why a call gives up. The error, if any, replaces the last attempt's as the source.
pub(super) struct Stop(pub(super) StopReason, pub(super) Option<BoxError>);

pub(super) struct Call {
    opening: Opening,
    resumed: Option<Resumed>,
    /// How many attempts have been sent.
    attempts: u32,
    /// How many count against the retries.
    tries: u32,
    /// The budget has denied it a retry.
    has_skipped: bool,
    /// The attempts in flight, oldest first.
    flights: Vec<Flight>,
    /// The number of the attempt that has last ended or fallen silent.
    previous: u32,
    /// Whether the policy allows a copy of the newest attempt, once it has been asked.
    may_copy: Option<bool>,
    was_silent: bool,
    stopwatch: Stopwatch,
    backoff: Backoff,
    /// How much of the default deadline the backoffs have used.
    waited: Duration,
    route: Route,
    record: Record,
}

struct Flight {
    number: u32,
    sent: Time,
    reader: Reader,
    connection: Connection,
    leg: Box<Leg>,
}

impl Call {
    /// A call that has sent nothing. The rest of a download goes on with its count of attempts.
    pub(super) fn new(config: &Config, opening: Opening, resumed: Option<Resumed>) -> Self {
        Self {
            attempts: 0,
            tries: resumed.is_some().into(),
            flights: Vec::with_capacity(1),
            previous: resumed.as_ref().map_or(0, |resumed| resumed.earlier),
            has_skipped: false,
            may_copy: None,
            was_silent: false,
            stopwatch: Stopwatch::default(),
            backoff: Backoff::new(config.live.seed()),
            waited: Duration::ZERO,
            route: Route::new(config, &opening.head, resumed.is_some()),
            record: Record::new(config),
            opening,
            resumed,
        }
    }

    /// A call whose plain first attempt is out.
    pub(super) fn in_flight(config: &Config, opening: Opening) -> Self {
        let (sent, mut call) = (opening.started, Self::new(config, opening, None));
        let leg = call.route.take_leg();
        call.take_off(Reader::FIRST, Connection::default(), leg, sent);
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

    /// The cause of the break, if this call asks for the rest of a download.
    pub(super) fn resumes(&self) -> Option<&Resumed> {
        self.resumed.as_ref()
    }

    pub(super) fn returns_last_response(&self, config: &Config) -> bool {
        config.settings.return_last_response && self.resumed.is_none()
    }

    pub(super) fn flights(&self) -> usize {
        self.flights.len()
    }

    pub(super) fn number_in_flight(&self, index: usize) -> Option<u32> {
        Some(self.flights.get(index)?.number)
    }

    /// The reader of the request body that no later one may leave behind.
    pub(super) fn oldest_reader(&self) -> Option<Reader> {
        Some(self.flights.first()?.reader)
    }

    fn newest_number(&self) -> u32 {
        self.attempts.saturating_add(self.resumed.as_ref().map_or(0, |resumed| resumed.earlier))
    }

    fn attempt<'a>(
        &'a self,
        config: &'a Config,
        flight: &'a Flight,
        outcome: Outcome<'a>,
    ) -> Attempt<'a> {
        let (number, moved_to) = (flight.number, flight.leg.moved_to.as_deref());
        Attempt { number, moved_to, ..self.opening.attempt(config, outcome) }
    }

    /// The attempt that the next one follows.
    fn previous_attempt<'a>(&'a self, config: &'a Config, outcome: Outcome<'a>) -> Attempt<'a> {
        let (number, moved_to) = (self.previous, self.route.moved_to());
        Attempt { number, moved_to, ..self.opening.attempt(config, outcome) }
    }
}
