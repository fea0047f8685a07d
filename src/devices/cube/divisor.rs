//! Division by a size that is given at launch, as a product and a shift.
//!
//! GPUs have no instruction for integer division, and finding an element by its index takes one for each dimension.
//! The method is Granlund and Montgomery's, for dividends below 2³¹.

use std::array::from_fn;

use super::kernel::{Kernel, argument};
use super::lang::{U32, Value};
use super::math;

/// A size that a kernel divides by.
#[derive(Clone, Copy)]
pub(super) struct Divisor {
    /// The argument that holds the size. The multiplier and the shift follow.
    pub first: usize,
    pub has_long_products: bool,
}

impl Divisor {
    /// How many arguments it takes.
    pub(super) const WORDS: usize = 3;

    /// Its arguments. Nothing is divided by a size of 0, which counts as 1.
    pub(super) fn words(size: usize) -> [u32; Self::WORDS] {
        let size = u64::from(size as u32).max(1);
        let shift = size.next_power_of_two().ilog2();
        let multiplier = (((1 << shift) - size) << 32) / size + 1;
        [size as u32, multiplier as u32, shift]
    }

    pub(super) fn quotient(self, dividend: Value) -> Value {
        let [multiplier, shift] = [1, 2].map(|number| argument(self.first + number, U32));
        (math::mul_high_words(dividend, multiplier, self.has_long_products) + dividend) >> shift
    }

    /// The quotient and the remainder.
    pub(super) fn divide(self, dividend: Value) -> [Value; 2] {
        let quotient = self.quotient(dividend);
        [quotient, dividend - quotient * argument(self.first, U32)]
    }
}

impl Kernel<'_> {
    /// Code that gives the coordinates of a row-major index into this shape.
    pub(super) fn coordinates<const N: usize>(&mut self, shape: [usize; N]) -> impl Fn(Value) -> [Value; N] + use<N> {
        let divisors: [Option<Divisor>; N] = from_fn(|dim| (dim > 0).then(|| self.divisor(shape[dim])));
        move |index| {
            let mut coordinates = [index; N];
            for (dim, divisor) in divisors.iter().enumerate().rev() {
                if let Some(divisor) = divisor {
                    [coordinates[dim - 1], coordinates[dim]] = divisor.divide(coordinates[dim]);
                }
            }
            coordinates
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_product_and_the_shift_give_the_quotient() {
        const LAST: u32 = (1 << 31) - 1;
        let near_powers = (1..=31).flat_map(|power| [(1u32 << power) - 1, 1 << power, (1 << power) + 1]);
        for size in (1..2000).chain(near_powers).chain([50_257, 3 << 29]).filter(|&size| size <= 1 << 31) {
            let [_, multiplier, shift] = Divisor::words(size as usize);
            let last_multiple = LAST / size * size;
            for dividend in [0, 1, size - 1, size.min(LAST), last_multiple.saturating_sub(1), last_multiple, LAST] {
                let high = (u64::from(dividend) * u64::from(multiplier)) >> 32;
                assert_eq!((high as u32 + dividend) >> shift, dividend / size, "{dividend} / {size}");
            }
        }
    }
}
