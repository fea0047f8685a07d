//! Normalization.

use super::layout::around;
use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Call, Kernel, Outputs, dimensions, in_f32, outputs};
use crate::{DType, PoolOptions, Result, Tensor};

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    let epsilon = |default| {
        node.one_of("stash_type", &[1]);
        node.float("epsilon").unwrap_or(default)
    };
    Some(match op_type {
        "LayerNormalization" => {
            let (axis, eps, count) = (node.integer("axis").unwrap_or(-1), epsilon(1e-5), node.outputs);
            Kernel::with_outputs(3, move |call| {
                let (x, dim) = (call.tensor(0)?, call.axis(axis)?);
                let y = normalize(&x, dim, true, [Some(call.tensor(1)?), call.optional_tensor(2)?], eps);
                if count == 1 {
                    return outputs([y]);
                }
                let (x, dims) = (x.cast(DType::F32), (dim..x.rank()).collect::<Vec<_>>());
                outputs([y, x.mean_keepdim(&dims), (x.var_keepdim(&dims, 0.0) + eps).rsqrt()])
            })
        }
        "RMSNormalization" | "SimplifiedLayerNormalization" => {
            let (axis, eps) = (node.integer("axis").unwrap_or(-1), epsilon(1e-5));
            Kernel::new(move |call| {
                let scale = call.tensor(1)?;
                Ok(normalize(&call.tensor(0)?, call.axis(axis)?, false, [Some(scale.clone()), None], eps)
                    .cast(scale.dtype()))
            })
        }
        "com.microsoft.SkipLayerNormalization" => after_residual(node, true, epsilon(1e-12)),
        "com.microsoft.SkipSimplifiedLayerNormalization" => after_residual(node, false, epsilon(1e-12)),
        "BatchNormalization" => {
            let (eps, momentum) = (epsilon(1e-5), node.float("momentum").unwrap_or(0.9));
            node.one_of("spatial", &[1]);
            match node.flag("training_mode", false) {
                true => {
                    Kernel::with_outputs(3, move |call| batch_norm(call, eps, call.is_training.then_some(momentum)))
                        .impure()
                }
                false => Kernel::with_outputs(1, move |call| batch_norm(call, eps, None)),
            }
        }
        "InstanceNormalization" | "GroupNormalization" => {
            let groups =
                (op_type == "GroupNormalization").then(|| node.required("num_groups", Attributes::size).max(1));
            let eps = epsilon(1e-5);
            Kernel::new(move |call| {
                let (x, channels) = (call.tensor(0)?, call.shape(0)?[call.axis(1)?]);
                let groups = groups.unwrap_or(channels).max(1);
                // Before opset 21, a group's channels share their scale and their bias.
                let by_channel = |values: Tensor| match values.numel() == channels {
                    true => values.cast(x.dtype()),
                    false => values.unsqueeze(1).expand([groups, channels / groups]).flatten(0, 1).cast(x.dtype()),
                };
                Ok(x.group_norm(groups, Some(&by_channel(call.tensor(1)?)), Some(&by_channel(call.tensor(2)?)), eps))
            })
        }
        "LpNormalization" => {
            let (axis, order) = (node.integer("axis").unwrap_or(-1), node.one_of("p", &[2, 1]) as f64);
            Kernel::unary(move |x| {
                let norm = x.vector_norm_keepdim(order, axis);
                x / norm.eq(0).where_cond(1, &norm)
            })
        }
        "MeanVarianceNormalization" => {
            let (axes, eps) = (node.integers("axes").unwrap_or(vec![0, 2, 3]), epsilon(1e-9));
            Kernel::new(move |call| {
                let dims = dimensions(&axes, call.shape(0)?.len())?;
                Ok(in_f32(&call.tensor(0)?, |x| (x - x.mean_keepdim(&dims)) / (x.var_keepdim(&dims, 0.0).sqrt() + eps)))
            })
        }
        "LRN" => {
            let size = node.required("size", Attributes::size).max(1);
            let [alpha, beta, bias] =
                [("alpha", 1e-4), ("beta", 0.75), ("bias", 1.0)].map(|(name, x)| node.float(name).unwrap_or(x));
            Kernel::new(move |call| {
                let (x, restore) = around(&call.tensor(0)?.cast(DType::F32), 1)?;
                let squares = (&x * &x).pad(&[[0, 0], [(size - 1) / 2, size / 2], [0, 0]], 0);
                let means = squares.avg_pool2d(PoolOptions::new([size, 1]).stride(1));
                restore(&(x / (means * alpha + bias).pow(beta)).cast(call.dtype(0)?))
            })
        }
        _ => return None,
    })
}

/// Layer norm, or RMS norm if it is not centred, over the dimensions from `dim` on. The scale and the bias broadcast.
pub(in crate::onnx) fn normalize(
    x: &Tensor,
    dim: usize,
    is_centred: bool,
    affine: [Option<Tensor>; 2],
    eps: f64,
) -> Tensor {
    let rows = x.flatten(dim, -1);
    let fits = affine.iter().flatten().all(|values| values.shape() == &x.shape()[dim..]);
    let [scale, bias] =
        [0, 1].map(|n| affine[n].as_ref().filter(|_| fits).map(|x| x.flatten(0, -1).cast(rows.dtype())));
    let y = if is_centred {
        rows.layer_norm(scale.as_ref(), bias.as_ref(), eps)
    } else {
        rows.rms_norm(scale.as_ref(), eps)
    };
    let [scale, bias] = affine.map(|values| values.filter(|_| !fits));
    let y = scale.into_iter().fold(y.reshape(x.shape()), |y, scale| y * scale);
    bias.into_iter().fold(y, |y, bias| y + bias)
}

/// A norm of the sum of an input, a residual and a bias. The first output is its result, and the fourth is that sum.
fn after_residual(node: &Attributes, is_centred: bool, eps: f64) -> Kernel {
    if node.has_output(1) || node.has_output(2) {
        node.refuse("its statistics as outputs");
    }
    Kernel::with_outputs(4, move |call| {
        let [shift, bias] = if is_centred {
            [call.optional_tensor(3)?, call.optional_tensor(4)?]
        } else {
            [None, call.optional_tensor(3)?]
        };
        let sum = bias.into_iter().fold(call.tensor(0)? + call.tensor(1)?, |sum, bias| sum + bias);
        sum.check()?;
        let y = normalize(&sum, call.axis(-1)?, is_centred, [Some(call.tensor(2)?), shift], eps);
        outputs([y, sum.clone(), sum.clone(), sum])
    })
}

/// With a `momentum` it takes the batch's own statistics. It gives the running statistics too.
fn batch_norm(call: &Call, eps: f64, momentum: Option<f64>) -> Result<Outputs> {
    let [x, scale, bias, mean, variance] = [0, 1, 2, 3, 4].map(|input| call.tensor(input));
    let (x, mean, variance) = (x?, mean?, variance?);
    let [scale, bias] = [scale?, bias?].map(|values| values.cast(x.dtype()));
    let channels = if x.rank() == 1 { x.unsqueeze(1) } else { x.clone() };
    let Some(momentum) = momentum else {
        let y = channels.batch_norm_with(&mean, &variance, Some(&scale), Some(&bias), eps);
        return outputs([y.reshape(x.shape()), mean, variance]);
    };
    let (y, own_mean, own_variance) = channels.batch_norm(Some(&scale), Some(&bias), eps);
    let moved = |running: Tensor, own: Tensor| (&running * momentum + own * (1.0 - momentum)).cast(running.dtype());
    outputs([y.reshape(x.shape()), moved(mean, own_mean), moved(variance, own_variance)])
}
