//! Step 2: making an attempt's request, and sending it.

use std::{mem, sync::Arc};

use http::{Request, request::Parts};

use super::Call;
use crate::{
    call::{
        limits::Client,
        logs, meters,
        neighbours::{HedgeLink, ResendCount},
    },
    error::BoxFuture,
    host::{Origin, name_of},
    policy::Outcome,
    replay::{Reader, RequestHead},
    time::Time,
};

impl Call {
    /// Makes `head` ready to send, or gives the hook's future that will.
    pub(crate) fn prepare(
        &self,
        head: &mut Option<Box<Parts>>,
        last: Outcome<'_>,
    ) -> Option<BoxFuture<Parts>> {
        let hook = self.config.hooks.prepare_retry.as_ref().filter(|_| head.is_none());
        self.address(&mut head.get_or_insert_with(|| Box::new(self.opening.head.to_parts())).uri);
        Some(hook?(*head.take()?, &self.previous(last)))
    }

    /// Follows the URI that the hook has left. Says whether the leave was another host's.
    pub(crate) fn follow(&mut self, Parts { uri, .. }: &Parts) -> bool {
        let host = Origin::of_uri(uri).map_or(self.config.unnamed_host, Origin::key);
        let member = self.next.member.as_ref();
        let is_moved = member.map_or(host != self.next.host, |member| !member.receives(uri));
        if is_moved {
            self.next.move_to_host(host);
        }
        is_moved
    }

    /// When the user's own code, a hook or a body factory, must have finished if it starts now.
    pub(crate) fn hook_deadline(&self, now: Time) -> Time {
        match self.opening.limits.deadline {
            Some(_) => self.deadline(),
            None => now + self.opening.limits.default_deadline(&self.config.settings),
        }
    }

    /// Notes that an attempt goes out. `last` is how the one before it went.
    pub(crate) fn sending<B>(
        &mut self,
        request: &mut Request<B>,
        last: Outcome<'_>,
        reader: Reader,
        now: Time,
    ) {
        let (client, resends) = (self.opening.limits.client, self.requests());
        if resends > 0 {
            let (wait, elapsed) = (self.record.take_wait(now), now - self.opening.started);
            logs::retrying(client, &self.previous(last), request.uri(), wait, elapsed);
            request.extensions_mut().insert(ResendCount(resends));
        }
        self.go_to_member(request.headers_mut());

        let (config, leg) = (&self.config, &mut self.next);
        if let Some(member) = &leg.member {
            (leg.moved_to, leg.name) =
                (Some(request.uri().clone().into()), Some(member.name.clone()));
        } else if resends > 0 && config.hooks.prepare_retry.is_some() {
            (leg.moved_to, leg.name) = (Some(request.uri().clone().into()), name_of(request.uri()));
        }
        if let Some(mut ticket) = leg.silence.take() {
            // A copy's tokens are spent, however it ends.
            ticket.report(false, None, now, |_, _, _| ());
        }
        if leg.member.is_some() || config.settings.record_metrics {
            let link = Arc::new(HedgeLink::new(config, leg.member.as_deref()));
            request.extensions_mut().insert(leg.hedge.insert(link).clone());
        }
        if self.earlier > 0 {
            meters::count_resume(config, leg.name.as_deref());
        }
        if client == Client::Tower {
            leg.connection = config.connections.watch(request, mem::take(&mut self.was_silent));
        }
        leg.reader = reader;
        self.take_off(now);

        if let Some(hook) = &self.config.hooks.on_request {
            hook(&RequestHead::of(request), self.requests());
        }
        // Last of all, so that no hook sees them.
        let member = self.flights.last().and_then(|flight| flight.member.as_ref());
        if let Some(member) = member.filter(|it| it.has_headers() && it.receives(request.uri())) {
            member.set_headers(request.headers_mut());
        }
    }

    pub(super) fn take_off(&mut self, now: Time) {
        (self.attempts, self.tries) = (self.attempts + 1, self.tries + 1);
        (self.next.number, self.next.sent, self.next.may_copy) = (self.requests(), now, None);
        self.stopwatch.sent(&self.opening.limits, self.flights.is_empty(), now);
        self.flights.reserve_exact(1);
        self.flights.push(mem::take(&mut self.next));
    }

    /// How many requests have been sent, those of its download included.
    pub(super) fn requests(&self) -> u32 {
        self.attempts.saturating_add(self.earlier)
    }
}
