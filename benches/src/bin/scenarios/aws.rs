//! The AWS SDK's own runtime in its adaptive retry mode, over a simulated server.

use std::{
    io,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use aws_smithy_async::{rt::sleep::TokioSleep, time::SystemTimeSource};
use aws_smithy_runtime::client::{orchestrator::operation::Operation, retries::RetryPartition};
use aws_smithy_runtime_api::client::{
    http::{HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn},
    interceptors::context::InterceptorContext,
    orchestrator::{HttpRequest, HttpResponse, OrchestratorError},
    result::ConnectorError,
    retries::classifiers::{ClassifyRetry, RetryAction},
    runtime_plugin::StaticRuntimePlugin,
};
use aws_smithy_types::{
    body::SdkBody,
    config_bag::Layer,
    retry::{ErrorKind, RetryConfig},
    timeout::TimeoutConfig,
};
use benches::secs;
use tower::{ServiceExt, service_fn};

use crate::world::{Client, Req, Res};

pub fn adaptive(server: Client) -> Client {
    // The runtime keeps one limiter for each partition, for the whole process.
    static CLIENTS: AtomicU32 = AtomicU32::new(0);
    let name = format!("client-{}", CLIENTS.fetch_add(1, Relaxed));
    let mut partition = Layer::new("partition");
    partition.store_put(RetryPartition::new(name.clone()));
    let connector = SharedHttpConnector::new(Connector(server));
    let operation = Operation::builder()
        .service_name(name)
        .operation_name("get")
        .http_client(http_client_fn(move |_, _| connector.clone()))
        .endpoint_url("http://a.test")
        .no_auth()
        .standard_retry(&RetryConfig::adaptive().with_max_attempts(4))
        .runtime_plugin(StaticRuntimePlugin::new().with_config(partition.freeze()))
        .retry_classifier(Throttling)
        .timeout_config(TimeoutConfig::disabled())
        .sleep_impl(TokioSleep::new())
        .time_source(SystemTimeSource::new())
        .serializer(|call: String| Ok(HttpRequest::new(call.into())))
        .deserializer(|response| match response.status().is_success() {
            true => Ok(()),
            false => Err(OrchestratorError::operation(io::Error::other("refused"))),
        })
        .build();
    Client::new(service_fn(move |request: Req| {
        let operation = operation.clone();
        async move { Ok(operation.invoke(request.into_body()).await.map(|()| Res::default())?) }
    }))
}

#[derive(Debug)]
struct Connector(Client);

impl HttpConnector for Connector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let call = String::from_utf8_lossy(request.body().bytes().unwrap()).into_owned();
        let response =
            self.0.clone().oneshot(http::Request::get("http://a.test/").body(call).unwrap());
        HttpConnectorFuture::new(async {
            let response = response.await.map_err(ConnectorError::io)?;
            Ok(HttpResponse::try_from(response.map(SdkBody::from)).unwrap())
        })
    }
}

#[derive(Debug)]
struct Throttling;

impl ClassifyRetry for Throttling {
    fn classify_retry(&self, context: &InterceptorContext) -> RetryAction {
        let Some(response) =
            context.response().filter(|response| response.status().as_u16() == 429)
        else {
            return RetryAction::NoActionIndicated;
        };
        match response.headers().get("retry-after").and_then(|seconds| seconds.parse().ok()) {
            Some(seconds) => RetryAction::retryable_error_with_explicit_delay(
                ErrorKind::ThrottlingError,
                secs(seconds),
            ),
            None => RetryAction::throttling_error(),
        }
    }

    fn name(&self) -> &'static str {
        "429"
    }
}
