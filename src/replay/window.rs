//! The most recent bytes of a stream.

use std::{collections::VecDeque, mem};

use bytes::Bytes;

/// The largest frame that a replay yields from copied bytes.
const FRAME: usize = 64 * 1024;

/// Frames are copied, so that memory follows the payload: a frame has overhead, and a small one may
/// pin a large buffer. The first frame is only referenced, for as long as it may be the whole body.
#[derive(Default)]
pub(super) struct Window {
    only_frame: Bytes,
    copied: VecDeque<u8>,
}

impl Window {
    pub(super) fn start(&mut self, first_frame: Bytes) {
        self.only_frame = first_frame;
    }

    /// Appends `frame`, and keeps just the last `keep` bytes. It expects to need at most `limit`.
    pub(super) fn push(&mut self, frame: &[u8], keep: usize, limit: usize) {
        let first = mem::take(&mut self.only_frame);
        let mut skip = (self.copied.len() + first.len() + frame.len()).saturating_sub(keep);
        let dropped = skip.min(self.copied.len());
        self.copied.drain(..dropped);
        skip -= dropped;
        if keep > self.copied.capacity() {
            let capacity = (self.copied.capacity() * 2).min(limit).max(keep);
            self.copied.reserve_exact(capacity - self.copied.len());
        }
        for piece in [&first[..], frame] {
            let skipped = skip.min(piece.len());
            self.copied.extend(&piece[skipped..]);
            skip -= skipped;
        }
    }

    /// The next frame for a reader that is `behind` bytes from the end.
    pub(super) fn read(&self, behind: usize) -> Bytes {
        if !self.only_frame.is_empty() {
            return self.only_frame.slice(self.only_frame.len() - behind..);
        }
        let (front, back) = self.copied.as_slices();
        let rest = match behind.checked_sub(back.len()) {
            Some(in_front @ 1..) => &front[front.len() - in_front..],
            _ => &back[back.len() - behind..],
        };
        Bytes::copy_from_slice(&rest[..rest.len().min(FRAME)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_slides_without_growing() {
        let (mut window, all) = (Window::default(), Vec::from_iter(0..=255));
        window.start(Bytes::copy_from_slice(&all[..4]));
        for end in (8..=256).step_by(4) {
            window.push(&all[end - 4..end], 7, 7);
            let head = window.read(7);
            let tail = if head.len() < 7 { window.read(7 - head.len()) } else { Bytes::new() };
            assert_eq!([head, tail].concat(), all[end - 7..end]);
            assert_eq!(window.copied.capacity(), 7);
        }
    }
}
