//! The layer and its settings.

use std::{
    hash::Hash,
    sync::{Arc, atomic::AtomicU64},
    time::{Duration, SystemTime},
};

use http::request::Parts;
use tower::BoxError;

use crate::{
    call::Setup,
    host::{Budget, Endpoints, HostState},
    policy::{Attempt, DefaultPolicy, Policy},
    replay::RequestHead,
    settings::{Jitter, RetryAfter, RetrySettings, UnsafeMethods},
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
    pub(crate) setup: Setup<P>,
}

impl Default for RetryLayer {
    fn default() -> Self {
        Self::new(DefaultPolicy::new())
    }
}

impl<P: Policy> RetryLayer<P> {
    /// A layer with your own [`Policy`], and the default settings.
    pub fn new(policy: P) -> Self {
        Self { setup: Setup::new(policy) }
    }
}

impl<P> RetryLayer<P> {
    /// How many times a call may be retried. The default of 3 means up to 4 requests.
    pub fn retries(mut self, retries: u32) -> Self {
        self.setup.config_mut().settings.retries = retries;
        self
    }

    /// Exactly how long each attempt may take to get its response head, or `None`. For a streamed
    /// request body, the time counts from the last frame that the client took.
    ///
    /// By default no attempt is cancelled, and a silent read gets a copy beside it. With any value
    /// here, `None` included, there are no copies. A write that times out is retried, and may still
    /// land after your next one. See the [guide](crate::guide::timeouts).
    pub fn attempt_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.setup.config_mut().settings.attempt_timeout =
            Some(timeout.into().unwrap_or(Duration::MAX));
        self
    }

    /// Exactly how long the whole call may take to get its response head, or `None`. It covers
    /// attempts, waits and hooks, and under [`send`](crate::Retry::send) the wait for readiness.
    ///
    /// By default a call ends after a silence of 2 minutes, or 10 for a write.
    /// To lift that too, also lift the attempt timeout.
    pub fn deadline(mut self, deadline: impl Into<Option<Duration>>) -> Self {
        self.setup.config_mut().settings.deadline = Some(deadline.into().unwrap_or(Duration::MAX));
        self
    }

    /// The backoff before the first retry, which then doubles each time. The default is 300 ms.
    pub fn base_delay(mut self, delay: Duration) -> Self {
        self.setup.config_mut().settings.base_delay = delay;
        self
    }

    /// The longest backoff. The default is 20 s.
    pub fn max_delay(mut self, delay: Duration) -> Self {
        self.setup.config_mut().settings.max_delay = delay;
        self
    }

    /// How the backoff is randomised. The default is [`Jitter::Full`].
    pub fn jitter(mut self, jitter: Jitter) -> Self {
        self.setup.config_mut().settings.jitter = jitter;
        self
    }

    /// Makes the random waits repeatable, for tests. Each call still gets different ones.
    pub fn jitter_seed(mut self, seed: u64) -> Self {
        // Calls count up from here, so spread the seeds to keep their sequences apart.
        self.setup.config_mut().next_seed = Some(Arc::new(AtomicU64::new(seed.rotate_left(32))));
        self
    }

    /// What to do with a delay that the server asks for. The default is [`RetryAfter::Capped`],
    /// or [`RetryAfter::Strict`] with the [`throttle`](Self::throttle).
    pub fn retry_after(mut self, mode: RetryAfter) -> Self {
        self.setup.config_mut().settings.retry_after = Some(mode);
        self
    }

    /// Replaces [`SystemTime::now`], from which a date in `Retry-After` counts when the response
    /// has no `Date`. All other time is tokio's, and follows its paused clock.
    pub fn wall_clock(mut self, now: impl Fn() -> SystemTime + Send + Sync + 'static) -> Self {
        self.setup.config_mut().hooks.wall_clock = Some(Arc::new(now));
        self
    }

    /// When a POST or PATCH may be retried. The default is [`UnsafeMethods::Never`].
    pub fn unsafe_methods(mut self, mode: UnsafeMethods) -> Self {
        self.setup.config_mut().settings.unsafe_methods = mode;
        self
    }

    /// Sets [`UnsafeMethods::WithIdempotencyKey`], and gives each POST or PATCH that has no
    /// `Idempotency-Key` a random one, the same for all of its attempts.
    pub fn generate_idempotency_keys(mut self) -> Self {
        self.setup.config_mut().settings.generate_idempotency_keys = true;
        self.unsafe_methods(UnsafeMethods::WithIdempotencyKey)
    }

    /// The most bytes of a streamed request body to keep for a retry. The default is 2 MiB.
    ///
    /// A longer upload goes on, but is not retried; give it a [`BodyFactory`](crate::BodyFactory).
    /// A body that is already in memory is retried at any size.
    pub fn replay_limit(mut self, bytes: usize) -> Self {
        self.setup.config_mut().settings.replay_limit = bytes;
        self
    }

    /// Replaces the layer's own [`Budget`], to tune it or to share it with other layers.
    pub fn budget(mut self, budget: Budget) -> Self {
        self.setup.config_mut().budget = budget;
        self.setup.config_mut().settings.no_budget = false;
        self
    }

    /// Turns the budget off. A host that is down then gets `retries + 1` times its usual load.
    pub fn no_budget(mut self) -> Self {
        self.setup.config_mut().settings.no_budget = true;
        self
    }

    /// Makes first attempts, and not only retries, keep to the rate limit that a host has shown or
    /// announced. A refusal is then a wait, and uses no retry. The queue drops no call, so a gateway
    /// needs a [`deadline`](Self::deadline).
    ///
    /// See the [guide](crate::guide::hosts).
    pub fn throttle(mut self) -> Self {
        self.setup.config_mut().settings.throttle = true;
        self
    }

    /// Says which of a host's rate limits a request counts against. By default there is one for
    /// each credential, in `Authorization` or one of the usual API-key headers. A key in reqwest's
    /// `default_headers` is added below the layer, which cannot see it.
    ///
    /// ```
    /// # use tower_http_retry::RetryLayer;
    /// // The key replaces the default one, so it names the credential too.
    /// let layer = RetryLayer::default().throttle().rate_limit_key(|request| {
    ///     let is_search = request.uri().path().starts_with("/search");
    ///     (request.headers().get("authorization").cloned(), is_search)
    /// });
    /// ```
    pub fn rate_limit_key<K: Hash>(
        mut self,
        key: impl Fn(&RequestHead) -> K + Send + Sync + 'static,
    ) -> Self {
        self.setup.config_mut().hooks.rate_limit_key =
            Some(Arc::new(move |request, mut hasher| key(request).hash(&mut hasher)));
        self
    }

    /// Spares a host that is down. First attempts wait for it for the budget's
    /// [`patience`](Budget::patience), and after that fail at once until a trial finds it back.
    pub fn circuit_breaker(mut self) -> Self {
        self.setup.config_mut().settings.circuit_breaker = true;
        self
    }

    /// Spreads attempts over a group of replicas, and fails over between them.
    pub fn endpoints(mut self, endpoints: Endpoints) -> Self {
        self.setup.config_mut().endpoints = Some(endpoints);
        self
    }

    /// The hosts that are in trouble now. See [`Budget::hosts`].
    pub fn hosts(&self) -> Vec<HostState> {
        self.setup.config.budget.hosts()
    }

    /// Applies the settings that are given, and leaves the others as they are.
    pub fn settings(mut self, settings: RetrySettings) -> Self {
        let config = self.setup.config_mut();
        settings.apply_to(&mut config.settings);
        let budget = &mut config.budget;
        budget.passes = settings.passes.unwrap_or(budget.passes);
        budget.patience = settings.patience.unwrap_or(budget.patience);
        settings.jitter_seed.into_iter().fold(self, Self::jitter_seed)
    }

    /// Gives up on a retryable status with `Ok(response)`, unread, as a proxy needs.
    ///
    /// Each response is held until the next attempt is due. If that attempt gets no response, the
    /// call still ends in an error.
    pub fn return_last_response(mut self) -> Self {
        self.setup.config_mut().settings.return_last_response = true;
        self
    }

    /// Attaches [`RetryStats`] to first-try responses too.
    pub fn record_stats(mut self) -> Self {
        self.setup.config_mut().settings.record_stats = true;
        self
    }

    /// Reports attempts, calls, waits and open circuits through the `metrics` facade. The
    /// [guide](crate::guide::production) lists the metrics.
    #[cfg(feature = "metrics")]
    pub fn record_metrics(mut self) -> Self {
        self.setup.config_mut().settings.record_metrics = true;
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
        self.setup.config_mut().hooks.retry_if = Some(Arc::new(transient));
        self
    }

    /// Changes the headers or URI of each retry, after its wait. The hook gets a head and the
    /// previous attempt, which also knows the [time left](Attempt::time_left). If it fails, the call
    /// ends with its error as the source. If it changes the host, the attempt belongs to the new one.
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
        self.setup.config_mut().hooks.prepare_retry =
            Some(Arc::new(move |head, previous| Box::pin(hook(head, previous))));
        self
    }

    /// Runs before each attempt, with the head being sent and the attempt's number, from 1.
    /// This is the hook that counts real sends.
    pub fn on_request(mut self, hook: impl Fn(&RequestHead, u32) + Send + Sync + 'static) -> Self {
        self.setup.config_mut().hooks.on_request = Some(Arc::new(hook));
        self
    }

    /// Runs after each attempt, with the time that it took. One that lost to another has an error.
    pub fn on_attempt(
        mut self,
        hook: impl Fn(&Attempt<'_>, Duration) + Send + Sync + 'static,
    ) -> Self {
        self.setup.config_mut().hooks.on_attempt = Some(Arc::new(hook));
        self
    }

    /// Runs before each backoff, with its length, and with zero before a copy of a silent read.
    /// The budget may still delay or refuse a retry.
    pub fn on_retry(
        mut self,
        hook: impl Fn(&Attempt<'_>, Duration) + Send + Sync + 'static,
    ) -> Self {
        self.setup.config_mut().hooks.on_retry = Some(Arc::new(hook));
        self
    }

    /// Runs once when a call ends in an error or gives up on a retryable status, with the last
    /// attempt. For cancelled calls, see [`on_end`](Self::on_end).
    pub fn on_give_up(
        mut self,
        hook: impl Fn(&Attempt<'_>, &RetryStats) + Send + Sync + 'static,
    ) -> Self {
        self.setup.config_mut().hooks.on_give_up = Some(Arc::new(hook));
        self
    }

    /// Runs exactly once for every call, however it ends. For a call that was dropped the reason is
    /// [`Cancelled`](crate::StopReason::Cancelled), so a gauge that it lowers cannot leak.
    pub fn on_end(
        mut self,
        hook: impl Fn(&RequestHead, &RetryStats) + Send + Sync + 'static,
    ) -> Self {
        self.setup.config_mut().hooks.on_end = Some(Arc::new(hook));
        self
    }
}

impl<P> Clone for RetryLayer<P> {
    fn clone(&self) -> Self {
        Self { setup: self.setup.clone() }
    }
}

debug_shows!(RetryLayer<P>, |it|
    settings: it.setup.config.settings,
    budget: it.setup.config.budget,
    endpoints: it.setup.config.endpoints
);
