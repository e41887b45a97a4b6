//! How long to wait before a retry.

use std::time::Duration;

use rand::{RngExt, rngs::SmallRng};

/// How a backoff is randomised, so that calls that failed together do not retry together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Jitter {
    /// Anything from zero to the whole backoff.
    #[default]
    Full,
    /// From half of the backoff to all of it.
    Equal,
    /// Exactly the backoff.
    None,
}

/// What to do with a delay that the server asks for, in `Retry-After` or a header like it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RetryAfter {
    /// Wait that long, but at most [`max_delay`](crate::RetryLayer::max_delay).
    #[default]
    Capped,
    /// Never retry early: wait in full, or stop at once if that would pass the deadline.
    Strict,
    /// Use the ordinary backoff.
    Ignore,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    pub(crate) base: Duration,
    pub(crate) max: Duration,
    pub(crate) jitter: Jitter,
    pub(crate) retry_after: RetryAfter,
    /// gRPC's pushback is obeyed to the letter, zero included, and restarts the backoff (gRFC A6).
    pub(crate) pushback: bool,
}

impl Default for Backoff {
    fn default() -> Self {
        Self {
            base: Duration::from_millis(300),
            max: Duration::from_secs(20),
            jitter: Jitter::default(),
            retry_after: RetryAfter::default(),
            pushback: false,
        }
    }
}

impl Backoff {
    /// The wait that has been doubled `doublings` times.
    pub(crate) fn exponential(&self, doublings: u32, rng: &mut SmallRng) -> Duration {
        let nanos = self.base.as_nanos().saturating_mul(2u128.saturating_pow(doublings));
        let ceiling =
            u64::try_from(nanos).map_or(Duration::MAX, Duration::from_nanos).min(self.max);
        match self.jitter {
            Jitter::Full => up_to(ceiling, rng),
            Jitter::Equal => ceiling - up_to(ceiling / 2, rng),
            Jitter::None => ceiling,
        }
    }

    /// The wait for a server's `hint`, if it replaces the backoff. `left` is the call's time left.
    pub(crate) fn hinted(
        &self,
        hint: Duration,
        left: Duration,
        rng: &mut SmallRng,
    ) -> Option<Duration> {
        let cap = match self.retry_after {
            RetryAfter::Ignore => return None,
            _ if hint.is_zero() && !self.pushback => return None,
            RetryAfter::Capped => self.max,
            RetryAfter::Strict => Duration::MAX,
        };
        if self.pushback || self.jitter == Jitter::None {
            return Some(hint.min(cap));
        }
        // Jitter alone must not use up the time that the retry needs.
        let spread = (hint / 10).min(left.saturating_sub(hint) / 2);
        Some(hint.saturating_add(up_to(spread, rng)).min(cap))
    }
}

pub(crate) fn up_to(most: Duration, rng: &mut SmallRng) -> Duration {
    rng.random_range(Duration::ZERO..=most)
}
