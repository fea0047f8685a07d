//! The optimizers' step, on libtorch's fused kernels, which take many parameters at once.

use tch::{Kind, Tensor};

use super::Outcome;
use super::bindings::kernels;
use super::convert::{beside, explain, full};
use super::lists::{cast_all, copy_all};
use crate::Result;
use crate::error::error;
use crate::ops::UpdateRule;

/// A step that has all the memory that it needs.
struct Step {
    /// For each rule, rows of a gradient, a weight and its state.
    batches: Vec<(UpdateRule, Vec<Tensor>)>,
    /// Each weight of a half type, and the `f32` copy that is updated in its place.
    rounded: Vec<[Tensor; 2]>,
    /// Holds 1 if the kernels are to do nothing.
    skip: Option<Tensor>,
    endless: Tensor,
}

/// Updates `state` in place. With `stays_on_device` the kernels follow the verdict, and otherwise the host reads it.
pub(super) fn update(
    rules: &[UpdateRule],
    (grads, verdict): (&[Tensor], Option<&Tensor>),
    state: &[Tensor],
    stays_on_device: bool,
) -> Result<()> {
    let mut factor = verdict.map(|verdict| verdict.f_select(0, 0)).transpose().map_err(explain)?;
    if !stays_on_device && let Some(number) = &factor {
        match number.f_double_value(&[]).map_err(explain)? {
            1.0 => factor = None,
            number if number < 0.0 => return Ok(()),
            _ => {}
        }
    }
    let step = Step::new(rules, grads, state, factor.as_ref(), stays_on_device).map_err(explain)?;
    // A step cannot be taken back, and must not be left half done.
    step.take().map_err(|cause| {
        error!(DeviceLost, "the device is lost, in the middle of an optimizer step: {}", explain(cause))
    })
}

impl Step {
    fn new(
        rules: &[UpdateRule],
        grads: &[Tensor],
        state: &[Tensor],
        factor: Option<&Tensor>,
        may_skip: bool,
    ) -> Outcome<Self> {
        let mut grads = cast_all(grads, Kind::Float, true)?;
        // The kernels' own `grad_scale` would write to the gradients, which are not ours to change.
        if let Some(factor) = factor {
            grads = kernels::scale_all(&grads, factor)?;
        }
        let exact = cast_all(state, Kind::Float, true)?;
        let halves = state.iter().zip(&exact).filter(|(own, _)| own.kind() != Kind::Float);
        let rounded = halves.map(|(own, exact)| [own.shallow_clone(), exact.shallow_clone()]).collect();

        let mut batches: Vec<(UpdateRule, Vec<Tensor>)> = Vec::new();
        let mut exact = exact.into_iter();
        for (rule, grad) in rules.iter().zip(grads) {
            let row = [grad].into_iter().chain(exact.by_ref().take(rule.tensors()));
            match batches.iter_mut().find(|(other, _)| other == rule) {
                Some((_, rows)) => rows.extend(row),
                None => batches.push((*rule, row.collect())),
            }
        }
        let skip = |factor: &Tensor| factor.f_lt_tensor(&beside(factor, 0)?)?.f_to_kind(Kind::Float);
        let skip = factor.filter(|_| may_skip).map(skip).transpose()?;
        Ok(Self { batches, rounded, skip, endless: full(&[1], 1e30, (Kind::Float, state[0].device()))? })
    }

    fn take(self) -> Outcome<()> {
        self.batches.iter().try_for_each(|(rule, rows)| match *rule {
            UpdateRule::Sgd(step) => kernels::sgd(step, rows, self.skip.as_ref()),
            UpdateRule::AdamW(step) => kernels::adamw(step, rows, &self.endless, self.skip.as_ref()),
            UpdateRule::Assign => unreachable!("a step that assigns is decomposed"),
        })?;
        copy_all(&self.rounded)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::{AdamWStep, SgdStep};

    /// The CPU's kernels take the same arguments as CUDA's.
    #[test]
    fn kernels_that_follow_a_verdict_do_as_the_host_does_and_leave_the_gradients_alone() -> Result<()> {
        let rules = [
            UpdateRule::Sgd(SgdStep { rate: 0.5, momentum: 0.5, weight_decay: 0.0, nesterov: false }),
            UpdateRule::AdamW(AdamWStep { shrink: 0.9, blend: [0.1, 0.2], step_size: 0.1, correction: 1.0, eps: 0.1 }),
        ];
        let values = |tensors: &[Tensor]| tensors.iter().map(|x| x.double_value(&[0])).collect::<Vec<_>>();
        let stepped = |factor: f32, stays_on_device| {
            let mut state = [1f32; 5].map(|value| Tensor::from_slice(&[value]));
            state[0] = state[0].to_kind(Kind::BFloat16);
            let grads = [4f32; 2].map(|value| Tensor::from_slice(&[value]));
            update(&rules, (&grads, Some(&Tensor::from_slice(&[factor, 7.0]))), &state, stays_on_device)?;
            assert_eq!(values(&grads), [4.0; 2]);
            Ok::<_, crate::Error>(values(&state))
        };
        assert_eq!(stepped(-1.0, true)?, [1.0; 5]);
        assert_eq!(stepped(0.5, true)?[..2], [-0.25, 2.5]);
        for factor in [-1.0, 0.0, 0.5, 1.0] {
            assert_eq!(stepped(factor, true)?, stepped(factor, false)?);
        }
        Ok(())
    }
}
