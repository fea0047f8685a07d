//! The tasks that are not instructions: reads, timestamps, the two halves of a transfer, barriers, and lists of live tensors.

use std::slice::from_ref;
use std::time::Instant;

use super::call::ExtraWork;
use super::executor::Executor;
use super::run_queue::TaskId;
use super::state::Actor;
use super::tracer::Record;
use crate::actors::message::{Message, Origin, Task};
use crate::actors::primitives::catch_engine_panic;
use crate::actors::reply::Sender;
use crate::devices::{Deferred, Engine};
use crate::ops::Operand;
use crate::{Error, Result};

pub(super) fn run<E: Engine>(
    actor: &mut Actor<E>,
    id: TaskId,
    Task { message, origin, .. }: Task,
    record: Option<Box<Record>>,
) {
    match message {
        Message::Read(input, reply) => {
            let data = attempt(actor, id, &origin, from_ref(&input), |executor| executor.read(&input));
            let count = actor.meter.question();
            answer_with(actor, input, data, reply, origin, record, count);
        }
        Message::ReadItem(input, reply) => {
            let item = attempt(actor, id, &origin, from_ref(&input), |executor| executor.read_item(&input));
            let count = actor.meter.question();
            answer_with(actor, input, item, reply, origin, record, count);
        }
        Message::Timestamp(input, reply) => {
            actor.executor.slots.release(input.slot);
            actor.executor.when_finished(move || reply.send(Ok(Instant::now())));
        }
        Message::Send(export) => {
            let inputs = from_ref(&export.input);
            let data = attempt(actor, id, &origin, inputs, |executor| executor.send(&export.input, export.to));
            answer_with(actor, export.input, data, export.reply, origin, record, || ());
        }
        Message::Receive(import) => {
            let outcome = attempt(actor, id, &origin, &[], |executor| executor.receive(&import, &origin));
            if let Some(record) = record {
                actor.tracer.end(
                    &mut actor.executor,
                    record,
                    from_ref(&import.output),
                    &outcome,
                    &ExtraWork::default(),
                );
            }
            outcome.err().inspect(|error| actor.executor.fail(&import.output, error));
            actor.executor.slots.release(import.output.slot);
        }
        Message::Barrier(_, reply) => {
            actor.executor.keep_cache_within_budget();
            let handle = actor.handle;
            let memory = actor.executor.memory();
            let count = actor.meter.question();
            actor.executor.fence(move |finished| {
                count();
                answer(reply, finished.map(|()| memory).inspect_err(|error| handle.mark_if_lost(error)), record);
            });
        }
        Message::Census(reply) => {
            actor.meter.question()();
            reply.send(Ok(actor.executor.live_tensors()));
        }
        Message::Run(..) => unreachable!("it is an instruction"),
    }
}

/// Does a task's `work` unless an input has failed. A new error is tied to `origin`.
fn attempt<E: Engine, T>(
    actor: &mut Actor<E>,
    id: TaskId,
    origin: &Origin,
    inputs: &[Operand],
    work: impl Fn(&mut Executor<E>) -> Result<T>,
) -> Result<T> {
    actor.executor.inherited(inputs)?;
    let outcome = actor.meet_faults(id, origin.site.operation).and_then(|()| {
        catch_engine_panic(|| work(&mut actor.executor))
            .or_else(|error| actor.make_room(error).and_then(|()| catch_engine_panic(|| work(&mut actor.executor))))
    });
    outcome.map_err(|error| actor.executor.attribute(error, origin, inputs))
}

/// Replies with what has been fetched from `input`, once the hardware has given it and `first` has been called.
fn answer_with<E: Engine, T: Send + 'static>(
    actor: &mut Actor<E>,
    input: Operand,
    data: Result<Deferred<T>>,
    reply: Sender<Result<T>>,
    origin: Origin,
    record: Option<Box<Record>>,
    first: impl FnOnce() + Send + 'static,
) {
    actor.executor.slots.release(input.slot);
    actor.publish(None);
    let handle = actor.handle;
    // Only a failure on the way from the hardware has no origin yet.
    let attribute = move |error: Error| {
        if error.operation().is_some() { error } else { handle.attribute(error, &origin, Vec::new) }
    };
    actor.executor.completions.deliver(data, move |data| {
        first();
        answer(reply, data.map_err(attribute), record);
    });
}

/// The record goes first, so that a trace has all that its recorder has waited for.
fn answer<T>(reply: Sender<Result<T>>, answer: Result<T>, record: Option<Box<Record>>) {
    if let Some(mut record) = record {
        record.note_error(answer.as_ref().err());
        record.emit(None);
    }
    reply.send(answer);
}
