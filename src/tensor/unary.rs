//! Functions of each element.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::autograd::any_tracked;
use super::launch::apply;
use super::{Tensor, operation};
use crate::error::ensure;
use crate::ops::{BinaryOp, Op, UnaryOp};
use crate::{DType, Result};

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident => $op:ident,)*) => {
        impl Tensor {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $name(&self) -> Tensor {
                operation(stringify!($name), &[self], || unary(UnaryOp::$op, self))
            }
        )*}
    };
}

functions! {
    /// The negative, also written `-x`.
    neg => Neg,
    /// The absolute value.
    abs => Abs,
    /// -1, 0 or 1. NaN gives 0.
    sign => Sign,
    /// Rounds down.
    floor => Floor,
    /// Rounds up.
    ceil => Ceil,
    /// Rounds to the nearest whole number, and a tie to the even one.
    round => Round,
    /// `e` to this power.
    exp => Exp,
    /// `exp(x) - 1`, accurate near zero.
    expm1 => Expm1,
    /// The natural logarithm.
    log => Log,
    /// `log(1 + x)`, accurate near zero.
    log1p => Log1p,
    /// The square root.
    sqrt => Sqrt,
    /// One over the square root.
    rsqrt => Rsqrt,
    /// `1 / x`.
    reciprocal => Reciprocal,
    /// The sine, of radians.
    sin => Sin,
    /// The cosine, of radians.
    cos => Cos,
    /// The angle in radians that has this tangent.
    atan => Atan,
    /// The hyperbolic tangent.
    tanh => Tanh,
    /// The error function.
    erf => Erf,
    /// `1 / (1 + exp(-x))`.
    sigmoid => Sigmoid,
    /// `max(x, 0)`.
    relu => Relu,
    /// `x * sigmoid(x)`.
    silu => Silu,
    /// The Gaussian error linear unit, exactly.
    gelu => Gelu,
    /// The Gaussian error linear unit, in the approximation by `tanh` that GPT-2 uses.
    gelu_tanh => GeluTanh,
    /// `clamp(x + 3, 0, 6) / 6`.
    hardsigmoid => Hardsigmoid,
    /// `x * hardsigmoid(x)`.
    hardswish => Hardswish,
}

impl Tensor {
    /// Which elements are NaN.
    #[track_caller]
    pub fn isnan(&self) -> Tensor {
        operation("isnan", &[self], || Ok(self.ne(self)))
    }

    /// Which elements are infinite.
    #[track_caller]
    pub fn isinf(&self) -> Tensor {
        operation("isinf", &[self], || Ok(self.detach().cast(self.dtype().or_f32()).abs().eq(f32::INFINITY)))
    }

    /// Which elements are zero or false.
    #[track_caller]
    pub fn logical_not(&self) -> Tensor {
        operation("logical_not", &[self], || Ok(self.eq(false)))
    }
}

fn unary(op: UnaryOp, x: &Tensor) -> Result<Tensor> {
    use UnaryOp::*;
    if op == Sign && x.dtype() == DType::Bool {
        return Ok(x.clone());
    }
    ensure!(!op.keeps_integers() || x.dtype() != DType::Bool, DType, "not defined for bool");
    if !op.keeps_integers() && !x.dtype().is_float() {
        return unary(op, &x.cast(DType::F32));
    }
    let y = apply(Op::Unary(op), &[x])?;
    Ok(match op {
        _ if !x.is_tracked() => y,
        Neg => y.record(&[x], [], |_, grad, []| Ok(-grad)),
        Sign | Floor | Ceil | Round => y.record(&[x], [], |_, grad, []| Ok(grad.zeros_like())),
        Relu | Exp | Sqrt | Rsqrt | Reciprocal | Tanh | Sigmoid => {
            y.record(&[x], [&y], move |_, grad, [y]| from_output(op, grad, y))
        }
        _ => y.record(&[x], [x], move |_, grad, [x]| from_input(op, grad, x)),
    })
}

fn from_output(op: UnaryOp, grad: &Tensor, y: &Tensor) -> Result<Tensor> {
    let fused = |op| apply(Op::Binary(op), &[grad, y]);
    let is_tracked = any_tracked([grad, y]);
    match op {
        UnaryOp::Relu if is_tracked => Ok(grad.masked_fill(&y.le(0), 0).flat_in(y)),
        UnaryOp::Tanh if is_tracked => Ok(grad * (1.0 - y.cast(DType::F32).pow(2))),
        UnaryOp::Sigmoid if is_tracked => Ok(grad * ((1.0 - y.cast(DType::F32)) * y)),
        UnaryOp::Exp => Ok(grad * y),
        UnaryOp::Sqrt => Ok(grad / (y * 2)),
        UnaryOp::Rsqrt => Ok(grad * -0.5 * y.pow(3)),
        UnaryOp::Reciprocal => Ok(-grad * (y * y)),
        UnaryOp::Relu => fused(BinaryOp::ReluBackward),
        UnaryOp::Tanh => fused(BinaryOp::TanhBackward),
        UnaryOp::Sigmoid => fused(BinaryOp::SigmoidBackward),
        _ => unreachable!("the gradient of {op:?} does not follow from its output"),
    }
}

fn from_input(op: UnaryOp, grad: &Tensor, x: &Tensor) -> Result<Tensor> {
    let fused = |op| apply(Op::Binary(op), &[grad, x]);
    let is_tracked = any_tracked([grad, x]);
    let wide = || x.cast(DType::F32);
    match op {
        UnaryOp::Silu | UnaryOp::Gelu | UnaryOp::GeluTanh if is_tracked => Ok(grad * gated_slope(op, &wide())),
        UnaryOp::Hardsigmoid if is_tracked => Ok(x.detach().abs().lt(3).where_cond(grad / 6, 0).flat_in(x)),
        UnaryOp::Hardswish if is_tracked => {
            Ok(x.le(-3).where_cond(0, x.lt(3).where_cond((wide() / 3 + 0.5) * grad, grad)))
        }
        UnaryOp::Expm1 => Ok(wide().exp() * grad),
        UnaryOp::Atan => Ok(grad / (wide().pow(2) + 1)),
        UnaryOp::Abs => Ok(grad * x.sign()),
        UnaryOp::Log => Ok(grad / x),
        UnaryOp::Log1p => Ok(grad / (x + 1)),
        UnaryOp::Sin => Ok(grad * x.cos()),
        UnaryOp::Cos => Ok(-grad * x.sin()),
        UnaryOp::Erf => Ok((-x * x).exp() * FRAC_2_SQRT_PI * grad),
        UnaryOp::Silu => fused(BinaryOp::SiluBackward),
        UnaryOp::Gelu => fused(BinaryOp::GeluBackward),
        UnaryOp::GeluTanh => fused(BinaryOp::GeluTanhBackward),
        UnaryOp::Hardsigmoid => fused(BinaryOp::HardsigmoidBackward),
        UnaryOp::Hardswish => fused(BinaryOp::HardswishBackward),
        _ => unreachable!("the gradient of {op:?} does not follow from its input"),
    }
}

/// The derivative of an activation that is `x * gate(x)`.
fn gated_slope(op: UnaryOp, x: &Tensor) -> Tensor {
    const CUBIC: f64 = 0.044715;
    /// The root of `2 / pi`.
    const SCALE: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    let (gate, gate_slope) = match op {
        UnaryOp::Silu => {
            let gate = x.sigmoid();
            (gate.clone(), (1.0 - &gate) * gate)
        }
        UnaryOp::Gelu => (((x * FRAC_1_SQRT_2).erf() + 1) * 0.5, (x * x * -0.5).exp() * (0.5 * SCALE)),
        _ => {
            let gate = ((x * x * CUBIC + 1) * x * (2.0 * SCALE)).sigmoid();
            (gate.clone(), (1.0 - &gate) * gate * (x * x * (3.0 * CUBIC) + 1) * (2.0 * SCALE))
        }
    };
    gate + x * gate_slope
}
