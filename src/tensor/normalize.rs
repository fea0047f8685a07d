//! Softmax and the norms.

use super::arguments::axis;
use super::autograd::any_tracked;
use super::launch::{apply, apply_all};
use super::{Integer, Tensor, operation};
use crate::error::ensure;
use crate::ops::{GroupNormOp, NormOp, Op};
use crate::{DType, Device, Result};

impl Tensor {
    /// Exponentials, scaled to sum to one along a dimension.
    #[track_caller]
    pub fn softmax(&self, dim: impl Integer) -> Tensor {
        operation("softmax", &[self], || self.softmax_along(axis(dim, self.rank())?, false))
    }

    /// The logarithm of [`softmax`](Self::softmax), without its underflow.
    #[track_caller]
    pub fn log_softmax(&self, dim: impl Integer) -> Tensor {
        operation("log_softmax", &[self], || self.softmax_along(axis(dim, self.rank())?, true))
    }

    fn softmax_along(&self, dim: usize, log: bool) -> Result<Tensor> {
        if self.has_strided_lines_on_cpu(dim) {
            let y = apply(Op::SoftmaxAlong { log, dim }, &[self])?;
            return Ok(record_softmax(&y, self, Op::SoftmaxAlongBackward { log, dim }, dim, log));
        }
        let x = self.lifted().transpose(dim, -1);
        let y = apply(Op::Softmax { log }, &[&x])?;
        let y = record_softmax(&y, &x, Op::SoftmaxBackward { log }, x.rank() - 1, log);
        Ok(y.transpose(dim, -1).reshape(self.shape()))
    }

    /// Whether this is on the CPU, and `dim` is not innermost in shape or in memory. That engine then works along `dim`
    /// where it lies, which is quicker than making rows of it.
    pub(super) fn has_strided_lines_on_cpu(&self, dim: usize) -> bool {
        matches!(self.device(), Device::Cpu(_)) && dim + 1 < self.rank() && self.layout().strides[dim] > 1
    }

    /// Gives each row of the last dimension a mean of 0 and a variance of 1, then scales and shifts it.
    #[track_caller]
    pub fn layer_norm(&self, weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f64) -> Tensor {
        let operands: Vec<&Tensor> = [self].into_iter().chain(weight).chain(bias).collect();
        operation("layer_norm", &operands, || self.norm(NormOp { centered: true, eps: eps as f32 }, weight, bias))
    }

    /// Divides each row of the last dimension by its root mean square, then scales it.
    #[track_caller]
    pub fn rms_norm(&self, weight: Option<&Tensor>, eps: f64) -> Tensor {
        let operands: Vec<&Tensor> = [self].into_iter().chain(weight).collect();
        operation("rms_norm", &operands, || self.norm(NormOp { centered: false, eps: eps as f32 }, weight, None))
    }

    fn norm(&self, norm: NormOp, weight: Option<&Tensor>, bias: Option<&Tensor>) -> Result<Tensor> {
        let (rows, (_, width)) = (self.as_rows()?, self.dimension(-1)?);
        let weight = self.per_feature("weight", weight, width, 1)?;
        let bias = bias.map(|bias| self.per_feature("bias", Some(bias), width, 0)).transpose()?;
        let inputs: Vec<&Tensor> = [&rows, &weight].into_iter().chain(&bias).collect();
        let [y, means, scales] = apply_all(Op::Norm(norm), &inputs)?;
        let needs_kernel = rows.is_tracked() || weight.is_tracked();
        let saved = [&rows, &weight, &means, &scales].map(|tensor| tensor.saved_if(needs_kernel));
        let y = y.record_jointly(&inputs, saved, move |grad, [x, weight, means, scales], _| {
            if !needs_kernel {
                return Ok(vec![None, None, Some(grad.clone())]);
            }
            if any_tracked([grad, x, weight]) {
                let [x_grad, weight_terms] = norm_gradients(norm, &[1], grad, x, weight);
                return Ok(vec![Some(x_grad), Some(weight_terms), Some(grad.clone())]);
            }
            let [x, weight] = apply_all(Op::NormBackward(norm), &[grad, x, weight, means, scales])?;
            Ok(vec![Some(x), Some(weight), Some(grad.clone())])
        });
        Ok(y.reshape(self.shape()))
    }

    /// Normalizes each sample of `[batch, channels, ..]` in `groups` of neighbouring channels, then scales and shifts each
    /// channel. With a group for each channel it is instance norm.
    #[track_caller]
    pub fn group_norm(&self, groups: usize, weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f64) -> Tensor {
        let operands: Vec<&Tensor> = [self].into_iter().chain(weight).chain(bias).collect();
        operation("group_norm", &operands, || {
            let shape @ [_, channels, _] = self.channels()?;
            let fits = groups > 0 && channels.is_multiple_of(groups);
            ensure!(fits, Shape, "{channels} channels cannot form {groups} groups");
            let x = self.reshape(shape);
            let weight = self.per_feature("weight", weight, channels, 1)?;
            let bias = self.per_feature("bias", bias, channels, 0)?;
            let settings = GroupNormOp { groups, eps: eps as f32 };
            let [y, means, scales] = apply_all(Op::GroupNorm(settings), &[&x, &weight, &bias])?;
            let saved = [&x, &weight, &means, &scales];
            let y = y.record_jointly(&[&x, &weight, &bias], saved, move |grad, [x, weight, means, scales], _| {
                if grad.numel() == 0 {
                    return Ok(vec![Some(grad.clone()), Some(weight.zeros_like()), Some(weight.zeros_like())]);
                }
                if !any_tracked([grad, x, weight]) {
                    let grads = apply_all::<3>(Op::GroupNormBackward(settings), &[grad, x, weight, means, scales])?;
                    return Ok(grads.map(Some).into());
                }
                let grouped = |x: &Tensor| x.reshape([shape[0], groups, channels / groups, shape[2]]);
                let norm = NormOp { centered: true, eps: settings.eps };
                let weight = weight.reshape([groups, channels / groups, 1]);
                let [x_grad, weight_terms] =
                    norm_gradients(norm, &[2, 3], &grouped(grad), &grouped(x), &weight).map(|x| x.reshape(shape));
                Ok(vec![Some(x_grad), Some(weight_terms.sum([0, 2])), Some(grad.sum([0, 2]))])
            });
            Ok(y.reshape(self.shape()))
        })
    }

    /// Normalizes each channel of `[batch, channels, ..]` by its own statistics, as in training, then scales and
    /// shifts it. Also returns each channel's mean and biased variance, untracked and as `f32`.
    #[track_caller]
    pub fn batch_norm(&self, weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f64) -> (Tensor, Tensor, Tensor) {
        let operands: Vec<&Tensor> = [self].into_iter().chain(weight).chain(bias).collect();
        let (y, (mean, variance)) = operation("batch_norm", &operands, || {
            let (eps, shape @ [samples, channels, len]) = (eps as f32, self.channels()?);
            ensure!(
                samples * len != 1,
                Shape,
                "needs more than one value in each channel, which a shard of one row may lack"
            );
            let (weight, bias) =
                (self.per_feature("weight", weight, channels, 1)?, self.per_feature("bias", bias, channels, 0)?);
            let x = self.reshape(shape);
            let [y, mean, variance] = apply_all(Op::BatchNorm { eps }, &[&x, &weight, &bias])?;
            let needs_kernel = x.is_tracked() || weight.is_tracked();
            let y = y.record_jointly(
                &[&x, &weight, &bias],
                [&x, &weight, &mean, &variance].map(|tensor| tensor.saved_if(needs_kernel)),
                move |grad, [x, weight, mean, variance], _| {
                    Ok(match grad.numel() {
                        _ if !needs_kernel => vec![None, None, Some(grad.sum([0, 2]))],
                        0 => vec![Some(grad.clone()), Some(weight.zeros_like()), Some(weight.zeros_like())],
                        _ if any_tracked([grad, x, weight]) => {
                            let norm = NormOp { centered: true, eps };
                            let [x_grad, weight_terms] = norm_gradients(norm, &[0, 2], grad, x, &weight.unsqueeze(1));
                            vec![Some(x_grad), Some(weight_terms.sum([0, 2])), Some(grad.sum([0, 2]))]
                        }
                        _ => apply_all::<3>(Op::BatchNormBackward { eps }, &[grad, x, weight, mean, variance])?
                            .map(Some)
                            .into(),
                    })
                },
            );
            Ok((y.reshape(self.shape()), (mean, variance)))
        });
        (y, mean, variance)
    }

    /// As [`batch_norm`](Self::batch_norm), but by given statistics, as in evaluation.
    #[track_caller]
    pub fn batch_norm_with(
        &self,
        mean: &Tensor,
        variance: &Tensor,
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
        eps: f64,
    ) -> Tensor {
        let operands: Vec<&Tensor> = [self, mean, variance].into_iter().chain(weight).chain(bias).collect();
        operation("batch_norm_with", &operands, || {
            let shape @ [_, channels, _] = self.channels()?;
            ensure!(self.dtype().is_float(), DType, "needs floats, not {}", self.dtype());
            let checked = |name, values, default| {
                Ok::<_, crate::Error>(self.per_feature(name, values, channels, default)?.cast(DType::F32))
            };
            let weight = checked("weight", weight, 1)?;
            let variance = checked("variance", Some(variance), 1)?;
            let mean = checked("mean", Some(mean), 0)?;
            let bias = checked("bias", bias, 0)?;
            let x = self.reshape(shape);
            let y = if matches!(self.device(), Device::Cpu(_)) && !operands.iter().any(|operand| operand.is_tracked()) {
                apply(Op::BatchNormWith { eps: eps as f32 }, &[&x, &weight, &bias, &mean, &variance])?
            } else {
                let scale = weight.unsqueeze(1) * (variance.unsqueeze(1) + eps).rsqrt();
                ((x - mean.unsqueeze(1)) * scale + bias.unsqueeze(1)).cast(self.dtype())
            };
            Ok(y.reshape(self.shape()))
        })
    }

    /// The shape as samples, channels and the rest.
    fn channels(&self) -> Result<[usize; 3]> {
        ensure!(self.rank() >= 2, Shape, "the input must be [batch, channels, ..]");
        Ok(self.spec().shape.around(1))
    }

    /// `values` if it has one for each feature, or a `default` for each if there are none.
    fn per_feature(&self, name: &str, values: Option<&Tensor>, features: usize, default: i64) -> Result<Tensor> {
        let Some(values) = values else { return Ok(Tensor::full([features], default, DType::F32, self.device())) };
        ensure!(values.shape() == [features], Shape, "the {name} must be [{features}], not {:?}", values.shape());
        Ok(values.clone())
    }
}

fn record_softmax(y: &Tensor, x: &Tensor, backward: Op, dim: usize, log: bool) -> Tensor {
    y.record(&[x], [y], move |_, grad, [y]| {
        if !y.is_tracked() {
            return apply(backward.clone(), &[grad, y]);
        }
        let [grad, y] = [grad, y].map(|x| x.cast(DType::F32));
        Ok(if log { &grad - y.exp() * grad.sum_keepdim(dim) } else { (&grad - (&grad * &y).sum_keepdim(dim)) * y })
    })
}

/// The gradients of a norm over `dims`, in ordinary operations: that of `x`, and the terms of the weight's.
fn norm_gradients(norm: NormOp, dims: &[usize], grad: &Tensor, x: &Tensor, weight: &Tensor) -> [Tensor; 2] {
    let centered = |x: Tensor| if norm.centered { &x - x.mean_keepdim(dims) } else { x };
    let grad = grad.cast(DType::F32);
    let x = centered(x.cast(DType::F32));
    let scale = (x.pow(2).mean_keepdim(dims) + norm.eps).rsqrt();
    let unit = x * &scale;
    let weighted = &grad * weight;
    let along = (&weighted * &unit).mean_keepdim(dims);
    [(centered(weighted) - &unit * along) * scale, grad * unit]
}
