//! One call.

pub(crate) mod config;
pub(crate) mod drain;
pub(crate) mod driver;
pub(crate) mod engine;
pub(crate) mod failure;
#[cfg(feature = "tracing")]
pub(crate) mod trace;
pub(crate) mod transport;
