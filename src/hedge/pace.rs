//! When a host's calls are hedged, and how many of them.

use std::time::Duration;

/// How many answers seed the percentile. Nothing is hedged before that.
const SEED_CALLS: usize = 20;
/// The tracker's settled step, and the larger one it starts with to recover from an unlucky seed.
const STEP_RANGE: (f64, f64) = (0.02, 0.2);
/// The most hedges that a calm host can save up.
const MAX_SAVED: f64 = 50.0;
/// The timer's resolution, and a day: the bounds of an adaptive delay, in seconds.
const DELAY_RANGE: (f64, f64) = (0.001, 86_400.0);

#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    pub(super) percentile: f64,
    pub(super) max_extra_load: f64,
    pub(super) fixed_delay: Option<Duration>,
}

/// One host's state.
#[derive(Default)]
pub(super) struct Pace {
    seed: Vec<Duration>,
    /// The running percentile of the latency, in seconds.
    delay: Option<f64>,
    observed: u32,
    /// Hedges earned and not sent. One may be sent on credit, so that a fixed delay works at once.
    saved: f64,
}

impl Pace {
    /// Counts a call, and says when to hedge it.
    pub(super) fn begin(&mut self, rules: &Rules) -> Option<Duration> {
        self.saved = (self.saved + rules.max_extra_load).min(MAX_SAVED);
        rules.fixed_delay.or(self.delay.map(Duration::from_secs_f64))
    }

    /// Notes an answer that came with no hedge due.
    pub(super) fn answered(&mut self, rules: &Rules, latency: Duration) {
        if self.delay.is_some() {
            return self.track(rules, false);
        }
        self.seed.push(latency);
        if self.seed.len() == SEED_CALLS {
            let mut seed = std::mem::take(&mut self.seed);
            seed.sort_unstable();
            let rank = (rules.percentile * (SEED_CALLS - 1) as f64) as usize;
            self.delay = Some(seed[rank].as_secs_f64().clamp(DELAY_RANGE.0, DELAY_RANGE.1));
        }
    }

    /// Notes a call that outlived the delay.
    pub(super) fn late(&mut self, rules: &Rules) {
        self.track(rules, true);
    }

    /// Takes one hedge, if the cap allows it.
    pub(super) fn spend(&mut self) -> bool {
        // Ten tenths must not round to more than one.
        let allowed = self.saved > 1e-9;
        self.saved -= f64::from(u8::from(allowed));
        allowed
    }

    /// The steps up and down balance when `1 - percentile` of the calls are late.
    fn track(&mut self, rules: &Rules, late: bool) {
        let Some(delay) = &mut self.delay else { return };
        self.observed = self.observed.saturating_add(1);
        let step = (SEED_CALLS as f64 / f64::from(self.observed)).clamp(STEP_RANGE.0, STEP_RANGE.1);
        let error = f64::from(u8::from(late)) - (1.0 - rules.percentile);
        *delay = (*delay * (step * error).exp()).clamp(DELAY_RANGE.0, DELAY_RANGE.1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_start_large_and_settle() {
        let rules = Rules { percentile: 0.95, max_extra_load: 0.1, fixed_delay: None };
        let mut pace = Pace { delay: Some(1.0), ..Pace::default() };
        let steps = (0..1500).map(|_| {
            pace.delay = Some(1.0);
            pace.late(&rules);
            (pace.delay.unwrap().ln() / 0.95 * 1000.0).round()
        });
        let steps: Vec<_> = steps.collect();
        assert_eq!([steps[0], steps[399], steps[1499]], [200.0, 50.0, 20.0]);
    }
}
