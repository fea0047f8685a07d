//! Fusion: several instructions become one kernel, an [`Op::Chain`].
//!
//! A chain is elementwise steps with one number of elements, perhaps behind a product or a convolution, its *head*.
//! The final step depends on all the others. A step reads an earlier one's result in the order in which it was written, under any
//! shape, so the kernel can take each element through all the steps without storing it in between. The results that
//! are wanted elsewhere are stored too.

use std::sync::Arc;

use super::table::InChain;
use super::{DType, Instruction, Layout, Op, Operand, Program, Slot, Target};

pub(crate) const MAX_CHAIN_STEPS: usize = 16;
/// Inputs and outputs together. With its numbers, a chain then has the eight bindings that every GPU allows.
pub(crate) const MAX_CHAIN_BUFFERS: usize = 7;
/// Smaller operations gain too little, and on a GPU each new chain costs a compilation.
const MIN_ELEMENTS: usize = 1 << 12;

/// What an instruction can be in a chain, and the number of elements that the chain then has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    /// The first step only.
    Head(usize),
    /// Any step.
    Step(usize),
    /// A number, which can be any step but the first and the last.
    Constant,
}

impl Role {
    /// `dtype_of` gives the dtype of an input's slot. Chains compute in `f32`, so they take only the instructions that
    /// do so alone.
    #[inline]
    pub(crate) fn of(instruction: &Instruction, dtype_of: impl Fn(Slot) -> DType) -> Option<Self> {
        let Instruction { op, inputs, outputs } = instruction;
        let output = &outputs[0].meta.spec;
        let elements = outputs[0].meta.elements;
        let first_input = || dtype_of(inputs[0].slot);
        match op.in_chain() {
            InChain::Never => None,
            InChain::Constant => {
                (elements == 1 && inputs.is_empty() && output.dtype.is_float()).then_some(Self::Constant)
            }
            _ if elements < MIN_ELEMENTS || !op.is_pure() => None,
            InChain::Head => output.dtype.is_float().then_some(Self::Head(elements)),
            InChain::Step => match op {
                // A copy within one dtype keeps every bit, and has a quicker kernel of its own.
                Op::Copy(dtype) => dtype.is_float() && *dtype != first_input(),
                // A comparison of floats gives 0 or 1.
                _ => output.dtype.is_float() || first_input().is_float(),
            }
            .then_some(Self::Step(elements)),
        }
    }

    /// The number of elements in a chain that starts with such an instruction, if one can.
    pub(crate) fn opens(self) -> Option<usize> {
        match self {
            Self::Head(elements) | Self::Step(elements) => Some(elements),
            Self::Constant => None,
        }
    }

    /// Whether such an instruction can be a later step of a chain with this many elements.
    pub(crate) fn extends(self, elements: usize) -> bool {
        self == Self::Constant || self == Self::Step(elements)
    }
}

/// One instruction that does the work of as many of the program's first steps as can form a chain, if two or more can.
///
/// The chain's own program has those steps in their order. Its inputs are the instruction's, in the slots from 0 on, and
/// each step's result has the next slot. Each input of an elementwise step is given in that step's shape. The first
/// output is the last step's.
pub(crate) fn fuse(program: &Program) -> Option<Instruction> {
    (2..=compatible_steps(program)).rev().find_map(|length| chain(program, length))
}

/// How many of the first steps have the roles, and read each other in the ways, that a chain allows.
fn compatible_steps(program: &Program) -> usize {
    let role = |step: &Instruction| Role::of(step, |slot| program.spec(slot).dtype);
    let Some(elements) = program.steps.first().and_then(role).and_then(Role::opens) else { return 0 };
    let is_readable = |input: &Operand| {
        let Some(producer) = program.steps.iter().find(|step| step.outputs[0].slot == input.slot) else { return true };
        role(producer) == Some(Role::Constant) || input.view.as_ref().is_none_or(|view| view.covers(elements))
    };
    let fits = |step: &&Instruction| {
        role(step).is_some_and(|role| role.extends(elements)) && step.inputs.iter().all(is_readable)
    };
    1 + program.steps[1..].iter().take(MAX_CHAIN_STEPS - 1).take_while(fits).count()
}

/// The first `length` steps as a chain, if they all feed the last one and need few enough buffers.
fn chain(program: &Program, length: usize) -> Option<Instruction> {
    let (steps, later) = program.steps.split_at(length);
    let (last, earlier) = steps.split_last()?;
    let last = last.outputs[0].clone();
    let feeds_another = |step: &Instruction| steps.iter().any(|other| other.reads(step.outputs[0].slot));
    if !earlier.iter().all(feeds_another) {
        return None;
    }
    let is_wanted = |slot: Slot| program.results.contains(&slot) || later.iter().any(|step| step.reads(slot));
    let others = earlier.iter().map(|step| step.outputs[0].clone()).filter(|output| is_wanted(output.slot));
    let outputs: Vec<Target> = [last].into_iter().chain(others).collect();
    if outputs.iter().any(|output| output.meta.elements < MIN_ELEMENTS) {
        return None;
    }
    let inputs = outside_inputs(program, steps);
    if inputs.len() + outputs.len() > MAX_CHAIN_BUFFERS {
        return None;
    }
    let op = Op::Chain(Box::new(renumbered(program, steps, &inputs, &outputs)));
    let inputs = inputs.into_iter().map(|(slot, layout)| Operand::new(slot, Some(Arc::new(layout)))).collect();
    Some(Instruction { op, inputs, outputs: outputs.into() })
}

/// The view that a step has of an input from outside the chain.
fn view_from(program: &Program, step: &Instruction, input: &Operand) -> (Slot, Layout) {
    let layout = input.view.as_deref().copied().unwrap_or_else(|| Layout::dense(program.spec(input.slot).shape));
    (input.slot, if step.op.is_elementwise() { layout.expand(step.outputs[0].meta.spec.shape) } else { layout })
}

fn position_of(steps: &[Instruction], slot: Slot) -> Option<usize> {
    steps.iter().position(|step| step.outputs[0].slot == slot)
}

/// Each distinct view that the steps have of something that they do not make.
fn outside_inputs(program: &Program, steps: &[Instruction]) -> Vec<(Slot, Layout)> {
    let mut views = Vec::new();
    for step in steps {
        for input in step.inputs.iter().filter(|input| position_of(steps, input.slot).is_none()) {
            let view = view_from(program, step, input);
            if !views.contains(&view) {
                views.push(view);
            }
        }
    }
    views
}

/// The steps as a program with slots of its own.
fn renumbered(program: &Program, steps: &[Instruction], inputs: &[(Slot, Layout)], outputs: &[Target]) -> Program {
    let result_slot = |slot: Slot| position_of(steps, slot).map(|position| (inputs.len() + position) as Slot);
    let operand = |step: &Instruction, input: &Operand| match result_slot(input.slot) {
        Some(slot) => Operand::new(slot, input.view.clone()),
        None => {
            let view = view_from(program, step, input);
            Operand::new(inputs.iter().position(|input| *input == view).expect("it was listed") as Slot, None)
        }
    };
    let step = |(slot, step): (Slot, &Instruction)| Instruction {
        op: step.op.clone(),
        inputs: step.inputs.iter().map(|input| operand(step, input)).collect(),
        outputs: [Target { slot, ..step.outputs[0].clone() }].into(),
    };
    let input = |(slot, (outer, layout)): (Slot, &(Slot, Layout))| {
        let mut spec = program.spec(*outer);
        spec.shape = layout.shape;
        Target::new(slot, &spec)
    };
    Program {
        inputs: (0..).zip(inputs).map(input).collect(),
        steps: (inputs.len() as Slot..).zip(steps).map(step).collect(),
        results: outputs.iter().filter_map(|output| result_slot(output.slot)).collect(),
    }
}

impl Program {
    /// Whether a chain starts with a product or a convolution.
    pub(crate) fn has_head(&self) -> bool {
        self.steps[0].op.in_chain() == InChain::Head
    }
}
