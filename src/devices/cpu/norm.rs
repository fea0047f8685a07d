//! Layer, RMS and batch normalization. Variances take a second pass, so a large mean costs no accuracy.

use super::lanes::{edit, map, sum};
use super::pool;
use super::simd::vectorized;
use super::view::{Out, Scratch, View};
use crate::Result;
use crate::ops::NormOp;

/// The weight's gradient is summed in at most this many parts.
const PARTS: usize = 32;

/// What to subtract from a row, and what to multiply it by then.
#[inline(always)]
fn moments(norm: NormOp, row: &[f32]) -> (f32, f32) {
    let count = row.len() as f32;
    let mean = if norm.centered { sum([row], |[x]| x) / count } else { 0.0 };
    (mean, 1.0 / (sum([row], |[x]| (x - mean) * (x - mean)) / count + norm.eps).sqrt())
}

pub(super) fn norm(norm: NormOp, inputs: &[View], outputs: &mut [Out]) -> Result<()> {
    let [out, means, scales] = outputs else { unreachable!("a norm has three outputs") };
    let (width, x, weight) = (out.shape[1], inputs[0].dense::<f32>()?, inputs[1].dense::<f32>()?);
    let bias = inputs.get(2).map(View::dense::<f32>).transpose()?;
    let (mut out, mut means, mut scales) = (out.staged::<f32>()?, means.staged::<f32>()?, scales.staged::<f32>()?);
    let rows = pool::per_piece(3 * width);
    let means = means.chunks_mut(rows).chain(std::iter::repeat_with(Default::default));
    let pieces = x.chunks(rows * width).zip(out.chunks_mut(rows * width)).zip(means.zip(scales.chunks_mut(rows)));
    pool::for_each(3 * x.len(), pieces.collect::<Vec<_>>().into_iter(), |((x, out), (means, scales))| {
        for (row, (x, out)) in x.chunks(width).zip(out.chunks_mut(width)).enumerate() {
            vectorized! {
                let (mean, scale) = moments(norm, x);
                match &bias {
                    Some(bias) => map(out, [x, &weight, bias], |[x, weight, bias]| (x - mean) * scale * weight + bias),
                    None => map(out, [x, &weight], |[x, weight]| (x - mean) * scale * weight),
                }
                scales[row] = scale;
                if norm.centered {
                    means[row] = mean;
                }
            }
        }
    });
    Ok(())
}

pub(super) fn norm_backward(norm: NormOp, inputs: &[View], outputs: &mut [Out]) -> Result<()> {
    let [x_grad, weight_grad] = outputs else { unreachable!("a norm has two gradients") };
    let (grad, x, weight) = (inputs[0].dense::<f32>()?, inputs[1].dense::<f32>()?, inputs[2].dense::<f32>()?);
    let (means, scales) = (inputs[3].dense::<f32>()?, inputs[4].dense::<f32>()?);
    let [rows, width] = x_grad.shape.array();
    let part = rows.div_ceil(PARTS).max(pool::per_piece(6 * width));
    let (mut x_grad, mut partials) = (x_grad.staged::<f32>()?, Scratch::<f32>::new(rows.div_ceil(part) * width)?);
    let parts = x_grad.chunks_mut(part * width).zip(partials.chunks_mut(width)).enumerate();
    pool::for_each(6 * x.len(), parts, |(number, (x_grad, partial))| {
        partial.fill(0.0);
        for (row, out) in (number * part..).zip(x_grad.chunks_mut(width)) {
            let (grad, x) = (&grad[row * width..][..width], &x[row * width..][..width]);
            let (mean, scale) = (if norm.centered { means[row] } else { 0.0 }, scales[row]);
            vectorized! {
                map(out, [x], |[x]| (x - mean) * scale);
                edit(partial, [grad, out], |total, [grad, unit]| total + grad * unit);
                let along = sum([grad, &weight, out], |[grad, weight, unit]| grad * weight * unit) / width as f32;
                let level = if norm.centered { sum([grad, &weight], |[g, w]| g * w) / width as f32 } else { 0.0 };
                edit(out, [grad, &weight], |unit, [grad, weight]| (grad * weight - level - unit * along) * scale);
            }
        }
    });
    let mut weight_grad = weight_grad.staged::<f32>()?;
    weight_grad.fill(0.0);
    partials.chunks(width).for_each(|partial| edit(&mut weight_grad, [partial], |total, [x]| total + x));
    Ok(())
}

/// Adds up what `term` gives for one channel's part of each sample.
#[inline(always)]
fn channel_sum(
    [samples, channels, len]: [usize; 3],
    channel: usize,
    term: impl Fn(std::ops::Range<usize>) -> f32,
) -> f32 {
    // An empty tensor may claim any number of samples.
    let starts = (0..if len == 0 { 0 } else { samples }).map(|sample| (sample * channels + channel) * len);
    starts.map(|start| f64::from(term(start..start + len))).sum::<f64>() as f32
}

pub(super) fn batch_norm(eps: f32, inputs: &[View], outputs: &mut [Out]) -> Result<()> {
    let [out, means, variances] = outputs else { unreachable!("batch norm has three outputs") };
    let (x, weight, bias) = (inputs[0].dense::<f32>()?, inputs[1].dense::<f32>()?, inputs[2].dense::<f32>()?);
    let shape @ [samples, channels, len] = out.shape.array();
    let (mut means, mut variances, count) =
        (means.staged::<f32>()?, variances.staged::<f32>()?, (samples * len) as f32);
    pool::for_each(2 * x.len(), means.iter_mut().zip(variances.iter_mut()).enumerate(), |(channel, statistics)| {
        let mean = channel_sum(shape, channel, |part| vectorized!(sum([&x[part]], |[x]| x))) / count;
        let squares = channel_sum(shape, channel, |part| vectorized!(sum([&x[part]], |[x]| (x - mean) * (x - mean))));
        (*statistics.0, *statistics.1) = (mean, squares / count);
    });
    pool::for_each_row(&mut out.staged()?, len, len, |row, out| {
        let channel = row % channels;
        let (mean, scale, bias) = (means[channel], weight[channel] / (variances[channel] + eps).sqrt(), bias[channel]);
        vectorized!(map(out, [&x[row * len..]], |[x]| (x - mean) * scale + bias));
    });
    Ok(())
}

pub(super) fn batch_norm_backward(eps: f32, inputs: &[View], outputs: &mut [Out]) -> Result<()> {
    let [x_grad, weight_grad, bias_grad] = outputs else { unreachable!("batch norm has three gradients") };
    let dense = inputs.iter().map(View::dense::<f32>).collect::<Result<Vec<_>>>()?;
    let [grad, x, weight, means, variances] = std::array::from_fn(|input| &*dense[input]);
    let shape @ [samples, channels, len] = x_grad.shape.array();
    let (mut weight_grad, mut bias_grad) = (weight_grad.staged::<f32>()?, bias_grad.staged::<f32>()?);
    let scale = |channel: usize| 1.0 / (variances[channel] + eps).sqrt();
    pool::for_each(2 * x.len(), weight_grad.iter_mut().zip(bias_grad.iter_mut()).enumerate(), |(channel, sums)| {
        let mean = means[channel];
        let along =
            |part: std::ops::Range<usize>| vectorized!(sum([&grad[part.clone()], &x[part]], |[g, x]| g * (x - mean)));
        *sums.0 = channel_sum(shape, channel, along) * scale(channel);
        *sums.1 = channel_sum(shape, channel, |part| vectorized!(sum([&grad[part]], |[grad]| grad)));
    });
    pool::for_each_row(&mut x_grad.staged()?, len, 2 * len, |row, out| {
        let (channel, count) = (row % channels, (samples * len) as f32);
        let (mean, level, along) =
            (means[channel], bias_grad[channel] / count, weight_grad[channel] * scale(channel) / count);
        let (factor, inputs) = (scale(channel) * weight[channel], [&grad[row * len..], &x[row * len..]]);
        vectorized!(map(out, inputs, |[grad, x]| (grad - level - (x - mean) * along) * factor));
    });
    Ok(())
}
