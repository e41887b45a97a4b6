//! Points in time and a timer. This is the only file that names tokio's clock.

use std::{
    ops::{Add, Sub},
    pin::{Pin, pin},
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

/// A point in time whose arithmetic saturates, so that every setting is usable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Time {
    /// The time of something that has not happened yet, as in "last refusal".
    #[default]
    LongAgo,
    At(Instant),
    Never,
}

impl Time {
    #[inline]
    pub(crate) fn now() -> Self {
        Self::At(Instant::now())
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
        match self {
            _ if wait >= FOREVER => Self::Never,
            Self::At(instant) => Self::At(instant + wait),
            _ => self,
        }
    }
}

impl Sub for Time {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        match (self, earlier) {
            (Self::At(instant), Self::At(earlier)) => instant - earlier,
            _ if self > earlier => Duration::MAX,
            _ => Duration::ZERO,
        }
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
            Time::LongAgo => return Poll::Ready(()),
            Time::At(at) => (self.project().sleep, at),
            Time::Never => return Poll::Pending,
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
