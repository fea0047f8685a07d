//! Gathers single requests into batches.
//!
//! Each priority has a thread for each device. While they are all busy, requests pile up, so batches grow with the load.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::pool::{Placement, Pool};
use super::{Replica, Scheduler};
use crate::actors::{FOREVER, context, may_block, reply};
use crate::error::{catch_panic, ensure, error};
use crate::{ErrorKind, Job, JobHandle, Priority, Result};

/// When a batch is complete.
#[derive(Clone, Copy, Debug)]
pub struct Batching {
    size: usize,
    delay: Duration,
    retries: bool,
}

impl Batching {
    /// When it has `size` requests, or when its first has waited for `delay`.
    pub fn new(size: usize, delay: Duration) -> Self {
        Self { size, delay: delay.min(FOREVER), retries: true }
    }

    /// Runs each request at most once, for a function that changes state. If a batch fails, all its requests do; to fail
    /// one alone, make the answers `Result`s.
    #[must_use]
    pub fn without_retries(self) -> Self {
        Self { retries: false, ..self }
    }
}

/// Takes single requests, and has a [`Scheduler`] answer them in batches. Cheap to clone.
///
/// Only requests of one priority share a batch. If a batch fails, its halves are tried, and so on down, so that a bad
/// request fails alone. If its device is lost, it is tried once more on another. [`Batching::without_retries`] turns both off.
///
/// ```
/// use std::time::Duration;
/// use consort::{Batching, Device, Job, SchedulerOptions, Tensor};
///
/// let pool = SchedulerOptions::new(&[Device::Cpu(0)]).start(|device| Ok(Tensor::arange(0, 100, 10, device)))?;
/// let lookups = pool.batcher(Batching::new(32, Duration::from_millis(2)), |table, ids: &[i64]| {
///     table.index_select(0, &Tensor::from_slice(ids, [ids.len()], table.device())).to_vec::<i64>()
/// })?;
/// assert_eq!(lookups.submit_blocking(&Job::new(), 4)?, 40);
/// assert!(lookups.submit_blocking(&Job::new(), 11).is_err());
/// # Ok::<(), consort::Error>(())
/// ```
pub struct Batcher<S, Q, A> {
    scheduler: Scheduler<S>,
    lines: Arc<Lines<Q, A>>,
}

/// The requests of one priority that are in no batch yet.
struct Line<Q, A> {
    waiting: Mutex<Waiting<Q, A>>,
    changed: Condvar,
}

struct Waiting<Q, A> {
    requests: BTreeMap<u64, (Q, Caller<A>)>,
    arrivals: u64,
    closed: bool,
}

/// Ends the threads when the last handle goes.
struct Lines<Q, A>([Arc<Line<Q, A>>; Priority::LEVELS.len()]);

impl<Q, A> Drop for Lines<Q, A> {
    fn drop(&mut self) {
        for line in &self.0 {
            line.waiting.lock().closed = true;
            line.changed.notify_all();
        }
    }
}

/// Takes a request out of its line, if it is still there.
struct Place<'a, Q, A>(&'a Line<Q, A>, u64);

impl<Q, A> Drop for Place<'_, Q, A> {
    fn drop(&mut self) {
        let _request = self.0.waiting.lock().requests.remove(&self.1);
    }
}

impl<Q, A> Line<Q, A> {
    fn new() -> Arc<Self> {
        let waiting = Waiting { requests: BTreeMap::new(), arrivals: 0, closed: false };
        Arc::new(Self { waiting: waiting.into(), changed: Condvar::new() })
    }

    fn join(&self, request: Q, caller: Caller<A>) -> Place<'_, Q, A> {
        let Waiting { requests, arrivals, .. } = &mut *self.waiting.lock();
        *arrivals += 1;
        requests.insert(*arrivals, (request, caller));
        self.changed.notify_all();
        Place(self, *arrivals)
    }

    /// The next batch, or `None` once the line is closed.
    fn gather(&self, Batching { size, delay, .. }: Batching) -> Option<(Vec<Q>, Vec<Caller<A>>)> {
        let mut waiting = self.waiting.lock();
        while !waiting.closed {
            match waiting.requests.first_key_value().map(|(_, (_, first))| first.arrived + delay) {
                Some(due) if waiting.requests.len() >= size || due <= Instant::now() => {
                    return Some(
                        std::iter::from_fn(|| waiting.requests.pop_first())
                            .take(size)
                            .map(|(_, request)| request)
                            .unzip(),
                    );
                }
                Some(due) => _ = self.changed.wait_until(&mut waiting, due),
                None => self.changed.wait(&mut waiting),
            }
        }
        None
    }
}

/// Cancels a batch's job when it is dropped, which is when all of its callers have gone.
struct Interest(JobHandle);

impl Drop for Interest {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

struct Caller<A> {
    reply: Option<reply::Sender<Result<A>>>,
    /// Owned by the caller's future.
    interest: Weak<Mutex<Option<Arc<Interest>>>>,
    arrived: Instant,
    job: JobHandle,
}

impl<A> Caller<A> {
    fn is_waiting(&self) -> bool {
        self.interest.strong_count() > 0
    }

    fn answer(&mut self, answer: Result<A>) {
        self.reply.take().into_iter().zip([answer]).for_each(|(reply, answer)| reply.send(answer));
    }
}

impl<S: Send + Sync + 'static> Scheduler<S> {
    /// A way in for single requests. `answer` gets a replica and a batch, and returns an answer for each request, in
    /// order. It runs as a blocking job on a thread of the batcher's own, and may be given a request more than once,
    /// unless [retries are off](Batching::without_retries).
    pub fn batcher<Q: Send + 'static, A: Send + 'static>(
        &self,
        batching: Batching,
        answer: impl Fn(&Replica<S>, &[Q]) -> Result<Vec<A>> + Send + Sync + 'static,
    ) -> Result<Batcher<S, Q, A>> {
        ensure!(batching.size > 0, Invalid, "a batch must hold at least one request");
        let (answer, lines) = (Arc::new(answer), Arc::new(Lines(Priority::LEVELS.map(|_| Line::new()))));
        for (priority, line) in Priority::LEVELS.into_iter().zip(&lines.0) {
            let job = Job::new().name("batch").priority(priority);
            let worker = Arc::new(Worker {
                pool: self.pool().clone(),
                line: line.clone(),
                batching,
                job,
                answer: answer.clone(),
            });
            for _ in &self.pool().options.devices {
                let (worker, thread) =
                    (worker.clone(), std::thread::Builder::new().name(format!("batcher<{priority}>")));
                thread
                    .spawn(move || worker.run())
                    .map_err(|cause| error!(Engine, "cannot start a batcher's thread: {cause}"))?;
            }
        }
        Ok(Batcher { scheduler: self.clone(), lines })
    }
}

impl<S, Q, A> Batcher<S, Q, A> {
    /// Answers one request. It takes a place in the scheduler, as a job does, with the job's priority and timeout. The
    /// job gets the [totals](crate::JobTotals) of its batch, whose span follows from the job's.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future takes the request out of the queue. If its batch has begun, that is cancelled once all of
    /// its callers have gone.
    pub fn submit(&self, job: &Job, request: Q) -> impl Future<Output = Result<A>> + use<S, Q, A> {
        let batcher = self.clone();
        job.run(async move {
            let ((_entry, _seat), (reply, answer)) = (batcher.scheduler.pool().admit().await?, reply::channel());
            let interest = Arc::default();
            let job = Job::current().expect("this is a job");
            let priority = job.priority();
            let caller =
                Caller { reply: Some(reply), interest: Arc::downgrade(&interest), arrived: Instant::now(), job };
            let _place = batcher.lines.0[priority as usize].join(request, caller);
            answer.await.unwrap_or_else(|| Err(error!(Engine, "the batcher's thread has ended")))
        })
    }

    /// As [`submit`](Self::submit), waiting on this thread.
    pub fn submit_blocking(&self, job: &Job, request: Q) -> Result<A> {
        may_block()?;
        context::block_on(self.submit(job, request))
    }
}

impl<S, Q, A> Clone for Batcher<S, Q, A> {
    fn clone(&self) -> Self {
        Self { scheduler: self.scheduler.clone(), lines: self.lines.clone() }
    }
}

impl<S, Q, A> fmt::Debug for Batcher<S, Q, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Batcher").field(&self.scheduler).finish()
    }
}

/// What the threads of one priority share.
struct Worker<S, Q, A, F> {
    pool: Arc<Pool<S>>,
    line: Arc<Line<Q, A>>,
    batching: Batching,
    job: Job,
    answer: Arc<F>,
}

impl<S, Q, A, F: Fn(&Replica<S>, &[Q]) -> Result<Vec<A>>> Worker<S, Q, A, F> {
    fn run(&self) {
        while let Some((requests, mut callers)) = self.line.gather(self.batching) {
            self.solve(&requests, &mut callers);
        }
    }

    fn solve(&self, requests: &[Q], callers: &mut [Caller<A>]) {
        if !callers.iter().any(Caller::is_waiting) {
            return;
        }
        let is_loss = |error: &crate::Error| error.kind() == ErrorKind::DeviceLost;
        let first = self.attempt(requests, callers);
        let retries = self.batching.retries;
        match first
            .or_else(|error| if retries && is_loss(&error) { self.attempt(requests, callers) } else { Err(error) })
        {
            Ok(answers) => callers.iter_mut().zip(answers).for_each(|(caller, answer)| caller.answer(Ok(answer))),
            Err(error) if requests.len() == 1 || is_loss(&error) || !retries => {
                callers.iter_mut().for_each(|caller| caller.answer(Err(error.clone())));
            }
            Err(_) => {
                let half = requests.len().div_ceil(2);
                requests
                    .chunks(half)
                    .zip(callers.chunks_mut(half))
                    .for_each(|(requests, callers)| self.solve(requests, callers));
            }
        }
    }

    fn attempt(&self, requests: &[Q], callers: &[Caller<A>]) -> Result<Vec<A>> {
        self.job.run_blocking(|| {
            let batch = Job::current().expect("this is a job");
            callers.iter().for_each(|caller| batch.answer(&caller.job));
            let interest = Some(Arc::new(Interest(batch)));
            callers
                .iter()
                .filter_map(|caller| caller.interest.upgrade())
                .for_each(|slot| *slot.lock() = interest.clone());
            drop(interest);
            let (replica, _lease) = context::block_on(self.pool.place(Placement::LeastLoaded))?;
            let (answers, asked) =
                (catch_panic("answering a batch", || (self.answer)(&replica, requests))?, requests.len());
            ensure!(answers.len() == asked, Invalid, "a batch of {asked} requests was given {} answers", answers.len());
            Ok(answers)
        })
    }
}
