//! `Retrier` against PostgreSQL and an S3 server.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use recipes::{postgres, s3};
use tokio_postgres::error::SqlState;
use tower_http_retry::RetryLayer;

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn postgres_is_awaited_while_it_starts_and_a_wrong_password_fails_at_once() {
    let pg_ctl = |action: &str| {
        let status = std::process::Command::new("sh")
            .arg("-c")
            .arg(format!("{} {action}", var("PG_CTL")))
            .status();
        assert!(status.unwrap().success());
    };
    let mut config = tokio_postgres::Config::new();
    config
        .host("127.0.0.1")
        .port(var("PG_PORT").parse().unwrap())
        .user("app")
        .dbname("postgres")
        .password("right");

    // The server is down at first, and then in recovery until it is promoted.
    let retry = RetryLayer::default().retries(30).max_delay(Duration::from_millis(500)).on_retry(
        move |attempt, _| match attempt.number() {
            1 => pg_ctl("start"),
            2 => assert!(attempt.error().unwrap().to_string().starts_with("db error")),
            3 => pg_ctl("promote"),
            _ => {}
        },
    );
    let client = postgres::connect(&retry, &config).await.unwrap();
    assert_eq!(client.query_one("select 6 * 7", &[]).await.unwrap().get::<_, i32>(0), 42);

    let error = postgres::connect(&retry, config.password("wrong")).await.unwrap_err();
    assert_eq!(
        (error.stats().attempts(), error.inner().unwrap().code()),
        (1, Some(&SqlState::INVALID_PASSWORD))
    );
}

#[tokio::test]
async fn s3_calls_survive_faults_and_do_not_multiply() {
    const SLOW_DOWN: Fault = Fault::Reply(
        "HTTP/1.1 503 Slow Down\r\nconnection: close\r\ncontent-length: 36\r\n\r\n<Error><Code>SlowDown</Code></Error>",
    );
    let script = Arc::new(Mutex::new(Vec::new()));
    let faults = script.clone();
    // The S3 server closes each connection, so each request meets one fault.
    let endpoint = link(s3_port(), move |_| faults.lock().unwrap().pop().unwrap_or(HEALTHY)).await;
    let client = s3_client(endpoint);
    let retrier =
        RetryLayer::default().base_delay(Duration::from_millis(20)).retrier().retry_timeouts();
    let (inject, unused) = (
        |faults: &[Fault]| *script.lock().unwrap() = faults.to_vec(),
        || script.lock().unwrap().len(),
    );
    let (object, bytes) = (("bucket", "key"), random_bytes(20_000));
    client.create_bucket().bucket("bucket").send().await.unwrap();

    inject(&[SLOW_DOWN, Fault::CutAfter(0), SLOW_DOWN]);
    s3::put(&retrier, &client, object, &bytes).await.unwrap();
    assert_eq!(unused(), 0);
    inject(&[Fault::CutAfter(5000), SLOW_DOWN]);
    assert!(s3::get(&retrier, &client, object).await.unwrap() == bytes && unused() == 0);

    let missing = s3::get(&retrier, &client, ("bucket", "other")).await.unwrap_err();
    assert_eq!(missing.stats().attempts(), 1);
    assert!(missing.into_inner().unwrap().into_service_error().is_no_such_key());

    inject(&[SLOW_DOWN; 20]);
    assert_eq!(s3::get(&retrier, &client, object).await.unwrap_err().stats().attempts(), 4);
    assert_eq!(unused(), 16, "the SDK made no attempts of its own");
}
