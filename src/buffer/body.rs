//! The bytes that were read, and whatever follows them.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use tower::BoxError;

use crate::{error::Explained, replay::ReplayBody};

/// What follows the bytes that were read.
pub(super) enum Rest {
    Live(ReplayBody),
    Failed(Option<BoxError>),
}

/// A response body of which all, or the start, is already in memory.
#[derive(Default)]
pub struct BufferedBody {
    pub(super) data: Bytes,
    pub(super) trailers: Option<Box<HeaderMap>>,
    pub(super) rest: Option<Rest>,
}

impl BufferedBody {
    /// The bytes that were read, with no need to await them. For a 2xx that is the whole body,
    /// unless it is an event stream that was held only until its first event.
    pub fn into_bytes(self) -> Bytes {
        self.data
    }
}

impl Body for BufferedBody {
    type Data = Bytes;
    type Error = BoxError;

    #[inline]
    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if !self.data.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.data)))));
        }
        Poll::Ready(match &mut self.rest {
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

debug_shows!(BufferedBody, |it| len: it.data.len());
