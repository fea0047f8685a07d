//! What a request goes through before a model sees it: its place among those in progress, and its body.

use std::sync::Arc;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::connections::Activity;
use super::refusal::{Answer, Refusal};
use crate::Priority;

pub(super) const MAX_BODY_BYTES: usize = 2 << 20;
/// So much of a body that is refused is still read, since a client that is cut off while it sends never sees the refusal.
const MAX_DISCARDED_BYTES: usize = 64 * MAX_BODY_BYTES;
/// A client that takes longer than the idle timeout to send so much of a body counts as idle.
const PROGRESS_BYTES: usize = 64 << 10;
/// Text of up to this many bytes is parsed and tokenized sooner than it could be handed to another thread.
const QUICK_BYTES: usize = 4 << 10;

/// Bounds the requests of each priority, so that less urgent ones never keep more urgent ones out.
pub(super) struct Admission {
    capacity: usize,
    places: [Arc<Semaphore>; 3],
    /// For requests whose bodies may yet name a priority that has room.
    undecided: Arc<Semaphore>,
    /// Bounds the threads that work on large texts, which would take the devices' cores and much memory.
    threads: [Arc<Semaphore>; 3],
}

/// A request's share of the capacity.
pub(super) struct Place {
    pub priority: Priority,
    permit: OwnedSemaphorePermit,
}

impl Admission {
    pub(super) fn new(capacity: usize) -> Self {
        let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(4));
        let for_each_priority = |count| std::array::from_fn(|_| Arc::new(Semaphore::new(count)));
        Self {
            capacity,
            places: for_each_priority(capacity),
            undecided: Arc::new(Semaphore::new(capacity)),
            threads: for_each_priority(threads),
        }
    }

    /// A place for a request that counts so many times.
    pub(super) fn admit(&self, priority: Priority, count: usize) -> Answer<Place> {
        let permit = self.places[priority as usize].clone().try_acquire_many_owned(count.min(self.capacity) as u32);
        let overloaded = |_| {
            Refusal::new(
                StatusCode::SERVICE_UNAVAILABLE,
                format!("overloaded: too many requests of {priority} priority"),
            )
        };
        Ok(Place { priority, permit: permit.map_err(overloaded)? })
    }

    /// A place in which a request can have its body read, even if the priority that it has unasked is full.
    pub(super) fn admit_undecided(&self, priority: Priority) -> Answer<Place> {
        let undecided = self.undecided.clone().try_acquire_owned();
        undecided.map_or_else(|_| self.admit(priority, 1), |permit| Ok(Place { priority, permit }))
    }

    /// The place that a request needs, now that its body has been read.
    pub(super) fn exchange(&self, place: Place, priority: Priority, count: usize) -> Answer<Place> {
        if Arc::ptr_eq(place.permit.semaphore(), &self.places[priority as usize]) && place.permit.num_permits() == count
        {
            return Ok(place);
        }
        drop(place);
        self.admit(priority, count)
    }

    pub(super) fn in_progress(&self, priority: Priority) -> usize {
        self.capacity - self.places[priority as usize].available_permits()
    }

    /// Works on so many bytes of text. A large one stays off the threads that stream tokens and answer health checks.
    pub(super) async fn compute<T: Send + 'static>(
        &self,
        priority: Priority,
        bytes: usize,
        work: impl FnOnce() -> Answer<T> + Send + 'static,
    ) -> Answer<T> {
        if bytes <= QUICK_BYTES {
            return work();
        }
        let thread = self.threads[priority as usize].clone().acquire_owned().await;
        let outcome = tokio::task::spawn_blocking(move || (work(), drop(thread)).0).await;
        outcome.map_err(|cause| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, cause))?
    }
}

pub(super) fn named_priority(headers: &HeaderMap) -> Answer<Option<Priority>> {
    let named = headers.get("x-priority").map(|name| String::from_utf8_lossy(name.as_bytes()).parse());
    named.transpose().map_err(|cause| Refusal::bad(format!("X-Priority: {cause}")))
}

/// Reads a body to its end. Unless it is to be `kept`, the result is empty.
pub(super) async fn read(body: Body, kept: bool, activity: &Activity) -> Answer<Vec<u8>> {
    let mut chunks = body.into_data_stream();
    let mut bytes = Vec::new();
    let mut length = 0;
    while let Some(chunk) = chunks.next().await.filter(|_| length <= MAX_DISCARDED_BYTES) {
        let chunk = chunk.map_err(|cause| Refusal::bad(format!("the body is cut off: {cause}")))?;
        if length % PROGRESS_BYTES + chunk.len() >= PROGRESS_BYTES {
            activity.note_progress();
        }
        length += chunk.len();
        if kept && length <= MAX_BODY_BYTES {
            bytes.extend_from_slice(&chunk);
        }
    }
    if length > MAX_BODY_BYTES {
        return Err(Refusal::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the body is past the limit of {MAX_BODY_BYTES} bytes"),
        ));
    }
    Ok(bytes)
}
