//! Safe HTTP retries for tower.

mod attempt;
mod backoff;
mod budget;
mod cause;
mod config;
mod drain;
mod driver;
mod engine;
mod error;
mod failure;
mod head;
mod hosts;
mod layer;
mod options;
mod policy;
mod replay;
mod retry_after;
mod service;
mod stats;
mod timer;
#[cfg(feature = "tracing")]
mod trace;
mod transport;

pub use crate::{
    attempt::{Attempt, ResponseHead},
    backoff::{Jitter, RetryAfter},
    budget::Budget,
    error::RetryError,
    head::RequestHead,
    layer::RetryLayer,
    options::RetryOptions,
    policy::{DefaultPolicy, Policy, UnsafeMethods, Verdict},
    replay::{BodyFactory, Recorded, Replay, ReplayBody, Replayable},
    retry_after::parse_retry_after,
    service::{ResponseFuture, Retry, SendFuture},
    stats::{AttemptRecord, RetryStats, StopReason},
};
