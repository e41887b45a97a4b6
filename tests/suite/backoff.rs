//! How long a call waits.

use std::time::SystemTime;

use crate::support::*;

/// The waits of one call to a server that always takes `step`.
async fn waits(layer: &RetryLayer, step: Step) -> Vec<Duration> {
    let error = mock([step]).via(layer.clone(), get()).await.unwrap_err();
    error.stats().history().iter().filter_map(AttemptRecord::delay).collect()
}

/// The shortest and longest first wait of 300 calls.
async fn spread(layer: RetryLayer, step: Step) -> (Duration, Duration) {
    let (layer, mut all) = (layer.retries(1).jitter_seed(1), Vec::new());
    for _ in 0..300 {
        all.extend(waits(&layer, step.clone()).await);
    }
    (*all.iter().min().unwrap(), *all.iter().max().unwrap())
}

fn throttled(hint: &str) -> Step {
    status(429).header("retry-after", hint)
}

#[tokio::test(start_paused = true)]
async fn the_backoff_doubles_up_to_the_cap_and_the_last_failure_has_no_wait() {
    let server = mock([status(503)]);
    server.via(steady().retries(5).max_delay(secs(2)), get()).await.unwrap_err();
    assert_eq!(server.times(), [0, 300, 900, 2100, 4100, 6100]);
    assert_eq!(server.elapsed(), ms(6100));
}

#[tokio::test(start_paused = true)]
async fn jitter_covers_its_range() {
    let (low, high) = spread(RetryLayer::default(), status(503)).await;
    assert!(low < ms(10) && (ms(290)..=ms(300)).contains(&high), "{low:?} {high:?}");
    let (low, high) = spread(RetryLayer::default().jitter(Jitter::Equal), status(503)).await;
    assert!(
        (ms(150)..ms(160)).contains(&low) && (ms(290)..=ms(300)).contains(&high),
        "{low:?} {high:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn jitter_is_fresh_for_each_clone_unless_seeded() {
    let layer = RetryLayer::default();
    assert_ne!(waits(&layer, status(503)).await, waits(&layer.clone(), status(503)).await);
    let seeded = |seed| RetryLayer::default().jitter_seed(seed);
    assert_eq!(waits(&seeded(1), status(503)).await, waits(&seeded(1), status(503)).await);
    assert_ne!(waits(&seeded(1), status(503)).await, waits(&seeded(2), status(503)).await);
}

#[tokio::test(start_paused = true)]
async fn a_hint_is_jittered_upwards_as_far_as_the_cap() {
    let (low, high) = spread(RetryLayer::default(), throttled("10")).await;
    assert!(low >= secs(10) && (ms(10_900)..=secs(11)).contains(&high), "{low:?} {high:?}");
    for hint in ["30", "3600"] {
        let (low, high) = spread(RetryLayer::default(), throttled(hint)).await;
        assert_eq!((low, high), (secs(20), secs(20)));
    }
    let (_, high) = spread(RetryLayer::default().deadline(ms(10_200)), throttled("10")).await;
    assert!(
        (ms(10_050)..=ms(10_100)).contains(&high),
        "jitter leaves time for the retry: {high:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_zero_unreadable_or_ignored_hint_leaves_the_backoff() {
    let ordinary = [ms(300), ms(600), ms(1200)];
    assert_eq!(waits(&steady(), throttled("0")).await, ordinary);
    assert_eq!(waits(&steady(), throttled("soon")).await, ordinary);
    assert_eq!(waits(&steady().retry_after(RetryAfter::Ignore), throttled("9")).await, ordinary);
}

#[tokio::test(start_paused = true)]
async fn strict_waits_in_full_or_stops_at_once() {
    let layer = steady().retry_after(RetryAfter::Strict);
    assert_eq!(waits(&layer, throttled("50")).await, [secs(50), secs(50)]);
    let server = mock([throttled("86400")]);
    let error = server.via(layer, get()).await.unwrap_err();
    assert_eq!((error.reason(), error.retry_after()), (StopReason::Deadline, Some(secs(86400))));
    assert_eq!((server.elapsed(), error.is_timeout()), (Duration::ZERO, false));
}

#[tokio::test(start_paused = true)]
async fn a_date_counts_from_the_responses_date_or_else_from_the_wall_clock() {
    let noon = SystemTime::UNIX_EPOCH + secs(1_700_000_000);
    let step = throttled(&httpdate::fmt_http_date(noon + secs(15)));
    let fast = steady().retries(1).wall_clock(move || noon + secs(600));
    assert_eq!(
        waits(&fast, step.clone().header("date", &httpdate::fmt_http_date(noon))).await,
        [secs(15)]
    );
    assert_eq!(waits(&fast.wall_clock(move || noon + secs(10)), step).await, [secs(5)]);
}

#[tokio::test(start_paused = true)]
async fn extreme_settings_never_panic() {
    let extremes =
        [Duration::ZERO, Duration::from_nanos(1), Duration::MAX - secs(1), Duration::MAX];
    for n in 0..4usize.pow(4) * 3 {
        let pick = |place: u32| extremes[n / 4usize.pow(place) % 4];
        let layer = RetryLayer::default()
            .retries([0, 1, u32::MAX][n % 3])
            .jitter([Jitter::Full, Jitter::Equal, Jitter::None][n / 256])
            .retry_after([RetryAfter::Strict, RetryAfter::Capped][n / 3 % 2])
            .base_delay(pick(0))
            .max_delay(pick(1))
            .attempt_timeout(pick(2))
            .deadline(pick(3));
        let server = mock([status(503), throttled("184467440737095516160"), status(200)]);
        _ = tokio::time::timeout(secs(1), server.via(layer, get())).await;
        assert!((1..=3).contains(&server.sent()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_run_of_retries_stays_at_the_cap_and_keeps_the_last_64() {
    let error = mock([status(503)]).via(steady().retries(200), get()).await.unwrap_err();
    let history = error.stats().history();
    assert_eq!(
        (error.attempts(), error.reason(), history.len()),
        (201, StopReason::RetriesExhausted, 64)
    );
    assert!(history[..63].iter().all(|attempt| attempt.delay() == Some(secs(20))));
}
