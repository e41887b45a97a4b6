//! An axum reverse proxy that retries, and streams both ways.

use std::{net::SocketAddr, process::ExitCode};

use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use clap::Parser;
use http::{HeaderMap, StatusCode, Uri, Version, header};
use tokio::net::TcpListener;
use tower::{BoxError, ServiceBuilder};
use tower_http_retry::{Retry, RetryLayer};

mod common;

/// Forwards every request to an upstream server, and retries those that are safe to repeat.
#[derive(Parser)]
struct Args {
    /// Such as 127.0.0.1:8080
    listen_addr: SocketAddr,
    /// An http or https URL; its path is put before each request's
    upstream_url: String,
}

#[derive(Clone)]
struct Proxy {
    client: Retry<common::HttpsClient<Body>>,
    upstream: Uri,
}

#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = run(Args::parse()).await else { return ExitCode::SUCCESS };
    eprintln!("{error}");
    ExitCode::FAILURE
}

async fn run(args: Args) -> Result<(), BoxError> {
    let upstream = common::url(&args.upstream_url)?;
    if upstream.query().is_some() {
        return Err("bad URL: the upstream cannot have a query".into());
    }
    let retry = RetryLayer::default()
        .return_last_response()
        .on_retry(|attempt, delay| eprintln!("{attempt}; retrying in {delay:.1?}"));
    let client = ServiceBuilder::new().layer(retry).service(common::client()?);
    let listener = TcpListener::bind(args.listen_addr)
        .await
        .map_err(|e| format!("cannot listen on {}: {e}", args.listen_addr))?;
    println!("listening on {}", listener.local_addr()?);
    Ok(axum::serve(
        listener,
        Router::new().fallback(forward).with_state(Proxy { client, upstream }),
    )
    .await?)
}

async fn forward(State(proxy): State<Proxy>, mut request: Request) -> Response {
    let path = request.uri().path_and_query().map_or("", |path| path.as_str());
    let target = format!("{}{path}", proxy.upstream.to_string().trim_end_matches('/'));
    let (true, Ok(uri)) = (path.starts_with('/'), target.parse()) else {
        return StatusCode::BAD_REQUEST.into_response();
    };
    (*request.uri_mut(), *request.version_mut()) = (uri, Version::HTTP_11);
    let headers = request.headers_mut();
    let chunked = headers.contains_key(header::TRANSFER_ENCODING);
    drop_hop_by_hop(headers);
    headers.remove(header::HOST);
    if chunked {
        // Without this, hyper would drop a GET's body of unknown length.
        headers.insert(header::TRANSFER_ENCODING, header::HeaderValue::from_static("chunked"));
    }

    match proxy.client.send(request).await {
        Ok(mut response) => {
            drop_hop_by_hop(response.headers_mut());
            *response.version_mut() = Version::HTTP_11;
            response.map(Body::new)
        }
        Err(error) => {
            eprintln!("{error}");
            if error.is_timeout() { StatusCode::GATEWAY_TIMEOUT } else { StatusCode::BAD_GATEWAY }
                .into_response()
        }
    }
}

/// RFC 9110, section 7.6.1.
fn drop_hop_by_hop(headers: &mut HeaderMap) {
    const ALWAYS: &str = "connection,keep-alive,proxy-authenticate,proxy-authorization,proxy-connection,te,transfer-encoding,upgrade";
    let named: Vec<_> = headers.get_all(header::CONNECTION).iter().cloned().collect();
    for name in named
        .iter()
        .filter_map(|list| list.to_str().ok())
        .chain([ALWAYS])
        .flat_map(|list| list.split(','))
    {
        headers.remove(name.trim());
    }
}
