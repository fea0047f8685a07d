//! Layer norm, RMS norm and log-softmax, as they are written with reductions.

use super::pattern::{Match, Matcher};
use crate::onnx::call::position;
use crate::onnx::graph::{Id, Node};
use crate::onnx::operators;

/// `x / sqrt(mean(x²) + eps)`, where `x` may have had its mean taken off.
#[derive(Clone)]
struct Norm {
    x: Id,
    is_centred: bool,
    eps: f64,
    /// Of each mean. They must turn out to be the last dimension.
    axes: Vec<i64>,
}

pub(super) fn norm(matcher: &Matcher, node: &Node) -> Option<Match> {
    let weight = |id: Id| Some(id).filter(|&id| matcher.facts(id).is_invariant && matcher.number(id).is_none());
    let only_here = |id: Id| Some(id).filter(|&id| matcher.readers(id) == 1);
    let scaled = |id| matcher.either(id, "Mul", |y, scale| Some((normalized(matcher, only_here(y)?)?, weight(scale)?)));
    let shifted = |id| {
        let found = matcher.either(id, "Add", |y, bias| Some((scaled(only_here(y)?)?, weight(bias)?)));
        found.filter(|((norm, _), _)| norm.is_centred)
    };
    let whole = node.outputs[0];
    let (norm, scale, bias) = shifted(whole)
        .map(|((norm, scale), bias)| (norm, Some(scale), Some(bias)))
        .or_else(|| scaled(whole).map(|(norm, scale)| (norm, Some(scale), None)))
        .or_else(|| normalized(matcher, whole).map(|norm| (norm, None, None)))?;
    let op_type = if norm.is_centred { "LayerNormalization" } else { "RMSNormalization" };
    Some(Match::new(op_type, [Some(norm.x), scale, bias], move |call| {
        let (x, affine) = (call.tensor(0)?, [call.optional_tensor(1)?, call.optional_tensor(2)?]);
        let is_suited = x.dtype().is_float()
            && norm.axes.iter().all(|&axis| position(axis, x.rank()).is_some_and(|dim| dim + 1 == x.rank()))
            && affine.iter().flatten().all(|values| values.shape() == &x.shape()[x.rank() - 1..]);
        Ok(is_suited.then(|| operators::normalize(&x, x.rank() - 1, norm.is_centred, affine, norm.eps)))
    }))
}

fn normalized(matcher: &Matcher, id: Id) -> Option<Norm> {
    let inverted = |id| {
        let by_division = matcher.inputs(id, "Div").filter(|&[one, _]| matcher.number(one) == Some(1.0));
        by_division.map(|[_, root]| root).or(matcher.inputs(id, "Reciprocal").map(|[root]| root))
    };
    let quotient = matcher.inputs(id, "Div").map(|[x, root]| (x, root));
    let (x, root) = quotient.or_else(|| matcher.either(id, "Mul", |x, inverse| Some((x, inverted(inverse)?))))?;
    let [sum] = matcher.inputs(root, "Sqrt")?;
    let (mean_square, eps) = matcher.plus_number(sum)?;
    let (squares, axis) = matcher.reduced(mean_square, "ReduceMean")?;
    // Some exporters cast to `f32` before they square, as the fused operation does.
    let is_square_of = |base| matcher.product(squares, Some(base)).is(1.0, &[base; 2]);
    let base = matcher.maker(squares, "Pow").or(matcher.maker(squares, "Mul"))?.input(0)?;
    (is_square_of(base) && (base == x || matcher.before_cast(base) == Some(x))).then_some(())?;
    let centred = || {
        let [source, mean] = matcher.inputs(x, "Sub")?;
        let (_, own_axis) = matcher.reduced(mean, "ReduceMean").filter(|&(averaged, _)| averaged == source)?;
        Some(Norm { x: source, is_centred: true, eps, axes: vec![axis, own_axis] })
    };
    centred().or(Some(Norm { x, is_centred: false, eps, axes: vec![axis] }))
}

/// `shifted - log(sum(exp(shifted)))`, where `shifted` is `x - max(x)`.
pub(super) fn log_softmax(matcher: &Matcher, node: &Node) -> Option<Match> {
    let [shifted, log] = matcher.inputs(node.outputs[0], "Sub")?;
    let [sum] = matcher.inputs(log, "Log")?;
    let (powers, axis) = matcher.reduced(sum, "ReduceSum")?;
    let [x, max] = matcher.inputs(shifted, "Sub")?;
    (matcher.inputs(powers, "Exp")? == [shifted] && matcher.reduced(max, "ReduceMax")? == (x, axis)).then_some(())?;
    Some(Match::new("LogSoftmax", [x], move |call| {
        Ok(Some(operators::log_softmax(&call.tensor(0)?, call.axis(axis)?)))
    }))
}
