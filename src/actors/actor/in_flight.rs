//! Keeps a GPU's own queue short, because work that has been launched can be neither overtaken nor cancelled.
//!
//! Work is launched in batches, each followed by a fence. Their size follows the hardware's measured speed.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// How long a batch should take: long enough to hide the cost of its fence.
const BATCH_TIME: Duration = Duration::from_millis(2);
/// What a launch counts for by itself, in the unit of all work here: arithmetic operations and bytes.
const LAUNCH: u64 = 1 << 14;
const SMALLEST_BATCH: u64 = 1 << 18;

#[derive(Default)]
pub(super) struct InFlightLimit {
    /// Set by the device's first job. A program without jobs has nothing to gain.
    pub is_on: bool,
    /// The work that fills a batch.
    batch_work: u64,
    /// When the open batch began, and its work so far.
    open: Option<(Instant, u64)>,
    in_flight: VecDeque<(Instant, u64)>,
    /// The last batch took so long that the next need not overlap it.
    is_slow: bool,
}

impl InFlightLimit {
    /// Notes that work is about to be launched.
    pub(super) fn begin(&mut self) {
        self.open.get_or_insert_with(|| (Instant::now(), 0));
    }

    /// The work that fills a batch.
    pub(super) fn batch_work(&self) -> u64 {
        self.batch_work.max(SMALLEST_BATCH)
    }

    /// Counts work that has been launched. Returns whether it ends a batch, so that a fence must follow it.
    pub(super) fn launched(&mut self, work: u64) -> bool {
        let (began, earlier) = self.open.take().unwrap_or_else(|| (Instant::now(), 0));
        let total = earlier.saturating_add(work).saturating_add(LAUNCH);
        let is_full = total >= self.batch_work();
        if is_full {
            self.in_flight.push_back((began, total));
        } else {
            self.open = Some((began, total));
        }
        is_full
    }

    pub(super) fn fence_done(&mut self) {
        let Some((began, work)) = self.in_flight.pop_front() else { return };
        let now = Instant::now();
        let fitting = work as f64 * BATCH_TIME.div_duration_f64(now - began);
        self.batch_work = (fitting as u64).min(work.saturating_mul(2));
        self.is_slow = now - began > 4 * BATCH_TIME;
        // The hardware has only now started on the next.
        self.in_flight.iter_mut().chain(&mut self.open).for_each(|(began, _)| *began = now);
    }

    /// Whether only the most urgent work may be launched now.
    #[inline(always)]
    pub(super) fn is_full(&self) -> bool {
        self.in_flight.len() > usize::from(!self.is_slow)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_batches_fly_at_once_and_a_slow_one_flies_alone() {
        let mut limit = InFlightLimit::default();
        assert!(!limit.launched(1) && limit.launched(1 << 30) && !limit.is_full());
        assert!(limit.launched(1 << 30) && limit.is_full());
        std::thread::sleep(5 * BATCH_TIME);
        limit.fence_done();
        assert!(limit.is_full() && limit.batch_work < 1 << 28);
    }
}
