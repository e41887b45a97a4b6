//! The paths of a host that have met some trouble.
//!
//! One route may be slow, limited or broken while the others are well. So trouble applies only to
//! the paths that have met it, until so many have that it must be the whole host's.

use super::key::Path;

const WHOLE_HOST: usize = 8;

#[derive(Default)]
pub(super) struct Paths(Vec<Path>);

impl Paths {
    pub(super) fn add(&mut self, path: Path) {
        if !self.covers(path) {
            self.0.push(path);
        }
    }

    pub(super) fn covers(&self, path: Path) -> bool {
        self.0.len() == WHOLE_HOST || self.0.contains(&path)
    }
}
