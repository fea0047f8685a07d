//! What an actor does with each kind of message, and with its failure.

use std::backtrace::Backtrace;
use std::mem::discriminant;
use std::sync::Arc;
use std::task::{Wake, Waker};

use smallvec::SmallVec;

use super::actor::Actor;
use super::look_ahead::LEAST_ELEMENTS;
use super::mailbox::Ticket;
use super::message::{Destination, Export, Import, Message, Notice, Origin, Reach, Run, Task};
use super::reply::{self, Receiver, Sender};
use super::report::Report;
use super::shared::{COSTLY, Shared};
use super::slots::Value;
use super::sync::guarded;
use super::{Memory, Priority, executor, exit, faults};
use crate::devices::{self, Clock, Engine, Eventually, Input, Parcel, Timing};
use crate::error::ensure;
use crate::ops::{Op, Operand, Spec, Target, cost};
use crate::{Error, Result};

/// Why a task cannot run yet.
enum Obstacle {
    Task(Ticket),
    /// A notice will say when it is gone.
    Outside,
}

impl<E: Engine> Actor<E> {
    /// Runs the `Map`s at the front of a lane the short way, for as long as they are small and nothing else calls for
    /// attention. Returns whether there were any.
    #[inline(always)]
    pub(super) fn run_small_maps(&mut self, lane: usize) -> bool {
        let before = self.tally.operations;
        while let Some(Task { message: Message::Map(map), origin, .. }) = self.agenda.uncontested(lane)
            && self.slots.bytes(map.output) < 2 * LEAST_ELEMENTS
            && self.is_plain(origin)
            && !E::FOREIGN
        {
            match guarded(|| executor::map(&mut self.engine, &mut self.slots, map)) {
                Ok(true) => self.agenda.pass(lane),
                Ok(false) => break,
                Err(error) => self.agenda.pop(lane).into_iter().for_each(|task| self.fail_map(&task, error.clone())),
            }
            self.tally.operations += 1;
            if self.shared.mailbox.interrupts(lane, false) {
                break;
            }
        }
        let ran = self.tally.operations > before;
        if ran {
            self.publish(None);
        }
        ran
    }

    /// Whether a `Map` needs nothing that only the general way has.
    #[inline(always)]
    fn is_plain(&self, origin: &Origin) -> bool {
        !(faults::any() || origin.sent.is_some() || (E::FOREIGN && self.pacer.wanted))
    }

    #[cold]
    fn fail_map(&mut self, task: &Task, error: Error) {
        let Message::Map(map) = &task.message else { return };
        let run = map.generalize(*self.slots.spec(map.output));
        let error = self.shared.blame(error, &task.origin, || self.shapes(&run.inputs));
        self.finish(&run.inputs, &run.outputs, Err(error), 0);
    }

    /// Runs a task, or sets it aside.
    pub(super) fn perform(&mut self, mut task: Task) {
        if let Message::Map(map) = &task.message {
            self.publish(Some(&task));
            let ran = if self.is_plain(&task.origin) {
                guarded(|| executor::map(&mut self.engine, &mut self.slots, map))
            } else {
                Ok(false)
            };
            if ran.map_err(|error| self.fail_map(&task, error)) != Ok(false) {
                self.tally.operations += 1;
                return self.agenda.finished(task.ticket);
            }
            task.message = Message::Run(map.generalize(*self.slots.spec(map.output)));
        }
        match self.obstacle(&mut task) {
            Some(Obstacle::Task(ticket)) => self.agenda.set_aside(task, Some(ticket)),
            Some(Obstacle::Outside) => self.agenda.set_aside(task, None),
            None => self.carry_out(task),
        }
    }

    /// What the task waits for, which is made as urgent as the task is.
    fn obstacle(&mut self, task: &mut Task) -> Option<Obstacle> {
        let mut missing = None;
        for input in task.message.inputs().iter().filter(|input| matches!(self.slots.value(input.slot), Value::Absent))
        {
            let producer = self.slots.producer(input.slot);
            self.agenda.hurry(producer, task.urgency);
            missing = missing.max(Some(producer));
        }
        let arrival = Arrival(self.shared, task.ticket);
        let comes_later = match &mut task.message {
            _ if missing.is_some() => return missing.map(Obstacle::Task),
            Message::Barrier(reach @ (Reach::All | Reach::Own), _) => {
                let own = *reach == Reach::Own;
                return self.agenda.earlier(task, own).map(Obstacle::Task);
            }
            Message::Receive(import) if !import.data.is_ready(&arrival.waker()) => {
                if task.urgency > task.lane {
                    import.data.hurry(task.urgency);
                }
                true
            }
            Message::Run(run) if run.op.checks_values() => !self.verdict(run).is_ready(&arrival.waker()),
            _ => false,
        };
        comes_later.then_some(Obstacle::Outside)
    }

    /// Has the engine screen an operation's values, unless it has been asked already.
    fn verdict<'a>(&mut self, run: &'a mut Run) -> &'a Receiver<Result<()>> {
        run.verdict.get_or_insert_with(|| {
            let (reply, verdict) = reply::channel();
            let answer =
                guarded(|| executor::screen(&mut self.engine, &self.slots, &run.op, &run.inputs, &run.outputs));
            self.watcher.deliver(answer, |answer| reply.send(answer));
            verdict
        })
    }

    fn carry_out(&mut self, mut task: Task) {
        self.publish(Some(&task).filter(|task| match &task.message {
            Message::Barrier(..) => false,
            Message::Read(input, _) => self.slots.bytes(input.slot) >= COSTLY || faults::any(),
            _ => true,
        }));
        let mut report = self.open_report(&mut task);
        let Task { message, origin, ticket, urgency, .. } = task;
        match message {
            Message::Run(run) => self.run_operation(*run, &origin, urgency, report),
            Message::Read(input, reply) => self.send(input, reply, origin, report, E::download),
            Message::Send(export) => match *export {
                Export { input, to: Destination::Device(to), reply } => {
                    let device = self.shared.device;
                    report.iter_mut().for_each(|report| report.through_host = devices::crosses_host(device, to));
                    self.send(input, reply, origin, report, |engine, input| engine.export(input, to));
                }
                Export { input, to: Destination::AllReduce, reply } => {
                    self.send(input, reply, origin, report, |engine, input| {
                        Ok(Eventually::Now(Parcel::Placed(engine.contribute(input)?)))
                    });
                }
            },
            Message::Receive(import) => {
                let outcome = self.attempt(&origin, None, &[], |actor| actor.upload(&import, &origin));
                self.close_report(report, &[import.output], &outcome);
                self.finish(&[], &[import.output], outcome, 0);
            }
            Message::Barrier(_, reply) => self.barrier(reply, report),
            Message::Map(_) => unreachable!("it has run, or been generalized"),
        }
        self.agenda.finished(ticket);
    }

    fn run_operation(&mut self, run: Run, origin: &Origin, urgency: Priority, report: Option<Box<Report>>) {
        let Run { op, inputs, outputs, backtrace, verdict } = run;
        let paced = E::FOREIGN && self.pacer.wanted && urgency < Priority::High;
        let ends_stretch = paced && self.pacer.launching(self.cost(&op, &inputs, &outputs).total());
        let outcome = self.attempt(origin, backtrace, &inputs, |actor| {
            verdict.as_ref().and_then(Receiver::take).transpose()?;
            actor.execute(&op, &inputs, &outputs)
        });
        self.close_report(report, &outputs, &outcome);
        self.finish(&inputs, &outputs, outcome, op.preserved());
        self.tally.operations += 1;
        if E::FOREIGN && self.kinds.insert(discriminant(&op)) {
            exit::renew();
        }
        if ends_stretch {
            let mailbox = &self.shared.mailbox;
            self.watcher.deliver(guarded(|| self.engine.finish()), |_| mailbox.notify(Notice::Landed));
        }
    }

    pub(super) fn cost(&self, op: &Op, inputs: &[Operand], outputs: &[Target]) -> cost::Cost {
        let inputs: SmallVec<[_; 5]> =
            inputs.iter().map(|input| self.slots.input(input)).map(|x| (x.dtype, *x.layout)).collect();
        cost::of(op, &inputs, &outputs.iter().map(|output| output.spec).collect::<SmallVec<[_; 3]>>())
    }

    fn execute(&mut self, op: &Op, inputs: &[Operand], outputs: &[Target]) -> Result<()> {
        outputs.iter().try_for_each(|output| self.accepts(&output.spec))?;
        let has_kernel = || {
            let inputs: SmallVec<[_; 5]> = inputs.iter().map(|input| self.slots.input(input)).collect();
            self.engine.has_kernel(op, &inputs, &outputs[0].spec) && !faults::hides_fused_kernels(self.shared.device)
        };
        if op.is_core() || has_kernel() {
            executor::execute(&mut self.engine, &mut self.slots, op, inputs, outputs)
        } else {
            executor::execute_decomposed(&mut self.engine, &mut self.slots, op, inputs, outputs)
        }
    }

    /// Work that was queued while the device started has not been checked.
    fn accepts(&self, spec: &Spec) -> Result<()> {
        ensure!(
            self.engine.supports_dtype(spec.dtype),
            DType,
            "{} does not support {}",
            self.shared.device,
            spec.dtype
        );
        Ok(())
    }

    fn send<T: Send + 'static>(
        &mut self,
        input: Operand,
        reply: Sender<Result<T>>,
        origin: Origin,
        report: Option<Box<Report>>,
        fetch: impl Fn(&mut E, &Input<E::Buffer>) -> Result<Eventually<T>>,
    ) {
        let (inputs, shared) = ([input], self.shared);
        let data =
            self.attempt(&origin, None, &inputs, |actor| fetch(&mut actor.engine, &actor.slots.input(&inputs[0])));
        self.slots.retire(&inputs, &[]);
        self.publish(None);
        // Only a failure on the way from the hardware has no origin yet.
        let blame = move |error: Error| {
            if error.operation().is_some() { error } else { shared.blame(error, &origin, Vec::new) }
        };
        self.watcher.deliver(data, move |data| answer(reply, data.map_err(blame), report));
    }

    fn upload(&mut self, Import { data, output, .. }: &Import, origin: &Origin) -> Result<()> {
        self.accepts(&output.spec)?;
        self.slots.afford(output.spec.bytes())?;
        let buffer = match data.take(origin)? {
            Parcel::Host(data) => self.engine.upload(data, &output.spec)?,
            Parcel::Placed(placed) => self.engine.import(placed, &output.spec)?,
        };
        self.slots.replace(output.slot, Value::Ready(buffer));
        Ok(())
    }

    fn barrier(&mut self, reply: Sender<Result<Memory>>, report: Option<Box<Report>>) {
        self.keep_cache_within_budget();
        let (finished, shared) = (guarded(|| self.engine.finish()), self.shared);
        let (live_bytes, peak_bytes) = (self.slots.live_bytes, self.slots.peak_bytes);
        let memory = Memory { live_bytes, reserved_bytes: live_bytes + self.engine.cached_bytes(), peak_bytes };
        self.watcher.deliver(finished, move |finished| {
            answer(reply, finished.map(|()| memory).inspect_err(|error| shared.heed(error)), report)
        });
    }

    /// Does `work` unless an input has failed, whose error is then inherited. A new error is tied to `origin`.
    fn attempt<T>(
        &mut self,
        origin: &Origin,
        backtrace: Option<Box<Backtrace>>,
        inputs: &[Operand],
        work: impl Fn(&mut Self) -> Result<T>,
    ) -> Result<T> {
        for input in inputs {
            if let Value::Failed(error) = self.slots.value(input.slot) {
                return Err(error.clone());
            }
        }
        let outcome = guarded(|| {
            faults::at_operation(self.shared.device, origin.site.operation)?;
            work(self).or_else(|error| self.make_room(error).and_then(|()| work(self)))
        });
        outcome.map_err(|error| {
            let error = backtrace.map_or(error.clone(), |backtrace| error.repeat(Some(*backtrace)));
            self.shared.blame(error, origin, || self.shapes(inputs))
        })
    }

    /// If the error is this device's refusal to pass its budget, frees what can be freed. Nothing has been changed
    /// by then, so the work can be tried again.
    #[cold]
    fn make_room(&mut self, error: Error) -> Result<()> {
        if error.shortage().is_none() || error.operation().is_some() {
            return Err(error);
        }
        self.collect_mail();
        self.engine.trim(0);
        Ok(())
    }

    fn shapes(&self, inputs: &[Operand]) -> Vec<Vec<usize>> {
        inputs.iter().map(|input| self.slots.input(input).layout.shape.to_vec()).collect()
    }

    /// Passes a failure on to the outputs, except that the first `kept` keep the values of their inputs: an
    /// optimizer step that did not happen must leave its state as it was.
    fn finish(&mut self, inputs: &[Operand], outputs: &[Target], outcome: Result<()>, kept: usize) {
        if let Err(error) = outcome {
            for (number, &Target { slot, .. }) in outputs.iter().enumerate() {
                let old = inputs[..kept].get(number).and_then(|input| self.slots.input(input).buffer.cloned());
                if old.is_none() {
                    self.shared.publish_failure(slot, &error);
                }
                self.slots.replace(slot, old.map_or_else(|| Value::Failed(error.clone()), Value::Ready));
            }
        }
        self.slots.retire(inputs, outputs);
    }
}

/// The report goes first, so that a trace has all that its recorder has waited for.
fn answer<T>(reply: Sender<Result<T>>, answer: Result<T>, report: Option<Box<Report>>) {
    report.into_iter().for_each(|report| report.tell(Timing::by(Clock::Host), answer.as_ref().err()));
    reply.send(answer);
}

/// Tells an actor that what it set a task aside for has come.
#[derive(Clone, Copy)]
struct Arrival(&'static Shared, Ticket);

impl Arrival {
    fn waker(self) -> Waker {
        Arc::new(self).into()
    }
}

impl Wake for Arrival {
    fn wake(self: Arc<Self>) {
        self.0.mailbox.notify(Notice::Arrived(self.1));
    }
}
