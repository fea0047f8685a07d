//! What a task must wait for. Whatever that is becomes as urgent as the task, across devices too.
//!
//! A task only ever waits for something that was queued before it or is running, so no cycle of waits can form.

use std::sync::Arc;
use std::task::{Wake, Waker};

use super::executor::Executor;
use super::look_ahead;
use super::run_queue::{List, RunQueue, TaskId};
use crate::actors::control::Control;
use crate::actors::handle::ActorHandle;
use crate::actors::mailbox::SeqNo;
use crate::actors::message::{BarrierScope, Message};
use crate::devices::Engine;

/// Sets a task that has been chosen aside if it cannot run yet, and returns whether it has.
#[inline(always)]
pub(super) fn set_aside<E: Engine>(
    handle: &'static ActorHandle,
    queue: &mut RunQueue,
    executor: &mut Executor<E>,
    id: TaskId,
) -> bool {
    let inputs = queue[id].task().message.inputs();
    let is_missing_input = inputs.iter().any(|input| executor.slots.pending_producer(input.slot).is_some());
    let is_fixed = E::CAPABILITIES.compiles_kernels && queue[id].window.is_some();
    if is_missing_input || is_fixed {
        let mut awaited: Vec<TaskId> =
            inputs.iter().filter_map(|input| executor.slots.pending_producer(input.slot)).collect();
        if is_fixed {
            awaited.extend(look_ahead::prerequisites(queue, &executor.slots, id));
        }
        let urgency = queue[id].urgency();
        awaited.iter().for_each(|&other| queue.inherit_priority(other, urgency));
        if let Some(&newest) = awaited.iter().max() {
            queue.wait(id, Some(newest));
            return true;
        }
    }
    !matches!(queue[id].task().message, Message::Run(_, None)) && awaits_more(handle, queue, executor, id)
}

/// The same, for what a task needs besides its inputs.
fn awaits_more<E: Engine>(
    handle: &'static ActorHandle,
    queue: &mut RunQueue,
    executor: &mut Executor<E>,
    id: TaskId,
) -> bool {
    let urgency = queue[id].urgency();
    let task = queue[id].task_mut();
    let waker = || Waker::from(Arc::new(Arrival(handle, id.seq)));
    let is_ready = match &mut task.message {
        Message::Barrier(scope @ (BarrierScope::All | BarrierScope::Own), _) => {
            let list = if *scope == BarrierScope::All { List::All } else { List::Owner };
            return queue.previous(id, list).inspect(|&earlier| queue.wait(id, Some(earlier))).is_some();
        }
        Message::Receive(import) => {
            let is_ready = import.data.is_ready(&waker());
            if !is_ready && urgency > task.priority {
                import.data.inherit_priority(urgency);
            }
            is_ready
        }
        Message::Run(instruction, Some(validation)) => {
            // A user's closure may hold a lock while it gives way, so it never runs inside itself.
            let closure = instruction.op.closure_address();
            if let Some(&(_, interrupted)) = executor.closures.iter().find(|(address, _)| Some(*address) == closure) {
                queue.inherit_priority(interrupted, urgency);
                queue.wait(id, Some(interrupted));
                return true;
            }
            validation.outcome.get_or_insert_with(|| executor.validate(instruction)).is_ready(&waker())
        }
        _ => true,
    };
    if !is_ready {
        queue.wait(id, None);
    }
    !is_ready
}

/// Tells an actor that what it set a task aside for has come.
struct Arrival(&'static ActorHandle, SeqNo);

impl Wake for Arrival {
    fn wake(self: Arc<Self>) {
        self.0.mailbox.notify(Control::Arrived(self.1));
    }
}
