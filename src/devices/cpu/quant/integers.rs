//! The few vector instructions that integer dot products need, on each kind of processor. All give the same bits.
//!
//! A vector has 512 bits, in one register or several. Its two halves often belong to two rows of weights.

use std::array::from_fn;

use bytemuck::{Pod, cast};

#[cfg(target_arch = "x86_64")]
use super::super::simd::{self, Level};
use crate::quant::codebook::Codebook;

pub(super) type Shorts = [i16; 32];
pub(super) type Sums = [i32; 16];
pub(super) type Floats = [f32; 16];
/// Half of [`Shorts`].
pub(super) type Step = [i16; 16];

/// A value of such a type is proof that the processor has its instructions.
pub(super) trait Instructions: Copy {
    /// Whether one register holds a vector.
    const WIDE: bool = false;

    /// Adds the products of each two neighbours to one sum.
    #[inline(always)]
    fn multiply(self, sums: Sums, a: Shorts, b: Shorts) -> Sums {
        let product = |i: usize| i32::from(a[i]) * i32::from(b[i]);
        from_fn(|i| sums[i] + product(2 * i) + product(2 * i + 1))
    }

    /// `totals + sums * (scales * scale)`.
    #[inline(always)]
    fn settle(self, totals: Floats, sums: Sums, scales: Floats, scale: f32) -> Floats {
        from_fn(|i| totals[i] + sums[i] as f32 * (scales[i] * scale))
    }

    #[inline(always)]
    fn join<Half: Pod, Whole: Pod>(self, halves: [Half; 2]) -> Whole {
        cast(halves)
    }

    /// Two neighbours, sixteen times over.
    #[inline(always)]
    fn repeat(self, pair: [i16; 2]) -> Shorts {
        from_fn(|i| pair[i % 2])
    }

    /// Takes the bytes as signed. Were they passed by value, the compiler would load them one by one.
    #[inline(always)]
    fn widen(self, [low, high]: [&[u8; 16]; 2]) -> Shorts {
        cast::<_, [i8; 32]>([*low, *high]).map(i16::from)
    }

    /// `(x >> shift & mask) << up`, for bits of the low byte.
    #[inline(always)]
    fn field(self, x: Shorts, shift: usize, mask: i16, up: usize) -> Shorts {
        x.map(|x| (x >> shift & mask) << up)
    }

    #[inline(always)]
    fn add(self, a: Shorts, b: Shorts) -> Shorts {
        from_fn(|i| a[i] + b[i])
    }

    /// The values of codes, which must be from 0 to 15.
    #[inline(always)]
    fn look_up(self, codes: Shorts, codebook: &Codebook) -> Shorts {
        codes.map(|code| codebook[code as usize & 15].into())
    }

    /// Adds `value` to each element whose bit is clear.
    #[inline(always)]
    fn add_unless(self, x: Shorts, bits: [u16; 2], value: i16) -> Shorts {
        from_fn(|i| x[i] + if bits[i / 16] & 1 << (i % 16) == 0 { value } else { 0 })
    }
}

/// Work that is compiled once for each set of instructions. `run` must be inlined.
pub(super) trait Kernel {
    fn run<I: Instructions>(self, instructions: I);
}

#[derive(Clone, Copy)]
struct Portable;

impl Instructions for Portable {
    #[cfg(target_arch = "aarch64")]
    #[inline(always)]
    fn multiply(self, sums: Sums, a: Shorts, b: Shorts) -> Sums {
        use std::arch::aarch64::*;

        let (sums, a, b): ([int32x4_t; 4], [int16x8_t; 4], [int16x8_t; 4]) = (cast(sums), cast(a), cast(b));
        // SAFETY: every AArch64 processor has NEON.
        cast([0, 1, 2, 3].map(|i| unsafe {
            let (low, high) = (vmull_s16(vget_low_s16(a[i]), vget_low_s16(b[i])), vmull_high_s16(a[i], b[i]));
            vaddq_s32(sums[i], vpaddq_s32(low, high))
        }))
    }

    #[cfg(target_arch = "aarch64")]
    #[inline(always)]
    fn look_up(self, codes: Shorts, codebook: &Codebook) -> Shorts {
        use std::arch::aarch64::*;

        let codes: [uint16x8_t; 4] = cast(codes);
        // SAFETY: every AArch64 processor has NEON.
        cast(codes.map(|codes| unsafe { vmovl_s8(vqtbl1_s8(cast(*codebook), vmovn_u16(codes))) }))
    }
}

pub(super) fn run(kernel: impl Kernel) {
    #[cfg(target_arch = "x86_64")]
    if let Ok(level @ (Level::Avx2 | Level::Avx512)) = simd::chosen() {
        use super::x86;
        // SAFETY: each level has its own features and AVX2, and the rest is detected here.
        return unsafe {
            match level {
                Level::Avx512 if is_x86_feature_detected!("avx512vnni") => x86::with_avx512_vnni(kernel),
                Level::Avx512 => x86::with_avx512(kernel),
                _ if is_x86_feature_detected!("avxvnni") => x86::with_vnni(kernel),
                _ => x86::with_avx2(kernel),
            }
        };
    }
    kernel.run(Portable);
}
