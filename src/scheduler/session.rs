//! State that stays on one device of a pool, from one job to the next.

use std::fmt;

use async_lock::Mutex;

use super::pool::Placement;
use super::{Replica, Scheduler};
use crate::actors::{context, may_block};
use crate::error::error;
use crate::{Device, Error, Job, Result};

/// State of your own, such as a conversation's cache, that stays on one device of a [`Scheduler`].
///
/// Its jobs run there, one at a time. If the device is lost, they fail with
/// [`ErrorKind::DeviceLost`](crate::ErrorKind::DeviceLost), even after it has been rebuilt: open a new session.
///
/// ```
/// use consort::{Device, Job, SchedulerOptions, Tensor};
///
/// # pollster::block_on(async {
/// let pool = SchedulerOptions::new(&[Device::Cpu(0), Device::Cpu(1)]).start_async(|device| Ok(Tensor::arange(0, 3, 1, device))).await?;
/// let job = Job::new();
/// let session = pool.session(&job, |weights| Ok(weights.zeros_like())).await?;
/// for turn in 1..=3 {
///     let total = session.run(&job, async |weights, total| {
///         *total += &*weights;
///         total.sum_all().item_async::<i64>().await
///     });
///     assert_eq!(total.await?, 3 * turn);
/// }
/// # Ok::<(), consort::Error>(())
/// # }).unwrap();
/// ```
pub struct Session<S, T> {
    home: Home<S>,
    state: Mutex<T>,
}

/// Counts as one of its device's sessions.
struct Home<S> {
    scheduler: Scheduler<S>,
    replica: Replica<S>,
}

impl<S> Drop for Home<S> {
    fn drop(&mut self) {
        self.scheduler.pool().close_session(&self.replica);
    }
}

impl<S> Scheduler<S> {
    /// Opens a session on the device that has the fewest, and has `start` make its state there, as a job.
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run).
    pub async fn session<T>(&self, job: &Job, start: impl FnOnce(Replica<S>) -> Result<T>) -> Result<Session<S, T>> {
        let opening = job.run(async {
            let (_entry, _seat) = self.pool().admit().await?;
            let (replica, mut lease) = self.pool().place(Placement::NewSession).await?;
            lease.keep_session();
            let home = Home { scheduler: self.clone(), replica: replica.clone() };
            Ok(Session { state: start(replica)?.into(), home })
        });
        opening.await
    }

    /// As [`session`](Self::session), waiting on this thread.
    pub fn session_blocking<T>(&self, job: &Job, start: impl FnOnce(Replica<S>) -> Result<T>) -> Result<Session<S, T>> {
        may_block()?;
        context::block_on(self.session(job, start))
    }
}

impl<S, T> Session<S, T> {
    /// The device that holds its state.
    pub fn device(&self) -> Device {
        self.home.replica.device
    }

    /// Runs `work` as a job on the session's device, after its earlier jobs.
    ///
    /// # Errors
    ///
    /// As for [`Scheduler::run`]; or `DeviceLost`, if the state has been lost.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future cancels the job. The state keeps what `work` has changed by then, and its tensors have their values.
    pub async fn run<R>(&self, job: &Job, work: impl AsyncFnOnce(Replica<S>, &mut T) -> Result<R>) -> Result<R> {
        let Home { scheduler, replica } = &self.home;
        let turn = job.run(async {
            let (_entry, _seat) = scheduler.pool().admit().await?;
            let mut state = self.state.lock().await;
            let _lease = scheduler.pool().place_on(replica).await;
            self.check()?;
            work(replica.clone(), &mut state).await
        });
        turn.await
    }

    /// As [`run`](Self::run), for a closure on this thread; see [`Job::run_blocking`].
    pub fn run_blocking<R>(&self, job: &Job, work: impl FnOnce(Replica<S>, &mut T) -> Result<R>) -> Result<R> {
        may_block()?;
        let Home { scheduler, replica } = &self.home;
        job.run_blocking(|| {
            let (_entry, _seat) = context::block_on(scheduler.pool().admit())?;
            let (mut state, _lease) =
                context::block_on(async { Ok((self.state.lock().await, scheduler.pool().place_on(replica).await)) })?;
            self.check()?;
            work(replica.clone(), &mut state)
        })
    }

    /// Fails if the state has been lost with its device. It does not wait.
    pub fn check(&self) -> Result<()> {
        self.home.replica.client.loss().map_or(Ok(()), |cause| Err(self.loss(cause)))
    }

    /// Comes when the state has been lost with its device, and says why.
    pub async fn until_lost(&self) -> Error {
        self.loss(&self.home.replica.client.until_lost().await)
    }

    /// Ends the session. After a loss its tensors have failed, but the rest, such as a history, can start a new one.
    pub fn into_state(self) -> T {
        self.state.into_inner()
    }

    fn loss(&self, cause: &Error) -> Error {
        error!(
            DeviceLost,
            "the session's state was lost with {}; open a new session ({})",
            self.device(),
            cause.message()
        )
    }
}

impl<S, T> fmt::Debug for Session<S, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("device", &self.device()).finish_non_exhaustive()
    }
}
