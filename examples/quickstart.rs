//! Starts a flaky server on loopback, and survives it.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    extract::State,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use http::{Request, StatusCode, Uri};
use http_body_util::Full;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::net::TcpListener;
use tower::{BoxError, ServiceBuilder};
use tower_http_retry::RetryLayer;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let server = listener.local_addr()?;
    let app = Router::new().fallback(flaky).with_state(Arc::default());
    tokio::spawn(axum::serve(listener, app).into_future());

    // `RetryLayer::default()` is all that it takes. These two only keep the demo quick and talkative.
    let retry = RetryLayer::default()
        .attempt_timeout(Duration::from_secs(1))
        .on_retry(|attempt, delay| println!("  {attempt}; retrying in {delay:.0?}"));
    let client = Client::builder(TokioExecutor::new()).build_http::<Full<Bytes>>();
    let client = ServiceBuilder::new().layer(retry).service(client);

    for (method, path) in
        [("GET", "/unavailable"), ("GET", "/throttled"), ("GET", "/hung"), ("POST", "/order")]
    {
        println!("{method} {path}");
        let request = Request::builder().method(method).uri(format!("http://{server}{path}"));
        let response = client.send(request.body(Full::default())?).await?;
        println!("  {}", response.status());
    }
    println!("The POST was sent once: a second one could have placed a second order.");
    Ok(())
}

/// Fails the first request for each path.
async fn flaky(State(seen): State<Arc<Mutex<HashSet<Uri>>>>, uri: Uri) -> Response {
    let first = seen.lock().unwrap().insert(uri.clone());
    match uri.path() {
        _ if !first => "hello".into_response(),
        "/throttled" => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response(),
        "/hung" => std::future::pending().await,
        _ => StatusCode::SERVICE_UNAVAILABLE.into_response(),
    }
}
