//! Attention and rotary position embedding.

use super::rows::{softmax, softmax_backward};
use super::term::Term;
use crate::ops::{AttentionOp, BinaryOp, ReduceOp, RopeLayout};

/// Splits the heads of `x` as `[batch, key heads, heads that share each, ..]`, so that keys broadcast.
fn grouped<'a>(x: Term<'a>, key: Term) -> Term<'a> {
    let [batch, heads, length, width] = x.shape().array();
    let shared = key.shape()[1];
    x.reshape(&[batch, shared, heads / shared.max(1), length, width])
}

/// How much each query attends to each key, grouped.
fn weights<'a>(settings: AttentionOp, inputs: &[Term<'a>]) -> Term<'a> {
    let query = inputs[0];
    let key = inputs[1];
    let queries = query.shape()[2];
    let keys = key.shape()[2];
    let mut scores = grouped(query, key).matmul(grouped(key, key).t()) * settings.scale;
    if keys == 0 {
        return scores;
    }
    if let Some(mask) = inputs.get(3) {
        scores = scores + grouped(mask.expand(&query.shape().with(3, keys)), key);
    }
    if settings.causal {
        let last_seen = key.iota(keys as i64 - queries as i64, &[queries, 1]);
        scores = scores.replace(key.iota(0, &[keys]).binary(BinaryOp::Gt, last_seen), f32::NEG_INFINITY);
    }
    let blind = scores.reduce(ReduceOp::Max, &[4]).scalar(BinaryOp::Eq, f32::NEG_INFINITY);
    softmax(scores, false).replace(blind, 0.0)
}

pub(in crate::ops) fn forward<'a>(settings: AttentionOp, inputs: &[Term<'a>]) -> Term<'a> {
    weights(settings, inputs).matmul(grouped(inputs[2], inputs[1]))
}

pub(in crate::ops) fn backward<'a>(settings: AttentionOp, grad: Term<'a>, inputs: &[Term<'a>]) -> Vec<Term<'a>> {
    let [grad, query, key, value] = [grad, inputs[0], inputs[1], inputs[2]].map(|x| grouped(x, inputs[1]));
    let weights = weights(settings, inputs);
    let scores = softmax_backward(grad.matmul(value.t()), weights, false);
    let scaled = scores * settings.scale;
    vec![scaled.matmul(key), scaled.t().matmul(query).sum(&[2]), weights.t().matmul(grad).sum(&[2]), scores]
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
