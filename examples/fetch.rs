//! A command-line HTTP client that retries and follows redirects.

use std::{pin::pin, process::ExitCode, time::Duration};

use bytes::Bytes;
use clap::Parser;
use http::{HeaderName, HeaderValue, Method, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Full};
use tower::{BoxError, ServiceBuilder, ServiceExt};
use tower_http::follow_redirect::{
    FollowRedirectLayer,
    policy::{PolicyExt, Standard, clone_body_fn},
};
use tower_http_retry::{ResumeLayer, RetryError, RetryLayer};

mod common;

/// Fetches a URL with retries, and prints the status and the size of the body.
#[derive(Parser)]
#[command(allow_negative_numbers = true)]
struct Args {
    /// How many times to retry
    #[arg(long, value_name = "N", default_value_t = 3)]
    retries: u32,
    /// The limit for each attempt, and for a silence in the body
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "10")]
    timeout: Duration,
    /// The limit for the whole fetch
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    deadline: Option<Duration>,
    /// The method [default: GET, or POST with --data]
    #[arg(long, value_name = "M", value_parser = method)]
    method: Option<Method>,
    /// A request header; may be repeated
    #[arg(long, value_name = "Name: value")]
    header: Vec<String>,
    /// The request body
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    data: Option<String>,
    /// An http or https URL
    url: String,
}

#[tokio::main]
async fn main() -> ExitCode {
    let args = Args::parse();
    // The layer's deadline ends at each response head. This one covers redirects and the body, and
    // comes just after so that the layer's better message wins.
    let deadline = args.deadline.unwrap_or(Duration::MAX);
    let fetched =
        tokio::time::timeout(deadline.saturating_add(Duration::from_millis(50)), fetch(args)).await;
    match fetched
        .unwrap_or_else(|_| Err(format!("gave up: the deadline of {deadline:?} passed").into()))
    {
        Ok((status, bytes)) => {
            println!("{status}: {bytes} bytes");
            ExitCode::from(u8::from(!status.is_success()))
        }
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

async fn fetch(args: Args) -> Result<(StatusCode, usize), BoxError> {
    let uri: Uri = common::url(&args.url)?;
    let method =
        args.method.unwrap_or(if args.data.is_some() { Method::POST } else { Method::GET });
    let mut request = Request::builder().method(method).uri(uri);
    for line in &args.header {
        let (name, value) = header(line)?;
        request = request.header(name, value);
    }
    let request = request.body(Full::<Bytes>::from(args.data.unwrap_or_default()))?;

    let mut retry = RetryLayer::default()
        .retries(args.retries)
        .attempt_timeout(args.timeout)
        .on_retry(|attempt, delay| {
            eprintln!("attempt {}: {attempt}; retrying in {delay:.1?}", attempt.number())
        });
    if let Some(deadline) = args.deadline {
        retry = retry.deadline(deadline);
    }
    // A body gets as long as the head could have had.
    let patience = args.timeout.saturating_mul(args.retries.saturating_add(1));
    // The follower goes above the retries, so that each hop is retried alone and a POST is never repeated.
    let redirects = Standard::default()
        .and::<_, Full<Bytes>, RetryError>(clone_body_fn(|body: &Full<Bytes>| Some(body.clone())));
    let client = ServiceBuilder::new()
        .layer(ResumeLayer::default().stall_timeout(args.timeout).patience(patience))
        .layer(FollowRedirectLayer::with_policy(redirects))
        .layer(retry)
        .service(common::client()?);

    let response = client.oneshot(request).await?;
    let (status, mut body, mut bytes) = (response.status(), pin!(response.into_body()), 0);
    while let Some(frame) = body.frame().await {
        bytes += frame.map_err(common::body_error)?.data_ref().map_or(0, Bytes::len);
    }
    Ok((status, bytes))
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds =
        text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds
        .filter(|seconds| !seconds.is_zero())
        .ok_or("expected a positive number of seconds, such as 2 or 0.5")
}

fn method(text: &str) -> Result<Method, http::method::InvalidMethod> {
    text.to_ascii_uppercase().parse()
}

/// Parsed here and not by clap, whose message would repeat a secret value.
fn header(line: &str) -> Result<(HeaderName, HeaderValue), &'static str> {
    let (name, value) = line.split_once(':').ok_or("bad --header: expected 'Name: value'")?;
    let name = name
        .trim()
        .parse()
        .map_err(|_| "bad --header: the name has a character that is not allowed")?;
    let value =
        value.trim().parse().map_err(|_| "bad --header: the value has a control character")?;
    Ok((name, value))
}
