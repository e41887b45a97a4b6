//! Safe HTTP retries for tower.

mod attempt;
mod backoff;
mod budget;
mod buffer;
mod cause;
mod config;
mod drain;
mod driver;
mod engine;
mod error;
mod failure;
#[cfg(feature = "grpc")]
mod grpc;
mod head;
mod hedge;
mod hosts;
mod layer;
mod operation;
mod options;
mod policy;
mod replay;
#[cfg(feature = "reqwest")]
mod reqwest;
mod resume;
mod retry_after;
mod service;
mod stats;
mod timer;
#[cfg(feature = "tracing")]
mod trace;
mod transport;

#[cfg(feature = "grpc")]
pub use crate::grpc::Grpc;
pub use crate::{
    attempt::{Attempt, ResponseHead},
    backoff::{Jitter, RetryAfter},
    budget::Budget,
    buffer::{BufferResponse, BufferResponseLayer, BufferedBody},
    error::RetryError,
    head::RequestHead,
    hedge::{Hedge, HedgeLayer, Hedged},
    layer::RetryLayer,
    operation::{OperationError, Retrier},
    options::RetryOptions,
    policy::{DefaultPolicy, Policy, UnsafeMethods, Verdict},
    replay::{BodyFactory, Recorded, Replay, ReplayBody, Replayable},
    resume::{Resume, ResumeBody, ResumeLayer},
    retry_after::parse_retry_after,
    service::{ResponseFuture, Retry, SendFuture},
    stats::{AttemptRecord, RetryStats, StopReason},
};
