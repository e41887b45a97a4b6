//! All state that calls share: what is known of each host, and the calls that wait for it.
//!
//! An attempt passes up to two gates. One guards the host's health, with the retry tokens and the
//! breaker. The other guards its rate limit for one credential, with the pace and the quota. Each
//! hears how attempts went and answers "may this one go now?". Nothing here needs a runtime.

mod breaker;
mod budget;
mod endpoints;
mod gate;
mod health;
mod key;
mod limit;
mod pace;
mod paths;
mod queue;
mod quota;
mod rules;
mod silence;
mod stall;
mod table;
mod tokens;

pub use self::{
    budget::{Budget, HostState},
    endpoints::{Endpoints, InvalidEndpoints},
};
pub(crate) use self::{
    endpoints::{Choice, Lease, Standing},
    gate::{Answer, Ticket},
    key::{Key, Origin, Path},
    limit::LONGEST_WAIT,
    rules::{Ask, Change, Lane, Permit, Refusal, Report},
    silence::OVERDUE,
    table::{Entry, Table, lock},
};
