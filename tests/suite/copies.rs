//! A silent read gets a copy beside it, and a silent write is left alone.

use futures_util::future::join_all;
use reqwest_middleware::{ClientBuilder, Next};

use crate::support::*;

fn slow(code: u16, seconds: u64) -> Step {
    status(code).after(secs(seconds))
}

fn at(path: &str) -> Request<Body> {
    request(Method::GET, &format!("http://a.test/{path}"), Body::empty())
}

#[tokio::test(start_paused = true)]
async fn a_hung_read_gets_three_copies_and_ends_after_two_minutes() {
    let server = mock([hang()]);
    let error = server.via(steady(), get()).await.unwrap_err();
    assert_eq!((server.times(), server.elapsed()), (vec![0, 10_000, 30_000, 70_000], secs(120)));
    assert_eq!((server.seen.map(|seen| seen.overlap), server.running()), (vec![0, 1, 2, 3], 0));
    assert_eq!(
        error.to_string(),
        "gave up after 4 attempts: timed out after 120s without progress (the default; see `deadline`)"
    );
    let durations = error.stats().history().iter().map(|attempt| attempt.duration().as_secs());
    assert_eq!(Vec::from_iter(durations), [120, 110, 90, 50]);
    assert!(error.is_timeout() && error.source().unwrap().is::<tower::timeout::error::Elapsed>());
}

#[tokio::test(start_paused = true)]
async fn a_success_wins_a_failure_is_retried_and_any_other_answer_waits() {
    for (script, code, seconds) in [
        (vec![slow(200, 45)], 200, 45),
        (vec![hang(), slow(200, 1)], 200, 11),
        (vec![hang(), status(503), status(200)], 200, 10),
        (vec![slow(503, 12), hang(), status(200)], 200, 12),
        (vec![slow(200, 100), status(503)], 200, 100),
        (vec![slow(200, 25), status(409)], 200, 25),
        (vec![slow(404, 12), slow(200, 5)], 200, 15),
        (vec![slow(404, 25), status(409)], 404, 25),
        (vec![slow(404, 12), slow(409, 5)], 404, 15),
        (vec![slow(503, 25), status(409), status(404)], 404, 25),
        (vec![slow(503, 25), status(409), status(503)], 409, 25),
        (vec![hang(), status(404)], 404, 120),
    ] {
        let server = mock(script);
        let response = server.via(steady(), get()).await.unwrap();
        let seen = (response.status().as_u16(), server.elapsed().as_secs(), server.running());
        assert_eq!(seen, (code, seconds, 0), "{:?}", server.times());
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_poll_needs_only_a_deadline() {
    let server = mock([slow(200, 300)]);
    server.via(steady().deadline(secs(330)), get()).await.unwrap();
    assert_eq!(server.elapsed(), secs(300));
}

struct StopsAt418;

impl Policy for StopsAt418 {
    fn classify(&self, attempt: &Attempt<'_>) -> Verdict {
        match attempt.status() {
            Some(StatusCode::IM_A_TEAPOT) => Verdict::Stop("a teapot".into()),
            _ => DefaultPolicy::new().classify(attempt),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn trouble_with_a_copy_does_not_harm_the_first_attempt() {
    let server = || mock([slow(200, 50), status(418)]);
    let failing_hook = steady().prepare_retry(|_, _| async { Err("no token".into()) });
    let hung_hook = steady().prepare_retry(|_, _| std::future::pending());
    let limited = || ServiceBuilder::new().layer(steady());
    for result in [
        server().via(failing_hook, get()).await,
        server().via(hung_hook, get()).await,
        server().via(RetryLayer::new(StopsAt418), get()).await,
        limited().concurrency_limit(1).service(server()).send(get()).await,
        limited().load_shed().concurrency_limit(1).service(server()).send(get()).await,
    ] {
        assert_eq!(result.unwrap().status(), 200);
    }
}

#[tokio::test(start_paused = true)]
async fn a_copy_that_waited_for_a_permit_does_not_keep_it_through_a_backoff() {
    let server = mock([slow(503, 12).header("retry-after", "15"), status(200)]);
    let client = ServiceBuilder::new().layer(steady()).concurrency_limit(1).service(server.clone());
    let other = async {
        sleep(secs(13)).await;
        client.send(get()).await
    };
    assert!(matches!(tokio::join!(client.send(get()), other), (Ok(_), Ok(_))));
    assert_eq!(server.times(), [0, 13_000, 27_000]);
}

#[tokio::test(start_paused = true)]
async fn both_attempts_read_a_streamed_body_whole_and_a_factory_gets_no_copy() {
    let body = || streamed([data("ab"), data("cd"), Piece::Trailers(checksum())]);
    let server = mock([hang(), status(503), status(200)]);
    server.via(steady(), query(body())).await.unwrap();
    let whole = Read { bytes: b"abcd".into(), trailers: Some(checksum()), clean_end: true };
    assert_eq!(server.seen.map(|seen| seen.body == whole), [true; 3]);

    let (server, factory) =
        (mock([slow(200, 50)]), BodyFactory::new(move || async move { Ok(body()) }));
    server.via(steady(), with(query(body()), factory)).await.unwrap();
    assert_eq!(server.sent(), 1);
}

#[tokio::test(start_paused = true)]
async fn hooks_and_stats_tell_of_attempts_that_overlap_and_lose() {
    let log = Log::new();
    let [a, b, c, d] = [(); 4].map(|()| log.clone());
    let layer = steady()
        .on_request(move |_, number| _ = a.push(format!("send {number}")))
        .on_attempt(move |it, took| _ = b.push(format!("end {} {it} {took:?}", it.number())))
        .on_retry(move |it, delay| _ = c.push(format!("retry {} {it} {delay:?}", it.number())))
        .prepare_retry(move |head, previous| {
            d.push(format!("prepare {} {}", previous.number(), previous.is_timeout()));
            async { Ok(head) }
        });
    let response = mock([hang(), slow(200, 2)]).via(layer, get()).await.unwrap();
    let lost = "dropped, since another attempt succeeded";
    let expected = ["send 1", "retry 1 no answer yet after 10s 0ns", "prepare 1 true", "send 2"];
    assert_eq!(
        log.take(),
        [&expected[..], &["end 2 200 OK 2s", &format!("end 1 {lost} 12s")]].concat()
    );
    let history = stats(&response).history().iter().map(ToString::to_string);
    assert_eq!(Vec::from_iter(history), [lost, "200 OK"]);
    assert!(stats(&response).earlier_attempt_may_have_applied());
}

/// After how many seconds a GET of `path` whose first attempt hangs gets its copy.
async fn copied_after(layer: &RetryLayer, path: &str) -> u128 {
    let server = mock([hang(), status(200)]);
    server.via(layer.clone(), at(path)).await.unwrap();
    server.times()[1] / 1000
}

#[tokio::test(start_paused = true)]
async fn a_slow_path_gets_longer_for_ten_minutes_and_eight_make_the_host_slow() {
    let layer = steady();
    let answer = async |path: &str, seconds| {
        // With a body that follows the head, as on a real socket.
        let server = mock([slow(200, seconds).body([data("a"), Piece::Pause(ms(1)), data("b")])]);
        let client = layer.clone().retries(0).layer(BufferResponseLayer::default().layer(server));
        client.send(at(path)).await.unwrap();
    };
    answer("slow?1", 55).await;
    for _ in 0..100 {
        answer("slow", 0).await;
    }
    assert_eq!(
        [copied_after(&layer, "slow?2").await, copied_after(&layer, "other").await],
        [110, 10]
    );
    let hung = mock([hang()]);
    hung.via(layer.clone().retries(0), at("slow")).await.unwrap_err();
    assert_eq!(hung.elapsed(), secs(165));

    sleep(secs(10 * 60)).await;
    assert_eq!(copied_after(&layer, "slow").await, 10);
    for path in 0..8 {
        assert_eq!(copied_after(&layer, "other").await, 10);
        answer(&path.to_string(), 20).await;
    }
    assert_eq!(copied_after(&layer, "other").await, 40);
}

#[tokio::test(start_paused = true)]
async fn a_failure_a_slow_source_and_an_idle_caller_do_not_make_a_path_slow() {
    let layer = steady();
    mock([slow(504, 60)]).via(layer.clone().retries(0), get()).await.unwrap_err();
    let late = streamed([data("a"), Piece::Pause(secs(55)), data("b")]);
    mock([status(200)]).via(layer.clone(), put(late)).await.unwrap();
    let mut idle = Box::pin(layer.layer(mock([slow(200, 1)])).send(get()));
    assert!(futures_util::poll!(&mut idle).is_pending());
    sleep(secs(55)).await;
    idle.await.unwrap();
    assert_eq!(copied_after(&layer, "").await, 10);
}

#[tokio::test(start_paused = true)]
async fn a_host_that_never_answers_gets_the_copies_of_one_call_a_minute() {
    let server = mock([hang()]);
    let client = steady().layer(server.clone());
    join_all((0..1000).map(|_| tokio::spawn(client.send(get())))).await;
    assert!(server.sent() <= 1006 && server.elapsed() == secs(120), "{}", server.sent());
}

/// Sends through hyper or reqwest, and gives the status.
async fn send(over_reqwest: bool, version: Http, requests: Vec<(Method, String)>) -> Vec<u16> {
    let hyper = RetryLayer::default().layer(client(version));
    let reqwest = reqwest::Client::builder().no_proxy();
    let reqwest = if version == Http::Two { reqwest.http2_prior_knowledge() } else { reqwest };
    let reqwest = ClientBuilder::new(reqwest.build().unwrap()).with(RetryLayer::default()).build();
    let mut statuses = Vec::new();
    for (method, url) in requests {
        statuses.push(match over_reqwest {
            true => reqwest.request(method, url).send().await.unwrap().status().as_u16(),
            false => {
                hyper.send(request(method, &url, Body::empty())).await.unwrap().status().into()
            }
        });
    }
    // The client stays, so that only the layer can have closed anything.
    tokio::spawn(async move {
        let _kept = (hyper, reqwest);
        sleep(secs(60)).await
    });
    statuses
}

#[tokio::test]
async fn on_real_sockets_a_read_is_rescued_and_writes_land_in_order() {
    let read = async |over_reqwest, version| {
        let script = mock([hang(), status(200)]);
        let url = script.serve().url;
        assert_eq!(send(over_reqwest, version, vec![(Method::GET, url)]).await, [200]);
        eventually("the loser is closed", || script.running() == 0).await;
    };
    let write = async |over_reqwest, version, method| {
        let landed = Log::new();
        let log = landed.clone();
        let server = serve(move |n, request| {
            let landed = log.clone();
            // The work goes on if its client leaves.
            let work = tokio::spawn(async move {
                sleep(ms(if n == 0 { 10_500 } else { 0 })).await;
                landed.push(request.uri().path().to_owned());
            });
            async { Ok(work.await.map(|()| Response::default())?) }
        });
        let requests = vec![(method, server.url.clone() + "v1"), (Method::PUT, server.url + "v2")];
        assert_eq!(send(over_reqwest, version, requests).await, [200, 200]);
        assert_eq!(landed.take(), ["/v1", "/v2"]);
    };
    let all = |(over_reqwest, version)| {
        let writes =
            [Method::PUT, Method::DELETE].map(|method| write(over_reqwest, version, method));
        futures_util::future::join(read(over_reqwest, version), join_all(writes))
    };
    join_all(BOTH.into_iter().flat_map(|version| [(false, version), (true, version)]).map(all))
        .await;
}

#[tokio::test(start_paused = true)]
async fn over_reqwest_the_extensions_are_the_winners() {
    #[derive(Clone)]
    struct Seconds([u64; 2]);
    fn answer<'a>(
        _: reqwest::Request,
        extensions: &'a mut http::Extensions,
        _: Next<'a>,
    ) -> futures_util::future::BoxFuture<'a, reqwest_middleware::Result<reqwest::Response>> {
        let attempt = extensions.get().map_or(0, |&ResendCount(resends)| resends as usize);
        let takes = secs(extensions.get::<Seconds>().unwrap().0[attempt]);
        extensions.insert(attempt);
        Box::pin(async move {
            sleep(takes).await;
            Ok(Response::new("").into())
        })
    }
    for (seconds, winner) in [([15, 9], 0usize), ([25, 1], 1)] {
        let client = ClientBuilder::new(reqwest::Client::new()).with(steady()).with(answer).build();
        let (request, mut extensions) =
            (client.get("http://a.test/").build(), http::Extensions::new());
        extensions.insert(Seconds(seconds));
        client.execute_with_extensions(request.unwrap(), &mut extensions).await.unwrap();
        assert_eq!(extensions.get(), Some(&winner));
    }
}

#[tokio::test(start_paused = true)]
async fn one_prompt_copy_frees_a_crowd_that_hangs_but_not_an_attempt_that_moves_again() {
    let (layer, servers) = (steady(), [(); 200].map(|()| mock([hang(), slow(200, 3)])));
    let trickle = (0..20).flat_map(|_| [data("a"), Piece::Pause(secs(3))]);
    let late = mock([
        status(200).body(Vec::from_iter([Piece::Pause(secs(11))].into_iter().chain(trickle)))
    ]);
    let crowd = join_all(
        servers.iter().map(|server| tokio::spawn(layer.layer(server.clone()).send(get()))),
    );
    sleep(ms(1)).await;
    layer.layer(BufferResponseLayer::default().layer(late.clone())).send(get()).await.unwrap();
    assert!(crowd.await.iter().flatten().all(Result::is_ok) && late.sent() == 1);
    assert!(servers.iter().all(|server| server.times()[1] < 60_000));
}

#[tokio::test(start_paused = true)]
async fn a_copy_that_outlives_the_first_attempt_has_a_whole_silence_of_its_own() {
    let server = mock([slow(503, 100), hang()]);
    server.via(steady().retries(1), get()).await.unwrap_err();
    assert_eq!((server.times(), server.elapsed()), (vec![0, 10_000], secs(130)));
}

#[tokio::test(start_paused = true)]
async fn after_a_policy_has_stopped_the_call_nothing_more_is_sent() {
    let server = mock([slow(503, 15), status(418)]);
    let error = server.via(RetryLayer::new(StopsAt418), get()).await.unwrap_err();
    assert_eq!((error.reason(), server.sent()), (StopReason::Policy, 2));
}

#[tokio::test(start_paused = true)]
async fn without_passes_a_host_that_has_given_no_quick_answer_gets_no_copy() {
    let server = mock([hang()]);
    server.via(steady().budget(Budget::default().passes(0)), get()).await.unwrap_err();
    assert_eq!(server.sent(), 1);
}

#[tokio::test(start_paused = true)]
async fn without_the_budget_every_silent_read_gets_its_copies() {
    let server = mock([hang()]);
    let client = steady().no_budget().layer(server.clone());
    join_all((0..50).map(|_| client.send(get()))).await;
    assert_eq!(server.sent(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_slow_answer_long_ago_does_not_add_to_one_now() {
    let layer = steady().retries(0);
    mock([slow(200, 100)]).via(layer.clone(), at("old")).await.unwrap();
    // Silences keep the host in mind meanwhile.
    for _ in 0..4 {
        sleep(secs(200)).await;
        copied_after(&layer.clone().retries(1), "other").await;
    }
    assert_eq!(copied_after(&layer.clone().retries(1), "old").await, 10);
    mock([slow(200, 20)]).via(layer.clone(), at("new")).await.unwrap();
    let layer = layer.retries(1);
    assert_eq!([copied_after(&layer, "new").await, copied_after(&layer, "old").await], [40, 10]);
}
