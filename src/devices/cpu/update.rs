//! The optimizers' step, in place, and the gradients' norms. Each is one pass over all of its tensors.

use super::lanes::{edit, sum};
use super::pool;
use super::simd::vectorized;
use super::view::{Out, View};
use crate::Result;
use crate::ops::{AdamWStep, SHRINK, SgdStep, UpdateRule};

const COST: usize = 4;

pub(super) fn sum_squares(inputs: &[View], out: &mut Out) -> Result<()> {
    let shrink = f64::from(SHRINK).powi(2);
    let inputs = inputs.iter().map(View::dense::<f32>).collect::<Result<Vec<_>>>()?;
    let mut pieces = Vec::new();
    for (number, values) in inputs.iter().enumerate() {
        pieces.extend(values.chunks(pool::per_piece(1)).map(|piece| (number, piece, 0.0)));
    }
    pool::for_each(inputs.iter().map(|values| values.len()).sum(), pieces.iter_mut(), |(_, piece, total)| {
        *total = f64::from(vectorized!(sum([*piece], |[x]| x * x)));
        if total.is_infinite() {
            *total = f64::from(sum([*piece], |[x]| (x * SHRINK) * (x * SHRINK))) / shrink;
        }
    });
    let mut totals = vec![0.0; inputs.len()];
    pieces.into_iter().for_each(|(number, _, total)| totals[number] += total);
    let results = totals.iter().copied().chain(totals.iter().map(|total| total * shrink));
    out.staged::<f32>()?.iter_mut().zip(results).for_each(|(out, result)| *out = result as f32);
    Ok(())
}

pub(super) fn update(rules: &[UpdateRule], inputs: &[View], outputs: &mut [Out]) -> Result<()> {
    let (grads, verdict) = UpdateRule::operands(rules, inputs);
    let (receipt, outputs) = outputs.split_last_mut().expect("a step has a receipt");
    let mut factor = 1.0;
    if let Some(verdict) = verdict {
        let verdict = verdict.dense::<f32>()?;
        receipt.staged()?.copy_from_slice(&verdict);
        factor = verdict[0];
    }
    if factor < 0.0 {
        return Ok(());
    }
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
        UpdateRule::Sgd(step) => vectorized!(sgd(step, factor, grad, weights, first)),
        UpdateRule::AdamW(step) => vectorized!(adamw(step, factor, grad, weights, first, second)),
    });
    Ok(())
}

#[inline(always)]
fn sgd(step: SgdStep, factor: f32, grads: &[f32], weights: &mut [f32], velocities: &mut [f32]) {
    let decayed = |grad: f32, weight: f32| {
        if step.weight_decay == 0.0 { grad * factor } else { grad * factor + weight * step.weight_decay }
    };
    if velocities.is_empty() {
        return edit(weights, [grads], |weight, [grad]| weight - decayed(grad, weight) * step.rate);
    }
    for ((weight, velocity), &grad) in weights.iter_mut().zip(velocities).zip(grads) {
        let grad = decayed(grad, *weight);
        *velocity = *velocity * step.momentum + grad;
        *weight -= if step.nesterov { grad + *velocity * step.momentum } else { *velocity } * step.rate;
    }
}

#[inline(always)]
fn adamw(step: AdamWStep, factor: f32, grads: &[f32], weights: &mut [f32], first: &mut [f32], second: &mut [f32]) {
    for (((weight, first), second), &grad) in weights.iter_mut().zip(first).zip(second).zip(grads) {
        let grad = grad * factor;
        *first += (grad - *first) * step.blend[0];
        *second = *second * (1.0 - step.blend[1]) + grad * grad * step.blend[1];
        *weight = *weight * step.shrink - *first * step.step_size / (second.sqrt() * step.correction + step.eps);
    }
}
