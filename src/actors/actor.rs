//! The thread that owns a device: takes mail, chooses the next task, and drops what nobody wants.
//!
//! It never blocks on anything but its own mailbox and its own engine. A failure spoils only the tensors that depend
//! on it, and the actor goes on until its device is lost. `perform` has what each kind of message does.

use std::collections::HashSet;
use std::mem::Discriminant;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::agenda::Agenda;
use super::mailbox::{Batch, LANES, Load, Ticket};
use super::message::{Message, Notice, Task};
use super::pacer::Pacer;
use super::shared::Shared;
use super::slots::Slots;
use super::status::Tally;
use super::sync::{guarded, shielded};
use super::watcher::Watcher;
use super::{Priority, exit};
use crate::devices::Engine;
use crate::ops::Op;
use crate::{Error, ErrorKind};

pub(super) struct Actor<E: Engine> {
    pub shared: &'static Shared,
    pub engine: E,
    pub slots: Slots<E::Buffer>,
    pub agenda: Agenda,
    pub watcher: Watcher,
    pub pacer: Pacer,
    pub tally: Tally,
    /// The kinds of operation that a foreign engine has run.
    pub kinds: HashSet<Discriminant<Op>>,
    /// The forms of the chains that it has run.
    pub chains: HashSet<u64>,
    batch: Batch<Task, Notice>,
    /// What the mailbox was last told that the agenda holds.
    held: [Load; LANES],
}

impl<E: Engine> Actor<E> {
    pub(super) fn new(shared: &'static Shared, engine: E) -> Self {
        if E::FOREIGN {
            exit::enrol(shared);
        }
        let (agenda, pacer, tally, kinds, chains, batch, held) = Default::default();
        let (slots, watcher) = (Slots::new(), Watcher::new(shared.device));
        Self { shared, engine, slots, agenda, watcher, pacer, tally, kinds, chains, batch, held }
    }

    /// Returns when the device is lost, having failed all that was queued and freed all that it held.
    pub(super) fn run(mut self) {
        // Engines' panics are caught further in. This catches our own.
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.work())) {
            self.shared.lose(Error::from_panic(ErrorKind::DeviceLost, "the device is lost: its actor", &*panic));
        }
        self.shared.wind_up(self.agenda.into_tasks());
        drop(self.slots);
        shielded(|| self.engine.trim(0));
    }

    fn work(&mut self) {
        let (mailbox, mut lane) = (&self.shared.mailbox, 0);
        while self.shared.loss().is_none() {
            match self.ready_lane() {
                None => self.rest(),
                Some(top) if top < lane => mailbox.linger_above(top),
                Some(_) => {}
            }
            self.heed_exit();
            self.collect_mail();
            self.engine.set_busy(true);
            lane = self.ready_lane().unwrap_or(0);
            // One task runs before the mailbox is looked at again, however fast mail comes.
            while self.ready_lane() == Some(lane) && self.shared.loss().is_none() {
                self.heed_exit();
                if !self.run_small_maps(lane)
                    && let Some(task) = self.agenda.pop(lane)
                {
                    let task = self.join(task);
                    self.perform(task);
                }
                if mailbox.interrupts(lane, self.agenda.withdrawn > 0) {
                    break;
                }
            }
        }
    }

    /// The highest lane with something to try, unless the hardware has enough that is less than urgent.
    #[inline(always)]
    fn ready_lane(&self) -> Option<usize> {
        self.agenda.top().filter(|&top| !E::FOREIGN || top == Priority::High as usize || !self.pacer.is_full())
    }

    /// Waits for mail, with nothing that can run.
    fn rest(&mut self) {
        let shared = self.shared;
        self.publish(None);
        shared.mailbox.wait(|| {
            if self.held != self.agenda.load {
                self.held = self.agenda.load;
                shared.mailbox.hold(self.held);
            }
            shared.forget_failures(&self.slots.released);
            self.keep_cache_within_budget();
            self.engine.set_busy(false);
        });
    }

    /// Moves the mail to the agenda. All of it is counted before any runs, so that last uses are known.
    pub(super) fn collect_mail(&mut self) {
        self.shared.forget_failures(&self.slots.released);
        self.held = self.agenda.load;
        self.shared.mailbox.take(&mut self.batch, &mut self.slots.released, self.held);
        self.slots.budget = self.shared.budget();
        self.tally.taken += self.batch.messages.len() as u64;
        for task in self.batch.messages.drain(..) {
            match &task.message {
                Message::Map(map) => self.slots.admit_alike(task.ticket, map.inputs(), map.output),
                other => self.slots.admit(task.ticket, other.inputs(), other.outputs()),
            }
            self.pacer.wanted |= E::FOREIGN && task.origin.caller.account.is_job();
            self.agenda.push(task);
        }
        let mut suspects = Vec::new();
        for slot in self.batch.frees.drain(..) {
            self.slots.let_go(slot);
            suspects.extend(self.slots.is_unwanted(slot).then(|| self.slots.producer(slot)));
        }
        while let Some(notice) = self.batch.notices.pop() {
            match notice {
                Notice::Arrived(ticket) => self.agenda.wake(ticket),
                Notice::Hurry(ticket, urgency) => self.agenda.hurry(ticket, urgency),
                Notice::Unwanted(ticket) => {
                    let task = self.agenda.remove_if(ticket, |_| true);
                    task.into_iter().for_each(|task| self.discard(task, &mut suspects));
                }
                Notice::Withdraw { account, ended } => suspects.extend(self.agenda.withdraw(|task| {
                    task.origin.caller.account == account && (ended || !task.message.checks_values())
                })),
                Notice::Landed => self.pacer.landed(),
                Notice::Recheck => self.agenda.wake_all(),
                Notice::Trim => self.engine.trim(0),
            }
        }
        self.prune(suspects);
    }

    /// Drops those of these tasks that are pure or withdrawn, and whose results nothing can read, and so on back.
    fn prune(&mut self, mut suspects: Vec<Ticket>) {
        let skips = !suspects.is_empty() && self.looks_ahead();
        while let Some(ticket) = suspects.pop() {
            let is_dead = |task: &Task| {
                let [_, outputs] = task.message.slots();
                let unread = !outputs.is_empty() && !outputs.iter().any(|&slot| self.slots.is_awaited(slot));
                (task.withdrawn || (skips && task.is_pure())) && unread
            };
            if let Some(task) = self.agenda.remove_if(ticket, is_dead) {
                *if task.withdrawn { &mut self.tally.cancelled } else { &mut self.tally.operations } += 1;
                self.discard(task, &mut suspects);
            }
        }
    }

    fn discard(&mut self, task: Task, suspects: &mut Vec<Ticket>) {
        let [inputs, outputs] = task.message.slots();
        suspects.extend(inputs.iter().map(|&slot| self.slots.producer(slot)));
        inputs.into_iter().chain(outputs).for_each(|slot| self.slots.let_go(slot));
        self.agenda.finished(task.ticket);
    }

    pub(super) fn keep_cache_within_budget(&mut self) {
        let spare = self.slots.budget.saturating_sub(self.slots.live_bytes);
        if self.slots.budget < usize::MAX && self.engine.cached_bytes() > spare {
            self.engine.trim(spare);
        }
    }

    /// Shows where the actor stands, and the task that it is about to spend time on.
    #[inline(always)]
    pub(super) fn publish(&mut self, running: Option<&Task>) {
        let bytes = [self.slots.live_bytes, self.slots.peak_bytes];
        self.shared.gauges.publish(&mut self.tally, self.agenda.len(), bytes, running.map(|task| &task.origin));
    }

    /// Stops for good if the process is exiting, and would pull the engine's libraries from under it.
    #[inline(always)]
    fn heed_exit(&mut self) {
        if E::FOREIGN && exit::has_begun() {
            let shared = self.shared;
            self.watcher.deliver(guarded(|| self.engine.finish()), |_| shared.note_stopped());
            loop {
                std::thread::park();
            }
        }
    }
}
