//! One call, from its first attempt to its result.
//!
//! `machine` makes every decision, and is the place to start. `driver` and `ongoing` only poll.

mod changes;
mod config;
mod connection;
mod driver;
mod last;
mod leg;
mod limits;
pub(crate) mod logs;
mod machine;
mod meters;
pub(crate) mod neighbours;
mod ongoing;
mod opening;
mod record;
mod stopwatch;
mod transport;

pub use self::neighbours::ResendCount;
#[cfg(feature = "grpc")]
pub(crate) use self::transport::HasPolicy;
pub(crate) use self::{
    config::{Config, Predicate, Setup},
    driver::Driver,
    limits::{Client, WRITE_SILENCE},
    transport::{Inspect, Reply, ServiceTransport, Transport, outcome, take_ready},
};
