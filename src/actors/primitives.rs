//! The primitives under the mailbox and replies. `tests/loom.rs` compiles those two against a model of this module.

use std::cell::Cell;
pub(super) use std::sync::Arc;
pub(super) use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::time::Duration;

pub(super) use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::Result;
pub(super) use crate::devices::spin;
use crate::error::{catch_panic, ensure};

pub(super) fn wait<'a, T>(condvar: &Condvar, mut guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
    condvar.wait(&mut guard);
    guard
}

pub(super) fn wait_for<'a, T>(condvar: &Condvar, mut guard: MutexGuard<'a, T>, limit: Duration) -> MutexGuard<'a, T> {
    condvar.wait_for(&mut guard, limit);
    guard
}

thread_local! {
    /// Users' code runs on an actor's thread in tracing subscribers and wakers.
    pub(super) static IS_ACTOR: Cell<bool> = const { Cell::new(false) };
}

/// Runs users' code, in a subscriber or a waker. Its panic, which the hook has printed, must cost the device nothing.
pub(super) fn ignore_panic(foreign: impl FnOnce()) {
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(foreign));
}

/// Turns a panic in the engine into an error.
#[inline(always)]
pub(super) fn catch_engine_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_panic("the engine", work)
}

/// Refuses to wait on an actor's thread, where it could be for that same actor, or in a process that has no actors.
pub(crate) fn may_block() -> Result<()> {
    super::fork::check()?;
    ensure!(!IS_ACTOR.get(), Blocking, "cannot wait for a device on an actor's thread; wait on another thread");
    Ok(())
}
