//! What a transient failure says about its host.

use std::time::Duration;

use http::HeaderName;

use super::Attempt;

pub(crate) const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    /// Something broke: a 500, a 502, a connection.
    Fault,
    /// The host says that it has too much to do. Only a status can: to one client of many, a host
    /// that sheds load looks just like a flaky one.
    Overload,
    /// No answer came in time, and the host may still be doing the work.
    Timeout,
    /// The host is alive, and wants fewer requests from this caller.
    Limit,
}

impl Failure {
    /// `delay` is the one that the failure named.
    pub(crate) fn of(attempt: &Attempt<'_>, delay: Option<Duration>) -> Self {
        let grpc = attempt.response().and_then(|response| response.headers().get(GRPC_STATUS));
        match (attempt.status().map(u16::from), grpc.map(|code| code.as_bytes())) {
            _ if delay.is_some() || attempt.is_refusal() => Self::Limit,
            (_, Some(b"8")) => Self::Limit,
            (Some(503 | 529), _) | (_, Some(b"14")) => Self::Overload,
            (Some(408 | 504), _) | (_, Some(b"4")) => Self::Timeout,
            _ if attempt.is_timeout() && !attempt.is_unprocessed() => Self::Timeout,
            _ => Self::Fault,
        }
    }
}
