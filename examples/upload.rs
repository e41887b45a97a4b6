//! Uploads a file far larger than the replay limit to a server that fails the first attempt.

use std::sync::atomic::{AtomicBool, Ordering};

use axum::{Router, body::Body};
use futures_util::TryStreamExt;
use http::{Request, StatusCode, header::CONTENT_LENGTH};
use tokio::fs::File;
use tokio_util::io::ReaderStream;
use tower::{BoxError, ServiceBuilder};
use tower_http_retry::{BodyFactory, RetryLayer};

mod common;

const SIZE: u64 = 64 * 1024 * 1024;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = common::serve(Router::new().fallback(store)).await?;
    let file = tempfile::NamedTempFile::new()?;
    file.as_file().set_len(SIZE)?;

    // Each attempt opens the file again, so nothing is held in memory.
    let path = file.path().to_owned();
    let factory = BodyFactory::new(move || {
        let opening = File::open(path.clone());
        async { Ok(Body::from_stream(ReaderStream::with_capacity(opening.await?, 64 * 1024))) }
    });
    let request = factory.request(Request::put(url).header(CONTENT_LENGTH, SIZE)).await?;

    let client = ServiceBuilder::new().layer(RetryLayer::default()).service(common::client()?);
    println!("client: {}", client.send(request).await?.status());
    Ok(())
}

async fn store(body: Body) -> StatusCode {
    static FIRST: AtomicBool = AtomicBool::new(true);
    let received =
        body.into_data_stream().try_fold(0, async |sum, data| Ok(sum + data.len())).await;
    let status = match received {
        Ok(_) if FIRST.swap(false, Ordering::Relaxed) => StatusCode::SERVICE_UNAVAILABLE,
        Ok(_) => StatusCode::CREATED,
        Err(_) => StatusCode::BAD_REQUEST,
    };
    println!("server: read {} bytes, answering {status}", received.unwrap_or(0));
    status
}
