//! What a call costs in memory. The allocator is replaced, so these have a binary of their own.

use std::{convert::Infallible, future::ready, time::Duration};

use allocation_counter::{AllocationInfo, measure};
use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Empty, Full, StreamBody};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_http_retry::{Budget, Jitter, ReplayBody, RetryLayer};

fn allocations(future: impl Future) -> AllocationInfo {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    runtime.block_on(tokio::task::yield_now());
    measure(|| _ = runtime.block_on(future))
}

fn status(code: u16) -> Result<Response<Empty<Bytes>>, Infallible> {
    Ok(Response::builder().status(code).body(Empty::new()).unwrap())
}

#[test]
fn a_first_try_success_allocates_once() {
    let inner = service_fn(async |_| {
        tokio::time::sleep(Duration::from_millis(1)).await;
        status(200)
    });
    let request = || {
        let head = (0..16)
            .fold(Request::put("http://a.test/x"), |head, n| head.header(format!("x-{n}"), n));
        head.header("authorization", "x".repeat(1500)).body(Full::<Bytes>::from("hello")).unwrap()
    };
    let client = RetryLayer::default().layer(inner);
    let bare = allocations(inner.oneshot(request())).count_total;
    assert_eq!(allocations(client.send(request())).count_total, bare + 1);
    assert_eq!(allocations(client.oneshot(request())).count_total, bare + 1);
}

#[test]
#[cfg(target_pointer_width = "64")]
fn the_future_is_small() {
    let mut client = RetryLayer::default().layer(service_fn(|_| Box::pin(ready(status(200)))));
    let size = size_of_val(&client.call(Request::new(Full::<Bytes>::default())));
    assert!(size <= 400, "{size} bytes");
}

#[test]
#[cfg(target_pointer_width = "64")]
fn a_call_that_waits_to_retry_is_small() {
    let client = RetryLayer::default()
        .jitter(Jitter::None)
        .layer(service_fn(|_| Box::pin(ready(status(503)))));
    let calls = async {
        let request = || Request::get("http://a.test/").body(Empty::<Bytes>::new()).unwrap();
        let mut calls = Vec::from_iter((0..1000).map(|_| Box::pin(client.send(request()))));
        assert!(calls.iter_mut().all(|call| call.now_or_never().is_none()));
    };
    let bytes = allocations(calls).bytes_max / 1000;
    assert!(bytes <= 1500, "{bytes} bytes");
}

/// The peak memory of an upload of `frames` to a server that reads it all.
fn peak(method: &str, frames: impl Iterator<Item = Bytes> + Send + 'static) -> u64 {
    let server = service_fn(async |request: Request<ReplayBody>| {
        let mut body = request.into_body();
        while body.frame().await.is_some() {}
        status(200)
    });
    let body =
        StreamBody::new(stream::iter(frames.map(|data| Ok::<_, Infallible>(Frame::data(data)))));
    let request = Request::builder().method(method).body(ReplayBody::new(body)).unwrap();
    allocations(RetryLayer::default().layer(server).send(request)).bytes_max
}

#[test]
fn memory_follows_the_payload_and_stops_at_the_replay_limit() {
    const KIB: u64 = 1024;
    let fresh = |count, len| (0..count).map(move |_| Bytes::from(vec![0; len]));
    // This allocator counts the old and the new buffer of a growing one together.
    assert!(peak("PUT", fresh(1_000_000, 1)) < 1600 * KIB);
    assert!(peak("PUT", fresh(200, 1 << 20).map(|large| large.slice(..10))) < 2100 * KIB);
    assert!(peak("PUT", fresh(16_384, 1 << 16)) < 3200 * KIB);
    assert!(peak("POST", fresh(100, 1 << 16)) < 70 * KIB, "what cannot be retried is not recorded");
}

#[test]
fn failing_hosts_do_not_grow_the_budget_without_bound() {
    let layer = RetryLayer::default()
        .retries(1)
        .base_delay(Duration::ZERO)
        .budget(Budget::default().passes(0));
    let client = layer.layer(service_fn(|_| ready(status(503))));
    let hosts: u32 = std::env::var("CASES").map_or(60_000, |cases| cases.parse().unwrap());
    let calls = async {
        for host in 0..hosts {
            let request =
                Request::get(format!("http://h{host}.test/")).body(String::new()).unwrap();
            assert_eq!(client.send(request).await.unwrap_err().attempts(), 2);
        }
    };
    let peak = allocations(calls).bytes_max;
    assert!(peak < 5 << 20, "{peak} bytes");
}
