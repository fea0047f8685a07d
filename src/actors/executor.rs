//! Runs one operation on an engine: finds buffers for its outputs, reusing dead inputs, and decomposes it if the
//! engine has no kernel for it.

use smallvec::SmallVec;

use super::slots::{Slots, Value};
use crate::Result;
use crate::devices::{Engine, Output};
use crate::ops::{Op, Operand, Slot, Spec, Target, decompose};

/// Fills the outputs' slots. The inputs must all be ready, and are left so if this fails before the kernel starts.
pub(super) fn execute<E: Engine>(
    engine: &mut E,
    slots: &mut Slots<E::Buffer>,
    op: &Op,
    inputs: &[Operand],
    targets: &[Target],
) -> Result<()> {
    let edited = op.edited();
    let mut fresh = SmallVec::<[std::result::Result<E::Buffer, Slot>; 3]>::new();
    for (number, target) in targets.iter().enumerate() {
        let candidates = match number {
            _ if number < edited => &inputs[number..=number],
            0 if op.is_elementwise() => inputs,
            _ => &[],
        };
        let dead = |input: &&Operand| slots.reusable(input, target).is_some_and(|buffer| engine.is_exclusive(buffer));
        fresh.push(match candidates.iter().find(dead) {
            Some(donor) => Err(donor.slot),
            None => {
                let mut output = [Output { buffer: engine.allocate(&target.spec)?, spec: &target.spec }];
                if number < edited && target.spec.bytes() > 0 {
                    engine.execute(&Op::Copy, &[slots.input(&inputs[number])], &mut output)?;
                }
                let [Output { buffer, .. }] = output;
                Ok(buffer)
            }
        });
    }
    let mut outputs = SmallVec::<[Output<E::Buffer>; 3]>::new();
    for (buffer, target) in fresh.drain(..).zip(targets) {
        outputs.push(Output { buffer: buffer.unwrap_or_else(|donor| slots.take(donor)), spec: &target.spec });
    }
    if !is_empty(targets) {
        let mut views = SmallVec::<[_; 5]>::new();
        inputs.iter().for_each(|input| views.push(slots.input(input)));
        engine.execute(op, &views, &mut outputs)?;
    }
    for (output, target) in outputs.drain(..).zip(targets) {
        slots.replace(target.slot, Value::Ready(output.buffer));
    }
    Ok(())
}

fn is_empty(targets: &[Target]) -> bool {
    targets.iter().all(|target| target.spec.shape.contains(&0))
}

/// As [`execute`], but as a program of core operations, in a table of its own.
pub(super) fn execute_decomposed<E: Engine>(
    engine: &mut E,
    slots: &mut Slots<E::Buffer>,
    op: &Op,
    inputs: &[Operand],
    targets: &[Target],
) -> Result<()> {
    if is_empty(targets) {
        return execute(engine, slots, op, inputs, targets);
    }
    let (mut local, mut layouts) = (Slots::new(), Vec::new());
    for (slot, input) in (0..).zip(inputs.iter().map(|input| slots.input(input))) {
        local.admit(&[], &[Target { slot, spec: Spec { dtype: input.dtype, shape: input.layout.shape } }]);
        local.replace(slot, input.buffer.cloned().map_or(Value::Absent, Value::Ready));
        layouts.push((input.dtype, *input.layout));
    }
    let program = decompose::program(op, &layouts, &targets.iter().map(|target| target.spec).collect::<Vec<_>>());
    for step in &program.steps {
        local.admit(&step.inputs, &step.outputs);
    }
    for output in program.steps.iter().flat_map(|step| &step.outputs) {
        if program.results.binary_search(&output.slot).is_err() {
            local.let_go(output.slot);
        }
    }
    for step in &program.steps {
        execute(engine, &mut local, &step.op, &step.inputs, &step.outputs)?;
        local.retire(&step.inputs, &step.outputs);
    }
    for (&result, target) in program.results.iter().zip(targets) {
        slots.replace(target.slot, Value::Ready(local.take(result)));
    }
    Ok(())
}
