//! Hooks, and what the crate prints.

use futures_util::future::join_all;

use crate::support::*;

fn observed(layer: RetryLayer, log: &Log<String>) -> RetryLayer {
    let [a, b, c, d] = [(); 4].map(|()| log.clone());
    layer
        .on_request(move |head, n| _ = a.push(format!("request {n} {}", head.uri().path())))
        .on_attempt(move |attempt, took| {
            _ = b.push(format!("attempt {} {attempt} in {took:?}", attempt.number()))
        })
        .on_retry(move |attempt, delay| {
            _ = c.push(format!("retry {:?} {delay:?}", attempt.retry_after()))
        })
        .on_give_up(move |attempt, stats| {
            _ = d.push(format!("give up {attempt} {:?}", stats.reason()))
        })
}

#[tokio::test(start_paused = true)]
async fn hooks_run_in_order_and_see_the_real_delay() {
    let (log, server) =
        (Log::new(), mock([status(429).header("retry-after", "60").after(ms(5)), hang()]));
    server
        .via(observed(steady().retries(1).attempt_timeout(secs(10)), &log), get())
        .await
        .unwrap_err();
    let expected = [
        "request 1 /",
        "attempt 1 429 Too Many Requests in 5ms",
        "retry Some(60s) 20s",
        "request 2 /",
        "attempt 2 timed out after 10s (set by `attempt_timeout`) in 10s",
        "give up timed out after 10s (set by `attempt_timeout`) RetriesExhausted",
    ];
    assert_eq!(log.take(), expected);

    let response = mock([status(200)]).via(observed(steady(), &log), get()).await.unwrap();
    assert_eq!(log.take(), ["request 1 /", "attempt 1 200 OK in 0ns"]);
    assert!(response.extensions().is_empty());
}

#[tokio::test(start_paused = true)]
async fn prepare_retry_runs_after_the_wait_on_a_fresh_head() {
    let (log, server) = (Log::new(), mock([status(503), status(502), status(200)]));
    let clock = server.clone();
    let layer = observed(steady(), &log).prepare_retry(move |mut head, previous| {
        let note = format!("{} at {:?}", previous.status().unwrap().as_u16(), clock.elapsed());
        async move {
            head.headers.append("x-note", note.parse()?);
            head.uri = "http://b.test/mirror".parse()?;
            Ok(head)
        }
    });
    server.via(layer, get()).await.unwrap();
    assert_eq!(server.headers("x-note"), ["", "503 at 300ms", "502 at 900ms"]);
    assert_eq!(
        server.seen.map(|seen| seen.head.uri.host().unwrap().to_owned()),
        ["a.test", "b.test", "b.test"]
    );
    assert!(log.take().contains(&"request 3 /mirror".to_owned()));
}

struct Expired;

impl Policy for Expired {
    fn classify(&self, attempt: &Attempt<'_>) -> Verdict {
        match attempt.status() {
            Some(StatusCode::UNAUTHORIZED) => Verdict::Transient { delay: None, unprocessed: true },
            _ => DefaultPolicy::new().classify(attempt),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn twenty_calls_share_one_token_refresh() {
    let (token, refreshes) = (Arc::new(tokio::sync::OnceCell::new()), Log::new());
    let counted = refreshes.clone();
    let layer = RetryLayer::new(Expired)
        .unsafe_methods(UnsafeMethods::WhenUnprocessed)
        .prepare_retry(move |mut head, _| {
            let (token, refreshes) = (token.clone(), counted.clone());
            async move {
                let refresh = async || {
                    refreshes.push(());
                    sleep(ms(500)).await;
                    "fresh"
                };
                head.headers.insert("authorization", token.get_or_init(refresh).await.parse()?);
                Ok(head)
            }
        });
    let reads = mock([status(503), status(503), status(503), status(200)]);
    let client = layer.layer(service_fn(async |request: Request<Body>| {
        match request.headers().get("authorization") {
            None => status(401).run().await,
            Some(_) if request.method() == Method::GET => reads.clone().oneshot(request).await,
            Some(_) => status(200).run().await,
        }
    }));
    let results =
        join_all((0..20).map(|n| client.send(if n % 2 == 0 { get() } else { post() }))).await;
    assert!(results.into_iter().all(|result| result.unwrap().status() == 200));
    assert_eq!((refreshes.len(), reads.sent()), (1, 13));
}

#[tokio::test(start_paused = true)]
async fn a_failed_refresh_ends_the_call_with_its_error() {
    let layer = RetryLayer::new(Expired).prepare_retry(|_, _| async { Err("no token".into()) });
    for layer in [layer.clone(), layer.return_last_response()] {
        let server = mock([status(401)]);
        let error = server.via(layer, get()).await.unwrap_err();
        assert_eq!(
            chain(&error),
            "gave up after 1 attempt: 401 Unauthorized (prepare_retry failed) > no token"
        );
        assert_eq!((server.sent(), error.reason()), (1, StopReason::PrepareFailed));
    }
}

#[cfg(feature = "tracing")]
#[tokio::test(start_paused = true)]
async fn logs_use_opentelemetry_names_and_nothing_printed_holds_a_secret() {
    #[derive(Clone)]
    struct Lines(Log<String>);
    impl io::Write for Lines {
        fn write(&mut self, line: &[u8]) -> io::Result<usize> {
            if std::thread::current().name().is_some_and(|test| test.contains("opentelemetry")) {
                self.0.push(String::from_utf8_lossy(line).into());
            }
            Ok(line.len())
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let (lines, printed) = (Lines(Log::new()), Log::new());
    let (writer, debugged) = (lines.clone(), printed.clone());
    // A scoped subscriber would race with other tests for tracing's cache of call sites.
    tracing_subscriber::fmt().with_writer(move || writer.clone()).init();

    let request = || {
        with_header(
            request(
                Method::PUT,
                "http://secret:secret@a.test:81/secret?secret",
                Body::from("secret"),
            ),
            "x-key",
            "secret",
        )
    };
    let leaky = [fail(|| "secret".into()), fail(|| io::Error::other("secret").into())];
    let server = mock(
        [status(503).header("set-cookie", "secret").body([data("secret")])]
            .into_iter()
            .chain(leaky),
    );
    let layer = steady().on_attempt(move |attempt, _| {
        _ = debugged.push(format!("{attempt} {attempt:?} {:?}", attempt.response()))
    });
    let error = server.via(layer.clone(), request()).await.unwrap_err();
    printed.push(format!(
        "{error} {error:?} {:?} {layer:?} {:?}",
        error.stats(),
        layer.layer(server).send(request())
    ));

    let logged = lines.0.take();
    assert_eq!(logged.len(), 4);
    let fields = "http.request.method=PUT server.address=\"a.test\" server.port=81 http.response.status_code=503 http.request.resend_count=0 error.type=\"503\" wait=300ms elapsed=300ms";
    assert!(logged[0].contains("INFO") && logged[0].contains(fields), "{logged:?}");
    assert!(
        logged[3].contains("WARN") && logged[3].contains("http.request.resend_count=3"),
        "{logged:?}"
    );
    assert!(!logged.iter().chain(&printed.take()).any(|line| line.contains("secret")));

    tokio::time::timeout(ms(1), mock([hang()]).via(steady(), get())).await.unwrap_err();
    assert_eq!(lines.0.len(), 0, "a cancelled call logs nothing");

    let member = |url| Endpoint::new(url).header("api-key", "secret");
    let group = Endpoints::in_order(["http://a.test/secret", "http://b.test/secret"].map(member));
    let (layer, server) = (steady().endpoints(group.unwrap()), mock([status(503)]));
    for _ in 0..5 {
        server.via(layer.clone(), Request::new(Body::empty())).await.unwrap_err();
    }
    let logged = lines.0.take().concat();
    assert!(
        logged.contains("retrying at http://b.test") && logged.contains("put aside"),
        "{logged}"
    );
    assert!(!logged.contains("secret"), "{logged}");

    // An outage logs the retries that are sent, and each change of state once.
    let (dead, layer) = (mock([status(503)]), steady());
    let ipv6 = || crate::support::request(Method::GET, "https://[::1]/", Body::empty());
    join_all((0..300).map(|_| dead.via(layer.clone(), ipv6()))).await;
    mock([status(200)]).via(layer.clone(), ipv6()).await.unwrap();
    join_all(
        (0..5).map(async |_| mock([status(429), status(200)]).via(layer.clone(), ipv6()).await),
    )
    .await;
    let logged = lines.0.take();
    let count = |text| logged.iter().filter(|line| line.contains(text)).count();
    assert_eq!(count("retrying: 503"), dead.sent() - 300);
    assert_eq!(["is down", "is back", "is limiting"].map(count), [1, 1, 1]);
    assert!(logged[0].contains("server.address=\"::1\" server.port=443"), "{}", logged[0]);

    let (throttled, closed) =
        (steady().throttle(), mock([status(429).header("retry-after", "9"), status(200)]));
    join_all([0, 10].map(async |start| {
        sleep(ms(start)).await;
        closed.via(throttled.clone(), get()).await.unwrap();
    }))
    .await;
    let logged = lines.0.take().concat();
    assert!(
        logged.contains("waiting 9s, as the host has asked")
            && logged.contains("waiting for the host's rate limit"),
        "{logged}"
    );

    steady().retries(1).retrier().run(async || Err::<(), _>("secret"), |_| true).await.unwrap_err();
    let logged = lines.0.take();
    assert!(
        logged.len() == 2
            && logged.iter().all(|line| !line.contains("GET") && !line.contains("secret"))
    );
}

#[tokio::test(start_paused = true)]
async fn layers_below_see_the_resend_count_and_hooks_the_time_left() {
    let server = mock([status(503)]);
    let layer = steady().deadline(secs(5)).prepare_retry(|mut head, previous| {
        head.headers.insert("x-left", (previous.time_left().unwrap().as_millis() as u64).into());
        async { Ok(head) }
    });
    server.via(layer.retries(2), get()).await.unwrap_err();
    assert_eq!(server.headers("x-left"), ["", "4700", "4100"]);
    let counts = server.seen.map(|seen| seen.head.extensions.get().copied());
    assert_eq!(counts, [None, Some(ResendCount(1)), Some(ResendCount(2))]);
}

#[tokio::test(start_paused = true)]
async fn every_call_ends_exactly_once_even_if_it_is_cancelled() {
    let ends = Log::new();
    let log = ends.clone();
    let layer = steady().on_end(move |_, stats| {
        _ = log.push((stats.reason(), stats.attempts(), stats.abandoned_an_attempt()))
    });
    for step in [
        status(200),
        fail(|| tower::load_shed::error::Overloaded::new().into()),
        status(503),
        hang(),
    ] {
        _ = tokio::time::timeout(ms(100), mock([step]).via(layer.clone(), get())).await;
    }
    drop(tower::Service::call(&mut layer.layer(mock([hang()])), get()));
    use StopReason::*;
    let expected = [
        (Success, 1, false),
        (Permanent, 1, false),
        (Cancelled, 1, false),
        (Cancelled, 1, true),
        (Cancelled, 1, true),
    ];
    assert_eq!(ends.take(), expected);
}

#[tokio::test(start_paused = true)]
async fn prepare_retry_sees_a_response_that_is_held_for_the_caller() {
    let seen = Log::new();
    let log = seen.clone();
    let layer = steady().return_last_response().prepare_retry(move |head, previous| {
        log.push(previous.status());
        async { Ok(head) }
    });
    mock([status(503), status(200)]).via(layer, get()).await.unwrap();
    assert_eq!(seen.take(), [Some(StatusCode::SERVICE_UNAVAILABLE)]);
}

#[tokio::test(start_paused = true)]
async fn each_hook_that_watches_hears_of_a_first_try_on_its_own() {
    let log = Log::new();
    let [a, b, c] = [(); 3].map(|()| log.clone());
    for layer in [
        steady().on_request(move |_, number| _ = a.push(number as usize)),
        steady().on_attempt(move |attempt, _| _ = b.push(attempt.number() as usize)),
        steady().on_end(move |_, stats| _ = c.push(stats.history().len())),
    ] {
        mock([status(200)]).via(layer, get()).await.unwrap();
        assert_eq!(log.take(), [1]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hook_sees_the_layers_timeout_as_towers_elapsed() {
    let layer = steady().attempt_timeout(secs(1)).retry_if(|attempt| {
        attempt.error().is_some_and(|error| error.is::<tower::timeout::error::Elapsed>())
    });
    mock([hang(), status(200)]).via(layer, get()).await.unwrap();
}
