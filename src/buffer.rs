//! Reads the whole response within the attempt, so that a cut or stalled body can be retried.

use std::{
    fmt,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use http::{HeaderMap, Method, Request, Response, StatusCode};
use http_body::{Body, Frame, SizeHint};
use tower::{BoxError, Layer, Service};

use crate::{
    call::neighbours::response_moved,
    error::{BoxFuture, Explained},
    policy::{WholeBody, explain},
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
}

impl Default for BufferResponseLayer {
    fn default() -> Self {
        Self { limit: DEFAULT_LIMIT }
    }
}

impl BufferResponseLayer {
    /// The largest body to accept, in bytes. The default is 16 MiB.
    /// A larger one is an error that is not retried.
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
        if status == StatusCode::SWITCHING_PROTOCOLS
            || method == Method::CONNECT && status.is_success()
        {
            let rest = Some(Rest::Live(ReplayBody::new(body)));
            return Ok(Response::from_parts(
                head,
                BufferedBody { rest, ..BufferedBody::default() },
            ));
        }
        // On HTTP/2 their size hint is that of the body which they stand for.
        let is_bodiless = method == Method::HEAD || matches!(status.as_u16(), 204 | 304);
        let declared = if is_bodiless { 0 } else { body.size_hint().lower() };
        let mut reader = Reader { limit: self.limit, declared, ..Reader::default() };
        let rest = if status.is_success() {
            let mut body = pin!(body);
            match std::future::poll_fn(|cx| reader.poll(body.as_mut(), cx)).await {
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
        if rest.is_none() {
            head.extensions.insert(WholeBody(data.clone()));
        }
        Ok(Response::from_parts(head, BufferedBody { data, trailers: reader.trailers, rest }))
    }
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

    /// Reads to the end. The error is the body's, or `None` if the body is over the limit.
    #[inline]
    fn poll(
        &mut self,
        mut body: Pin<&mut impl Body<Error: Into<BoxError>>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Option<BoxError>>> {
        for _ in 0..FRAMES_PER_POLL {
            if self.declared.max(self.len() as u64) > self.limit as u64 {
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

    /// Reads what it can of a failure's body, and gives what is left if that is not all.
    async fn read_failure(&mut self, mut body: ReplayBody) -> Option<Rest> {
        let (mut timer, mut moved) = (pin!(Timer::default()), None);
        let read = std::future::poll_fn(|cx| {
            let before = self.len();
            let Poll::Ready(read) = self.poll(Pin::new(&mut body), cx) else {
                moved.take_if(|_| self.len() != before);
                let silent_at = *moved.get_or_insert_with(Time::now) + FAILURE_SILENCE;
                return timer.as_mut().poll(silent_at, cx).map(|()| Err(None));
            };
            Poll::Ready(read)
        });
        Some(read.await.err()?.map_or(Rest::Live(body), |error| Rest::Failed(Some(error))))
    }
}

/// What follows the bytes that were read.
enum Rest {
    Live(ReplayBody),
    Failed(Option<BoxError>),
}

/// A response body that is already in memory.
#[derive(Default)]
pub struct BufferedBody {
    data: Bytes,
    trailers: Option<Box<HeaderMap>>,
    rest: Option<Rest>,
}

impl BufferedBody {
    /// The bytes that were read, with no need to await them. For a 2xx that is the whole body.
    pub fn into_bytes(self) -> Bytes {
        self.data
    }
}

impl Body for BufferedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let data = std::mem::take(&mut self.data);
        Poll::Ready(match &mut self.rest {
            _ if !data.is_empty() => Some(Ok(Frame::data(data))),
            Some(Rest::Live(body)) => ready!(Pin::new(body).poll_frame(cx)),
            Some(Rest::Failed(error)) => Some(Err(error
                .take()
                .unwrap_or_else(|| Explained::permanent("the response body failed")))),
            None => self.trailers.take().map(|trailers| Ok(Frame::trailers(*trailers))),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.data.is_empty()
            && match &self.rest {
                Some(rest) => matches!(rest, Rest::Live(body) if body.is_end_stream()),
                None => self.trailers.is_none(),
            }
    }

    fn size_hint(&self) -> SizeHint {
        let rest = match (&self.rest, &self.trailers) {
            (Some(Rest::Live(body)), _) => body.size_hint(),
            (None, None) => SizeHint::with_exact(0),
            // An exact size would make an HTTP/1.1 server that forwards this drop the trailers.
            _ => SizeHint::new(),
        };
        let (mut hint, len) = (SizeHint::new(), self.data.len() as u64);
        hint.set_lower(rest.lower().saturating_add(len));
        rest.upper().into_iter().for_each(|upper| hint.set_upper(upper.saturating_add(len)));
        hint
    }
}

impl fmt::Debug for BufferedBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferedBody").field("len", &self.data.len()).finish_non_exhaustive()
    }
}
