//! `DFT` and `STFT`. A transform is a product with a matrix of sines and cosines, so it runs on every device and has a
//! gradient. The last dimension of a signal holds its real part, and its imaginary part if it has one.

use std::f64::consts::TAU;

use super::layout::padded;
use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Call, Kernel, along};
use crate::onnx::errors::require;
use crate::{DType, Device, Result, Tensor};

/// The longest transform. Its matrix grows with the square of the length.
const MAX_LENGTH: i64 = 8192;

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    Some(match op_type {
        "DFT" => {
            let axis = if node.opset < 20 { node.integer("axis").unwrap_or(1) } else { -2 };
            let is_inverse = node.flag("inverse", false);
            let is_one_sided = node.flag("onesided", false);
            Kernel::new(move |call| dft(call, call.integer_or(2, axis)?, is_inverse, is_one_sided))
        }
        "STFT" => {
            let is_one_sided = node.flag("onesided", true);
            Kernel::new(move |call| stft(call, is_one_sided))
        }
        _ => return None,
    })
}

fn dft(call: &Call, axis: i64, is_inverse: bool, is_one_sided: bool) -> Result<Tensor> {
    let input = float_input(call)?;
    let dim = call.axis(axis)?;
    require!(dim + 1 < input.rank(), Shape, "its axis cannot be the last, which holds the parts of complex numbers");
    let size = input.shape()[dim] as i64;
    let gives_reals = is_inverse && is_one_sided;
    let length = checked_length(call.integer_or(1, if gives_reals { 2 * (size - 1) } else { size })?)?;
    let half = length / 2 + 1;

    let mut widths = vec![[0; 2]; input.rank()];
    widths[dim][1] = if gives_reals { half } else { length } as i64 - size;
    let signal = padded(input.cast(DType::F32), &widths, 0.into()).transpose(dim, -2);
    let result = match (is_inverse, is_one_sided) {
        (false, _) => transform(&signal, length, if is_one_sided { half } else { length }, -1.0)?,
        (true, false) => transform(&signal, length, length, 1.0)? / length,
        (true, true) => {
            // A bin also stands for its mirror image, unless it is its own.
            let counts = (0..half).map(|bin| if 2 * bin % length == 0 { 1f32 } else { 2.0 }).collect();
            let counts = Tensor::from_vec(counts, [half, 1], input.device());
            transform(&(signal * counts), length, length, 1.0)?.narrow(-1, 0, 1) / length
        }
    };
    Ok(result.transpose(dim, -2).cast(input.dtype()))
}

fn stft(call: &Call, is_one_sided: bool) -> Result<Tensor> {
    let input = float_input(call)?;
    // PyTorch's older exporter leaves out the last dimension of a real signal.
    let signal = if input.rank() == 2 { input.unsqueeze(2) } else { input.clone() };
    let [batch, samples, parts] = signal.dims()?;
    let window = call.optional_tensor(2)?;
    let usual_length = window.as_ref().map_or(samples, Tensor::numel) as i64;
    let length = checked_length(call.integer_or(3, usual_length)?)?;
    require!(window.iter().all(|window| window.shape() == [length]), Shape, "its window is not a frame of {length}");
    require!(length <= samples, Shape, "a frame of {length} is longer than the signal of {samples}");
    let step = call.integer(1)?;
    require!(step > 0, Invalid, "its frame_step must be positive, not {step}");

    let count = (samples - length) / step as usize + 1;
    let starts = Tensor::arange(0, count, 1, input.device()).unsqueeze(1) * step;
    let places = (starts + Tensor::arange(0, length, 1, input.device())).flatten(0, 1);
    let frames = signal.cast(DType::F32).index_select(1, &places).reshape([batch, count, length, parts]);
    let frames = window.iter().fold(frames, |frames, window| frames * along(window, 2, 4));
    let bins = if is_one_sided { length / 2 + 1 } else { length };
    Ok(transform(&frames, length, bins, -1.0)?.cast(input.dtype()))
}

fn float_input(call: &Call) -> Result<Tensor> {
    let dtype = call.dtype(0)?;
    require!(dtype.is_float(), DType, "its signal must be floats, not {dtype}");
    call.tensor(0)
}

fn checked_length(length: i64) -> Result<usize> {
    require!((1..=MAX_LENGTH).contains(&length), Shape, "its length must be from 1 to {MAX_LENGTH}, not {length}");
    Ok(length as usize)
}

/// From `[.., terms, parts]` to `[.., bins, 2]`: bin `k` is the sum of `signal[n] * exp(sign * 2πi * k * n / length)`.
fn transform(signal: &Tensor, length: usize, bins: usize, sign: f64) -> Result<Tensor> {
    signal.check()?;
    let (outer, inner) = signal.shape().split_at(signal.rank() - 2);
    let (terms, parts) = (inner[0], inner[1]);
    require!(matches!(parts, 1 | 2), Shape, "the last dimension of a signal must be 1 or 2, not {parts}");
    let device = signal.device();
    let turns = Tensor::arange(0, terms, 1, device).unsqueeze(1) * Tensor::arange(0, bins, 1, device);
    let turns = turns.remainder(length);
    let product = |part: usize| {
        let matrix = roots_of_unity(length, sign, part == 1, device).embedding(&turns).flatten(1, 2);
        signal.narrow(-1, part, 1).reshape([outer.iter().product(), terms]).matmul(&matrix)
    };
    let sums = if parts == 1 { product(0) } else { product(0) + product(1) };
    Ok(sums.reshape([outer, &[bins, 2]].concat()))
}

/// `exp(sign * 2πi * n / length)` for each `n`, as `[length, 2]`. They are multiplied by `i` if `is_imaginary`.
fn roots_of_unity(length: usize, sign: f64, is_imaginary: bool, device: Device) -> Tensor {
    let root = |n: usize| {
        let (sin, cos) = (sign * TAU * n as f64 / length as f64).sin_cos();
        // Quarter turns are exact, so that the bins of a real signal that should be real are.
        let [sin, cos] = if (4 * n).is_multiple_of(length) { [sin.round(), cos.round()] } else { [sin, cos] };
        if is_imaginary { [-sin as f32, cos as f32] } else { [cos as f32, sin as f32] }
    };
    Tensor::from_vec((0..length).flat_map(root).collect(), [length, 2], device)
}
