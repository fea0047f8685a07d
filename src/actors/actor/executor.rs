//! The engine and its buffers: what each kind of message does to them, and what a failure does.
//!
//! A failure spoils only the outputs of its own task. A task with a failed input does not run, and inherits the error.

use std::collections::HashSet;
use std::mem::{Discriminant, discriminant};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use super::append;
use super::call::{Call, Reuse, has_kernel};
use super::completion::CompletionThread;
use super::run_queue::TaskId;
use super::slots::{Slots, Value};
use crate::actors::exit;
use crate::actors::gauges::Memory;
use crate::actors::handle::ActorHandle;
use crate::actors::holders::LiveTensors;
use crate::actors::message::{Destination, Import, Item, Origin};
use crate::actors::primitives::catch_engine_panic;
use crate::actors::reply::{self, Receiver};
use crate::devices::{Deferred, Engine, HostBuffer, Payload, ScratchBudget, faults};
use crate::error::ensure;
use crate::ops::{Instruction, Op, Operand, Spec, Target};
use crate::{Error, ErrorKind, Result};

pub(super) struct Executor<'e, E: Engine> {
    handle: &'static ActorHandle,
    pub engine: &'e E,
    pub slots: Slots<E::Buffer>,
    pub completions: CompletionThread,
    /// The kernels' working memory that counts against the budget.
    scratch_bytes: Arc<AtomicUsize>,
    /// Calls that are not under way. There are several once an operation has been interrupted.
    #[allow(clippy::vec_box, reason = "one is taken out and put back for every operation")]
    spare_calls: Vec<Box<Call<E::Buffer>>>,
    /// The users' closures that are under way, by their addresses, and their tasks.
    pub closures: Vec<(usize, TaskId)>,
    /// The kinds of operation that have run and the number of kernels compiled, if the engine needs the exit hook.
    kinds: HashSet<Discriminant<Op>>,
    compiled_kernels: usize,
}

impl<'e, E: Engine> Executor<'e, E> {
    pub(super) fn new(handle: &'static ActorHandle, engine: &'e E) -> Self {
        let completions = CompletionThread::new(handle.device());
        Self {
            handle,
            engine,
            slots: Slots::new(),
            completions,
            scratch_bytes: Arc::default(),
            spare_calls: Vec::new(),
            closures: Vec::new(),
            kinds: HashSet::new(),
            compiled_kernels: 0,
        }
    }

    /// The error of the first input that has failed.
    #[inline]
    pub(super) fn inherited(&self, inputs: &[Operand]) -> Result<()> {
        inputs.iter().try_for_each(|input| match self.slots.value(input.slot) {
            Value::Failed(error) => Err(error.clone()),
            _ => Ok(()),
        })
    }

    /// Ties a new error to the call that met it.
    #[cold]
    pub(super) fn attribute(&self, error: Error, origin: &Origin, inputs: &[Operand]) -> Error {
        let shapes = || inputs.iter().map(|input| self.slots.layout(input).shape.to_vec()).collect();
        let is_own_shortage = error.kind() == ErrorKind::OutOfMemory && error.operation().is_none();
        let error = match is_own_shortage.then(|| LiveTensors::note(&self.live_tensors())).flatten() {
            Some(holders) => error.with_note(holders),
            None => error,
        };
        self.handle.attribute(error, origin, shapes)
    }

    pub(super) fn live_tensors(&self) -> Vec<LiveTensors> {
        LiveTensors::group(self.slots.holders().map(|(_, holder)| holder))
    }

    /// Asks the engine whether the inputs' values suit the operation. Those that have failed, or are never read, pass.
    pub(super) fn validate(&mut self, Instruction { op, inputs, outputs }: &Instruction) -> Receiver<Result<()>> {
        let runs = outputs.iter().any(|output| output.meta.bytes > 0) && self.inherited(inputs).is_ok();
        let answer = catch_engine_panic(|| {
            if runs && let Some((number, check)) = op.value_check(|number| self.slots.input(&inputs[number]).spec())? {
                let mut input = self.slots.input(&inputs[number]);
                input.view = Some(input.layout().without_repeats().into());
                if input.layout().elements() > 0 {
                    return self.engine.validate(&input, check);
                }
            }
            Ok(Deferred::Now(()))
        });
        let (reply, outcome) = reply::channel();
        self.completions.deliver(answer, |answer| reply.send(answer));
        outcome
    }

    #[inline(always)]
    pub(super) fn new_call(&mut self) -> Box<Call<E::Buffer>> {
        self.spare_calls.pop().unwrap_or_else(|| Box::new(Call::new()))
    }

    /// Finds an instruction's buffers, for its kernel or else for its decomposition.
    #[inline(always)]
    pub(super) fn prepare(&mut self, call: &mut Call<E::Buffer>, instruction: &Instruction) -> Result<()> {
        instruction.outputs.iter().try_for_each(|output| self.accepts(&output.meta.spec))?;
        let is_hidden = || instruction.outputs[0].meta.bytes > 0 && faults::hides_fused_kernels(self.handle.device());
        if instruction.op.is_core() || (has_kernel(self.engine, &self.slots, instruction) && !is_hidden()) {
            // Writing in place changes a compiled kernel, so there it is left for when memory is short.
            if E::CAPABILITIES.compiles_kernels {
                match call.prepare(self.engine, &mut self.slots, instruction, Reuse::Donated) {
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                    outcome => return outcome,
                }
            }
            call.prepare(self.engine, &mut self.slots, instruction, Reuse::Any)
        } else {
            call.prepare_decomposed(self.engine, &mut self.slots, instruction)
        }
    }

    /// Refuses a dtype that the engine lacks. A sender cannot know that while the device is starting.
    #[inline]
    fn accepts(&self, spec: &Spec) -> Result<()> {
        let dtype = spec.dtype;
        let is_supported = self.handle.life.opened().is_some_and(|opened| opened.dtypes.contains(&dtype));
        ensure!(is_supported, DType, "{} does not support {dtype}", self.handle.device());
        Ok(())
    }

    /// Ends an instruction, whether or not it ran.
    #[inline(always)]
    pub(super) fn retire(&mut self, mut call: Box<Call<E::Buffer>>, instruction: &Instruction, outcome: &Result<()>) {
        let Instruction { op, inputs, outputs } = instruction;
        if let Err(error) = outcome {
            self.fail_outputs(instruction, error);
        }
        self.slots.retire(inputs, outputs);
        call.clear();
        call.extra.clear();
        self.spare_calls.push(call);
        if E::CAPABILITIES.needs_exit_hook {
            self.renew_exit_hook(op);
        }
    }

    /// Outputs that are state, such as an optimizer's, keep their old values. The others get the error.
    #[cold]
    fn fail_outputs(&mut self, Instruction { op, inputs, outputs }: &Instruction, error: &Error) {
        for (number, output) in outputs.iter().enumerate() {
            match inputs[..op.restored_on_error()].get(number).filter(|old| self.slots.buffer(old.slot).is_some()) {
                Some(old) => self.slots.share(old.slot, output.slot),
                None => self.fail(output, error),
            }
        }
        if let Op::Append(append) = op {
            append::back_up(&mut self.slots, append, inputs[0].slot, outputs[0].slot);
        }
    }

    /// A library or a compiler may register destructors whenever it does something for the first time.
    fn renew_exit_hook(&mut self, op: &Op) {
        let compiled_kernels = self.engine.compiled_kernels();
        if self.kinds.insert(discriminant(op)) || compiled_kernels > self.compiled_kernels {
            self.compiled_kernels = compiled_kernels;
            exit::renew();
        }
    }

    pub(super) fn fail(&mut self, output: &Target, error: &Error) {
        self.handle.publish_failure(output.slot, error);
        self.slots.replace(output.slot, Value::Failed(error.clone()));
    }

    pub(super) fn read(&self, input: &Operand) -> Result<Deferred<HostBuffer>> {
        self.engine.download(&self.slots.input(input))
    }

    pub(super) fn read_item(&self, input: &Operand) -> Result<Deferred<Item>> {
        Ok(self.read(input)?.map(|data| std::array::from_fn(|byte| data.bytes().get(byte).copied().unwrap_or(0))))
    }

    pub(super) fn send(&self, input: &Operand, to: Destination) -> Result<Deferred<Payload>> {
        let input = self.slots.input(input);
        match to {
            Destination::Device(device) => self.engine.export(&input, device),
            Destination::Library { is_sum } => {
                Ok(Deferred::Now(Payload::OnDevice(self.engine.contribute(&input, is_sum)?)))
            }
        }
    }

    pub(super) fn receive(&mut self, Import { data, output, .. }: &Import, origin: &Origin) -> Result<()> {
        self.accepts(&output.meta.spec)?;
        self.slots.afford(output.meta.bytes)?;
        let buffer = match data.take(origin.site, origin.caller)? {
            Payload::Host(data) => self.engine.upload(data, &output.meta.spec)?,
            Payload::OnDevice(placed) => self.engine.import(placed, &output.meta.spec)?,
        };
        self.slots.replace(output.slot, Value::Ready(buffer));
        Ok(())
    }

    /// Calls `then` once the hardware has finished everything so far.
    pub(super) fn fence(&mut self, then: impl FnOnce(Result<()>) + Send + 'static) {
        self.completions.deliver(catch_engine_panic(|| self.engine.finish()), then);
    }

    /// As [`fence`](Self::fence), with no thread waiting for the hardware if the engine can do without.
    pub(super) fn when_finished(&mut self, then: impl FnOnce() + Send + 'static) {
        if let Some(then) = self.engine.notify(Box::new(then)) {
            self.fence(|_| then());
        }
    }

    pub(super) fn scratch_budget(&self) -> Option<ScratchBudget> {
        let Slots { live_bytes, pending_bytes, budget, .. } = self.slots;
        (budget < usize::MAX).then(|| ScratchBudget {
            scratch_bytes: self.scratch_bytes.clone(),
            tensor_bytes: live_bytes + pending_bytes,
            budget_bytes: self.slots.limit(),
        })
    }

    pub(super) fn memory(&self) -> Memory {
        let Slots { live_bytes, peak_bytes, .. } = self.slots;
        Memory { live_bytes, reserved_bytes: live_bytes + self.engine.cached_bytes(), peak_bytes }
    }

    pub(super) fn keep_cache_within_budget(&self) {
        let spare = self.slots.budget.saturating_sub(self.slots.live_bytes);
        if self.slots.budget < usize::MAX && self.engine.cached_bytes() > spare {
            self.engine.trim(spare);
        }
    }
}
