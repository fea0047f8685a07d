//! The few vector instructions that integer products need, on each kind of processor. All give the same bits.

#[cfg(all(test, target_arch = "x86_64"))]
pub(super) mod model;
#[cfg(target_arch = "aarch64")]
pub(super) mod neon;
#[cfg(any(test, not(target_arch = "aarch64")))]
pub(super) mod portable;
#[cfg(target_arch = "x86_64")]
pub(super) mod x86;

use bytemuck::{Pod, cast};

/// Eight 16-bit inputs, with their bytes in the [order](Instructions::INPUT_ORDER) that the instructions want.
pub(super) type Step = [u32; 4];

/// Multiplying by a step takes this many vectors of weights.
pub(super) const PARTS: usize = 4;

/// A vector is one register, with a lane of 32 bits for each of several rows of weights. A *quad* is a vector that has
/// four unsigned codes in each lane, a byte each. Two quads meet one [`Step`].
///
/// A value of such a type is proof that the processor has its instructions.
pub(super) trait Instructions: Copy + Sync {
    const LANES: usize;
    /// For each byte of a step, which byte of the eight inputs it is.
    const INPUT_ORDER: [u8; 16];
    /// How many sums must be under way, up to [`PARTS`], for none to wait for its last addition.
    const CHAINS: usize = 1;

    type Words: Pod;
    type Floats: Pod;
    /// A sum of products that is under way.
    type Sums: Copy;

    /// Runs `kernel` in a function of its own that has these instructions. Use it through [`enabled!`].
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// These bytes, in each 16 of the vector's.
    fn repeat(self, bytes: [u8; 16]) -> Self::Words;
    /// A word for each lane, by the lane's number.
    fn gather(self, word: impl Fn(usize) -> u32) -> Self::Words;
    /// An `f16` for each lane, by the lane's number.
    fn gather_halves(self, bits: impl Fn(usize) -> u16) -> Self::Floats;
    /// Four words for each lane, by the lane's number.
    fn transpose<'a>(self, bytes: impl Fn(usize) -> &'a [u8; 16]) -> [Self::Words; 4];

    fn add_words(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn xor(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_left(self, x: Self::Words, bits: usize) -> Self::Words;
    fn shift_right(self, x: Self::Words, bits: usize) -> Self::Words;
    /// Picks among each 16 bytes by the indices in the same 16 places, which must be from 0 to 15.
    fn shuffle(self, bytes: Self::Words, indices: Self::Words) -> Self::Words;

    /// Takes the words as signed.
    fn to_floats(self, x: Self::Words) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn subtract(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn multiply(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;

    /// Two of a step's [`PARTS`].
    fn split(self, quad: Self::Words) -> [Self::Words; 2];
    fn start(self, sum: u32) -> Self::Sums;
    /// Adds the products of one of a step's [`PARTS`].
    fn accumulate(self, sums: Self::Sums, part: usize, weights: Self::Words, inputs: &Step) -> Self::Sums;
    fn finish(self, sums: Self::Sums) -> Self::Words;

    /// What the products with this input fall short by, whatever the weight. Sums start with it.
    #[inline(always)]
    fn shortfall(_input: i16) -> i32 {
        0
    }

    #[inline(always)]
    fn splat(self, word: u32) -> Self::Words {
        self.repeat(cast([word; 4]))
    }

    #[inline(always)]
    fn splat_float(self, value: f32) -> Self::Floats {
        cast(self.splat(value.to_bits()))
    }

    /// So many `bits` of each byte from the bit `first` on, moved to start at the bit `to`.
    #[inline(always)]
    fn field(self, x: Self::Words, first: usize, bits: usize, to: usize) -> Self::Words {
        let mask = self.splat(0x0101_0101 * ((1 << bits) - 1));
        self.shift_left(self.and(self.shift_right(x, first), mask), to)
    }
}

/// Runs a block with a set of instructions. Whatever it calls must be inlined, closures too.
macro_rules! enabled {
    ($cpu:expr, $body:expr) => {
        $cpu.enable(
            #[inline(always)]
            move || $body,
        )
    };
}

pub(super) use enabled;

/// An array of the values of an expression. Unlike the closure of `from_fn`, it is sure to be inlined.
macro_rules! array {
    (|$index:ident| $value:expr; $len:expr) => {{
        let mut array = [bytemuck::Zeroable::zeroed(); $len];
        for ($index, element) in array.iter_mut().enumerate() {
            *element = $value;
        }
        array
    }};
}

pub(super) use array;

/// Defines methods of [`Instructions`] that are each one expression of intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $value:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves the features.
            unsafe { $value }
        }
    )*};
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
