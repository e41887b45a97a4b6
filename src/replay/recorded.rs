//! One attempt's view of a tape, as a body.

use std::{
    any::Any,
    fmt, io,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use tower::BoxError;

use super::tape::{BodyFailure, Broken, Shape, Tape, lock};
use crate::error::Explained;

/// One attempt's copy of a streamed body `B`. See [`Replay::recorded`](crate::Replay::recorded).
///
/// It yields what earlier attempts read, then goes on with the live source. It ends cleanly only
/// after yielding the whole source; once a later attempt has taken over, it returns an error.
pub struct Recorded<B> {
    tape: Arc<Mutex<Tape<B>>>,
    id: u32,
    shape: Shape,
}

impl<B> Recorded<B> {
    pub(super) fn new(tape: Arc<Mutex<Tape<B>>>, (id, shape): (u32, Shape)) -> Self {
        Self { tape, id, shape }
    }
}

impl<B: Body<Data = Bytes> + Unpin> Recorded<B> {
    /// `broken` makes the error to return, if it can, and may leave the call a failure to report.
    #[inline]
    fn poll<E>(
        &mut self,
        cx: &mut Context<'_>,
        broken: impl FnOnce(Broken<B::Error>, &mut Tape<B>) -> Option<E>,
    ) -> Poll<Option<Result<Frame<Bytes>, E>>> {
        let mut tape = lock(&self.tape);
        match ready!(tape.poll(self.id, &mut self.shape, cx)).transpose() {
            Ok(frame) => Poll::Ready(frame.map(Ok)),
            // Ending instead would pass a short body off as whole.
            Err(why) => {
                broken(why, &mut tape).map_or(Poll::Pending, |error| Poll::Ready(Some(Err(error))))
            }
        }
    }
}

impl<B> Body for Recorded<B>
where
    B: Body<Data = Bytes> + Unpin,
    B::Error: Into<BoxError>,
{
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        self.get_mut().poll(cx, |why, tape| match why {
            Broken::Source(error) if !tape.call_is_open => Some(error.into()),
            Broken::Source(error) => {
                tape.failure = Some(BodyFailure::Original(error.into()));
                Some(abandoned())
            }
            Broken::Lost => Some(abandoned()),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.shape.ended
    }

    fn size_hint(&self) -> SizeHint {
        self.shape.hint
    }
}

impl<B> Drop for Recorded<B> {
    fn drop(&mut self) {
        lock(&self.tape).close(self.id);
    }
}

debug_shows!(Recorded<B>);

fn abandoned() -> BoxError {
    Explained::permanent("this attempt's request body was abandoned")
}

/// A way to make an error of type `E`, for the types that allow it.
pub(super) fn stand_in<E: 'static>() -> Option<fn() -> E> {
    const MAKERS: &[&dyn Any] = &[
        &(abandoned as fn() -> BoxError),
        &((|| io::Error::other(abandoned())) as fn() -> io::Error),
        #[cfg(feature = "axum")]
        &((|| axum_core::Error::new(abandoned())) as fn() -> axum_core::Error),
        #[cfg(feature = "grpc")]
        &((|| tonic::Status::from_error(abandoned())) as fn() -> tonic::Status),
    ];
    MAKERS.iter().find_map(|maker| maker.downcast_ref().copied())
}

/// A [`Recorded`] with the source's own error type, which `BoxBody<_, E>` must keep.
pub(super) struct SameError<B>(pub(super) Recorded<B>);

impl<B> Body for SameError<B>
where
    B: Body<Data = Bytes> + Unpin,
    B::Error: Into<BoxError> + fmt::Display + 'static,
{
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        self.get_mut().0.poll(cx, |why, tape| match (why, stand_in::<B::Error>()) {
            (Broken::Source(error), Some(stand_in)) if tape.call_is_open => {
                tape.failure = Some(BodyFailure::Original(error.into()));
                Some(stand_in())
            }
            (Broken::Source(error), _) => {
                tape.failure = Some(BodyFailure::Text(error.to_string()));
                Some(error)
            }
            (Broken::Lost, stand_in) => stand_in.map(|make| make()),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}
