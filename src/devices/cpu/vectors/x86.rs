//! AVX2, and AVX-512 with its `bf16` products where they are quick.

use std::arch::x86_64::*;
use std::arch::{asm, is_x86_feature_detected};
use std::sync::LazyLock;

use bytemuck::cast;
use half::{bf16, f16};

use super::super::simd::{self, Level};
use super::Vectors;

#[derive(Clone, Copy)]
pub(in super::super) struct Avx2(());

impl Avx2 {
    #[inline]
    pub(in super::super) fn detect() -> Option<Self> {
        (simd::best() != Level::Portable).then_some(Self(()))
    }

    /// Sets the first `len` lanes, of up to eight.
    #[inline(always)]
    fn mask(self, len: usize) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_cmpgt_epi32(_mm256_set1_epi32(len.min(8) as i32), cast([0, 1, 2, 3, 4, 5, 6, 7])) }
    }
}

impl Vectors for Avx2 {
    type Vector = __m256;

    const REGISTERS: usize = 16;
    const CACHED: usize = 1 << 16;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn run<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` proves the features.
        unsafe { run(kernel) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_set1_ps(value) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m256, b: __m256, c: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn totals(self, [a, b, c, d]: [__m256; 4]) -> [f32; 4] {
        // SAFETY: `self` proves the features.
        unsafe {
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let halves = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
            cast(_mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves)))
        }
    }

    #[inline(always)]
    fn transpose(self, values: impl Fn(usize) -> [f32; 4]) -> [__m256; 4] {
        // SAFETY: `self` proves the features.
        unsafe {
            let mut rows = [self.splat(0.0); 4];
            for (lane, row) in rows.iter_mut().enumerate() {
                *row = _mm256_set_m128(cast(values(lane + 4)), cast(values(lane)));
            }
            let [a, b, c, d] = rows;
            let low = [_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)];
            let high = [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)];
            [
                _mm256_shuffle_ps::<0x44>(low[0], low[1]),
                _mm256_shuffle_ps::<0xee>(low[0], low[1]),
                _mm256_shuffle_ps::<0x44>(high[0], high[1]),
                _mm256_shuffle_ps::<0xee>(high[0], high[1]),
            ]
        }
    }

    #[inline(always)]
    unsafe fn widen_f16(self, values: *const f16) -> __m256 {
        // SAFETY: `self` proves the features, and the caller promises the values.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(values.cast())) }
    }

    #[inline(always)]
    unsafe fn widen_bf16(self, values: *const bf16) -> __m256 {
        // SAFETY: `self` proves the features, and the caller promises the values.
        unsafe { _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(values.cast())))) }
    }

    #[inline(always)]
    fn load_part(self, values: &[f32]) -> __m256 {
        // SAFETY: `self` proves the features, and the mask covers no more than `values`.
        unsafe { _mm256_maskload_ps(values.as_ptr(), self.mask(values.len())) }
    }

    #[inline(always)]
    fn store_part(self, out: &mut [f32], vector: __m256) {
        // SAFETY: `self` proves the features, and the mask covers no more than `out`.
        unsafe { _mm256_maskstore_ps(out.as_mut_ptr(), self.mask(out.len()), vector) }
    }
}

#[derive(Clone, Copy)]
pub(in super::super) struct Avx512 {
    uses_pairs: bool,
}

impl Avx512 {
    /// On Intel's processors, a product of pairs takes longer than the two `f32` instructions that it replaces.
    #[inline]
    pub(in super::super) fn detect() -> Option<Self> {
        static IS_INTEL: LazyLock<bool> = LazyLock::new(|| __cpuid(0).ebx.to_le_bytes() == *b"Genu");
        (simd::best() == Level::Avx512).then(|| Self { uses_pairs: Self::has_pairs() && !*IS_INTEL })
    }

    fn has_pairs() -> bool {
        is_x86_feature_detected!("avx512bf16")
    }

    /// The set with its products of pairs, however slow they are.
    #[cfg(test)]
    pub(in super::super) fn detect_with_pairs() -> Option<Self> {
        Self::detect().filter(|_| Self::has_pairs()).map(|_| Self { uses_pairs: true })
    }

    /// Sets the first `len` lanes, of up to sixteen.
    #[inline(always)]
    fn mask(self, len: usize) -> __mmask16 {
        ((1u32 << len.min(16)) - 1) as __mmask16
    }
}

impl Vectors for Avx512 {
    type Vector = __m512;

    const REGISTERS: usize = 32;
    const CACHED: usize = 1 << 17;
    const MAY_HAVE_PAIRS: bool = true;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        #[inline(never)]
        fn run<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` proves the features.
        unsafe { run(kernel) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn totals(self, vectors: [__m512; 4]) -> [f32; 4] {
        let narrow = Avx2(());
        let mut halves = [narrow.splat(0.0); 4];
        for (half, vector) in halves.iter_mut().zip(vectors) {
            // SAFETY: `self` proves the features.
            *half = unsafe { _mm256_add_ps(_mm512_castps512_ps256(vector), _mm512_extractf32x8_ps::<1>(vector)) };
        }
        narrow.totals(halves)
    }

    #[inline(always)]
    fn transpose(self, values: impl Fn(usize) -> [f32; 4]) -> [__m512; 4] {
        // SAFETY: `self` proves the features.
        unsafe {
            let mut rows = [self.splat(0.0); 4];
            for (lane, row) in rows.iter_mut().enumerate() {
                let low = _mm256_set_m128(cast(values(lane + 4)), cast(values(lane)));
                let high = _mm256_set_m128(cast(values(lane + 12)), cast(values(lane + 8)));
                *row = _mm512_insertf32x8::<1>(_mm512_castps256_ps512(low), high);
            }
            let [a, b, c, d] = rows;
            let low = [_mm512_unpacklo_ps(a, b), _mm512_unpacklo_ps(c, d)];
            let high = [_mm512_unpackhi_ps(a, b), _mm512_unpackhi_ps(c, d)];
            [
                _mm512_shuffle_ps::<0x44>(low[0], low[1]),
                _mm512_shuffle_ps::<0xee>(low[0], low[1]),
                _mm512_shuffle_ps::<0x44>(high[0], high[1]),
                _mm512_shuffle_ps::<0xee>(high[0], high[1]),
            ]
        }
    }

    #[inline(always)]
    unsafe fn widen_f16(self, values: *const f16) -> __m512 {
        // SAFETY: `self` proves the features, and the caller promises the values.
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(values.cast())) }
    }

    #[inline(always)]
    unsafe fn widen_bf16(self, values: *const bf16) -> __m512 {
        // SAFETY: `self` proves the features, and the caller promises the values.
        unsafe {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(values.cast()))))
        }
    }

    #[inline(always)]
    fn load_part(self, values: &[f32]) -> __m512 {
        // SAFETY: `self` proves the features, and the mask covers no more than `values`.
        unsafe { _mm512_maskz_loadu_ps(self.mask(values.len()), values.as_ptr()) }
    }

    #[inline(always)]
    fn store_part(self, out: &mut [f32], vector: __m512) {
        // SAFETY: `self` proves the features, and the mask covers no more than `out`.
        unsafe { _mm512_mask_storeu_ps(out.as_mut_ptr(), self.mask(out.len()), vector) }
    }

    fn uses_pairs(self) -> bool {
        self.uses_pairs
    }

    /// The intrinsic could be inlined only into kernels that are compiled apart for its feature.
    #[target_feature(enable = "avx512f")]
    #[inline]
    unsafe fn add_pair_products(self, a: __m512, b: __m512, mut sums: __m512) -> __m512 {
        // SAFETY: the caller promises that the processor has the instruction, which touches only these registers.
        unsafe {
            asm!(
                "vdpbf16ps {sums}, {a}, {b}",
                sums = inout(zmm_reg) sums,
                a = in(zmm_reg) a,
                b = in(zmm_reg) b,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sums
    }
}
