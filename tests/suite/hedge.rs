//! When a hedge is sent, and which copy wins.

use crate::support::*;

fn at_50() -> HedgeLayer {
    HedgeLayer::default().fixed_delay(ms(50))
}

/// The status, the winner and the time of one call.
async fn race(
    layer: HedgeLayer,
    request: Request<Body>,
    script: [Step; 2],
) -> (u16, Option<Hedged>, u128) {
    let server = mock(script);
    let response = layer.layer(server.clone()).oneshot(request).await.unwrap();
    assert_eq!(server.running(), 0, "the loser is dropped");
    let hedged = response.extensions().get().copied();
    assert_eq!(server.sent(), 1 + usize::from(hedged.is_some()));
    (response.status().as_u16(), hedged, server.elapsed().as_millis())
}

fn slow(code: u16) -> Step {
    status(code).after(ms(200))
}

#[tokio::test(start_paused = true)]
async fn the_first_good_answer_wins() {
    assert_eq!(race(at_50(), get(), [status(200).after(ms(49)), hang()]).await, (200, None, 49));
    assert_eq!(
        race(at_50(), get(), [hang(), status(404).after(ms(10))]).await,
        (404, Some(Hedged::HedgeWon), 60)
    );
    assert_eq!(race(at_50(), get(), [slow(200), hang()]).await, (200, Some(Hedged::FirstWon), 200));
}

#[tokio::test(start_paused = true)]
async fn a_quick_failure_does_not_beat_the_other_copy() {
    for failure in [status(503), reset(), refused()] {
        assert_eq!(
            race(at_50(), get(), [slow(200), failure.clone()]).await,
            (200, Some(Hedged::FirstWon), 200)
        );
        assert_eq!(
            race(at_50(), get(), [failure.after(ms(60)), slow(200)]).await,
            (200, Some(Hedged::HedgeWon), 250)
        );
    }
    assert_eq!(race(at_50(), get(), [slow(503), reset()]).await.0, 503);
    assert_eq!(race(at_50(), get(), [slow(503), status(502)]).await.0, 502);
    assert_eq!(race(at_50(), get(), [status(503), status(200)]).await, (503, None, 0));
    let custom = at_50().policy(DefaultPolicy::new().statuses([StatusCode::FORBIDDEN]));
    assert_eq!(race(custom, get(), [slow(200), status(403)]).await.0, 200);
}

#[tokio::test(start_paused = true)]
async fn of_two_errors_the_one_that_may_have_been_processed_is_returned() {
    let error =
        at_50().layer(mock([reset().after(ms(200)), refused()])).oneshot(get()).await.unwrap_err();
    assert_eq!(error.to_string(), "connection reset");
}

#[tokio::test(start_paused = true)]
async fn only_safe_requests_are_hedged_unless_writes_are_asked_for() {
    let method = |method| request(method, "http://a.test/", Body::empty());
    let marked = |request, safe| with(request, RetryOptions::new().safe_to_repeat(safe));
    let factory = || BodyFactory::new(async || Ok(Body::empty()));
    let requests = || {
        [
            (method(Method::HEAD), [true, true]),
            (method(Method::PUT), [false, true]),
            (marked(post(), true), [false, true]),
            (post(), [false, false]),
            (marked(get(), false), [false, false]),
            (marked(method(Method::CONNECT), true), [false, false]),
            (with_header(get(), "upgrade", "websocket"), [false, false]),
            (with(get(), factory()), [false, false]),
        ]
    };
    for writes in [false, true] {
        for (n, (request, hedged)) in requests().into_iter().enumerate() {
            let layer = if writes { at_50().hedge_writes() } else { at_50() };
            assert_eq!(
                race(layer, request, [slow(200), status(200)]).await.1.is_some(),
                hedged[usize::from(writes)],
                "{n}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_delete_beats_its_copys_quick_404() {
    let delete = || request(Method::DELETE, "/", Body::empty());
    assert_eq!(
        race(at_50().hedge_writes(), delete(), [slow(204), status(404)]).await,
        (204, Some(Hedged::FirstWon), 200)
    );
    assert_eq!(race(at_50().hedge_writes(), delete(), [slow(503), status(404)]).await.0, 404);
    assert_eq!(race(at_50().hedge_writes(), delete(), [hang(), status(204)]).await.2, 50);
}

#[tokio::test(start_paused = true)]
async fn both_copies_read_a_streamed_body_whole() {
    let body = || {
        streamed([
            data("ab"),
            Piece::Pause(ms(100)),
            data("cd"),
            Piece::Pause(ms(10)),
            Piece::Trailers(checksum()),
        ])
    };
    let server = mock([slow(200)]);
    at_50().hedge_writes().layer(server.clone()).oneshot(put(body())).await.unwrap();
    assert_eq!(
        server.seen.map(|seen| seen.body.bytes == b"abcd" && seen.body.trailers.is_some()),
        [true; 2]
    );

    let too_long = put(streamed([data("ab"), data("cd")]));
    assert_eq!(
        race(at_50().hedge_writes().replay_limit(3), too_long, [slow(200), status(200)]).await.1,
        None
    );
    let broken = put(streamed([data("ab"), Piece::Pause(ms(100)), CUT]));
    let error = at_50().hedge_writes().layer(server).oneshot(broken).await.unwrap_err();
    assert_eq!(error.to_string(), "the source broke");

    // Only one copy can be given an error of this type.
    let broken = play([data("ab"), Piece::Pause(ms(100)), CUT]).map_err(|_| std::fmt::Error);
    let hedging = at_50().hedge_writes().layer(mock([slow(200)])).oneshot(put(broken.boxed()));
    tokio::time::timeout(secs(1), hedging).await.unwrap().unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn the_winners_upload_goes_on_and_the_losers_is_cut() {
    for winner in [0, 1] {
        let bodies = Log::new();
        let log = bodies.clone();
        let server = service_fn(move |request: Request<Body>| {
            if log.push(request.into_body()) == winner { slow(200) } else { hang() }.run()
        });
        at_50()
            .hedge_writes()
            .layer(server)
            .oneshot(put(streamed([data("a"), data("b")])))
            .await
            .unwrap();
        for (n, body) in bodies.take().into_iter().enumerate() {
            assert_eq!(Read::all(body).await.clean_end, n == winner);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_first_copy_runs_while_the_hedge_waits_for_a_permit() {
    let server = mock([slow(200)]);
    let client = ServiceBuilder::new().layer(at_50()).concurrency_limit(1).service(server.clone());
    for _ in 0..2 {
        client.clone().oneshot(get()).await.unwrap();
    }
    assert_eq!(server.times(), [0, 200]);
}

#[tokio::test(start_paused = true)]
async fn extra_load_is_capped_even_after_a_calm() {
    for (share, calm, hedges) in [
        (0.1, 0, 20..=20),
        (0.5, 0, 100..=100),
        (0.0, 0, 0..=0),
        (1.0, 0, 200..=200),
        (0.1, 2000, 21..=100),
    ] {
        let server = mock(vec![status(200); calm].into_iter().chain([slow(200)]));
        let client = at_50().max_extra_load(share).layer(server.clone());
        for _ in 0..calm + 200 {
            client.clone().oneshot(get()).await.unwrap();
        }
        assert!(hedges.contains(&(server.sent() - calm - 200)), "{share}: {}", server.sent());
    }
}

#[tokio::test(start_paused = true)]
async fn the_delay_is_learned_for_each_host_from_its_answers() {
    let layer = HedgeLayer::default();
    for n in 1..=20 {
        assert_eq!(race(layer.clone(), get(), [status(503), hang()]).await.1, None);
        assert_eq!(race(layer.clone(), get(), [status(200).after(ms(n)), hang()]).await.1, None);
    }
    let elsewhere = request(Method::GET, "http://b.test/", Body::empty());
    assert_eq!(race(layer.clone(), elsewhere, [slow(200), status(200)]).await.1, None);
    assert_eq!(
        race(layer, get(), [slow(200), status(200)]).await,
        (200, Some(Hedged::HedgeWon), 19)
    );
}

#[tokio::test(start_paused = true)]
async fn the_delay_settles_on_the_percentile_even_from_a_bad_seed() {
    for (percentile, expected) in [(0.95, 75..=125), (0.8, 350..=450)] {
        let mut rng = SmallRng::seed_from_u64(3);
        let latencies = (0..6000)
            .map(|n| status(200).after(ms(if n < 5 { 5000 } else { rng.random_range(1..=200) })));
        let client =
            HedgeLayer::default().percentile(percentile).max_extra_load(1.0).layer(mock(latencies));
        let mut hedges = 0;
        for n in 0..4000 {
            let response = client.clone().oneshot(get()).await.unwrap();
            hedges += usize::from(n >= 2000 && response.extensions().get::<Hedged>().is_some());
        }
        assert!(expected.contains(&hedges), "{hedges} of 2000 at {percentile}");
    }
}

#[tokio::test]
async fn a_hedge_overtakes_a_hung_request_on_real_connections() {
    for version in BOTH {
        let server = mock([hang(), status(200)]).serve();
        let response = at_50().layer(client(version)).oneshot(server.get()).await.unwrap();
        assert_eq!(response.extensions().get(), Some(&Hedged::HedgeWon));
    }
}

#[tokio::test(start_paused = true)]
async fn a_hedge_that_fails_never_harms_a_large_upload() {
    async fn check<B: Replayable<Data = Bytes> + Unpin + Send>(body: B, code: u16) {
        let copies = Log::new();
        let server = service_fn(move |request: Request<B>| {
            let (is_first, reading) = (copies.push(()) == 0, Read::all(request.into_body()));
            async move {
                if !is_first {
                    tokio::spawn(reading);
                    return status(code).after(ms(10)).run().await;
                }
                sleep(ms(200)).await;
                status(if reading.await.bytes == pattern(8 << 20) { 200 } else { 400 }).run().await
            }
        });
        let response =
            tokio::time::timeout(secs(5), at_50().hedge_writes().layer(server).oneshot(put(body)))
                .await;
        assert_eq!(response.unwrap().unwrap().status(), 200);
    }
    let large = || play((0..128).map(|n| data(pattern(8 << 20).slice(n << 16..(n + 1) << 16))));
    for code in [409, 503] {
        check(Body::new(large()), code).await;
        check(infallible(large()), code).await;
    }
}

/// Makes `calls` calls one after another, and gives the numbers of those that were hedged.
async fn hedged_of(
    layer: &HedgeLayer,
    calls: usize,
    latency: impl Fn(usize, bool) -> u64,
) -> Vec<usize> {
    let mut hedged = Vec::new();
    for n in 0..calls {
        let server = mock([true, false].map(|first| status(200).after(ms(latency(n, first)))));
        layer.layer(server.clone()).oneshot(get()).await.unwrap();
        hedged.extend((server.sent() > 1).then_some(n));
    }
    hedged
}

#[tokio::test(start_paused = true)]
async fn hedging_is_soon_back_after_a_stall_of_a_thousand_calls() {
    let (layer, usual) = (HedgeLayer::default(), |n: usize, first| {
        if first && n.is_multiple_of(50) { 500 } else { 10 + n as u64 % 7 }
    });
    hedged_of(&layer, 2000, usual).await;
    let stalled = layer.layer(mock([status(200).after(ms(300))]));
    futures_util::future::join_all((0..1000).map(|_| stalled.clone().oneshot(get()))).await;
    let hedged = hedged_of(&layer, 1500, usual).await;
    assert!((1000..1500).step_by(50).all(|slow| hedged.contains(&slow)), "{hedged:?}");
}

#[tokio::test(start_paused = true)]
async fn hedges_that_never_win_die_down() {
    let latency = |n: usize, _| if n.is_multiple_of(25) { 2000 } else { 10 + n as u64 % 7 };
    let hedged = hedged_of(&HedgeLayer::default(), 10_000, latency).await;
    let slow = hedged.iter().filter(|&&n| n < 5000 && n.is_multiple_of(25)).count();
    assert!(slow <= 100, "{slow} of the first 200 slow calls");
    assert!(hedged.iter().filter(|&&n| n >= 5000).count() <= 15, "{}", hedged.len());
}
