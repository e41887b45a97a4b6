//! One lazy, reusable timer.

use std::{
    pin::{Pin, pin},
    task::{Context, Poll},
    time::Duration,
};

use pin_project_lite::pin_project;
use tokio::{
    task::coop,
    time::{Instant, Sleep, sleep_until},
};

/// Thirty years. Anything later is never, and adding it to an `Instant` could overflow.
const NEVER: Duration = Duration::from_secs(30 * 365 * 24 * 60 * 60);

pin_project! {
    /// It needs no runtime until it is polled.
    #[derive(Default)]
    pub(crate) struct Timer {
        #[pin]
        sleep: Option<Sleep>,
    }
}

impl Timer {
    /// Ready once `after` has passed since `from`. Each poll may name another time.
    #[inline]
    pub(crate) fn poll(
        self: Pin<&mut Self>,
        (from, after): (Instant, Duration),
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        if after >= NEVER {
            return Poll::Pending;
        }
        let (mut slot, at) = (self.project().sleep, from + after);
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
