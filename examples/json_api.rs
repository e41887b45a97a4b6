//! An LLM client with two providers, against mocks that fail as the vendors do.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    response::{IntoResponse, Response},
    routing::post,
};
use futures_util::{StreamExt, stream};
use http::{HeaderMap, StatusCode};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use serde_json::json;
use tower::BoxError;
use tower_http_retry::{
    BufferResponseLayer, Endpoint, Endpoints, RetryLayer, RetryStats, UnsafeMethods,
};

mod common;

fn client(first: &str, second: &str) -> Result<ClientWithMiddleware, BoxError> {
    // `read_timeout` ends a stream that stalls later; a real model needs a minute or more. A
    // redirect would carry a key to another host, and the mocks are on loopback.
    let http = reqwest::Client::builder()
        .read_timeout(Duration::from_secs(2))
        .redirect(reqwest::redirect::Policy::none())
        .retry(reqwest::retry::never())
        .no_proxy();

    let first = Endpoint::new(first).header("authorization", "Bearer one");
    let providers = Endpoints::in_order([first, Endpoint::new(second).header("api-key", "two")])?;
    // `Always` is right because a completion that runs twice costs only tokens. It is wrong for a
    // request that stores something, or runs tools on the server.
    let retry =
        RetryLayer::default().unsafe_methods(UnsafeMethods::Always).throttle().endpoints(providers);
    Ok(ClientBuilder::new(http.build()?)
        .with(retry)
        .with(BufferResponseLayer::until_first_event())
        .build())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let first = common::serve(Router::new().route("/v1/chat", post(first_provider))).await? + "/v1";
    let second = Router::new().route("/openai/v1/chat", post(second_provider));
    let client = client(&first, &(common::serve(second).await? + "/openai/v1"))?;

    for prompt in ["hello", "503", "529", "error event", "late stall", "429 at both"] {
        let response =
            client.post(format!("{first}/chat")).json(&json!({ "prompt": prompt })).send();
        let mut response = response.await?.error_for_status()?;
        let attempts = response.extensions().get().map_or(1, RetryStats::attempts);
        print!("{prompt}: after {attempts} attempt(s):");
        loop {
            match response.chunk().await {
                Ok(Some(chunk)) => print!(" {:?}", String::from_utf8_lossy(&chunk)),
                Ok(None) => break println!(),
                Err(error) if error.is_timeout() => break println!(" and then it stalled"),
                Err(error) => return Err(error.into()),
            }
        }
    }
    Ok(())
}

async fn first_provider(request: String) -> Response {
    let overloaded = r#"{"type":"error","error":{"type":"overloaded_error"}}"#;
    let status = |code| StatusCode::from_u16(code).expect("a status");
    match &request {
        it if it.contains("503") => status(503).into_response(),
        it if it.contains("529") => (status(529), overloaded).into_response(),
        it if it.contains("429") => status(429).into_response(),
        it if it.contains("error event") => {
            events(format!("event: error\ndata: {overloaded}\n\n"), false)
        }
        it => events("data: from the first\n\n".into(), it.contains("stall")),
    }
}

async fn second_provider(headers: HeaderMap, request: String) -> Response {
    static REFUSALS: AtomicU32 = AtomicU32::new(0);
    if !headers.contains_key("api-key") || headers.contains_key("authorization") {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    if request.contains("429") && REFUSALS.fetch_add(1, Relaxed) == 0 {
        return (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response();
    }
    events("data: from the second\n\n".into(), false)
}

fn events(text: String, stalls: bool) -> Response {
    let headers = [
        ("content-type", "text/event-stream"),
        ("x-ratelimit-limit-requests", "500"),
        ("x-ratelimit-remaining-requests", "499"),
        ("x-ratelimit-reset-requests", "120ms"),
    ];
    let frames = stream::iter([": processing\n\n".to_owned(), text])
        .chain(stream::pending().take(stalls.into()));
    (headers, Body::from_stream(frames.map(Ok::<_, Infallible>))).into_response()
}
