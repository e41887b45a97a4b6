//! Whether a retry can help after an error, and whether the server may have acted on the request.
//!
//! The outermost error that we recognise decides, since anything can be wrapped below it: a request
//! body may itself fail with "connection refused". What we cannot recognise may have been processed.

use std::io;

use tower::{load_shed::error::Overloaded, timeout::error::Elapsed};

#[cfg(feature = "hyper")]
use super::phrases;
use crate::error::{DynError, Explained, RetryError, TimedOut, chain};

/// What an error says about its request. The two questions are separate: after a bad certificate
/// the request is unprocessed, and still no retry can help.
#[derive(Clone, Copy)]
pub(crate) struct ErrorClass {
    pub(crate) transient: bool,
    pub(crate) unprocessed: bool,
}

impl ErrorClass {
    const MAYBE_PROCESSED: Self = Self { transient: true, unprocessed: false };
    const UNPROCESSED: Self = Self { transient: true, unprocessed: true };
    const PERMANENT: Self = Self { transient: false, unprocessed: false };
    const REJECTED: Self = Self { transient: false, unprocessed: true };

    /// `redirects` says whether a reqwest client below may have followed any.
    pub(crate) fn of(error: &DynError, redirects: bool) -> Self {
        if io_kind(error) == Some(io::ErrorKind::ConnectionRefused) {
            return Self::UNPROCESSED;
        }
        let mut class = chain(error).find_map(recognise).unwrap_or(Self::MAYBE_PROCESSED);
        // After a redirect, a failure to connect says nothing about the first hop.
        class.unprocessed &= !(redirects && chain(error).any(is_reqwest));
        class
    }
}

fn io_kind(error: &DynError) -> Option<io::ErrorKind> {
    error.downcast_ref().map(io::Error::kind)
}

fn is_reqwest(_error: &DynError) -> bool {
    #[cfg(feature = "reqwest")]
    return _error.is::<reqwest::Error>();
    #[cfg(not(feature = "reqwest"))]
    false
}

fn recognise(error: &DynError) -> Option<ErrorClass> {
    if error.is::<RetryError>() {
        // Stacked layers must not multiply.
        return Some(ErrorClass::PERMANENT);
    }
    if error.is::<Overloaded>() {
        // Retrying would undo the shedding.
        return Some(ErrorClass::REJECTED);
    }
    if let Some(explained) = error.downcast_ref::<Explained>() {
        return Some(ErrorClass { transient: explained.transient, unprocessed: false });
    }
    client_error(error)
}

#[cfg(not(feature = "hyper"))]
fn client_error(_: &DynError) -> Option<ErrorClass> {
    None
}

/// Recognises the errors of the HTTP clients.
#[cfg(feature = "hyper")]
fn client_error(error: &DynError) -> Option<ErrorClass> {
    use std::error::Error;

    let below = || chain(error).skip(1).find_map(client_error);
    let hopeless = || phrases::find(error).is_some_and(|phrase| !phrase.transient);
    let connect = || if hopeless() { ErrorClass::REJECTED } else { ErrorClass::UNPROCESSED };
    #[cfg(feature = "reqwest")]
    if let Some(reqwest) = error.downcast_ref::<reqwest::Error>() {
        return Some(match below() {
            // reqwest calls a body that was cut a decode error, as it does bad JSON.
            below if reqwest.is_decode() => {
                ErrorClass { transient: below.is_some() || is_timeout(error), unprocessed: false }
            }
            _ if reqwest.is_builder() || reqwest.is_redirect() => ErrorClass::PERMANENT,
            below => below.unwrap_or(ErrorClass::MAYBE_PROCESSED),
        });
    }
    #[cfg(feature = "grpc")]
    if error.is::<tonic::ConnectError>() {
        return Some(connect());
    }
    #[cfg(feature = "http2")]
    if let Some(error) = error.downcast_ref() {
        return Some(http2(error));
    }
    if let Some(client) = error.downcast_ref::<hyper_util::client::legacy::Error>() {
        return Some(match client.source() {
            _ if client.is_connect() => connect(),
            // The client refused the URI or the version.
            None => ErrorClass::REJECTED,
            Some(_) => {
                let mut class = below().unwrap_or(ErrorClass::MAYBE_PROCESSED);
                class.unprocessed |= client.connect_info().is_none();
                class
            }
        });
    }
    // `is_canceled` proves nothing: on HTTP/2 the server may have seen the whole request.
    let hyper = error.downcast_ref::<hyper::Error>()?;
    Some(match below() {
        // hyper files the end of a connection's task under the user's errors.
        _ if hyper.is_user() => ErrorClass {
            transient: hyper.to_string().starts_with("dispatch task is gone"),
            unprocessed: false,
        },
        // With TLS 1.3, the server rejects a client's certificate only after the handshake.
        _ if hopeless() => ErrorClass::PERMANENT,
        _ if hyper.is_closed() => ErrorClass::UNPROCESSED,
        below => below.unwrap_or(ErrorClass::MAYBE_PROCESSED),
    })
}

/// RFC 9113 section 8.7 gives two proofs that a request was not processed. h2 reports a GOAWAY
/// only to the streams above its last stream id.
#[cfg(feature = "http2")]
fn http2(error: &h2::Error) -> ErrorClass {
    match error.reason() {
        Some(h2::Reason::HTTP_1_1_REQUIRED) => ErrorClass::PERMANENT,
        _ if error.is_remote() && error.is_go_away() => ErrorClass::UNPROCESSED,
        Some(h2::Reason::REFUSED_STREAM) if error.is_remote() => ErrorClass::UNPROCESSED,
        // hyper resets its own stream when the request body fails.
        _ if error.is_reset() && !error.is_remote() && !error.is_library() => ErrorClass::PERMANENT,
        _ => ErrorClass::MAYBE_PROCESSED,
    }
}

/// Whether no connection could be made, for a reason that will not pass, such as a bad certificate.
pub(crate) fn is_unusable_host(_error: &DynError) -> bool {
    #[cfg(feature = "hyper")]
    return chain(_error).any(|link| {
        link.downcast_ref().is_some_and(hyper_util::client::legacy::Error::is_connect)
    }) && !ErrorClass::of(_error, false).transient;
    #[cfg(not(feature = "hyper"))]
    false
}

/// Whether a body arrived, but a decoder below could make nothing of it.
pub(crate) fn is_undecodable(error: &DynError) -> bool {
    // TLS reports damage on the wire in the same way, but through hyper.
    #[cfg(feature = "hyper")]
    if chain(error).any(|link| link.is::<hyper::Error>()) {
        return false;
    }
    chain(error).any(|link| io_kind(link) == Some(io::ErrorKind::InvalidData))
        || chain(error).any(is_reqwest) && !ErrorClass::of(error, false).transient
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
        link.is::<TimedOut>()
            || link.is::<Elapsed>()
            || link.is::<tokio::time::error::Elapsed>()
            || io_kind(link) == Some(io::ErrorKind::TimedOut)
    })
}
