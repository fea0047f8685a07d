//! Interpolation along the middle of `[outer, size, inner]`: each place in the output is a weighted sum of a few *taps*.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::lanes::{edit, map};
use super::pool;
use super::simd::vectorized;
use super::view::{Out, View};
use crate::Result;

/// For each place, the indices of its taps and their weights.
type Taps<'a, const N: usize> = (&'a [[i64; N]], &'a [[f32; N]]);

pub(super) fn resample(inputs: &[View], out: &mut Out) -> Result<()> {
    match inputs[1].shape()[1] {
        2 => for_each_slab(inputs, out, blend::<2>),
        4 => for_each_slab(inputs, out, blend::<4>),
        taps => unreachable!("no interpolation has {taps} taps"),
    }
}

pub(super) fn resample_backward(inputs: &[View], out: &mut Out) -> Result<()> {
    match inputs[1].shape()[1] {
        2 => for_each_slab(inputs, out, spread::<2>),
        4 => for_each_slab(inputs, out, spread::<4>),
        taps => unreachable!("no interpolation has {taps} taps"),
    }
}

/// One index of `outer`: the whole of its input, and a run of its output's rows.
struct Slab<'a> {
    input: &'a [f32],
    inner: usize,
    rows: Range<usize>,
    out: &'a mut [f32],
}

/// Shares out the output's rows, so that a large slab is cut into several runs.
#[inline(always)]
fn for_each_slab<const N: usize>(inputs: &[View], out: &mut Out, kernel: impl Fn(Taps<N>, Slab) + Sync) -> Result<()> {
    let [_, size, inner] = inputs[0].shape().array();
    let len = out.shape[1];
    let x = inputs[0].dense::<f32>()?;
    let indices = inputs[1].dense::<i64>()?;
    let weights = inputs[2].dense::<f32>()?;
    let taps = (indices.as_chunks().0, weights.as_chunks().0);
    let row_cost = (indices.len() * inner).div_ceil(len);
    let piece_rows = pool::per_piece(row_cost);
    let out: &mut [f32] = cast_slice_mut(out.bytes);
    pool::for_each(
        out.len() / inner * row_cost,
        out.chunks_mut(piece_rows * inner).enumerate(),
        |(piece, mut rest)| {
            let mut first = piece * piece_rows % len;
            let mut left = rest.len() / inner;
            let mut slabs = x[piece * piece_rows / len * size * inner..].chunks(size * inner);
            vectorized!(while let Some(input) = slabs.next().filter(|_| left > 0) {
                let rows = first..len.min(first + left);
                let out = rest.split_off_mut(..rows.len() * inner).expect("the piece has those rows");
                left -= rows.len();
                first = 0;
                kernel(taps, Slab { input, inner, rows, out });
            });
        },
    );
    Ok(())
}

#[inline(always)]
fn blend<const N: usize>((indices, weights): Taps<N>, Slab { input, inner, rows, out }: Slab) {
    let sum = |values: [f32; N], weights: [f32; N]| {
        (1..N).fold(values[0] * weights[0], |total, tap| total + values[tap] * weights[tap])
    };
    let taps = indices[rows.clone()].iter().zip(&weights[rows]);
    if inner == 1 {
        for (out, (indices, &weights)) in out.iter_mut().zip(taps) {
            *out = sum(std::array::from_fn(|tap| input[indices[tap] as usize]), weights);
        }
        return;
    }
    for (out, (indices, &weights)) in out.chunks_mut(inner).zip(taps) {
        let rows = std::array::from_fn(|tap| &input[indices[tap] as usize * inner..]);
        map(out, rows, |values| sum(values, weights));
    }
}

/// The transpose of [`blend`].
#[inline(always)]
fn spread<const N: usize>((indices, weights): Taps<N>, Slab { input, inner, rows, out }: Slab) {
    out.fill(0.0);
    for tap in 0..N {
        let first_place = |row: usize| indices.partition_point(|indices| (indices[tap] as usize) < row);
        let places = first_place(rows.start)..first_place(rows.end);
        let grad = &input[places.start * inner..];
        let taps = indices[places.clone()].iter().zip(&weights[places]);
        let taps = taps.map(|(indices, weights)| (indices[tap] as usize - rows.start, weights[tap]));
        if inner == 1 {
            grad.iter().zip(taps).for_each(|(grad, (row, weight))| out[row] += grad * weight);
            continue;
        }
        for (grad, (row, weight)) in grad.chunks(inner).zip(taps) {
            edit(&mut out[row * inner..][..inner], [grad], |total, [grad]| total + grad * weight);
        }
    }
}
