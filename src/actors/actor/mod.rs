//! The thread that owns a device. It takes the next task from its run queue, has its executor run it, and tells its
//! tracer, until the device is lost. It never blocks on anything but its own mailbox and its own engine.

// From the bottom up, as in the folder above.
mod completion;
mod in_flight;
mod time_slices;
mod turns;

mod run_queue;

mod slots;

mod append;
mod look_ahead;

mod call;

mod executor;

mod dependencies;
mod tracer;

mod inbox;

mod meter;

mod state;

mod exchange;
mod idle;
mod operation;

use std::time::Instant;

use self::executor::Executor;
use self::inbox::Inbox;
use self::meter::Meter;
use self::run_queue::TaskId;
use self::state::Actor;
use self::tracer::Tracer;
use super::gauges::Current;
use super::handle::{ActorHandle, COSTLY};
use super::message::{Message, Task};
use super::primitives::ignore_panic;
use super::priority::Priority;
use crate::devices::{Engine, faults};
use crate::ops::{Instruction, Op};

/// An actor that runs out of work collects a GPU's timings once they are this old.
const UNTIMED_NANOSECONDS: u64 = 5_000_000;

/// Returns when the device is lost, having failed all that was queued and freed all that it held.
pub(super) fn serve<E: Engine>(handle: &'static ActorHandle, engine: &E) {
    let inbox = Inbox::new(handle, E::CAPABILITIES);
    let executor = Executor::new(handle, engine);
    let mut actor = Actor {
        handle,
        inbox,
        executor,
        tracer: Tracer::new(handle),
        meter: Meter::new(handle),
        current: None,
        is_in_short_turn: false,
        run_task,
    };
    actor.lose_on_panic(|actor| {
        let mut priority = Priority::Low;
        while let Some(task) = next_task(actor, &mut priority) {
            run_task(actor, task);
        }
    });
    actor.tracer.hand_over();
    handle.fail_queued(actor.inbox.queue.into_tasks());
    drop(actor.executor);
    ignore_panic(|| engine.trim(0));
}

/// Waits until there is a task to run. Gives `None` once the device is lost. `priority` is the top one at the
/// last choice.
#[inline(always)]
fn next_task<E: Engine>(actor: &mut Actor<E>, priority: &mut Priority) -> Option<TaskId> {
    let mailbox = &actor.handle.mailbox;
    while actor.handle.life.loss().is_none() {
        match actor.inbox.top() {
            None => rest(actor),
            Some(top) if top < *priority => {
                mailbox.linger_above(top as usize);
                actor.collect_mail();
            }
            Some(top) if actor.inbox.is_interrupted(top) => actor.collect_mail(),
            Some(_) => {}
        }
        while actor.inbox.expects_more() {
            mailbox.linger();
            actor.collect_mail();
        }
        actor.stop_if_exiting();
        if let Some(top) = actor.inbox.top().filter(|_| actor.handle.life.loss().is_none()) {
            *priority = top;
            return actor.inbox.queue.start_next(None);
        }
    }
    None
}

/// Waits for mail, with nothing that can run.
fn rest<E: Engine>(actor: &mut Actor<E>) {
    actor.publish(None);
    // While the hardware has enough to do, the device is still its owner's.
    if !actor.inbox.in_flight.is_full() {
        actor.meter.pause();
    }
    let has_mail = actor.handle.mailbox.wait_at_most(Some(idle::QUIET), || {
        actor.inbox.settle(&actor.executor.slots);
        actor.meter.sweep(&actor.inbox);
        actor.tracer.hand_over();
        if actor.tracer.has_untimed_since(UNTIMED_NANOSECONDS) {
            actor.tracer.collect(&mut actor.executor, None);
        }
        actor.inbox.queue.shrink(idle::QUIET);
        actor.executor.keep_cache_within_budget();
        actor.executor.engine.set_busy(false);
    });
    if !has_mail {
        actor.tracer.collect(&mut actor.executor, None);
        idle::trim_unless_mail_comes(actor);
        actor.handle.mailbox.wait(|| ());
    }
    actor.collect_mail();
    actor.executor.engine.set_busy(true);
}

/// Runs a task, or sets it aside.
#[inline(always)]
fn run_task<E: Engine>(actor: &mut Actor<E>, id: TaskId) {
    if dependencies::set_aside(actor.handle, &mut actor.inbox.queue, &mut actor.executor, id) {
        return;
    }
    actor.executor.slots.may_use_reserve = actor.inbox.queue[id].urgency() == Priority::High;
    let task = actor.inbox.queue[id].task();
    if actor.meter.attend(&task.origin, task.priority, &mut actor.executor.slots) && task.origin.caller.owner.is_job() {
        actor.meter.sweep(&actor.inbox);
    }
    actor.publish(worth_showing(actor, id));
    if actor.inbox.queue[id].window.is_some() && operation::run_chain(actor, id) {
        return;
    }
    let mut task = actor.inbox.queue[id].take();
    let record = actor.tracer.begin(&mut actor.executor, &task, &[]);
    match &mut task.message {
        Message::Run(instruction, validation) => {
            if let Op::Append(append) = &instruction.op {
                append::recover(&mut actor.executor.slots, append, &mut instruction.inputs[0]);
            }
            operation::run_instruction(actor, &[id], instruction, validation.take(), &task.origin, record);
        }
        _ => exchange::run(actor, id, task, record),
    }
    actor.inbox.queue.finish(id);
}

/// How the gauges show a task that is about to run, unless it is too quick to be worth reading the clock for.
#[inline(always)]
fn worth_showing<E: Engine>(actor: &Actor<E>, id: TaskId) -> Option<Current> {
    let Task { message, origin, .. } = actor.inbox.queue[id].task();
    let is_costly = |bytes: usize| bytes >= COSTLY || faults::any();
    let shows = match message {
        Message::Run(Instruction { op, outputs, .. }, _) => !op.is_elementwise() || is_costly(outputs[0].meta.bytes),
        Message::Read(input, _) | Message::ReadItem(input, _) => is_costly(actor.executor.slots.bytes(input.slot)),
        Message::Send(_) | Message::Receive(_) => true,
        Message::Barrier(..) | Message::Timestamp(..) | Message::Census(_) => false,
    };
    shows.then(|| Current { site: origin.site, owner: origin.caller.owner, began: Instant::now() })
}
