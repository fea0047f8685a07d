//! What an actor tells `tracing` about each task: one `trace` event, once the hardware has finished it.
//!
//! It only observes: a traced task runs as any other does. docs/profiling.md lists the event's fields.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use super::call::ExtraWork;
use super::executor::Executor;
use crate::actors::handle::ActorHandle;
use crate::actors::mailbox::SeqNo;
use crate::actors::message::{Destination, Message, Task};
use crate::actors::primitives::catch_engine_panic;
use crate::actors::priority::Priority;
use crate::actors::trace::{Line, TARGET, TraceContext, is_ours, now};
use crate::devices::{self, Clock, Engine, Timing};
use crate::error::Site;
use crate::ops::cost::Cost;
use crate::ops::{Dims, Instruction, Op, Spec, Target};
use crate::{Device, Error, Result};

/// An optimizer step has hundreds of operands, of which this many are shown.
const SHAPES: usize = 8;

/// What is known of a task that has begun.
#[derive(Clone)]
pub(super) struct Record {
    context: Arc<TraceContext>,
    kind: &'static str,
    site: Site,
    device: Device,
    seq: SeqNo,
    id: u64,
    caller: u64,
    priority: Priority,
    kernel: Option<String>,
    members: Vec<String>,
    shapes: SmallVec<[Dims; 3]>,
    output: Option<Spec>,
    more_outputs: usize,
    /// The send that a receive belongs to.
    source: Option<(Device, u64)>,
    through_host: bool,
    queue: usize,
    queued: u64,
    began: u64,
    live: usize,
    usage: Usage,
    /// More of the operation follows, after urgent work.
    is_interrupted: bool,
    /// For each other span that a chain's members were queued in, a record that takes no time.
    companions: Vec<Record>,
    /// In such a record, the id of the one that has the time.
    joined_to: Option<u64>,
}

/// What a task counts for. Only one of its records has it.
#[derive(Clone, Default)]
struct Usage {
    cost: Cost,
    made: usize,
    temporary: usize,
    copied: usize,
    /// The bytes that have been freed since the last operation, by the id of the task that made them.
    freed: Vec<[u64; 2]>,
}

pub(super) struct Tracer {
    pub handle: &'static ActorHandle,
}

/// The member whose name and line a chain goes by: its head, or else the last of those in the span that has most.
pub(super) fn lead<'a>(chain: &Instruction, members: &'a [Task]) -> &'a Task {
    if matches!(&chain.op, Op::Chain(program) if program.has_head()) {
        return &members[0];
    }
    let span_size = |task: &&Task| members.iter().filter(|other| is_beside(task, other)).count();
    members.iter().max_by_key(span_size).expect("a chain has members")
}

/// Whether two tasks were queued in the same span.
fn is_beside(a: &Task, b: &Task) -> bool {
    let span = |task: &Task| task.origin.trace.as_ref().map(|context| context.parent.clone());
    span(a) == span(b)
}

/// The names of those of a chain's members that were queued in the same span as `task`.
fn names_beside(task: &Task, members: &[Task]) -> Vec<String> {
    let beside = members.iter().filter(|member| is_beside(task, member));
    beside.filter_map(|member| Some(member.message.instruction()?.op.name())).collect()
}

impl Tracer {
    /// Starts the record of a task that is about to run, if it is traced. A chain's members are in `joined`.
    #[inline(always)]
    pub(super) fn begin<E: Engine>(&self, executor: &Executor<E>, task: &Task, joined: &[Task]) -> Option<Box<Record>> {
        let context = task.origin.trace.as_ref()?;
        Some(self.describe(executor, context.clone(), task, joined))
    }

    #[inline(never)]
    fn describe<E: Engine>(
        &self,
        executor: &Executor<E>,
        context: Arc<TraceContext>,
        task: &Task,
        joined: &[Task],
    ) -> Box<Record> {
        let slots = &executor.slots;
        let inputs = task.message.inputs();
        let outputs = task.message.outputs();
        let output =
            outputs.first().map(|output| output.meta.spec).or(inputs.first().map(|input| slots.input(input).spec()));
        let mut record = Box::new(Record {
            queued: context.queued_at,
            context,
            kind: "operation",
            site: task.origin.site,
            device: self.handle.device(),
            seq: task.seq,
            id: self.handle.life.id_of(task.seq),
            caller: task.origin.caller.owner.number(),
            priority: task.priority,
            kernel: None,
            members: Vec::new(),
            shapes: inputs.iter().take(SHAPES).map(|input| slots.layout(input).shape).collect(),
            output,
            more_outputs: outputs.len().saturating_sub(1),
            source: None,
            through_host: false,
            queue: self.handle.queued(),
            began: 0,
            live: slots.live_bytes,
            usage: Usage::default(),
            is_interrupted: false,
            companions: Vec::new(),
            joined_to: None,
        });
        record.usage.cost.bytes = output.map_or(0, |spec| spec.bytes() as u64);
        match &task.message {
            Message::Run(instruction, _) => {
                record.kernel = Some(instruction.op.name());
                record.members = names_beside(task, joined);
                record.companions = self.companions(&record, task, joined);
                record.usage.cost = instruction.op.cost(&slots.operands(instruction));
                drop(catch_engine_panic(|| executor.engine.start_timing()));
            }
            Message::Receive(import) => {
                record.source = import.data.source();
                record.kind = if record.source.is_some() { "receive" } else { "upload" };
            }
            Message::Read(..) | Message::ReadItem(..) => record.kind = "read",
            Message::Send(export) => {
                record.kind = "send";
                record.through_host =
                    matches!(export.to, Destination::Device(to) if devices::crosses_host(record.device, to));
            }
            Message::Barrier(..) | Message::Timestamp(..) => record.kind = "barrier",
        }
        record.began = now();
        record
    }

    /// A record for the last of a chain's members in each span but its lead's.
    fn companions(&self, record: &Record, lead: &Task, joined: &[Task]) -> Vec<Record> {
        let ends_span = |&(position, task): &(usize, &Task)| {
            !joined[position + 1..].iter().chain([lead]).any(|other| is_beside(task, other))
        };
        let companion = |(_, task): (usize, &Task)| {
            let context = task.origin.trace.clone()?;
            let mut members = names_beside(task, joined);
            Some(Record {
                queued: context.queued_at,
                context,
                site: task.origin.site,
                id: self.handle.life.id_of(task.seq),
                kernel: if members.len() == 1 { members.pop() } else { record.kernel.clone() },
                members,
                joined_to: Some(record.id),
                ..record.without_usage()
            })
        };
        joined.iter().enumerate().filter(ends_span).filter_map(companion).collect()
    }

    /// Reports what an operation has done so far, since more urgent work is about to run.
    pub(super) fn suspend<E: Engine>(&self, executor: &mut Executor<E>, record: &Record) {
        let part = Record { is_interrupted: true, ..record.without_usage() };
        let timing = catch_engine_panic(|| executor.engine.stop_timing());
        executor.completions.deliver(timing, move |timing| part.emit(timing.ok(), None));
    }

    pub(super) fn resume<E: Engine>(&self, executor: &Executor<E>, record: &mut Record) {
        drop(catch_engine_panic(|| executor.engine.start_timing()));
        record.began = now();
        record.queued = record.began;
    }

    /// Ends the record of a task that has filled `outputs`, or failed to, and whose inputs are still in their slots.
    pub(super) fn end<E: Engine>(
        &self,
        executor: &mut Executor<E>,
        mut record: Box<Record>,
        outputs: &[Target],
        outcome: &Result<()>,
        extra: &ExtraWork,
    ) {
        let timing = match record.kernel {
            Some(_) => catch_engine_panic(|| executor.engine.stop_timing()),
            None => Ok(Timing::by(Clock::Host).into()),
        };
        let slots = &mut executor.slots;
        let id = |(seq, bytes): (SeqNo, usize)| [self.handle.life.id_of(seq), bytes as u64];
        record.usage.freed = slots.traced_frees.drain(..).map(id).collect();
        record.usage.made = outputs.iter().map(|output| slots.trace(output.slot, record.seq)).sum();
        record.usage.copied = extra.copied_bytes;
        record.live = slots.live_bytes.max(extra.peak_bytes);
        record.usage.temporary = record.live - slots.live_bytes;
        if record.members.is_empty() {
            record.members = extra.steps.iter().map(Op::name).collect();
        }
        let error = outcome.clone().err();
        executor.completions.deliver(timing, move |timing| record.emit(timing.ok(), error.as_ref()));
    }
}

impl Record {
    fn without_usage(&self) -> Self {
        Self { usage: Usage::default(), companions: Vec::new(), ..self.clone() }
    }

    /// Counts time that the task took before its record began.
    pub(super) fn backdate(&mut self, nanoseconds: u64) {
        self.began = self.began.saturating_sub(nanoseconds).max(self.queued);
    }

    /// Without a timing, the task ends now.
    pub(super) fn emit(mut self, timing: Option<Timing>, error: Option<&Error>) {
        let timing = timing.unwrap_or(Timing::by(Clock::Host));
        let compiling = timing.compiling.as_nanos() as u64;
        let ended = timing.running.map_or_else(now, |running| self.began + compiling + running.as_nanos() as u64);
        self.emit_event(timing.clock, compiling, ended, error);
        for mut companion in std::mem::take(&mut self.companions) {
            companion.began = ended;
            companion.live = self.live - self.usage.temporary;
            companion.emit_event(timing.clock, 0, ended, error);
        }
    }

    fn emit_event(&self, clock: Clock, compiling: u64, ended: u64, error: Option<&Error>) {
        let Self { context, site, device, usage, .. } = self;
        let some = |count: usize| Some(count).filter(|&count| count > 0);
        context.within_subscriber(|span| {
            tracing::trace!(
                target: TARGET, parent: span,
                kind = self.kind, %device, operation = site.operation, backward = site.backward,
                kernel = self.kernel.as_deref(), shapes = ?self.shapes,
                dtype = self.output.map(|output| display(output.dtype)),
                output = self.output.map(|first| display(Outputs(first.shape, self.more_outputs))),
                at = %Line(site), internal = is_ours(site), job = context.job.as_deref(), priority = %self.priority,
                thread = &*context.thread, caller = self.caller, id = self.id,
                queued = self.queued, began = self.began, compiling, ended, clock = clock.name(),
                flops = usage.cost.flops, bytes = usage.cost.bytes, queue = self.queue, live = self.live,
                made = some(usage.made), temporary = some(usage.temporary),
                freed = some(usage.freed.len()).map(|_| debug(&usage.freed)), copied = some(usage.copied),
                members = some(self.members.len()).map(|_| self.members.join(", ")),
                source = self.source.map(|(device, _)| display(device)), source_id = self.source.map(|(_, id)| id),
                through_host = self.through_host.then_some(true), interrupted = self.is_interrupted.then_some(true),
                joined_to = self.joined_to, error = error.map(display),
                "ran"
            );
        });
    }
}

/// The first shape, and how many more there are.
struct Outputs(Dims, usize);

impl fmt::Display for Outputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)?;
        if self.1 > 0 { write!(f, " and {} more", self.1) } else { Ok(()) }
    }
}
