//! A cell that is filled once, and can be waited for by a task or by another actor.
//!
//! Filling it never waits. If the sender is dropped instead, the receiver gets `None`, so nobody waits for ever.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use super::primitives::{Arc, AtomicBool, Mutex, Ordering, ignore_panic};

struct Cell<T> {
    contents: Mutex<(Option<T>, Option<Waker>)>,
    /// Set under the lock, by the sender alone.
    closed: AtomicBool,
}

pub(crate) struct Sender<T>(Arc<Cell<T>>);

pub(crate) struct Receiver<T>(Arc<Cell<T>>);

pub(crate) fn channel<T>() -> (Sender<T>, Receiver<T>) {
    let cell = Arc::new(Cell { contents: Mutex::new((None, None)), closed: AtomicBool::new(false) });
    (Sender(cell.clone()), Receiver(cell))
}

impl<T> Sender<T> {
    pub(crate) fn send(self, value: T) {
        self.close(Some(value));
    }

    /// Whether the receiver is gone.
    pub(crate) fn is_unheard(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    fn close(&self, value: Option<T>) {
        let mut contents = self.0.contents.lock();
        let (_, waker) = std::mem::replace(&mut *contents, (value, None));
        self.0.closed.store(true, Ordering::Relaxed);
        drop(contents);
        if let Some(waker) = waker {
            ignore_panic(|| waker.wake());
        }
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        if !self.0.closed.load(Ordering::Relaxed) {
            self.close(None);
        }
    }
}

impl<T> Receiver<T> {
    pub(super) fn is_closed(&self) -> bool {
        self.0.closed.load(Ordering::Relaxed)
    }

    /// Whether the sender has finished. If it has not, it will wake `waker` when it does.
    pub(super) fn is_ready(&self, waker: &Waker) -> bool {
        // Cloning and dropping a waker run foreign code, so both happen outside the lock.
        let mut waker = Some(waker.clone());
        let mut contents = self.0.contents.lock();
        let ready = self.is_closed();
        if !ready {
            std::mem::swap(&mut contents.1, &mut waker);
        }
        drop(contents);
        ready
    }

    /// What was sent, once the sender has finished.
    pub(super) fn take(&self) -> Option<T> {
        self.0.contents.lock().0.take()
    }
}

impl<T> Future for Receiver<T> {
    type Output = Option<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<T>> {
        if self.is_ready(context.waker()) { Poll::Ready(self.take()) } else { Poll::Pending }
    }
}
