//! [`Instructions`] in plain Rust, which the others are tested against.

use bytemuck::cast;

use super::{Instructions, Step, array};
use crate::quant::Halves;

#[derive(Clone, Copy)]
pub(in super::super) struct Portable;

type Words = [u32; 4];
type Floats = [f32; 4];

/// The first and third inputs of each four, and then the second and fourth.
pub(super) const EVEN_THEN_ODD: [u8; 16] = [0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15];

/// Adds to each sum the products of two 16-bit integers of `a` with two of `b`.
#[inline(always)]
pub(super) fn add_pairs(sums: Words, a: Words, b: Words) -> Words {
    let (a, b): ([i16; 8], [i16; 8]) = (cast(a), cast(b));
    let products = array!(|i| i32::from(a[i]) * i32::from(b[i]); 8);
    array!(|i| sums[i].wrapping_add_signed(products[2 * i].wrapping_add(products[2 * i + 1])); 4)
}

macro_rules! lane_by_lane {
    ($($name:ident: $type:ty = $operator:tt),*) => {$(
        #[inline(always)]
        fn $name(self, a: $type, b: $type) -> $type {
            array!(|i| a[i] $operator b[i]; 4)
        }
    )*};
}

impl Instructions for Portable {
    const LANES: usize = 4;
    const INPUT_ORDER: [u8; 16] = EVEN_THEN_ODD;

    type Words = Words;
    type Floats = Floats;
    type Sums = Words;

    #[inline(never)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn repeat(self, bytes: [u8; 16]) -> Words {
        cast(bytes)
    }

    #[inline(always)]
    fn gather(self, word: impl Fn(usize) -> u32) -> Words {
        array!(|lane| word(lane); 4)
    }

    #[inline(always)]
    fn gather_halves(self, bits: impl Fn(usize) -> u16) -> Floats {
        let halves = Halves::table();
        array!(|lane| halves.read(&bits(lane).to_le_bytes(), 0); 4)
    }

    #[inline(always)]
    fn transpose<'a>(self, bytes: impl Fn(usize) -> &'a [u8; 16]) -> [Words; 4] {
        let lanes: [Words; 4] = array!(|lane| cast(*bytes(lane)); 4);
        array!(|word| array!(|lane| lanes[lane][word]; 4); 4)
    }

    lane_by_lane!(and: Words = &, or: Words = |, xor: Words = ^);
    lane_by_lane!(add: Floats = +, subtract: Floats = -, multiply: Floats = *);

    #[inline(always)]
    fn add_words(self, a: Words, b: Words) -> Words {
        array!(|i| a[i].wrapping_add(b[i]); 4)
    }

    #[inline(always)]
    fn shift_left(self, x: Words, bits: usize) -> Words {
        array!(|i| x[i] << bits; 4)
    }

    #[inline(always)]
    fn shift_right(self, x: Words, bits: usize) -> Words {
        array!(|i| x[i] >> bits; 4)
    }

    fn shuffle(self, bytes: Words, indices: Words) -> Words {
        let (bytes, indices): ([u8; 16], [u8; 16]) = (cast(bytes), cast(indices));
        cast(array!(|i| bytes[usize::from(indices[i] & 15)]; 16))
    }

    #[inline(always)]
    fn to_floats(self, x: Words) -> Floats {
        array!(|i| x[i] as i32 as f32; 4)
    }

    #[inline(always)]
    fn split(self, quad: Words) -> [Words; 2] {
        [array!(|i| quad[i] & 0x00ff_00ff; 4), array!(|i| quad[i] >> 8 & 0x00ff_00ff; 4)]
    }

    #[inline(always)]
    fn start(self, sum: u32) -> Words {
        [sum; 4]
    }

    #[inline(always)]
    fn accumulate(self, sums: Words, part: usize, weights: Words, inputs: &Step) -> Words {
        add_pairs(sums, weights, [inputs[part]; 4])
    }

    #[inline(always)]
    fn finish(self, sums: Words) -> Words {
        sums
    }
}
