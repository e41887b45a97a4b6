//! Which gRPC outcomes are transient, after gRFC A6.

use std::time::Duration;

use h2::Reason;
use http::HeaderMap;
use tonic::{Code, Status, TimeoutExpired};
use tower::timeout::error::Elapsed;

use crate::{
    error::{DynError, chain},
    policy::{Attempt, DefaultPolicy, Policy, Verdict, failure::GRPC_STATUS},
};

/// Decides by the code that the caller would see.
#[derive(Clone, Debug)]
pub(super) struct Codes {
    pub(super) retried: Vec<Code>,
    pub(super) unprocessed: Vec<Code>,
}

/// The code of a Trailers-Only response, which is the only kind that has one in its headers.
pub(super) fn code(headers: &HeaderMap) -> Option<Code> {
    Some(Code::from_bytes(headers.get(GRPC_STATUS)?.as_bytes()))
}

/// The code of a call that got no response, after gRPC's PROTOCOL-HTTP2.md.
pub(super) fn code_of_error(error: &DynError) -> Code {
    let reset =
        chain(error).filter_map(|link| link.downcast_ref::<h2::Error>()).find(|h2| h2.is_reset());
    match (error.downcast_ref::<Status>(), reset.and_then(h2::Error::reason)) {
        // An interceptor below may fail a call with a status of its own.
        (Some(status), _) => status.code(),
        _ if chain(error).any(|link| link.is::<Elapsed>() || link.is::<TimeoutExpired>()) => {
            Code::DeadlineExceeded
        }
        (_, None | Some(Reason::REFUSED_STREAM)) => Code::Unavailable,
        (_, Some(Reason::CANCEL)) => Code::Cancelled,
        (_, Some(Reason::ENHANCE_YOUR_CALM)) => Code::ResourceExhausted,
        (_, Some(Reason::INADEQUATE_SECURITY)) => Code::PermissionDenied,
        (_, Some(_)) => Code::Internal,
    }
}

impl Codes {
    fn verdict(&self, code: Code, delay: Option<Duration>) -> Verdict {
        match self.unprocessed.contains(&code) {
            false if !self.retried.contains(&code) => Verdict::Permanent,
            unprocessed => Verdict::Transient { delay, unprocessed },
        }
    }

    fn classify_error(&self, attempt: &Attempt<'_>, error: &DynError) -> Verdict {
        let code = code_of_error(error);
        if error.is::<Status>() {
            return self.verdict(code, None);
        }
        match DefaultPolicy::new().classify(attempt) {
            // Whatever became of the headers, a call whose body was never read delivered no message.
            Verdict::Transient { unprocessed, .. }
                if unprocessed || attempt.body_unread && code == Code::Unavailable =>
            {
                Verdict::Transient { delay: None, unprocessed: true }
            }
            // Only the server's own word shows that a call with this code was not processed.
            Verdict::Transient { .. } => {
                (code == Code::DeadlineExceeded || self.retried.contains(&code)).into()
            }
            verdict => verdict,
        }
    }
}

impl Policy for Codes {
    #[inline]
    fn classify(&self, attempt: &Attempt<'_>) -> Verdict {
        let Some(response) = attempt.response() else {
            return attempt
                .error()
                .map_or(Verdict::Success, |error| self.classify_error(attempt, error));
        };
        let code = match (code(response.headers()), response.status().as_u16()) {
            // Response headers commit the call, whatever its trailers will say.
            (Some(Code::Ok), _) | (None, 200) => return Verdict::Success,
            (Some(code), _) => code,
            // A proxy's answer, as gRPC's http-grpc-status-mapping.md reads it.
            (None, 400) => Code::Internal,
            (None, 401) => Code::Unauthenticated,
            (None, 403) => Code::PermissionDenied,
            (None, 404) => Code::Unimplemented,
            (None, 429 | 502 | 503 | 504) => Code::Unavailable,
            (None, _) => Code::Unknown,
        };
        let pushback = response.headers().get("grpc-retry-pushback-ms").map(|value| {
            u64::try_from(value.to_str().ok()?.trim().parse::<i32>().ok()?)
                .ok()
                .map(Duration::from_millis)
        });
        match pushback {
            // A negative or unreadable pushback means "do not retry".
            Some(None) => Verdict::Permanent,
            delay => self.verdict(code, delay.flatten()),
        }
    }
}
