//! Retries the AWS SDK's calls, with the SDK's own retries off so that the two do not multiply.

use std::error::Error;

use aws_sdk_s3::{
    Client,
    config::{self, http::HttpResponse, retry::RetryConfig},
    error::{ProvideErrorMetadata, SdkError},
    operation::put_object::PutObjectError,
    primitives::ByteStream,
};
use tower_http_retry::{OperationError, Retrier};

/// A client that makes one attempt for each call.
pub fn client(config: config::Builder) -> Client {
    Client::from_conf(config.retry_config(RetryConfig::disabled()).build())
}

/// Putting the same bytes under the same key again is harmless.
pub async fn put(
    retrier: &Retrier,
    client: &Client,
    (bucket, key): (&str, &str),
    bytes: &[u8],
) -> Result<(), OperationError<SdkError<PutObjectError>>> {
    let put = || {
        client.put_object().bucket(bucket).key(key).body(ByteStream::from(bytes.to_vec())).send()
    };
    retrier.run(put, is_transient).await.map(drop)
}

/// Reads the body within the attempt, so that a cut download is retried too.
pub async fn get(
    retrier: &Retrier,
    client: &Client,
    (bucket, key): (&str, &str),
) -> Result<Vec<u8>, OperationError<SdkError<aws_sdk_s3::operation::get_object::GetObjectError>>> {
    let get = || async {
        let object = client.get_object().bucket(bucket).key(key).send().await?;
        let cut = |error| {
            SdkError::dispatch_failure(aws_sdk_s3::error::ConnectorError::io(Box::new(error)))
        };
        Ok(object.body.collect().await.map_err(cut)?.to_vec())
    };
    retrier.run(get, is_transient).await
}

fn is_transient<E: Error + ProvideErrorMetadata>(error: &SdkError<E, HttpResponse>) -> bool {
    match error {
        SdkError::TimeoutError(_) | SdkError::ResponseError(_) => true,
        SdkError::DispatchFailure(failure) => !failure.is_user(),
        SdkError::ServiceError(failure) => {
            matches!(failure.raw().status().as_u16(), 429 | 500 | 502..=504)
                || error.code() == Some("RequestTimeout")
        }
        _ => false,
    }
}
