//! tower's readiness contract, and what a discarded response holds.

use std::task::{Context, Poll};

use futures_util::future::join_all;
use tokio::sync::Semaphore;
use tower::Service;

use crate::support::*;

/// Ready until the mock has seen `attempts` requests, and `then` from there on.
#[derive(Clone)]
struct Tiring {
    mock: Mock,
    attempts: usize,
    then: fn() -> Poll<Result<(), BoxError>>,
}

impl Service<Request<Body>> for Tiring {
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = <Mock as Service<Request<Body>>>::Future;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        if self.mock.sent() < self.attempts { Poll::Ready(Ok(())) } else { (self.then)() }
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        self.mock.call(request)
    }
}

#[tokio::test(start_paused = true)]
async fn one_permit_is_enough_and_is_free_during_the_backoff() {
    let server = mock([hang(), status(503), status(200)]);
    let layer = steady().attempt_timeout(secs(10));
    let client = ServiceBuilder::new().layer(layer).concurrency_limit(1).service(server.clone());
    let (a, b) = tokio::join!(client.clone().oneshot(get()), client.send(get()));
    assert!(a.is_ok() && b.is_ok());
    assert_eq!(server.times(), [0, 10_000, 10_300, 10_300]);
}

#[tokio::test(start_paused = true)]
async fn retries_pass_through_a_buffer_and_a_rate_limit() {
    let server = mock([status(503), status(503), status(503), status(200)]);
    let client = ServiceBuilder::new()
        .layer(steady())
        .buffer(1)
        .rate_limit(1, secs(1))
        .service(server.clone());
    assert!(join_all((0..3).map(|_| client.send(get()))).await.iter().all(Result::is_ok));
    assert_eq!(server.times(), [0, 1000, 2000, 3000, 4000, 5000]);
}

#[tokio::test(start_paused = true)]
async fn a_long_queue_for_the_first_attempt_does_not_use_up_the_default_deadline() {
    let script = vec![status(200).after(secs(5)); 100].into_iter().chain([hang()]);
    let client = ServiceBuilder::new()
        .layer(steady().attempt_timeout(None))
        .concurrency_limit(1)
        .service(mock(script));
    let mut results = join_all((0..101).map(|_| client.send(get()))).await;
    assert_eq!(results.pop().unwrap().unwrap_err().stats().elapsed(), secs(500 + 120));
    assert!(results.iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn shed_load_is_not_retried() {
    let server = mock([status(200).after(secs(1))]);
    let client =
        ServiceBuilder::new().layer(steady()).load_shed().concurrency_limit(1).service(server);
    let (a, b) = tokio::join!(client.send(get()), client.send(get()));
    assert!(a.is_ok());
    assert_eq!(b.unwrap_err().to_string(), "gave up after 1 attempt: service overloaded");
}

#[tokio::test(start_paused = true)]
async fn a_service_that_never_becomes_ready_ends_at_the_deadline_with_the_last_failure() {
    let tiring = |attempts, step| Tiring { mock: mock([step]), attempts, then: || Poll::Pending };
    let layer = steady().deadline(secs(5));
    let error = layer.layer(tiring(1, reset())).send(get()).await.unwrap_err();
    assert_eq!(
        (error.stats().elapsed(), error.attempts(), error.reason()),
        (secs(5), 1, StopReason::Deadline)
    );
    assert!(error.is_timeout() && error.source().unwrap().is::<io::Error>());

    let error =
        layer.layer(tiring(1, status(503).body([data("busy")]))).send(get()).await.unwrap_err();
    assert_eq!(error.response().unwrap().body(), "busy");
    let error = layer.layer(tiring(0, status(200))).send(get()).await.unwrap_err();
    assert_eq!((error.stats().elapsed(), error.attempts(), error.is_timeout()), (secs(5), 0, true));
}

#[tokio::test(start_paused = true)]
async fn a_readiness_error_ends_the_call_and_is_not_an_attempt() {
    for attempts in [0, 1] {
        let client = || {
            steady().layer(Tiring {
                mock: mock([status(503)]),
                attempts,
                then: || Poll::Ready(Err("gone".into())),
            })
        };
        for error in
            [client().send(get()).await.unwrap_err(), client().oneshot(get()).await.unwrap_err()]
        {
            assert_eq!(
                (error.attempts() as usize, error.reason()),
                (attempts, StopReason::NotReady)
            );
            assert_eq!(error.status().is_some(), attempts == 1);
            assert_eq!(error.into_source().unwrap().to_string(), "gone");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_stalled_response_gives_up_its_connection_in_time_for_the_retry() {
    for layer in [steady(), steady().return_last_response()] {
        let (server, pool) = (
            mock([status(503).body([data("x"), STALL]), status(200)]),
            Arc::new(Semaphore::new(1)),
        );
        let one_connection = service_fn(|request: Request<Body>| async {
            let connection = pool.clone().try_acquire_owned()?;
            let response = server.clone().oneshot(request).await?;
            Ok::<_, BoxError>(
                response.map(|body| body.map_err(move |error| (&connection, error).1.to_string())),
            )
        });
        layer.layer(one_connection).send(get()).await.unwrap();
        assert_eq!(server.times(), [0, 300]);
    }
}

#[tokio::test]
async fn the_client_is_nameable_shareable_and_spawnable() {
    type Boxed = http_body_util::combinators::BoxBody<Bytes, BoxError>;
    type Client<B> = Retry<
        hyper_util::client::legacy::Client<hyper_util::client::legacy::connect::HttpConnector, B>,
    >;
    fn shareable(_: &(impl Clone + Send + Sync)) {}

    let server = mock([status(204)]).serve();
    let (axum, boxed): (Client<Body>, Client<Boxed>) =
        (quick().layer(client(Http::One)), quick().layer(client(Http::One)));
    let stack = ServiceBuilder::new()
        .layer(quick())
        .layer(HedgeLayer::default())
        .layer(BufferResponseLayer::default());
    let stack = stack.service(client::<Boxed>(Http::One));
    shareable(&(axum.clone(), stack.clone()));
    let task = tokio::spawn(async move {
        let a = axum.send(server.get()).await.unwrap().status();
        let b = boxed.send(server.request(Method::GET, Boxed::default())).await.unwrap().status();
        [a, b, stack.send(server.request(Method::GET, Boxed::default())).await.unwrap().status()]
    });
    assert_eq!(task.await.unwrap(), [204; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_readiness_is_not_attempt_time() {
    let client = ServiceBuilder::new()
        .layer(steady().attempt_timeout(secs(2)))
        .concurrency_limit(1)
        .service(mock([status(200).after(secs(1))]));
    let results = join_all((0..5).map(|_| client.send(post()))).await;
    assert!(results.iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn the_hook_hears_of_a_readiness_error_that_comes_late() {
    static POLLS: AtomicUsize = AtomicUsize::new(0);
    let then = || {
        if POLLS.fetch_add(1, SeqCst) == 0 {
            Poll::Pending
        } else {
            Poll::Ready(Err("gone".into()))
        }
    };
    let heard = Log::new();
    let log = heard.clone();
    let layer =
        steady().on_give_up(move |attempt, _| _ = log.push(attempt.error().unwrap().to_string()));
    let error = layer
        .layer(Tiring { mock: mock([hang()]), attempts: 0, then })
        .send(get())
        .await
        .unwrap_err();
    assert_eq!(
        (heard.take(), error.reason(), error.is_timeout()),
        (vec!["gone".to_owned()], StopReason::NotReady, false)
    );
}

#[test]
fn every_service_gives_its_inner_one_back() {
    let stack = ServiceBuilder::new()
        .layer(ResumeLayer::default())
        .layer(steady())
        .layer(HedgeLayer::default())
        .layer(BufferResponseLayer::default());
    let mut stack = stack.service(1);
    *stack.get_mut().get_mut().get_mut().get_mut() += 1;
    assert_eq!(*stack.get_ref().get_ref().get_ref().get_ref(), 2);
    assert_eq!(stack.into_inner().into_inner().into_inner().into_inner(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_permit_that_comes_free_after_the_deadline_is_not_used() {
    let server = mock([hang()]);
    let layer = steady().deadline(secs(1));
    let client = ServiceBuilder::new().layer(layer).concurrency_limit(2).service(server.clone());
    let results = join_all((0..20).map(|_| client.send(post()))).await;
    assert!(results.iter().all(|result| result.as_ref().is_err_and(RetryError::is_timeout)));
    assert_eq!(server.times(), [0, 0]);
}
