//! Layer, RMS, [batch] and [group] normalization. Variances take a second pass, so a large mean costs no accuracy.

mod batch;
mod group;

use bytemuck::cast_slice_mut;

pub(super) use self::batch::{batch_norm, batch_norm_backward, batch_norm_with};
pub(super) use self::group::{group_norm, group_norm_backward};
use super::lanes::{edit, map, parts, sum};
use super::pieces::{BLOCK, Inputs, Reader, Spare};
use super::pool;
use super::simd::{prefetch, vectorized};
use super::view::{Out, Scratch, View};
use crate::Result;
use crate::ops::NormOp;

/// The weight's gradient is summed in at most this many parts.
const PARTS: usize = 32;
/// A row's results are written this many at a time, with prefetches of the next row in between.
const STRETCH: usize = 128;

/// As [`map`], while fetching what follows the output and the first `streamed` inputs.
#[inline(always)]
fn map_row<const N: usize>(out: &mut [f32], inputs: [&[f32]; N], streamed: usize, f: impl Fn([f32; N]) -> f32 + Copy) {
    let next = out.len()..out.len() + STRETCH;
    let (stretches, rest) = out.as_chunks_mut::<STRETCH>();
    for (number, out) in stretches.iter_mut().enumerate() {
        let inputs = parts(inputs, number * STRETCH, STRETCH);
        inputs[..streamed].iter().for_each(|input| prefetch(input.as_ptr(), next.clone()));
        prefetch(out.as_ptr(), next.clone());
        map(out, inputs, f);
    }
    map(rest, parts(inputs, stretches.len() * STRETCH, rest.len()), f);
}

/// Sets each row of `out`, its mean if there are any means, and its scale. Each step is taken for all the rows before
/// the next, so that the processor can overlap short ones.
#[inline(always)]
fn normalize_rows(
    norm: NormOp,
    x: &[f32],
    weight: &[f32],
    bias: Option<&[f32]>,
    out: &mut [f32],
    [means, scales]: [&mut [f32]; 2],
) {
    let width = weight.len();
    let rows = x.chunks(width);
    for (x, mean) in rows.clone().zip(&mut *means) {
        *mean = sum([x], |[x]| x) / width as f32;
    }
    let mean = |row: usize| if norm.centered { means[row] } else { 0.0 };
    for (row, x) in rows.clone().enumerate() {
        let mean = mean(row);
        scales[row] = sum([x], |[x]| (x - mean) * (x - mean));
    }
    edit(&mut scales[..rows.len()], [], |squares, []| 1.0 / (squares / width as f32 + norm.eps).sqrt());
    for (row, (x, out)) in rows.zip(out.chunks_mut(width)).enumerate() {
        let [mean, scale] = [mean(row), scales[row]];
        match bias {
            Some(bias) => map_row(out, [x, weight, bias], 1, |[x, weight, bias]| (x - mean) * scale * weight + bias),
            None => map_row(out, [x, weight], 1, |[x, weight]| (x - mean) * scale * weight),
        }
    }
}

pub(super) fn norm(norm: NormOp, inputs: &[View], outputs: &mut [Out]) -> Result<()> {
    let [out, means, scales] = outputs else { unreachable!("a norm has three outputs") };
    let [rows, width] = out.shape.array();
    let x = Reader::<f32>::new(inputs[0])?;
    let weight = &*inputs[1].dense::<f32>()?;
    let bias = inputs.get(2).map(View::dense::<f32>).transpose()?;
    let bias = bias.as_deref();
    let dtype = out.dtype;
    let row_bytes = width * dtype.size();
    let block_rows = (BLOCK / 4 / width).max(1);
    let piece_rows = pool::per_piece(3 * width).next_multiple_of(block_rows);
    // RMS norm has no means.
    let means =
        cast_slice_mut::<_, f32>(means.bytes).chunks_mut(piece_rows).chain(std::iter::repeat_with(Default::default));
    let statistics = means.zip(cast_slice_mut::<_, f32>(scales.bytes).chunks_mut(piece_rows));
    let pieces: Vec<_> = out.bytes.chunks_mut(piece_rows * row_bytes).zip(statistics).enumerate().collect();
    pool::try_for_each(3 * rows * width, pieces.into_iter(), |(piece, (bytes, (means, scales)))| {
        let [mut spare, mut results] = [Spare::new(), Spare::new()];
        for (first, bytes) in (0..).step_by(block_rows).zip(bytes.chunks_mut(block_rows * row_bytes)) {
            let x = x.get((piece * piece_rows + first) * width, bytes.len() / dtype.size(), &mut spare)?;
            results.write(bytes, dtype, |out| {
                let means = if norm.centered { &mut means[first..] } else { &mut [] };
                vectorized!(normalize_rows(norm, x, weight, bias, out, [means, &mut scales[first..]]))
            })?;
        }
        Ok(())
    })
}

/// Sets the gradient of one row, and adds the row's share to that of the weight.
#[inline(always)]
fn row_backward(
    norm: NormOp,
    [grad, x, weight]: [&[f32]; 3],
    [mean, scale]: [f32; 2],
    out: &mut [f32],
    weight_grad: &mut [f32],
) {
    let count = x.len() as f32;
    let unit = |x: f32| (x - mean) * scale;
    let along = sum([grad, x, weight], |[grad, x, weight]| grad * weight * unit(x)) / count;
    let level = if norm.centered { sum([grad, weight], |[grad, weight]| grad * weight) / count } else { 0.0 };
    edit(weight_grad, [grad, x], |total, [grad, x]| total + grad * unit(x));
    map_row(out, [grad, x, weight], 2, |[grad, x, weight]| (grad * weight - level - unit(x) * along) * scale);
}

pub(super) fn norm_backward(norm: NormOp, inputs: &[View], outputs: &mut [Out]) -> Result<()> {
    let [x_grad, weight_grad] = outputs else { unreachable!("a norm has two gradients") };
    let [rows, width] = x_grad.shape.array();
    let readers = [&Reader::new(inputs[0])?, &Reader::new(inputs[1])?];
    let weight = &*inputs[2].dense::<f32>()?;
    let means = &*inputs[3].dense::<f32>()?;
    let scales = &*inputs[4].dense::<f32>()?;
    let dtype = x_grad.dtype;
    let row_bytes = width * dtype.size();
    let block_rows = (BLOCK / 2 / width).max(1);
    let part_rows = rows.div_ceil(PARTS).max(pool::per_piece(6 * width));
    let mut partials = Scratch::<f32>::new(rows.div_ceil(part_rows) * width)?;
    let parts = x_grad.bytes.chunks_mut(part_rows * row_bytes).zip(partials.chunks_mut(width)).enumerate();
    pool::try_for_each(6 * rows * width, parts, |(part, (bytes, partial))| {
        let mut inputs = Inputs::new(readers);
        let mut results = Spare::new();
        partial.fill(0.0);
        for (first, bytes) in (part * part_rows..).step_by(block_rows).zip(bytes.chunks_mut(block_rows * row_bytes)) {
            let [grad, x] = inputs.get(first * width, bytes.len() / dtype.size())?;
            results.write(bytes, dtype, |out| {
                let rows = grad.chunks(width).zip(x.chunks(width)).zip(out.chunks_mut(width));
                vectorized!(for (row, ((grad, x), out)) in (first..).zip(rows) {
                    let mean = if norm.centered { means[row] } else { 0.0 };
                    row_backward(norm, [grad, x, weight], [mean, scales[row]], out, partial);
                })
            })?;
        }
        Ok(())
    })?;
    let mut weight_grad = weight_grad.staged::<f32>()?;
    weight_grad.fill(0.0);
    vectorized!(for partial in partials.chunks(width) {
        edit(&mut weight_grad, [partial], |total, [x]| total + x);
    });
    Ok(())
}
