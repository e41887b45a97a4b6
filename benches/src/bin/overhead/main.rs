//! The time that each library adds to a call, in one run: `overhead [PART_OF_A_ROWS_NAME]`.

mod harness;
mod wide;

use std::{future::Ready, io, time::Duration};

use backon::{ExponentialBuilder, Retryable};
use benches::{ms, secs, table};
use bytes::Bytes;
use harness::{Contender, added, calls, pending_once, service, two_threads};
use http::{HeaderName, HeaderValue, Request, Response};
use http_body_util::{Empty, Full};
use seatbelt::RecoveryInfo;
use tokio::time::timeout;
use tower::{BoxError, Layer, Service, ServiceBuilder, service_fn, timeout::Timeout};
use tower_http_retry::RetryLayer;

const ATTEMPT: Duration = secs(10);
const DEADLINE: Duration = secs(120);

type Req = Request<Full<Bytes>>;
type Res = Response<Empty<Bytes>>;

const HEADERS: [(&str, &str); 16] = [
    ("accept", "application/json"),
    ("user-agent", "inventory-service/4.12.0"),
    ("authorization", "Bearer 3f9a1c0e7b5d42a8b6c1d9e0f2a47c58"),
    ("x-request-id", "0b7e3c1a-52f4-4d8e-9a61-7c2f0e9d4b13"),
    ("content-type", "application/json; charset=utf-8"),
    ("accept-encoding", "gzip, br"),
    ("traceparent", "00-7d1b4a9c03e65f28a1c4d7e90b3f6a52-91c3e5a7f0d2b648-01"),
    ("x-tenant", "eu-west-customers"),
    ("accept-language", "en-GB,en;q=0.8"),
    ("cache-control", "no-cache"),
    ("cookie", "session=8c1f5e2a9d7b4063; theme=dark"),
    ("x-forwarded-for", "203.0.113.24"),
    ("x-forwarded-proto", "https"),
    ("referer", "https://shop.example.com/cart"),
    ("if-none-match", "\"5d41402abc4b2a76\""),
    ("x-api-version", "2026-10-01"),
];

/// A request from the builder, so that its URI and headers are fresh on the heap.
fn fresh(headers: usize) -> Req {
    let head = Request::get("http://api.example.com/v1/items?page=2");
    let head =
        HEADERS[..headers].iter().fold(head, |head, (name, value)| head.header(*name, *value));
    head.body(Full::default()).unwrap()
}

fn constant(headers: usize) -> Req {
    let mut request = Req::default();
    *request.uri_mut() = http::Uri::from_static("http://api.example.com/v1/items?page=2");
    for (name, value) in &HEADERS[..headers] {
        request
            .headers_mut()
            .insert(HeaderName::from_static(name), HeaderValue::from_static(value));
    }
    request
}

fn large(bytes: usize) -> Req {
    let mut request = fresh(3);
    request.headers_mut().insert("cookie", "x".repeat(bytes).parse().unwrap());
    request
}

fn extended() -> Req {
    let mut request = fresh(4);
    request.extensions_mut().insert(7u64);
    request.extensions_mut().insert(std::sync::Arc::new("span"));
    request
}

/// Boxed, as hyper's client future is.
fn inner<B: Send + 'static>()
-> impl Service<Request<B>, Response = Res, Error = io::Error, Future: Send> + Clone + Send + Sync {
    service_fn(|request: Request<B>| {
        Box::pin(async {
            pending_once().await;
            drop(std::hint::black_box(request));
            Ok(Res::default())
        })
    })
}

fn transient<B>(response: &Response<B>) -> bool {
    matches!(response.status().as_u16(), 408 | 429 | 500 | 502..=599)
}

/// The least that a tower policy can do. It has no backoff, which only flatters it.
#[derive(Clone)]
struct TowerPolicy(u32);

impl<B: Clone, R, E> tower::retry::Policy<Request<B>, Response<R>, E> for TowerPolicy {
    type Future = Ready<()>;

    fn retry(
        &mut self,
        _: &mut Request<B>,
        result: &mut Result<Response<R>, E>,
    ) -> Option<Ready<()>> {
        self.0 = self.0.checked_sub(1).filter(|_| result.as_ref().map_or(true, transient))?;
        Some(std::future::ready(()))
    }

    fn clone_request(&mut self, request: &Request<B>) -> Option<Request<B>> {
        Some(request.clone())
    }
}

fn tower_stack<S>(inner: S) -> Timeout<tower::retry::Retry<TowerPolicy, Timeout<S>>> {
    ServiceBuilder::new().timeout(DEADLINE).retry(TowerPolicy(3)).timeout(ATTEMPT).service(inner)
}

type Seatbelt = seatbelt::ResilienceContext<Req, Result<Res, io::Error>>;

fn recovery(result: &Result<Res, io::Error>) -> RecoveryInfo {
    if result.as_ref().map_or(true, transient) {
        RecoveryInfo::retry()
    } else {
        RecoveryInfo::never()
    }
}

fn seatbelt_retry<S>(
    context: &Seatbelt,
    inner: S,
) -> seatbelt::retry::Retry<Req, Result<Res, io::Error>, S> {
    let retry = seatbelt::retry::Retry::layer("retry", context).max_retry_attempts(3).clone_input();
    retry.recovery_with(|result, _| recovery(result)).layer(inner)
}

fn seatbelt_timeout<S>(
    context: &Seatbelt,
    limit: Duration,
    inner: S,
) -> seatbelt::timeout::Timeout<Req, Result<Res, io::Error>, S> {
    let layer = seatbelt::timeout::Timeout::layer("timeout", context).timeout(limit);
    layer.timeout_error(|_| io::Error::from(io::ErrorKind::TimedOut)).layer(inner)
}

fn seatbelt_stack() -> impl Service<Req, Error = io::Error> + Send {
    let context = &Seatbelt::new(tick::Clock::new_tokio());
    let attempt = seatbelt_timeout(context, ATTEMPT, inner());
    seatbelt_timeout(context, DEADLINE, seatbelt_retry(context, attempt))
}

/// The bare service, ours by `call` and by `send`, tower, backon, tower-resilience and seatbelt.
fn contenders<'a>(
    layer: &RetryLayer,
    input: impl Fn() -> Req + Copy + Send + 'a,
) -> [Vec<Contender<'a>>; 2] {
    let ours = layer.layer(inner());
    let resilience = tower_resilience_retry::RetryLayer::<Req, Res, BoxError>::builder()
        .max_attempts(4)
        .exponential_backoff(ms(300))
        .retry_on_response(transient)
        .build();
    let resilience = Timeout::new(resilience.layer(Timeout::new(inner(), ATTEMPT)), DEADLINE);
    [(); 2].map(|()| {
        let sender = ours.clone();
        let backon = |request: Req, _: &mut std::task::Context<'_>| {
            let attempt = move || {
                let response = timeout(ATTEMPT, inner().call(request.clone()));
                async {
                    Some(response.await??)
                        .filter(|response| !transient(response))
                        .ok_or(BoxError::from(std::fmt::Error))
                }
            };
            timeout(DEADLINE, attempt.retry(ExponentialBuilder::default().with_jitter()))
        };
        vec![
            service(input, inner()),
            service(input, ours.clone()),
            calls(input, move |request, _| sender.send(request)),
            service(input, tower_stack(inner())),
            calls(input, backon),
            service(input, resilience.clone()),
            service(input, seatbelt_stack()),
        ]
    })
}

fn row(name: &str, contenders: Vec<Contender<'_>>) {
    let Some(times) = added(name, contenders) else { return };
    let best = times[2..].iter().copied().fold(f64::MAX, f64::min);
    let cells: Vec<_> = times.iter().map(|time| format!("{time:.0}")).collect();
    println!(
        "| {name} | {} | {:.2} | {:.2} |",
        cells.join(" | "),
        best / times[0],
        best / times[1]
    );
}

fn main() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    // With an earlier timer pending, as in a busy program, a new timer need not wake the driver.
    runtime.spawn(async { tokio::time::sleep(ms(50)).await });
    runtime.block_on(async { tokio::time::sleep(ms(2)).await });
    let _context = runtime.enter();

    let columns = [
        "Request",
        "`call`",
        "`send`",
        "tower",
        "backon",
        "tower-resilience",
        "seatbelt",
        "Best peer / `call`",
        "Best peer / `send`",
    ];
    table("Nanoseconds added to a first-try success", &columns);
    let layer = RetryLayer::default();
    let single = |name: &str, layer: &RetryLayer, input: &(dyn Fn() -> Req + Sync)| {
        let [contenders, _] = contenders(layer, input);
        row(name, contenders);
    };
    for headers in [0, 4, 8, 16] {
        single(&format!("{headers} headers"), &layer, &|| fresh(headers));
    }
    for headers in [0, 4, 16] {
        single(&format!("{headers} headers, all static"), &layer, &|| constant(headers));
    }
    for bytes in [900, 3500, 65_536] {
        single(&format!("A header of {bytes} bytes"), &layer, &|| large(bytes));
    }
    single("4 headers, 2 extensions", &layer, &extended);
    let [a, b] = contenders(&layer, || fresh(4));
    row("4 headers, two threads", a.into_iter().zip(b).map(two_threads).collect());

    // A call that waits for ever in its second attempt keeps its host in the budget's table.
    let failing = layer
        .clone()
        .base_delay(Duration::ZERO)
        .layer(wide::fails_first(std::future::pending::<()>));
    let mut held = Box::pin(
        failing.send(Request::get("http://down.example.com/").body(Full::default()).unwrap()),
    );
    (0..5).for_each(|_| {
        _ = held.as_mut().poll(&mut std::task::Context::from_waker(std::task::Waker::noop()))
    });
    assert!(format!("{layer:?}").contains("failing_hosts: 1"));
    single("4 headers, another host failing", &layer, &|| fresh(4));

    wide::run();
}
