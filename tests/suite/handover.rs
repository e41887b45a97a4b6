//! Two attempts that hold one body, stepped by hand.

use futures_util::FutureExt;
use http_body_util::combinators::BoxBody;
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinHandle,
};

use crate::support::*;

/// A call whose attempts the test reads and answers.
struct Call<B> {
    attempts: mpsc::UnboundedReceiver<(B, oneshot::Sender<u16>)>,
    pending: Option<oneshot::Sender<u16>>,
    result: JoinHandle<Result<Response<Body>, RetryError>>,
}

impl<B: Replayable + Send> Call<B> {
    fn start(layer: RetryLayer, body: B) -> Self {
        let (send, attempts) = mpsc::unbounded_channel();
        let server = service_fn(move |request: Request<B>| {
            let (answer, code) = oneshot::channel();
            _ = send.send((request.into_body(), answer));
            async { status(code.await?).run().await }
        });
        Self { attempts, pending: None, result: tokio::spawn(layer.layer(server).send(put(body))) }
    }

    /// Answers the attempt in flight, if any, with a 503, and gives the next one's body.
    async fn next(&mut self) -> B {
        self.pending.take().into_iter().for_each(|answer| _ = answer.send(503));
        let (body, answer) = self.attempts.recv().await.unwrap();
        self.pending = Some(answer);
        body
    }

    async fn succeed(mut self) {
        self.pending.take().unwrap().send(200).unwrap();
        self.result.await.unwrap().unwrap();
    }
}

/// Reads what is there without waiting.
fn available(body: &mut (impl http_body::Body<Data = Bytes> + Unpin), frames: usize) -> Read {
    let mut read = Read::default();
    read.more(body, frames).now_or_never();
    read
}

fn fives() -> BoxBody<Bytes, std::convert::Infallible> {
    infallible(play(["aaaaa", "bbbbb", "ccccc", "ddddd", "eeeee"].map(data)))
}

#[tokio::test(start_paused = true)]
async fn every_attempt_ends_where_the_source_does() {
    async fn check<B: Replayable<Data = Bytes> + Unpin + Send>(sized: B, with_trailers: B) {
        let mut call = Call::start(steady(), sized);
        for _ in 0..2 {
            let mut body = call.next().await;
            assert_eq!((body.is_end_stream(), body.size_hint().exact()), (false, Some(2)));
            body.frame().await;
            assert_eq!((body.is_end_stream(), body.size_hint().exact()), (true, Some(0)));
        }
        let mut call = Call::start(steady(), with_trailers);
        for _ in 0..2 {
            let mut body = call.next().await;
            assert!(body.frame().await.is_some() && !body.is_end_stream());
            assert!(
                body.frame().await.is_some()
                    && body.is_end_stream()
                    && body.frame().await.is_none()
            );
        }
    }
    let trailers = || play([data("ab"), Piece::Trailers(checksum())]);
    check(Body::from("ab"), Body::new(trailers())).await;
    check(Full::from("ab").boxed(), infallible(trailers())).await;
}

#[tokio::test(start_paused = true)]
async fn an_old_reader_cannot_run_away_with_the_body() {
    let mut call = Call::start(steady().replay_limit(10), fives());
    let (mut old, mut new) = (call.next().await, call.next().await);
    assert_eq!(available(&mut old, 99).bytes, b"aaaaabbbbbccccc");
    assert_eq!(available(&mut new, 1).bytes, b"aaaaabbbbbccccc");
    assert_eq!(
        available(&mut old, 99),
        Read { bytes: b"dddddeeeee".into(), trailers: None, clean_end: true }
    );
    assert_eq!(Read::all(new).await.bytes, b"dddddeeeee");
}

#[tokio::test(start_paused = true)]
async fn an_old_reader_goes_on_once_the_new_one_is_dropped() {
    let mut call = Call::start(steady().replay_limit(10), fives());
    let (old, new) = (call.next().await, call.next().await);
    let old = tokio::spawn(Read::all(old));
    sleep(ms(1)).await;
    assert!(!old.is_finished());
    drop(new);
    assert!(tokio::time::timeout(ms(1), old).await.unwrap().unwrap().clean_end);
}

#[tokio::test(start_paused = true)]
async fn an_old_reader_keeps_up_past_the_limit_until_it_lags_by_more() {
    let mut call = Call::start(steady().replay_limit(5), fives());
    let (mut old, mut new) = (call.next().await, call.next().await);
    for frame in [b"aaaaa", b"bbbbb"] {
        assert!(available(&mut new, 1).bytes == frame && available(&mut old, 1).bytes == frame);
    }
    available(&mut new, 2);
    assert_eq!(available(&mut old, 99), Read::default());
    assert!(Read::all(new).await.clean_end);
}

#[tokio::test(start_paused = true)]
async fn an_old_reader_neither_steals_the_wake_up_nor_counts_as_progress() {
    let late = infallible(play([Piece::Pause(secs(1)), data("a")]));
    let mut call = Call::start(steady(), late);
    let (mut old, new) = (call.next().await, call.next().await);
    let new = tokio::spawn(Read::all(new));
    sleep(ms(1)).await;
    // The old reader is the last to poll the source, and then never polls again.
    available(&mut old, 1);
    assert!(tokio::time::timeout(secs(2), new).await.unwrap().unwrap().clean_end);

    let endless = infallible(play((0..100).flat_map(|_| [Piece::Pause(secs(1)), data("a")])));
    let mut call = Call::start(steady().retries(1).attempt_timeout(secs(10)), endless);
    let (old, _unread) = (call.next().await, call.next().await);
    tokio::spawn(Read::all(old));
    assert_eq!(call.result.await.unwrap().unwrap_err().stats().elapsed(), ms(10_300));
}

#[tokio::test(start_paused = true)]
async fn after_the_response_the_client_gets_the_sources_own_error() {
    async fn check<B: Replayable<Data = Bytes, Error: ToString> + Unpin + Send>(body: B) {
        let mut call = Call::start(steady(), body);
        let mut body = call.next().await;
        call.succeed().await;
        assert_eq!(body.frame().await.unwrap().err().unwrap().to_string(), "the source broke");
    }
    check(streamed([CUT])).await;
    check(play([CUT])).await;
}

#[tokio::test(start_paused = true)]
async fn giving_up_cuts_off_the_upload_even_if_the_future_is_kept() {
    let kept = Log::new();
    let server = service_fn(async |request: Request<Body>| {
        kept.push(request.into_body());
        status(503).run().await
    });
    let mut call = Box::pin(steady().retries(0).layer(server).send(put(streamed([data("a")]))));
    call.as_mut().await.unwrap_err();
    assert!(!Read::all(kept.take().remove(0)).await.clean_end);
}

#[tokio::test(start_paused = true)]
async fn the_source_is_freed_although_an_old_reader_cannot_be_ended() {
    let source = Gauge::default();
    let held = source.hold();
    let body = BoxBody::new(fives().map_frame(move |frame| (&held, frame).1));
    let mut call = Call::start(steady().replay_limit(5), body);
    let (_old, new) = (call.next().await, call.next().await);
    assert!(Read::all(new).await.clean_end);
    call.succeed().await;
    assert_eq!(source.alive(), 0);
}
