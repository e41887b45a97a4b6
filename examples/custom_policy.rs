//! A policy for GitHub, which throttles with a 403, and for servers that send `x-should-retry`.

use std::sync::atomic::{AtomicBool, Ordering};

use axum::{Router, response::IntoResponse};
use http::{Request, StatusCode};
use tower::{BoxError, ServiceBuilder};
use tower_http_retry::{Attempt, DefaultPolicy, Policy, RetryLayer, Verdict};

mod common;

struct GitHub;

impl Policy for GitHub {
    fn classify(&self, attempt: &Attempt<'_>) -> Verdict {
        let advice =
            attempt.response().and_then(|response| response.headers().get("x-should-retry"));
        match (attempt.status(), attempt.retry_after()) {
            _ if advice.is_some_and(|advice| advice == "false") => Verdict::Permanent,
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

    let retry = RetryLayer::new(GitHub)
        .on_retry(|attempt, delay| println!("{attempt}; retrying in {delay:.1?}"));
    let client = ServiceBuilder::new().layer(retry).service(common::client()?);
    let response = client.send(Request::get(url).body(String::new())?).await?;
    println!("{}", response.status());
    Ok(())
}
