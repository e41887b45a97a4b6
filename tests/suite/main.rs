//! The crate as its users see it. Timing runs on tokio's paused clock, and protocols on loopback.
#![cfg(all(feature = "axum", feature = "hyper"))]
#![allow(unreachable_pub)]

mod support;

mod backoff;
mod bodies;
mod budget;
mod buffer;
mod classify;
mod errors;
#[cfg(feature = "grpc")]
mod grpc;
mod handover;
mod hedge;
mod hints;
mod hooks;
mod operation;
mod readiness;
mod replay_property;
#[cfg(feature = "reqwest")]
mod reqwest;
mod resume;
mod simulation;
mod sockets;
mod timeouts;
mod uploads;
