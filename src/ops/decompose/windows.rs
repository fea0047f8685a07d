//! Convolution and pooling.

use super::term::Term;
use crate::ops::{BinaryOp, Conv, Dims, Op, ReduceOp, Regions, Window};

fn unfold<'a>(window: &Window, image: Term<'a>) -> Term<'a> {
    image.apply(Op::Unfold(Box::new(*window)), &[])
}

/// `[n, c, a, b]` as `[n, groups, c / groups, a * b]`.
fn grouped<'a>(conv: &Conv, x: Term<'a>) -> Term<'a> {
    let [n, channels, a, b] = x.shape().array();
    x.reshape(&[n, conv.groups, channels / conv.groups, a * b])
}

/// `[n, groups, a filter's size, places]`.
fn patches<'a>(conv: &Conv, image: Term<'a>) -> Term<'a> {
    let patches = unfold(&conv.window, image);
    let [n, channels, taps, places] = patches.shape().array();
    patches.reshape(&[n, conv.groups, channels / conv.groups * taps, places])
}

/// `[groups, filters in each, a filter's size]`.
fn filters<'a>(conv: &Conv, weight: Term<'a>) -> Term<'a> {
    let [_, filters, size] = weight.shape().around(0);
    weight.reshape(&[conv.groups, filters / conv.groups, size])
}

pub(in crate::ops) fn conv<'a>(conv: &Conv, inputs: &[Term<'a>], shape: Dims) -> Term<'a> {
    let y = filters(conv, inputs[1]).matmul(patches(conv, inputs[0])).reshape(&shape);
    inputs.get(2).map_or(y, |bias| y + bias.reshape(&[shape[1], 1, 1]))
}

pub(in crate::ops) fn conv_backward_input<'a>(conv: &Conv, grad: Term<'a>, weight: Term<'a>, shape: Dims) -> Term<'a> {
    let patches = filters(conv, weight).t().matmul(grouped(conv, grad));
    let taps = conv.window.kernel[0] * conv.window.kernel[1];
    let patches = patches.reshape(&[shape[0], shape[1], taps, patches.shape()[3]]);
    patches.apply(Op::Fold(Box::new(conv.window), [shape[2], shape[3]]), &[])
}

pub(in crate::ops) fn conv_backward_weight<'a>(conv: &Conv, grad: Term<'a>, image: Term<'a>) -> Term<'a> {
    grouped(conv, grad).matmul(patches(conv, image).t()).sum(&[0])
}

pub(in crate::ops) fn max_pool<'a>(window: &Window, x: Term<'a>) -> Vec<Term<'a>> {
    let patches = unfold(window, x);
    // Pixels are numbered from 1, so that padding shows as 0.
    let pixels = unfold(window, x.iota(1, &[1, 1, x.shape()[2], x.shape()[3]])).expand(&patches.shape());
    let padding = pixels.scalar(BinaryOp::Eq, 0);
    let padded = match x.dtype.is_float() {
        true => patches.replace(padding, f32::NEG_INFINITY),
        false => patches.replace(padding, x.dtype.integer_range().0),
    };
    let maxima = padded.reduce(ReduceOp::Max, &[2]);
    // As in PyTorch, the winner is the first of equal maxima, but the last NaN.
    let first = pixels.replace(padding.binary(BinaryOp::Or, padded.binary(BinaryOp::Ne, maxima)), i64::MAX);
    let last_nan = pixels.replace(padded.binary(BinaryOp::Eq, padded), 0).reduce(ReduceOp::Max, &[2]);
    let winner = last_nan.scalar(BinaryOp::Gt, 0).apply(Op::Select, &[last_nan, first.reduce(ReduceOp::Min, &[2])]);
    vec![maxima, winner.scalar(BinaryOp::Sub, 1)]
}

pub(in crate::ops) fn max_pool_backward<'a>(grad: Term<'a>, winners: Term<'a>, shape: Dims) -> Term<'a> {
    let [n, channels, rows, columns] = grad.shape().array();
    let sources = [winners, grad].map(|x| x.reshape(&[n, channels, rows * columns]));
    grad.full(&[n, channels, shape[2] * shape[3]], 0.0).apply(Op::ScatterAdd { dim: 2 }, &sources)
}

/// Averages along the height, then along the width.
pub(in crate::ops) fn avg_pool<'a>(regions: &Regions, x: Term<'a>, shape: Dims) -> Term<'a> {
    [0, 1].into_iter().fold(x, |x, axis| {
        let dim = axis + 2;
        let average = |place| {
            let (pixels, count) = regions.covered(axis, place, x.shape()[dim]);
            x.narrow(dim, pixels.start, pixels.len()).sum(&[dim]) / count as f32
        };
        Term::concat(&(0..shape[dim]).map(average).collect::<Vec<_>>(), dim)
    })
}

pub(in crate::ops) fn avg_pool_backward<'a>(regions: &Regions, grad: Term<'a>, shape: Dims) -> Term<'a> {
    [0, 1].into_iter().fold(grad, |grad, axis| {
        let dim = axis + 2;
        (0..grad.shape()[dim]).fold(grad.full(&grad.shape().with(dim, shape[dim]), 0.0), |total, place| {
            let (pixels, count) = regions.covered(axis, place, shape[dim]);
            let part = total.narrow(dim, pixels.start, pixels.len());
            total.apply(Op::Assign(Box::new(part.layout)), &[part + grad.narrow(dim, place, 1) / count as f32])
        })
    })
}

/// Each tap's indices and weights, for a result of this `[outer, len, inner]`.
fn taps<'a>(indices: Term<'a>, weights: Term<'a>, shape: [usize; 3]) -> impl Iterator<Item = [Term<'a>; 2]> {
    (0..indices.shape()[1]).map(move |tap| [indices, weights].map(|list| list.narrow(1, tap, 1).expand(&shape)))
}

pub(in crate::ops) fn resample<'a>(inputs: &[Term<'a>]) -> Term<'a> {
    let [x, indices, weights] = *inputs else { unreachable!("it has three inputs") };
    let taps = taps(indices, weights, x.shape().with(1, indices.shape()[0]).array());
    let picks: Vec<[Term; 2]> = taps.map(|[indices, weights]| [x.gather(1, indices), weights]).collect();
    picks.into_iter().map(|[pick, weights]| pick * weights).reduce(|total, term| total + term).expect("it has taps")
}

pub(in crate::ops) fn resample_backward<'a>(inputs: &[Term<'a>], shape: Dims) -> Term<'a> {
    let [grad, indices, weights] = *inputs else { unreachable!("it has three inputs") };
    taps(indices, weights, grad.shape().array()).fold(grad.full(&shape, 0.0), |total, [indices, weights]| {
        total.apply(Op::ScatterAdd { dim: 1 }, &[indices, grad * weights])
    })
}
