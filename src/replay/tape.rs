//! One streamed body, shared by the attempts that read it.
//!
//! Each attempt has a cursor. One that is behind reads what was recorded; one at the front pulls
//! from the source. An old attempt may still be reading on another thread, so the rule for every
//! cursor is that it ends cleanly only after it has yielded exactly the source.
//!
//! ```text
//! the tape:  rewindable --past the limit, or the call ends--> keeps only what a cursor has yet to read
//!
//! a cursor:  Leading --superseded, and its body can return an error----------------> Lost
//!             |   ^                                                                    ^
//!             v   | preferred                                                          |
//!            Following (a hedge, or superseded and unable to fail) --lags by the limit-'
//! ```

use std::{
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard},
    task::{Context, Poll, Wake, Waker},
};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use tower::BoxError;

use super::{progress::Meter, window::Window};
use crate::{error::Explained, stats::StopReason};

pub(super) struct Tape<B> {
    /// Dropped once no cursor can read it.
    source: Option<B>,
    shape: Shape,
    window: Window,
    /// How many bytes the source has given.
    pulled: u64,
    /// What earlier attempts showed of the length, when a factory made this body.
    expected: SizeHint,
    end: Option<End>,
    cursors: Vec<Cursor>,
    next_id: u32,
    /// The most bytes to record, if any are.
    limit: Option<usize>,
    /// Everything is still in the window, and a new cursor may be wanted.
    rewindable: bool,
    /// A retry is due, so the old attempt must not pull the body past the limit meanwhile.
    paused: bool,
    /// The call is still going, and will report `failure`.
    pub(super) call_is_open: bool,
    /// Whether a reader can be ended with an error.
    can_fail: bool,
    pub(super) failure: Option<BodyFailure>,
    pub(super) meter: Meter,
    /// The newest cursor has been polled.
    read_by_newest: bool,
    /// A following cursor took the source's only error, so the leading one can never end.
    follower_took_error: bool,
    call_waker: Option<Waker>,
}

/// What a client asks of a body to choose its framing. Every attempt starts with the original's.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) hint: SizeHint,
    pub(super) ended: bool,
}

impl Shape {
    #[inline]
    fn advance(&mut self, bytes: u64) {
        self.hint.set_lower(self.hint.lower().saturating_sub(bytes));
        if let Some(upper) = self.hint.upper() {
            self.hint.set_upper(upper.saturating_sub(bytes));
        }
    }
}

enum End {
    Clean(Option<HeaderMap>),
    Failed,
}

struct Cursor {
    id: u32,
    at: u64,
    role: Role,
    trailers_sent: bool,
    waker: Option<Waker>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Leading,
    /// It reads on to the true end, but never leaves the leading cursor behind.
    Following,
    /// It gets nothing more.
    Lost,
}

/// Why a cursor cannot go on.
pub(super) enum Broken<E> {
    Source(E),
    Lost,
}

type Polled<E> = Poll<Option<Result<Frame<Bytes>, Broken<E>>>>;

/// The source's error, kept for the call since HTTP/2 clients throw it away.
pub(super) enum BodyFailure {
    Original(BoxError),
    /// The client needed the original, since no other error of its type can be made.
    Text(String),
}

pub(super) fn lock<B>(tape: &Mutex<Tape<B>>) -> MutexGuard<'_, Tape<B>> {
    tape.lock().unwrap_or_else(|poisoned| {
        // The source panicked, and may have lost a frame.
        let mut tape = poisoned.into_inner();
        tape.end = Some(End::Failed);
        tape
    })
}

pub(super) fn length_changed() -> BoxError {
    Explained::permanent("the body factory made a body of another length")
}

impl<B: Body> Tape<B> {
    /// With no `limit`, nothing is recorded and the tape only watches the body.
    pub(super) fn new(source: B, limit: Option<usize>, expected: SizeHint, can_fail: bool) -> Self {
        let shape = Shape { hint: source.size_hint(), ended: source.is_end_stream() };
        Self {
            end: shape.ended.then_some(End::Clean(None)),
            shape,
            source: Some(source),
            window: Window::default(),
            pulled: 0,
            expected,
            cursors: Vec::with_capacity(1),
            next_id: 0,
            limit,
            rewindable: limit.is_some(),
            paused: false,
            call_is_open: true,
            can_fail,
            failure: None,
            meter: Meter::default(),
            read_by_newest: false,
            follower_took_error: false,
            call_waker: None,
        }
    }
}

impl<B> Tape<B> {
    /// Adds a cursor at the start. Gives its number, counted from 0, and the body's first shape.
    pub(super) fn open(&mut self) -> (u32, Shape) {
        let id = self.next_id;
        self.next_id = id.wrapping_add(1);
        (self.paused, self.read_by_newest) = (false, false);
        self.cursors.push(Cursor {
            id,
            at: 0,
            role: Role::Leading,
            trailers_sent: false,
            waker: None,
        });
        (id, self.shape)
    }

    pub(super) fn close(&mut self, id: u32) {
        self.cursors.retain(|cursor| cursor.id != id);
        self.changed();
    }

    /// Whether a new cursor could read the whole body.
    pub(super) fn can_rewind(&self) -> Result<(), StopReason> {
        match self.end {
            Some(End::Failed) => Err(StopReason::BodyFailed),
            _ if self.rewindable => Ok(()),
            _ if self.limit.is_none() => Err(StopReason::BodyNotReplayable),
            _ => Err(StopReason::BodyTooLarge),
        }
    }

    /// Whether the attempt in flight has been left without an end. If not, `cx` will hear of it.
    pub(super) fn failed_unnoticed(&mut self, cx: &Context<'_>) -> bool {
        if self.cursors.iter().any(|cursor| cursor.role == Role::Following) {
            self.call_waker = Some(cx.waker().clone());
        }
        self.follower_took_error
    }

    pub(super) fn pause(&mut self) {
        self.paused = self.rewindable;
    }

    pub(super) fn seal_if_unread(&mut self) -> bool {
        let unread = self.can_fail && !self.read_by_newest && !self.shape.ended;
        if unread {
            self.retire(None);
        }
        unread
    }

    /// Makes every other cursor follow `id`. Says whether that one can still reach the end.
    pub(super) fn prefer(&mut self, id: u32) -> bool {
        if self.cursors.iter().any(|cursor| cursor.id == id && cursor.role == Role::Lost) {
            return false;
        }
        for cursor in self.cursors.iter_mut().filter(|cursor| cursor.role != Role::Lost) {
            cursor.role = if cursor.id == id { Role::Leading } else { Role::Following };
        }
        self.changed();
        true
    }

    /// Supersedes every cursor but `keep`.
    pub(super) fn retire(&mut self, keep: Option<u32>) {
        for cursor in self.cursors.iter_mut().filter(|cursor| cursor.role != Role::Lost) {
            cursor.role = match keep {
                Some(keep) if keep == cursor.id => Role::Leading,
                _ if self.can_fail => Role::Lost,
                _ => Role::Following,
            };
        }
        self.changed();
    }

    /// Ends the call's interest. Only the cursor `keep` is still wanted.
    pub(super) fn release(&mut self, keep: Option<u32>) {
        (self.call_is_open, self.rewindable, self.paused) = (false, false, false);
        self.retire(keep);
    }

    pub(super) fn newest(&self) -> u32 {
        self.next_id.wrapping_sub(1)
    }

    /// What is now known of the body's length.
    pub(super) fn length(&self) -> SizeHint {
        if let Some(End::Clean(_)) = self.end {
            return SizeHint::with_exact(self.pulled);
        }
        let mut length = self.expected;
        length.set_lower(length.lower().max(self.pulled).min(length.upper().unwrap_or(u64::MAX)));
        length
    }

    /// Whether the cursor has nothing left to yield.
    fn is_over(&self, cursor: &Cursor) -> bool {
        let Some(End::Clean(trailers)) = &self.end else { return false };
        cursor.at == self.pulled && (trailers.is_none() || cursor.trailers_sent)
    }

    /// How many bytes the slowest cursor that `counts` has yet to read.
    fn lag(&self, counts: impl Fn(Role) -> bool) -> usize {
        let lags = self
            .cursors
            .iter()
            .filter(|cursor| counts(cursor.role))
            .map(|cursor| self.pulled - cursor.at);
        lags.max().unwrap_or(0) as usize
    }

    /// Frees what nobody needs, and lets every waiting cursor look again.
    fn changed(&mut self) {
        if !self.rewindable && self.lag(|role| role != Role::Lost) == 0 {
            self.window = Window::default();
            if self.cursors.iter().all(|cursor| cursor.role == Role::Lost) {
                self.source = None;
            }
        }
        self.cursors.iter_mut().filter_map(|cursor| cursor.waker.take()).for_each(Waker::wake);
    }

    #[inline]
    fn record(&mut self, me: usize, data: &Bytes) {
        let (first, limit) = (self.pulled == 0, self.limit.unwrap_or(0));
        self.pulled += data.len() as u64;
        self.cursors[me].at = self.pulled;
        // A body that is one frame is kept at any size.
        if !first {
            self.rewindable &= self.pulled <= limit as u64;
        }
        if self.rewindable {
            return self.window.push(data, self.pulled as usize, limit);
        }
        if self.cursors[me].role == Role::Leading && !first {
            let behind = self.cursors.iter_mut().filter(|c| self.pulled - c.at > limit as u64);
            behind.for_each(|cursor| cursor.role = Role::Lost);
        }
        match self.lag(|role| role != Role::Lost) {
            0 => self.window = Window::default(),
            lag => self.window.push(data, lag, limit),
        }
    }
}

impl<B: Body<Data = Bytes> + Unpin> Tape<B> {
    /// The next frame for the cursor `id`, whose reader's `shape` follows it.
    #[inline]
    pub(super) fn poll(
        &mut self,
        id: u32,
        shape: &mut Shape,
        cx: &mut Context<'_>,
    ) -> Polled<B::Error> {
        let me =
            self.cursors.iter().position(|cursor| cursor.id == id).expect("a reader has a cursor");
        self.cursors[me].waker = None;
        let (before, role) = (self.cursors[me].at, self.cursors[me].role);
        self.read_by_newest |= id == self.newest() && role != Role::Lost;
        let metered = self.call_is_open && role == Role::Leading && !shape.ended;
        let polled = self.next(me, cx);
        if polled.is_pending() {
            self.cursors[me].waker = Some(cx.waker().clone());
            if metered {
                self.meter.source_is_pending();
            }
            return Poll::Pending;
        }
        let taken = self.cursors[me].at - before;
        if !matches!(polled, Poll::Ready(Some(Err(_)))) {
            shape.advance(taken);
            shape.ended = self.is_over(&self.cursors[me]);
            if metered {
                self.meter.took(taken, shape.ended);
            }
        }
        if self.cursors.len() > 1 {
            self.changed();
        }
        polled
    }

    #[inline]
    fn next(&mut self, me: usize, cx: &mut Context<'_>) -> Polled<B::Error> {
        let lost = Poll::Ready(Some(Err(Broken::Lost)));
        let cursor = &mut self.cursors[me];
        match &self.end {
            _ if cursor.role == Role::Lost => return lost,
            Some(End::Failed) => return lost,
            _ if cursor.at < self.pulled => {
                let data = self.window.read((self.pulled - cursor.at) as usize);
                cursor.at += data.len() as u64;
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
            Some(End::Clean(_)) if cursor.trailers_sent => return Poll::Ready(None),
            Some(End::Clean(trailers)) => {
                cursor.trailers_sent = true;
                return Poll::Ready(trailers.clone().map(|trailers| Ok(Frame::trailers(trailers))));
            }
            None => {}
        }
        let gives_way = cursor.role == Role::Following
            && self.lag(|role| role == Role::Leading) > self.limit.unwrap_or(0);
        if self.paused || gives_way {
            return Poll::Pending;
        }

        let data = match std::task::ready!(self.poll_source(cx))
            .map(|frame| frame.map(Frame::into_data))
        {
            Some(Err(error)) => {
                self.end = Some(End::Failed);
                self.follower_took_error = self.cursors[me].role == Role::Following;
                self.call_waker.take().into_iter().for_each(Waker::wake);
                return Poll::Ready(Some(Err(Broken::Source(error))));
            }
            Some(Ok(Ok(data))) => {
                if !data.is_empty() {
                    self.record(me, &data);
                }
                // hyper stops polling at the end of stream, so `None` may never be seen.
                if self.source.as_ref().is_some_and(Body::is_end_stream) {
                    self.end = Some(End::Clean(None));
                }
                Some(data)
            }
            last => {
                let trailers = last.and_then(|frame| frame.ok()?.err()?.into_trailers().ok());
                self.end = Some(End::Clean(trailers));
                None
            }
        };
        let too_long = self.expected.upper().is_some_and(|most| self.pulled > most);
        if too_long || self.end.is_some() && self.pulled < self.expected.lower() {
            (self.end, self.failure) =
                (Some(End::Failed), Some(BodyFailure::Original(length_changed())));
            return lost;
        }
        match data {
            Some(data) => Poll::Ready(Some(Ok(Frame::data(data)))),
            None => self.next(me, cx),
        }
    }

    /// The source keeps one waker, so that waker must stand for every cursor that is waiting.
    #[inline]
    fn poll_source(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let source = Pin::new(self.source.as_mut().expect("a cursor is left to read it"));
        if self.cursors.len() == 1 {
            return source.poll_frame(cx);
        }
        let waiting = self.cursors.iter().filter_map(|cursor| cursor.waker.as_ref());
        let all = Waker::from(Arc::new(WakeAll(waiting.chain([cx.waker()]).cloned().collect())));
        source.poll_frame(&mut Context::from_waker(&all))
    }
}

struct WakeAll(Vec<Waker>);

impl Wake for WakeAll {
    fn wake(self: Arc<Self>) {
        self.0.iter().for_each(Waker::wake_by_ref);
    }
}
