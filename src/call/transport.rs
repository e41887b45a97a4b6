//! What the driver needs from the thing that it retries.

use std::{
    marker::PhantomData,
    ops::Deref,
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, Response};
use http_body::Body;
use tower::{BoxError, Service};

use super::config::{Config, Setup};
use crate::{
    policy::{Outcome, Policy, ResponseHead},
    replay::Replayable,
};

pub(crate) trait Transport {
    type Body: Replayable;
    type Future: Future;
    type Reply: Reply;

    fn config(&self) -> &Arc<Config>;

    fn policy(&self) -> &impl Policy;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    /// Gives up whatever was reserved by `poll_ready`, or its place in a queue.
    fn release_readiness(&mut self) {}

    fn send(&mut self, request: Request<Self::Body>) -> Self::Future;

    fn receive(
        &mut self,
        output: <Self::Future as Future>::Output,
    ) -> Result<Self::Reply, BoxError>;
}

/// What an attempt gives when it does not end in an error.
pub(crate) trait Inspect {
    fn outcome(&self) -> Outcome<'_>;

    /// The URL that answered, if the client follows redirects by itself.
    fn answered_by(&self) -> Option<&str> {
        None
    }

    fn attach(&mut self, extension: impl Clone + Send + Sync + 'static);
}

/// The same, with a body that can be drained.
pub(crate) trait Reply: Inspect {
    type Body: Body;

    fn discard(self) -> Response<Self::Body>;
}

#[inline]
pub(crate) fn outcome(result: &Result<impl Inspect, BoxError>) -> Outcome<'_> {
    result.as_ref().map_or_else(|error| Outcome::Error(&**error), Inspect::outcome)
}

impl<R> Inspect for Response<R> {
    #[inline]
    fn outcome(&self) -> Outcome<'_> {
        Outcome::Response(ResponseHead::of(self))
    }

    fn attach(&mut self, extension: impl Clone + Send + Sync + 'static) {
        self.extensions_mut().insert(extension);
    }
}

impl<R: Body> Reply for Response<R> {
    type Body = R;

    fn discard(self) -> Self {
        self
    }
}

/// Takes the instance that was made ready, and leaves a clone, which is not.
#[inline]
pub(crate) fn take_ready<S: Clone>(service: &mut S) -> S {
    let clone = service.clone();
    std::mem::replace(service, clone)
}

/// What stands in a layer's place for a policy. gRPC's is none itself, so that its layer can be a
/// service of another kind.
pub(crate) trait HasPolicy {
    fn policy(&self) -> &impl Policy;
}

impl<P: Policy> HasPolicy for P {
    fn policy(&self) -> &impl Policy {
        self
    }
}

/// A tower service as the transport of one call. `C` points to the layer's setup.
pub(crate) struct ServiceTransport<C, S, B, P> {
    setup: C,
    service: S,
    types: PhantomData<fn(B) -> P>,
}

impl<C, S, B, P> ServiceTransport<C, S, B, P> {
    #[inline]
    pub(crate) fn new(setup: C, service: S) -> Self {
        Self { setup, service, types: PhantomData }
    }
}

impl<C, S, B, P> Transport for ServiceTransport<C, S, B, P>
where
    C: Deref<Target = Setup<P>>,
    S: Service<Request<B>, Response: Reply, Error: Into<BoxError>> + Clone,
    B: Replayable,
    P: HasPolicy,
{
    type Body = B;
    type Future = S::Future;
    type Reply = S::Response;

    #[inline]
    fn config(&self) -> &Arc<Config> {
        &self.setup.config
    }

    #[inline]
    fn policy(&self) -> &impl Policy {
        self.setup.policy.policy()
    }

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.service.poll_ready(cx).map_err(Into::into)
    }

    fn release_readiness(&mut self) {
        self.service = self.service.clone();
    }

    #[inline]
    fn send(&mut self, request: Request<B>) -> S::Future {
        self.service.call(request)
    }

    #[inline]
    fn receive(&mut self, output: Result<S::Response, S::Error>) -> Result<S::Response, BoxError> {
        output.map_err(Into::into)
    }
}
