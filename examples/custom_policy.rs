//! A policy for GitHub, which throttles with a 403.

use std::sync::atomic::{AtomicBool, Ordering};

use axum::{Router, response::IntoResponse};
use http::{Request, StatusCode};
use tower::{BoxError, ServiceBuilder};
use tower_http_retry::{Attempt, DefaultPolicy, Policy, RetryAfter, RetryLayer, Verdict};

mod common;

struct GitHub;

impl Policy for GitHub {
    fn classify(&self, attempt: &Attempt<'_>) -> Verdict {
        match (attempt.status(), attempt.retry_after()) {
            // A 403 that names no delay is a real refusal.
            (Some(StatusCode::FORBIDDEN), delay @ Some(_)) => {
                Verdict::Transient { delay, unprocessed: true }
            }
            _ => DefaultPolicy::new().classify(attempt),
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    static THROTTLED: AtomicBool = AtomicBool::new(true);
    let url =
        common::serve(Router::new().fallback(
            async || match THROTTLED.swap(false, Ordering::Relaxed) {
                true => (StatusCode::FORBIDDEN, [("retry-after", "2")]).into_response(),
                false => "[]".into_response(),
            },
        ))
        .await?;

    // GitHub may ban a client that comes back before the time that it named.
    let retry = RetryLayer::new(GitHub)
        .retry_after(RetryAfter::Strict)
        .on_retry(|attempt, delay| println!("{attempt}; retrying in {delay:.1?}"));
    let client = ServiceBuilder::new().layer(retry).service(common::client()?);
    let response = client.send(Request::get(url).body(String::new())?).await?;
    println!("{}", response.status());
    Ok(())
}
