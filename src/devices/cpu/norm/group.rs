//! Group normalization. Each of a sample's groups is one run of memory, which is worked on while it is in the cache.

use bytemuck::cast_slice_mut;

use super::{STRETCH, map_row};
use crate::Result;
use crate::devices::cpu::lanes::{edit, sum};
use crate::devices::cpu::pieces::{BLOCK, Inputs, Reader, Spare};
use crate::devices::cpu::pool;
use crate::devices::cpu::simd::{prefetch, vectorized};
use crate::devices::cpu::view::{Out, Scratch, View};
use crate::ops::GroupNormOp;

pub(in crate::devices::cpu) fn group_norm(norm: GroupNormOp, inputs: &[View], outputs: &mut [Out]) -> Result<()> {
    let [out, means, scales] = outputs else { unreachable!("a norm has three outputs") };
    let [samples, channels, len] = out.shape.array();
    let members = channels / norm.groups;
    let width = members * len;
    let x = Reader::<f32>::new(inputs[0])?;
    let weights = &*inputs[1].dense::<f32>()?;
    let biases = &*inputs[2].dense::<f32>()?;
    let dtype = out.dtype;
    let row_bytes = width * dtype.size();
    let block_rows = (BLOCK / width).max(1);
    let piece_rows = pool::per_piece(3 * width).next_multiple_of(block_rows);
    let [means, scales] = [means, scales].map(|out| cast_slice_mut::<_, f32>(out.bytes).chunks_mut(piece_rows));
    let pieces = out.bytes.chunks_mut(piece_rows * row_bytes).zip(means.zip(scales)).enumerate();
    pool::try_for_each(3 * samples * channels * len, pieces, |(piece, (bytes, (means, scales)))| {
        let [mut spare, mut results] = [Spare::new(), Spare::new()];
        let statistics = means.chunks_mut(block_rows).zip(scales.chunks_mut(block_rows));
        let blocks = bytes.chunks_mut(block_rows * row_bytes).zip(statistics);
        for (first, (bytes, (means, scales))) in (piece * piece_rows..).step_by(block_rows).zip(blocks) {
            let x = x.get(first * width, means.len() * width, &mut spare)?;
            results.write(bytes, dtype, |out| {
                vectorized! {
                    measure(norm.eps, x, means, scales);
                    for (row, (x, out)) in x.chunks_exact(width).zip(out.chunks_exact_mut(width)).enumerate() {
                        let own = (first + row) % norm.groups * members..;
                        normalize(x, [means[row], scales[row]], [&weights[own.clone()], &biases[own]], len, out);
                    }
                }
            })?;
        }
        Ok(())
    })
}

/// Sets the mean and the scale of a few groups. Each step is taken for all of them before the next, so that the processor
/// can overlap short ones.
#[inline(always)]
fn measure(eps: f32, x: &[f32], means: &mut [f32], scales: &mut [f32]) {
    let width = x.len() / means.len();
    for (x, mean) in x.chunks_exact(width).zip(&mut *means) {
        *mean = sum([x], |[x]| x) / width as f32;
    }
    for ((x, &mean), squares) in x.chunks_exact(width).zip(&*means).zip(&mut *scales) {
        *squares = sum([x], |[x]| (x - mean) * (x - mean));
    }
    edit(scales, [], |squares, []| 1.0 / (squares / width as f32 + eps).sqrt());
}

/// Sets one group, whose channels have `len` values each.
#[inline(always)]
fn normalize(x: &[f32], [mean, scale]: [f32; 2], [weights, biases]: [&[f32]; 2], len: usize, out: &mut [f32]) {
    for (channel, (x, out)) in x.chunks(len).zip(out.chunks_mut(len)).enumerate() {
        let factor = scale * weights[channel];
        let bias = biases[channel];
        // The next block's inputs and outputs are fetched meanwhile.
        [x, &*out].iter().for_each(|values| prefetch(values.as_ptr(), BLOCK..BLOCK + len.min(STRETCH)));
        map_row(out, [x], 0, |[x]| (x - mean) * factor + bias);
    }
}

pub(in crate::devices::cpu) fn group_norm_backward(
    norm: GroupNormOp,
    inputs: &[View],
    outputs: &mut [Out],
) -> Result<()> {
    let [x_grad, weight_grad, bias_grad] = outputs else { unreachable!("group norm has three gradients") };
    let [samples, channels, len] = x_grad.shape.array();
    let members = channels / norm.groups;
    let width = members * len;
    let readers = [&Reader::new(inputs[0])?, &Reader::new(inputs[1])?];
    let weights = &*inputs[2].dense::<f32>()?;
    let means = &*inputs[3].dense::<f32>()?;
    let scales = &*inputs[4].dense::<f32>()?;
    let dtype = x_grad.dtype;
    let row_bytes = width * dtype.size();
    let piece_rows = pool::per_piece(6 * width);
    let mut shares = Scratch::<[f32; 2]>::new(samples * channels)?;
    let pieces = x_grad.bytes.chunks_mut(piece_rows * row_bytes).zip(shares.chunks_mut(piece_rows * members));
    pool::try_for_each(6 * samples * channels * len, pieces.enumerate(), |(piece, (bytes, shares))| {
        let mut inputs = Inputs::new(readers);
        let mut results = Spare::new();
        for (row, (bytes, shares)) in
            (piece * piece_rows..).zip(bytes.chunks_mut(row_bytes).zip(shares.chunks_mut(members)))
        {
            let [grad, x] = inputs.get(row * width, width)?;
            let weights = &weights[row % norm.groups * members..];
            let statistics = [means[row], scales[row]];
            results.write(bytes, dtype, |out| vectorized!(backward([grad, x, weights], statistics, shares, out)))?;
        }
        Ok(())
    })?;
    for (member, out) in [weight_grad, bias_grad].into_iter().enumerate() {
        let mut totals = out.staged::<f32>()?;
        totals.fill(0.0);
        for shares in shares.chunks(channels) {
            totals.iter_mut().zip(shares).for_each(|(total, share)| *total += share[member]);
        }
    }
    Ok(())
}

/// Sets the gradient of one group, and each of its channels' shares in the gradients of the weight and the bias.
#[inline(always)]
fn backward([grad, x, weights]: [&[f32]; 3], [mean, scale]: [f32; 2], shares: &mut [[f32; 2]], out: &mut [f32]) {
    let len = x.len() / shares.len();
    let channels = grad.chunks(len).zip(x.chunks(len)).zip(weights);
    let mut along = 0.0;
    let mut level = 0.0;
    for (((grad, x), weight), share) in channels.clone().zip(shares) {
        *share = [sum([grad, x], |[grad, x]| grad * (x - mean)) * scale, sum([grad], |[grad]| grad)];
        along += share[0] * weight;
        level += share[1] * weight;
    }
    let slope = along * scale / x.len() as f32;
    let level = level / x.len() as f32;
    for (((grad, x), &weight), out) in channels.zip(out.chunks_mut(len)) {
        map_row(out, [grad, x], 0, |[grad, x]| (grad * weight - level - (x - mean) * slope) * scale);
    }
}
