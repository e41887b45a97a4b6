//! Where a response really came from. A validator holds only within one URL (RFC 9110, section
//! 8.8.1), and a redirect or a group may lead to another file each time.

use http::{HeaderName, HeaderValue, Request, Response, Uri};
use tower_http::follow_redirect::RequestUri;

use crate::{call::neighbours::Mirror, host::stable_hash};

/// Carries a digest of the source to `ResumeFrom::validator`, which sees only headers.
pub(super) const SOURCE: HeaderName = HeaderName::from_static("x-resume-source");

/// A response extension with the place of the group's member that answered.
#[derive(Clone, Copy)]
struct AnsweredBy(u64);

#[derive(PartialEq)]
pub(super) struct Source {
    /// The final URL, unless it is the one that was asked for. It has no query, which a signed link
    /// changes for each request.
    redirected_to: Option<String>,
    pub(super) member: Option<u64>,
}

/// Sends `request` to `member` if it is in a group that has it. Its response must pass through the
/// function that this gives, to have a [`Source`].
pub(super) fn trace<B, R>(
    request: &mut Request<B>,
    member: Option<u64>,
) -> impl FnOnce(Response<R>) -> Response<R> + use<B, R> {
    let mirror = Mirror::new(member);
    request.extensions_mut().insert(mirror.clone());
    move |mut response| {
        if let Some(member) = mirror.answered() {
            response.extensions_mut().insert(AnsweredBy(member));
        }
        response
    }
}

impl Source {
    /// The source of a response to a request for `asked`.
    pub(super) fn of<R>(response: &Response<R>, asked: &Uri) -> Self {
        let spell = |uri: &Uri| {
            let (scheme, host) = (uri.scheme_str().unwrap_or(""), uri.host().unwrap_or(""));
            format!("{scheme}://{host}:{}{}", uri.port_u16().unwrap_or(0), uri.path())
        };
        let answered =
            response.extensions().get().map(|RequestUri(uri)| uri).filter(|uri| *uri != asked);
        Self {
            redirected_to: answered.map(spell).filter(|url| *url != spell(asked)),
            member: response.extensions().get().map(|&AnsweredBy(member)| member),
        }
    }

    /// Whether the two may be mirrors of one file.
    pub(super) fn has_same_name(&self, other: &Self, asked: &Uri) -> bool {
        let [ours, theirs] =
            [self, other].map(|it| it.redirected_to.as_deref().unwrap_or(asked.path()));
        ours.rsplit('/').next() == theirs.rsplit('/').next()
    }

    pub(super) fn digest(&self) -> Digest {
        Digest { url: self.redirected_to.as_deref().map(stable_hash), member: self.member }
    }
}

/// A source as it can be stored. The default is the URL that was asked for, answering by itself.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Digest {
    url: Option<u64>,
    pub(super) member: Option<u64>,
}

impl Digest {
    pub(super) fn to_header(self) -> Option<HeaderValue> {
        (self != Self::default()).then_some(())?;
        let hashes =
            [self.url, self.member].map(|hash| hash.map(|it| it.to_string()).unwrap_or_default());
        hashes.join("-").try_into().ok()
    }

    pub(super) fn parse(text: &[u8]) -> Option<Self> {
        let (url, member) = str::from_utf8(text).ok()?.split_once('-')?;
        let hash =
            |text: &str| if text.is_empty() { Some(None) } else { text.parse().ok().map(Some) };
        Some(Self { url: hash(url)?, member: hash(member)? })
    }
}
