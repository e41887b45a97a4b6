//! How long to wait before a retry.

use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::SmallRng};

use crate::settings::{Jitter, RetryAfter, Settings};

/// One call's waits.
pub(crate) struct Backoff {
    /// The seed of the next random wait, which is smaller than a generator.
    seed: u64,
    doublings: u32,
}

impl Backoff {
    pub(crate) fn new(seed: u64) -> Self {
        Self { seed, doublings: 0 }
    }

    /// The next ordinary wait. Each is twice the one before.
    pub(crate) fn exponential(&mut self, settings: &Settings) -> Duration {
        let nanos =
            settings.base_delay.as_nanos().saturating_mul(2u128.saturating_pow(self.doublings));
        let ceiling = u64::try_from(nanos)
            .map_or(Duration::MAX, Duration::from_nanos)
            .min(settings.max_delay);
        self.doublings = self.doublings.saturating_add(1);
        match settings.jitter {
            Jitter::Full => self.up_to(ceiling),
            Jitter::Equal => ceiling - self.up_to(ceiling / 2),
            Jitter::None => ceiling,
        }
    }

    /// The wait for a delay that the server `named`, if that replaces the ordinary one.
    /// `left` is the call's time left.
    pub(crate) fn named(
        &mut self,
        settings: &Settings,
        named: Duration,
        left: Duration,
    ) -> Option<Duration> {
        let cap = match settings.retry_after() {
            RetryAfter::Ignore => return None,
            _ if named.is_zero() && !settings.pushback => return None,
            RetryAfter::Capped => settings.max_delay,
            RetryAfter::Strict => Duration::MAX,
        };
        self.doublings = if settings.pushback { 0 } else { self.doublings.saturating_add(1) };
        // The throttle spreads calls by itself.
        if settings.pushback || settings.throttle || settings.jitter == Jitter::None || named >= cap
        {
            return Some(named.min(cap));
        }
        // Jitter alone must not use up the time that the retry needs.
        let spread = (named / 10).min(left.saturating_sub(named) / 2).min(cap - named);
        Some(named + self.up_to(spread))
    }

    fn up_to(&mut self, most: Duration) -> Duration {
        let mut rng = SmallRng::seed_from_u64(self.seed);
        let wait = rng.random_range(Duration::ZERO..=most);
        self.seed = rng.random();
        wait
    }
}
