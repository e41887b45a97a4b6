//! What the driver needs from the thing that it retries. Each adapter is one [`Transport`].

use std::task::{Context, Poll};

use http::{Request, Response};
use http_body::Body;
use tower::BoxError;

use crate::{
    call::config::Config,
    policy::Policy,
    policy::attempt::{Outcome, ResponseHead},
    replay::Replayable,
    stats::RetryStats,
};

pub(crate) trait Transport {
    type Body: Replayable;
    type Future: Future;
    type Reply: Reply;

    fn config(&self) -> &Config;

    fn policy(&self) -> &impl Policy;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn send(&mut self, request: Request<Self::Body>) -> Self::Future;

    fn receive(
        &mut self,
        output: <Self::Future as Future>::Output,
    ) -> Result<Self::Reply, BoxError>;
}

/// What a successful attempt gives.
pub(crate) trait Reply {
    type Body: Body;

    fn outcome(&self) -> Outcome<'_>;

    fn attach(&mut self, stats: RetryStats);

    /// Gives the reply up, to be drained.
    fn discard(self) -> Response<Self::Body>;
}

impl<R: Body> Reply for Response<R> {
    type Body = R;

    #[inline]
    fn outcome(&self) -> Outcome<'_> {
        Outcome::Response(ResponseHead::of(self))
    }

    fn attach(&mut self, stats: RetryStats) {
        self.extensions_mut().insert(stats);
    }

    fn discard(self) -> Self {
        self
    }
}
