//! Tensors made from nothing: constants, ramps and random numbers; and dropout.

use std::f32::consts::TAU;

use bytemuck::{bytes_of, cast_slice_mut, fill_zeroes};

use super::number::{Stored, with_stored};
use super::simd::vectorized;
use super::view::{Out, View};
use super::{lanes, math, pool};
use crate::Result;
use crate::ops::{Distribution, Draw, Dropout, Scalar, philox};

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
        if bytes_of(&value).iter().all(|&byte| byte == 0) {
            in_pieces(cast_slice_mut::<u8, T>(out.bytes), 1, |_, out| fill_zeroes(out));
        } else {
            in_pieces(cast_slice_mut::<u8, T>(out.bytes), 1, |_, out| vectorized!(out.fill(value)));
        }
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
        Distribution::Uniform => sample(draw, &mut out.staged()?, uniform),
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

pub(super) fn dropout(dropout: &Dropout, x: View, out: &mut Out) -> Result<()> {
    let x = x.dense::<f32>()?;
    in_pieces(&mut out.staged()?, 8, |first, out| {
        dropout_factors(dropout, first, out);
        vectorized!(lanes::edit(out, [&x[first..]], |factor, [x]| x * factor));
    });
    Ok(())
}

/// What dropout multiplies each element by, from the one with the index `first` on.
pub(super) fn dropout_factors(&Dropout { draw, probability, scale }: &Dropout, first: usize, out: &mut [f32]) {
    sample_from(&draw, first, out, &uniform);
    vectorized!(lanes::edit(out, [], |value, []| if value >= probability { scale } else { 0.0 }));
}

#[inline(always)]
fn uniform([a, b, c, d]: [u32; 4]) -> [f32; 4] {
    [philox::unit(a), philox::unit(b), philox::unit(c), philox::unit(d)]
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
    in_pieces(out, 8, |first, out| sample_from(draw, first, out, &elements));
}

/// As [`sample`], on this thread, from the element with the index `first` on.
fn sample_from<T: Stored + Default, const N: usize>(
    draw: &Draw,
    first: usize,
    mut out: &mut [T],
    elements: &impl Fn([u32; 4]) -> [T; N],
) {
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
}
