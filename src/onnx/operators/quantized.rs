//! Operators on integers that stand for `(value - zero_point) * scale`.
//!
//! Products of 8-bit integers run as products of `f32`, which are fast on every device. Their sums are cut so short that
//! they are exact.

use super::conv::Conv;
use super::linear::turned;
use crate::onnx::array::Shape;
use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Call, Kernel, along, dimension, outputs};
use crate::onnx::errors::require;
use crate::{DType, Result, Tensor};

/// A sum of so many products of two numbers up to 255 is below 2²⁴, so `f32` holds it exactly.
const EXACT_TERMS: usize = 256;

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    Some(match op_type {
        "QuantizeLinear" | "com.microsoft.QuantizeLinear" => {
            // It applies only to 8-bit floats.
            node.ignore(&["saturate"]);
            let (layout, dtype, precision) = (Scales::new(node), node.dtype("output_dtype"), node.dtype("precision"));
            if let Some(dtype) = dtype.filter(|dtype| !matches!(dtype, DType::U8 | DType::I8)) {
                node.refuse(format!("output_dtype = {dtype}"));
            }
            Kernel::new(move |call| {
                let (scale, zero) = (layout.spread(call, call.tensor(1)?)?, call.optional_tensor(2)?);
                let precision = precision.unwrap_or(if scale.dtype().is_float() { scale.dtype() } else { DType::F32 });
                let dtype = zero.as_ref().map(Tensor::dtype).or(dtype).unwrap_or(DType::U8);
                let zero = zero.map(|zero| layout.spread(call, zero)).transpose()?;
                saturated(call.tensor(0)?.cast(precision) / scale.cast(precision), zero.as_ref(), dtype)
            })
        }
        "DequantizeLinear" | "com.microsoft.DequantizeLinear" => {
            let (layout, dtype) = (Scales::new(node), node.dtype("output_dtype"));
            Kernel::new(move |call| {
                let zero = call.optional_tensor(2)?.map(|zero| layout.spread(call, zero)).transpose()?;
                let scale = layout.spread(call, call.tensor(1)?)?;
                Ok((centred(&call.tensor(0)?, zero.as_ref()) * scale.cast(DType::F32))
                    .cast(dtype.unwrap_or(scale.dtype())))
            })
        }
        "DynamicQuantizeLinear" => Kernel::with_outputs(3, |call| {
            let x = call.tensor(0)?.detach();
            let least = x.amin_all().clamp_max(0);
            let range = x.amax_all().clamp_min(0) - &least;
            let scale = range.eq(0).where_cond(1, &range / 255);
            let zero = saturated(-least / &scale, None, DType::U8)?;
            outputs([saturated(x / &scale, Some(&zero), DType::U8)?, scale, zero])
        }),
        "MatMulInteger" => Kernel::new(|call| product(&operand(call, 0, 2, -2)?, &call.tensor(1)?))
            .prepared(&[1, 3], Kernel::new(|call| operand(call, 0, 1, -1))),
        "QLinearMatMul" => Kernel::new(|call| {
            let sums = product(&operand(call, 0, 2, -2)?, &call.tensor(3)?)?;
            requantized(call, sums, [call.tensor(1)?, call.tensor(4)?], [6, 7], [-2, -1])
        })
        .prepared(&[3, 5], Kernel::new(|call| operand(call, 0, 1, -1))),
        "ConvInteger" => {
            let conv = Conv::new(node);
            Kernel::new(move |call| convolution(&conv, &operand(call, 0, 2, 1)?, &call.tensor(1)?))
                .prepared(&[1, 3], Kernel::new(|call| operand(call, 0, 1, 0)))
        }
        "QLinearConv" => {
            let conv = Conv::new(node);
            Kernel::new(move |call| {
                let sums = convolution(&conv, &operand(call, 0, 2, 1)?, &call.tensor(3)?)?;
                let rank = call.shape(0)?.len();
                let sums = call.optional_tensor(8)?.iter().fold(sums, |sums, bias| sums + along(bias, 1, rank));
                requantized(call, sums, [call.tensor(1)?, call.tensor(4)?], [6, 7], [1, 1])
            })
            .prepared(&[3, 5], Kernel::new(|call| operand(call, 0, 1, 0)))
        }
        "com.microsoft.QGemm" => {
            let alpha = node.float("alpha").unwrap_or(1.0);
            let [turns_a, turns_b] = ["transA", "transB"].map(|name| node.flag(name, false));
            Kernel::new(move |call| {
                let sums = product(&turned(operand(call, 0, 2, 0)?, turns_a), &call.tensor(3)?)?;
                let sums = call.optional_tensor(6)?.iter().fold(sums, |sums, bias| sums + bias);
                let scales = [call.tensor(1)? * alpha, call.tensor(4)?];
                match call.optional(7) {
                    Some(_) => requantized(call, sums, scales, [7, 8], [0, 1]),
                    None => Ok(sums.cast(DType::F32) * (&scales[0] * &scales[1])),
                }
            })
            .prepared(&[3, 5], Kernel::new(move |call| Ok(turned(operand(call, 0, 1, i64::from(!turns_b))?, turns_b))))
        }
        "com.microsoft.QLinearAdd" => Kernel::new(|call| requantize(call, real(call, 0)? + real(call, 3)?, 6)),
        "com.microsoft.QLinearMul" => Kernel::new(|call| requantize(call, real(call, 0)? * real(call, 3)?, 6)),
        "com.microsoft.QLinearGlobalAveragePool" => {
            node.one_of("channels_last", &[0]);
            Kernel::new(|call| {
                requantize(call, real(call, 0)?.mean_keepdim((2..call.shape(0)?.len()).collect::<Vec<_>>()), 3)
            })
        }
        "com.microsoft.MatMulNBits" => super::low_bit::product(node),
        _ => return None,
    })
}

/// How scales and zero points lie along a tensor: one in all, one for each place along an axis, or one for each block.
struct Scales {
    axis: i64,
    block: usize,
}

impl Scales {
    fn new(node: &Attributes) -> Self {
        let block = node.within("block_size", node.integer("block_size").unwrap_or(0), 0);
        Self { axis: node.integer("axis").unwrap_or(1), block }
    }

    /// Makes them broadcast over the first input.
    fn spread(&self, call: &Call, values: Tensor) -> Result<Tensor> {
        let shape = call.shape(0)?;
        if self.block == 0 || values.numel() == 1 {
            return for_axis(&values, self.axis, shape.len());
        }
        let dim = call.axis(self.axis)?;
        require!(values.rank() == shape.len(), Shape, "scales of {:?} are not for blocks of {shape:?}", values.shape());
        let mut repeated = Shape::from(values.shape());
        repeated.insert(dim + 1, self.block);
        Ok(values.unsqueeze(dim + 1).expand(&repeated[..]).flatten(dim, dim + 1).narrow(dim, 0, shape[dim]))
    }
}

/// One value, or a list for the places along an axis, in a shape that broadcasts. Anything else has such a shape already.
fn for_axis(values: &Tensor, axis: i64, rank: usize) -> Result<Tensor> {
    Ok(match (values.numel(), values.rank()) {
        (1, _) => values.reshape([]),
        (_, 1) => along(values, dimension(axis, rank)?, rank),
        _ => values.clone(),
    })
}

fn centred(x: &Tensor, zero: Option<&Tensor>) -> Tensor {
    zero.into_iter().fold(x.cast(DType::F32), |x, zero| x - zero.cast(DType::F32))
}

/// An input less its zero points, which lie along an axis.
fn operand(call: &Call, input: usize, zero: usize, axis: i64) -> Result<Tensor> {
    let x = call.tensor(input)?;
    let zero = call.optional_tensor(zero)?.map(|zero| for_axis(&zero, axis, x.rank())).transpose()?;
    Ok(centred(&x, zero.as_ref()))
}

/// The floats that an input stands for. Its scale and its zero point follow it.
fn real(call: &Call, input: usize) -> Result<Tensor> {
    Ok(operand(call, input, input + 2, 1)? * call.tensor(input + 1)?.reshape([]))
}

fn saturated(steps: Tensor, zero: Option<&Tensor>, dtype: DType) -> Result<Tensor> {
    require!(matches!(dtype, DType::U8 | DType::I8), DType, "it quantizes to u8 or i8, not to {dtype}");
    let least = if dtype == DType::U8 { 0 } else { -128 };
    let zero = zero.map(|zero| zero.cast(DType::F32));
    Ok(zero.into_iter().fold(steps.cast(DType::F32).round(), |x, zero| x + zero).clamp(least, least + 255).cast(dtype))
}

/// Floats as the integers of the first input's dtype, by the scale in this input and the zero point after it.
fn requantize(call: &Call, x: Tensor, scale: usize) -> Result<Tensor> {
    saturated(x / call.tensor(scale)?.reshape([]), call.optional_tensor(scale + 1)?.as_ref(), call.dtype(0)?)
}

/// Sums of products as the output's integers. The operands' `scales` lie along `axes` of the sums, and `output` has the
/// inputs with the output's scale and zero point.
fn requantized(call: &Call, sums: Tensor, scales: [Tensor; 2], output: [usize; 2], axes: [i64; 2]) -> Result<Tensor> {
    sums.check()?;
    let [a, b] = [0, 1].map(|side| for_axis(&scales[side], axes[side], sums.rank()));
    let factor = a? * b? / call.tensor(output[0])?.reshape([]);
    let zero = call.tensor(output[1])?.reshape([]);
    saturated(sums.cast(DType::F32) * factor.cast(DType::F32), Some(&zero), zero.dtype())
}

/// Adds up the parts of a sum that is cut into stretches of `step`, as `i32`.
fn in_parts(length: usize, step: usize, part: impl Fn(usize, usize) -> Result<Tensor>) -> Result<Tensor> {
    let exact = |start: usize| Ok(part(start, step.min(length - start))?.cast(DType::I32));
    (step..length).step_by(step).try_fold(exact(0)?, |sum, start| Ok(exact(start)? + sum))
}

fn product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    a.check().and(b.check())?;
    let inner = b.rank().saturating_sub(2);
    let depth = a.shape().last().filter(|&depth| b.shape().get(inner) == Some(depth));
    require!(depth.is_some(), Shape, "it cannot multiply {:?} by {:?}", a.shape(), b.shape());
    if a.numel() == 0 || b.numel() == 0 {
        return Ok(a.matmul(b).cast(DType::I32));
    }
    in_parts(b.shape()[inner], EXACT_TERMS, |start, count| {
        Ok(a.narrow(-1, start, count).matmul(&b.narrow(inner, start, count)))
    })
}

fn convolution(conv: &Conv, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    x.check().and(weight.check())?;
    let fits = weight.rank() > 2 && x.shape().get(1) == Some(&weight.shape()[1].saturating_mul(conv.groups));
    require!(fits, Shape, "a weight of {:?} does not fit an input of {:?}", weight.shape(), x.shape());
    let (channels, taps) = (weight.shape()[1], weight.shape()[2..].iter().product::<usize>().max(1));
    if taps > EXACT_TERMS {
        return conv.forward(&x.cast(DType::I32), &weight.cast(DType::I32), None);
    }
    let by_group = x.reshape([&[x.shape()[0], conv.groups, channels], &x.shape()[2..]].concat());
    in_parts(channels, EXACT_TERMS / taps, |start, count| {
        conv.forward(&by_group.narrow(2, start, count).flatten(1, 2), &weight.narrow(1, start, count), None)
    })
}
