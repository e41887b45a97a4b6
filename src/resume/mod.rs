//! Resumes a download whose body is cut or stalls.

mod body;
mod from;
mod part;
mod range;
mod rest;
mod source;

use std::{
    error::Error,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{Method, Request, Response};
use http_body::Body;
use tower::{BoxError, Layer, Service};

pub use self::{body::ResumeBody, from::ResumeFrom};
use self::{
    from::Held,
    range::{Span, Version},
    rest::{Again, OnResume, Rest, Timeouts},
    source::{SOURCE, Source, trace},
};
use crate::{call::WRITE_SILENCE, replay::Replayable, stats::RetryStats};

/// Asks for the rest of a GET's body when it fails or stalls, so that the caller reads one unbroken
/// body. Put it above redirects and a [`RetryLayer`](crate::RetryLayer), and below decompression.
///
/// It resumes a response with a strong validator, and never joins two versions of a file. Any other
/// body passes through with its own error. Nothing is buffered.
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
    timeouts: Timeouts,
    on_resume: Option<Arc<OnResume>>,
}

impl Default for ResumeLayer {
    fn default() -> Self {
        Self {
            timeouts: Timeouts { stall: None, patience: Duration::from_secs(120) },
            on_resume: None,
        }
    }
}

impl ResumeLayer {
    /// How long a download may go without a new byte, or `None`. The default is 2 minutes.
    ///
    /// Until then it keeps asking for the rest, with a backoff of up to 5 s.
    pub fn patience(mut self, patience: impl Into<Option<Duration>>) -> Self {
        self.timeouts.patience = patience.into().unwrap_or(Duration::MAX);
        self
    }

    /// How long any body may be silent before it is cut, or `None`. Time in which the caller is not
    /// reading does not count.
    ///
    /// By default, a body that is silent for 30 s is kept while its rest is asked for, and one that
    /// cannot be resumed is cut only when the [`patience`](Self::patience) is over.
    pub fn stall_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.timeouts.stall = Some(timeout.into().unwrap_or(Duration::MAX));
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

    /// Sends `request` through `service`, which is ready.
    pub(crate) fn send<S, B, R>(
        &self,
        service: &mut S,
        mut request: Request<B>,
    ) -> impl Future<Output = Result<Response<ResumeBody<R>>, S::Error>> + Send + use<S, B, R>
    where
        S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>, Future: Send>
            + Clone
            + Send
            + 'static,
        B: Replayable + Send,
        R: Body + Send + 'static,
    {
        let is_get = request.method() == Method::GET;
        let from = request.extensions_mut().remove::<ResumeFrom>();
        let mut again = is_get.then(|| Again::keep(service, &mut request)).flatten();
        // Without the means to start over, the request goes as it is and gets the whole file.
        let held = from
            .filter(|_| again.is_some())
            .and_then(|from| Held::ask(&from, request.headers_mut()));
        let Self { mut timeouts, on_resume } = self.clone();
        if !request.method().is_idempotent() {
            // Its answer cannot be had again.
            timeouts.patience = timeouts.patience.max(WRITE_SILENCE);
        }
        let traced = trace(&mut request, held.as_ref().and_then(|held| held.source.member));
        let response = service.call(request);
        async move {
            let (mut response, mut continued) = (traced(response.await?), None);
            if let (Some(held), Some(again)) = (held, &mut again) {
                (response, continued) = Box::pin(held.settle(response, again)).await?;
            }
            let source = again.as_ref().map(|again| Source::of(&response, again.head.uri()));
            let (mut head, body) = response.into_parts();
            if let Some(digest) = source.as_ref().and_then(|source| source.digest().to_header()) {
                _ = head.headers.try_insert(SOURCE, digest);
            }
            let requests = head.extensions.get().map_or(1, RetryStats::attempts);
            let rest = |version| {
                Some(Rest::new(again?, (version, source?), on_resume, timeouts, requests))
            };
            let body = match continued {
                Some((held, holds)) => {
                    ResumeBody::new(body, holds, held.offset, rest(held.version), timeouts)
                        .until_the_end()
                }
                None => {
                    let holds = Span::of(head.status, &head.headers, body.size_hint().exact())
                        .filter(|_| is_get);
                    let rest = holds.and_then(|_| rest(Version::of(&head.headers)?));
                    let holds = holds.unwrap_or_default();
                    ResumeBody::new(body, holds, holds.start, rest, timeouts)
                }
            };
            Ok(Response::from_parts(head, body))
        }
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
    pub(crate) inner: S,
    pub(crate) layer: ResumeLayer,
}

impl<S> Resume<S> {
    inner_accessors!();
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
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, S::Error>> + Send>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        Box::pin(self.layer.send(&mut self.inner, request))
    }
}

debug_shows!(ResumeLayer, |it| stall_timeout: it.timeouts.stall, patience: it.timeouts.patience);
