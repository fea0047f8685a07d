//! [`Instructions`] for AVX2 and AVX-512. VNNI changes one instruction of each.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::portable::EVEN_THEN_ODD;
use super::{Instructions, Step, array, intrinsics};

/// A way to multiply 16-bit integers and add each two products to a sum, in vectors of type `V`.
///
/// A value of such a type is proof that the processor has that way, and all else that is used here on such vectors.
pub(in super::super) trait Pairs<V>: Copy + Sync {
    /// See [`Instructions::CHAINS`].
    const CHAINS: usize;

    fn detect() -> Option<Self>;
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R;
    fn add_pairs(self, sums: V, a: V, b: V) -> V;
}

/// Defines a type of [`Pairs`], from the features that it needs and its assembly.
///
/// Given intrinsics, the compiler splits VNNI's instruction in two, and puts off additions until registers run out.
macro_rules! pairs {
    ($name:ident: $vector:ty, $register:ident, [$($feature:tt),*], $chains:literal, $assembly:literal) => {
        #[derive(Clone, Copy)]
        pub(in super::super) struct $name(());

        impl Pairs<$vector> for $name {
            const CHAINS: usize = $chains;

            fn detect() -> Option<Self> {
                ($(std::arch::is_x86_feature_detected!($feature))&&*).then_some(Self(()))
            }

            #[inline(always)]
            fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
                #[inline(never)]
                $(#[target_feature(enable = $feature)])*
                fn run<R>(kernel: impl FnOnce() -> R) -> R {
                    kernel()
                }
                // SAFETY: `self` proves the features.
                unsafe { run(kernel) }
            }

            #[inline(always)]
            fn add_pairs(self, sums: $vector, a: $vector, b: $vector) -> $vector {
                #[inline]
                $(#[target_feature(enable = $feature)])*
                fn run(mut sums: $vector, a: $vector, b: $vector) -> $vector {
                    let _spare: $vector;
                    // SAFETY: the function has the features, and the instructions touch only these registers.
                    unsafe {
                        std::arch::asm!(
                            concat!($assembly, " /* {spare} */"),
                            sums = inout($register) sums,
                            a = in($register) a,
                            b = in($register) b,
                            spare = out($register) _spare,
                            options(pure, nomem, nostack, preserves_flags),
                        );
                    }
                    sums
                }
                // SAFETY: `self` proves the features.
                unsafe { run(sums, a, b) }
            }
        }
    };
}

#[cfg(test)]
pub(super) use pairs;

pairs!(Avx2: __m256i, ymm_reg, ["avx2", "f16c"], 1, "vpmaddwd {spare}, {a}, {b}\nvpaddd {sums}, {sums}, {spare}");
pairs!(AvxVnni: __m256i, ymm_reg, ["avx2", "f16c", "avxvnni"], 4, "{{vex}} vpdpwssd {sums}, {a}, {b}");
pairs!(Avx512: __m512i, zmm_reg, ["avx512bw", "avx512vl"], 1, "vpmaddwd {spare}, {a}, {b}\nvpaddd {sums}, {sums}, {spare}");
pairs!(Avx512Vnni: __m512i, zmm_reg, ["avx512bw", "avx512vl", "avx512vnni"], 4, "vpdpwssd {sums}, {a}, {b}");

#[inline(always)]
fn load(bytes: &[u8; 16]) -> __m128i {
    // SAFETY: every x86-64 processor has the instruction, which reads 16 bytes at any alignment.
    unsafe { _mm_loadu_si128(bytes.as_ptr().cast()) }
}

/// The methods that are the same at either width.
macro_rules! at_any_width {
    () => {
        const INPUT_ORDER: [u8; 16] = EVEN_THEN_ODD;
        const CHAINS: usize = P::CHAINS;

        type Sums = Self::Words;

        #[inline(always)]
        fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
            self.0.enable(kernel)
        }

        #[inline(always)]
        fn start(self, sum: u32) -> Self::Words {
            self.splat(sum)
        }

        #[inline(always)]
        fn accumulate(self, sums: Self::Words, part: usize, weights: Self::Words, inputs: &Step) -> Self::Words {
            self.0.add_pairs(sums, weights, self.splat(inputs[part]))
        }

        #[inline(always)]
        fn finish(self, sums: Self::Words) -> Self::Words {
            sums
        }
    };
}

/// Vectors of 256 bits.
#[derive(Clone, Copy)]
pub(in super::super) struct Ymm<P>(pub P);

impl<P: Pairs<__m256i>> Instructions for Ymm<P> {
    const LANES: usize = 8;

    type Words = __m256i;
    type Floats = __m256;

    at_any_width!();

    intrinsics! {
        fn splat(word: u32) -> __m256i = _mm256_set1_epi32(word as i32);
        fn repeat(bytes: [u8; 16]) -> __m256i = _mm256_broadcastsi128_si256(cast(bytes));
        fn gather_halves(bits: impl Fn(usize) -> u16) -> __m256 = _mm256_cvtph_ps(cast(array!(|lane| bits(lane); 8)));
        fn add_words(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
        fn and(a: __m256i, b: __m256i) -> __m256i = _mm256_and_si256(a, b);
        fn or(a: __m256i, b: __m256i) -> __m256i = _mm256_or_si256(a, b);
        fn xor(a: __m256i, b: __m256i) -> __m256i = _mm256_xor_si256(a, b);
        fn shift_left(x: __m256i, bits: usize) -> __m256i = _mm256_sll_epi32(x, _mm_cvtsi32_si128(bits as i32));
        fn shift_right(x: __m256i, bits: usize) -> __m256i = _mm256_srl_epi32(x, _mm_cvtsi32_si128(bits as i32));
        fn shuffle(bytes: __m256i, indices: __m256i) -> __m256i = _mm256_shuffle_epi8(bytes, indices);
        fn to_floats(x: __m256i) -> __m256 = _mm256_cvtepi32_ps(x);
        fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn subtract(a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
        fn multiply(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn split(quad: __m256i) -> [__m256i; 2] =
            [_mm256_and_si256(quad, _mm256_set1_epi16(255)), _mm256_srli_epi16::<8>(quad)];
    }

    #[inline(always)]
    fn gather(self, word: impl Fn(usize) -> u32) -> __m256i {
        cast(array!(|lane| word(lane); 8))
    }

    #[inline(always)]
    fn transpose<'a>(self, bytes: impl Fn(usize) -> &'a [u8; 16]) -> [__m256i; 4] {
        // SAFETY: `self` proves the features.
        unsafe {
            let [a, b, c, d] = array!(|lane| _mm256_set_m128i(load(bytes(lane + 4)), load(bytes(lane))); 4);
            let low = [_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)];
            let high = [_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)];
            [
                _mm256_unpacklo_epi64(low[0], low[1]),
                _mm256_unpackhi_epi64(low[0], low[1]),
                _mm256_unpacklo_epi64(high[0], high[1]),
                _mm256_unpackhi_epi64(high[0], high[1]),
            ]
        }
    }
}

/// Vectors of 512 bits.
#[derive(Clone, Copy)]
pub(in super::super) struct Zmm<P>(pub P);

impl<P: Pairs<__m512i>> Instructions for Zmm<P> {
    const LANES: usize = 16;

    type Words = __m512i;
    type Floats = __m512;

    at_any_width!();

    intrinsics! {
        fn splat(word: u32) -> __m512i = _mm512_set1_epi32(word as i32);
        fn repeat(bytes: [u8; 16]) -> __m512i = _mm512_broadcast_i32x4(cast(bytes));
        fn gather_halves(bits: impl Fn(usize) -> u16) -> __m512 = _mm512_cvtph_ps(cast(array!(|lane| bits(lane); 16)));
        fn add_words(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        fn and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        fn or(a: __m512i, b: __m512i) -> __m512i = _mm512_or_si512(a, b);
        fn xor(a: __m512i, b: __m512i) -> __m512i = _mm512_xor_si512(a, b);
        fn shift_left(x: __m512i, bits: usize) -> __m512i = _mm512_sll_epi32(x, _mm_cvtsi32_si128(bits as i32));
        fn shift_right(x: __m512i, bits: usize) -> __m512i = _mm512_srl_epi32(x, _mm_cvtsi32_si128(bits as i32));
        fn shuffle(bytes: __m512i, indices: __m512i) -> __m512i = _mm512_shuffle_epi8(bytes, indices);
        fn to_floats(x: __m512i) -> __m512 = _mm512_cvtepi32_ps(x);
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn subtract(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        fn multiply(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn split(quad: __m512i) -> [__m512i; 2] =
            [_mm512_and_si512(quad, _mm512_set1_epi16(255)), _mm512_srli_epi16::<8>(quad)];
    }

    #[inline(always)]
    fn gather(self, word: impl Fn(usize) -> u32) -> __m512i {
        cast(array!(|lane| word(lane); 16))
    }

    #[inline(always)]
    fn transpose<'a>(self, bytes: impl Fn(usize) -> &'a [u8; 16]) -> [__m512i; 4] {
        // SAFETY: `self` proves the features.
        unsafe {
            let [a, b, c, d] = array!(|lane| {
                let low = _mm256_set_m128i(load(bytes(lane + 4)), load(bytes(lane)));
                let high = _mm256_set_m128i(load(bytes(lane + 12)), load(bytes(lane + 8)));
                _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high)
            }; 4);
            let low = [_mm512_unpacklo_epi32(a, b), _mm512_unpacklo_epi32(c, d)];
            let high = [_mm512_unpackhi_epi32(a, b), _mm512_unpackhi_epi32(c, d)];
            [
                _mm512_unpacklo_epi64(low[0], low[1]),
                _mm512_unpackhi_epi64(low[0], low[1]),
                _mm512_unpacklo_epi64(high[0], high[1]),
                _mm512_unpackhi_epi64(high[0], high[1]),
            ]
        }
    }
}
