//! Makes a request body again, for a retry, a hedge or a resumed download.
//!
//! A body in memory is copied. A streamed one is recorded on a `tape` while it is sent, and each
//! attempt reads that tape through a [`Recorded`]. A large one comes from a [`BodyFactory`].

mod bodies;
mod factory;
pub(crate) mod head;
mod recorded;
mod resend;
mod tape;
mod window;
mod wrapper;

use std::fmt;

use bytes::Bytes;
use http_body::Body;

pub(crate) use self::resend::Resend;
pub use self::{factory::BodyFactory, recorded::Recorded, wrapper::ReplayBody};

/// The same as axum's default limit on request bodies.
pub(crate) const DEFAULT_LIMIT: usize = 2 * 1024 * 1024;

/// A request body that can be sent again.
///
/// It is implemented for `Full`, `Empty`, `String`, `BoxBody`, `UnsyncBoxBody`, and the bodies of
/// axum, reqwest and tonic. Wrap any other body in a [`ReplayBody`], or implement this for your own
/// type, as the [guide](crate::guide::bodies) shows.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be sent again, so a request with this body cannot be retried",
    label = "this request's body does not implement `Replayable`",
    note = "wrap the body with `request.map(tower_http_retry::ReplayBody::new)`, and build the client for `ReplayBody`",
    note = "if `{Self}` is your own type, you can implement `tower_http_retry::Replayable` for it instead"
)]
pub trait Replayable: Body + Sized + 'static {
    /// Says how this body is made again.
    fn replay(&self) -> Replay<Self>;
}

/// How a body of type `B` is made again.
pub struct Replay<B>(Way<B>);

enum Way<B> {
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
        Self(Way::Copy(copy))
    }

    /// The body is a stream. It is recorded while it is sent, and `wrap` turns the recording back
    /// into a `B`. That `B` must pass on the recording's errors, size hint and end of stream.
    pub fn recorded(wrap: fn(Recorded<B>) -> B) -> Self
    where
        B: Body<Data = Bytes> + Default + Unpin,
    {
        Self(Way::Record(Wrap { take: std::mem::take, wrap, can_fail: true }))
    }

    /// The body is sent once, unless its request has a [`BodyFactory`].
    pub fn never() -> Self {
        Self(Way::Never)
    }
}

impl<B> fmt::Debug for Replay<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Way::Never => "Replay::never()",
            Way::Copy(_) => "Replay::copied(..)",
            Way::Record(_) => "Replay::recorded(..)",
        })
    }
}
