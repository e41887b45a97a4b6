//! The crate as its users see it. Timing runs on tokio's paused clock, and protocols on loopback.
#![cfg(all(feature = "axum", feature = "hyper"))]
#![allow(unreachable_pub)]

mod support;

mod backoff;
mod bodies;
mod breaker;
mod budget;
mod buffer;
mod classify;
mod copies;
mod endpoints;
mod errors;
#[cfg(feature = "grpc")]
mod grpc;
mod guarantees;
mod handover;
mod hedge;
mod hints;
mod hooks;
mod limits;
#[cfg(feature = "metrics")]
mod metrics;
mod no_harm;
mod operation;
mod providers;
mod readiness;
mod replay_property;
#[cfg(feature = "reqwest")]
mod reqwest;
mod resume;
mod settings;
mod simulation;
mod sockets;
mod streams;
mod throttle;
mod timeouts;
mod uploads;
mod worlds;
