//! An event stream is retried until its first content, and the caller gets one attempt's bytes.

use crate::support::*;

const TOKEN: &str = "data: {\"text\":\"hi\"}\n\n";
const OPENING: &str = ": keep-alive\n\nevent: message_start\ndata: {}\n\nid: 1\ndata:\n\n\
    event:ping\ndata: 1\n\ndata: {\"type\": \"response.created\", \"response\": {\"error\": null}}\n\n";
const ERRORS: [&str; 7] = [
    "data: {\"path\":\"c:\\\\\",\"error\":{}}\n\n",
    "event: error\ndata: {\"type\":\"error\",\"error\":{\"type\":\"overloaded_error\"}}\n\n",
    "event: response.failed\ndata: {}\n\n",
    "data: {\"type\":\"response.failed\"}\n\n",
    "data: {\"id\": \"a\\\"}\", \"choices\": [{}],\ndata: \"error\" : {\"code\": 502}}\n\n",
    "data: {\"error\":\"Model is overloaded\"}\n\n",
    "data: {\"object\":\"error\"}\n\n",
];
const CONTENT: [&str; 6] = [
    TOKEN,
    "data: error\n\n",
    "data: [DONE]\n\n",
    "data: {\"error\":null,\"text\":\"error\"}\n\n",
    "data: {\"delta\":{\"error\":{},\"type\":\"error\"}}\n\n",
    "data: {\"text\":\"\\\",\\\"error\\\":{\"}\n\n",
];

fn stream(pieces: impl Into<Vec<Piece>>) -> Step {
    status(200).header("content-type", "Text/Event-Stream; charset=utf-8").body(pieces)
}

async fn send(layer: RetryLayer, server: &Mock) -> Result<Response<BufferedBody>, RetryError> {
    layer.layer(BufferResponseLayer::until_first_event().layer(server.clone())).send(post()).await
}

fn always() -> RetryLayer {
    steady().unsafe_methods(UnsafeMethods::Always)
}

#[tokio::test(start_paused = true)]
async fn the_first_event_decides_however_the_stream_is_split_and_its_lines_end() {
    for seed in cases(500) {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let (fails, ending) = (rng.random(), pick(rng, &["\n", "\r\n", "\r"]));
        let parts = [
            pick(rng, &["", "\u{feff}"]),
            pick(rng, &["", OPENING]),
            pick(rng, if fails { &ERRORS } else { &CONTENT }),
            pick(rng, &["", TOKEN, ERRORS[0]]),
        ];
        let whole = parts.concat().replace('\n', ending);
        let frames = whole.as_bytes().chunks(pick(rng, &[1, 2, 3, 7, 50, 1000]));
        let pieces = frames.map(|frame| data(frame.to_vec())).chain([Piece::Pause(secs(100))]);
        let server = mock([stream(Vec::from_iter(pieces)), stream([data("data: second\n\n")])]);
        let response = send(always(), &server).await.unwrap();
        assert!(server.elapsed() < secs(5), "{whole:?}");
        assert_eq!(
            text(response.into_body()).await,
            if fails { "data: second\n\n" } else { &whole }
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_break_or_a_stall_is_retried_before_the_content_and_never_after() {
    let pings = Vec::from_iter((0..100).flat_map(|_| [data(OPENING), Piece::Pause(secs(1))]));
    let last = stream([data(TOKEN), Piece::Pause(secs(60)), CUT]);
    let server = mock([stream([data(OPENING), CUT]), stream(pings), last]);
    let response = send(always().attempt_timeout(secs(5)), &server).await.unwrap();
    assert_eq!(server.times(), [0, 300, 5900]);
    let read = Read::all(response.into_body()).await;
    assert_eq!((&read.bytes[..], read.clean_end, server.sent()), (TOKEN.as_bytes(), false, 3));

    let error = send(always().deadline(secs(30)), &mock([stream([data(OPENING), STALL])])).await;
    assert_eq!(error.unwrap_err().stats().elapsed(), secs(30));
}

#[tokio::test(start_paused = true)]
async fn an_error_event_is_shown_to_the_policy_and_kept_for_a_request_that_is_sent_once() {
    let (server, whole) =
        (mock([stream([data(OPENING), data(ERRORS[0])])]), [OPENING, ERRORS[0]].concat());
    assert_eq!(text(send(steady(), &server).await.unwrap().into_body()).await, whole);
    assert_eq!(server.sent(), 1);

    let layer = always()
        .on_attempt(move |it, _| assert_eq!(it.response().unwrap().body().unwrap(), &whole));
    let error = send(layer, &server).await.unwrap_err();
    assert_eq!(error.to_string(), "gave up after 4 attempts: the stream began with an error");
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_ends_is_compressed_or_is_over_the_limit_is_passed_on() {
    let endless = |first| stream([data(first), STALL]);
    let long_line = "data: 0123456789".repeat(100);
    for (step, expected) in [
        (stream([data("event: ping\ndata: 1\n\ndata: cut")]), "event: ping\ndata: 1\n\ndata: cut"),
        (endless("zipped".to_owned()).header("content-encoding", "gzip"), "zipped"),
        (endless(long_line.clone()), &long_line),
    ] {
        let server = mock([step]);
        let client = always()
            .layer(BufferResponseLayer::until_first_event().limit(1000).layer(server.clone()));
        let frame = client.send(post()).await.unwrap().frame().await.unwrap().unwrap();
        assert!(frame.into_data().unwrap() == expected && server.elapsed().is_zero());
    }
}

#[tokio::test(start_paused = true)]
async fn any_other_response_is_buffered_whole() {
    let server =
        mock([status(200).body([data(TOKEN), CUT]), status(200).body([data("a"), data("b")])]);
    assert_eq!(send(always(), &server).await.unwrap().into_body().into_bytes(), "ab");
}

#[cfg(feature = "reqwest")]
#[tokio::test]
async fn it_works_over_hyper_and_reqwest() {
    let layers = || {
        (quick().unsafe_methods(UnsafeMethods::Always), BufferResponseLayer::until_first_event())
    };
    let script = || {
        let broken = stream([data(OPENING), Piece::Pause(ms(10)), CUT]);
        mock([stream([data(ERRORS[0])]), broken, stream([data(TOKEN), STALL])]).serve()
    };
    for version in BOTH {
        let ((retry, hold), server) = (layers(), script());
        let call = retry
            .layer(hold.layer(client(version)))
            .send(server.request(Method::POST, Body::empty()));
        assert_eq!(call.await.unwrap().frame().await.unwrap().unwrap().into_data().unwrap(), TOKEN);
    }
    let ((retry, hold), server) = (layers(), script());
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let client = reqwest_middleware::ClientBuilder::new(client).with(retry).with(hold).build();
    assert_eq!(
        client.post(&server.url).send().await.unwrap().chunk().await.unwrap().unwrap(),
        TOKEN
    );
}

#[tokio::test(start_paused = true)]
async fn only_a_successful_stream_under_until_first_event_is_passed_on_early() {
    let events = || [data(TOKEN), Piece::Pause(secs(1)), data(TOKEN)];
    let failure = status(400).header("content-type", "text/event-stream").body(events());
    for (layer, step, held) in [
        (
            BufferResponseLayer::until_first_event(),
            stream(events()).header("content-encoding", "identity"),
            1,
        ),
        (BufferResponseLayer::until_first_event(), failure, 2),
        (BufferResponseLayer::default(), stream(events()), 2),
        (BufferResponseLayer::default(), stream(events()).header("content-encoding", "gzip"), 2),
    ] {
        let response = layer.layer(mock([step])).oneshot(get()).await.unwrap();
        assert_eq!(response.into_body().into_bytes(), TOKEN.repeat(held));
    }
}
