//! Elementary functions with no branches or calls, so that loops over them vectorize.
//!
//! They are within a few units in the last place, and follow IEEE 754 for NaN and the infinities.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, FRAC_PI_2, LOG2_E};

use crate::devices::series::{ATAN, COS, ERF, ERFC, GELU_A, GELU_B, LOG, SIN};

/// ln 2 in two parts. The first has 9 bits, so its product with an exponent is exact.
pub(super) const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];

/// [`sine`] is accurate for angles up to this size.
pub(super) const SINE_LIMIT: f32 = 1e6;

/// The most elements that [`powers`] takes.
pub(super) const POWERS: usize = 128;

/// The polynomial with these coefficients, lowest first.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut total = coefficients[N - 1];
    for i in (0..N - 1).rev() {
        total = total * x + coefficients[i];
    }
    total
}

/// As [`polynomial`], by Estrin's scheme, whose steps do not wait for each other.
#[inline(always)]
fn precise_polynomial<const N: usize>(mut x: f64, mut terms: [f64; N]) -> f64 {
    let mut len = N;
    for _ in 0..N.next_power_of_two().ilog2() {
        for i in 0..len.div_ceil(2) {
            terms[i] = if 2 * i + 1 < len { terms[2 * i] + terms[2 * i + 1] * x } else { terms[2 * i] };
        }
        len = len.div_ceil(2);
        x *= x;
    }
    terms[0]
}

/// Keeps NaN.
#[inline(always)]
fn clamp(x: f32, least: f32, greatest: f32) -> f32 {
    let x = if x < least { least } else { x };
    if x > greatest { greatest } else { x }
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) as u32) << 23)
}

/// `(n, q)` such that `exp(x) = 2^n * (1 + q)`.
#[inline(always)]
fn exp_parts(x: f32) -> (i32, f32) {
    // Adding this rounds to a whole number, and leaves that number in the low bits.
    const SHIFT: f32 = (3 << 22) as f32;
    let shifted = x * LOG2_E + SHIFT;
    let n = shifted - SHIFT;
    let r = x - n * LN_2[0] - n * LN_2[1];
    let series = polynomial(r, [1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0]);
    (shifted.to_bits().wrapping_sub(SHIFT.to_bits()) as i32, r + r * r * series)
}

#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    let (n, q) = exp_parts(clamp(x, -104.0, 89.0));
    // Scaling in two steps reaches the subnormals and infinity. An exact zero spares masked scores a slow underflow.
    let second = if x < -104.0 { 0.0 } else { power_of_two(n - (n >> 1)) };
    (1.0 + q) * power_of_two(n >> 1) * second
}

#[inline(always)]
pub(super) fn expm1(x: f32) -> f32 {
    let (n, q) = exp_parts(clamp(x, -20.0, 89.0));
    // The greatest results have an `n` whose power of two is too large for an `f32`.
    let (scale, doubling) = if n > 64 { (power_of_two(n - 1), 2.0) } else { (power_of_two(n), 1.0) };
    ((scale * q + (scale - 1.0)) * doubling).copysign(x)
}

/// `(n, m)` such that a positive, finite `x` is `2^n * m`, with `m` from the root of a half to the root of two.
#[inline(always)]
fn log_parts(x: f32) -> (f32, f32) {
    let (normal, bias) = if x < f32::MIN_POSITIVE { (x * (1 << 24) as f32, 24) } else { (x, 0) };
    let n = (normal.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()) as i32) >> 23;
    ((n - bias) as f32, f32::from_bits(normal.to_bits().wrapping_sub((n << 23) as u32)))
}

#[inline(always)]
pub(super) fn log(x: f32) -> f32 {
    let (n, m) = log_parts(x);
    // ln m = 2 atanh s.
    let s = (m - 1.0) / (m + 1.0);
    let series = s * polynomial(s * s, LOG);
    let finite = n * LN_2[0] + (series + n * LN_2[1]);
    let special = if x == 0.0 {
        f32::NEG_INFINITY
    } else if x > 0.0 {
        x
    } else {
        f32::NAN
    };
    if (x > 0.0) & (x < f32::INFINITY) { finite } else { special }
}

#[inline(always)]
pub(super) fn log1p(x: f32) -> f32 {
    let rounded = 1.0 + x;
    let lost = (x - (rounded - 1.0)) / rounded;
    log(rounded) + if lost.is_nan() { 0.0 } else { lost }
}

/// Raises up to [`POWERS`] bases to their exponents. A result that an `f32` can hold is exact.
///
/// Each stage is a loop of its own, because a processor overlaps the rounds of a loop only if they are short.
#[inline(always)]
pub(super) fn powers(out: &mut [f32], bases: &[f32], exponents: &[f32]) {
    use std::f64::consts::{LN_2, LOG2_E};
    const SHIFT: f64 = (3u64 << 51) as f64;
    const ATANH: [f64; 7] = [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0, 2.0 / 11.0, 2.0 / 13.0];
    const EXP: [f64; 9] =
        [1.0, 1.0, 1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0, 1.0 / 40_320.0];
    let len = out.len();
    let bases = &bases[..len];
    let exponents = &exponents[..len];
    let twos = &mut [0.0; POWERS][..len];
    let logs = &mut [0.0; POWERS][..len];
    for i in 0..len {
        let size = bases[i].abs();
        let (n, m) = log_parts(size);
        let special = if size == 0.0 { f32::NEG_INFINITY } else { size };
        twos[i] = if (size > 0.0) & (size < f32::INFINITY) { n } else { special };
        out[i] = m;
    }
    for i in 0..len {
        let s = (f64::from(out[i]) - 1.0) / (f64::from(out[i]) + 1.0);
        logs[i] = f64::from(twos[i]) * LN_2 + s * precise_polynomial(s * s, ATANH);
    }
    for i in 0..len {
        logs[i] = (f64::from(exponents[i]) * logs[i]).clamp(-110.0, 110.0);
    }
    for i in 0..len {
        let shifted = logs[i] * LOG2_E + SHIFT;
        let scale = f64::from_bits(shifted.to_bits().wrapping_add(1023) << 52);
        out[i] = (precise_polynomial(logs[i] - (shifted - SHIFT) * LN_2, EXP) * scale) as f32;
    }
    for i in 0..len {
        out[i] = signed_power(bases[i], exponents[i], out[i]);
    }
}

/// `x` to the power `y`, given `exp(y ln |x|)`.
#[inline(always)]
fn signed_power(x: f32, y: f32, size: f32) -> f32 {
    let size = if (y == 0.0) | (x.abs() == 1.0) { 1.0 } else { size };
    let is_whole = y.trunc() == y;
    let is_odd = is_whole & ((0.5 * y).trunc() != 0.5 * y);
    let signed = if is_odd { size.copysign(x) } else { size };
    if (x < 0.0) & (x > f32::NEG_INFINITY) & !is_whole { f32::NAN } else { signed }
}

/// Exactly `a % b`, or NaN if the quotient is too large for that or `b` is infinite.
#[inline(always)]
pub(super) fn small_remainder(a: f32, b: f32) -> f32 {
    // Below this, the quotient cannot round up to a whole number, and its product with `b` is exact.
    const LIMIT: f64 = (1 << 28) as f64;
    let quotient = (f64::from(a) / f64::from(b)).trunc();
    let remainder = if quotient.abs() < LIMIT { f64::from(a) - quotient * f64::from(b) } else { f64::NAN };
    (remainder as f32).copysign(a)
}

#[inline(always)]
pub(super) fn tanh(x: f32) -> f32 {
    let (n, q) = exp_parts(2.0 * clamp(x.abs(), 0.0, 10.0));
    let exp_minus_one = power_of_two(n) * q + (power_of_two(n) - 1.0);
    (exp_minus_one / (exp_minus_one + 2.0)).copysign(x)
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// For x of 0 or more.
#[inline(always)]
fn erfc(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.4 * x);
    t * polynomial(t, ERFC) * exp(-x * x)
}

#[inline(always)]
pub(super) fn erf(x: f32) -> f32 {
    if x.abs() < 1.0 { x * polynomial(x * x, ERF) } else { (1.0 - erfc(x.abs())).copysign(x) }
}

/// The sine of `x` plus some quarter turns.
#[inline(always)]
pub(super) fn sine(x: f32, quarter_turns: u32) -> f32 {
    use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};
    const SHIFT: f64 = (3u64 << 51) as f64;
    let shifted = f64::from(x) * FRAC_2_PI + SHIFT;
    let r = (f64::from(x) - (shifted - SHIFT) * FRAC_PI_2) as f32;
    let quadrant = (shifted.to_bits() as u32).wrapping_add(quarter_turns);
    let sin = r * polynomial(r * r, SIN);
    let cos = polynomial(r * r, COS);
    let value = if quadrant & 1 == 0 { sin } else { cos };
    if quadrant & 2 == 0 { value } else { -value }
}

/// Beyond 1, the angle is a right angle less that of the reciprocal.
#[inline(always)]
pub(super) fn atan(x: f32) -> f32 {
    let size = x.abs();
    let ratio = if size > 1.0 { 1.0 / size } else { size };
    let angle = ratio * polynomial(ratio * ratio, ATAN);
    (if size > 1.0 { FRAC_PI_2 - angle } else { angle }).copysign(x)
}

#[inline(always)]
pub(super) fn hardsigmoid(x: f32) -> f32 {
    clamp((x + 3.0) * (1.0 / 6.0), 0.0, 1.0)
}

#[inline(always)]
pub(super) fn huber(error: f32, delta: f32) -> f32 {
    let bounded = clamp(error, -delta, delta);
    (error - 0.5 * bounded) * bounded
}

/// The standard normal distribution function.
#[inline(always)]
pub(super) fn normal_cdf(x: f32) -> f32 {
    let tail = 0.5 * erfc(x.abs() * FRAC_1_SQRT_2);
    if x < 0.0 { tail } else { 1.0 - tail }
}

#[inline(always)]
pub(super) fn gelu_slope(x: f32) -> f32 {
    normal_cdf(x) + x * exp(-0.5 * x * x) * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2)
}

#[inline(always)]
pub(super) fn gelu_tanh(x: f32) -> f32 {
    x * sigmoid(x * (GELU_A + GELU_B * x * x))
}

#[inline(always)]
pub(super) fn gelu_tanh_slope(x: f32) -> f32 {
    // The slope is flat beyond these bounds. At infinity it is NaN, as in PyTorch and for the exact form.
    let x = clamp(x, -20.0, 20.0) + 0.0 * x;
    let gate = sigmoid(x * (GELU_A + GELU_B * x * x));
    gate + x * gate * (1.0 - gate) * (GELU_A + 3.0 * GELU_B * x * x)
}

#[inline(always)]
pub(super) fn silu_slope(x: f32) -> f32 {
    let gate = sigmoid(x);
    gate * (1.0 + x * (1.0 - gate))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks a million floats of every size and sign, and the special ones, against `f64`.
    fn check(ours: impl Fn(f32) -> f32, exact: impl Fn(f64) -> f64, largest: f32, floor: f32) {
        let special = [0.0, -1.0, 1.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
        let floats = (0..=u32::MAX).step_by(4099).map(f32::from_bits).filter(|x| x.abs() <= largest);
        for x in floats.chain(special) {
            let (got, want) = (ours(x), exact(x.into()) as f32);
            let close = (got - want).abs() <= 4e-7 * want.abs() + floor && want.is_finite();
            assert!(got == want || close || (got.is_nan() && want.is_nan()), "at {x:e}: {got:e}, not {want:e}");
        }
    }

    #[test]
    fn functions_are_within_a_few_units_in_the_last_place() {
        check(exp, f64::exp, f32::MAX, 2e-45);
        check(expm1, f64::exp_m1, f32::MAX, 0.0);
        check(atan, f64::atan, f32::MAX, 0.0);
        check(log, f64::ln, f32::MAX, 0.0);
        check(log1p, f64::ln_1p, f32::MAX, 0.0);
        check(tanh, f64::tanh, f32::MAX, 0.0);
        check(sigmoid, |x| 1.0 / (1.0 + (-x).exp()), f32::MAX, f32::MIN_POSITIVE);
        check(erf, libm::erf, f32::MAX, 2e-45);
        check(normal_cdf, |x| 0.5 * libm::erfc(-x / 2f64.sqrt()), f32::MAX, 6e-8);
        check(|x| sine(x, 0), f64::sin, SINE_LIMIT, 2e-10);
        check(|x| sine(x, 1), f64::cos, SINE_LIMIT, 2e-10);
    }
}
