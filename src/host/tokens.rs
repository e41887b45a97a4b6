//! The tokens that ration one kind of attempt.

use std::time::Duration;

use crate::time::Time;

/// The most attempts that can be saved up for.
const MAX_SAVED: i64 = 20;
/// When every caller is waiting, only a probe can bring news. This is the longest to go without.
const LONGEST_WITHOUT_NEWS: Duration = Duration::from_secs(5);

/// A success earns one token. A host has `START` at first, and an attempt costs at least `PRICE`.
#[derive(Default)]
pub(super) struct Tokens<const START: i64, const PRICE: i64> {
    /// Negative when more has been earned than the host started with.
    spent: i64,
    last_probe: Time,
}

impl<const START: i64, const PRICE: i64> Tokens<START, PRICE> {
    pub(super) fn is_full(&self) -> bool {
        self.spent <= 0
    }

    pub(super) fn has(&self, cost: i64) -> bool {
        self.spent + cost <= START
    }

    /// Pays `cost`, if need be with a `loan` of enough for that many attempts.
    pub(super) fn take(&mut self, cost: i64, loan: usize) -> bool {
        let available = self.spent + cost <= (START + loan as i64 * PRICE).min(MAX_SAVED * PRICE);
        self.spent += cost * i64::from(available);
        available
    }

    /// What is earned for the calls that are `waiting` is kept until they come for it.
    pub(super) fn earn(&mut self, tokens: i64, waiting: usize) {
        self.spent = (self.spent - tokens).max(START - (MAX_SAVED + waiting as i64) * PRICE);
    }

    /// Lets an attempt go without tokens, or says when one may: `every` so often, and when there has
    /// been no news for a while since `last_news`.
    pub(super) fn probe(
        &mut self,
        every: Duration,
        last_news: Time,
        now: Time,
    ) -> Result<(), Time> {
        let due =
            (self.last_probe + every).min(self.last_probe.max(last_news) + LONGEST_WITHOUT_NEWS);
        if now < due {
            return Err(due);
        }
        self.last_probe = now;
        Ok(())
    }

    /// Takes back what an attempt paid. One that paid nothing was a probe.
    pub(super) fn give_back(&mut self, paid: i64) {
        self.spent -= paid;
        if paid == 0 {
            self.last_probe = Time::LONG_AGO;
        }
    }
}
