//! Going on from bytes that the caller already holds.

use http::{
    HeaderMap, HeaderValue, Response, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_RANGE},
};
use http_body::Body;
use tower::Service;

use super::{
    range::{Span, Version, declared_length, unsatisfied_length},
    rest::Again,
    source::{Digest, SOURCE, Source},
};
use crate::replay::Replayable;

/// Stands between a validator and the digest of its source. No ETag or date holds it.
const SEPARATOR: &[u8] = b" \t";

/// A request extension with which a [`ResumeLayer`](crate::ResumeLayer) goes on from bytes that you
/// already hold, such as those of an earlier run.
///
/// The status says what you get. With 206, the body is the rest of the same version, from your
/// offset to the end, which may be nothing. With 200, it is the whole file, and you must start over.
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
    offset: u64,
    validator: HeaderValue,
}

impl ResumeFrom {
    /// Goes on after the first `offset` bytes of the version that `validator` names.
    pub fn new(offset: u64, validator: HeaderValue) -> Self {
        Self { offset, validator }
    }

    /// The validator of a response whose bytes can be gone on from later: it has a strong one, a
    /// length and no content coding. After a redirect, or in a group, it also stands for the URL
    /// that answered.
    pub fn validator(headers: &HeaderMap) -> Option<HeaderValue> {
        // A body that was decoded on the way has lost its length.
        declared_length(headers)?;
        let version = Version::of(headers).filter(|version| !version.is_encoded())?;
        let source = headers.get(SOURCE).map(HeaderValue::as_bytes);
        let parts = Vec::from_iter([version.validator().as_bytes()].into_iter().chain(source));
        parts.join(SEPARATOR).try_into().ok()
    }

    /// The version of the bytes that are held, and where they came from.
    fn split(&self) -> Option<(Version, Digest)> {
        let bytes = self.validator.as_bytes();
        let Some(at) = bytes.windows(SEPARATOR.len()).rposition(|run| run == SEPARATOR) else {
            return Some((Version::named(&self.validator)?, Digest::default()));
        };
        let source = Digest::parse(&bytes[at + SEPARATOR.len()..])?;
        Some((Version::named(&bytes[..at].try_into().ok()?)?, source))
    }
}

debug_shows!(ResumeFrom, |it| offset: it.offset);

/// Bytes that the caller holds, whose rest has been asked for.
pub(super) struct Held {
    pub(super) offset: u64,
    pub(super) version: Version,
    pub(super) source: Digest,
}

impl Held {
    /// Turns a request's headers into those that ask for the rest, if that can be done.
    pub(super) fn ask(from: &ResumeFrom, headers: &mut HeaderMap) -> Option<Self> {
        let (version, source) = from.split().filter(|_| from.offset > 0)?;
        version.ask(&Span::from(from.offset), headers).ok()?;
        Some(Self { offset: from.offset, version, source })
    }

    /// Turns the first `response` into the rest, with what its body holds, or else into the whole file.
    pub(super) async fn settle<S, B, R>(
        self,
        mut response: Response<R>,
        again: &mut Again<S, B>,
    ) -> Result<(Response<R>, Option<(Self, Span)>), S::Error>
    where
        S: Service<http::Request<B>, Response = Response<R>> + Clone,
        B: Replayable,
        R: Body,
    {
        let mut wanted = Span::from(self.offset);
        let may_be_whole = response.status() == StatusCode::RANGE_NOT_SATISFIABLE
            && unsatisfied_length(response.headers()) == Some(self.offset);
        if may_be_whole && !self.version.is_named_by(response.headers()) {
            // Not every server honours `If-Range`, so the last byte must show the version.
            let mut head = again.head.to_parts();
            wanted.start -= 1;
            if self.version.ask(&wanted, &mut head.headers).is_ok() {
                drop(response);
                response = again.send(head, self.source.member).await?;
            }
        }
        let (headers, exact) = (response.headers(), response.body().size_hint().exact());
        let holds = match response.status() {
            StatusCode::PARTIAL_CONTENT => {
                self.version.check(&wanted, response.status(), headers, exact).ok()
            }
            StatusCode::RANGE_NOT_SATISFIABLE => (may_be_whole && wanted.start == self.offset)
                .then_some(Span { end: Some(self.offset), total: Some(self.offset), ..wanted }),
            _ => return Ok((response, None)),
        };
        let holds =
            holds.filter(|_| Source::of(&response, again.head.uri()).digest() == self.source);
        if holds.and_then(|holds| self.describe_rest(&mut response, holds.total?)).is_some() {
            return Ok((response, holds.map(|holds| (self, holds))));
        }
        drop(response);
        Ok((again.send(again.head.to_parts(), None).await?, None))
    }

    /// Makes a response's head that of all the rest of a file of `total` bytes.
    fn describe_rest<R>(&self, response: &mut Response<R>, total: u64) -> Option<()> {
        let (len, headers) = (total.checked_sub(self.offset)?, response.headers_mut());
        let range =
            if len == 0 { "*".to_owned() } else { format!("{}-{}", self.offset, total - 1) };
        headers
            .try_insert(CONTENT_RANGE, format!("bytes {range}/{total}").try_into().ok()?)
            .ok()?;
        headers.try_insert(CONTENT_LENGTH, len.into()).ok()?;
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
        Some(())
    }
}
