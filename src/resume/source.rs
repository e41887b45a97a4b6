//! Where a response really came from. A validator holds only within one URL (RFC 9110, section
//! 8.8.1), and a redirect may lead to another file each time.

use http::{HeaderName, Response, Uri};
use tower_http::follow_redirect::RequestUri;

/// Carries a digest of the source to `ResumeFrom::validator`, which sees only headers.
pub(super) const SOURCE: HeaderName = HeaderName::from_static("x-resume-source");

/// A URL without its query, which a signed link changes for each request.
#[derive(PartialEq)]
pub(super) struct Source(String);

impl Source {
    /// The source of a response to a request for `asked`.
    pub(super) fn of<R>(response: &Response<R>, asked: &Uri) -> Self {
        Self::at(response.extensions().get().map_or(asked, |RequestUri(uri)| uri))
    }

    fn at(uri: &Uri) -> Self {
        let (scheme, host) = (uri.scheme_str().unwrap_or(""), uri.host().unwrap_or(""));
        Self(
            [
                scheme,
                "://",
                host,
                ":",
                uri.port().as_ref().map_or("", |port| port.as_str()),
                uri.path(),
            ]
            .concat(),
        )
    }

    /// Whether the two may be mirrors of one file.
    pub(super) fn has_same_name(&self, other: &Self) -> bool {
        self.0.rsplit('/').next() == other.0.rsplit('/').next()
    }

    /// As [`of`](Self::of), and says so in the headers unless it is what was `asked`.
    pub(super) fn mark<R>(response: &mut Response<R>, asked: &Uri) -> Self {
        let source = Self::of(response, asked);
        if source != Self::at(asked) {
            // FNV-1a, since the digest is stored and so must not change between builds.
            let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
            let digest = source.0.bytes().fold(0xcbf2_9ce4_8422_2325, step);
            _ = response.headers_mut().try_insert(SOURCE, digest.into());
        }
        source
    }
}
