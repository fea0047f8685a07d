//! The settings of attention over a paged cache.

use std::ops::Range;
use std::sync::Arc;

/// The tokens in a page.
pub(crate) const PAGE_TOKENS: usize = 16;

/// One sequence of a batch. Its queries belong to the last of its keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PagedSequence {
    pub queries: usize,
    pub keys: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PagedOp {
    pub sequences: Arc<[PagedSequence]>,
    pub scale: f32,
    /// How many keys a query sees, with its own, if not all that come before it.
    pub window: Option<usize>,
}

impl PagedOp {
    /// The keys that the query at this position sees.
    pub(crate) fn visible(&self, position: usize) -> Range<usize> {
        (position + 1).saturating_sub(self.window.unwrap_or(usize::MAX))..position + 1
    }

    /// The keys of the longest sequence.
    pub(crate) fn most_keys(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.keys).max().unwrap_or(0)
    }

    /// How many pairs of a query and a key there are in each head, counting those that are hidden.
    pub(crate) fn scores(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.queries * sequence.keys).sum()
    }
}
