//! The optimizers' step, in place, and the gradients' norms. Each is one pass over all of its tensors.

use super::lanes::{edit, sum};
use super::pool;
use super::simd::vectorized;
use super::view::{Out, Scratch, View};
use crate::Result;
use crate::ops::{AdamWStep, DType, SHRINK, SgdStep, UpdateRule};

const COST: usize = 4;

pub(super) fn sum_squares(inputs: &[View], out: &mut Out) -> Result<()> {
    let shrink = f64::from(SHRINK).powi(2);
    let step = pool::per_piece(1);
    let mut pieces = Vec::new();
    for (number, input) in inputs.iter().enumerate() {
        let len = input.layout.elements();
        pieces.extend((0..len).step_by(step).map(|start| (number, start..len.min(start + step), 0.0)));
    }
    let work = inputs.iter().map(|input| input.layout.elements()).sum();
    pool::try_for_each(work, pieces.iter_mut(), |(number, range, total)| {
        let input = inputs[*number];
        let mut converted;
        let piece = match (input.dtype == DType::F32).then(|| input.contiguous::<f32>()).flatten() {
            Some(values) => &values[range.clone()],
            None => {
                converted = Scratch::<f32>::new(range.len())?;
                input.with_layout(&input.layout.coalesce()).read(range.start, &mut converted);
                &converted[..]
            }
        };
        *total = f64::from(vectorized!(sum([piece], |[x]| x * x)));
        if total.is_infinite() {
            *total = f64::from(sum([piece], |[x]| (x * SHRINK) * (x * SHRINK))) / shrink;
        }
        Ok(())
    })?;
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
    let grads = grads.iter().map(View::dense::<f32>).collect::<Result<Vec<_>>>()?;
    let mut state = outputs.iter_mut().map(Out::loaded::<f32>).collect::<Result<Vec<_>>>()?;
    // This comes after the allocations, so that a step which changes nothing still shows whether one could be taken.
    if factor < 0.0 {
        return Ok(());
    }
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
        UpdateRule::Assign => weights.copy_from_slice(grad),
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
