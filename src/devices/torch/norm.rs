//! Layer, RMS and batch normalization. Each gradient starts from the statistics that its forward pass gave.

use tch::{Kind, Tensor};

use super::Outcome;
use super::bindings::kernels;
use super::convert::{alike, beside, widened};
use crate::ops::NormOp;

/// The inputs in one dtype. Only CUDA's kernels keep the statistics of a half type in `f32`.
fn operands(inputs: &[Tensor]) -> Outcome<Vec<Tensor>> {
    if inputs[0].device().is_cuda() { alike(inputs) } else { inputs.iter().map(widened).collect() }
}

pub(super) fn norm(NormOp { centered, eps }: NormOp, inputs: &[Tensor]) -> Outcome<Vec<Tensor>> {
    let x = operands(inputs)?;
    if centered {
        let (y, means, scales) = x[0].f_native_layer_norm(x[1].size(), Some(&x[1]), x.get(2), eps.into())?;
        return Ok(vec![y, means, scales]);
    }
    let (y, scales) = x[0].f_internal_fused_rms_norm(x[1].size(), Some(&x[1]), f64::from(eps))?;
    Ok(vec![y, Tensor::f_empty([0], (Kind::Float, x[0].device()))?, scales])
}

pub(super) fn norm_backward(NormOp { centered, .. }: NormOp, inputs: &[Tensor]) -> Outcome<Vec<Tensor>> {
    let x = operands(&inputs[..3])?;
    let x = x.iter().chain(&inputs[3..]).map(Tensor::f_contiguous).collect::<Outcome<Vec<_>>>()?;
    kernels::norm_backward(centered, std::array::from_fn(|number| &x[number])).map(Vec::from)
}

pub(super) fn batch_norm(eps: f32, inputs: &[Tensor]) -> Outcome<Vec<Tensor>> {
    let x = operands(&inputs[..1])?[0].f_contiguous()?;
    let [weight, bias] = [widened(&inputs[1])?, widened(&inputs[2])?];
    let (samples, channels, len) = x.size3()?;
    // The kernel returns only one over the root of the variance plus epsilon, which loses a small variance. With a
    // momentum of 1, it leaves the unbiased variance itself in the running statistics.
    let zeros = || Tensor::f_zeros([channels], (Kind::Float, x.device()));
    let [running_mean, mut variance] = [zeros()?, zeros()?];
    let (y, mean, _) =
        x.f_native_batch_norm(Some(&weight), Some(&bias), Some(&running_mean), Some(&variance), true, 1.0, eps.into())?;
    Ok(vec![y, mean, variance.f_mul_scalar_(1.0 - 1.0 / (samples * len) as f64)?])
}

pub(super) fn batch_norm_backward(eps: f32, inputs: &[Tensor]) -> Outcome<Vec<Tensor>> {
    let x = operands(&inputs[..2])?;
    let [grad, x] = [x[0].f_contiguous()?, x[1].f_contiguous()?];
    let scales = inputs[4].f_add(&beside(&inputs[4], f64::from(eps))?)?.f_rsqrt_()?;
    kernels::batch_norm_backward(eps, [&grad, &x, &widened(&inputs[2])?, &inputs[3], &scales]).map(Vec::from)
}
