//! Softmax, the norms, recurrences and cross-entropy.

use super::term::Term;
use crate::ops::{BinaryOp, DType, GroupNormOp, NormOp, ReduceOp, UnaryOp};

pub(in crate::ops) fn softmax(x: Term, dim: usize, log: bool) -> Term {
    if x.shape()[dim] == 0 {
        return x;
    }
    let shifted = x - x.reduce(ReduceOp::Max, &[dim]);
    let powers = shifted.unary(UnaryOp::Exp);
    let total = powers.sum(&[dim]);
    if log { shifted - total.unary(UnaryOp::Log) } else { powers / total }
}

pub(in crate::ops) fn softmax_backward<'a>(grad: Term<'a>, y: Term<'a>, dim: usize, log: bool) -> Term<'a> {
    if log { grad - y.unary(UnaryOp::Exp) * grad.sum(&[dim]) } else { y * (grad - (grad * y).sum(&[dim])) }
}

pub(in crate::ops) fn norm<'a>(norm: NormOp, inputs: &[Term<'a>]) -> Vec<Term<'a>> {
    let x = inputs[0];
    let mean = if norm.centered { x.mean(&[1]) } else { x.full(&[0], 0.0) };
    let x = if norm.centered { x - mean } else { x };
    let scale = ((x * x).mean(&[1]) + norm.eps).unary(UnaryOp::Rsqrt);
    let y = x * scale * inputs[1];
    vec![inputs.get(2).map_or(y, |&bias| y + bias), mean, scale]
}

pub(in crate::ops) fn norm_backward<'a>(norm: NormOp, inputs: &[Term<'a>]) -> Vec<Term<'a>> {
    let grad = inputs[0];
    let [mean, scale] = [3, 4].map(|number| as_column(inputs[number]));
    let unit = if norm.centered { inputs[1] - mean } else { inputs[1] } * scale;
    let weighted = grad * inputs[2];
    let across = weighted - unit * (weighted * unit).mean(&[1]);
    let across = if norm.centered { across - weighted.mean(&[1]) } else { across };
    vec![across * scale, (grad * unit).sum(&[0])]
}

const BATCH: &[usize] = &[0, 2];

fn as_column(x: Term) -> Term {
    x.reshape(&[x.shape()[0], 1])
}

pub(in crate::ops) fn batch_norm<'a>(eps: f32, inputs: &[Term<'a>]) -> Vec<Term<'a>> {
    let mean = inputs[0].mean(BATCH);
    let centered = inputs[0] - mean;
    let variance = (centered * centered).mean(BATCH);
    let unit = centered * (variance + eps).unary(UnaryOp::Rsqrt);
    vec![unit * as_column(inputs[1]) + as_column(inputs[2]), mean, variance]
}

pub(in crate::ops) fn batch_norm_backward<'a>(eps: f32, inputs: &[Term<'a>]) -> Vec<Term<'a>> {
    let grad = inputs[0];
    let [weight, mean, variance] = [2, 3, 4].map(|number| as_column(inputs[number]));
    let scale = (variance + eps).unary(UnaryOp::Rsqrt);
    let unit = (inputs[1] - mean) * scale;
    let along = grad * unit;
    vec![(grad - grad.mean(BATCH) - unit * along.mean(BATCH)) * (scale * weight), along.sum(BATCH), grad.sum(BATCH)]
}

pub(in crate::ops) fn batch_norm_with<'a>(eps: f32, inputs: &[Term<'a>]) -> Term<'a> {
    let [weight, bias, mean, variance] = [1, 2, 3, 4].map(|number| as_column(inputs[number]));
    (inputs[0] - mean) * (weight * (variance + eps).unary(UnaryOp::Rsqrt)) + bias
}

/// `[n, c, l]` with a row for each sample's groups.
fn in_groups(norm: GroupNormOp, x: Term) -> Term {
    let [samples, channels, len] = x.shape().array();
    x.reshape(&[samples * norm.groups, channels / norm.groups * len])
}

pub(in crate::ops) fn group_norm<'a>(norm: GroupNormOp, inputs: &[Term<'a>]) -> Vec<Term<'a>> {
    let rows = in_groups(norm, inputs[0]);
    let mean = rows.mean(&[1]);
    let centered = rows - mean;
    let scale = ((centered * centered).mean(&[1]) + norm.eps).unary(UnaryOp::Rsqrt);
    let unit = (centered * scale).reshape(&inputs[0].shape());
    vec![unit * as_column(inputs[1]) + as_column(inputs[2]), mean, scale]
}

pub(in crate::ops) fn group_norm_backward<'a>(norm: GroupNormOp, inputs: &[Term<'a>]) -> Vec<Term<'a>> {
    let grad = inputs[0];
    let [weight, mean, scale] = [2, 3, 4].map(|number| as_column(inputs[number]));
    let unit = (in_groups(norm, inputs[1]) - mean) * scale;
    let weighted = in_groups(norm, grad * weight);
    let across = weighted - unit * (weighted * unit).mean(&[1]) - weighted.mean(&[1]);
    vec![across * scale, (grad * unit.reshape(&grad.shape())).sum(BATCH), grad.sum(BATCH)]
}

/// After each round, every position has taken in twice as many of the steps before it.
pub(in crate::ops) fn recurrence<'a>(dim: usize, inputs: &[Term<'a>]) -> Term<'a> {
    let len = inputs[0].shape()[dim];
    let mut factors = inputs[0];
    let mut sums = inputs.get(1).copied();
    for reach in (0..len.next_power_of_two().ilog2()).map(|round| 1 << round) {
        let earlier = |x: Term<'a>| x.narrow(dim, 0, len - reach);
        let later = |x: Term<'a>| x.narrow(dim, reach, len - reach);
        let extended = |x: Term<'a>, rest| Term::concat(&[x.narrow(dim, 0, reach), rest], dim);
        sums = sums.map(|sums| extended(sums, later(factors) * earlier(sums) + later(sums)));
        factors = extended(factors, later(factors) * earlier(factors));
    }
    sums.unwrap_or(factors)
}

/// The labels in the logits' shape, with a size of 1 for the classes, and which of them to ignore.
fn aligned_labels<'a>(logits: Term<'a>, labels: Term<'a>, ignore: i64) -> (Term<'a>, Term<'a>) {
    let labels = labels.cast(DType::I64).reshape(&logits.shape().with(1, 1));
    (labels, labels.scalar(BinaryOp::Eq, ignore))
}

pub(in crate::ops) fn cross_entropy<'a>(ignore: i64, logits: Term<'a>, labels: Term<'a>) -> Term<'a> {
    let (labels, ignored) = aligned_labels(logits, labels, ignore);
    softmax(logits, 1, true).gather(1, labels.replace(ignored, 0)).unary(UnaryOp::Neg).replace(ignored, 0.0)
}

pub(in crate::ops) fn cross_entropy_backward<'a>(ignore: i64, inputs: &[Term<'a>]) -> Term<'a> {
    let logits = inputs[1];
    let (labels, ignored) = aligned_labels(logits, inputs[2], ignore);
    let classes = logits.iota(0, &[logits.shape()[1], 1][..logits.last()]);
    let one_hot = classes.binary(BinaryOp::Eq, labels).cast(DType::F32);
    ((softmax(logits, 1, false) - one_hot) * inputs[0].reshape(&labels.shape())).replace(ignored, 0.0)
}

pub(in crate::ops) fn row_squares(x: Term) -> Term {
    (x * x).sum(&[1])
}
