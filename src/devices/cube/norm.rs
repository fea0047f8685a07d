//! Layer, RMS and batch normalization. Variances take a second pass, so a large mean costs no accuracy.

use super::elementwise::{copy_all, map};
use super::generate::fill;
use super::gpu::Gpu;
use super::kernel::{Code, Kernel};
use super::lang::{F32, Operand, Value};
use super::reduce::{Reduction, Sink};
use super::rows::Rows;
use super::view::View;
use crate::ops::NormOp;
use crate::{DType, Result};

fn square(x: Value) -> Value {
    x * x
}

pub(super) fn norm(gpu: &Gpu, NormOp { centered, eps }: NormOp, inputs: &[View], outputs: &[View]) -> Result<()> {
    let mut rows = Rows::new(gpu.kernel("norm").depending_on(inputs.len()), inputs.iter().chain(&outputs[..1]));
    let (x, weight, out) = (rows.input(&inputs[0]), rows.per_column(&inputs[1]), rows.output(&outputs[0]));
    let bias = inputs.get(2).map(|bias| rows.per_column(bias));
    let means = rows.kernel.optional(centered.then_some(&outputs[1]), Kernel::output);
    let (scales, eps) = (rows.kernel.output(&outputs[2]), rows.kernel.float(eps));
    rows.launch(move |row| {
        let mean = means.map_or(0.typed(F32), |_| row.mean([x], |[x]| x));
        let scale = 1.0 / (row.mean([x], |[x]| square(x - mean)) + eps).sqrt();
        match bias {
            Some(bias) => row.map(out, [x, weight, bias], |_, [x, weight, bias]| (x - mean) * scale * weight + bias),
            None => row.map(out, [x, weight], |_, [x, weight]| (x - mean) * scale * weight),
        }
        row.team.once(|| {
            means.iter().for_each(|means| means.set(row.number, mean));
            scales.set(row.number, scale);
        });
    })
}

pub(super) fn norm_backward(gpu: &Gpu, norm: NormOp, inputs: &[View], outputs: &[View]) -> Result<()> {
    // What a row's elements had subtracted, and were then multiplied by.
    let statistics = |kernel: &mut Kernel| {
        let means = kernel.optional(norm.centered.then_some(&inputs[3]), Kernel::input);
        let scales = kernel.input(&inputs[4]);
        move |row: Value| (means.map_or(0.typed(F32), |means| means.get(row)), scales.get(row))
    };
    let mut rows = Rows::new(gpu.kernel("norm_grad"), inputs[..3].iter().chain(&outputs[..1]));
    let ([grad, x], weight) = ([0, 1].map(|number| rows.input(&inputs[number])), rows.per_column(&inputs[2]));
    let (out, of_row) = (rows.output(&outputs[0]), statistics(&mut rows.kernel));
    rows.launch(move |row| {
        let (mean, scale) = of_row(row.number);
        let along = row.mean([grad, weight, x], |[grad, weight, x]| grad * weight * ((x - mean) * scale));
        let level = if norm.centered { row.mean([grad, weight], |[grad, weight]| grad * weight) } else { 0.typed(F32) };
        row.map(out, [grad, weight, x], |_, [grad, weight, x]| {
            (grad * weight - level - (x - mean) * scale * along) * scale
        });
    })?;

    let mut kernel = gpu.kernel("norm_weight_grad");
    let ([grad, x], of_row) = ([0, 1].map(|number| kernel.grid(&inputs[number])), statistics(&mut kernel));
    Reduction::sum(inputs[0].shape()[0], true).run(kernel, &Sink::new(&outputs[1]), move |column, row| {
        let (mean, scale) = of_row(row);
        grad.get([row, column]) * (x.get([row, column]) - mean) * scale
    })
}

/// Sums a term over each channel of the first input, which is `[n, c, l]`. The others are too, or are `[c]`.
fn channel_sums<const N: usize>(
    mut kernel: Kernel,
    inputs: [&View; N],
    sink: &Sink,
    term: impl Fn([Value; N]) -> Value + Code,
) -> Result<()> {
    let shape = inputs[0].shape();
    let inputs = inputs
        .map(|x| kernel.input(&if x.shape().len() == 1 { x.spread(1, shape) } else { x.clone() }.permute(&[1, 0, 2])));
    let len = kernel.size(shape[0] * shape[2]);
    Reduction::sum(shape[0] * shape[2], shape[2] == 1)
        .run(kernel, sink, move |channel, i| term(inputs.map(|x| x.get(channel * len + i))))
}

pub(super) fn batch_norm(gpu: &Gpu, eps: f32, inputs: &[View], outputs: &[View]) -> Result<()> {
    let ([x, weight, bias], [out, mean, variance]) = (inputs, outputs) else {
        unreachable!("batch norm has three of each")
    };
    let count = x.shape()[0] * x.shape()[2];
    if count == 0 {
        return [mean, variance].into_iter().try_for_each(|statistic| fill(gpu, f32::NAN, statistic));
    }
    channel_sums(gpu.kernel("batch_mean"), [x], &Sink::new(mean).divided_by(count), |[x]| x)?;
    let spread = Sink::new(variance).divided_by(count);
    channel_sums(gpu.kernel("batch_variance"), [x, mean], &spread, |[x, mean]| square(x - mean))?;

    let mut kernel = gpu.kernel("batch_norm");
    let (eps, [a, b, c, d]) = (kernel.float(eps), [mean, variance, weight, bias].map(|each| each.spread(1, x.shape())));
    map(kernel, [x, &a, &b, &c, &d], [out], move |_, [x, mean, variance, weight, bias]| {
        [(x - mean) * (weight / (variance + eps).sqrt()) + bias]
    })
}

pub(super) fn batch_norm_backward(gpu: &Gpu, eps: f32, inputs: &[View], outputs: &[View]) -> Result<()> {
    let [grad, x, weight, mean, variance] = inputs else { unreachable!("its gradient has five inputs") };
    // The two sums share a buffer, which keeps the last kernel within the bindings that every device allows.
    let [samples, channels, len] = x.shape().array();
    let sums = gpu.scratch(DType::F32, &[2 * channels])?;
    let [along, level] = [0, channels].map(|start| sums.narrow(0, start, channels));
    channel_sums(gpu.kernel("batch_bias_grad"), [grad], &Sink::new(&level), |[grad]| grad)?;
    let mut kernel = gpu.kernel("batch_weight_grad");
    let floor = kernel.float(eps);
    channel_sums(kernel, [grad, x, mean, variance], &Sink::new(&along), move |[grad, x, mean, variance]| {
        grad * (x - mean) / (variance + floor).sqrt()
    })?;
    copy_all(gpu, [&along, &level].into_iter().zip(&outputs[1..]))?;

    let mut kernel = gpu.kernel("batch_norm_grad");
    let [eps, count] = [eps, (samples * len) as f32].map(|number| kernel.float(number));
    let [a, b, c, d, e] = [weight, mean, variance, &along, &level].map(|each| each.spread(1, x.shape()));
    map(
        kernel,
        [grad, x, &a, &b, &c, &d, &e],
        [&outputs[0]],
        move |_, [grad, x, weight, mean, variance, along, level]| {
            let scale = 1.0 / (variance + eps).sqrt();
            [(grad - (level + (x - mean) * scale * along) / count) * (scale * weight)]
        },
    )
}
