//! The values of the metrics' labels, whose number is bounded.

use std::{
    collections::BTreeSet,
    sync::{PoisonError, RwLock},
};

use crate::stats::StopReason;

/// Hosts beyond this many, in the whole process, share one label.
const MAX_HOSTS: usize = 100;

pub(super) fn host(name: Option<&str>) -> &'static str {
    static KNOWN: RwLock<BTreeSet<&str>> = RwLock::new(BTreeSet::new());
    let Some(name) = name else { return "none" };
    let find = |known: &BTreeSet<&'static str>| {
        known.get(name).copied().or((known.len() >= MAX_HOSTS).then_some("other"))
    };
    let found = find(&KNOWN.read().unwrap_or_else(PoisonError::into_inner));
    found.unwrap_or_else(|| {
        let mut known = KNOWN.write().unwrap_or_else(PoisonError::into_inner);
        find(&known).unwrap_or_else(|| {
            let label: &str = name.to_owned().leak();
            known.insert(label);
            label
        })
    })
}

pub(super) fn reason(reason: StopReason) -> &'static str {
    match reason {
        StopReason::Success => "success",
        StopReason::Permanent => "permanent",
        StopReason::RetriesExhausted => "retries_exhausted",
        StopReason::Deadline => "deadline",
        StopReason::BudgetExhausted => "budget_exhausted",
        StopReason::CircuitOpen => "circuit_open",
        StopReason::RateLimited => "rate_limited",
        StopReason::UnsafeToRepeat => "unsafe_to_repeat",
        StopReason::BodyTooLarge => "body_too_large",
        StopReason::BodyNotReplayable => "body_not_replayable",
        StopReason::BodyFailed => "body_failed",
        StopReason::PrepareFailed => "prepare_failed",
        StopReason::NotReady => "not_ready",
        StopReason::Policy => "policy",
        StopReason::Cancelled => "cancelled",
    }
}
