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
const MAX_DESCRIPTION: usize = 200;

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
        let hopeless = error.is_builder() || error.is_redirect();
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
        _ if hyper.is_user() || says(error, &["received fatal alert: Certificate"]) => {
            Cause::PERMANENT
        }
        _ if hyper.is_closed() => Cause::UNSENT,
        cause => cause.unwrap_or(Cause::MAYBE_SENT),
    })
}

#[cfg(feature = "hyper")]
fn connect(error: &DynError) -> Cause {
    // The connectors do not export these errors. If a text changes, we only retry in vain.
    const HOPELESS: &[&str] = &[
        "invalid URL",
        "unsupported scheme",
        "missing scheme",
        "certificate verify failed",
        "proxy authorization required",
        "HTTPS without TLS",
    ];
    // This is how rustls's errors arrive. Of the peer's alerts, only an internal error may pass.
    let tls = chain(error)
        .filter_map(|link| link.downcast_ref::<io::Error>())
        .any(|io| io.kind() == io::ErrorKind::InvalidData);
    let hopeless = says(error, HOPELESS) || tls && !says(error, &["alert: InternalError"]);
    if hopeless { Cause::REJECTED } else { Cause::UNSENT }
}

#[cfg(feature = "hyper")]
fn says(error: &DynError, phrases: &[&str]) -> bool {
    let text = root(error).to_string();
    phrases.iter().any(|phrase| text.contains(phrase))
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

fn root(error: &DynError) -> &DynError {
    chain(error).last().unwrap_or(error)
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

/// One line on an error. Text that users' code wrote is left to `source()`: it may hold secrets.
pub(crate) fn describe(error: &DynError) -> String {
    let text = chain(error).find_map(|link| {
        if link.is::<RetryError>() || link.is::<Problem>() || link.is::<Overloaded>() {
            Some(link.to_string())
        } else if transport(link).is_some() {
            Some(user_code(link).map_or_else(|| root(link).to_string(), str::to_owned))
        } else {
            None
        }
    });
    let text = text.unwrap_or_else(|| {
        match chain(error).find_map(|link| link.downcast_ref::<io::Error>()) {
            _ if is_timeout(error) => "timed out".to_owned(),
            Some(io) if io.get_ref().is_none() => io.to_string(),
            Some(io) if io.kind() != io::ErrorKind::Other => io.kind().to_string(),
            _ => "failed with an error".to_owned(),
        }
    });
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_DESCRIPTION).collect()
}

/// Names the failure, if it came from code that the client ran for the user.
fn user_code(error: &DynError) -> Option<&'static str> {
    chain(error).find_map(|_link| {
        #[cfg(feature = "reqwest")]
        if _link.downcast_ref().is_some_and(reqwest::Error::is_redirect) {
            return Some("a redirect could not be followed");
        }
        #[cfg(feature = "hyper")]
        if _link.downcast_ref().is_some_and(hyper::Error::is_user) {
            return Some("the request or its body could not be sent");
        }
        None
    })
}
