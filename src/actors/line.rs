//! Where a call was made.

use std::fmt;

use crate::error::Site;

/// A call's file and line.
pub(crate) struct Line<'a>(pub &'a Site);

impl fmt::Display for Line<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.0.location.file(), self.0.location.line())
    }
}

/// Whether a call was made by this library, so that its user cannot change it.
pub(crate) fn is_ours(site: &Site) -> bool {
    let root = &file!()[..file!().len() - "actors/line.rs".len()];
    site.location.file().strip_prefix(root).is_some_and(|rest| !rest.starts_with("bin"))
}
