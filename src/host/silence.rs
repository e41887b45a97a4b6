//! The controller for a host that has been silent: how slow it is, and how many copies it is sent.
//!
//! A copy rescues an attempt that was lost, but at a slow host it only adds load. So copies need
//! tokens, which only quick answers earn.

use std::time::Duration;

use super::{
    gate::{Answer, Controller, Hold, Line},
    key::Path,
    paths::Paths,
    table::FORGET_AFTER,
    tokens::Tokens,
};
use crate::time::Time;

/// An attempt that has been silent for this long may be lost, and an answer that took longer is slow.
pub(crate) const OVERDUE: Duration = Duration::from_secs(10);
/// Slow calls may come rarely, so slowness is remembered for this long.
pub(super) const REMEMBER: Duration = Duration::from_secs(10 * 60);
/// A copy costs this many quick answers.
const COPY: i64 = 10;

pub(crate) struct CopyNeed {
    /// How many attempts the call has made.
    pub(crate) attempts: u32,
    /// With no tokens, it may still be the one call that finds out whether copies help.
    pub(crate) may_probe: bool,
}

#[derive(Default)]
pub(crate) struct Silence {
    tokens: Tokens<0, COPY>,
    last_silence: Time,
    /// The longest of the slow answers, when the last of them came, and their paths.
    slowest: Duration,
    last_slow: Time,
    slow_paths: Paths,
}

impl Silence {
    /// The longest that `path` is known to take, or zero if it is not slow.
    pub(super) fn slowness(&self, path: Path, now: Time) -> Duration {
        let is_slow = now - self.last_slow <= REMEMBER && self.slow_paths.covers(path);
        if is_slow { self.slowest } else { Duration::ZERO }
    }

    /// Hears of an answer that came after `silence`.
    pub(crate) fn answered(&mut self, path: Path, silence: Duration, copy_won: bool, now: Time) {
        if silence > OVERDUE {
            if now - self.last_slow > REMEMBER {
                (self.slowest, self.slow_paths) = Default::default();
            }
            (self.slowest, self.last_slow) = (self.slowest.max(silence), now);
            self.slow_paths.add(path);
        } else if now - self.last_silence <= REMEMBER {
            self.tokens.earn(if copy_won { 2 * COPY } else { 1 }, 0);
        }
    }
}

impl Controller for Silence {
    type Need = CopyNeed;
    /// The tokens that the copy paid. A call whose copy paid none may send its others too.
    type Permit = i64;

    fn ask(&mut self, need: &CopyNeed, line: &mut Line<'_>, now: Time) -> Answer<i64> {
        self.last_silence = now;
        // A call's first copy is likelier to help than its third.
        let is_first = line.is_first((0, need.attempts));
        if is_first && self.tokens.take(COPY, 0) {
            Ok(Some(COPY))
        } else if is_first && need.may_probe {
            self.tokens.probe(FORGET_AFTER, Time::NEVER, now).map(|()| Some(0)).map_err(Hold::Wait)
        } else {
            Err(Hold::Wait(Time::NEVER))
        }
    }

    fn give_back(&mut self, paid: i64) {
        self.tokens.give_back(paid);
    }

    fn forget_at(&self) -> Time {
        self.last_silence.max(self.last_slow) + REMEMBER
    }
}
