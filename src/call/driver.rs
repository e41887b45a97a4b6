//! The future of a call. Nearly every call is a first attempt that succeeds at a healthy host, and
//! needs only this file. Any other becomes [`Ongoing`].

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use http::Request;
use pin_project_lite::pin_project;
use tower::BoxError;

use super::{
    limits::{Client, Limits},
    machine::Call,
    neighbours::{Resumed, response_frames},
    ongoing::{Driving, Ongoing},
    opening::{Opening, classify},
    transport::{Reply, Transport, outcome},
};
use crate::{
    error::RetryError,
    policy::{Policy, Verdict},
    replay::{Reader, Replayer, RequestHead},
    settings::RetryOptions,
    time::{Time, Timer},
};

pin_project! {
    /// `F`, `B`, `R` and `D` are the transport's future, body, reply and reply body. Naming them
    /// through `T` instead would keep rustc from proving some callers' futures `Send`.
    pub(crate) struct Driver<T, F, B, R, D> {
        #[pin]
        slot: Option<F>,
        #[pin]
        timer: Timer,
        transport: T,
        body: Replayer<B>,
        stage: Stage<F, B, R, D>,
    }
}

enum Stage<F, B, R, D> {
    FirstTry(Opening),
    Ongoing(Ongoing<F, B, R, D>),
    Over,
}

impl<T: Transport> Driver<T, T::Future, T::Body, T::Reply, <T::Reply as Reply>::Body> {
    /// Opens a call. If nothing is in the way, its first attempt goes out at once. `ready` says
    /// whether the transport is.
    #[inline(always)]
    pub(crate) fn open(
        mut transport: T,
        client: Client,
        options: &RetryOptions,
        mut request: Request<T::Body>,
        ready: Poll<Result<(), BoxError>>,
    ) -> Self {
        let settings = &transport.config().settings;
        let mut limits = Limits::new(client, settings, options, &mut request);
        let resumed = request.extensions_mut().remove::<Resumed>();
        let head = RequestHead::of(&request);
        let replay = (limits.may_retry() || resumed.is_some())
            .then(|| transport.policy().clone_body(&head, request.body()));
        let body =
            Replayer::new(&head, request.body_mut(), replay.flatten(), settings.replay_limit);
        if limits.exact_timeout().is_some() {
            body.upload.time_every_frame();
        }
        let resumed = resumed.filter(|_| body.check().is_ok());
        limits.retries = if resumed.is_some() { 1 } else { limits.retries };
        let opening = Opening { head, limits, started: Time::LONG_AGO };

        let is_plain = resumed.is_none() && opening.is_plain(transport.config());
        let (slot, stage) = if is_plain && matches!(ready, Poll::Ready(Ok(()))) {
            (Some(transport.send(request)), Stage::FirstTry(opening))
        } else {
            let (earlier, cause) = resumed.map(|it| (it.earlier, it.cause)).unzip();
            let call = Call::new(transport.config(), opening, earlier.unwrap_or(0));
            let mut ongoing = Ongoing::new(call, cause);
            (ongoing.open(&mut transport, request, ready), Stage::Ongoing(ongoing))
        };
        Self { slot, timer: Timer::default(), transport, body, stage }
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
        let (mut ended, mut moved) = (None, false);
        if let Stage::FirstTry(opening) = this.stage {
            opening.start(Time::now);
            let frames = response_frames();
            match this.slot.as_mut().as_pin_mut().expect("polled after completion").poll(cx) {
                Poll::Ready(output) => {
                    let result = this.transport.receive(output);
                    let (config, outcome) = (this.transport.config(), outcome(&result));
                    let mut attempt = opening.attempt(config, outcome);
                    attempt.body_unread =
                        outcome.is_clients_error() && this.body.upload.seal_if_unread();
                    let verdict = classify(config, this.transport.policy(), &attempt);
                    if matches!(verdict, Verdict::Success | Verdict::Permanent)
                        && opening.ends_plainly(config, outcome)
                        && let Ok(reply) = result
                    {
                        this.slot.set(None);
                        this.body.upload.deliver(Reader::FIRST);
                        return Poll::Ready(Ok(reply));
                    }
                    ended = Some((result, verdict));
                }
                Poll::Pending if frames != response_frames() => moved = true,
                Poll::Pending => {
                    std::task::ready!(this.timer.as_mut().poll(opening.first_look(), cx))
                }
            }
        }

        let ongoing = this.stage.ongoing(this.transport);
        let (slot, transport, body) = (this.slot, this.transport, this.body);
        let output = Driving { ongoing, slot, transport, body }.poll(this.timer, ended, moved, cx);
        if output.is_ready() {
            *this.stage = Stage::Over;
        }
        output
    }
}

impl<F, B, R: Reply<Body = D>, D: http_body::Body> Stage<F, B, R, D> {
    fn ongoing(&mut self, transport: &impl Transport) -> &mut Ongoing<F, B, R, D> {
        if let Self::FirstTry(_) = self
            && let Self::FirstTry(opening) = std::mem::replace(self, Self::Over)
        {
            *self = Self::Ongoing(Ongoing::new(Call::in_flight(transport.config(), opening), None));
        }
        let Self::Ongoing(ongoing) = self else { panic!("polled after completion") };
        ongoing
    }
}
