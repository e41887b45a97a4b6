//! The one retry loop. It polls and reads the clock, and leaves every decision to the [`Call`].

use std::{
    cell::LazyCell,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Request, request::Parts};
use pin_project_lite::pin_project;
use tower::BoxError;

use super::{
    last::Last,
    limits::Limits,
    machine::{Call, End, Leave, Next, Stop},
    neighbours::response_frames,
    transport::{Inspect, Reply, Transport, outcome},
};
use crate::{
    error::{BoxFuture, Explained, RetryError},
    replay::Replayer,
    stats::StopReason,
    time::{Time, Timer},
};

pin_project! {
    /// `F`, `B`, `R` and `D` are the transport's future, body, reply and reply body. Naming them
    /// through `T` instead would keep rustc from proving some callers' futures `Send`.
    #[project = Driving]
    pub(crate) struct Driver<T, F, B, R, D> {
        #[pin]
        attempt: Option<F>,
        #[pin]
        timer: Timer,
        transport: T,
        call: Call,
        body: Replayer<B>,
        between: Option<Box<Between<B, R, D>>>,
    }
}

/// The state of a call that has no attempt in flight. Most calls never need it.
struct Between<B, R, D> {
    awaiting: Awaiting,
    /// The next attempt's request, as far as it has been made.
    head: Option<Parts>,
    body: Option<B>,
    last: Last<R, D>,
}

/// What a call waits for between attempts, in order.
enum Awaiting {
    /// The end of the backoff.
    Backoff(Time),
    /// The host's leave. `addressed` says that the head is final already.
    Leave { addressed: bool },
    /// The `prepare_retry` hook, until a deadline.
    Head(BoxFuture<Parts>, Time),
    /// The next body, until a deadline.
    Body(Time),
    /// The inner service's readiness.
    Ready,
    /// Nothing: the call is to give up.
    Stop(Stop),
    /// The last response's body, for the error.
    LastBody(RetryError, Time),
    /// Nothing: an attempt is in flight, or the call is over.
    Attempt,
}

type Output<R> = Result<R, RetryError>;

impl<T: Transport> Driver<T, T::Future, T::Body, T::Reply, <T::Reply as Reply>::Body> {
    /// Opens a call. If nothing is in the way, its first attempt goes out at once through `send`.
    /// `ready` says whether `send` may be called.
    #[inline(always)]
    pub(crate) fn open(
        mut transport: T,
        limits: Limits,
        mut request: Request<T::Body>,
        ready: impl FnOnce(&mut T) -> Poll<Result<(), BoxError>>,
        send: impl FnOnce(&mut T, Request<T::Body>) -> T::Future,
    ) -> Self {
        let resumed = request.extensions_mut().remove();
        let mut call = Call::new(limits, &request);
        let body = call.open((transport.config(), transport.policy()), request.body_mut(), resumed);
        // Most calls need no clock here, and the others only one reading.
        let clock = LazyCell::new(Time::now);
        let awaiting = if call.has_leave(transport.config(), || *clock) {
            call.address(request.uri_mut(), || *clock);
            match ready(&mut transport) {
                Poll::Ready(Ok(())) => None,
                Poll::Ready(Err(error)) => {
                    Some(Awaiting::Stop(Stop(StopReason::NotReady, Some(error))))
                }
                Poll::Pending => Some(Awaiting::Ready),
            }
        } else {
            Some(Awaiting::Leave { addressed: false })
        };
        let (attempt, between) = match awaiting {
            None => {
                call.sending(transport.config(), &mut request, None, || *clock);
                (Some(send(&mut transport, request)), None)
            }
            Some(awaiting) => (None, Some(Between::before_first(&call, awaiting, request))),
        };
        Self { attempt, timer: Timer::default(), transport, call, body, between }
    }

    /// Whether the first attempt has yet to be sent.
    #[inline]
    pub(crate) fn is_held_back(&self) -> bool {
        self.attempt.is_none()
    }

    #[cfg(feature = "reqwest")]
    pub(crate) fn transport_mut(&mut self) -> &mut T {
        &mut self.transport
    }

    pub(crate) fn transport(self: Pin<&mut Self>) -> &mut T {
        self.project().transport
    }
}

impl<B, R: Reply<Body = D>, D: http_body::Body> Between<B, R, D> {
    fn new(awaiting: Awaiting) -> Box<Self> {
        Box::new(Self { awaiting, head: None, body: None, last: Last::default() })
    }

    #[cold]
    fn before_first(call: &Call, awaiting: Awaiting, request: Request<B>) -> Box<Self> {
        let (mut between, (head, body)) = (Self::new(awaiting), request.into_parts());
        match call.resumes() {
            // As for any retry, the request is made afresh and prepared.
            Some(resumed) => between.last = Last::of_download(&resumed.cause),
            None => (between.head, between.body) = (Some(head), Some(body)),
        }
        between
    }
}

impl<T: Transport> Future for Driver<T, T::Future, T::Body, T::Reply, <T::Reply as Reply>::Body> {
    type Output = Output<T::Reply>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        this.call.start(this.transport.config(), Time::now);
        loop {
            let Some(attempt) = this.attempt.as_mut().as_pin_mut() else {
                match ready!(this.poll_between_attempts(cx)) {
                    Some(output) => return Poll::Ready(output),
                    None => continue,
                }
            };
            let frames = response_frames();
            let result = match attempt.poll(cx) {
                Poll::Ready(output) => this.transport.receive(output),
                Poll::Pending => Err(ready!(this.poll_cut(frames != response_frames(), cx))),
            };
            // The attempt's future may hold a permit that the next attempt needs.
            this.attempt.set(None);
            let rules = (this.transport.config(), this.transport.policy());
            let answered_by = result.as_ref().ok().and_then(Inspect::answered_by);
            let next =
                this.call.attempt_ended(rules, outcome(&result), answered_by, this.body, Time::now);
            if let Next::Deliver(reason) = next
                && let Ok(mut reply) = result
            {
                this.call.deliver(rules.0, reason, &mut reply, this.body);
                return Poll::Ready(Ok(reply));
            }
            ready!(this.after_failure(next, result, cx));
        }
    }
}

impl<T: Transport> Driving<'_, T, T::Future, T::Body, T::Reply, <T::Reply as Reply>::Body> {
    /// Ready with the error that ends an attempt which is still pending.
    #[inline]
    fn poll_cut(&mut self, response_moved: bool, cx: &mut Context<'_>) -> Poll<BoxError> {
        let (config, policy) = (self.transport.config(), self.transport.policy());
        if self.body.upload.failed_unnoticed(cx) {
            return Poll::Ready(Explained::permanent("the request body failed"));
        }
        if response_moved {
            self.call.response_moved(config, Time::now());
        }
        let (mut at, mut check_now) = self.call.next_check(config);
        loop {
            if !std::mem::take(&mut check_now) {
                ready!(self.timer.as_mut().poll(at, cx));
            }
            match self.call.check_attempt((config, policy), self.body, cx.waker(), Time::now()) {
                Some(timed_out) => return Poll::Ready(timed_out.into()),
                None => at = self.call.next_check(config).0,
            }
        }
    }

    #[cold]
    fn after_failure(
        &mut self,
        next: Next,
        result: Result<T::Reply, BoxError>,
        cx: &Context<'_>,
    ) -> Poll<()> {
        let between = self.between.get_or_insert_with(|| Between::new(Awaiting::Attempt));
        between.last.set(result);
        match next {
            Next::Backoff { until, hold } => {
                if !hold {
                    between.last.discard();
                }
                between.awaiting = Awaiting::Backoff(until);
                // Other tasks get to run, even if every attempt fails at once and has no backoff.
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            Next::GiveUp(stop) => between.awaiting = Awaiting::Stop(stop),
            Next::Deliver(_) => unreachable!("only a reply is delivered"),
        }
        Poll::Ready(())
    }

    /// Ready with the end of the call, or with `None` once an attempt is in flight.
    #[cold]
    fn poll_between_attempts(&mut self, cx: &mut Context<'_>) -> Poll<Option<Output<T::Reply>>> {
        let between = &mut **self.between.as_mut().expect("polled after completion");
        let (call, last, now) = (&mut *self.call, &mut between.last, Time::now());
        let stop = |reason, error| Awaiting::Stop(Stop(reason, error));
        loop {
            let (config, drained) = (self.transport.config(), last.poll_drain(cx).is_ready());
            let mut timer = |at, cx: &mut Context<'_>| match now >= at {
                true => Poll::Ready(()),
                false => self.timer.as_mut().poll(at, cx),
            };
            let mut too_late =
                |at, cx: &mut Context<'_>| timer(at, cx).map(|()| stop(StopReason::Deadline, None));
            between.awaiting = match &mut between.awaiting {
                Awaiting::Backoff(until) => {
                    ready!(timer(*until, cx));
                    Awaiting::Leave { addressed: false }
                }
                Awaiting::Leave { addressed } => {
                    let rules = (config, self.transport.policy());
                    match (
                        call.ask_leave(rules, last.outcome(), cx.waker(), now),
                        &mut between.head,
                    ) {
                        (Leave::Wait(until), _) => {
                            ready!(timer(until, cx));
                            // The time has moved on since it was read.
                            cx.waker().wake_by_ref();
                            return Poll::Pending;
                        }
                        (Leave::Refused(stop), _) => Awaiting::Stop(stop),
                        (Leave::Granted, Some(head)) => {
                            if !*addressed {
                                call.address(&mut head.uri, || now);
                            }
                            Awaiting::Body(call.hook_deadline(config, now))
                        }
                        (Leave::Granted, head) => match call.prepare(config, last.outcome(), now) {
                            Ok(prepared) => {
                                *head = Some(prepared);
                                Awaiting::Body(call.hook_deadline(config, now))
                            }
                            Err(hook) => Awaiting::Head(hook, call.hook_deadline(config, now)),
                        },
                    }
                }
                Awaiting::Head(hook, deadline) => match hook.as_mut().poll(cx) {
                    Poll::Ready(Ok(head)) => {
                        match call.was_moved(config, between.head.insert(head)) {
                            true => Awaiting::Leave { addressed: true },
                            false => Awaiting::Body(*deadline),
                        }
                    }
                    Poll::Ready(Err(error)) => stop(StopReason::PrepareFailed, Some(error)),
                    Poll::Pending => ready!(too_late(*deadline, cx)),
                },
                Awaiting::Body(_) if between.body.is_some() => {
                    last.release(cx);
                    Awaiting::Ready
                }
                Awaiting::Body(deadline) => match self.body.poll_next(cx) {
                    Poll::Ready(Ok(body)) => {
                        between.body = Some(body);
                        continue;
                    }
                    Poll::Ready(Err(error)) => stop(StopReason::BodyFailed, Some(error)),
                    Poll::Pending => ready!(too_late(*deadline, cx)),
                },
                // When a call times out, the next gets its permit before its own timer has fired.
                Awaiting::Ready if now >= call.deadline() => stop(StopReason::Deadline, None),
                Awaiting::Ready => match self.transport.poll_ready(cx) {
                    Poll::Ready(Ok(())) => {
                        let (head, body) =
                            between.head.take().zip(between.body.take()).expect("both were made");
                        let mut request = Request::from_parts(head, body);
                        call.sending(
                            self.transport.config(),
                            &mut request,
                            Some(last.outcome()),
                            || now,
                        );
                        self.attempt.set(Some(self.transport.send(request)));
                        between.awaiting = Awaiting::Attempt;
                        return Poll::Ready(None);
                    }
                    Poll::Ready(Err(error)) => stop(StopReason::NotReady, Some(error)),
                    Poll::Pending => ready!(too_late(call.deadline(), cx)),
                },
                Awaiting::LastBody(_, until) if !drained && timer(*until, cx).is_pending() => {
                    return Poll::Pending;
                }
                ending => match std::mem::replace(ending, Awaiting::Attempt) {
                    Awaiting::Stop(stop) => {
                        match call.give_up(config, stop, last, self.body, now) {
                            End::Reply(reply) => return Poll::Ready(Some(Ok(reply))),
                            End::Error(error, until) => {
                                last.discard();
                                Awaiting::LastBody(error, until)
                            }
                        }
                    }
                    Awaiting::LastBody(mut error, _) => {
                        if let Some((response, truncated)) = last.take_drained() {
                            (error.0.response, error.0.truncated) = (Some(response), truncated);
                        }
                        self.body.upload.abandon();
                        return Poll::Ready(Some(Err(error)));
                    }
                    _ => panic!("polled after completion"),
                },
            };
        }
    }
}
