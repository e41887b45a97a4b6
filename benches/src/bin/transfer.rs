//! Throughput, memory and request rate beside the bare hyper client, on loopback.

use std::{
    io,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Instant,
};

use axum::{
    Router,
    body::Body,
    routing::{get, put},
};
use benches::{client, median, ms, serve, table};
use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use peak_alloc::PeakAlloc;
use tower::{BoxError, Layer, Service, ServiceExt, service_fn, util::BoxCloneService};
use tower_http_retry::{BufferResponseLayer, ResumeLayer, RetryLayer};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const GIB: usize = 1 << 30;
const FRAME: usize = 1 << 16;
static SERVED: AtomicUsize = AtomicUsize::new(0);

/// Sends a request and gives the size of its response's body.
type Client = BoxCloneService<Request<Body>, usize, BoxError>;

fn counting<S, R>(service: S) -> Client
where
    S: Service<Request<Body>, Response = Response<R>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    Client::new(
        service
            .map_err(Into::into)
            .and_then(async |response: Response<R>| count(response.into_body()).await),
    )
}

async fn count(
    mut body: impl http_body::Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
) -> Result<usize, BoxError> {
    let mut total = 0;
    while let Some(frame) = body.frame().await {
        total += frame.map_err(Into::into)?.data_ref().map_or(0, Bytes::len);
    }
    Ok(total)
}

fn frames(total: usize, frame: usize) -> impl futures_util::Stream<Item = io::Result<Bytes>> {
    static BYTES: [u8; FRAME] = [7; FRAME];
    stream::iter(
        (0..total)
            .step_by(frame)
            .map(move |at| Ok(Bytes::from_static(&BYTES[..frame.min(total - at)]))),
    )
}

/// A file of 1 GiB. With `x-cut`, each response breaks after just over an eleventh of it.
async fn file(headers: HeaderMap) -> Response<Body> {
    let start = headers
        .get("range")
        .map(|range| range.to_str().unwrap()[6..].split('-').next().unwrap().parse().unwrap());
    let rest = GIB - start.unwrap_or(0);
    let sent = if headers.contains_key("x-cut") { rest.min(GIB / 21 * 2) } else { rest };
    let cut = stream::iter((sent < rest).then(|| Err(io::Error::other("cut"))));
    let body = frames(sent, FRAME)
        .inspect(|frame| _ = SERVED.fetch_add(frame.as_ref().unwrap().len(), Relaxed))
        .chain(cut);
    let mut head = Response::builder().header("etag", "\"1\"").header("content-length", rest);
    if let Some(start) = start {
        head = head.status(206).header("content-range", format!("bytes {start}-{}/{GIB}", GIB - 1));
    }
    head.body(Body::from_stream(body)).unwrap()
}

/// An opener and a token, and then `x-bytes` of events, in frames of `x-frame`.
async fn events(headers: HeaderMap) -> Response<Body> {
    let number = |name| headers[name].to_str().unwrap().parse().unwrap();
    let start = ["event: ping\ndata: {}\n\n", "data: {\"text\":\"hello\"}\n\n"];
    let body = stream::iter(start.map(|event| Ok(event.into())))
        .chain(frames(number("x-bytes"), number("x-frame")));
    Response::builder()
        .header("content-type", "text/event-stream")
        .body(Body::from_stream(body))
        .unwrap()
}

/// Runs `job` on each client in turn. Prints the medians of its figure, and the peak heap.
async fn compare(
    name: &str,
    rounds: usize,
    clients: &[Client; 2],
    job: impl AsyncFn(Client) -> f64,
) {
    let (mut figures, mut peaks) = ([Vec::new(), Vec::new()], [0, 0]);
    for n in (0..rounds).flat_map(|round| [round % 2, 1 - round % 2]) {
        HEAP.reset_peak_usage();
        let before = HEAP.current_usage();
        figures[n].push(job(clients[n].clone()).await);
        peaks[n] = peaks[n].max(HEAP.peak_usage().saturating_sub(before) / 1024);
    }
    let ratio =
        median(figures[0].iter().zip(&figures[1]).map(|(bare, ours)| ours / bare).collect());
    let [bare, ours] = figures.map(median);
    println!(
        "| {name} | {bare:.1} | {ours:.1} | {:.1}% | {} | {} |",
        100.0 * ratio,
        peaks[0],
        peaks[1]
    );
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let sink = put(async |body: Body| vec![0; count(body).await.unwrap() / GIB]);
    let url = &serve(
        Router::new()
            .route("/", get(async || "hello"))
            .route("/events", get(events))
            .route("/file", get(file).merge(sink)),
    );
    let file = &format!("{url}file");
    // One pool for both, so that they use the very same connections.
    let hyper = client();
    let retrying = [counting(hyper.clone()), counting(RetryLayer::default().layer(hyper.clone()))];
    let hold = BufferResponseLayer::until_first_event();
    let holding =
        [counting(hyper.clone()), counting(RetryLayer::default().layer(hold.layer(hyper.clone())))];
    let resuming = [
        counting(hyper.clone()),
        counting(ResumeLayer::default().layer(RetryLayer::default().layer(hyper))),
    ];
    table(
        "Beside the bare client",
        &["Job", "Bare", "Ours", "Ours / bare", "Peak heap, bare (KiB)", "Ours (KiB)"],
    );

    for (name, rounds, bytes, frame) in [
        ("A stream of one token, µs", 2001, 0, 1),
        ("A stream of 200,000 events of 200 bytes, µs", 41, 40_000_000, 200),
        ("A stream of 256 MiB, µs", 41, GIB / 4, FRAME),
    ] {
        compare(name, rounds, &holding, async |client| {
            let request = Request::get(format!("{url}events"))
                .header("x-bytes", bytes)
                .header("x-frame", frame);
            let started = Instant::now();
            assert!(client.oneshot(request.body(Body::empty()).unwrap()).await.unwrap() > bytes);
            started.elapsed().as_secs_f64() * 1e6
        })
        .await;
    }

    let mib_per_second = async |client: Client, request, expected| {
        let started = Instant::now();
        assert_eq!(client.oneshot(request).await.unwrap(), expected);
        1024.0 / started.elapsed().as_secs_f64()
    };
    let upload = || Request::put(file).body(Body::from_stream(frames(GIB, FRAME))).unwrap();
    compare("1 GiB upload, MiB/s", 41, &retrying, async |client| {
        mib_per_second(client, upload(), 1).await
    })
    .await;
    let download = || Request::get(file).body(Body::empty()).unwrap();
    compare("1 GiB download, MiB/s", 41, &resuming, async |client| {
        mib_per_second(client, download(), GIB).await
    })
    .await;

    let reqwest = reqwest::Client::builder().no_proxy().build().unwrap();
    let middleware = reqwest_middleware::ClientBuilder::new(reqwest.clone());
    let middleware = middleware.with_init(ResumeLayer::default()).with(RetryLayer::default());
    let over_reqwest = [reqwest.into(), middleware.build()].map(
        |client: reqwest_middleware::ClientWithMiddleware| {
            Client::new(service_fn(move |request: Request<Body>| {
                let response = client.get(request.uri().to_string()).send();
                async { count(reqwest::Body::from(response.await?)).await }
            }))
        },
    );
    compare("1 GiB download over reqwest, MiB/s", 41, &over_reqwest, async |client| {
        mib_per_second(client, download(), GIB).await
    })
    .await;

    compare("Upload's first frame taken after, µs", 1001, &retrying, async |client| {
        let (taken, wait) = tokio::sync::oneshot::channel();
        let first = stream::once(async {
            taken.send(Instant::now()).unwrap();
            tokio::time::sleep(ms(1)).await;
            Ok(Bytes::new())
        });
        let request =
            Request::put(file).body(Body::from_stream(first.chain(frames(FRAME, FRAME)))).unwrap();
        let started = Instant::now();
        client.oneshot(request).await.unwrap();
        (wait.await.unwrap() - started).as_secs_f64() * 1e6
    })
    .await;

    for callers in [1, 64] {
        compare(
            &format!("Requests a second, {callers} at a time"),
            201,
            &retrying,
            async |client| {
                let (each, started) = (2048 / callers, Instant::now());
                let caller = |mut client: Client, url: String| async move {
                    for _ in 0..each {
                        let request = Request::get(&url)
                            .header("accept", "*/*")
                            .header("x-id", 7)
                            .body(Body::empty());
                        client.ready().await.unwrap().call(request.unwrap()).await.unwrap();
                    }
                };
                join_all((0..callers).map(|_| tokio::spawn(caller(client.clone(), url.clone()))))
                    .await;
                2048.0 / started.elapsed().as_secs_f64()
            },
        )
        .await;
    }

    let cuts = &*Box::leak(Box::new(AtomicUsize::new(0)));
    let resume = ResumeLayer::default().on_resume(|_, _| _ = cuts.fetch_add(1, Relaxed));
    let mut request = download();
    request.headers_mut().insert("x-cut", 1.into());
    SERVED.store(0, Relaxed);
    assert_eq!(counting(resume.layer(client())).oneshot(request).await.unwrap(), GIB);
    println!(
        "\nWith {cuts:?} cuts, the server sent {:.4} times the file.",
        SERVED.load(Relaxed) as f64 / GIB as f64
    );

    let reader = service_fn(async |request: Request<Body>| {
        count(request.into_body()).await.map(|_| Response::new(Body::empty()))
    });
    let recording = RetryLayer::default().layer(reader);
    for total in [100_000, 1_000_000, 10_000_000] {
        let mut times = Vec::new();
        for _ in 0..5 {
            let started = Instant::now();
            recording
                .send(Request::put("/").body(Body::from_stream(frames(total, 1))).unwrap())
                .await
                .unwrap();
            times.push(started.elapsed().as_nanos() as f64 / total as f64);
        }
        println!("A body of {total} one-byte frames takes {:.0} ns a frame.", median(times));
    }
}
