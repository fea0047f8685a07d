//! NEON, with its `bf16` products where the processor has them.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use half::{bf16, f16};

use super::Vectors;

#[derive(Clone, Copy)]
pub(in super::super) struct Neon {
    has_bf16: bool,
}

impl Neon {
    #[inline]
    pub(in super::super) fn detect() -> Self {
        Self { has_bf16: is_aarch64_feature_detected!("bf16") }
    }
}

impl Vectors for Neon {
    type Vector = float32x4_t;

    const REGISTERS: usize = 32;
    const CACHED: usize = 1 << 16;
    const MAY_HAVE_PAIRS: bool = true;

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> float32x4_t {
        // SAFETY: every AArch64 processor has NEON.
        unsafe { vdupq_n_f32(value) }
    }

    #[inline(always)]
    fn mul_add(self, a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
        // SAFETY: as in `splat`.
        unsafe { vfmaq_f32(c, a, b) }
    }

    #[inline(always)]
    fn totals(self, [a, b, c, d]: [float32x4_t; 4]) -> [f32; 4] {
        // SAFETY: as in `splat`.
        bytemuck::cast(unsafe { vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)) })
    }

    #[inline(always)]
    fn transpose(self, values: impl Fn(usize) -> [f32; 4]) -> [float32x4_t; 4] {
        let [a, b, c, d] = bytemuck::cast([values(0), values(1), values(2), values(3)]);
        // SAFETY: as in `splat`.
        unsafe {
            let low = [vzip1q_f32(a, c), vzip1q_f32(b, d)];
            let high = [vzip2q_f32(a, c), vzip2q_f32(b, d)];
            [
                vzip1q_f32(low[0], low[1]),
                vzip2q_f32(low[0], low[1]),
                vzip1q_f32(high[0], high[1]),
                vzip2q_f32(high[0], high[1]),
            ]
        }
    }

    #[inline(always)]
    unsafe fn widen_f16(self, values: *const f16) -> float32x4_t {
        // SAFETY: as in `splat`, and the caller promises the values.
        unsafe { vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(values.cast()))) }
    }

    #[inline(always)]
    unsafe fn widen_bf16(self, values: *const bf16) -> float32x4_t {
        // SAFETY: as in `splat`, and the caller promises the values.
        unsafe { vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(values.cast()))) }
    }

    fn uses_pairs(self) -> bool {
        self.has_bf16
    }

    #[inline(always)]
    unsafe fn add_pair_products(self, a: float32x4_t, b: float32x4_t, mut sums: float32x4_t) -> float32x4_t {
        // SAFETY: the caller promises that the processor has the instruction, which touches only these registers.
        unsafe {
            asm!(
                ".arch_extension bf16",
                "bfdot {sums:v}.4s, {a:v}.8h, {b:v}.8h",
                sums = inout(vreg) sums,
                a = in(vreg) a,
                b = in(vreg) b,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sums
    }
}
