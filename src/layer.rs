//! The layer and its settings.

use std::{
    fmt,
    sync::{Arc, atomic::AtomicU64},
    time::{Duration, SystemTime},
};

use http::request::Parts;
use tower::{BoxError, Layer};

use crate::{
    call::config::Config,
    clients::tower::{Retry, Shared},
    host::budget::Budget,
    host::table::Host,
    policy::attempt::Attempt,
    policy::backoff::{Jitter, RetryAfter},
    policy::{DefaultPolicy, Policy, UnsafeMethods},
    replay::head::RequestHead,
    stats::RetryStats,
};

/// Adds timeouts, retries and a retry budget to an HTTP client.
///
/// The defaults need no tuning. Every value of every setting is usable, zero and `MAX` included.
/// Clones share one [`Budget`]. Setting a hook again replaces it.
///
/// ```
/// use std::time::Duration;
/// use tower_http_retry::RetryLayer;
///
/// let layer = RetryLayer::default()
///     .retries(5)
///     .deadline(Duration::from_secs(30))
///     .on_retry(|attempt, delay| eprintln!("{attempt}; retrying in {delay:?}"));
/// ```
#[must_use]
pub struct RetryLayer<P = DefaultPolicy> {
    pub(crate) config: Config,
    pub(crate) policy: Arc<P>,
}

impl Default for RetryLayer {
    fn default() -> Self {
        Self::new(DefaultPolicy::new())
    }
}

impl<P: Policy> RetryLayer<P> {
    /// A layer with your own [`Policy`], and the default settings.
    pub fn new(policy: P) -> Self {
        Self { config: Config::default(), policy: Arc::new(policy) }
    }
}

impl<P> RetryLayer<P> {
    /// How many times a call may be retried. The default of 3 means up to 4 requests.
    pub fn retries(mut self, retries: u32) -> Self {
        self.config.retries = retries;
        self
    }

    /// How long each attempt may take to get its response head, or `None`. The default is 10 s.
    ///
    /// For a streamed request body, the time counts from the last frame that the client took.
    /// With `None`, the [`deadline`](Self::deadline) still applies.
    pub fn attempt_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.config.attempt_timeout = timeout.into().unwrap_or(Duration::MAX);
        self
    }

    /// How long the whole call may take to get its response head, or `None`. It covers attempts,
    /// waits, hooks and readiness, and is never extended.
    ///
    /// The default is `(retries + 1) * attempt_timeout + retries * max_delay`, but at least
    /// 2 minutes, counted from the last frame of a streamed request body.
    pub fn deadline(mut self, deadline: impl Into<Option<Duration>>) -> Self {
        self.config.deadline = Some(deadline.into().unwrap_or(Duration::MAX));
        self
    }

    /// The backoff before the first retry, which then doubles each time. The default is 300 ms.
    pub fn base_delay(mut self, delay: Duration) -> Self {
        self.config.backoff.base = delay;
        self
    }

    /// The longest backoff. The default is 20 s.
    pub fn max_delay(mut self, delay: Duration) -> Self {
        self.config.backoff.max = delay;
        self
    }

    /// How the backoff is randomised. The default is [`Jitter::Full`].
    pub fn jitter(mut self, jitter: Jitter) -> Self {
        self.config.backoff.jitter = jitter;
        self
    }

    /// Makes the random waits repeatable, for tests. Each call still gets different ones.
    pub fn jitter_seed(mut self, seed: u64) -> Self {
        // Calls count up from here, so spread the seeds to keep their sequences apart.
        self.config.next_seed = Some(Arc::new(AtomicU64::new(seed.rotate_left(32))));
        self
    }

    /// What to do with a delay that the server asks for. The default is [`RetryAfter::Capped`].
    pub fn retry_after(mut self, mode: RetryAfter) -> Self {
        self.config.backoff.retry_after = mode;
        self
    }

    /// Replaces [`SystemTime::now`], from which a date in `Retry-After` counts when the response
    /// has no `Date`. All other time is tokio's, and follows its paused clock.
    pub fn wall_clock(mut self, now: impl Fn() -> SystemTime + Send + Sync + 'static) -> Self {
        self.config.setting.wall_clock = Some(Arc::new(now));
        self
    }

    /// When a POST or PATCH may be retried. The default is [`UnsafeMethods::Never`].
    pub fn unsafe_methods(mut self, mode: UnsafeMethods) -> Self {
        self.config.safety.unsafe_methods = mode;
        self
    }

    /// Sets [`UnsafeMethods::WithIdempotencyKey`], and gives each POST or PATCH that has no
    /// `Idempotency-Key` a random one, the same for all of its attempts.
    pub fn generate_idempotency_keys(mut self) -> Self {
        self.config.safety.generate_keys = true;
        self.unsafe_methods(UnsafeMethods::WithIdempotencyKey)
    }

    /// The most bytes of a streamed request body to keep for a retry. The default is 2 MiB.
    ///
    /// A longer upload goes on, but is not retried; give it a [`BodyFactory`](crate::BodyFactory).
    /// A body that is already in memory is retried at any size.
    pub fn replay_limit(mut self, bytes: usize) -> Self {
        self.config.replay_limit = bytes;
        self
    }

    /// Replaces the layer's own [`Budget`], to tune it or to share it with other layers.
    pub fn budget(mut self, budget: Budget) -> Self {
        self.config.budget = Some(budget);
        self
    }

    /// Turns the budget off. A host that is down then gets `retries + 1` times its usual load.
    pub fn no_budget(mut self) -> Self {
        self.config.budget = None;
        self
    }

    /// Gives up on a retryable status with `Ok(response)`, unread, as a proxy needs.
    ///
    /// Each response is held until the next attempt is due. If that attempt gets no response, the
    /// call still ends in an error.
    pub fn return_last_response(mut self) -> Self {
        self.config.return_last_response = true;
        self
    }

    /// Attaches [`RetryStats`] to first-try responses too.
    pub fn record_stats(mut self) -> Self {
        self.config.record_stats = true;
        self
    }

    /// Decides which attempts are transient failures, in the policy's place. The closure sees every
    /// outcome, errors and timeouts included. The server's delay and [`UnsafeMethods`] still apply.
    ///
    /// ```
    /// # use tower_http_retry::RetryLayer;
    /// let layer = RetryLayer::default()
    ///     .retry_if(|attempt| attempt.is_timeout() || attempt.status().is_some_and(|s| s == 409));
    /// ```
    pub fn retry_if(
        mut self,
        transient: impl Fn(&Attempt<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.config.retry_if = Some(Arc::new(transient));
        self
    }

    /// Changes the headers or URI of each retry, after its wait. The hook gets a head and the
    /// previous attempt. If it fails, the call ends with its error as the source.
    ///
    /// The head is a fresh copy of the original every time, so changes never pile up. A hook that
    /// refreshes a token must therefore **set the current token on every retry**, not only after a 401.
    ///
    /// ```
    /// # use tower_http_retry::RetryLayer;
    /// # async fn token(refresh: bool) -> Result<http::HeaderValue, std::io::Error> { Ok(0.into()) }
    /// let layer = RetryLayer::default().prepare_retry(|mut head, previous| {
    ///     let rejected = previous.status().is_some_and(|status| status == 401);
    ///     async move {
    ///         head.headers.insert("authorization", token(rejected).await?);
    ///         Ok(head)
    ///     }
    /// });
    /// ```
    pub fn prepare_retry<F>(
        mut self,
        hook: impl Fn(Parts, &Attempt<'_>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Parts, BoxError>> + Send + 'static,
    {
        self.config.prepare_retry =
            Some(Arc::new(move |head, previous| Box::pin(hook(head, previous))));
        self
    }

    /// Runs before each attempt, with the head being sent and the attempt's number, from 1.
    /// This is the hook that counts real sends.
    pub fn on_request(mut self, hook: impl Fn(&RequestHead, u32) + Send + Sync + 'static) -> Self {
        self.config.on_request = Some(Arc::new(hook));
        self
    }

    /// Runs after each attempt, with the time that it took.
    pub fn on_attempt(
        mut self,
        hook: impl Fn(&Attempt<'_>, Duration) + Send + Sync + 'static,
    ) -> Self {
        self.config.on_attempt = Some(Arc::new(hook));
        self
    }

    /// Runs before each backoff, with its length. The budget may still delay or refuse the retry.
    pub fn on_retry(
        mut self,
        hook: impl Fn(&Attempt<'_>, Duration) + Send + Sync + 'static,
    ) -> Self {
        self.config.on_retry = Some(Arc::new(hook));
        self
    }

    /// Runs once when a call ends in an error or gives up on a retryable status, with the last
    /// attempt. It does not run for a cancelled call.
    pub fn on_give_up(
        mut self,
        hook: impl Fn(&Attempt<'_>, &RetryStats) + Send + Sync + 'static,
    ) -> Self {
        self.config.on_give_up = Some(Arc::new(hook));
        self
    }
}

impl<S, P> Layer<S> for RetryLayer<P> {
    type Service = Retry<S, P>;

    fn layer(&self, inner: S) -> Retry<S, P> {
        let config = Config { unnamed_host: Host::unique(), ..self.config.clone() };
        Retry { inner, shared: Arc::new(Shared { config, policy: self.policy.clone() }) }
    }
}

impl<P> Clone for RetryLayer<P> {
    fn clone(&self) -> Self {
        Self { config: self.config.clone(), policy: self.policy.clone() }
    }
}

impl<P> fmt::Debug for RetryLayer<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RetryLayer")
            .field("retries", &self.config.retries)
            .field("attempt_timeout", &self.config.attempt_timeout)
            .field("deadline", &self.config.deadline)
            .field("unsafe_methods", &self.config.safety.unsafe_methods)
            .field("budget", &self.config.budget)
            .finish_non_exhaustive()
    }
}
