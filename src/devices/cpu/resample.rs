//! Interpolation along the middle of `[outer, size, inner]`: each place in the output is a weighted sum of a few *taps*.

use super::lanes::{edit, map};
use super::pieces::{Reader, map_rows};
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

/// Calls `kernel` with the taps, `inner`, and a slab of the input and of the output. A slab is one index of `outer`.
#[inline(always)]
fn for_each_slab<const N: usize>(
    inputs: &[View],
    out: &mut Out,
    kernel: impl Fn(Taps<N>, usize, &[f32], &mut [f32]) + Sync,
) -> Result<()> {
    let [_, size, inner] = inputs[0].shape().array();
    let indices = inputs[1].dense::<i64>()?;
    let weights = inputs[2].dense::<f32>()?;
    let taps = (indices.as_chunks().0, weights.as_chunks().0);
    let widths = [size * inner, out.shape[1] * inner];
    map_rows([&Reader::new(inputs[0])?], out, widths, N, |_, [x], out| {
        vectorized!(for (x, out) in x.chunks(widths[0]).zip(out.chunks_mut(widths[1])) {
            kernel(taps, inner, x, out);
        });
    })
}

#[inline(always)]
fn blend<const N: usize>((indices, weights): Taps<N>, inner: usize, x: &[f32], out: &mut [f32]) {
    let sum = |values: [f32; N], weights: [f32; N]| {
        (1..N).fold(values[0] * weights[0], |total, tap| total + values[tap] * weights[tap])
    };
    let taps = indices.iter().zip(weights);
    if inner == 1 {
        for (out, (indices, &weights)) in out.iter_mut().zip(taps) {
            *out = sum(std::array::from_fn(|tap| x[indices[tap] as usize]), weights);
        }
        return;
    }
    for (out, (indices, &weights)) in out.chunks_mut(inner).zip(taps) {
        let rows = std::array::from_fn(|tap| &x[indices[tap] as usize * inner..]);
        map(out, rows, |values| sum(values, weights));
    }
}

/// The transpose of [`blend`].
#[inline(always)]
fn spread<const N: usize>((indices, weights): Taps<N>, inner: usize, grad: &[f32], out: &mut [f32]) {
    out.fill(0.0);
    for tap in 0..N {
        let taps = indices.iter().zip(weights).map(|(indices, weights)| (indices[tap] as usize, weights[tap]));
        if inner == 1 {
            grad.iter().zip(taps).for_each(|(grad, (index, weight))| out[index] += grad * weight);
            continue;
        }
        for (grad, (index, weight)) in grad.chunks(inner).zip(taps) {
            edit(&mut out[index * inner..][..inner], [grad], |total, [grad]| total + grad * weight);
        }
    }
}
