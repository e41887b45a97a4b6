//! How an upload is moving, for the timeouts.

use crate::time::Time;

/// About the most that a client and its socket buffer ahead of the network.
const BUFFERED: u64 = 4 * 1024 * 1024;

/// What the attempt in flight has done with its request body.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Progress {
    /// When the client last took a part of the body.
    pub(crate) moved: Time,
    /// How many of the bytes that it took may still be on their way.
    pub(crate) in_transit: u64,
    pub(crate) waits_for_source: bool,
}

/// Keeps a [`Progress`] without reading the clock for every frame. Frames come in bursts, so it is
/// enough to read it when a burst ends, or when someone looks.
#[derive(Default)]
pub(super) struct Meter {
    progress: Progress,
    in_burst: bool,
    /// Read the clock for every frame after all.
    pub(super) exact: bool,
}

impl Meter {
    #[inline]
    pub(super) fn took(&mut self, bytes: u64, last: bool) {
        self.progress.waits_for_source &= bytes == 0 && !last;
        if bytes > 0 {
            self.progress.in_transit = self.progress.in_transit.min(BUFFERED) + bytes;
        }
        self.in_burst |= bytes > 0 || last;
        if last || self.exact {
            self.end_burst();
        }
    }

    pub(super) fn source_is_pending(&mut self) {
        self.progress.waits_for_source = true;
        self.end_burst();
    }

    pub(super) fn read(&mut self) -> Progress {
        self.end_burst();
        self.progress
    }

    pub(super) fn restart(&mut self) {
        *self = Self { exact: self.exact, ..Self::default() };
    }

    fn end_burst(&mut self) {
        if std::mem::take(&mut self.in_burst) {
            self.progress.moved = Time::now();
        }
    }
}
