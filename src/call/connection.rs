//! Takes a connection that has gone silent out of hyper's pool.
//!
//! Learning an attempt's connection costs about as much as the rest of a call. So it is learned
//! only for a while after some attempt has gone silent.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use http::Request;

/// How many first attempts are watched after a silence. A retry after one always is.
const WATCHED: u32 = 64;

#[derive(Clone, Default)]
pub(super) struct Connections {
    to_watch: Arc<AtomicU32>,
}

impl Connections {
    #[inline]
    pub(super) fn are_suspect(&self) -> bool {
        self.to_watch.load(Relaxed) > 0
    }

    /// Learns the connection of `request`, if its call `was_silent` or another has been lately.
    pub(super) fn watch<B>(&self, _request: &mut Request<B>, was_silent: bool) -> Connection {
        let suspect = self.to_watch.fetch_update(Relaxed, Relaxed, |n| n.checked_sub(1)).is_ok();
        let _wanted = was_silent || suspect;
        Connection {
            #[cfg(feature = "hyper")]
            captured: _wanted.then(|| {
                // The extension's type is private. Ours goes in first, so that the user's replaces it.
                let users = std::mem::take(_request.extensions_mut());
                let captured = hyper_util::client::legacy::connect::capture_connection(_request);
                _request.extensions_mut().extend(users);
                captured
            }),
            was_silent: false,
        }
    }
}

/// The connection of an attempt in flight.
#[derive(Default)]
pub(super) struct Connection {
    #[cfg(feature = "hyper")]
    captured: Option<hyper_util::client::legacy::connect::CaptureConnection>,
    was_silent: bool,
}

impl Connection {
    /// Requests that are on the connection go on. Later ones dial again.
    pub(super) fn went_silent(&mut self, all: &Connections) {
        if !std::mem::replace(&mut self.was_silent, true) {
            all.to_watch.store(WATCHED, Relaxed);
        }
        #[cfg(feature = "hyper")]
        if let Some(captured) = &self.captured
            && let Some(connection) = &*captured.connection_metadata()
        {
            connection.poison();
        }
    }
}
