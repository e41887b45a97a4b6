//! One call, from its first attempt to its result.
//!
//! `machine` makes every decision, and is the place to start. `driver` and `ongoing` only poll.

mod config;
mod connection;
mod drain;
mod driver;
pub(crate) mod events;
#[cfg(feature = "metrics")]
mod labels;
mod last;
mod leg;
mod limits;
mod machine;
pub(crate) mod neighbours;
mod ongoing;
mod opening;
mod record;
mod route;
mod stopwatch;
mod transport;

pub use self::neighbours::ResendCount;
pub(crate) use self::{
    config::{Config, Events, Predicate, Setup},
    driver::Driver,
    limits::{Client, Limits, WRITE_SILENCE},
    transport::{Inspect, Reply, ServiceTransport, Transport, outcome, take_ready},
};
