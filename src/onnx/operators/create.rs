//! Operators that make values, convert them, or draw them at random.

use crate::onnx::array::{Array, MAX_ELEMENTS, float, integer};
use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Call, Kernel, Outputs, outputs, sizes};
use crate::onnx::errors::{invalid, require};
use crate::onnx::value::Value;
use crate::{DType, Result, Scalar, Tensor};

/// `Constant` or `ConstantOfShape`, with the tensor in its attribute `value`.
pub(in crate::onnx) fn constant(node: &Attributes, value: Option<Array>) -> Kernel {
    if node.op_type == "ConstantOfShape" {
        let dtype = value.as_ref().map_or(DType::F32, |value| value.dtype);
        let value = value.map_or(Some(0.0.into()), |value| value.number());
        return Kernel::new(move |call| {
            full(call, &sizes(&call.integers(0)?)?, value.ok_or_else(|| invalid("it takes one value"))?, dtype)
        });
    }
    let list = |dtype, values: Vec<Scalar>| Array::new(dtype, &[values.len()], values);
    let value = value
        .or_else(|| Some(Array::new(DType::F32, &[], [node.float("value_float")?.into()])))
        .or_else(|| Some(Array::new(DType::I64, &[], [node.integer("value_int")?.into()])))
        .or_else(|| Some(list(DType::F32, node.floats("value_floats")?.into_iter().map(Scalar::from).collect())))
        .or_else(|| Some(list(DType::I64, node.integers("value_ints")?.into_iter().map(Scalar::from).collect())))
        .map(Value::from);
    if value.is_none() {
        node.refuse("no plain value");
    }
    Kernel::new(move |_| value.clone().ok_or_else(|| invalid("it has no value")))
}

fn full(call: &Call, shape: &[usize], value: Scalar, dtype: DType) -> Result<Value> {
    match Array::full(shape, value, dtype) {
        Some(array) => Ok(array.into()),
        None => Ok(Tensor::full(shape, value, dtype, call.device()?).into()),
    }
}

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    Some(match op_type {
        "Cast" | "CastLike" => {
            // These apply only to 8-bit floats.
            node.ignore(&["saturate", "round_mode"]);
            let fixed = if op_type == "Cast" { node.required("to", |node, name| Some(node.dtype(name))) } else { None };
            Kernel::new(move |call| {
                let dtype = fixed.map_or_else(|| call.dtype(1), Ok)?;
                call.either(call.value(0)?, |x| Some(x.map(dtype, |value| value)), |x| x.cast(dtype))
            })
        }
        "Range" => {
            node.one_of("stash_type", &[1]);
            Kernel::new(range)
        }
        "EyeLike" => {
            let (dtype, diagonal) = (node.dtype("dtype"), node.integer("k").unwrap_or(0));
            Kernel::new(move |call| {
                let ones = Tensor::ones(call.shape(0)?, dtype.unwrap_or(call.dtype(0)?), call.device()?);
                Ok(ones.tril(diagonal).triu(diagonal))
            })
        }
        "HannWindow" => cosine_window(node, [0.5, 0.5, 0.0]),
        "HammingWindow" => {
            let defaults = if node.opset < 29 { [25.0 / 46.0, 21.0 / 46.0] } else { [0.54, 0.46] };
            let [alpha, beta] = [node.float("alpha"), node.float("beta")];
            cosine_window(node, [alpha.unwrap_or(defaults[0]), beta.unwrap_or(defaults[1]), 0.0])
        }
        "BlackmanWindow" => cosine_window(node, [0.42, 0.5, 0.08]),
        "RandomNormal" | "RandomNormalLike" => {
            let (mean, scale) = (node.float("mean").unwrap_or(0.0), node.float("scale").unwrap_or(1.0));
            random(node, move |shape, call| Ok(Tensor::randn(shape, call.device()?) * scale + mean))
        }
        "RandomUniform" | "RandomUniformLike" => {
            let (low, high) = (node.float("low").unwrap_or(0.0), node.float("high").unwrap_or(1.0));
            random(node, move |shape, call| Ok(Tensor::rand(shape, call.device()?) * (high - low) + low))
        }
        "Bernoulli" => random(node, |shape, call| Ok(Tensor::rand(shape, call.device()?).lt(call.tensor(0)?))),
        "Dropout" => {
            let ratio = node.float("ratio").unwrap_or(0.5);
            let has_mask = node.outputs > 1;
            // A seed promises another runtime's draws, which matter only if something is dropped.
            let is_seeded = node.integer("seed").is_some();
            if is_seeded && node.has_input(2) {
                node.refuse("a seed");
            }
            let kernel = Kernel::with_outputs(2, move |call| dropout(call, ratio, has_mask));
            if node.has_input(2) { kernel.impure() } else { kernel }
        }
        _ => return None,
    })
}

fn range(call: &Call) -> Result<Value> {
    let dtype = call.dtype(0)?;
    let [start, end, step] = [call.value(0)?.item()?, call.value(1)?.item()?, call.value(2)?.item()?];
    let count = match dtype.is_float() {
        true => ((float(end) - float(start)) / float(step)).ceil(),
        false => ((i128::from(integer(end)) - i128::from(integer(start))) as f64 / float(step)).ceil(),
    };
    require!(count.is_finite(), Invalid, "there is no range from {start} to {end} in steps of {step}");
    let count = count as usize;
    if count <= MAX_ELEMENTS {
        let at = |place: usize| match dtype.is_float() {
            true => Scalar::from(float(start) + place as f64 * float(step)),
            false => integer(start).wrapping_add((place as i64).wrapping_mul(integer(step))).into(),
        };
        return Ok(Array::new(dtype, &[count], (0..count).map(at)).into());
    }
    Ok(match dtype.is_float() {
        true => Tensor::arange(0, count, 1, call.device()?).cast(DType::F32) * step + start,
        false => Tensor::arange(start, end, step, call.device()?),
    }
    .cast(dtype)
    .into())
}

/// `a - b cos(x) + c cos(2x)` over one turn.
fn cosine_window(node: &Attributes, [a, b, c]: [f64; 3]) -> Kernel {
    let is_periodic = node.flag("periodic", true);
    let dtype = node.dtype("output_datatype").unwrap_or(DType::F32);
    Kernel::new(move |call| {
        let size = call.integer(0)?;
        let period = size as f64 - f64::from(!is_periodic);
        let angles = Tensor::arange(0, size, 1, call.device()?) * (std::f64::consts::TAU / period);
        Ok((angles.cos() * -b + (angles * 2).cos() * c + a).cast(dtype))
    })
}

/// Draws come from the device's generator, which `consort::seed` sets.
fn random(node: &Attributes, draw: impl Fn(&[usize], &Call) -> Result<Tensor> + Send + Sync + 'static) -> Kernel {
    let dtype = node.dtype("dtype");
    let shape = (!node.has_input(0)).then(|| node.required("shape", |node, name| node.sizes(name, 0)));
    let kernel = Kernel::new(move |call| match &shape {
        Some(shape) => Ok(draw(shape, call)?.cast(dtype.unwrap_or(DType::F32))),
        None => Ok(draw(call.shape(0)?, call)?.cast(dtype.unwrap_or(call.dtype(0)?))),
    });
    kernel.impure()
}

fn dropout(call: &Call, ratio: f64, has_mask: bool) -> Result<Outputs> {
    let x = call.tensor(0)?;
    let is_training = call.is_training && call.item(2)?.is_some_and(|flag| integer(flag) != 0);
    let ratio = if is_training { call.item(1)?.map_or(ratio, float) } else { 0.0 };
    if !has_mask {
        return outputs([if ratio == 0.0 { x } else { x.dropout(ratio) }]);
    }
    if ratio == 0.0 {
        let all = Tensor::ones([], DType::Bool, x.device()).expand(x.shape());
        return outputs([x, all]);
    }
    let factors = x.ones_like().dropout(ratio);
    outputs([x * &factors, factors.ne(0)])
}
