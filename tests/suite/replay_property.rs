//! However attempts read a body, one that sees a clean end has seen exactly the source.

use http_body_util::combinators::BoxBody;

use crate::support::*;

async fn one_case<B>(seed: u64, pauses: bool, wrap: fn(BoxBody<Bytes, io::Error>) -> B)
where
    B: Replayable<Data = Bytes> + Unpin + Send,
{
    let mut rng = SmallRng::seed_from_u64(seed);
    let (mut pieces, mut source) = (Vec::new(), Read { clean_end: true, ..Read::default() });
    for _ in 0..rng.random_range(0..30) {
        let len = [0, 1, rng.random_range(0..40)][rng.random_range(0..3)];
        let frame: Vec<u8> = (0..len).map(|_| rng.random()).collect();
        source.bytes.extend(&frame);
        pieces.push(data(frame));
        if pauses && rng.random_bool(0.3) {
            pieces.push(Piece::Pause(ms(rng.random_range(1..20))));
        }
    }
    source.trailers = rng.random_bool(0.5).then(checksum);
    pieces.extend(source.trailers.clone().map(Piece::Trailers));
    let limit =
        [0, source.bytes.len(), rng.random_range(0..400), usize::MAX][rng.random_range(0..4)];
    let failures = rng.random_range(0..4);

    let (rng, tasks) = (Mutex::new(rng), Log::new());
    let server = service_fn(async |request: Request<B>| {
        let last = tasks.len() == failures;
        let (before, after, linger): (u8, u8, u8) = rng.lock().unwrap().random();
        let (mut body, mut read) = (request.into_body(), Read::default());
        read.more(&mut body, if last { usize::MAX } else { usize::from(before % 20) }).await;
        // The old attempt may read on, at once or later, while the next one runs.
        tasks.push(tokio::spawn(async move {
            if pauses {
                sleep(ms(linger.into()) / 8).await;
            }
            let frames = if after % 2 == 0 { usize::MAX } else { usize::from(after % 8) };
            // A reader that cannot fail, and falls too far behind, is left pending.
            let stuck = tokio::time::timeout(
                ms(if pauses { 5000 } else { 20 }),
                read.more(&mut body, frames),
            )
            .await
            .is_err();
            (read, stuck)
        }));
        status(if last { 200 } else { 503 }).run().await
    });
    let layer =
        steady().base_delay(if pauses { ms(3) } else { Duration::ZERO }).replay_limit(limit);
    let result = layer.layer(server).send(put(wrap(play(pieces)))).await;

    let fits = source.bytes.len() <= limit;
    let mut last = None;
    for task in tasks.take() {
        let (read, stuck) = task.await.unwrap();
        assert!(
            source.bytes.starts_with(&read.bytes) && (!read.clean_end || read == source),
            "seed {seed}"
        );
        assert!(
            !(stuck && fits && pauses),
            "seed {seed}: a reader within the limit was left pending"
        );
        last = Some(read);
    }
    match result {
        Ok(_) => assert_eq!(last, Some(source), "seed {seed}"),
        Err(error) => {
            assert!(!fits && error.reason() == StopReason::BodyTooLarge, "seed {seed}: {error}")
        }
    }
}

#[tokio::test(start_paused = true)]
async fn with_pauses() {
    for seed in cases(2000) {
        one_case(seed, true, Body::new).await;
        one_case(seed, true, infallible).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn with_the_old_and_new_reader_on_different_threads() {
    for seed in cases(1000) {
        one_case(seed, false, Body::new).await;
        one_case(seed, false, infallible).await;
    }
}
