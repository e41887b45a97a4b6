//! The decisions of one call: an outcome and the time go in, and the next step comes out.
//!
//! Nothing here polls or reads a clock. Times are kept as offsets from the start of the call, where
//! arithmetic can saturate and `Duration::MAX` means never.

use std::time::Duration;

use http::Request;
use rand::rngs::SmallRng;
use tokio::time::Instant;
use tower::BoxError;

use crate::{
    call::config::{Config, Limits},
    host::budget::{Answer, Claim, LOOK_AGAIN},
    policy::attempt::{Attempt, Outcome},
    policy::backoff::up_to,
    policy::{Policy, Verdict},
    replay::head::RequestHead,
    stats::{AttemptRecord, RetryStats, StopReason},
};

/// With a zero backoff, one retry in this many still sleeps, so that the runtime can go idle.
const SPIN_LIMIT: u32 = 64;

pub(crate) enum Step {
    /// Hand the last attempt's response to the caller.
    Deliver(StopReason),
    /// Wait this long, then ask [`Call::admit`].
    Wait(Duration),
    /// Send the next attempt.
    Retry,
    /// Stop. The error, if any, replaces the last attempt's as the source.
    GiveUp(StopReason, Option<BoxError>),
}

pub(crate) struct Call {
    pub(crate) head: RequestHead,
    pub(crate) limits: Limits,
    started: Instant,
    /// Made when the call turns out not to be a plain first-try success.
    story: Option<Box<Story>>,
}

struct Story {
    stats: RetryStats,
    /// When the attempt in flight was sent.
    sent: Duration,
    /// When the first attempt was sent, or the client last took a frame of a streamed body.
    moved: Duration,
    doublings: u32,
    /// The delay that the last response asked for.
    hint: Option<Duration>,
    claim: Option<Claim>,
    rng: SmallRng,
}

impl Call {
    /// A call whose first attempt is sent at `now`.
    #[inline]
    pub(crate) fn new(head: RequestHead, limits: Limits, now: Instant) -> Self {
        Self { head, limits, started: now, story: None }
    }

    /// Notes that the first attempt has not been sent after all. A queue for readiness may be long
    /// and healthy, so the default deadline does not run until then.
    pub(crate) fn hold_first(&mut self, config: &Config) {
        let story = self.story(config);
        (story.stats.attempts, story.moved) = (0, Duration::MAX);
    }

    fn story(&mut self, config: &Config) -> &mut Story {
        self.story.get_or_insert_with(|| {
            Box::new(Story {
                stats: RetryStats::new(1),
                sent: Duration::ZERO,
                moved: Duration::ZERO,
                doublings: 0,
                hint: None,
                claim: None,
                rng: config.rng(),
            })
        })
    }

    /// The last attempt, as policies and hooks see it.
    #[inline]
    pub(crate) fn attempt<'a>(&'a self, config: &'a Config, outcome: Outcome<'a>) -> Attempt<'a> {
        Attempt { number: self.attempts(), request: &self.head, outcome, setting: &config.setting }
    }

    #[inline]
    fn attempts(&self) -> u32 {
        self.story.as_ref().map_or(1, |story| story.stats.attempts)
    }

    pub(crate) fn hint(&self) -> Option<Duration> {
        self.story.as_ref()?.hint
    }

    #[inline]
    fn deadline(&self) -> Duration {
        match &self.story {
            Some(story) if !self.limits.hard_deadline => {
                story.moved.saturating_add(self.limits.deadline)
            }
            _ => self.limits.deadline,
        }
    }

    #[inline]
    fn attempt_timeout(&self) -> Duration {
        let active =
            self.story.as_ref().map_or(Duration::ZERO, |story| story.sent.max(story.moved));
        active.saturating_add(self.limits.attempt_timeout)
    }

    /// When the attempt in flight is cut: the start of the call, and the time after it.
    #[inline]
    pub(crate) fn attempt_ends(&self) -> (Instant, Duration) {
        (self.started, self.attempt_timeout().min(self.deadline()))
    }

    /// When the call is cut, in the same form.
    pub(crate) fn call_ends(&self) -> (Instant, Duration) {
        (self.started, self.deadline())
    }

    /// The limit that [`attempt_ends`](Self::attempt_ends) stands for.
    pub(crate) fn nearest_limit(&self) -> Duration {
        if self.attempt_timeout() <= self.deadline() {
            self.limits.attempt_timeout
        } else {
            self.limits.deadline
        }
    }

    pub(crate) fn time_left(&self, now: Instant) -> Duration {
        self.deadline().saturating_sub(now - self.started)
    }

    /// Notes when the upload last moved, and says whether that is news.
    pub(crate) fn note_progress(&mut self, config: &Config, at: Instant) -> bool {
        let at = at - self.started;
        let story = self.story(config);
        let news = at > story.moved;
        story.moved = story.moved.max(at);
        news
    }

    #[inline]
    pub(crate) fn classify(
        &self,
        config: &Config,
        policy: &impl Policy,
        outcome: Outcome<'_>,
    ) -> Verdict {
        let attempt = self.attempt(config, outcome);
        let verdict = policy.classify(&attempt);
        match config.retry_if.as_ref().map(|retry_if| (retry_if(&attempt), verdict.is_transient()))
        {
            Some((true, false)) => Verdict::transient(&attempt),
            Some((false, true)) => Verdict::Permanent,
            _ => verdict,
        }
    }

    /// Ends a call whose first response is final and of which nobody wants a record. This is what
    /// [`judge`](Self::judge) would do, without the clock or an allocation.
    #[inline]
    pub(crate) fn ends_at_once(&self, config: &Config, verdict: &Verdict) -> bool {
        let plain = matches!(verdict, Verdict::Success | Verdict::Permanent)
            && self.story.is_none()
            && !self.limits.record_stats
            && config.on_attempt.is_none();
        if plain {
            self.earn(config);
        }
        plain
    }

    #[inline]
    fn earn(&self, config: &Config) {
        if let Some(budget) = &config.budget {
            budget.earn(|| config.host(&self.head));
        }
    }

    /// Decides what follows an attempt. `body` says whether the request body can be sent again.
    pub(crate) fn judge(
        &mut self,
        (config, policy): (&Config, &impl Policy),
        outcome: Outcome<'_>,
        verdict: Verdict,
        body: impl FnOnce() -> Result<(), StopReason>,
        now: Instant,
    ) -> Step {
        let answered = matches!(outcome, Outcome::Response(_) | Outcome::Value);
        self.record(config, outcome, &verdict, now);
        if answered && !verdict.is_transient() {
            self.earn(config);
        } else if let Some(claim) = &mut self.story(config).claim {
            claim.forfeit();
        }

        let (hint, unprocessed) = match verdict {
            Verdict::Transient { delay, unprocessed } => (delay, unprocessed),
            Verdict::Stop(error) => return Step::GiveUp(StopReason::Policy, Some(error)),
            Verdict::Success if answered => return Step::Deliver(StopReason::Success),
            _ if answered => return Step::Deliver(StopReason::Permanent),
            _ => return Step::GiveUp(StopReason::Permanent, None),
        };
        let (safe, left) = (self.limits.repeat.allows(unprocessed), self.time_left(now));
        let reason = if answered && !safe {
            return Step::Deliver(StopReason::UnsafeToRepeat);
        } else if left.is_zero() {
            StopReason::Deadline
        } else if !safe {
            StopReason::UnsafeToRepeat
        } else if self.attempts() > self.limits.retries.min(u32::MAX - 1) {
            StopReason::RetriesExhausted
        } else if let Err(reason) = body() {
            reason
        } else {
            let delay = self.delay(config, policy, outcome, hint, left);
            if delay < left {
                return self.announce(config, outcome, delay);
            }
            StopReason::Deadline
        };
        Step::GiveUp(reason, None)
    }

    fn record(&mut self, config: &Config, outcome: Outcome<'_>, verdict: &Verdict, now: Instant) {
        let duration = (now - self.started).saturating_sub(self.story(config).sent);
        let attempt = self.attempt(config, outcome);
        if let Some(hook) = &config.on_attempt {
            hook(&attempt, duration);
        }
        let (hint, unprocessed) = match *verdict {
            Verdict::Transient { delay, unprocessed } => (delay, unprocessed),
            Verdict::Stop(_) => (attempt.retry_after(), false),
            Verdict::Success | Verdict::Permanent => (None, false),
        };
        let error = attempt.error().map(|_| attempt.to_string().into());
        let record =
            AttemptRecord { duration, status: attempt.status(), error, delay: None, unprocessed };
        let story = self.story(config);
        if record.status.is_some() || hint.is_some() {
            story.hint = hint;
        }
        story.stats.record(record);
    }

    fn delay(
        &mut self,
        config: &Config,
        policy: &impl Policy,
        outcome: Outcome<'_>,
        hint: Option<Duration>,
        left: Duration,
    ) -> Duration {
        let (backoff, story) = (&config.backoff, self.story(config));
        let doublings = story.doublings;
        story.doublings = doublings.saturating_add(1);
        if let Some(delay) = hint.and_then(|hint| backoff.hinted(hint, left, &mut story.rng)) {
            if backoff.pushback {
                story.doublings = 0;
            }
            return delay;
        }
        let proposed = backoff.exponential(doublings, &mut story.rng);
        policy.backoff(&self.attempt(config, outcome), proposed)
    }

    fn announce(&mut self, config: &Config, outcome: Outcome<'_>, mut delay: Duration) -> Step {
        if self.attempts().is_multiple_of(SPIN_LIMIT) {
            delay = delay.max(Duration::from_millis(1));
        }
        self.story(config).stats.add_delay(delay);
        if let (Some(budget), 1) = (&config.budget, self.attempts()) {
            self.story(config).claim = Some(budget.claim(config.host(&self.head)));
        }
        let attempt = self.attempt(config, outcome);
        #[cfg(feature = "tracing")]
        crate::call::trace::retrying(&attempt, delay);
        if let Some(hook) = &config.on_retry {
            hook(&attempt, delay);
        }
        Step::Wait(delay)
    }

    /// Decides what follows a wait.
    pub(crate) fn admit(&mut self, config: &Config, now: Instant) -> Step {
        let left = self.time_left(now);
        if left.is_zero() {
            return Step::GiveUp(StopReason::Deadline, None);
        }
        let last = self.limits.retries > 1 && self.attempts() == self.limits.retries;
        let story = self.story(config);
        let Some(claim) = &mut story.claim else { return Step::Retry };
        let wait = match claim.ask(story.hint.is_some(), last, now) {
            Answer::Granted => return Step::Retry,
            Answer::LookAgain => up_to(LOOK_AGAIN, &mut story.rng),
            Answer::Refused => Duration::MAX,
        };
        if wait >= left {
            return Step::GiveUp(StopReason::BudgetExhausted, None);
        }
        story.stats.add_delay(wait);
        Step::Wait(wait)
    }

    /// Notes that an attempt is being sent, other than the one that `new` stands for.
    pub(crate) fn sending<B>(&mut self, config: &Config, request: &Request<B>, now: Instant) {
        let sent = now - self.started;
        let story = self.story(config);
        story.sent = sent;
        story.moved = story.moved.min(sent);
        story.stats.attempts += 1;
        if let Some(hook) = &config.on_request {
            hook(&RequestHead::of(request), story.stats.attempts);
        }
    }

    /// Ends the call, and gives back what it held of the budget.
    pub(crate) fn close(
        &mut self,
        config: &Config,
        reason: StopReason,
        now: Instant,
    ) -> RetryStats {
        let elapsed = now - self.started;
        let story = self.story(config);
        story.claim = None;
        let blank = RetryStats::new(story.stats.attempts);
        let mut stats = std::mem::replace(&mut story.stats, blank);
        (stats.elapsed, stats.reason) = (elapsed, reason);
        stats
    }

    /// Tells the log and the hook that the call gave up.
    pub(crate) fn report(&self, config: &Config, outcome: Outcome<'_>, stats: &RetryStats) {
        let attempt = self.attempt(config, outcome);
        #[cfg(feature = "tracing")]
        crate::call::trace::gave_up(&attempt, stats);
        if let Some(hook) = &config.on_give_up {
            hook(&attempt, stats);
        }
    }
}
