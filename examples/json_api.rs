//! A client for a JSON API in the style of the LLM APIs, against a mock that it starts itself.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use axum::{
    Router,
    response::{IntoResponse, Response},
};
use http::StatusCode;
use reqwest_middleware::ClientBuilder;
use serde_json::{Value, json};
use tower::BoxError;
use tower_http_retry::{RetryLayer, RetryStats, UnsafeMethods};

mod common;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = common::serve(Router::new().fallback(complete)).await?;

    let client = reqwest::Client::builder()
        .connect_timeout(Duration::from_secs(5))
        .retry(reqwest::retry::never());
    let retry = RetryLayer::default().unsafe_methods(UnsafeMethods::WhenRefused).throttle();
    // The mock is on loopback, so no proxy must come between.
    let client = ClientBuilder::new(client.no_proxy().build()?).with(retry).build();

    for prompt in ["too fast", "overloaded", "think hard", "out of credit"] {
        let response = client.post(&url).json(&json!({ "prompt": prompt })).send().await?;
        let attempts = response.extensions().get().map_or(1, RetryStats::attempts);
        let (status, answer) = (response.status(), response.json::<Value>().await?);
        println!("{prompt}: {status} after {attempts} attempt(s): {answer}");
    }
    Ok(())
}

async fn complete(request: String) -> Response {
    static REQUESTS: AtomicU32 = AtomicU32::new(0);
    let refuse = |code, header: (&'static str, &'static str), error| {
        let status = StatusCode::from_u16(code).expect("a status");
        (status, [header], json!({ "error": error }).to_string()).into_response()
    };
    match REQUESTS.fetch_add(1, Relaxed) {
        0 | 1 => return refuse(429, ("retry-after", "1"), "rate_limit"),
        3 => return refuse(529, ("x-should-retry", "true"), "overloaded"),
        // No wait will bring this quota back.
        _ if request.contains("credit") => {
            return refuse(429, ("x-should-retry", "false"), "no_quota");
        }
        // A GET would be cut and sent again by now. A POST is left to finish.
        _ if request.contains("think") => tokio::time::sleep(Duration::from_secs(11)).await,
        _ => {}
    }
    json!({ "text": "hello" }).to_string().into_response()
}
