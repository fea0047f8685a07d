//! The optimizers' step: one pass over all parameters and their state, in place.

use super::pool;
use super::simd::vectorized;
use super::view::{Out, View};
use crate::Result;
use crate::ops::{AdamWStep, SgdStep, UpdateRule};

const COST: usize = 4;

pub(super) fn update(rules: &[UpdateRule], grads: &[View], outputs: &mut [Out]) -> Result<()> {
    let grads = grads.iter().map(View::dense::<f32>).collect::<Result<Vec<_>>>()?;
    let mut state = outputs.iter_mut().map(Out::loaded::<f32>).collect::<Result<Vec<_>>>()?;
    let (piece, mut state, mut pieces) = (pool::per_piece(COST), state.iter_mut(), Vec::new());
    for (rule, grad) in rules.iter().zip(&grads) {
        let mut tensors: Vec<_> = state.by_ref().take(rule.tensors()).map(|values| values.chunks_mut(piece)).collect();
        for grad in grad.chunks(piece) {
            let parts = std::array::from_fn(|i| tensors.get_mut(i).and_then(Iterator::next).unwrap_or_default());
            pieces.push((rule, grad, parts));
        }
    }
    let work = COST * grads.iter().map(|grad| grad.len()).sum::<usize>();
    pool::for_each(work, pieces.into_iter(), |(rule, grad, [weights, first, second])| match *rule {
        UpdateRule::Sgd(step) => vectorized!(sgd(step, grad, weights, first)),
        UpdateRule::AdamW(step) => vectorized!(adamw(step, grad, weights, first, second)),
    });
    Ok(())
}

#[inline(always)]
fn sgd(step: SgdStep, grads: &[f32], weights: &mut [f32], velocities: &mut [f32]) {
    let decayed =
        |grad: f32, weight: f32| if step.weight_decay == 0.0 { grad } else { grad + weight * step.weight_decay };
    if velocities.is_empty() {
        return super::lanes::edit(weights, [grads], |weight, [grad]| weight - decayed(grad, weight) * step.rate);
    }
    for ((weight, velocity), &grad) in weights.iter_mut().zip(velocities).zip(grads) {
        let grad = decayed(grad, *weight);
        *velocity = *velocity * step.momentum + grad;
        *weight -= if step.nesterov { grad + *velocity * step.momentum } else { *velocity } * step.rate;
    }
}

#[inline(always)]
fn adamw(step: AdamWStep, grads: &[f32], weights: &mut [f32], first: &mut [f32], second: &mut [f32]) {
    for (((weight, first), second), &grad) in weights.iter_mut().zip(first).zip(second).zip(grads) {
        *first += (grad - *first) * step.blend[0];
        *second = *second * (1.0 - step.blend[1]) + grad * grad * step.blend[1];
        *weight = *weight * step.shrink - *first * step.step_size / (second.sqrt() * step.correction + step.eps);
    }
}
