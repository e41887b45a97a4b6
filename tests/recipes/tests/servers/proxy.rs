//! The `proxy` example in front of nginx.

use std::{
    fs,
    process::Stdio,
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
    task::JoinSet,
    time::sleep,
};

use crate::support::*;

/// Starts the proxy, and gives its URL and that of its metrics.
async fn proxy(options: &[&str], upstreams: &[Nginx]) -> (Child, [String; 2]) {
    let mut command = example("proxy");
    command.args(options).args(["--metrics", "127.0.0.1:0", "127.0.0.1:0"]).stderr(Stdio::null());
    let mut child = command.args(upstreams.iter().map(|nginx| nginx.url(""))).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    let mut url = async || {
        format!(
            "http://{}/hello",
            lines.next_line().await.unwrap().unwrap().rsplit(' ').next().unwrap()
        )
    };
    let urls = [url().await, url().await];
    (child, urls)
}

#[tokio::test]
async fn no_request_is_lost_or_served_twice_while_the_replicas_are_restarted_in_turn() {
    // nginx answers a POST for a file with 405, and logs it.
    let new = || Nginx::new("");
    let mut replicas = [new().await, new().await, new().await];
    let (_proxy, [url, _]) = proxy(&[], &replicas).await;
    let (client, end) = (reqwest(), Instant::now() + Duration::from_secs(10));
    // A rolling restart lets a POST that has begun finish. One that it cut could not be repeated.
    let posting = tokio::sync::RwLock::new(());
    let caller = async |client: reqwest::Client, url: String| {
        let mut posts = 0;
        for _ in (0..1000).take_while(|_| Instant::now() < end) {
            let begun = posting.read().await;
            assert_eq!(client.post(&url).body("once").send().await.unwrap().status(), 405);
            drop(begun);
            posts += 1;
            let response = client.get(&url).send().await.unwrap();
            assert_eq!(
                (response.status().as_u16(), response.text().await.unwrap()),
                (200, "hello".into())
            );
            sleep(Duration::from_millis(10)).await;
        }
        posts
    };
    let restarts = async {
        for replica in &mut replicas {
            sleep(Duration::from_secs(1)).await;
            let drained = posting.write().await;
            // nginx logs a request just after it has answered.
            sleep(Duration::from_millis(50)).await;
            replica.kill().await;
            drop(drained);
            sleep(Duration::from_millis(1500)).await;
            replica.start().await;
        }
    };
    let callers = || caller(client.clone(), url.clone());
    let ((), a, b, c, d) = tokio::join!(restarts, callers(), callers(), callers(), callers());
    assert_eq!(replicas.iter().map(|replica| replica.answered(405)).sum::<usize>(), a + b + c + d);
    assert!(replicas.iter().all(|replica| replica.answered(200) > 100));
}

#[tokio::test]
async fn the_metrics_match_the_upstreams_own_count() {
    let limit = "limit_req_zone all zone=one:1m rate=100r/s; limit_req zone=one burst=10 nodelay;";
    let upstream = [Nginx::new(limit).await];
    fs::write(
        upstream[0].file("retry.toml"),
        "retries = 1\nbase_delay = \"50ms\"\nno_budget = true\n",
    )
    .unwrap();
    let (_proxy, [url, metrics]) =
        proxy(&["--config", upstream[0].file("retry.toml").to_str().unwrap()], &upstream).await;
    let client = reqwest();
    let calls: JoinSet<_> = (0..200).map(|_| client.get(&url).send()).collect();
    let succeeded = calls
        .join_all()
        .await
        .iter()
        .filter(|response| response.as_ref().unwrap().status() == 200)
        .count();

    let text = client.get(metrics).send().await.unwrap().text().await.unwrap();
    let count = |label: &str| {
        let line = text.lines().find(|line| line.contains(label));
        line.map_or(0, |line| line.rsplit(' ').next().unwrap().parse().unwrap())
    };
    let described = ["# HELP http_retry_calls_total", "# TYPE http_retry_wait_seconds histogram"];
    assert!(described.iter().all(|line| text.contains(line)), "{text}");
    let (served, refused) = (upstream[0].answered(200), upstream[0].answered(503));
    assert!(refused > 0 && served + refused <= 400, "{served} and {refused}");
    assert_eq!((count("outcome=\"200\""), count("outcome=\"503\"")), (served, refused), "{text}");
    assert_eq!(
        (count("reason=\"success\""), count("reason=\"retries_exhausted\"")),
        (succeeded, 200 - succeeded)
    );
}

#[tokio::test]
async fn a_bad_settings_file_gets_a_message_with_its_key() {
    let folder = tempfile::tempdir().unwrap();
    for (name, text, key) in [
        ("a.toml", "deadline = 30", "`deadline`"),
        ("a.json", "\u{feff}{\"retrys\": 1}", "`retrys`"),
    ] {
        let file = folder.path().join(name);
        fs::write(&file, text).unwrap();
        let output = example("proxy")
            .arg("--config")
            .arg(file)
            .args(["127.0.0.1:0", "http://127.0.0.1:1"])
            .output()
            .await
            .unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(
            !output.status.success() && stderr.contains(name) && stderr.contains(key),
            "{stderr}"
        );
    }
}
