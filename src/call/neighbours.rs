//! What a call and the layers above and below it tell each other.

use std::{
    cell::Cell,
    sync::{Arc, Mutex},
};

use http::Uri;

use super::{changes::tell_member, config::Config, meters};
use crate::{
    error::SharedError,
    host::{Choice, Endpoints, Key, Lease, Member, Report, lock, name_of},
    policy::Failure,
    time::Time,
};

/// A request extension on each retry, which says how many attempts came before it.
///
/// A `TraceLayer` below can put it on its span, as OpenTelemetry's `http.request.resend_count`.
/// Middleware below the reqwest middleware finds it in its `Extensions`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResendCount(pub u32);

/// A request extension with which `ResumeLayer` asks for the rest of a download. A retry layer
/// below sends it once, as a retry, and leaves any further tries to the download.
#[derive(Clone)]
pub(crate) struct Resumed {
    /// How many requests the download has made.
    pub(crate) earlier: u32,
    /// Why the last of them failed.
    pub(crate) cause: SharedError,
}

/// A request extension on a download, which names a group's members by their places.
#[derive(Clone)]
pub(crate) struct Mirror {
    /// The member to stay with.
    pub(super) wanted: Option<u64>,
    pub(super) answered: Arc<Mutex<Option<u64>>>,
}

impl Mirror {
    pub(crate) fn new(wanted: Option<u64>) -> Self {
        Self { wanted, answered: Arc::default() }
    }

    pub(crate) fn answered(&self) -> Option<u64> {
        *lock(&self.answered)
    }
}

/// A request extension, in an `Arc`, that tells a `HedgeLayer` below about the call.
pub(crate) struct HedgeLink {
    config: Arc<Config>,
    /// The origin of the first copy's member, and its key if a hedge may leave it.
    first: Option<(Key, Option<Key>)>,
    pub(super) winner: Mutex<Option<Lease>>,
}

impl HedgeLink {
    pub(super) fn new(config: &Arc<Config>, member: Option<&Member>) -> Self {
        let first = member.map(|member| (member.origin, member.is_plain().then_some(member.key)));
        Self { config: config.clone(), first, winner: Mutex::default() }
    }

    /// The group, unless a layer in between has sent the request to another `host`.
    pub(crate) fn group(&self, host: Key) -> Option<&Endpoints> {
        self.config.endpoints.as_ref().filter(|_| self.first.is_some_and(|first| first.0 == host))
    }

    /// Counts a second copy to `host`, and moves its `uri` to another member if it can. That changes
    /// only the origin, so a hedge neither leaves nor goes to a member with a prefix or headers.
    pub(crate) fn hedge_sent(&self, host: Key, uri: &mut Uri) -> Option<Lease> {
        let free_at = |member: &Member| member.is_plain().then_some(Time::LONG_AGO);
        let member = self.first.and_then(|(_, first)| {
            let choice =
                Choice { tried: &[first?], stay: None, repeatable: false, free_at: &free_at };
            self.group(host)?.choose(self.config.gates(), &choice, Time::now())
        });
        member.iter().for_each(|member| member.address(uri, 0));
        meters::count_attempt(&self.config, name_of(uri).as_deref(), || "hedge".into());
        member
    }

    pub(crate) fn hedge_failed(&self, member: &Member) {
        let report = Report { failure: Some(Failure::Fault), ..Report::default() };
        tell_member(&self.config, member, &report, Time::now());
    }

    /// The response is this member's.
    pub(crate) fn hedge_won(&self, member: Lease) {
        *lock(&self.winner) = Some(member);
    }
}

thread_local! {
    /// A call polls the layers below it on its own thread, so it can see this count change. A
    /// request extension would do the same, but cost every call three allocations.
    static RESPONSE_FRAMES: Cell<u32> = const { Cell::new(0) };
}

/// Tells any call above that its response is moving.
#[inline]
pub(crate) fn response_moved() {
    RESPONSE_FRAMES.set(RESPONSE_FRAMES.get().wrapping_add(1));
}

#[inline]
pub(super) fn response_frames() -> u32 {
    RESPONSE_FRAMES.get()
}
