//! Vectors as arrays, for a processor with no instruction set of its own here.

use std::array::from_fn;

use half::{bf16, f16};

use super::super::number::Stored;
use super::Vectors;

/// Tests use it as a model of every set: they give it other sizes, and products of pairs.
#[derive(Clone, Copy)]
pub(in super::super) struct Plain<const LANES: usize, const REGISTERS: usize, const PAIRS: bool = false>;

impl<const N: usize, const REGISTERS: usize, const PAIRS: bool> Vectors for Plain<N, REGISTERS, PAIRS> {
    type Vector = [f32; N];

    const REGISTERS: usize = REGISTERS;
    const CACHED: usize = 1 << 15;
    const MAY_HAVE_PAIRS: bool = PAIRS;

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> [f32; N] {
        [value; N]
    }

    #[inline(always)]
    fn mul_add(self, a: [f32; N], b: [f32; N], c: [f32; N]) -> [f32; N] {
        from_fn(|lane| self.mul_add_lane(a[lane], b[lane], c[lane]))
    }

    /// Without an instruction for it, rounding only once would take a call for each lane.
    #[inline(always)]
    fn mul_add_lane(self, a: f32, b: f32, c: f32) -> f32 {
        a * b + c
    }

    #[inline(always)]
    fn totals(self, vectors: [[f32; N]; 4]) -> [f32; 4] {
        vectors.map(|lanes| lanes.iter().sum())
    }

    #[inline(always)]
    fn transpose(self, values: impl Fn(usize) -> [f32; 4]) -> [[f32; N]; 4] {
        let lanes: [_; N] = from_fn(values);
        from_fn(|vector| lanes.map(|values| values[vector]))
    }

    #[inline(always)]
    unsafe fn widen_f16(self, values: *const f16) -> [f32; N] {
        // SAFETY: the caller promises the values.
        unsafe { values.cast::<[f16; N]>().read() }.map(Stored::to_f32)
    }

    #[inline(always)]
    unsafe fn widen_bf16(self, values: *const bf16) -> [f32; N] {
        // SAFETY: the caller promises the values.
        unsafe { values.cast::<[bf16; N]>().read() }.map(Stored::to_f32)
    }

    fn uses_pairs(self) -> bool {
        PAIRS
    }

    unsafe fn add_pair_products(self, a: [f32; N], b: [f32; N], sums: [f32; N]) -> [f32; N] {
        let low = |pair: f32| f32::from_bits(pair.to_bits() << 16);
        let high = |pair: f32| f32::from_bits(pair.to_bits() & 0xffff_0000);
        from_fn(|lane| sums[lane] + high(a[lane]) * high(b[lane]) + low(a[lane]) * low(b[lane]))
    }
}
