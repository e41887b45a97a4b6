//! An axum reverse proxy that retries, fails over between replicas, and streams both ways.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use clap::Parser;
use http::{HeaderMap, StatusCode, Uri, Version, header};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::TcpListener;
use tower::{BoxError, ServiceBuilder};
use tower_http_retry::{Endpoints, Retry, RetryLayer, RetrySettings, StopReason, UnsafeMethods};

mod common;

/// Forwards every request to an upstream server, and retries those that are safe to repeat.
#[derive(Parser)]
struct Args {
    /// Retry settings, in TOML, or in JSON if the name ends in .json
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to serve Prometheus metrics, such as 127.0.0.1:9090
    #[arg(long, value_name = "ADDR")]
    metrics: Option<SocketAddr>,
    /// Such as 127.0.0.1:8080
    listen_addr: SocketAddr,
    /// The http or https URL of each replica; its path is put before each request's
    #[arg(required = true)]
    upstream_url: Vec<String>,
}

#[derive(Clone)]
struct Proxy {
    client: Retry<common::HttpsClient<Body>>,
    upstream: Uri,
}

#[tokio::main]
async fn main() -> ExitCode {
    common::exit_code(run(Args::parse()).await)
}

async fn run(args: Args) -> Result<(), BoxError> {
    let upstreams =
        args.upstream_url.iter().map(|url| common::url(url)).collect::<Result<Vec<_>, _>>()?;
    let mut retry = RetryLayer::default()
        // Otherwise a POST would be lost to a replica that is restarting, though it was never sent.
        .unsafe_methods(UnsafeMethods::WhenUnprocessed)
        .return_last_response()
        .on_retry(|attempt, delay| eprintln!("{attempt}; retrying in {delay:.1?}"));
    let (upstream, group) = (upstreams[0].clone(), Endpoints::balanced(&upstreams)?);
    if upstreams.len() > 1 {
        retry = retry.endpoints(group);
    }
    if let Some(file) = &args.config {
        retry = retry
            .settings(read_settings(file).map_err(|error| format!("{}: {error}", file.display()))?);
    }
    let metrics = match args.metrics {
        Some(addr) => Some(listen(addr).await?),
        None => None,
    };
    let listener = listen(args.listen_addr).await?;
    println!("listening on {}", listener.local_addr()?);
    if let Some(metrics) = metrics {
        serve_metrics(metrics)?;
        retry = retry.record_metrics();
    }

    let client = ServiceBuilder::new().layer(retry).service(common::client()?);
    let app = Router::new().fallback(forward).with_state(Proxy { client, upstream });
    Ok(axum::serve(listener, app).await?)
}

async fn listen(addr: SocketAddr) -> Result<TcpListener, String> {
    TcpListener::bind(addr).await.map_err(|error| format!("cannot listen on {addr}: {error}"))
}

fn read_settings(file: &Path) -> Result<RetrySettings, BoxError> {
    let text = std::fs::read_to_string(file)?;
    let text = text.trim_start_matches('\u{feff}');
    match file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        true => Ok(serde_json::from_str(text)?),
        false => Ok(toml::from_str(text)?),
    }
}

fn serve_metrics(listener: TcpListener) -> Result<(), BoxError> {
    let metrics = PrometheusBuilder::new()
        .set_buckets(&[0.01, 0.1, 0.3, 1.0, 3.0, 10.0, 60.0, 600.0])?
        .install_recorder()?;
    let upkeep = metrics.clone();
    // Without this, the histogram's samples would pile up between scrapes.
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    println!("metrics on {}", listener.local_addr()?);
    let app = Router::new().fallback(move || std::future::ready(metrics.render()));
    tokio::spawn(axum::serve(listener, app).into_future());
    Ok(())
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
            match error.reason() {
                _ if error.is_timeout() => StatusCode::GATEWAY_TIMEOUT,
                StopReason::CircuitOpen | StopReason::RateLimited => {
                    StatusCode::SERVICE_UNAVAILABLE
                }
                _ => StatusCode::BAD_GATEWAY,
            }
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
