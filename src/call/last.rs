//! What a call keeps of its failed attempts: the last response, and any error after it.
//!
//! The start of a discarded response is read, for the error and so that its connection is reused.

use std::{
    error::Error,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BufMut};
use http::Response;
use http_body::Body;
use tower::BoxError;

use super::transport::Reply;
use crate::{
    error::{DynError, RetryError, SharedError},
    policy::{Outcome, ResponseHead},
    time::FRAMES_PER_POLL,
};

const MAX_DRAINED: usize = 64 * 1024;

pub(super) struct Last<R, D> {
    pub(super) error: Option<BoxError>,
    response: Option<Box<Kept<R, D>>>,
}

enum Kept<R, D> {
    /// The caller may still get it.
    Unread(R),
    Drained {
        start: Response<Vec<u8>>,
        rest: Option<Pin<Box<D>>>,
        is_whole: bool,
    },
}

impl<R: Reply<Body = D>, D: Body> Kept<R, D> {
    fn drained(reply: R) -> Self {
        let (head, body) = reply.discard().into_parts();
        let (start, is_whole) = (Response::from_parts(head, Vec::new()), body.is_end_stream());
        Self::Drained { start, rest: (!is_whole).then(|| Box::pin(body)), is_whole }
    }
}

impl<R: Reply<Body = D>, D: Body> Last<R, D> {
    /// Nothing, or the `cause` of a download's break: its body's error, or a status given up on.
    pub(super) fn new(cause: Option<SharedError>) -> Self {
        let gave_up = cause.as_deref().and_then(|cause| RetryError::find(cause));
        let response = gave_up.filter(|it| it.source().is_none()).and_then(RetryError::response);
        let start = response.map(|response| response.clone().map(Vec::from));
        let response =
            start.map(|start| Kept::Drained { start, rest: None, is_whole: false }.into());
        Self { error: cause.filter(|_| response.is_none()).map(Into::into), response }
    }

    /// A response is left unread if the caller `may_get` it.
    pub(super) fn set(&mut self, result: Result<R, BoxError>, may_get: bool) {
        match result {
            Ok(reply) => {
                let kept = if may_get { Kept::Unread(reply) } else { Kept::drained(reply) };
                *self = Self { error: None, response: Some(kept.into()) };
            }
            Err(error) => self.error = Some(error),
        }
    }

    pub(super) fn outcome(&self) -> Outcome<'_> {
        match (self.error(), self.response.as_deref()) {
            (Some(error), _) => Outcome::Error(error),
            (_, Some(Kept::Unread(reply))) => reply.outcome(),
            (_, Some(Kept::Drained { start, .. })) => Outcome::Response(ResponseHead::of(start)),
            (None, None) => Outcome::Value,
        }
    }

    pub(super) fn error(&self) -> Option<&DynError> {
        Some(self.error.as_deref()?)
    }

    pub(super) fn take_reply(&mut self) -> Option<R> {
        match *self.response.take_if(|kept| matches!(**kept, Kept::Unread(_)))? {
            Kept::Unread(reply) => Some(reply),
            Kept::Drained { .. } => None,
        }
    }

    /// Starts to drain the response.
    pub(super) fn discard(&mut self) {
        if let Some(reply) = self.take_reply() {
            self.response = Some(Kept::drained(reply).into());
        }
    }

    /// Ready once there is nothing more to read.
    pub(super) fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(Kept::Drained { start, rest, is_whole }) = self.response.as_deref_mut() else {
            return Poll::Ready(());
        };
        for _ in 0..FRAMES_PER_POLL {
            let Some(body) = rest else { return Poll::Ready(()) };
            match ready!(body.as_mut().poll_frame(cx)) {
                Some(Ok(frame)) => {
                    let Ok(data) = frame.into_data() else { continue };
                    let room = MAX_DRAINED - start.body().len();
                    rest.take_if(|_| data.remaining() > room);
                    start.body_mut().put(data.take(room));
                }
                end => (*rest, *is_whole) = (None, end.is_none()),
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Frees the last response's connection, after reading whatever has already arrived.
    pub(super) fn release(&mut self, cx: &mut Context<'_>) {
        self.discard();
        _ = self.poll_drain(cx);
        if let Some(Kept::Drained { rest, .. }) = self.response.as_deref_mut() {
            *rest = None;
        }
    }

    /// Gives `error` what was drained of the response.
    pub(super) fn complete(&mut self, RetryError(error): &mut RetryError) {
        if let Some(Kept::Drained { start, is_whole, .. }) = self.response.take().map(|kept| *kept)
        {
            (error.response, error.truncated) = (Some(start.map(Into::into)), !is_whole);
        }
    }
}
