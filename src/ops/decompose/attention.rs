//! Attention and rotary position embedding.

use super::rows::softmax_backward;
use super::term::Term;
use crate::ops::{AttentionOp, BinaryOp, DType, ReduceOp, RopeLayout, UnaryOp};

/// Splits the heads of `x` as `[batch, key heads, heads that share each, ..]`, so that keys broadcast.
fn grouped<'a>(x: Term<'a>, key: Term) -> Term<'a> {
    let [batch, heads, length, width] = x.shape().array();
    let shared = key.shape()[1];
    x.reshape(&[batch, shared, heads / shared.max(1), length, width])
}

/// Swaps the heads and the tokens of four dimensions.
fn swapped(x: Term) -> Term {
    x.view(x.layout.transpose(1, 2))
}

/// Grouped values for the heads and tokens of `model`, as `[batch, length, heads, width]`.
fn by_token<'a>(x: Term<'a>, model: Term) -> Term<'a> {
    swapped(x.reshape(&model.shape().with(3, x.shape()[x.last()])))
}

/// How much each query attends to each key, and the log-sum-exp of its scores. Both are grouped.
fn weights<'a>(settings: &AttentionOp, inputs: &[Term<'a>]) -> [Term<'a>; 2] {
    let query = inputs[0];
    let key = inputs[1];
    let queries = query.shape()[2];
    let keys = key.shape()[2];
    let mut scores = grouped(query, key).matmul(grouped(key, key).t()) * settings.scale;
    if keys == 0 {
        return [scores, scores.sum(&[4])];
    }
    if let Some(&mask) = inputs.get(3) {
        let is_boolean = mask.dtype == DType::Bool;
        let added = if is_boolean { mask.full(&[], f32::NEG_INFINITY).replace(mask, 0.0) } else { mask };
        scores = scores + grouped(added.expand(&query.shape().with(3, keys)), key);
    }
    if settings.causal {
        let last_seen = key.iota(keys as i64 - queries as i64, &[queries, 1]);
        scores = scores.replace(key.iota(0, &[keys]).binary(BinaryOp::Gt, last_seen), f32::NEG_INFINITY);
    }
    let peak = scores.reduce(ReduceOp::Max, &[4]);
    let blind = peak.scalar(BinaryOp::Eq, f32::NEG_INFINITY);
    let powers = (scores - peak).unary(UnaryOp::Exp);
    let total = powers.sum(&[4]);
    [powers / total, peak + total.unary(UnaryOp::Log)].map(|result| result.replace(blind, 0.0))
}

fn dropped<'a>(settings: &AttentionOp, weights: Term<'a>) -> Term<'a> {
    settings.dropout.map_or(weights, |dropout| weights.dropout(&dropout))
}

pub(in crate::ops) fn forward<'a>(settings: &AttentionOp, inputs: &[Term<'a>]) -> Vec<Term<'a>> {
    let [weights, log_sums] = weights(settings, inputs);
    vec![by_token(dropped(settings, weights).matmul(grouped(inputs[2], inputs[1])), inputs[0]), log_sums]
}

pub(in crate::ops) fn backward<'a>(settings: &AttentionOp, grad: Term<'a>, inputs: &[Term<'a>]) -> Vec<Term<'a>> {
    let [grad, query, key, value] = [swapped(grad), inputs[0], inputs[1], inputs[2]].map(|x| grouped(x, inputs[1]));
    let [weights, _] = weights(settings, inputs);
    let scores = softmax_backward(dropped(settings, grad.matmul(value.t())), weights, weights.last(), false);
    let scaled = scores * settings.scale;
    vec![
        by_token(scaled.matmul(key), inputs[0]),
        by_token(scaled.t().matmul(query).sum(&[2]), inputs[1]),
        by_token(dropped(settings, weights).t().matmul(grad).sum(&[2]), inputs[2]),
        scores,
    ]
}

pub(in crate::ops) fn rope<'a>(layout: RopeLayout, inputs: &[Term<'a>]) -> Term<'a> {
    let x = inputs[0];
    let [rows, width, _] = x.shape().around(x.last());
    let (shape, dim) = match layout {
        RopeLayout::Halves => ([rows, 2, width / 2], 1),
        RopeLayout::Interleaved => ([rows, width / 2, 2], 2),
    };
    let pairs = x.reshape(&shape);
    let [a, b] = [0, 1].map(|member| pairs.narrow(dim, member, 1));
    let [cos, sin] = [1, 2].map(|table| inputs[table].expand(&x.shape().with(x.last(), width / 2)).reshape(&a.shape()));
    Term::concat(&[a * cos - b * sin, b * cos + a * sin], dim)
}
