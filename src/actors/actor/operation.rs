//! An instruction from its start to its end, by itself or as a chain.
//!
//! A long one calls back between its pieces. The actor then runs whatever is more urgent, inside that call, and tells it
//! whether it is still wanted. If jobs take turns, the short tasks of other jobs of its priority run there too.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use super::call::Call;
use super::look_ahead::{self, Chain};
use super::run_queue::TaskId;
use super::state::Actor;
use super::time_slices::TIME_SLICE;
use super::tracer::{self, Record};
use crate::actors::control::Control;
use crate::actors::line::Line;
use crate::actors::message::{Message, Origin, Task, Validation};
use crate::actors::primitives::catch_engine_panic;
use crate::actors::priority::Priority;
use crate::actors::trace::nanoseconds;
use crate::devices::interrupt::{self, Interrupter};
use crate::devices::{Engine, ScratchBudget};
use crate::error::{Site, error};
use crate::ops::Instruction;
use crate::{Error, Result};

/// An operation with no more arithmetic and traffic than this takes a CPU a millisecond or two.
const SHORT_WORK: u64 = 1 << 27;

/// Runs an instruction that does the work of these tasks.
#[inline(always)]
pub(super) fn run_instruction<E: Engine>(
    actor: &mut Actor<E>,
    tasks: &[TaskId],
    instruction: &Instruction,
    validation: Option<Box<Validation>>,
    origin: &Origin,
    record: Option<Box<Record>>,
) {
    let mut call = actor.executor.new_call();
    actor.meter.operations += tasks.len() as u64;
    let mut outcome = actor.executor.inherited(&instruction.inputs);
    let mut operation =
        Operation { actor, tasks, instruction, origin, record, launched: 0, is_stopped: false, turn_began: None };
    if outcome.is_ok()
        && let Err(error) = operation.attempt(&mut call, validation.as_deref())
    {
        outcome = Err(operation.failure(error, validation));
    }
    let Operation { record, is_stopped, .. } = operation;
    let slots = &actor.executor.slots;
    if let Some(job) = &slots.job {
        job.note_temporary(call.extra.peak_bytes.saturating_sub(slots.live_bytes));
    }
    if let Some(record) = record {
        actor.tracer.end(&mut actor.executor, record, &instruction.outputs, &outcome, &call.extra);
    }
    actor.executor.retire(call, instruction, &outcome);
    for &id in tasks {
        actor.inbox.count(id, is_stopped);
    }
}

/// Runs a task together with those that it forms a chain with. Returns false, having run nothing, if there are none.
pub(super) fn run_chain<E: Engine>(actor: &mut Actor<E>, first: TaskId) -> bool {
    let start = Instant::now();
    let Chain { instruction, members } = loop {
        let Some(chain) = look_ahead::chain_from(&actor.inbox.queue, &actor.executor.slots, first) else {
            return false;
        };
        // A member that an injected fault makes fail is left out of the next attempt.
        let passes = |&id: &TaskId| actor.meet_faults(id, actor.inbox.queue[id].task().origin.site.operation).is_ok();
        if chain.members.iter().all(passes) {
            break chain;
        }
    };
    let joined = actor.inbox.take_members(&mut actor.executor.slots, &instruction, &members);
    let named = tracer::lead(&instruction, &joined);
    let lead = Task { message: Message::Run(instruction, None), origin: named.origin.clone(), ..*named };
    let mut record = actor.tracer.begin(&mut actor.executor, &lead, &joined);
    record.iter_mut().for_each(|record| record.backdate(nanoseconds(start)));
    drop(joined);
    let instruction = lead.message.instruction().expect("it was just made one");
    run_instruction(actor, &members, instruction, None, &lead.origin, record);
    members.into_iter().for_each(|id| actor.inbox.queue.finish(id));
    true
}

/// What a hardware's profiler calls an operation.
fn describe(site: &Site) -> String {
    let backward = if site.backward { " backward" } else { "" };
    let layer = site.module.layer().map_or(String::new(), |layer| format!(" in {layer}"));
    format!("{}{backward}{layer} at {}", site.operation, Line(site))
}

/// An instruction that is under way.
struct Operation<'a, 'e, E: Engine> {
    actor: &'a mut Actor<'e, E>,
    /// Its task, or a chain's members.
    tasks: &'a [TaskId],
    instruction: &'a Instruction,
    origin: &'a Origin,
    record: Option<Box<Record>>,
    /// How much of its work has been counted against the in-flight limit.
    launched: u64,
    is_stopped: bool,
    /// When it first gave way, or last went on after other jobs' turns.
    turn_began: Option<Instant>,
}

impl<E: Engine> Operation<'_, '_, E> {
    #[inline(always)]
    fn attempt(&mut self, call: &mut Call<E::Buffer>, validation: Option<&Validation>) -> Result<()> {
        self.actor.meet_faults(self.tasks[0], self.origin.site.operation)?;
        if let Some(validation) = validation {
            let outcome = validation.outcome.as_ref().and_then(|outcome| outcome.take());
            outcome.unwrap_or_else(|| Err(error!(Engine, "the device did not say whether the values are valid")))?;
        }
        if self.is_limited() {
            self.actor.inbox.in_flight.begin();
        }
        let mut outcome = self.execute(call);
        if let Err(error) = &outcome
            && !call.has_taken_over_input
        {
            outcome = self.actor.make_room(error.clone()).and_then(|()| self.execute(call));
        }
        if self.is_limited() && !self.is_stopped {
            let cost = self.instruction.op.cost(&self.actor.executor.slots.operands(self.instruction));
            self.launched(cost.total().saturating_sub(self.launched));
        }
        outcome
    }

    #[inline]
    fn execute(&mut self, call: &mut Call<E::Buffer>) -> Result<()> {
        let instruction = self.instruction;
        let engine = self.actor.executor.engine;
        call.has_taken_over_input = false;
        catch_engine_panic(|| self.actor.executor.prepare(call, instruction))?;
        let closure = instruction.op.closure_address();
        if let Some(address) = closure {
            self.actor.executor.closures.push((address, self.tasks[0]));
        }
        let site = &self.origin.site;
        let annotation = engine.annotate(|| describe(site));
        let mut outcome = catch_engine_panic(|| interrupt::scope(self, || call.launch(engine, instruction)));
        drop(annotation);
        if closure.is_some() {
            self.actor.executor.closures.pop();
        }
        if self.is_stopped {
            outcome = Err(interrupt::stopped());
        }
        call.store(&mut self.actor.executor.slots, instruction, outcome.is_ok());
        outcome
    }

    /// The error that the outputs get.
    #[cold]
    fn failure(&self, error: Error, validation: Option<Box<Validation>>) -> Error {
        let life = &self.actor.handle.life;
        let error = match validation {
            _ if self.is_stopped && life.loss().is_none() => return error,
            _ if self.is_stopped => life.loss_error(),
            Some(validation) => error.repeat(Some(validation.backtrace)),
            None => error,
        };
        self.actor.executor.attribute(error, self.origin, &self.instruction.inputs)
    }

    fn urgency(&self) -> Priority {
        self.tasks.iter().map(|&id| self.actor.inbox.queue[id].urgency()).max().unwrap_or_default()
    }

    /// Whether its work counts against the in-flight limit.
    #[inline(always)]
    fn is_limited(&self) -> bool {
        E::CAPABILITIES.is_asynchronous && self.actor.inbox.in_flight.is_on && self.urgency() < Priority::High
    }

    fn is_unwanted(&self) -> bool {
        let Actor { handle, inbox, executor, .. } = &*self.actor;
        handle.life.loss().is_some() || inbox.may_stop(&executor.slots, self.tasks, self.instruction, self.origin)
    }

    /// Whether it has kept the device for a time slice, while jobs take turns.
    fn is_turn_over(&mut self) -> bool {
        let takes_turns = self.actor.inbox.queue.takes_turns && !self.actor.is_in_short_turn;
        takes_turns && self.turn_began.get_or_insert_with(Instant::now).elapsed() >= TIME_SLICE
    }

    /// A short task of another job of its priority. A long one would keep this operation from going on until it had ended.
    fn start_short_task(&mut self) -> Option<TaskId> {
        let Actor { inbox, executor, .. } = &mut *self.actor;
        let work = |instruction: &Instruction| instruction.op.cost(&executor.slots.operands(instruction)).total();
        inbox.queue.start_short(self.tasks[0], |task| task.message.instruction().map_or(0, work) <= SHORT_WORK)
    }

    /// Runs tasks until none is more urgent, or it is this operation's turn again, and the hardware has room for it.
    fn serve_urgent_work(&mut self) {
        let mailbox = &self.actor.handle.mailbox;
        let current = self.actor.current;
        let mut is_suspended = false;
        let others_turn = self.is_turn_over().then(Instant::now);
        self.actor.is_in_short_turn |= others_turn.is_some();
        loop {
            if self.actor.inbox.is_interrupted(self.urgency()) {
                self.actor.collect_mail();
            }
            self.actor.stop_if_exiting();
            self.is_stopped = self.is_unwanted();
            if self.is_stopped {
                break;
            }
            let urgency = self.urgency();
            let top = self.actor.inbox.top();
            let mut next = top.and_then(|_| self.actor.inbox.queue.start_next(Some(urgency)));
            if next.is_none() && top == Some(urgency) && others_turn.is_some_and(|began| began.elapsed() < TIME_SLICE) {
                next = self.start_short_task();
            }
            if let Some(task) = next {
                if !std::mem::replace(&mut is_suspended, true) {
                    self.record.iter().for_each(|record| self.actor.tracer.suspend(&mut self.actor.executor, record));
                }
                (self.actor.run_task)(self.actor, task);
                if self.actor.inbox.top() <= Some(urgency) {
                    mailbox.linger_above(urgency as usize);
                    // This also tells the mailbox that the urgent lanes have room again.
                    self.actor.collect_mail();
                }
            } else if self.is_limited() && self.actor.inbox.in_flight.is_full() {
                mailbox.wait(|| self.actor.executor.engine.set_busy(false));
                self.actor.collect_mail();
            } else {
                break;
            }
        }
        if others_turn.is_some() {
            self.actor.is_in_short_turn = false;
            self.turn_began = Some(Instant::now());
        }
        self.actor.executor.slots.may_use_reserve = self.urgency() == Priority::High;
        let priority = self.actor.inbox.queue[self.tasks[0]].priority();
        self.actor.meter.attend(self.origin, priority, &mut self.actor.executor.slots);
        self.actor.publish(current);
        if is_suspended {
            interrupt::end_interruption();
            self.record.iter_mut().for_each(|record| self.actor.tracer.resume(&self.actor.executor, record));
        }
    }
}

impl<E: Engine> Interrupter for Operation<'_, '_, E> {
    fn give_way(&mut self) -> bool {
        let urgency = self.urgency();
        let inbox = &self.actor.inbox;
        let has_news = inbox.is_interrupted(urgency) || inbox.queue.top() > Some(urgency) || inbox.in_flight.is_full();
        if !self.is_stopped && (has_news || self.is_unwanted() || self.is_turn_over()) {
            // A panic of ours must not pass for one of the kernel's.
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.serve_urgent_work())) {
                self.actor.lose_on_panic(|_| std::panic::resume_unwind(panic));
                self.is_stopped = true;
            }
        }
        !self.is_stopped
    }

    fn scratch_budget(&self) -> Option<ScratchBudget> {
        self.actor.executor.scratch_budget()
    }

    fn launch_limit(&self) -> u64 {
        if self.is_limited() { self.actor.inbox.in_flight.batch_work() } else { u64::MAX }
    }

    fn launched(&mut self, work: u64) {
        self.launched = self.launched.saturating_add(work);
        if self.is_limited() && self.actor.inbox.in_flight.launched(work) {
            let mailbox = &self.actor.handle.mailbox;
            self.actor.executor.fence(|_| mailbox.notify(Control::FenceDone));
        }
    }
}
