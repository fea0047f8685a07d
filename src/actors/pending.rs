//! Answers that are on their way from an actor.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use futures_lite::future::{or, pending, poll_fn};

use super::mailbox::Ticket;
use super::message::{Notice, Origin};
use super::reply::{self, Receiver};
use super::shared::Shared;
use super::sync::{may_block, spin};
use super::{Priority, context, ledger};
use crate::{Device, Error, Result};

/// How long a thread polls before it parks. It is short because the actor may want this core for its helpers.
const PATIENCE: Duration = Duration::from_micros(20);

/// An answer that an actor owes. Taking an error from it counts as seeing that error; dropping it takes the question
/// out of the actor's queue.
pub(crate) struct Pending<T> {
    answer: Receiver<Result<T>>,
    /// `None` if the answer was there from the start.
    question: Option<(&'static Shared, Ticket)>,
    /// Others need the question's answer too, so dropping this leaves it in the queue.
    is_shared: bool,
}

impl<T> Pending<T> {
    pub(super) fn new(answer: Receiver<Result<T>>, actor: &'static Shared, ticket: Ticket) -> Self {
        Self { answer, question: Some((actor, ticket)), is_shared: false }
    }

    /// An answer that somebody else will work out from this one.
    pub(super) fn follow_up<U>(&self, answer: Receiver<Result<U>>) -> Pending<U> {
        Pending { answer, question: self.question, is_shared: true }
    }

    pub(crate) fn ready(value: Result<T>) -> Self {
        let (reply, answer) = reply::channel();
        reply.send(value);
        Self { answer, question: None, is_shared: false }
    }

    /// Waits for the answer, or for the end of the thread's job.
    pub(crate) fn wait(self) -> Result<T> {
        self.wait_quietly().map_err(Error::report)
    }

    /// Waits without counting an error as seen.
    pub(crate) fn wait_quietly(mut self) -> Result<T> {
        may_block()?;
        context::check()?;
        spin(PATIENCE, || self.answer.is_closed());
        self.answer.take().unwrap_or_else(|| context::block_on(self.outcome()))
    }

    /// Waits even if the thread's job has ended, for a caller that must know whether state has changed.
    pub(crate) fn wait_regardless(self) -> Result<T> {
        context::outside(|| self.wait())
    }

    /// The answer, on any executor.
    pub(crate) async fn get(self) -> Result<T> {
        self.get_quietly().await.map_err(Error::report)
    }

    pub(super) async fn get_quietly(mut self) -> Result<T> {
        let mut outcome = pin!(context::interruptible(self.outcome()));
        // Whatever drives a future on an actor's thread is blocking that thread.
        poll_fn(|context| may_block().map(|()| outcome.as_mut().poll(context))?).await
    }

    pub(super) async fn outcome(&mut self) -> Result<T> {
        let (answer, question) = (&mut self.answer, self.question);
        let given = async { if let Some(given) = answer.await { given } else { pending().await } };
        let Some((actor, _)) = question else { return given.await };
        or(given, async { Err(actor.until_gone().await) }).await
    }

    /// For an actor: whether [`take`](Self::take) has an answer. If not, `waker` is woken by one that is given, and
    /// every actor gets [`Notice::Recheck`] if a device is given up.
    pub(super) fn is_ready(&self, waker: &Waker) -> bool {
        self.answer.is_ready(waker) || self.question.is_some_and(|(actor, _)| actor.is_gone())
    }

    /// An error is tied to the device that was asked, so that it is never taken for the loss of the one that receives.
    pub(super) fn take(&self, origin: &Origin) -> Result<T> {
        let Some((actor, _)) = self.question else { return self.answer.take().expect("it was there from the start") };
        self.answer.take().unwrap_or_else(|| Err(actor.loss_error())).inspect_err(|error| {
            if error.attribute(origin.site, actor.device, Vec::new) {
                ledger::record(origin.caller, actor.device, error, true);
            }
        })
    }

    pub(super) fn hurry(&self, priority: Priority) {
        if let Some((actor, ticket)) = self.question {
            actor.mailbox.notify(Notice::Hurry(ticket, priority));
        }
    }

    /// The device that was asked, and the question's id there.
    pub(super) fn source(&self) -> Option<(Device, u64)> {
        self.question.map(|(actor, ticket)| (actor.device, actor.id_of(ticket)))
    }

    pub(super) fn has_come(&self) -> bool {
        self.answer.is_closed()
    }

    /// Starts a watch for the moment at which the answer comes.
    pub(crate) fn arrival(&self) -> Arc<Arrival> {
        let arrival = Arc::new(Arrival(OnceLock::new()));
        if self.answer.is_ready(&arrival.clone().into()) {
            arrival.time();
        }
        arrival
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        if let Some((actor, ticket)) = self.question.filter(|_| !self.is_shared && !self.has_come()) {
            actor.mailbox.notify(Notice::Unwanted(ticket));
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
