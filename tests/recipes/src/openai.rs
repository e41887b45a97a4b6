//! async-openai, with its feature `middleware`. The service takes the place of its own retries.

use async_openai::{Client, config::OpenAIConfig, middleware::HttpRequestFactory};
use reqwest_middleware::ClientBuilder;
use tower::{BoxError, service_fn};
use tower_http_retry::{BufferResponseLayer, RetryLayer, UnsafeMethods};

/// Give `retry` an `attempt_timeout` for the first token, and `http` a `read_timeout` for the rest.
pub fn client(
    config: OpenAIConfig,
    http: reqwest::Client,
    retry: RetryLayer,
) -> Client<OpenAIConfig> {
    let retry = retry.unsafe_methods(UnsafeMethods::Always).throttle().return_last_response();
    let hold = BufferResponseLayer::until_first_event();
    let http = ClientBuilder::new(http).with(retry).with(hold).build();
    Client::with_config(config).with_http_service(service_fn(move |request: HttpRequestFactory| {
        let http = http.clone();
        async move { Ok::<_, BoxError>(http.execute(request.build().await?).await?) }
    }))
}
