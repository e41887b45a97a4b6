//! Reads an error's chain of sources. Only this file names hyper's and h2's error types.
//!
//! The outermost error that we recognise decides, since anything can be wrapped below it: a request
//! body may itself fail with "connection refused". What we cannot recognise may have been processed.

use std::{error::Error, io, iter};

use tower::{load_shed::error::Overloaded, timeout::error::Elapsed};

use crate::error::{Problem, RetryError};

pub(crate) type DynError = dyn Error + 'static;

/// Chains are a handful of links long, unless one is a cycle.
const MAX_LINKS: usize = 32;

/// The connectors do not export these errors. If a text changes, we only retry in vain.
#[cfg(feature = "hyper")]
const HOPELESS: &[&str] = &[
    "invalid URL, scheme is not http",
    "invalid URL",
    "unsupported scheme",
    "missing scheme",
    "certificate verify failed",
    "proxy authorization required",
    "HTTPS without TLS enabled",
];

/// What an error says about the request. Whether it was sent and whether a retry can help are
/// separate questions: a bad certificate answers no to both.
#[derive(Clone, Copy)]
pub(crate) struct Cause {
    pub(crate) transient: bool,
    pub(crate) unsent: bool,
}

impl Cause {
    const MAYBE_SENT: Self = Self { transient: true, unsent: false };
    const UNSENT: Self = Self { transient: true, unsent: true };
    const PERMANENT: Self = Self { transient: false, unsent: false };
    const REJECTED: Self = Self { transient: false, unsent: true };

    /// `redirects` says whether a reqwest client below may have followed any.
    pub(crate) fn of(error: &DynError, redirects: bool) -> Self {
        if error
            .downcast_ref::<io::Error>()
            .is_some_and(|e| e.kind() == io::ErrorKind::ConnectionRefused)
        {
            return Self::UNSENT;
        }
        let cause = chain(error).find_map(recognise).unwrap_or(Self::MAYBE_SENT);
        // After a redirect, a failure to connect says nothing about the first hop.
        Self { unsent: cause.unsent && !(redirects && chain(error).any(is_reqwest)), ..cause }
    }
}

pub(crate) fn chain(error: &DynError) -> impl Iterator<Item = &DynError> {
    iter::successors(Some(error), |&error| wrapped(error).or_else(|| error.source()))
        .take(MAX_LINKS)
}

/// The error inside a wrapper whose `source()` skips it.
fn wrapped(error: &DynError) -> Option<&DynError> {
    #[cfg(feature = "reqwest")]
    match error.downcast_ref() {
        Some(reqwest_middleware::Error::Middleware(inner)) => return Some(inner.as_ref()),
        Some(reqwest_middleware::Error::Reqwest(inner)) => return Some(inner),
        None => {}
    }
    Some(error.downcast_ref::<io::Error>()?.get_ref()?)
}

fn is_reqwest(_error: &DynError) -> bool {
    #[cfg(feature = "reqwest")]
    return _error.is::<reqwest::Error>();
    #[cfg(not(feature = "reqwest"))]
    false
}

fn recognise(error: &DynError) -> Option<Cause> {
    if error.is::<RetryError>() {
        // Stacked layers must not multiply.
        return Some(Cause::PERMANENT);
    }
    if error.is::<Overloaded>() {
        // Retrying would undo the shedding.
        return Some(Cause::REJECTED);
    }
    if let Some(problem) = error.downcast_ref::<Problem>() {
        return Some(Cause { transient: problem.transient, unsent: false });
    }
    transport(error)
}

/// Recognises the errors of the HTTP clients.
#[cfg(not(feature = "hyper"))]
fn transport(_: &DynError) -> Option<Cause> {
    None
}

/// Recognises the errors of the HTTP clients.
#[cfg(feature = "hyper")]
fn transport(error: &DynError) -> Option<Cause> {
    let below = || chain(error).skip(1).find_map(transport);
    #[cfg(feature = "reqwest")]
    if let Some(error) = error.downcast_ref::<reqwest::Error>() {
        let hopeless = error.is_builder() || error.is_redirect() || error.is_decode();
        return Some(if hopeless {
            Cause::PERMANENT
        } else {
            below().unwrap_or(Cause::MAYBE_SENT)
        });
    }
    #[cfg(feature = "grpc")]
    if error.is::<tonic::ConnectError>() {
        return Some(connect(error));
    }
    #[cfg(feature = "http2")]
    if let Some(error) = error.downcast_ref() {
        return Some(http2(error));
    }
    if let Some(client) = error.downcast_ref::<hyper_util::client::legacy::Error>() {
        return Some(match client.source() {
            _ if client.is_connect() => connect(error),
            // The client refused the URI or the version.
            None => Cause::REJECTED,
            Some(_) => {
                let cause = below().unwrap_or(Cause::MAYBE_SENT);
                Cause { unsent: cause.unsent || client.connect_info().is_none(), ..cause }
            }
        });
    }
    // `is_canceled` proves nothing: on HTTP/2 the server may have seen the whole request.
    let hyper = error.downcast_ref::<hyper::Error>()?;
    Some(match below() {
        _ if hyper.is_user() || says(error, &["received fatal alert: Certificate"]).is_some() => {
            Cause::PERMANENT
        }
        _ if hyper.is_closed() => Cause::UNSENT,
        cause => cause.unwrap_or(Cause::MAYBE_SENT),
    })
}

#[cfg(feature = "hyper")]
fn connect(error: &DynError) -> Cause {
    // Of a TLS peer's alerts, only an internal error may pass.
    let tls = is_tls(error) && says(error, &["alert: InternalError"]).is_none();
    if tls || says(error, HOPELESS).is_some() { Cause::REJECTED } else { Cause::UNSENT }
}

/// rustls's errors arrive as invalid data.
#[cfg(feature = "hyper")]
fn is_tls(error: &DynError) -> bool {
    chain(error)
        .filter_map(|link| link.downcast_ref::<io::Error>())
        .any(|io| io.kind() == io::ErrorKind::InvalidData)
}

/// The first of `phrases` that the root cause holds.
#[cfg(feature = "hyper")]
fn says(error: &DynError, phrases: &[&'static str]) -> Option<&'static str> {
    let text = chain(error).last()?.to_string();
    phrases.iter().copied().find(|phrase| text.contains(phrase))
}

/// RFC 9113 section 8.7 gives two proofs that a request was not processed. h2 reports a GOAWAY
/// only to the streams above its last stream id.
#[cfg(feature = "http2")]
fn http2(error: &h2::Error) -> Cause {
    match error.reason() {
        Some(h2::Reason::HTTP_1_1_REQUIRED) => Cause::PERMANENT,
        _ if error.is_remote() && error.is_go_away() => Cause::UNSENT,
        Some(h2::Reason::REFUSED_STREAM) if error.is_remote() => Cause::UNSENT,
        // hyper resets its own stream when the request body fails.
        _ if error.is_reset() && !error.is_remote() && !error.is_library() => Cause::PERMANENT,
        _ => Cause::MAYBE_SENT,
    }
}

/// Whether the peer reset one HTTP/2 stream, as opposed to the connection failing.
#[cfg(feature = "grpc")]
pub(crate) fn is_stream_reset(error: &DynError) -> bool {
    let refused = |h2: &h2::Error| h2.reason() == Some(h2::Reason::REFUSED_STREAM);
    chain(error)
        .filter_map(|link| link.downcast_ref::<h2::Error>())
        .any(|h2| h2.is_reset() && !refused(h2))
}

/// The status that a reqwest middleware below turned into an error.
pub(crate) fn status(_error: &DynError) -> Option<http::StatusCode> {
    #[cfg(feature = "reqwest")]
    return _error.downcast_ref::<reqwest::Error>()?.status();
    #[cfg(not(feature = "reqwest"))]
    None
}

pub(crate) fn is_timeout(error: &DynError) -> bool {
    chain(error).any(|link| {
        #[cfg(feature = "hyper")]
        if link.downcast_ref().is_some_and(hyper::Error::is_timeout) {
            return true;
        }
        #[cfg(feature = "reqwest")]
        if link.downcast_ref().is_some_and(reqwest::Error::is_timeout) {
            return true;
        }
        #[cfg(feature = "grpc")]
        if link.is::<tonic::TimeoutExpired>() {
            return true;
        }
        link.is::<Elapsed>()
            || link.is::<tokio::time::error::Elapsed>()
            || link
                .downcast_ref::<io::Error>()
                .is_some_and(|io| io.kind() == io::ErrorKind::TimedOut)
    })
}

/// One line on an error. It uses only text that is known to be a library's: what users' code wrote
/// may hold secrets, and is left to `source()`.
pub(crate) fn describe(error: &DynError) -> String {
    const MAX_CHARS: usize = 200;
    let text = chain(error)
        .find_map(whole_story)
        .or_else(|| is_timeout(error).then(|| "timed out".to_owned()))
        .or_else(|| chain(error).filter_map(own_words).last())
        .unwrap_or_else(|| "failed with an error".to_owned());
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_CHARS).collect()
}

/// The description of an error whose sources add nothing, or nothing that is safe to print.
fn whole_story(error: &DynError) -> Option<String> {
    #[cfg(feature = "reqwest")]
    if error.downcast_ref().is_some_and(reqwest::Error::is_redirect) {
        return Some("a redirect could not be followed".to_owned());
    }
    #[cfg(feature = "hyper")]
    match transport(error) {
        Some(_) if error.downcast_ref().is_some_and(hyper::Error::is_user) => {
            return Some(error.to_string());
        }
        Some(Cause { transient: false, unsent: true }) if is_tls(error) => {
            return Some(chain(error).last()?.to_string());
        }
        Some(Cause { unsent: true, .. })
            if chain(error).any(|link| link.to_string() == "dns error") =>
        {
            return Some("the host's name could not be resolved".to_owned());
        }
        Some(Cause { unsent: true, .. }) => return says(error, HOPELESS).map(str::to_owned),
        _ => {}
    }
    let ours = error.is::<RetryError>() || error.is::<Problem>() || error.is::<Overloaded>();
    ours.then(|| error.to_string()).or_else(|| Some(status(error)?.to_string()))
}

/// What one link of a chain says for itself.
fn own_words(error: &DynError) -> Option<String> {
    #[cfg(feature = "http2")]
    if error.is::<h2::Error>() {
        return Some(error.to_string());
    }
    #[cfg(feature = "hyper")]
    if error.is::<hyper::Error>() || error.is::<hyper_util::client::legacy::Error>() {
        return Some(error.to_string());
    }
    #[cfg(feature = "reqwest")]
    if error.downcast_ref().is_some_and(reqwest::Error::is_builder) {
        return Some("the request or its URL is invalid".to_owned());
    }
    match error.downcast_ref::<io::Error>()? {
        io if io.get_ref().is_none() => Some(io.to_string()),
        io => Some(io.kind())
            .filter(|&kind| kind != io::ErrorKind::Other)
            .map(|kind| kind.to_string()),
    }
}
