//! One instruction on an engine: finding its buffers, running its kernel or its decomposition, and storing its outputs.
//!
//! A call owns its buffers while it runs and needs no table, so more urgent work can use the table meanwhile.

use std::slice::{from_mut, from_ref};

use super::append;
use super::run_queue::TaskId;
use super::slots::{Slots, Value};
use crate::Result;
use crate::devices::{Engine, Input, Output};
use crate::ops::{Instruction, Op, Operand, Slot, Spec, decompose};

/// How many of a decomposition's steps a trace names.
const NAMED_STEPS: usize = 32;

/// Which dead inputs an output may overwrite.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reuse {
    Any,
    /// Only one that was donated to be edited. When any other input dies depends on timing.
    Donated,
}

/// The work that an operation took beyond its kernel.
#[derive(Default)]
pub(super) struct ExtraWork {
    /// Of inputs that could not be edited in place.
    pub copied_bytes: usize,
    /// The most bytes that were live during its decomposition.
    pub peak_bytes: usize,
    /// The first steps of its decomposition.
    pub steps: Vec<Op>,
}

impl ExtraWork {
    #[inline]
    pub(super) fn clear(&mut self) {
        self.copied_bytes = 0;
        self.peak_bytes = 0;
        self.steps.clear();
    }
}

/// It can be used again after [`store`](Self::store) or a failure to prepare, which saves allocating its lists.
pub(super) struct Call<B> {
    inputs: Vec<Input<B>>,
    outputs: Vec<Output<B>>,
    /// The slots whose buffers the outputs take over.
    donors: Vec<Slot>,
    /// Its kernel may have overwritten an input, so after a failure it cannot be run again.
    pub has_taken_over_input: bool,
    output_bytes: usize,
    /// If it is decomposed, the table that its steps use.
    scratch: Option<Box<Slots<B>>>,
    pub extra: ExtraWork,
}

impl<B: Clone> Call<B> {
    pub(super) fn new() -> Self {
        Self {
            inputs: Vec::new(),
            outputs: Vec::new(),
            donors: Vec::new(),
            has_taken_over_input: false,
            output_bytes: 0,
            scratch: None,
            extra: ExtraWork::default(),
        }
    }

    /// Finds the buffers. The inputs must all be ready, and an error leaves them so.
    ///
    /// An output that is edited in place takes over its own input's buffer if that is dead. An elementwise output takes
    /// over any dead input's. `reuse` may narrow both.
    #[inline(always)]
    pub(super) fn prepare<E: Engine<Buffer = B>>(
        &mut self,
        engine: &E,
        slots: &mut Slots<B>,
        instruction: &Instruction,
        reuse: Reuse,
    ) -> Result<()> {
        let Instruction { op, inputs, outputs } = instruction;
        let in_place = op.in_place();
        let mut new_bytes = 0usize;
        for (number, output) in outputs.iter().enumerate() {
            let candidates = match number {
                _ if number < in_place && (reuse == Reuse::Any || inputs[number].is_donated) => {
                    from_ref(&inputs[number])
                }
                0 if op.is_elementwise() && reuse == Reuse::Any => inputs,
                _ => &[],
            };
            let is_dead = |input: &&Operand| slots.reusable(input, output).is_some_and(|old| engine.is_exclusive(old));
            let buffer = match candidates.iter().find(is_dead) {
                // The slot keeps its handle for now, in case an allocation fails.
                Some(donor) => {
                    self.donors.push(donor.slot);
                    slots.buffer(donor.slot).expect("it is reusable").clone()
                }
                None => {
                    new_bytes = new_bytes.saturating_add(output.meta.bytes);
                    let buffer = slots.afford(new_bytes).and_then(|()| engine.allocate(&output.meta.spec));
                    buffer.inspect_err(|_| self.clear())?
                }
            };
            self.outputs.push(Output { buffer, meta: output.meta.clone() });
        }
        self.output_bytes = new_bytes;
        while let Some(donor) = self.donors.pop() {
            self.has_taken_over_input = true;
            self.output_bytes += slots.bytes(donor);
            drop(slots.take(donor));
        }
        slots.pending_bytes += self.output_bytes;
        self.inputs.extend(inputs.iter().map(|input| slots.input(input)));
        Ok(())
    }

    /// Lets go of every buffer.
    #[inline(always)]
    pub(super) fn clear(&mut self) {
        self.inputs.clear();
        self.outputs.clear();
        self.donors.clear();
    }

    /// As [`prepare`](Self::prepare), for an operation that runs as its decomposition. That changes no input.
    pub(super) fn prepare_decomposed<E: Engine<Buffer = B>>(
        &mut self,
        engine: &E,
        slots: &mut Slots<B>,
        Instruction { inputs, outputs, .. }: &Instruction,
    ) -> Result<()> {
        // Some decompositions have a step for each row of the result, so a result that is too large is refused first.
        slots.afford(outputs[0].meta.bytes)?;
        engine.allocate(&outputs[0].meta.spec)?;
        let mut scratch = Box::new(Slots::new());
        scratch.live_bytes = slots.live_bytes + slots.pending_bytes;
        scratch.budget = slots.limit();
        self.scratch = Some(scratch);
        self.output_bytes = outputs[0].meta.bytes;
        slots.pending_bytes += self.output_bytes;
        self.inputs.extend(inputs.iter().map(|input| slots.input(input)));
        Ok(())
    }

    #[inline(always)]
    pub(super) fn launch<E: Engine<Buffer = B>>(&mut self, engine: &E, instruction: &Instruction) -> Result<()> {
        if let Some(scratch) = self.scratch.take() {
            return self.run_decomposed(engine, *scratch, instruction);
        }
        if let Op::Append(append) = &instruction.op {
            let is_shared = self.inputs[0].buffer.is_some() && self.inputs[0].spec() == append.output;
            self.extra.copied_bytes += if is_shared { self.output_bytes } else { 0 };
            return append::launch(engine, append, &self.inputs, &mut self.outputs[0]);
        }
        let edited = self.inputs.iter().zip(&mut self.outputs).take(instruction.op.in_place());
        for (input, output) in edited.filter(|(input, output)| input.buffer.is_some() && output.meta.bytes > 0) {
            engine.execute(&Op::Copy(input.dtype()), from_ref(input), from_mut(output))?;
            self.extra.copied_bytes += output.meta.bytes;
        }
        if self.output_bytes == 0 && !matches!(instruction.op, Op::Custom(_)) {
            return Ok(());
        }
        engine.execute(&instruction.op, &self.inputs, &mut self.outputs)
    }

    fn run_decomposed<E: Engine<Buffer = B>>(
        &mut self,
        engine: &E,
        mut slots: Slots<B>,
        whole: &Instruction,
    ) -> Result<()> {
        let layouts: Vec<_> = self.inputs.iter().map(|input| (input.dtype(), *input.layout())).collect();
        let specs: Vec<Spec> = whole.outputs.iter().map(|output| output.meta.spec).collect();
        let program = decompose(&whole.op, &layouts, &specs);
        (0..).zip(&self.inputs).for_each(|(slot, input)| slots.lend(slot, input));
        program.steps.iter().for_each(|step| slots.admit(TaskId::default(), None, &step.inputs, &step.outputs));
        // Only the results have handles.
        program.results.iter().for_each(|&slot| slots.retain(slot));
        program.steps.iter().flat_map(|step| &step.outputs).for_each(|output| slots.release(output.slot));
        let mut call = Call::new();
        for step in &program.steps {
            if step.op.is_core() || has_kernel(engine, &slots, step) {
                call.prepare(engine, &mut slots, step, Reuse::Any)?;
            } else {
                call.prepare_decomposed(engine, &mut slots, step)?;
            }
            call.launch(engine, step)?;
            call.store(&mut slots, step, true);
            slots.retire(&step.inputs, &step.outputs);
        }
        let results = program.results.iter().zip(&whole.outputs);
        self.outputs
            .extend(results.map(|(&slot, output)| Output { buffer: slots.take(slot), meta: output.meta.clone() }));
        self.extra.peak_bytes = slots.peak_bytes;
        self.extra.steps = program.steps.into_iter().take(NAMED_STEPS).map(|step| step.op).collect();
        Ok(())
    }

    /// Fills the outputs' slots or, after a failure, gives back the buffers that were taken to be edited.
    #[inline(always)]
    pub(super) fn store(&mut self, slots: &mut Slots<B>, instruction: &Instruction, has_succeeded: bool) {
        let Instruction { op, inputs, outputs } = instruction;
        slots.pending_bytes -= self.output_bytes;
        self.inputs.clear();
        while let Some(Output { buffer, .. }) = self.outputs.pop() {
            let number = self.outputs.len();
            if has_succeeded {
                slots.replace(outputs[number].slot, Value::Ready(buffer));
            } else if number < op.in_place() && slots.buffer(inputs[number].slot).is_none() {
                slots.replace(inputs[number].slot, Value::Ready(buffer));
            }
        }
    }
}

/// Whether an engine runs a fused operation itself. If all the outputs are empty, there is nothing to run.
pub(super) fn has_kernel<E: Engine>(engine: &E, slots: &Slots<E::Buffer>, instruction: &Instruction) -> bool {
    let Instruction { op, inputs, outputs } = instruction;
    let inputs: Vec<_> = inputs.iter().map(|input| slots.input(input)).collect();
    outputs.iter().all(|output| output.meta.bytes == 0) || engine.has_kernel(op, &inputs, &outputs[0].meta.spec)
}
