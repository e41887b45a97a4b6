//! Polls a call that is more than a first try: its attempts in flight, and the way to its next.
//! Every decision is left to the [`Call`].

use std::{
    mem,
    pin::Pin,
    task::{Context, Poll},
};

use http::{Request, request::Parts};
use tower::BoxError;

use super::{
    last::Last,
    leg::Leg,
    machine::{Call, End, Leave, Step, Stop, Watch},
    neighbours::response_frames,
    transport::{Reply, Transport},
};
use crate::{
    error::{BoxFuture, Explained, RetryError, SharedError},
    policy::Verdict,
    replay::{Reader, Replayer},
    stats::StopReason,
    time::{Time, Timer},
};

pub(super) struct Ongoing<F, B, R, D> {
    call: Box<Call>,
    /// The futures of the call's flights, but for a first one that is in the driver's own slot.
    beside: Vec<Pin<Box<F>>>,
    next: Next,
    /// The next attempt's request, as far as it has been made.
    head: Option<Box<Parts>>,
    body: Option<B>,
    last: Last<R, D>,
    held: Option<Box<Held<R>>>,
}

/// An answer that is neither a success nor worth a retry. An attempt beside it may have caused
/// it, as with a 409, so it waits for those in flight.
struct Held<R> {
    /// Of two such answers, that of the earlier attempt is kept.
    number: u32,
    reader: Reader,
    reply: R,
}

/// What the next attempt waits for, in order.
enum Next {
    /// None is due.
    Nothing,
    Backoff(Time),
    /// The host's leave.
    Leave,
    /// The `prepare_retry` hook, until a deadline.
    Head(BoxFuture<Parts>, Time),
    /// Its body, until a deadline.
    Body(Time),
    Readiness,
    /// There is none. The call gives up once no attempt is in flight.
    Stop(Stop),
    /// The call has given up, and reads the last response's body for its error.
    LastBody(RetryError, Time),
}

impl<F, B, R: Reply<Body = D>, D: http_body::Body> Ongoing<F, B, R, D> {
    /// `cause` is what broke the download whose rest the call asks for, if it does.
    pub(super) fn new(call: Box<Call>, cause: Option<SharedError>) -> Self {
        let (beside, next, last) = (Vec::new(), Next::Nothing, Last::new(cause));
        Self { call, beside, next, head: None, body: None, last, held: None }
    }

    /// Sends the first attempt if it can go at once, and gives its future.
    pub(super) fn open(
        &mut self,
        transport: &mut impl Transport<Future = F, Body = B>,
        mut request: Request<B>,
        ready: Poll<Result<(), BoxError>>,
    ) -> Option<F> {
        let (call, now) = (&mut self.call, Time::now());
        let has_leave = call.has_leave(now);
        if has_leave {
            call.address(request.uri_mut());
        }
        self.next = match ready {
            Poll::Ready(Err(error)) => Next::Stop(Stop(StopReason::NotReady, Some(error))),
            Poll::Ready(Ok(())) if has_leave => {
                call.sending(&mut request, self.last.outcome(), Reader::FIRST, now);
                return Some(transport.send(request));
            }
            Poll::Pending if has_leave => Next::Readiness,
            _ => {
                transport.release_readiness();
                Next::Leave
            }
        };
        // The request for a download's rest is a retry, so it is made afresh and prepared.
        if !call.is_resumed() {
            let (head, body) = request.into_parts();
            (self.head, self.body) = (Some(Box::new(head)), Some(body));
        }
        None
    }
}

/// An ongoing call, with the parts of its driver.
pub(super) struct Driving<'a, T: Transport> {
    pub(super) ongoing: &'a mut Ongoing<T::Future, T::Body, T::Reply, ReplyBody<T>>,
    pub(super) slot: Pin<&'a mut Option<T::Future>>,
    pub(super) transport: &'a mut T,
    pub(super) body: &'a mut Replayer<T::Body>,
}

type ReplyBody<T> = <<T as Transport>::Reply as Reply>::Body;
type Output<T> = Result<<T as Transport>::Reply, RetryError>;
/// How an attempt ended.
type Ended<T> = Result<<T as Transport>::Reply, BoxError>;

/// What came of working towards the next attempt.
enum Advanced<T: Transport> {
    Sent,
    /// It waits to be woken, or until then.
    Waits(Time),
    Over(Output<T>),
}

impl<T: Transport> Driving<'_, T> {
    /// `ended` and `moved` are what the driver has just seen of the first attempt.
    pub(super) fn poll(
        mut self,
        timer: Pin<&mut Timer>,
        ended: Option<(Ended<T>, Verdict)>,
        moved: bool,
        cx: &mut Context<'_>,
    ) -> Poll<Output<T>> {
        let now = Time::now();
        self.ongoing.call.start(now);
        if moved {
            self.ongoing.call.response_moved(0, now);
        }
        if let Some((result, verdict)) = ended
            && let Some(reply) = self.attempt_ended(0, result, Some(verdict), now)
        {
            return Poll::Ready(Ok(reply));
        }
        // With one attempt for each poll, other tasks run even if every attempt fails at once.
        let mut has_sent = false;
        let wake_at = loop {
            if let Some(reply) = self.poll_flights(cx, now) {
                return Poll::Ready(Ok(reply));
            }
            let look_at = self.watch(cx, now);
            if has_sent && !matches!(self.ongoing.next, Next::Nothing) {
                break Time::LONG_AGO;
            }
            match self.advance(cx, now) {
                Advanced::Sent => has_sent = true,
                Advanced::Waits(until) => break until.min(look_at),
                Advanced::Over(output) => return Poll::Ready(output),
            }
        };
        if timer.poll(wake_at, cx).is_ready() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// Where in `beside` the future of the flight at `index` is, unless it is in the slot.
    fn boxed(&self, index: usize) -> Option<usize> {
        index.checked_sub(self.slot.is_some().into())
    }

    /// Polls every attempt in flight, oldest first. Gives the reply that wins, if one does.
    fn poll_flights(&mut self, cx: &mut Context<'_>, now: Time) -> Option<T::Reply> {
        let mut index = 0;
        while index < self.ongoing.call.flights().len() {
            let future = match self.boxed(index) {
                Some(at) => self.ongoing.beside[at].as_mut(),
                None => self.slot.as_mut().as_pin_mut().expect("it is in flight"),
            };
            let frames = response_frames();
            match future.poll(cx) {
                Poll::Ready(output) => {
                    let result = self.transport.receive(output);
                    if let Some(reply) = self.attempt_ended(index, result, None, now) {
                        return Some(reply);
                    }
                }
                Poll::Pending => {
                    if frames != response_frames() {
                        self.ongoing.call.response_moved(index, now);
                    }
                    index += 1;
                }
            }
        }
        None
    }

    /// Takes the attempt at `index` out of flight, and plans what follows. Gives its reply if that
    /// ends the call.
    fn attempt_ended(
        &mut self,
        index: usize,
        result: Ended<T>,
        verdict: Option<Verdict>,
        now: Time,
    ) -> Option<T::Reply> {
        // Its future may hold a permit that the next attempt needs.
        match self.boxed(index) {
            Some(at) => drop(self.ongoing.beside.remove(at)),
            None => self.slot.set(None),
        }
        let Ongoing { call, next, last, held, .. } = &mut *self.ongoing;
        let Leg { number, reader, .. } = call.flights()[index];
        if let Next::Readiness = next {
            self.transport.release_readiness();
        }
        let step =
            call.attempt_ended(self.transport.policy(), index, &result, verdict, self.body, now);
        let planned = match (step, result) {
            (Step::Deliver(reason), Ok(reply)) => {
                return Some(self.deliver(reason, reader, reply, now));
            }
            (Step::Hold, Ok(reply)) => {
                if held.as_ref().is_none_or(|held| number < held.number) {
                    *held = Some(Box::new(Held { number, reader, reply }));
                }
                Next::Stop(Stop(StopReason::Permanent, None))
            }
            (step, result) => {
                last.set(result, call.returns_last_response());
                match step {
                    Step::Backoff(until) => Next::Backoff(until),
                    Step::Stop(stop) => Next::Stop(stop),
                    Step::Deliver(_) | Step::Hold => unreachable!("those are for replies"),
                }
            }
        };
        // After an error of a hook, of the policy or of readiness, nothing more may be sent.
        if !matches!(next, Next::Stop(Stop(_, Some(_)))) {
            (*next, self.ongoing.head, self.ongoing.body) = (planned, None, None);
        }
        None
    }

    /// Ends attempts whose time is up, and plans a copy if one is due. Says when to look again.
    fn watch(&mut self, cx: &Context<'_>, now: Time) -> Time {
        let Ongoing { call, next, last, .. } = &mut *self.ongoing;
        let timed_out = match call.watch(
            self.transport.policy(),
            self.body,
            matches!(next, Next::Nothing),
            cx,
            now,
        ) {
            Watch::Until(until) => return until,
            Watch::Copy(overdue, until) => {
                last.error = Some(overdue.into());
                *next = Next::Leave;
                return until;
            }
            Watch::TimedOut(timed_out) => Some(timed_out),
            Watch::BodyFailed => None,
        };
        for index in (0..call.flights().len()).rev() {
            let body_failed = || Explained::permanent("the request body failed");
            self.attempt_ended(
                index,
                Err(timed_out.map_or_else(body_failed, Into::into)),
                None,
                now,
            );
        }
        Time::NEVER
    }

    /// Goes through the steps of [`Next`] for as long as none has to wait.
    fn advance(&mut self, cx: &mut Context<'_>, now: Time) -> Advanced<T> {
        let stop = |reason, error| Next::Stop(Stop(reason, error));
        loop {
            let Ongoing { call, next, head, body, last, .. } = &mut *self.ongoing;
            let drained = last.poll_drain(cx).is_ready();
            *next = match next {
                Next::Backoff(until) if now < *until => return Advanced::Waits(*until),
                Next::Backoff(_) => Next::Leave,
                Next::Leave => {
                    match call.ask_leave(self.transport.policy(), last.outcome(), cx.waker(), now) {
                        Leave::Wait(until) => return Advanced::Waits(until),
                        Leave::Denied(reason) => stop(reason, None),
                        Leave::Granted => match call.prepare(head, last.outcome()) {
                            Some(hook) => Next::Head(hook, call.hook_deadline(now)),
                            None => Next::Body(call.hook_deadline(now)),
                        },
                    }
                }
                Next::Head(hook, until) => match hook.as_mut().poll(cx) {
                    Poll::Ready(Ok(made)) => match call.follow(head.insert(made.into())) {
                        true => Next::Leave,
                        false => Next::Body(*until),
                    },
                    Poll::Ready(Err(error)) => stop(StopReason::PrepareFailed, Some(error)),
                    Poll::Pending if now < *until => return Advanced::Waits(*until),
                    Poll::Pending => stop(StopReason::Deadline, None),
                },
                Next::Body(_) if body.is_some() => {
                    last.release(cx);
                    Next::Readiness
                }
                Next::Body(until) => {
                    match self.body.poll_next(call.flights().first().map(|it| it.reader), cx) {
                        Poll::Ready(Ok(made)) => {
                            *body = Some(made);
                            continue;
                        }
                        Poll::Ready(Err((reason, error))) => stop(reason, error),
                        Poll::Pending if now < *until => return Advanced::Waits(*until),
                        Poll::Pending => stop(StopReason::Deadline, None),
                    }
                }
                // When a call times out, the next gets its permit before its own timer has fired.
                Next::Readiness if now >= call.deadline() => stop(StopReason::Deadline, None),
                Next::Readiness => match self.transport.poll_ready(cx) {
                    Poll::Ready(Ok(())) => return self.send(now),
                    Poll::Ready(Err(error)) => stop(StopReason::NotReady, Some(error)),
                    Poll::Pending => return Advanced::Waits(call.deadline()),
                },
                Next::LastBody(_, until) if !drained && now < *until => {
                    return Advanced::Waits(*until);
                }
                Next::Nothing | Next::Stop(_) if !call.flights().is_empty() => {
                    return Advanced::Waits(Time::NEVER);
                }
                _ => match self.give_up(now) {
                    Some(output) => return Advanced::Over(output),
                    None => continue,
                },
            };
        }
    }

    fn send(&mut self, now: Time) -> Advanced<T> {
        let Ongoing { call, beside, next, head, body, last, held } = &mut *self.ongoing;
        let (head, body) = head.take().zip(body.take()).expect("both were made");
        let mut request = Request::from_parts(*head, body);
        if let Some(held) = held.as_mut().filter(|_| call.flights().is_empty()) {
            // No other attempt can cause this one's answer, so it is the better one.
            held.number = u32::MAX;
        }
        call.sending(&mut request, last.outcome(), self.body.upload.newest(), now);
        let future = self.transport.send(request);
        match call.flights().len() == 1 {
            true => self.slot.set(Some(future)),
            false => beside.push(Box::pin(future)),
        }
        *next = Next::Nothing;
        Advanced::Sent
    }

    fn deliver(
        &mut self,
        reason: StopReason,
        reader: Reader,
        mut reply: T::Reply,
        now: Time,
    ) -> T::Reply {
        self.slot.set(None);
        self.ongoing.beside.clear();
        self.body.upload.deliver(reader);
        self.ongoing.call.deliver(reason, &mut reply, now);
        reply
    }

    /// Ends a call that has no attempt in flight and none to come, unless the last response's
    /// body has yet to be read.
    fn give_up(&mut self, now: Time) -> Option<Output<T>> {
        self.transport.release_readiness();
        if let Some(held) = self.ongoing.held.take() {
            return Some(Ok(self.deliver(StopReason::Permanent, held.reader, held.reply, now)));
        }
        let Ongoing { call, next, last, .. } = &mut *self.ongoing;
        match mem::replace(next, Next::Nothing) {
            Next::Stop(stop) => match call.give_up(stop, last, self.body, now) {
                End::Reply(reply) => return Some(Ok(reply)),
                End::Error(error, until) => *next = Next::LastBody(error, until),
            },
            Next::LastBody(mut error, _) => {
                last.complete(&mut error);
                self.body.upload.abandon();
                return Some(Err(error));
            }
            _ => unreachable!("with nothing in flight, something is planned"),
        }
        None
    }
}
