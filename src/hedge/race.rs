//! Runs one hedged call.

use std::{future::poll_fn, pin::pin, sync::Arc, time::Duration};

use futures_util::future::{Either, FutureExt, TryFutureExt, select};
use http::Request;
use tower::{BoxError, Service};

use self::Hedged::{FirstWon, HedgeWon};
use super::delay::{Delay, Rules};
use crate::{
    call::{Inspect, Predicate, neighbours::HedgeLink, outcome},
    host::{Key, Lease, Member, Table},
    policy::Attempt,
    replay::{Reader, Replayable, Replayer, RequestHead},
    time::{self, Time},
};

/// A layer's settings, and what it has learned of its hosts.
#[derive(Clone)]
pub(super) struct Hedging {
    pub(super) rules: Rules,
    pub(super) writes: bool,
    pub(super) replay_limit: usize,
    pub(super) is_transient: Arc<Predicate>,
    pub(super) delays: Arc<Table<Delay>>,
    /// The key of requests that name no host.
    pub(super) unnamed_host: Key,
}

/// A response extension that says which copy answered. It is absent if no hedge was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hedged {
    /// A hedge was sent, but this is the first copy's response.
    FirstWon,
    /// This is the hedge's response.
    HedgeWon,
}

pub(super) struct Race<B> {
    hedging: Arc<Hedging>,
    host: Key,
    head: RequestHead,
    body: Replayer<B>,
}

/// How much the caller wants an outcome, least first. Only `Final` ends a race early.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Unprocessed,
    Error,
    Retryable,
    /// A write that was turned down, perhaps because the other copy had been applied.
    Refusal,
    Final,
}

impl<B: Replayable> Race<B> {
    #[inline]
    pub(super) fn new(hedging: Arc<Hedging>, request: &mut Request<B>) -> Self {
        let (head, replay) = (RequestHead::of(request), request.body().replay());
        let body = Replayer::new(&head, request.body_mut(), Some(replay), hedging.replay_limit);
        let host = Key::of_request(&head, hedging.unnamed_host);
        let host = link(&head).and_then(|link| link.group(host)).map_or(host, |group| group.key);
        Self { hedging, host, head, body }
    }

    pub(super) async fn run<S>(
        mut self,
        service: S,
        first: S::Future,
    ) -> Result<S::Response, BoxError>
    where
        S: Service<Request<B>, Response: Inspect, Error: Into<BoxError>>,
    {
        let (rules, started) = (self.hedging.rules, Time::now());
        let delay = self.delay(|delay| delay.begin(&rules)).unwrap_or(Duration::MAX);
        let mut first = pin!(first.map_err(Into::into));
        let due = pin!(time::wait_until(started + delay));
        if let Either::Left((result, _)) = select(first.as_mut(), due).await {
            // A quick failure says nothing of how long an answer takes.
            if self.rank(&result) >= Rank::Refusal {
                self.delay(|delay| delay.answered(&rules, || Time::now() - started));
            }
            return self.finish(result, None);
        }
        self.delay(|tracked| tracked.late(&rules, delay));
        // Few calls come this far, so the others need no room for what follows.
        Box::pin(self.race(service, first, delay)).await
    }

    /// Sends the second copy if it can, and gives the better result of the two.
    async fn race<S>(
        &mut self,
        service: S,
        mut first: impl Future<Output = Result<S::Response, BoxError>> + Unpin,
        delay: Duration,
    ) -> Result<S::Response, BoxError>
    where
        S: Service<Request<B>, Response: Inspect, Error: Into<BoxError>>,
    {
        // The first copy is polled meanwhile, since the hedge may be waiting for its permit.
        let second = match select(&mut first, pin!(self.send_second(service))).await {
            Either::Left((result, _)) => Err(Some(result)),
            Either::Right((second, _)) => second.ok_or(None),
        };
        let (second, member) = match second {
            Ok(second) => second,
            Err(Some(result)) => return self.finish(result, None),
            Err(None) => return first.map(move |result| self.finish(result, None)).await,
        };
        let (sent, second) = (Time::now(), pin!(second.map_err(Into::into)));
        let (mut result, other, mut winner, runner_up) = match select(first, second).await {
            Either::Left((early, other)) => (early, Either::Left(other), FirstWon, HedgeWon),
            Either::Right((early, other)) => (early, Either::Right(other), HedgeWon, FirstWon),
        };
        let (rank, upload) = (self.judge(&result, winner, member.as_deref()), &self.body.upload);
        // The other copy may never end if the body failed, or if it has fallen too far behind.
        if rank != Rank::Final && !upload.has_failed() && upload.prefer(runner_up.reader()) {
            let late = other.await;
            if self.judge(&late, runner_up, member.as_deref()) > rank {
                (result, winner) = (late, runner_up);
            }
        }
        let hedge_won = winner == HedgeWon && self.rank(&result) >= Rank::Refusal;
        // A hedge that was slow too, and won by luck, has saved nothing.
        self.delay(|it| it.hedged(hedge_won && Time::now() - sent <= delay.saturating_mul(2)));
        if let (Some(link), Some(member), true) = (link(&self.head), member, hedge_won) {
            link.hedge_won(member);
        }
        self.finish(result, Some(winner))
    }

    async fn send_second<S: Service<Request<B>>>(
        &mut self,
        mut service: S,
    ) -> Option<(S::Future, Option<Lease>)> {
        poll_fn(|cx| service.poll_ready(cx)).await.ok()?;
        self.body.check().ok()?;
        self.delay(Delay::spend).then_some(())?;
        let mut request =
            Request::from_parts(self.head.to_parts(), self.body.beside(Reader::FIRST)?);
        let host = Key::of_request(&self.head, self.hedging.unnamed_host);
        let member = link(&self.head).and_then(|link| link.hedge_sent(host, request.uri_mut()));
        Some((service.call(request), member))
    }

    /// A delay is never out of date, so the time does not matter.
    #[inline]
    fn delay<T>(&self, change: impl FnOnce(&mut Delay) -> T) -> T {
        self.hedging.delays.update(self.host, Time::LONG_AGO, change)
    }

    /// Ranks the result of one copy. A hedge that has failed counts against its `member`.
    fn judge(
        &self,
        result: &Result<impl Inspect, BoxError>,
        copy: Hedged,
        member: Option<&Member>,
    ) -> Rank {
        let rank = self.rank(result);
        if let (Some(link), Some(member), HedgeWon) = (link(&self.head), member, copy)
            && rank < Rank::Refusal
        {
            link.hedge_failed(member);
        }
        rank
    }

    fn rank(&self, result: &Result<impl Inspect, BoxError>) -> Rank {
        let attempt = Attempt::new(&self.head, outcome(result));
        match attempt.status() {
            None if attempt.is_unprocessed() => Rank::Unprocessed,
            None => Rank::Error,
            Some(_) if (self.hedging.is_transient)(&attempt) => Rank::Retryable,
            Some(status) if !status.is_success() && !self.head.method().is_safe() => Rank::Refusal,
            Some(_) => Rank::Final,
        }
    }

    #[inline]
    fn finish<R: Inspect>(
        &self,
        result: Result<R, BoxError>,
        hedged: Option<Hedged>,
    ) -> Result<R, BoxError> {
        let upload = &self.body.upload;
        let mut response =
            result.map_err(|error| upload.take_failure(Some(&*error)).unwrap_or(error))?;
        upload.deliver(hedged.map_or(Reader::FIRST, Hedged::reader));
        if let Some(hedged) = hedged {
            response.attach(hedged);
        }
        Ok(response)
    }
}

impl Hedged {
    fn reader(self) -> Reader {
        match self {
            Self::FirstWon => Reader::FIRST,
            Self::HedgeWon => Reader::SECOND,
        }
    }
}

fn link(head: &RequestHead) -> Option<&HedgeLink> {
    head.extensions().get::<Arc<HedgeLink>>().map(|link| &**link)
}
