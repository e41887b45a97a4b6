//! A bounded table of per-host state, for the budget and the hedge.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hasher, RandomState},
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
};

/// The most hosts in one table. One more evicts the half that was used least recently.
pub(crate) const MAX_HOSTS: usize = 10_000;

/// A scheme and authority, without userinfo or a default port.
pub(crate) struct Origin<'a> {
    scheme: &'a [u8],
    host: &'a [u8],
}

impl<'a> Origin<'a> {
    pub(crate) fn new(scheme: &'a [u8], authority: &'a [u8]) -> Option<Self> {
        let host = authority.rsplit(|&byte| byte == b'@').next().filter(|host| !host.is_empty())?;
        let default_port: &[u8] = if scheme == b"https" { b":443" } else { b":80" };
        Some(Self { scheme, host: host.strip_suffix(default_port).unwrap_or(host) })
    }
}

/// A keyed hash of an [`Origin`], so that an entry's size does not depend on the host's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Host(u64);

impl Host {
    /// A key that equals no other, for requests that name no host.
    pub(crate) fn unique() -> Self {
        Self(rand::random())
    }

    /// The key for `origin`, or this one if there is none.
    pub(crate) fn unless(self, origin: Option<Origin<'_>>) -> Self {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let Some(origin) = origin else { return self };
        let mut hasher = KEY.build_hasher();
        hasher.write(origin.scheme);
        hasher.write_u8(b':');
        if origin.host.iter().any(u8::is_ascii_uppercase) {
            hasher.write(&origin.host.to_ascii_lowercase());
        } else {
            hasher.write(origin.host);
        }
        Self(hasher.finish())
    }

    pub(crate) fn slot(self, slots: usize) -> usize {
        self.0 as usize % slots
    }
}

#[derive(Default)]
pub(crate) struct Hosts<V> {
    /// Each value with the time of its last use, on `clock`.
    entries: HashMap<Host, (u64, V)>,
    clock: u64,
}

impl<V: Default> Hosts<V> {
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn contains(&self, host: Host) -> bool {
        self.entries.contains_key(&host)
    }

    pub(crate) fn remove(&mut self, host: Host) {
        self.entries.remove(&host);
    }

    /// The host's entry, made if it is missing. `evicted` hears of each host that makes room.
    pub(crate) fn entry(&mut self, host: Host, mut evicted: impl FnMut(Host)) -> &mut V {
        if self.len() >= MAX_HOSTS && !self.contains(host) {
            let mut uses: Vec<u64> = self.entries.values().map(|(used, _)| *used).collect();
            let median = *uses.select_nth_unstable(MAX_HOSTS / 2).1;
            self.entries
                .extract_if(|_, (used, _)| *used < median)
                .for_each(|(host, _)| evicted(host));
        }
        self.clock += 1;
        let (used, value) = self.entries.entry(host).or_default();
        *used = self.clock;
        value
    }
}

/// Locks a table. No user code runs under these locks, so poison would mean nothing.
pub(crate) fn lock<V>(hosts: &Mutex<Hosts<V>>) -> MutexGuard<'_, Hosts<V>> {
    hosts.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(uri: &str) -> Host {
        Host(0).unless(crate::RequestHead::of(&http::Request::get(uri).body(()).unwrap()).origin())
    }

    #[test]
    fn spellings_of_one_origin_share_a_key() {
        for same in ["https://A.test/x", "https://me:pw@a.test", "https://a.test:443"] {
            assert_eq!(key(same), key("https://a.test"), "{same}");
        }
        assert_eq!(key("http://a.test:80"), key("http://a.test"));
        for other in ["http://a.test", "https://a.test:80", "https://b.test"] {
            assert_ne!(key(other), key("https://a.test"), "{other}");
        }
        assert_eq!(key("/relative"), Host(0));
    }

    #[test]
    fn the_table_is_bounded_and_keeps_a_host_in_use() {
        let (mut hosts, mut evicted) = (Hosts::<u32>::default(), 0);
        for n in 1..100_000 {
            *hosts.entry(Host(0), |_| evicted += 1) += 1;
            hosts.entry(Host(n), |_| evicted += 1);
            assert!(hosts.len() <= MAX_HOSTS);
            assert_eq!(evicted > 0, n >= MAX_HOSTS as u64);
        }
        assert_eq!(*hosts.entry(Host(0), drop), 99_999);
        assert_eq!(evicted + hosts.len(), 100_000);
    }
}
