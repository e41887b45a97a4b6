//! How many attempts each throttled host has accepted lately, for the first guess at its pace.
//!
//! A host that has shown no limit has no entry and takes no lock. Hosts may share a count, and counts
//! may race, which only makes the guess a little worse.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::{key::Key, table::FORGET_AFTER};
use crate::time::{AtomicTime, Time};

#[derive(Default)]
pub(crate) struct Tally([(AtomicU32, AtomicTime); 32]);

impl Tally {
    /// Counts an accepted attempt that was `sent` then.
    #[inline]
    pub(crate) fn count(&self, host: Key, sent: Time) {
        let (count, since) = &self.0[host.slot() % self.0.len()];
        if sent > since.get() + FORGET_AFTER {
            since.set(sent);
            count.store(0, Relaxed);
        }
        count.fetch_add(1, Relaxed);
    }

    /// The count, and when it began. With none, that is when the refused attempt was `sent`.
    pub(crate) fn read(&self, host: Key, sent: Time) -> (u32, Time) {
        let (count, since) = &self.0[host.slot() % self.0.len()];
        if sent > since.get() + FORGET_AFTER {
            (0, sent)
        } else {
            (count.load(Relaxed), since.get())
        }
    }
}
