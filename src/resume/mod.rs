//! Resumes a download whose body is cut or stalls.

mod body;
mod from;
mod part;
mod range;
mod rest;
mod source;

use std::{
    error::Error,
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{
    Method, Request, Response, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_RANGE},
};
use http_body::Body;
use tower::{BoxError, Layer, Service, ServiceExt};

pub use self::{body::ResumeBody, from::ResumeFrom};
use self::{
    range::{Span, Version},
    rest::{Rest, Timeouts},
    source::{SOURCE, Source},
};
use crate::{
    call::{WRITE_SILENCE, events::OnResume},
    replay::{Replayable, Replayer, RequestHead},
    settings::RetryOptions,
    stats::RetryStats,
};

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
        let from = request.extensions_mut().remove::<ResumeFrom>().filter(|from| from.offset > 0);
        let mut again = is_get.then(|| keep(service, &mut request)).flatten();
        // Without the means to start over, the request goes as it is and gets the whole file.
        let held = from.filter(|_| again.is_some()).and_then(|from| {
            let ((version, source), start) = (from.split()?, from.offset);
            let wanted = Span { start, ..Span::default() };
            version.ask(&wanted, request.headers_mut()).ok().map(|()| (version, source, wanted))
        });
        let Self { mut timeouts, on_resume } = self.clone();
        if !request.method().is_idempotent() {
            // Its answer cannot be had again.
            timeouts.patience = timeouts.patience.max(WRITE_SILENCE);
        }
        let asked = request.uri().clone();
        let response = service.call(request);
        async move {
            let mut response = response.await?;
            let mut source = Source::mark(&mut response, &asked);
            let mut continued = None;
            if let (Some((version, held_source, wanted)), Some((service, head, body))) =
                (held, &mut again)
                && matches!(response.status().as_u16(), 206 | 416)
            {
                if response.headers().get(SOURCE) == held_source.as_ref() {
                    continued = continue_from(&mut response, &version, &wanted)
                        .map(|holds| (version, holds, wanted.start));
                }
                if let (None, Some(body)) = (&continued, body.copy()) {
                    drop(response);
                    response =
                        service.clone().oneshot(Request::from_parts(head.to_parts(), body)).await?;
                    source = Source::mark(&mut response, &asked);
                }
            }
            let (head, body) = response.into_parts();
            let requests = head.extensions.get().map_or(1, RetryStats::attempts);
            let rest =
                |version| Some(Rest::new(again?, (version, source), on_resume, timeouts, requests));
            let body = match continued {
                Some((version, holds, from)) => {
                    ResumeBody::new(body, holds, from, rest(version), timeouts).until_the_end()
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

/// The means to send `request` again at any time, if that is safe and its body is in memory.
fn keep<S: Clone, B: Replayable>(
    service: &S,
    request: &mut Request<B>,
) -> Option<(S, RequestHead, Replayer<B>)> {
    let replay = Some(request.body().replay()).filter(|replay| replay.is_in_memory())?;
    if RetryOptions::of(request.extensions()).safe_to_repeat == Some(false) {
        return None;
    }
    let head = RequestHead::of(request);
    let body = Replayer::new(&head, request.body_mut(), Some(replay), 0);
    body.is_in_memory().then(|| (service.clone(), head, body))
}

/// Makes a 206 that holds the `wanted` bytes describe all of them, and gives what it really holds.
fn continue_from<R: Body>(
    response: &mut Response<R>,
    version: &Version,
    wanted: &Span,
) -> Option<Span> {
    let exact = response.body().size_hint().exact();
    let holds = version.check(wanted, StatusCode::PARTIAL_CONTENT, response.headers(), exact).ok();
    let holds = holds.filter(|_| response.status() == StatusCode::PARTIAL_CONTENT)?;
    let (total, headers) = (holds.total?, response.headers_mut());
    let range = format!("bytes {}-{}/{total}", wanted.start, total - 1).try_into().ok()?;
    headers.try_insert(CONTENT_RANGE, range).ok()?;
    headers.try_insert(CONTENT_LENGTH, (total - wanted.start).into()).ok().map(|_| holds)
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

impl fmt::Debug for ResumeLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResumeLayer")
            .field("stall_timeout", &self.timeouts.stall)
            .field("patience", &self.timeouts.patience)
            .finish_non_exhaustive()
    }
}
