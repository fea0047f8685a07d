//! Jobs: work with a name, a priority and a timeout, which can be cancelled and whose errors are its own.

use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_lite::future::{or, poll_fn, yield_now};
use futures_lite::{Stream, StreamExt, stream};

use super::priority::Priority;
use super::registry::get_client_async;
use super::running::{End, Part, RunningJob};
use super::totals::JobTotals;
use super::{context, unreported};
use crate::error::error;
use crate::{Device, Result};

/// The settings of a piece of work. Every tensor operation that the work queues, on any device, belongs to the job.
///
/// - **Priority.** More urgent work overtakes queued work, and interrupts a long operation. Values never depend on it.
/// - **Cancellation.** When the future is dropped or the timeout passes, queued work is removed, and a long operation
///   stops, unless a live tensor depends on it. So a tensor that the job has shared keeps its value.
/// - **Errors.** [`sync`](crate::Client::sync) waits for the job's own work, and returns its own failures.
/// - **Totals.** Its time queued, run and blocked is on [its handle](JobHandle::totals), and in an `INFO` span named `job`.
///
/// Each run is a job of its own. One that is started inside another is independent of it; to make a task part of the
/// same job, use a [`JobHandle`].
///
/// ```
/// use std::time::Duration;
/// use consort::{Device, Job, Priority, Tensor};
///
/// # pollster::block_on(async {
/// let x = Tensor::from_vec(vec![1.0f32, 2.0], [2], Device::default());
/// let job = Job::new().name("request").priority(Priority::High).timeout(Duration::from_secs(60));
/// assert_eq!(job.run(async { (&x * 2).to_vec_async::<f32>().await }).await?, [2.0, 4.0]);
/// assert_eq!(job.run_blocking(|| x.sum_all().item::<f32>())?, 3.0);
/// # Ok::<(), consort::Error>(())
/// # }).unwrap();
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "a job does nothing until it is run"]
pub struct Job {
    name: Option<Arc<str>>,
    priority: Priority,
    timeout: Option<Duration>,
    device: Option<Device>,
}

impl Job {
    /// A job of normal priority, with no name and no timeout.
    pub fn new() -> Self {
        Self::default()
    }

    /// The name that errors, [statuses](crate::Status) and traces give it.
    pub fn name(self, name: impl Into<Arc<str>>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// How urgent it is.
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// How long after the call to `run` it fails with [`ErrorKind::Timeout`](crate::ErrorKind::Timeout).
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Admits the job only when this device has started, and has room in its queue for the job's priority.
    pub fn after_room_on(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// The job whose code is running here.
    pub fn current() -> Option<JobHandle> {
        context::job().map(JobHandle)
    }

    /// Runs a future as this job, on any executor.
    ///
    /// Inside it, queueing never blocks the thread, not even for a device that has yet to start. If the job overshoots
    /// a queue's bounds, its next await, or its end, waits for room. At 64 times the bounds, operations fail with
    /// [`ErrorKind::Overloaded`](crate::ErrorKind::Overloaded).
    ///
    /// # Errors
    ///
    /// The future's own; a timeout or a cancellation; or else the first failure of the job's that is known by now and
    /// that nothing has read. It does not wait for work that is still queued: end with a read or a `sync` for that.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future cancels the job. Every tensor that outlives it has the value that it would have had.
    pub fn run<T, F: Future<Output = Result<T>>>(&self, work: F) -> impl Future<Output = Result<T>> + use<T, F> {
        let lead = self.start();
        let device = self.device;
        async move {
            let job = lead.handle();
            let outcome = job
                .run(async {
                    job.admit(device).await?;
                    work.await
                })
                .await;
            lead.conclude(outcome)
        }
    }

    /// Runs a closure as this job, on this thread. It waits for room, as code outside a job does.
    ///
    /// A closure cannot be stopped. Once the job has timed out or been cancelled, its reads and barriers fail at once,
    /// and [`JobHandle::check`] tells a loop that has neither.
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run).
    pub fn run_blocking<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let lead = self.start();
        let job = lead.handle();
        lead.conclude(job.run_blocking(|| context::block_on(job.admit(self.device)).and_then(|()| work())))
    }

    fn start(&self) -> Unfinished {
        Unfinished::new(&RunningJob::start(self.name.clone(), self.priority, self.timeout, context::job()), true)
    }
}

/// A running job, from [`Job::current`]. It carries the job into other tasks, threads and streams.
///
/// The job lasts, and its timeout applies, for as long as there is a handle.
///
/// ```
/// use consort::{Device, Job, Priority, Tensor};
///
/// let total = Job::new().priority(Priority::High).run_blocking(|| {
///     let job = Job::current().expect("this is a job");
///     let helper = std::thread::spawn(move || job.run_blocking(|| Tensor::arange(0, 5, 1, Device::default()).sum_all().item::<i64>()));
///     helper.join().expect("the helper does not panic")
/// })?;
/// assert_eq!(total, 10);
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone)]
pub struct JobHandle(Arc<RunningJob>);

impl JobHandle {
    /// The job's name, if it was given one.
    pub fn name(&self) -> Option<&str> {
        self.0.name.as_deref()
    }

    /// The job's priority.
    pub fn priority(&self) -> Priority {
        self.0.priority
    }

    /// Where the job's time has gone so far. The totals include all work that a read or a `sync` has waited for.
    /// They can still be read after the job has returned.
    ///
    /// ```
    /// use consort::{Device, Job, Tensor};
    ///
    /// let job = Job::new().run_blocking(|| {
    ///     Tensor::rand([256], Device::default()).sum_all().wait()?;
    ///     Ok(Job::current().expect("this is a job"))
    /// })?;
    /// let totals = job.totals();
    /// assert!(totals.operations == 2 && totals.peak_bytes >= 1024 && totals.run <= totals.elapsed);
    /// # Ok::<(), consort::Error>(())
    /// ```
    pub fn totals(&self) -> JobTotals {
        self.0.totals()
    }

    /// Counts the time from now as queued, until [`end_wait`](Self::end_wait) or until a batch takes the job.
    pub(crate) fn begin_wait(&self) {
        self.0.begin_wait();
    }

    pub(crate) fn end_wait(&self) {
        self.0.end_wait();
    }

    /// Makes this job a batch that answers `request`, which will get its totals. Their spans and records are linked.
    pub(crate) fn answer(&self, request: &Self) {
        self.0.answer(&request.0);
    }

    /// Keeps its totals open, even if it returns meanwhile.
    pub(crate) fn keep_open(&self) -> Part {
        Part::of(&self.0)
    }

    /// Notes that it has all that it asked for, so that its span says `ok` even if it is dropped before it returns.
    pub(crate) fn note_success(&self) {
        self.0.note_success();
    }

    /// Ends the job and all its parts with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled).
    pub fn cancel(&self) {
        self.0.end(End::Cancelled);
    }

    pub(crate) fn stop(&self, reason: &'static str) {
        self.0.end(End::Stopped(reason));
    }

    /// Fails if the job has been cancelled or has timed out.
    pub fn check(&self) -> Result<()> {
        self.0.check()
    }

    /// Runs a future as a part of the job; see [`Job::run`]. It fails when the job is cancelled or times out.
    ///
    /// # Cancel safety
    ///
    /// Dropping it removes the job's queued work that no live tensor depends on, and the job goes on.
    pub fn run<T, F: Future<Output = Result<T>>>(&self, work: F) -> impl Future<Output = Result<T>> + use<T, F> {
        let open = Part::of(&self.0);
        async move {
            let open = open;
            let job = &open.0;
            job.check()?;
            let mut work = pin!(work);
            // This is dropped before the work, so the actors know why its tensors go.
            let part = Unfinished::new(job, false);
            let mut step = |context: &mut Context<'_>| match context::within(job, false, || work.as_mut().poll(context))
            {
                (Poll::Pending, crowded) if crowded.is_empty() => Poll::Pending,
                other => Poll::Ready(other),
            };
            let outcome = loop {
                let (progress, crowded) =
                    or(async { Err(job.until_ended().await) }, async { Ok(poll_fn(&mut step).await) }).await?;
                for actor in crowded {
                    or(actor.room(job.priority, job.calls()), async { drop(job.until_ended().await) }).await;
                }
                match progress {
                    Poll::Ready(outcome) => break outcome,
                    // It may have been woken meanwhile, but other tasks get a turn first.
                    Poll::Pending => yield_now().await,
                }
            };
            part.finish();
            outcome
        }
    }

    /// Runs a closure as a part of the job; see [`Job::run_blocking`].
    pub fn run_blocking<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check()?;
        let _open = Part::of(&self.0);
        context::within(&self.0, true, work).0
    }

    /// Polls a stream as a part of the job, as [`run`](Self::run) does a future. If the job is cancelled or times out,
    /// that error is the last item.
    pub fn stream<T, S: Stream<Item = Result<T>>>(&self, items: S) -> impl Stream<Item = Result<T>> + use<T, S> {
        let start = (Box::pin(items), Unfinished::new(&self.0, false));
        stream::unfold(Some(start), async |state| {
            let (mut items, part) = state?;
            match part.handle().run(async { Ok(items.next().await) }).await {
                Ok(Some(item)) => Some((item, Some((items, part)))),
                Ok(None) => {
                    part.finish();
                    None
                }
                Err(end) => Some((Err(end), None)),
            }
        })
    }

    /// Waits until the device has started and has room.
    async fn admit(&self, device: Option<Device>) -> Result<()> {
        if let Some(device) = device {
            self.begin_wait();
            get_client_async(device).await?.room(self.0.priority).await;
            self.end_wait();
        }
        Ok(())
    }
}

impl fmt::Debug for JobHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobHandle").field("name", &self.name()).field("priority", &self.priority()).finish()
    }
}

/// A part of a job that cancels the job's queued work if it is dropped before it has finished.
struct Unfinished {
    part: Part,
    is_finished: bool,
    /// It is the part that started the job, and takes the others with it.
    cancels: bool,
}

impl Unfinished {
    fn new(job: &Arc<RunningJob>, cancels: bool) -> Self {
        Self { part: Part::of(job), is_finished: false, cancels }
    }

    fn handle(&self) -> JobHandle {
        JobHandle(self.part.0.clone())
    }

    fn finish(mut self) {
        self.is_finished = true;
    }

    fn conclude<T>(self, outcome: Result<T>) -> Result<T> {
        let caller = self.part.0.next_call();
        let outcome = outcome.and_then(|value| unreported::collect(caller, None).map_or(Ok(value), Err));
        outcome.as_ref().err().inspect(|error| self.part.0.note_failure(error));
        self.finish();
        outcome
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        let job = &self.part.0;
        if self.is_finished {
            return;
        }
        if std::thread::panicking() {
            job.note_failure(&error!(Engine, "the job panicked"));
        }
        if self.cancels {
            job.end(End::Cancelled);
            job.check().err().inspect(|error| job.note_failure(error));
        } else {
            job.cancel_queued();
        }
    }
}
