//! Tensors made from nothing: constants, ramps and random numbers.

use std::f32::consts::TAU;

use bytemuck::cast_slice_mut;

use super::number::{Stored, with_stored};
use super::simd::vectorized;
use super::view::Out;
use super::{math, pool};
use crate::Result;
use crate::ops::{Distribution, Draw, Scalar, philox};

/// Philox blocks computed together.
const BLOCKS: usize = 64;

/// Runs `task` on each piece of `out`, with the index of its first element.
fn in_pieces<T: Send>(out: &mut [T], cost: usize, task: impl Fn(usize, &mut [T]) + Sync) {
    let piece = pool::per_piece(cost);
    pool::for_each(out.len() * cost, out.chunks_mut(piece).enumerate(), |(number, out)| task(number * piece, out));
}

pub(super) fn fill(value: Scalar, out: &mut Out) -> Result<()> {
    with_stored!(out.dtype, T => {
        let value = match value {
            Scalar::Float(value) if !out.dtype.is_integer() => <T as Stored>::from_f32(value as f32),
            _ => T::from_i64(value.to_i64()),
        };
        in_pieces(cast_slice_mut::<u8, T>(out.bytes), 1, |_, out| out.fill(value));
    });
    Ok(())
}

pub(super) fn iota([start, step]: [Scalar; 2], out: &mut Out) -> Result<()> {
    if out.dtype.is_float() {
        let (start, step) = (start.to_f64(), step.to_f64());
        in_pieces(&mut out.staged::<f32>()?, 2, |first, out| {
            (first..).zip(out).for_each(|(i, out)| *out = (start + i as f64 * step) as f32);
        });
    } else {
        let (start, step) = (start.to_i64(), step.to_i64());
        in_pieces(&mut out.staged::<i64>()?, 1, |first, out| {
            (first as i64..).zip(out).for_each(|(i, out)| *out = start.wrapping_add(i.wrapping_mul(step)));
        });
    }
    Ok(())
}

pub(super) fn random(draw: &Draw, out: &mut Out) -> Result<()> {
    match draw.distribution {
        Distribution::Uniform => sample(draw, &mut out.staged()?, |[a, b, c, d]| {
            [philox::unit(a), philox::unit(b), philox::unit(c), philox::unit(d)]
        }),
        Distribution::Normal => sample(
            draw,
            &mut out.staged()?,
            #[inline(always)]
            |[a, b, c, d]| {
                let ([w, x], [y, z]) = (box_muller(a, b), box_muller(c, d));
                [w, x, y, z]
            },
        ),
        Distribution::Integer { low, span } => sample(draw, &mut out.staged()?, |[a, b, c, d]| {
            let scale = |bits: u64| low.wrapping_add(((u128::from(bits) * u128::from(span)) >> 64) as i64);
            [(a, b), (c, d)].map(|(low, high)| scale(u64::from(high) << 32 | u64::from(low)))
        }),
    }
    Ok(())
}

#[inline(always)]
fn box_muller(a: u32, b: u32) -> [f32; 2] {
    let (radius, angle) = ((-2.0 * math::log(1.0 - philox::unit(a))).sqrt(), TAU * philox::unit(b));
    [radius * math::sine(angle, 1), radius * math::sine(angle, 0)]
}

/// Fills `out` from a draw in which each block gives `N` elements.
fn sample<T: Stored + Default, const N: usize>(
    draw: &Draw,
    out: &mut [T],
    elements: impl Fn([u32; 4]) -> [T; N] + Sync,
) {
    in_pieces(out, 8, |first, mut out| {
        let mut index = draw.offset + first as u64;
        let mut values = [[T::default(); N]; BLOCKS];
        while !out.is_empty() {
            vectorized! {
                let [a, b, c, d] = philox::blocks::<BLOCKS>(draw.key, draw.counter, index / N as u64);
                for (i, values) in values.iter_mut().enumerate() {
                    *values = elements([a[i], b[i], c[i], d[i]]);
                }
            }
            let values = &values.as_flattened()[(index % N as u64) as usize..];
            let (filled, rest) = out.split_at_mut(values.len().min(out.len()));
            filled.copy_from_slice(&values[..filled.len()]);
            (index, out) = (index + filled.len() as u64, rest);
        }
    });
}
