//! Stops the actors whose engines use a driver or a library, before the process exits.
//!
//! `exit` runs the destructors of drivers and of libtorch while other threads go on, and an actor that is inside one
//! of them by then crashes the process. So a hook asks each such actor to stop between two operations, and waits.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::control::Control;
use super::fork;
use super::handle::ActorHandle;

/// How long the hook waits for operations that are running.
const PATIENCE: Duration = Duration::from_secs(10);

static ACTORS: Mutex<Vec<&'static ActorHandle>> = Mutex::new(Vec::new());
static BEGUN: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    safe fn atexit(hook: extern "C" fn()) -> std::ffi::c_int;
}

/// Hooks run in reverse order, so this is called once the engine has loaded its libraries.
pub(super) fn enrol(actor: &'static ActorHandle) {
    ACTORS.lock().push(actor);
    renew();
}

/// Puts the hook ahead of the destructors that a library has registered since, as it does when a part is first used.
pub(super) fn renew() {
    atexit(stop_actors);
}

#[inline]
pub(super) fn has_begun() -> bool {
    BEGUN.load(Ordering::Acquire)
}

extern "C" fn stop_actors() {
    if fork::is_child() || BEGUN.swap(true, Ordering::AcqRel) {
        return;
    }
    let actors = ACTORS.lock().clone();
    let start = Instant::now();
    actors.iter().for_each(|actor| actor.mailbox.notify(Control::Recheck));
    while !actors.iter().all(|actor| actor.life.has_stopped()) && start.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_micros(200));
    }
}
