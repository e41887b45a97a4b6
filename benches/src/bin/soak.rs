//! Memory for each waiting call, then memory and sockets under mixed faults: `soak [SECONDS]`.

use std::{
    io,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use axum::{Router, body::Body, response::IntoResponse};
use benches::{client, ms, secs, serve, table};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http::{Request, Response, StatusCode};
use peak_alloc::PeakAlloc;
use tokio::{task::JoinSet, time::sleep};
use tower::{BoxError, Layer, ServiceBuilder, service_fn};
use tower_http_retry::{BufferResponseLayer, HedgeLayer, RetryLayer};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

static CALLS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// Echoes the body, but for one attempt in five.
async fn flaky(body: Body) -> Response<Body> {
    let part = || stream::iter([Ok::<_, io::Error>(Bytes::from("part"))]);
    match rand::random_range(0..25) {
        0 => (StatusCode::SERVICE_UNAVAILABLE, "before reading the body").into_response(),
        1 => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "0.2")]).into_response(),
        2 => Body::from_stream(part().chain(stream::iter([Err(io::Error::other("cut"))])))
            .into_response(),
        fault => {
            // A server that stalls with a body unread never sees the client close, and leaks itself.
            let echo = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
            sleep(ms(rand::random_range(10..100))).await;
            match fault {
                3 => std::future::pending().await,
                4 => Body::from_stream(part().chain(stream::pending())).into_response(),
                _ => echo.into_response(),
            }
        }
    }
}

fn sockets() -> usize {
    let links =
        std::fs::read_dir("/proc/self/fd").unwrap().flatten().flat_map(|fd| fd.path().read_link());
    links.filter(|link| link.to_string_lossy().starts_with("socket:")).count()
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let seconds = std::env::args()
        .nth(1)
        .map_or(300, |seconds| seconds.parse().expect("a number of seconds"));
    let down = service_fn(async |_| Response::builder().status(503).body(Body::empty()));
    for calls in [10_000, 100_000] {
        let (client, before) = (
            RetryLayer::default()
                .base_delay(secs(20))
                .jitter(tower_http_retry::Jitter::None)
                .layer(down),
            HEAP.current_usage(),
        );
        let request =
            || Request::get("http://a.test/").header("accept", "*/*").body(Body::empty()).unwrap();
        let mut waiting: Vec<_> = (0..calls).map(|_| Box::pin(client.send(request()))).collect();
        assert!(waiting.iter_mut().all(|call| call.now_or_never().is_none()));
        println!(
            "{calls} waiting calls take {} bytes each.",
            (HEAP.current_usage() - before) / calls
        );
    }

    let url = serve(Router::new().fallback(flaky));
    let client = ServiceBuilder::new()
        .layer(RetryLayer::default().attempt_timeout(secs(1)))
        .layer(HedgeLayer::default())
        .layer(BufferResponseLayer::default())
        .service(client());
    let mut callers = JoinSet::new();
    for caller in 0..500 {
        let (client, url) = (client.clone(), url.clone());
        callers.spawn(async move {
            loop {
                let frames = if caller % 2 == 0 { 0 } else { 4 };
                let body = Body::from_stream(stream::iter(
                    (0..frames).map(|n| Ok::<_, BoxError>(vec![n; 2000])),
                ));
                let request = if frames == 0 {
                    Request::get(&url).body(Body::empty())
                } else {
                    Request::put(&url).body(body)
                };
                let result = client.send(request.unwrap()).await;
                CALLS[usize::from(result.is_ok())].fetch_add(1, Relaxed);
                if let Ok(response) = result {
                    assert!(
                        response
                            .into_body()
                            .into_bytes()
                            .into_iter()
                            .eq((0..frames).flat_map(|n| [n; 2000]))
                    );
                }
            }
        });
    }
    table(
        "500 callers, 20% faults, client and server together",
        &["Seconds", "Succeeded", "Gave up", "Heap (MiB)", "Sockets"],
    );
    for tenth in 1..=10 {
        sleep(secs(seconds) / 10).await;
        assert!(callers.try_join_next().is_none(), "a caller got a wrong body");
        println!(
            "| {} | {:?} | {:?} | {:.1} | {} |",
            seconds * tenth / 10,
            CALLS[1],
            CALLS[0],
            HEAP.current_usage_as_mb(),
            sockets()
        );
    }
    drop((callers, client));
    sleep(secs(2)).await;
    println!(
        "\nAfterwards: {:.1} MiB, and {} sockets with the listener.",
        HEAP.current_usage_as_mb(),
        sockets()
    );
}
