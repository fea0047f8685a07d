//! The figures that an actor publishes. Reading them never waits for it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Instant;

use parking_lot::Mutex;
use serde::Serialize;

use super::unreported::OwnerId;
use crate::error::Site;

/// A device's use of memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Memory {
    /// In tensors that a handle or a queued operation still needs.
    pub live_bytes: usize,
    /// The live bytes, and the memory that the device has used and keeps for reuse.
    pub reserved_bytes: usize,
    /// The most that has been live at once.
    pub peak_bytes: usize,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Readings {
    /// Messages that are no longer queued.
    pub dequeued: u64,
    pub operations: u64,
    pub cancelled: u64,
    pub live_bytes: usize,
    pub peak_bytes: usize,
}

/// The task that an actor is spending time on.
#[derive(Clone, Copy)]
pub(super) struct Current {
    pub site: Site,
    pub owner: OwnerId,
    pub began: Instant,
}

#[derive(Default)]
pub(super) struct Gauges {
    dequeued: AtomicU64,
    operations: AtomicU64,
    cancelled: AtomicU64,
    failures: AtomicU64,
    live_bytes: AtomicUsize,
    peak_bytes: AtomicUsize,
    current: Mutex<Option<Current>>,
}

impl Gauges {
    #[inline(always)]
    pub(super) fn publish(&self, readings: Readings) {
        self.dequeued.store(readings.dequeued, Relaxed);
        self.operations.store(readings.operations, Relaxed);
        self.cancelled.store(readings.cancelled, Relaxed);
        self.live_bytes.store(readings.live_bytes, Relaxed);
        self.peak_bytes.store(readings.peak_bytes, Relaxed);
    }

    pub(super) fn read(&self) -> Readings {
        Readings {
            dequeued: self.dequeued.load(Relaxed),
            operations: self.operations.load(Relaxed),
            cancelled: self.cancelled.load(Relaxed),
            live_bytes: self.live_bytes.load(Relaxed),
            peak_bytes: self.peak_bytes.load(Relaxed),
        }
    }

    pub(super) fn set_current(&self, current: Option<Current>) {
        *self.current.lock() = current;
    }

    pub(super) fn current(&self) -> Option<Current> {
        *self.current.lock()
    }

    pub(super) fn count_failure(&self) {
        self.failures.fetch_add(1, Relaxed);
    }

    pub(super) fn failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }
}
