//! Spreads an application's jobs over a pool of devices.
//!
//! The `pool` admits jobs and places them, and a `supervisor` for each device keeps its replica built. A `session` keeps
//! state on one device, a `batcher` gathers single requests, and `steps` batches requests that take many steps.

mod batcher;
mod pool;
mod session;
mod steps;
mod supervisor;

use std::fmt;
use std::ops::Deref;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::Duration;

pub use self::batcher::{Batcher, Batching};
use self::pool::{Placement, Pool};
pub use self::session::Session;
pub use self::steps::{ActiveRequest, StepBatcher, StepBatching, StepStream, Stepper};
use crate::actors::{context, may_block};
use crate::error::ensure;
use crate::{Client, Device, Job, Result};

/// What a [`Scheduler`] does with a job that it has no room for, or no working device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenFull {
    /// The job waits, for as long as its timeout allows.
    #[default]
    Wait,
    /// The job fails at once: with [`ErrorKind::Overloaded`](crate::ErrorKind::Overloaded) or, if every device is being
    /// rebuilt, with [`ErrorKind::DeviceLost`](crate::ErrorKind::DeviceLost).
    Refuse,
}

/// The devices and the limits of a [`Scheduler`] that has yet to start.
#[derive(Clone, Debug)]
#[must_use = "settings do nothing until `start` is called"]
pub struct SchedulerOptions {
    devices: Vec<Device>,
    capacity: usize,
    when_full: WhenFull,
    stall_limit: Duration,
}

impl SchedulerOptions {
    /// A pool of these devices.
    pub fn new(devices: &[Device]) -> Self {
        Self {
            devices: devices.into(),
            capacity: 256,
            when_full: WhenFull::Wait,
            stall_limit: Duration::from_secs(600),
        }
    }

    /// How many jobs and requests of each priority may be in the pool at once; 256, unless set. So less urgent work
    /// never keeps more urgent work out.
    pub fn capacity(self, capacity: usize) -> Self {
        Self { capacity, ..self }
    }

    /// What becomes of those beyond that.
    pub fn when_full(self, when_full: WhenFull) -> Self {
        Self { when_full, ..self }
    }

    /// How long a device may keep urgent work waiting before it counts as lost; ten minutes, unless set. Allow for the
    /// longest operation, and for compiling kernels.
    pub fn stall_limit(self, stall_limit: Duration) -> Self {
        Self { stall_limit, ..self }
    }

    /// Starts the devices, and has `build` make the state for each, side by side on threads of the pool's own. It is
    /// called again whenever a lost device has been reopened, so it must not depend on tensors of the pool's devices.
    ///
    /// # Errors
    ///
    /// If there is no device, one is named twice or does not start, or a first `build` fails or panics.
    pub fn start<S: Send + Sync + 'static>(
        self,
        build: impl Fn(Device) -> Result<S> + Send + Sync + 'static,
    ) -> Result<Scheduler<S>> {
        may_block()?;
        context::block_on(self.start_async(build))
    }

    /// As [`start`](Self::start), on any executor.
    pub async fn start_async<S: Send + Sync + 'static>(
        self,
        build: impl Fn(Device) -> Result<S> + Send + Sync + 'static,
    ) -> Result<Scheduler<S>> {
        ensure!(!self.devices.is_empty(), Invalid, "a scheduler needs at least one device");
        ensure!(self.capacity > 0, Invalid, "a scheduler's capacity must be at least 1");
        for (index, device) in self.devices.iter().enumerate() {
            ensure!(!self.devices[..index].contains(device), Invalid, "{device} is named twice");
        }
        let scheduler = Scheduler(Arc::new(Owner(Arc::new(Pool::new(self)))));
        supervisor::start(scheduler.pool(), build).await.map(|()| scheduler)
    }
}

/// A pool of devices, each with a replica of your state. Cheap to clone.
///
/// It sends each job to the least loaded device, and bounds how many wait. If a device is lost, the jobs on it fail,
/// and later ones go elsewhere until it has been reopened and its replica rebuilt. A job runs in its caller's task or
/// thread: the pool needs no executor.
///
/// ```
/// use consort::{Device, Job, Priority, SchedulerOptions, Tensor};
///
/// # pollster::block_on(async {
/// let options = SchedulerOptions::new(&[Device::Cpu(0), Device::Cpu(1)]).capacity(64);
/// let pool = options.start_async(|device| Ok(Tensor::from_slice(&[1.0f32, 2.0], [2], device))).await?;
///
/// let score = pool.run(&Job::new().priority(Priority::High), async |weights| {
///     let x = Tensor::from_slice(&[10.0f32, 100.0], [2], weights.device());
///     (x * &*weights).sum_all().item_async::<f32>().await
/// });
/// assert_eq!(score.await?, 210.0);
/// pool.shutdown_async(std::time::Duration::from_secs(60)).await
/// # }).unwrap();
/// ```
pub struct Scheduler<S>(Arc<Owner<S>>);

/// Ends the pool's threads when the last handle goes.
struct Owner<S>(Arc<Pool<S>>);

impl<S> Drop for Owner<S> {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl<S> Scheduler<S> {
    fn pool(&self) -> &Arc<Pool<S>> {
        &self.0.0
    }

    /// Runs `work` as a job, with the replica of the least loaded device. Waiting for a place counts toward the job's
    /// timeout. See [`Job::run`], also for cancel safety.
    ///
    /// # Errors
    ///
    /// The job's own; those of [`WhenFull::Refuse`]; or `Cancelled`, if the pool is shutting down.
    pub fn run<T, F, W>(&self, job: &Job, work: W) -> impl Future<Output = Result<T>> + use<S, T, F, W>
    where
        W: FnOnce(Replica<S>) -> F,
        F: Future<Output = Result<T>>,
    {
        let scheduler = self.clone();
        job.run(async move {
            let (_entry, _seat) = scheduler.pool().admit().await?;
            let (replica, _lease) = scheduler.pool().place(Placement::LeastLoaded).await?;
            work(replica).await
        })
    }

    /// As [`run`](Self::run), for a closure on this thread; see [`Job::run_blocking`].
    pub fn run_blocking<T>(&self, job: &Job, work: impl FnOnce(Replica<S>) -> Result<T>) -> Result<T> {
        may_block()?;
        job.run_blocking(|| {
            let (_entry, _seat) = context::block_on(self.pool().admit())?;
            let (replica, _lease) = context::block_on(self.pool().place(Placement::LeastLoaded))?;
            work(replica)
        })
    }

    /// How each device stands in the pool. [`Client::status`](crate::Client::status) has its actor's side.
    pub fn status(&self) -> Vec<ReplicaStatus> {
        self.pool().status()
    }

    /// Refuses new jobs, lets those in the pool finish for no longer than `within`, cancels the rest, and drops the
    /// replicas. The devices stay open.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Timeout`](crate::ErrorKind::Timeout), if any had to be cancelled.
    pub fn shutdown(&self, within: Duration) -> Result<()> {
        may_block()?;
        pollster::block_on(self.shutdown_async(within))
    }

    /// As [`shutdown`](Self::shutdown), on any executor. If the future is dropped, new jobs stay refused and none is
    /// cancelled.
    pub async fn shutdown_async(&self, within: Duration) -> Result<()> {
        self.pool().drain(within).await
    }
}

impl<S> Clone for Scheduler<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S> fmt::Debug for Scheduler<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scheduler").field(&self.status()).finish()
    }
}

/// Your state on the device that a job has been sent to. It dereferences to the state.
#[derive(Debug)]
pub struct Replica<S> {
    state: Arc<S>,
    device: Device,
    /// The actor that the state was built on, and the device's number in the pool.
    client: Client,
    index: usize,
}

impl<S> Replica<S> {
    /// The device that the state was built for.
    pub fn device(&self) -> Device {
        self.device
    }
}

// A client is a reference to an actor, which a caller's panic cannot leave half changed.
impl<S: RefUnwindSafe> UnwindSafe for Replica<S> {}
impl<S: RefUnwindSafe> RefUnwindSafe for Replica<S> {}

impl<S> Clone for Replica<S> {
    fn clone(&self) -> Self {
        Self { state: self.state.clone(), client: self.client.clone(), ..*self }
    }
}

impl<S> Deref for Replica<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.state
    }
}

/// One device of a [`Scheduler`], at one moment.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct ReplicaStatus {
    /// The device.
    pub device: Device,
    /// Why it is given no jobs, if it is not.
    pub problem: Option<String>,
    /// The jobs and batches that it has now.
    pub jobs: usize,
    /// The [sessions](Session) that were opened on it, and have not been dropped.
    pub sessions: usize,
    /// How many times its replica has been built again.
    pub rebuilds: u64,
}
