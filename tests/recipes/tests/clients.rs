//! The recipes for real clients, against mocks on loopback.

use std::{
    io,
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use async_openai::{config::OpenAIConfig, types::chat::CreateChatCompletionRequestArgs};
use axum::{Router, body::Body, extract::Request, response::Response};
use futures_util::{StreamExt, TryStreamExt, stream};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Api, WatchEvent};
use serde_json::json;
use tokio::time::sleep;
use tower_http_retry::{Endpoint, Endpoints, RetryLayer};

type Seen = Arc<Mutex<Vec<String>>>;

/// `answer` gets a request's URI and body, and how many like it came before.
async fn serve(
    answer: impl Fn(&str, usize) -> Response + Clone + Send + Sync + 'static,
) -> (String, Seen) {
    let (listener, seen) =
        (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), Seen::default());
    let (url, log) = (format!("http://{}", listener.local_addr().unwrap()), seen.clone());
    let app = Router::new().fallback(move |request: Request| async move {
        let (head, body) = request.into_parts();
        let is_github = ["/search", "/items"].iter().any(|path| head.uri.path().starts_with(path));
        assert!(!is_github || head.headers.contains_key("user-agent"));
        let body = axum::body::to_bytes(body, 1 << 20).await.unwrap();
        let (line, mut log) =
            (format!("{} {}", head.uri, String::from_utf8_lossy(&body)), log.lock().unwrap());
        log.push(line.clone());
        answer(&line, log.iter().filter(|seen| **seen == line).count() - 1)
    });
    tokio::spawn(axum::serve(listener, app).into_future());
    (url, seen)
}

fn reply(status: u16, headers: &[(&str, &str)], body: impl Into<Body>) -> Response {
    let head = Response::builder().status(status);
    headers
        .iter()
        .fold(head, |head, &(name, value)| head.header(name, value))
        .body(body.into())
        .unwrap()
}

/// Sends `first`, and after a `pause` the rest, or else breaks.
fn in_two(first: String, pause: Duration, rest: Option<String>) -> Body {
    let rest = stream::once(async move {
        sleep(pause).await;
        rest.ok_or(io::Error::other("cut"))
    });
    Body::from_stream(stream::iter([Ok(first)]).chain(rest))
}

#[tokio::test]
async fn async_openai_streams_a_completion_through_each_failure() {
    let (url, seen) = serve(|request, earlier| {
        let choices = json!([{ "index": 0, "delta": { "content": "hi" } }]);
        let chunk = json!({ "id": "1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": choices });
        let (token, opener, long) = (format!("data: {chunk}\n\n"), ": wait\n\n".to_owned(), Duration::from_secs(60));
        let events = |body| reply(200, &[("content-type", "text/event-stream")], body);
        let spent = [("x-ratelimit-remaining-requests", "0"), ("x-ratelimit-reset-requests", "1s")];
        match request.split("<").nth(1).unwrap().split_once('>').unwrap().0 {
            "down" if request.starts_with("/v1") => reply(503, &[], ""),
            "late" => events(in_two(token, long, None)),
            _ if earlier > 0 => events(Body::from(token + "data: [DONE]\n\n")),
            "error" => events("data: {\"error\":{\"type\":\"server_error\"}}\n\n".into()),
            "cut" => events(in_two(opener, Duration::from_millis(10), None)),
            "stall" => events(in_two(opener, long, None)),
            "quota" => reply(429, &spent, ""),
            status => reply(status.parse().unwrap_or(503), &[], ""),
        }
    })
    .await;
    let complete = async |retry: RetryLayer, failure: &str| {
        // The default configuration would read the environment's credentials.
        let config: OpenAIConfig = serde_json::from_value(json!({ "api_base": format!("{url}/v1"), "api_key": "k", "org_id": "", "project_id": "" })).unwrap();
        let http = reqwest::Client::builder()
            .no_proxy()
            .read_timeout(Duration::from_secs(1))
            .retry(reqwest::retry::never());
        let client = recipes::openai::client(
            config,
            http.build().unwrap(),
            retry.attempt_timeout(Duration::from_millis(500)),
        );
        let request = CreateChatCompletionRequestArgs::default()
            .model(format!("<{failure}>"))
            .messages([])
            .build()
            .unwrap();
        let chunks = client.chat().create_stream(request).await.unwrap().take(2);
        chunks.map(|chunk| chunk.ok()?.choices[0].delta.content.clone()).collect::<Vec<_>>().await
    };
    let (hi, sent) = (Some("hi".to_owned()), || std::mem::take(&mut *seen.lock().unwrap()).len());
    for failure in ["429", "503", "529", "quota", "error", "cut", "stall"] {
        assert_eq!(
            (complete(RetryLayer::default(), failure).await, sent()),
            (vec![hi.clone()], 2),
            "{failure}"
        );
    }
    assert_eq!(
        (complete(RetryLayer::default(), "late").await, sent()),
        (vec![hi.clone(), None], 1)
    );
    let second = Endpoint::new(format!("{url}/second/v1")).header("api-key", "two");
    let providers = Endpoints::in_order([Endpoint::new(format!("{url}/v1")), second]).unwrap();
    assert_eq!(complete(RetryLayer::default().endpoints(providers), "down").await, [hi]);
}

#[tokio::test]
async fn octocrab_waits_out_both_of_githubs_limits_while_other_calls_go_on() {
    let epoch = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let (reset, own_url) = (epoch() + 4, Arc::new(Mutex::new(String::new())));
    let base = own_url.clone();
    let (url, seen) = serve(move |request, earlier| {
        let (refusal, reset_at) = (r#"{"message":"rate limit exceeded"}"#, reset.to_string());
        let spent = [
            ("x-ratelimit-remaining", "0"),
            ("x-ratelimit-reset", &reset_at),
            ("x-ratelimit-resource", "search"),
        ];
        let next = format!("<{}/items?page=2>; rel=\"next\"", base.lock().unwrap());
        match request.trim() {
            "/search/code" if epoch() < reset => reply(403, &spent, refusal),
            "/items" => reply(200, &[("link", &next)], "[1, 2]"),
            "/items?page=2" if earlier == 0 => reply(403, &[("retry-after", "1")], refusal),
            _ => reply(200, &[], "[3]"),
        }
    })
    .await;
    own_url.lock().unwrap().clone_from(&url);
    let http = Client::builder(TokioExecutor::new()).build_http();
    let github = recipes::github::client(
        http,
        url.parse().unwrap(),
        "test".parse().unwrap(),
        octocrab::AuthState::None,
    );
    let search = github.get::<Vec<u8>, _, ()>("/search/code", None);
    let others = async {
        sleep(Duration::from_millis(200)).await;
        let started = Instant::now();
        let first = github.get::<octocrab::Page<u8>, _, ()>("/items", None).await.unwrap();
        assert!(epoch() < reset, "it did not wait for the searches' quota");
        (github.all_pages(first).await.unwrap(), started.elapsed())
    };
    let (found, (items, took)) = tokio::join!(search, others);
    assert!(found.unwrap() == [3] && items == [1, 2, 3] && took >= Duration::from_secs(1));
    assert_eq!(seen.lock().unwrap().len(), 5);
}

#[tokio::test]
async fn kube_repeats_a_refused_write_and_keeps_a_silent_watch() {
    let object = || json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": "a" } });
    let (url, seen) = serve(move |request, earlier| {
        let event = format!("{}\n", json!({ "type": "ADDED", "object": object() }));
        match earlier {
            _ if request.contains("watch=true") => {
                reply(200, &[], in_two(event.clone(), Duration::from_secs(240), Some(event)))
            }
            0 => reply(429, &[("retry-after", "1")], ""),
            _ => reply(201, &[], object().to_string()),
        }
    })
    .await;
    let client = recipes::kubernetes::client(kube::Config::new(url.parse().unwrap())).unwrap();
    let maps: Api<ConfigMap> = Api::default_namespaced(client);
    let map = serde_json::from_value(object()).unwrap();
    assert_eq!(maps.create(&Default::default(), &map).await.unwrap(), map);

    let mut watch = maps.watch(&Default::default(), "0").await.unwrap().boxed();
    assert!(matches!(watch.try_next().await, Ok(Some(WatchEvent::Added(_)))));
    tokio::time::pause();
    sleep(Duration::from_secs(239)).await;
    tokio::time::resume();
    assert!(matches!(watch.try_next().await, Ok(Some(WatchEvent::Added(_)))));
    assert_eq!(seen.lock().unwrap().len(), 3);
}
