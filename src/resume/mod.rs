//! Resumes a download whose body is cut or stalls.

mod body;
mod range;
mod source;

use std::{
    error::Error,
    fmt,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{Method, Request, Response};
use http_body::Body;
use tower::{BoxError, Layer, Service};

pub use self::body::ResumeBody;
use self::{
    range::{Span, Version},
    source::Source,
};
use crate::{
    policy::cause::DynError,
    replay::head::RequestHead,
    replay::{Replayable, Resend},
    settings::RetryOptions,
};

type OnResume = dyn Fn(u64, &DynError) + Send + Sync;

/// Asks for the rest of a GET's body when it fails or stalls, so that the caller reads one unbroken
/// body. Put it above a [`RetryLayer`](crate::RetryLayer), and below redirects and decompression.
///
/// It resumes only a response with a strong validator and a known length, and never joins two
/// versions of a file. Any other body passes through with its own error. Three tries in a row
/// without a new byte end the download. Nothing is buffered.
///
/// ```
/// use tower::ServiceBuilder;
/// use tower_http_retry::{ResumeLayer, RetryLayer};
///
/// let stack = ServiceBuilder::new().layer(ResumeLayer::default()).layer(RetryLayer::default());
/// ```
#[derive(Clone)]
#[must_use]
pub struct ResumeLayer {
    stall_timeout: Duration,
    on_resume: Option<Arc<OnResume>>,
}

impl Default for ResumeLayer {
    fn default() -> Self {
        Self { stall_timeout: Duration::from_secs(30), on_resume: None }
    }
}

impl ResumeLayer {
    /// How long a body, or the answer to a request for its rest, may be silent, or `None`.
    /// The default is 30 s. Time in which the caller is not reading does not count.
    pub fn stall_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.stall_timeout = timeout.into().unwrap_or(Duration::MAX);
        self
    }

    /// Runs before each request for the rest, with its offset in the file and what went wrong.
    pub fn on_resume(
        mut self,
        hook: impl Fn(u64, &(dyn Error + 'static)) + Send + Sync + 'static,
    ) -> Self {
        self.on_resume = Some(Arc::new(hook));
        self
    }
}

impl<S> Layer<S> for ResumeLayer {
    type Service = Resume<S>;

    fn layer(&self, inner: S) -> Resume<S> {
        Resume { inner, layer: self.clone() }
    }
}

/// The service that [`ResumeLayer`] makes. Errors before the response head are the inner service's.
#[derive(Clone, Debug)]
pub struct Resume<S> {
    inner: S,
    layer: ResumeLayer,
}

impl<S, B, R> Service<Request<B>> for Resume<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
    B: Replayable + Send,
    R: Body + Send + 'static,
{
    type Response = Response<ResumeBody<R>>;
    type Error = S::Error;
    type Future = std::pin::Pin<Box<dyn Future<Output = Result<Self::Response, S::Error>> + Send>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let get = request.method() == Method::GET;
        let repeatable =
            get && RetryOptions::of(request.extensions()).safe_to_repeat != Some(false);
        let again = repeatable.then(|| Resend::in_memory(request.body_mut())).flatten();
        let again = again.map(|body| (self.inner.clone(), RequestHead::of(&request), body));
        let response = self.inner.call(request);
        let ResumeLayer { stall_timeout, on_resume } = self.layer.clone();
        Box::pin(async move {
            let (head, body) = response.await?.into_parts();
            let span =
                Span::of(head.status, &head.headers, body.size_hint().exact()).filter(|_| get);
            let source = again.filter(|_| span.is_some()).and_then(|(service, request, body)| {
                Some(Source::new(service, request, body, Version::of(&head.headers)?, on_resume))
            });
            Ok(Response::from_parts(head, ResumeBody::new(body, span, source, stall_timeout)))
        })
    }
}

impl fmt::Debug for ResumeLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResumeLayer")
            .field("stall_timeout", &self.stall_timeout)
            .finish_non_exhaustive()
    }
}
