//! The copy of a request's head that a call keeps in case it has to retry.
//!
//! Cloning a `HeaderMap` allocates for every fresh value, and nearly every call succeeds at once.
//! So the URI and headers are packed into one flat buffer, and decoded only when someone looks.

use std::sync::OnceLock;

use http::{
    Extensions, HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, Version, request::Parts,
};

/// Past this size, sharing the headers is cheaper than copying them.
const MAX_PACKED: usize = 4096;
/// Each header starts with two `u16` lengths and a byte for its sensitivity.
const PREFIX: usize = 5;

/// A request's method, URI, version, headers and extensions, as policies and hooks see them.
///
/// Its `Debug` output shows the method and host only.
pub struct RequestHead {
    method: Method,
    version: Version,
    extensions: Extensions,
    /// The scheme, authority and path, of the lengths in `uri_lens`, then the headers.
    packed: Vec<u8>,
    uri_lens: [u32; 3],
    decoded: OnceLock<Box<Decoded>>,
}

#[derive(Default)]
struct Decoded {
    uri: OnceLock<Uri>,
    /// Filled from the start with headers that are too large to pack.
    headers: OnceLock<HeaderMap>,
}

impl Decoded {
    #[cold]
    fn sharing(headers: &HeaderMap) -> OnceLock<Box<Self>> {
        Box::new(Self { uri: OnceLock::new(), headers: headers.clone().into() }).into()
    }
}

impl RequestHead {
    #[inline(always)]
    pub(crate) fn of<B>(request: &Request<B>) -> Self {
        let (uri, headers) = (request.uri(), request.headers());
        let uri = [
            uri.scheme_str().unwrap_or(""),
            uri.authority().map_or("", |a| a.as_str()),
            uri.path_and_query().map_or("", |p| p.as_str()),
        ];
        // The default URI is packed as nothing, so that an operation's head needs no buffer.
        let uri = if matches!(uri, ["", "", "/"]) { [""; 3] } else { uri };
        let size =
            headers.iter().map(|(name, value)| PREFIX + name.as_str().len() + value.len()).sum();
        let fits = size <= MAX_PACKED;
        let mut packed = Vec::with_capacity(
            uri[0].len() + uri[1].len() + uri[2].len() + if fits { size } else { 0 },
        );
        for part in uri {
            packed.extend_from_slice(part.as_bytes());
        }
        if fits {
            pack(headers, &mut packed);
        }
        Self {
            method: request.method().clone(),
            version: request.version(),
            extensions: request.extensions().clone(),
            packed,
            uri_lens: uri.map(|part| part.len() as u32),
            decoded: if fits { OnceLock::new() } else { Decoded::sharing(headers) },
        }
    }

    /// The request's method.
    pub fn method(&self) -> &Method {
        &self.method
    }

    /// The request's URI.
    pub fn uri(&self) -> &Uri {
        self.decoded.get_or_init(Box::default).uri.get_or_init(|| join_uri(self.split().0))
    }

    /// The request's HTTP version.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The request's headers.
    pub fn headers(&self) -> &HeaderMap {
        self.decoded.get_or_init(Box::default).headers.get_or_init(|| unpack(self.split().1))
    }

    /// The request's extensions.
    pub fn extensions(&self) -> &Extensions {
        &self.extensions
    }

    /// The scheme and the authority, without decoding anything.
    pub(crate) fn origin(&self) -> [&[u8]; 2] {
        let ([scheme, authority, _], _) = self.split();
        [scheme, authority]
    }

    /// The path without its query, and without decoding anything.
    pub(crate) fn path(&self) -> &[u8] {
        let ([.., path], _) = self.split();
        path.split(|&byte| byte == b'?').next().unwrap_or_default()
    }

    /// Shows each header's name and value to `visit`, without decoding anything.
    pub(crate) fn each_header(&self, mut visit: impl FnMut(&[u8], &[u8])) {
        match self.decoded.get().and_then(|decoded| decoded.headers.get()) {
            Some(headers) => {
                headers.iter().for_each(|(name, value)| visit(name.as_ref(), value.as_ref()))
            }
            None => packed_headers(self.split().1).for_each(|(name, value, _)| visit(name, value)),
        }
    }

    /// A fresh copy, for another attempt.
    pub(crate) fn to_parts(&self) -> Parts {
        let ((mut parts, ()), (uri, headers)) = (Request::new(()).into_parts(), self.split());
        parts.method = self.method.clone();
        parts.uri = join_uri(uri);
        parts.version = self.version;
        let decoded = self.decoded.get().and_then(|decoded| decoded.headers.get());
        parts.headers = decoded.cloned().unwrap_or_else(|| unpack(headers));
        parts.extensions = self.extensions.clone();
        parts
    }

    fn split(&self) -> ([&[u8]; 3], &[u8]) {
        let mut rest = &self.packed[..];
        (self.uri_lens.map(|len| take(&mut rest, len as usize)), rest)
    }
}

#[inline]
fn pack(headers: &HeaderMap, packed: &mut Vec<u8>) {
    for (name, value) in headers {
        let name = name.as_str().as_bytes();
        let [n0, n1] = (name.len() as u16).to_le_bytes();
        let [v0, v1] = (value.len() as u16).to_le_bytes();
        packed.extend_from_slice(&[n0, n1, v0, v1, value.is_sensitive().into()]);
        packed.extend_from_slice(name);
        packed.extend_from_slice(value.as_bytes());
    }
}

/// Each header's name, value and sensitivity.
fn packed_headers(mut rest: &[u8]) -> impl Iterator<Item = (&[u8], &[u8], bool)> {
    std::iter::from_fn(move || {
        let (&[n0, n1, v0, v1, sensitive], after) = rest.split_first_chunk()?;
        rest = after;
        let name = take(&mut rest, u16::from_le_bytes([n0, n1]).into());
        Some((name, take(&mut rest, u16::from_le_bytes([v0, v1]).into()), sensitive == 1))
    })
}

fn unpack(packed: &[u8]) -> HeaderMap {
    let mut headers = HeaderMap::new();
    for (name, value, sensitive) in packed_headers(packed) {
        // Both were valid when they were packed.
        if let (Ok(name), Ok(mut value)) =
            (HeaderName::from_lowercase(name), HeaderValue::from_bytes(value))
        {
            value.set_sensitive(sensitive);
            headers.append(name, value);
        }
    }
    headers
}

fn take<'a>(rest: &mut &'a [u8], len: usize) -> &'a [u8] {
    let (taken, after) = rest.split_at(len);
    *rest = after;
    taken
}

fn join_uri([scheme, authority, path]: [&[u8]; 3]) -> Uri {
    if authority.is_empty() && path.is_empty() {
        return Uri::default();
    }
    let mut parts = http::uri::Parts::default();
    // Only a URI with both an authority and a path has a scheme, though that may be empty.
    parts.scheme = scheme.try_into().ok().filter(|_| !authority.is_empty() && !path.is_empty());
    parts.authority = authority.try_into().ok();
    parts.path_and_query = Some(path).filter(|p| !p.is_empty()).and_then(|p| p.try_into().ok());
    Uri::from_parts(parts).unwrap_or_default()
}

/// A copy of a request's head, for [testing](crate::guide::testing) a policy.
impl<B> From<&Request<B>> for RequestHead {
    fn from(request: &Request<B>) -> Self {
        Self::of(request)
    }
}

debug_shows!(RequestHead, |it| method: it.method, host: it.uri().host());
