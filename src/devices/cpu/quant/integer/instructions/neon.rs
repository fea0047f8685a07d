//! [`Instructions`] for NEON, with or without its dot products.
//!
//! Those multiply bytes, so each input is taken as a signed high byte and an unsigned low one, with a sum for each.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::{Instructions, Step, array, intrinsics};

#[derive(Clone, Copy)]
pub(in super::super) struct Neon<const DOT: bool>(());

impl Neon<false> {
    pub(in super::super) const BASELINE: Self = Self(());
}

impl Neon<true> {
    pub(in super::super) fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

/// Defines a function that adds to each sum the products of its lane's four bytes with those of one word of `inputs`.
/// The intrinsics for that are not stable.
macro_rules! dot_product {
    ($name:ident) => {
        #[inline]
        #[target_feature(enable = "dotprod")]
        fn $name<const WORD: usize>(mut sums: int32x4_t, weights: uint32x4_t, inputs: uint32x4_t) -> int32x4_t {
            // SAFETY: the function has the feature, and the instruction touches only these registers.
            unsafe {
                asm!(
                    concat!(stringify!($name), " {sums:v}.4s, {weights:v}.16b, {inputs:v}.4b[{word}]"),
                    sums = inout(vreg) sums,
                    weights = in(vreg) weights,
                    inputs = in(vreg) inputs,
                    word = const WORD,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            sums
        }
    };
}

dot_product!(sdot);
dot_product!(udot);

/// Converts four `f16`s.
#[inline(always)]
fn widen_halves(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: every AArch64 processor has the instruction, which touches only these registers.
    unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}

/// An index that picks a zero.
const ZERO: u8 = 255;
/// The indices that widen the first code of each lane, and then the second.
const FIRST_CODES: [u8; 16] = [0, ZERO, 4, ZERO, 8, ZERO, 12, ZERO, 1, ZERO, 5, ZERO, 9, ZERO, 13, ZERO];
/// The same for the third and the fourth.
const LAST_CODES: [u8; 16] = [2, ZERO, 6, ZERO, 10, ZERO, 14, ZERO, 3, ZERO, 7, ZERO, 11, ZERO, 15, ZERO];

impl<const DOT: bool> Instructions for Neon<DOT> {
    const LANES: usize = 4;
    /// With dot products, the high bytes of each four inputs come before their low ones.
    const INPUT_ORDER: [u8; 16] = if DOT {
        [1, 3, 5, 7, 0, 2, 4, 6, 9, 11, 13, 15, 8, 10, 12, 14]
    } else {
        [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]
    };

    type Words = uint32x4_t;
    type Floats = float32x4_t;
    /// With dot products, those of the high bytes and of the low ones. Without, of the even inputs and of the odd ones.
    type Sums = [int32x4_t; 2];

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        fn run<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }

        #[inline(never)]
        #[target_feature(enable = "dotprod")]
        fn run_with_dot<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }

        // SAFETY: `self` proves the feature.
        if DOT { unsafe { run_with_dot(kernel) } } else { run(kernel) }
    }

    intrinsics! {
        fn splat(word: u32) -> uint32x4_t = vdupq_n_u32(word);
        fn add_words(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t = vaddq_u32(a, b);
        fn and(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t = vandq_u32(a, b);
        fn or(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t = vorrq_u32(a, b);
        fn xor(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t = veorq_u32(a, b);
        fn shift_left(x: uint32x4_t, bits: usize) -> uint32x4_t = vshlq_u32(x, vdupq_n_s32(bits as i32));
        fn shift_right(x: uint32x4_t, bits: usize) -> uint32x4_t = vshlq_u32(x, vdupq_n_s32(-(bits as i32)));
        fn shuffle(bytes: uint32x4_t, indices: uint32x4_t) -> uint32x4_t = cast(vqtbl1q_u8(cast(bytes), cast(indices)));
        fn to_floats(x: uint32x4_t) -> float32x4_t = vcvtq_f32_s32(cast(x));
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t = vaddq_f32(a, b);
        fn subtract(a: float32x4_t, b: float32x4_t) -> float32x4_t = vsubq_f32(a, b);
        fn multiply(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmulq_f32(a, b);
        fn start(sum: u32) -> [int32x4_t; 2] = [vdupq_n_s32(0), vdupq_n_s32(sum as i32)];
        fn finish(sums: [int32x4_t; 2]) -> uint32x4_t =
            cast(vaddq_s32(if DOT { vshlq_n_s32::<8>(sums[0]) } else { sums[0] }, sums[1]));
        fn split(quad: uint32x4_t) -> [uint32x4_t; 2] = if DOT {
            [veorq_u32(quad, vdupq_n_u32(0x8080_8080)), quad]
        } else {
            [cast(vqtbl1q_u8(cast(quad), cast(FIRST_CODES))), cast(vqtbl1q_u8(cast(quad), cast(LAST_CODES)))]
        };
    }

    #[inline(always)]
    fn repeat(self, bytes: [u8; 16]) -> uint32x4_t {
        cast(bytes)
    }

    #[inline(always)]
    fn gather(self, word: impl Fn(usize) -> u32) -> uint32x4_t {
        cast(array!(|lane| word(lane); 4))
    }

    #[inline(always)]
    fn gather_halves(self, bits: impl Fn(usize) -> u16) -> float32x4_t {
        widen_halves(cast(array!(|lane| bits(lane); 4)))
    }

    #[inline(always)]
    fn transpose<'a>(self, bytes: impl Fn(usize) -> &'a [u8; 16]) -> [uint32x4_t; 4] {
        // SAFETY: every AArch64 processor has NEON, and each load reads 16 bytes.
        unsafe {
            let [a, b, c, d] = array!(|lane| vreinterpretq_u32_u8(vld1q_u8(bytes(lane).as_ptr())); 4);
            let low = [vzip1q_u32(a, c), vzip1q_u32(b, d)];
            let high = [vzip2q_u32(a, c), vzip2q_u32(b, d)];
            [
                vzip1q_u32(low[0], low[1]),
                vzip2q_u32(low[0], low[1]),
                vzip1q_u32(high[0], high[1]),
                vzip2q_u32(high[0], high[1]),
            ]
        }
    }

    #[inline(always)]
    fn accumulate(self, [a, b]: Self::Sums, part: usize, weights: uint32x4_t, inputs: &Step) -> Self::Sums {
        // SAFETY: `self` proves the features, and the load reads a whole step.
        unsafe {
            let words = vld1q_u32(inputs.as_ptr());
            let (codes, inputs): (int16x8_t, int16x8_t) = (cast(weights), cast(words));
            let low = vget_low_s16(codes);
            match (DOT, part) {
                (true, 0) => [sdot::<0>(a, weights, words), b],
                (true, 1) => [a, udot::<1>(b, weights, words)],
                (true, 2) => [sdot::<2>(a, weights, words), b],
                (true, _) => [a, udot::<3>(b, weights, words)],
                (false, 0) => [vmlal_laneq_s16::<0>(a, low, inputs), vmlal_high_laneq_s16::<1>(b, codes, inputs)],
                (false, 1) => [vmlal_laneq_s16::<2>(a, low, inputs), vmlal_high_laneq_s16::<3>(b, codes, inputs)],
                (false, 2) => [vmlal_laneq_s16::<4>(a, low, inputs), vmlal_high_laneq_s16::<5>(b, codes, inputs)],
                (false, _) => [vmlal_laneq_s16::<6>(a, low, inputs), vmlal_high_laneq_s16::<7>(b, codes, inputs)],
            }
        }
    }

    /// To be signed, the weight that meets the high byte is 128 less than it should be.
    #[inline(always)]
    fn shortfall(input: i16) -> i32 {
        if DOT { 128 * i32::from(input & !255) } else { 0 }
    }
}
