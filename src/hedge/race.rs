//! Runs one hedged call.

use std::{future::poll_fn, pin::pin, sync::Arc, time::Duration};

use futures_util::future::{Either, select};
use http::{Request, Response};
use tokio::time::Instant;
use tower::{BoxError, Service, ServiceExt};

use super::{Hedged, Shared, pace::Pace};
use crate::{
    host::table::{self, Host},
    policy::attempt::{Attempt, Outcome, ResponseHead, Setting},
    replay::head::RequestHead,
    replay::{Replayable, Resend},
    time::Timer,
};

pub(super) struct Race<B> {
    pub(super) shared: Arc<Shared>,
    pub(super) host: Host,
    pub(super) head: RequestHead,
    pub(super) body: Resend<B>,
}

/// How much the caller wants an outcome, least first. Only `Final` ends a race early.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Worth {
    Unsent,
    Error,
    Retryable,
    /// A write that was turned down, perhaps because the other copy had been applied.
    Refusal,
    Final,
}

impl<B: Replayable> Race<B> {
    pub(super) async fn run<S, R>(
        mut self,
        service: S,
        first: S::Future,
    ) -> Result<Response<R>, BoxError>
    where
        S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>>,
    {
        let started = Instant::now();
        let due = self.pace(|pace| pace.begin(&self.shared.rules)).map(|delay| (started, delay));
        let mut first = pin!(async { first.await.map_err(Into::into) });
        let mut late = false;
        let second = {
            // The first copy is polled meanwhile, since the hedge may be waiting for its permit.
            let hedge = pin!(self.hedge(service, due, &mut late));
            match select(first.as_mut(), hedge).await {
                Either::Left((result, _)) => Err(Some(result)),
                Either::Right((second, _)) => second.ok_or(None),
            }
        };
        let (result, hedged) = match second {
            Err(Some(result)) => (result, None),
            Err(None) => (first.await, None),
            Ok(second) => {
                let second = pin!(async { second.await.map_err(Into::into) });
                let (early, other, winner, runner_up) = match select(first, second).await {
                    Either::Left((early, other)) => {
                        (early, Either::Left(other), Hedged::FirstWon, Hedged::HedgeWon)
                    }
                    Either::Right((early, other)) => {
                        (early, Either::Right(other), Hedged::HedgeWon, Hedged::FirstWon)
                    }
                };
                let worth = self.worth(&early);
                // If the body failed, the other copy may never end.
                let other = if worth == Worth::Final || self.body.has_failed() {
                    None
                } else {
                    Some(other.await)
                };
                match other.filter(|other| self.worth(other) > worth) {
                    Some(other) => (other, Some(runner_up)),
                    None => (early, Some(winner)),
                }
            }
        };
        // A quick failure says nothing of how long an answer takes.
        if !late && self.worth(&result) >= Worth::Refusal {
            self.pace(|pace| pace.answered(&self.shared.rules, started.elapsed()));
        }
        self.finish(result, hedged)
    }

    /// Sends the second copy when it is due, if it may be sent.
    async fn hedge<S: Service<Request<B>>>(
        &mut self,
        mut service: S,
        due: Option<(Instant, Duration)>,
        late: &mut bool,
    ) -> Option<S::Future> {
        let (mut timer, due) = (pin!(Timer::default()), due?);
        poll_fn(|cx| timer.as_mut().poll(due, cx)).await;
        *late = true;
        self.pace(|pace| pace.late(&self.shared.rules));
        service.ready().await.ok()?;
        self.pace(Pace::spend).then_some(())?;
        Some(service.call(Request::from_parts(self.head.to_parts(), self.body.fork()?)))
    }

    fn pace<T>(&self, change: impl FnOnce(&mut Pace) -> T) -> T {
        change(table::lock(&self.shared.paces).entry(self.host, drop))
    }

    fn worth<R>(&self, result: &Result<Response<R>, BoxError>) -> Worth {
        let attempt = Attempt {
            number: 1,
            request: &self.head,
            outcome: outcome(result),
            setting: &Setting::default(),
        };
        match attempt.status() {
            None if attempt.is_unsent() => Worth::Unsent,
            None => Worth::Error,
            Some(_) if (self.shared.is_transient)(&attempt) => Worth::Retryable,
            Some(status) if !status.is_success() && !self.head.method().is_safe() => Worth::Refusal,
            Some(_) => Worth::Final,
        }
    }

    fn finish<R>(
        self,
        result: Result<Response<R>, BoxError>,
        hedged: Option<Hedged>,
    ) -> Result<Response<R>, BoxError> {
        let mut response = result.map_err(|error| {
            let cause =
                self.body.take_failure().and_then(|cause| cause.unless_in(Outcome::Error(&*error)));
            cause.unwrap_or(error)
        })?;
        match hedged {
            Some(Hedged::HedgeWon) => self.body.deliver(),
            _ => self.body.deliver_first(),
        }
        if let Some(hedged) = hedged {
            response.extensions_mut().insert(hedged);
        }
        Ok(response)
    }
}

fn outcome<R>(result: &Result<Response<R>, BoxError>) -> Outcome<'_> {
    match result {
        Ok(response) => Outcome::Response(ResponseHead::of(response)),
        Err(error) => Outcome::Error(&**error),
    }
}
