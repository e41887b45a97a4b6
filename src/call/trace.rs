//! Log events, with OpenTelemetry's names for HTTP client fields.

use std::time::Duration;

use crate::{policy::attempt::Attempt, stats::RetryStats};

pub(crate) fn retrying(attempt: &Attempt<'_>, delay: Duration) {
    tracing::info!(
        target: "tower_http_retry",
        {
            http.request.method = %attempt.request().method(),
            server.address = attempt.request().uri().host(),
            server.port = attempt.request().uri().port_u16(),
            http.response.status_code = attempt.status().map(|status| status.as_u16()),
            http.request.resend_count = attempt.number(),
        },
        "retrying in {delay:.0?}: {attempt}",
    );
}

pub(crate) fn gave_up(attempt: &Attempt<'_>, stats: &RetryStats) {
    tracing::warn!(
        target: "tower_http_retry",
        {
            http.request.method = %attempt.request().method(),
            server.address = attempt.request().uri().host(),
            server.port = attempt.request().uri().port_u16(),
            http.response.status_code = attempt.status().map(|status| status.as_u16()),
            http.request.resend_count = stats.attempts().saturating_sub(1),
        },
        "giving up: {attempt} ({})", stats.reason(),
    );
}
