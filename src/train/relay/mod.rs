//! The thread that runs collectives among ranks, and gathers partitioned weights, while the devices compute.
//!
//! To an actor a collective is a transfer: it sends its part, goes on, and later receives the result. The trainer hands the
//! relay a *request* and waits for nothing. Once a request's parts have come, `thread` posts it to the `coordinator` on rank 0,
//! which tells every rank what to launch, in one order. So a collective starts on all ranks or on none, a failed part fails
//! it everywhere, and rank 0 always knows whom the others are waiting for. `transfers` then moves the data, through NCCL or
//! a `link`. A process that trains alone is its own coordinator.

mod coordinator;
mod link;
#[cfg(feature = "mpi")]
pub(super) mod mpi;
mod request;
mod thread;
mod transfers;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use crossbeam_utils::sync::{Parker, Unparker};
use parking_lot::Mutex;

use self::coordinator::Key;
pub(super) use self::coordinator::Limits;
use self::link::Link;
pub(super) use self::link::Seat;
pub(super) use self::request::{Library, Request, Route, Work};
use crate::Result;
use crate::error::error;

pub(super) struct Relay {
    pub seat: Seat,
    shared: Arc<Shared>,
    /// It gives back the link if all ranks have left in good order.
    thread: Option<JoinHandle<Option<Box<dyn Link>>>>,
}

/// What the thread and its callers both see.
struct Shared {
    inbox: Mutex<Inbox>,
    /// The requests that something has arrived for.
    woken: Mutex<Vec<u64>>,
    unparker: Unparker,
    /// This rank has shown, since its last heartbeat, that it does not hang.
    has_worked: AtomicBool,
    /// Those of each trainer. The latest that still exists hold.
    limits: Mutex<Vec<Weak<Limits>>>,
    /// The libraries that have broken down, on any rank.
    broken: Mutex<BTreeSet<u64>>,
}

struct Inbox {
    /// `None` once the thread has ended.
    requests: Option<Vec<(Key, Request)>>,
    /// Where the next request stands among those that every rank makes: the meetings so far in the high half, and the
    /// requests since the last one in the low half. So ranks that fall out of step are back in it after a meeting.
    position: u64,
}

impl Relay {
    pub(super) fn start(link: Option<Box<dyn Link>>) -> Result<Arc<Self>> {
        let seat = link.as_ref().map_or(Seat::ALONE, |link| link.seat());
        let parker = Parker::new();
        let shared = Arc::new(Shared {
            inbox: Mutex::new(Inbox { requests: Some(Vec::new()), position: 0 }),
            woken: Mutex::default(),
            unparker: parker.unparker().clone(),
            has_worked: AtomicBool::new(false),
            limits: Mutex::default(),
            broken: Mutex::default(),
        });
        let own = shared.clone();
        let thread = std::thread::Builder::new().name("relay".into()).spawn(move || thread::run(own, link, &parker));
        let thread = thread.map_err(|cause| error!(Engine, "cannot start a thread for collectives: {cause}"))?;
        Ok(Arc::new(Self { seat, shared, thread: Some(thread) }))
    }

    /// Returns a number for the request that is the same on every rank, unless it is a gather.
    pub(super) fn submit(&self, request: Request) -> u64 {
        let mut inbox = self.shared.inbox.lock();
        let position = inbox.position;
        let key = request.key(position);
        inbox.position = match key {
            Key::Meeting => (position | u64::from(u32::MAX)) + 1,
            Key::Collective(..) => position + 1,
            Key::Gather { .. } | Key::Leaving => position,
        };
        // Without a thread, dropping the request answers it.
        let refused = match &mut inbox.requests {
            Some(requests) => {
                requests.push((key, request));
                None
            }
            None => Some(request),
        };
        drop((inbox, refused));
        self.shared.unparker.unpark();
        position
    }

    /// A number that is the same on every rank, and differs from any that was given before the last meeting.
    pub(super) fn position(&self) -> u64 {
        self.shared.inbox.lock().position
    }

    /// The limits hold for as long as the caller keeps them.
    pub(super) fn set_limits(&self, limits: &Arc<Limits>) {
        let mut all = self.shared.limits.lock();
        all.retain(|limits| limits.strong_count() > 0);
        all.push(Arc::downgrade(limits));
    }

    /// Tells the ranks that wait for this one that it does not hang.
    pub(super) fn note_progress(&self) {
        self.shared.has_worked.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_broken(&self, library: &Library) -> bool {
        self.shared.broken.lock().contains(&library.id)
    }
}

impl Drop for Relay {
    /// Waits for the other ranks to leave too, as MPI requires.
    fn drop(&mut self) {
        self.submit(Request::new(Work::Leave));
        if self.seat.size > 1
            && let Some(Ok(Some(link))) = self.thread.take().map(JoinHandle::join)
        {
            link.close();
        }
    }
}
