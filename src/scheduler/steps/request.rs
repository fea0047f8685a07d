//! A request while it is in a step batcher.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use tracing::Span;

use super::stream::Outbox;
use crate::actors::{Part, reply};
use crate::{Error, JobHandle, Priority, Result};

/// How a request leaves its device.
pub(super) enum Departure<Q> {
    Ended(Result<()>),
    /// The device is lost, with this error, and the request can go on elsewhere.
    Moved(Q, Error),
}

/// One request of a step; see [`Stepper`](crate::Stepper). It dereferences to what was submitted, which keeps its own
/// state from one step to the next.
pub struct ActiveRequest<Q, A> {
    request: Q,
    pub(super) job: JobHandle,
    /// A caller may leave as soon as it has an item. This lets its totals still get the step that made it.
    pub(super) open_totals: Option<Part>,
    span: Span,
    pub(super) outbox: Arc<Outbox<A>>,
    reply: reply::Sender<Departure<Q>>,
    /// Its place in the order of arrival.
    pub(super) number: u64,
    pub(super) has_begun: bool,
    /// Its caller had too many items unread when the step was chosen.
    pub(super) is_paused: bool,
    pub(super) outcome: Option<Result<()>>,
}

impl<Q, A> ActiveRequest<Q, A> {
    pub(super) fn new(
        request: Q,
        job: JobHandle,
        span: Span,
        outbox: Arc<Outbox<A>>,
        reply: reply::Sender<Departure<Q>>,
    ) -> Self {
        Self {
            request,
            job,
            open_totals: None,
            span,
            outbox,
            reply,
            number: 0,
            has_begun: false,
            is_paused: false,
            outcome: None,
        }
    }

    /// The priority of its job.
    pub fn priority(&self) -> Priority {
        self.job.priority()
    }

    /// The span in which it was submitted. Enter it for work that is this request's alone.
    pub fn span(&self) -> &Span {
        &self.span
    }

    /// Gives the caller an item, unless the request has ended.
    pub fn send(&mut self, item: A) {
        if self.outcome.is_none() {
            self.open_totals.get_or_insert_with(|| self.job.keep_open());
            self.outbox.push(item);
        }
    }

    /// Ends the request: it is in no later step.
    pub fn finish(&mut self) {
        if self.outcome.is_none() {
            self.job.note_success();
            self.outbox.complete();
            self.outcome = Some(Ok(()));
        }
    }

    /// Ends the request with an error, unless it has ended. The others go on.
    pub fn fail(&mut self, error: Error) {
        self.outcome.get_or_insert(Err(error));
    }

    /// Tells the caller its outcome, if it has one, once its state has been freed.
    pub(super) fn end(self) {
        drop(self.request);
        self.reply.send(Departure::Ended(self.outcome.unwrap_or_else(|| self.job.check())));
    }

    pub(super) fn move_away(self, loss: Error) {
        self.reply.send(Departure::Moved(self.request, loss));
    }
}

impl<Q, A> Deref for ActiveRequest<Q, A> {
    type Target = Q;

    fn deref(&self) -> &Q {
        &self.request
    }
}

impl<Q, A> DerefMut for ActiveRequest<Q, A> {
    fn deref_mut(&mut self) -> &mut Q {
        &mut self.request
    }
}

impl<Q: fmt::Debug, A> fmt::Debug for ActiveRequest<Q, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ActiveRequest").field("request", &self.request).field("job", &self.job).finish_non_exhaustive()
    }
}
