//! How a long operation lets more urgent work run before it has finished, and learns that it is no longer wanted.
//!
//! The thread that runs an operation installs an [`Interrupter`] for as long as it does. Kernels call it between the
//! pieces that they cut their work into anyway, so an interruption changes no result. Urgent work runs inside that
//! call, on the same engine: a kernel must hold no lock and no borrow of the engine's state across it.

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::ScratchBudget;
use crate::error::error;
use crate::{Error, Result};

pub(crate) trait Interrupter {
    /// Runs whatever is more urgent. Returns false if the operation is to stop, and from then on.
    fn give_way(&mut self) -> bool;

    /// What the device's budget leaves for the operation's working memory, if it has one.
    fn scratch_budget(&self) -> Option<ScratchBudget>;

    /// How much work, in [`Cost::total`](crate::ops::cost::Cost::total)'s unit, a GPU should be given in one launch.
    #[cfg_attr(not(any(feature = "wgpu", feature = "cuda")), allow(dead_code, reason = "only GPU engines ask"))]
    fn launch_limit(&self) -> u64 {
        u64::MAX
    }

    /// Notes that a GPU has been given this much of the operation's work.
    #[cfg_attr(not(any(feature = "wgpu", feature = "cuda")), allow(dead_code, reason = "only GPU engines tell"))]
    fn launched(&mut self, _work: u64) {}
}

type Installed = Option<NonNull<dyn Interrupter>>;

thread_local!(static INSTALLED: Cell<Installed> = const { Cell::new(None) });

struct Restore(Installed);

impl Drop for Restore {
    #[inline]
    fn drop(&mut self) {
        INSTALLED.set(self.0);
    }
}

/// Runs `operation` with `interrupter` installed on this thread.
#[inline]
pub(crate) fn scope<T>(interrupter: &mut dyn Interrupter, operation: impl FnOnce() -> T) -> T {
    // SAFETY: only the lifetime changes. The pointer is removed again before this returns or unwinds.
    let pointer =
        unsafe { std::mem::transmute::<NonNull<dyn Interrupter + '_>, NonNull<dyn Interrupter>>(interrupter.into()) };
    let _restore = Restore(INSTALLED.replace(Some(pointer)));
    operation()
}

/// Calls the thread's interrupter, if it has one.
#[inline]
pub(super) fn with<T>(call: impl FnOnce(&mut dyn Interrupter) -> T) -> Option<T> {
    let restore = Restore(INSTALLED.take());
    // SAFETY: `scope` borrows it exclusively for as long as it is installed, and it is not installed during the call.
    restore.0.map(|mut pointer| call(unsafe { pointer.as_mut() }))
}

/// Lets more urgent work run. If this returns false, the operation's outputs will be thrown away, so a kernel should
/// return as soon as it can.
#[inline]
pub(super) fn proceeds() -> bool {
    with(|interrupter| interrupter.give_way()).unwrap_or(true)
}

/// As [`proceeds`], for code that can return an error.
pub(crate) fn give_way() -> Result<()> {
    if proceeds() { Ok(()) } else { Err(stopped()) }
}

/// The error of an operation that has been told to stop.
pub(crate) fn stopped() -> Error {
    error!(Cancelled, "the operation was stopped, because nobody wants its results")
}

/// How many interruptions have ended, on any device.
static ENDED: AtomicUsize = AtomicUsize::new(0);

/// Offers this thread's core to others, once urgent work has interrupted an operation. The thread that waits for that
/// work may be ready to run, and the system would otherwise leave it so for milliseconds while every core is busy.
pub(crate) fn end_interruption() {
    ENDED.fetch_add(1, Relaxed);
    std::thread::yield_now();
}

/// Lets a thread that helps with an operation offer its core at the same moments.
pub(super) struct Courtesy(usize);

impl Courtesy {
    pub(super) fn new() -> Self {
        Self(ENDED.load(Relaxed))
    }

    /// Yields if an interruption has ended since the last call.
    pub(super) fn offer_core(&mut self) {
        let ended = ENDED.load(Relaxed);
        if std::mem::replace(&mut self.0, ended) != ended {
            std::thread::yield_now();
        }
    }
}
