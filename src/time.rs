//! Points in time and a timer. This is the only file that names tokio's clock.

use std::{
    ops::{Add, Sub},
    pin::{Pin, pin},
    sync::{
        LazyLock,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use pin_project_lite::pin_project;
use tokio::{
    task::coop,
    time::{Instant, Sleep, sleep_until},
};

/// Thirty years. Adding more to an `Instant` could overflow.
const FOREVER: Duration = Duration::from_secs(30 * 365 * 24 * 60 * 60);

/// Even a busy runtime notices a timer sooner than this.
pub(crate) const LATE: Duration = Duration::from_secs(1);

/// A loop that reads a body yields after this many frames, or one that is always ready would keep
/// the timers from being polled.
pub(crate) const FRAMES_PER_POLL: usize = 128;

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// A point in time whose arithmetic saturates, so that every setting is usable. It counts
/// microseconds, which is half the size of an `Instant`, quicker to add to, and fits in an atomic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(i64);

impl Default for Time {
    fn default() -> Self {
        Self::LONG_AGO
    }
}

impl Time {
    /// The time of something that has not happened yet, as in "last refusal".
    pub(crate) const LONG_AGO: Self = Self(i64::MIN);
    pub(crate) const NEVER: Self = Self(i64::MAX);

    #[inline]
    pub(crate) fn now() -> Self {
        let (epoch, now) = (*EPOCH, Instant::now());
        // A paused clock may be behind the one that gave the epoch.
        Self(match now.checked_duration_since(epoch) {
            Some(since) => micros(since),
            None => -micros(epoch - now + Duration::from_nanos(999)),
        })
    }

    #[inline]
    fn is_finite(self) -> bool {
        self != Self::LONG_AGO && self != Self::NEVER
    }

    #[inline]
    fn instant(self) -> Instant {
        let offset = Duration::from_micros(self.0.unsigned_abs());
        if self.0 < 0 { *EPOCH - offset } else { *EPOCH + offset }
    }

    /// For how long nobody was polling, or the process was frozen, if a timer that was `due`
    /// is noticed only now.
    pub(crate) fn slept_past(self, due: Self) -> Duration {
        Some(self - due).filter(|&late| late > LATE).unwrap_or_default()
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, wait: Duration) -> Self {
        match self.is_finite() {
            _ if wait >= FOREVER => Self::NEVER,
            true => Self(self.0 + micros(wait)),
            false => self,
        }
    }
}

impl Sub for Time {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        match self.is_finite() && earlier.is_finite() {
            _ if self <= earlier => Duration::ZERO,
            true => Duration::from_micros(self.0.abs_diff(earlier.0)),
            false => Duration::MAX,
        }
    }
}

#[inline]
fn micros(duration: Duration) -> i64 {
    duration.as_secs() as i64 * 1_000_000 + i64::from(duration.subsec_micros())
}

/// A time that calls share without a lock.
pub(crate) struct AtomicTime(AtomicI64);

impl Default for AtomicTime {
    fn default() -> Self {
        Self(AtomicI64::new(Time::LONG_AGO.0))
    }
}

impl AtomicTime {
    #[inline]
    pub(crate) fn get(&self) -> Time {
        Time(self.0.load(Relaxed))
    }

    pub(crate) fn set(&self, time: Time) {
        self.0.store(time.0, Relaxed);
    }
}

pin_project! {
    /// One reusable timer. It needs no runtime until it is polled.
    #[derive(Default)]
    pub(crate) struct Timer {
        #[pin]
        sleep: Option<Sleep>,
    }
}

impl Timer {
    /// Ready from `at` on. Each poll may name another time.
    #[inline]
    pub(crate) fn poll(self: Pin<&mut Self>, at: Time, cx: &mut Context<'_>) -> Poll<()> {
        let (mut slot, at) = match at {
            Time::LONG_AGO => return Poll::Ready(()),
            Time::NEVER => return Poll::Pending,
            at => (self.project().sleep, at.instant()),
        };
        match slot.as_mut().as_pin_mut() {
            Some(sleep) if sleep.deadline() != at => sleep.reset(at),
            Some(_) => {}
            None => slot.set(Some(sleep_until(at))),
        }
        let Some(sleep) = slot.as_pin_mut() else { return Poll::Pending };
        if coop::has_budget_remaining() {
            sleep.poll(cx)
        } else {
            // A future that spends the task's whole budget on every poll must still time out.
            pin!(coop::unconstrained(sleep)).poll(cx)
        }
    }
}

pub(crate) async fn wait_until(at: Time) {
    let mut timer = pin!(Timer::default());
    std::future::poll_fn(|cx| timer.as_mut().poll(at, cx)).await;
}
