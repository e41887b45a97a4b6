//! Every other interface, beside the nearest peer.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::body::Body;
use backon::{ExponentialBuilder, Retryable};
use benches::{AlwaysHedge, ms, table};
use bytes::Bytes;
use futures_util::stream;
use http::{Extensions, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use reqwest_middleware::{ClientBuilder, Middleware, Next};
use reqwest_retry::{RetryTransientMiddleware, policies::ExponentialBackoff};
use tokio::time::timeout;
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_http_retry::{BufferResponseLayer, Endpoints, HedgeLayer, ResumeLayer, RetryLayer};

use crate::{harness::*, *};

fn compare(name: &str, peer: &str, contenders: [Contender<'_>; 3]) {
    let Some(times) = added(name, contenders.into()) else { return };
    println!(
        "| {name} | {:.0} | {peer} | {:.0} | {:.2} |",
        times[0],
        times[1],
        times[1] / times[0]
    );
}

fn alone(name: &str, contenders: Vec<Contender<'_>>) {
    if let Some(times) = added(name, contenders) {
        println!("| {name} | {:.0} | none | | |", times[0]);
    }
}

pub fn run() {
    table(
        "Nanoseconds added through the other interfaces",
        &["Interface", "Ours", "Peer", "Peer's", "Peer / ours"],
    );
    axum_bodies();
    reqwest();
    grpc();
    operation();
    hedge();
    responses();
    hosts();
    let retrying = RetryLayer::default().base_delay(Duration::ZERO);
    for headers in [4, 16] {
        let (input, flaky) = (move || fresh(headers), || fails_first(pending_once));
        let contenders = [
            service(input, flaky()),
            service(input, retrying.layer(flaky())),
            service(input, tower_stack(flaky())),
        ];
        compare(&format!("One retry, {headers} headers"), "tower", contenders);
    }
}

/// The features that keep state for a healthy host.
fn hosts() {
    let context = &Seatbelt::new(tick::Clock::new_tokio());
    let breaker = || {
        seatbelt::breaker::Breaker::layer("breaker", context)
            .recovery_with(|result, _| recovery(result))
            .rejected_input_error(|_, _| io::Error::other("open"))
    };
    let ours = RetryLayer::default().throttle().circuit_breaker().layer(inner());
    let input = || fresh(4);
    let timed = breaker().layer(seatbelt_timeout(context, ATTEMPT, inner()));
    let timed = seatbelt_timeout(context, DEADLINE, seatbelt_retry(context, timed));
    let untimed = seatbelt_retry(context, breaker().layer(inner()));
    let peers: [(_, &dyn Fn() -> _); 2] = [
        ("seatbelt retry + breaker + timeouts", &|| service(input, timed.clone())),
        ("seatbelt retry + breaker, no timeouts", &|| service(input, untimed.clone())),
    ];
    for (name, peer) in peers {
        let all = || [service(input, inner()), service(input, ours.clone()), peer()];
        compare("Throttle and breaker", name, all());
        let mut pairs = all().into_iter().zip(all()).map(two_threads);
        compare("The same, on two threads", name, [(); 3].map(|()| pairs.next().unwrap()));
    }

    metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder().unwrap();
    let members = Endpoints::balanced([
        "http://api.example.com",
        "http://b.example.com",
        "http://c.example.com",
    ]);
    for (name, layer) in [
        ("Breaker alone", RetryLayer::default().circuit_breaker()),
        ("Three endpoints", RetryLayer::default().endpoints(members.unwrap())),
        ("Metrics, into Prometheus", RetryLayer::default().record_metrics()),
    ] {
        alone(name, vec![service(input, inner()), service(input, layer.layer(inner()))]);
    }
}

/// Answers 503 and 200 in turn. The 200 waits for `wait`.
pub fn fails_first<F: Future + Send + 'static>(
    wait: fn() -> F,
) -> impl Service<Req, Response = Res, Error = io::Error> + Clone + Send {
    let fail = Arc::new(AtomicBool::new(true));
    service_fn(move |request| {
        let fail = fail.fetch_not(Relaxed);
        Box::pin(async move {
            let mut response = Res::default();
            if fail {
                pending_once().await;
                *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
            } else {
                wait().await;
            }
            drop(request);
            Ok(response)
        })
    })
}

/// A body of `frames` frames of `len` bytes. A single frame is a body in memory.
fn body(frames: usize, len: usize) -> Body {
    static BYTES: [u8; 1 << 20] = [7; 1 << 20];
    let frame = Bytes::from_static(&BYTES[..len]);
    match frames {
        1 => Body::from(frame),
        _ => Body::from_stream(stream::iter(
            std::iter::repeat_n(frame, frames).map(Ok::<_, io::Error>),
        )),
    }
}

async fn discard(body: impl http_body::Body) {
    let mut body = std::pin::pin!(body);
    while let Some(Ok(frame)) = body.frame().await {
        drop(std::hint::black_box(frame));
    }
}

fn reader<B>()
-> impl Service<Request<B>, Response = Res, Error = io::Error, Future: Send> + Clone + Send
where
    B: http_body::Body<Data: Send, Error: Send> + Send + 'static,
{
    service_fn(|request: Request<B>| {
        Box::pin(async {
            pending_once().await;
            discard(request.into_body()).await;
            Ok(Res::default())
        })
    })
}

/// tower can retry only a body that it can clone, so its users collect the body first.
async fn collected<B: http_body::Body<Data = Bytes, Error: Into<BoxError>>, S>(
    request: Request<B>,
    stack: S,
) -> Result<Res, BoxError>
where
    S: Service<Request<Bytes>, Response = Res, Error: Into<BoxError>>,
{
    let (head, body) = request.into_parts();
    let bytes = body.collect().await.map_err(Into::into)?.to_bytes();
    stack.oneshot(Request::from_parts(head, bytes)).await.map_err(Into::into)
}

fn axum_bodies() {
    for (name, frames, len) in [
        ("empty", 1, 0),
        ("1 KiB", 1, 1024),
        ("1 MiB", 1, 1 << 20),
        ("16 x 1 KiB", 16, 1024),
        ("16 x 64 KiB", 16, 65_536),
        ("1000 x 16 B", 1000, 16),
    ] {
        let input = move || fresh(4).map(|_| body(frames, len));
        let stack =
            tower_stack(reader().map_request(|request: Request<Bytes>| request.map(Body::from)));
        let peer = calls(input, move |request, _| collected(request, stack.clone()));
        compare(
            &format!("axum body, {name}"),
            "collect + tower",
            [service(input, reader()), service(input, RetryLayer::default().layer(reader())), peer],
        );
    }
}

fn grpc() {
    use tonic::body::Body as Grpc;
    for (name, len) in [("100 B", 100), ("1 MiB", 1 << 20)] {
        let input = move || fresh(4).map(|_| Grpc::new(body(1, len)));
        // The preset has no timeouts, so neither has the peer.
        let inner = reader().map_request(|request: Request<Bytes>| {
            request.map(|bytes| Grpc::new(Full::new(bytes)))
        });
        let stack = tower::retry::Retry::new(TowerPolicy(3), inner);
        let peer = calls(input, move |request, _| collected(request, stack.clone()));
        compare(
            &format!("tonic, {name}"),
            "collect + tower",
            [service(input, reader()), service(input, RetryLayer::grpc().layer(reader())), peer],
        );
    }
}

/// Stands for the network, below the middleware.
struct Answer;

#[async_trait::async_trait]
impl Middleware for Answer {
    async fn handle(
        &self,
        request: reqwest::Request,
        _: &mut Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        pending_once().await;
        // reqwest reads the timeout that it was given, and starts a timer for it.
        match request.timeout() {
            Some(&limit) => drop(timeout(limit, pending_once()).await),
            None => pending_once().await,
        }
        Ok(Response::new("").into())
    }
}

/// The least that any middleware must do to read a request's own extensions.
fn there_and_back(request: reqwest::Request) -> reqwest::Request {
    let url = request.url().clone();
    let (head, _) = Request::<reqwest::Body>::try_from(request).unwrap().into_parts();
    let mut request = reqwest::Request::new(head.method, url);
    *request.headers_mut() = head.headers;
    request
}

fn reqwest() {
    let builder = || ClientBuilder::new(reqwest::Client::new());
    let peer = || {
        builder().with(RetryTransientMiddleware::new_with_policy(
            ExponentialBackoff::builder().build_with_max_retries(3),
        ))
    };
    let (bare, ours, peer) = (
        builder().with(Answer).build(),
        builder().with(RetryLayer::default()).with(Answer).build(),
        peer().with(Answer).build(),
    );
    for headers in [0, 4, 16] {
        let input = move || {
            let mut request = reqwest::Request::new(
                http::Method::GET,
                "http://api.example.com/v1/items?page=2".parse().unwrap(),
            );
            *request.headers_mut() = fresh(headers).into_parts().0.headers;
            request
        };
        let run = |client| {
            calls(input, move |request, _| {
                reqwest_middleware::ClientWithMiddleware::execute(client, request)
            })
        };
        let timed = calls(input, |mut request, _| {
            *request.timeout_mut() = Some(ATTEMPT);
            timeout(DEADLINE, peer.execute(request))
        });
        compare(
            &format!("reqwest, {headers} headers"),
            "reqwest-retry + timeouts",
            [run(&bare), run(&ours), timed],
        );
        compare(
            &format!("reqwest, {headers} headers"),
            "reqwest-retry, no timeouts",
            [run(&bare), run(&ours), run(&peer)],
        );
        let converted = calls(input, |request, _| bare.execute(there_and_back(request)));
        alone(&format!("reqwest, {headers} headers: only converted"), vec![run(&bare), converted]);
    }
}

fn operation() {
    let operation = async || {
        pending_once().await;
        Ok::<_, io::Error>(7u64)
    };
    // This turns the timeouts on, as the peer has them.
    let retrier = RetryLayer::default().retrier().retry_timeouts();
    let backon = calls(
        || (),
        |(), _| {
            let attempt = move || async move { timeout(ATTEMPT, operation()).await? };
            timeout(
                DEADLINE,
                attempt.retry(ExponentialBuilder::default().with_jitter()).when(|_| true),
            )
        },
    );
    compare(
        "Operation",
        "backon + timeouts",
        [
            calls(|| (), |(), _| operation()),
            calls(|| (), |(), _| retrier.run(operation, |_| true)),
            backon,
        ],
    );
}

fn hedge() {
    for headers in [0, 4, 16] {
        let input = move || fresh(headers);
        let peer = tower::hedge::Hedge::new(inner(), AlwaysHedge, 20, 0.95, ms(100));
        compare(
            &format!("Hedge, {headers} headers"),
            "tower::hedge",
            [
                service(input, inner()),
                service(input, HedgeLayer::default().layer(inner())),
                service(input, peer),
            ],
        );
    }
}

fn responses() {
    fn reading<'a, S, R>(service: S) -> Contender<'a>
    where
        S: Service<Req, Response = Response<R>, Error: std::fmt::Debug> + Send + 'a,
        R: http_body::Body,
    {
        let mut service = service;
        calls(
            || fresh(4),
            move |request, _| {
                let response = service.call(request);
                async {
                    discard(response.await?.into_body()).await;
                    Ok::<_, S::Error>(())
                }
            },
        )
    }
    for (name, frames, len) in [("1 KiB", 1, 1024), ("64 x 16 KiB", 64, 16_384)] {
        let server = service_fn(move |_: Req| async move {
            pending_once().await;
            let head =
                Response::builder().header("etag", "\"1\"").header("content-length", frames * len);
            head.body(body(frames, len))
        });
        let collect = server.map_err(BoxError::from).and_then(async |response: Response<Body>| {
            let (head, body) = response.into_parts();
            Ok::<_, BoxError>(Response::from_parts(
                head,
                Full::new(body.collect().await?.to_bytes()),
            ))
        });
        compare(
            &format!("Buffer, {name}"),
            "`collect`",
            [
                reading(server),
                reading(BufferResponseLayer::default().layer(server)),
                reading(collect),
            ],
        );
        alone(
            &format!("Resume, {name}"),
            vec![reading(server), reading(ResumeLayer::default().layer(server))],
        );
    }
}
