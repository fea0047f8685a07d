//! An answer that an actor owes, as a caller waits for it.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use futures_lite::future::poll_fn;

use super::answer::Answer;
use super::context;
use super::primitives::{may_block, spin};
use super::reply::{self, Sender};
use crate::error::{Site, error};
use crate::{Error, Result};

/// How long a thread polls before it parks. It is short because the actor may want this core for its helpers.
const PATIENCE: Duration = Duration::from_micros(20);

/// Taking an error from it counts as seeing that error; dropping it takes the question out of the actor's queue.
pub(crate) struct Pending<T>(pub(super) Answer<T>);

impl<T> Pending<T> {
    pub(crate) fn ready(value: Result<T>) -> Self {
        Self(Answer::ready(value))
    }

    /// An answer that the holder of the promise will give.
    pub(crate) fn promised() -> (Promise<T>, Self) {
        let (reply, cell) = reply::channel();
        (Promise(Some(reply)), Self(Answer::promised(cell)))
    }

    /// Whether [`take`](Self::take) may be called. If not, `waker` is woken when the answer comes, but not if the device is
    /// given up.
    pub(crate) fn is_ready(&self, waker: &Waker) -> bool {
        self.0.is_ready(waker)
    }

    /// The answer, once it is ready. An error is not counted as seen.
    pub(crate) fn take(self, site: Site) -> Result<T> {
        self.0.take(site, context::caller())
    }

    /// Waits for the answer, or for the end of the thread's job.
    pub(crate) fn wait(self) -> Result<T> {
        self.wait_quietly().map_err(Error::report)
    }

    /// Waits without counting an error as seen.
    pub(crate) fn wait_quietly(self) -> Result<T> {
        may_block()?;
        context::check()?;
        self.spin();
        let Self(mut answer) = self;
        answer.try_take().unwrap_or_else(|| context::block_on(answer.outcome()))
    }

    /// Polls for a moment, which spares the thread from parking if the answer is about to come.
    pub(crate) fn spin(&self) {
        spin(PATIENCE, || self.0.has_come());
    }

    /// The answer, even if the thread's job has ended, for a caller that must know whether state has changed. If the
    /// future is dropped, the answer is kept.
    pub(crate) async fn get_regardless(&mut self) -> Result<T> {
        let mut outcome = pin!(self.0.outcome());
        poll_fn(|context| may_block().map(|()| outcome.as_mut().poll(context))?).await.map_err(Error::report)
    }

    /// The answer, if it has come and is no error.
    pub(crate) fn now(self) -> Option<T> {
        self.0.try_take()?.ok()
    }

    /// The answer, on any executor.
    pub(crate) async fn get(self) -> Result<T> {
        self.get_quietly().await.map_err(Error::report)
    }

    pub(super) async fn get_quietly(mut self) -> Result<T> {
        let mut outcome = pin!(context::interruptible(self.0.outcome()));
        // Whatever drives a future on an actor's thread is blocking that thread.
        poll_fn(|context| may_block().map(|()| outcome.as_mut().poll(context))?).await
    }

    /// Starts a watch for the moment at which the answer comes.
    pub(crate) fn arrival(&self) -> Arc<Arrival> {
        let arrival = Arc::new(Arrival(OnceLock::new()));
        if self.0.watch(&arrival.clone().into()) {
            arrival.time();
        }
        arrival
    }
}

/// The duty to give an answer. Dropping it gives an error.
pub(crate) struct Promise<T>(Option<Sender<Result<T>>>);

impl<T> Promise<T> {
    pub(crate) fn keep(mut self, answer: Result<T>) {
        self.0.take().expect("a promise is kept once").send(answer);
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        if let Some(reply) = self.0.take() {
            reply.send(Err(error!(Engine, "the thread that exchanges data between devices has ended")));
        }
    }
}

pub(crate) struct Arrival(OnceLock<Instant>);

impl Arrival {
    /// When the answer came. Call it as soon as a wait for the answer ends.
    pub(crate) fn time(&self) -> Instant {
        *self.0.get_or_init(Instant::now)
    }
}

impl Wake for Arrival {
    fn wake(self: Arc<Self>) {
        self.time();
    }
}
