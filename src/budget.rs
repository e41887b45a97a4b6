//! The per-host retry budget, which hides blips without amplifying outages.

use std::{
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU16, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::Instant;

use crate::hosts::{self, Host, Hosts};

/// Tokens are counted in fifths, since a success earns a fifth of one.
const TOKEN: u32 = 5;
const CAPACITY: u32 = 20 * TOKEN;
/// A dry spell ends after this long without a refusal.
const QUIET: Duration = Duration::from_secs(2);
/// A server that names a delay is alive and pacing us, so its callers may queue for longer.
const THROTTLED_PATIENCE: Duration = Duration::from_secs(20);
/// A refused call looks again after a random part of this.
pub(crate) const LOOK_AGAIN: Duration = Duration::from_secs(1);
const SLOTS: usize = 1024;

/// Limits the retries sent to each host, so that an outage does not multiply its load.
///
/// Every [`RetryLayer`](crate::RetryLayer) has a budget of its own. Clones of a `Budget` share
/// their state, so one can be given to several layers. The [guide](crate::guide::budget) explains
/// the rules. A budget tracks at most 10,000 failing hosts, and forgets the least recent first.
///
/// ```
/// use tower_http_retry::{Budget, RetryLayer};
///
/// let budget = Budget::default().passes(0);
/// let reads = RetryLayer::default().budget(budget.clone());
/// let writes = RetryLayer::default().retries(1).budget(budget);
/// ```
#[derive(Clone)]
pub struct Budget {
    shared: Arc<Shared>,
    passes: u32,
    patience: Duration,
}

/// A host with a full bucket has no entry. The counters let its calls see that without the lock.
struct Shared {
    buckets: Mutex<Hosts<Bucket>>,
    entries: AtomicUsize,
    entries_by_slot: [AtomicU16; SLOTS],
}

#[derive(Default)]
struct Bucket {
    spent: u32,
    passes_held: u32,
    dry_spell: Option<DrySpell>,
}

#[derive(Clone, Copy)]
struct DrySpell {
    began: Instant,
    last_refusal: Instant,
}

impl Default for Budget {
    fn default() -> Self {
        let shared = Shared {
            buckets: Mutex::default(),
            entries: AtomicUsize::new(0),
            entries_by_slot: [const { AtomicU16::new(0) }; SLOTS],
        };
        Self { shared: Arc::new(shared), passes: 3, patience: Duration::from_secs(3) }
    }
}

impl Budget {
    /// How many calls to one host may retry at a time without tokens. The default is 3.
    ///
    /// Passes give a lone caller all of its retries. Use 0 for a large fleet of quiet clients,
    /// where every process would otherwise be a lone caller.
    #[must_use]
    pub fn passes(mut self, passes: u32) -> Self {
        self.passes = passes;
        self
    }

    /// For how long after a host's tokens run out its calls wait for one. The default is 3 s.
    ///
    /// This is about the longest blip that is hidden. After it, calls fail fast.
    #[must_use]
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Counts a call that succeeded without holding a [`Claim`].
    #[inline]
    pub(crate) fn earn(&self, host: impl FnOnce() -> Host) {
        if self.shared.entries.load(Relaxed) > 0 {
            let host = host();
            if self.shared.slot(host).load(Relaxed) > 0 {
                self.shared.update(host, |bucket| bucket.credit(1));
            }
        }
    }

    pub(crate) fn claim(&self, host: Host) -> Claim {
        Claim { budget: self.clone(), host, pass: false, token: false }
    }
}

impl Shared {
    fn slot(&self, host: Host) -> &AtomicU16 {
        &self.entries_by_slot[host.slot(SLOTS)]
    }

    fn update<T>(&self, host: Host, change: impl FnOnce(&mut Bucket) -> T) -> T {
        let forget = |host| _ = self.slot(host).fetch_sub(1, Relaxed);
        let mut buckets = hosts::lock(&self.buckets);
        if !buckets.contains(host) {
            self.slot(host).fetch_add(1, Relaxed);
        }
        let bucket = buckets.entry(host, forget);
        let result = change(bucket);
        if bucket.spent == 0 && bucket.passes_held == 0 {
            buckets.remove(host);
            forget(host);
        }
        self.entries.store(buckets.len(), Relaxed);
        result
    }
}

impl Bucket {
    fn credit(&mut self, fifths: u32) {
        self.spent = self.spent.saturating_sub(fifths);
    }

    /// How long the dry spell has lasted, if there is one.
    fn dry_for(&self, now: Instant) -> Option<Duration> {
        self.dry_spell
            .filter(|spell| now - spell.last_refusal < QUIET)
            .map(|spell| now - spell.began)
    }

    /// Notes a refusal, and says how long the dry spell has lasted.
    fn refuse(&mut self, now: Instant) -> Duration {
        let dry = self.dry_for(now).unwrap_or_default();
        self.dry_spell = Some(DrySpell { began: now - dry, last_refusal: now });
        dry
    }
}

pub(crate) enum Answer {
    Granted,
    LookAgain,
    Refused,
}

/// What one call holds of its host's budget. Dropping it gives that back.
pub(crate) struct Claim {
    budget: Budget,
    host: Host,
    pass: bool,
    token: bool,
}

impl Claim {
    /// Asks to send a retry now. `throttled` says that the server named a delay, and `last` that
    /// the call has no retry after this one.
    pub(crate) fn ask(&mut self, throttled: bool, last: bool, now: Instant) -> Answer {
        let Budget { ref shared, passes, patience } = self.budget;
        let patience = if throttled { patience.max(THROTTLED_PATIENCE) } else { patience };
        shared.update(self.host, |bucket| {
            // While others wait for the host to recover, a pass is for probing it. A call's last
            // retry is too precious for that, so it waits with them.
            let probes = !last || bucket.dry_for(now).is_none_or(|dry| dry >= patience);
            bucket.passes_held = bucket.passes_held.saturating_sub(self.pass.into());
            self.pass = probes && bucket.passes_held < passes;
            if self.pass {
                bucket.passes_held += 1;
            } else if bucket.spent + TOKEN <= CAPACITY {
                bucket.spent += TOKEN;
                self.token = true;
            } else if bucket.refuse(now) < patience {
                return Answer::LookAgain;
            } else {
                return Answer::Refused;
            }
            Answer::Granted
        })
    }

    /// The retry failed, so its token is gone.
    pub(crate) fn forfeit(&mut self) {
        self.token = false;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.pass || self.token {
            self.budget.shared.update(self.host, |bucket| {
                bucket.passes_held = bucket.passes_held.saturating_sub(self.pass.into());
                bucket.credit(TOKEN * u32::from(self.token));
            });
        }
    }
}

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Budget")
            .field("passes", &self.passes)
            .field("patience", &self.patience)
            .field("failing_hosts", &self.shared.entries.load(Relaxed))
            .finish()
    }
}
