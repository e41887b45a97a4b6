//! What a call keeps of its failed attempts: the last response, and any error after it.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use http_body::Body;
use tower::{BoxError, timeout::error::Elapsed};

use crate::{
    call::drain::Drain,
    call::transport::Reply,
    policy::attempt::{Outcome, ResponseHead},
};

/// An attempt that got no response.
pub(crate) enum Fault {
    Error(BoxError),
    /// Our own timer fired, at this limit.
    TimedOut(Duration),
}

impl Fault {
    pub(crate) fn outcome(&self) -> Outcome<'_> {
        match self {
            Self::Error(error) => Outcome::Error(&**error),
            Self::TimedOut(limit) => Outcome::TimedOut(*limit),
        }
    }

    pub(crate) fn into_error(self) -> BoxError {
        match self {
            Self::Error(error) => error,
            Self::TimedOut(_) => Box::new(Elapsed::new()),
        }
    }
}

pub(crate) struct Failure<R, D> {
    pub(crate) fault: Option<Fault>,
    /// The last response, unread, while the caller may still get it.
    pub(crate) held: Option<R>,
    /// The last response, once the caller cannot.
    pub(crate) drain: Option<Drain<D>>,
}

impl<R, D> Default for Failure<R, D> {
    fn default() -> Self {
        Self { fault: None, held: None, drain: None }
    }
}

impl<R: Reply<Body = D>, D: Body> Failure<R, D> {
    pub(crate) fn set(&mut self, result: Result<R, Fault>, hold: bool) {
        match result {
            Ok(reply) => *self = Self { held: Some(reply), ..Self::default() },
            Err(fault) => self.fault = Some(fault),
        }
        if !hold {
            self.discard();
        }
    }

    pub(crate) fn outcome(&self) -> Outcome<'_> {
        match (&self.fault, &self.held, &self.drain) {
            (Some(fault), ..) => fault.outcome(),
            (_, Some(held), _) => held.outcome(),
            (.., Some(drain)) => Outcome::Response(ResponseHead::of(&drain.response)),
            _ => Outcome::Value,
        }
    }

    /// Starts to drain the held response.
    pub(crate) fn discard(&mut self) {
        if let Some(reply) = self.held.take() {
            self.drain = Some(Drain::new(reply.discard()));
        }
    }

    pub(crate) fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.drain.as_mut().map_or(Poll::Ready(()), |drain| drain.poll(cx))
    }

    /// Frees the last response's connection, after reading whatever has already arrived.
    pub(crate) fn release(&mut self, cx: &mut Context<'_>) {
        self.discard();
        if let Some(drain) = &mut self.drain {
            _ = drain.poll(cx);
            drain.stop();
        }
    }
}
