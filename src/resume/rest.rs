//! Asks the server for the rest of a download, with the same loop as any other call.
//!
//! That loop keeps asking while the download has patience. Each request is marked, so that a retry
//! layer below sends it once, as a retry: within its budget, prepared, logged and counted.

use std::{
    error::Error,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use http::{Request, Response, request::Parts};
use http_body::Body;
use tower::{BoxError, Service};

use super::{
    range::{Span, Version},
    source::Source,
};
use crate::{
    call::{
        Client, Config, Driver, Events, Limits, Transport,
        events::{self, OnResume},
        neighbours::Resumed,
    },
    error::{BoxFuture, Explained, RetryError, SharedError},
    policy::{Attempt, Backoff, DefaultPolicy, Policy, Verdict, describe, explain},
    replay::{Replayable, Replayer, RequestHead},
    settings::{RetryOptions, Settings},
    stats::StopReason,
    time::{self, Time},
};

const DEFAULT_STALL: Duration = Duration::from_secs(30);
/// A server that is back should be noticed soon, so the backoff stays short.
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// A part that gave fewer bytes than this, in less than this time, was hardly worth its request.
const POOR_PART: (u64, Duration) = (16 * 1024, Duration::from_secs(1));
/// After this many of those in a row, the next request waits.
const FREE_POOR_PARTS: u32 = 3;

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

type SendRest<R> = dyn FnMut(Parts, Tries) -> BoxFuture<Response<R>> + Send;

/// Everything needed to ask again, with the service's type erased.
pub(super) struct Rest<R> {
    pub(super) version: Version,
    pub(super) source: Source,
    pub(super) head: RequestHead,
    send: Box<SendRest<R>>,
    on_resume: Option<Arc<OnResume>>,
    requests: Arc<AtomicU32>,
    /// When, and at which offset, the current part began.
    part_began: Option<(Time, u64)>,
    poor_parts: Option<(u32, Backoff)>,
}

impl<R: Body + Send + 'static> Rest<R> {
    /// `requests` is how many the download has made.
    pub(super) fn new<S, B>(
        (service, head, mut body): (S, RequestHead, Replayer<B>),
        (version, source): (Version, Source),
        on_resume: Option<Arc<OnResume>>,
        requests: u32,
    ) -> Self
    where
        S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>, Future: Send>
            + Clone
            + Send
            + 'static,
        B: Replayable + Send,
    {
        // Each request readies a clone, so a body that lies unread holds no permit.
        let send = move |head, tries: Tries| -> BoxFuture<_> {
            let mut request =
                Request::from_parts(head, body.copy().expect("the body is in memory"));
            let mut transport =
                Asking { service: service.clone(), tries, body: std::marker::PhantomData };
            Box::pin(async move {
                time::wait_until(transport.tries.start_at).await;
                let settings = &mut transport.tries.config.settings;
                settings.deadline = Some(transport.tries.give_up_at - Time::now());
                let limits =
                    Limits::new(Client::Opaque, settings, &RetryOptions::new(), &mut request);
                let call =
                    Driver::open(transport, limits, request, |_| Poll::Pending, Asking::send);
                call.await.map_err(out_of_tries)
            })
        };
        let requests = Arc::new(AtomicU32::new(requests));
        Self {
            version,
            source,
            head,
            send: Box::new(send),
            on_resume,
            requests,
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
        timeouts: Timeouts,
        give_up_at: Time,
    ) -> BoxFuture<Response<R>> {
        let settings = Settings {
            retries: u32::MAX,
            first_cut: timeouts.stall(true),
            // Long enough for a delay that the server names. The policy caps the others.
            max_delay: timeouts.patience / 2,
            no_budget: true,
            ..Settings::default()
        };
        let start_at = self.pace(offset, &settings);
        let mut head = self.head.to_parts();
        let refused = match self.version.ask(wanted, &mut head.headers) {
            Err(why) => cannot_resume(why),
            Ok(()) if start_at >= give_up_at => explain(NO_PROGRESS, cause),
            Ok(()) => {
                let events = Arc::new(Events { quiet: true, ..Events::default() });
                let config = Config { settings, events, ..Config::default() };
                let (requests, on_resume, cause) =
                    (self.requests.clone(), self.on_resume.clone(), cause.into());
                return (self.send)(
                    head,
                    Tries { config, start_at, give_up_at, offset, cause, requests, on_resume },
                );
            }
        };
        Box::pin(async { Err(refused) })
    }

    /// When to ask, so that a server which gives a few bytes at a time is not hammered.
    fn pace(&mut self, offset: u64, settings: &Settings) -> Time {
        let now = Time::now();
        let is_poor =
            |(at, from): (Time, u64)| offset - from < POOR_PART.0 && now - at < POOR_PART.1;
        let mut start_at = now;
        if self.part_began.is_some_and(is_poor) {
            let (count, backoff) =
                self.poor_parts.get_or_insert_with(|| (0, Backoff::new(rand::random())));
            *count = count.saturating_add(1);
            if *count > FREE_POOR_PARTS {
                start_at = now + backoff.exponential(settings).min(MAX_BACKOFF);
            }
        } else {
            self.poor_parts = None;
        }
        self.part_began = Some((start_at, offset));
        start_at
    }
}

pub(super) fn cannot_resume(why: &str) -> BoxError {
    Explained::permanent(format!("cannot resume the download: {why}"))
}

const NO_PROGRESS: &str = "the download got no new byte within its `patience`";

fn out_of_tries(error: RetryError) -> BoxError {
    let what = if error.reason() == StopReason::Deadline {
        NO_PROGRESS
    } else {
        "cannot resume the download"
    };
    // The last failure says more than a count of attempts does.
    let below = error.source().and_then(RetryError::find).unwrap_or(&error);
    let why = below.stats().history().last().map_or_else(|| describe(below), ToString::to_string);
    Explained::transient(format!("{what}: {why}"), Some(error.into()))
}

/// The requests for one part.
struct Tries {
    config: Config,
    start_at: Time,
    give_up_at: Time,
    offset: u64,
    /// Why the last request failed.
    cause: SharedError,
    requests: Arc<AtomicU32>,
    on_resume: Option<Arc<OnResume>>,
}

struct Asking<S, B> {
    service: S,
    tries: Tries,
    body: std::marker::PhantomData<fn(B)>,
}

impl<S, B, R> Transport for Asking<S, B>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>>,
    B: Replayable,
    R: Body,
{
    type Body = B;
    type Future = S::Future;
    type Reply = Response<R>;

    fn config(&self) -> &Config {
        &self.tries.config
    }

    fn policy(&self) -> &impl Policy {
        &KeepAsking
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.service.poll_ready(cx).map_err(Into::into)
    }

    fn send(&mut self, mut request: Request<B>) -> S::Future {
        let Tries { offset, cause, requests, on_resume, .. } = &self.tries;
        events::resuming(on_resume.as_deref(), request.uri(), *offset, &**cause);
        let earlier = requests.fetch_add(1, Relaxed);
        request.extensions_mut().insert(Resumed { earlier, cause: cause.clone() });
        self.service.call(request)
    }

    fn receive(&mut self, output: Result<Response<R>, S::Error>) -> Result<Response<R>, BoxError> {
        let response = output.map_err(|error| {
            self.tries.cause = error.into().into();
            BoxError::from(self.tries.cause.clone())
        })?;
        self.tries.cause =
            Explained::permanent(format!("the server answered {}", response.status())).into();
        Ok(response)
    }
}

/// Goes on after whatever a retry layer below would have retried, had it been allowed to.
struct KeepAsking;

impl Policy for KeepAsking {
    fn classify(&self, attempt: &Attempt<'_>) -> Verdict {
        use StopReason::*;
        let Some(below) = attempt.error().and_then(RetryError::find) else {
            return DefaultPolicy::new().classify(attempt);
        };
        match below.reason() {
            RetriesExhausted | Deadline | BudgetExhausted | CircuitOpen | RateLimited => {
                Verdict::Transient { delay: below.retry_after(), unprocessed: false }
            }
            _ => Verdict::Permanent,
        }
    }

    fn backoff(&self, _: &Attempt<'_>, proposed: Duration) -> Duration {
        proposed.min(MAX_BACKOFF)
    }
}
