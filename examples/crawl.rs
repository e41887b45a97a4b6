//! Fetches a list of URLs as fast as their hosts allow.

use std::{num::NonZeroUsize, process::ExitCode};

use bytes::Bytes;
use clap::Parser;
use futures_util::{StreamExt, stream};
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Empty};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::io::{AsyncBufReadExt, BufReader};
use tower::{BoxError, ServiceBuilder, ServiceExt};
use tower_http::follow_redirect::FollowRedirectLayer;
use tower_http_retry::{ResumeLayer, RetryLayer};

mod common;

/// Fetches the URLs on standard input, one to a line, and keeps to each host's rate limit.
///
/// Empty lines and lines that start with # are skipped. It exits with 0 only if every URL gave a 2xx.
#[derive(Parser)]
struct Args {
    /// How many URLs to fetch at a time
    #[arg(long, value_name = "N", default_value = "32")]
    concurrency: NonZeroUsize,
}

#[tokio::main]
async fn main() -> ExitCode {
    common::exit_code(crawl(Args::parse()).await)
}

async fn crawl(args: Args) -> Result<(), BoxError> {
    let client = ServiceBuilder::new()
        .layer(ResumeLayer::default())
        .layer(FollowRedirectLayer::new())
        .layer(RetryLayer::default().throttle())
        .service(common::client()?);
    let fetch = async |url: &str| -> Result<StatusCode, BoxError> {
        let request = Request::get(common::url(url)?).body(Empty::<Bytes>::new())?;
        let (head, mut body) = client.clone().oneshot(request).await?.into_parts();
        while body.frame().await.transpose().map_err(common::body_error)?.is_some() {}
        Ok(head.status)
    };

    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {per_sec} {msg}")?;
    let bar = ProgressBar::new(0).with_style(style);
    let input = BufReader::new(tokio::io::stdin()).split(b'\n');
    let lines = stream::try_unfold(input, async |mut input| {
        std::io::Result::Ok(input.next_segment().await?.map(|line| (line, input)))
    });
    let results = lines.enumerate().map(async |(index, line)| {
        let line = line?;
        let text = str::from_utf8(&line).map(|text| text.trim_start_matches('\u{feff}').trim());
        if text.is_ok_and(|text| text.is_empty() || text.starts_with('#')) {
            return std::io::Result::Ok(None);
        }
        bar.inc_length(1);
        let result = match text {
            Ok(url) => fetch(url).await,
            Err(_) => Err("the line is not UTF-8".into()),
        };
        Ok(Some((index + 1, result)))
    });

    let (mut results, mut failed) =
        (std::pin::pin!(results.buffer_unordered(args.concurrency.get())), 0);
    while let Some(result) = results.next().await {
        let Some((line, result)) = result? else { continue };
        bar.inc(1);
        // The URL may hold a secret, so the line's number stands for it.
        let problem = match result {
            Ok(status) if status.is_success() => continue,
            Ok(status) => status.to_string(),
            Err(error) => error.to_string(),
        };
        failed += 1;
        bar.set_message(format!("{failed} failed"));
        bar.suspend(|| eprintln!("line {line}: {problem}"));
    }
    bar.finish_and_clear();
    println!(
        "{} of {} URLs fetched in {:.1?}",
        bar.position() - failed,
        bar.position(),
        bar.elapsed()
    );
    if failed == 0 { Ok(()) } else { Err(format!("{failed} failed").into()) }
}
