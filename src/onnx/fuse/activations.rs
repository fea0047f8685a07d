//! GELU, exact and by `tanh`, and SiLU. Each is `x` times a gate, in any order of multiplication.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use super::pattern::{Match, Matcher};
use crate::Tensor;
use crate::onnx::graph::{Id, Node};

/// The gate's input, the constant that the product must have, and the activation's name and operation.
type Gate = (Id, f64, &'static str, fn(&Tensor) -> Tensor);

pub(super) fn activation(matcher: &Matcher, node: &Node) -> Option<Match> {
    matcher.maker(node.outputs[0], "Mul")?;
    let whole = node.outputs[0];
    let factors = matcher.product(whole, None).factors;
    factors.into_iter().find_map(|gate| {
        let (x, coefficient, name, apply) =
            silu(matcher, gate).or_else(|| gelu(matcher, gate)).or_else(|| gelu_tanh(matcher, gate))?;
        let product = matcher.product(whole, Some(x));
        (product.is(coefficient, &[x, gate]) || product.is(coefficient, &[gate, x])).then(|| {
            // A constant with one dimension would give that to a single number.
            Match::new(name, [x], move |call| {
                let x = call.tensor(0)?;
                Ok((x.rank() > 0 && x.dtype().is_float()).then(|| apply(&x)))
            })
        })
    })
}

/// `sigmoid(x)`.
fn silu(matcher: &Matcher, gate: Id) -> Option<Gate> {
    matcher.inputs(gate, "Sigmoid").map(|[x]| (x, 1.0, "Silu", Tensor::silu as _))
}

/// The argument in `1 + function(argument)`.
fn argument(matcher: &Matcher, gate: Id, function: &str) -> Option<Id> {
    let (result, _) = matcher.plus_number(gate).filter(|&(_, number)| number == 1.0)?;
    matcher.inputs(result, function).map(|[argument]| argument)
}

/// The value that this one is a multiple of.
fn unscaled(matcher: &Matcher, id: Id, coefficient: f64) -> Option<Id> {
    let inputs = matcher.inputs::<2>(id, "Mul").or_else(|| matcher.inputs(id, "Div"))?;
    inputs.into_iter().find(|&x| matcher.product(id, Some(x)).is(coefficient, &[x]))
}

/// `1 + erf(x / √2)`.
fn gelu(matcher: &Matcher, gate: Id) -> Option<Gate> {
    Some((unscaled(matcher, argument(matcher, gate, "Erf")?, FRAC_1_SQRT_2)?, 0.5, "Gelu", Tensor::gelu))
}

/// `1 + tanh(√(2/π) (x + 0.044715 x³))`.
fn gelu_tanh(matcher: &Matcher, gate: Id) -> Option<Gate> {
    let sum = unscaled(matcher, argument(matcher, gate, "Tanh")?, FRAC_2_PI.sqrt())?;
    let x = matcher.either(sum, "Add", |x, cube| matcher.product(cube, Some(x)).is(0.044715, &[x; 3]).then_some(x))?;
    Some((x, 0.5, "Gelu", Tensor::gelu_tanh))
}
