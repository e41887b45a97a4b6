//! The state that calls share.

pub(crate) mod budget;
pub(crate) mod table;
