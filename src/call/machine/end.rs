//! Step 5: ending the call with a reply, with an error, or because it was dropped.

use std::{mem, time::Duration};

use tower::{BoxError, timeout::error::Elapsed};

use super::{Call, Stop};
use crate::{
    call::{last::Last, limits::TELLING_SILENCE, logs, meters, transport::Reply},
    error::{Explained, RetryError, TimedOut},
    host::Report,
    policy::Outcome,
    replay::Replayer,
    stats::{RetryStats, StopReason},
    time::Time,
};

/// How long a call that has given up waits for the body of its last response.
const LAST_DRAIN: Duration = Duration::from_secs(1);

/// How a call that gave up ends.
pub(crate) enum End<R> {
    Reply(R),
    /// The error still needs the body of the last response, which may take until then.
    Error(RetryError, Time),
}

impl Call {
    /// Ends the call with `reply`. The attempts that were still in flight have been dropped.
    pub(crate) fn deliver(&mut self, reason: StopReason, reply: &mut impl Reply, now: Time) {
        for leg in self.flights.drain(..) {
            let error = Explained::permanent("dropped, since another attempt succeeded");
            let attempt = leg.describe(self.opening.attempt(&self.config, Outcome::Error(&*error)));
            self.record.attempt_overtaken(&self.config, &leg, &attempt, now);
        }
        let stats = self.close(reason, now);
        if stats.attempts > 1 || self.opening.limits.record_stats {
            reply.attach(stats);
        }
    }

    pub(crate) fn give_up<R: Reply, B>(
        &mut self,
        Stop(mut reason, mut source): Stop,
        last: &mut Last<R, R::Body>,
        body: &Replayer<B>,
        now: Time,
    ) -> End<R> {
        // Whatever the client made of it, a failed request body is the real cause.
        if source.is_none() && body.upload.has_failed() {
            (reason, source) = (StopReason::BodyFailed, body.upload.take_failure(last.error()));
        }
        let (limits, deadline) = (self.opening.limits, self.deadline());
        let past_deadline = reason == StopReason::Deadline && now >= deadline;
        if self.requests() == 0 {
            // With no attempt to report, the hook hears of what kept the first from being sent.
            last.error = Some(match (source.take(), limits.deadline) {
                (Some(source), _) => source,
                (_, Some(deadline)) if past_deadline => Box::new(TimedOut::Deadline(deadline)),
                _ => Explained::permanent(reason.to_string()),
            });
        }
        let (stats, attempt) = (self.close(reason, now), self.previous(last.outcome()));
        if !self.is_resumed() {
            logs::gave_up(limits.client, &attempt, &stats);
            self.config.hooks.on_give_up.iter().for_each(|hook| hook(&attempt, &stats));
        }
        let timed_out = past_deadline || source.is_none() && attempt.is_timeout();
        if source.is_none()
            && let Some(mut reply) = last.take_reply()
        {
            body.upload.deliver(body.upload.newest());
            reply.attach(stats);
            return End::Reply(reply);
        }
        last.discard();
        let elapsed =
            |error: BoxError| if error.is::<TimedOut>() { Elapsed::new().into() } else { error };
        let mut error = RetryError::new(stats, source.or_else(|| last.error.take().map(elapsed)));
        (error.0.retry_after, error.0.timed_out) = (self.record.named_delay, timed_out);
        End::Error(error, deadline.min(now + LAST_DRAIN))
    }

    fn close(&mut self, reason: StopReason, now: Time) -> RetryStats {
        self.is_over = true;
        self.next.move_to_host(self.next.host);
        let mut stats = self.record.close(now);
        (stats.attempts, stats.reason) = (self.attempts, reason);
        if self.opening.started != Time::LONG_AGO {
            stats.elapsed = now - self.opening.started;
        }
        if !self.is_resumed() {
            meters::count_call(&self.config, self.next.name.as_deref(), reason);
        }
        self.config.hooks.on_end.iter().for_each(|hook| hook(&self.opening.head, &stats));
        stats
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if self.is_over {
            return;
        }
        let now = Time::now();
        for leg in mem::take(&mut self.flights) {
            self.next = leg;
            // A host that never answers shows only in callers that leave.
            if (self.config.settings.circuit_breaker || self.next.member.is_some())
                && self.stopwatch.silence_of(self.next.sent, now) >= TELLING_SILENCE
            {
                self.tell_health(&Report { path: self.path, ..self.next.silent() }, now);
            }
            self.record.attempt_abandoned(&self.config, &self.next);
        }
        self.close(StopReason::Cancelled, now);
    }
}
