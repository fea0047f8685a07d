//! From one query's scores to its weights.

use std::f32::consts::LOG2_E;

use super::super::lanes::{edit, peak, sum};
use super::super::math::LN_2;
use super::super::simd::vectorized;
use super::super::vectors::{Vectors, with_vectors};
use super::super::view::View;
use crate::DType;

/// A query's greatest score, and the sum of its weights.
#[derive(Clone, Copy)]
pub(super) struct Total {
    peak: f32,
    sum: f32,
}

impl Total {
    /// For a query that sees no key, and whose weights are all zero.
    pub(super) const NOTHING: Self = Self { peak: 0.0, sum: 1.0 };

    pub(super) fn log_sum(self) -> f32 {
        self.peak + self.sum.ln()
    }

    pub(super) fn divide(self, values: &mut [f32]) {
        let factor = 1.0 / self.sum;
        vectorized!(edit(values, [], |x, []| x * factor));
    }
}

/// Adds the mask's elements from the row-major index `first` on. A `bool` that is false adds minus infinity.
pub(super) fn add_mask(mask: View, first: usize, scores: &mut [f32]) {
    let penalty = |sees: bool| if sees { 0.0 } else { f32::NEG_INFINITY };
    if mask.dtype == DType::Bool && mask.layout.strides.last() == Some(&1) && !scores.is_empty() {
        let flags = &mask.bytes[mask.layout.position(first)..][..scores.len()];
        return vectorized!(for (score, &flag) in scores.iter_mut().zip(flags) {
            *score += penalty(flag != 0);
        });
    }
    let mut added = [0.0; 512];
    for (first, scores) in (first..).step_by(added.len()).zip(scores.chunks_mut(added.len())) {
        mask.read(first, &mut added[..scores.len()]);
        vectorized!(match mask.dtype {
            DType::Bool => edit(scores, [&added], |score, [flag]| score + penalty(flag != 0.0)),
            _ => edit(scores, [&added], |score, [added]| score + added),
        });
    }
}

/// Replaces each score with the exponential of its distance below the greatest.
pub(super) fn exponentiate(scores: &mut [f32]) -> Total {
    with_vectors!(cpu => cpu.enter(#[inline(always)] || {
        let peak = peak(scores);
        if peak == f32::NEG_INFINITY && !scores.iter().any(|score| score.is_nan()) {
            scores.fill(0.0);
            return Total::NOTHING;
        }
        for score in scores.iter_mut() {
            *score = exp_below_zero(cpu, *score - peak);
        }
        Total { peak, sum: sum([scores], |[weight]| weight) }
    }))
}

/// A result that would be subnormal is zero: it could not change a sum, and would slow the product that reads it.
#[inline(always)]
fn exp_below_zero<V: Vectors>(cpu: V, x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves that number in the low bits, with an exponent's bias.
    const SHIFT: f32 = ((3 << 22) + 127) as f32;
    let shifted = cpu.mul_add_lane(x, LOG2_E, SHIFT);
    let twos = shifted - SHIFT;
    let rest = cpu.mul_add_lane(twos, -LN_2[1], cpu.mul_add_lane(twos, -LN_2[0], x));
    let mut series = 1.0 / 5040.0;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = cpu.mul_add_lane(series, rest, coefficient);
    }
    if x < -87.0 { 0.0 } else { series * f32::from_bits(shifted.to_bits() << 23) }
}
