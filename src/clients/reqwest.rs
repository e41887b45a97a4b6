//! [`RetryLayer`] as a reqwest middleware.

use std::sync::Arc;

use futures_util::{TryFutureExt, future::BoxFuture, lock::Mutex};
use http::{Extensions, Request};
use reqwest::{Body, Response, Url};
use reqwest_middleware::{Error, Middleware, Next};
use tokio::time::Instant;
use tower::BoxError;

use crate::{
    call::config::Config,
    call::driver::Driver,
    call::engine::Call,
    call::transport::{Reply, Transport},
    layer::RetryLayer,
    policy::Policy,
    policy::attempt::{Outcome, ResponseHead},
    replay::Resend,
    replay::head::RequestHead,
    settings::RetryOptions,
    stats::RetryStats,
};

impl<P> RetryLayer<P> {
    /// Declares that the reqwest client was built with `redirect(Policy::none())`.
    ///
    /// Only then does a failure to connect prove that a request was not processed, which
    /// [`UnsafeMethods::WhenUnprocessed`](crate::UnsafeMethods::WhenUnprocessed) needs to know.
    pub fn redirects_disabled(mut self) -> Self {
        self.config.setting.redirects_disabled = true;
        self
    }
}

/// Pass [`RetryOptions`] with `with_extension`, and get the error back with
/// [`RetryError::find`](crate::RetryError::find).
/// A request's own `timeout` becomes its attempt timeout.
impl<P: Policy + Send + Sync + 'static> Middleware for RetryLayer<P> {
    // As `async_trait` would write it, but boxing only the driver: an `async fn` would also hold
    // two spare copies of the request.
    fn handle<'layer: 'call, 'extensions: 'call, 'next: 'call, 'call>(
        &'layer self,
        mut request: reqwest::Request,
        extensions: &'extensions mut Extensions,
        next: Next<'next>,
    ) -> BoxFuture<'call, Result<Response, Error>> {
        let (config, timeout) = (&self.config, request.timeout().copied());
        let mut options = RetryOptions::of(extensions);
        options.attempt_timeout = options.attempt_timeout.or(timeout);
        let repeat = config.safety.admit(
            request.method().is_idempotent(),
            request.headers_mut(),
            options.safe_to_repeat,
        );
        let head = RequestHead::new(
            request.method(),
            split(request.url()),
            request.version(),
            request.headers(),
            extensions,
        );
        let call = Call::new(head, config.limits(&options, repeat), Instant::now());
        let has_body = request.body().is_some();
        let resend = Resend::for_call(
            config,
            &*self.policy,
            &call,
            request.body_mut().as_mut().unwrap_or(&mut Body::default()),
        );

        // Each attempt borrows the extensions in turn, for as long as its future lives.
        let extensions = Arc::new(Mutex::new(extensions));
        let run = move |request: reqwest::Result<reqwest::Request>| {
            let (next, extensions) = (next.clone(), extensions.clone());
            async move {
                let mut extensions = extensions.try_lock().expect("the attempt before was dropped");
                next.run(request?, *extensions).await
            }
        };
        let first = run(Ok(request));
        let send = move |again: Request<Body>| {
            run(again.try_into().map(|mut request: reqwest::Request| {
                request.body_mut().take_if(|_| !has_body);
                *request.timeout_mut() = timeout;
                request
            }))
        };
        Box::pin(
            Driver::start(Chain { layer: self, send }, call, resend, |_| first)
                .map_err(Error::middleware),
        )
    }
}

/// A URL's scheme, authority and the rest, with no second parse.
fn split(url: &Url) -> [&str; 3] {
    let (scheme, authority) = (url.scheme(), url.authority());
    [
        scheme,
        authority,
        url.as_str().get(scheme.len() + "://".len() + authority.len()..).unwrap_or(""),
    ]
}

/// The middleware after this one, and the client.
struct Chain<'a, P, F> {
    layer: &'a RetryLayer<P>,
    send: F,
}

impl<P, F, Fut> Transport for Chain<'_, P, F>
where
    P: Policy,
    F: Fn(Request<Body>) -> Fut,
    Fut: Future<Output = Result<Response, Error>>,
{
    type Body = Body;
    type Future = Fut;
    type Reply = Response;

    fn config(&self) -> &Config {
        &self.layer.config
    }

    fn policy(&self) -> &impl Policy {
        &*self.layer.policy
    }

    fn send(&mut self, request: Request<Body>) -> Fut {
        (self.send)(request)
    }

    fn receive(&mut self, output: Fut::Output) -> Result<Response, BoxError> {
        let error = match output {
            Ok(response) => return Ok(response),
            Err(Error::Reqwest(error)) => Ok(error),
            Err(Error::Middleware(error)) => error.downcast::<reqwest::Error>(),
        };
        Err(match error {
            Ok(error) => error.without_url().into(),
            Err(other) => other.reallocate_into_boxed_dyn_error_without_backtrace(),
        })
    }
}

impl Reply for Response {
    type Body = Body;

    fn outcome(&self) -> Outcome<'_> {
        Outcome::Response(ResponseHead {
            status: self.status(),
            version: self.version(),
            headers: self.headers(),
            extensions: self.extensions(),
        })
    }

    fn attach(&mut self, stats: RetryStats) {
        self.extensions_mut().insert(stats);
    }

    fn discard(self) -> http::Response<Body> {
        self.into()
    }
}
