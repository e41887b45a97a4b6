//! Bodies that are made afresh for each attempt.

use std::sync::Arc;

use http::{Request, request::Builder};
use tower::BoxError;

use crate::error::BoxFuture;

/// A request extension that makes each attempt's body, so that a file of any size can be retried
/// with nothing buffered.
///
/// The factory must make the same bytes every time. A later body of another length ends the call.
/// The request also carries a real first body, so it is still sent whole if a layer on the way
/// drops its extensions.
///
/// ```
/// use axum::body::Body;
/// use tokio_util::io::ReaderStream;
/// use tower_http_retry::BodyFactory;
///
/// # async fn upload() -> Result<(), tower::BoxError> {
/// let factory = BodyFactory::new(|| async {
///     let file = tokio::fs::File::open("backup.tar").await?;
///     Ok(Body::from_stream(ReaderStream::new(file)))
/// });
/// let request = factory.request(http::Request::put("https://example.com/backup.tar")).await?;
/// # Ok(()) }
/// ```
pub struct BodyFactory<B>(pub(super) Arc<dyn Fn() -> BoxFuture<B> + Send + Sync>);

impl<B: 'static> BodyFactory<B> {
    /// A factory that calls `make` once for each attempt. If that fails, the call ends.
    pub fn new<F>(make: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<B, BoxError>> + Send + 'static,
    {
        Self(Arc::new(move || Box::pin(make())))
    }

    /// Finishes a request with its first body, and this factory as an extension.
    pub async fn request(self, head: Builder) -> Result<Request<B>, BoxError> {
        let body = self.body().await?;
        Ok(head.extension(self).body(body)?)
    }

    /// Makes a body, for clients with their own request builder, such as reqwest.
    pub fn body(&self) -> impl Future<Output = Result<B, BoxError>> + Send + use<B> {
        (self.0)()
    }
}

impl<B> Clone for BodyFactory<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

debug_shows!(BodyFactory<B>);
