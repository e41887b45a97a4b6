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

use crate::host::table::{self, Host, Hosts};

/// Tokens are counted in fifths, since a success earns a fifth of one.
const TOKEN: u32 = 5;
const CAPACITY: u32 = 20 * TOKEN;
/// A dry spell ends after this long without a refusal.
const QUIET: Duration = Duration::from_secs(2);
/// A server that names a delay is alive and pacing us, so its callers may queue for longer.
const THROTTLED_PATIENCE: Duration = Duration::from_secs(20);
/// A refused call looks again after a random part of this.
pub(crate) const LOOK_AGAIN: Duration = Duration::from_secs(1);
/// The least time between two probes of a host.
const PROBE_INTERVAL: Duration = Duration::from_millis(100);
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

/// A healthy host has no entry. The counters let its calls see that without the lock.
struct Shared {
    buckets: Mutex<Hosts<Bucket>>,
    entries: AtomicUsize,
    entries_by_slot: [AtomicU16; SLOTS],
}

#[derive(Default)]
struct Bucket {
    spent: u32,
    /// How many calls hold a claim, and how many of them have a probe in flight.
    calls: u32,
    probes: u32,
    last_probe: Option<Instant>,
    dry_spell: Option<DrySpell>,
}

#[derive(Clone, Copy)]
struct DrySpell {
    began: Instant,
    last_refusal: Instant,
    /// The host has had a success since the spell began.
    answering: bool,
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
    /// How many calls to one host may be retrying at a time without tokens. The default is 3.
    ///
    /// Passes give a lone caller all of its retries, and let a crowd probe a dead host. Use 0 for a
    /// large fleet of quiet clients, where every process would otherwise be a lone caller.
    #[must_use]
    pub fn passes(mut self, passes: u32) -> Self {
        self.passes = passes;
        self
    }

    /// For how long after a host's tokens run out its calls wait for one. The default is 3 s.
    ///
    /// This is about the longest blip that is hidden. After it, or a third later if the host is
    /// answering again, calls fail fast.
    #[must_use]
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Counts a success.
    #[inline]
    pub(crate) fn earn(&self, host: impl FnOnce() -> Host) {
        if self.shared.entries.load(Relaxed) > 0 {
            let host = host();
            if self.shared.slot(host).load(Relaxed) > 0 {
                self.shared.update(host, |bucket| {
                    bucket.credit(1);
                    bucket.dry_spell.iter_mut().for_each(|spell| spell.answering = true);
                });
            }
        }
    }

    /// Counts a call among those that are retrying, until the claim is dropped.
    pub(crate) fn claim(&self, host: Host) -> Claim {
        self.shared.update(host, |bucket| bucket.calls += 1);
        Claim { budget: self.clone(), host, held: Held::Nothing }
    }
}

impl Shared {
    fn slot(&self, host: Host) -> &AtomicU16 {
        &self.entries_by_slot[host.slot(SLOTS)]
    }

    fn update<T>(&self, host: Host, change: impl FnOnce(&mut Bucket) -> T) -> T {
        let forget = |host| _ = self.slot(host).fetch_sub(1, Relaxed);
        let mut buckets = table::lock(&self.buckets);
        if !buckets.contains(host) {
            self.slot(host).fetch_add(1, Relaxed);
        }
        let bucket = buckets.entry(host, forget);
        let result = change(bucket);
        if bucket.spent == 0 && bucket.calls == 0 {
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

    /// The dry spell, if a retry is refused now.
    fn dry_spell(&self, now: Instant) -> DrySpell {
        match self.dry_spell {
            Some(spell) if now - spell.last_refusal < QUIET => {
                DrySpell { last_refusal: now, ..spell }
            }
            _ => DrySpell { began: now, last_refusal: now, answering: false },
        }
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
    held: Held,
}

/// What the retry in flight was sent on.
#[derive(PartialEq)]
enum Held {
    Nothing,
    Token,
    Probe,
}

impl Claim {
    /// Asks to send a retry now. `throttled` says that the server named a delay, and `last` that
    /// this is the last of the call's several retries.
    pub(crate) fn ask(&mut self, throttled: bool, last: bool, now: Instant) -> Answer {
        let Budget { ref shared, passes, patience } = self.budget;
        shared.update(self.host, |bucket| {
            let spell = bucket.dry_spell(now);
            // A host that is back needs a moment to serve the calls that waited for it.
            let patience = patience.saturating_add(patience / 3 * u32::from(spell.answering));
            let patient = now - spell.began
                < if throttled { patience.max(THROTTLED_PATIENCE) } else { patience };
            let probe_due = bucket.probes < passes
                && bucket.last_probe.is_none_or(|at| now - at >= PROBE_INTERVAL);
            // This call counts even if its bucket was evicted.
            if bucket.calls.max(1) <= passes {
                return Answer::Granted;
            } else if bucket.spent + TOKEN <= CAPACITY {
                bucket.spent += TOKEN;
                self.held = Held::Token;
            } else if probe_due && !(last && patient) {
                // A probe will probably fail, so a call that can still wait keeps its last retry.
                (bucket.probes, bucket.last_probe) = (bucket.probes + 1, Some(now));
                self.held = Held::Probe;
            } else {
                bucket.dry_spell = Some(spell);
                return if patient { Answer::LookAgain } else { Answer::Refused };
            }
            Answer::Granted
        })
    }

    /// The retry failed, so its token is gone, or its probe is over.
    pub(crate) fn forfeit(&mut self) {
        if std::mem::replace(&mut self.held, Held::Nothing) == Held::Probe {
            self.budget
                .shared
                .update(self.host, |bucket| bucket.probes = bucket.probes.saturating_sub(1));
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.budget.shared.update(self.host, |bucket| {
            bucket.calls = bucket.calls.saturating_sub(1);
            match self.held {
                Held::Nothing => {}
                Held::Token => bucket.credit(TOKEN),
                Held::Probe => bucket.probes = bucket.probes.saturating_sub(1),
            }
        });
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_failing_hosts_successes_take_the_lock() {
        let (budget, failing) = (Budget::default(), Host::unique());
        let healthy = std::iter::repeat_with(Host::unique)
            .find(|host| host.slot(SLOTS) != failing.slot(SLOTS))
            .unwrap();
        let claim = budget.claim(failing);
        assert_eq!(budget.shared.slot(failing).load(Relaxed), 1);
        // `earn` would deadlock if it took the lock.
        let locked = table::lock(&budget.shared.buckets);
        budget.earn(|| healthy);
        drop((locked, claim));
        assert_eq!(budget.shared.slot(failing).load(Relaxed), 0);
        budget.earn(|| unreachable!("with no failing host, none is even hashed"));
    }
}
