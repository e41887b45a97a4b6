//! What the command-line examples share.
#![allow(dead_code)]

use std::{error::Error, iter, process::ExitCode, time::Duration};

use http::Uri;
use http_body::Body;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use tower::BoxError;

pub(crate) type HttpsClient<B> = Client<HttpsConnector<HttpConnector>, B>;

/// A client for http and https, which trusts the system's certificates.
pub(crate) fn client<B: Body<Data: Send> + Send>() -> Result<HttpsClient<B>, BoxError> {
    #[allow(deprecated, reason = "ring builds much faster than aws-lc")]
    let provider = tokio_rustls::rustls::crypto::ring::default_provider();
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    // The time is shared between a name's addresses, so one that drops packets is passed over.
    tcp.set_connect_timeout(Some(Duration::from_secs(5)));
    let connector = HttpsConnectorBuilder::new()
        .with_provider_and_native_roots(provider)?
        .https_or_http()
        .enable_all_versions()
        .wrap_connector(tcp);
    Ok(Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector))
}

pub(crate) fn exit_code(result: Result<(), BoxError>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("{error}");
    ExitCode::FAILURE
}

/// Checks a URL. The messages leave it out, since it may hold a secret.
pub(crate) fn url(text: &str) -> Result<Uri, String> {
    let uri: Uri = text.trim().parse().map_err(|error| format!("bad URL: {error}"))?;
    let (Some("http" | "https"), Some(authority)) = (uri.scheme_str(), uri.authority()) else {
        return Err("bad URL: it must start with http:// or https://".into());
    };
    match authority.as_str().strip_prefix(authority.host()) {
        _ if authority.as_str().contains('@') => {
            Err("bad URL: credentials in the URL are not supported".into())
        }
        _ if authority.host().is_empty() => Err("bad URL: it has no host".into()),
        Some(port) if port.len() > 1 && uri.port().is_none() => {
            Err("bad URL: the port is not from 0 to 65535".into())
        }
        _ => Ok(uri),
    }
}

/// A response body's error with its root cause, which hyper leaves out of its own message.
pub(crate) fn body_error(error: BoxError) -> String {
    let root = iter::successors(Some(&*error as &dyn Error), |&error| error.source()).last();
    match root.map(ToString::to_string) {
        Some(root) if error.is::<hyper::Error>() && !error.to_string().contains(&root) => {
            format!("{error}: {root}")
        }
        _ => error.to_string(),
    }
}

/// Serves `app` on a free loopback port, and gives its URL.
pub(crate) async fn serve(app: axum::Router) -> Result<String, BoxError> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, app).into_future());
    Ok(url)
}
