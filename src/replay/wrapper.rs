//! A replayable box for any body.

use std::{
    pin::Pin,
    sync::{Mutex, PoisonError},
    task::{Context, Poll},
};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame, SizeHint};
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use tower::BoxError;

/// Makes any body [`Replayable`](crate::Replayable), such as `hyper::body::Incoming`.
///
/// ```
/// use http::Request;
/// use tower_http_retry::ReplayBody;
///
/// fn forward(request: Request<hyper::body::Incoming>) -> Request<ReplayBody> {
///     request.map(ReplayBody::new)
/// }
/// ```
// The mutex only makes the body `Sync`.
#[derive(Default)]
pub struct ReplayBody(Mutex<UnsyncBoxBody<Bytes, BoxError>>);

impl ReplayBody {
    /// Wraps `body`, and reads nothing from it.
    pub fn new<B>(body: B) -> Self
    where
        B: Body + Send + 'static,
        B::Error: Into<BoxError>,
    {
        Self(Mutex::new(IntoBytes { body }.boxed_unsync()))
    }
}

impl Body for ReplayBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        Pin::new(self.get_mut().0.get_mut().unwrap_or_else(PoisonError::into_inner)).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.0.lock().is_ok_and(|body| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0.lock().map(|body| body.size_hint()).unwrap_or_default()
    }
}

debug_shows!(ReplayBody);

pin_project_lite::pin_project! {
    /// `BodyExt::map_frame` would lose the size hint, and so change the framing.
    struct IntoBytes<B> {
        #[pin]
        body: B,
    }
}

impl<B: Body<Error: Into<BoxError>>> Body for IntoBytes<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let polled = self.project().body.poll_frame(cx).map_err(Into::into);
        polled.map_ok(|frame| frame.map_data(|mut data| data.copy_to_bytes(data.remaining())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
