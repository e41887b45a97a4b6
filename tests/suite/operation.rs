//! Retrying things that are not HTTP.

use std::{cell::Cell, future::ready};

use crate::support::*;

#[derive(Debug, PartialEq)]
enum Db {
    Starting,
    BadPassword,
}

impl std::fmt::Display for Db {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self:?}")
    }
}

#[tokio::test(start_paused = true)]
async fn transient_errors_are_retried_with_the_layers_settings_and_hooks() {
    let log = Log::new();
    let hook = log.clone();
    let retrier = steady()
        .on_retry(move |attempt, delay| {
            _ = hook.push(format!("{} {delay:?}", attempt.error().unwrap()))
        })
        .retrier();
    let mut results = [Err(Db::Starting), Err(Db::Starting), Ok(7), Ok(8)].into_iter();
    let (value, stats) = retrier
        .run_with_stats(|| ready(results.next().unwrap()), |e| *e == Db::Starting)
        .await
        .unwrap();
    assert_eq!((value, stats.attempts(), stats.elapsed()), (7, 3, ms(900)));
    assert_eq!(log.take(), ["Starting 300ms", "Starting 600ms"]);
    assert_eq!(
        retrier
            .run_with_stats(|| ready(results.next().unwrap()), |_| true)
            .await
            .unwrap()
            .1
            .attempts(),
        1
    );
}

#[tokio::test(start_paused = true)]
async fn the_caller_gets_its_own_error_back() {
    let retrier = steady().retry_if(|_| true).return_last_response().retrier();
    for (error, attempts, reason) in [
        ((|| Db::BadPassword) as fn() -> Db, 1, StopReason::Permanent),
        (|| Db::Starting, 4, StopReason::RetriesExhausted),
    ] {
        let failed =
            retrier.run(|| ready(Err::<(), _>(error())), |e| *e == Db::Starting).await.unwrap_err();
        assert_eq!((failed.stats().attempts(), failed.stats().reason()), (attempts, reason));
        assert_eq!(failed.into_inner(), Some(error()));
    }
    let failed = retrier
        .run(|| ready(Err::<(), _>(io::Error::other("secret"))), |_| false)
        .await
        .unwrap_err();
    assert!(
        failed.source().unwrap().is::<io::Error>()
            && !format!("{failed} {failed:?}").contains("secret")
    );
}

#[tokio::test(start_paused = true)]
async fn a_timeout_is_retried_only_on_request() {
    for (retrier, attempts) in
        [(steady().attempt_timeout(secs(5)).retrier(), 1), (steady().retrier().retry_timeouts(), 4)]
    {
        // A `Cell` shows that the operation need not be `Send` or `'static`.
        let runs = Cell::new(0);
        let hang = || {
            runs.set(runs.get() + 1);
            std::future::pending::<Result<(), Db>>()
        };
        let failed = retrier.run(hang, |_| true).await.unwrap_err();
        assert_eq!((runs.get(), failed.is_timeout(), failed.inner()), (attempts, true, None));
    }
}

#[tokio::test(start_paused = true)]
async fn a_verdict_can_name_a_delay_or_stop() {
    let (retrier, failing) =
        (steady().retries(1).retrier(), || ready(Err::<(), _>(io::Error::other("no"))));
    for (delay, waited) in [(secs(7), secs(7)), (Duration::ZERO, ms(300))] {
        let failed = retrier
            .run(failing, |_| Verdict::Transient { delay: Some(delay), unprocessed: false })
            .await;
        assert_eq!(failed.unwrap_err().stats().elapsed(), waited);
    }
    let failed = retrier.run(failing, |_| Verdict::Stop("mine".into())).await.unwrap_err();
    assert_eq!(failed.source().unwrap().to_string(), "mine");
}

#[tokio::test(start_paused = true)]
async fn each_retrier_has_its_own_bucket() {
    let layer = steady().retries(1).budget(Budget::default().passes(0).patience(Duration::ZERO));
    for retrier in [layer.retrier(), layer.retrier()] {
        let tasks: tokio::task::JoinSet<_> = (0..50)
            .map(|_| retrier.clone())
            .map(async |retrier| {
                retrier
                    .run(async || Err::<(), BoxError>("down".into()), |_| true)
                    .await
                    .unwrap_err()
                    .stats()
                    .attempts()
            })
            .collect();
        assert!((55..85).contains(&tasks.join_all().await.iter().sum::<u32>()));
    }
}

#[tokio::test(start_paused = true)]
async fn an_operation_has_no_default_timeouts() {
    let slow = async || {
        sleep(secs(86_400)).await;
        Ok::<_, Db>(7)
    };
    assert_eq!(steady().retrier().run(slow, |_| true).await.unwrap(), 7);
}

#[tokio::test(start_paused = true)]
async fn default_timeouts_double_and_never_cut_an_attempt_that_could_not_be_made_again() {
    for (layer, starts, ends) in [
        (steady(), vec![0, 10, 30, 72], 192),
        (steady().retries(1), vec![0, 10], 130),
        (steady().deadline(secs(45)), vec![0, 10], 45),
        (steady().attempt_timeout(None), vec![0], 120),
    ] {
        let (started, log) = (Instant::now(), Log::new());
        let hang = || {
            log.push(started.elapsed().as_secs());
            std::future::pending::<Result<(), Db>>()
        };
        layer.retrier().retry_timeouts().run(hang, |_| true).await.unwrap_err();
        assert_eq!((log.take(), started.elapsed().as_secs()), (starts, ends));
    }
}
