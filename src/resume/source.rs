//! Asks the server for the rest of a download.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::{Either, select};
use http::{Request, Response};
use http_body::Body;
use rand::{SeedableRng, rngs::SmallRng};
use tokio::time::Instant;
use tower::{BoxError, Service, ServiceExt};

use super::{
    OnResume,
    range::{Span, Version},
};
use crate::{
    call::config::BoxFuture,
    error::{Problem, RetryError},
    policy::attempt::{Attempt, Outcome, ResponseHead, Setting},
    policy::backoff::Backoff,
    policy::cause::DynError,
    policy::{DefaultPolicy, Policy, Verdict},
    replay::head::RequestHead,
    replay::{Replayable, Resend},
    settings::Timed,
    stats::{RetryStats, StopReason},
    time::Timer,
};

/// This many tries in a row without a new byte end the download.
const MAX_TRIES: u32 = 3;

/// Everything needed to ask again, with the service's type erased.
pub(super) struct Source<R> {
    head: RequestHead,
    version: Version,
    send: Box<dyn FnMut(http::request::Parts) -> Option<BoxFuture<Response<R>>> + Send>,
    on_resume: Option<Arc<OnResume>>,
    /// Tries since the last new byte.
    pub(super) tries: u32,
}

/// A checked part of the file, and the offset at which it ends.
pub(super) type Part<R> = (R, u64);

impl<R: Body + Send + 'static> Source<R> {
    pub(super) fn new<S, B>(
        service: S,
        head: RequestHead,
        mut body: Resend<B>,
        version: Version,
        on_resume: Option<Arc<OnResume>>,
    ) -> Self
    where
        S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>, Future: Send>
            + Clone
            + Send
            + 'static,
        B: Replayable + Send,
    {
        // Each try readies a clone, so a body that lies unread holds no permit.
        let send = move |head| -> Option<BoxFuture<_>> {
            let response = service.clone().oneshot(Request::from_parts(head, body.fork()?));
            Some(Box::pin(async { response.await.map_err(Into::into) }))
        };
        Self { head, version, send: Box::new(send), on_resume, tries: 0 }
    }

    /// Gets a part that starts where `rest` does. `cause` is why the last one ended.
    pub(super) async fn fetch(
        &mut self,
        rest: Span,
        stall_timeout: Duration,
        mut cause: BoxError,
    ) -> Result<Part<R>, BoxError> {
        let (backoff, mut rng) = (Backoff::default(), SmallRng::seed_from_u64(rand::random()));
        let mut hint = None;
        while self.tries < MAX_TRIES {
            if let Some(doublings) = self.tries.checked_sub(1) {
                let hinted = hint.and_then(|hint| backoff.hinted(hint, Duration::MAX, &mut rng));
                tokio::time::sleep(
                    hinted.unwrap_or_else(|| backoff.exponential(doublings, &mut rng)),
                )
                .await;
            }
            self.tries += 1;
            if let Some(hook) = &self.on_resume {
                hook(rest.bytes.start, &*cause);
            }
            let mut head = self.head.to_parts();
            self.version.ask(&rest, &mut head.headers);
            let timed = Timed::default();
            head.extensions.insert(timed.clone());
            let Some(response) = (self.send)(head) else { break };
            match within(stall_timeout, timed, response).await {
                Ok(response) => {
                    response.extensions().get().into_iter().for_each(|stats| self.count(stats));
                    let (status, exact) = (response.status(), response.body().size_hint().exact());
                    match self.version.check(&rest, status, response.headers(), exact) {
                        Ok(end) => return Ok((response.into_body(), end)),
                        Err(problem) => {
                            match self.classify(Outcome::Response(ResponseHead::of(&response))) {
                                Verdict::Transient { delay, .. } => {
                                    (hint, cause) = (delay, Problem::permanent(problem).into())
                                }
                                _ => {
                                    return Err(Problem::permanent(format!(
                                        "cannot resume the download: {problem}"
                                    ))
                                    .into());
                                }
                            }
                        }
                    }
                }
                Err(error) if self.may_pass(&*error) => (hint, cause) = (None, error),
                Err(error) => {
                    return Err(Problem::caused_by("cannot resume the download", error).into());
                }
            }
        }
        Err(Problem::caused_by("the download made no progress in 3 tries", cause).into())
    }

    /// Whether another try may help.
    fn may_pass(&mut self, error: &DynError) -> bool {
        let Some(below) = RetryError::find(error) else {
            return self.classify(Outcome::Error(error)).is_transient();
        };
        self.count(below.stats());
        below.reason() == StopReason::RetriesExhausted
    }

    /// The attempts of a retry layer below count as tries, so that the two layers do not multiply.
    fn count(&mut self, below: &RetryStats) {
        self.tries = self.tries.saturating_add(below.attempts().saturating_sub(1));
    }

    fn classify(&self, outcome: Outcome<'_>) -> Verdict {
        let attempt = Attempt {
            number: self.tries,
            request: &self.head,
            outcome,
            setting: &Setting::default(),
        };
        DefaultPolicy::new().classify(&attempt)
    }
}

/// Limits the wait for `future`, unless a retry layer below has its own deadline and waits to keep.
async fn within<T>(
    limit: Duration,
    Timed(timed): Timed,
    future: BoxFuture<T>,
) -> Result<T, BoxError> {
    let (mut timer, started) = (pin!(Timer::default()), Instant::now());
    match select(future, poll_fn(|cx| timer.as_mut().poll((started, limit), cx))).await {
        Either::Left((result, _)) => result,
        Either::Right(((), future)) if timed.load(Relaxed) => future.await,
        Either::Right(_) => Err(super::body::stalled(limit)),
    }
}
