//! Cuts the latency tail by sending a second copy of a slow request.

mod delay;
mod race;

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{TryFutureExt, future::Either};
use http::{Request, Response};
use tower::{BoxError, Layer, Service};

pub use self::race::Hedged;
use self::{
    delay::Rules,
    race::{Hedging, Race},
};
use crate::{
    call::Inspect,
    error::BoxFuture,
    host::Key,
    policy::{DefaultPolicy, Policy, safety::is_upgrade},
    replay::{BodyFactory, Replayable},
    settings::{DEFAULT_REPLAY_LIMIT, RetryOptions},
};

/// Sends a second copy of a request that is slower than usual for its host, and takes the first
/// good answer. Put it below a [`RetryLayer`](crate::RetryLayer), or use it alone.
///
/// By default it hedges GET, HEAD, OPTIONS, TRACE and QUERY at the host's running 95th percentile,
/// which adds about 5% load. It never hedges an upgrade or a request with a [`BodyFactory`].
/// It tracks at most 10,000 hosts, and forgets the least recent first.
///
/// ```
/// use tower::ServiceBuilder;
/// use tower_http_retry::{HedgeLayer, RetryLayer};
///
/// let stack = ServiceBuilder::new().layer(RetryLayer::default()).layer(HedgeLayer::default());
/// ```
#[derive(Clone)]
#[must_use]
pub struct HedgeLayer(Arc<Hedging>);

impl Default for HedgeLayer {
    fn default() -> Self {
        Self(Arc::new(Hedging {
            rules: Rules { percentile: 0.95, max_extra_load: 0.1, fixed_delay: None },
            writes: false,
            replay_limit: DEFAULT_REPLAY_LIMIT,
            is_transient: Arc::new(|attempt| DefaultPolicy::new().classify(attempt).is_transient()),
            delays: Arc::default(),
            unnamed_host: Key::unique(),
        }))
    }
}

impl HedgeLayer {
    /// The share of calls that should finish before a hedge is due. The default is 0.95.
    ///
    /// # Panics
    ///
    /// If it is not from 0 to 1.
    #[track_caller]
    pub fn percentile(mut self, percentile: f64) -> Self {
        assert!(
            (0.0..=1.0).contains(&percentile),
            "the percentile must be from 0 to 1, such as 0.95"
        );
        Arc::make_mut(&mut self.0).rules.percentile = percentile;
        self
    }

    /// The most hedges for each call to a host. The default is 0.1, and 1 lifts the cap.
    ///
    /// # Panics
    ///
    /// If it is not from 0 to 1.
    #[track_caller]
    pub fn max_extra_load(mut self, share: f64) -> Self {
        assert!((0.0..=1.0).contains(&share), "the extra load must be from 0 to 1, such as 0.1");
        Arc::make_mut(&mut self.0).rules.max_extra_load = share;
        self
    }

    /// Hedges after this delay instead of at a percentile. The cap on extra load still applies.
    pub fn fixed_delay(mut self, delay: Duration) -> Self {
        Arc::make_mut(&mut self.0).rules.fixed_delay = Some(delay);
        self
    }

    /// Also hedges PUT, DELETE and requests marked [safe to repeat](RetryOptions::safe_to_repeat).
    ///
    /// The copies race each other, and the loser may land after your next write. An answer other
    /// than 2xx waits for the other copy, which may be the one that did the work.
    pub fn hedge_writes(mut self) -> Self {
        Arc::make_mut(&mut self.0).writes = true;
        self
    }

    /// The most bytes of a streamed request body to keep for a hedge. The default is 2 MiB.
    pub fn replay_limit(mut self, bytes: usize) -> Self {
        Arc::make_mut(&mut self.0).replay_limit = bytes;
        self
    }

    /// Which responses are failures that should wait for the other copy. The default is
    /// [`DefaultPolicy`]. Only [`Policy::classify`] is used.
    pub fn policy(mut self, policy: impl Policy + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).is_transient =
            Arc::new(move |attempt| policy.classify(attempt).is_transient());
        self
    }

    /// Sends `request` through `service`, which is ready.
    #[inline]
    pub(crate) fn send<S, B>(
        &self,
        service: &mut S,
        mut request: Request<B>,
    ) -> impl Future<Output = Result<S::Response, BoxError>> + Send + use<S, B>
    where
        S: Service<Request<B>, Response: Inspect + Send, Error: Into<BoxError>, Future: Send>
            + Clone
            + Send,
        B: Replayable + Send,
    {
        if !self.0.may_hedge(&request) {
            return Either::Left(service.call(request).map_err(Into::into));
        }
        let race = Race::new(self.0.clone(), &mut request);
        let first = service.call(request);
        Either::Right(race.run(service.clone(), first))
    }
}

impl Hedging {
    fn may_hedge<B: 'static>(&self, request: &Request<B>) -> bool {
        let (method, extensions) = (request.method(), request.extensions());
        let repeatable = match RetryOptions::of(extensions).safe_to_repeat {
            Some(false) => false,
            marked => {
                method.is_safe() || self.writes && (method.is_idempotent() || marked.is_some())
            }
        };
        repeatable
            && !is_upgrade(method, request.headers())
            && extensions.get::<BodyFactory<B>>().is_none()
    }
}

impl<S> Layer<S> for HedgeLayer {
    type Service = Hedge<S>;

    fn layer(&self, inner: S) -> Hedge<S> {
        let hedging = Hedging { unnamed_host: Key::unique(), ..Hedging::clone(&self.0) };
        Hedge { inner, layer: Self(Arc::new(hedging)) }
    }
}

/// The service that [`HedgeLayer`] makes.
#[derive(Clone)]
pub struct Hedge<S> {
    pub(crate) inner: S,
    pub(crate) layer: HedgeLayer,
}

impl<S> Hedge<S> {
    inner_accessors!();
}

impl<S, B, R> Service<Request<B>> for Hedge<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
    B: Replayable + Send,
    R: Send + 'static,
{
    type Response = Response<R>;
    type Error = BoxError;
    type Future = BoxFuture<Response<R>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        Box::pin(self.layer.send(&mut self.inner, request))
    }
}

debug_shows!(HedgeLayer, |it| rules: it.0.rules);
debug_shows!(Hedge<S>);
