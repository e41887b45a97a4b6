//! Times the attempts in flight.
//!
//! A timeout that the user set is exact. The default rules measure silence instead: the time in
//! which no attempt has made progress, though the call was being polled.

use std::time::Duration;

use super::limits::Limits;
use crate::{
    error::TimedOut,
    host::OVERDUE,
    replay::Progress,
    time::{LATE, Time},
};

/// The slowest link that a body is given time for, in bytes a second.
const SLOW_LINK: u64 = 32 * 1024;

pub(super) enum Reading {
    InTime,
    /// Even the newest attempt has been silent for this long.
    Overdue(Duration),
    Over(TimedOut),
}

#[derive(Default)]
pub(super) struct Stopwatch {
    /// When the silence of the oldest attempt began, and that of the newest.
    oldest_since: Time,
    newest_since: Time,
    /// The time that the request body may still need to arrive.
    allowance: Duration,
    /// The longest silence that a part of the response has ended.
    longest: Duration,
    /// How often an attempt has been overdue. Each time doubles the wait for the next.
    doublings: u32,
    last_look: Time,
    pub(super) next_look: Time,
}

impl Stopwatch {
    /// An attempt goes out, with none beside it if it `is_alone`.
    pub(super) fn sent(&mut self, limits: &Limits, is_alone: bool, now: Time) {
        self.newest_since = now;
        if is_alone {
            (self.oldest_since, self.last_look, self.longest) = (now, now, Duration::ZERO);
            self.next_look = now + limits.first_look();
        }
    }

    /// An attempt has ended, and the oldest that is left was `sent` then.
    pub(super) fn oldest_is_now(&mut self, sent: Time) {
        self.oldest_since = self.oldest_since.max(sent);
    }

    pub(super) fn double(&mut self) {
        self.doublings = self.doublings.saturating_add(1);
    }

    /// A layer below has read some of the response to the attempt that was `sent` then.
    pub(super) fn response_moved(&mut self, sent: Time, now: Time) {
        self.longest = self.longest.max(self.silence_of(sent, now));
        self.moved(now);
    }

    /// For how long the host was silent, at most, before it answered the attempt `sent` then.
    pub(super) fn silence_before_answer(
        &mut self,
        sent: Time,
        upload: Progress,
        now: Time,
    ) -> Duration {
        self.hear(upload);
        if upload.waits_for_source {
            Duration::ZERO
        } else {
            self.longest.max(self.silence_of(sent, now))
        }
    }

    pub(super) fn silence_of(&self, sent: Time, now: Time) -> Duration {
        // Nobody was polling the call if it has missed a look.
        now.min(self.next_look) - (self.oldest_since.max(sent) + self.allowance)
    }

    fn hear(&mut self, upload: Progress) {
        self.allowance = Duration::from_secs(upload.in_transit / SLOW_LINK);
        self.moved(upload.moved);
    }

    fn moved(&mut self, at: Time) {
        self.oldest_since = self.oldest_since.max(at);
        self.newest_since = self.newest_since.max(at);
    }

    /// `slowness` is the longest that the request's path has lately taken to answer.
    pub(super) fn read(
        &mut self,
        limits: &Limits,
        deadline: Time,
        upload: Progress,
        slowness: Duration,
        now: Time,
    ) -> Reading {
        self.hear(upload);
        if let Some(timeout) = limits.exact_timeout() {
            self.next_look = self.oldest_since + timeout;
            if self.next_look <= now.min(deadline) {
                return Reading::Over(TimedOut::AttemptTimeout(timeout));
            }
        }
        match limits.deadline {
            Some(limit) if now >= deadline => Reading::Over(TimedOut::Deadline(limit)),
            _ if limits.exact_timeout().is_some() => Reading::InTime,
            _ => self.read_silence(limits, upload.waits_for_source, slowness, now),
        }
    }

    fn read_silence(
        &mut self,
        limits: &Limits,
        waits_for_source: bool,
        slowness: Duration,
        now: Time,
    ) -> Reading {
        // An attempt may stand still while nobody polls it, and that is not the host's silence.
        if !now.slept_past(self.next_look).is_zero() {
            for since in [&mut self.oldest_since, &mut self.newest_since] {
                *since = *since + (now - self.last_look.max(*since)).saturating_sub(LATE);
            }
        }
        let limit = limits.silence().max(slowness.saturating_mul(3));
        let ends = self.oldest_since + self.allowance + limit;
        if now >= ends {
            return Reading::Over(TimedOut::Silence(limit));
        }
        let wait = OVERDUE.saturating_mul(2u32.saturating_pow(self.doublings));
        let wait = wait.max(slowness.saturating_mul(2));
        let due = self.newest_since + self.allowance + wait;
        self.last_look = now;
        self.next_look = (now + OVERDUE).min(ends).min(if now < due { due } else { Time::NEVER });
        if now < due || waits_for_source { Reading::InTime } else { Reading::Overdue(wait) }
    }
}
