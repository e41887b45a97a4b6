//! Whether a request may be sent twice.

use http::{HeaderMap, HeaderName, HeaderValue};

const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

/// When a request whose method is not idempotent, such as POST or PATCH, may be retried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum UnsafeMethods {
    /// It is sent once, whatever went wrong.
    #[default]
    Never,
    /// When the server certainly did not act on it: the connection failed, the HTTP/2 stream was
    /// refused or cut off by GOAWAY (feature `http2`), or the policy says so.
    ///
    /// Do not use this above a redirect follower: a failure on the second hop would look like proof
    /// about the first. With the `reqwest` feature, reqwest's own follower is allowed for.
    WhenUnprocessed,
    /// As `WhenUnprocessed`, and whenever it has an `Idempotency-Key` header. The server must
    /// honour that header.
    WithIdempotencyKey,
    /// Like any other request. The server may act on it more than once.
    Always,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Repeat {
    Always,
    IfUnprocessed,
    Never,
}

impl Repeat {
    pub(crate) fn allows(self, unprocessed: bool) -> bool {
        self == Self::Always || self == Self::IfUnprocessed && unprocessed
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Safety {
    pub(crate) unsafe_methods: UnsafeMethods,
    pub(crate) generate_keys: bool,
}

impl Safety {
    /// Says when a request may be repeated, and gives it an idempotency key if it is to have one.
    /// `marked` is the caller's own word on this request.
    #[inline]
    pub(crate) fn admit(
        self,
        idempotent: bool,
        headers: &mut HeaderMap,
        marked: Option<bool>,
    ) -> Repeat {
        if self.generate_keys && !idempotent && !has_key(headers) {
            // A full map leaves the request without a key, and so unrepeated.
            _ = headers.try_insert(IDEMPOTENCY_KEY, new_key());
        }
        match (marked, self.unsafe_methods) {
            (Some(false), _) => Repeat::Never,
            (Some(true), _) | (_, UnsafeMethods::Always) => Repeat::Always,
            _ if idempotent => Repeat::Always,
            (_, UnsafeMethods::Never) => Repeat::Never,
            (_, UnsafeMethods::WithIdempotencyKey) if has_key(headers) => Repeat::Always,
            _ => Repeat::IfUnprocessed,
        }
    }
}

fn has_key(headers: &HeaderMap) -> bool {
    headers.get(IDEMPOTENCY_KEY).is_some_and(|key| !key.as_bytes().trim_ascii().is_empty())
}

/// A version 4 UUID, quoted as the Idempotency-Key draft asks.
fn new_key() -> HeaderValue {
    let (a, b, c, d, e): (u32, u16, u16, u16, u64) = rand::random();
    let key =
        format!("\"{a:08x}-{b:04x}-4{:03x}-{:04x}-{:012x}\"", c >> 4, 0x8000 | d >> 2, e >> 16);
    key.try_into().expect("hex digits make a header value")
}
