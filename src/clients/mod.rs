//! Each kind of client.

#[cfg(feature = "grpc")]
pub(crate) mod grpc;
pub(crate) mod operation;
#[cfg(feature = "reqwest")]
mod reqwest;
pub(crate) mod tower;
