//! How each well-known body type is replayed.

use std::fmt::Display;

use bytes::{Buf, Bytes};
use http_body::Body;
use http_body_util::{
    Empty, Full,
    combinators::{BoxBody, UnsyncBoxBody},
};
use tower::BoxError;

use super::{
    Recorded, Replay, ReplayBody, Replayable, Strategy, Wrap,
    recorded::{SameError, stand_in},
};

impl<D: Buf + Clone + 'static> Replayable for Full<D> {
    fn replay(&self) -> Replay<Self> {
        Replay::cloned()
    }
}

impl<D: Buf + 'static> Replayable for Empty<D> {
    fn replay(&self) -> Replay<Self> {
        Replay::cloned()
    }
}

impl Replayable for String {
    fn replay(&self) -> Replay<Self> {
        Replay::cloned()
    }
}

/// Records a boxed body, unless it is plainly empty, as a GET's is.
fn boxed<B: Body + Default>(body: &B, wrap: fn(Recorded<B>) -> B, can_fail: bool) -> Replay<B> {
    if body.is_end_stream() && body.size_hint().exact() == Some(0) {
        Replay::copied(|_| B::default())
    } else {
        Replay(Strategy::Record(Wrap { take: std::mem::take, wrap, can_fail }))
    }
}

impl<E: Into<BoxError> + Display + 'static> Replayable for BoxBody<Bytes, E> {
    fn replay(&self) -> Replay<Self> {
        boxed(self, |recorded| Self::new(SameError(recorded)), stand_in::<E>().is_some())
    }
}

impl<E: Into<BoxError> + Display + 'static> Replayable for UnsyncBoxBody<Bytes, E> {
    fn replay(&self) -> Replay<Self> {
        boxed(self, |recorded| Self::new(SameError(recorded)), stand_in::<E>().is_some())
    }
}

impl Replayable for ReplayBody {
    fn replay(&self) -> Replay<Self> {
        boxed(self, Self::new, true)
    }
}

#[cfg(feature = "axum")]
impl Replayable for axum_core::body::Body {
    fn replay(&self) -> Replay<Self> {
        boxed(self, Self::new, true)
    }
}

#[cfg(feature = "grpc")]
impl Replayable for tonic::body::Body {
    fn replay(&self) -> Replay<Self> {
        boxed(self, Self::new, true)
    }
}

#[cfg(feature = "reqwest")]
impl Replayable for reqwest::Body {
    fn replay(&self) -> Replay<Self> {
        use futures_util::FutureExt;
        use http_body_util::BodyExt;

        if self.as_bytes().is_none() {
            return Replay::recorded(Self::wrap);
        }
        // Wrapping this body would stop reqwest from following a 307. It has no public clone, but
        // it gives up its `Bytes` as one frame.
        Replay::copied(|body| {
            let frame = body.frame().now_or_never().flatten().and_then(Result::ok);
            let bytes = frame.and_then(|frame| frame.into_data().ok()).unwrap_or_default();
            *body = bytes.clone().into();
            bytes.into()
        })
    }
}
