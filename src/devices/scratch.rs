//! Counts a kernel's working memory against its device's budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::interrupt;
use crate::{Error, Result, Shortage};

/// Smaller blocks are the tiles that each thread works in. They do not grow with the input, and counting them would
/// make a failure depend on the number of threads.
const SMALLEST_COUNTED: usize = 1 << 20;

/// What a device's budget leaves for an operation that is under way.
#[derive(Clone)]
pub(crate) struct ScratchBudget {
    /// The scratch of all the device's operations, on any thread.
    pub scratch_bytes: Arc<AtomicUsize>,
    pub tensor_bytes: usize,
    pub budget_bytes: usize,
}

/// Bytes that count against a budget until this is dropped.
pub(super) struct Charge(Arc<AtomicUsize>, usize);

/// Counts bytes against the budget of the operation that this thread works on, if it has one.
#[inline]
pub(super) fn charge(bytes: usize) -> Result<Option<Charge>> {
    let Some(budget) = (bytes >= SMALLEST_COUNTED).then(current_budget).flatten() else { return Ok(None) };
    let ScratchBudget { scratch_bytes, tensor_bytes, budget_bytes } = budget;
    let room = budget_bytes.saturating_sub(tensor_bytes);
    match scratch_bytes.fetch_update(Relaxed, Relaxed, |used| used.checked_add(bytes).filter(|&total| total <= room)) {
        Ok(_) => Ok(Some(Charge(scratch_bytes, bytes))),
        Err(used) => {
            Err(Error::short_of_memory(Shortage { asked_bytes: bytes, live_bytes: tensor_bytes + used, budget_bytes }))
        }
    }
}

pub(super) fn current_budget() -> Option<ScratchBudget> {
    interrupt::with(|operation| operation.scratch_budget()).flatten()
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}
