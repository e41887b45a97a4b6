//! One line on an error, in words that are known to hold no secret.
//!
//! What users' code wrote may hold one, and so may a library's text about a URL or a proxy. Those
//! are left to `source()`.

use std::io;

use tower::{BoxError, load_shed::error::Overloaded};

use super::errors;
use crate::error::{DynError, Explained, RetryError, TimedOut, chain};

pub(crate) fn describe(error: &DynError) -> String {
    chain(error)
        .find_map(in_full)
        .or_else(|| errors::is_timeout(error).then(|| "timed out".to_owned()))
        .or_else(|| chain(error).filter_map(one_link).last())
        .unwrap_or_else(|| {
            "an error from the inner service or operation (see its source)".to_owned()
        })
}

/// A transient error that says what failed, and why.
pub(crate) fn explain(what: &str, source: BoxError) -> BoxError {
    Explained::transient(format!("{what}: {}", describe(&*source)), Some(source))
}

/// The description of an error that speaks for all of its sources.
fn in_full(error: &DynError) -> Option<String> {
    #[cfg(feature = "hyper")]
    if let Some(text) = client_error(error) {
        return Some(text);
    }
    let ours = error.is::<RetryError>() || error.is::<Explained>() || error.is::<TimedOut>();
    (ours || error.is::<Overloaded>())
        .then(|| error.to_string())
        .or_else(|| Some(errors::status(error)?.to_string()))
}

#[cfg(feature = "hyper")]
fn client_error(error: &DynError) -> Option<String> {
    use std::error::Error;

    let phrase = || super::phrases::find(error).map(|phrase| phrase.meaning.to_owned());
    let connect = || {
        phrase().or_else(|| {
            let why = chain(error).filter_map(one_link).last();
            let why = if errors::is_timeout(error) { Some("timed out".into()) } else { why };
            Some(format!("could not connect: {}", why.as_deref().unwrap_or("the connector failed")))
        })
    };
    #[cfg(feature = "reqwest")]
    match error.downcast_ref::<reqwest::Error>() {
        Some(error) if error.is_redirect() => {
            return Some("a redirect could not be followed".into());
        }
        Some(error) if error.is_builder() => {
            return Some("the request or its URL is invalid".into());
        }
        _ => {}
    }
    #[cfg(feature = "grpc")]
    if error.is::<tonic::ConnectError>() {
        return connect();
    }
    if let Some(client) = error.downcast_ref::<hyper_util::client::legacy::Error>() {
        return match client.source() {
            _ if client.is_connect() => connect(),
            Some(_) => None,
            // Its text names the kind, which is private.
            None => Some(format!("the client does not support the URL or version: {client}")),
        };
    }
    let hyper = error.downcast_ref::<hyper::Error>()?;
    if hyper.is_user() {
        Some(hyper.to_string())
    } else if hyper.is_canceled() || hyper.is_closed() {
        phrase().or_else(|| Some("the connection closed before an answer came".into()))
    } else {
        phrase()
    }
}

/// What one link of a chain says for itself.
fn one_link(error: &DynError) -> Option<String> {
    #[cfg(feature = "http2")]
    if let Some(h2) = error.downcast_ref::<h2::Error>() {
        // Its own text would include the debug data of a GOAWAY, which is the peer's.
        let what = if h2.is_go_away() { "connection was closed" } else { "stream was reset" };
        let reset = || Some(format!("the HTTP/2 {what}: {:?}", h2.reason()?));
        return h2.get_io().map_or_else(reset, io_error);
    }
    #[cfg(feature = "hyper")]
    if error.is::<hyper::Error>() {
        return Some(error.to_string());
    }
    #[cfg(feature = "reqwest")]
    if error.downcast_ref().is_some_and(reqwest::Error::is_decode) {
        return Some("the response body could not be decoded".to_owned());
    }
    #[cfg(feature = "grpc")]
    if let Some(status) = error.downcast_ref::<tonic::Status>() {
        return Some(format!("gRPC status {:?}", status.code()));
    }
    io_error(error.downcast_ref()?)
}

fn io_error(error: &io::Error) -> Option<String> {
    match error.kind() {
        _ if error.raw_os_error().is_some() => Some(error.to_string()),
        io::ErrorKind::Other => None,
        io::ErrorKind::InvalidData => Some("the peer's bytes could not be decoded".to_owned()),
        kind => Some(kind.to_string()),
    }
}
