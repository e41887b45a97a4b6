//! The view of a finished attempt that policies and hooks get.

use std::{
    error::Error,
    fmt,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use http::{Extensions, HeaderMap, Response, StatusCode, Uri, Version};
use tower::timeout::error::Elapsed;

use super::{
    describe::describe,
    errors::{self, ErrorClass},
    hints::{may_hold_advice, named_delay, tells_of_a_limit},
};
use crate::{
    error::{DynError, TimedOut},
    replay::RequestHead,
    time::Time,
};

pub(crate) type WallClock = dyn Fn() -> SystemTime + Send + Sync;

/// A finished attempt: the request's head, and the response's head or the error.
///
/// It displays as its status or as a line on its error, and never prints secrets.
#[derive(Clone, Copy)]
pub struct Attempt<'a> {
    pub(crate) number: u32,
    pub(crate) request: &'a RequestHead,
    pub(crate) outcome: Outcome<'a>,
    /// The URI that was sent, if it is not the request's own.
    pub(crate) moved_to: Option<&'a Uri>,
    pub(crate) deadline: Time,
    pub(crate) wall_clock: Option<&'a WallClock>,
    pub(crate) redirects_disabled: bool,
    pub(crate) throttled: bool,
    /// The attempt failed before the client had read anything of its streamed body.
    #[cfg_attr(not(feature = "grpc"), allow(dead_code))]
    pub(crate) body_unread: bool,
}

/// A response's status, version, headers and extensions.
#[derive(Clone, Copy)]
pub struct ResponseHead<'a> {
    pub(crate) status: StatusCode,
    pub(crate) version: Version,
    pub(crate) headers: &'a HeaderMap,
    pub(crate) extensions: &'a Extensions,
}

#[derive(Clone, Copy)]
pub(crate) enum Outcome<'a> {
    Response(ResponseHead<'a>),
    Error(&'a DynError),
    /// An operation that is not HTTP succeeded.
    Value,
}

impl Outcome<'_> {
    #[inline]
    pub(crate) fn is_answer(self) -> bool {
        !matches!(self, Self::Error(_))
    }

    /// Which of the call's own limits ended the attempt, if one did.
    #[inline]
    pub(crate) fn timed_out(self) -> Option<TimedOut> {
        let Self::Error(error) = self else { return None };
        error.downcast_ref().copied()
    }

    #[inline]
    pub(crate) fn is_clients_error(self) -> bool {
        !self.is_answer() && self.timed_out().is_none()
    }
}

/// The response extension in which `BufferResponseLayer` shows the body to policies.
#[derive(Clone)]
pub(crate) struct WholeBody(pub(crate) Bytes);

/// The extension that it puts on a stream whose first event is an error.
#[derive(Clone)]
pub(crate) struct FailedStream;

impl<'a> Attempt<'a> {
    #[inline]
    pub(crate) fn new(request: &'a RequestHead, outcome: Outcome<'a>) -> Self {
        Self {
            number: 1,
            request,
            outcome,
            moved_to: None,
            deadline: Time::NEVER,
            wall_clock: None,
            redirects_disabled: false,
            throttled: false,
            body_unread: false,
        }
    }

    /// A first attempt that got `response`, for [testing](crate::guide::testing) a policy.
    pub fn from_response<B>(request: &'a RequestHead, response: &'a Response<B>) -> Self {
        Self::new(request, Outcome::Response(ResponseHead::of(response)))
    }

    /// A first attempt that failed with `error`, for testing a policy.
    pub fn from_error(request: &'a RequestHead, error: &'a (dyn Error + 'static)) -> Self {
        Self::new(request, Outcome::Error(error))
    }

    /// The same attempt with another [`number`](Self::number), for testing a policy.
    #[must_use]
    pub fn with_number(self, number: u32) -> Self {
        Self { number, ..self }
    }

    /// Which attempt this was, counting from 1.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The head of the request, as the caller gave it.
    pub fn request(&self) -> &'a RequestHead {
        self.request
    }

    /// Where the attempt went. That is the request's own URI, unless
    /// [`Endpoints`](crate::Endpoints) or [`prepare_retry`](crate::RetryLayer::prepare_retry)
    /// changed it.
    pub fn sent_to(&self) -> &'a Uri {
        self.moved_to.unwrap_or_else(|| self.request.uri())
    }

    /// The time from now until the call's [`deadline`](crate::RetryLayer::deadline), if one is set.
    pub fn time_left(&self) -> Option<Duration> {
        (self.deadline != Time::NEVER).then(|| self.deadline - Time::now())
    }

    /// The head of the response, if there was one.
    #[inline]
    pub fn response(&self) -> Option<ResponseHead<'a>> {
        match self.outcome {
            Outcome::Response(head) => Some(head),
            _ => None,
        }
    }

    /// The status of the response, if there was one.
    #[inline]
    pub fn status(&self) -> Option<StatusCode> {
        self.response().map(|head| head.status)
    }

    /// The error, if there was no response. For this layer's timeouts it is tower's `Elapsed`.
    pub fn error(&self) -> Option<&'a (dyn Error + 'static)> {
        static ELAPSED: Elapsed = Elapsed::new();
        match self.outcome {
            Outcome::Error(error) if error.is::<TimedOut>() => Some(&ELAPSED),
            Outcome::Error(error) => Some(error),
            Outcome::Response(_) | Outcome::Value => None,
        }
    }

    /// Whether the attempt timed out, in this layer or below it.
    pub fn is_timeout(&self) -> bool {
        self.error().is_some_and(errors::is_timeout)
    }

    /// The delay that the response asks for. See [`parse_retry_after`](crate::parse_retry_after).
    ///
    /// With the throttle, OpenAI's and Anthropic's resets do not count, since they are the time until
    /// a quota is full.
    pub fn retry_after(&self) -> Option<Duration> {
        named_delay(self.response()?.headers, || self.wall_time(), self.throttled)
    }

    /// Whether the response is a 429, or to the throttle a 403 that tells of a limit, as GitHub's do.
    pub(crate) fn is_refusal(&self) -> bool {
        self.response().is_some_and(|head| match head.status.as_u16() {
            403 => {
                self.throttled && (tells_of_a_limit(head.headers) || self.retry_after().is_some())
            }
            status => status == 429,
        })
    }

    #[inline]
    pub(crate) fn is_failed_stream(&self) -> bool {
        self.response().is_some_and(|head| head.extensions.get::<FailedStream>().is_some())
    }

    pub(crate) fn wall_time(&self) -> SystemTime {
        self.wall_clock.map_or_else(SystemTime::now, |clock| clock())
    }

    /// The server's own advice, in `x-should-retry` or `stripe-should-retry`.
    pub(crate) fn should_retry(&self) -> Option<bool> {
        let headers = Some(self.response()?.headers).filter(|headers| may_hold_advice(headers))?;
        let advice =
            headers.get("x-should-retry").or_else(|| headers.get("stripe-should-retry"))?;
        advice.to_str().ok()?.trim().to_ascii_lowercase().parse().ok()
    }

    /// Whether a client that follows redirects ended at another URL than it was given.
    pub(crate) fn was_redirected(&self, answered_by: Option<&str>) -> bool {
        let is_same = |url: &str| url.parse::<Uri>().is_ok_and(|url| url == *self.sent_to());
        !self.redirects_disabled && answered_by.is_some_and(|url| !is_same(url))
    }

    /// Its outcome in a word, for logs and metrics: its status code, or the kind of its error.
    pub(crate) fn label(&self) -> String {
        String::from(match &self.status() {
            Some(status) => status.as_str(),
            None if self.outcome.is_answer() => "success",
            None if self.is_unprocessed() => "unprocessed",
            None if self.is_timeout() => "timeout",
            None => "error",
        })
    }

    pub(crate) fn error_class(&self) -> Option<ErrorClass> {
        Some(ErrorClass::of(self.error()?, !self.redirects_disabled))
    }

    pub(crate) fn is_unprocessed(&self) -> bool {
        self.error_class().is_some_and(|class| class.unprocessed)
    }
}

impl<'a> ResponseHead<'a> {
    #[inline]
    pub(crate) fn of<B>(response: &'a Response<B>) -> Self {
        Self {
            status: response.status(),
            version: response.version(),
            headers: response.headers(),
            extensions: response.extensions(),
        }
    }

    /// The response's status.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// The response's HTTP version.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The response's headers.
    pub fn headers(&self) -> &'a HeaderMap {
        self.headers
    }

    /// The response's extensions.
    pub fn extensions(&self) -> &'a Extensions {
        self.extensions
    }

    /// The whole body, if a [`BufferResponseLayer`](crate::BufferResponseLayer) below has read it.
    /// For an event stream, it is the bytes that were held.
    pub fn body(&self) -> Option<&'a Bytes> {
        self.extensions.get::<WholeBody>().map(|body| &body.0)
    }
}

impl fmt::Display for Attempt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.outcome {
            Outcome::Response(_) if self.is_failed_stream() => {
                f.write_str("the stream began with an error")
            }
            Outcome::Response(head) => head.status.fmt(f),
            Outcome::Error(error) => f.write_str(&describe(error)),
            Outcome::Value => f.write_str("succeeded"),
        }
    }
}

debug_shows!(Attempt<'a>, |it| number: it.number, request: it.request, outcome: it.to_string());
debug_shows!(ResponseHead<'a>, |it| status: it.status);
