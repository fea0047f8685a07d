//! Batches work that takes many steps, such as generating text.
//!
//! Each device has a `worker` thread. A `request` stays on one device, and sends its items to a `stream`.

mod request;
mod stream;
mod worker;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use event_listener::Event;
use parking_lot::Mutex;
use tracing::Span;

pub use self::request::ActiveRequest;
use self::request::Departure;
use self::stream::Outbox;
pub use self::stream::StepStream;
use self::worker::{Build, Worker};
use super::pool::{Placement, Pool};
use super::{Replica, Scheduler};
use crate::actors::reply;
use crate::error::{ensure, error};
use crate::{Device, Job, Result};

/// A request leaves a lost device at most so many times. After that it fails, since it may be the cause.
const MOST_MOVES: usize = 2;

/// Advances a batch of requests by one step, on one device. It lives on a thread of the [`StepBatcher`]'s, and may keep
/// state that its requests share, such as a cache.
pub trait Stepper: 'static {
    /// What is submitted. It holds the request's own state.
    type Request: Send + 'static;
    /// What a request's stream gives.
    type Item: Send + 'static;

    /// Takes a step, as a blocking job of the first request's priority. The most urgent requests come first, and among
    /// equals the oldest. Each comes back in later steps until it has [finished](ActiveRequest::finish) or
    /// [failed](ActiveRequest::fail).
    ///
    /// # Errors
    ///
    /// An error or a panic fails every request of the step that has not ended. The step is never tried again.
    fn step(&mut self, batch: &mut [ActiveRequest<Self::Request, Self::Item>]) -> Result<()>;

    /// Called every second while there is no step to take, with the time since the last. It can give memory back.
    fn idle(&mut self, _since: Duration) -> Result<()> {
        Ok(())
    }

    /// Called for a request that has begun when its device is lost. To have it go on elsewhere, drop what it had on the
    /// device and return true. By default it fails, with [`DeviceLost`](crate::ErrorKind::DeviceLost).
    fn prepare_to_move(_request: &mut Self::Request) -> bool {
        false
    }
}

/// The limits of a [`StepBatcher`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct StepBatching {
    size: usize,
    unread_items: usize,
}

impl StepBatching {
    /// A step has at most `size` requests. Later ones wait for those to end.
    pub fn new(size: usize) -> Self {
        Self { size, unread_items: 64 }
    }

    /// A request sits steps out while its caller has this many items unread; 64, unless set.
    pub fn unread_items(self, unread_items: usize) -> Self {
        Self { unread_items, ..self }
    }
}

/// Batches requests that take many steps. They join and leave between steps, and each has its own job. Cheap to clone.
///
/// A step takes the requests of the most urgent priority that has any. Less urgent ones join every tenth step.
///
/// ```
/// use consort::{ActiveRequest, Device, Job, Result, SchedulerOptions, StepBatching, Stepper, Tensor};
///
/// /// Halves each number until it is 1.
/// struct Halver(Device);
///
/// impl Stepper for Halver {
///     type Request = f32;
///     type Item = f32;
///
///     fn step(&mut self, batch: &mut [ActiveRequest<f32, f32>]) -> Result<()> {
///         let numbers = Tensor::from_vec(batch.iter().map(|request| **request).collect(), [batch.len()], self.0);
///         for (request, half) in batch.iter_mut().zip((numbers / 2).to_vec::<f32>()?) {
///             **request = half;
///             request.send(half);
///             if half <= 1.0 {
///                 request.finish();
///             }
///         }
///         Ok(())
///     }
/// }
///
/// let pool = SchedulerOptions::new(&[Device::Cpu(0)]).start(|_| Ok(()))?;
/// let batcher = pool.step_batcher(StepBatching::new(32), |replica| Ok(Halver(replica.device())))?;
/// let mut halves = batcher.submit(&Job::new(), 8.0);
/// assert_eq!(std::iter::from_fn(|| halves.next_blocking()).collect::<Result<Vec<_>>>()?, [4.0, 2.0, 1.0]);
/// # Ok::<(), consort::Error>(())
/// ```
pub struct StepBatcher<S, Q, A> {
    scheduler: Scheduler<S>,
    owner: Arc<Owner<S, Q, A>>,
}

type Arrival<S, Q, A> = (ActiveRequest<Q, A>, Replica<S>);

/// What the callers and the threads share.
struct Shared<S, Q, A> {
    pool: Arc<Pool<S>>,
    batching: StepBatching,
    /// For each device, the requests that its thread has yet to take in.
    arrivals: Vec<Mutex<Vec<Arrival<S, Q, A>>>>,
    /// A request has come, gone or had its items read; or the batcher has closed.
    changed: Arc<Event>,
    is_closed: AtomicBool,
}

/// Ends the threads when the last handle and the last request have gone.
struct Owner<S, Q, A>(Arc<Shared<S, Q, A>>);

impl<S, Q, A> Drop for Owner<S, Q, A> {
    fn drop(&mut self) {
        self.0.is_closed.store(true, SeqCst);
        self.0.changed.notify(usize::MAX);
    }
}

impl<S: Send + Sync + 'static> Scheduler<S> {
    /// A way in for requests that take many steps. `build` makes a device's stepper before its first step, and again
    /// after the device has been lost. If it fails, so do that step's requests.
    pub fn step_batcher<T: Stepper>(
        &self,
        batching: StepBatching,
        build: impl Fn(Replica<S>) -> Result<T> + Send + Sync + 'static,
    ) -> Result<StepBatcher<S, T::Request, T::Item>> {
        ensure!(batching.size > 0, Invalid, "a step must hold at least one request");
        ensure!(batching.unread_items > 0, Invalid, "a request must be allowed at least one unread item");
        let devices = &self.pool().options.devices;
        let owner = Arc::new(Owner(Arc::new(Shared {
            pool: self.pool().clone(),
            batching,
            arrivals: devices.iter().map(|_| Mutex::default()).collect(),
            changed: Arc::default(),
            is_closed: false.into(),
        })));
        let build: Build<S, T> = Arc::new(build);
        for (index, device) in devices.iter().enumerate() {
            let shared = owner.0.clone();
            let build = build.clone();
            let thread = std::thread::Builder::new().name(format!("stepper<{device}>"));
            thread
                .spawn(move || Worker::new(shared, index, build).run())
                .map_err(|cause| error!(Engine, "cannot start a step batcher's thread: {cause}"))?;
        }
        Ok(StepBatcher { scheduler: self.clone(), owner })
    }
}

impl<S: Send + Sync + 'static, Q: Send + 'static, A: Send + 'static> StepBatcher<S, Q, A> {
    /// Sends a request to the least loaded device. It takes a place in the scheduler, as a job does, with the job's
    /// priority and timeout. Each step's span follows from the current one.
    pub fn submit(&self, job: &Job, request: Q) -> StepStream<A> {
        self.submit_to(job, request, Placement::LeastLoaded)
    }

    /// As [`submit`](Self::submit), but to this device, unless it is lost or has over four more jobs than another. Use it
    /// when a stepper has cached something for the request.
    pub fn submit_near(&self, job: &Job, request: Q, device: Device) -> StepStream<A> {
        self.submit_to(job, request, Placement::Near(device))
    }

    fn submit_to(&self, job: &Job, mut request: Q, placement: Placement) -> StepStream<A> {
        let batcher = self.clone();
        let span = Span::current();
        let outbox = Arc::new(Outbox::new(self.owner.0.batching.unread_items, self.owner.0.changed.clone()));
        let items = outbox.clone();
        let driver = job.run(async move {
            let batcher = batcher;
            let shared = &batcher.owner.0;
            let (_entry, _seat) = shared.pool.admit().await?;
            let mut moves = 0;
            loop {
                let (replica, _lease) = shared.pool.place(placement).await?;
                let (reply, departure) = reply::channel();
                let job = Job::current().expect("this is a job");
                job.begin_wait();
                let active = ActiveRequest::new(request, job, span.clone(), items.clone(), reply);
                shared.arrivals[replica.index].lock().push((active, replica));
                shared.changed.notify(usize::MAX);
                request = match departure.await.ok_or_else(|| error!(Engine, "the request was dropped in a panic"))? {
                    Departure::Ended(outcome) => return outcome,
                    Departure::Moved(_, loss) if moves == MOST_MOVES => return Err(loss),
                    Departure::Moved(request, _) => request,
                };
                moves += 1;
            }
        });
        StepStream::new(outbox, Box::pin(driver))
    }
}

impl<S, Q, A> Clone for StepBatcher<S, Q, A> {
    fn clone(&self) -> Self {
        Self { scheduler: self.scheduler.clone(), owner: self.owner.clone() }
    }
}

impl<S, Q, A> fmt::Debug for StepBatcher<S, Q, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StepBatcher").field(&self.scheduler).finish()
    }
}
