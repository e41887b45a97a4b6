//! A call's view of the request body that is being sent.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    task::Context,
};

use http_body::SizeHint;
use tower::BoxError;

use super::{
    Progress, Recorded, Replayable, Strategy, Wrap,
    tape::{self, BodyFailure, Tape},
};
use crate::{
    error::{DynError, chain},
    stats::StopReason,
};

/// Dropping it cuts off every attempt's upload, but for one that was [delivered](Self::deliver).
pub(crate) enum Upload<B> {
    /// A body of this many bytes, which the client reads out of our sight.
    Unseen(u64),
    Taped(Taped<B>),
}

pub(crate) struct Taped<B> {
    tape: Arc<Mutex<Tape<B>>>,
    wrap: fn(Recorded<B>) -> B,
    can_fail: bool,
}

/// One of the attempts that read a tape.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reader(u32);

impl Reader {
    pub(crate) const FIRST: Self = Self(0);
    pub(crate) const SECOND: Self = Self(1);
}

impl<B: Replayable> Upload<B> {
    #[inline]
    pub(super) fn in_memory(body: &B) -> Self {
        Self::Unseen(body.size_hint().lower())
    }

    pub(super) fn record(body: &mut B, wrap: Wrap<B>, limit: usize) -> Self {
        Self::tape(body, wrap, Some(limit), SizeHint::default())
    }

    /// Records nothing, but still sees a stream's progress and failure.
    #[inline]
    pub(super) fn watch(body: &mut B, expected: SizeHint) -> Self {
        match body.replay().0 {
            Strategy::Record(wrap) => Self::tape(body, wrap, None, expected),
            Strategy::Copy(_) | Strategy::Never => Self::in_memory(body),
        }
    }

    /// Puts `body` on a tape, and a reader of the tape in its place.
    fn tape(body: &mut B, wrap: Wrap<B>, limit: Option<usize>, expected: SizeHint) -> Self {
        let Wrap { take, wrap, can_fail } = wrap;
        let mut tape = Tape::new(take(body), limit, expected, can_fail);
        let cursor = tape.open();
        let tape = Arc::new(Mutex::new(tape));
        *body = wrap(Recorded::new(tape.clone(), cursor));
        Self::Taped(Taped { tape, wrap, can_fail })
    }
}

impl<B> Upload<B> {
    #[inline]
    fn lock(&self) -> Option<MutexGuard<'_, Tape<B>>> {
        match self {
            Self::Unseen(_) => None,
            Self::Taped(taped) => Some(tape::lock(&taped.tape)),
        }
    }

    #[inline]
    fn change(&self, change: impl FnOnce(&mut Tape<B>)) {
        if let Some(mut tape) = self.lock() {
            change(&mut tape);
        }
    }

    pub(crate) fn progress(&self) -> Progress {
        match self {
            &Self::Unseen(in_transit) => Progress { in_transit, ..Progress::default() },
            Self::Taped(taped) => tape::lock(&taped.tape).meter.read(),
        }
    }

    /// Makes [`Progress::moved`] exact, at the cost of a clock read for each frame.
    pub(crate) fn time_every_frame(&self) {
        self.change(|tape| tape.meter.exact = true);
    }

    pub(super) fn length(&self) -> Option<SizeHint> {
        Some(self.lock()?.length())
    }

    pub(super) fn can_rewind(&self) -> Result<(), StopReason> {
        self.lock().map_or(Err(StopReason::BodyNotReplayable), |tape| tape.can_rewind())
    }

    /// Another reader of the recording, from its start.
    pub(super) fn rewind(&self) -> Option<B> {
        let Self::Taped(taped) = self else { return None };
        let mut tape = tape::lock(&taped.tape);
        tape.can_rewind().ok()?;
        let cursor = tape.open();
        drop(tape);
        Some((taped.wrap)(Recorded::new(taped.tape.clone(), cursor)))
    }

    /// Keeps the old attempt from pulling the body past the limit while a retry is due.
    pub(crate) fn pause(&self) {
        self.change(Tape::pause);
    }

    /// Cuts off the attempts so far.
    pub(super) fn supersede(&self) {
        self.change(|tape| {
            tape.retire(None);
            tape.meter.restart();
        });
    }

    /// Whether the newest attempt has read nothing of a stream. If so, it never will.
    pub(crate) fn seal_if_unread(&self) -> bool {
        self.lock().is_some_and(|mut tape| tape.seal_if_unread())
    }

    /// Lets `reader` set the speed, so that the other copy cannot leave it behind. Says whether it
    /// can still reach the end.
    pub(crate) fn prefer(&self, reader: Reader) -> bool {
        self.lock().is_none_or(|mut tape| tape.prefer(reader.0))
    }

    pub(crate) fn newest(&self) -> Reader {
        Reader(self.lock().map_or(0, |tape| tape.newest()))
    }

    /// The caller gets this reader's response, so its upload must go on.
    #[inline]
    pub(crate) fn deliver(&self, reader: Reader) {
        self.change(|tape| tape.release(Some(reader.0)));
    }

    /// Cuts off every upload.
    pub(crate) fn abandon(&mut self) {
        *self = Self::Unseen(0);
    }

    /// Whether the body failed in a way that an attempt in flight may never hear of.
    #[inline]
    pub(crate) fn failed_unnoticed(&self, cx: &Context<'_>) -> bool {
        matches!(self, Self::Taped(taped) if !taped.can_fail && tape::lock(&taped.tape).failed_unnoticed(cx))
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.lock().is_some_and(|tape| tape.failure.is_some())
    }

    /// The body's own error, unless the attempt's `error` holds the original already.
    pub(crate) fn take_failure(&self, error: Option<&DynError>) -> Option<BoxError> {
        let failure = self.lock()?.failure.take()?;
        match failure {
            BodyFailure::Original(original) => Some(original),
            BodyFailure::Text(text) => {
                let held = error.into_iter().flat_map(chain).any(|link| link.to_string() == text);
                (!held).then(|| text.into())
            }
        }
    }
}

impl<B> Drop for Taped<B> {
    fn drop(&mut self) {
        let mut tape = tape::lock(&self.tape);
        if tape.call_is_open {
            tape.release(None);
        }
    }
}
