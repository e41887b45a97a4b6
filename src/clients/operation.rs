//! Retries any async operation with the same loop as a request.

use std::{error::Error, fmt, pin::pin, sync::Arc, task::Poll, time::Duration};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Empty;
use tower::BoxError;

use crate::{
    call::{Client, Config, Driver, Inspect, Reply, Setup, Transport},
    error::RetryError,
    layer::RetryLayer,
    policy::{Attempt, DefaultPolicy, Outcome, Policy, Verdict},
    settings::RetryOptions,
    stats::{RetryStats, StopReason},
};

/// Retries async operations that are not HTTP requests, with a [`RetryLayer`]'s settings, hooks,
/// stats, budget, throttle and breaker. To those, a retrier and its clones are one host.
///
/// Hooks see `GET /` as the request, and the operation's error as text.
///
/// ```
/// use std::io::ErrorKind;
/// use tokio::net::TcpStream;
/// use tower_http_retry::RetryLayer;
///
/// # async fn connect() -> Result<(), tower::BoxError> {
/// let retrier = RetryLayer::default().retries(5).retrier();
/// let stream = retrier
///     .run(|| TcpStream::connect("127.0.0.1:5432"), |e| e.kind() == ErrorKind::ConnectionRefused)
///     .await?;
/// # Ok(()) }
/// ```
#[must_use]
pub struct Retrier<P = DefaultPolicy> {
    setup: Arc<Setup<P>>,
    retry_timeouts: bool,
}

impl<P: Policy> RetryLayer<P> {
    /// A [`Retrier`] with these settings. Of the policy it uses only [`Policy::backoff`].
    pub fn retrier(&self) -> Retrier<P> {
        let mut setup = self.setup.for_service();
        // These are about HTTP.
        let config = setup.config_mut();
        (config.hooks.retry_if, config.endpoints) = (None, None);
        config.settings.return_last_response = false;
        Retrier { setup: Arc::new(setup), retry_timeouts: false }
    }
}

impl<P: Policy> Retrier<P> {
    /// Also retries an attempt that times out. It may have taken effect before it was dropped.
    ///
    /// This turns the default timeouts on. Without it an operation has only those that you set.
    pub fn retry_timeouts(mut self) -> Self {
        self.retry_timeouts = true;
        self
    }

    /// Runs `operation`, and again after each error that `is_transient` accepts.
    ///
    /// `is_transient` returns a `bool`, or a [`Verdict`] to name a delay as well.
    pub async fn run<T, E, F, V>(
        &self,
        operation: impl FnMut() -> F,
        is_transient: impl Fn(&E) -> V,
    ) -> Result<T, OperationError<E>>
    where
        F: Future<Output = Result<T, E>>,
        E: fmt::Display,
        V: Into<Verdict>,
    {
        Ok(self.drive(operation, is_transient, false).await?.value)
    }

    /// As [`run`](Self::run), and also gives the stats of a success.
    pub async fn run_with_stats<T, E, F, V>(
        &self,
        operation: impl FnMut() -> F,
        is_transient: impl Fn(&E) -> V,
    ) -> Result<(T, RetryStats), OperationError<E>>
    where
        F: Future<Output = Result<T, E>>,
        E: fmt::Display,
        V: Into<Verdict>,
    {
        let Done { value, stats } = self.drive(operation, is_transient, true).await?;
        Ok((value, *stats.expect("the stats were asked for")))
    }

    #[inline]
    async fn drive<T, E, F, V>(
        &self,
        operation: impl FnMut() -> F,
        is_transient: impl Fn(&E) -> V,
        with_stats: bool,
    ) -> Result<Done<T>, OperationError<E>>
    where
        F: Future<Output = Result<T, E>>,
        E: fmt::Display,
        V: Into<Verdict>,
    {
        let client = Client::Operation { retry_timeouts: self.retry_timeouts, with_stats };
        let (options, request) = (RetryOptions::new(), Request::default());
        let operation =
            Operation { operation, judge: Judge { retrier: self, is_transient, last: None } };
        let mut driver =
            pin!(Driver::open(operation, client, &options, request, Poll::Ready(Ok(()))));
        let result = driver.as_mut().await;
        result.map_err(|outcome| OperationError {
            last: driver.transport().judge.last.take(),
            outcome,
        })
    }
}

struct Operation<O, J> {
    operation: O,
    judge: J,
}

/// The caller's say on the last error, as a policy.
struct Judge<'a, P, C, E> {
    retrier: &'a Retrier<P>,
    is_transient: C,
    last: Option<E>,
}

impl<P: Policy, C: Fn(&E) -> V, E, V: Into<Verdict>> Policy for Judge<'_, P, C, E> {
    fn classify(&self, attempt: &Attempt<'_>) -> Verdict {
        match (attempt.outcome, &self.last) {
            (outcome, _) if outcome.timed_out().is_some() => self.retrier.retry_timeouts.into(),
            (Outcome::Error(_), Some(error)) => (self.is_transient)(error).into(),
            _ => Verdict::Success,
        }
    }

    fn backoff(&self, attempt: &Attempt<'_>, proposed: Duration) -> Duration {
        self.retrier.setup.policy.backoff(attempt, proposed)
    }
}

impl<'a, O, F, T, P, C, E> Transport for Operation<O, Judge<'a, P, C, E>>
where
    O: FnMut() -> F,
    F: Future<Output = Result<T, E>>,
    E: fmt::Display,
    Judge<'a, P, C, E>: Policy,
{
    type Body = Empty<Bytes>;
    type Future = F;
    type Reply = Done<T>;

    fn config(&self) -> &Arc<Config> {
        &self.judge.retrier.setup.config
    }

    fn policy(&self) -> &impl Policy {
        &self.judge
    }

    fn send(&mut self, _: Request<Empty<Bytes>>) -> F {
        (self.operation)()
    }

    fn receive(&mut self, output: F::Output) -> Result<Done<T>, BoxError> {
        match output {
            Ok(value) => Ok(Done { value, stats: None }),
            Err(error) => Err(self.judge.last.insert(error).to_string().into()),
        }
    }
}

struct Done<T> {
    value: T,
    stats: Option<Box<RetryStats>>,
}

impl<T> Inspect for Done<T> {
    fn outcome(&self) -> Outcome<'_> {
        Outcome::Value
    }

    fn attach(&mut self, extension: impl Clone + Send + Sync + 'static) {
        self.stats = (Box::new(extension) as Box<dyn std::any::Any>).downcast().ok();
    }
}

impl<T> Reply for Done<T> {
    type Body = Empty<Bytes>;

    fn discard(self) -> Response<Empty<Bytes>> {
        Response::default()
    }
}

/// An operation that gave up, with your own error type inside.
///
/// It prints as a [`RetryError`] does, and leaves your error's text to [`source`](Error::source).
pub struct OperationError<E> {
    last: Option<E>,
    outcome: RetryError,
}

impl<E> OperationError<E> {
    /// The last error that the operation returned. There is none if every attempt timed out.
    pub fn inner(&self) -> Option<&E> {
        self.last.as_ref()
    }

    /// Takes [`inner`](Self::inner).
    pub fn into_inner(self) -> Option<E> {
        self.last
    }

    /// Whether the last attempt timed out, or the deadline passed.
    pub fn is_timeout(&self) -> bool {
        self.outcome.is_timeout()
    }

    /// What each attempt did, and why there was no further one.
    pub fn stats(&self) -> &RetryStats {
        self.outcome.stats()
    }
}

impl<E> fmt::Display for OperationError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.outcome, f)
    }
}

impl<E> fmt::Debug for OperationError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OperationError").field(&self.outcome).finish()
    }
}

impl<E: Error + 'static> Error for OperationError<E> {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        let replaced =
            matches!(self.stats().reason(), StopReason::Policy | StopReason::PrepareFailed);
        match &self.last {
            Some(error) if !replaced => Some(error),
            _ => self.outcome.source(),
        }
    }
}

impl<P> Clone for Retrier<P> {
    fn clone(&self) -> Self {
        Self { setup: self.setup.clone(), retry_timeouts: self.retry_timeouts }
    }
}

debug_shows!(Retrier<P>);
