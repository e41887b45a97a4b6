//! Going on from bytes that the caller already holds.

use http::{HeaderMap, HeaderValue};

use super::{
    range::{Version, declared_length},
    source::SOURCE,
};

/// Stands between a validator and the digest of its source. No ETag or date holds it.
const SEPARATOR: &[u8] = b" \t";

/// A request extension with which a [`ResumeLayer`](crate::ResumeLayer) goes on from bytes that you
/// already hold, such as those of an earlier run.
///
/// The status says what you get. With 206, the body is the rest of the same version, from your
/// offset to the end. With 200, it is the whole file, and you must start over.
///
/// ```
/// use tower_http_retry::ResumeFrom;
///
/// # fn run(response: http::Response<()>, bytes_held: u64) -> Option<()> {
/// // Store this beside the bytes.
/// let validator = ResumeFrom::validator(response.headers())?;
///
/// // Later:
/// let request = http::Request::get("https://example.com/big.iso")
///     .extension(ResumeFrom::new(bytes_held, validator));
/// # None }
/// ```
#[derive(Clone)]
pub struct ResumeFrom {
    pub(super) offset: u64,
    validator: HeaderValue,
}

impl ResumeFrom {
    /// Goes on after the first `offset` bytes of the version that `validator` names.
    pub fn new(offset: u64, validator: HeaderValue) -> Self {
        Self { offset, validator }
    }

    /// The validator of a response whose bytes can be gone on from later: it has a strong one, a
    /// length and no content coding. After a redirect it also stands for the URL that answered.
    pub fn validator(headers: &HeaderMap) -> Option<HeaderValue> {
        // A body that was decoded on the way has lost its length.
        declared_length(headers)?;
        let version = Version::of(headers).filter(|version| !version.is_encoded())?;
        let source = headers.get(SOURCE).map(HeaderValue::as_bytes);
        let parts = Vec::from_iter([version.validator().as_bytes()].into_iter().chain(source));
        parts.join(SEPARATOR).try_into().ok()
    }

    /// The version of the bytes that are held, and the digest of their source if it was not the
    /// URL that was asked for.
    pub(super) fn split(&self) -> Option<(Version, Option<HeaderValue>)> {
        let bytes = self.validator.as_bytes();
        let Some(at) = bytes.windows(SEPARATOR.len()).rposition(|run| run == SEPARATOR) else {
            return Some((Version::named(&self.validator)?, None));
        };
        let source = bytes[at + SEPARATOR.len()..].try_into().ok()?;
        Some((Version::named(&bytes[..at].try_into().ok()?)?, Some(source)))
    }
}

impl std::fmt::Debug for ResumeFrom {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ResumeFrom").field("offset", &self.offset).finish_non_exhaustive()
    }
}
