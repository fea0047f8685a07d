//! The types that elements are stored as, those that kernels compute in, and conversion between them.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use super::halves;
use super::simd::vectorized;
use crate::ops::{DType, Scalar};

pub(super) trait Stored: Pod + Send + Sync {
    fn to_f32(self) -> f32;
    fn to_i64(self) -> i64;
    fn from_f32(value: f32) -> Self;
    /// Wraps.
    fn from_i64(value: i64) -> Self;

    fn widen(source: &[Self], out: &mut [f32]) {
        convert(source, out, Self::to_f32);
    }

    fn narrow(source: &[f32], out: &mut [Self]) {
        convert(source, out, Self::from_f32);
    }
}

#[inline(always)]
fn convert<S: Copy, D>(source: &[S], out: &mut [D], cast: impl Fn(S) -> D) {
    vectorized!(for (out, &value) in out.iter_mut().zip(source) {
        *out = cast(value);
    });
}

/// The same as `value as i64 as i32`, in steps that vectorize.
#[inline(always)]
fn wrapped(value: f32) -> i32 {
    let bits = value.to_bits();
    let significand = bits & 0x7f_ffff | 0x80_0000;
    let exponent = (bits >> 23 & 0xff).wrapping_sub(150);
    let magnitude = significand.unbounded_shl(exponent) | significand.unbounded_shr(exponent.wrapping_neg());
    let low_bits = if value < 0.0 { magnitude.wrapping_neg() } else { magnitude };
    if value >= i64::MAX as f32 { -1 } else { low_bits as i32 }
}

/// A `bool` for which any byte is valid, as reused memory needs.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Flag(u8);

// SAFETY: a transparent wrapper of `u8`.
unsafe impl Zeroable for Flag {}
// SAFETY: as above.
unsafe impl Pod for Flag {}

macro_rules! stored {
    ($type:ty, |$x:ident| $to_f32:expr, $to_i64:expr, $from_f32:expr, $from_i64:expr $(, $more:item)*) => {
        impl Stored for $type {
            #[inline(always)]
            fn to_f32(self) -> f32 { let $x = self; $to_f32 }
            #[inline(always)]
            fn to_i64(self) -> i64 { let $x = self; $to_i64 }
            #[inline(always)]
            fn from_f32($x: f32) -> Self { $from_f32 }
            #[inline(always)]
            fn from_i64($x: i64) -> Self { $from_i64 }
            $($more)*
        }
    };
}

stored!(f32, |x| x, x as i64, x, x as f32);
stored!(
    bf16,
    |x| f32::from_bits(u32::from(x.to_bits()) << 16),
    x.to_f32() as i64,
    halves::to_bf16(x),
    halves::to_bf16(x as f32)
);
stored!(i64, |x| x as f32, x, x as i64, x);
stored!(i32, |x| x as f32, x.into(), wrapped(x), x as i32);
stored!(i8, |x| x.into(), x.into(), wrapped(x) as i8, x as i8);
stored!(u8, |x| x.into(), x.into(), wrapped(x) as u8, x as u8);
stored!(Flag, |x| x.0.into(), x.0.into(), Flag((x != 0.0).into()), Flag((x != 0).into()));
stored!(
    f16,
    |x| f16::to_f32(x),
    f16::to_f32(x) as i64,
    f16::from_f32(x),
    f16::from_f32(x as f32),
    fn widen(source: &[f16], out: &mut [f32]) {
        halves::widen_f16(source, out)
    },
    fn narrow(source: &[f32], out: &mut [f16]) {
        halves::narrow_f16(source, out)
    }
);

/// A type to compute in: `f32` for the floats, and for the rest `i64` or the dtype's own integer.
pub(super) trait Number: Stored + PartialOrd + Default {
    const DTYPE: DType;
    const LEAST: Self;

    fn of<T: Stored>(value: T) -> Self;
    fn of_scalar(value: Scalar) -> Self;
    fn load<T: Stored>(source: &[T], out: &mut [Self]);
    fn store<T: Stored>(source: &[Self], out: &mut [T]);
    fn plus(self, other: Self) -> Self;
    fn is_nan(self) -> bool;

    /// Whether elements of this dtype can be read as they lie.
    #[inline(always)]
    fn stores(dtype: DType) -> bool {
        dtype == Self::DTYPE || (dtype, Self::DTYPE) == (DType::Bool, DType::U8)
    }

    /// Turns a remainder with the dividend's sign into one with the divisor's.
    #[inline(always)]
    fn floored(self, divisor: Self) -> Self {
        let zero = Self::default();
        if (self != zero) & ((self < zero) != (divisor < zero)) { self.plus(divisor) } else { self }
    }

    /// NaN wins, as in PyTorch.
    #[inline(always)]
    fn greater(self, other: Self) -> Self {
        if (other > self) | other.is_nan() { other } else { self }
    }

    #[inline(always)]
    fn lesser(self, other: Self) -> Self {
        if (other < self) | other.is_nan() { other } else { self }
    }
}

impl Number for f32 {
    const DTYPE: DType = DType::F32;
    const LEAST: f32 = f32::NEG_INFINITY;

    #[inline(always)]
    fn of<T: Stored>(value: T) -> f32 {
        value.to_f32()
    }

    fn of_scalar(value: Scalar) -> f32 {
        value.to_f64() as f32
    }

    fn load<T: Stored>(source: &[T], out: &mut [f32]) {
        T::widen(source, out);
    }

    fn store<T: Stored>(source: &[f32], out: &mut [T]) {
        T::narrow(source, out);
    }

    #[inline(always)]
    fn plus(self, other: f32) -> f32 {
        self + other
    }

    #[inline(always)]
    fn is_nan(self) -> bool {
        f32::is_nan(self)
    }
}

macro_rules! integers {
    ($($type:ty => $dtype:ident),*) => {$(
        impl Number for $type {
            const DTYPE: DType = DType::$dtype;
            const LEAST: Self = Self::MIN;

            #[inline(always)]
            fn of<T: Stored>(value: T) -> Self {
                Self::from_i64(value.to_i64())
            }

            fn of_scalar(value: Scalar) -> Self {
                Self::from_i64(value.to_i64())
            }

            fn load<T: Stored>(source: &[T], out: &mut [Self]) {
                convert(source, out, Self::of);
            }

            fn store<T: Stored>(source: &[Self], out: &mut [T]) {
                convert(source, out, |value| T::from_i64(value.into()));
            }

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn is_nan(self) -> bool {
                false
            }
        }
    )*};
}

integers!(i64 => I64, i32 => I32, i8 => I8, u8 => U8);

/// Evaluates an expression with a name bound to the type that a dtype is stored as.
macro_rules! with_stored {
    ($dtype:expr, $T:ident => $body:expr) => {{
        use $crate::DType::*;
        match $dtype {
            F32 => {
                type $T = f32;
                $body
            }
            F16 => {
                type $T = half::f16;
                $body
            }
            BF16 => {
                type $T = half::bf16;
                $body
            }
            I64 => {
                type $T = i64;
                $body
            }
            I32 => {
                type $T = i32;
                $body
            }
            I8 => {
                type $T = i8;
                $body
            }
            U8 => {
                type $T = u8;
                $body
            }
            Bool => {
                type $T = $crate::devices::cpu::number::Flag;
                $body
            }
        }
    }};
}

/// The same, with `f32` for a float and `i64` for any other dtype.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr) => {
        if $dtype.is_float() {
            type $T = f32;
            $body
        } else {
            type $T = i64;
            $body
        }
    };
}

/// The same, with the [`Number`] that stores an integer or boolean dtype.
macro_rules! with_integer {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            $crate::DType::I32 => {
                type $T = i32;
                $body
            }
            $crate::DType::I8 => {
                type $T = i8;
                $body
            }
            $crate::DType::U8 | $crate::DType::Bool => {
                type $T = u8;
                $body
            }
            _ => {
                type $T = i64;
                $body
            }
        }
    };
}

/// The same, with an integer of the dtype's size, for kernels that only move elements.
macro_rules! with_bits {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype.size() {
            1 => {
                type $T = u8;
                $body
            }
            2 => {
                type $T = u16;
                $body
            }
            4 => {
                type $T = u32;
                $body
            }
            _ => {
                type $T = u64;
                $body
            }
        }
    };
}

pub(super) use {with_bits, with_integer, with_number, with_stored};
