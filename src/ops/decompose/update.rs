//! The optimizers' step.

use super::term::Term;
use crate::ops::{UnaryOp, UpdateRule};

pub(in crate::ops) fn update<'a>(rules: &[UpdateRule], inputs: &[Term<'a>]) -> Vec<Term<'a>> {
    let (state, grads) = inputs.split_at(inputs.len() - rules.len());
    let mut results = Vec::new();
    for (rule, &grad) in rules.iter().zip(grads) {
        let old = &state[results.len()..];
        match *rule {
            UpdateRule::Sgd(step) => {
                let grad = if step.weight_decay == 0.0 { grad } else { grad + old[0] * step.weight_decay };
                if step.momentum == 0.0 {
                    results.push(old[0] - grad * step.rate);
                } else {
                    let velocity = old[1] * step.momentum + grad;
                    let direction = if step.nesterov { grad + velocity * step.momentum } else { velocity };
                    results.extend([old[0] - direction * step.rate, velocity]);
                }
            }
            UpdateRule::AdamW(step) => {
                let first = old[1] + (grad - old[1]) * step.blend[0];
                let second = old[2] * (1.0 - step.blend[1]) + grad * grad * step.blend[1];
                let spread = second.unary(UnaryOp::Sqrt) * step.correction + step.eps;
                results.extend([old[0] * step.shrink - first * step.step_size / spread, first, second]);
            }
        }
    }
    results.push(inputs[0].full(&[0], 0.0));
    results
}
