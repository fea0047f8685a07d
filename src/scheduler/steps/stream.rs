//! The items of one request, on their way from a step batcher's thread to the caller.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use event_listener::Event;
use futures_lite::{Stream, StreamExt};
use parking_lot::Mutex;

use crate::actors::{context, may_block};
use crate::{Error, Result};

pub(super) struct Outbox<A> {
    contents: Mutex<Contents<A>>,
    /// With so many items unread, the request sits steps out.
    capacity: usize,
    /// Wakes the batcher's threads.
    changed: Arc<Event>,
}

struct Contents<A> {
    items: VecDeque<A>,
    reader: Option<Waker>,
    is_complete: bool,
}

impl<A> Outbox<A> {
    pub(super) fn new(capacity: usize, changed: Arc<Event>) -> Self {
        Self {
            contents: Contents { items: VecDeque::new(), reader: None, is_complete: false }.into(),
            capacity,
            changed,
        }
    }

    pub(super) fn push(&self, item: A) {
        let mut contents = self.contents.lock();
        contents.items.push_back(item);
        let reader = contents.reader.take();
        drop(contents);
        reader.into_iter().for_each(Waker::wake);
    }

    pub(super) fn is_full(&self) -> bool {
        self.contents.lock().items.len() >= self.capacity
    }

    /// Notes that the request has succeeded. It then cannot time out while its items wait to be read.
    pub(super) fn complete(&self) {
        self.contents.lock().is_complete = true;
    }

    /// The oldest item. If there is none, the next one wakes `reader`.
    fn pop(&self, reader: &Waker) -> Option<A> {
        let reader = reader.clone();
        let mut contents = self.contents.lock();
        let was_full = contents.items.len() >= self.capacity;
        let item = contents.items.pop_front();
        let _earlier = contents.reader.replace(reader);
        drop(contents);
        if was_full {
            self.changed.notify(usize::MAX);
        }
        item
    }
}

type Driver = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

/// The items of a request to a [`StepBatcher`](crate::StepBatcher), as a `Stream` for any executor. An error is the last.
///
/// The request joins the batch when this is first polled. Dropping this cancels it: it leaves before the next step.
#[must_use = "a request does nothing until its items are asked for"]
pub struct StepStream<A> {
    outbox: Arc<Outbox<A>>,
    /// The request's job, until that has ended.
    driver: Option<Driver>,
    error: Option<Error>,
    /// A step that was under way when the request timed out may still send an item, which must not follow the error.
    has_ended: bool,
}

impl<A> StepStream<A> {
    pub(super) fn new(outbox: Arc<Outbox<A>>, driver: Driver) -> Self {
        Self { outbox, driver: Some(driver), error: None, has_ended: false }
    }

    /// The next item. Dropping the future loses none.
    pub async fn next(&mut self) -> Option<Result<A>> {
        StreamExt::next(self).await
    }

    /// As [`next`](Self::next), waiting on this thread.
    pub fn next_blocking(&mut self) -> Option<Result<A>> {
        may_block().and_then(|()| context::block_on(async { self.next().await.transpose() })).transpose()
    }
}

impl<A> Stream for StepStream<A> {
    type Item = Result<A>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<A>>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        if let Some(Poll::Ready(outcome)) = self.driver.as_mut().map(|driver| driver.as_mut().poll(context)) {
            self.driver = None;
            self.error = outcome.err().filter(|_| !self.outbox.contents.lock().is_complete);
        }
        match self.outbox.pop(context.waker()) {
            Some(item) => Poll::Ready(Some(Ok(item))),
            None if self.driver.is_some() => Poll::Pending,
            None => {
                self.has_ended = true;
                Poll::Ready(self.error.take().map(Err))
            }
        }
    }
}

impl<A> Drop for StepStream<A> {
    fn drop(&mut self) {
        if self.driver.take().is_some() {
            self.outbox.changed.notify(usize::MAX);
        }
    }
}

impl<A> fmt::Debug for StepStream<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StepStream").field("is_running", &self.driver.is_some()).finish_non_exhaustive()
    }
}
