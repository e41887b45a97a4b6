//! Tests against PostgreSQL, an S3 server and nginx. `.ci/servers` sets the variables they read.

use std::{
    fs,
    path::Path,
    process::Output,
    sync::{Arc, Mutex},
    time::Duration,
};

use aws_sdk_s3::config::{BehaviorVersion, Config, Credentials, Region};
use recipes::{postgres, s3};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{TcpListener, TcpStream},
    process::Command,
};
use tokio_postgres::error::SqlState;
use tower_http_retry::RetryLayer;

fn var(name: &str) -> String {
    std::env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set: run these tests with .ci/servers"))
}

#[derive(Clone, Copy)]
enum Fault {
    /// Passes on this many bytes of the server's reply, and closes.
    CutAfter(u64),
    /// Answers in the server's place.
    Reply(&'static str),
}

const HEALTHY: Fault = Fault::CutAfter(u64::MAX);

/// A loopback link to the port in `variable`. `fault` hears of each connection, counted from 0.
async fn link(variable: &str, mut fault: impl FnMut(usize) -> Fault + Send + 'static) -> String {
    let (listener, port) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), var(variable).parse().unwrap());
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        for n in 0..1000 {
            let (mut client, fault) = (listener.accept().await.unwrap().0, fault(n));
            tokio::spawn(async move {
                match fault {
                    Fault::Reply(reply) => {
                        _ = client.read(&mut [0; 65_536]).await;
                        _ = client.write_all(reply.as_bytes()).await;
                        _ = copy(&mut client, &mut tokio::io::sink()).await;
                    }
                    Fault::CutAfter(bytes) => {
                        let (from_server, mut to_server) =
                            TcpStream::connect(("127.0.0.1", port)).await.unwrap().into_split();
                        let ((mut from_client, mut to_client), mut from_server) =
                            (client.split(), from_server.take(bytes));
                        tokio::select! {
                            _ = copy(&mut from_client, &mut to_server) => {}
                            _ = copy(&mut from_server, &mut to_client) => {}
                        }
                    }
                }
            });
        }
    });
    url
}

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
    let endpoint = link("S3_PORT", move |_| faults.lock().unwrap().pop().unwrap_or(HEALTHY)).await;
    let client = s3::client(
        Config::builder()
            .behavior_version(BehaviorVersion::latest())
            .http_client(aws_smithy_http_client::Builder::new().build_http())
            .credentials_provider(Credentials::new("dummy", "dummy", None, None, "test"))
            .region(Region::new("us-east-1"))
            .endpoint_url(endpoint)
            .force_path_style(true),
    );
    let retrier =
        RetryLayer::default().base_delay(Duration::from_millis(20)).retrier().retry_timeouts();
    let (inject, unused) = (
        |faults: &[Fault]| *script.lock().unwrap() = faults.to_vec(),
        || script.lock().unwrap().len(),
    );
    let (object, bytes) =
        (("bucket", "key"), (0..20_000).map(|_| rand::random()).collect::<Vec<u8>>());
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

/// Puts a random file of 64 MiB where nginx serves it, with this many seconds as its age.
fn publish(name: &str, age: u64) -> std::path::PathBuf {
    let (root, mut bytes) = (var("NGINX_ROOT"), vec![0u8; 64 << 20]);
    rand::fill(&mut bytes[..]);
    let (draft, path) = (Path::new(&root).join(format!("{name}.new")), Path::new(&root).join(name));
    fs::write(&draft, bytes).unwrap();
    fs::File::open(&draft)
        .unwrap()
        .set_modified(std::time::SystemTime::now() - Duration::from_secs(age))
        .unwrap();
    fs::rename(draft, &path).unwrap();
    path
}

async fn download(url: String, file: &Path) -> (bool, String) {
    let Output { status, stderr, .. } =
        Command::new(var("DOWNLOAD")).arg(url).arg(file).output().await.unwrap();
    (status.success(), String::from_utf8(stderr).unwrap())
}

async fn sha256(file: &Path) -> Vec<u8> {
    Command::new("sha256sum").arg(file).output().await.unwrap().stdout[..64].to_vec()
}

#[tokio::test]
async fn a_download_from_nginx_survives_a_link_that_is_cut_again_and_again() {
    let (original, folder) = (publish("steady", 100), tempfile::tempdir().unwrap());
    let url = link("NGINX_PORT", |n| Fault::CutAfter([3_000_001, 100, 1_234_567][n % 3])).await;
    let (succeeded, stderr) = download(url + "/steady", &folder.path().join("file")).await;
    assert!(succeeded && stderr.matches("resuming at byte").count() >= 30, "{stderr}");
    assert_eq!(sha256(&folder.path().join("file")).await, sha256(&original).await);
}

#[tokio::test]
async fn a_file_that_is_replaced_in_mid_download_is_an_error_that_harms_nothing() {
    let (_, folder) = (publish("changing", 100), tempfile::tempdir().unwrap());
    let url = link("NGINX_PORT", |n| {
        if n == 2 {
            publish("changing", 50);
        }
        Fault::CutAfter(1_000_000)
    });
    let file = folder.path().join("file");
    fs::write(&file, "precious").unwrap();
    let (succeeded, stderr) = download(url.await + "/changing", &file).await;
    assert!(!succeeded && stderr.contains("the file changed on the server"), "{stderr}");
    assert_eq!(
        (fs::read_to_string(file).unwrap().as_str(), fs::read_dir(&folder).unwrap().count()),
        ("precious", 1)
    );
}
