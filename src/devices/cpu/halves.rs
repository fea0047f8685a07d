//! Conversion between `f32` and the half types, a vector at a time. Narrowing rounds to nearest, ties to even, and a
//! NaN stays a NaN.

use half::{bf16, f16};

#[cfg(target_arch = "aarch64")]
pub(super) use self::neon::{narrow_f16, widen_f16};
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(super) use self::portable::{narrow_f16, widen_f16};
#[cfg(target_arch = "x86_64")]
pub(super) use self::x86::{narrow_f16, widen_f16};
use super::lanes;
use super::number::Stored;
use super::simd::vectorized;

/// The nearest value that a `bf16` can hold. It has no branch, so that loops over it vectorize.
#[inline(always)]
pub(super) fn round_to_bf16(value: f32) -> f32 {
    const QUIET: u32 = 1 << 22;
    let bits = value.to_bits();
    let rounded = if value.is_nan() { bits | QUIET } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
    f32::from_bits(rounded & 0xffff_0000)
}

#[inline(always)]
pub(super) fn to_bf16(value: f32) -> bf16 {
    bf16::from_bits((round_to_bf16(value).to_bits() >> 16) as u16)
}

/// Sets each element of `out` from the operands' elements at the same index, by way of `f32`.
pub(super) fn zip_bf16(out: &mut [bf16], operands: [&[bf16]; 2], combine: impl Fn(f32, f32) -> f32) {
    vectorized!(lanes::map(out, operands, |[a, b]| to_bf16(combine(Stored::to_f32(a), Stored::to_f32(b)))));
}

/// As [`zip_bf16`].
pub(super) fn zip_f16(out: &mut [f16], [a, b]: [&[f16]; 2], combine: impl Fn(f32, f32) -> f32) {
    const GROUP: usize = 64;
    #[cfg(target_arch = "x86_64")]
    let done = x86::zip_vectors(out, [a, b], &combine);
    #[cfg(not(target_arch = "x86_64"))]
    let done = 0;
    for ((out, a), b) in out[done..].chunks_mut(GROUP).zip(a[done..].chunks(GROUP)).zip(b[done..].chunks(GROUP)) {
        let left = &mut [0.0; GROUP][..out.len()];
        let right = &mut [0.0; GROUP][..out.len()];
        widen_f16(a, left);
        widen_f16(b, right);
        lanes::edit(left, [right], |a, [b]| combine(a, b));
        narrow_f16(left, out);
    }
}

/// Converts `N` elements at a time. The last group overlaps the one before it, unless it is the only one.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
fn in_groups<S: Copy, D: Copy, const N: usize>(source: &[S], out: &mut [D], convert: impl Fn([S; N]) -> [D; N]) {
    let source = &source[..out.len()];
    let (groups, rest) = source.as_chunks();
    for (out, &group) in out.as_chunks_mut().0.iter_mut().zip(groups) {
        *out = convert(group);
    }
    if rest.is_empty() {
        return;
    }
    match (out.last_chunk_mut(), source.last_chunk()) {
        (Some(out), Some(&group)) => *out = convert(group),
        _ => out.iter_mut().zip(source).for_each(|(out, &value)| *out = convert([value; N])[0]),
    }
}

#[cfg(not(target_arch = "aarch64"))]
mod portable {
    use half::f16;
    use half::slice::HalfFloatSliceExt;

    pub(crate) fn widen_f16(source: &[f16], out: &mut [f32]) {
        source[..out.len()].convert_to_f32_slice(out);
    }

    pub(crate) fn narrow_f16(source: &[f32], out: &mut [f16]) {
        out.convert_from_f32_slice(&source[..out.len()]);
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use bytemuck::cast;
    use half::f16;

    use super::{in_groups, portable};
    use crate::devices::cpu::simd::{self, Level};

    pub(crate) fn widen_f16(source: &[f16], out: &mut [f32]) {
        #[target_feature(enable = "avx2,f16c")]
        fn widen(source: &[f16], out: &mut [f32]) {
            in_groups::<_, _, 8>(source, out, |group| cast(_mm256_cvtph_ps(cast(group))));
        }
        match simd::level() {
            Level::Portable => portable::widen_f16(source, out),
            // SAFETY: both levels need AVX2 and F16C.
            Level::Avx2 | Level::Avx512 => unsafe { widen(source, out) },
        }
    }

    pub(crate) fn narrow_f16(source: &[f32], out: &mut [f16]) {
        #[target_feature(enable = "avx2,f16c")]
        fn narrow(source: &[f32], out: &mut [f16]) {
            in_groups::<_, _, 8>(source, out, |group| cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(group))));
        }
        match simd::level() {
            Level::Portable => portable::narrow_f16(source, out),
            // SAFETY: both levels need AVX2 and F16C.
            Level::Avx2 | Level::Avx512 => unsafe { narrow(source, out) },
        }
    }

    /// Does the part of [`zip_f16`](super::zip_f16) that fills whole vectors, if any, and returns its length.
    pub(super) fn zip_vectors(out: &mut [f16], operands: [&[f16]; 2], combine: impl Fn(f32, f32) -> f32) -> usize {
        #[target_feature(enable = "avx2,f16c")]
        fn zip(out: &mut [[f16; 8]], [a, b]: [&[f16]; 2], combine: impl Fn(f32, f32) -> f32) -> usize {
            for ((out, &a), &b) in out.iter_mut().zip(a.as_chunks::<8>().0).zip(b.as_chunks::<8>().0) {
                let a: [f32; 8] = cast(_mm256_cvtph_ps(cast(a)));
                let b: [f32; 8] = cast(_mm256_cvtph_ps(cast(b)));
                let mut results = [0.0f32; 8];
                for lane in 0..8 {
                    results[lane] = combine(a[lane], b[lane]);
                }
                *out = cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(results)));
            }
            8 * out.len()
        }
        match simd::level() {
            Level::Portable => 0,
            // SAFETY: both levels need AVX2 and F16C.
            Level::Avx2 | Level::Avx512 => unsafe { zip(out.as_chunks_mut().0, operands, combine) },
        }
    }
}

/// Every AArch64 processor has these conversions, even one without arithmetic on halves.
#[cfg(target_arch = "aarch64")]
mod neon {
    use std::arch::aarch64::{float32x4_t, vld1q_f32, vst1q_f32};
    use std::arch::asm;

    use bytemuck::cast;
    use half::f16;

    use super::in_groups;

    pub(crate) fn widen_f16(source: &[f16], out: &mut [f32]) {
        in_groups::<_, _, 4>(source, out, |group| {
            let halves: f64 = cast(group);
            let floats: float32x4_t;
            let mut widened = [0.0; 4];
            // SAFETY: the instruction touches only these registers, and the array has room for a vector.
            unsafe {
                asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack));
                vst1q_f32(widened.as_mut_ptr(), floats);
            }
            widened
        });
    }

    pub(crate) fn narrow_f16(source: &[f32], out: &mut [f16]) {
        in_groups::<_, _, 4>(source, out, |group| {
            let halves: f64;
            // SAFETY: the group fills a vector, and the instruction touches only these registers.
            unsafe {
                let floats = vld1q_f32(group.as_ptr());
                asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) floats, options(pure, nomem, nostack));
            }
            cast(halves)
        });
    }
}
