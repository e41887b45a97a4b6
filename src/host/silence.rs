//! The rules for a host that has been silent: how slow it is, and how many copies it is sent.
//!
//! A copy rescues an attempt that was lost, but at a slow host it only adds load. So copies need
//! tokens, which only quick answers earn.

use std::time::Duration;

use super::{
    key::Path,
    paths::Paths,
    rules::{Ask, Change, Crowd, Permit, Refusal, Report, Rules},
};
use crate::time::Time;

/// An attempt that has been silent for this long may be lost, and an answer that took longer is slow.
pub(crate) const OVERDUE: Duration = Duration::from_secs(10);
/// Slow calls may come rarely, so slowness is remembered for this long.
const REMEMBER: Duration = Duration::from_secs(10 * 60);
/// With no token, one call in this time may send its copies, to find out whether they help.
const FREE_CALL_EVERY: Duration = Duration::from_secs(60);
/// A copy costs this many quick answers.
const TOKEN: u32 = 10;
const MAX_SAVED: u32 = 20 * TOKEN;

#[derive(Default)]
pub(crate) struct Silence {
    saved: u32,
    last_free_call: Time,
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
    pub(super) fn answered(&mut self, path: Path, silence: Duration, copy_won: bool, now: Time) {
        if silence > OVERDUE {
            if now - self.last_slow > REMEMBER {
                (self.slowest, self.slow_paths) = Default::default();
            }
            (self.slowest, self.last_slow) = (self.slowest.max(silence), now);
            self.slow_paths.add(path);
        } else if now - self.last_silence <= REMEMBER {
            self.saved = (self.saved + if copy_won { 2 * TOKEN } else { 1 }).min(MAX_SAVED);
        }
    }
}

impl Rules for Silence {
    /// A call's first copy is likelier to help than its third.
    fn rank(ask: &Ask) -> (usize, u32) {
        (0, ask.attempts)
    }

    fn admit(&mut self, ask: &Ask, _: Crowd, now: Time) -> Result<Permit, Time> {
        self.last_silence = now;
        if let Some(left) = self.saved.checked_sub(TOKEN) {
            self.saved = left;
            return Ok(Permit::Turn);
        }
        match self.last_free_call + FREE_CALL_EVERY {
            _ if ask.passes == 0 => Err(Time::NEVER),
            due if now < due => Err(due),
            _ => {
                self.last_free_call = now;
                Ok(Permit::Free)
            }
        }
    }

    fn give_back(&mut self, permit: Permit) {
        self.saved += if permit == Permit::Turn { TOKEN } else { 0 };
    }

    fn refuses(&self, _: &Ask, _: usize, _: Time) -> Option<Refusal> {
        None
    }

    fn hear(&mut self, _: &Report, _: Permit, _: Crowd, _: Time) -> Option<Change> {
        None
    }

    fn last_served(&self) -> Time {
        Time::NEVER
    }

    fn expects_success(&self, _: Time) -> bool {
        true
    }

    fn remembers(&self) -> bool {
        self.last_silence.max(self.last_slow) != Time::LONG_AGO
    }

    fn is_stale(&self, now: Time) -> bool {
        now - self.last_silence.max(self.last_slow) > REMEMBER
    }
}
