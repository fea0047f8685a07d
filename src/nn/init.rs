//! The initializers of `torch.nn.init`. Each [sets](Param::set) a parameter, from its device's default generator.
//!
//! ```
//! use consort::nn::{Linear, init};
//!
//! let mut layer = Linear::new(16, 4, consort::Device::default());
//! init::kaiming_normal(&mut layer.weight, init::Fan::In, init::RELU_GAIN)?;
//! layer.bias.iter_mut().try_for_each(|bias| init::constant(bias, 0.0))?;
//! # Ok::<(), consort::Error>(())
//! ```

use std::f64::consts::{FRAC_2_SQRT_PI, PI, SQRT_2};

use super::Param;
use crate::error::ensure;
use crate::{DType, Result, Tensor};

/// The gain for a layer that ReLU follows, and the default of PyTorch's Kaiming initializers.
pub const RELU_GAIN: f64 = SQRT_2;
/// The gain for a layer that `tanh` follows.
pub const TANH_GAIN: f64 = 5.0 / 3.0;

/// The gain for a layer that a leaky ReLU follows.
pub fn leaky_relu_gain(negative_slope: f64) -> f64 {
    (2.0 / (1.0 + negative_slope * negative_slope)).sqrt()
}

/// Which pass a Kaiming initializer keeps the variance of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fan {
    /// The forward pass.
    In,
    /// The backward pass.
    Out,
}

/// One value everywhere.
#[track_caller]
pub fn constant(param: &mut Param, value: f64) -> Result<()> {
    param.set(&Tensor::full(param.shape(), value, DType::F32, param.device()))
}

/// Uniform values from `low` to `high`.
#[track_caller]
pub fn uniform(param: &mut Param, low: f64, high: f64) -> Result<()> {
    ensure!(low <= high && (high - low).is_finite(), Invalid, "cannot draw uniformly from {low} to {high}");
    param.set(&(Tensor::rand(param.shape(), param.device()) * (high - low) + low))
}

/// Normal values.
#[track_caller]
pub fn normal(param: &mut Param, mean: f64, std: f64) -> Result<()> {
    check_normal(mean, std)?;
    param.set(&(Tensor::randn(param.shape(), param.device()) * std + mean))
}

/// Normal values that lie within `bounds`. As in PyTorch, those are values, and not multiples of `std`.
///
/// # Errors
///
/// If the bounds are out of order, or both more than four deviations to one side of the mean.
#[track_caller]
pub fn trunc_normal(param: &mut Param, mean: f64, std: f64, bounds: [f64; 2]) -> Result<()> {
    check_normal(mean, std)?;
    let [low, high] = bounds.map(|bound| (bound - mean) / std);
    ensure!(low <= high && low <= 4.0 && high >= -4.0, Invalid, "{bounds:?} holds almost none of the distribution");
    let device = param.device();
    let [low, high] = [low, high].map(|bound| Tensor::full([], bound / SQRT_2, DType::F32, device).erf());
    let levels = Tensor::rand(param.shape(), device) * (high - &low) + low;
    param.set(&(inverse_erf(&levels) * (std * SQRT_2) + mean).clamp(bounds[0], bounds[1]))
}

/// Uniform values whose variance is `gain²` over the mean of the fan-in and the fan-out.
#[track_caller]
pub fn xavier_uniform(param: &mut Param, gain: f64) -> Result<()> {
    let bound = gain * (6.0 / (fan(param, Fan::In)? + fan(param, Fan::Out)?)).sqrt();
    uniform(param, -bound, bound)
}

/// Normal values with the variance of [`xavier_uniform`].
#[track_caller]
pub fn xavier_normal(param: &mut Param, gain: f64) -> Result<()> {
    normal(param, 0.0, gain * (2.0 / (fan(param, Fan::In)? + fan(param, Fan::Out)?)).sqrt())
}

/// Uniform values whose variance is `gain²` over the fan.
#[track_caller]
pub fn kaiming_uniform(param: &mut Param, mode: Fan, gain: f64) -> Result<()> {
    let bound = gain * (3.0 / fan(param, mode)?).sqrt();
    uniform(param, -bound, bound)
}

/// Normal values with the variance of [`kaiming_uniform`].
#[track_caller]
pub fn kaiming_normal(param: &mut Param, mode: Fan, gain: f64) -> Result<()> {
    normal(param, 0.0, gain / fan(param, mode)?.sqrt())
}

/// Random orthonormal rows, or columns if those are fewer, times `gain`. Dimensions after the first count as one.
#[track_caller]
pub fn orthogonal(param: &mut Param, gain: f64) -> Result<()> {
    require_matrix(param)?;
    ensure!(gain.is_finite(), Invalid, "the gain must be finite, not {gain}");
    let [_, rows, columns] = param.spec().shape.around(0);
    let shape @ [_, width] = [rows.min(columns), rows.max(columns)];
    let mut vectors: Vec<f64> = Tensor::randn(shape, param.device()).read::<f32>()?.iter().map(|&x| x.into()).collect();
    orthonormalize(&mut vectors, width.max(1));
    let matrix = Tensor::from_vec(vectors.iter().map(|x| (x * gain) as f32).collect(), shape, param.device());
    let matrix = if rows > columns { matrix.transpose(0, 1) } else { matrix };
    param.set(&matrix.reshape(param.shape()))
}

fn check_normal(mean: f64, std: f64) -> Result<()> {
    let is_valid = mean.is_finite() && std.is_finite() && std >= 0.0;
    ensure!(is_valid, Invalid, "no normal distribution has a mean of {mean} and a deviation of {std}");
    Ok(())
}

fn require_matrix(param: &Param) -> Result<()> {
    param.check()?;
    ensure!(param.rank() >= 2, Shape, "this initializer needs two dimensions or more, not {:?}", param.shape());
    Ok(())
}

fn fan(param: &Param, fan: Fan) -> Result<f64> {
    require_matrix(param)?;
    let [outputs, inputs, kernel] = param.spec().shape.around(1);
    let channels = if fan == Fan::In { inputs } else { outputs };
    Ok((channels * kernel).max(1) as f64)
}

/// Winitzki's approximation, and then two steps of Newton's method.
fn inverse_erf(levels: &Tensor) -> Tensor {
    const SHAPE: f64 = 0.147;
    let edge = 1.0 - f32::EPSILON;
    let levels = levels.clamp(-edge, edge);
    let logarithm = (-levels.pow(2)).log1p();
    let middle = &logarithm * 0.5 + 2.0 / (PI * SHAPE);
    let guess = ((middle.pow(2) - logarithm / SHAPE).sqrt() - middle).clamp_min(0).sqrt() * levels.sign();
    (0..2).fold(guess, |x, _| &x - ((x.erf() - &levels) * x.pow(2).exp() / FRAC_2_SQRT_PI).clamp(-0.01, 0.01))
}

/// The modified Gram-Schmidt process, on rows of this width.
fn orthonormalize(mut rows: &mut [f64], width: usize) {
    // Eight running sums let the loop vectorize.
    let dot = |a: &[f64], b: &[f64]| {
        let mut sums = [0.0; 8];
        for (a, b) in a.chunks(8).zip(b.chunks(8)) {
            sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += a * b);
        }
        sums.iter().sum::<f64>()
    };
    while let Some(row) = rows.split_off_mut(..width) {
        let length = dot(row, row).sqrt();
        row.iter_mut().for_each(|x| *x /= length);
        for later in rows.chunks_mut(width) {
            let along = dot(row, later);
            later.iter_mut().zip(&*row).for_each(|(x, unit)| *x -= along * unit);
        }
    }
}
