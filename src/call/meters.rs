//! Every metric. Without the feature or the setting, these do nothing.
#![cfg_attr(not(feature = "metrics"), allow(unused))]

use std::{
    collections::BTreeSet,
    sync::{PoisonError, RwLock},
};

#[cfg(feature = "metrics")]
use metrics::{Gauge, Histogram, counter, gauge, histogram};

use super::config::Config;
use crate::{host::Guard, stats::StopReason, time::Time};

/// Hosts beyond this many, in the whole process, share one label.
const MAX_HOSTS: usize = 100;

pub(super) fn count_attempt(config: &Config, host: Option<&str>, outcome: impl Fn() -> String) {
    #[cfg(feature = "metrics")]
    if let Some(host) = label(config, host) {
        counter!("http_retry_attempts_total", "host" => host, "outcome" => outcome()).increment(1);
    }
}

pub(super) fn count_call(config: &Config, host: Option<&str>, reason: StopReason) {
    #[cfg(feature = "metrics")]
    if let Some(host) = label(config, host) {
        counter!("http_retry_calls_total", "host" => host, "reason" => reason.words().0)
            .increment(1);
    }
}

pub(super) fn count_resume(config: &Config, host: Option<&str>) {
    #[cfg(feature = "metrics")]
    if let Some(host) = label(config, host) {
        counter!("http_retry_resumes_total", "host" => host).increment(1);
    }
}

/// Counts a call as waiting until the guard is dropped, and then records for how long.
pub(super) fn waiting(config: &Config, host: Option<&str>) -> Option<Guard> {
    #[cfg(feature = "metrics")]
    if let Some(host) = label(config, host) {
        let timed = (histogram!("http_retry_wait_seconds", "host" => host), Time::now());
        return Some(Raised::guard(
            gauge!("http_retry_waiting_calls", "host" => host),
            Some(timed),
        ));
    }
    None
}

/// Counts a circuit as open until the guard is dropped.
pub(super) fn open_circuit(config: &Config, host: Option<&str>) -> Option<Guard> {
    #[cfg(feature = "metrics")]
    if let Some(host) = label(config, host) {
        return Some(Raised::guard(gauge!("http_retry_open_circuits", "host" => host), None));
    }
    None
}

/// The `host` label, if the layer records metrics.
fn label(config: &Config, host: Option<&str>) -> Option<&'static str> {
    static KNOWN: RwLock<BTreeSet<&str>> = RwLock::new(BTreeSet::new());
    config.settings.record_metrics.then(|| config.described.get_or_init(describe))?;
    let Some(host) = host else { return Some("none") };
    let find = |known: &BTreeSet<&'static str>| {
        known.get(host).copied().or((known.len() >= MAX_HOSTS).then_some("other"))
    };
    let found = find(&KNOWN.read().unwrap_or_else(PoisonError::into_inner));
    found.or_else(|| {
        let mut known = KNOWN.write().unwrap_or_else(PoisonError::into_inner);
        if find(&known).is_none() {
            known.insert(host.to_owned().leak());
        }
        find(&known)
    })
}

fn describe() {
    #[cfg(feature = "metrics")]
    {
        use metrics::{Unit::*, describe_counter, describe_gauge, describe_histogram};

        describe_counter!("http_retry_attempts_total", Count, "Requests handed to the client");
        describe_counter!("http_retry_calls_total", Count, "Calls that have ended, by reason");
        describe_counter!("http_retry_resumes_total", Count, "Requests for the rest of a download");
        describe_histogram!(
            "http_retry_wait_seconds",
            Seconds,
            "Each wait for a backoff and a queue"
        );
        describe_gauge!("http_retry_waiting_calls", Count, "Calls that wait to send an attempt");
        describe_gauge!("http_retry_open_circuits", Count, "Open circuits, and members put aside");
    }
}

/// Adds one to a gauge for as long as it lives, and may record that time.
#[cfg(feature = "metrics")]
struct Raised(Gauge, Option<(Histogram, Time)>);

#[cfg(feature = "metrics")]
impl Raised {
    fn guard(gauge: Gauge, timed: Option<(Histogram, Time)>) -> Guard {
        gauge.increment(1);
        Box::new(Self(gauge, timed))
    }
}

#[cfg(feature = "metrics")]
impl Drop for Raised {
    fn drop(&mut self) {
        self.0.decrement(1);
        if let Some((histogram, since)) = &self.1 {
            histogram.record(Time::now() - *since);
        }
    }
}
