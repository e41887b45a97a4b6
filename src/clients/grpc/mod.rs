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

use http::{Request, Response};
use tonic::{Code, Status, body::Body};
use tower::{BoxError, Service, ServiceExt, timeout::error::Elapsed};

use self::policy::Codes;
use super::tower::{Retry, not_ready};
use crate::{
    call::{Client, Driver, HasPolicy, ResendCount, ServiceTransport, Setup, take_ready},
    error::RetryError,
    layer::RetryLayer,
    policy::Policy,
    settings::{RetryAfter, RetryOptions, UnsafeMethods},
    stats::StopReason,
    time::Time,
};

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
    /// and a call's own `grpc-timeout` is its deadline. See the [guide](crate::guide::clients).
    pub fn grpc() -> Self {
        let policy = Grpc {
            codes: Codes { retried: vec![Code::Unavailable], unprocessed: Vec::new() },
            idempotent: Vec::new(),
        };
        let mut setup = Setup::new(policy);
        setup.config_mut().settings.pushback = true;
        Self { setup }
            .attempt_timeout(None)
            .deadline(None)
            .retry_after(RetryAfter::Strict)
            .unsafe_methods(UnsafeMethods::WhenUnprocessed)
            .return_last_response()
    }

    /// Names a service (`"shop.Catalog"`) or a method (`"shop.Orders/Get"`) that is safe to repeat.
    /// Call it once for each.
    pub fn idempotent(mut self, name: &str) -> Self {
        Arc::make_mut(&mut self.setup.policy)
            .idempotent
            .push(name.trim().trim_matches('/').to_owned());
        self
    }

    /// The codes on which an idempotent call is retried. The default is `UNAVAILABLE`.
    pub fn retry_codes(mut self, codes: impl IntoIterator<Item = Code>) -> Self {
        Arc::make_mut(&mut self.setup.policy).codes.retried = codes.into_iter().collect();
        self
    }

    /// The codes with which your server turns a call away before acting on it, such as
    /// `UNAUTHENTICATED`. Any call is retried on them, idempotent or not. By default there are none.
    pub fn unprocessed_codes(mut self, codes: impl IntoIterator<Item = Code>) -> Self {
        Arc::make_mut(&mut self.setup.policy).codes.unprocessed = codes.into_iter().collect();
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
        self.inner.poll_ready(cx).map_err(|error| into_status(not_ready(error)))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (settings, grpc) = (&self.setup.config.settings, &*self.setup.policy);
        let timeout = timeout::of(request.headers());
        let mut options = RetryOptions::of(request.extensions());
        let limit = options.deadline.or(settings.deadline).unwrap_or(Duration::MAX);
        options.deadline = timeout.filter(|&timeout| timeout < limit).or(options.deadline);
        options.safe_to_repeat =
            options.safe_to_repeat.or(grpc.is_idempotent(request.uri().path()).then_some(true));
        let limit = options.deadline.unwrap_or(limit);
        let deadline = if limit == Duration::MAX { Time::NEVER } else { Time::now() + limit };
        let channel = take_ready(&mut self.inner)
            .map_request(move |request| tell_server(request, deadline))
            .map_err(Into::into)
            .map_result(move |result| check_deadline(result?, deadline));
        let channel = ServiceTransport::new(self.setup.clone(), channel);
        let driver = Driver::open(channel, Client::Opaque, &options, request, Poll::Ready(Ok(())));
        Box::pin(futures_util::TryFutureExt::map_err(driver, into_status))
    }
}

impl HasPolicy for Grpc {
    fn policy(&self) -> &impl Policy {
        &self.codes
    }
}

/// Tells the server how many attempts came before this one, and how much time is left.
fn tell_server(mut request: Request<Body>, deadline: Time) -> Request<Body> {
    if let Some(&ResendCount(earlier)) = request.extensions().get() {
        _ = request.headers_mut().try_insert("grpc-previous-rpc-attempts", earlier.into());
    }
    if deadline != Time::NEVER {
        timeout::tell(request.headers_mut(), deadline - Time::now());
    }
    request
}

/// A tonic server enforces `grpc-timeout` too, and calls it CANCELLED if it is the quicker.
fn check_deadline<R>(response: Response<R>, deadline: Time) -> Result<Response<R>, BoxError> {
    if policy::code(response.headers()) == Some(Code::Cancelled) && Time::now() >= deadline {
        return Err(Elapsed::new().into());
    }
    Ok(response)
}

fn into_status(error: RetryError) -> Status {
    let code = match error.source() {
        _ if error.is_timeout() && error.reason() == StopReason::Deadline => Code::DeadlineExceeded,
        // tonic finds it in the chain, with its message and details.
        Some(source) if source.is::<Status>() => return Status::from_error(error.into()),
        _ if error.reason() == StopReason::RateLimited => Code::ResourceExhausted,
        source => source.map_or(Code::Unavailable, policy::code_of_error),
    };
    let mut status = Status::new(code, error.to_string());
    status.set_source(Arc::new(error));
    status
}
