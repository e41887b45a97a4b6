//! How a member of a group has been doing, and when one that is put aside gets a trial.

use std::sync::Arc;

use super::{
    breaker::Breaker,
    health::PLAINLY_WELL,
    report::{Change, Report},
    silence::REMEMBER,
    table::Entry,
};
use crate::time::Time;

/// A trial is likely to fail, so at most one call in this many is one.
const CALLS_PER_TRIAL: u32 = 20;

/// What is known of a member, best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    Well,
    FailedLately,
    /// `has_waited` says that enough calls have passed it over for one to be a trial.
    Aside {
        next_trial: Time,
        has_waited: bool,
    },
}

impl Standing {
    pub(super) fn is_aside(self) -> bool {
        matches!(self, Self::Aside { .. })
    }
}

/// Only a member that has failed has one.
#[derive(Default)]
pub(crate) struct MemberHealth {
    pub(super) name: Option<Arc<str>>,
    pub(super) breaker: Breaker,
    successes_in_a_row: u32,
    passed_over: u32,
    last_news: Time,
}

impl MemberHealth {
    pub(super) fn hear(&mut self, report: &Report, now: Time) -> Option<Change> {
        if report.failure.is_some() {
            (self.successes_in_a_row, self.last_news) = (0, now);
            return self.breaker.failed(report.path, true, now);
        }
        self.successes_in_a_row += 1;
        if self.successes_in_a_row >= PLAINLY_WELL {
            self.last_news = Time::LONG_AGO;
        }
        self.breaker.succeeded()
    }

    /// `is_call` says that a new call is choosing its member.
    pub(super) fn standing(&mut self, is_call: bool, now: Time) -> Standing {
        if self.breaker.opened.is_none() {
            self.passed_over = 0;
            return if self.last_news == Time::LONG_AGO {
                Standing::Well
            } else {
                Standing::FailedLately
            };
        }
        // It stays aside for as long as its group is in use, however few calls there are.
        (self.passed_over, self.last_news) = (self.passed_over.saturating_add(is_call.into()), now);
        Standing::Aside {
            next_trial: self.breaker.next_trial(),
            has_waited: self.passed_over >= CALLS_PER_TRIAL,
        }
    }

    pub(super) fn begin_trial(&mut self, now: Time) {
        (self.passed_over, _) = (0, self.breaker.trial(now));
    }
}

impl Entry for MemberHealth {
    fn forget_at(&self) -> Option<Time> {
        Some(self.last_news + REMEMBER)
    }
}
