//! Reads the whole response within the attempt, so that a cut or stalled body can be retried.

use std::{
    fmt,
    pin::{Pin, pin},
    task::{Context, Poll},
};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use http::{HeaderMap, Method, Request, Response, StatusCode};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use tower::{BoxError, Layer, Service};

use crate::{
    call::config::BoxFuture, error::Problem, policy::attempt::WholeBody, replay::ReplayBody,
};

/// Reads each response's whole body before returning it. Put it below a
/// [`RetryLayer`](crate::RetryLayer), for API calls.
///
/// A body that is cut or stalls is then a failed attempt, which the timeouts cover, and a policy
/// can read the body with [`ResponseHead::body`](crate::ResponseHead::body). Trailers and
/// extensions are kept, and upgrades pass through. Do not use it for endless or very large bodies.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct BufferResponseLayer {
    limit: usize,
}

impl Default for BufferResponseLayer {
    fn default() -> Self {
        Self { limit: 16 * 1024 * 1024 }
    }
}

impl BufferResponseLayer {
    /// The largest body to accept, in bytes. The default is 16 MiB.
    /// A larger one is an error that is not retried.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = bytes;
        self
    }
}

impl<S> Layer<S> for BufferResponseLayer {
    type Service = BufferResponse<S>;

    fn layer(&self, inner: S) -> Self::Service {
        BufferResponse { inner, limit: self.limit }
    }
}

/// The service that [`BufferResponseLayer`] makes.
#[derive(Clone, Debug)]
pub struct BufferResponse<S> {
    inner: S,
    limit: usize,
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
        let (limit, connect) = (self.limit, request.method() == Method::CONNECT);
        let response = self.inner.call(request);
        Box::pin(async move {
            let (mut head, body) = response.await.map_err(Into::into)?.into_parts();
            let body = if head.status == StatusCode::SWITCHING_PROTOCOLS
                || connect && head.status.is_success()
            {
                BufferedBody { tunnel: Some(ReplayBody::new(body)), ..BufferedBody::default() }
            } else {
                let body = read(body, limit).await?;
                head.extensions.insert(WholeBody(body.data.clone()));
                body
            };
            Ok(Response::from_parts(head, body))
        })
    }
}

async fn read(
    body: impl Body<Error: Into<BoxError>>,
    limit: usize,
) -> Result<BufferedBody, Problem> {
    let too_large = || {
        Problem::permanent(format!("the response body is over the buffer limit of {limit} bytes"))
    };
    let declared = usize::try_from(body.size_hint().lower())
        .ok()
        .filter(|&n| n <= limit)
        .ok_or_else(too_large)?;
    let (mut body, mut buffered, mut joined) =
        (pin!(body), BufferedBody::default(), BytesMut::new());
    loop {
        // A body that is always ready must not keep the timeouts from firing.
        tokio::task::coop::consume_budget().await;
        let Some(frame) = body.frame().await else { break };
        let frame =
            frame.map_err(|error| Problem::caused_by("the response body failed", error.into()))?;
        match frame.into_data() {
            Ok(data) if data.remaining() > limit - joined.len() - buffered.data.len() => {
                return Err(too_large());
            }
            // A body that arrives in one frame is not copied.
            Ok(mut data) if joined.is_empty() && buffered.data.is_empty() => {
                buffered.data = data.copy_to_bytes(data.remaining());
            }
            Ok(data) => {
                if joined.is_empty() {
                    // A declared length is only a claim, so it gets no more than the default limit.
                    joined.reserve(declared.min(BufferResponseLayer::default().limit));
                    joined.put(std::mem::take(&mut buffered.data));
                }
                joined.put(data);
            }
            Err(frame) => buffered.trailers = frame.into_trailers().ok().map(Box::new),
        }
    }
    if !joined.is_empty() {
        buffered.data = joined.freeze();
    }
    Ok(buffered)
}

/// A response body that is already in memory.
#[derive(Default)]
pub struct BufferedBody {
    data: Bytes,
    trailers: Option<Box<HeaderMap>>,
    /// An upgrade's body, which is left unread.
    tunnel: Option<ReplayBody>,
}

impl BufferedBody {
    /// The body's bytes, with no need to await them.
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
        if let Some(tunnel) = &mut self.tunnel {
            return Pin::new(tunnel).poll_frame(cx);
        }
        Poll::Ready(match std::mem::take(&mut self.data) {
            data if data.is_empty() => {
                self.trailers.take().map(|trailers| Ok(Frame::trailers(*trailers)))
            }
            data => Some(Ok(Frame::data(data))),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.data.is_empty()
            && self.trailers.is_none()
            && self.tunnel.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let mut hint = SizeHint::new();
        match (&self.tunnel, &self.trailers) {
            (Some(tunnel), _) => hint = tunnel.size_hint(),
            // An exact size would make an HTTP/1.1 server that forwards this drop the trailers.
            (_, Some(_)) => hint.set_lower(self.data.len() as u64),
            _ => hint.set_exact(self.data.len() as u64),
        }
        hint
    }
}

impl fmt::Debug for BufferedBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferedBody").field("len", &self.data.len()).finish_non_exhaustive()
    }
}
