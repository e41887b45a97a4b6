//! The tower service, and its futures.

use std::{
    fmt,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll},
    time::Duration,
};

use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower::{BoxError, Service};

use crate::{
    call::config::Config,
    call::driver::Driver,
    call::engine::Call,
    call::transport::Transport,
    error::RetryError,
    policy::{DefaultPolicy, Policy},
    replay::head::RequestHead,
    replay::{Replayable, Resend},
    settings::{RetryOptions, Timed},
};

/// An HTTP client that retries. [`RetryLayer`](crate::RetryLayer) makes it.
///
/// The inner service gets the caller's request type, and the caller gets the inner response, live
/// and unread. Dropping a future ends its call.
pub struct Retry<S, P = DefaultPolicy> {
    pub(crate) inner: S,
    pub(crate) shared: Arc<Shared<P>>,
}

/// Aligned to keep the `Arc`'s counter, which every call writes, off the settings' cache lines.
#[repr(align(128))]
pub(crate) struct Shared<P> {
    pub(crate) config: Config,
    pub(crate) policy: Arc<P>,
}

impl<S, P> Retry<S, P> {
    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// Waits until the inner service is ready, then sends the request.
    ///
    /// Nothing happens until the future is polled. A deadline that you set covers the wait for
    /// readiness too; the default one starts after it.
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
        self.inner.poll_ready(cx).map_err(|error| RetryError::not_ready(error.into()))
    }

    #[inline]
    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        // Only this instance is ready. The clone is made ready before each retry.
        let (http, options) = (Http::new(self.clone()), RetryOptions::of(request.extensions()));
        let (call, body) = open(&self.shared.config, &*self.shared.policy, &options, &mut request);
        ResponseFuture { driver: Driver::start(http, call, body, |_| self.inner.call(request)) }
    }
}

/// Opens a call: gives its state, and the means to make the request's body again.
#[inline(always)]
pub(crate) fn open<B: Replayable>(
    config: &Config,
    policy: &impl Policy,
    options: &RetryOptions,
    request: &mut Request<B>,
) -> (Call, Resend<B>) {
    let now = Instant::now();
    let repeat = config.safety.admit(
        request.method().is_idempotent(),
        request.headers_mut(),
        options.safe_to_repeat,
    );
    let call = Call::new(RequestHead::of(request), config.limits(options, repeat), now);
    if let Some(Timed(timed)) = request.extensions().get() {
        timed.store(call.limits.deadline != Duration::MAX, Relaxed);
    }
    let body = Resend::for_call(config, policy, &call, request.body_mut());
    (call, body)
}

/// A [`Retry`] as the transport of one call.
pub(crate) struct Http<S, B, P> {
    retry: Retry<S, P>,
    body: std::marker::PhantomData<fn(B)>,
}

impl<S, B, P> Http<S, B, P> {
    fn new(retry: Retry<S, P>) -> Self {
        Self { retry, body: std::marker::PhantomData }
    }
}

impl<S, B, R, P> Transport for Http<S, B, P>
where
    S: Service<Request<B>, Response = Response<R>>,
    S::Error: Into<BoxError>,
    B: Replayable,
    R: Body,
    P: Policy,
{
    type Body = B;
    type Future = S::Future;
    type Reply = Response<R>;

    fn config(&self) -> &Config {
        &self.retry.shared.config
    }

    fn policy(&self) -> &impl Policy {
        &*self.retry.shared.policy
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.retry.inner.poll_ready(cx).map_err(Into::into)
    }

    fn send(&mut self, request: Request<B>) -> S::Future {
        self.retry.inner.call(request)
    }

    fn receive(&mut self, output: Result<Response<R>, S::Error>) -> Result<Response<R>, BoxError> {
        output.map_err(Into::into)
    }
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
    S: Service<Request<B>, Response = Response<R>>,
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
    S: Service<Request<B>, Response = Response<R>>,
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
            let (retry, mut request) = match state.as_mut().project() {
                Sending::Sent { driver } => return driver.poll(cx),
                Sending::Unsent { call } => call.take().expect("polled after a panic"),
            };
            let (mut http, options) = (Http::new(retry), RetryOptions::of(request.extensions()));
            let (call, body) = open(http.config(), http.policy(), &options, &mut request);
            let driver = match http.poll_ready(cx) {
                Poll::Ready(Ok(())) => Driver::start(http, call, body, |http| http.send(request)),
                Poll::Ready(Err(error)) => Driver::start_unready(http, call, body, Err(error)),
                Poll::Pending => Driver::start_unready(http, call, body, Ok(request)),
            };
            state.set(SendState::Sent { driver });
        }
    }
}

impl<S: Clone, P> Clone for Retry<S, P> {
    #[inline]
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), shared: self.shared.clone() }
    }
}

impl<S, P> fmt::Debug for Retry<S, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Retry").finish_non_exhaustive()
    }
}

impl<S, F, B, R, P> fmt::Debug for ResponseFuture<S, F, B, R, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

impl<S, F, B, R, P> fmt::Debug for SendFuture<S, F, B, R, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendFuture").finish_non_exhaustive()
    }
}
