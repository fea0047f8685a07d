//! Batch normalization of `[samples, channels, len]`, in three launches each way.
//!
//! The first takes two sums over each part of a channel, from one read of memory. The second combines a channel's parts
//! and writes its row of a table of coefficients, which the third applies. The forward pass subtracts a channel's
//! first element from all of it, and takes a part's squares about the part's own mean, so a large mean costs no accuracy.

use super::elementwise::{Spacing, map};
use super::generate::fill;
use super::gpu::Gpu;
use super::kernel::{Array, Code, Kernel};
use super::lang::{F32, Operand, U32, Value};
use super::math;
use super::row_threads::{Team, team_size};
use super::storage::LANES;
use super::view::View;
use crate::{DType, Result};

/// How many single elements of each input a thread keeps in its registers, or else how many vectors.
const SCALAR_TURNS: usize = 16;
const VECTOR_TURNS: usize = 8;
/// With this many channels side by side in memory, each thread takes a part of its own.
const MANY_CHANNELS: usize = 32;

/// Two sums for each part of each channel.
struct Parts {
    /// `[parts, channels, 2]`.
    sums: View,
    /// The elements in a channel, and in each of its parts but the last.
    count: usize,
    span: usize,
}

/// The elements of one part, in a kernel.
struct Part<const N: usize> {
    team: Team,
    channel: Value,
    size: Value,
    /// This thread's elements of each input, each with whether it lies past the part's end.
    elements: Vec<([Value; N], Value)>,
}

impl<const N: usize> Part<N> {
    fn sum(&self, term: impl Fn([Value; N]) -> Value) -> Value {
        let terms = self.elements.iter().map(|&(x, is_past_end)| term(x).unless(is_past_end, 0.0));
        self.team.combine(terms.reduce(|a, b| a + b).expect("a thread has elements"), |a, b| a + b)
    }
}

/// A channel's [`Parts`], in a kernel.
#[derive(Clone, Copy)]
struct Channel {
    team: Team,
    number: Value,
    sums: Array,
    /// The channels, the parts, and the `count` and `span` of the [`Parts`].
    sizes: [Value; 4],
}

impl Channel {
    /// The sum of a term for each part, which is found from the part's size and its two sums.
    fn sum(self, term: impl Fn(Value, [Value; 2]) -> Value) -> Value {
        let [channels, parts, count, span] = self.sizes;
        self.team.sum(parts, |part| {
            let first = (part * channels + self.number) * 2;
            term((count - part * span).min(span).cast(F32), [self.sums.get(first), self.sums.get(first + 1)])
        })
    }

    fn count(self) -> Value {
        self.sizes[2].cast(F32)
    }
}

impl Parts {
    /// Launches a team for each part of the inputs, which must not be empty.
    fn of<const N: usize>(
        mut kernel: Kernel,
        inputs: [&View; N],
        code: impl Fn(&Part<N>) -> [Value; 2] + Code,
    ) -> Result<Self> {
        let [samples, channels, len] = inputs[0].shape().array();
        let count = samples * len;
        let inputs = inputs.map(|x| x.permute(&[1, 0, 2]));
        let is_wide = len.is_multiple_of(LANES) && inputs.iter().all(|x| Spacing::of(&x.layout) == Spacing::Vector);
        let run = if is_wide { LANES } else { 1 };
        let turns = if is_wide { VECTOR_TURNS } else { SCALAR_TURNS };
        let members = if len == 1 && channels >= MANY_CHANNELS { 1 } else { team_size(channels, count) };
        let span = members * turns * run;
        let parts = count.div_ceil(span);
        let sums = kernel.gpu.scratch(DType::F32, &[parts, channels, 2])?;

        kernel.depend_on(is_wide);
        let inputs = inputs.map(|x| Array { cells: kernel.cells(&x, is_wide, false), axis: kernel.axis(&x.layout) });
        let results = kernel.output(&sums);
        let end = kernel.size(count);
        let coordinates = kernel.coordinates([parts, channels]);
        kernel.in_teams(parts * channels, members, move |number, team| {
            let [part, channel] = coordinates(number);
            let start = part * span;
            let mut elements = Vec::new();
            for turn in 0..turns {
                let place = start + (team.member + turn * members) * run;
                let index = channel * end + place.min(end - run);
                let runs = inputs.map(|x| x.cells.load_run(x.axis.position(index), run));
                elements.extend((0..run).map(|lane| (runs.each_ref().map(|values| values[lane]), place.ge(end))));
            }
            let [first, second] = code(&Part { team, channel, size: (end - start).min(span).cast(F32), elements });
            team.once(|| {
                results.set(number * 2, first);
                results.set(number * 2 + 1, second);
            });
        })?;
        Ok(Self { sums, count, span })
    }

    /// Launches a team for each channel, whose code gives the channel's row of the table that this returns.
    fn combine(self, mut kernel: Kernel, code: impl Fn(Channel) -> [Value; LANES] + Code) -> Result<View> {
        let [parts, channels, _] = self.sums.shape().array();
        let table = kernel.gpu.scratch(DType::F32, &[channels, LANES])?;
        let sums = kernel.input(&self.sums);
        let rows = kernel.cells(&table, true, true);
        let sizes = kernel.sizes([channels, parts, self.count, self.span]);
        kernel.in_teams(channels, team_size(channels, parts), move |number, team| {
            let row = code(Channel { team, number, sums, sizes });
            team.once(|| rows.store_vector(number * LANES, row));
        })?;
        Ok(table)
    }
}

/// Sets each element of `out` from its channel's row of the table, and the inputs' elements.
fn apply<const N: usize>(
    mut kernel: Kernel,
    table: &View,
    inputs: [&View; N],
    out: &View,
    formula: fn([Value; LANES], [Value; N]) -> Value,
) -> Result<()> {
    let shape @ [_, _, len] = out.shape().array();
    // The lanes of a vector then ask for the same row, which the compiler loads once.
    let ignored_bits = if len.is_multiple_of(LANES) { LANES as u32 - 1 } else { 0 };
    kernel.depend_on(ignored_bits);
    let rows = kernel.cells(table, true, false);
    let coordinates = kernel.coordinates(shape);
    map(kernel, inputs, [out], move |index, x| {
        let [_, channel, _] = coordinates(index & !ignored_bits);
        [formula(rows.load_vector(channel * LANES), x)]
    })
}

/// Code that gives a channel's first element, or 0 if that is not finite.
fn pivots(kernel: &mut Kernel, x: &View) -> impl Fn(Value) -> Value + use<> {
    let x = kernel.grid(x);
    move |channel| {
        let first = x.get([0.typed(U32), channel, 0.typed(U32)]);
        0.typed(F32).unless(math::is_finite(first), first)
    }
}

pub(super) fn forward(gpu: &Gpu, eps: f32, inputs: &[View], outputs: &[View]) -> Result<()> {
    let ([x, weight, bias], [out, mean, variance]) = (inputs, outputs) else {
        unreachable!("batch norm has three of each")
    };
    if x.elements() == 0 {
        return [mean, variance].into_iter().try_for_each(|statistic| fill(gpu, f32::NAN, statistic));
    }
    let mut kernel = gpu.kernel("batch_moments");
    let pivot = pivots(&mut kernel, x);
    let parts = Parts::of(kernel, [x], move |part| {
        let pivot = pivot(part.channel);
        let total = part.sum(|[x]| x - pivot);
        let mean = total / part.size;
        [total, part.sum(|[x]| (x - pivot - mean) * (x - pivot - mean))]
    })?;

    let mut kernel = gpu.kernel("batch_statistics");
    let [weights, biases] = [weight, bias].map(|view| kernel.input(view));
    let [means, variances] = [mean, variance].map(|view| kernel.output(view));
    let eps = kernel.float(eps);
    let pivot = pivots(&mut kernel, x);
    let table = parts.combine(kernel, move |channel| {
        let offset = channel.sum(|_, [total, _]| total) / channel.count();
        let squares = channel.sum(|size, [total, squares]| {
            let distance = total / size - offset;
            squares + size * distance * distance
        });
        let mean = pivot(channel.number) + offset;
        let variance = squares / channel.count();
        channel.team.once(|| {
            means.set(channel.number, mean);
            variances.set(channel.number, variance);
        });
        [mean, weights.get(channel.number) / (variance + eps).sqrt(), biases.get(channel.number), 0.typed(F32)]
    })?;
    apply(gpu.kernel("batch_norm"), &table, [x], out, |[mean, scale, bias, _], [x]| (x - mean) * scale + bias)
}

pub(super) fn backward(gpu: &Gpu, eps: f32, inputs: &[View], outputs: &[View]) -> Result<()> {
    let ([grad, x, weight, mean, variance], [x_grad, weight_grad, bias_grad]) = (inputs, outputs) else {
        unreachable!("its gradient has five inputs and three outputs")
    };
    if x.elements() == 0 {
        return [weight_grad, bias_grad].into_iter().try_for_each(|grad| fill(gpu, 0, grad));
    }
    let mut kernel = gpu.kernel("batch_grad_sums");
    let means = kernel.input(mean);
    let parts = Parts::of(kernel, [grad, x], move |part| {
        let mean = means.get(part.channel);
        [part.sum(|[grad, _]| grad), part.sum(|[grad, x]| grad * (x - mean))]
    })?;

    let mut kernel = gpu.kernel("batch_weight_grad");
    let [weights, means, variances] = [weight, mean, variance].map(|view| kernel.input(view));
    let [weight_grads, bias_grads] = [weight_grad, bias_grad].map(|view| kernel.output(view));
    let eps = kernel.float(eps);
    let table = parts.combine(kernel, move |channel| {
        let scale = 1.0 / (variances.get(channel.number) + eps).sqrt();
        let bias_grad = channel.sum(|_, [grads, _]| grads);
        let weight_grad = channel.sum(|_, [_, products]| products) * scale;
        channel.team.once(|| {
            weight_grads.set(channel.number, weight_grad);
            bias_grads.set(channel.number, bias_grad);
        });
        let level = bias_grad / channel.count();
        let slope = weight_grad * scale / channel.count();
        [means.get(channel.number), level, slope, scale * weights.get(channel.number)]
    })?;
    apply(gpu.kernel("batch_norm_grad"), &table, [grad, x], x_grad, |[mean, level, slope, scale], [grad, x]| {
        (grad - level - (x - mean) * slope) * scale
    })
}
