//! Step 2: making an attempt's request, and sending it.

use http::{Request, Uri, request::Parts};

use super::{Call, Flight};
use crate::{
    call::{
        config::Config, connection::Connection, events, leg::Leg, limits::Client,
        neighbours::ResendCount,
    },
    error::BoxFuture,
    policy::Outcome,
    replay::Reader,
    time::Time,
};

impl Call {
    /// Makes `head` ready to send, or gives the hook's future that will.
    pub(in crate::call) fn prepare(
        &mut self,
        config: &Config,
        head: &mut Option<Box<Parts>>,
        addressed: bool,
        last: Outcome<'_>,
    ) -> Option<BoxFuture<Parts>> {
        let hook = config.hooks.prepare_retry.as_ref().filter(|_| head.is_none());
        let made = head.get_or_insert_with(|| Box::new(self.opening.head.to_parts()));
        if !addressed {
            self.route.address(&mut made.uri);
        }
        Some(hook?(*head.take()?, &self.previous_attempt(config, last)))
    }

    /// Moves the request's own `uri` to the member that has given leave, if one has.
    pub(in crate::call) fn address(&self, uri: &mut Uri) {
        self.route.address(uri);
    }

    /// Whether the hook has moved the attempt to a host whose leave it does not have.
    pub(in crate::call) fn was_moved(&mut self, config: &Config, head: &Parts) -> bool {
        self.route.follow(config, &head.uri)
    }

    /// When the user's own code, a hook or a body factory, must have finished if it starts now.
    pub(in crate::call) fn hook_deadline(&self, config: &Config, now: Time) -> Time {
        match self.opening.limits.deadline {
            Some(_) => self.deadline(),
            None => now + self.opening.limits.default_deadline(&config.settings),
        }
    }

    /// Notes that an attempt goes out, and gives its number. `last` is how the one before it went.
    pub(in crate::call) fn sending<B>(
        &mut self,
        config: &Config,
        request: &mut Request<B>,
        last: Outcome<'_>,
        reader: Reader,
        now: Time,
    ) -> u32 {
        let (client, resends) = (self.opening.limits.client, self.newest_number());
        if resends > 0 {
            let (wait, elapsed) = (self.record.take_wait(now), now - self.opening.started);
            events::retrying(
                client,
                &self.previous_attempt(config, last),
                request.uri(),
                wait,
                elapsed,
            );
            request.extensions_mut().insert(ResendCount(resends));
        }
        let mut leg =
            self.route.sending(request, resends > 0 && config.hooks.prepare_retry.is_some(), now);
        if self.resumed.is_some() {
            events::resume_sent(config, || leg.name(&self.opening.head));
        }
        let was_silent = std::mem::take(&mut self.was_silent);
        let connection = match client {
            Client::Tower => config.live.connections.watch(request, was_silent),
            _ => Connection::default(),
        };
        let number = self.take_off(reader, connection, leg, now);
        events::sending(config, request, number);
        // Last of all, so that no hook sees them.
        let member = self.flights.last().and_then(|flight| flight.leg.member.as_ref());
        if let Some(member) = member.filter(|it| it.has_headers() && it.receives(request.uri())) {
            member.set_headers(request.headers_mut());
        }
        number
    }

    pub(super) fn take_off(
        &mut self,
        reader: Reader,
        connection: Connection,
        leg: Box<Leg>,
        now: Time,
    ) -> u32 {
        (self.attempts, self.tries, self.may_copy) = (self.attempts + 1, self.tries + 1, None);
        self.stopwatch.sent(&self.opening.limits, self.flights.is_empty(), now);
        let number = self.newest_number();
        self.flights.push(Flight { number, sent: now, reader, connection, leg });
        number
    }
}
