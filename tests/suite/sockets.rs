//! Real failures of HTTP/1.1, HTTP/2 and TLS.

use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::{TlsAcceptor, rustls};

use crate::support::*;

const OK: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n";

fn unprocessed() -> RetryLayer {
    quick().unsafe_methods(UnsafeMethods::WhenUnprocessed)
}

#[tokio::test]
async fn a_refused_post_is_retried_on_request_and_arrives_once() {
    for version in BOTH {
        let ((port, url), server) = (closed_port(), mock([status(200)]));
        let order = || request(Method::POST, &url, Body::from("order"));
        let error = quick().layer(client(version)).send(order()).await.unwrap_err();
        assert!(error.attempts() == 1 && error.to_string().contains("refused"), "{error}");

        let (port, late) = (Mutex::new(Some(port)), server.clone());
        let layer = unprocessed()
            .on_retry(move |_, _| _ = late.serve_on(port.lock().unwrap().take().unwrap()));
        let response = layer.layer(client(version)).send(order()).await.unwrap();
        assert!(!stats(&response).earlier_attempt_may_have_applied());
        assert_eq!(server.seen.map(|seen| seen.body.bytes.clone()), [b"order"]);
    }
}

#[tokio::test]
async fn a_keep_alive_connection_that_closes_is_retried_for_a_get_but_not_a_post() {
    for (method, retried) in [(Method::GET, true), (Method::POST, false)] {
        let server = accept(async |_, mut stream| {
            read_until(&mut stream, "\r\n\r\n").await;
            stream.write_all(OK).await.unwrap();
            read_until(&mut stream, "\r\n\r\n").await;
        });
        let client = unprocessed().layer(client(Http::One));
        client.send(server.get()).await.unwrap();
        assert_eq!(client.send(server.request(method, Body::empty())).await.is_ok(), retried);
    }
}

#[tokio::test]
async fn a_stored_put_whose_connection_is_reset_reports_that_it_may_have_applied() {
    let server = accept(async |n, mut stream| {
        read_until(&mut stream, "value").await;
        match n {
            0 => stream.set_zero_linger().unwrap(),
            _ => stream.write_all(b"HTTP/1.1 412 No\r\ncontent-length: 0\r\n\r\n").await.unwrap(),
        }
    });
    let request =
        with_header(server.request(Method::PUT, String::from("value")), "if-none-match", "*");
    let response = quick().layer(client(Http::One)).send(request).await.unwrap();
    assert!(response.status() == 412 && stats(&response).earlier_attempt_may_have_applied());
}

#[tokio::test]
async fn a_request_that_the_client_rejects_is_tried_once() {
    let server = mock([status(200)]).serve();
    let at = |scheme| server.url.replace("http", scheme);
    for (uri, version, cause) in [
        ("/relative".to_owned(), http::Version::HTTP_11, "AbsoluteUriRequired"),
        (at("ftp"), http::Version::HTTP_11, "does not support the URL's scheme"),
        (at("https"), http::Version::HTTP_11, "does not support the URL's scheme"),
        (at("http"), http::Version::HTTP_2, "UnsupportedVersion"),
        (at("http"), http::Version::HTTP_3, "UnsupportedVersion"),
    ] {
        let request = Request::get(uri).version(version).body(Body::empty()).unwrap();
        let error = quick().layer(client(Http::One)).send(request).await.unwrap_err();
        assert!(error.attempts() == 1 && error.to_string().contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_dns_failure_is_unprocessed_and_transient() {
    let resolver = service_fn(|_| async {
        Err::<std::iter::Empty<_>, _>(io::Error::other("failed to lookup address"))
    });
    let connector = hyper_util::client::legacy::connect::HttpConnector::new_with_resolver(resolver);
    let client = unprocessed().layer(Client::builder(TokioExecutor::new()).build(connector));
    assert_eq!(
        client.send(post()).await.unwrap_err().to_string(),
        "gave up after 4 attempts: the host's name could not be resolved"
    );
}

#[tokio::test]
async fn a_discarded_response_is_drained_so_that_its_connection_is_reused() {
    let busy = status(503).body([Piece::Pause(ms(5)), data(pattern(30_000))]);
    let server = mock([busy.clone(), busy, status(200)]).serve();
    steady().base_delay(ms(250)).layer(client(Http::One)).send(server.get()).await.unwrap();
    assert_eq!(server.connections(), 1);
}

/// Fails its first request. Then it upgrades, and answers a byte with the next.
pub fn plus_one() -> Server {
    serve(async |n, request| {
        if n == 0 {
            return status(503).run().await;
        }
        tokio::spawn(async {
            let mut io = hyper_util::rt::TokioIo::new(hyper::upgrade::on(request).await.unwrap());
            let byte = io.read_u8().await.unwrap();
            io.write_u8(byte + 1).await.unwrap();
        });
        status(101).header("upgrade", "plus-one").after(ms(20)).run().await
    })
}

#[tokio::test]
async fn an_upgrade_works_after_a_retry_through_every_layer() {
    let server = plus_one();
    let hedge = HedgeLayer::default().fixed_delay(Duration::ZERO);
    let client = ServiceBuilder::new()
        .layer(quick())
        .layer(hedge)
        .layer(BufferResponseLayer::default())
        .service(client(Http::One));
    let response = client.send(with_header(server.get(), "upgrade", "plus-one")).await.unwrap();
    assert_eq!((stats(&response).attempts(), response.extensions().get::<Hedged>()), (2, None));
    let mut io = hyper_util::rt::TokioIo::new(hyper::upgrade::on(response).await.unwrap());
    io.write_u8(6).await.unwrap();
    assert_eq!(io.read_u8().await.unwrap(), 7);
}

#[tokio::test]
async fn a_cut_tls_handshake_is_retried_and_a_bad_certificate_is_not() {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (cert, key) =
        (identity.cert.der().clone(), identity.signing_key.serialize_der().try_into().unwrap());
    #[allow(deprecated, reason = "ring builds much faster than aws-lc")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = rustls::ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .unwrap();
    let acceptor = TlsAcceptor::from(Arc::new(
        config.with_no_client_auth().with_single_cert(vec![cert.clone()], key).unwrap(),
    ));
    let server = accept(move |n, mut stream| {
        let acceptor = acceptor.clone();
        async move {
            if n < 2 {
                // The first is reset after the client's hello, and the second closed.
                _ = stream.read(&mut [0; 4096]).await;
                _ = (n == 0).then(|| stream.set_zero_linger());
            } else if let Ok(stream) = acceptor.accept(stream).await {
                speak(stream, mock([status(200)])).await;
            }
        }
    });
    let send = |trusted: Option<_>, scheme| {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(trusted);
        let config = rustls::ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .unwrap();
        let config = config.with_root_certificates(roots).with_no_client_auth();
        let connector = hyper_rustls::HttpsConnectorBuilder::new()
            .with_tls_config(config)
            .https_only()
            .enable_http1()
            .build();
        let client = unprocessed().layer(Client::builder(TokioExecutor::new()).build(connector));
        client.send(request(Method::POST, &server.url.replace("http", scheme), Body::empty()))
    };
    assert_eq!(stats(&send(Some(cert), "https").await.unwrap()).attempts(), 3);
    let error = send(None, "https").await.unwrap_err();
    assert_eq!(
        error.to_string(),
        "gave up after 1 attempt: the server's certificate has an unknown issuer"
    );
    assert_eq!(
        send(None, "ftp").await.unwrap_err().to_string(),
        "gave up after 1 attempt: the client does not support the URL's scheme"
    );
}

#[cfg(feature = "http2")]
mod http2 {
    use h2::Reason;

    use super::*;

    /// Whether a request survives a first connection that gets `fault` once the request is in.
    async fn survives(method: Method, fault: Vec<u8>) -> bool {
        let good = mock([status(200)]);
        let later = good.clone();
        let server = accept(move |n, mut stream| {
            let (fault, later) = (fault.clone(), later.clone());
            async move {
                if n > 0 {
                    return speak(stream, later).await;
                }
                stream.write_all(&frame(4, 0, &[])).await.unwrap();
                while stream.read_u8().await.unwrap() != b'~' {}
                stream.write_all(&fault).await.unwrap();
                // Reading on makes this a close and not a reset, which could overtake the fault.
                stream.shutdown().await.unwrap();
                _ = stream.read_to_end(&mut Vec::new()).await;
            }
        });
        let result = unprocessed()
            .layer(client(Http::Two))
            .send(server.request(method, Body::from("~")))
            .await;
        assert_eq!(
            good.seen.map(|seen| seen.body.bytes.clone()),
            vec![b"~"; result.is_ok().into()]
        );
        result.is_ok()
    }

    fn frame(kind: u8, stream: u8, words: &[u32]) -> Vec<u8> {
        let head = [0, 0, 4 * words.len() as u8, kind, 0, 0, 0, 0, stream];
        head.into_iter().chain(words.iter().flat_map(|word| word.to_be_bytes())).collect()
    }

    fn rst_stream(reason: Reason) -> Vec<u8> {
        frame(3, 1, &[reason.into()])
    }

    fn goaway(last_stream: u32) -> Vec<u8> {
        frame(7, 0, &[last_stream, Reason::NO_ERROR.into()])
    }

    #[tokio::test]
    async fn a_post_is_retried_only_on_proof_that_it_was_not_processed() {
        assert!(survives(Method::POST, rst_stream(Reason::REFUSED_STREAM)).await);
        assert!(survives(Method::POST, goaway(0)).await);
        assert!(!survives(Method::POST, goaway(1)).await);
        assert!(!survives(Method::POST, rst_stream(Reason::INTERNAL_ERROR)).await);
    }

    #[tokio::test]
    async fn an_idempotent_request_is_retried_unless_the_version_is_wrong() {
        assert!(survives(Method::GET, rst_stream(Reason::INTERNAL_ERROR)).await);
        assert!(survives(Method::PUT, goaway(1)).await);
        assert!(!survives(Method::GET, rst_stream(Reason::HTTP_1_1_REQUIRED)).await);
    }

    #[tokio::test]
    async fn a_post_that_hyper_cancels_is_not_retried() {
        // One stream at a time, so that the POST is parked when the server begins to shut down.
        let server = accept(async |_, stream| {
            let mut connection = h2::server::Builder::new()
                .max_concurrent_streams(1)
                .handshake::<_, Bytes>(stream)
                .await
                .unwrap();
            connection
                .accept()
                .await
                .unwrap()
                .unwrap()
                .1
                .send_response(Response::new(()), true)
                .unwrap();
            let (_, mut slow) = connection.accept().await.unwrap().unwrap();
            _ = tokio::time::timeout(ms(200), connection.accept()).await;
            connection.graceful_shutdown();
            slow.send_response(Response::new(()), true).unwrap();
            while connection.accept().await.is_some() {}
        });
        let client = unprocessed().layer(client(Http::Two));
        client.send(server.get()).await.unwrap();
        let (_, parked) = tokio::join!(
            client.send(server.get()),
            client.send(server.request(Method::POST, Body::empty()))
        );
        let error = parked.unwrap_err();
        let hyper =
            error.source().unwrap().source().unwrap().downcast_ref::<hyper::Error>().unwrap();
        assert!(hyper.is_canceled(), "{}", chain(&error));
        assert_eq!((error.attempts(), error.reason()), (1, StopReason::UnsafeToRepeat));
    }
}

#[tokio::test]
async fn a_custom_connectors_error_is_not_printed() {
    let connector = service_fn(|_| {
        std::future::ready(Err::<hyper_util::rt::TokioIo<tokio::net::TcpStream>, _>(
            "proxy me:secret@p refused",
        ))
    });
    let error = quick()
        .layer(Client::builder(TokioExecutor::new()).build(connector))
        .send(get())
        .await
        .unwrap_err();
    assert_eq!(
        error.to_string(),
        "gave up after 4 attempts: could not connect: the connector failed"
    );
    assert!(chain(&error).ends_with("secret@p refused"));
}

/// The message of a GET whose connector fails with `error`.
async fn connecting(error: fn() -> BoxError) -> String {
    let connector = service_fn(move |_| std::future::ready(Err::<Pipe, _>(error())));
    let client = quick().layer(Client::builder(TokioExecutor::new()).build(connector));
    client.send(get()).await.unwrap_err().to_string()
}

#[tokio::test]
async fn tls_and_proxy_failures_are_named_in_our_own_words() {
    fn invalid(error: impl Into<BoxError>) -> BoxError {
        io::Error::new(io::ErrorKind::InvalidData, error).into()
    }
    let cases: [(fn() -> BoxError, _); 7] = [
        (
            || invalid("me:secret"),
            "4 attempts: could not connect: the peer's bytes could not be decoded",
        ),
        (|| invalid(rustls::Error::DecryptError), "4 attempts: a TLS record was damaged"),
        (
            || invalid(rustls::Error::AlertReceived(rustls::AlertDescription::BadRecordMac)),
            "4 attempts: a TLS record was damaged",
        ),
        (
            || invalid(rustls::Error::AlertReceived(rustls::AlertDescription::InternalError)),
            "4 attempts: the server sent a TLS alert",
        ),
        (
            || invalid(rustls::Error::InvalidCertificate(rustls::CertificateError::Expired)),
            "1 attempt: the server's certificate has expired",
        ),
        // OpenSSL's wording.
        (
            || "SSL routines:ssl3_read_bytes:tlsv1 alert unknown ca".into(),
            "1 attempt: the server rejected the client's certificate",
        ),
        (
            || "SSL routines:ssl3_get_record:wrong version number".into(),
            "1 attempt: the server does not speak TLS",
        ),
    ];
    for (error, message) in cases {
        assert_eq!(connecting(error).await, format!("gave up after {message}"));
    }
}

#[tokio::test]
async fn a_proxy_that_rejects_the_password_is_asked_once() {
    use hyper_util::client::legacy::connect::{HttpConnector, proxy};
    let tunnel = accept(async |_, mut stream| {
        read_until(&mut stream, "\r\n\r\n").await;
        stream.write_all(b"HTTP/1.1 407 No\r\n\r\n").await.unwrap();
    });
    let socks = accept(async |_, mut stream| {
        for answer in [[5, 2], [1, 1]] {
            _ = stream.read(&mut [0; 64]).await;
            stream.write_all(&answer).await.unwrap();
        }
    });
    let builder = Client::builder(TokioExecutor::new());
    let by_tunnel =
        builder.build(proxy::Tunnel::new(tunnel.url.parse().unwrap(), HttpConnector::new()));
    let by_socks = proxy::SocksV5::new(socks.url.parse().unwrap(), HttpConnector::new())
        .with_auth("me".into(), "secret".into());
    for error in [
        quick().layer(by_tunnel).send(tunnel.get()).await.unwrap_err(),
        quick().layer(builder.build(by_socks)).send(socks.get()).await.unwrap_err(),
    ] {
        assert_eq!(
            error.to_string(),
            "gave up after 1 attempt: the proxy rejected the credentials"
        );
    }
}

#[tokio::test]
async fn a_server_that_rejects_the_clients_certificate_is_asked_once() {
    #[allow(deprecated, reason = "ring builds much faster than aws-lc")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let [ours, stranger] = ["127.0.0.1", "stranger"].map(|name| {
        let mut params = rcgen::CertificateParams::new([name.to_owned()]).unwrap();
        params.distinguished_name.push(rcgen::DnType::CommonName, name);
        let key = rcgen::KeyPair::generate().unwrap();
        (vec![params.self_signed(&key).unwrap().der().clone()], key.serialize_der())
    });
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(ours.0.clone());
    let verifier = rustls::server::WebPkiClientVerifier::builder_with_provider(
        roots.clone().into(),
        provider.clone(),
    );
    let config = rustls::ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .unwrap();
    let config = config
        .with_client_cert_verifier(verifier.build().unwrap())
        .with_single_cert(ours.0, ours.1.try_into().unwrap());
    let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
    let server = accept(move |_, stream| {
        let accepting = acceptor.accept(stream).into_fallible();
        // Reading on keeps a reset from overtaking the alert.
        async { _ = accepting.await.unwrap_err().1.read_to_end(&mut Vec::new()).await }
    });
    for (version, with_certificate) in [&rustls::version::TLS12, &rustls::version::TLS13]
        .into_iter()
        .flat_map(|v| [(v, false), (v, true)])
    {
        let config = rustls::ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[version])
            .unwrap();
        let config = config.with_root_certificates(roots.clone());
        let config = match with_certificate {
            true => config
                .with_client_auth_cert(stranger.0.clone(), stranger.1.clone().try_into().unwrap())
                .unwrap(),
            false => config.with_no_client_auth(),
        };
        let connector = hyper_rustls::HttpsConnectorBuilder::new()
            .with_tls_config(config)
            .https_only()
            .enable_http1()
            .build();
        let client = quick().layer(Client::builder(TokioExecutor::new()).build(connector));
        let error = client
            .send(request(Method::GET, &server.url.replace("http", "https"), Body::empty()))
            .await
            .unwrap_err();
        assert_eq!(
            error.to_string(),
            "gave up after 1 attempt: the server rejected the client's certificate"
        );
    }
}

#[tokio::test]
async fn a_get_whose_connection_task_is_gone_is_retried() {
    let server = mock([hang(), status(200)]);
    let address: std::net::SocketAddr =
        server.serve().url[7..].trim_end_matches('/').parse().unwrap();
    let one_connection_each = service_fn(async |request: Request<Body>| {
        let stream = hyper_util::rt::TokioIo::new(tokio::net::TcpStream::connect(address).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        let (task, response, is_first) =
            (tokio::spawn(connection), sender.send_request(request), server.sent() == 0);
        if is_first {
            eventually("the request arrives", || server.sent() == 1).await;
            task.abort();
        }
        Ok::<_, BoxError>(response.await?)
    });
    let response = quick().layer(one_connection_each).send(get()).await.unwrap();
    assert_eq!(stats(&response).history()[0].error(), Some("dispatch task is gone"));
}
