//! The primitives under the mailbox and replies. `tests/loom.rs` compiles those two against a model of this module.

use std::cell::Cell;
pub(super) use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
pub(super) use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::time::{Duration, Instant};

use once_cell::sync::Lazy;
pub(super) use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::Result;
use crate::error::ensure;

pub(super) fn wait<'a, T>(condvar: &Condvar, mut guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
    condvar.wait(&mut guard);
    guard
}

/// Polls `done` for up to `limit`, which saves the tens of microseconds that waking a parked thread takes.
/// It gives way to threads that want the core, and does not poll at all when cores are scarce.
pub(super) fn spin(limit: Duration, done: impl Fn() -> bool) {
    static CORES: Lazy<usize> = Lazy::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    static SPINNING: AtomicUsize = AtomicUsize::new(0);
    let poll = || (0..64).any(|_| done() || (std::hint::spin_loop(), false).1);
    if *CORES == 1 || poll() {
        return;
    }
    if SPINNING.fetch_add(1, Ordering::Relaxed) < *CORES {
        let start = Instant::now();
        while !poll() && start.elapsed() < limit {
            std::thread::yield_now();
        }
    }
    SPINNING.fetch_sub(1, Ordering::Relaxed);
}

thread_local! {
    /// Users' code runs on an actor's thread in tracing subscribers and wakers.
    pub(super) static IS_ACTOR: Cell<bool> = const { Cell::new(false) };
}

/// Runs users' code, in a subscriber or a waker. Its panic, which the hook has printed, must cost the device nothing.
pub(super) fn shielded(foreign: impl FnOnce()) {
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(foreign));
}

/// Refuses to wait on an actor's thread, where it could be for that same actor.
pub(super) fn may_block() -> Result<()> {
    ensure!(!IS_ACTOR.get(), Blocking, "cannot wait for a device on an actor's thread; wait on another thread");
    Ok(())
}
