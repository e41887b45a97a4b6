//! The layers as tower services around a plain `reqwest::Client`.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::TryFutureExt;
use http::Extensions;
use reqwest::{Request, Response};
use tower::{BoxError, Service, ServiceExt};

use super::{Attempts, Translated, buffer, resume, retry, translate::Translator};
use crate::{
    buffer::BufferResponse,
    call::take_ready,
    clients::tower::{Retry, not_ready},
    error::{BoxFuture, RetryError},
    hedge::Hedge,
    policy::Policy,
    resume::Resume,
};

type Retrying = Pin<Box<dyn Future<Output = Result<Response, RetryError>> + Send>>;

fn translate<S>(request: Request, inner: S) -> Translated<impl Attempts + use<S>>
where
    S: Service<Request, Response = Response, Error: Into<BoxError>, Future: Send> + Clone + Send,
{
    let (request, mut translator) = Translator::new(request, &Extensions::new())?;
    Ok((request, translator.timeout, inner.filter(move |request| translator.translate(request))))
}

impl<S, P> Retry<S, P>
where
    S: Service<Request, Response = Response, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
    P: Policy + Send + Sync + 'static,
{
    /// Sends a reqwest request, as `reqwest::Client::execute` does.
    ///
    /// ```
    /// use tower::Layer;
    /// use tower_http_retry::RetryLayer;
    ///
    /// # async fn run(client: reqwest::Client) -> Result<(), tower::BoxError> {
    /// let retrying = RetryLayer::default().layer(client.clone());
    /// let response = retrying.execute(client.get("https://example.com/").build()?).await?;
    /// # Ok(()) }
    /// ```
    pub fn execute(
        &self,
        request: Request,
    ) -> impl Future<Output = Result<Response, RetryError>> + Send + use<S, P> {
        retry(self.setup.clone(), translate(request, self.inner.clone()), false)
    }
}

impl<S, P> Service<Request> for Retry<S, P>
where
    S: Service<Request, Response = Response, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
    P: Policy + Send + Sync + 'static,
{
    type Response = Response;
    type Error = RetryError;
    type Future = Retrying;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), RetryError>> {
        self.inner.poll_ready(cx).map_err(not_ready)
    }

    fn call(&mut self, request: Request) -> Retrying {
        Box::pin(retry(self.setup.clone(), translate(request, take_ready(&mut self.inner)), true))
    }
}

macro_rules! service {
    ($service:ident, |$this:ident, $request:ident| $future:expr) => {
        impl<S> Service<Request> for $service<S>
        where
            S: Service<Request, Response = Response, Error: Into<BoxError>, Future: Send>
                + Clone
                + Send
                + 'static,
        {
            type Response = Response;
            type Error = BoxError;
            type Future = BoxFuture<Response>;

            fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
                self.inner.poll_ready(cx).map_err(Into::into)
            }

            fn call(&mut self, $request: Request) -> Self::Future {
                let $this = self;
                Box::pin($future)
            }
        }
    };
}

service!(Hedge, |hedge, request| {
    let (layer, translated) =
        (hedge.layer.clone(), translate(request, take_ready(&mut hedge.inner)));
    async move {
        let (request, _, mut service) = translated?;
        layer.send(&mut service, request).await
    }
});

service!(BufferResponse, |service, request| {
    buffer(service.layer, request.method().clone(), service.inner.call(request).map_err(Into::into))
});

service!(Resume, |service, request| {
    resume(service.layer.clone(), translate(request, take_ready(&mut service.inner)))
});
