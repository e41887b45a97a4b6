//! Whether a request may be sent twice.

use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, header::UPGRADE};

use super::Attempt;
use crate::settings::{Settings, UnsafeMethods};

const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

/// After which failures one request may be sent again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Repeat {
    Always,
    IfRefused,
    IfUnprocessed,
    Never,
}

impl Repeat {
    /// `marked` is the caller's own word on this request.
    #[inline]
    pub(crate) fn of<B>(request: &Request<B>, settings: &Settings, marked: Option<bool>) -> Self {
        match (marked, settings.unsafe_methods) {
            (Some(false), _) => Self::Never,
            (Some(true), _) | (_, UnsafeMethods::Always) => Self::Always,
            _ if request.method().is_idempotent() => Self::Always,
            (_, UnsafeMethods::Never) => Self::Never,
            (_, UnsafeMethods::WhenRefused) => Self::IfRefused,
            (_, UnsafeMethods::WithIdempotencyKey) if has_key(request.headers()) => Self::Always,
            _ => Self::IfUnprocessed,
        }
    }

    /// Whether the server's answer counts as proof that it did not act.
    pub(crate) fn trusts_refusal(self, attempt: &Attempt<'_>) -> bool {
        self == Self::IfRefused && (attempt.is_refusal() || attempt.should_retry() == Some(true))
    }

    pub(crate) fn allows(self, unprocessed: bool) -> bool {
        self == Self::Always || self != Self::Never && unprocessed
    }
}

/// Whether the request takes over its connection, so that only one attempt can be answered.
#[inline]
pub(crate) fn is_upgrade(method: &Method, headers: &HeaderMap) -> bool {
    method == Method::CONNECT || headers.contains_key(UPGRADE)
}

/// Gives a request that needs one a random idempotency key: a bare version 4 UUID.
pub(crate) fn add_idempotency_key<B>(request: &mut Request<B>) {
    if request.method().is_idempotent() || has_key(request.headers()) {
        return;
    }
    let (a, b, c, d, e): (u32, u16, u16, u16, u64) = rand::random();
    let key = format!("{a:08x}-{b:04x}-4{:03x}-{:04x}-{:012x}", c >> 4, 0x8000 | d >> 2, e >> 16);
    let key = HeaderValue::try_from(key).expect("hex digits make a header value");
    // A full map leaves the request without a key, and so unrepeated.
    _ = request.headers_mut().try_insert(IDEMPOTENCY_KEY, key);
}

fn has_key(headers: &HeaderMap) -> bool {
    headers.get(IDEMPOTENCY_KEY).is_some_and(|key| !key.as_bytes().trim_ascii().is_empty())
}
