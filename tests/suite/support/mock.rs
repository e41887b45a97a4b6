use std::task::{Context, Poll};

use futures_util::future::BoxFuture;

use super::*;

/// What a server does with one attempt.
#[derive(Clone)]
pub struct Step {
    after: Duration,
    head: Result<Response<()>, fn() -> BoxError>,
    body: Vec<Piece>,
}

pub fn status(code: u16) -> Step {
    let head = Ok(Response::builder().status(code).body(()).unwrap());
    Step { after: Duration::ZERO, head, body: Vec::new() }
}

pub fn fail(error: fn() -> BoxError) -> Step {
    Step { head: Err(error), ..status(200) }
}

pub fn refused() -> Step {
    fail(|| io::Error::from(io::ErrorKind::ConnectionRefused).into())
}

pub fn reset() -> Step {
    fail(|| io::Error::from(io::ErrorKind::ConnectionReset).into())
}

pub fn hang() -> Step {
    status(200).after(Duration::MAX)
}

impl Step {
    pub fn after(self, after: Duration) -> Self {
        Self { after, ..self }
    }

    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        self.head.as_mut().unwrap().headers_mut().append(name, value.parse().unwrap());
        self
    }

    pub fn body(self, pieces: impl Into<Vec<Piece>>) -> Self {
        Self { body: pieces.into(), ..self }
    }

    pub async fn run(self) -> Result<Response<Body>, BoxError> {
        if !self.after.is_zero() {
            sleep(self.after).await;
        }
        let body = if self.body.is_empty() { Body::empty() } else { streamed(self.body) };
        Ok(self.head.map_err(|error| error())?.map(|()| body))
    }
}

pub struct Seen {
    pub at: Duration,
    pub head: http::request::Parts,
    pub body: Read,
    /// How many earlier attempts were still running.
    pub overlap: usize,
}

/// A service that reads each request, then takes the next step of a script. The last step repeats.
#[derive(Clone)]
pub struct Mock {
    script: Arc<[Step]>,
    started: Instant,
    running: Arc<Gauge>,
    pub seen: Log<Seen>,
}

pub fn mock(script: impl IntoIterator<Item = Step>) -> Mock {
    Mock {
        script: script.into_iter().collect(),
        started: Instant::now(),
        running: Arc::default(),
        seen: Log::new(),
    }
}

impl Mock {
    pub fn sent(&self) -> usize {
        self.seen.len()
    }

    /// When each attempt was sent, in milliseconds.
    pub fn times(&self) -> Vec<u128> {
        self.seen.map(|seen| seen.at.as_millis())
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn running(&self) -> usize {
        self.running.alive()
    }

    /// Each attempt's values of one header, joined.
    pub fn headers(&self, name: &str) -> Vec<String> {
        self.seen.map(|seen| {
            let values =
                seen.head.headers.get_all(name).iter().map(|value| value.to_str().unwrap());
            values.collect::<Vec<_>>().join(",")
        })
    }

    /// Sends one request through `layer`.
    pub async fn via<B>(
        &self,
        layer: RetryLayer<impl Policy>,
        request: Request<B>,
    ) -> Result<Response<Body>, RetryError>
    where
        B: Replayable<Data = Bytes> + Unpin + Send,
    {
        layer.layer(self.clone()).oneshot(request).await
    }
}

impl<B: http_body::Body<Data = Bytes> + Unpin + Send + 'static> tower::Service<Request<B>>
    for Mock
{
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response<Body>, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (this, at, overlap, running) =
            (self.clone(), self.elapsed(), self.running(), self.running.hold());
        Box::pin(async move {
            let _running = running;
            let (head, body) = request.into_parts();
            let body = Read::all(body).await;
            let whole = body.clean_end;
            let n = this.seen.push(Seen { at, head, body, overlap });
            if !whole {
                return Err("the request body broke".into());
            }
            this.script[n.min(this.script.len() - 1)].clone().run().await
        })
    }
}
