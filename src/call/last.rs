//! What a call keeps of its failed attempts: the last response, and any error after it.

use std::{
    error::Error,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::Response;
use http_body::Body;
use tower::BoxError;

use super::{drain::Drain, transport::Reply};
use crate::{
    error::{DynError, RetryError, SharedError},
    policy::{Outcome, ResponseHead},
};

pub(super) struct Last<R, D> {
    error: Option<BoxError>,
    /// The last response, unread, while the caller may still get it.
    held: Option<R>,
    /// The last response, once the caller cannot.
    drain: Option<Drain<D>>,
}

impl<R, D> Default for Last<R, D> {
    fn default() -> Self {
        Self { error: None, held: None, drain: None }
    }
}

impl<R: Reply<Body = D>, D: Body> Last<R, D> {
    /// What ended a download's latest request: its body's error, or a status that was given up on.
    pub(super) fn of_download(cause: &SharedError) -> Self {
        let gave_up = RetryError::find(&**cause).filter(|error| error.source().is_none());
        match gave_up.and_then(RetryError::response) {
            Some(response) => Self {
                drain: Some(Drain::finished(response.clone().map(Vec::from))),
                ..Self::default()
            },
            None => Self { error: Some(Box::new(cause.clone())), ..Self::default() },
        }
    }

    /// A response is left unread if the caller `may_get` it.
    pub(super) fn set(&mut self, result: Result<R, BoxError>, may_get: bool) {
        match result {
            Ok(reply) => *self = Self { held: Some(reply), ..Self::default() },
            Err(error) => self.set_error(error),
        }
        if !may_get {
            self.discard();
        }
    }

    pub(super) fn set_error(&mut self, error: BoxError) {
        self.error = Some(error);
    }

    pub(super) fn outcome(&self) -> Outcome<'_> {
        match (&self.error, &self.held, &self.drain) {
            (Some(error), ..) => Outcome::Error(&**error),
            (_, Some(held), _) => held.outcome(),
            (.., Some(drain)) => Outcome::Response(ResponseHead::of(&drain.response)),
            _ => Outcome::Value,
        }
    }

    pub(super) fn error(&self) -> Option<&DynError> {
        Some(self.error.as_deref()?)
    }

    pub(super) fn take_error(&mut self) -> Option<BoxError> {
        self.error.take()
    }

    pub(super) fn take_reply(&mut self) -> Option<R> {
        self.held.take()
    }

    /// What was drained of the response, and whether that is less than its whole body.
    pub(super) fn take_drained(&mut self) -> Option<(Response<Bytes>, bool)> {
        self.drain.as_mut().map(Drain::take)
    }

    /// Starts to drain the held response.
    pub(super) fn discard(&mut self) {
        if let Some(reply) = self.held.take() {
            self.drain = Some(Drain::new(reply.discard()));
        }
    }

    pub(super) fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.drain.as_mut().map_or(Poll::Ready(()), |drain| drain.poll(cx))
    }

    /// Frees the last response's connection, after reading whatever has already arrived.
    pub(super) fn release(&mut self, cx: &mut Context<'_>) {
        self.discard();
        if let Some(drain) = &mut self.drain {
            _ = drain.poll(cx);
            drain.stop();
        }
    }
}
