//! Changes to the state of optimizers and caches, which leave it as it was if they fail, and operations on many tensors
//! at once.

use super::launch::{apply, apply_donating, apply_on};
use super::{Tensor, operation};
use crate::ops::{Append, Dims, Layout, Op, Spec, UpdateRule};
use crate::{DType, Result};

impl Tensor {
    /// `new`, of the same shape, in this tensor's dtype; or this tensor's own values if `new` fails.
    pub(crate) fn replaced_by(&self, new: &Tensor) -> Tensor {
        let old = self.detach().into_dense();
        let replaced = apply(Op::Replace, &[&old, &new.detach().cast(self.dtype())]);
        replaced.ok().filter(|replaced| replaced.queued().is_ok()).unwrap_or(old)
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
        if first.queued().is_ok() { converted } else { vec![first; tensors.len()] }
    }

    /// See [`Op::SumSquares`]. The tensors are on one device, and there is at least one.
    #[track_caller]
    pub(crate) fn sum_squares(tensors: &[Tensor]) -> Tensor {
        operation("gradient norms", &[], || apply(Op::SumSquares, &tensors.iter().collect::<Vec<_>>()))
    }

    /// Updates dense parameters, each followed by its state in `state`, in place where they have no other handle.
    ///
    /// Returns a receipt. If that fails, so that the step did not happen, the state has its old values. So it does
    /// after a panic. See [`Op::Update`] for the verdict.
    #[track_caller]
    pub(crate) fn update(
        rules: Vec<UpdateRule>,
        state: &mut Vec<Tensor>,
        grads: &[Tensor],
        verdict: Option<&Tensor>,
    ) -> Tensor {
        operation("optimizer step", &[], || {
            let inputs: Vec<&Tensor> = state.iter().chain(grads).chain(verdict).collect();
            let mut updated = apply_on(inputs[0].device(), Op::Update(rules), &inputs, &vec![true; state.len()])?;
            let receipt = updated.swap_remove(state.len());
            if receipt.queued().is_ok() {
                *state = updated.into_vec();
            }
            Ok(receipt)
        })
    }

    /// Keeps the first `start` tokens of this cache, `[batch, heads, tokens, width]`, and writes `new` ones after them,
    /// in place unless the capacity changes. It is left as it was if that cannot be queued; see [`Op::Append`].
    pub(crate) fn append(&mut self, start: usize, new: &Tensor, capacity: usize) -> Result<()> {
        let old = self.spec();
        let output = Spec { shape: Dims::checked(&old.shape.with(Append::TOKENS, capacity))?, ..old };
        let appended = apply_donating(Op::Append(Box::new(Append { start, output })), &[self, new], &[true])?;
        appended.queued()?;
        let added = new.shape()[Append::TOKENS];
        *self = appended.record(&[self, new], [], move |input, grad, []| match input {
            0 => {
                let kept = Layout::dense(old.shape).narrow(Append::TOKENS, 0, start);
                Tensor::zeros(old.shape, old.dtype, grad.device()).assign(&kept, &grad.narrow(Append::TOKENS, 0, start))
            }
            _ => Ok(grad.narrow(Append::TOKENS, start, added)),
        });
        Ok(())
    }
}
