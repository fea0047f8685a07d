//! The optimizers' step, and the gradients' norms.

use super::term::Term;
use crate::ops::{BinaryOp, SHRINK, UnaryOp, UpdateRule};

pub(in crate::ops) fn sum_squares<'a>(inputs: &[Term<'a>]) -> Term<'a> {
    let sum = |x: Term<'a>| (x * x).reshape(&[1, x.shape().elements()]).sum(&[1]);
    let columns: Vec<Term> = inputs.iter().map(|&x| Term::concat(&[sum(x), sum(x * SHRINK)], 0)).collect();
    Term::concat(&columns, 1)
}

pub(in crate::ops) fn update<'a>(rules: &[UpdateRule], inputs: &[Term<'a>]) -> Vec<Term<'a>> {
    let (grads, verdict) = UpdateRule::operands(rules, inputs);
    let factor = verdict.map(|verdict| verdict.narrow(0, 0, 1).reshape(&[]));
    let mut results = Vec::new();
    for (rule, &given) in rules.iter().zip(grads) {
        let old = &inputs[results.len()..];
        let grad = factor.map_or(given, |factor| given * factor);
        match *rule {
            UpdateRule::Assign => results.push(given),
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
    if let Some(skips) = factor.map(|factor| factor.scalar(BinaryOp::Lt, 0.0)) {
        results.iter_mut().zip(inputs).for_each(|(new, &old)| *new = new.unless(skips, old));
    }
    results.push(verdict.copied().unwrap_or_else(|| inputs[0].full(&[0], 0.0)));
    results
}
