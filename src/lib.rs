//! Safe HTTP retries for tower: timeouts, backoff, `Retry-After`, body replay and a retry budget,
//! with nothing to tune.
//!
//! ```
//! use bytes::Bytes;
//! use http_body_util::Full;
//! use hyper_util::{client::legacy::Client, rt::TokioExecutor};
//! use tower::ServiceBuilder;
//! use tower_http_retry::RetryLayer;
//!
//! # async fn run(request: http::Request<Full<Bytes>>) -> Result<(), tower::BoxError> {
//! let client = Client::builder(TokioExecutor::new()).build_http::<Full<Bytes>>();
//! let client = ServiceBuilder::new().layer(RetryLayer::default()).service(client);
//! let response = client.send(request).await?;
//! # Ok(()) }
//! ```
//!
//! An *attempt* is any send, a *retry* is any attempt after the first, and a *call* is one request
//! from the caller.
//!
//! | To | Use | Guide |
//! |---|---|---|
//! | Retry requests | [`RetryLayer`] | [what is retried](guide::retries), [the budget](guide::budget) |
//! | Retry streams and files | [`ReplayBody`], [`BodyFactory`] | [request bodies](guide::bodies) |
//! | Cut the latency tail | [`HedgeLayer`] | [the other layers](guide::layers) |
//! | Retry a cut response body | [`BufferResponseLayer`] | |
//! | Resume a cut download | [`ResumeLayer`] | |
//! | Retry reqwest, tonic or any closure | [`RetryLayer`], [`Retrier`] | [integrations](guide::integrations), [migration](guide::migration) |
//!
//! # Features
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `hyper` | yes | Knows which of hyper's errors were never sent, and which no retry can help |
//! | `axum` | yes | Replays `axum::body::Body` |
//! | `tracing` | yes | Logs each retry, and giving up |
//! | `http2` | | Knows HTTP/2's REFUSED_STREAM and GOAWAY |
//! | `reqwest` | | [`RetryLayer`] as a `reqwest_middleware::Middleware` |
//! | `grpc` | | `RetryLayer::grpc()`, for tonic |

#[macro_use]
mod accessors;
mod buffer;
mod call;
mod clients;
mod error;
mod hedge;
mod host;
mod layer;
mod policy;
mod replay;
mod resume;
mod settings;
mod stats;
mod time;

#[cfg(feature = "grpc")]
pub use crate::clients::grpc::Grpc;
pub use crate::{
    buffer::{BufferResponse, BufferResponseLayer, BufferedBody},
    call::ResendCount,
    clients::{
        operation::{OperationError, Retrier},
        tower::{ResponseFuture, Retry, SendFuture},
    },
    error::RetryError,
    hedge::{Hedge, HedgeLayer, Hedged},
    host::{Budget, Endpoints, HostState, InvalidEndpoints},
    layer::RetryLayer,
    policy::{Attempt, DefaultPolicy, Policy, ResponseHead, Verdict, hints::parse_retry_after},
    replay::{BodyFactory, Recorded, Replay, ReplayBody, Replayable, RequestHead},
    resume::{Resume, ResumeBody, ResumeFrom, ResumeLayer},
    settings::{Jitter, RetryAfter, RetryOptions, RetrySettings, UnsafeMethods},
    stats::{AttemptRecord, RetryStats, StopReason},
};

/// The manual.
// Its examples use every feature, so they are tested only when all are on.
#[cfg(all(doc, any(not(doctest), all(feature = "axum", feature = "grpc", feature = "reqwest"))))]
pub mod guide {
    #[doc = include_str!("../docs/retries.md")]
    pub mod retries {}
    #[doc = include_str!("../docs/bodies.md")]
    pub mod bodies {}
    #[doc = include_str!("../docs/budget.md")]
    pub mod budget {}
    #[doc = include_str!("../docs/layers.md")]
    pub mod layers {}
    #[doc = include_str!("../docs/integrations.md")]
    pub mod integrations {}
    #[doc = include_str!("../docs/migration.md")]
    pub mod migration {}
    #[cfg(doctest)]
    #[doc = include_str!("../README.md")]
    mod readme {}
}
