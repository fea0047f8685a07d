//! On whose behalf a thread is acting: its own, or that of the job whose code it is running.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use futures_lite::future::{or, pending};

use super::handle::ActorHandle;
use super::primitives::IS_ACTOR;
use super::priority::Priority;
use super::running::{Actors, RunningJob, include};
use super::unreported::{Caller, OwnerId};
use crate::Result;

/// A stay in a job: one poll of its future, or one blocking call.
struct Scope {
    job: Arc<RunningJob>,
    blocking: bool,
    /// Those that it has sent to, and those whose bounds it has overshot.
    reached: Actors,
    crowded: Actors,
}

impl Drop for Scope {
    fn drop(&mut self) {
        // What was queued after the job ended has yet to be cancelled.
        if !self.reached.is_empty() && self.job.check().is_err() {
            self.job.cancel_queued();
        }
    }
}

struct Thread {
    owner: OwnerId,
    scope: RefCell<Option<Scope>>,
}

impl Drop for Thread {
    fn drop(&mut self) {
        let unseen = self.owner.close();
        // Dropping them logs them. Subscribers' thread-locals may be gone by now, and a panic here would abort the
        // process.
        if !unseen.is_empty() {
            drop_on_another_thread(unseen, MAY_JOIN_AT_THREAD_EXIT);
        }
    }
}

/// Joining gets the errors logged even if the process is about to end. But Windows runs the destructors of
/// thread-locals under its loader lock, which a new thread needs in order to start.
const MAY_JOIN_AT_THREAD_EXIT: bool = !cfg!(windows);

fn drop_on_another_thread(value: impl Send + 'static, joins: bool) {
    if let Ok(thread) = std::thread::Builder::new().spawn(|| drop(value))
        && joins
    {
        let _ = thread.join();
    }
}

thread_local! {
    static THREAD: Thread = Thread { owner: OwnerId::open(false, None), scope: RefCell::new(None) };
    /// The thread's next call on its own behalf, which is quicker to reach here than through `THREAD`. Its owner is
    /// `NONE` until the first such call, and whenever the thread has entered or left a job since the last.
    static OWN: Cell<Caller> = const { Cell::new(Caller { owner: OwnerId::NONE, call: 0 }) };
}

fn with_scope<T>(look: impl FnOnce(&mut Scope) -> T) -> Option<T> {
    THREAD.try_with(|thread| thread.scope.borrow_mut().as_mut().map(look)).ok().flatten()
}

#[inline(always)]
fn next_call(actor: Option<&'static ActorHandle>) -> (Caller, Priority) {
    let own = OWN.with(|own| own.replace(Caller { call: own.get().call + 1, ..own.get() }));
    if own.owner == OwnerId::NONE { next_call_in_general(actor) } else { (own, Priority::Normal) }
}

#[inline(never)]
fn next_call_in_general(actor: Option<&'static ActorHandle>) -> (Caller, Priority) {
    let next = |thread: &Thread| match &mut *thread.scope.borrow_mut() {
        None => {
            let call = OWN.get().call;
            OWN.set(Caller { owner: thread.owner, call: call + 1 });
            (Caller { owner: thread.owner, call }, Priority::Normal)
        }
        Some(Scope { job, reached, .. }) => {
            if let Some(actor) = actor.filter(|actor| include(reached, actor)) {
                job.note_reached(actor);
            }
            (job.next_call(), job.priority)
        }
    };
    THREAD.try_with(next).unwrap_or_default()
}

pub(crate) fn caller() -> Caller {
    next_call(None).0
}

/// The caller and the priority of a message that is about to go to an actor.
#[inline(always)]
pub(super) fn sending_to(actor: &'static ActorHandle) -> (Caller, Priority) {
    next_call(Some(actor))
}

pub(super) fn job() -> Option<Arc<RunningJob>> {
    with_scope(|scope| scope.job.clone())
}

pub(super) fn job_name() -> Option<Arc<str>> {
    job()?.name.clone()
}

/// Fails if the thread is in a job that has been cancelled or has timed out.
pub(super) fn check() -> Result<()> {
    job().map_or(Ok(()), |job| job.check())
}

/// Whether the thread may be held up: it is no actor's, and not in an async job.
pub(super) fn may_block_here() -> bool {
    !IS_ACTOR.get() && with_scope(|scope| scope.blocking).unwrap_or(true)
}

pub(super) fn note_crowded(actor: &'static ActorHandle) {
    with_scope(|scope| include(&mut scope.crowded, actor));
}

/// Runs `body` as part of a job. Also returns the actors whose bounds it has overshot.
pub(super) fn within<T>(job: &Arc<RunningJob>, blocking: bool, body: impl FnOnce() -> T) -> (T, Actors) {
    let scope = Scope { job: job.clone(), blocking, reached: Actors::new(), crowded: Actors::new() };
    let _restore = Restore::after_entering(Some(scope));
    (body(), with_scope(|scope| std::mem::take(&mut scope.crowded)).unwrap_or_default())
}

/// Returns the scope that the thread has left.
fn enter(scope: Option<Scope>) -> Option<Scope> {
    OWN.set(Caller { owner: OwnerId::NONE, ..OWN.get() });
    THREAD.try_with(|thread| thread.scope.replace(scope)).ok().flatten()
}

/// Puts the thread back in the scope that it was in.
struct Restore(Option<Scope>);

impl Restore {
    fn after_entering(scope: Option<Scope>) -> Self {
        Self(enter(scope))
    }
}

impl Drop for Restore {
    fn drop(&mut self) {
        drop(enter(self.0.take()));
    }
}

async fn unless_ended<T>(job: Option<Arc<RunningJob>>, work: impl Future<Output = Result<T>>) -> Result<T> {
    or(work, async { if let Some(job) = job { Err(job.until_ended().await) } else { pending().await } }).await
}

/// Blocks the thread until `work` is done, or its job ends.
pub(crate) fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    pollster::block_on(unless_ended(job(), work))
}

/// For a future that blocking code may drive. An async job needs no such help: it drops its future.
pub(super) async fn interruptible<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    unless_ended(with_scope(|scope| scope.blocking.then(|| scope.job.clone())).flatten(), work).await
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, Sender, channel};
    use std::time::Duration;

    use super::*;

    /// Its drop waits for a lock that the ending thread holds, and tells whether it got it.
    struct NeedsLock(Receiver<()>, Sender<bool>);

    impl Drop for NeedsLock {
        fn drop(&mut self) {
            self.1.send(self.0.recv_timeout(Duration::from_secs(60)).is_ok()).unwrap();
        }
    }

    #[test]
    fn where_joining_is_forbidden_an_ending_thread_does_not_wait_for_its_errors_to_be_logged() {
        let (unlock, lock) = channel();
        let (report, outcome) = channel();
        drop_on_another_thread(NeedsLock(lock, report), false);
        let _ = unlock.send(());
        assert!(outcome.recv().unwrap());
    }
}
