//! An actor that has had nothing to do for some seconds gives back the memory that it keeps for reuse.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::state::Actor;
use crate::devices::Engine;

/// The memory goes after two or three of these.
pub(super) const QUIET: Duration = Duration::from_millis(2500);

/// For an actor that has had no mail for [`QUIET`]. Returns when mail comes, or when the memory has been given back.
///
/// The hardware may still be working, and a trim would wait for it. So it too must have been idle for that long.
#[cold]
pub(super) fn trim_unless_mail_comes<E: Engine>(actor: &mut Actor<E>) {
    actor.inbox.queue.shrink(QUIET);
    let engine = actor.executor.engine;
    if actor.inbox.queue.queued() > 0 || engine.cached_bytes() == 0 || engine.trims_other_devices() {
        return;
    }
    let has_finished = Arc::new(AtomicBool::new(false));
    let notice = has_finished.clone();
    actor.executor.when_finished(move || notice.store(true, Relaxed));
    loop {
        let had_finished = has_finished.load(Relaxed);
        if actor.handle.mailbox.wait_at_most(Some(QUIET), || ()) {
            return;
        }
        if had_finished {
            return engine.trim(0);
        }
    }
}
