//! The one unbroken body that the caller reads.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{Response, StatusCode};
use http_body::{Body, Frame, SizeHint};
use tower::BoxError;

use super::{
    part::{Missing, Part, Piece},
    range::{Span, unsatisfied_length},
    rest::{Rest, Timeouts, cannot_resume},
    source::Source,
};
use crate::{
    error::{BoxFuture, Explained},
    policy::errors::is_undecodable,
    time::{Time, Timer},
};

/// A response body that goes on from where it was cut. [`ResumeLayer`](crate::ResumeLayer) makes it.
///
/// It yields the bytes of one version of the file, each once, or ends in an error.
pub struct ResumeBody<R> {
    state: State<R>,
    /// A part that has gone silent. It may still come back before the one that is to replace it.
    stalled: Option<Part<R>>,
    missing: Missing,
    rest: Option<Box<Rest<R>>>,
    timeouts: Timeouts,
    /// When the caller began to wait for the current part's next frame.
    waiting_since: Option<Time>,
    /// When the download began to go without a new byte, if it has been cut since.
    dry_since: Option<Time>,
    timer: Option<Pin<Box<Timer>>>,
    resumes: u32,
}

enum State<R> {
    Reading(Part<R>),
    Asking(BoxFuture<Response<R>>),
    /// The rest cannot be had, for this reason. Only the stalled part can still finish the download.
    Hoping(Option<BoxError>),
    Complete,
    Failed,
}

impl<R> ResumeBody<R> {
    /// `body` holds `holds`, of which the caller wants the bytes from `from` on.
    pub(super) fn new(
        body: R,
        holds: Span,
        from: u64,
        rest: Option<Rest<R>>,
        timeouts: Timeouts,
    ) -> Self {
        Self {
            state: State::Reading(Part { body: Box::pin(body), holds, is_first: true }),
            stalled: None,
            missing: Missing::new(Span { start: from, ..holds }, rest.is_some()),
            rest: rest.map(Box::new),
            timeouts,
            waiting_since: None,
            dry_since: None,
            timer: None,
            resumes: 0,
        }
    }

    /// Makes the download go on to the end of the file, though its first part holds less.
    pub(super) fn until_the_end(mut self) -> Self {
        self.missing.span.end = self.missing.span.total;
        if self.missing.is_nothing() {
            self.state = State::Complete;
        }
        self
    }

    /// How many times the download has gone on with a new response so far.
    pub fn resumes(&self) -> u32 {
        self.resumes
    }

    fn poll_timer(&mut self, at: Time, cx: &mut Context<'_>) -> Poll<()> {
        self.timer.get_or_insert_with(|| Box::pin(Timer::default())).as_mut().poll(at, cx)
    }
}

impl<R: Body<Error: Into<BoxError>>> ResumeBody<R> {
    #[inline]
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, BoxError>> {
        loop {
            let piece = match (self.poll_stalled(cx), &mut self.state) {
                (Some(piece), _) => piece,
                (_, State::Reading(part)) => {
                    let before = part.holds.start;
                    let Poll::Ready(piece) = part.poll(&mut self.missing, cx)? else {
                        // Bytes that the caller has had already still show that the part is alive.
                        self.waiting_since.take_if(|_| part.holds.start != before);
                        ready!(self.poll_stall(cx))?;
                        continue;
                    };
                    piece
                }
                (_, State::Asking(answer)) => {
                    let answer = ready!(answer.as_mut().poll(cx));
                    if let Err(error) = answer.and_then(|answer| self.accept(answer)) {
                        self.state = State::Hoping(Some(error));
                    }
                    continue;
                }
                (_, State::Hoping(_)) => return self.poll_hope(cx).map(Err),
                (_, State::Complete) => return Poll::Ready(Ok(None)),
                (_, State::Failed) => {
                    return Poll::Ready(Err(Explained::permanent(
                        "the download has already failed",
                    )));
                }
            };
            self.waiting_since = None;
            match piece {
                Piece::Frame(frame) => {
                    (self.stalled, self.dry_since) = (None, None);
                    return Poll::Ready(Ok(Some(frame)));
                }
                Piece::End => self.part_ended(None)?,
                Piece::Cut(error) => self.part_ended(Some(error))?,
            }
        }
    }

    /// Goes back to the stalled part if it has come to life.
    #[inline]
    fn poll_stalled(&mut self, cx: &mut Context<'_>) -> Option<Piece> {
        let Poll::Ready(piece) = self.stalled.as_mut()?.poll(&mut self.missing, cx) else {
            return None;
        };
        let part = self.stalled.take()?;
        let piece = piece.ok().filter(|piece| !matches!(piece, Piece::Cut(_)))?;
        self.state = State::Reading(part);
        Some(piece)
    }

    fn poll_stall(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        let since = *self.waiting_since.get_or_insert_with(Time::now);
        let (limit, patience) = (self.timeouts.stall(self.rest.is_some()), self.timeouts.patience);
        let out_of_patience = self
            .dry_since
            .filter(|_| self.stalled.is_some())
            .map_or(Time::NEVER, |dry| dry + patience);
        ready!(self.poll_timer((since + limit).min(out_of_patience), cx));
        self.waiting_since = None;
        if limit < patience {
            // Any longer, and the process was frozen. The server has yet to be given its chance.
            self.dry_since.get_or_insert(since + Time::now().slept_past(since + limit));
        }
        if let State::Reading(part) = std::mem::replace(&mut self.state, State::Failed) {
            // A limit that the user set is exact.
            self.stalled =
                self.stalled.take().or(Some(part)).filter(|_| self.timeouts.stall.is_none());
        }
        Poll::Ready(self.ask(stalled(limit)))
    }

    fn poll_hope(&mut self, cx: &mut Context<'_>) -> Poll<BoxError> {
        if let (Some(_), Some(since)) = (&self.stalled, self.dry_since) {
            ready!(self.poll_timer(since + self.timeouts.patience, cx));
        }
        let State::Hoping(error) = &mut self.state else { unreachable!("checked by the caller") };
        Poll::Ready(error.take().expect("the body fails once"))
    }

    fn part_ended(&mut self, error: Option<BoxError>) -> Result<(), BoxError> {
        // With no length to go by, the clean end of a whole file is the end.
        let is_whole = matches!(&self.state, State::Reading(part) if part.holds.end.is_none());
        let span = &self.missing.span;
        let is_end = is_whole && span.end.is_none() && error.is_none();
        if is_end && !self.is_caught_up() {
            return Err(cannot_resume("the file has become shorter"));
        }
        if is_end || self.missing.is_nothing() && (error.is_none() || self.rest.is_some()) {
            self.state = State::Complete;
            return Ok(());
        }
        let is_rest = matches!(&self.state, State::Reading(part) if !part.is_first);
        if is_rest && error.as_deref().is_some_and(|error| is_undecodable(error)) {
            return Err(cannot_resume(
                "the client decompresses the file, and cannot begin in its middle",
            ));
        }
        let short = || Explained::permanent("the response ended before the end of the download");
        self.ask(error.unwrap_or_else(short))
    }

    fn is_caught_up(&self) -> bool {
        matches!(&self.state, State::Reading(part) if part.holds.start == self.missing.span.start)
    }

    /// Asks for the rest, or gives `cause` back if that cannot be done.
    fn ask(&mut self, cause: BoxError) -> Result<(), BoxError> {
        if self.missing.is_nothing() && self.rest.is_some() {
            self.state = State::Complete;
            return Ok(());
        }
        let Some(rest) = &mut self.rest else { return Err(cause) };
        let give_up_at = *self.dry_since.get_or_insert_with(Time::now) + self.timeouts.patience;
        let (offset, wanted) = (self.missing.span.start, self.missing.with_overlap());
        self.state = State::Asking(rest.ask(offset, &wanted, cause, give_up_at));
        Ok(())
    }

    /// Goes on with the answer to a request for the rest, if it fits.
    fn accept(&mut self, answer: Response<R>) -> Result<(), BoxError> {
        let (missing, rest) = (&mut self.missing, self.rest.as_mut().expect("it was asked"));
        let source = Source::of(&answer, rest.head.uri());
        let (head, body) = answer.into_parts();
        // Only this tells where a file ends whose length no answer has given.
        if head.status == StatusCode::RANGE_NOT_SATISFIABLE
            && missing.span.end.is_none()
            && !missing.needs_checking
            && unsatisfied_length(&head.headers) == Some(missing.span.start)
            && !rest.version.has_another_etag(&head.headers)
            && source == rest.source
        {
            self.state = State::Complete;
            return Ok(());
        }
        let holds = rest
            .version
            .check(&missing.with_overlap(), head.status, &head.headers, body.size_hint().exact())
            .map_err(|why| cannot_resume(&why))?;
        if holds.total.is_some_and(|total| total < missing.span.start) {
            return Err(cannot_resume("the file's length is less than was read"));
        }
        rest.member = source.member;
        if source != rest.source {
            if !source.has_same_name(&rest.source, rest.head.uri()) || missing.cannot_be_checked() {
                return Err(cannot_resume("the request now leads to another file"));
            }
            missing.needs_checking = true;
            if holds.start > missing.with_overlap().start {
                return self.ask(Explained::permanent("another URL answered, and must be checked"));
            }
        }
        if missing.span.end.is_none() {
            (missing.span.end, missing.span.total) = (holds.total, holds.total);
        }
        self.resumes = self.resumes.saturating_add(1);
        self.state = State::Reading(Part { body: Box::pin(body), holds, is_first: false });
        Ok(())
    }
}

impl<R: Body<Error: Into<BoxError>>> Body for ResumeBody<R> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let next = ready!(self.poll_next(cx));
        if next.is_err() {
            self.state = State::Failed;
        }
        if !matches!(next, Ok(Some(_))) {
            self.stalled = None;
        }
        Poll::Ready(next.transpose())
    }

    fn is_end_stream(&self) -> bool {
        match &self.state {
            State::Reading(part) => {
                part.body.is_end_stream()
                    && (self.missing.is_nothing()
                        || part.is_first && self.missing.span.end.is_none())
            }
            state => matches!(state, State::Complete),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match (self.missing.span.len(), &self.state) {
            (Some(len), _) => SizeHint::with_exact(len),
            (None, State::Reading(part)) if part.is_first => part.body.size_hint(),
            _ => SizeHint::default(),
        }
    }
}

fn stalled(limit: Duration) -> BoxError {
    let silence = Explained::transient(format!("the server sent nothing for {limit:?}"), None);
    io::Error::new(io::ErrorKind::TimedOut, silence).into()
}

debug_shows!(ResumeBody<R>, |it| resumes: it.resumes);
