//! Takes the bytes that are still missing from one response's body.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame};
use tower::BoxError;

use super::range::Span;
use crate::{error::Explained, time::FRAMES_PER_POLL};

/// How many bytes are fetched twice, to check a join that the headers cannot vouch for.
const OVERLAP: usize = 64;

/// What the caller has yet to get.
pub(super) struct Missing {
    pub(super) span: Span,
    /// The last bytes that the caller got.
    tail: Vec<u8>,
    /// The next part must repeat the tail. A body of unknown length may have been decoded below
    /// us, and then its offsets are not the server's. Another URL may hold another file.
    pub(super) needs_checking: bool,
    may_be_decoded: bool,
}

impl Missing {
    pub(super) fn new(span: Span, resumable: bool) -> Self {
        let may_be_decoded = resumable && span.end.is_none();
        Self { span, tail: Vec::new(), needs_checking: may_be_decoded, may_be_decoded }
    }

    pub(super) fn is_nothing(&self) -> bool {
        self.span.len() == Some(0) && !self.needs_checking
    }

    /// Whether the caller holds bytes that a new part cannot be compared with.
    pub(super) fn cannot_be_checked(&self) -> bool {
        self.tail.is_empty() && self.span.start > 0
    }

    /// What to ask the server for.
    pub(super) fn with_overlap(&self) -> Span {
        let overlap = if self.needs_checking { self.tail.len() } else { 0 };
        Span { start: self.span.start - overlap as u64, ..self.span }
    }

    /// Compares the bytes from `at` on with those that the caller has had.
    /// A match with a part that `has_length` shows that nothing has been decoded.
    fn check_overlap(&mut self, at: u64, data: &[u8], has_length: bool) -> Result<(), BoxError> {
        let (from, tail) = (self.with_overlap().start, &self.tail);
        let skip = |bytes: u64, len: usize| bytes.min(len as u64) as usize;
        let ours = &tail[skip(at.saturating_sub(from), tail.len())..];
        let theirs = &data[skip(from.saturating_sub(at), data.len())..];
        if ours.iter().zip(theirs).any(|(ours, theirs)| ours != theirs) {
            return Err(Explained::permanent(
                "cannot resume the download: the server's bytes differ from those that were read, \
                 perhaps because they were decompressed, or are another file's",
            ));
        }
        if theirs.len() >= ours.len() && !theirs.is_empty() {
            self.may_be_decoded &= !has_length;
            self.needs_checking = self.may_be_decoded;
        }
        Ok(())
    }

    fn advance(&mut self, data: &[u8]) {
        self.span.start += data.len() as u64;
        let new = &data[data.len().saturating_sub(OVERLAP)..];
        self.tail.drain(..(self.tail.len() + new.len()).saturating_sub(OVERLAP));
        self.tail.extend_from_slice(new);
    }
}

pub(super) struct Part<R> {
    pub(super) body: Pin<Box<R>>,
    /// What the body has yet to yield.
    pub(super) holds: Span,
    /// It is the response that the caller asked for, and not one that we did.
    pub(super) is_first: bool,
}

pub(super) enum Piece {
    Frame(Frame<Bytes>),
    End,
    /// The body failed, and another may do better.
    Cut(BoxError),
}

impl<R: Body<Error: Into<BoxError>>> Part<R> {
    /// The next bytes that are missing. An error means that the server cannot be trusted.
    #[inline]
    pub(super) fn poll(
        &mut self,
        missing: &mut Missing,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Piece, BoxError>> {
        for _ in 0..FRAMES_PER_POLL {
            // A reply may hold more than the caller's own range.
            if missing.is_nothing() && self.holds.end != missing.span.end {
                return Poll::Ready(Ok(Piece::End));
            }
            let frame = match ready!(self.body.as_mut().poll_frame(cx)) {
                Some(Ok(frame)) => frame.map_data(|mut data| data.copy_to_bytes(data.remaining())),
                Some(Err(error)) => return Poll::Ready(Ok(Piece::Cut(error.into()))),
                None => return Poll::Ready(Ok(Piece::End)),
            };
            let frame = match frame.into_data() {
                Ok(data) => {
                    Some(self.trim(data, missing)?).filter(|data| !data.is_empty()).map(Frame::data)
                }
                // A part's trailers would tell the caller that the whole body is over.
                Err(trailers) => {
                    Some(trailers).filter(|_| self.is_first && missing.span.len().unwrap_or(0) == 0)
                }
            };
            if let Some(frame) = frame {
                return Poll::Ready(Ok(Piece::Frame(frame)));
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    #[inline]
    fn trim(&mut self, mut data: Bytes, missing: &mut Missing) -> Result<Bytes, BoxError> {
        let (at, len) = (self.holds.start, data.len() as u64);
        if self.holds.len().is_some_and(|left| len > left) {
            return Err(Explained::permanent("the server sent more bytes than it declared"));
        }
        self.holds.start += len;
        if !self.is_first && missing.needs_checking {
            missing.check_overlap(at, &data, self.holds.end.is_some())?;
        }
        data.advance(missing.span.start.saturating_sub(at).min(len) as usize);
        data.truncate(missing.span.len().map_or(len, |wanted| wanted.min(len)) as usize);
        missing.advance(&data);
        Ok(data)
    }
}
