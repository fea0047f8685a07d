//! A job that has been started: its owner, the actors that hold its work, and whether it has been ended.
//!
//! Its totals are closed when the last of its parts has returned, and are then added to the jobs that it worked for.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Wake};
use std::time::{Duration, Instant};

use async_lock::OnceCell;
use futures_timer::Delay;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::answer::Respondent;
use super::control::Control;
use super::fork;
use super::handle::ActorHandle;
use super::job_record::JobRecord;
use super::primitives::ignore_panic;
use super::priority::Priority;
use super::report::JobReport;
use super::totals::JobTotals;
use super::trace::now;
use super::unreported::{Caller, OwnerId};
use crate::error::error;
use crate::{Error, Result};

/// A longer timeout than this is none, which keeps arithmetic on instants from overflowing.
pub(crate) const FOREVER: Duration = Duration::from_secs(1 << 32);

/// A job's waits and batches count for this many of the jobs around it.
const MAX_NESTING: usize = 64;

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
    record: Mutex<JobRecord>,
    /// How many [`Part`]s it has.
    parts: AtomicUsize,
    /// The job that it was started in.
    parent: Option<Link>,
    /// If it is a batch, the jobs that it answers.
    requests: Mutex<Vec<Link>>,
    /// It is a batch, or was started in one.
    is_in_batch: AtomicBool,
}

/// Another job, which may have gone.
struct Link {
    owner: OwnerId,
    job: Weak<RunningJob>,
}

impl Link {
    fn to(job: &Arc<RunningJob>) -> Self {
        Self { owner: job.owner, job: Arc::downgrade(job) }
    }
}

/// Keeps a job's totals open: a call, a future or a stream that runs as the job.
pub(crate) struct Part(pub(super) Arc<RunningJob>);

impl Part {
    pub(super) fn of(job: &Arc<RunningJob>) -> Self {
        job.parts.fetch_add(1, Ordering::Relaxed);
        Self(job.clone())
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        if self.0.parts.fetch_sub(1, Ordering::AcqRel) == 1 && !fork::is_child() {
            self.0.close();
        }
    }
}

impl RunningJob {
    pub(super) fn start(
        name: Option<Arc<str>>,
        priority: Priority,
        timeout: Option<Duration>,
        parent: Option<Arc<Self>>,
    ) -> Arc<Self> {
        let owner = OwnerId::open(true, name.clone());
        let timeout = timeout.filter(|&timeout| timeout < FOREVER);
        let job = Arc::new(Self {
            owner,
            record: JobRecord::open(owner, &name, priority).into(),
            parts: AtomicUsize::new(0),
            parent: parent.as_ref().map(Link::to),
            requests: Mutex::default(),
            is_in_batch: parent.is_some_and(|parent| parent.is_in_batch.load(Ordering::Relaxed)).into(),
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
        let mut reached = self.reached.lock();
        if include(&mut reached, actor) && !fork::is_child() {
            actor.ledger.lock().open_account(self.owner, self.name.clone());
        }
    }

    /// The jobs that it was started in, the innermost first.
    fn ancestors(&self) -> impl Iterator<Item = Arc<Self>> + use<> {
        let parent = |job: &Self| job.parent.as_ref()?.job.upgrade();
        std::iter::successors(parent(self), move |job| parent(job)).take(MAX_NESTING)
    }

    pub(super) fn begin_wait(&self) {
        self.record.lock().waiting_since.get_or_insert_with(now);
    }

    /// Counts the wait that is under way as queued, and returns its length.
    pub(super) fn end_wait(&self) -> u64 {
        let mut record = self.record.lock();
        let end = record.ended.unwrap_or_else(now);
        let Some(time) = record.waiting_since.take().map(|since| since..end) else { return 0 };
        record.admitted.get_or_insert(end);
        record.count_wait(&time);
        drop(record);
        self.ancestors().for_each(|job| job.record.lock().count_wait(&time));
        end.saturating_sub(time.start)
    }

    /// Makes it a batch that answers this request.
    pub(super) fn answer(&self, request: &Arc<Self>) {
        self.is_in_batch.store(true, Ordering::Relaxed);
        request.end_wait();
        let (own_span, _) = self.record.lock().spans();
        let (span, outer_span) = request.record.lock().spans();
        own_span.within_subscriber(|own| _ = own.follows_from(&*span).follows_from(outer_span));
        self.requests.lock().push(Link::to(request));
    }

    pub(super) fn note_failure(&self, error: &Error) {
        let failure = (error.kind(), error.to_string());
        self.record.lock().failure.get_or_insert(failure);
    }

    pub(super) fn note_success(&self) {
        self.record.lock().has_succeeded = true;
    }

    pub(super) fn totals(&self) -> JobTotals {
        let mut totals = self.totals_on_devices();
        let record = self.record.lock();
        totals.absorb(&record.shared_until(record.began + totals.elapsed.as_nanos() as u64));
        totals
    }

    /// Without its batches and its waits for them.
    fn totals_on_devices(&self) -> JobTotals {
        let record = self.record.lock();
        let until = record.ended.unwrap_or_else(now);
        let mut totals = JobTotals { elapsed: Duration::from_nanos(until - record.began), ..record.inner.clone() };
        drop(record);
        let mut own_bytes = 0;
        for actor in self.reached().into_iter().filter(|_| !fork::is_child()) {
            let share = actor.ledger.lock().totals(self.owner, until);
            own_bytes += share.peak_bytes;
            totals.absorb(&share);
        }
        totals.peak_bytes = totals.peak_bytes.max(own_bytes);
        totals
    }

    /// Gives a batch's totals to its requests, and to the jobs that those were started in. Each gets them once.
    fn share_out(batch: &JobTotals, requests: &[Link]) {
        let mut served = BTreeMap::new();
        for request in requests.iter().filter_map(|request| request.job.upgrade()) {
            let mut record = request.record.lock();
            // It may need another batch.
            record.waiting_since = record.ended.is_none().then(now);
            drop(record);
            served.extend(request.ancestors().chain([request]).map(|job| (job.owner, job)));
        }
        let batch = JobTotals { batches: batch.batches + 1, ..batch.clone() };
        served.values().for_each(|job| job.record.lock().shared.absorb(&batch));
    }

    fn close(&self) {
        let mut record = self.record.lock();
        if record.ended.is_some() {
            return;
        }
        let announce = record.close(self.owner, self.name.clone());
        let began = record.began;
        let admitted = record.admitted.unwrap_or(began);
        let failure = record.failure.take().filter(|_| !record.has_succeeded);
        record.waiting_since.take_if(|_| failure.is_none());
        drop(record);

        let last_wait = self.end_wait();
        let totals = self.totals();
        let requests = std::mem::take(&mut *self.requests.lock());
        Self::share_out(&totals, &requests);
        if let Some(parent) = self.ancestors().next() {
            let own = self.totals_on_devices();
            parent.record.lock().inner.absorb(&own);
        }
        announce(&|| JobReport {
            number: self.owner.number(),
            priority: self.priority,
            began,
            admitted,
            last_wait,
            totals: totals.clone(),
            parent: self.parent.as_ref().map(|parent| parent.owner.number()),
            requests: requests.iter().map(|request| request.owner.number()).collect(),
            is_in_batch: self.is_in_batch.load(Ordering::Relaxed),
            failure: failure.clone(),
        });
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
        for actor in self.reached.get_mut().iter().filter(|_| !fork::is_child()) {
            let sent = actor.life.loss().is_none().then(|| actor.mailbox.posted());
            actor.ledger.lock().close_account(self.owner, sent);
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
