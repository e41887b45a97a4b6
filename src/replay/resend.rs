//! A call's hold on its request body.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    task::{Context, Poll, ready},
};

use http::header::CONTENT_LENGTH;
use http_body::SizeHint;
use tokio::time::Instant;
use tower::BoxError;

use super::{
    BodyFactory, Recorded, Replay, Replayable, Way, Wrap,
    tape::{self, BodyFailure, Tape, length_changed},
};
use crate::{
    call::config::{BoxFuture, Config},
    call::engine::Call,
    error::Problem,
    policy::Policy,
    replay::head::RequestHead,
    stats::StopReason,
};

/// Makes the body of each further attempt, and watches the one being sent. Dropping it cuts off
/// every upload that has not been [delivered](Self::deliver).
pub(crate) struct Resend<B> {
    next: Next<B>,
    stream: Option<Stream<B>>,
}

enum Next<B> {
    Nothing,
    Copy(B, fn(&mut B) -> B),
    Rewind,
    Factory(Box<Factory<B>>),
}

struct Factory<B> {
    factory: BodyFactory<B>,
    making: Option<BoxFuture<B>>,
    /// What is known of the first body's length.
    length: SizeHint,
}

struct Stream<B> {
    tape: Arc<Mutex<Tape<B>>>,
    wrap: fn(Recorded<B>) -> B,
    can_fail: bool,
}

impl<B: Replayable> Resend<B> {
    /// Takes hold of a call's body, and leaves the one to send first in its place.
    #[inline]
    pub(crate) fn for_call(
        config: &Config,
        policy: &impl Policy,
        call: &Call,
        body: &mut B,
    ) -> Self {
        let replay =
            if call.limits.may_retry() { policy.clone_body(&call.head, body) } else { None };
        match (replay, call.head.extensions().get()) {
            (Some(replay), None) => Self::new(body, replay, config.replay_limit),
            (Some(_), Some(factory)) => Self::with_factory(body, factory, &call.head),
            (None, _) => Self::once(body),
        }
    }

    #[inline]
    pub(crate) fn new(body: &mut B, replay: Replay<B>, limit: usize) -> Self {
        match replay.0 {
            Way::Never => Self::once(body),
            Way::Copy(copy) => Self { next: Next::Copy(copy(body), copy), stream: None },
            Way::Record(wrap) => Self {
                next: Next::Rewind,
                stream: Some(Stream::start(body, wrap, Some(limit), SizeHint::default())),
            },
        }
    }

    /// A source of any number of copies at any time, if the body is in memory.
    pub(crate) fn in_memory(body: &mut B) -> Option<Self> {
        Some(body.replay())
            .filter(|replay| matches!(replay.0, Way::Copy(_)))
            .map(|replay| Self::new(body, replay, 0))
    }

    #[inline]
    fn once(body: &mut B) -> Self {
        Self { next: Next::Nothing, stream: Stream::watch(body, SizeHint::default()) }
    }

    #[cold]
    fn with_factory(body: &mut B, factory: &BodyFactory<B>, head: &RequestHead) -> Self {
        let declared =
            head.headers().get(CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
        let length = body
            .size_hint()
            .exact()
            .or(declared)
            .map_or_else(SizeHint::default, SizeHint::with_exact);
        let factory = Factory { factory: factory.clone(), making: None, length };
        Self { next: Next::Factory(Box::new(factory)), ..Self::once(body) }
    }

    /// Promises a body for a retry, or says why there can be none.
    pub(crate) fn hold(&self) -> Result<(), StopReason> {
        let mut tape = self.tape();
        match (&self.next, &mut tape) {
            (_, Some(tape)) if tape.failure.is_some() => Err(StopReason::BodyFailed),
            (Next::Nothing, _) => Err(StopReason::BodyNotReplayable),
            (Next::Rewind, Some(tape)) => tape.can_rewind().map(|()| tape.pause()),
            _ => Ok(()),
        }
    }

    /// The body for a retry. It supersedes the earlier attempts' bodies.
    pub(crate) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<B, BoxError>> {
        let Next::Factory(factory) = &mut self.next else {
            if let Some(mut tape) = self.tape() {
                tape.retire(None);
            }
            return Poll::Ready(
                self.fork().ok_or_else(|| Problem::permanent("the request body is gone").into()),
            );
        };
        let made =
            ready!(factory.making.get_or_insert_with(|| (factory.factory.0)()).as_mut().poll(cx));
        factory.making = None;
        let mut body = made?;
        if let (None, Some(stream)) = (factory.length.exact(), &self.stream) {
            factory.length = tape::lock(&stream.tape).length();
        }
        let (length, hint) = (factory.length, body.size_hint());
        if hint
            .exact()
            .is_some_and(|n| n < length.lower() || length.upper().is_some_and(|most| n > most))
        {
            return Poll::Ready(Err(length_changed()));
        }
        self.stream = Stream::watch(&mut body, length);
        Poll::Ready(Ok(body))
    }

    /// Another copy of the body, to be sent beside the earlier ones.
    pub(crate) fn fork(&mut self) -> Option<B> {
        match (&mut self.next, &self.stream) {
            (Next::Copy(body, copy), _) => Some(copy(body)),
            (Next::Rewind, Some(stream)) => {
                let mut tape = tape::lock(&stream.tape);
                tape.can_rewind().ok()?;
                let cursor = tape.open();
                drop(tape);
                Some((stream.wrap)(Recorded::new(stream.tape.clone(), cursor)))
            }
            _ => None,
        }
    }
}

impl<B> Resend<B> {
    fn tape(&self) -> Option<MutexGuard<'_, Tape<B>>> {
        self.stream.as_ref().map(|stream| tape::lock(&stream.tape))
    }

    /// When the client last took a frame of a streamed body.
    pub(crate) fn last_frame(&self) -> Option<Instant> {
        self.tape()?.last_frame
    }

    /// Whether the body failed in a way that the attempt in flight will never hear of.
    #[inline]
    pub(crate) fn is_stranded(&self, cx: &Context<'_>) -> bool {
        self.stream
            .as_ref()
            .is_some_and(|stream| !stream.can_fail && tape::lock(&stream.tape).is_stranded(cx))
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.tape().is_some_and(|tape| tape.failure.is_some())
    }

    pub(crate) fn take_failure(&self) -> Option<BodyFailure> {
        self.tape()?.failure.take()
    }

    /// The caller gets the newest attempt's response, so that attempt's upload must go on.
    #[inline]
    pub(crate) fn deliver(&self) {
        if let Some(mut tape) = self.tape() {
            let newest = tape.newest();
            tape.release(Some(newest));
        }
    }

    /// The caller gets the first attempt's response, although a later one was sent.
    pub(crate) fn deliver_first(&self) {
        if let Some(mut tape) = self.tape() {
            tape.release(Some(0));
        }
    }

    /// Cuts off every upload.
    pub(crate) fn abandon(&mut self) {
        self.stream = None;
    }
}

impl<B: Replayable> Stream<B> {
    /// Puts `body` on a tape, and a reader of the tape in its place.
    fn start(
        body: &mut B,
        Wrap { take, wrap, can_fail }: Wrap<B>,
        limit: Option<usize>,
        length: SizeHint,
    ) -> Self {
        let mut tape = Tape::new(take(body), limit, length, can_fail);
        let cursor = tape.open();
        let tape = Arc::new(Mutex::new(tape));
        *body = wrap(Recorded::new(tape.clone(), cursor));
        Self { tape, wrap, can_fail }
    }

    /// Records nothing, but still sees a stream's progress and failure.
    #[inline]
    fn watch(body: &mut B, length: SizeHint) -> Option<Self> {
        let Way::Record(wrap) = body.replay().0 else { return None };
        Some(Self::start(body, wrap, None, length))
    }
}

impl<B> Drop for Stream<B> {
    fn drop(&mut self) {
        let mut tape = tape::lock(&self.tape);
        if tape.attended {
            tape.release(None);
        }
    }
}
