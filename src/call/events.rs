//! Every hook that watches, every log line and every metric fires from here.
//!
//! Logs use OpenTelemetry's names for HTTP client fields. Nothing here prints userinfo, a path, a
//! query or a header value.
#![cfg_attr(not(all(feature = "metrics", feature = "tracing")), allow(unused))]

use std::{fmt, sync::Arc, time::Duration};

use http::{Request, StatusCode, Uri};

#[cfg(feature = "metrics")]
use super::labels;
use super::{
    config::{Config, Events},
    limits::Client,
};
use crate::{
    error::DynError,
    host::{Change, Gates, Key, Member, Origin, Report},
    policy::{Attempt, describe},
    replay::RequestHead,
    stats::RetryStats,
    time::Time,
};

pub(crate) type OnResume = dyn Fn(u64, &DynError) + Send + Sync;

/// An attempt's outcome in a word: its status code, or the kind of its error.
#[derive(Clone, Copy)]
pub(super) enum Label {
    Status(StatusCode),
    Word(&'static str),
}

impl Label {
    pub(super) fn of(attempt: &Attempt<'_>) -> Self {
        match attempt.status() {
            Some(status) => Self::Status(status),
            None if attempt.outcome.is_answer() => Self::Word("success"),
            None if attempt.is_unprocessed() => Self::Word("unprocessed"),
            None if attempt.is_timeout() => Self::Word("timeout"),
            None => Self::Word("error"),
        }
    }

    fn as_str(&self) -> &str {
        match self {
            Self::Status(status) => status.as_str(),
            Self::Word(word) => word,
        }
    }
}

/// Logs a line about a failed attempt, at the host that it was sent to.
#[cfg(feature = "tracing")]
macro_rules! log_attempt {
    ($level:ident, $client:expr, $attempt:expr, [$($field:tt)*], $($message:tt)*) => {
        tracing::$level!(
            target: "tower_http_retry",
            {
                http.request.method = (!matches!($client, Client::Operation { .. }))
                    .then(|| tracing::field::display($attempt.request().method())),
                server.address = $attempt.sent_to().host().map(|host| host.trim_matches(['[', ']'])),
                server.port = port($attempt.sent_to()),
                http.response.status_code = $attempt.status().map(|status| status.as_u16()),
                http.request.resend_count = $attempt.number().saturating_sub(1),
                "error.type" = Label::of($attempt).as_str(),
                $($field)*
            },
            $($message)*
        )
    };
}

fn port(uri: &Uri) -> Option<u16> {
    uri.port_u16().or(match uri.scheme_str() {
        Some("http" | "ws") => Some(80),
        Some("https" | "wss") => Some(443),
        _ => None,
    })
}

pub(super) fn sending<B>(config: &Config, request: &Request<B>, number: u32) {
    if let Some(hook) = &config.events.on_request {
        hook(&RequestHead::of(request), number);
    }
}

/// A retry goes out to `uri`, a `wait` after the attempt that `failed`.
pub(super) fn retrying(
    client: Client,
    failed: &Attempt<'_>,
    uri: &Uri,
    wait: Duration,
    elapsed: Duration,
) {
    #[cfg(feature = "tracing")]
    {
        let elsewhere = || {
            let name = |uri| Origin::of_uri(uri).map(Origin::name);
            let moved = name(uri).filter(|to| Some(to) != name(failed.sent_to()).as_ref());
            moved.map(|to| format!(" at {to}")).unwrap_or_default()
        };
        log_attempt!(info, client, failed, [?wait, ?elapsed], "retrying{}: {failed}", elsewhere());
    }
}

pub(super) fn attempt_ended(config: &Config, attempt: &Attempt<'_>, took: Duration) {
    if let Some(hook) = &config.events.on_attempt {
        hook(attempt, took);
    }
}

pub(super) fn count_attempt(events: &Events, host: Option<&str>, outcome: Label) {
    #[cfg(feature = "metrics")]
    if events.metrics {
        // Not sooner, since a layer may be built before the recorder is installed.
        events.described.get_or_init(describe_metrics);
        let (host, outcome) = (labels::host(host), outcome.as_str().to_owned());
        metrics::counter!("http_retry_attempts_total", "host" => host, "outcome" => outcome)
            .increment(1);
    }
}

#[cfg(feature = "metrics")]
fn describe_metrics() {
    use metrics::{
        Unit::{Count, Seconds},
        describe_counter, describe_gauge, describe_histogram,
    };

    describe_counter!("http_retry_attempts_total", Count, "Requests handed to the client");
    describe_counter!("http_retry_calls_total", Count, "Calls that have ended, by reason");
    describe_counter!("http_retry_resumes_total", Count, "Requests for the rest of a download");
    describe_histogram!("http_retry_wait_seconds", Seconds, "Each wait for a backoff and a queue");
    describe_gauge!("http_retry_waiting_calls", Count, "Calls that wait to send an attempt");
    describe_gauge!("http_retry_open_circuits", Count, "Open circuits, and members put aside");
}

pub(super) fn backing_off(config: &Config, attempt: &Attempt<'_>, delay: Duration) {
    if let Some(hook) = &config.events.on_retry {
        hook(attempt, delay);
    }
}

/// A call waits for more than a second.
pub(super) fn waiting(host: Option<&str>, what: fmt::Arguments<'_>) {
    #[cfg(feature = "tracing")]
    tracing::info!(target: "tower_http_retry", host, "waiting {what}");
}

pub(super) fn gave_up(config: &Config, client: Client, attempt: &Attempt<'_>, stats: &RetryStats) {
    #[cfg(feature = "tracing")]
    {
        let elapsed = stats.elapsed();
        log_attempt!(
            warn,
            client,
            attempt,
            [?elapsed],
            "giving up: {attempt} ({})",
            stats.reason()
        );
    }
    if let Some(hook) = &config.events.on_give_up {
        hook(attempt, stats);
    }
}

/// `resumed` says that the call only asked for the rest of a download.
pub(super) fn call_ended(
    events: &Events,
    head: &RequestHead,
    host: Option<&str>,
    stats: &RetryStats,
    resumed: bool,
) {
    #[cfg(feature = "metrics")]
    if events.metrics && !resumed {
        let (host, reason) = (labels::host(host), labels::reason(stats.reason()));
        metrics::counter!("http_retry_calls_total", "host" => host, "reason" => reason)
            .increment(1);
    }
    if let Some(hook) = &events.on_end {
        hook(head, stats);
    }
}

/// What of a host's state goes into the metrics.
#[derive(Clone, Copy)]
pub(super) struct Gauged {
    pub(super) metrics: bool,
    /// A host that is down has an open circuit.
    pub(super) breaker: bool,
}

impl Gauged {
    pub(super) fn of(config: &Config) -> Self {
        Self { metrics: config.events.metrics, breaker: config.settings.circuit_breaker }
    }
}

pub(super) fn report_to_member(
    gates: &Gates,
    gauged: Gauged,
    member: &Member,
    report: &Report,
    now: Time,
) {
    if let Some(change) = gates.report_to_member(member, report, now) {
        host_changed(gates, gauged, member.key, Some(&member.name), change);
    }
}

pub(super) fn host_changed(
    gates: &Gates,
    gauged: Gauged,
    key: Key,
    host: Option<&str>,
    change: Change,
) {
    #[cfg(feature = "tracing")]
    match change {
        Change::Limited => {
            tracing::info!(target: "tower_http_retry", host, "the host is limiting its rate")
        }
        Change::Down => tracing::warn!(target: "tower_http_retry", host, "the host is down"),
        Change::PutAside => {
            tracing::warn!(target: "tower_http_retry", host, "the member is put aside")
        }
        Change::Back => tracing::info!(target: "tower_http_retry", host, "the host is back"),
    }
    #[cfg(feature = "metrics")]
    if gauged.metrics && (change == Change::PutAside || change == Change::Down && gauged.breaker) {
        let open =
            Raised::new(metrics::gauge!("http_retry_open_circuits", "host" => labels::host(host)));
        gates.keep_while_down(key, change, Box::new(open));
    }
}

/// A hedge goes out. Its call counts the other copy, with the outcome of the two.
pub(super) fn hedge_sent(gauged: Gauged, uri: &Uri) {
    #[cfg(feature = "metrics")]
    if gauged.metrics {
        let host = labels::host(Origin::of_uri(uri).map(Origin::name).as_deref());
        metrics::counter!("http_retry_attempts_total", "host" => host, "outcome" => "hedge")
            .increment(1);
    }
}

/// A download asks for its rest.
pub(crate) fn resuming(hook: Option<&OnResume>, uri: &Uri, offset: u64, cause: &DynError) {
    #[cfg(feature = "tracing")]
    tracing::info!(
        target: "tower_http_retry",
        { server.address = uri.host().map(|host| host.trim_matches(['[', ']'])), server.port = port(uri) },
        "resuming at byte {offset}: {}", describe(cause),
    );
    if let Some(hook) = hook {
        hook(offset, cause);
    }
}

/// A retry layer sends a request for the rest of a download.
pub(super) fn resume_sent(config: &Config, host: impl FnOnce() -> Option<Arc<str>>) {
    #[cfg(feature = "metrics")]
    if config.events.metrics {
        let host = labels::host(host().as_deref());
        metrics::counter!("http_retry_resumes_total", "host" => host).increment(1);
    }
}

/// A call's wait for a backoff and for its host's leave.
pub(super) struct Waiting {
    #[cfg(feature = "metrics")]
    meters: (Raised, metrics::Histogram),
    since: Time,
}

impl Waiting {
    pub(super) fn begin(host: Option<Arc<str>>, since: Time) -> Self {
        #[cfg(feature = "metrics")]
        let host = [("host", labels::host(host.as_deref()))];
        Self {
            #[cfg(feature = "metrics")]
            meters: (
                Raised::new(metrics::gauge!("http_retry_waiting_calls", &host)),
                metrics::histogram!("http_retry_wait_seconds", &host),
            ),
            since,
        }
    }

    pub(super) fn end(self, now: Time) {
        #[cfg(feature = "metrics")]
        self.meters.1.record(now - self.since);
    }
}

/// Adds one to a gauge for as long as it lives.
#[cfg(feature = "metrics")]
struct Raised(metrics::Gauge);

#[cfg(feature = "metrics")]
impl Raised {
    fn new(gauge: metrics::Gauge) -> Self {
        gauge.increment(1);
        Self(gauge)
    }
}

#[cfg(feature = "metrics")]
impl Drop for Raised {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}
