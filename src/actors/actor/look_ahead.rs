//! What an actor gains by seeing work before it runs it: it skips what nobody will read, and runs several operations
//! as one kernel. `ops/fuse.rs` decides what can be joined; this decides which operations it is shown, and when.
//!
//! As an owner's operations come in, those in a row that may form a chain are marked as one *window*. On the CPU, the
//! first runs when its turn comes, with as much of its window as has arrived; that changes no bit. If the tensors are
//! large and there is nothing else to do, the actor first gives the sender a moment to add to the window.
//!
//! An engine that compiles kernels must be asked for the same ones in every run. There a window is held until the
//! program closes it: its owner sends something else, its job ends, another owner needs its results, or a barrier comes. What
//! is skipped and what is stored are decided by the frees that came before that moment, and by no later ones.

use std::collections::BTreeSet;

use super::run_queue::{Entry, List, RunQueue, State, TaskId, Window};
use super::slots::Slots;
use crate::Device;
use crate::actors::message::{BarrierScope, Message, Origin, Task};
use crate::actors::unreported::OwnerId;
use crate::devices::{Capabilities, faults};
use crate::ops::{Instruction, MAX_CHAIN_STEPS, Program, Role, Slot, Target, fuse};

/// A product with more arithmetic than this is not held, and so heads no chain on a GPU. It takes milliseconds, so a
/// late start would cost more than joining saves.
const MAX_HELD_FLOPS: u64 = 1 << 36;

/// A step over this many elements takes far longer than waiting for the next one does.
const WORTH_WAITING: usize = 1 << 18;

pub(super) struct LookAhead {
    pub is_on: bool,
    /// The window of the task that was admitted last, until the actor has considered waiting for it.
    newest: Option<Window>,
    device: Device,
    capabilities: Capabilities,
    /// The owners that may have a window that is held.
    holding: BTreeSet<OwnerId>,
}

/// The instruction that does the work of several tasks.
pub(super) struct Chain {
    pub instruction: Instruction,
    pub members: Vec<TaskId>,
}

impl LookAhead {
    pub(super) fn new(device: Device, capabilities: Capabilities) -> Self {
        Self { is_on: true, newest: None, device, capabilities, holding: BTreeSet::new() }
    }

    /// Puts a task in the queue, and in a window if it can be in one.
    #[inline(always)]
    pub(super) fn admit<B: Clone>(&mut self, queue: &mut RunQueue, slots: &mut Slots<B>, task: Task) {
        let window = self.window_for(queue, slots, &task);
        if !self.holding.is_empty() {
            self.close_for(queue, slots, &task, window);
        }
        self.newest = window;
        let is_held = window.is_some() && self.capabilities.compiles_kernels;
        if is_held {
            self.holding.insert(task.origin.caller.owner);
        }
        let id = queue.push(task, if is_held { State::Held } else { State::Ready });
        if let Some(window) = window {
            queue[id].window = Some(window);
        }
        let Task { message, origin, .. } = queue[id].task();
        slots.admit(id, Some(origin.site), message.inputs(), message.outputs());
    }

    /// Whether the queue holds just one window, which is worth waiting for. It says so once for each new member.
    #[inline(always)]
    pub(super) fn expects_more(&mut self, queue: &RunQueue) -> bool {
        self.newest.take_if(|window| window.elements >= WORTH_WAITING).is_some_and(|window| {
            !self.capabilities.compiles_kernels && window.len == queue.queued() && window.len < MAX_CHAIN_STEPS
        })
    }

    #[inline(always)]
    fn window_for<B: Clone>(&self, queue: &mut RunQueue, slots: &Slots<B>, task: &Task) -> Option<Window> {
        let instruction = task.message.instruction().filter(|_| self.is_on && self.capabilities.runs_chains)?;
        let role = Role::of(instruction, |slot| slots.dtype(slot))?;
        let holds = self.capabilities.compiles_kernels;
        let previous = queue.newest_of(task.origin.caller.owner).map(|id| &queue[id]);
        let open = previous.filter(|entry| !holds || entry.state() == State::Held).and_then(|entry| entry.window);
        // The window's first task could not wait for an input that somebody else has queued since.
        let reads_newer = |window: Window| {
            let is_member =
                |id: TaskId| queue.get(id).and_then(|entry| entry.window).is_some_and(|own| own.first == window.first);
            instruction
                .inputs
                .iter()
                .map(|input| slots.producer(input.slot))
                .any(|id| id.seq > window.first && !is_member(id))
        };
        match open {
            Some(window)
                if role.extends(window.elements) && window.len < MAX_CHAIN_STEPS && !(holds && reads_newer(window)) =>
            {
                Some(Window { len: window.len + 1, ..window })
            }
            _ if holds && instruction.op.cost(&slots.operands(instruction)).flops > MAX_HELD_FLOPS => None,
            _ => role.opens().map(|elements| Window { first: task.seq, len: 1, elements }),
        }
    }

    /// Closes the windows that a new task ends, which is about to be in `window`.
    fn close_for<B: Clone>(&mut self, queue: &mut RunQueue, slots: &Slots<B>, task: &Task, window: Option<Window>) {
        if matches!(task.message, Message::Barrier(BarrierScope::All, _)) {
            return self.close_all(queue, slots);
        }
        let owner = task.origin.caller.owner;
        if window.is_none_or(|window| window.first == task.seq) {
            self.close(queue, slots, owner);
        }
        for producer in task.message.inputs().iter().filter_map(|input| slots.pending_producer(input.slot)) {
            if queue[producer].state() == State::Held && queue[producer].owner() != owner {
                self.close(queue, slots, queue[producer].owner());
            }
        }
    }

    /// Lets the owner's held tasks run, if it has any.
    pub(super) fn close<B: Clone>(&mut self, queue: &mut RunQueue, slots: &Slots<B>, owner: OwnerId) {
        if !self.holding.remove(&owner) {
            return;
        }
        let newest_first = std::iter::successors(queue.newest_of(owner), |&id| queue.previous(id, List::Owner));
        let members: Vec<TaskId> = newest_first.take_while(|&id| queue[id].state() == State::Held).collect();
        for &id in &members {
            queue[id].keeps_result = is_wanted_outside(queue, slots, &members, id);
            queue.wake(id);
        }
    }

    pub(super) fn close_all<B: Clone>(&mut self, queue: &mut RunQueue, slots: &Slots<B>) {
        while let Some(&owner) = self.holding.first() {
            self.close(queue, slots, owner);
        }
    }

    /// Whether a task's instruction may be skipped, or stopped, if nobody can read its results.
    pub(super) fn may_skip(&self, entry: &Entry, instruction: &Instruction, origin: &Origin) -> bool {
        let is_timely = !self.capabilities.compiles_kernels || entry.state() == State::Held;
        self.is_on && is_timely && instruction.op.is_pure() && !faults::aims_at(self.device, origin.site.operation)
    }
}

fn instruction(queue: &RunQueue, id: TaskId) -> &Instruction {
    queue[id].task().message.instruction().expect("a window holds only instructions")
}

fn is_same_window(queue: &RunQueue, a: TaskId, b: TaskId) -> bool {
    queue[a].window.zip(queue[b].window).is_some_and(|(a, b)| a.first == b.first)
}

/// A task, and those that follow it in its window and have not begun.
fn rest_of_window(queue: &RunQueue, first: TaskId) -> impl Iterator<Item = TaskId> {
    let is_member = move |&id: &TaskId| is_same_window(queue, first, id) && queue[id].state() != State::Running;
    std::iter::successors(Some(first), move |&id| queue.following(id, List::Owner).filter(is_member))
}

/// Whether a handle, or a task that is not one of `members`, refers to a member's result.
fn is_wanted_outside<B: Clone>(queue: &RunQueue, slots: &Slots<B>, members: &[TaskId], id: TaskId) -> bool {
    let slot = instruction(queue, id).outputs[0].slot;
    let inputs = members.iter().flat_map(|&member| &instruction(queue, member).inputs);
    slots.refs(slot) > 1 + inputs.filter(|input| input.slot == slot).count()
}

/// The earlier tasks that must finish before a task of a closed window runs, so that its chain is always the same: the
/// one before it in the window, and those that make the inputs of the rest.
pub(super) fn prerequisites<B: Clone>(queue: &RunQueue, slots: &Slots<B>, id: TaskId) -> Vec<TaskId> {
    let previous = queue.previous(id, List::Owner).filter(|&previous| is_same_window(queue, previous, id));
    let inputs = rest_of_window(queue, id).flat_map(|member| &instruction(queue, member).inputs);
    let producers = inputs.filter_map(|input| slots.pending_producer(input.slot));
    producers.filter(|&producer| producer < id).chain(previous).collect()
}

/// The chain that starts with a task that is about to run, if there is one.
///
/// It ends before a task that is going to fail, and there is none if memory is short. Running those alone puts each
/// failure down to the operation that has it.
pub(super) fn chain_from<B: Clone>(queue: &RunQueue, slots: &Slots<B>, first: TaskId) -> Option<Chain> {
    let mut members: Vec<TaskId> = Vec::new();
    let mut inputs: Vec<Slot> = Vec::new();
    for id in rest_of_window(queue, first) {
        let is_inside = |slot: &Slot| slots.pending_producer(*slot).is_some_and(|producer| members.contains(&producer));
        let outside = instruction(queue, id).inputs.iter().map(|input| input.slot).filter(|slot| !is_inside(slot));
        if matches!(queue[id].fault, Some(Err(_))) || outside.clone().any(|slot| slots.buffer(slot).is_none()) {
            break;
        }
        inputs.extend(outside);
        members.push(id);
    }
    if members.len() < 2 {
        return None;
    }
    let wanted = members.iter().filter(|&&id| queue[id].keeps_result || is_wanted_outside(queue, slots, &members, id));
    let instruction = fuse(&Program {
        inputs: inputs.into_iter().map(|slot| Target { slot, meta: slots.meta(slot).clone() }).collect(),
        steps: members.iter().map(|&id| instruction(queue, id).clone()).collect(),
        results: wanted.map(|&id| instruction(queue, id).outputs[0].slot).collect(),
    })?;
    let last = slots.pending_producer(instruction.outputs[0].slot);
    members.retain(|&id| Some(id) <= last);
    let bytes = instruction.outputs.iter().fold(0usize, |bytes, output| bytes.saturating_add(output.meta.bytes));
    slots.has_room(bytes).then_some(Chain { instruction, members })
}
