//! [`Instructions`] for AVX2 and AVX-512.

use std::arch::x86_64::*;

use bytemuck::{Pod, cast};

use super::integers::{Floats, Instructions, Kernel, Shorts, Sums};
use crate::quant::codebook::Codebook;

/// Made only by the functions below, which have the features that it uses.
#[derive(Clone, Copy)]
struct Avx2<const VNNI: bool>;

/// Likewise.
#[derive(Clone, Copy)]
struct Avx512<const VNNI: bool>;

#[target_feature(enable = "avx2")]
pub(super) fn with_avx2(kernel: impl Kernel) {
    kernel.run(Avx2::<false>);
}

#[target_feature(enable = "avx2,avxvnni")]
pub(super) fn with_vnni(kernel: impl Kernel) {
    kernel.run(Avx2::<true>);
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl")]
pub(super) fn with_avx512(kernel: impl Kernel) {
    kernel.run(Avx512::<false>);
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
pub(super) fn with_avx512_vnni(kernel: impl Kernel) {
    kernel.run(Avx512::<true>);
}

#[inline(always)]
fn load(bytes: &[u8; 16]) -> __m128i {
    // SAFETY: every x86-64 processor has the instruction, which reads 16 bytes at any alignment.
    unsafe { _mm_loadu_si128(bytes.as_ptr().cast()) }
}

/// Computes each half of a vector from the same half of the named ones. For the methods of [`Avx2`] alone.
macro_rules! by_halves {
    ($($name:ident: $half:ty),* => $value:expr) => {{
        $(let $name: [$half; 2] = cast($name);)*
        // SAFETY: `self` proves the features.
        unsafe { cast([{ $(let $name = $name[0];)* $value }, { $(let $name = $name[1];)* $value }]) }
    }};
}

impl<const VNNI: bool> Instructions for Avx2<VNNI> {
    #[inline(always)]
    fn multiply(self, sums: Sums, a: Shorts, b: Shorts) -> Sums {
        by_halves!(sums: __m256i, a: __m256i, b: __m256i => {
            if VNNI { _mm256_dpwssd_avx_epi32(sums, a, b) } else { _mm256_add_epi32(sums, _mm256_madd_epi16(a, b)) }
        })
    }

    #[inline(always)]
    fn settle(self, totals: Floats, sums: Sums, scales: Floats, scale: f32) -> Floats {
        by_halves!(totals: __m256, sums: __m256i, scales: __m256 => {
            let scales = _mm256_mul_ps(scales, _mm256_set1_ps(scale));
            _mm256_add_ps(totals, _mm256_mul_ps(_mm256_cvtepi32_ps(sums), scales))
        })
    }

    #[inline(always)]
    fn repeat(self, pair: [i16; 2]) -> Shorts {
        by_halves!(=> _mm256_set1_epi32(cast(pair)))
    }

    #[inline(always)]
    fn widen(self, [low, high]: [&[u8; 16]; 2]) -> Shorts {
        let bytes = [load(low), load(high)];
        by_halves!(bytes: __m128i => _mm256_cvtepi8_epi16(bytes))
    }

    #[inline(always)]
    fn field(self, x: Shorts, shift: usize, mask: i16, up: usize) -> Shorts {
        by_halves!(x: __m256i => {
            let low = _mm256_and_si256(_mm256_srl_epi16(x, _mm_cvtsi32_si128(shift as i32)), _mm256_set1_epi16(mask));
            _mm256_sll_epi16(low, _mm_cvtsi32_si128(up as i32))
        })
    }

    #[inline(always)]
    fn add(self, a: Shorts, b: Shorts) -> Shorts {
        by_halves!(a: __m256i, b: __m256i => _mm256_add_epi16(a, b))
    }

    /// The shuffle works on bytes. Each code is looked up in its element's high byte, and shifted down with its sign.
    #[inline(always)]
    fn look_up(self, codes: Shorts, codebook: &Codebook) -> Shorts {
        by_halves!(codes: __m256i => {
            let codebook = _mm256_broadcastsi128_si256(cast(*codebook));
            _mm256_srai_epi16::<8>(_mm256_shuffle_epi8(codebook, _mm256_slli_epi16::<8>(codes)))
        })
    }

    #[inline(always)]
    fn add_unless(self, x: Shorts, bits: [u16; 2], value: i16) -> Shorts {
        const EACH_BIT: [u16; 16] = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768];
        by_halves!(x: __m256i, bits: i16 => {
            let own = _mm256_and_si256(_mm256_set1_epi16(bits), cast(EACH_BIT));
            let clear = _mm256_cmpeq_epi16(own, _mm256_setzero_si256());
            _mm256_add_epi16(x, _mm256_and_si256(clear, _mm256_set1_epi16(value)))
        })
    }
}

impl<const VNNI: bool> Instructions for Avx512<VNNI> {
    const WIDE: bool = true;

    #[inline(always)]
    fn multiply(self, sums: Sums, a: Shorts, b: Shorts) -> Sums {
        let (sums, a, b) = (cast(sums), cast(a), cast(b));
        // SAFETY: `self` proves the features.
        cast(unsafe {
            if VNNI { _mm512_dpwssd_epi32(sums, a, b) } else { _mm512_add_epi32(sums, _mm512_madd_epi16(a, b)) }
        })
    }

    #[inline(always)]
    fn settle(self, totals: Floats, sums: Sums, scales: Floats, scale: f32) -> Floats {
        // SAFETY: `self` proves the features.
        cast(unsafe {
            let scales = _mm512_mul_ps(cast(scales), _mm512_set1_ps(scale));
            _mm512_add_ps(cast(totals), _mm512_mul_ps(_mm512_cvtepi32_ps(cast(sums)), scales))
        })
    }

    #[inline(always)]
    fn join<Half: Pod, Whole: Pod>(self, [low, high]: [Half; 2]) -> Whole {
        // SAFETY: `self` proves the features.
        cast(unsafe { _mm512_inserti64x4::<1>(_mm512_castsi256_si512(cast(low)), cast(high)) })
    }

    #[inline(always)]
    fn repeat(self, pair: [i16; 2]) -> Shorts {
        // SAFETY: `self` proves the features.
        cast(unsafe { _mm512_set1_epi32(cast(pair)) })
    }

    #[inline(always)]
    fn widen(self, [low, high]: [&[u8; 16]; 2]) -> Shorts {
        // SAFETY: `self` proves the features.
        cast(unsafe { _mm512_cvtepi8_epi16(_mm256_set_m128i(load(high), load(low))) })
    }

    #[inline(always)]
    fn field(self, x: Shorts, shift: usize, mask: i16, up: usize) -> Shorts {
        // SAFETY: `self` proves the features.
        cast(unsafe {
            let shifted = _mm512_srl_epi16(cast(x), _mm_cvtsi32_si128(shift as i32));
            _mm512_sll_epi16(_mm512_and_si512(shifted, _mm512_set1_epi16(mask)), _mm_cvtsi32_si128(up as i32))
        })
    }

    #[inline(always)]
    fn add(self, a: Shorts, b: Shorts) -> Shorts {
        // SAFETY: `self` proves the features.
        cast(unsafe { _mm512_add_epi16(cast(a), cast(b)) })
    }

    /// Works as [`Avx2`]'s does.
    #[inline(always)]
    fn look_up(self, codes: Shorts, codebook: &Codebook) -> Shorts {
        // SAFETY: `self` proves the features.
        cast(unsafe {
            let codebook = _mm512_broadcast_i32x4(cast(*codebook));
            _mm512_srai_epi16::<8>(_mm512_shuffle_epi8(codebook, _mm512_slli_epi16::<8>(cast(codes))))
        })
    }

    #[inline(always)]
    fn add_unless(self, x: Shorts, bits: [u16; 2], value: i16) -> Shorts {
        // SAFETY: `self` proves the features.
        cast(unsafe { _mm512_mask_add_epi16(cast(x), !cast::<_, u32>(bits), cast(x), _mm512_set1_epi16(value)) })
    }
}
