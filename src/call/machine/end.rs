//! Step 5: ending the call with a reply, with an error, or because it was dropped.

use std::time::Duration;

use tower::{BoxError, timeout::error::Elapsed};

use super::{Call, Flight, Stop};
use crate::{
    call::{
        config::Config, drain::LAST_DRAIN, events, last::Last, leg::Leg, limits::TELLING_SILENCE,
        opening::Opening, record::Record, transport::Reply,
    },
    error::{Details, Explained, RetryError, TimedOut},
    policy::{Outcome, Verdict},
    replay::Replayer,
    stats::{RetryStats, StopReason},
    time::Time,
};

/// How a call that gave up ends.
pub(in crate::call) enum End<R> {
    Reply(R),
    /// The error still needs the body of the last response, which may take until then.
    Error(RetryError, Time),
}

impl Call {
    /// Ends the call with `reply`. The attempts that were still in flight have been dropped.
    pub(in crate::call) fn deliver(
        &mut self,
        config: &Config,
        reason: StopReason,
        reply: &mut impl Reply,
        now: Time,
    ) {
        for mut flight in std::mem::take(&mut self.flights) {
            let overtaken = Explained::permanent("dropped, since another attempt succeeded");
            let attempt = self.attempt(config, &flight, Outcome::Error(&*overtaken));
            let summary =
                Record::summarise(config, &attempt, &Verdict::Permanent, now - flight.sent);
            self.record.attempt_overtaken(config, summary, flight.leg.name(&self.opening.head));
        }
        let stats = self.close(reason, now);
        if stats.attempts > 1 || self.opening.limits.record_stats {
            reply.attach(stats);
        }
    }

    pub(in crate::call) fn give_up<R: Reply, B>(
        &mut self,
        config: &Config,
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
        if self.newest_number() == 0 {
            // With no attempt to report, the hook hears of what kept the first from being sent.
            last.set_error(match (source.take(), limits.deadline) {
                (Some(source), _) => source,
                (_, Some(deadline)) if past_deadline => Box::new(TimedOut::Deadline(deadline)),
                _ => Explained::permanent(reason.to_string()),
            });
        }
        let stats = self.close(reason, now);
        let attempt = self.previous_attempt(config, last.outcome());
        if self.resumed.is_none() {
            events::gave_up(config, limits.client, &attempt, &stats);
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
        let source = source.or_else(|| last.take_error().map(elapsed));
        let retry_after = self.record.named_delay;
        let details =
            Details { stats, source, response: None, truncated: false, retry_after, timed_out };
        End::Error(RetryError(Box::new(details)), deadline.min(now + LAST_DRAIN))
    }

    fn close(&mut self, reason: StopReason, now: Time) -> RetryStats {
        let Opening { head, started, .. } = &self.opening;
        let mut name = None;
        for mut flight in self.flights.drain(..) {
            name = flight.leg.name(head);
            self.record.attempt_abandoned(name.as_deref());
        }
        let elapsed = if *started == Time::LONG_AGO { Duration::ZERO } else { now - *started };
        let stats = self.record.close(reason, self.attempts, elapsed, now);
        self.route.close();
        self.record
            .tell_end(head, &stats, self.resumed.is_some(), || name.or(self.route.name(head)));
        stats
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if self.flights.is_empty() && !self.record.is_watched() {
            return;
        }
        let now = Time::now();
        for Flight { leg, sent, .. } in &mut self.flights {
            // A host that never answers shows only in callers that leave.
            if (leg.gauged.breaker || leg.member.is_some())
                && self.stopwatch.silence_of(*sent, now) >= TELLING_SILENCE
            {
                let name = |leg: &mut Leg| self.route.host_name(leg, &self.opening.head);
                leg.report_to_health(&leg.silent_since(*sent), name, now);
            }
        }
        self.close(StopReason::Cancelled, now);
    }
}
