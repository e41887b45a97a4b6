//! All state that calls share: what is known of each host, and the calls that wait for it.
//!
//! A *controller* hears what became of attempts, and answers when the next may go:
//!
//! | Controller | Holds back | Because |
//! |---|---|---|
//! | `Health` | retries, and with the breaker all attempts | the host is failing |
//! | `Silence` | copies of silent reads | the host may only be slow |
//! | `Throttle` | all attempts, with `throttle()` | a rate limit |
//! | `RetryPace` | retries, without `throttle()` | a rate limit |
//!
//! A *gate* is a controller with its queue, and a *ticket* is one attempt's place at a gate. A
//! *refusal* is always the host's, as in a 429. When a gate keeps an attempt back, that is a *hold*.
//! The time is always an argument, so nothing here needs a runtime.

mod breaker;
mod budget;
mod endpoint;
mod endpoints;
mod gate;
mod health;
mod key;
mod pace;
mod paths;
mod patience;
mod queue;
mod quota;
mod report;
mod retry_pace;
mod silence;
mod stall;
mod standing;
mod table;
mod tally;
mod throttle;
mod tokens;

pub(crate) use self::{
    breaker::Guard,
    budget::Gates,
    endpoint::{Member, remove_secrets},
    endpoints::{Choice, Lease},
    gate::{Hold, Ticket},
    health::{Health, HealthNeed},
    key::{Key, Origin, Path, name_of, stable_hash},
    patience::Willing,
    report::{Change, Report},
    retry_pace::{RetryNeed, RetryPace},
    silence::{CopyNeed, OVERDUE, Silence},
    standing::Standing,
    table::{Entry, Table, lock},
    throttle::{LONGEST_WAIT, Refusals, Throttle, ThrottleNeed},
};
pub use self::{
    budget::{Budget, HostState},
    endpoint::Endpoint,
    endpoints::{Endpoints, InvalidEndpoints},
};
