//! Times the attempt in flight.
//!
//! A timeout that the user set is exact. The default rules measure silence instead, and only say
//! when an attempt is overdue: whether a retry can take its place is for the call to decide.

use std::time::Duration;

use super::limits::{Limits, WRITE_SILENCE};
use crate::{error::TimedOut, replay::Progress, settings::Settings, time::Time};

/// The slowest link that a body is given time for, in bytes a second.
const SLOW_LINK: u64 = 32 * 1024;
/// How often the default rules look at an attempt, at least.
const LOOK_EVERY: Duration = Duration::from_secs(10);
/// A look that is later than this shows that the call was not being polled.
const LATE: Duration = Duration::from_secs(1);

pub(super) enum Reading {
    InTime,
    /// It has been silent for this long, and should make way for a retry if there can be one.
    Overdue(Duration),
    Over(TimedOut),
}

/// What the host's other calls show, that may explain a silence.
#[derive(Clone, Copy)]
pub(super) struct Excuses {
    /// The host has lately answered after a silence this long.
    pub(super) slowness: Duration,
    /// How many calls wait to retry. Their uploads may be sharing the link.
    pub(super) overdue_calls: u32,
}

#[derive(Default)]
pub(super) struct Stopwatch {
    pub(super) sent: Time,
    moved: Time,
    last_look: Time,
    /// When the host's own silence began, if the last look saw one.
    silent_from: Option<Time>,
    pub(super) next_look: Time,
    /// How many of the call's attempts have timed out.
    pub(super) timeouts: u32,
}

impl Stopwatch {
    /// When to look first at an attempt that was sent at `sent`.
    #[inline]
    pub(super) fn first_look(limits: &Limits, settings: &Settings, sent: Time) -> Time {
        sent + match limits.attempt_timeout {
            None => settings.first_cut.min(LOOK_EVERY),
            Some(_) if limits.limits_silence() => LOOK_EVERY,
            Some(timeout) => timeout,
        }
    }

    pub(super) fn start(&mut self, limits: &Limits, settings: &Settings, now: Time) {
        let next_look = Self::first_look(limits, settings, now);
        *self = Self {
            sent: now,
            moved: now,
            last_look: now,
            silent_from: None,
            next_look,
            timeouts: self.timeouts,
        };
    }

    /// A layer below has read some of the response.
    pub(super) fn response_moved(&mut self, limits: &Limits, now: Time) {
        if limits.exact_timeout().is_none() {
            self.moved = now;
        }
    }

    /// The silence before an answer that came now, if it was long enough for a cut.
    pub(super) fn long_silence(&self, settings: &Settings, now: Time) -> Option<Duration> {
        // Nobody was polling the call if it has missed a look.
        Some(now.min(self.next_look) - self.silent_from?).filter(|&it| it > settings.first_cut)
    }

    pub(super) fn read(
        &mut self,
        (limits, settings): (&Limits, &Settings),
        deadline: Time,
        (upload, excuses): (Progress, Excuses),
        now: Time,
    ) -> Reading {
        self.moved = self.moved.max(upload.moved);
        if let Some(timeout) = limits.exact_timeout() {
            self.next_look = self.moved + timeout;
            if self.next_look <= now.min(deadline) {
                return Reading::Over(TimedOut::AttemptTimeout(timeout));
            }
        }
        match limits.deadline {
            Some(limit) if now >= deadline => Reading::Over(TimedOut::Deadline(limit)),
            _ if limits.exact_timeout().is_some() => Reading::InTime,
            _ => self.read_silence((limits, settings), (upload, excuses), now),
        }
    }

    fn read_silence(
        &mut self,
        (limits, settings): (&Limits, &Settings),
        (upload, excuses): (Progress, Excuses),
        now: Time,
    ) -> Reading {
        // An attempt may stand still while nobody polls it, and that is not the host's silence.
        if now - self.next_look > LATE {
            self.moved = self.moved + (now - self.last_look.max(self.moved)).saturating_sub(LATE);
        }
        let allowance = Duration::from_secs(upload.in_transit / SLOW_LINK);
        let silent_from = self.moved + allowance;
        self.silent_from = (!upload.waits_for_source).then_some(silent_from);
        let shared_link = allowance.saturating_mul(excuses.overdue_calls.saturating_sub(1));
        let excused = excuses.slowness.saturating_mul(3).max(shared_link.min(WRITE_SILENCE));
        let silence = limits.silence(settings).max(excused);
        if now >= silent_from + silence {
            return Reading::Over(TimedOut::Silence(silence));
        }
        let cut_after = match limits.attempt_timeout {
            None => settings.first_cut.saturating_mul(2u32.saturating_pow(self.timeouts)),
            Some(_) => Duration::MAX,
        };
        // The wait for a slow host must leave a retry its share of a deadline.
        let share = limits.deadline.map_or(Duration::MAX, |deadline| deadline / 3);
        let cut_after = cut_after.max(excuses.slowness.saturating_mul(2).min(share));
        let due = silent_from + cut_after;
        self.last_look = now;
        self.next_look = (now + LOOK_EVERY).min(silent_from + silence);
        if now < due {
            self.next_look = self.next_look.min(due);
        }
        if now < due || upload.waits_for_source {
            Reading::InTime
        } else {
            Reading::Overdue(cut_after)
        }
    }
}
