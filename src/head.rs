//! The copy of a request's head that a call keeps in case it has to retry.
//!
//! Cloning a `HeaderMap` allocates for every fresh value, and nearly every call succeeds at once.
//! So the URI and headers are packed into one flat buffer, and decoded only when someone looks.

use std::{fmt, sync::OnceLock};

use bytes::BufMut;
use http::{
    Extensions, HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, Version, request::Parts,
};

use crate::hosts::Origin;

/// Past this size, sharing the values is cheaper than copying them.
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
    uri_lens: [u16; 3],
    /// Filled from the start for a head that is too large to pack.
    decoded: OnceLock<Box<(Uri, HeaderMap)>>,
}

impl RequestHead {
    #[inline]
    pub(crate) fn of(parts: &Parts) -> Self {
        let uri = [
            parts.uri.scheme_str().unwrap_or(""),
            parts.uri.authority().map_or("", |a| a.as_str()),
            parts.uri.path_and_query().map_or("", |p| p.as_str()),
        ];
        Self::new(&parts.method, uri, parts.version, &parts.headers, &parts.extensions)
    }

    /// `uri` is the scheme, the authority and the path with its query; any of them may be empty.
    #[inline]
    pub(crate) fn new(
        method: &Method,
        uri: [&str; 3],
        version: Version,
        headers: &HeaderMap,
        extensions: &Extensions,
    ) -> Self {
        let uri = uri.map(str::as_bytes);
        let size =
            headers.iter().fold(uri.iter().map(|part| part.len()).sum(), |size, (name, value)| {
                size + PREFIX + name.as_str().len() + value.len()
            });
        let (packed, uri_lens, decoded) = if size <= MAX_PACKED {
            (pack(uri, headers, size), uri.map(|part| part.len() as u16), OnceLock::new())
        } else {
            (Vec::new(), [0; 3], Box::new((join_uri(uri), headers.clone())).into())
        };
        Self {
            method: method.clone(),
            version,
            extensions: extensions.clone(),
            packed,
            uri_lens,
            decoded,
        }
    }

    /// The head of a call that is not an HTTP request: `GET /`.
    pub(crate) fn blank() -> Self {
        Self::new(&Method::GET, [""; 3], Version::default(), &HeaderMap::new(), &Extensions::new())
    }

    /// The request's method.
    pub fn method(&self) -> &Method {
        &self.method
    }

    /// The request's URI.
    pub fn uri(&self) -> &Uri {
        &self.decoded().0
    }

    /// The request's HTTP version.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The request's headers.
    pub fn headers(&self) -> &HeaderMap {
        &self.decoded().1
    }

    /// The request's extensions.
    pub fn extensions(&self) -> &Extensions {
        &self.extensions
    }

    /// Where the request goes, without decoding anything.
    pub(crate) fn origin(&self) -> Option<Origin<'_>> {
        match self.decoded.get() {
            Some(decoded) => Origin::of(&decoded.0),
            None => {
                let ([scheme, authority, _], _) = self.split();
                Origin::new(scheme, authority)
            }
        }
    }

    /// A fresh copy, for another attempt.
    pub(crate) fn to_parts(&self) -> Parts {
        let (mut parts, ()) = Request::new(()).into_parts();
        (parts.uri, parts.headers) =
            self.decoded.get().map_or_else(|| self.unpack(), |d| (**d).clone());
        parts.method = self.method.clone();
        parts.version = self.version;
        parts.extensions = self.extensions.clone();
        parts
    }

    fn decoded(&self) -> &(Uri, HeaderMap) {
        self.decoded.get_or_init(|| Box::new(self.unpack()))
    }

    fn split(&self) -> ([&[u8]; 3], &[u8]) {
        let mut rest = &self.packed[..];
        (self.uri_lens.map(|len| take(&mut rest, len.into())), rest)
    }

    fn unpack(&self) -> (Uri, HeaderMap) {
        let (uri, mut rest) = self.split();
        let mut headers = HeaderMap::new();
        while let Some((&[n0, n1, v0, v1, sensitive], after)) = rest.split_first_chunk() {
            rest = after;
            let name =
                HeaderName::from_lowercase(take(&mut rest, u16::from_le_bytes([n0, n1]).into()));
            let value =
                HeaderValue::from_bytes(take(&mut rest, u16::from_le_bytes([v0, v1]).into()));
            // Both were valid when they were packed.
            if let (Ok(name), Ok(mut value)) = (name, value) {
                value.set_sensitive(sensitive == 1);
                headers.append(name, value);
            }
        }
        (join_uri(uri), headers)
    }
}

fn pack(uri: [&[u8]; 3], headers: &HeaderMap, size: usize) -> Vec<u8> {
    let mut packed = Vec::with_capacity(size);
    for part in uri {
        packed.put_slice(part);
    }
    for (name, value) in headers {
        let name = name.as_str().as_bytes();
        let [n0, n1] = (name.len() as u16).to_le_bytes();
        let [v0, v1] = (value.len() as u16).to_le_bytes();
        packed.put_slice(&[n0, n1, v0, v1, value.is_sensitive().into()]);
        packed.put_slice(name);
        packed.put_slice(value.as_bytes());
    }
    packed
}

fn take<'a>(rest: &mut &'a [u8], len: usize) -> &'a [u8] {
    let (taken, after) = rest.split_at(len);
    *rest = after;
    taken
}

/// Only a reqwest URL can fail to be a URI, and reqwest refuses to send those.
fn join_uri([scheme, authority, path]: [&[u8]; 3]) -> Uri {
    let mut parts = http::uri::Parts::default();
    parts.scheme = Some(scheme).filter(|s| !s.is_empty()).and_then(|s| s.try_into().ok());
    parts.authority = authority.try_into().ok();
    parts.path_and_query = Some(path).filter(|p| !p.is_empty()).and_then(|p| p.try_into().ok());
    Uri::from_parts(parts).unwrap_or_default()
}

impl fmt::Debug for RequestHead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestHead")
            .field("method", &self.method)
            .field("host", &self.uri().host())
            .finish_non_exhaustive()
    }
}
