//! What optimizers need: changes to state, which leave it as it was if they fail, and operations on many tensors at once.

use super::launch::{apply, apply_on};
use super::{Tensor, operation};
use crate::DType;
use crate::ops::{Op, UpdateRule};

impl Tensor {
    /// `new`, of the same shape, in this tensor's dtype; or this tensor's own values if `new` fails.
    pub(crate) fn replaced_by(&self, new: &Tensor) -> Tensor {
        let old = self.detach().into_dense();
        let replaced = apply(Op::Replace, &[&old, &new.detach().cast(self.dtype())]);
        replaced.ok().filter(|replaced| replaced.slot().is_ok()).unwrap_or(old)
    }

    /// Floats on one device, each converted to `dtype`. They are not tracked.
    #[track_caller]
    pub(crate) fn cast_all(tensors: &[&Tensor], dtype: DType) -> Vec<Tensor> {
        let mut converted = Vec::new();
        if tensors.is_empty() {
            return converted;
        }
        let first = operation("cast", &[], || {
            converted = apply_on(tensors[0].device(), Op::CastAll(dtype), tensors, &[])?.into_vec();
            Ok(converted[0].clone())
        });
        if first.slot().is_ok() { converted } else { vec![first; tensors.len()] }
    }

    /// See [`Op::SumSquares`]. The tensors are on one device, and there is at least one.
    #[track_caller]
    pub(crate) fn sum_squares(tensors: &[Tensor]) -> Tensor {
        operation("gradient norms", &[], || apply(Op::SumSquares, &tensors.iter().collect::<Vec<_>>()))
    }

    /// Updates dense parameters, each followed by its state in `state`, in place where they have no other handle.
    ///
    /// Returns the new state and a receipt. If the receipt fails, so that the step did not happen, the new state
    /// has the old values. See [`Op::Update`] for the verdict.
    #[track_caller]
    pub(crate) fn update(
        rules: Vec<UpdateRule>,
        state: Vec<Tensor>,
        grads: &[Tensor],
        verdict: Option<&Tensor>,
    ) -> (Vec<Tensor>, Tensor) {
        let mut updated = Vec::new();
        let receipt = operation("optimizer step", &[], || {
            let inputs: Vec<&Tensor> = state.iter().chain(grads).chain(verdict).collect();
            updated = apply_on(inputs[0].device(), Op::Update(rules), &inputs, &vec![true; state.len()])?.into_vec();
            Ok(updated.swap_remove(state.len()))
        });
        (if receipt.slot().is_ok() { updated } else { state }, receipt)
    }
}
