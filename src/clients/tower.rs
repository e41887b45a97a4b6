//! The tower service, and its futures.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower::{BoxError, Layer, Service};

use crate::{
    call::{Client, Driver, ServiceTransport, Setup, Transport, take_ready},
    error::RetryError,
    layer::RetryLayer,
    policy::{DefaultPolicy, Policy},
    replay::Replayable,
    settings::RetryOptions,
    stats::StopReason,
};

type Http<S, B, P> = ServiceTransport<Arc<Setup<P>>, S, B, P>;

/// An HTTP client that retries. [`RetryLayer`](crate::RetryLayer) makes it.
///
/// The inner service gets the caller's request type, and the caller gets the inner response, live
/// and unread. Dropping a future ends its call.
pub struct Retry<S, P = DefaultPolicy> {
    pub(crate) inner: S,
    pub(crate) setup: Arc<Setup<P>>,
}

impl<S, P> Layer<S> for RetryLayer<P> {
    type Service = Retry<S, P>;

    fn layer(&self, inner: S) -> Retry<S, P> {
        Retry { inner, setup: Arc::new(self.setup.for_service()) }
    }
}

impl<S, P> Retry<S, P> {
    inner_accessors!();

    /// Waits until the inner service is ready, then sends the request.
    ///
    /// Nothing happens until the future is polled. A deadline that you set covers the wait for
    /// readiness too.
    #[inline]
    pub fn send<B, R>(&self, request: Request<B>) -> SendFuture<S, S::Future, B, R, P>
    where
        S: Service<Request<B>, Response = Response<R>> + Clone,
        S::Error: Into<BoxError>,
        B: Replayable,
        P: Policy,
    {
        SendFuture { state: SendState::Unsent { call: Some((self.clone(), request)) } }
    }
}

impl<S, P, B, R> Service<Request<B>> for Retry<S, P>
where
    S: Service<Request<B>, Response = Response<R>> + Clone,
    S::Error: Into<BoxError>,
    B: Replayable,
    R: Body,
    P: Policy,
{
    type Response = Response<R>;
    type Error = RetryError;
    type Future = ResponseFuture<S, S::Future, B, R, P>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), RetryError>> {
        self.inner.poll_ready(cx).map_err(not_ready)
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let options = RetryOptions::of(request.extensions());
        let http = Http::new(self.setup.clone(), take_ready(&mut self.inner));
        let driver = Driver::open(http, Client::Tower, &options, request, Poll::Ready(Ok(())));
        ResponseFuture { driver }
    }
}

#[cold]
pub(super) fn not_ready(error: impl Into<BoxError>) -> RetryError {
    RetryError::before_call(StopReason::NotReady, error.into())
}

pin_project! {
    /// The future of [`Retry`]'s `call`. `F` is the inner future and `R` the response body.
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<S, F, B, R, P> {
        #[pin]
        driver: Driver<Http<S, B, P>, F, B, Response<R>, R>,
    }
}

pin_project! {
    /// The future of [`Retry::send`]. `F` is the inner future and `R` the response body.
    #[must_use = "futures do nothing unless polled"]
    pub struct SendFuture<S, F, B, R, P> {
        #[pin]
        state: SendState<S, F, B, R, P>,
    }
}

pin_project! {
    #[project = Sending]
    enum SendState<S, F, B, R, P> {
        Unsent { call: Option<(Retry<S, P>, Request<B>)> },
        Sent { #[pin] driver: Driver<Http<S, B, P>, F, B, Response<R>, R> },
    }
}

impl<S, B, R, P> Future for ResponseFuture<S, S::Future, B, R, P>
where
    S: Service<Request<B>, Response = Response<R>> + Clone,
    S::Error: Into<BoxError>,
    B: Replayable,
    R: Body,
    P: Policy,
{
    type Output = Result<Response<R>, RetryError>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().driver.poll(cx)
    }
}

impl<S, B, R, P> Future for SendFuture<S, S::Future, B, R, P>
where
    S: Service<Request<B>, Response = Response<R>> + Clone,
    S::Error: Into<BoxError>,
    B: Replayable,
    R: Body,
    P: Policy,
{
    type Output = Result<Response<R>, RetryError>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        loop {
            let (retry, request) = match state.as_mut().project() {
                Sending::Sent { driver } => return driver.poll(cx),
                Sending::Unsent { call } => call.take().expect("polled after a panic"),
            };
            let mut http = Http::new(retry.setup, retry.inner);
            let (ready, options) = (http.poll_ready(cx), RetryOptions::of(request.extensions()));
            let driver = Driver::open(http, Client::Tower, &options, request, ready);
            state.set(SendState::Sent { driver });
        }
    }
}

impl<S: Clone, P> Clone for Retry<S, P> {
    #[inline]
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), setup: self.setup.clone() }
    }
}

debug_shows!(Retry<S, P>);
debug_shows!(ResponseFuture<S, F, B, R, P>);
debug_shows!(SendFuture<S, F, B, R, P>);
