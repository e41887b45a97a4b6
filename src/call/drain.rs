//! Reads the start of a discarded response, for the error and so that its connection is reused.

use std::{
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, BufMut, Bytes};
use http::Response;
use http_body::Body;

use crate::time::FRAMES_PER_POLL;

const MAX_BYTES: usize = 64 * 1024;
/// How long a call that has given up waits for the body of its last response.
pub(super) const LAST_DRAIN: Duration = Duration::from_secs(1);

pub(super) struct Drain<D> {
    pub(super) response: Response<Vec<u8>>,
    body: Option<Pin<Box<D>>>,
    whole: bool,
}

impl<D: Body> Drain<D> {
    pub(super) fn new(response: Response<D>) -> Self {
        let (parts, body) = response.into_parts();
        let whole = body.is_end_stream();
        Self {
            response: Response::from_parts(parts, Vec::new()),
            body: (!whole).then(|| Box::pin(body)),
            whole,
        }
    }

    /// A response that was read before.
    pub(super) fn finished(response: Response<Vec<u8>>) -> Self {
        Self { response, body: None, whole: false }
    }

    /// Ready once there is nothing more to read.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        for _ in 0..FRAMES_PER_POLL {
            let Some(body) = &mut self.body else { return Poll::Ready(()) };
            match ready!(body.as_mut().poll_frame(cx)) {
                Some(Ok(frame)) => {
                    let Ok(data) = frame.into_data() else { continue };
                    let kept = self.response.body_mut();
                    let room = MAX_BYTES - kept.len();
                    if data.remaining() > room {
                        self.body = None;
                    }
                    kept.put(data.take(room));
                }
                end => (self.body, self.whole) = (None, end.is_none()),
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Drops the rest of the body, which frees its connection.
    pub(super) fn stop(&mut self) {
        self.body = None;
    }

    /// What was read, and whether that is less than the whole body.
    pub(super) fn take(&mut self) -> (Response<Bytes>, bool) {
        self.stop();
        (mem::take(&mut self.response).map(Bytes::from), !self.whole)
    }
}
