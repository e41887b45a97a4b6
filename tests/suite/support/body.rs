use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures_util::{StreamExt, stream};
use http_body::SizeHint;
use http_body_util::combinators::BoxBody;

use super::*;

#[derive(Clone)]
pub enum Piece {
    Data(Bytes),
    Trailers(HeaderMap),
    Pause(Duration),
    Fail(io::ErrorKind),
}

pub fn data(bytes: impl Into<Bytes>) -> Piece {
    Piece::Data(bytes.into())
}

pub fn checksum() -> HeaderMap {
    HeaderMap::from_iter([("checksum".parse().unwrap(), 42.into())])
}

pub const STALL: Piece = Piece::Pause(Duration::MAX);
pub const CUT: Piece = Piece::Fail(io::ErrorKind::ConnectionReset);

/// A one-shot body of unknown length that plays `pieces`.
pub fn play(
    pieces: impl IntoIterator<Item = Piece, IntoIter: Send + Sync + 'static>,
) -> BoxBody<Bytes, io::Error> {
    let frames = stream::iter(pieces).filter_map(async |piece| match piece {
        Piece::Data(data) => Some(Ok(Frame::data(data))),
        Piece::Trailers(trailers) => Some(Ok(Frame::trailers(trailers))),
        Piece::Fail(kind) => Some(Err(io::Error::new(kind, "the source broke"))),
        Piece::Pause(pause) => {
            sleep(pause).await;
            None
        }
    });
    BoxBody::new(http_body_util::StreamBody::new(frames))
}

pub fn streamed(pieces: impl IntoIterator<Item = Piece, IntoIter: Send + Sync + 'static>) -> Body {
    Body::new(play(pieces))
}

/// A body whose error type has no values.
pub fn infallible(body: BoxBody<Bytes, io::Error>) -> BoxBody<Bytes, std::convert::Infallible> {
    BoxBody::new(body.map_err(|error| panic!("{error}")))
}

/// A body that claims a length, true or not.
pub struct Claiming<B>(pub B, pub u64);

impl<B: http_body::Body<Data = Bytes> + Unpin> http_body::Body for Claiming<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let frame = ready!(Pin::new(&mut self.0).poll_frame(cx));
        if let Some(data) = frame.iter().flatten().find_map(Frame::data_ref) {
            self.1 = self.1.saturating_sub(data.len() as u64);
        }
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.1)
    }
}

/// What a reader got from a body.
#[derive(Debug, Default, PartialEq)]
pub struct Read {
    pub bytes: Vec<u8>,
    pub trailers: Option<HeaderMap>,
    pub clean_end: bool,
}

impl Read {
    /// Reads on for at most `frames` frames, trusting `is_end_stream` as hyper does.
    pub async fn more(
        &mut self,
        body: &mut (impl http_body::Body<Data = Bytes> + Unpin),
        frames: usize,
    ) {
        for _ in 0..frames {
            let frame =
                if body.is_end_stream() { None } else { body.frame().await.map(Result::ok) };
            match frame.map(|frame| frame.map(Frame::into_data)) {
                Some(Some(Ok(data))) => self.bytes.extend_from_slice(&data),
                Some(Some(Err(frame))) => self.trailers = frame.into_trailers().ok(),
                end => return self.clean_end = end.is_none(),
            }
        }
    }

    pub async fn all(mut body: impl http_body::Body<Data = Bytes> + Unpin) -> Self {
        let mut read = Self::default();
        read.more(&mut body, usize::MAX).await;
        read
    }
}
