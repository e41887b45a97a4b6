//! The gRPC preset, against a real tonic server.

use futures_util::{StreamExt, TryStreamExt, stream};
use tonic::{
    Code, Status, Streaming,
    transport::{Channel, Endpoint},
};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_prost::ProstCodec;

use crate::support::*;

type Client = tonic::client::Grpc<Retry<Channel, Grpc>>;

/// Echoes each message, after failing the first calls with `failures`.
#[derive(Clone)]
struct Echo {
    failures: Arc<[Status]>,
    calls: Log<HeaderMap>,
    /// One entry for each call that delivered a message.
    messages: Log<()>,
}

impl tonic::server::StreamingService<String> for Echo {
    type Response = String;
    type ResponseStream = stream::BoxStream<'static, Result<String, Status>>;
    type Future = futures_util::future::BoxFuture<
        'static,
        Result<tonic::Response<Self::ResponseStream>, Status>,
    >;

    fn call(&mut self, request: tonic::Request<Streaming<String>>) -> Self::Future {
        let failure =
            self.failures.get(self.calls.push(request.metadata().clone().into_headers())).cloned();
        let delivered = self.messages.clone();
        Box::pin(async move {
            let mut messages = request.into_inner();
            let first = messages.message().await?.unwrap_or_default();
            delivered.push(());
            if first == "hang" {
                std::future::pending::<()>().await;
            }
            failure.map_or(Ok(()), Err)?;
            let all = stream::iter([Ok(first)]).chain(messages);
            let echo = all.and_then(async |text| {
                if text == "fail" { Err(Status::unavailable("late")) } else { Ok(text) }
            });
            Ok(tonic::Response::new(echo.boxed()))
        })
    }
}

impl Echo {
    fn new(failures: impl Into<Arc<[Status]>>) -> Self {
        Self { failures: failures.into(), calls: Log::new(), messages: Log::new() }
    }

    fn serve(&self, socket: tokio::net::TcpSocket) {
        self.serve_with(socket, tonic::transport::Server::builder());
    }

    fn serve_with(&self, socket: tokio::net::TcpSocket, server: tonic::transport::Server) {
        let echo = self.clone();
        let service = service_fn(move |request: Request<tonic::body::Body>| {
            let echo = echo.clone();
            async {
                Ok::<_, BoxError>(
                    tonic::server::Grpc::new(ProstCodec::default()).streaming(echo, request).await,
                )
            }
        });
        let incoming = tonic::transport::server::TcpIncoming::from(socket.listen(16).unwrap());
        tokio::spawn(server.serve_with_incoming(service, incoming));
    }

    async fn client(&self, layer: RetryLayer<Grpc>) -> Client {
        let (socket, url) = closed_port();
        self.serve(socket);
        connect(url, layer).await
    }

    fn header(&self, name: &str) -> Vec<String> {
        self.calls
            .map(|headers| headers.get(name).map_or("", |value| value.to_str().unwrap()).to_owned())
    }
}

async fn connect(url: String, layer: RetryLayer<Grpc>) -> Client {
    let mut client = Client::new(layer.layer(Endpoint::from_shared(url).unwrap().connect_lazy()));
    client.ready().await.unwrap();
    client
}

fn grpc() -> RetryLayer<Grpc> {
    RetryLayer::grpc().jitter(Jitter::None).base_delay(ms(10))
}

fn idempotent() -> RetryLayer<Grpc> {
    grpc().idempotent("test.Echo")
}

fn path() -> http::uri::PathAndQuery {
    http::uri::PathAndQuery::from_static("/test.Echo/Say")
}

fn down() -> Status {
    Status::unavailable("down")
}

fn message(text: &str, timeout: Option<Duration>) -> tonic::Request<String> {
    let mut request = tonic::Request::new(text.to_owned());
    timeout.into_iter().for_each(|timeout| request.set_timeout(timeout));
    request
}

async fn unary(mut client: Client, request: tonic::Request<String>) -> Result<String, Status> {
    Ok(client.unary(request, path(), ProstCodec::default()).await?.into_inner())
}

#[tokio::test]
async fn only_named_calls_and_codes_are_retried() {
    for (layer, failure, calls) in [
        (grpc(), down(), 1),
        (grpc().idempotent("Echo").idempotent("Say").idempotent("test.Echo/Other"), down(), 1),
        (idempotent(), down(), 2),
        (grpc().idempotent("/test.Echo/Say"), down(), 2),
        (grpc().unsafe_methods(UnsafeMethods::Always), down(), 2),
        (idempotent(), Status::aborted("no"), 1),
        (idempotent().retry_codes([Code::Aborted]), Status::aborted("no"), 2),
    ] {
        let echo = Echo::new([failure]);
        let result = unary(echo.client(layer).await, message("hi", None)).await;
        assert_eq!((echo.calls.len(), result.is_ok()), (calls, calls == 2));
    }
}

#[tokio::test]
async fn giving_up_returns_the_servers_own_status() {
    let echo = Echo::new(vec![Status::with_details(Code::Unavailable, "down", "why".into()); 9]);
    let status = unary(echo.client(idempotent()).await, message("hi", None)).await.unwrap_err();
    assert_eq!(
        (status.code(), status.message(), status.details()),
        (Code::Unavailable, "down", &b"why"[..])
    );
    assert_eq!(echo.header("grpc-previous-rpc-attempts"), ["", "1", "2", "3"]);
}

#[tokio::test]
async fn a_failed_connection_is_retried_for_any_call_and_is_unavailable() {
    let (socket, url) = closed_port();
    let status = unary(connect(url.clone(), grpc()).await, message("hi", None)).await.unwrap_err();
    assert_eq!(
        (status.code(), RetryError::find(&status).unwrap().attempts()),
        (Code::Unavailable, 4)
    );

    let (echo, socket) = (Echo::new([]), Mutex::new(Some(socket)));
    let layer = grpc().on_retry(move |_, _| echo.serve(socket.lock().unwrap().take().unwrap()));
    assert_eq!(unary(connect(url, layer).await, message("hi", None)).await.unwrap(), "hi");
}

#[tokio::test]
async fn timeouts_are_deadline_exceeded() {
    for (layer, timeout) in [
        (grpc(), Some(ms(50))),
        (grpc().deadline(ms(50)), Some(secs(3600))),
        (idempotent().attempt_timeout(ms(10)), None),
    ] {
        let status =
            unary(Echo::new([]).client(layer).await, message("hang", timeout)).await.unwrap_err();
        assert_eq!(status.code(), Code::DeadlineExceeded, "{status}");
    }
}

#[tokio::test]
async fn all_four_kinds_of_call_are_retried() {
    let words = |words: &[&str]| {
        tonic::Request::new(stream::iter(words.iter().map(|w| w.to_string()).collect::<Vec<_>>()))
    };
    let client = async || Echo::new([down()]).client(idempotent()).await;
    let codec = ProstCodec::<String, String>::default;
    assert_eq!(unary(client().await, message("a", None)).await.unwrap(), "a");
    assert_eq!(
        client()
            .await
            .client_streaming(words(&["a", "b"]), path(), codec())
            .await
            .unwrap()
            .into_inner(),
        "a"
    );
    let mut replies = client()
        .await
        .server_streaming(message("a", None), path(), codec())
        .await
        .unwrap()
        .into_inner();
    assert_eq!(replies.message().await.unwrap().unwrap(), "a");

    // Each message is sent only after the reply to the one before.
    let (send, mut receive) = tokio::sync::mpsc::unbounded_channel();
    send.send("0".to_owned()).unwrap();
    let live = tonic::Request::new(stream::poll_fn(move |cx| receive.poll_recv(cx)));
    let mut replies = client().await.streaming(live, path(), codec()).await.unwrap().into_inner();
    for n in 0..5 {
        assert_eq!(replies.message().await.unwrap().unwrap(), n.to_string());
        send.send((n + 1).to_string()).unwrap();
    }
}

#[tokio::test]
async fn response_headers_commit_the_call() {
    let echo = Echo::new([]);
    assert_eq!(
        unary(echo.client(idempotent()).await, message("fail", None)).await.unwrap_err().message(),
        "late"
    );
    assert_eq!(echo.calls.len(), 1);
}

#[tokio::test]
async fn a_message_that_cannot_be_encoded_fails_with_its_own_status() {
    let client = Echo::new([]).client(idempotent()).await.max_encoding_message_size(1);
    assert_eq!(
        unary(client, message("too long", None)).await.unwrap_err().code(),
        Code::OutOfRange
    );
}

#[tokio::test]
async fn the_service_goes_into_a_generated_client() {
    let (socket, url) = closed_port();
    let incoming = tonic::transport::server::TcpIncoming::from(socket.listen(16).unwrap());
    tokio::spawn(
        tonic::transport::Server::builder()
            .serve_with_incoming(tonic_health::server::health_reporter().1, incoming),
    );
    let mut client = HealthClient::new(
        RetryLayer::grpc().layer(Endpoint::from_shared(url).unwrap().connect_lazy()),
    );
    let check = tokio::spawn(async move { client.check(HealthCheckRequest::default()).await });
    assert_eq!(check.await.unwrap().unwrap().into_inner().status, 1);
}

async fn scripted(server: &Mock, timeout: Option<&str>) -> Result<Response<Body>, Status> {
    let call = request(Method::POST, "/test.Echo/Say", tonic::body::Body::empty());
    let call =
        timeout.into_iter().fold(call, |call, timeout| with_header(call, "grpc-timeout", timeout));
    idempotent().retries(5).layer(server.clone()).oneshot(call).await
}

fn unavailable() -> Step {
    status(200).header("grpc-status", "14")
}

#[tokio::test(start_paused = true)]
async fn pushback_is_exact_and_restarts_the_backoff_or_forbids_a_retry() {
    let pushback = |millis| unavailable().header("grpc-retry-pushback-ms", millis);
    let server = mock([
        unavailable(),
        status(502),
        pushback("60000"),
        unavailable(),
        pushback("0"),
        status(200),
    ]);
    scripted(&server, None).await.unwrap();
    assert_eq!(server.times(), [0, 10, 30, 60_030, 60_040, 60_040]);
    for step in [pushback("-1"), pushback("soon"), pushback("2147483648"), status(500)] {
        let server = mock([step]);
        scripted(&server, None).await.unwrap();
        assert_eq!(server.sent(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn grpc_timeout_is_the_deadline_and_is_true_on_each_attempt() {
    let server = mock([unavailable().after(ms(490)), hang()]);
    assert_eq!(scripted(&server, Some("2S")).await.unwrap_err().code(), Code::DeadlineExceeded);
    assert_eq!(
        (server.headers("grpc-timeout"), server.elapsed()),
        (vec!["2S".into(), "1500000u".into()], secs(2))
    );

    let cancelled = mock([status(200).header("grpc-status", "1").after(secs(2))]);
    assert_eq!(scripted(&cancelled, Some("2S")).await.unwrap_err().code(), Code::DeadlineExceeded);
    assert!(scripted(&cancelled, Some("3S")).await.is_ok());
    assert!(
        scripted(&mock([status(200).after(secs(86_400))]), None).await.is_ok(),
        "no timeouts by default"
    );
}

#[tokio::test(start_paused = true)]
async fn grpc_timeout_is_read_and_written_in_every_unit() {
    for (given, lasts, left) in [
        ("99000000n", ms(99), "89000000n"),
        ("200000u", ms(200), "190000u"),
        ("200000m", secs(200), "199990m"),
        ("200000S", secs(200_000), "199999S"),
        ("2M", secs(120), "119990m"),
        ("30000H", secs(108_000_000), "1799999M"),
    ] {
        let server = mock([unavailable(), hang()]);
        scripted(&server, Some(given)).await.unwrap_err();
        assert_eq!(server.headers("grpc-timeout"), [given, left]);
        assert_eq!(server.elapsed(), lasts);
    }
    for invalid in ["", "S", "5", "5s", "+5S", "-5S", "1.5S", "123456789n", "5 S"] {
        let server = mock([status(200).after(secs(60))]);
        assert!(scripted(&server, Some(invalid)).await.is_ok(), "{invalid} is no deadline");
    }
}

fn call() -> Request<tonic::body::Body> {
    request(Method::POST, "/test.Echo/Say", tonic::body::Body::new(Full::from("message")))
}

#[tokio::test(start_paused = true)]
async fn every_attempt_tells_the_time_that_is_really_left() {
    for request in [call(), with_header(call(), "grpc-timeout", "60S")] {
        let server = mock([unavailable().after(ms(90)), status(200)]);
        idempotent().deadline(secs(1)).layer(server.clone()).oneshot(request).await.unwrap();
        assert_eq!(server.headers("grpc-timeout"), ["1000000u", "900000u"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_code_can_be_declared_to_mean_not_processed() {
    for (step, sent) in [
        (status(200).header("grpc-status", "16"), 2),
        (status(401), 2),
        (reset(), 1),
        (unavailable(), 1),
    ] {
        let server = mock([step, status(200)]);
        _ = grpc()
            .unprocessed_codes([Code::Unauthenticated])
            .layer(server.clone())
            .oneshot(call())
            .await;
        assert_eq!(server.sent(), sent);
    }
}

#[tokio::test]
async fn the_code_that_the_caller_would_see_decides() {
    let calm = accept(async |_, stream| {
        let mut connection = h2::server::handshake(stream).await.unwrap();
        while let Some(Ok((request, mut respond))) = connection.accept().await {
            tokio::spawn(async move {
                request.into_body().data().await;
                respond.send_reset(h2::Reason::ENHANCE_YOUR_CALM);
            });
        }
    });
    for (codes, attempts) in [(Code::Unavailable, 1), (Code::ResourceExhausted, 4)] {
        let client = connect(calm.url.clone(), idempotent().retry_codes([codes])).await;
        let status = unary(client, message("hi", None)).await.unwrap_err();
        assert_eq!(
            (status.code(), RetryError::find(&status).unwrap().attempts()),
            (Code::ResourceExhausted, attempts)
        );
    }
    for (codes, sent) in [(Code::Unavailable, 1), (Code::Unauthenticated, 4)] {
        let proxy = mock([status(401)]);
        let client = connect(proxy.serve().url, idempotent().retry_codes([codes])).await;
        assert_eq!(
            (unary(client, message("hi", None)).await.unwrap_err().code(), proxy.sent()),
            (Code::Unauthenticated, sent)
        );
    }
}

#[tokio::test]
async fn no_call_is_lost_or_doubled_when_the_server_recycles_its_connections() {
    let (echo, (socket, url)) = (Echo::new([]), closed_port());
    echo.serve_with(socket, tonic::transport::Server::builder().max_connection_age(ms(40)));
    let mut client = connect(url, grpc()).await;
    // An open stream keeps the old connection alive after its GOAWAY.
    let open = tonic::Request::new(stream::iter(["open".to_owned()]).chain(stream::pending()));
    let _replies =
        client.streaming(open, path(), ProstCodec::<String, String>::default()).await.unwrap();
    let callers = (0..8).map(async |_| {
        for _ in 0..50 {
            let mut client = client.clone();
            client.ready().await.unwrap();
            assert_eq!(unary(client, message("hi", None)).await.unwrap(), "hi");
            sleep(ms(4)).await;
        }
    });
    futures_util::future::join_all(callers).await;
    assert_eq!(echo.messages.len(), 401);
}

#[tokio::test(start_paused = true)]
async fn the_throttle_and_the_breaker_hold_calls_back_too() {
    let server = mock([unavailable().header("grpc-retry-pushback-ms", "5000"), status(200)]);
    let client = grpc().throttle().layer(server.clone());
    for _ in 0..2 {
        client.clone().oneshot(call()).await.unwrap();
    }
    assert_eq!(server.times(), [0, 5000]);

    let (server, budget) =
        (mock([unavailable().after(ms(200))]), Budget::default().patience(Duration::ZERO));
    let client = grpc().circuit_breaker().budget(budget).layer(server.clone());
    for _ in 0..10 {
        client.clone().oneshot(call()).await.unwrap();
    }
    assert_eq!(
        (client.oneshot(call()).await.unwrap_err().code(), server.sent()),
        (Code::Unavailable, 10)
    );
}

#[tokio::test(start_paused = true)]
async fn any_attempt_that_fails_before_its_message_is_read_is_retried_and_no_other() {
    for (reads_from, sent) in [(0, 1), (2, 3), (9, 4)] {
        let attempts = Log::new();
        let log = attempts.clone();
        let channel = service_fn(move |request: Request<tonic::body::Body>| {
            let reads = log.push(()) >= reads_from;
            async move {
                if reads {
                    request.into_body().frame().await;
                }
                reset().run().await
            }
        });
        let status = grpc().layer(channel).oneshot(call()).await.unwrap_err();
        assert_eq!((status.code(), attempts.len()), (Code::Unavailable, sent));
    }
}

#[tokio::test(start_paused = true)]
async fn each_way_of_giving_up_has_its_own_code() {
    for (layer, step, code, sent) in [
        (idempotent().attempt_timeout(secs(1)), hang(), Code::DeadlineExceeded, 4),
        (idempotent().deadline(ms(5)), reset(), Code::Unavailable, 1),
        (idempotent(), fail(|| Status::permission_denied("no").into()), Code::PermissionDenied, 1),
    ] {
        let server = mock([step]);
        let status = layer.layer(server.clone()).oneshot(call()).await.unwrap_err();
        assert_eq!((status.code(), server.sent()), (code, sent));
    }
}
