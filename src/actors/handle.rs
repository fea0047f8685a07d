//! What an actor and its clients both see: its mailbox, its life, its settings and its failures.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use super::answer::Respondent;
use super::control::Control;
use super::gauges::Gauges;
use super::generator::Generator;
use super::holders::NewNames;
use super::ledger::Ledger;
use super::life::Life;
use super::limits::{HEAD_START, Limits};
use super::mailbox::Mailbox;
use super::message::{Message, Origin, Task};
use super::primitives::ignore_panic;
use super::priority::Priority;
use super::{fork, unreported};
use crate::ops::Slot;
use crate::{Device, Error, ErrorKind, devices};

/// An operation with an output of this many bytes takes longer than the actor would wait for more to come.
pub(super) const COSTLY: usize = 4 << 10;

/// It lasts as long as the process, so references to it need no count.
pub(super) struct ActorHandle {
    pub name: String,
    pub life: Life,
    pub mailbox: Mailbox<Task, Control>,
    /// Written for every operation, so they share no cache line with what senders read.
    pub gauges: CachePadded<Gauges>,
    pub ledger: CachePadded<Mutex<Ledger>>,
    pub new_names: NewNames,
    pub generator: Arc<Generator>,
    budget: AtomicUsize,
    reserve: AtomicUsize,
    look_ahead: AtomicBool,
    takes_turns: AtomicBool,
    /// The slots that hold an error, for checks that do not wait.
    failed: CachePadded<Mutex<HashMap<Slot, Error>>>,
}

impl ActorHandle {
    pub(super) fn new(device: Device, generation: u64, generator: Arc<Generator>, limits: Limits) -> &'static Self {
        Box::leak(Box::new(Self {
            name: devices::actor_name(device),
            life: Life::new(device, generation),
            mailbox: Mailbox::new(limits.queue),
            gauges: CachePadded::default(),
            ledger: CachePadded::default(),
            new_names: NewNames::default(),
            generator,
            budget: limits.budget.into(),
            reserve: limits.reserve.into(),
            look_ahead: limits.look_ahead.into(),
            takes_turns: limits.takes_turns.into(),
            failed: CachePadded::default(),
        }))
    }

    #[inline]
    pub(super) fn device(&self) -> Device {
        self.life.device
    }

    pub(super) fn limits(&self) -> Limits {
        Limits {
            budget: self.budget(),
            reserve: self.reserve(),
            queue: self.mailbox.limit(),
            look_ahead: self.looks_ahead(),
            takes_turns: self.takes_turns(),
        }
    }

    pub(super) fn takes_turns(&self) -> bool {
        self.takes_turns.load(Ordering::Relaxed)
    }

    pub(super) fn set_take_turns(&self, on: bool) {
        self.takes_turns.store(on, Ordering::Relaxed);
    }

    pub(super) fn reserve(&self) -> usize {
        self.reserve.load(Ordering::Relaxed)
    }

    pub(super) fn set_reserve(&self, bytes: usize) {
        self.reserve.store(bytes, Ordering::Relaxed);
    }

    pub(super) fn looks_ahead(&self) -> bool {
        self.look_ahead.load(Ordering::Relaxed)
    }

    pub(super) fn set_look_ahead(&self, on: bool) {
        self.look_ahead.store(on, Ordering::Relaxed);
    }

    pub(super) fn budget(&self) -> usize {
        self.budget.load(Ordering::Relaxed)
    }

    pub(super) fn set_budget(&self, bytes: usize) {
        self.budget.store(bytes, Ordering::Relaxed);
    }

    /// The messages that wait for their turn or for their inputs.
    pub(super) fn queued(&self) -> usize {
        let dequeued = self.gauges.read().dequeued;
        if self.life.is_gone() { 0 } else { self.mailbox.posted().saturating_sub(dequeued) as usize }
    }

    /// How many times its bounds the queue may hold before a job that has made this many calls must wait.
    pub(super) fn queue_factor(&self, calls: u64) -> usize {
        if self.takes_turns() && calls < self.mailbox.limit().messages as u64 { HEAD_START } else { 1 }
    }

    /// Comes when the mailbox has had room, for a sender that may not block.
    ///
    /// After its first wait, it waits again only while twice the bound is queued. Blocking senders stop at the bound, so
    /// they cannot starve it, but a crowd of async senders that were woken together is still held back.
    pub(super) async fn room(&self, priority: Priority, calls: u64) {
        let mut times = self.queue_factor(calls);
        while let Some(room) = self.mailbox.room(priority as usize, times) {
            room.await;
            times = times.max(2);
        }
    }

    pub(super) fn publish_failure(&self, slot: Slot, error: &Error) {
        self.failed.lock().insert(slot, error.clone());
    }

    pub(super) fn forget_failures(&self, slots: &[Slot]) {
        let mut failed = self.failed.lock();
        if !failed.is_empty() {
            let errors: Vec<Error> = slots.iter().filter_map(|slot| failed.remove(slot)).collect();
            drop(failed);
            // Dropping an unseen error logs it.
            ignore_panic(|| drop(errors));
        }
    }

    /// The slot's error, if the actor has got far enough to know of one.
    pub(super) fn failure(&self, slot: Slot) -> Option<Error> {
        if let Err(error) = fork::check() {
            return Some(error);
        }
        let failure = self.failed.lock().get(&slot).cloned();
        failure.or_else(|| self.life.loss().map(|_| self.life.loss_error()))
    }

    /// Ties a failure on this device to the call that met it, and keeps it for that caller's `sync`.
    #[cold]
    pub(super) fn attribute(&self, error: Error, origin: &Origin, shapes: impl FnOnce() -> Vec<Vec<usize>>) -> Error {
        // Whoever waited for a device that was given up has had an error already.
        if self.life.is_gone() {
            return error;
        }
        let device = self.device();
        // An error that came with a transfer already has an origin, and is not this device's fault.
        let is_new = error.attribute(origin.site, device, shapes);
        unreported::record(origin.caller, device, &error, is_new);
        if is_new {
            self.gauges.count_failure();
            ignore_panic(|| tracing::warn!(%device, %error, "operation failed"));
            self.mark_if_lost(&error);
        }
        error
    }

    /// Loses the device if an error of its own engine's says so.
    pub(super) fn mark_if_lost(&self, error: &Error) {
        if error.kind() == ErrorKind::DeviceLost {
            self.lose(error.clone());
        }
    }

    /// Closes the mailbox. The actor ends when it has left the operation that it is running.
    pub(super) fn lose(&self, cause: Error) {
        self.life.note_lost(cause);
        self.mailbox.close();
    }

    /// Fails the tasks that a lost device's actor had `taken`, and those still in the mailbox. Each sender gets one error.
    pub(super) fn fail_queued(&self, taken: impl Iterator<Item = Task>) {
        let mut tasks: Vec<Task> = taken.chain(self.mailbox.remains()).collect();
        tasks.sort_by_key(|task| task.seq);
        let mut errors = BTreeMap::new();
        for Task { message, origin, .. } in tasks {
            let error = errors.entry(origin.caller.owner).or_insert_with(|| {
                let known = unreported::unseen(origin.caller.owner, self.device(), ErrorKind::DeviceLost);
                known.unwrap_or_else(|| self.attribute(self.life.loss_error(), &origin, Vec::new))
            });
            match message {
                Message::Read(_, reply) => reply.send(Err(error.clone())),
                Message::ReadItem(_, reply) => reply.send(Err(error.clone())),
                Message::Timestamp(_, reply) => reply.send(Err(error.clone())),
                Message::Send(export) => export.reply.send(Err(error.clone())),
                Message::Barrier(_, reply) => reply.send(Err(error.clone())),
                Message::Census(reply) => reply.send(Err(error.clone())),
                Message::Run(..) | Message::Receive(_) => {}
            }
        }
        let failed = std::mem::take(&mut *self.failed.lock());
        ignore_panic(|| drop((failed, errors)));
        self.life.note_gone();
    }
}

impl Respondent for ActorHandle {
    fn life(&self) -> &Life {
        &self.life
    }

    fn notify(&self, control: Control) {
        if !fork::is_child() {
            self.mailbox.notify(control);
        }
    }
}
