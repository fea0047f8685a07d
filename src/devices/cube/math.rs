//! Elementary functions for kernels.
//!
//! Vulkan and Metal allow their own to be rough, and leave NaN and the infinities undefined. These are within a few
//! units in the last place and follow IEEE 754, by testing bits. None relies on the order of floating-point sums,
//! which shader compilers change.

use std::f32::consts::{FRAC_1_SQRT_2, TAU};

use super::lang::{F32, I32, Operand, U32, U64, Value, fold, iterate};
use crate::devices::series::{self, GELU_A, GELU_B};

const SIGN: u32 = 1 << 31;
const INFINITY: u32 = f32::INFINITY.to_bits();
const MANTISSA: u32 = (1 << 23) - 1;

/// The bits of `|x|`.
pub(super) fn magnitude(x: Value) -> Value {
    x.bits_as(U32) & !SIGN
}

pub(super) fn is_finite(x: Value) -> Value {
    magnitude(x).lt(INFINITY)
}

pub(super) fn is_nan(x: Value) -> Value {
    magnitude(x).gt(INFINITY)
}

fn with_sign_of(size: Value, x: Value) -> Value {
    (magnitude(size) | x.bits_as(U32) & SIGN).bits_as(F32)
}

/// A comparison of `a` and `b`, made false if either is NaN.
pub(super) fn ordered(holds: Value, a: Value, b: Value) -> Value {
    if a.ty() == F32 { holds & !(is_nan(a) | is_nan(b)) } else { holds }
}

/// `b` if it is NaN or `wins` over `a`, and otherwise `a`.
fn pick(a: Value, b: Value, wins: Value) -> Value {
    if a.ty() == F32 { a.unless(wins & !is_nan(a) | is_nan(b), b) } else { a.unless(wins, b) }
}

pub(super) fn greater(a: Value, b: Value) -> Value {
    pick(a, b, b.gt(a))
}

pub(super) fn lesser(a: Value, b: Value) -> Value {
    pick(a, b, b.lt(a))
}

fn polynomial<const N: usize>(x: Value, coefficients: [f32; N]) -> Value {
    let (highest, rest) = (coefficients[N - 1].typed(F32), &coefficients[..N - 1]);
    rest.iter().rfold(highest, |total, &coefficient| total * x + coefficient)
}

/// The upper half of the product of two unsigned integers.
pub(super) fn mul_high(a: Value, b: impl Operand) -> Value {
    let (b, half) = (b.typed(a.ty()), 4 * a.ty().size());
    let halves = |x: Value| (x & ((1i64 << half) - 1), x >> half);
    let ((a_low, a_high), (b_low, b_high)) = (halves(a), halves(b));
    let (middle, carry) = halves(a_high * b_low + ((a_low * b_low) >> half));
    a_high * b_high + carry + ((a_low * b_high + middle) >> half)
}

/// As [`mul_high`], for 32 bits. It is one instruction where the device has 64-bit integers.
pub(super) fn mul_high_words(a: Value, b: impl Operand, has_long_products: bool) -> Value {
    if has_long_products { ((a.cast(U64) * b.typed(U32).cast(U64)) >> 32).cast(U32) } else { mul_high(a, b) }
}

/// Devices multiply by the reciprocal, which for a huge divisor is subnormal and may be taken as zero. So both operands
/// are then scaled by a quarter first.
pub(super) fn divide(a: Value, b: Value) -> Value {
    const HUGE: f32 = (1u128 << 126) as f32;
    let is_huge = magnitude(b).gt(HUGE.to_bits());
    a.unless(is_huge, a * 0.25) / b.unless(is_huge, b * 0.25)
}

/// `x` times a power of two that is below 1, or about zero if that is not a normal number. This works on the bits,
/// because a compiler may turn `(x * f) * (x * f)` into `x * x * (f * f)`, find that `f * f` is 0, and so lose a NaN.
pub(super) fn shrunk(x: Value, factor: f32) -> Value {
    let step = 1f32.to_bits() - factor.to_bits();
    let size = (magnitude(x).max(step) - step).bits_as(F32);
    with_sign_of(size, x).unless(magnitude(x).ge(INFINITY), x)
}

/// The nearest `f16`, as an `f32`.
pub(super) fn nearest_f16(x: Value) -> Value {
    const LARGEST: f32 = half::f16::MAX.to_f32_const();
    const LEAST_NORMAL: f32 = half::f16::MIN_POSITIVE.to_f32_const();
    const LEAST: f32 = half::f16::MIN_POSITIVE_SUBNORMAL.to_f32_const();
    let bits = magnitude(x);
    let normal = (bits + 0xfff + (bits >> 13 & 1)) & !0x1fffu32;
    let size = normal
        .bits_as(F32)
        .unless(normal.gt(LARGEST.to_bits()), f32::INFINITY)
        .unless(bits.lt(LEAST_NORMAL.to_bits()), (x.abs() * (1.0 / LEAST)).round() * LEAST);
    with_sign_of(size, x).unless(is_nan(x), x)
}

pub(super) fn exp(x: Value) -> Value {
    x.raw_exp().unless(x.gt(88.722_84), f32::INFINITY).unless(x.lt(-104.0), 0.0).unless(is_nan(x), x)
}

pub(super) fn log(x: Value) -> Value {
    // A subnormal is its bits times 2^-149. Devices may treat it as zero in arithmetic.
    let (bits, tiny) = (x.bits_as(U32), magnitude(x).le(MANTISSA));
    let normal = bits.unless(tiny, bits.cast(F32).bits_as(U32));
    // x = 2^n * m, with m from the root of a half to the root of two; then ln m = 2 atanh s.
    let n = (normal - FRAC_1_SQRT_2.to_bits()).cast(I32) >> 23;
    let m = (normal - (n.cast(U32) << 23)).bits_as(F32);
    let finite = n.unless(tiny, n - 149).cast(F32) * std::f32::consts::LN_2 + twice_atanh((m - 1.0) / (m + 1.0));
    finite
        .unless(bits.eq(INFINITY), x)
        .unless(bits.gt(INFINITY), f32::NAN)
        .unless(magnitude(x).eq(0), f32::NEG_INFINITY)
}

fn twice_atanh(s: Value) -> Value {
    s * polynomial(s * s, series::LOG)
}

pub(super) fn log1p(x: Value) -> Value {
    log(x + 1.0).unless(x.abs().lt(0.29), twice_atanh(x / (x + 2.0)))
}

pub(super) fn tanh(x: Value) -> Value {
    let near = x * polynomial(x * x, [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0, -1382.0 / 155_925.0]);
    let far = 1.0 - 2.0 / ((x.abs().min(10.0) * 2.0).raw_exp() + 1.0);
    with_sign_of(far, x).unless(x.abs().lt(0.4), near).unless(is_nan(x), x)
}

/// Neither factor loses digits near zero.
pub(super) fn expm1(x: Value) -> Value {
    tanh(x * 0.5) * (exp(x) + 1.0)
}

/// Beyond 1, the angle is a right angle less that of the reciprocal.
pub(super) fn atan(x: Value) -> Value {
    let size = x.abs().min(1e30);
    let is_steep = size.gt(1.0);
    let ratio = size.unless(is_steep, 1.0 / size);
    let angle = ratio * polynomial(ratio * ratio, series::ATAN);
    with_sign_of(angle.unless(is_steep, std::f32::consts::FRAC_PI_2 - angle), x).unless(is_nan(x), x)
}

pub(super) fn hardsigmoid(x: Value) -> Value {
    lesser(greater((x + 3.0) * (1.0f32 / 6.0), 0.typed(F32)), 1.typed(F32))
}

pub(super) fn huber(error: Value, delta: Value) -> Value {
    let bounded = lesser(greater(error, -delta), delta);
    (error - bounded * 0.5) * bounded
}

pub(super) fn sigmoid(x: Value) -> Value {
    // In this form the divisor stays between 1 and 2.
    let small = exp(-x.abs());
    small.unless(ordered(x.gt(0.0), x, x), 1.0) / (small + 1.0)
}

/// For x of 0 or more.
fn erfc(x: Value) -> Value {
    let t = 1.0 / (x.min(20.0) * 0.4 + 1.0);
    t * polynomial(t, series::ERFC) * exp(-x * x)
}

pub(super) fn erf(x: Value) -> Value {
    with_sign_of(1.0 - erfc(x.abs()), x).unless(x.abs().lt(1.0), x * polynomial(x * x, series::ERF))
}

pub(super) fn normal_cdf(x: Value) -> Value {
    let tail = erfc(x.abs() * FRAC_1_SQRT_2) * 0.5;
    (1.0 - tail).unless(x.lt(0.0), tail)
}

pub(super) fn gelu_slope(x: Value) -> Value {
    normal_cdf(x) + x * exp(x * x * -0.5) * (0.25 * GELU_A)
}

pub(super) fn gelu_tanh(x: Value) -> Value {
    x * sigmoid(x * (x * x * GELU_B + GELU_A))
}

pub(super) fn gelu_tanh_slope(x: Value) -> Value {
    let bounded = x.max(-20.0).min(20.0);
    let gate = sigmoid(bounded * (bounded * bounded * GELU_B + GELU_A));
    let slope = gate + bounded * gate * (1.0 - gate) * (bounded * bounded * (3.0 * GELU_B) + GELU_A);
    slope.unless(magnitude(x).ge(INFINITY), f32::NAN)
}

pub(super) fn silu_slope(x: Value) -> Value {
    let gate = sigmoid(x);
    gate * (x * (1.0 - gate) + 1.0)
}

/// The sine of an angle of at most an eighth of a turn, plus some quarter turns.
fn sine_near(angle: Value, quadrant: Value) -> Value {
    let (sin, cos) = (angle * polynomial(angle * angle, series::SIN), polynomial(angle * angle, series::COS));
    let value = cos.unless((quadrant & 1).eq(0), sin);
    (-value).unless((quadrant & 2).eq(0), value)
}

/// The nearest quarter turn to a fraction of a turn, given as two words, and the angle that is left.
fn nearest_quadrant(high: Value, low: Value) -> (Value, Value) {
    const WORD: f32 = (1u64 << 32) as f32;
    let quadrant = (high + (1 << 29)) >> 30;
    (quadrant, ((high - (quadrant << 30)).cast(I32).cast(F32) + low.cast(F32) / WORD) * (TAU / WORD))
}

/// The cosine and sine of `word / 2^32` turns.
pub(super) fn unit_circle(word: Value) -> [Value; 2] {
    let (quadrant, angle) = nearest_quadrant(word, 0.typed(U32));
    [sine_near(angle, quadrant + 1), sine_near(angle, quadrant)]
}

/// The sine of `x` plus some quarter turns. Whole turns are removed in integers, which is exact for any `x`.
pub(super) fn sine(x: Value, quarter_turns: u32) -> Value {
    /// The bits of 1 / 2π, after a word of zeros.
    const TURNS: [u32; 7] = [0, 0x28be_60db, 0x9391_054a, 0x7f09_d5f4, 0x7d4d_3770, 0x36d8_a566, 0x4f10_e410];
    let bits = magnitude(x);
    // Bits of the table before `first` would only add whole turns.
    let (mantissa, first) = (bits & MANTISSA | (MANTISSA + 1), (bits >> 23).max(118) - 118);
    let words = [0, 1, 2].map(|ahead| {
        (1..5usize).fold(TURNS[ahead].typed(U32), |word, skip| word.unless((first >> 5).eq(skip), TURNS[skip + ahead]))
    });
    let [upper, lower] = [0, 1].map(|word| words[word] << (first & 31) | (words[word + 1] >> 1) >> (!first & 31));
    let (quadrant, angle) = nearest_quadrant(mantissa * upper + mul_high(mantissa, lower), mantissa * lower);
    let (negative, small) = (x.lt(0.0), x.abs().lt(0.78));
    let quadrant = quadrant.unless(negative, -quadrant).unless(small, 0);
    let angle = angle.unless(negative, -angle).unless(small, x);
    sine_near(angle, quadrant + quarter_turns).unless(bits.ge(INFINITY), f32::NAN)
}

/// As C's `powf`.
pub(super) fn pow(base: Value, exponent: Value) -> Value {
    let whole = exponent.floor().eq(exponent);
    let odd = whole & !(exponent * 0.5).floor().eq(exponent * 0.5);
    // Small whole powers are products, so that those which a float can hold come out exactly.
    let count = exponent.abs().min(31.0).cast(U32);
    let [product, _] = (0..5).fold([1.0.typed(F32), base.abs()], |[product, square], bit| {
        [(product * square).unless((count >> bit & 1).eq(0), product), square * square]
    });
    // A subnormal product may be taken as zero, though its reciprocal is finite.
    let is_usable = whole & exponent.abs().lt(32.0) & !(exponent.lt(0.0) & magnitude(product).le(MANTISSA));
    let product = product.unless(exponent.lt(0.0), 1.0 / product);
    let size = exp(exponent * log(base.abs())).unless(is_usable, product);
    let size = size.unless(magnitude(base).eq(1f32.to_bits()), 1.0);
    let undefined = base.lt(0.0) & magnitude(base).lt(INFINITY) & !whole | is_nan(base) | is_nan(exponent);
    let one = magnitude(exponent).eq(0) | base.bits_as(U32).eq(1f32.to_bits());
    size.unless(odd, with_sign_of(size, base)).unless(undefined, f32::NAN).unless(one, 1.0)
}

/// Wraps. A negative power is truncated toward zero, as in PyTorch.
pub(super) fn integer_pow(base: Value, exponent: Value) -> Value {
    let [power, ..] = iterate(
        [1.typed(base.ty()), base, absolute(exponent).unsigned()],
        |[.., bits]| bits.gt(0),
        |[power, square, bits]| [(power * square).unless((bits & 1).eq(0), power), square * square, bits >> 1],
    );
    power.unless(exponent.lt(0) & !absolute(base).eq(1), 0)
}

pub(super) fn absolute(x: Value) -> Value {
    if x.ty() == F32 { x.abs() } else { x.unless(x.lt(0), -x) }
}

/// The exact remainder, with the sign of the divisor.
pub(super) fn remainder(a: Value, b: Value) -> Value {
    if a.ty() == F32 {
        return float_remainder(a, b);
    }
    // Drivers disagree on the remainder of negative numbers. Lanes past a tensor's end may hold a zero.
    let size = (absolute(a).unsigned() % absolute(b).unsigned().max(1)).cast(a.ty());
    let truncated = size.unless(a.lt(0), -size);
    truncated.unless(truncated.lt(0) & b.gt(0) | truncated.gt(0) & b.lt(0), truncated + b)
}

/// By long division of the mantissas, eight bits at a time.
fn float_remainder(a: Value, b: Value) -> Value {
    let parts = |x: Value| {
        let exponent = (magnitude(x) >> 23).max(1);
        (magnitude(x) - ((exponent - 1) << 23), exponent)
    };
    let ((dividend, above), (divisor, exponent)) = (parts(a), parts(b));
    let (divisor, gap) = (divisor.max(1), above.max(exponent) - exponent);
    let [rest] = fold((0, gap, 8), [dividend % divisor], |done, [rest]| [(rest << (gap - done).min(8)) % divisor]);
    // The mantissa counts units of 2^(exponent - 150); lowering its own exponent first keeps the factor normal.
    let fraction = (rest.cast(F32).bits_as(U32) - (23 << 23)).bits_as(F32).unless(rest.eq(0), 0.0);
    let is_below = magnitude(a).lt(magnitude(b));
    let truncated = with_sign_of((fraction * (exponent << 23).bits_as(F32)).unless(is_below, a), a);
    // The integers say whether anything is left, since the float may be subnormal and taken as zero.
    let is_left = rest.unless(is_below, magnitude(a)).gt(0);
    let signs_differ = (a.bits_as(U32) ^ b.bits_as(U32)).ge(SIGN);
    truncated
        .unless(is_left & signs_differ, truncated + b)
        .unless(magnitude(a).ge(INFINITY) | is_nan(b) | magnitude(b).eq(0), f32::NAN)
}
