//! Each kind of client, translated into calls. Nothing here decides anything about retrying.

mod foreign;
#[cfg(feature = "grpc")]
pub(crate) mod grpc;
pub(crate) mod operation;
#[cfg(feature = "reqwest")]
mod reqwest;
pub(crate) mod tower;
