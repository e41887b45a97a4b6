//! One member of a group: where it is, and the headers that are for it alone.

use std::{
    fmt,
    hash::Hash,
    sync::{Arc, atomic::AtomicU32},
};

use http::{HeaderMap, HeaderName, HeaderValue, Uri, header::COOKIE};

use super::key::{CREDENTIALS, Key, Origin, name_of, stable_hash};

/// A member of [`Endpoints`](crate::Endpoints) with a path prefix or headers of its own, such as a
/// second provider with its own key. Any URL converts into one.
///
/// A request under one member's prefix moves to the same place under another's. The headers are set
/// last, replace the request's own, and are never printed. When a request goes to a member with
/// headers at another origin than it named, it loses its own credentials and cookies.
///
/// The client must not follow redirects or add credentials below the layer, as reqwest does with
/// its redirect policy and `default_headers`. See the [guide](crate::guide::hosts).
///
/// ```
/// use tower_http_retry::{Endpoint, Endpoints};
///
/// let providers = Endpoints::in_order([
///     Endpoint::new("https://a.example.com/v1").header("authorization", "Bearer one"),
///     Endpoint::new("https://b.example.com/openai/v1").header("api-key", "two"),
/// ])?;
/// # Ok::<_, tower_http_retry::InvalidEndpoints>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Endpoint(Result<(Uri, HeaderMap), &'static str>);

impl Endpoint {
    /// A member at `uri`, whose path is its prefix. The group reports a bad one.
    pub fn new(uri: impl TryInto<Uri>) -> Self {
        Self(uri.try_into().map(|uri| (uri, HeaderMap::new())).map_err(|_| "is not a URI"))
    }

    /// Adds a header to every request that goes to this member. The group reports a bad one.
    pub fn header(self, name: impl TryInto<HeaderName>, value: impl TryInto<HeaderValue>) -> Self {
        Self(self.0.and_then(|(uri, mut headers)| {
            let name = name.try_into().map_err(|_| "has a header whose name is invalid")?;
            let invalid =
                "has a header whose value holds a line break or another control character";
            let mut value = value.try_into().map_err(|_| invalid)?;
            value.set_sensitive(true);
            headers.try_append(name, value).map_err(|_| "has too many headers")?;
            Ok((uri, headers))
        }))
    }
}

impl<U: TryInto<Uri>> From<U> for Endpoint {
    fn from(uri: U) -> Self {
        Self::new(uri)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origin = self.0.as_ref().ok().and_then(|(uri, _)| name_of(uri));
        f.debug_struct("Endpoint").field("origin", &origin).finish_non_exhaustive()
    }
}

pub(crate) struct Member {
    /// Its origin, spelled as every client would.
    base: Uri,
    /// Empty, or whole segments with no slash at the end.
    pub(super) prefix: Box<str>,
    headers: HeaderMap,
    pub(crate) origin: Key,
    /// Members may share an origin, so this also covers the prefix and the headers.
    pub(crate) key: Key,
    /// A hash of the origin and the prefix that can be stored.
    pub(crate) place: u64,
    pub(crate) name: Arc<str>,
    pub(super) in_flight: AtomicU32,
}

impl Member {
    pub(super) fn new(endpoint: Endpoint) -> Result<Self, &'static str> {
        let (uri, headers) = endpoint.0?;
        let (Some(_), Some(authority), Some(origin)) =
            (uri.scheme(), uri.authority(), Origin::of_uri(&uri))
        else {
            return Err("needs a scheme and a host, as in http://host:8080");
        };
        let port = authority.as_str().strip_prefix(authority.host()).unwrap_or("");
        match () {
            () if authority.as_str().contains('@') => return Err("must not have userinfo"),
            () if authority.host().is_empty() => return Err("has no host"),
            () if authority.host().len() > 255 => return Err("has a host that is too long"),
            () if !port.is_empty() && uri.port().is_none() => return Err("has a bad port"),
            () if uri.query().is_some() => return Err("must not have a query"),
            () if has_dot_segment(uri.path()) => return Err("must not have . or .. in its path"),
            () => {}
        }
        let (name, prefix) = (origin.name(), uri.path().trim_end_matches('/'));
        let key = origin.key().with_tenant(Key::hash_of(|mut hasher| {
            (prefix, Vec::from_iter(&headers)).hash(&mut hasher)
        }));
        Ok(Self {
            base: name.parse().map_err(|_| "is not a URI")?,
            prefix: prefix.into(),
            headers,
            origin: origin.key(),
            key,
            place: stable_hash(&[&name, prefix].concat()),
            name,
            in_flight: AtomicU32::new(0),
        })
    }

    pub(crate) fn has_headers(&self) -> bool {
        !self.headers.is_empty()
    }

    /// Whether it is just an origin, so that a request can move by its address alone.
    pub(crate) fn is_plain(&self) -> bool {
        self.prefix.is_empty() && !self.has_headers()
    }

    /// Moves `uri` to this member. The first `prefix_len` bytes of its path are another's prefix.
    pub(crate) fn address(&self, uri: &mut Uri, prefix_len: usize) {
        let (mut parts, path) = (self.base.clone().into_parts(), uri.path_and_query());
        parts.path_and_query = match path {
            Some(path) if prefix_len == 0 && self.prefix.is_empty() => Some(path.clone()),
            _ => {
                let rest = path.and_then(|path| path.as_str().get(prefix_len..)).unwrap_or("");
                let root = if self.prefix.is_empty() && !rest.starts_with('/') {
                    "/"
                } else {
                    &self.prefix
                };
                [root, rest].concat().try_into().ok()
            }
        };
        // One that has become too long stays as it is, and so gets none of the member's headers.
        if let Ok(moved) = Uri::from_parts(parts) {
            *uri = moved;
        }
    }

    /// Whether a request for `uri` goes to this member.
    pub(crate) fn receives(&self, uri: &Uri) -> bool {
        Origin::of_uri(uri).map(Origin::key) == Some(self.origin)
            && (self.prefix.is_empty()
                || is_under(uri.path().as_bytes(), &self.prefix) && !has_dot_segment(uri.path()))
    }

    pub(crate) fn set_headers(&self, headers: &mut HeaderMap) {
        self.headers.keys().for_each(|name| _ = headers.remove(name));
        self.headers.iter().for_each(|(name, value)| _ = headers.try_append(name, value.clone()));
    }
}

/// Removes the headers that were meant for the origin which the request named.
pub(crate) fn remove_secrets(headers: &mut HeaderMap) {
    let is_secret = |(name, value): &(&HeaderName, &HeaderValue)| {
        value.is_sensitive() || *name == COOKIE || CREDENTIALS.contains(&name.as_str().as_bytes())
    };
    for name in Vec::from_iter(headers.iter().filter(is_secret).map(|(name, _)| name.clone())) {
        headers.remove(name);
    }
}

/// Whether `prefix` is a run of whole segments at the start of `path`.
pub(super) fn is_under(path: &[u8], prefix: &str) -> bool {
    prefix.is_empty() || matches!(path.strip_prefix(prefix.as_bytes()), Some([] | [b'/', ..]))
}

/// Whether a server might find `.` or `..` in the path, and so leave its prefix. Some decode a path
/// more than once, take a backslash for a slash, or ignore what follows a semicolon.
pub(super) fn has_dot_segment(path: impl AsRef<[u8]>) -> bool {
    let (mut decoded, hex) = (Vec::new(), |digit: u8| char::from(digit).to_digit(16));
    for &byte in path.as_ref() {
        decoded.push(byte);
        while let [.., b'%', high, low] = decoded[..]
            && let Some((high, low)) = hex(high).zip(hex(low))
        {
            decoded.truncate(decoded.len() - 3);
            decoded.push((high * 16 + low) as u8);
        }
    }
    let mut segments = decoded.split(|byte| b"/\\".contains(byte));
    segments.any(|segment| matches!(segment.split(|&byte| byte == b';').next(), Some(b"." | b"..")))
}
