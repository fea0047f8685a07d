//! An answer that an actor owes, as another actor holds it: it can be looked at, but not waited for.

use std::task::Waker;

use futures_lite::future::{or, pending};

use super::control::Control;
use super::life::Life;
use super::mailbox::SeqNo;
use super::priority::Priority;
use super::reply::{self, Receiver};
use super::unreported::{self, Caller};
use crate::error::Site;
use crate::{Device, Result};

/// The actor that was asked.
pub(super) trait Respondent: Sync {
    fn life(&self) -> &Life;

    fn notify(&self, control: Control);
}

/// Dropping it takes the question out of the actor's queue.
pub(super) struct Answer<T> {
    cell: Receiver<Result<T>>,
    /// `None` if no actor was asked: the answer was there from the start, or a thread has promised it.
    question: Option<(&'static dyn Respondent, SeqNo)>,
    /// Others need the question's answer too, so dropping this leaves it in the queue.
    is_shared: bool,
}

impl<T> Answer<T> {
    pub(super) fn new(cell: Receiver<Result<T>>, actor: &'static dyn Respondent, seq: SeqNo) -> Self {
        Self { cell, question: Some((actor, seq)), is_shared: false }
    }

    pub(super) fn ready(value: Result<T>) -> Self {
        let (reply, cell) = reply::channel();
        reply.send(value);
        Self { cell, question: None, is_shared: false }
    }

    /// An answer that a thread which is no actor will give for certain.
    pub(super) fn promised(cell: Receiver<Result<T>>) -> Self {
        Self { cell, question: None, is_shared: false }
    }

    pub(super) fn is_promised(&self) -> bool {
        self.question.is_none() && !self.has_come()
    }

    /// An answer that somebody else will work out from this one.
    pub(super) fn follow_up<U>(&self, cell: Receiver<Result<U>>) -> Answer<U> {
        Answer { cell, question: self.question, is_shared: true }
    }

    pub(super) fn has_come(&self) -> bool {
        self.cell.is_closed()
    }

    /// Whether it has come. If not, `waker` is woken when it does.
    pub(super) fn watch(&self, waker: &Waker) -> bool {
        self.cell.is_ready(waker)
    }

    /// As [`watch`](Self::watch), but also true if the actor is gone. Every actor gets [`Control::Recheck`] then.
    pub(super) fn is_ready(&self, waker: &Waker) -> bool {
        self.watch(waker) || self.question.is_some_and(|(actor, _)| actor.life().is_gone())
    }

    pub(super) fn try_take(&self) -> Option<Result<T>> {
        self.cell.take()
    }

    /// The answer, once it is ready. An error is tied to the device that was asked, so that it is never taken for the
    /// loss of the one that receives.
    pub(super) fn take(&self, site: Site, caller: Caller) -> Result<T> {
        let Some((actor, _)) = self.question else { return self.try_take().expect("no actor was asked") };
        let life = actor.life();
        self.try_take().unwrap_or_else(|| Err(life.loss_error())).inspect_err(|error| {
            if error.attribute(site, life.device, Vec::new) {
                unreported::record(caller, life.device, error, true);
            }
        })
    }

    /// Comes with the answer, or with the actor's loss.
    pub(super) async fn outcome(&mut self) -> Result<T> {
        let question = self.question;
        let given = async { if let Some(given) = (&mut self.cell).await { given } else { pending().await } };
        let Some((actor, _)) = question else { return given.await };
        or(given, async { Err(actor.life().until_gone().await) }).await
    }

    /// Makes the question, and whatever it waits for, at least this urgent.
    pub(super) fn inherit_priority(&self, priority: Priority) {
        if let Some((actor, seq)) = self.question {
            actor.notify(Control::InheritPriority(seq, priority));
        }
    }

    /// The device that was asked, and the question's id there.
    pub(super) fn source(&self) -> Option<(Device, u64)> {
        self.question.map(|(actor, seq)| (actor.life().device, actor.life().id_of(seq)))
    }
}

impl<T> Drop for Answer<T> {
    fn drop(&mut self) {
        if let Some((actor, seq)) = self.question.filter(|_| !self.is_shared && !self.has_come()) {
            actor.notify(Control::Unwanted(seq));
        }
    }
}
