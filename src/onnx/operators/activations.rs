//! Functions of one float, and the activations that are made of them.

use std::f64::consts::LN_2;

use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Call, Kernel, beside, in_f32};
use crate::{Result, Tensor};

/// A function that takes several operations.
fn formula(formula: impl Fn(&Tensor) -> Tensor + Send + Sync + 'static) -> Kernel {
    Kernel::unary(move |x| in_f32(x, &formula))
}

fn gelu(node: &Attributes) -> fn(&Tensor) -> Tensor {
    if node.choice("approximate", &["none", "tanh"]) == "tanh" { Tensor::gelu_tanh } else { Tensor::gelu }
}

fn swish(x: &Tensor, alpha: f64) -> Tensor {
    if alpha == 1.0 { x.silu() } else { in_f32(x, |x| (x * alpha).sigmoid() * x) }
}

fn with_bias(call: &Call) -> Result<Tensor> {
    Ok(call.optional_tensor(1)?.iter().fold(call.tensor(0)?, |x, bias| x + bias))
}

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    let setting = |name, default| node.float(name).unwrap_or(default);
    Some(match op_type {
        "Exp" => Kernel::unary(Tensor::exp),
        "Expm1" => Kernel::unary(Tensor::expm1),
        "Log" => Kernel::unary(Tensor::log),
        "Log1p" => Kernel::unary(Tensor::log1p),
        "Erf" => Kernel::unary(|x| x.erf().cast(x.dtype())),
        "Sign" => Kernel::unary(|x| if x.dtype().is_float() { x.isnan().where_cond(x, x.sign()) } else { x.sign() }),
        "Sin" => Kernel::unary(Tensor::sin),
        "Cos" => Kernel::unary(Tensor::cos),
        "Tan" => Kernel::unary(Tensor::tan),
        "Asin" => formula(|x| (x / (((1.0 - x) * (x + 1)).sqrt() + 1)).atan() * 2),
        "Acos" => formula(|x| ((1.0 - x) / (x + 1)).sqrt().atan() * 2),
        "Atan" => Kernel::unary(Tensor::atan),
        "Sinh" => formula(|x| (x.expm1() - (-x).expm1()) * 0.5),
        "Cosh" => formula(|x| (x - LN_2).exp() + (-x - LN_2).exp()),
        "Tanh" => Kernel::unary(Tensor::tanh),
        "Asinh" => formula(asinh),
        "Acosh" => formula(|x| asinh(&((x - 1).sqrt() * (x + 1).sqrt()))),
        "Atanh" => formula(|x| (x.log1p() - (-x).log1p()) * 0.5),
        "IsNaN" => Kernel::unary(Tensor::isnan),
        "IsInf" => match [node.flag("detect_negative", true), node.flag("detect_positive", true)] {
            [true, true] => Kernel::unary(Tensor::isinf),
            [true, false] => Kernel::unary(|x| x.eq(f64::NEG_INFINITY)),
            [false, true] => Kernel::unary(|x| x.eq(f64::INFINITY)),
            [false, false] => Kernel::unary(|x| x.zeros_like().ne(0)),
        },
        "Relu" => Kernel::unary(Tensor::relu),
        "Sigmoid" => Kernel::unary(Tensor::sigmoid),
        "Softplus" => Kernel::unary(Tensor::softplus),
        "Softsign" => formula(|x| x / (x.abs() + 1)),
        "Mish" => Kernel::unary(Tensor::mish),
        "HardSwish" => Kernel::unary(Tensor::hardswish),
        "HardSigmoid" => match [setting("alpha", 0.2), setting("beta", 0.5)] {
            [alpha, 0.5] if alpha as f32 == 1.0 / 6.0 => Kernel::unary(Tensor::hardsigmoid),
            [alpha, beta] => formula(move |x| (x * alpha + beta).clamp(0, 1)),
        },
        "LeakyRelu" => {
            let alpha = setting("alpha", 0.01);
            Kernel::unary(move |x| x.leaky_relu(alpha))
        }
        "ThresholdedRelu" => {
            let alpha = setting("alpha", 1.0);
            Kernel::unary(move |x| x.gt(alpha).where_cond(x, 0))
        }
        "PRelu" => Kernel::new(|call| {
            let slope = call.tensor(1)?;
            let x = beside(&call.tensor(0)?, &slope);
            Ok(x.gt(0).where_cond(&x, &x * slope))
        }),
        "Elu" => {
            let alpha = setting("alpha", 1.0);
            Kernel::unary(move |x| x.elu(alpha))
        }
        "Celu" => {
            let alpha = setting("alpha", 1.0);
            formula(move |x| x.gt(0).where_cond(x, (x.clamp_max(0) / alpha).expm1() * alpha))
        }
        "Selu" => {
            let [alpha, gamma] = [setting("alpha", 1.673_263_192_176_819), setting("gamma", 1.050_701_022_148_132)];
            formula(move |x| x.elu(alpha) * gamma)
        }
        "Shrink" => {
            let [bias, bound] = [setting("bias", 0.0), setting("lambd", 0.5)];
            formula(move |x| x.lt(-bound).where_cond(x + bias, x.gt(bound).where_cond(x - bias, 0)))
        }
        "Gelu" => Kernel::unary(gelu(node)),
        "com.microsoft.Gelu" | "com.microsoft.BiasGelu" => Kernel::new(|call| Ok(with_bias(call)?.gelu())),
        "com.microsoft.FastGelu" => Kernel::new(|call| Ok(with_bias(call)?.gelu_tanh())),
        "Swish" | "com.microsoft.QuickGelu" => {
            let alpha = setting("alpha", if op_type == "Swish" { 1.0 } else { 1.702 });
            Kernel::unary(move |x| swish(x, alpha))
        }
        "GeGLU" => {
            let gelu = gelu(node);
            Kernel::new(move |call| Ok(gelu(&call.tensor(0)?) * call.tensor(1)?))
        }
        "SwiGLU" => {
            let alpha = setting("alpha", 1.0);
            Kernel::new(move |call| Ok(swish(&call.tensor(0)?, alpha) * call.tensor(1)?))
        }
        _ => return None,
    })
}

/// It keeps its precision near zero, and does not overflow.
fn asinh(x: &Tensor) -> Tensor {
    let sign = x.lt(0).where_cond(-1.0, 1.0);
    let size = x * &sign;
    let moderate = size.clamp_max(1e9);
    let square = &moderate * &moderate;
    let near = (&square / ((&square + 1).sqrt() + 1) + moderate).log1p();
    size.gt(1e9).where_cond(size.clamp_min(1e9).log() + LN_2, near) * sign
}
