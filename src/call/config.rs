//! Everything that a layer gives its calls: plain settings, the user's hooks and live state.

use std::{
    hash::Hasher,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use http::request::Parts;

use super::connection::Connections;
use crate::{
    error::BoxFuture,
    host::{Budget, Endpoints, Key},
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

/// Aligned to keep an `Arc`'s counter, which every call writes, off the settings' cache lines.
#[repr(align(128))]
pub(crate) struct Setup<P> {
    pub(crate) config: Config,
    pub(crate) policy: Arc<P>,
}

#[derive(Clone, Default)]
pub(crate) struct Config {
    pub(crate) settings: Settings,
    pub(crate) hooks: Hooks,
    pub(crate) events: Arc<Events>,
    pub(crate) live: Live,
}

/// The hooks that have a say in a call. Those that only watch are in [`Events`].
#[derive(Clone, Default)]
pub(crate) struct Hooks {
    pub(crate) retry_if: Option<Arc<Predicate>>,
    pub(crate) prepare_retry: Option<Arc<Prepare>>,
    pub(crate) rate_limit_key: Option<Arc<Identify>>,
    pub(crate) wall_clock: Option<Arc<WallClock>>,
}

/// Who watches a layer's calls.
#[derive(Clone, Default)]
pub(crate) struct Events {
    pub(crate) on_request: Option<Arc<OnRequest>>,
    pub(crate) on_attempt: Option<Arc<OnAttempt>>,
    pub(crate) on_retry: Option<Arc<OnAttempt>>,
    pub(crate) on_give_up: Option<Arc<OnGiveUp>>,
    pub(crate) on_end: Option<Arc<OnEnd>>,
    pub(crate) metrics: bool,
    #[cfg(feature = "metrics")]
    pub(super) described: std::sync::OnceLock<()>,
}

impl Events {
    #[inline]
    pub(super) fn watch_the_end(&self) -> bool {
        self.metrics || self.on_end.is_some()
    }

    #[inline]
    pub(super) fn watch_every_call(&self) -> bool {
        self.watch_the_end() || self.on_attempt.is_some() || self.on_request.is_some()
    }
}

/// What clones of a layer share, and calls change.
#[derive(Clone)]
pub(crate) struct Live {
    pub(crate) budget: Budget,
    pub(crate) endpoints: Option<Endpoints>,
    /// The key of requests that name no host.
    pub(crate) unnamed_host: Key,
    pub(crate) next_seed: Option<Arc<AtomicU64>>,
    pub(super) connections: Connections,
}

impl Default for Live {
    fn default() -> Self {
        Self {
            budget: Budget::default(),
            endpoints: None,
            unnamed_host: Key::unique(),
            next_seed: None,
            connections: Connections::default(),
        }
    }
}

impl Live {
    pub(super) fn seed(&self) -> u64 {
        self.next_seed.as_ref().map_or_else(rand::random, |seed| seed.fetch_add(1, Relaxed))
    }

    #[inline]
    pub(super) fn may_know(&self, request: &RequestHead, now: Time) -> bool {
        self.budget.gates.may_know(|| Key::of_request(request, self.unnamed_host), now)
    }
}

impl<P> Setup<P> {
    /// A copy for one wrapped service, which is a host of its own to requests that name none.
    pub(crate) fn for_service(&self) -> Self {
        let mut setup = self.clone();
        setup.config.live.unnamed_host = Key::unique();
        setup
    }
}

impl<P> Clone for Setup<P> {
    fn clone(&self) -> Self {
        Self { config: self.config.clone(), policy: self.policy.clone() }
    }
}
