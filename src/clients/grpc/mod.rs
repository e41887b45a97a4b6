//! [`RetryLayer::grpc`], for tonic channels.

mod policy;
mod timeout;

use std::{
    error::Error,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{HeaderName, Request, Response};
use tokio::time::Instant;
use tonic::{Code, Status, TimeoutExpired, body::Body};
use tower::{BoxError, Service, timeout::error::Elapsed};

use self::policy::Codes;
use crate::{
    call::config::Config,
    call::driver::Driver,
    call::transport::Transport,
    clients::tower::{Retry, open},
    error::RetryError,
    layer::RetryLayer,
    policy::backoff::RetryAfter,
    policy::cause,
    policy::{Policy, UnsafeMethods},
    settings::RetryOptions,
    stats::StopReason,
};

const TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

/// Takes the policy's place in the layer that [`RetryLayer::grpc`] makes.
#[derive(Clone, Debug)]
pub struct Grpc {
    codes: Codes,
    idempotent: Vec<String>,
}

impl RetryLayer<Grpc> {
    /// A layer for a tonic `Channel`. The service that it makes goes into a generated client.
    ///
    /// It retries only calls that provably were not processed, until you name the
    /// [`idempotent`](Self::idempotent) ones. As in gRPC itself there are no timeouts by default,
    /// and a call's own `grpc-timeout` is its deadline. See the [guide](crate::guide::integrations).
    pub fn grpc() -> Self {
        let policy = Grpc { codes: Codes(vec![Code::Unavailable]), idempotent: Vec::new() };
        let mut config = Config::default();
        config.backoff.pushback = true;
        Self { config, policy: Arc::new(policy) }
            .attempt_timeout(None)
            .deadline(None)
            .retry_after(RetryAfter::Strict)
            .unsafe_methods(UnsafeMethods::WhenUnprocessed)
            .return_last_response()
    }

    /// Names a service (`"shop.Catalog"`) or a method (`"shop.Orders/Get"`) that is safe to repeat.
    /// Call it once for each.
    pub fn idempotent(mut self, name: &str) -> Self {
        Arc::make_mut(&mut self.policy).idempotent.push(name.trim().trim_matches('/').to_owned());
        self
    }

    /// The codes on which an idempotent call is retried. The default is `UNAVAILABLE`.
    pub fn retry_codes(mut self, codes: impl IntoIterator<Item = Code>) -> Self {
        Arc::make_mut(&mut self.policy).codes = Codes(codes.into_iter().collect());
        self
    }
}

impl Grpc {
    /// The path is `/service/method`, perhaps after a prefix from the channel's origin.
    fn is_idempotent(&self, path: &str) -> bool {
        let Some((service, _)) = path.rsplit_once('/') else { return false };
        let names = |path: &str, name: &str| {
            path.strip_suffix(name).is_some_and(|before| before.ends_with('/'))
        };
        self.idempotent
            .iter()
            .any(|name| names(service, name) || name.contains('/') && names(path, name))
    }
}

impl<S, R> Service<Request<Body>> for Retry<S, Grpc>
where
    S: Service<Request<Body>, Response = Response<R>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
    R: http_body::Body + Send + 'static,
{
    type Response = Response<R>;
    type Error = Status;
    type Future = Pin<Box<dyn Future<Output = Result<Response<R>, Status>> + Send>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.inner.poll_ready(cx).map_err(|error| into_status(RetryError::not_ready(error.into())))
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let (config, grpc) = (&self.shared.config, &*self.shared.policy);

        let timeout = request.headers().get(TIMEOUT).and_then(timeout::parse);
        let mut options = RetryOptions::of(request.extensions());
        options.deadline = options.deadline.or(config.deadline).into_iter().chain(timeout).min();
        options.safe_to_repeat =
            options.safe_to_repeat.or(grpc.is_idempotent(request.uri().path()).then_some(true));
        let (call, body) = open(config, &grpc.codes, &options, &mut request);
        let channel = Channel {
            retry: self.clone(),
            timeout: timeout.map(|t| (Instant::now(), t)),
            retries: 0,
        };
        let driver = Driver::start(channel, call, body, |_| self.inner.call(request));
        Box::pin(futures_util::TryFutureExt::map_err(driver, into_status))
    }
}

struct Channel<S> {
    retry: Retry<S, Grpc>,
    /// When the call began, and its `grpc-timeout` then.
    timeout: Option<(Instant, Duration)>,
    retries: u32,
}

impl<S> Channel<S> {
    fn time_left(&self) -> Option<Duration> {
        self.timeout.map(|(started, timeout)| timeout.saturating_sub(started.elapsed()))
    }
}

impl<S, R> Transport for Channel<S>
where
    S: Service<Request<Body>, Response = Response<R>, Error: Into<BoxError>>,
    R: http_body::Body,
{
    type Body = Body;
    type Future = S::Future;
    type Reply = Response<R>;

    fn config(&self) -> &Config {
        &self.retry.shared.config
    }

    fn policy(&self) -> &impl Policy {
        &self.retry.shared.policy.codes
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.retry.inner.poll_ready(cx).map_err(Into::into)
    }

    fn send(&mut self, mut request: Request<Body>) -> S::Future {
        self.retries += 1;
        request.headers_mut().insert("grpc-previous-rpc-attempts", self.retries.into());
        if let Some(left) = self.time_left().and_then(timeout::format) {
            request.headers_mut().insert(TIMEOUT, left);
        }
        self.retry.inner.call(request)
    }

    fn receive(&mut self, output: Result<Response<R>, S::Error>) -> Result<Response<R>, BoxError> {
        let response = output.map_err(Into::into)?;
        // A tonic server enforces `grpc-timeout` too, and calls it CANCELLED if it is the quicker.
        if self.time_left() == Some(Duration::ZERO)
            && policy::code(response.headers()) == Some(Code::Cancelled)
        {
            return Err(Elapsed::new().into());
        }
        Ok(response)
    }
}

fn into_status(error: RetryError) -> Status {
    let timer =
        cause::chain(&error).any(|link| link.is::<Elapsed>() || link.is::<TimeoutExpired>());
    let code = if timer || error.is_timeout() && error.reason() == StopReason::Deadline {
        Code::DeadlineExceeded
    } else if error
        .source()
        .is_some_and(|source| source.is::<Status>() || cause::is_stream_reset(source))
    {
        // tonic finds these in the chain, and knows their codes.
        return Status::from_error(error.into());
    } else {
        Code::Unavailable
    };
    let mut status = Status::new(code, error.to_string());
    status.set_source(Arc::new(error));
    status
}
