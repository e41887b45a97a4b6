//! One streamed body, shared by the attempts that read it.
//!
//! Each attempt has a cursor. One that is behind reads what was recorded; one at the front pulls
//! from the source. An old attempt may still be reading on another thread, so the rule for every
//! cursor is that it ends cleanly only after it has yielded exactly the source.

use std::{
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard},
    task::{Context, Poll, Wake, Waker},
};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use tokio::time::Instant;
use tower::BoxError;

use super::{recorded::Shape, window::Window};
use crate::{error::Problem, policy::attempt::Outcome, policy::cause, stats::StopReason};

pub(super) struct Tape<B> {
    source: B,
    shape: Shape,
    window: Window,
    /// How many bytes the source has given.
    pulled: u64,
    /// What earlier attempts showed of the length, when a factory made this body.
    expected: SizeHint,
    end: Option<End>,
    cursors: Vec<Cursor>,
    next_id: u32,
    limit: usize,
    /// Everything is still in the window, and a new cursor may be wanted.
    rewindable: bool,
    /// A retry is due, so the old attempt must not pull the body past the limit meanwhile.
    paused: bool,
    /// The call is still going, and will report `failure`.
    pub(super) attended: bool,
    /// Whether a reader can be ended with an error.
    can_fail: bool,
    pub(super) failure: Option<BodyFailure>,
    pub(super) last_frame: Option<Instant>,
    /// A superseded reader took the source's only error, so the wanted one can never end.
    stranded: bool,
    call_waker: Option<Waker>,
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
    Wanted,
    /// Superseded, but unable to fail. It reads on to the true end, and gives way to the others.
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
pub(crate) enum BodyFailure {
    Original(BoxError),
    /// The client needed the original, since no other error of its type can be made.
    Text(String),
}

impl BodyFailure {
    /// The error to report, unless the attempt's own error already holds the original.
    pub(crate) fn unless_in(self, outcome: Outcome<'_>) -> Option<BoxError> {
        match (self, outcome) {
            (Self::Original(error), _) => Some(error),
            (Self::Text(text), Outcome::Error(error))
                if cause::chain(error).any(|e| e.to_string() == text) =>
            {
                None
            }
            (Self::Text(text), _) => Some(text.into()),
        }
    }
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
    Problem::permanent("the body factory made a body of another length").into()
}

impl<B: Body> Tape<B> {
    /// With no `limit`, nothing is recorded and the tape only watches the body.
    pub(super) fn new(source: B, limit: Option<usize>, expected: SizeHint, can_fail: bool) -> Self {
        Self {
            end: source.is_end_stream().then_some(End::Clean(None)),
            shape: Shape::of(&source),
            source,
            window: Window::default(),
            pulled: 0,
            expected,
            cursors: Vec::with_capacity(1),
            next_id: 0,
            limit: limit.unwrap_or(0),
            rewindable: limit.is_some(),
            paused: false,
            attended: true,
            can_fail,
            failure: None,
            last_frame: None,
            stranded: false,
            call_waker: None,
        }
    }
}

impl<B> Tape<B> {
    /// Adds a cursor at the start. Gives its number, counted from 0, and the body's first shape.
    pub(super) fn open(&mut self) -> (u32, Shape) {
        let id = self.next_id;
        self.next_id = id.wrapping_add(1);
        self.paused = false;
        self.cursors.push(Cursor {
            id,
            at: 0,
            role: Role::Wanted,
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
            _ => Err(StopReason::BodyTooLarge),
        }
    }

    /// Whether the attempt in flight has been left without an end. If not, `cx` will hear of it.
    pub(super) fn is_stranded(&mut self, cx: &Context<'_>) -> bool {
        if self.cursors.iter().any(|cursor| cursor.role == Role::Following) {
            self.call_waker = Some(cx.waker().clone());
        }
        self.stranded
    }

    pub(super) fn pause(&mut self) {
        self.paused = true;
    }

    /// Supersedes every cursor but `keep`.
    pub(super) fn retire(&mut self, keep: Option<u32>) {
        for cursor in
            self.cursors.iter_mut().filter(|c| Some(c.id) != keep && c.role == Role::Wanted)
        {
            cursor.role = if self.can_fail { Role::Lost } else { Role::Following };
        }
        self.changed();
    }

    /// Ends the call's interest. Only the cursor `keep` is still wanted.
    pub(super) fn release(&mut self, keep: Option<u32>) {
        (self.attended, self.rewindable, self.paused) = (false, false, false);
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
    pub(super) fn is_over(&self, id: u32) -> bool {
        let (Some(End::Clean(trailers)), Some(cursor)) =
            (&self.end, self.cursors.iter().find(|c| c.id == id))
        else {
            return false;
        };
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

    /// Frees the window if nobody needs it, and lets every waiting cursor look again.
    fn changed(&mut self) {
        if !self.rewindable && self.lag(|role| role != Role::Lost) == 0 {
            self.window = Window::default();
        }
        self.cursors.iter_mut().filter_map(|cursor| cursor.waker.take()).for_each(Waker::wake);
    }

    fn record(&mut self, me: usize, data: &Bytes) {
        let first = self.pulled == 0;
        self.pulled += data.len() as u64;
        self.cursors[me].at = self.pulled;
        if first {
            return self.window.start(data.clone());
        }
        self.rewindable &= self.pulled <= self.limit as u64;
        if self.cursors[me].role == Role::Wanted {
            for cursor in
                self.cursors.iter_mut().filter(|cursor| self.pulled - cursor.at > self.limit as u64)
            {
                cursor.role = Role::Lost;
            }
        }
        let keep = if self.rewindable {
            self.pulled as usize
        } else {
            self.lag(|role| role != Role::Lost)
        };
        self.window.push(data, keep, self.limit);
    }
}

impl<B: Body<Data = Bytes> + Unpin> Tape<B> {
    pub(super) fn poll(&mut self, id: u32, cx: &mut Context<'_>) -> Polled<B::Error> {
        let me =
            self.cursors.iter().position(|cursor| cursor.id == id).expect("a reader has a cursor");
        self.cursors[me].waker = None;
        let polled = self.next(me, cx);
        match polled {
            Poll::Pending => self.cursors[me].waker = Some(cx.waker().clone()),
            Poll::Ready(ref frame) => {
                if frame.is_some() && self.attended && self.cursors[me].role == Role::Wanted {
                    self.last_frame = Some(Instant::now());
                }
                self.changed();
            }
        }
        polled
    }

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
        let gives_way =
            cursor.role == Role::Following && self.lag(|role| role == Role::Wanted) > self.limit;
        if self.paused || gives_way {
            return Poll::Pending;
        }

        let data = match std::task::ready!(self.poll_source(cx))
            .map(|frame| frame.map(Frame::into_data))
        {
            Some(Err(error)) => {
                self.end = Some(End::Failed);
                self.stranded = self.cursors[me].role == Role::Following;
                self.call_waker.take().into_iter().for_each(Waker::wake);
                return Poll::Ready(Some(Err(Broken::Source(error))));
            }
            Some(Ok(Ok(data))) => {
                if !data.is_empty() {
                    self.record(me, &data);
                }
                // hyper stops polling at the end of stream, so `None` may never be seen.
                self.end = self.source.is_end_stream().then_some(End::Clean(None));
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
    fn poll_source(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        if self.cursors.len() == 1 {
            return Pin::new(&mut self.source).poll_frame(cx);
        }
        let waiting = self.cursors.iter().filter_map(|cursor| cursor.waker.as_ref());
        let all = Waker::from(Arc::new(WakeAll(waiting.chain([cx.waker()]).cloned().collect())));
        Pin::new(&mut self.source).poll_frame(&mut Context::from_waker(&all))
    }
}

struct WakeAll(Vec<Waker>);

impl Wake for WakeAll {
    fn wake(self: Arc<Self>) {
        self.0.iter().for_each(Waker::wake_by_ref);
    }
}
