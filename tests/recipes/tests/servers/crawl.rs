//! The `crawl` example against nginx's rate limit.

use tokio::io::AsyncWriteExt;

use crate::support::*;

async fn crawl(workers: &str, input: Vec<u8>) -> (bool, String, String) {
    let mut child = example("crawl").args(["--concurrency", workers]).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    tokio::spawn(async move { stdin.write_all(&input).await });
    let output = child.wait_with_output().await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.success(), text(output.stdout), text(output.stderr))
}

#[tokio::test]
async fn no_call_is_lost_to_limit_req() {
    // nginx refuses with 503 unless it is told otherwise.
    for (status, workers, most_refused) in
        [(429, "16", 100), (429, "200", 400), (503, "16", 2000), (503, "200", 2000)]
    {
        let limit =
            "limit_req_zone all zone=one:1m rate=100r/s; limit_req zone=one burst=20 nodelay;";
        let nginx = Nginx::new(&format!("{limit} limit_req_status {status};")).await;
        let (succeeded, stdout, stderr) =
            crawl(workers, (nginx.url("hello") + "\n").repeat(1000).into()).await;
        assert!(succeeded && stdout.starts_with("1000 of 1000"), "{status}: {stdout} {stderr}");
        assert_eq!(nginx.answered(200), 1000);
        assert!((1..most_refused).contains(&nginx.answered(status)), "{}", nginx.answered(status));
    }
}

#[tokio::test]
async fn a_bad_line_is_reported_by_its_number_and_the_rest_go_on() {
    let nginx = Nginx::new("").await;
    let (good, missing) = (nginx.url("hello"), nginx.url("missing?secret"));
    let text = format!("\u{feff}{good}\r\n\r\n# a comment\nnot a url\n{missing}\n");
    let (succeeded, stdout, stderr) =
        crawl("16", [text.as_bytes(), b"\xff\n ", good.as_bytes()].concat()).await;
    assert!(!succeeded && stdout.starts_with("2 of 5") && !stderr.contains("secret"), "{stdout}");
    for line in ["line 4: bad URL", "line 5: 404 Not Found", "line 6: the line is not UTF-8"] {
        assert!(stderr.contains(line), "{stderr}");
    }
}
