//! Clients whose body type is another crate's, so that it cannot implement [`Replayable`].

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use http::{Request, Response};
use http_body::{Body, Frame, SizeHint};
use tower::{BoxError, Layer, Service, ServiceExt};

use crate::{
    error::RetryError,
    layer::RetryLayer,
    policy::Policy,
    replay::{Replay, Replayable},
};

impl<P: Policy + Send + Sync> RetryLayer<P> {
    /// Like `layer`, for a client whose request body is not [`Replayable`] but can be copied, such
    /// as kube's with `Body::try_clone`. The client gets its own body type.
    ///
    /// A body for which `copy` gives `None` is sent once. It must not give `None` for a body that
    /// it has copied before, or for a copy.
    pub fn layer_copying<S, B, R>(
        &self,
        client: S,
        copy: fn(&B) -> Option<B>,
    ) -> impl Service<Request<B>, Response = Response<R>, Error = RetryError, Future: Send>
    + Clone
    + Send
    + use<S, B, R, P>
    where
        S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>, Future: Send>
            + Clone
            + Send,
        B: Body + Send + 'static,
        R: Body + Send,
    {
        let unwrap = |request: Request<Copyable<B>>| request.map(|copyable| copyable.body);
        let wrap = move |request: Request<B>| request.map(|body| Copyable { body, copy });
        self.layer(client.map_request(unwrap)).map_request(wrap)
    }
}

pin_project_lite::pin_project! {
    struct Copyable<B> {
        #[pin]
        body: B,
        copy: fn(&B) -> Option<B>,
    }
}

impl<B: Body + 'static> Replayable for Copyable<B> {
    fn replay(&self) -> Replay<Self> {
        match (self.copy)(&self.body) {
            Some(_) => Replay::copied(|Self { body, copy }| Self {
                body: copy(body).expect("it was copied before"),
                copy: *copy,
            }),
            None => Replay::never(),
        }
    }
}

impl<B: Body> Body for Copyable<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        self.project().body.poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
