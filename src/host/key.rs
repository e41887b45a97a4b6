//! What tells one host, and one of its rate limits, from another.

use std::{
    hash::{BuildHasher, Hasher, RandomState},
    sync::{Arc, LazyLock},
};

use http::Uri;

use crate::replay::RequestHead;

static SECRET: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// The low bits of a key, which a host shares with its rate limits.
pub(super) const SLOTS: u64 = 1024;

/// The headers in which APIs usually take a key.
pub(super) const CREDENTIALS: [&[u8]; 8] = [
    b"authorization",
    b"api-key",
    b"apikey",
    b"x-api-key",
    b"x-goog-api-key",
    b"x-auth-token",
    b"private-token",
    b"ocp-apim-subscription-key",
];

/// A scheme and authority, without userinfo or a default port.
#[derive(Clone, Copy)]
pub(crate) struct Origin<'a> {
    scheme: &'a [u8],
    host: &'a [u8],
}

impl<'a> Origin<'a> {
    pub(crate) fn of_request(head: &'a RequestHead) -> Option<Self> {
        let [scheme, authority] = head.origin();
        Self::new(scheme, authority)
    }

    pub(crate) fn of_uri(uri: &'a Uri) -> Option<Self> {
        Self::new(uri.scheme_str().unwrap_or("").as_bytes(), uri.authority()?.as_str().as_bytes())
    }

    fn new(scheme: &'a [u8], authority: &'a [u8]) -> Option<Self> {
        let host = authority.rsplit(|&byte| byte == b'@').next().filter(|host| !host.is_empty())?;
        let default_port: &[u8] = if scheme == b"https" { b":443" } else { b":80" };
        Some(Self { scheme, host: host.strip_suffix(default_port).unwrap_or(host) })
    }

    pub(crate) fn key(self) -> Key {
        let mut hasher = SECRET.build_hasher();
        hasher.write(self.scheme);
        hasher.write_u8(b':');
        if self.host.iter().any(u8::is_ascii_uppercase) {
            hasher.write(&self.host.to_ascii_lowercase());
        } else {
            hasher.write(self.host);
        }
        Key(hasher.finish())
    }

    /// Such as `https://example.com:8443`. It holds no secret, and is cut to a fair length.
    pub(crate) fn name(self) -> Arc<str> {
        let separator: &[u8] = if self.scheme.is_empty() { b"" } else { b"://" };
        let mut name = [self.scheme, separator, self.host].concat();
        name.truncate(300);
        name.make_ascii_lowercase();
        String::from_utf8_lossy(&name).into()
    }
}

/// The [name](Origin::name) of the origin of `uri`.
pub(crate) fn name_of(uri: &Uri) -> Option<Arc<str>> {
    Origin::of_uri(uri).map(Origin::name)
}

/// A hash of a request's path, without its query.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Path(u32);

impl Path {
    pub(crate) fn of(head: &RequestHead) -> Self {
        Self(SECRET.hash_one(head.path()) as u32)
    }
}

/// A keyed hash, so that a table holds no credential and a peer cannot aim at a collision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Key(u64);

impl Key {
    /// A key that equals no other, for a group of replicas or for requests that name no host.
    pub(crate) fn unique() -> Self {
        Self(rand::random())
    }

    /// The key of the request's host, or `unnamed` if it has none.
    pub(crate) fn of_request(head: &RequestHead, unnamed: Self) -> Self {
        Origin::of_request(head).map_or(unnamed, Origin::key)
    }

    /// A hash of whatever `identify` writes.
    pub(crate) fn hash_of(identify: impl FnOnce(&mut dyn Hasher)) -> u64 {
        let mut hasher = SECRET.build_hasher();
        identify(&mut hasher);
        hasher.finish()
    }

    /// A hash of the request's credentials.
    pub(crate) fn credentials_of(head: &RequestHead) -> u64 {
        // A sum, since headers come in any order. With XOR, a repeated one would cancel itself.
        let mut sum = 0u64;
        head.each_header(|name, value| {
            if CREDENTIALS.contains(&name) {
                sum = sum.wrapping_add(signer(value).unwrap_or_else(|| SECRET.hash_one(value)));
            }
        });
        sum
    }

    /// The key of one of this host's rate limits or members, which `hash` tells from the others.
    pub(crate) fn with_tenant(self, hash: u64) -> Self {
        Self(self.0 ^ hash & !(SLOTS - 1))
    }

    pub(super) fn slot(self) -> usize {
        (self.0 % SLOTS) as usize
    }
}

/// FNV-1a, for a hash that is stored and so must not change between builds.
pub(crate) fn stable_hash(text: &str) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    text.bytes().fold(0xcbf2_9ce4_8422_2325, step)
}

/// A hash of who has signed a request, if `credential` holds a signature, which differs each time.
fn signer(credential: &[u8]) -> Option<u64> {
    let (scheme, rest) = str::from_utf8(credential).ok()?.split_once(' ')?;
    let is_any = |name: &str, names: &str| names.split(' ').any(|it| it.eq_ignore_ascii_case(name));
    if is_any(scheme, "SharedKey SharedKeyLite AWS OSS") {
        return Some(SECRET.hash_one(rest.split_once(':')?.0));
    }
    // As in SigV4, OAuth 1.0a, Digest, Hawk, HTTP signatures and Akamai's EdgeGrid.
    let names = "Credential oauth_consumer_key oauth_token username id keyId client_token";
    let parameters = rest.split([',', ';', '&']).filter_map(|parameter| parameter.split_once('='));
    let signers = parameters.filter(|(name, _)| is_any(name.trim(), names));
    signers.map(|(_, value)| SECRET.hash_one(value)).reduce(u64::wrapping_add)
}
