//! Operations on each element alone.

use tch::{Kind, Tensor};

use super::Outcome;
use super::convert::{beside, copied, full, scalar, widened};
use crate::ops::{BinaryOp, Op, UnaryOp};
use crate::{DType, Scalar};

/// libtorch has few kernels for booleans.
pub(super) fn numeric(x: &Tensor) -> Outcome {
    if x.kind() == Kind::Bool { x.f_to_kind(Kind::Uint8) } else { Ok(x.shallow_clone()) }
}

pub(super) fn unary(op: UnaryOp, x: &Tensor) -> Outcome {
    use UnaryOp::*;
    let x = numeric(x)?;
    match op {
        Neg => x.f_neg(),
        Abs => x.f_abs(),
        Sign => x.f_sign(),
        Relu => x.f_relu(),
        Floor => x.f_floor(),
        Ceil => x.f_ceil(),
        Round => x.f_round(),
        Exp => x.f_exp(),
        Expm1 => x.f_expm1(),
        Log => x.f_log(),
        Log1p => x.f_log1p(),
        Sqrt => x.f_sqrt(),
        Rsqrt => x.f_rsqrt(),
        Reciprocal => x.f_reciprocal(),
        Sin => x.f_sin(),
        Cos => x.f_cos(),
        Atan => x.f_atan(),
        Tanh => x.f_tanh(),
        Sigmoid => x.f_sigmoid(),
        Erf => x.f_erf(),
        Silu => x.f_silu(),
        Gelu => x.f_gelu("none"),
        GeluTanh => x.f_gelu("tanh"),
        Hardsigmoid => x.f_hardsigmoid(),
        Hardswish => x.f_hardswish(),
    }
}

pub(super) fn binary(op: BinaryOp, a: &Tensor, b: &Tensor) -> Outcome {
    use BinaryOp::*;
    match op {
        Add => a.f_add(b),
        Sub => a.f_sub(b),
        Mul => a.f_mul(b),
        Div => a.f_div(b),
        Pow => a.f_pow(b),
        // The least integer by -1 would trap the processor.
        Remainder if !a.is_floating_point() && b.is_signed() => {
            a.f_remainder_tensor(&beside(b, 1)?.f_where_self(&b.f_eq_tensor(&beside(b, -1)?)?, b)?)
        }
        Remainder => a.f_remainder_tensor(b),
        Maximum => a.f_maximum(b),
        Minimum => a.f_minimum(b),
        LeakyRelu => a.f_where_self(&a.f_gt(0)?, &a.f_mul(b)?),
        LeakyReluSlope => beside(a, 1)?.f_where_self(&a.f_gt(0)?, b),
        Huber => {
            let bounded = a.f_maximum(&b.f_neg()?)?.f_minimum(b)?;
            a.f_sub(&bounded.f_mul_scalar(0.5)?)?.f_mul(&bounded)
        }
        And => a.f_bitwise_and_tensor(b),
        Or => a.f_bitwise_or_tensor(b),
        Xor => a.f_bitwise_xor_tensor(b),
        Eq => a.f_eq_tensor(b),
        Ne => a.f_ne_tensor(b),
        Lt => a.f_lt_tensor(b),
        Le => a.f_le_tensor(b),
        Gt => a.f_gt_tensor(b),
        Ge => a.f_ge_tensor(b),
        ReluBackward => b.f_threshold_backward_grad_input(&b.f_empty_like()?, a, 0),
        TanhBackward => Tensor::f_tanh_backward(a, b),
        SigmoidBackward => Tensor::f_sigmoid_backward(a, b),
        SiluBackward => b.f_silu_backward(a),
        GeluBackward => b.f_gelu_backward(a, "none"),
        GeluTanhBackward => b.f_gelu_backward(a, "tanh"),
        HardsigmoidBackward => b.f_hardsigmoid_backward(a),
        HardswishBackward => b.f_hardswish_backward(a),
    }
}

/// Runs one of the commonest operations on floats into `dead`, which is one of its inputs. That memory is in the
/// processor's cache already. Gives `None` for any other operation.
pub(super) fn in_place(op: &Op, x: &[Tensor], dead: &Tensor) -> Option<Outcome> {
    Some(match op {
        Op::Unary(UnaryOp::Relu) => dead.shallow_clone().f_relu_(),
        Op::Binary(BinaryOp::Add) => x[0].f_add_out(dead, &x[1]),
        Op::Binary(BinaryOp::Mul) => x[0].f_mul_out(dead, &x[1]),
        Op::Binary(BinaryOp::ReluBackward) => x[1].f_threshold_backward_grad_input(dead, &x[0], 0),
        Op::Binary(BinaryOp::GeluBackward) => x[1].f_gelu_backward_grad_input(dead, &x[0], "none"),
        Op::Binary(BinaryOp::GeluTanhBackward) => x[1].f_gelu_backward_grad_input(dead, &x[0], "tanh"),
        _ => return None,
    })
}

pub(super) fn with_scalar(op: BinaryOp, x: &Tensor, number: Scalar, reversed: bool) -> Outcome {
    use BinaryOp::*;
    let dtype = if x.is_floating_point() { DType::F32 } else { DType::I64 };
    let number = scalar(number, dtype);
    let on_host = |number| full(&[], number, (Kind::Float, tch::Device::Cpu));
    match (op, reversed, dtype) {
        (Mul, _, DType::F32) | (Div, false, DType::F32) => binary(op, x, &on_host(number)?),
        // For the others, libtorch would first round the number to the tensor's dtype.
        (Add, _, DType::F32) | (Sub, false, DType::F32) => binary(op, &widened(x)?, &on_host(number)?),
        (Pow, false, DType::F32) => copied(x, Kind::Float, x.device())?.f_pow_(number),
        _ => {
            let x = widened(x)?;
            if reversed { binary(op, &beside(&x, number)?, &x) } else { binary(op, &x, &beside(&x, number)?) }
        }
    }
}
