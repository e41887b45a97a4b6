//! The most recent bytes of a stream.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};

/// The largest frame that a replay yields from copied bytes.
const MAX_FRAME: usize = 64 * 1024;
/// A frame has overhead and may pin a larger buffer. So only a few frames, of a fair size, are
/// kept by reference. The rest are copied, and memory follows the payload.
const MAX_SHARED: usize = 16;
const MIN_SHARED_LEN: usize = 1024;

#[derive(Default)]
pub(super) struct Window {
    /// The oldest bytes.
    shared: VecDeque<Bytes>,
    /// The bytes after those.
    copied: VecDeque<u8>,
    len: usize,
}

impl Window {
    /// Appends `frame`, and keeps just the last `keep` bytes. It expects to need at most `limit`.
    #[inline]
    pub(super) fn push(&mut self, frame: &Bytes, keep: usize, limit: usize) {
        self.forget((self.len + frame.len()).saturating_sub(keep).min(self.len));
        let wanted = frame.len().saturating_sub(keep)..;
        let len = frame.len() - wanted.start;
        // The first frame may be the whole body, whatever its size.
        let share = self.len == 0 || len >= MIN_SHARED_LEN && self.shared.len() < MAX_SHARED;
        self.len += len;
        if share && len > 0 && self.copied.is_empty() {
            return self.shared.push_back(frame.slice(wanted));
        }
        let small_first = match self.shared.back() {
            Some(first) if self.copied.is_empty() && first.len() < MIN_SHARED_LEN => {
                self.shared.pop_back().unwrap_or_default()
            }
            _ => Bytes::new(),
        };
        let needed = self.copied.len() + small_first.len() + len;
        if needed > self.copied.capacity() {
            let room = limit.saturating_sub(self.len - needed);
            let capacity = (self.copied.capacity() * 2).max(MIN_SHARED_LEN).min(room).max(needed);
            self.copied.reserve_exact(capacity - self.copied.len());
        }
        if !small_first.is_empty() {
            self.copied.extend(&small_first[..]);
        }
        self.copied.extend(&frame[wanted]);
    }

    #[inline]
    fn forget(&mut self, mut bytes: usize) {
        self.len -= bytes;
        while bytes > 0 {
            match self.shared.front_mut() {
                Some(frame) if frame.len() > bytes => return frame.advance(bytes),
                Some(frame) => bytes -= frame.len(),
                None => return self.copied.advance(bytes),
            }
            self.shared.pop_front();
        }
    }

    /// The next frame for a reader that is `behind` bytes from the end.
    pub(super) fn read(&self, behind: usize) -> Bytes {
        let mut at = self.len - behind;
        for frame in &self.shared {
            if at < frame.len() {
                return frame.slice(at..);
            }
            at -= frame.len();
        }
        let (front, back) = self.copied.as_slices();
        let rest = if at < front.len() { &front[at..] } else { &back[at - front.len()..] };
        Bytes::copy_from_slice(&rest[..rest.len().min(MAX_FRAME)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_slides_without_growing() {
        for (frame, keep) in [(4, 7), (1500, 4000), (1500, 40_000), (9, 5)] {
            let all = Bytes::from_iter((0..64 * frame).map(|n| (n % 251) as u8));
            let mut window = Window::default();
            for end in (frame..=all.len()).step_by(frame) {
                let kept = keep.min(end);
                window.push(&all.slice(end - frame..end), kept, keep);
                let mut read = Vec::new();
                while read.len() < kept {
                    read.extend(window.read(kept - read.len()));
                }
                assert_eq!(read, all[end - kept..end]);
                assert!(window.copied.capacity() <= keep && window.shared.len() <= MAX_SHARED);
            }
        }
    }
}
