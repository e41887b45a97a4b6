//! Scripted services, bodies and servers, with the names that every test needs.

mod body;
mod mock;
mod net;
mod pipes;

pub use std::{
    error::Error,
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

pub use axum::body::Body;
pub use bytes::Bytes;
pub use http::{HeaderMap, Method, Request, Response, StatusCode};
pub use http_body::{Body as _, Frame};
pub use http_body_util::{BodyExt, Full};
pub use rand::{RngExt, SeedableRng, rngs::SmallRng};
pub use tokio::time::{Instant, sleep};
pub use tower::{BoxError, Layer, ServiceBuilder, ServiceExt, service_fn};
pub use tower_http_retry::*;

pub use self::{body::*, mock::*, net::*, pipes::*};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// The default layer with waits of exactly 300, 600 and 1200 ms.
pub fn steady() -> RetryLayer {
    RetryLayer::default().jitter(Jitter::None)
}

/// The default layer with short waits, for the real clock.
pub fn quick() -> RetryLayer {
    steady().base_delay(ms(10))
}

pub fn get() -> Request<Body> {
    request(Method::GET, "http://a.test/", Body::empty())
}

pub fn post() -> Request<Body> {
    request(Method::POST, "http://a.test/", Body::from("order"))
}

pub fn put<B>(body: B) -> Request<B> {
    request(Method::PUT, "http://a.test/", body)
}

pub fn query<B>(body: B) -> Request<B> {
    request(Method::QUERY, "http://a.test/", body)
}

pub fn request<B>(method: Method, uri: &str, body: B) -> Request<B> {
    Request::builder().method(method).uri(uri).body(body).unwrap()
}

pub fn with<B>(
    mut request: Request<B>,
    extension: impl Clone + Send + Sync + 'static,
) -> Request<B> {
    request.extensions_mut().insert(extension);
    request
}

pub fn with_header<B>(mut request: Request<B>, name: &'static str, value: &str) -> Request<B> {
    request.headers_mut().append(name, value.parse().unwrap());
    request
}

pub fn stats<B>(response: &Response<B>) -> &RetryStats {
    response.extensions().get().expect("the response has stats")
}

pub async fn text(body: impl http_body::Body<Error: std::fmt::Debug>) -> String {
    String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap()
}

/// The messages of an error and all of its sources.
pub fn chain(error: &(dyn Error + 'static)) -> String {
    let links = std::iter::successors(Some(error), |&error| error.source());
    links.map(ToString::to_string).collect::<Vec<_>>().join(" > ")
}

/// Bytes in which a misplaced run shows.
pub fn pattern(len: usize) -> Bytes {
    static PATTERN: std::sync::LazyLock<Bytes> = std::sync::LazyLock::new(|| {
        let period: Vec<u8> = (0..251 * 256).map(|n| (n % 251) as u8 ^ (n / 251) as u8).collect();
        period.repeat(300).into()
    });
    PATTERN.slice(..len)
}

pub fn pick<T: Clone>(rng: &mut SmallRng, options: &[T]) -> T {
    options[rng.random_range(0..options.len())].clone()
}

/// How many cases a property test runs: `CASES` from the environment, or `default`.
pub fn cases(default: u64) -> std::ops::Range<u64> {
    0..std::env::var("CASES").map_or(default, |cases| cases.parse().expect("CASES is a number"))
}

/// A list that hooks and servers append to.
pub struct Log<T>(Arc<Mutex<Vec<T>>>);

impl<T> Log<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    /// Appends, and gives the new entry's index.
    pub fn push(&self, entry: T) -> usize {
        let mut entries = self.0.lock().unwrap();
        entries.push(entry);
        entries.len() - 1
    }

    pub fn len(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    pub fn take(&self) -> Vec<T> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    pub fn map<U>(&self, f: impl Fn(&T) -> U) -> Vec<U> {
        self.0.lock().unwrap().iter().map(f).collect()
    }
}

impl<T> Clone for Log<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// Counts things that are alive.
#[derive(Clone, Default)]
pub struct Gauge(Arc<()>);

impl Gauge {
    pub fn hold(&self) -> Arc<()> {
        self.0.clone()
    }

    /// How many holds and clones there are.
    pub fn alive(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

/// Waits, on the real clock, for something that another task does.
pub async fn eventually(what: &str, condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < secs(10), "never happened: {what}");
        sleep(ms(5)).await;
    }
}
