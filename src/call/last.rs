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
    response: Option<Kept<R, D>>,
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

impl<R: Reply<Body = D>, D: Body> Last<R, D> {
    /// Nothing, or the `cause` of a download's break: its body's error, or a status given up on.
    pub(super) fn new(cause: Option<SharedError>) -> Self {
        let gave_up = cause.as_deref().and_then(|cause| RetryError::find(cause));
        let response = gave_up.filter(|it| it.source().is_none()).and_then(RetryError::response);
        let start = response.map(|response| response.clone().map(Vec::from));
        let response = start.map(|start| Kept::Drained { start, rest: None, is_whole: false });
        Self { error: cause.filter(|_| response.is_none()).map(Into::into), response }
    }

    /// A response is left unread if the caller `may_get` it.
    pub(super) fn set(&mut self, result: Result<R, BoxError>, may_get: bool) {
        match result {
            Ok(reply) => *self = Self { error: None, response: Some(Kept::Unread(reply)) },
            Err(error) => self.error = Some(error),
        }
        if !may_get {
            self.discard();
        }
    }

    pub(super) fn outcome(&self) -> Outcome<'_> {
        match (self.error(), &self.response) {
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
        match self.response.take_if(|kept| matches!(kept, Kept::Unread(_))) {
            Some(Kept::Unread(reply)) => Some(reply),
            _ => None,
        }
    }

    /// Starts to drain the response.
    pub(super) fn discard(&mut self) {
        let Some((head, body)) = self.take_reply().map(|it| it.discard().into_parts()) else {
            return;
        };
        let (start, is_whole) = (Response::from_parts(head, Vec::new()), body.is_end_stream());
        let rest = (!is_whole).then(|| Box::pin(body));
        self.response = Some(Kept::Drained { start, rest, is_whole });
    }

    /// Ready once there is nothing more to read.
    pub(super) fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(Kept::Drained { start, rest, is_whole }) = &mut self.response else {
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
        if let Some(Kept::Drained { rest, .. }) = &mut self.response {
            *rest = None;
        }
    }

    /// Gives `error` what was drained of the response.
    pub(super) fn complete(&mut self, RetryError(error): &mut RetryError) {
        if let Some(Kept::Drained { start, is_whole, .. }) = self.response.take() {
            (error.response, error.truncated) = (Some(start.map(Into::into)), !is_whole);
        }
    }
}
