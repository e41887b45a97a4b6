//! What the benchmarks share.

use std::time::Duration;

use axum::{Router, body::Body, serve::ListenerExt};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn quantile(mut samples: Vec<f64>, q: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() - 1) as f64 * q).round() as usize]
}

pub fn median(samples: Vec<f64>) -> f64 {
    quantile(samples, 0.5)
}

pub fn client() -> Client<HttpConnector, Body> {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    Client::builder(TokioExecutor::new()).build(connector)
}

/// Serves `app` on loopback from a thread of its own, and gives its URL.
pub fn serve(app: Router) -> String {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}/", socket.local_addr().unwrap());
    let (listening, wait) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(
            async {
                let listener =
                    socket.listen(4096).unwrap().tap_io(|stream| _ = stream.set_nodelay(true));
                listening.send(()).unwrap();
                axum::serve(listener, app).await.unwrap();
            },
        );
    });
    wait.recv().unwrap();
    url
}

/// Prints the head of a Markdown table.
pub fn table(title: &str, columns: &[&str]) {
    println!("\n{title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

/// The policy that lets `tower::hedge` hedge every request.
#[derive(Clone)]
pub struct AlwaysHedge;

impl<R: Clone> tower::hedge::Policy<R> for AlwaysHedge {
    fn clone_request(&self, request: &R) -> Option<R> {
        Some(request.clone())
    }

    fn can_retry(&self, _: &R) -> bool {
        true
    }
}
