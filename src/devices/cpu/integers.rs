//! Elementwise arithmetic on integers, in their own width. It wraps.
//!
//! Each formula is written for `i64`. Its result is cut down to the operands' type, which lets the compiler do the
//! arithmetic in that type too.

use super::elementwise::{compare, loops};
use super::lanes::map;
use super::number::Number;
use super::simd::vectorized;
use crate::ops::{BinaryOp, UnaryOp};

pub(super) fn unary<C: Number>(op: UnaryOp, out: &mut [C], inputs: [&[C]; 1]) {
    use UnaryOp::*;
    let zero = C::default();
    loops!(op, out, inputs, |[x]| {
        Neg => C::from_i64(x.to_i64().wrapping_neg()),
        Abs => if x < zero { C::from_i64(x.to_i64().wrapping_neg()) } else { x },
        Sign => C::of(i8::from(x > zero) - i8::from(x < zero)),
        Relu => x.greater(zero),
        Floor | Ceil | Round => x,
    } else unreachable!("{op:?} takes floats"))
}

pub(super) fn binary<C: Number>(op: BinaryOp, out: &mut [C], inputs: [&[C]; 2]) {
    use BinaryOp::*;
    loops!(op, out, inputs, |[a, b]| {
        Add => a.plus(b),
        Sub => C::from_i64(a.to_i64().wrapping_sub(b.to_i64())),
        Mul => times(a, b),
        And => C::from_i64(a.to_i64() & b.to_i64()),
        Or => C::from_i64(a.to_i64() | b.to_i64()),
        Xor => C::from_i64(a.to_i64() ^ b.to_i64()),
    } else match op {
        Pow => map(out, inputs, |[a, b]| C::from_i64(any_power(a.to_i64(), b.to_i64()))),
        Remainder => map(out, inputs, |[a, b]| C::from_i64(a.to_i64().wrapping_rem(b.to_i64())).floored(b)),
        _ => compare(op, out, inputs),
    })
}

pub(super) fn power<C: Number>(exponent: i64, out: &mut [C], inputs: [&[C]; 1]) {
    loops!(exponent, out, inputs, |[x]| {
        2 => times(x, x),
        3 => times(times(x, x), x),
    } else map(out, inputs, |[x]| C::from_i64(any_power(x.to_i64(), exponent))))
}

#[inline(always)]
fn times<C: Number>(a: C, b: C) -> C {
    C::from_i64(a.to_i64().wrapping_mul(b.to_i64()))
}

/// A negative power is truncated toward zero, as in PyTorch.
fn any_power(mut base: i64, exponent: i64) -> i64 {
    if exponent < 0 && base != 1 && base != -1 {
        return 0;
    }
    let mut result = 1i64;
    let mut bits = exponent.unsigned_abs();
    while bits > 0 {
        if bits & 1 == 1 {
            result = result.wrapping_mul(base);
        }
        base = base.wrapping_mul(base);
        bits >>= 1;
    }
    result
}
