//! What a call and the layers above and below it tell each other.

use std::{cell::Cell, sync::Mutex};

use crate::{
    error::SharedError,
    host::{Budget, Choice, Endpoints, Key, Lease, lock},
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

/// A request extension, in an `Arc`, that tells a `HedgeLayer` below about the call.
pub(crate) struct HedgeLink {
    /// The group, and the member that the first copy goes to.
    pub(super) group: Option<(Endpoints, Budget, Key)>,
    #[cfg_attr(not(feature = "metrics"), allow(dead_code))]
    pub(super) metered: bool,
    pub(super) winner: Mutex<Option<Lease>>,
}

impl HedgeLink {
    /// The group, unless a layer in between has sent the request to another `host`.
    fn group(&self, host: Key) -> Option<&(Endpoints, Budget, Key)> {
        self.group.as_ref().filter(|(.., first)| *first == host)
    }

    pub(crate) fn group_key(&self, host: Key) -> Option<Key> {
        Some(self.group(host)?.0.key)
    }

    /// A member for the second copy, and another one if it can be.
    pub(crate) fn other_member(&self, host: Key) -> Option<Lease> {
        let (group, budget, first) = self.group(host)?;
        let choice = Choice { tried: &[*first], stay: None, repeatable: false };
        Some(group.choose(budget, &choice, Time::now()))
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
