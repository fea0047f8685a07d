//! A job that has been started: its owner, the actors that hold its work, and whether it has been ended.

use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Wake};
use std::time::{Duration, Instant};

use async_lock::OnceCell;
use futures_timer::Delay;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::answer::Respondent;
use super::control::Control;
use super::handle::ActorHandle;
use super::primitives::ignore_panic;
use super::priority::Priority;
use super::unreported::{Caller, OwnerId};
use crate::error::error;
use crate::{Error, Result};

/// A longer timeout than this is none, which keeps arithmetic on instants from overflowing.
pub(crate) const FOREVER: Duration = Duration::from_secs(1 << 32);

pub(super) type Actors = SmallVec<[&'static ActorHandle; 2]>;

/// Adds an actor to a set, and returns whether it was new.
#[inline(always)]
pub(super) fn include(actors: &mut Actors, actor: &'static ActorHandle) -> bool {
    let is_new = !actors.iter().any(|&other| std::ptr::eq(other, actor));
    if is_new {
        actors.push(actor);
    }
    is_new
}

#[derive(Clone, Copy)]
pub(super) enum End {
    Cancelled,
    /// By whoever runs it, for this reason.
    Stopped(&'static str),
    TimedOut(Duration),
}

pub(super) struct RunningJob {
    pub name: Option<Arc<str>>,
    pub priority: Priority,
    owner: OwnerId,
    calls: AtomicU64,
    reached: Mutex<Actors>,
    ended: OnceCell<End>,
    /// The deadline and the timeout. The timer wakes waiters; everybody else looks at the clock.
    deadline: Option<(Instant, Duration)>,
    timer: Mutex<Option<Delay>>,
}

impl RunningJob {
    pub(super) fn start(name: Option<Arc<str>>, priority: Priority, timeout: Option<Duration>) -> Arc<Self> {
        let timeout = timeout.filter(|&timeout| timeout < FOREVER);
        let job = Arc::new(Self {
            owner: OwnerId::open(true, name.clone()),
            name,
            priority,
            calls: AtomicU64::new(0),
            reached: Mutex::default(),
            ended: OnceCell::new(),
            deadline: timeout.map(|timeout| (Instant::now() + timeout, timeout)),
            timer: Mutex::default(),
        });
        if let Some(timeout) = timeout {
            let mut timer = Delay::new(timeout);
            let alarm = Arc::new(Alarm(Arc::downgrade(&job), timeout));
            if Pin::new(&mut timer).poll(&mut Context::from_waker(&alarm.clone().into())).is_ready() {
                alarm.wake();
            }
            *job.timer.lock() = Some(timer);
        }
        job
    }

    #[inline(always)]
    pub(super) fn next_call(&self) -> Caller {
        Caller { owner: self.owner, call: self.calls.fetch_add(1, Ordering::Relaxed) }
    }

    pub(super) fn calls(&self) -> u64 {
        self.calls.load(Ordering::Relaxed)
    }

    pub(super) fn note_reached(&self, actor: &'static ActorHandle) {
        include(&mut self.reached.lock(), actor);
    }

    pub(super) fn reached(&self) -> Actors {
        self.reached.lock().clone()
    }

    /// Has the actors drop what the job has queued so far, unless something else depends on it.
    pub(super) fn cancel_queued(&self) {
        let has_ended = self.check().is_err();
        self.reached().iter().for_each(|actor| actor.notify(Control::Cancel { owner: self.owner, has_ended }));
    }

    /// Only the first end counts.
    pub(super) fn end(&self, end: End) {
        ignore_panic(|| _ = self.ended.set_blocking(end));
        self.cancel_queued();
    }

    pub(super) fn check(&self) -> Result<()> {
        let overdue = || self.deadline.filter(|(deadline, _)| *deadline <= Instant::now());
        let end = self.ended.get().copied().or_else(|| overdue().map(|(_, timeout)| End::TimedOut(timeout)));
        end.map_or(Ok(()), |end| Err(self.explain(end)))
    }

    pub(super) async fn until_ended(&self) -> Error {
        self.explain(*self.ended.wait().await)
    }

    fn explain(&self, end: End) -> Error {
        let job = self.name.as_ref().map_or("the job".into(), |name| format!("the job {name:?}"));
        match end {
            End::Cancelled => error!(Cancelled, "{job} was cancelled"),
            End::Stopped(reason) => error!(Cancelled, "{job} was cancelled: {reason}"),
            End::TimedOut(timeout) => error!(Timeout, "{job} timed out after {timeout:?}"),
        }
    }
}

impl Drop for RunningJob {
    fn drop(&mut self) {
        // Such an actor may be holding the job's last operations back, to see what follows them.
        let holds_back =
            |actor: &&&ActorHandle| actor.life.opened().is_none_or(|opened| opened.capabilities.compiles_kernels);
        for actor in self.reached.get_mut().iter().filter(holds_back) {
            actor.notify(Control::Finished(self.owner));
        }
        ignore_panic(|| drop(self.owner.close()));
    }
}

/// Ends a job on the timer's thread, so that its work goes on time even if nobody polls it.
struct Alarm(Weak<RunningJob>, Duration);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        if let Some(job) = self.0.upgrade() {
            job.end(End::TimedOut(self.1));
        }
    }
}
