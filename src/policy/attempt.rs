//! The view of a finished attempt that policies and hooks get.

use std::{
    error::Error,
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use http::{Extensions, HeaderMap, Response, StatusCode, Version};
use tower::timeout::error::Elapsed;

use crate::{
    policy::cause::{self, Cause, DynError},
    policy::hints::parse_retry_after,
    replay::head::RequestHead,
};

/// A finished attempt: the request's head, and the response's head or the error.
///
/// It displays as its status or as a line on its error, and never prints secrets.
#[derive(Clone, Copy)]
pub struct Attempt<'a> {
    pub(crate) number: u32,
    pub(crate) request: &'a RequestHead,
    pub(crate) outcome: Outcome<'a>,
    pub(crate) setting: &'a Setting,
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
    /// Our own timer fired, at this limit.
    TimedOut(Duration),
    /// An operation that is not HTTP succeeded.
    Value,
}

/// What is needed, beyond an outcome itself, to read it correctly.
#[derive(Clone, Default)]
pub(crate) struct Setting {
    pub(crate) wall_clock: Option<Arc<dyn Fn() -> SystemTime + Send + Sync>>,
    pub(crate) redirects_disabled: bool,
}

/// The response extension in which `BufferResponseLayer` shows the body to policies.
#[derive(Clone)]
pub(crate) struct WholeBody(pub(crate) Bytes);

impl<'a> Attempt<'a> {
    /// Which attempt this was, counting from 1.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The head of the request, as the caller gave it.
    pub fn request(&self) -> &'a RequestHead {
        self.request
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
            Outcome::Error(error) => Some(error),
            Outcome::TimedOut(_) => Some(&ELAPSED),
            Outcome::Response(_) | Outcome::Value => None,
        }
    }

    /// Whether the attempt timed out, in this layer or below it.
    pub fn is_timeout(&self) -> bool {
        self.error().is_some_and(cause::is_timeout)
    }

    /// The delay that the response asks for. See [`parse_retry_after`].
    pub fn retry_after(&self) -> Option<Duration> {
        let now = || self.setting.wall_clock.as_ref().map_or_else(SystemTime::now, |clock| clock());
        parse_retry_after(self.response()?.headers, now())
    }

    pub(crate) fn cause(&self) -> Option<Cause> {
        Some(Cause::of(self.error()?, !self.setting.redirects_disabled))
    }

    pub(crate) fn is_unsent(&self) -> bool {
        self.cause().is_some_and(|cause| cause.unsent)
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
    pub fn body(&self) -> Option<&'a Bytes> {
        self.extensions.get::<WholeBody>().map(|body| &body.0)
    }
}

impl fmt::Display for Attempt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.outcome {
            Outcome::Response(head) => head.status.fmt(f),
            Outcome::Error(error) => f.write_str(&cause::describe(error)),
            Outcome::TimedOut(limit) => write!(f, "timed out after {limit:?}"),
            Outcome::Value => f.write_str("succeeded"),
        }
    }
}

impl fmt::Debug for Attempt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempt")
            .field("number", &self.number)
            .field("request", self.request)
            .field("outcome", &self.to_string())
            .finish()
    }
}

impl fmt::Debug for ResponseHead<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseHead").field("status", &self.status).finish_non_exhaustive()
    }
}
