//! The one unbroken body that the caller reads.

use std::{
    fmt, io, mem,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Buf;
use http_body::{Body, Frame, SizeHint};
use tokio::time::Instant;
use tower::BoxError;

use super::{
    range::Span,
    source::{Part, Source},
};
use crate::{call::config::BoxFuture, error::Problem, time::Timer};

/// A response body that goes on from where it was cut. [`ResumeLayer`](crate::ResumeLayer) makes it.
///
/// It yields the bytes of one version of the file, each once, or ends in an error.
pub struct ResumeBody<R> {
    state: State<R>,
    /// What the caller has yet to get, if the length is known.
    rest: Option<Span>,
    stall_timeout: Duration,
    /// When the caller began to wait for the next frame.
    waiting_since: Option<Instant>,
    timer: Pin<Box<Timer>>,
    resumes: u32,
}

enum State<R> {
    /// `end` is the offset in the file at which this part should end.
    Reading {
        part: Pin<Box<R>>,
        end: u64,
        source: Option<Box<Source<R>>>,
    },
    Resuming(BoxFuture<(Part<R>, Box<Source<R>>)>),
    Complete,
    Failed,
}

impl<R> ResumeBody<R> {
    pub(super) fn new(
        body: R,
        rest: Option<Span>,
        source: Option<Source<R>>,
        stall_timeout: Duration,
    ) -> Self {
        let end = rest.as_ref().map_or(0, |rest| rest.bytes.end);
        let state = State::Reading { part: Box::pin(body), end, source: source.map(Box::new) };
        Self {
            state,
            rest,
            stall_timeout,
            waiting_since: None,
            timer: Box::pin(Timer::default()),
            resumes: 0,
        }
    }

    /// How many times the download has gone on with a new response so far.
    pub fn resumes(&self) -> u32 {
        self.resumes
    }
}

impl<R: Body<Error: Into<BoxError>> + Send + 'static> ResumeBody<R> {
    /// The current part ended, cleanly or not. Moves on to whatever follows it.
    fn part_ended(&mut self, error: Option<BoxError>) -> Result<(), BoxError> {
        let source = match mem::replace(&mut self.state, State::Failed) {
            State::Reading { source, .. } => source,
            _ => None,
        };
        let missing = self.rest.clone().filter(|rest| !rest.bytes.is_empty());
        let short =
            || Problem::permanent("the response ended before the end of the download").into();
        self.state = match (missing, source, error) {
            (Some(rest), Some(mut source), error) => {
                let (limit, cause) = (self.stall_timeout, error.unwrap_or_else(short));
                State::Resuming(Box::pin(async move {
                    Ok((source.fetch(rest, limit, cause).await?, source))
                }))
            }
            (_, None, Some(error)) => return Err(error),
            (Some(_), None, None) => return Err(short()),
            (None, ..) => State::Complete,
        };
        Ok(())
    }

    fn poll_next(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Frame<R::Data>>, BoxError>> {
        loop {
            let (part, end, source) = match &mut self.state {
                State::Reading { part, end, source } => (part, *end, source),
                State::Resuming(future) => {
                    let ((part, end), source) = ready!(future.as_mut().poll(cx))?;
                    self.resumes = self.resumes.saturating_add(1);
                    self.state = State::Reading { part: Box::pin(part), end, source: Some(source) };
                    continue;
                }
                State::Complete => return Poll::Ready(Ok(None)),
                State::Failed => {
                    return Poll::Ready(Err(
                        Problem::permanent("the download has already failed").into()
                    ));
                }
            };
            let polled = match part.as_mut().poll_frame(cx) {
                Poll::Ready(polled) => polled.transpose().map_err(Into::into),
                Poll::Pending => {
                    let since = *self.waiting_since.get_or_insert_with(Instant::now);
                    ready!(self.timer.as_mut().poll((since, self.stall_timeout), cx));
                    Err(stalled(self.stall_timeout))
                }
            };
            self.waiting_since = None;
            let frame = match polled {
                Ok(Some(frame)) => frame,
                ended => {
                    self.part_ended(ended.err())?;
                    continue;
                }
            };
            match (&mut self.rest, frame.data_ref().map(|data| data.remaining() as u64)) {
                (Some(rest), Some(len)) if len > end - rest.bytes.start => {
                    return Poll::Ready(Err(Problem::permanent(
                        "the server sent more bytes than it declared",
                    )
                    .into()));
                }
                (Some(rest), Some(len @ 1..)) => {
                    rest.bytes.start += len;
                    source.iter_mut().for_each(|source| source.tries = 0);
                }
                // These trailers describe a part, and would tell the caller that the body is over.
                (Some(rest), None) if self.resumes > 0 || !rest.bytes.is_empty() => continue,
                _ => {}
            }
            return Poll::Ready(Ok(Some(frame)));
        }
    }
}

impl<R: Body<Error: Into<BoxError>> + Send + 'static> Body for ResumeBody<R> {
    type Data = R::Data;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<R::Data>, BoxError>>> {
        let next = ready!(self.poll_next(cx));
        if next.is_err() {
            self.state = State::Failed;
        }
        Poll::Ready(next.transpose())
    }

    fn is_end_stream(&self) -> bool {
        match &self.state {
            State::Reading { part, .. } => {
                part.is_end_stream() && self.rest.as_ref().is_none_or(|rest| rest.bytes.is_empty())
            }
            state => matches!(state, State::Complete),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match (&self.rest, &self.state) {
            (Some(rest), _) => SizeHint::with_exact(rest.bytes.end - rest.bytes.start),
            (None, State::Reading { part, .. }) => part.size_hint(),
            _ => SizeHint::default(),
        }
    }
}

pub(super) fn stalled(limit: Duration) -> BoxError {
    let problem = Problem::transient(format!("the server sent nothing for {limit:?}"));
    io::Error::new(io::ErrorKind::TimedOut, problem).into()
}

impl<R> fmt::Debug for ResumeBody<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResumeBody").field("resumes", &self.resumes).finish_non_exhaustive()
    }
}
