//! What an actor reports about each traced task, once the hardware has finished it.
//!
//! It only observes: a traced task runs as any other does. A GPU's timings are collected many at a time, so that nothing
//! waits for each operation. Other records are handed to a recording many at a time too, since actors share its lock.

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;

use super::call::ExtraWork;
use super::executor::Executor;
use crate::actors::handle::ActorHandle;
use crate::actors::holders::Holder;
use crate::actors::mailbox::SeqNo;
use crate::actors::message::{Destination, Message, Task};
use crate::actors::primitives::catch_engine_panic;
use crate::actors::report::{Report, Shapes, TaskExtra, TaskFacts, TaskKind, TaskReport};
use crate::actors::trace::{TraceContext, nanoseconds, now};
use crate::devices::{self, Clock, Deferred, Engine, Timing};
use crate::ops::cost::Cost;
use crate::ops::{Instruction, KernelName, Op, Target};
use crate::{Error, Result};

/// An optimizer step has hundreds of operands, of which this many are shown.
const SHAPES: usize = 8;
/// A GPU's timings are collected before each answer, and when there are this many.
const MAX_UNTIMED: usize = 256;
/// Finished records are handed over before the actor answers or rests, and when there are this many or they are this old.
const MAX_FINISHED: usize = 16;
const FINISHED_NANOSECONDS: u64 = 1_000_000;
/// How many recordings can run at once before they ask for the same census again and again.
const KNOWN_ROUNDS: usize = 16;

/// What is known of a task that has begun.
pub(super) struct Record {
    context: Arc<TraceContext>,
    seq: SeqNo,
    task: TaskReport,
    /// For each other span that a chain's members were queued in, a record that takes no time.
    companions: Vec<Record>,
}

type LateTiming = Box<dyn FnOnce() -> Result<Timing> + Send>;

#[allow(clippy::vec_box, reason = "a record moves from list to list for every operation")]
pub(super) struct Tracer {
    handle: &'static ActorHandle,
    /// The latest rounds of the census that it has answered.
    rounds: VecDeque<u64>,
    /// Operations that the hardware may still be running.
    untimed: Vec<(Box<Record>, LateTiming)>,
    /// Records with the same listeners, which those have yet to hear; and old ones, whose memory new ones take over.
    finished: Vec<Box<Record>>,
    spare: Vec<Box<Record>>,
    /// When the last task ended, if the actor has done nothing since. The next begins then, which spares reading the clock.
    pub last_end: Option<u64>,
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
    match (&a.origin.trace, &b.origin.trace) {
        (Some(a), Some(b)) => a.is_beside(b),
        (a, b) => a.is_none() && b.is_none(),
    }
}

/// The names of those of a chain's members that were queued in the same span as `task`.
fn names_beside(task: &Task, members: &[Task]) -> SmallVec<[KernelName; 4]> {
    let beside = members.iter().filter(|member| is_beside(task, member));
    beside.filter_map(|member| Some(member.message.instruction()?.op.name())).collect()
}

/// `None` for a message that is not reported.
#[inline(always)]
fn kind_of(message: &Message) -> Option<TaskKind> {
    Some(match message {
        Message::Run(..) => TaskKind::Operation,
        Message::Receive(import) if import.data.source().is_some() => TaskKind::Receive,
        Message::Receive(_) => TaskKind::Upload,
        Message::Read(..) | Message::ReadItem(..) => TaskKind::Read,
        Message::Send(_) => TaskKind::Send,
        Message::Barrier(..) => TaskKind::Barrier,
        Message::Timestamp(..) | Message::Census(_) => return None,
    })
}

impl Tracer {
    pub(super) fn new(handle: &'static ActorHandle) -> Self {
        Self {
            handle,
            rounds: VecDeque::new(),
            untimed: Vec::new(),
            finished: Vec::new(),
            spare: Vec::new(),
            last_end: None,
        }
    }

    /// Starts the record of a task that is about to run, if it is traced. A chain's members are in `joined`.
    #[inline(always)]
    pub(super) fn begin<E: Engine>(
        &mut self,
        executor: &mut Executor<E>,
        task: &Task,
        joined: &[Task],
    ) -> Option<Box<Record>> {
        let Some(context) = &task.origin.trace else {
            self.last_end = None;
            if !self.finished.is_empty() {
                self.hand_over();
            }
            return None;
        };
        self.describe(executor, context, task, joined)
    }

    #[inline(never)]
    fn describe<E: Engine>(
        &mut self,
        executor: &mut Executor<E>,
        context: &Arc<TraceContext>,
        task: &Task,
        joined: &[Task],
    ) -> Option<Box<Record>> {
        self.report_tensors(executor, context);
        let last_end = self.last_end.take();
        let slots = &executor.slots;
        let inputs = task.message.inputs();
        let outputs = task.message.outputs();
        let of_output = outputs.first().map(|output| (output.meta.spec.dtype, &output.meta.spec.shape));
        let shown =
            of_output.or_else(|| inputs.first().map(|input| (slots.dtype(input.slot), &slots.layout(input).shape)));
        let instruction = task.message.instruction();
        let moved =
            || Cost { flops: 0, bytes: shown.map_or(0, |(dtype, shape)| (shape.elements() * dtype.size()) as u64) };
        let facts = TaskFacts {
            kind: kind_of(&task.message)?,
            site: task.origin.site,
            device: self.handle.device(),
            id: self.handle.life.id_of(task.seq),
            caller: task.origin.caller.owner.number(),
            priority: task.priority,
            kernel: instruction.map(|instruction| instruction.op.name()),
            dtype: shown.map(|(dtype, _)| dtype),
            more_outputs: outputs.len().saturating_sub(1) as u32,
            queued: task.origin.queued_at,
            began: 0,
            ended: 0,
            clock: Clock::Host,
            cost: instruction.map_or_else(moved, |instruction| instruction.op.cost(&slots.operands(instruction))),
            live: slots.live_bytes,
            made: 0,
        };
        let mut record = self.new_record(context, task.seq, facts);
        let report = &mut record.task;
        shown.iter().for_each(|(_, shape)| report.shapes.push(shape));
        inputs.iter().take(SHAPES).for_each(|input| report.shapes.push(&slots.layout(input).shape));
        if context.log.is_some() {
            report.extra_mut().queue = self.handle.queued();
        }
        match &task.message {
            Message::Run(..) => {
                if !joined.is_empty() {
                    report.extra_mut().members = names_beside(task, joined);
                    record.companions = self.companions(report, task, joined);
                }
                drop(catch_engine_panic(|| executor.engine.start_timing()));
            }
            Message::Receive(import) if facts.kind == TaskKind::Receive => {
                report.extra_mut().source = import.data.source()
            }
            Message::Send(export) if matches!(export.to, Destination::Device(to) if devices::crosses_host(facts.device, to)) =>
            {
                report.extra_mut().through_host = true;
            }
            Message::Read(..) | Message::ReadItem(..) | Message::Barrier(..) => {
                self.hand_over();
                self.collect(executor, Some(context));
            }
            _ => {}
        }
        record.task.facts.began = last_end.filter(|_| !E::CAPABILITIES.is_asynchronous).unwrap_or_else(now);
        Some(record)
    }

    #[inline(always)]
    fn new_record(&mut self, context: &Arc<TraceContext>, seq: SeqNo, facts: TaskFacts) -> Box<Record> {
        let Some(mut record) = self.spare.pop() else {
            let task = TaskReport { facts, shapes: Shapes::default(), freed: Vec::new(), extra: None };
            return Box::new(Record { context: context.clone(), seq, task, companions: Vec::new() });
        };
        if !Arc::ptr_eq(&record.context, context) {
            record.context = context.clone();
        }
        record.seq = seq;
        record.task.facts = facts;
        record.task.shapes.0.clear();
        record.task.freed.clear();
        record.task.extra = None;
        record
    }

    #[inline(always)]
    fn report_tensors<E: Engine>(&mut self, executor: &mut Executor<E>, context: &TraceContext) {
        if context.listeners.iter().any(|listener| !self.rounds.contains(&listener.census_round())) {
            self.take_census(executor, context);
        }
        if !executor.slots.traced_names.is_empty() {
            let id = |(seq, bytes, name): (SeqNo, usize, _)| (self.handle.life.id_of(seq), bytes, name);
            let names = executor.slots.traced_names.drain(..).map(id).collect();
            context.report(Report::Parameters { device: self.handle.device(), names });
        }
    }

    /// Reports the live tensors, so that a trace can name those that were made before its first record.
    #[cold]
    fn take_census<E: Engine>(&mut self, executor: &mut Executor<E>, context: &TraceContext) {
        context.listeners.iter().for_each(|listener| self.rounds.push_front(listener.census_round()));
        self.rounds.truncate(KNOWN_ROUNDS);
        self.last_end = None;
        let slots = &mut executor.slots;
        slots.trace_all();
        let freed = |&(seq, bytes): &(SeqNo, usize)| {
            (seq, Holder { bytes, made: None, job: None, parameter: Default::default() })
        };
        let all = slots.holders().chain(slots.traced_frees.iter().map(freed));
        let tensors = all.map(|(seq, holder)| (self.handle.life.id_of(seq), holder)).collect();
        context.report(Report::Census { device: self.handle.device(), time: now(), tensors });
    }

    /// A record for the last of a chain's members in each span but its lead's.
    fn companions(&self, chain: &TaskReport, lead: &Task, joined: &[Task]) -> Vec<Record> {
        let ends_span = |&(position, task): &(usize, &Task)| {
            !joined[position + 1..].iter().chain([lead]).any(|other| is_beside(task, other))
        };
        let companion = |(_, task): (usize, &Task)| {
            let context = task.origin.trace.clone()?;
            let mut members = names_beside(task, joined);
            let mut report = chain.without_usage();
            report.facts.queued = task.origin.queued_at;
            report.facts.site = task.origin.site;
            report.facts.id = self.handle.life.id_of(task.seq);
            if members.len() == 1 {
                report.facts.kernel = members.pop();
            }
            report.extra =
                Some(Box::new(TaskExtra { members, joined_to: Some(chain.facts.id), ..TaskExtra::default() }));
            Some(Record { context, seq: task.seq, task: report, companions: Vec::new() })
        };
        joined.iter().enumerate().filter(ends_span).filter_map(companion).collect()
    }

    /// Reports what an operation has done so far, since more urgent work is about to run.
    pub(super) fn suspend<E: Engine>(&mut self, executor: &mut Executor<E>, record: &Record) {
        let mut task = record.task.without_usage();
        task.extra_mut().is_interrupted = true;
        let part = Record { context: record.context.clone(), seq: record.seq, task, companions: Vec::new() };
        let timing = catch_engine_panic(|| executor.engine.stop_timing());
        self.emit_when_timed(executor, Box::new(part), timing);
    }

    pub(super) fn resume<E: Engine>(&mut self, executor: &Executor<E>, record: &mut Record) {
        drop(catch_engine_panic(|| executor.engine.start_timing()));
        self.last_end = None;
        record.task.facts.began = now();
        record.task.facts.queued = record.task.facts.began;
    }

    /// Ends the record of a task that has filled `outputs`, or failed to, and whose inputs are still in their slots.
    pub(super) fn end<E: Engine>(
        &mut self,
        executor: &mut Executor<E>,
        mut record: Box<Record>,
        outputs: &[Target],
        outcome: &Result<()>,
        extra: &ExtraWork,
    ) {
        let Record { task, seq, .. } = &mut *record;
        let timing = match task.facts.kernel {
            Some(_) => catch_engine_panic(|| executor.engine.stop_timing()),
            None => Ok(Timing::by(Clock::Host).into()),
        };
        let slots = &mut executor.slots;
        let id = |(seq, bytes): (SeqNo, usize)| [self.handle.life.id_of(seq), bytes as u64];
        task.freed.extend(slots.traced_frees.drain(..).map(id));
        task.facts.made = outputs.iter().map(|output| slots.trace(output.slot, *seq)).sum();
        task.facts.live = slots.live_bytes.max(extra.peak_bytes);
        if extra.copied_bytes > 0 || extra.peak_bytes > 0 || !extra.steps.is_empty() {
            let temporary = task.facts.live - slots.live_bytes;
            let reported = task.extra_mut();
            reported.copied = extra.copied_bytes;
            reported.temporary = temporary;
            if reported.members.is_empty() {
                reported.members.extend(extra.steps.iter().map(Op::name));
            }
        }
        record.note_error(outcome.as_ref().err());
        self.emit_when_timed(executor, record, timing);
    }

    #[inline(always)]
    fn emit_when_timed<E: Engine>(
        &mut self,
        executor: &mut Executor<E>,
        mut record: Box<Record>,
        timing: Result<Deferred<Timing>>,
    ) {
        match timing {
            Ok(Deferred::Now(timing)) if record.context.log.is_none() && record.companions.is_empty() => {
                record.note_timing(timing);
                self.keep(record);
            }
            Ok(Deferred::Now(timing)) => {
                self.hand_over();
                record.emit(Some(timing));
            }
            Ok(Deferred::Later(timing)) => self.untimed.push((record, timing)),
            Err(_) => record.emit(None),
        }
        if self.untimed.len() >= MAX_UNTIMED {
            self.collect(executor, None);
        }
    }

    #[inline(always)]
    fn keep(&mut self, record: Box<Record>) {
        if self.finished.last().is_some_and(|last| !last.context.has_same_listeners(&record.context)) {
            self.hand_over();
        }
        let ended = record.task.facts.ended;
        self.last_end = Some(ended);
        self.finished.push(record);
        if self.finished.len() == MAX_FINISHED || ended >= self.finished[0].task.facts.began + FINISHED_NANOSECONDS {
            self.hand_over();
        }
    }

    /// Gives the finished records to their listeners.
    #[inline(never)]
    pub(super) fn hand_over(&mut self) {
        let Some(first) = self.finished.first() else { return };
        for listener in &first.context.listeners {
            listener.hear_tasks(&mut self.finished.iter().map(|record| (&*record.context, &record.task)));
        }
        self.spare.append(&mut self.finished);
        self.spare.truncate(MAX_FINISHED);
    }

    /// Has the completion thread report what the hardware has been given, once that is done. The work of other streams
    /// goes to the listeners of `context`, or else of the last operation.
    pub(super) fn collect<E: Engine>(&mut self, executor: &mut Executor<E>, context: Option<&Arc<TraceContext>>) {
        let context = context.or(self.untimed.last().map(|(record, _)| &record.context)).cloned();
        let Some(context) = context.filter(|_| E::CAPABILITIES.is_asynchronous) else { return };
        let device = self.handle.device();
        let untimed = std::mem::take(&mut self.untimed);
        let other_streams = catch_engine_panic(|| executor.engine.collect_timings());
        executor.completions.deliver(other_streams, move |other_streams| {
            untimed.into_iter().for_each(|(mut record, timing)| record.emit(catch_engine_panic(timing).ok()));
            other_streams.into_iter().flatten().for_each(|work| context.report(Report::Stream { device, work }));
        });
    }

    /// Whether an operation has gone unreported for this many nanoseconds.
    pub(super) fn has_untimed_since(&self, age: u64) -> bool {
        self.untimed.first().is_some_and(|(record, _)| now() >= record.task.facts.began + age)
    }
}

impl TaskReport {
    /// For another record of the same task. Only one has what the task counts for.
    fn without_usage(&self) -> Self {
        Self { facts: TaskFacts { cost: Cost::default(), ..self.facts }, ..self.clone() }
    }
}

impl Record {
    /// Counts time that the task took before its record began.
    pub(super) fn backdate(&mut self, began: u64) {
        let facts = &mut self.task.facts;
        facts.began = facts.began.min(began).max(facts.queued);
    }

    #[inline]
    pub(super) fn note_error(&mut self, error: Option<&Error>) {
        if let Some(error) = error {
            self.task.extra_mut().error = Some(error.to_string().into());
        }
    }

    #[inline(always)]
    fn note_timing(&mut self, Timing { clock, compiling, began, running }: Timing) {
        let task = &mut self.task;
        task.facts.clock = clock;
        task.facts.ended =
            running.map_or_else(now, |running| task.facts.began + (compiling + running).as_nanos() as u64);
        if !compiling.is_zero() || began.is_some() {
            task.extra_mut().compiling = compiling.as_nanos() as u64;
            task.extra_mut().began_on_device = began.map(nanoseconds);
        }
    }

    /// Without a timing, the task ends now.
    pub(super) fn emit(&mut self, timing: Option<Timing>) {
        self.note_timing(timing.unwrap_or(Timing::by(Clock::Host)));
        let Self { context, task, companions, .. } = self;
        context.report_task(task);
        for mut companion in companions.drain(..) {
            let TaskFacts { ended, live, clock, .. } = task.facts;
            let live = live - task.extra_mut().temporary;
            companion.task.facts = TaskFacts { began: ended, ended, clock, live, ..companion.task.facts };
            companion.task.extra_mut().error.clone_from(&task.extra_mut().error);
            companion.context.report_task(&companion.task);
        }
    }
}
