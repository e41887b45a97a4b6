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
//! # The defaults
//!
//! A *call* is one request from you, an *attempt* is one send of it, and a *retry* is any attempt
//! after the first.
//!
//! - There are 3 retries of 408, 429, 5xx but 501, timeouts and transport errors. A POST or PATCH is
//!   sent once.
//! - The backoff starts at 300 ms and doubles, with jitter. `Retry-After` is honoured up to 20 s.
//! - A read that is silent for 10 s gets a copy beside it, and a silent write is left alone. Unless
//!   you set a `deadline`, a call ends after a silence of 2 minutes, or 10 for a write.
//! - Retries to a failing host wait in a queue, for up to 10 s. First attempts never wait.
//! - A streamed request body is replayed up to 2 MiB.
//! - **Giving up is an `Err`**, also on a 503. The [`RetryError`] holds the last response.
//!
//! | To | Use | Guide |
//! |---|---|---|
//! | Retry requests | [`RetryLayer`] | [what is retried](guide::retries), [timeouts](guide::timeouts) |
//! | Keep to a rate limit | [`RetryLayer::throttle`] | [hosts](guide::hosts) |
//! | Spare a dead host, or fail over | [`RetryLayer::circuit_breaker`], [`Endpoints`] | [hosts](guide::hosts) |
//! | Retry streams and files | [`ReplayBody`], [`BodyFactory`] | [request bodies](guide::bodies) |
//! | Retry a cut response, or cut the latency tail | [`BufferResponseLayer`], [`HedgeLayer`] | [what is retried](guide::retries) |
//! | Retry an LLM's stream until its first token | [`BufferResponseLayer::until_first_event`] | [what is retried](guide::retries) |
//! | Resume a download | [`ResumeLayer`] | [downloads](guide::downloads) |
//! | Retry reqwest, tonic or any closure | [`RetryLayer`], [`Retrier`] | [clients](guide::clients), [migration](guide::migration) |
//! | Configure, watch and test it | [`RetrySettings`] | [production](guide::production), [testing](guide::testing) |
//!
//! # Features
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `hyper` | yes | Knows which of hyper's errors were never sent, and leaves its silent connections |
//! | `axum` | yes | Replays `axum::body::Body` |
//! | `tracing` | yes | Logs retries, giving up, and changes in a host's state |
//! | `http2` | | Knows HTTP/2's REFUSED_STREAM and GOAWAY |
//! | `reqwest` | | The layers over reqwest, as middleware or around its client |
//! | `grpc` | | `RetryLayer::grpc()`, for tonic |
//! | `metrics` | | `RetryLayer::record_metrics()` |
//! | `serde` | | Reads and writes [`RetrySettings`] |
#![cfg_attr(docsrs, feature(doc_cfg))]

#[macro_use]
mod macros;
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
    host::{Budget, Endpoint, Endpoints, HostState, InvalidEndpoints},
    layer::RetryLayer,
    policy::{Attempt, DefaultPolicy, Policy, ResponseHead, Verdict, hints::parse_retry_after},
    replay::{BodyFactory, Recorded, Replay, ReplayBody, Replayable, RequestHead},
    resume::{Resume, ResumeBody, ResumeFrom, ResumeLayer},
    settings::{Jitter, RetryAfter, RetryOptions, RetrySettings, UnsafeMethods},
    stats::{AttemptRecord, RetryStats, StopReason, WaitCause},
};

/// The manual.
// Its examples use every feature, so they are tested only when all are on.
#[cfg(all(doc, any(not(doctest), all(feature = "axum", feature = "grpc", feature = "reqwest"))))]
pub mod guide {
    macro_rules! pages {
        ($($page:ident)*) => {$(
            // The first definition of a link wins, so these replace a page's own, which name files.
            #[doc = "[clients]: crate::guide::clients"]
            #[doc = "[downloads]: crate::guide::downloads"]
            #[doc = "[hosts]: crate::guide::hosts"]
            #[doc = "[performance]: crate::guide::performance"]
            #[doc = "[timeouts]: crate::guide::timeouts"]
            #[doc = ""]
            #[doc = include_str!(concat!("../docs/", stringify!($page), ".md"))]
            pub mod $page {}
        )*};
    }
    pages!(retries timeouts hosts bodies downloads clients production testing migration performance);

    #[cfg(doctest)]
    #[doc = include_str!("../README.md")]
    mod readme {}
}
