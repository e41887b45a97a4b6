//! An outage and a blip on real loopback sockets, with the reqwest peers as well.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{Router, body::Body};
use benches::{ms, secs, serve, table};
use futures_util::future::{BoxFuture, join_all};
use http::{Request, StatusCode};
use reqwest_middleware::ClientBuilder;
use reqwest_retry::{RetryTransientMiddleware, policies::ExponentialBackoff};
use tokio::{task::JoinSet, time::Instant};
use tower::Layer;
use tower_http_retry::RetryLayer;

type Get = Box<dyn Fn(&str) -> BoxFuture<'static, bool>>;

fn contenders() -> [(&'static str, Get); 4] {
    let plain = || reqwest::Client::builder().no_proxy();
    let through = |builder: ClientBuilder| -> Get {
        let client = builder.build();
        Box::new(move |url| {
            let response = client.get(url).send();
            Box::pin(async { response.await.is_ok_and(|response| response.status() == 200) })
        })
    };
    let middleware = || ClientBuilder::new(plain().build().unwrap());
    let backoff =
        ExponentialBackoff::builder().retry_bounds(ms(300), secs(20)).build_with_max_retries(3);
    let built_in =
        reqwest::retry::for_host("127.0.0.1").max_retries_per_request(3).classify_fn(|attempt| {
            if attempt.status() == Some(StatusCode::OK) {
                attempt.success()
            } else {
                attempt.retryable()
            }
        });
    let hyper = RetryLayer::default().layer(benches::client());
    let hyper: Get = Box::new(move |url| {
        let response = hyper.send(Request::get(url).body(Body::empty()).unwrap());
        Box::pin(async { response.await.is_ok() })
    });
    [
        ("Ours, on hyper", hyper),
        ("Ours, on reqwest", through(middleware().with(RetryLayer::default()))),
        (
            "reqwest-retry",
            through(middleware().with(RetryTransientMiddleware::new_with_policy(backoff))),
        ),
        (
            "reqwest's own retry",
            through(ClientBuilder::new(plain().retry(built_in).build().unwrap())),
        ),
    ]
}

/// Gives the attempts per call, and the percentage saved of the calls that began in the fault.
async fn run(get: &Get, rate: u32, seconds: u32, fault: Range<Duration>) -> (f64, f64) {
    let (attempts, started) = (Arc::new(AtomicUsize::new(0)), Instant::now());
    let (counted, down) = (attempts.clone(), fault.clone());
    let url = serve(Router::new().fallback(async move || {
        counted.fetch_add(1, Relaxed);
        let status = if down.contains(&started.elapsed()) {
            StatusCode::SERVICE_UNAVAILABLE
        } else {
            StatusCode::OK
        };
        tokio::time::sleep(ms(rand::random_range(10..30))).await;
        status
    }));
    let (mut calls, mut ticks) = (JoinSet::new(), tokio::time::interval(secs(1) / rate));
    for _ in 0..rate * seconds {
        ticks.tick().await;
        let (hit, call) = (fault.contains(&started.elapsed()), get(&url));
        calls.spawn(async move { Some(call.await).filter(|_| hit) });
    }
    let hit: Vec<bool> = calls.join_all().await.into_iter().flatten().collect();
    let saved = hit.iter().filter(|&&succeeded| succeeded).count();
    (
        attempts.load(Relaxed) as f64 / f64::from(rate * seconds),
        100.0 * saved as f64 / hit.len() as f64,
    )
}

#[tokio::main]
async fn main() {
    let (for_outage, for_blip) = (contenders(), contenders());
    let outages =
        join_all(for_outage.iter().map(|(_, get)| run(get, 1000, 60, secs(0)..Duration::MAX)))
            .await;
    let blips =
        join_all(for_blip.iter().map(|(_, get)| run(get, 200, 20, secs(10)..secs(13)))).await;
    table(
        "On loopback",
        &["Client", "60 s outage at 1000/s: attempts per call", "3 s blip at 200/s: % saved"],
    );
    for (((name, _), (load, _)), (_, saved)) in for_blip.iter().zip(outages).zip(blips) {
        println!("| {name} | {load:.3} | {saved:.1} |");
    }
}
