//! Everything that a layer gives its calls: plain settings, the user's hooks and shared state.

use std::{
    hash::Hasher,
    sync::{Arc, OnceLock, atomic::AtomicU64},
    time::Duration,
};

use http::request::Parts;

use super::connection::Connections;
use crate::{
    error::BoxFuture,
    host::{Budget, Endpoints, Gates, Key},
    policy::{Attempt, WallClock},
    replay::RequestHead,
    settings::Settings,
    stats::RetryStats,
    time::Time,
};

pub(crate) type Predicate = dyn Fn(&Attempt<'_>) -> bool + Send + Sync;
type Prepare = dyn Fn(Parts, &Attempt<'_>) -> BoxFuture<Parts> + Send + Sync;
type Identify = dyn Fn(&RequestHead, &mut dyn Hasher) + Send + Sync;
type OnRequest = dyn Fn(&RequestHead, u32) + Send + Sync;
type OnAttempt = dyn Fn(&Attempt<'_>, Duration) + Send + Sync;
type OnGiveUp = dyn Fn(&Attempt<'_>, &RetryStats) + Send + Sync;
type OnEnd = dyn Fn(&RequestHead, &RetryStats) + Send + Sync;

/// Aligned to keep an `Arc`'s counter, which calls write, off the cache lines that they read.
#[repr(align(128))]
pub(crate) struct Setup<P> {
    pub(crate) config: Arc<Config>,
    pub(crate) policy: Arc<P>,
}

/// All of a setup that does not depend on the policy's type. It is aligned for the same reason.
#[derive(Clone, Default)]
#[repr(align(128))]
pub(crate) struct Config {
    pub(crate) settings: Settings,
    pub(crate) hooks: Hooks,
    pub(crate) budget: Budget,
    pub(crate) endpoints: Option<Endpoints>,
    pub(crate) next_seed: Option<Arc<AtomicU64>>,
    /// The key of requests that name no host.
    pub(super) unnamed_host: Key,
    pub(super) connections: Connections,
    /// The metrics are described at their first use, since the recorder may come after the layer.
    pub(super) described: OnceLock<()>,
}

#[derive(Clone, Default)]
pub(crate) struct Hooks {
    pub(crate) retry_if: Option<Arc<Predicate>>,
    pub(crate) prepare_retry: Option<Arc<Prepare>>,
    pub(crate) rate_limit_key: Option<Arc<Identify>>,
    pub(crate) wall_clock: Option<Arc<WallClock>>,
    pub(crate) on_request: Option<Arc<OnRequest>>,
    pub(crate) on_attempt: Option<Arc<OnAttempt>>,
    pub(crate) on_retry: Option<Arc<OnAttempt>>,
    pub(crate) on_give_up: Option<Arc<OnGiveUp>>,
    pub(crate) on_end: Option<Arc<OnEnd>>,
}

impl Config {
    #[inline]
    pub(super) fn gates(&self) -> &Gates {
        &self.budget.gates
    }

    /// Whether anything may be known of the request's host.
    #[inline]
    pub(super) fn may_know(&self, request: &RequestHead, now: Time) -> bool {
        self.gates().may_know(|| Key::of_request(request, self.unnamed_host), now)
    }
}

impl<P> Setup<P> {
    pub(crate) fn new(policy: P) -> Self {
        Self { config: Arc::default(), policy: Arc::new(policy) }
    }

    pub(crate) fn config_mut(&mut self) -> &mut Config {
        Arc::make_mut(&mut self.config)
    }

    /// A copy for one wrapped service, which is a host of its own to requests that name none.
    pub(crate) fn for_service(&self) -> Self {
        let config = Config { unnamed_host: Key::unique(), ..Config::clone(&self.config) };
        Self { config: Arc::new(config), policy: self.policy.clone() }
    }
}

impl<P> Clone for Setup<P> {
    fn clone(&self) -> Self {
        Self { config: self.config.clone(), policy: self.policy.clone() }
    }
}
