//! Asks the server for the rest of a download, for as long as the download has patience.
//!
//! Each request is marked, so that a retry layer below sends it once, as a retry: within its
//! budget, prepared, logged and counted.

use std::{
    ops::Range,
    pin::pin,
    sync::{Arc, Mutex},
    task::Poll,
    time::Duration,
};

use futures_util::TryFutureExt;
use futures_util::{StreamExt, stream::FuturesUnordered};
use http::{Request, Response, request::Parts};
use tower::{BoxError, Service, ServiceExt};

use super::{
    range::{Span, Version},
    source::{Source, trace},
};
use crate::{
    call::{logs, neighbours::Resumed, outcome},
    error::{BoxFuture, DynError, Explained, RetryError, SharedError, TimedOut},
    host::lock,
    policy::{Attempt, Backoff, DefaultPolicy, Policy, Verdict, describe},
    replay::{Replayable, Replayer, RequestHead},
    settings::{RetryOptions, Settings},
    stats::StopReason,
    time::{Time, Timer},
};

const DEFAULT_STALL: Duration = Duration::from_secs(30);
/// A server that is back should be noticed soon, so the backoff stays short.
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// A part that gave fewer bytes than this, in less than this time, was hardly worth its request.
const POOR_PART: (u64, Duration) = (16 * 1024, Duration::from_secs(1));
/// After this many of those in a row, the next request waits.
const FREE_POOR_PARTS: u32 = 3;

pub(super) type OnResume = dyn Fn(u64, &DynError) + Send + Sync;

#[derive(Clone, Copy, Debug)]
pub(super) struct Timeouts {
    pub(super) stall: Option<Duration>,
    pub(super) patience: Duration,
}

impl Timeouts {
    /// By default a silence cuts a body only to make way for its rest.
    pub(super) fn stall(&self, resumable: bool) -> Duration {
        self.stall.unwrap_or(if resumable {
            DEFAULT_STALL
        } else {
            self.patience.max(DEFAULT_STALL)
        })
    }
}

/// The means to send a request again at any time.
pub(super) struct Again<S, B> {
    service: S,
    pub(super) head: RequestHead,
    body: Replayer<B>,
}

impl<S: Service<Request<B>> + Clone, B: Replayable> Again<S, B> {
    /// There are none unless that is safe, and its body is in memory.
    pub(super) fn keep(service: &S, request: &mut Request<B>) -> Option<Self> {
        let replay = Some(request.body().replay()).filter(|replay| replay.is_in_memory())?;
        (RetryOptions::of(request.extensions()).safe_to_repeat != Some(false)).then_some(())?;
        let head = RequestHead::of(request);
        let body = Replayer::new(&head, request.body_mut(), Some(replay), 0);
        body.is_in_memory().then(|| Self { service: service.clone(), head, body })
    }

    /// Each request readies a clone, so a body that lies unread holds no permit.
    pub(super) fn send<R>(
        &mut self,
        head: Parts,
        member: Option<u64>,
    ) -> impl Future<Output = Result<Response<R>, S::Error>> + use<S, B, R>
    where
        S: Service<Request<B>, Response = Response<R>>,
    {
        let mut request =
            Request::from_parts(head, self.body.copy().expect("the body is in memory"));
        let traced = trace(&mut request, member);
        self.service.clone().oneshot(request).map_ok(traced)
    }
}

/// Everything needed to ask for the rest.
pub(super) struct Rest<R> {
    pub(super) version: Version,
    pub(super) source: Source,
    /// The member of a group that gave the latest part.
    pub(super) member: Option<u64>,
    pub(super) head: RequestHead,
    ask: Box<Ask<R>>,
    /// When, and at which offset, the current part began.
    part_began: Option<(Time, u64)>,
    poor_parts: Option<(u32, Backoff)>,
}

/// Starts [`keep_asking`] with a head, its offset and its member. The service's type is erased.
type Ask<R> =
    dyn Fn(Parts, (u64, Option<u64>), SharedError, Range<Time>) -> BoxFuture<Response<R>> + Send;

impl<R: Send + 'static> Rest<R> {
    /// `requests` is how many the download has made.
    pub(super) fn new<S, B>(
        mut again: Again<S, B>,
        (version, source): (Version, Source),
        on_resume: Option<Arc<OnResume>>,
        timeouts: Timeouts,
        mut requests: u32,
    ) -> Self
    where
        S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>, Future: Send>
            + Clone
            + Send
            + 'static,
        B: Replayable + Send,
    {
        let head = std::mem::replace(&mut again.head, RequestHead::of(&Request::new(())));
        let send = move |mut head: Parts, (offset, member), cause: SharedError| -> BoxFuture<_> {
            logs::resuming(&head.uri, offset, &*cause);
            on_resume.iter().for_each(|hook| hook(offset, &*cause));
            head.extensions.insert(Resumed { earlier: requests, cause });
            requests = requests.saturating_add(1);
            let response = again.send(head, member);
            Box::pin(async { response.await.map_err(Into::into) })
        };
        let send = Arc::new(Mutex::new(send));
        let ask = move |head: Parts, from, cause, period| -> BoxFuture<_> {
            let send = send.clone();
            let send = move |cause| lock(&send)(head.clone(), from, cause);
            Box::pin(keep_asking(send, cause, period, timeouts))
        };
        Self {
            version,
            member: source.member,
            source,
            head,
            ask: Box::new(ask),
            part_began: None,
            poor_parts: None,
        }
    }
}

impl<R> Rest<R> {
    /// Asks for `wanted`, since the caller's bytes stop at `offset` because of `cause`.
    pub(super) fn ask(
        &mut self,
        offset: u64,
        wanted: &Span,
        cause: BoxError,
        give_up_at: Time,
    ) -> BoxFuture<Response<R>> {
        let (mut head, start_at) = (self.head.to_parts(), self.pace(offset));
        if let Err(why) = self.version.ask(wanted, &mut head.headers) {
            return Box::pin(async { Err(cannot_resume(why)) });
        }
        (self.ask)(head, (offset, self.member), cause.into(), start_at..give_up_at)
    }

    /// When to ask, so that a server which gives a few bytes at a time is not hammered.
    fn pace(&mut self, offset: u64) -> Time {
        let now = Time::now();
        let is_poor =
            |(at, from): (Time, u64)| offset - from < POOR_PART.0 && now - at < POOR_PART.1;
        let mut start_at = now;
        if self.part_began.is_some_and(is_poor) {
            let (count, backoff) =
                self.poor_parts.get_or_insert_with(|| (0, Backoff::new(rand::random())));
            *count = count.saturating_add(1);
            if *count > FREE_POOR_PARTS {
                start_at = now + backoff.exponential(&Settings::default()).min(MAX_BACKOFF);
            }
        } else {
            self.poor_parts = None;
        }
        self.part_began = Some((start_at, offset));
        start_at
    }
}

/// Sends requests within `period` until one gets an answer. One that is silent is kept, and the
/// next goes beside it.
async fn keep_asking<R>(
    mut send: impl FnMut(SharedError) -> BoxFuture<Response<R>>,
    mut cause: SharedError,
    period: Range<Time>,
    timeouts: Timeouts,
) -> Result<Response<R>, BoxError> {
    let (mut next_at, mut give_up_at, mut silence) =
        (period.start, period.end, timeouts.stall(true));
    let (mut in_flight, mut timer) = (FuturesUnordered::new(), pin!(Timer::default()));
    let (mut backoff, mut requests) = (Backoff::new(rand::random()), 0);
    // Half of the patience is long enough for a delay that the server names.
    let settings = Settings { max_delay: timeouts.patience / 2, ..Settings::default() };
    while next_at < give_up_at || !in_flight.is_empty() {
        let due = next_at.min(give_up_at);
        let result = std::future::poll_fn(|cx| match in_flight.poll_next_unpin(cx) {
            Poll::Ready(Some(result)) => Poll::Ready(Some(result)),
            _ if Time::now() >= due => Poll::Ready(None),
            _ => timer.as_mut().poll(due, cx).map(|()| None),
        });
        let (result, now) = (result.await, Time::now());
        let Some(result) = result else {
            give_up_at = give_up_at + now.slept_past(due);
            if !in_flight.is_empty() {
                cause = Arc::new(TimedOut::Overdue(silence));
                silence = silence.saturating_mul(2);
            }
            if now >= give_up_at {
                break;
            }
            in_flight.push(send(cause.clone()));
            (next_at, requests) = (now + silence.max(MAX_BACKOFF), requests + 1);
            continue;
        };
        let verdict = classify(&result);
        cause = match result {
            Ok(response) if !verdict.is_transient() => return Ok(response),
            Ok(response) => {
                Explained::permanent(format!("the server answered {}", response.status())).into()
            }
            Err(error) => error.into(),
        };
        let Verdict::Transient { delay, .. } = verdict else {
            return Err(gave_up(StopReason::Permanent, requests, cause));
        };
        let named = delay.and_then(|delay| backoff.named(&settings, delay, give_up_at - now));
        next_at = now + named.unwrap_or_else(|| backoff.exponential(&settings).min(MAX_BACKOFF));
    }
    Err(gave_up(StopReason::Deadline, requests, cause))
}

/// A download goes on after whatever a retry layer below would have retried, had it been allowed to.
fn classify<R>(result: &Result<Response<R>, BoxError>) -> Verdict {
    use StopReason::*;
    let Some(below) = result.as_ref().err().and_then(|error| RetryError::find(&**error)) else {
        let head = RequestHead::of(&Request::new(()));
        return DefaultPolicy::new().classify(&Attempt::new(&head, outcome(result)));
    };
    match below.reason() {
        RetriesExhausted | Deadline | BudgetExhausted | CircuitOpen | RateLimited => {
            Verdict::Transient { delay: below.retry_after(), unprocessed: false }
        }
        _ => Verdict::Permanent,
    }
}

fn gave_up(reason: StopReason, requests: u32, cause: SharedError) -> BoxError {
    let what = match reason {
        StopReason::Deadline => "the download got no new byte within its `patience`",
        _ => "cannot resume the download",
    };
    // The last failure says more than a count of attempts does.
    let last = RetryError::find(&*cause).and_then(|below| below.stats().last_to_end());
    let why = last.map_or_else(|| describe(&*cause), ToString::to_string);
    let mut error = RetryError::before_call(reason, Box::new(cause));
    error.0.stats.attempts = requests;
    Explained::transient(format!("{what}: {why}"), Some(error.into()))
}

pub(super) fn cannot_resume(why: &str) -> BoxError {
    Explained::permanent(format!("cannot resume the download: {why}"))
}
