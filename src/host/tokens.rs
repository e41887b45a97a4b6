//! The tokens that ration one kind of retry.

use std::time::Duration;

use super::rules::{Lane, Permit};
use crate::time::Time;

/// Tokens are counted in tenths.
const TOKEN: i64 = 10;

/// The most that any lane saves up.
const MAX_SAVED: i64 = 20 * TOKEN;

/// For each this many waiting calls, the lane for timeouts lends a token.
const CALLS_PER_LOAN: i64 = 30;
/// When every caller is waiting, only a probe can bring news. This is the longest to go without.
const MAX_SILENCE: Duration = Duration::from_secs(5);

struct Terms {
    /// What a host starts with.
    capacity: i64,
    /// What a success earns.
    reward: i64,
    /// With no token left, one retry goes this often, to see whether the host is back.
    probe_every: Duration,
}

fn terms(lane: Lane) -> Terms {
    let (tokens, reward, millis) = match lane {
        // First attempts that waited for a circuit to close.
        Lane::First => (10, 1, 1000),
        Lane::Fault => (20, 5, 100),
        Lane::Overload => (20, 2, 100),
        Lane::Timeout => (1, 5, 30_000),
    };
    Terms { capacity: tokens * TOKEN, reward, probe_every: Duration::from_millis(millis) }
}

pub(super) fn probe_every(lane: Lane) -> Duration {
    terms(lane).probe_every
}

#[derive(Default)]
pub(super) struct Tokens {
    /// Negative when more has been earned than the host started with.
    spent: i64,
    last_probe: Time,
}

impl Tokens {
    pub(super) fn is_full(&self) -> bool {
        self.spent <= 0
    }

    pub(super) fn is_empty(&self, lane: Lane) -> bool {
        self.spent + TOKEN > terms(lane).capacity
    }

    /// A client with many calls `waiting` is not one of a large fleet, and may borrow a little.
    pub(super) fn take(&mut self, lane: Lane, waiting: usize) -> bool {
        let loan = if lane == Lane::Timeout { waiting as i64 / CALLS_PER_LOAN * TOKEN } else { 0 };
        let available = self.spent + TOKEN <= (terms(lane).capacity + loan).min(MAX_SAVED);
        self.spent += TOKEN * i64::from(available);
        available
    }

    pub(super) fn give_back(&mut self) {
        self.spent -= TOKEN;
    }

    /// Counts a success, and takes back the token that it went on, if it `had_one`.
    pub(super) fn earn(&mut self, lane: Lane, had_one: bool, in_full: bool, waiting: usize) {
        let reward = if in_full { TOKEN } else { terms(lane).reward };
        // What is earned for the waiting calls is kept until they come for it.
        let earned = reward + TOKEN * i64::from(had_one);
        self.spent =
            (self.spent - earned).max(terms(lane).capacity - MAX_SAVED - TOKEN * waiting as i64);
    }

    /// Earns a tenth of a token, towards what a host starts with.
    pub(super) fn trickle(&mut self) {
        self.spent -= i64::from(!self.is_full());
    }

    /// Sends a probe, or says when one is due: `every` so often, and after a silence since
    /// `last_news`.
    pub(super) fn probe(
        &mut self,
        lane: Lane,
        every: Duration,
        last_news: Time,
        now: Time,
    ) -> Result<Permit, Time> {
        let due = (self.last_probe + every).min(self.last_probe.max(last_news) + MAX_SILENCE);
        if now < due {
            return Err(due);
        }
        self.last_probe = now;
        Ok(Permit::Probe(lane))
    }

    pub(super) fn unprobe(&mut self) {
        self.last_probe = Time::LONG_AGO;
    }
}
