//! Each fused operation as a program of simpler ones, for engines that have no kernel for it.
//!
//! `table.rs` names each operation's formula. Formulas compute in `f32` and convert their results at the end, as the
//! fused kernels do. They are written for plainness, not speed or memory.

pub(super) mod attention;
pub(super) mod lstm;
pub(super) mod paged;
pub(super) mod products;
pub(super) mod rows;
mod term;
pub(super) mod update;
pub(super) mod windows;

use term::Builder;
pub(super) use term::Term;

use super::{DType, Layout, Op, Program, Spec};

/// The program that computes a fused operation. Its inputs are in the slots from 0 on, and lie as `inputs` says.
pub(crate) fn decompose(op: &Op, inputs: &[(DType, Layout)], outputs: &[Spec]) -> Program {
    if let Op::Chain(program) = op {
        let mut program = Program::clone(program);
        for operand in program.steps.iter_mut().flat_map(|step| &mut step.inputs) {
            if let Some(&(_, layout)) = inputs.get(operand.slot as usize) {
                operand.view = Some(layout.into());
            }
        }
        return program;
    }
    let specs: Vec<Spec> = inputs.iter().map(|&(dtype, layout)| Spec { dtype, shape: layout.shape }).collect();
    let builder = Builder::new(&specs);
    let terms = inputs.iter().enumerate().map(|(slot, &(dtype, layout))| builder.input(slot, dtype, layout));
    let widens = |term: &Term| term.dtype.is_float() && !matches!(op, Op::PagedAttention(_));
    let terms: Vec<Term> = terms.map(|term| if widens(&term) { term.cast(DType::F32) } else { term }).collect();
    let results = op.formula(&terms, outputs[0].shape);
    builder.finish(&results, outputs).without_dead_work()
}
