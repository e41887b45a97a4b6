//! A bounded table of per-host state.

use std::{
    collections::HashMap,
    hash::{BuildHasherDefault, Hasher},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use super::key::{Key, SLOTS};
use crate::time::Time;

/// One more entry than this evicts those of the less recently used half that are not in use.
const MAX_ENTRIES: usize = 10_000;

/// News of a host is out of date after this long. A host that has been left alone starts afresh,
/// and one that is being spared is tried again.
pub(super) const FORGET_AFTER: Duration = Duration::from_secs(60);

pub(crate) trait Entry: Default {
    /// After when the entry says nothing that its absence would not, unless a call relies on it.
    fn forget_at(&self) -> Option<Time>;
}

pub(crate) struct Table<V> {
    entries: Mutex<Entries<V>>,
    /// With these counts, a call to a host that has no entry can see so without the lock.
    len: AtomicUsize,
    len_by_slot: [AtomicU32; SLOTS as usize],
}

#[derive(Default)]
struct Entries<V> {
    /// Each value with the number of its last use.
    map: HashMap<Key, (u64, Box<V>), BuildHasherDefault<Prehashed>>,
    uses: u64,
    /// How many entries the last eviction left.
    survivors: usize,
}

impl<V: Entry> Default for Table<V> {
    fn default() -> Self {
        Self {
            entries: Mutex::default(),
            len: AtomicUsize::new(0),
            len_by_slot: [const { AtomicU32::new(0) }; SLOTS as usize],
        }
    }
}

impl<V: Entry> Table<V> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    /// Whether the host, or one of its rate limits, may have an entry. This takes no lock.
    #[inline]
    pub(crate) fn may_hold(&self, key: Key) -> bool {
        self.len_by_slot[key.slot()].load(Relaxed) > 0
    }

    /// Changes an entry, which is made if it is missing or out of date.
    pub(crate) fn update<T>(&self, key: Key, now: Time, change: impl FnOnce(&mut V) -> T) -> T {
        let entries = &mut *lock(&self.entries);
        if entries.map.len() >= MAX_ENTRIES.max(entries.survivors * 3 / 2) {
            self.evict(entries);
        }
        let (used, value) = entries.map.entry(key).or_insert_with(|| {
            self.len_by_slot[key.slot()].fetch_add(1, Relaxed);
            Default::default()
        });
        entries.uses += 1;
        *used = entries.uses;
        let is_stale = |value: &V| value.forget_at().is_some_and(|at| now > at);
        if value.forget_at().is_some_and(|at| at != Time::LONG_AGO && now > at) {
            **value = V::default();
        }
        let result = change(value);
        if is_stale(value) {
            entries.map.remove(&key);
            self.len_by_slot[key.slot()].fetch_sub(1, Relaxed);
        }
        // Every call reads this, so it is written only when it changes.
        if self.len() != entries.map.len() {
            self.len.store(entries.map.len(), Relaxed);
        }
        result
    }

    /// What `read` says of each entry.
    pub(crate) fn read_all<T>(&self, read: impl Fn(&V) -> Option<T>) -> Vec<T> {
        lock(&self.entries).map.values().filter_map(|(_, value)| read(value)).collect()
    }

    /// Forgets what is out of date, at hosts that get no more calls.
    pub(crate) fn sweep(&self, now: Time) {
        let entries = &mut *lock(&self.entries);
        self.remove(entries, |_, value| value.forget_at().is_some_and(|at| now > at));
    }

    #[cold]
    fn evict(&self, entries: &mut Entries<V>) {
        let mut uses: Vec<u64> = entries.map.values().map(|(used, _)| *used).collect();
        let median = *uses.select_nth_unstable(entries.map.len() / 2).1;
        self.remove(entries, |used, value| used < median && value.forget_at().is_some());
    }

    fn remove(&self, entries: &mut Entries<V>, goes: impl Fn(u64, &V) -> bool) {
        let gone = entries.map.extract_if(|_, (used, value)| goes(*used, value));
        gone.for_each(|(key, _)| _ = self.len_by_slot[key.slot()].fetch_sub(1, Relaxed));
        self.len.store(entries.map.len(), Relaxed);
        // The marks that removals leave would otherwise make the map grow.
        entries.map.shrink_to_fit();
        entries.survivors = entries.map.len();
    }
}

/// Locks shared state. None of the user's hooks runs under these locks, so poison means nothing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A key is a hash already.
#[derive(Default)]
struct Prehashed(u64);

impl Hasher for Prehashed {
    fn write(&mut self, _: &[u8]) {
        unreachable!("a key is one u64");
    }

    fn write_u64(&mut self, key: u64) {
        // All of a host's rate limits have the same low bits.
        self.0 = key ^ key >> 32;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
