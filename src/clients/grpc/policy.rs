//! Which gRPC outcomes are transient, after gRFC A6.

use std::time::Duration;

use http::HeaderMap;
use tonic::{Code, Status};

use crate::{
    policy::attempt::Attempt,
    policy::{DefaultPolicy, Policy, Verdict},
};

/// Retries these codes.
#[derive(Clone, Debug)]
pub(super) struct Codes(pub(super) Vec<Code>);

/// The code of a Trailers-Only response, which is the only kind that has one in its headers.
pub(super) fn code(headers: &HeaderMap) -> Option<Code> {
    Some(Code::from_bytes(headers.get("grpc-status")?.as_bytes()))
}

impl Policy for Codes {
    fn classify(&self, attempt: &Attempt<'_>) -> Verdict {
        let Some(response) = attempt.response() else {
            // An interceptor below may fail a call with a status of its own.
            return match attempt.error().and_then(|error| error.downcast_ref::<Status>()) {
                Some(status) => self.0.contains(&status.code()).into(),
                None => DefaultPolicy::new().classify(attempt),
            };
        };
        let code = match (code(response.headers()), response.status().as_u16()) {
            // Response headers commit the call, whatever its trailers will say.
            (Some(Code::Ok), _) | (None, 200) => return Verdict::Success,
            (Some(code), _) => code,
            (None, 429 | 502 | 503 | 504) => Code::Unavailable,
            (None, _) => return Verdict::Permanent,
        };
        let pushback = response.headers().get("grpc-retry-pushback-ms").map(|value| {
            u64::try_from(value.to_str().ok()?.trim().parse::<i32>().ok()?)
                .ok()
                .map(Duration::from_millis)
        });
        match pushback {
            _ if !self.0.contains(&code) => Verdict::Permanent,
            // A negative or unreadable pushback means "do not retry".
            Some(None) => Verdict::Permanent,
            delay => Verdict::Transient { delay: delay.flatten(), unprocessed: false },
        }
    }
}
