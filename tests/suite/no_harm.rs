//! Whatever the bare client finishes, each documented stack finishes with the same bytes.

use futures_util::future::join_all;
use hyper::body::Incoming;
use tower::util::BoxCloneSyncService;
use tower_http::follow_redirect::FollowRedirectLayer;

use crate::support::*;

type Stack<B> = BoxCloneSyncService<Request<B>, Response<Body>, BoxError>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Queue {
    None,
    Streams,
    Permits,
    RateLimit,
}

#[derive(Clone, Debug)]
struct Case {
    version: Http,
    method: Method,
    len: usize,
    frame: usize,
    bytes_per_second: u64,
    thinking: Duration,
    calls: usize,
    queue: Queue,
    source_pause: Duration,
    response_pause: Duration,
    /// When the consumer stops polling, and for how long.
    away: (Duration, Duration),
}

impl Case {
    /// No silence lasts 2 minutes, or 10 for a POST, and no link is slower than 32 KiB a second.
    fn new(rng: &mut SmallRng) -> Self {
        let method = pick(rng, &[Method::GET, Method::PUT, Method::POST]);
        let queue = pick(
            rng,
            &[Queue::None, Queue::None, Queue::Streams, Queue::Permits, Queue::RateLimit],
        );
        let (calls, len, thinking) = match queue {
            Queue::None => {
                let longest = if method == Method::POST { 590 } else { 115 };
                (
                    1,
                    pick(rng, &[0, 100, 300_000, 3_000_000]),
                    secs(pick(rng, &[0, 0, 9, 35, longest])),
                )
            }
            _ => (pick(rng, &[8, 40]), pick(rng, &[0, 100]), secs(pick(rng, &[0, 1, 4]))),
        };
        let away = (ms(pick(rng, &[0, 1, 3000])), secs(pick(rng, &[0, 0, 11, 700])));
        Self {
            version: if queue == Queue::Streams { Http::Two } else { pick(rng, &BOTH) },
            len: if method == Method::GET { 0 } else { len },
            method,
            frame: pick(rng, &[10_000, 1 << 20]),
            bytes_per_second: pick(rng, &[40_000, 1_000_000, u64::MAX]),
            thinking,
            calls,
            queue,
            source_pause: secs(if calls == 1 { pick(rng, &[0, 0, 15, 110]) } else { 0 }),
            response_pause: secs(if calls == 1 { pick(rng, &[0, 0, 45, 110]) } else { 0 }),
            // A call that nobody polls keeps its place in a queue below, and holds up the others.
            away: if calls == 1 { away } else { Default::default() },
        }
    }

    fn streamed(&self) -> Body {
        let all = pattern(self.len);
        let frames = (0..self.len)
            .step_by(self.frame)
            .map(|at| data(all.slice(at..self.len.min(at + self.frame))));
        let mut pieces: Vec<_> = frames.collect();
        pieces.insert(pieces.len() / 2, Piece::Pause(self.source_pause));
        if self.len == 0 { Body::empty() } else { streamed(pieces) }
    }

    /// Gives each call's answer, and how many requests reached the server.
    async fn run<B>(
        &self,
        body: impl Fn() -> B,
        layers: impl FnOnce(Stack<B>) -> Stack<B>,
    ) -> (Vec<Result<Bytes, String>>, usize)
    where
        B: http_body::Body<Data: Send, Error: Into<BoxError>> + Unpin + Send + 'static,
    {
        let (case, requests) = (self.clone(), Arc::new(AtomicUsize::new(0)));
        let counted = requests.clone();
        let server = service_fn(move |request: Request<Incoming>| {
            counted.fetch_add(1, SeqCst);
            let Case { thinking, response_pause, len, .. } = case;
            async move {
                let (head, body) = request.into_parts();
                let whole = body.collect().await?.to_bytes() == pattern(len);
                let answer = [
                    data(head.uri.path().to_owned()),
                    Piece::Pause(response_pause),
                    data(whole.to_string()),
                ];
                status(200).header("etag", "\"1\"").body(answer).after(thinking).run().await
            }
        });
        let max_streams = if self.queue == Queue::Streams { 2 } else { 100 };
        let network = Network {
            bytes_per_second: self.bytes_per_second,
            max_streams,
            ..Network::new(self.version)
        };
        let client = boxed(network.client(server));
        let stack = layers(match self.queue {
            Queue::None | Queue::Streams => client,
            Queue::Permits => boxed(ServiceBuilder::new().concurrency_limit(1).service(client)),
            Queue::RateLimit => {
                boxed(ServiceBuilder::new().buffer(100).rate_limit(1, secs(2)).service(client))
            }
        });
        let calls = (0..self.calls).map(async |n| {
            let request = request(self.method.clone(), &format!("http://a.test/{n}"), body());
            let mut call = Box::pin(async {
                let response = stack.clone().oneshot(request).await?;
                Ok::<_, BoxError>(response.into_body().collect().await?.to_bytes())
            });
            if let Ok(early) = tokio::time::timeout(self.away.0, &mut call).await {
                return early.map_err(|error| error.to_string());
            }
            sleep(self.away.1).await;
            call.await.map_err(|error| error.to_string())
        });
        (join_all(calls).await, requests.load(SeqCst))
    }

    async fn check<B>(&self, seed: u64, body: impl Fn() -> B)
    where
        B: Replayable<Data: Send, Error: Into<BoxError>> + Default + Unpin + Send,
    {
        let (bare, _) = self.run(&body, |client| client).await;
        assert!(
            bare.iter().all(|answer| answer.as_ref().is_ok_and(|bytes| bytes.ends_with(b"true"))),
            "{bare:?}"
        );
        let retry = RetryLayer::default().jitter_seed(seed);
        let (ours, requests) = self
            .run(&body, |client| match seed % 3 {
                0 => boxed(retry.layer(client)),
                1 => boxed(retry.layer(
                    HedgeLayer::default().layer(BufferResponseLayer::default().layer(client)),
                )),
                _ => boxed(
                    ResumeLayer::default()
                        .layer(FollowRedirectLayer::new().layer(retry.layer(client))),
                ),
            })
            .await;
        assert_eq!(ours, bare, "seed {seed}: {self:?}");
        let kept_moving =
            self.queue == Queue::None && self.thinking < secs(10) && self.response_pause.is_zero();
        if self.method == Method::POST || kept_moving {
            assert_eq!(requests, self.calls, "seed {seed}: {self:?}");
        }
    }
}

fn boxed<S, B, R>(service: S) -> Stack<B>
where
    S: tower::Service<Request<B>, Response = Response<R>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
    B: 'static,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    Stack::new(
        service.map_response(|response: Response<R>| response.map(Body::new)).map_err(Into::into),
    )
}

#[tokio::test(start_paused = true)]
async fn every_stack_finishes_what_the_bare_client_does() {
    for seed in cases(300) {
        let case = Case::new(&mut SmallRng::seed_from_u64(seed));
        match seed / 3 % 3 {
            0 => case.check(seed, || Full::new(pattern(case.len))).await,
            1 => case.check(seed, || Body::from(pattern(case.len))).await,
            _ => case.check(seed, || case.streamed()).await,
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_large_body_in_memory_is_uploaded_once_over_a_slow_link() {
    for version in BOTH {
        let (server, network) =
            (mock([status(200)]), Network { bytes_per_second: 1_000_000, ..Network::new(version) });
        let client = RetryLayer::default().layer(network.client(server.clone()));
        client.send(put(Full::<Bytes>::from(vec![7; 50_000_000]))).await.unwrap();
        assert_eq!(server.seen.map(|seen| seen.body.bytes.len()), [50_000_000]);
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_queue_for_an_http2_stream_all_succeed() {
    let (server, network) = (
        mock([status(200).after(secs(1))]),
        Network { max_streams: 100, ..Network::new(Http::Two) },
    );
    let client = RetryLayer::default().layer(network.client(server.clone()));
    let calls: tokio::task::JoinSet<_> = (0..2000).map(|_| client.send(get())).collect();
    assert!(calls.join_all().await.iter().all(Result::is_ok));
    assert!(server.sent() < 2200, "{}", server.sent());
}

#[tokio::test(start_paused = true)]
async fn a_silent_http2_connection_is_left() {
    let (server, network) = (mock([status(503), status(200)]), Network::new(Http::Two));
    let client = steady().layer(network.client(server.clone()));
    client.send(get()).await.unwrap();
    assert_eq!(network.dialled.load(SeqCst), 1, "a status is no reason to dial again");

    network.silent_below.store(1, SeqCst);
    let calls: tokio::task::JoinSet<_> = (0..200).map(|_| client.send(get())).collect();
    assert!(calls.join_all().await.iter().all(Result::is_ok));
    let started = Instant::now();
    client.send(get()).await.unwrap();
    assert_eq!((started.elapsed(), network.dialled.load(SeqCst)), (Duration::ZERO, 2));
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_never_retried_leave_a_silent_connection_too() {
    let network = Network::new(Http::Two);
    let client = steady().attempt_timeout(secs(1)).layer(network.client(mock([status(200)])));
    client.send(post()).await.unwrap();
    network.silent_below.store(1, SeqCst);
    let mut results = Vec::new();
    for _ in 0..3 {
        results.push(client.send(post()).await.is_ok());
    }
    assert_eq!(results, [false, false, true]);
}

#[tokio::test(start_paused = true)]
async fn the_users_own_capture_is_not_replaced() {
    let network = Network::new(Http::One);
    let client = steady().layer(network.client(mock([hang(), status(200)])));
    // After this silence, first attempts are watched.
    client.send(get()).await.unwrap();
    let mut request = get();
    let captured = hyper_util::client::legacy::connect::capture_connection(&mut request);
    client.send(request).await.unwrap();
    assert!(captured.connection_metadata().is_some());
}
