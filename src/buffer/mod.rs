//! Reads the whole response within the attempt, so that a cut or stalled body can be retried.

mod body;
mod events;

use std::{
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use http::{
    HeaderMap, Method, Request, Response, StatusCode,
    header::{CONTENT_ENCODING, CONTENT_TYPE},
};
use http_body::Body;
use tower::{BoxError, Layer, Service};

pub use self::body::BufferedBody;
use self::{
    body::Rest,
    events::{FirstEvent, Scanner},
};
use crate::{
    call::neighbours::response_moved,
    error::{BoxFuture, Explained},
    policy::{FailedStream, WholeBody, explain},
    replay::ReplayBody,
    time::{FRAMES_PER_POLL, Time, Timer},
};

const DEFAULT_LIMIT: usize = 16 * 1024 * 1024;
/// A failure's head says what matters, so its body is not waited for through a longer silence.
const FAILURE_SILENCE: Duration = Duration::from_secs(5);

/// Reads each response's whole body before returning it. Put it below a
/// [`RetryLayer`](crate::RetryLayer), for API calls.
///
/// A body that is cut or stalls is then a failed attempt, which the timeouts cover, and a policy
/// can read the body with [`ResponseHead::body`](crate::ResponseHead::body). Trailers and
/// extensions are kept, and upgrades pass through. Do not use it for endless or very large bodies.
///
/// If the status is not 2xx, the head decides: a body that is cut, too long or silent for 5 s is
/// passed on as it is, with what was read in front.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct BufferResponseLayer {
    limit: usize,
    until_first_event: bool,
}

impl Default for BufferResponseLayer {
    fn default() -> Self {
        Self { limit: DEFAULT_LIMIT, until_first_event: false }
    }
}

impl BufferResponseLayer {
    /// Like the default, but holds a `text/event-stream` only until its first event with content,
    /// and then passes it on byte for byte. It is for generated answers, such as an LLM's.
    ///
    /// A stream that breaks, stalls or has an error before its content is a failed attempt. See
    /// the [guide](crate::guide::retries).
    pub fn until_first_event() -> Self {
        Self { until_first_event: true, ..Self::default() }
    }

    /// The most to hold, in bytes. The default is 16 MiB. A larger body is an error that is not
    /// retried, and an event stream is passed on from there.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = bytes;
        self
    }

    /// Reads the response to a request with this `method`.
    #[inline]
    pub(crate) async fn read<R>(
        self,
        method: &Method,
        response: Response<R>,
    ) -> Result<Response<BufferedBody>, BoxError>
    where
        R: Body<Error: Into<BoxError>> + Send + 'static,
    {
        let (mut head, body) = response.into_parts();
        let status = head.status;
        let is_stream =
            self.until_first_event && status.is_success() && is_event_stream(&head.headers);
        if status == StatusCode::SWITCHING_PROTOCOLS
            || method == Method::CONNECT && status.is_success()
            || is_stream && is_compressed(&head.headers)
        {
            let rest = Some(Rest::Live(ReplayBody::new(body)));
            return Ok(Response::from_parts(
                head,
                BufferedBody { rest, ..BufferedBody::default() },
            ));
        }
        // On HTTP/2 their size hint is that of the body which they stand for.
        let is_bodiless = method == Method::HEAD || matches!(status.as_u16(), 204 | 304);
        let declared = if is_bodiless || is_stream { 0 } else { body.size_hint().lower() };
        let mut reader = Reader { limit: self.limit, declared, ..Reader::default() };
        let rest = if is_stream {
            let (first, rest) = Box::pin(reader.read_first_event(ReplayBody::new(body))).await?;
            if first == Some(FirstEvent::Error) {
                head.extensions.insert(FailedStream);
            }
            rest
        } else if status.is_success() {
            let mut body = pin!(body);
            match std::future::poll_fn(|cx| reader.poll(body.as_mut(), |_| false, cx)).await {
                Ok(()) => None,
                Err(Some(error)) => return Err(explain("the response body failed", error)),
                Err(None) => {
                    let limit = self.limit;
                    return Err(Explained::permanent(format!(
                        "the response body is over the buffer limit of {limit} bytes"
                    )));
                }
            }
        } else {
            Box::pin(reader.read_failure(ReplayBody::new(body))).await
        };
        let data = if reader.joined.is_empty() { reader.first } else { reader.joined.freeze() };
        if rest.is_none() || is_stream {
            head.extensions.insert(WholeBody(data.clone()));
        }
        Ok(Response::from_parts(head, BufferedBody { data, trailers: reader.trailers, rest }))
    }
}

fn is_event_stream(headers: &HeaderMap) -> bool {
    let kind = headers
        .get(CONTENT_TYPE)
        .and_then(|value| value.as_bytes().split(|&byte| byte == b';').next());
    kind.is_some_and(|kind| kind.trim_ascii().eq_ignore_ascii_case(b"text/event-stream"))
}

fn is_compressed(headers: &HeaderMap) -> bool {
    let mut codings = headers.get_all(CONTENT_ENCODING).iter();
    codings.any(|coding| !coding.is_empty() && !coding.as_bytes().eq_ignore_ascii_case(b"identity"))
}

impl<S> Layer<S> for BufferResponseLayer {
    type Service = BufferResponse<S>;

    fn layer(&self, inner: S) -> Self::Service {
        BufferResponse { inner, layer: *self }
    }
}

/// The service that [`BufferResponseLayer`] makes.
#[derive(Clone, Debug)]
pub struct BufferResponse<S> {
    pub(crate) inner: S,
    pub(crate) layer: BufferResponseLayer,
}

impl<S> BufferResponse<S> {
    inner_accessors!();
}

impl<S, B, R> Service<Request<B>> for BufferResponse<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>, Future: Send + 'static>,
    R: Body<Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<BufferedBody>;
    type Error = BoxError;
    type Future = BoxFuture<Self::Response>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (layer, method) = (self.layer, request.method().clone());
        let response = self.inner.call(request);
        Box::pin(async move {
            let response = response.await.map_err(Into::into)?;
            layer.read(&method, response).await
        })
    }
}

#[derive(Default)]
struct Reader {
    limit: usize,
    declared: u64,
    /// A body that arrives in one frame is not copied.
    first: Bytes,
    joined: BytesMut,
    trailers: Option<Box<HeaderMap>>,
}

impl Reader {
    fn len(&self) -> usize {
        self.first.len() + self.joined.len()
    }

    /// Reads to the end. The error is the body's, or `None` if the reading stopped short: at the
    /// limit, or since the bytes so far are `enough`.
    #[inline]
    fn poll(
        &mut self,
        mut body: Pin<&mut impl Body<Error: Into<BoxError>>>,
        mut enough: impl FnMut(&[u8]) -> bool,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Option<BoxError>>> {
        for _ in 0..FRAMES_PER_POLL {
            let held = if self.joined.is_empty() { &self.first[..] } else { &self.joined[..] };
            if enough(held) || self.declared.max(held.len() as u64) > self.limit as u64 {
                return Poll::Ready(Err(None));
            }
            let Some(frame) = ready!(body.as_mut().poll_frame(cx)) else {
                return Poll::Ready(Ok(()));
            };
            match frame.map_err(|error| Some(error.into()))?.into_data() {
                Ok(data) if data.has_remaining() => self.push(data),
                Ok(_) => {}
                Err(frame) => self.trailers = frame.into_trailers().ok().map(Box::new),
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    #[inline]
    fn push(&mut self, mut data: impl Buf) {
        response_moved();
        if self.len() == 0 {
            self.first = data.copy_to_bytes(data.remaining());
            return;
        }
        if self.joined.is_empty() {
            // A declared length is only a claim, so it gets no more than the default limit.
            self.joined.reserve(self.declared.min(DEFAULT_LIMIT as u64) as usize);
            self.joined.put(std::mem::take(&mut self.first));
        }
        self.joined.put(data);
    }

    /// Reads until the first event that counts, and gives what is left if the stream goes on.
    async fn read_first_event(
        &mut self,
        mut body: ReplayBody,
    ) -> Result<(Option<FirstEvent>, Option<Rest>), BoxError> {
        let (mut scanner, mut first) = (Scanner::default(), None);
        let mut has_first = |held: &[u8]| {
            first = scanner.scan(held);
            first.is_some()
        };
        match std::future::poll_fn(|cx| self.poll(Pin::new(&mut body), &mut has_first, cx)).await {
            Ok(()) => Ok((None, None)),
            Err(None) => Ok((first, Some(Rest::Live(body)))),
            Err(Some(error)) => Err(explain("the stream failed before its first event", error)),
        }
    }

    /// Reads what it can of a failure's body, and gives what is left if that is not all.
    async fn read_failure(&mut self, mut body: ReplayBody) -> Option<Rest> {
        let (mut timer, mut moved) = (pin!(Timer::default()), None);
        let read = std::future::poll_fn(|cx| {
            let before = self.len();
            let Poll::Ready(read) = self.poll(Pin::new(&mut body), |_| false, cx) else {
                moved.take_if(|_| self.len() != before);
                let silent_at = *moved.get_or_insert_with(Time::now) + FAILURE_SILENCE;
                return timer.as_mut().poll(silent_at, cx).map(|()| Err(None));
            };
            Poll::Ready(read)
        });
        Some(read.await.err()?.map_or(Rest::Live(body), |error| Rest::Failed(Some(error))))
    }
}
