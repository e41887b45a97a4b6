//! The one retry loop. It polls and reads the clock, and leaves every decision to the engine.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use http::{Request, request::Parts};
use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower::BoxError;

use crate::{
    call::config::BoxFuture,
    call::drain::LAST_DRAIN,
    call::engine::{Call, Step},
    call::failure::{Failure, Fault},
    call::transport::{Reply, Transport},
    error::{Details, Problem, RetryError},
    policy::Verdict,
    policy::attempt::Outcome,
    replay::Resend,
    stats::StopReason,
    time::Timer,
};

pin_project! {
    /// `F`, `B`, `R` and `D` are the transport's future, body, reply and reply body. Naming them
    /// through `T` instead would keep rustc from proving some callers' futures `Send`.
    #[project = Driving]
    pub(crate) struct Driver<T, F, B, R, D> {
        #[pin]
        state: State<F, B>,
        #[pin]
        timer: Timer,
        transport: T,
        call: Call,
        body: Resend<B>,
        failure: Option<Box<Failure<R, D>>>,
    }
}

pin_project! {
    #[project = Awaiting]
    enum State<F, B> {
        // The response head, or the attempt's timeout.
        Response { #[pin] future: F },
        // The end of a wait, while the last response drains.
        Wait { wait: (Instant, Duration) },
        // The `prepare_retry` hook.
        Head { future: BoxFuture<Parts> },
        // The next attempt's body.
        Body { head: Option<Box<Parts>> },
        // The inner service's readiness.
        Ready { request: Option<Box<Request<B>>> },
        // The last response's body, for the error.
        LastBody { wait: (Instant, Duration), error: Option<RetryError> },
        Nothing,
    }
}

/// The end of the call, or `None` if it goes on in another state.
type End<R> = Option<Result<R, RetryError>>;

impl<T: Transport> Driver<T, T::Future, T::Body, T::Reply, <T::Reply as Reply>::Body> {
    /// Starts a call on a transport that is ready. `first` sends the first attempt.
    #[inline]
    pub(crate) fn start(
        mut transport: T,
        call: Call,
        body: Resend<T::Body>,
        first: impl FnOnce(&mut T) -> T::Future,
    ) -> Self {
        if let Some(hook) = &transport.config().on_request {
            hook(&call.head, 1);
        }
        let state = State::Response { future: first(&mut transport) };
        Self { state, timer: Timer::default(), transport, call, body, failure: None }
    }

    /// Starts a call that must wait for readiness first, or whose service has already failed.
    #[cold]
    pub(crate) fn start_unready(
        transport: T,
        mut call: Call,
        body: Resend<T::Body>,
        request: Result<Request<T::Body>, BoxError>,
    ) -> Self {
        call.hold_first(transport.config());
        let (request, fault) = match request {
            Ok(request) => (Some(Box::new(request)), Fault::TimedOut(call.limits.deadline)),
            Err(error) => (None, Fault::Error(error)),
        };
        // If no attempt is ever made, this is the failure to report.
        let failure = Some(Box::new(Failure { fault: Some(fault), ..Failure::default() }));
        Self {
            state: State::Ready { request },
            timer: Timer::default(),
            transport,
            call,
            body,
            failure,
        }
    }

    pub(crate) fn transport(self: Pin<&mut Self>) -> &mut T {
        self.project().transport
    }
}

impl<T: Transport> Future for Driver<T, T::Future, T::Body, T::Reply, <T::Reply as Reply>::Body> {
    type Output = Result<T::Reply, RetryError>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        loop {
            let end = match this.state.as_mut().project() {
                Awaiting::Response { future } => match future.poll(cx) {
                    Poll::Ready(output) => match this.transport.receive(output) {
                        Ok(reply) => {
                            let verdict = this.end_attempt(reply.outcome());
                            if this.call.ends_at_once(this.transport.config(), &verdict) {
                                this.body.deliver();
                                return Poll::Ready(Ok(reply));
                            }
                            this.after_attempt(Ok(reply), verdict, cx)
                        }
                        Err(error) => this.after_fault(Fault::Error(error), cx),
                    },
                    Poll::Pending if this.body.is_stranded(cx) => this.after_fault(
                        Fault::Error(Problem::permanent("the request body failed").into()),
                        cx,
                    ),
                    Poll::Pending => {
                        let limit = ready!(this.poll_timeout(cx));
                        this.after_fault(Fault::TimedOut(limit), cx)
                    }
                },
                _ => this.poll_between_attempts(cx),
            };
            if let Some(end) = ready!(end) {
                return Poll::Ready(end);
            }
        }
    }
}

impl<T: Transport> Driving<'_, T, T::Future, T::Body, T::Reply, <T::Reply as Reply>::Body> {
    #[inline]
    fn poll_timeout(&mut self, cx: &mut Context<'_>) -> Poll<Duration> {
        loop {
            ready!(self.timer.as_mut().poll(self.call.attempt_ends(), cx));
            if !self.note_progress() {
                return Poll::Ready(self.call.nearest_limit());
            }
        }
    }

    fn note_progress(&mut self) -> bool {
        self.body
            .last_frame()
            .is_some_and(|at| self.call.note_progress(self.transport.config(), at))
    }

    #[inline]
    fn end_attempt(&mut self, outcome: Outcome<'_>) -> Verdict {
        // The attempt's future may hold a permit that the next attempt needs.
        self.state.set(State::Nothing);
        self.call.classify(self.transport.config(), self.transport.policy(), outcome)
    }

    #[cold]
    fn after_fault(&mut self, fault: Fault, cx: &mut Context<'_>) -> Poll<End<T::Reply>> {
        let verdict = self.end_attempt(fault.outcome());
        self.after_attempt(Err(fault), verdict, cx)
    }

    #[cold]
    fn after_attempt(
        &mut self,
        result: Result<T::Reply, Fault>,
        verdict: Verdict,
        cx: &mut Context<'_>,
    ) -> Poll<End<T::Reply>> {
        self.note_progress();
        let (config, now) = (self.transport.config(), Instant::now());
        let outcome = result.as_ref().map_or_else(Fault::outcome, Reply::outcome);
        let step = self.call.judge(
            (config, self.transport.policy()),
            outcome,
            verdict,
            || self.body.hold(),
            now,
        );
        let hold = config.return_last_response || matches!(step, Step::Deliver(_));
        self.failure.get_or_insert_default().set(result, hold);
        self.take(step, now, cx)
    }

    #[cold]
    fn poll_between_attempts(&mut self, cx: &mut Context<'_>) -> Poll<End<T::Reply>> {
        let failure = self.failure.get_or_insert_default();
        let drained = failure.poll_drain(cx).is_ready();
        let next = match self.state.as_mut().project() {
            Awaiting::Wait { wait } => {
                if !wait.1.is_zero() {
                    ready!(self.timer.as_mut().poll(*wait, cx));
                }
                let now = Instant::now();
                let step = self.call.admit(self.transport.config(), now);
                return self.take(step, now, cx);
            }
            Awaiting::Head { future } => future.as_mut().poll(cx).map(|head| match head {
                Ok(head) => Ok(State::Body { head: Some(Box::new(head)) }),
                Err(error) => Err((StopReason::PrepareFailed, Some(error))),
            }),
            Awaiting::Body { head } => self.body.poll_next(cx).map(|body| {
                let body = body.map_err(|error| (StopReason::BodyFailed, Some(error)))?;
                failure.release(cx);
                Ok(State::Ready {
                    request: head.take().map(|head| Box::new(Request::from_parts(*head, body))),
                })
            }),
            Awaiting::Ready { request: None } => Poll::Ready(Err((StopReason::NotReady, None))),
            Awaiting::Ready { request } => self.transport.poll_ready(cx).map(|ready| {
                ready.map_err(|error| (StopReason::NotReady, Some(error)))?;
                let request = *request.take().expect("the arm above takes `None`");
                self.call.sending(self.transport.config(), &request, Instant::now());
                Ok(State::Response { future: self.transport.send(request) })
            }),
            Awaiting::LastBody { wait, error } => {
                if !drained {
                    ready!(self.timer.as_mut().poll(*wait, cx));
                }
                let mut error = error.take().expect("polled after completion");
                if let Some((response, truncated)) =
                    failure.drain.as_mut().map(|drain| drain.take())
                {
                    (error.0.response, error.0.truncated) = (Some(response), truncated);
                }
                self.body.abandon();
                return Poll::Ready(Some(Err(error)));
            }
            Awaiting::Response { .. } | Awaiting::Nothing => panic!("polled after completion"),
        };
        Poll::Ready(match next {
            Poll::Ready(Ok(state)) => self.enter(state),
            Poll::Ready(Err((reason, error))) => self.give_up(reason, error, Instant::now()),
            Poll::Pending => {
                ready!(self.timer.as_mut().poll(self.call.call_ends(), cx));
                self.give_up(StopReason::Deadline, None, Instant::now())
            }
        })
    }

    fn enter(&mut self, state: State<T::Future, T::Body>) -> End<T::Reply> {
        self.state.set(state);
        None
    }

    fn take(&mut self, step: Step, now: Instant, cx: &mut Context<'_>) -> Poll<End<T::Reply>> {
        let (config, failure) = (self.transport.config(), self.failure.get_or_insert_default());
        Poll::Ready(match step {
            Step::Deliver(reason) => {
                let stats = self.call.close(config, reason, now);
                self.body.deliver();
                failure.held.take().map(|mut reply| {
                    if stats.attempts() > 1 || self.call.limits.record_stats {
                        reply.attach(stats);
                    }
                    Ok(reply)
                })
            }
            Step::Wait(delay) => {
                self.state.set(State::Wait { wait: (now, delay) });
                if delay.is_zero() {
                    // Let other tasks run, even if every attempt fails at once.
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                None
            }
            Step::Retry => {
                let head = self.call.head.to_parts();
                let state = match &config.prepare_retry {
                    Some(hook) => State::Head {
                        future: hook(head, &self.call.attempt(config, failure.outcome())),
                    },
                    None => State::Body { head: Some(Box::new(head)) },
                };
                self.enter(state)
            }
            Step::GiveUp(reason, error) => self.give_up(reason, error, now),
        })
    }

    fn give_up(
        &mut self,
        mut reason: StopReason,
        mut source: Option<BoxError>,
        now: Instant,
    ) -> End<T::Reply> {
        let (config, failure) = (self.transport.config(), self.failure.get_or_insert_default());
        // Whatever the client made of it, a failed request body is the real cause.
        if source.is_none()
            && let Some(cause) = self.body.take_failure()
        {
            (reason, source) = (StopReason::BodyFailed, cause.unless_in(failure.outcome()));
        }
        let stats = self.call.close(config, reason, now);
        self.call.report(config, failure.outcome(), &stats);
        if source.is_none()
            && let Some(mut reply) = failure.held.take()
        {
            self.state.set(State::Nothing);
            self.body.deliver();
            reply.attach(stats);
            return Some(Ok(reply));
        }
        let left = self.call.time_left(now);
        let timed_out = left.is_zero() && reason == StopReason::Deadline
            || source.is_none() && self.call.attempt(config, failure.outcome()).is_timeout();
        let source = source.or_else(|| failure.fault.take().map(Fault::into_error));
        let retry_after = self.call.hint();
        let details =
            Details { stats, source, response: None, truncated: false, retry_after, timed_out };
        failure.discard();
        self.enter(State::LastBody {
            wait: (now, left.min(LAST_DRAIN)),
            error: Some(RetryError(Box::new(details))),
        })
    }
}
