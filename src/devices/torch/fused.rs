//! The fused operations, on libtorch's own kernels.

use tch::{Kind, Reduction, Tensor};

use super::convert::{beside, copied, full, longs, widened};
use super::{Outcome, bindings};
use crate::ops::{AttentionOp, NormOp, Op, Regions, Spec, Window};

pub(super) fn run(op: &Op, inputs: &[Tensor], outputs: &[&Spec]) -> Outcome<Vec<Tensor>> {
    let (x, out) = (&*alike(inputs)?, outputs[0]);
    // A gradient kernel that wants the forward input only for its shape gets one repeated element.
    let shaped = || Tensor::f_empty([1], (x[0].kind(), x[0].device()))?.f_expand(longs(&out.shape), false);
    let result = match op {
        Op::Linear => x[0].f_linear(&x[1], Some(&x[2])),
        Op::Softmax { log: false } => x[0].f_softmax(-1, None),
        Op::Softmax { log: true } => x[0].f_log_softmax(-1, None),
        Op::SoftmaxBackward { log: false } => Tensor::f_internal_softmax_backward_data(&x[0], &x[1], -1, x[1].kind()),
        Op::SoftmaxBackward { log: true } => {
            Tensor::f_internal_log_softmax_backward_data(&x[0], &x[1], -1, x[1].kind())
        }
        Op::Norm(settings) => norm(*settings, x),
        Op::NormBackward(settings) => return gradients(&x[0], &x[1..], 2, |x| norm(*settings, x)),
        Op::BatchNorm { eps } => return batch_norm(*eps, x),
        Op::BatchNormBackward { eps } => return batch_norm_backward(*eps, x),
        Op::CrossEntropy { ignore } => {
            x[0].f_log_softmax(-1, Kind::Float)?.f_nll_loss(&widened(&x[1])?, None::<Tensor>, Reduction::None, *ignore)
        }
        Op::CrossEntropyBackward { ignore } => cross_entropy_backward(*ignore, x),
        Op::Attention(settings) => attention(*settings, x),
        Op::AttentionBackward { settings, .. } => {
            let mut leaves: Vec<Tensor> = x[1..].iter().map(Tensor::shallow_clone).collect();
            if let Some(scores) = outputs.get(3) {
                leaves[3] = leaves[3].f_expand(longs(&scores.shape), false)?;
            }
            return gradients(&x[0], &leaves, outputs.len(), |x| attention(*settings, x));
        }
        Op::Conv(conv) => {
            let [_, stride, padding, dilation] = pairs(&conv.window);
            x[0].f_conv2d(&x[1], x.get(2), stride, padding, dilation, conv.groups as i64)
        }
        Op::ConvBackwardInput(conv, _) => bindings::conv_backward(conv, [&x[0], &shaped()?, &x[1]], false),
        Op::ConvBackwardWeight(conv) => bindings::conv_backward(conv, [&x[0], &x[1], &shaped()?], true),
        Op::MaxPool(window) => {
            let [kernel, stride, padding, dilation] = pairs(window);
            let (maxima, winners) = x[0].f_max_pool2d_with_indices(kernel, stride, padding, dilation, false)?;
            return Ok(vec![maxima, winners]);
        }
        Op::MaxPoolBackward(window, _) => {
            let [kernel, stride, padding, dilation] = pairs(window);
            shaped()?.f_max_pool2d_with_indices_backward(
                &x[0],
                kernel,
                stride,
                padding,
                dilation,
                false,
                &widened(&x[1])?,
            )
        }
        Op::AvgPool(regions) => match &**regions {
            Regions::Adaptive(cells) => x[0].f_adaptive_avg_pool2d(longs(cells)),
            Regions::Sliding(window) => {
                let [kernel, stride, padding, _] = pairs(window);
                x[0].f_avg_pool2d(kernel, stride, padding, false, true, None)
            }
        },
        Op::AvgPoolBackward(regions, _) => match &**regions {
            Regions::Adaptive(_) => shaped()?.f_internal_adaptive_avg_pool2d_backward(&x[0]),
            Regions::Sliding(window) => {
                let [kernel, stride, padding, _] = pairs(window);
                shaped()?.f_avg_pool2d_backward(&x[0], kernel, stride, padding, false, true, None)
            }
        },
        _ => unreachable!("libtorch has no kernel for {op:?}"),
    };
    Ok(vec![result?])
}

/// The inputs, with the floats all `f32` if their dtypes differ. On the CPU they always are, because many of
/// libtorch's kernels there add up half types in their own precision.
fn alike(inputs: &[Tensor]) -> Outcome<Vec<Tensor>> {
    let differs = |x: &Tensor| x.is_floating_point() && x.kind() != inputs[0].kind();
    let widen = inputs[0].device() == tch::Device::Cpu || inputs.iter().any(differs);
    inputs.iter().map(|x| if widen && x.is_floating_point() { widened(x) } else { Ok(x.shallow_clone()) }).collect()
}

fn pairs(window: &Window) -> [Vec<i64>; 4] {
    [window.kernel, window.stride, window.padding, window.dilation].map(|pair| longs(&pair))
}

/// The gradients of the first `count` inputs of `forward`. These kernels of libtorch's need what their forward pass
/// saved, so that runs again, under its autograd.
fn gradients(
    grad: &Tensor,
    inputs: &[Tensor],
    count: usize,
    forward: impl FnOnce(&[Tensor]) -> Outcome,
) -> Outcome<Vec<Tensor>> {
    let leaf = |(number, x): (usize, &Tensor)| x.f_detach()?.f_set_requires_grad(number < count);
    let leaves = inputs.iter().enumerate().map(leaf).collect::<Outcome<Vec<_>>>()?;
    let total = tch::with_grad(|| forward(&leaves)?.f_mul(grad)?.f_sum(None))?;
    Tensor::f_run_backward(&[total], &leaves[..count], false, false)
}

fn norm(NormOp { centered, eps }: NormOp, x: &[Tensor]) -> Outcome {
    match centered {
        true => x[0].f_layer_norm(x[1].size(), Some(&x[1]), x.get(2), eps.into(), true),
        false => x[0].f_rms_norm(x[1].size(), Some(&x[1]), f64::from(eps)),
    }
}

fn batch_norm(eps: f32, x: &[Tensor]) -> Outcome<Vec<Tensor>> {
    let [x, weight, bias] = [widened(&x[0])?, widened(&x[1])?, widened(&x[2])?];
    let (variance, mean) = x.f_var_mean_dim([0i64, 2].as_slice(), false, false)?;
    let y = x.f_batch_norm(Some(&weight), Some(&bias), Some(&mean), Some(&variance), false, 0.0, eps.into(), true)?;
    Ok(vec![y, mean, variance])
}

fn batch_norm_backward(eps: f32, x: &[Tensor]) -> Outcome<Vec<Tensor>> {
    let leaves = [x[1].shallow_clone(), x[2].shallow_clone(), x[2].f_zeros_like()?];
    gradients(&x[0], &leaves, 3, |x| {
        Ok(x[0].f_native_batch_norm(Some(&x[1]), Some(&x[2]), None, None, true, 0.0, eps.into())?.0)
    })
}

fn cross_entropy_backward(ignore: i64, x: &[Tensor]) -> Outcome {
    let (logs, labels) = (x[1].f_log_softmax(-1, Kind::Float)?, widened(&x[2])?);
    let unused = Tensor::f_zeros([1], (Kind::Float, logs.device()))?;
    let grad = logs.f_nll_loss_backward(&x[0], &labels, None::<Tensor>, Reduction::None, ignore, &unused)?;
    // An ignored row has no gradient, whatever its logits are.
    Tensor::f_internal_log_softmax_backward_data(&grad, &logs, -1, Kind::Float)?
        .f_masked_fill_(&labels.f_eq_tensor(&beside(&labels, ignore)?)?.f_unsqueeze(1)?, 0)
}

/// The GPUs' attention kernels load 16 bytes at a time, and do not check that a view allows it.
fn aligned(x: &Tensor) -> Outcome {
    let even = |&stride: &i64| stride == 1 || (stride as usize * x.kind().elt_size_in_bytes()).is_multiple_of(16);
    let fits = x.data_ptr().addr().is_multiple_of(16) && (x.is_contiguous() || x.stride().iter().all(even));
    if fits { Ok(x.shallow_clone()) } else { copied(x, x.kind(), x.device()) }
}

fn attention(settings: AttentionOp, x: &[Tensor]) -> Outcome {
    let ((_, heads, queries, _), (_, key_heads, keys, _)) = (x[0].size4()?, x[1].size4()?);
    let x = x.iter().map(aligned).collect::<Outcome<Vec<_>>>()?;
    let mut mask = x.get(3).map(|mask| mask.f_expand([x[0].size()[0], heads, queries, keys], false)).transpose()?;
    // libtorch aligns its causal mask with the first key, and takes no other mask beside it.
    let own_causal = settings.causal && queries == keys && mask.is_none();
    if settings.causal && !own_causal && queries > 1 {
        let hidden = full(&[queries, keys], f64::NEG_INFINITY, (x[0].kind(), x[0].device()))?;
        let hidden = hidden.f_triu(keys - queries + 1)?;
        mask = Some(if let Some(mask) = mask { mask.f_add(&hidden)? } else { hidden });
    }
    let (scale, grouped) = (f64::from(settings.scale), heads != key_heads);
    Tensor::f_scaled_dot_product_attention(&x[0], &x[1], &x[2], mask, 0.0, own_causal, scale, grouped)
}
