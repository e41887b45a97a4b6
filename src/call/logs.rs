//! Every log line. The fields have OpenTelemetry's names for an HTTP client's, and nothing here
//! prints userinfo, a path, a query or a header value.
#![cfg_attr(not(feature = "tracing"), allow(unused))]

use std::{fmt, time::Duration};

use http::Uri;

use super::limits::Client;
use crate::{
    error::DynError,
    host::{Change, name_of},
    policy::{Attempt, describe},
    stats::RetryStats,
};

macro_rules! log {
    ($level:ident, $($line:tt)*) => {{
        #[cfg(feature = "tracing")]
        tracing::$level!(target: "tower_http_retry", $($line)*);
    }};
}

/// Logs a line about a failed attempt, at the host that it was sent to.
macro_rules! log_attempt {
    ($level:ident, $client:expr, $attempt:expr, [$($field:tt)*], $($message:tt)*) => {
        log!($level, {
            http.request.method = (!matches!($client, Client::Operation { .. }))
                .then(|| tracing::field::display($attempt.request().method())),
            server.address = address($attempt.sent_to()),
            server.port = port($attempt.sent_to()),
            http.response.status_code = $attempt.status().map(u16::from),
            http.request.resend_count = $attempt.number().saturating_sub(1),
            "error.type" = $attempt.label(),
            $($field)*
        }, $($message)*)
    };
}

fn address(uri: &Uri) -> Option<&str> {
    Some(uri.host()?.trim_matches(['[', ']']))
}

fn port(uri: &Uri) -> Option<u16> {
    uri.port_u16().or(match uri.scheme_str() {
        Some("http" | "ws") => Some(80),
        Some("https" | "wss") => Some(443),
        _ => None,
    })
}

/// A retry goes out to `uri`, a `wait` after the attempt that `failed`.
pub(super) fn retrying(
    client: Client,
    failed: &Attempt<'_>,
    uri: &Uri,
    wait: Duration,
    elapsed: Duration,
) {
    let elsewhere = || {
        let moved = name_of(uri).filter(|to| Some(to) != name_of(failed.sent_to()).as_ref());
        moved.map(|to| format!(" at {to}")).unwrap_or_default()
    };
    log_attempt!(info, client, failed, [?wait, ?elapsed], "retrying{}: {failed}", elsewhere());
}

/// A call waits for more than a second.
pub(super) fn waiting(host: Option<&str>, what: fmt::Arguments<'_>) {
    log!(info, host, "waiting {what}");
}

pub(super) fn gave_up(client: Client, attempt: &Attempt<'_>, stats: &RetryStats) {
    let (elapsed, reason) = (stats.elapsed(), stats.reason());
    log_attempt!(warn, client, attempt, [?elapsed], "giving up: {attempt} ({reason})");
}

pub(super) fn host_changed(host: Option<&str>, change: Change) {
    match change {
        Change::Limited => log!(info, host, "the host is limiting its rate"),
        Change::Down => log!(warn, host, "the host is down"),
        Change::PutAside => log!(warn, host, "the member is put aside"),
        Change::Back => log!(info, host, "the host is back"),
    }
}

/// A download asks for its rest.
pub(crate) fn resuming(uri: &Uri, offset: u64, cause: &DynError) {
    log!(
        info,
        { server.address = address(uri), server.port = port(uri) },
        "resuming at byte {offset}: {}", describe(cause),
    );
}
