//! When a host's calls are hedged, and how many of them.

use std::time::Duration;

use crate::{host::Entry, time::Time};

/// How many answers seed the percentile. Nothing is hedged before that.
const SEED_CALLS: usize = 20;
/// The tracker's settled step, and the larger one it starts with to recover from an unlucky seed.
const STEP_RANGE: (f64, f64) = (0.02, 0.2);
/// The most hedges that a calm host can save up. They lose their worth as new ones do.
const MAX_SAVED: f64 = 50.0;
/// The timer's resolution, and a day: the bounds of an adaptive delay, in seconds.
const DELAY_RANGE: (f64, f64) = (0.001, 86_400.0);

/// One stall makes every call in flight late. Together they raise the delay by no more than this.
const MAX_RISE: f64 = 1.5;
/// After this many times the usual number of calls with none late, the delay is plainly too long.
const CALM: f64 = 5.0;
/// Hedges are earned in full while this share of them helps, and at least at the second rate.
const WORTHWHILE: (f64, f64) = (0.1, 0.02);

#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    pub(super) percentile: f64,
    pub(super) max_extra_load: f64,
    pub(super) fixed_delay: Option<Duration>,
}

/// One host's state.
#[derive(Default)]
pub(super) struct Delay {
    seed: Vec<Duration>,
    /// The running percentile of the latency, in seconds.
    delay: Option<f64>,
    observed: u32,
    in_time_in_a_row: u32,
    /// The recent share of hedges that saved no time.
    futile: f64,
    /// Hedges earned and not sent. One may be sent on credit, so that a fixed delay works at once.
    saved: f64,
}

impl Entry for Delay {
    fn forget_at(&self) -> Option<Time> {
        Some(Time::NEVER)
    }
}

impl Delay {
    /// Counts a call, and says when to hedge it.
    pub(super) fn begin(&mut self, rules: &Rules) -> Option<Duration> {
        // A delay or an unlimited load that the user chose is not second-guessed.
        let is_adaptive = rules.fixed_delay.is_none() && rules.max_extra_load < 1.0;
        let worth = if is_adaptive {
            ((1.0 - self.futile) / WORTHWHILE.0).clamp(WORTHWHILE.1, 1.0)
        } else {
            1.0
        };
        self.saved = (self.saved + rules.max_extra_load * worth).min(MAX_SAVED * worth);
        rules.fixed_delay.or(self.delay.map(Duration::from_secs_f64))
    }

    /// Notes an answer that came with no hedge due.
    pub(super) fn answered(&mut self, rules: &Rules, latency: impl FnOnce() -> Duration) {
        if self.delay.is_some() {
            return self.track(rules, false, DELAY_RANGE.1);
        }
        self.seed.push(latency());
        if self.seed.len() == SEED_CALLS {
            let mut seed = std::mem::take(&mut self.seed);
            seed.sort_unstable();
            let rank = (rules.percentile * (SEED_CALLS - 1) as f64) as usize;
            self.delay = Some(seed[rank].as_secs_f64().clamp(DELAY_RANGE.0, DELAY_RANGE.1));
        }
    }

    /// Notes a call that outlived the `delay` that it began with.
    pub(super) fn late(&mut self, rules: &Rules, delay: Duration) {
        self.track(rules, true, delay.as_secs_f64() * MAX_RISE);
    }

    /// Notes whether a hedge saved time.
    pub(super) fn hedged(&mut self, helped: bool) {
        self.futile += (f64::from(u8::from(!helped)) - self.futile) / 16.0;
    }

    /// Takes one hedge, if the cap allows it.
    pub(super) fn spend(&mut self) -> bool {
        // Ten tenths must not round to more than one.
        let allowed = self.saved > 1e-9;
        self.saved -= f64::from(u8::from(allowed));
        allowed
    }

    /// The steps up and down balance when `1 - percentile` of the calls are late.
    fn track(&mut self, rules: &Rules, late: bool, ceiling: f64) {
        let Some(delay) = &mut self.delay else { return };
        self.observed = self.observed.saturating_add(1);
        self.in_time_in_a_row = if late { 0 } else { self.in_time_in_a_row.saturating_add(1) };
        let late_share = 1.0 - rules.percentile;
        let step = match f64::from(self.in_time_in_a_row) * late_share > CALM {
            true => STEP_RANGE.1,
            false => {
                (SEED_CALLS as f64 / f64::from(self.observed)).clamp(STEP_RANGE.0, STEP_RANGE.1)
            }
        };
        let next = *delay * (step * (f64::from(u8::from(late)) - late_share)).exp();
        *delay = next.min(ceiling.max(*delay)).clamp(DELAY_RANGE.0, DELAY_RANGE.1);
    }
}
