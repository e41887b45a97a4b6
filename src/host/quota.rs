//! What is left of the quota that a host announces: what an answer said, less what has been sent
//! since its request.

use std::time::Duration;

use super::{
    key::Path,
    pace::{LONGEST_PAUSE, USUAL_DELAY},
    report::Report,
};
use crate::time::Time;

pub(super) struct Allowance {
    /// The path that announced it. Another may have another quota.
    pub(super) path: Path,
    /// The least that an answer has said is left, and how many attempts may go now.
    left: u64,
    room: f64,
    /// The newest attempt that has been answered.
    answered: u64,
    /// The most that it is known to hold.
    size: u64,
    refill: Refill,
}

enum Refill {
    /// A reset may count from the request or from the answer, so it lies between two times.
    Window { began: Time, earliest: Time, latest: Time, length: Duration },
    /// Requests come back at this many a second, and have been counted until then.
    Bucket { rate: f64, counted: Time },
}

impl Allowance {
    /// What one answer says. `serial` is its attempt's number among the `sent`, if it was counted.
    pub(super) fn of(report: &Report, serial: Option<u64>, sent: u64, now: Time) -> Option<Self> {
        let (quota, is_refusal) = (report.quota?, report.is_refusal());
        let (answered, reset) = (serial.unwrap_or(sent), quota.reset.min(LONGEST_PAUSE));
        let refill = match quota.bucket {
            Some(size) => {
                let missing = size.saturating_sub(quota.left).max(1);
                Refill::Bucket { rate: missing as f64 / reset.as_secs_f64(), counted: report.sent }
            }
            None if is_refusal && quota.left > 0 => return None,
            // The pace deals with a refusal, so only a request that would be lost to the next is held.
            None if is_refusal => {
                let length = report.delay.unwrap_or(reset).min(LONGEST_PAUSE);
                Refill::Window {
                    began: Time::LONG_AGO,
                    earliest: report.sent,
                    latest: now + length,
                    length,
                }
            }
            None => Refill::Window {
                began: Time::LONG_AGO,
                earliest: match quota.is_dated {
                    false => report.sent + reset,
                    // Two dates in whole seconds cannot measure so short a time.
                    true if reset <= USUAL_DELAY * 2 => report.sent,
                    true => now + reset,
                },
                latest: now + reset,
                length: reset,
            },
        };
        let size = quota.bucket.unwrap_or(quota.left.saturating_add(1));
        let room = quota.left as f64 - sent.saturating_sub(answered) as f64;
        Some(Self { path: report.path, left: quota.left, room, answered, size, refill })
    }

    /// Takes in what a further answer says, whose request went out at `sent`.
    pub(super) fn hear(&mut self, mut new: Self, (serial, count): (Option<u64>, u64), sent: Time) {
        let size = self.size.max(new.size);
        match (&mut self.refill, &mut new.refill) {
            (Refill::Window { began, .. }, _) if sent < *began => {}
            (
                Refill::Window { earliest, latest, length, .. },
                Refill::Window {
                    began,
                    earliest: new_earliest,
                    latest: new_latest,
                    length: new_length,
                },
            ) => {
                *new_length = (*length).max(*new_length);
                if sent >= *earliest {
                    *began = *earliest;
                    return *self = Self { size, ..new };
                }
                // Answers overtake each other, and the lowest count is the latest.
                if new.left < self.left {
                    // Resets are given in whole seconds. One that is later still is another quota's.
                    if *new_earliest > *latest + USUAL_DELAY {
                        return *self = new;
                    }
                    (*earliest, *latest) =
                        ((*earliest).min(*new_earliest), (*latest).min(*new_latest));
                    (self.path, self.left) = (new.path, new.left);
                }
                self.size = size;
                self.answered = self.answered.max(serial.unwrap_or(0));
                self.room = self.left as f64 - count.saturating_sub(self.answered) as f64;
            }
            _ if serial > Some(self.answered) => *self = new,
            // These were sent before any was counted.
            _ if serial.is_none() && new.left < self.left => {
                let room = new.room - count.saturating_sub(self.answered) as f64;
                *self = Self { room, answered: self.answered, ..new };
            }
            _ => {}
        }
    }

    /// When one more attempt fits.
    pub(super) fn room_at(&mut self, repeatable: bool, now: Time) -> Time {
        match &mut self.refill {
            Refill::Window { earliest, .. } if repeatable && self.room < 1.0 => *earliest,
            Refill::Window { .. } if repeatable => Time::LONG_AGO,
            Refill::Window { began, latest, length, .. } => {
                // A rush at the reset would be lost, so the next window is taken to be like the last.
                if now >= *latest {
                    (*began, *latest, self.room) = (now, now + *length, self.size as f64);
                }
                if self.room < 1.0 { *latest } else { Time::LONG_AGO }
            }
            Refill::Bucket { rate, counted } => {
                self.room =
                    (self.room + *rate * (now - *counted).as_secs_f64()).min(self.size as f64);
                *counted = now;
                let wait = Duration::try_from_secs_f64((1.0 - self.room).max(0.0) / *rate);
                now + wait.unwrap_or(LONGEST_PAUSE)
            }
        }
    }

    pub(super) fn take(&mut self) {
        self.room -= 1.0;
    }

    pub(super) fn give_back(&mut self) {
        self.room += 1.0;
    }

    /// Until when the host itself has said that nothing is left.
    pub(super) fn spent_until(&self) -> Time {
        match self.refill {
            Refill::Window { earliest, .. } if self.left == 0 => earliest,
            _ => Time::LONG_AGO,
        }
    }

    pub(super) fn full_at(&self) -> Time {
        match self.refill {
            Refill::Window { latest, .. } => latest,
            Refill::Bucket { rate, counted } => {
                let wait = Duration::try_from_secs_f64((self.size as f64 - self.room) / rate);
                counted + wait.unwrap_or_default().min(LONGEST_PAUSE)
            }
        }
    }
}
