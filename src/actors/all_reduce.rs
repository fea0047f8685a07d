//! Sums over several devices by a library of their own, on a thread that stands between their actors.
//!
//! To an actor an all-reduce is a transfer: it sends its part, goes on with other work, and later receives the sum.
//! This thread starts a sum once every part is there, and not at all if one has failed, so no device waits for one that
//! will never come. If a device is lost, the sums that are under way are aborted and fail.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use crossbeam_utils::sync::{Parker, Unparker};
use parking_lot::Mutex;

use super::answer::Answer;
use super::client::Client;
use super::message::{Destination, Origin};
use super::pending::Pending;
use super::primitives::{IS_ACTOR, catch_engine_panic};
use super::reply::{self, Sender};
use super::{context, unreported};
use crate::devices::{self, Breakdown, Communicator, FALLBACK, OnDevice, Payload};
use crate::error::{Site, error};
use crate::ops::Operand;
use crate::{Device, Error, ErrorKind, Result};

/// While a sum is under way, the communicator is asked this often whether it has failed.
const TICK: Duration = Duration::from_millis(100);

/// What came of the attempt to make a reducer.
type Attempt = Arc<OnceLock<Result<Arc<Reducer>, String>>>;

/// By their actors: each one's device and generation, in order. A communicator takes seconds to make, and memory on
/// each device, so all groups of the same actors share one, which lasts until one of them is lost.
static REDUCERS: Mutex<BTreeMap<Vec<(Device, u64)>, Attempt>> = Mutex::new(BTreeMap::new());

pub(crate) struct Reducer {
    /// In the order of their devices.
    members: Vec<Client>,
    /// The sums that the thread has yet to take; `None` once it has stopped.
    inbox: Mutex<Option<Vec<Request>>>,
    unparker: Unparker,
}

// A panic cannot leave it half changed.
impl UnwindSafe for Reducer {}
impl RefUnwindSafe for Reducer {}

impl fmt::Debug for Reducer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reducer").field(&self.members).finish()
    }
}

/// A sum whose parts are on their way.
struct Request {
    parts: Vec<Answer<Payload>>,
    callers: Callers,
}

/// Who asked for a sum, and where each device expects it.
struct Callers {
    origin: Origin,
    replies: Vec<Sender<Result<Payload>>>,
}

impl Callers {
    fn fail(self, error: &Error) {
        self.replies.into_iter().for_each(|reply| reply.send(Err(error.clone())));
    }
}

impl Reducer {
    /// The reducer of these linked GPUs, or why there is none. The first call for them waits while it is made.
    pub(crate) fn of(clients: &[Client]) -> Result<Arc<Self>, String> {
        Self::find(clients, false)
    }

    /// The same, but if an earlier one could not be made or has stopped, tries again.
    pub(crate) fn insist(clients: &[Client]) -> Result<Arc<Self>, String> {
        Self::find(clients, true)
    }

    fn find(clients: &[Client], tries_again: bool) -> Result<Arc<Self>, String> {
        let mut members = clients.to_vec();
        members.sort_by_key(Client::device);
        let key = members.iter().map(|member| (member.device(), member.0.life.generation)).collect();
        let mut reducers = REDUCERS.lock();
        let latest = reducers.entry(key).or_default();
        if tries_again && latest.get().is_some_and(|made| !made.as_ref().is_ok_and(|reducer| reducer.is_running())) {
            *latest = Attempt::default();
        }
        let attempt = latest.clone();
        drop(reducers);
        attempt.get_or_init(|| Self::start(members)).clone()
    }

    fn start(members: Vec<Client>) -> Result<Arc<Self>, String> {
        let communicator = devices::communicator(&members.iter().map(Client::device).collect::<Vec<_>>())?;
        let parker = Parker::new();
        let reducer =
            Arc::new(Self { members, inbox: Mutex::new(Some(Vec::new())), unparker: parker.unparker().clone() });
        let worker =
            Worker { reducer: reducer.clone(), communicator, waiting: VecDeque::new(), running: VecDeque::new() };
        let thread = std::thread::Builder::new().name("all-reduce".into()).spawn(move || worker.run(&parker));
        thread.map(|_| reducer).map_err(|cause| format!("cannot start a thread for it: {cause}"))
    }

    /// Whether it still works.
    pub(crate) fn is_running(&self) -> bool {
        self.inbox.lock().is_some()
    }

    pub(crate) fn has_member(&self, client: &Client) -> bool {
        self.members.iter().any(|member| member.is(client))
    }

    /// Queues the sum of a view of `f32` on each member, all of one size above 0. Returns what each is to receive,
    /// or `None` if a member takes no more work or the thread has stopped.
    pub(crate) fn sum(
        &self,
        mut parts: Vec<(Client, Operand)>,
        site: Site,
    ) -> Option<BTreeMap<Device, Pending<Payload>>> {
        parts.sort_by_key(|(client, _)| client.device());
        let origin = Origin { site, caller: context::caller(), queued_at: 0, trace: None };
        let mut request = Request { parts: Vec::new(), callers: Callers { origin, replies: Vec::new() } };
        let mut sums = BTreeMap::new();
        for (client, operand) in parts {
            let part = client.export(operand, Destination::Library { is_sum: true }, site).ok()?;
            let (reply, sum) = reply::channel();
            sums.insert(client.device(), Pending(part.follow_up(sum)));
            request.parts.push(part);
            request.callers.replies.push(reply);
        }
        self.inbox.lock().as_mut()?.push(request);
        self.unparker.unpark();
        Some(sums)
    }
}

/// The reducer's thread.
struct Worker {
    reducer: Arc<Reducer>,
    communicator: Box<dyn Communicator>,
    /// Oldest first, like `running`.
    waiting: VecDeque<Request>,
    running: VecDeque<Callers>,
}

/// Comes when a member has been lost.
type Loss = Pin<Box<dyn Future<Output = Breakdown>>>;

impl Worker {
    fn run(mut self, parker: &Parker) {
        IS_ACTOR.set(true);
        let waker = Waker::from(Arc::new(Unpark(parker.unparker().clone())));
        let watch = |member: Client| -> Loss {
            Box::pin(async move { Breakdown { error: member.until_lost().await, device: member.device() } })
        };
        let mut losses: Vec<Loss> = self.reducer.members.iter().cloned().map(watch).collect();
        let breakdown = loop {
            match catch_engine_panic(|| Ok(self.advance(&mut losses, &waker))) {
                Ok(Ok(())) if self.waiting.is_empty() && self.running.is_empty() => parker.park(),
                Ok(Ok(())) => parker.park_timeout(TICK),
                Ok(Err(breakdown)) => break breakdown,
                Err(error) => break Breakdown { device: self.reducer.members[0].device(), error },
            }
        };
        self.stop(breakdown);
    }

    /// Does all that can be done without waiting.
    fn advance(&mut self, losses: &mut [Loss], waker: &Waker) -> Result<(), Breakdown> {
        self.waiting.extend(self.reducer.inbox.lock().iter_mut().flat_map(std::mem::take));
        while let Some(request) = self.waiting.pop_front_if(|next| next.parts.iter().all(|part| part.is_ready(waker))) {
            self.start(request);
        }
        while let Some(sums) = self.communicator.poll(waker)? {
            let Callers { replies, .. } = self.running.pop_front().expect("it was started");
            replies.into_iter().zip(sums).for_each(|(reply, sum)| reply.send(Ok(Payload::OnDevice(sum))));
        }
        for loss in losses {
            if let Poll::Ready(breakdown) = loss.as_mut().poll(&mut Context::from_waker(waker)) {
                return Err(breakdown);
            }
        }
        Ok(())
    }

    fn start(&mut self, Request { parts, callers }: Request) {
        let placed = |part: &Answer<Payload>| match part.take(callers.origin.site, callers.origin.caller)? {
            Payload::OnDevice(placed) => Ok(placed),
            Payload::Host(_) => Err(error!(Engine, "a part of an all-reduce has left its device")),
        };
        match parts.iter().map(placed).collect::<Result<Vec<OnDevice>>>() {
            Ok(parts) => {
                self.communicator.start(parts);
                self.running.push_back(callers);
            }
            Err(error) => callers.fail(&error),
        }
    }

    /// Each failure is tied to the device that caused it, so that no other takes it for its own loss.
    fn stop(self, Breakdown { device, error }: Breakdown) {
        let Self { reducer, communicator, waiting, running } = self;
        drop(communicator);
        let late = reducer.inbox.lock().take().unwrap_or_default();
        if error.kind() != ErrorKind::DeviceLost {
            tracing::warn!(target: FALLBACK, "{error}; from now on these GPUs sum by copies");
        }
        let culprit = reducer.members.iter().find(|member| member.device() == device).expect("it is a member");
        for callers in running.into_iter().chain(waiting.into_iter().chain(late).map(|request| request.callers)) {
            let own = Error::new(error.kind(), error.message());
            own.attribute(callers.origin.site, device, Vec::new);
            unreported::record(callers.origin.caller, device, &own, true);
            culprit.0.mark_if_lost(&own);
            callers.fail(&own);
        }
    }
}

struct Unpark(Unparker);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
