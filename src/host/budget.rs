//! The public handle on what is known of hosts.

use std::{any::Any, fmt, sync::Arc, time::Duration};

use super::{
    gate::Gate,
    health::Health,
    key::{Key, Path},
    pace::Pace,
    rules::Rules,
    silence::{OVERDUE, Silence},
    table::Table,
};
use crate::time::Time;

/// What a [`RetryLayer`](crate::RetryLayer) knows of its hosts, and the limit on their retries.
///
/// Every layer has a budget of its own. Clones of a `Budget` share their state, so one can be given
/// to several layers, which then also share what the throttle and the breaker learn. The
/// [guide](crate::guide::hosts) explains the rules.
///
/// ```
/// use std::time::Duration;
/// use tower_http_retry::{Budget, RetryLayer};
///
/// let budget = Budget::default().patience(Duration::from_secs(30));
/// let reads = RetryLayer::default().budget(budget.clone());
/// let writes = RetryLayer::default().retries(1).budget(budget);
/// ```
#[derive(Clone)]
pub struct Budget {
    gates: Arc<Gates>,
    pub(crate) passes: u32,
    pub(crate) patience: Duration,
}

/// A healthy host has no entry in any, unless it is throttled or slow.
#[derive(Default)]
struct Gates {
    health: Table<Gate<Health>>,
    limits: Table<Gate<Pace>>,
    silences: Table<Gate<Silence>>,
}

/// A troubled host, or one credential's rate limit at a host. See [`Budget::hosts`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct HostState {
    /// Such as `https://example.com`, or a group's members with commas between them. It is empty
    /// for requests that name no host.
    pub host: String,
    /// How many calls are waiting for it.
    pub waiting: usize,
    /// How many attempts have failed since the last success.
    pub failures_in_a_row: u32,
    /// For how long it has been down, or put aside.
    pub down_for: Option<Duration>,
    /// The attempts a second that it is sent, while it limits them.
    pub rate: Option<f64>,
    /// For how much longer it is sent nothing, at its own request.
    pub paused_for: Option<Duration>,
}

impl Default for Budget {
    fn default() -> Self {
        Self { gates: Arc::default(), passes: 3, patience: Duration::from_secs(10) }
    }
}

impl Budget {
    /// How many calls to one host may be retrying at a time without tokens. The default is 3.
    ///
    /// Passes give a lone caller all of its retries. With 0 there are no probes either, which suits
    /// a large fleet of quiet clients, where every process would otherwise be a lone caller.
    #[must_use]
    pub fn passes(mut self, passes: u32) -> Self {
        self.passes = passes;
        self
    }

    /// How long a call waits for a host that is not answering. The default is 10 s.
    ///
    /// This is about the longest blip that is hidden. With zero, a call that may not go ends at once.
    #[must_use]
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// The hosts that have failed lately, and then the rate limits that are being met.
    pub fn hosts(&self) -> Vec<HostState> {
        let now = Time::now();
        let mut hosts = self.health().read_all(|gate| {
            let breaker = &gate.rules.breaker;
            Some(HostState {
                failures_in_a_row: breaker.failures_in_a_row,
                down_for: breaker.opened.map(|opened| now - opened),
                ..HostState::of(gate, now)?
            })
        });
        hosts.extend(self.limits().read_all(|gate| {
            let paused_for = Some(gate.rules.paused_until() - now).filter(|wait| !wait.is_zero());
            let state =
                HostState { rate: gate.rules.rate(), paused_for, ..HostState::of(gate, now)? };
            (state.rate.is_some() || paused_for.is_some() || state.waiting > 0).then_some(state)
        }));
        hosts
    }

    #[inline]
    pub(crate) fn health(&self) -> &Table<Gate<Health>> {
        &self.gates.health
    }

    #[inline]
    pub(crate) fn limits(&self) -> &Table<Gate<Pace>> {
        &self.gates.limits
    }

    pub(crate) fn silences(&self) -> &Table<Gate<Silence>> {
        &self.gates.silences
    }

    /// Whether anything may be known of a host. This takes no lock, and seldom needs the key.
    #[inline]
    pub(crate) fn may_know(&self, host: impl FnOnce() -> Key) -> bool {
        let Gates { health, limits, silences } = &*self.gates;
        health.len() + limits.len() + silences.len() > 0 && {
            let host = host();
            health.may_hold(host) || limits.may_hold(host) || silences.may_hold(host)
        }
    }

    pub(crate) fn met_limit(&self, host: Key, now: Time) {
        if self.health().may_hold(host) {
            self.health().update(host, |gate| gate.rules.last_limit = now);
        }
    }

    pub(crate) fn is_shedding(&self, host: Key) -> bool {
        self.health().update(host, |gate| gate.rules.is_shedding())
    }

    pub(crate) fn slowness(&self, host: Key, path: Path, now: Time) -> Duration {
        self.silences().update(host, |gate| gate.rules.slowness(path, now))
    }

    /// Hears of an answer that came after `silence`.
    pub(crate) fn answered(
        &self,
        host: Key,
        path: Path,
        silence: Duration,
        copy_won: bool,
        now: Time,
    ) {
        if silence > OVERDUE || self.silences().may_hold(host) {
            self.silences().update(host, |gate| {
                gate.forget_if_stale(now);
                gate.rules.answered(path, silence, copy_won, now);
                gate.queue.wake_first(|| now);
            });
        }
    }

    /// Keeps `guard` for as long as the host is down.
    #[cfg_attr(not(feature = "metrics"), allow(dead_code))]
    pub(crate) fn keep_while_down(&self, host: Key, guard: Box<dyn Any + Send>) {
        self.health().update(host, |gate| {
            gate.while_down = gate.rules.breaker.opened.map(|_| guard);
        });
    }
}

impl HostState {
    fn of<R: Rules>(gate: &Gate<R>, now: Time) -> Option<Self> {
        let (host, waiting) = (gate.name.as_deref().unwrap_or("").to_owned(), gate.queue.len());
        (waiting > 0 || !gate.rules.is_stale(now)).then(|| Self {
            host,
            waiting,
            ..Self::default()
        })
    }
}

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Budget")
            .field("passes", &self.passes)
            .field("patience", &self.patience)
            .field("failing_hosts", &self.health().len())
            .finish()
    }
}
