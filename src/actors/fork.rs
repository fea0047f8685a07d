//! Knows whether this process is the child of a `fork`.
//!
//! Such a child has its parent's mailboxes but none of its actors, and may have inherited their locks held. So it must
//! neither wait for an actor nor touch a mailbox.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::Result;
use crate::error::ensure;

static IS_CHILD: AtomicBool = AtomicBool::new(false);

/// From now on, a child knows that it is one.
pub(crate) fn watch() {
    #[cfg(unix)]
    {
        static REGISTERED: std::sync::Once = std::sync::Once::new();

        extern "C" fn note_child() {
            IS_CHILD.store(true, Relaxed);
        }

        // SAFETY: the handler only stores to an atomic, which is allowed in the child of a process with threads.
        REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(note_child)) });
    }
}

#[inline(always)]
pub(crate) fn is_child() -> bool {
    IS_CHILD.load(Relaxed)
}

#[inline(always)]
pub(crate) fn check() -> Result<()> {
    ensure!(
        !is_child(),
        Device,
        "this process is the child of a `fork`, which copies none of Consort's threads; fork before Consort is first \
         used, or start a new program"
    );
    Ok(())
}
