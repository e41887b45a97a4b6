//! Replay, factories and progress, on the paused clock.

use crate::support::*;

fn frames(count: usize, len: usize) -> Vec<Piece> {
    let all = pattern(count * len);
    (0..count).map(|n| data(all.slice(n * len..(n + 1) * len))).collect()
}

fn slow(frames: usize) -> Body {
    streamed((0..frames).flat_map(|_| [Piece::Pause(secs(9)), data("x")]))
}

/// A request whose factory makes each of `bodies` in turn, and then fails.
async fn from_factory(head: http::request::Builder, mut bodies: Vec<Body>) -> Request<Body> {
    bodies.reverse();
    let bodies = Mutex::new(bodies);
    let factory = BodyFactory::new(move || {
        std::future::ready(bodies.lock().unwrap().pop().ok_or("no more".into()))
    });
    factory.request(head.method("PUT")).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn every_boxed_body_is_replayed_with_its_trailers() {
    async fn check(body: impl Replayable<Data = Bytes> + Unpin + Send) {
        let server = mock([status(503), reset(), status(200)]);
        server.via(steady(), put(body)).await.unwrap();
        let expected = Read { bytes: b"ab".into(), trailers: Some(checksum()), clean_end: true };
        assert_eq!(server.seen.map(|seen| seen.body == expected), [true; 3]);
    }
    let source =
        || play([data("a"), data(""), Piece::Pause(ms(1)), data("b"), Piece::Trailers(checksum())]);
    check(source()).await;
    check(source().boxed_unsync()).await;
    check(infallible(source())).await;
    check(Body::new(source())).await;
    check(ReplayBody::new(source())).await;
}

#[tokio::test(start_paused = true)]
async fn the_limit_is_inclusive_and_a_longer_upload_goes_on() {
    for (layer, limit) in [(steady(), 2 << 20), (steady().replay_limit(1024), 1024)] {
        let server = mock([status(503), status(200)]);
        server.via(layer.clone(), put(streamed(frames(4, limit / 4)))).await.unwrap();
        assert_eq!(server.seen.map(|seen| seen.body.bytes == pattern(limit)), [true; 2]);

        let server = mock([status(503)]);
        let error = server
            .via(layer, put(streamed([frames(4, limit / 4), vec![data("x")]].concat())))
            .await
            .unwrap_err();
        assert_eq!(
            (error.reason(), error.status().unwrap().as_u16()),
            (StopReason::BodyTooLarge, 503)
        );
        assert_eq!(server.seen.map(|seen| seen.body.bytes.len()), [limit + 1]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_limit_counts_what_was_read_and_not_what_was_declared() {
    let server = mock([status(503), status(200)]);
    server
        .via(steady().replay_limit(10), put(Body::new(Claiming(play(frames(2, 5)), u64::MAX))))
        .await
        .unwrap();
    let error = mock([status(503)])
        .via(steady().replay_limit(10), put(Body::new(Claiming(play(frames(3, 5)), 1))))
        .await;
    assert_eq!(error.unwrap_err().reason(), StopReason::BodyTooLarge);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_is_one_buffer_is_replayed_by_reference_at_any_size() {
    let whole = pattern(1000);
    for body in [Body::from(whole.clone()), streamed([data(whole.clone())])] {
        let addresses = Log::new();
        let server = service_fn(async |request: Request<Body>| {
            addresses.push(request.into_body().collect().await?.to_bytes().as_ptr());
            status(503).run().await
        });
        steady().replay_limit(0).layer(server).send(put(body)).await.unwrap_err();
        assert_eq!(addresses.take(), [whole.as_ptr(); 4]);
    }
}

#[tokio::test(start_paused = true)]
async fn each_attempt_reports_the_original_size_less_what_it_has_yielded() {
    let hints = Log::new();
    let server = service_fn(async |request: Request<Body>| {
        let mut body = request.into_body();
        let before = body.size_hint().exact();
        let len = body.frame().await.unwrap()?.into_data().unwrap().len() as u64;
        hints.push((before, body.size_hint().exact().map(|rest| rest + len)));
        status(503).run().await
    });
    steady()
        .layer(server)
        .send(put(Body::new(Claiming(play(frames(2, 5)), 10))))
        .await
        .unwrap_err();
    assert_eq!(hints.take(), [(Some(10), Some(10)); 4]);
}

#[tokio::test(start_paused = true)]
async fn a_moving_upload_may_take_an_hour() {
    for method in [Method::POST, Method::PUT] {
        let server = mock([status(200)]);
        server.via(steady(), request(method, "/", slow(400))).await.unwrap();
        assert_eq!((server.sent(), server.elapsed()), (1, secs(3600)));
    }
    let server = mock([status(503), status(200)]);
    server.via(steady(), put(slow(400))).await.unwrap();
    assert_eq!(server.times(), [0, 3_600_300]);
}

#[tokio::test(start_paused = true)]
async fn a_stalled_source_is_timed_from_its_last_frame_and_is_no_reason_to_retry() {
    for (layer, method, seconds) in [
        (steady().attempt_timeout(secs(10)), Method::POST, 24),
        (steady(), Method::QUERY, 134),
        (steady(), Method::POST, 614),
    ] {
        let body =
            streamed([Piece::Pause(secs(7)), data("x"), Piece::Pause(secs(7)), data("y"), STALL]);
        let error = mock([status(200)]).via(layer, request(method, "/", body)).await.unwrap_err();
        assert_eq!(
            (error.stats().elapsed(), error.is_timeout(), error.attempts()),
            (secs(seconds), true, 1)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn empty_frames_are_not_progress() {
    for (layer, seconds) in [(steady().retries(0).attempt_timeout(secs(10)), 10), (steady(), 600)] {
        let body = streamed((0..10_000).flat_map(|_| [Piece::Pause(secs(1)), data("")]));
        let error = mock([status(200)]).via(layer, put(body)).await.unwrap_err();
        assert_eq!((error.stats().elapsed(), error.is_timeout()), (secs(seconds), true));
    }
}

#[tokio::test(start_paused = true)]
async fn a_factory_does_not_follow_a_303_to_its_get() {
    let server = mock([status(303).header("location", "/done"), status(503), status(200)]);
    let bodies = vec![Body::from("file"), Body::from("file")];
    let client = tower_http::follow_redirect::FollowRedirect::new(steady().layer(server.clone()));
    client
        .oneshot(from_factory(Request::builder().uri("http://a.test/"), bodies).await)
        .await
        .unwrap();
    assert_eq!(server.seen.map(|seen| seen.body.bytes.len()), [4, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_deadline_that_the_user_set_is_hard() {
    let error =
        mock([status(200)]).via(steady().deadline(secs(60)), put(slow(400))).await.unwrap_err();
    assert_eq!((error.stats().elapsed(), error.reason()), (secs(60), StopReason::Deadline));
}

#[tokio::test(start_paused = true)]
async fn a_source_that_panics_is_never_taken_for_finished() {
    let source = play([data("a"), CUT, data("b")]);
    let server = service_fn(async |request: Request<_>| {
        let clean =
            tokio::spawn(Read::all(request.into_body())).await.is_ok_and(|read| read.clean_end);
        status(if clean { 200 } else { 503 }).run().await
    });
    let error = steady().layer(server).send(put(infallible(source))).await.unwrap_err();
    assert_eq!((error.attempts(), error.reason()), (1, StopReason::BodyFailed));
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_call_cuts_off_its_upload() {
    let kept = Log::new();
    let server = service_fn(async |request: Request<Body>| {
        kept.push(request.into_body());
        status(503).run().await
    });
    tokio::time::timeout(ms(100), steady().layer(server).send(put(slow(400)))).await.unwrap_err();
    assert_eq!(Read::all(kept.take().remove(0)).await, Read::default());
}

#[tokio::test(start_paused = true)]
async fn a_factory_makes_each_attempts_body_at_any_size() {
    let request = from_factory(Request::builder(), (0..3).map(|_| slow(400)).collect()).await;
    let server = mock([status(503), reset(), status(200)]);
    server.via(steady().replay_limit(1), request).await.unwrap();
    assert_eq!(server.seen.map(|seen| seen.body.bytes.len()), [400; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_failing_factory_ends_the_call_with_its_error() {
    let request = from_factory(Request::builder(), vec![Body::from("once")]).await;
    let error = mock([status(503)]).via(steady(), request).await.unwrap_err();
    assert_eq!(chain(&error), "gave up after 1 attempt: the request body failed > no more");
}

#[tokio::test(start_paused = true)]
async fn a_factory_body_of_another_length_never_arrives_whole() {
    let unsized_body = |len| streamed(frames(len, 1));
    for second in [2, 4] {
        for bodies in [
            [Body::from(pattern(3)), Body::from(pattern(second))],
            [unsized_body(3), unsized_body(second)],
            [unsized_body(3), Body::from(pattern(second))],
        ] {
            let server = mock([status(503), status(200)]);
            let error = server
                .via(steady(), from_factory(Request::builder(), bodies.into()).await)
                .await
                .unwrap_err();
            assert!(
                error.to_string().ends_with("the body factory made a body of another length"),
                "{error}"
            );
            assert_eq!(
                server.seen.map(|seen| seen.body.clean_end).iter().filter(|&&clean| clean).count(),
                1
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_factory_body_is_held_to_the_declared_length_and_to_what_was_already_read() {
    for (head, first_reads) in
        [(Request::builder().header("content-length", 3), 0), (Request::builder(), 3)]
    {
        let reads = Mutex::new(vec![usize::MAX, first_reads]);
        let server = service_fn(async |request: Request<Body>| {
            let (frames, mut read) = (reads.lock().unwrap().pop().unwrap(), Read::default());
            read.more(&mut request.into_body(), frames).await;
            status(if read.clean_end { 200 } else { 503 }).run().await
        });
        let request =
            from_factory(head, vec![streamed(frames(3, 1)), streamed(frames(2, 1))]).await;
        assert_eq!(
            steady().layer(server).send(request).await.unwrap_err().reason(),
            StopReason::BodyFailed
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_loses_its_factory_is_sent_whole_once() {
    let mut request = from_factory(Request::builder(), vec![streamed(frames(3, 1 << 20))]).await;
    request.extensions_mut().clear();
    let server = mock([status(503)]);
    server.via(steady(), request).await.unwrap_err();
    assert_eq!(server.seen.map(|seen| seen.body.bytes == pattern(3 << 20)), [true]);
}

#[tokio::test(start_paused = true)]
async fn a_failure_that_the_old_attempt_reads_still_ends_the_call_at_once() {
    let (source, attempts) = (play([data("a"), Piece::Pause(secs(2)), CUT]), Log::new());
    let server = service_fn(async |request: Request<_>| {
        if attempts.push(()) == 0 {
            tokio::spawn(Read::all(request.into_body()));
            return status(503).run().await;
        }
        // This attempt holds its body and is too busy to read it.
        hang().run().await
    });
    let own_error = http_body_util::combinators::BoxBody::new(source.map_err(|_| std::fmt::Error));
    let error = steady().layer(server).send(put(own_error)).await.unwrap_err();
    assert_eq!(
        (error.reason(), error.attempts(), error.stats().elapsed()),
        (StopReason::BodyFailed, 2, ms(2300))
    );
}

#[tokio::test(start_paused = true)]
async fn a_factory_of_bodies_in_memory_is_checked_before_sending() {
    for (second, sent) in [(2, 1), (3, 2), (4, 1)] {
        let lengths = Mutex::new(vec![second, 3]);
        let factory = BodyFactory::new(move || {
            std::future::ready(Ok(Full::new(pattern(lengths.lock().unwrap().pop().unwrap()))))
        });
        let server = mock([status(503), status(200)]);
        _ = server.via(steady(), factory.request(Request::put("/")).await.unwrap()).await;
        assert_eq!(server.sent(), sent);
    }
}

#[tokio::test(start_paused = true)]
async fn a_foreign_body_is_sent_again_if_its_function_can_copy_it() {
    type Foreign = http_body_util::Limited<Full<Bytes>>;
    let copy = |body: &Foreign| (body.size_hint().lower() < 5).then(|| body.clone());
    for (text, sent) in [("tiny", 2), ("too long", 1)] {
        let server = mock([status(503), status(200)]);
        let client = steady().layer_copying(server.clone(), copy);
        let result = client.oneshot(put(Foreign::new(Full::from(text), 100))).await;
        assert_eq!(result.is_ok(), sent == 2);
        assert_eq!(server.seen.map(|seen| seen.body.bytes.clone()), vec![text.as_bytes(); sent]);
    }
}
