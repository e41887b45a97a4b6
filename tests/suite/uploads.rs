//! Request bodies on real HTTP/1.1 and HTTP/2 connections.

use http_body_util::combinators::BoxBody;
use hyper::body::Incoming;
use tokio::io::AsyncWriteExt;

use crate::support::*;

/// Forty frames of 1000 bytes, 5 ms apart.
fn trickle() -> BoxBody<Bytes, io::Error> {
    let all = pattern(40_000);
    play(
        (0..40).flat_map(move |n| [data(all.slice(n * 1000..(n + 1) * 1000)), Piece::Pause(ms(5))]),
    )
}

#[tokio::test]
async fn the_bytes_on_the_wire_are_those_of_the_bare_client() {
    let chunked = || streamed([data("hello"), Piece::Trailers(checksum())]);
    let cases: [(_, fn() -> Body, _); 4] = [
        (Method::GET, Body::empty, "\r\n\r\n"),
        (Method::PUT, || Body::from("hello"), "hello"),
        (Method::PUT, chunked, "42\r\n\r\n"),
        (Method::DELETE, || streamed([]), "0\r\n\r\n"),
    ];
    for (method, body, end) in cases {
        let wire = Log::new();
        let log = wire.clone();
        let server = accept(move |_, mut stream| {
            let log = log.clone();
            async move {
                log.push(read_until(&mut stream, end).await);
                stream.write_all(b"HTTP/1.1 503 No\r\nconnection: close\r\n\r\n").await.unwrap();
            }
        });
        let request = || with_header(server.request(method.clone(), body()), "trailer", "checksum");
        client(Http::One).request(request()).await.unwrap();
        quick().retries(2).layer(client(Http::One)).send(request()).await.unwrap_err();
        let wire = wire.take();
        assert!(wire[0].ends_with(end));
        assert_eq!(wire, [wire[0].as_str(); 4]);
    }
}

#[tokio::test]
async fn http2_framing_is_that_of_the_bare_client() {
    let bodies: [fn() -> Body; 3] = [
        Body::empty,
        || Body::from("hello"),
        || streamed([data("hello"), Piece::Trailers(checksum())]),
    ];
    for body in bodies {
        let script = mock([status(503)]);
        let server = script.serve();
        client(Http::Two).request(server.request(Method::PUT, body())).await.unwrap();
        quick()
            .layer(client(Http::Two))
            .send(server.request(Method::PUT, body()))
            .await
            .unwrap_err();
        let seen = script.seen.take();
        assert!(
            seen.len() == 5
                && seen
                    .iter()
                    .all(|s| s.head.headers == seen[0].head.headers && s.body == seen[0].body)
        );
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_early_503_hands_the_upload_over_and_leaks_nothing() {
    async fn check<B: Replayable<Data = Bytes, Error: Into<BoxError>> + Unpin + Send>(
        version: Http,
        wrap: fn(BoxBody<Bytes, io::Error>) -> B,
    ) {
        let (reads, source) = (Log::new(), Gauge::default());
        let log = reads.clone();
        let server = serve(move |n, request: Request<Incoming>| {
            let log = log.clone();
            // The server goes on reading the first body after it has answered.
            let reading =
                tokio::spawn(async move { log.push((n, Read::all(request.into_body()).await)) });
            async move {
                if n > 0 {
                    reading.await?;
                }
                status(if n == 0 { 503 } else { 200 }).after(ms(20)).run().await
            }
        });
        let held = source.hold();
        let body = wrap(BoxBody::new(trickle().map_err(move |error| (&held, error).1)));
        let response =
            quick().layer(client(version)).send(server.request(Method::PUT, body)).await.unwrap();
        assert_eq!(stats(&response).attempts(), 2);
        eventually("both uploads end and the source is dropped", || {
            reads.len() == 2 && source.alive() == 0
        })
        .await;
        for (n, read) in reads.take() {
            assert!(
                if read.clean_end { read.bytes == pattern(40_000) } else { n == 0 },
                "{version:?} attempt {n}"
            );
        }
    }
    for version in BOTH {
        tokio::join!(
            check(version, Body::new),
            check(version, |body| body),
            check(version, infallible)
        );
    }
}

#[tokio::test]
async fn an_early_success_leaves_the_upload_running() {
    for (version, method) in
        BOTH.into_iter().zip([Method::PUT, Method::POST]).chain([(Http::Two, Method::PUT)])
    {
        let echo = serve(async |_, request| Ok(Response::new(Body::new(request.into_body()))));
        let client = quick().replay_limit(5000).layer(client(version));
        let response = client.send(echo.request(method, Body::new(trickle()))).await.unwrap();
        assert_eq!(Read::all(response.into_body()).await.bytes, pattern(40_000));
    }
}

#[tokio::test]
async fn our_own_bodys_failure_is_the_cause_and_is_never_retried() {
    for (version, method) in
        BOTH.into_iter().flat_map(|version| [(version, Method::POST), (version, Method::PUT)])
    {
        let source = || {
            play([data("a"), Piece::Pause(ms(10)), Piece::Fail(io::ErrorKind::ConnectionRefused)])
        };
        let (server, layer) =
            (mock([status(200)]).serve(), quick().unsafe_methods(UnsafeMethods::WhenUnprocessed));
        let error = layer
            .layer(client(version))
            .send(server.request(method.clone(), source()))
            .await
            .unwrap_err();
        assert_eq!((error.attempts(), error.reason()), (1, StopReason::BodyFailed));
        assert_eq!(
            error.source().unwrap().downcast_ref::<io::Error>().unwrap().kind(),
            io::ErrorKind::ConnectionRefused
        );

        // No second error of this type can be made, so the client gets the original.
        let own_type = BoxBody::new(source().map_err(|_| std::fmt::Error));
        let error =
            layer.layer(client(version)).send(server.request(method, own_type)).await.unwrap_err();
        assert_eq!((error.attempts(), error.reason()), (1, StopReason::BodyFailed));
        let root = std::iter::successors(error.source(), |&error| error.source()).last().unwrap();
        assert_eq!(root.to_string(), std::fmt::Error.to_string());
        assert_eq!(root.is::<std::fmt::Error>(), version == Http::One);
    }
}

#[tokio::test]
async fn a_one_shot_upload_starts_before_its_source_ends_and_may_be_any_size() {
    for version in BOTH {
        let (arrived, wait) = tokio::sync::mpsc::unbounded_channel();
        let server = serve(move |_, request: Request<Incoming>| {
            let (arrived, mut body, mut total) = (arrived.clone(), request.into_body(), 0);
            async move {
                while let Some(frame) = body.frame().await {
                    total += frame?.into_data().map_or(0, |data| data.len());
                    _ = arrived.send(());
                }
                status(200).body([data(total.to_string())]).run().await
            }
        });
        // The source gives its second frame only once the server has the first.
        let source = futures_util::stream::unfold(
            (0, wait, pattern(1 << 16)),
            async |(n, mut wait, frame)| {
                if n == 1 {
                    wait.recv().await;
                }
                (n < 1024).then(|| (Ok::<_, io::Error>(frame.clone()), (n + 1, wait, frame)))
            },
        );
        let response = quick()
            .layer(client(version))
            .send(server.request(Method::PUT, Body::from_stream(source)))
            .await;
        assert_eq!(text(response.unwrap().into_body()).await, (64 << 20).to_string());
    }
}

#[tokio::test]
async fn a_hyper_proxy_forwards_an_incoming_body_with_its_length() {
    let script = mock([status(503), status(200)]);
    let (upstream, retrying) = (script.serve().url, quick().layer(client(Http::One)));
    let proxy = serve(move |_, mut request: Request<Incoming>| {
        *request.uri_mut() = upstream.parse().unwrap();
        request.headers_mut().clear();
        let sending = retrying.send(request.map(ReplayBody::new));
        async { Ok(sending.await?.map(Body::new)) }
    });
    let response = client(Http::One)
        .request(proxy.request(Method::PUT, Full::new(pattern(500_000))))
        .await
        .unwrap();
    assert_eq!(response.status(), 200);
    assert_eq!(script.seen.map(|seen| seen.body.bytes == pattern(500_000)), [true; 2]);
    assert_eq!(script.headers("content-length"), ["500000"; 2]);
}
