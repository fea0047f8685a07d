//! The actor's side of the [ledger](crate::actors::ledger): it notices when the device passes to another owner.

use super::inbox::Inbox;
use super::slots::Slots;
use crate::actors::handle::ActorHandle;
use crate::actors::message::Origin;
use crate::actors::priority::Priority;
use crate::actors::trace::now;
use crate::actors::unreported::OwnerId;

pub(super) struct Meter {
    handle: &'static ActorHandle,
    /// Whose stint is under way.
    owner: Option<OwnerId>,
    /// The operations of that stint that the ledger has yet to hear of.
    pub operations: u64,
}

impl Meter {
    pub(super) fn new(handle: &'static ActorHandle) -> Self {
        Self { handle, owner: None, operations: 0 }
    }

    /// Notes that the device is about to work for this origin. Returns whether that begins a stint.
    #[inline(always)]
    pub(super) fn attend<B>(&mut self, origin: &Origin, priority: Priority, slots: &mut Slots<B>) -> bool {
        let is_new = self.owner != Some(origin.caller.owner);
        if is_new {
            self.switch(origin, priority, slots);
        }
        is_new
    }

    #[inline(never)]
    fn switch<B>(&mut self, origin: &Origin, priority: Priority, slots: &mut Slots<B>) {
        let owner = origin.caller.owner;
        let mut ledger = self.handle.ledger.lock();
        let now = now();
        ledger.end(std::mem::take(&mut self.operations), now);
        slots.job = ledger.begin(owner, priority, origin.queued_at, now);
        self.owner = Some(owner);
    }

    /// Notes that the device has nothing to do.
    pub(super) fn pause(&mut self) {
        if self.owner.take().is_some() {
            self.handle.ledger.lock().end(std::mem::take(&mut self.operations), now());
        }
    }

    /// Closes the accounts of jobs that have ended and have no work left.
    #[inline(never)]
    pub(super) fn sweep(&self, inbox: &Inbox) {
        self.handle.ledger.lock().sweep(|owner, sent| Some(owner) != self.owner && inbox.has_finished(owner, sent));
    }

    /// For a read or a barrier of the current owner's. The result is to be called just before the answer is sent.
    pub(super) fn question(&mut self) -> impl FnOnce() + Send + use<> {
        let handle = self.handle;
        let reached = self.owner.filter(|owner| owner.is_job()).map(|job| {
            handle.ledger.lock().note_reached(job, std::mem::take(&mut self.operations));
            (job, now())
        });
        move || reached.into_iter().for_each(|(job, time)| handle.ledger.lock().note_answered(job, time, now()))
    }
}
