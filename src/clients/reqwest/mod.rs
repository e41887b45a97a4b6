//! The four layers over reqwest: as its middleware, and as tower services around its client.
//!
//! Requests are translated to `http`'s on the way in and back on the way out, so the layers
//! themselves are written once.

mod middleware;
mod service;
mod translate;

use std::{ops::Deref, task::Poll, time::Duration};

use futures_util::{TryFutureExt, future::Either};
use http::{Method, Request};
use reqwest::{Body, Response};
use tower::{BoxError, Service, ServiceExt};
use tower_http::follow_redirect::RequestUri;

use self::translate::to_http;
use crate::{
    buffer::BufferResponseLayer,
    call::{Client, Driver, ServiceTransport, Setup},
    error::RetryError,
    layer::RetryLayer,
    policy::Policy,
    replay::ReplayBody,
    resume::ResumeLayer,
    settings::RetryOptions,
    stats::StopReason,
};

impl<P> RetryLayer<P> {
    /// Declares that the reqwest client was built with `redirect(Policy::none())`.
    ///
    /// Only then does a failure to connect prove that a request was not processed, which
    /// [`UnsafeMethods::WhenUnprocessed`](crate::UnsafeMethods::WhenUnprocessed) needs to know.
    pub fn redirects_disabled(mut self) -> Self {
        self.setup.config_mut().settings.redirects_disabled = true;
        self
    }
}

/// Sends one request's attempts through reqwest.
trait Attempts:
    Service<Request<Body>, Response = Response, Error = BoxError, Future: Send> + Clone + Send
{
}

impl<S> Attempts for S where
    S: Service<Request<Body>, Response = Response, Error = BoxError, Future: Send> + Clone + Send
{
}

/// A request as the layers take it, its own timeout, and the service that is to send it.
type Translated<S> = reqwest::Result<(Request<Body>, Option<Duration>, S)>;

/// `is_ready` says that the service has been made ready.
#[inline(always)]
fn retry<C, P, S>(
    setup: C,
    translated: Translated<S>,
    is_ready: bool,
) -> impl Future<Output = Result<Response, RetryError>> + Send
where
    C: Deref<Target = Setup<P>> + Send,
    P: Policy,
    S: Attempts,
{
    let (request, timeout, service) = match translated {
        Ok(translated) => translated,
        Err(error) => {
            let error = RetryError::before_call(StopReason::Permanent, error.without_url().into());
            return Either::Right(std::future::ready(Err(error)));
        }
    };
    let mut options = RetryOptions::of(request.extensions());
    options.attempt_timeout = options.attempt_timeout.or(timeout);
    let transport = ServiceTransport::new(setup, service.map_err(translate::without_url));
    let ready = if is_ready { Poll::Ready(Ok(())) } else { Poll::Pending };
    Either::Left(Driver::open(transport, Client::Opaque, &options, request, ready))
}

async fn buffer(
    layer: BufferResponseLayer,
    method: Method,
    response: impl Future<Output = Result<Response, BoxError>>,
) -> Result<Response, BoxError> {
    let response = to_http(response.await?);
    Ok(layer.read(&method, response).await?.map(Body::wrap).into())
}

async fn resume<S: Attempts + 'static>(
    layer: ResumeLayer,
    translated: Translated<S>,
) -> Result<Response, BoxError> {
    let (request, _, service) = translated?;
    let mut service = service.map_response(|response: Response| {
        let answered_by = response.url().as_str().parse().ok().map(RequestUri);
        let mut response = to_http(response);
        answered_by.into_iter().for_each(|uri| _ = response.extensions_mut().insert(uri));
        response
    });
    let response = layer.send(&mut service, request);
    // The wrapper makes the body `Sync`.
    response.map_ok(|response| response.map(|body| Body::wrap(ReplayBody::new(body))).into()).await
}
