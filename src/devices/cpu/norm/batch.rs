//! Batch normalization of `[samples, channels, len]`.
//!
//! Loops run along a channel's *plane* in one sample. Where planes are too short for that, loops run along whole
//! samples, with each channel's numbers repeated for each of its columns.

use std::array::from_fn;

use bytemuck::cast_slice_mut;

use crate::Result;
use crate::devices::cpu::columns::rows_per_span;
use crate::devices::cpu::lanes::{accumulate, edit, map, parts, sum};
use crate::devices::cpu::pieces::{BLOCK, Inputs, Reader, map_rows};
use crate::devices::cpu::pool;
use crate::devices::cpu::simd::vectorized;
use crate::devices::cpu::view::{Out, Scratch, Values, View};

/// Elementwise loops run along planes of at least this length.
const SHORTEST_PLANE: usize = 32;
/// A sum along a plane has more overhead, so it needs a longer one unless there are few samples.
const SHORTEST_SUMMED_PLANE: usize = 128;
/// Sums down a column carry on in `f64` after this many rows.
const SUMMED_ROWS: usize = 64;
/// The columns that are summed together.
const STRIP: usize = 1024;

#[derive(Clone, Copy)]
struct Batch {
    samples: usize,
    channels: usize,
    len: usize,
}

impl Batch {
    fn of(out: &Out) -> Self {
        let [samples, channels, len] = out.shape.array();
        // An empty tensor may claim any number of samples.
        Self { samples: if len == 0 { 0 } else { samples }, channels, len }
    }

    fn elements(self) -> usize {
        self.samples * self.channels * self.len
    }

    /// The values in each channel.
    fn count(self) -> f32 {
        (self.samples * self.len) as f32
    }

    fn sums_by_planes(self) -> bool {
        self.samples == 0 || self.len >= if self.samples < 8 { SHORTEST_PLANE } else { SHORTEST_SUMMED_PLANE }
    }

    /// The length of a row, where planes are short. It is one sample, or several narrow ones.
    fn span(self) -> usize {
        let width = self.channels * self.len;
        width * rows_per_span(self.samples, width)
    }

    /// Each channel's number, for each column of a row.
    fn per_column(self, numbers: &[f32]) -> Result<Values<'_, f32>> {
        if self.span() == self.channels {
            return Ok(Values::Borrowed(numbers));
        }
        let mut columns = Scratch::new(self.span())?;
        columns.chunks_mut(self.len).zip(numbers.iter().cycle()).for_each(|(plane, &number)| plane.fill(number));
        Ok(Values::Owned(columns))
    }

    /// The sum of a term over one channel, a plane at a time.
    #[inline(always)]
    fn plane_sum<const N: usize>(
        self,
        inputs: &mut Inputs<N>,
        channel: usize,
        term: impl Fn([f32; N]) -> f32 + Copy,
    ) -> Result<f32> {
        let mut total = 0.0;
        for sample in 0..self.samples {
            let plane = (sample * self.channels + channel) * self.len;
            for start in (0..self.len).step_by(BLOCK) {
                total += f64::from(sum(inputs.get(plane + start, BLOCK.min(self.len - start))?, term));
            }
        }
        Ok(total as f32)
    }

    /// The sum of a term over each channel, down the columns. The term is also given its channel's center.
    fn column_sums<const N: usize>(
        self,
        inputs: [&Reader<f32>; N],
        centers: &[f32],
        term: impl Fn([f32; N], f32) -> f32 + Sync,
        sums: &mut [f32],
    ) -> Result<()> {
        let span = self.span();
        let centers = self.per_column(centers)?;
        let group_len = SUMMED_ROWS * span;
        let mut partials = Scratch::<f32>::new(self.elements().div_ceil(group_len) * span)?;
        let strips = partials.chunks_mut(span).enumerate().flat_map(|(group, partials)| {
            partials.chunks_mut(STRIP).enumerate().map(move |(strip, partials)| (group, strip * STRIP, partials))
        });
        pool::try_for_each(self.elements(), strips, |(group, column, partials)| {
            let mut inputs = Inputs::new(inputs);
            let end = self.elements().min((group + 1) * group_len);
            partials.fill(0.0);
            vectorized!(for start in (group * group_len + column..end).step_by(span) {
                let len = partials.len().min(end - start);
                let values = inputs.get(start, len)?;
                zip_columns(&mut partials[..len], values, [&centers[column..]], |total, x, [center]| total + term(x, center));
            }
            Ok(()))
        })?;

        let mut totals = Scratch::<f64>::new(span)?;
        totals.fill(0.0);
        vectorized!(for partials in partials.chunks(span) {
            accumulate(&mut totals, [partials], |[partial]| partial.into(), |a, b| a + b);
        });
        let (first, others) = totals.split_at_mut(self.channels * self.len);
        others.chunks(first.len()).for_each(|sample| edit(first, [sample], |a, [b]| a + b));
        sums.iter_mut().zip(first.chunks(self.len)).for_each(|(sum, plane)| *sum = plane.iter().sum::<f64>() as f32);
        Ok(())
    }

    /// Sets each element of `out` from the inputs' elements and from its channel's numbers.
    fn map<const N: usize, const P: usize>(
        self,
        inputs: [&Reader<f32>; N],
        numbers: [&[f32]; P],
        out: &mut Out,
        f: impl Fn([f32; N], [f32; P]) -> f32 + Sync,
    ) -> Result<()> {
        let Self { channels, len, .. } = self;
        if self.elements() == 0 {
            return Ok(());
        }
        if len >= SHORTEST_PLANE || self.samples < 4 && len > 1 {
            // Blocks are cut without regard to planes, since a plane may be of any size.
            return map_rows(inputs, out, [1; 2], N, |first, values, out| {
                let mut channel = first / len % channels;
                let mut start = 0;
                let mut end = len - first % len;
                vectorized!(while start < out.len() {
                    let count = end.min(out.len()) - start;
                    let numbers = numbers.map(|numbers| numbers[channel]);
                    map(&mut out[start..][..count], parts(values, start, count), |x| f(x, numbers));
                    channel = if channel + 1 == channels { 0 } else { channel + 1 };
                    (start, end) = (end, end + len);
                })
            });
        }
        let span = self.span();
        let columns = numbers.iter().map(|numbers| self.per_column(numbers)).collect::<Result<Vec<_>>>()?;
        let columns: [&[f32]; P] = from_fn(|number| &*columns[number]);
        map_rows(inputs, out, [1; 2], N, |first, values, out| {
            let mut column = first % span;
            let mut start = 0;
            vectorized!(while start < out.len() {
                let count = (span - column).min(out.len() - start);
                let numbers = parts(columns, column, count);
                zip_columns(&mut out[start..][..count], parts(values, start, count), numbers, |_, x, numbers| {
                    f(x, numbers)
                });
                column = 0;
                start += count;
            })
        })
    }

    /// Runs `task` on each channel, with its places in two outputs.
    fn for_each_channel<const N: usize>(
        self,
        inputs: [&Reader<f32>; N],
        [first, second]: [&mut [f32]; 2],
        task: impl Fn(&mut Inputs<N>, usize) -> Result<[f32; 2]> + Sync,
    ) -> Result<()> {
        let piece = pool::per_piece(2 * N * self.samples * self.len);
        let pieces = first.chunks_mut(piece).zip(second.chunks_mut(piece)).enumerate();
        pool::try_for_each(2 * N * self.elements(), pieces, |(number, (first, second))| {
            let mut inputs = Inputs::new(inputs);
            for (channel, (first, second)) in (number * piece..).zip(first.iter_mut().zip(second)) {
                [*first, *second] = task(&mut inputs, channel)?;
            }
            Ok(())
        })
    }
}

/// Sets each element of `out` from its old value, the inputs' elements and its column's numbers.
#[inline(always)]
fn zip_columns<const N: usize, const P: usize>(
    out: &mut [f32],
    inputs: [&[f32]; N],
    numbers: [&[f32]; P],
    f: impl Fn(f32, [f32; N], [f32; P]) -> f32,
) {
    const { assert!(N + P <= 6) };
    // Slices that `f` does not read cost nothing.
    let slices: [_; 6] = from_fn(|slice| if slice < N { inputs[slice] } else { numbers[(slice - N).min(P - 1)] });
    edit(out, slices, |old, values| f(old, from_fn(|input| values[input]), from_fn(|number| values[N + number])));
}

/// Sets `out` to each value less its channel's mean, times its channel's scale, plus its channel's bias.
fn normalize(x: &Reader<f32>, numbers: [&[f32]; 3], out: &mut Out) -> Result<()> {
    Batch::of(out).map([x], numbers, out, |[x], [mean, scale, bias]| (x - mean) * scale + bias)
}

fn per_channel<const N: usize>(inputs: [&[f32]; N], f: impl Fn([f32; N]) -> f32) -> Result<Scratch<f32>> {
    let mut numbers = Scratch::new(inputs[0].len())?;
    map(&mut numbers, inputs, f);
    Ok(numbers)
}

pub(in crate::devices::cpu) fn batch_norm(eps: f32, inputs: &[View], outputs: &mut [Out]) -> Result<()> {
    let [out, means, variances] = outputs else { unreachable!("batch norm has three outputs") };
    let batch = Batch::of(out);
    let count = batch.count();
    let x = Reader::new(inputs[0])?;
    let means: &mut [f32] = cast_slice_mut(means.bytes);
    let variances: &mut [f32] = cast_slice_mut(variances.bytes);
    if batch.sums_by_planes() {
        batch.for_each_channel([&x], [means, variances], |x, channel| {
            vectorized! {
                let mean = batch.plane_sum(x, channel, |[x]| x)? / count;
                Ok([mean, batch.plane_sum(x, channel, |[x]| (x - mean) * (x - mean))? / count])
            }
        })?;
    } else {
        variances.fill(0.0);
        batch.column_sums([&x], variances, |[x], _| x, means)?;
        edit(means, [], |total, []| total / count);
        batch.column_sums([&x], means, |[x], mean| (x - mean) * (x - mean), variances)?;
        edit(variances, [], |total, []| total / count);
    }
    let scales = per_channel([&inputs[1].dense()?, variances], |[weight, variance]| weight / (variance + eps).sqrt())?;
    normalize(&x, [means, &scales, &inputs[2].dense()?], out)
}

pub(in crate::devices::cpu) fn batch_norm_with(eps: f32, inputs: &[View], out: &mut Out) -> Result<()> {
    let [x, weight, bias, means, variances] = inputs else { unreachable!("it has five inputs") };
    let scale = |[weight, variance]: [f32; 2]| weight * (1.0 / (variance + eps).sqrt());
    let scales = per_channel([&weight.dense()?, &variances.dense()?], scale)?;
    normalize(&Reader::new(*x)?, [&means.dense()?, &scales, &bias.dense()?], out)
}

pub(in crate::devices::cpu) fn batch_norm_backward(eps: f32, inputs: &[View], outputs: &mut [Out]) -> Result<()> {
    let [x_grad, weight_grad, bias_grad] = outputs else { unreachable!("batch norm has three gradients") };
    let batch = Batch::of(x_grad);
    let count = batch.count();
    let readers = [&Reader::new(inputs[0])?, &Reader::new(inputs[1])?];
    let means = &*inputs[3].dense::<f32>()?;
    let scales = per_channel([&inputs[4].dense()?], |[variance]| 1.0 / (variance + eps).sqrt())?;
    let weight_grad: &mut [f32] = cast_slice_mut(weight_grad.bytes);
    let bias_grad: &mut [f32] = cast_slice_mut(bias_grad.bytes);
    if batch.sums_by_planes() {
        batch.for_each_channel(readers, [weight_grad, bias_grad], |inputs, channel| {
            let mean = means[channel];
            vectorized! {
                let along = batch.plane_sum(inputs, channel, |[grad, x]| grad * (x - mean))?;
                Ok([along, batch.plane_sum(&mut Inputs::new([readers[0]]), channel, |[grad]| grad)?])
            }
        })?;
    } else {
        batch.column_sums(readers, means, |[grad, x], mean| grad * (x - mean), weight_grad)?;
        batch.column_sums([readers[0]], means, |[grad], _| grad, bias_grad)?;
    }
    edit(weight_grad, [&scales], |total, [scale]| total * scale);
    let levels = per_channel([bias_grad], |[total]| total / count)?;
    let alongs = per_channel([weight_grad, &scales], |[total, scale]| total * scale / count)?;
    let factors = per_channel([&scales, &inputs[2].dense()?], |[scale, weight]| scale * weight)?;
    batch.map(readers, [means, &levels, &alongs, &factors], x_grad, |[grad, x], [mean, level, along, factor]| {
        (grad - level - (x - mean) * along) * factor
    })
}
