//! Twenty concurrent calls find that their token has expired, and share one refresh.

use std::{sync::Arc, time::Duration};

use axum::Router;
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, header::AUTHORIZATION};
use tokio::{sync::Mutex, task::JoinSet};
use tower::{BoxError, ServiceBuilder};
use tower_http_retry::{Attempt, DefaultPolicy, Policy, RetryLayer, UnsafeMethods, Verdict};

mod common;

/// A request that was turned away with a 401 was not acted on, so even a POST can be sent again.
struct ExpiredToken;

impl Policy for ExpiredToken {
    fn classify(&self, attempt: &Attempt<'_>) -> Verdict {
        match attempt.status() {
            Some(StatusCode::UNAUTHORIZED) => Verdict::Transient { delay: None, unprocessed: true },
            _ => DefaultPolicy::new().classify(attempt),
        }
    }
}

struct Token(Mutex<HeaderValue>);

impl Token {
    /// The current token. It is refreshed first if it is the `rejected` one, so only once.
    async fn get(&self, rejected: Option<HeaderValue>) -> Result<HeaderValue, BoxError> {
        let mut token = self.0.lock().await;
        if rejected.as_ref() == Some(&token) {
            println!("refreshing the token");
            // A real program asks its identity provider here.
            tokio::time::sleep(Duration::from_millis(100)).await;
            *token = "Bearer fresh".parse()?;
        }
        Ok(token.clone())
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = common::serve(Router::new().fallback(async |headers: HeaderMap| {
        if headers[AUTHORIZATION] == "Bearer fresh" {
            StatusCode::OK
        } else {
            StatusCode::UNAUTHORIZED
        }
    }))
    .await?;

    let token = Arc::new(Token(Mutex::new("Bearer expired".parse()?)));
    let for_retries = token.clone();
    let retry = RetryLayer::new(ExpiredToken)
        .unsafe_methods(UnsafeMethods::WhenUnprocessed)
        .prepare_retry(move |mut head, previous| {
            let unauthorized = previous.status() == Some(StatusCode::UNAUTHORIZED);
            let rejected = head.headers.get(AUTHORIZATION).filter(|_| unauthorized).cloned();
            let token = for_retries.clone();
            async move {
                // Every retry starts from the original head, so every retry needs the current token.
                head.headers.insert(AUTHORIZATION, token.get(rejected).await?);
                Ok(head)
            }
        });
    let client = ServiceBuilder::new().layer(retry).service(common::client()?);

    let mut calls = JoinSet::new();
    for method in [Method::GET, Method::POST].iter().cycle().take(20) {
        let request = Request::builder()
            .method(method)
            .uri(&url)
            .header(AUTHORIZATION, token.get(None).await?);
        calls.spawn(client.send(request.body(String::new())?));
    }
    let succeeded =
        calls.join_all().await.into_iter().flatten().filter(|r| r.status().is_success()).count();
    println!("{succeeded} of 20 calls succeeded");
    Ok(())
}
