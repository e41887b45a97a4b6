//! The tokens that ration one kind of retry.

use std::time::Duration;

use super::rules::Lane;
use crate::time::Time;

/// Tokens are counted in tenths.
const TOKEN: i64 = 10;

/// The most that any lane saves up.
const MAX_SAVED: i64 = 20 * TOKEN;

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
        Lane::First => (20, 1, 100),
        Lane::Fault => (20, 5, 100),
        Lane::Overload => (20, 2, 100),
        Lane::Timeout => (1, 5, 30_000),
        Lane::Cut => (1, 1, 30_000),
    };
    Terms { capacity: tokens * TOKEN, reward, probe_every: Duration::from_millis(millis) }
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

    pub(super) fn take(&mut self, lane: Lane) -> bool {
        let available = !self.is_empty(lane);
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

    /// Sends a probe, or says when one is due. Costly ones go at most once a second. `silence` is
    /// the longest to go with no news of the host.
    pub(super) fn probe(
        &mut self,
        lane: Lane,
        is_costly: bool,
        (last_news, silence): (Time, Duration),
        now: Time,
    ) -> Result<(), Time> {
        let floor = Duration::from_secs(is_costly.into());
        let regular = self.last_probe + terms(lane).probe_every.max(floor);
        let due = regular.min(self.last_probe.max(last_news) + silence);
        if now < due {
            return Err(due);
        }
        self.last_probe = now;
        Ok(())
    }

    pub(super) fn unprobe(&mut self) {
        self.last_probe = Time::LongAgo;
    }
}
