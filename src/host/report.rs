//! What controllers hear, and what they have to tell.

use std::time::Duration;

use super::key::Path;
use crate::{
    policy::{Failure, hints::Quota},
    time::Time,
};

/// How an attempt went.
#[derive(Clone, Copy, Default)]
pub(crate) struct Report {
    pub(crate) path: Path,
    pub(crate) sent: Time,
    /// `None` is a success.
    pub(crate) failure: Option<Failure>,
    /// A response came, whatever its status.
    pub(crate) responded: bool,
    /// The delay that a refusal named.
    pub(crate) delay: Option<Duration>,
    pub(crate) quota: Option<Quota>,
}

impl Report {
    pub(crate) fn is_refusal(&self) -> bool {
        self.failure == Some(Failure::Limit)
    }
}

/// A change in a host's state that is worth telling.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Change {
    Limited,
    Down,
    PutAside,
    Back,
}
