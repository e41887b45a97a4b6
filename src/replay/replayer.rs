//! Makes the body of each further attempt.

use std::task::{Context, Poll, ready};

use http::header::CONTENT_LENGTH;
use http_body::SizeHint;
use tower::BoxError;

use super::{
    BodyFactory, Reader, Replay, Replayable, RequestHead, Strategy, Upload, tape::length_changed,
};
use crate::{error::BoxFuture, stats::StopReason};

pub(crate) struct Replayer<B> {
    source: Source<B>,
    pub(crate) upload: Upload<B>,
}

/// What a further body is made from, when that is not the upload's own recording.
enum Source<B> {
    Recording,
    Spare(B, fn(&mut B) -> B),
    Factory(Box<Factory<B>>),
}

struct Factory<B> {
    factory: BodyFactory<B>,
    making: Option<BoxFuture<B>>,
    /// What is known of the first body's length.
    length: SizeHint,
}

impl<B: Replayable> Replayer<B> {
    /// Takes hold of `body`, and leaves the one to send first in its place. With no `replay` there
    /// will be no other. At most `limit` bytes of a stream are recorded.
    #[inline(always)]
    pub(crate) fn new(
        head: &RequestHead,
        body: &mut B,
        replay: Option<Replay<B>>,
        limit: usize,
    ) -> Self {
        // A redirect follower passes a factory on to the GET after a 303, which has no body.
        let factory = head.extensions().get().filter(|_| !body.is_end_stream());
        let source = match (replay.map(|replay| replay.0), factory) {
            (Some(_), Some(factory)) => Source::Factory(Factory::new(factory, head, body)),
            (Some(Strategy::Copy(copy)), _) => {
                let upload = Upload::in_memory(body);
                return Self { source: Source::Spare(copy(body), copy), upload };
            }
            (Some(Strategy::Record(wrap)), _) => {
                return Self {
                    source: Source::Recording,
                    upload: Upload::record(body, wrap, limit),
                };
            }
            (Some(Strategy::Never) | None, _) => Source::Recording,
        };
        Self { source, upload: Upload::watch(body, SizeHint::default()) }
    }

    /// The body for a retry, or why there is none. It supersedes the earlier attempts' bodies,
    /// unless the `oldest` of them is still in flight.
    pub(crate) fn poll_next(
        &mut self,
        oldest: Option<Reader>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<B, (StopReason, Option<BoxError>)>> {
        let Source::Factory(factory) = &mut self.source else {
            let body = match oldest {
                Some(oldest) => self.beside(oldest),
                None => {
                    self.upload.supersede();
                    self.copy()
                }
            };
            let why = || (self.check().err().unwrap_or(StopReason::BodyFailed), None);
            return Poll::Ready(body.ok_or_else(why));
        };
        let failed = |error| (StopReason::BodyFailed, Some(error));
        let made =
            ready!(factory.making.get_or_insert_with(|| (factory.factory.0)()).as_mut().poll(cx));
        factory.making = None;
        let mut body = made.map_err(failed)?;
        if factory.length.exact().is_none() {
            factory.length = self.upload.length().unwrap_or(factory.length);
        }
        let (length, hint) = (factory.length, body.size_hint());
        if hint
            .exact()
            .is_some_and(|n| n < length.lower() || length.upper().is_some_and(|most| n > most))
        {
            return Poll::Ready(Err(failed(length_changed())));
        }
        self.upload = Upload::watch(&mut body, length);
        Poll::Ready(Ok(body))
    }

    /// The body for an attempt that goes beside an `older` one. That keeps the lead, since it must
    /// not be left behind by a reader that may yet fail.
    pub(crate) fn beside(&mut self, older: Reader) -> Option<B> {
        let body = self.copy()?;
        self.upload.prefer(older);
        Some(body)
    }

    /// Another body like the first, unless only a factory can make one.
    pub(crate) fn copy(&mut self) -> Option<B> {
        match &mut self.source {
            Source::Recording => self.upload.rewind(),
            Source::Spare(body, copy) => Some(copy(body)),
            Source::Factory(_) => None,
        }
    }
}

impl<B> Replayer<B> {
    /// Whether there can be another body, or why not.
    pub(crate) fn check(&self) -> Result<(), StopReason> {
        match self.source {
            _ if self.upload.has_failed() => Err(StopReason::BodyFailed),
            Source::Recording => self.upload.can_rewind(),
            Source::Spare(..) | Source::Factory(_) => Ok(()),
        }
    }

    /// Whether two attempts can send the body at once.
    pub(crate) fn can_overlap(&self) -> bool {
        !matches!(self.source, Source::Factory(_))
    }

    /// Whether any number of copies can be made, at any time.
    pub(crate) fn is_in_memory(&self) -> bool {
        matches!(self.source, Source::Spare(..))
    }
}

impl<B: Replayable> Factory<B> {
    #[cold]
    fn new(factory: &BodyFactory<B>, head: &RequestHead, first: &B) -> Box<Self> {
        let declared =
            head.headers().get(CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
        let length = first.size_hint().exact().or(declared);
        let length = length.map_or_else(SizeHint::default, SizeHint::with_exact);
        Box::new(Self { factory: factory.clone(), making: None, length })
    }
}
