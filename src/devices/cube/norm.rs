//! Layer and RMS normalization. Variances take a second pass, so a large mean costs no accuracy.

use super::gpu::Gpu;
use super::kernel::Kernel;
use super::lang::{F32, Operand, Value};
use super::reduce::{Reduction, Sink};
use super::rows::Rows;
use super::view::View;
use crate::Result;
use crate::ops::NormOp;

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
