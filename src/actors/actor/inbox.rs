//! From the mailbox to the run queue: admits messages, acts on frees and controls, and drops what nobody wants.

use std::time::Duration;

use super::executor::Executor;
use super::in_flight::InFlightLimit;
use super::look_ahead::LookAhead;
use super::run_queue::{Entry, RunQueue, State, TaskId};
use super::slots::Slots;
use crate::actors::control::Control;
use crate::actors::gauges::Readings;
use crate::actors::handle::ActorHandle;
use crate::actors::mailbox::{Batch, Free, LANES, Load, Place, SeqNo};
use crate::actors::message::{Origin, Task};
use crate::actors::priority::Priority;
use crate::actors::unreported::OwnerId;
use crate::devices::{Capabilities, Engine};
use crate::ops::{Instruction, Slot};

pub(super) struct Inbox {
    handle: &'static ActorHandle,
    pub queue: RunQueue,
    pub in_flight: InFlightLimit,
    look_ahead: LookAhead,
    batch: Batch<Task, Control>,
    /// What the mailbox was last told that the queue holds.
    reported_load: [Load; LANES],
    /// How many messages have been taken, how many operations dealt with, and how many tasks dropped by cancelling.
    taken: u64,
    operations: u64,
    cancelled: u64,
}

impl Inbox {
    pub(super) fn new(handle: &'static ActorHandle, capabilities: Capabilities) -> Self {
        Self {
            handle,
            queue: RunQueue::default(),
            in_flight: InFlightLimit::default(),
            look_ahead: LookAhead::new(handle.device(), capabilities),
            batch: Batch::default(),
            reported_load: Default::default(),
            taken: 0,
            operations: 0,
            cancelled: 0,
        }
    }

    /// The highest priority with a ready task. While the hardware has enough to do, only the most urgent counts.
    #[inline(always)]
    pub(super) fn top(&self) -> Option<Priority> {
        self.queue.top().filter(|&top| top == Priority::High || !self.in_flight.is_full())
    }

    /// Whether there is mail that should not wait until the work at this priority is done.
    #[inline(always)]
    pub(super) fn is_interrupted(&self, priority: Priority) -> bool {
        self.handle.mailbox.interrupts(priority as usize, self.queue.has_cancelled() || self.queue.takes_turns)
    }

    /// Whether none of an owner's tasks is left among the first `sent` messages.
    pub(super) fn has_finished(&self, owner: OwnerId, sent: SeqNo) -> bool {
        self.taken >= sent && !self.queue.has_tasks_of(owner)
    }

    /// See [`LookAhead::expects_more`].
    #[inline(always)]
    pub(super) fn expects_more(&mut self) -> bool {
        self.look_ahead.expects_more(&self.queue)
    }

    /// Takes the mail. All of it is counted before any runs, so that last uses are known. Messages, frees and controls are
    /// dealt with in the order in which they were sent, so where a batch ends changes nothing about held tasks.
    pub(super) fn collect<E: Engine>(&mut self, executor: &mut Executor<E>) {
        let slots = &mut executor.slots;
        let mut batch = std::mem::take(&mut self.batch);
        self.handle.forget_failures(&slots.released);
        self.reported_load = self.queue.load();
        // They are taken first, so each slot's own message is in this batch at the latest, and the slot is not yet reused.
        let names = self.handle.new_names.take();
        self.handle.mailbox.take(&mut batch, &mut slots.released, self.reported_load);
        slots.budget = self.handle.budget();
        slots.reserve = self.handle.reserve();
        self.queue.takes_turns = self.handle.takes_turns();
        self.look_ahead.is_on = self.handle.looks_ahead();
        self.taken += batch.messages.len() as u64;
        self.queue.reserve(batch.messages.len());

        let mut unwanted = Vec::new();
        let end = Place { messages: batch.messages.len(), frees: batch.frees.len() };
        let mut messages = batch.messages.drain(..);
        let mut done = Place { messages: 0, frees: 0 };
        for (place, control) in
            batch.controls.drain(..).map(|(place, control)| (place, Some(control))).chain([(end, None)])
        {
            let messages = messages.by_ref().take(place.messages - done.messages);
            self.admit(executor, done.messages, messages, &batch.frees[done.frees..place.frees], &mut unwanted);
            control.into_iter().for_each(|control| self.obey(executor, control));
            done = place;
        }
        drop(messages);
        batch.frees.clear();
        self.batch = batch;
        names.into_iter().flatten().for_each(|(slot, name)| executor.slots.name(slot, name));
        // This comes last, so that the work of a job that has just been cancelled is counted as cancelled.
        self.prune(&mut executor.slots, unwanted);
    }

    /// Admits a batch's messages from `position` on, and the frees among them.
    #[inline(always)]
    fn admit<E: Engine>(
        &mut self,
        executor: &mut Executor<E>,
        mut position: usize,
        messages: impl Iterator<Item = Task>,
        mut frees: &[Free],
        unwanted: &mut Vec<TaskId>,
    ) {
        let slots = &mut executor.slots;
        for task in messages {
            while let [free, later @ ..] = frees
                && free.position as usize <= position
            {
                self.free(slots, free.slot, unwanted);
                frees = later;
            }
            position += 1;
            self.in_flight.is_on |= E::CAPABILITIES.is_asynchronous && task.origin.caller.owner.is_job();
            self.look_ahead.admit(&mut self.queue, slots, task);
        }
        frees.iter().for_each(|free| self.free(slots, free.slot, unwanted));
    }

    /// If nothing can read the slot any more, a held task that makes it is dropped at once, and any other is added to
    /// `unwanted`.
    #[inline(always)]
    fn free<B: Clone>(&mut self, slots: &mut Slots<B>, slot: Slot, unwanted: &mut Vec<TaskId>) {
        slots.release(slot);
        if slots.refs(slot) == 1
            && let Some(producer) = slots.pending_producer(slot)
        {
            match self.queue.get(producer).map(Entry::state) {
                Some(State::Held) => self.prune(slots, vec![producer]),
                _ => unwanted.push(producer),
            }
        }
    }

    fn obey<E: Engine>(&mut self, executor: &mut Executor<E>, control: Control) {
        let slots = &mut executor.slots;
        match control {
            Control::Arrived(seq) => self.queue.named(seq).into_iter().for_each(|id| self.queue.wake(id)),
            Control::InheritPriority(seq, priority) => {
                self.queue.named(seq).into_iter().for_each(|id| self.queue.inherit_priority(id, priority));
            }
            Control::Unwanted(seq) => {
                if let Some(id) = self.queue.named(seq).filter(|&id| self.queue[id].state() != State::Running) {
                    let mut producers = Vec::new();
                    self.discard(slots, id, &mut producers);
                    self.prune(slots, producers);
                }
            }
            Control::Cancel { owner, has_ended } => {
                let cancelled = self.queue.cancel(owner, !has_ended);
                self.prune(slots, cancelled);
            }
            Control::Finished(owner) => self.look_ahead.close(&mut self.queue, slots, owner),
            Control::FenceDone => self.in_flight.fence_done(),
            Control::Recheck => self.queue.wake_named(),
            Control::LongLived => executor.engine.note_long_lived(&slots.buffers()),
            Control::Trim => {
                self.look_ahead.close_all(&mut self.queue, slots);
                self.queue.shrink(Duration::ZERO);
                executor.engine.trim_all();
            }
        }
    }

    /// Drops those of these tasks whose results nothing can read, if they are cancelled or may be skipped; and then, in
    /// the same way, the tasks that make their inputs.
    fn prune<B: Clone>(&mut self, slots: &mut Slots<B>, mut candidates: Vec<TaskId>) {
        while let Some(id) = candidates.pop() {
            let Some(entry) = self.queue.get(id).filter(|entry| entry.state() != State::Running) else { continue };
            let Task { message, origin, .. } = entry.task();
            let may_skip =
                message.instruction().is_some_and(|instruction| self.look_ahead.may_skip(entry, instruction, origin));
            if (entry.is_cancelled() || may_skip) && !message.is_question() && !slots.is_any_wanted(message.outputs()) {
                self.count(id, true);
                self.discard(slots, id, &mut candidates);
            }
        }
    }

    /// Removes a task that will not run, and adds the tasks that make its inputs to `producers`.
    fn discard<B: Clone>(&mut self, slots: &mut Slots<B>, id: TaskId, producers: &mut Vec<TaskId>) {
        let Task { message, .. } = self.queue[id].take();
        producers.extend(message.inputs().iter().filter_map(|input| slots.pending_producer(input.slot)));
        slots.retire(message.inputs(), message.outputs());
        self.queue.finish(id);
    }

    /// Whether an instruction that is under way for these tasks would be dropped if it had yet to begin.
    pub(super) fn may_stop<B: Clone>(
        &self,
        slots: &Slots<B>,
        tasks: &[TaskId],
        instruction: &Instruction,
        origin: &Origin,
    ) -> bool {
        let may_drop = |&id: &TaskId| {
            self.queue[id].is_cancelled() || self.look_ahead.may_skip(&self.queue[id], instruction, origin)
        };
        !slots.is_any_wanted(&instruction.outputs) && tasks.iter().all(may_drop)
    }

    /// Starts a chain's members, and hands their references over to its instruction. The results that it does not store
    /// are never made.
    pub(super) fn take_members<B: Clone>(
        &mut self,
        slots: &mut Slots<B>,
        chain: &Instruction,
        members: &[TaskId],
    ) -> Vec<Task> {
        chain.inputs.iter().for_each(|input| slots.retain(input.slot));
        chain.outputs.iter().for_each(|output| slots.retain(output.slot));
        let take = |&id: &TaskId| {
            self.queue.start(id);
            let task = self.queue[id].take();
            slots.retire(task.message.inputs(), task.message.outputs());
            task
        };
        members.iter().map(take).collect()
    }

    /// Counts a task that has been dealt with.
    #[inline(always)]
    pub(super) fn count(&mut self, id: TaskId, was_dropped: bool) {
        if was_dropped && self.queue[id].is_cancelled() {
            self.cancelled += 1;
        } else {
            self.operations += 1;
        }
    }

    /// The counts for the gauges, without those of memory.
    #[inline(always)]
    pub(super) fn readings(&self) -> Readings {
        let dequeued = self.taken - self.queue.queued() as u64;
        Readings { dequeued, operations: self.operations, cancelled: self.cancelled, ..Readings::default() }
    }

    /// Does what is otherwise left for the next batch, since none may come for a long time.
    pub(super) fn settle<B: Clone>(&mut self, slots: &Slots<B>) {
        if self.reported_load != self.queue.load() {
            self.reported_load = self.queue.load();
            self.handle.mailbox.hold(self.reported_load);
        }
        self.handle.forget_failures(&slots.released);
    }
}
