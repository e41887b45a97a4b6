//! The public handle on what is known of hosts.

use std::{sync::Arc, time::Duration};

use super::{
    breaker::{Breaker, Guard},
    endpoint::Member,
    gate::{Controller, Gate},
    health::Health,
    key::{Key, Path},
    pace::Pace,
    report::{Change, Report},
    retry_pace::RetryPace,
    silence::Silence,
    standing::{MemberHealth, Standing},
    table::{Entry, FORGET_AFTER, Table},
    tally::Tally,
    throttle::Throttle,
};
use crate::time::{AtomicTime, Time};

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
    pub(crate) gates: Arc<Gates>,
    pub(crate) passes: u32,
    pub(crate) patience: Duration,
}

/// A healthy host has no entry in any table, unless it is slow or announces a quota to the throttle.
#[derive(Default)]
pub(crate) struct Gates {
    pub(crate) health: Arc<Table<Gate<Health>>>,
    pub(crate) silences: Arc<Table<Gate<Silence>>>,
    pub(crate) throttles: Arc<Table<Gate<Throttle>>>,
    pub(crate) retry_paces: Arc<Table<Gate<RetryPace>>>,
    pub(super) members: Table<MemberHealth>,
    pub(crate) tally: Tally,
    next_sweep: AtomicTime,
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
        let (gates, now) = (&self.gates, Time::now());
        let mut hosts = gates.health.read_all(|gate| {
            Some(HostState::of(gate, now)?.failing(&gate.controller.breaker, now))
        });
        hosts.extend(gates.members.read_all(|member| {
            let state =
                HostState { host: member.name.as_deref()?.to_owned(), ..HostState::default() };
            (member.forget_at() >= Some(now)).then(|| state.failing(&member.breaker, now))
        }));
        hosts.extend(gates.throttles.read_all(|gate| {
            let throttle = &gate.controller;
            HostState::of(gate, now)?.limited(&throttle.pace, throttle.paused_until() - now)
        }));
        hosts.extend(gates.retry_paces.read_all(|gate| {
            let pace = &gate.controller.pace;
            HostState::of(gate, now)?.limited(pace, pace.as_ref()?.paused_until - now)
        }));
        hosts
    }
}

impl Gates {
    /// Whether anything may be known of a host. This seldom needs the key, and takes no lock but
    /// once a minute, to forget the hosts that get no more calls.
    #[inline]
    pub(crate) fn may_know(&self, host: impl FnOnce() -> Key, now: Time) -> bool {
        let Self { health, silences, throttles, retry_paces, .. } = self;
        self.members.len() + health.len() + silences.len() + throttles.len() + retry_paces.len() > 0
            && {
                self.sweep(now);
                let host = host();
                health.may_hold(host)
                    || silences.may_hold(host)
                    || throttles.may_hold(host)
                    || retry_paces.may_hold(host)
            }
    }

    pub(crate) fn sweep(&self, now: Time) {
        if now > self.next_sweep.get() {
            self.next_sweep.set(now + FORGET_AFTER);
            self.health.sweep(now);
            self.members.sweep(now);
            self.silences.sweep(now);
            self.throttles.sweep(now);
            self.retry_paces.sweep(now);
        }
    }

    /// The longest that `path` has lately taken to answer, if that was long.
    pub(crate) fn slowness(&self, host: Key, path: Path, now: Time) -> Duration {
        self.silences.update(host, now, |gate| gate.controller.slowness(path, now))
    }

    /// Until when a rate limit has asked the throttle to send nothing.
    pub(crate) fn paused_until(&self, limit: Key, now: Time) -> Time {
        self.throttles.update(limit, now, |gate| gate.controller.paused_until())
    }

    /// `is_call` says that a new call is choosing its member.
    pub(super) fn standing(&self, member: &Member, is_call: bool, now: Time) -> Standing {
        match self.members.may_hold(member.key) {
            true => self.members.update(member.key, now, |health| health.standing(is_call, now)),
            false => Standing::Well,
        }
    }

    pub(crate) fn report_to_member(
        &self,
        member: &Member,
        report: &Report,
        now: Time,
    ) -> Option<Change> {
        (report.failure.is_some() || self.members.may_hold(member.key)).then_some(())?;
        self.members.update(member.key, now, |health| {
            health.name.get_or_insert_with(|| member.name.clone());
            health.hear(report, now)
        })
    }

    /// Keeps `guard` until the host or member that has just had this `change` is back.
    pub(crate) fn keep_while_down(&self, key: Key, change: Change, guard: Guard) {
        let keep = |breaker: &mut Breaker| breaker.while_down = breaker.opened.map(|_| guard);
        match change {
            Change::PutAside => self.members.update(key, Time::now(), |it| keep(&mut it.breaker)),
            _ => self.health.update(key, Time::now(), |gate| keep(&mut gate.controller.breaker)),
        }
    }
}

impl HostState {
    fn of<C: Controller>(gate: &Gate<C>, now: Time) -> Option<Self> {
        let (host, waiting) = (gate.name.as_deref().unwrap_or("").to_owned(), gate.queue.len());
        (waiting > 0 || now <= gate.controller.forget_at()).then(|| Self {
            host,
            waiting,
            ..Self::default()
        })
    }

    fn failing(self, breaker: &Breaker, now: Time) -> Self {
        let down_for = breaker.opened.map(|opened| now - opened);
        Self { failures_in_a_row: breaker.failures_in_a_row, down_for, ..self }
    }

    fn limited(self, pace: &Option<Pace>, pause: Duration) -> Option<Self> {
        let rate = pace.as_ref().map(|pace| 1.0 / pace.interval().as_secs_f64());
        let paused_for = Some(pause).filter(|pause| !pause.is_zero());
        (rate.is_some() || paused_for.is_some() || self.waiting > 0).then_some(Self {
            rate,
            paused_for,
            ..self
        })
    }
}

debug_shows!(Budget, |it|
    passes: it.passes,
    patience: it.patience,
    failing_hosts: it.gates.health.len()
);
