//! Makes a request's head and body again, for a retry, a hedge or a resumed download.
//!
//! A body in memory is copied. A streamed one is recorded on a `tape` while it is sent, and each
//! attempt reads that tape through a [`Recorded`]. A large one comes from a [`BodyFactory`].

mod bodies;
mod factory;
mod head;
mod progress;
mod recorded;
mod replayer;
mod tape;
mod upload;
mod window;
mod wrapper;

use std::fmt;

use bytes::Bytes;
use http_body::Body;

pub use self::{factory::BodyFactory, head::RequestHead, recorded::Recorded, wrapper::ReplayBody};
pub(crate) use self::{
    progress::Progress,
    replayer::Replayer,
    upload::{Reader, Upload},
};

/// A request body that can be sent again.
///
/// It is implemented for `Full`, `Empty`, `String`, `BoxBody`, `UnsyncBoxBody`, and the bodies of
/// axum, reqwest and tonic. Wrap any other body in a [`ReplayBody`], or implement this for your own
/// type, as the [guide](crate::guide::bodies) shows.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be sent again, so a request with this body cannot be retried",
    label = "this request's body does not implement `Replayable`",
    note = "wrap the body with `request.map(tower_http_retry::ReplayBody::new)`, and build the client for `ReplayBody`",
    note = "if `{Self}` can copy itself, give that function to `RetryLayer::layer_copying`",
    note = "if `{Self}` is your own type, you can implement `tower_http_retry::Replayable` for it instead"
)]
pub trait Replayable: Body + Sized + 'static {
    /// Says how this body is made again.
    fn replay(&self) -> Replay<Self>;
}

/// How a body of type `B` is made again.
pub struct Replay<B>(Strategy<B>);

enum Strategy<B> {
    Never,
    Copy(fn(&mut B) -> B),
    Record(Wrap<B>),
}

/// How a `B` moves onto a tape, and how a reader of the tape becomes a `B` again.
struct Wrap<B> {
    take: fn(&mut B) -> B,
    wrap: fn(Recorded<B>) -> B,
    /// Whether that `B` can return an error of our making.
    can_fail: bool,
}

impl<B> Replay<B> {
    /// The body is in memory, and each attempt gets a clone.
    pub fn cloned() -> Self
    where
        B: Clone,
    {
        Self::copied(|body| body.clone())
    }

    /// The body is in memory, and `copy` makes another like it.
    pub fn copied(copy: fn(&mut B) -> B) -> Self {
        Self(Strategy::Copy(copy))
    }

    /// The body is a stream. It is recorded while it is sent, and `wrap` turns the recording back
    /// into a `B`. That `B` must pass on the recording's errors, size hint and end of stream.
    pub fn recorded(wrap: fn(Recorded<B>) -> B) -> Self
    where
        B: Body<Data = Bytes> + Default + Unpin,
    {
        Self(Strategy::Record(Wrap { take: std::mem::take, wrap, can_fail: true }))
    }

    pub(crate) fn is_in_memory(&self) -> bool {
        matches!(self.0, Strategy::Copy(_))
    }

    /// The body is sent once, unless its request has a [`BodyFactory`].
    pub fn never() -> Self {
        Self(Strategy::Never)
    }
}

impl<B> fmt::Debug for Replay<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Strategy::Never => "Replay::never()",
            Strategy::Copy(_) => "Replay::copied(..)",
            Strategy::Record(_) => "Replay::recorded(..)",
        })
    }
}
