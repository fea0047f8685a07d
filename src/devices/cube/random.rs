//! Random numbers and dropout, from [`philox`].

use std::array::from_fn;

use super::elementwise::Reader;
use super::gpu::Gpu;
use super::kernel::{Kernel, Long};
use super::lang::{F32, I64, Operand, U32, U64, Value, when};
use super::math;
use super::storage::LANES;
use super::view::View;
use crate::Result;
use crate::ops::{Distribution, Draw, Dropout, philox};

/// A draw in a kernel.
#[derive(Clone, Copy)]
struct Blocks {
    key: Long,
    counter: Long,
    has_long_products: bool,
}

impl Blocks {
    fn bind(kernel: &mut Kernel, draw: &Draw) -> Self {
        let [key, counter] = [draw.key, draw.counter].map(|long| kernel.long(long as i64));
        Self { key, counter, has_long_products: kernel.gpu.abilities.i64 }
    }

    fn mul_high(self, a: Value, b: impl Operand) -> Value {
        math::mul_high_words(a, b, self.has_long_products)
    }

    /// The block with this number.
    fn get(self, Long(number): Long) -> [Value; 4] {
        let ([first, second], [low_step, high_step]) = (philox::MULTIPLIERS, philox::KEY_STEPS);
        let (Long([mut low, mut high]), Long(counter)) = (self.key, self.counter);
        let mut words = [number[0], number[1], counter[0], counter[1]];
        for _ in 0..philox::ROUNDS {
            let [a, b, c, d] = words;
            words = [self.mul_high(c, second) ^ b ^ low, c * second, self.mul_high(a, first) ^ d ^ high, a * first];
            (low, high) = (low + low_step, high + high_step);
        }
        words
    }
}

fn plus(Long([low, high]): Long, addend: Value) -> Long {
    let sum = low + addend;
    Long([sum, high + sum.lt(addend).cast(U32)])
}

fn unit(word: Value) -> Value {
    (word >> 8).cast(F32) * (1.0 / (1 << 24) as f32)
}

fn box_muller(a: Value, b: Value) -> [Value; 2] {
    let radius = (math::log(1.0 - unit(a)) * -2.0).sqrt();
    math::unit_circle(b & !0xffu32).map(|part| radius * part)
}

/// A thread for each block.
pub(super) fn random(gpu: &Gpu, draw: &Draw, out: &View) -> Result<()> {
    let distribution = draw.distribution;
    let (per_block, low, span) = match distribution {
        Distribution::Integer { low, span } => (2, low, span),
        _ => (4, 0, 0),
    };
    let (count, skipped) = (out.elements(), (draw.offset % per_block as u64) as usize);
    let mut kernel = gpu.kernel("random").depending_on(std::mem::discriminant(&distribution));
    let blocks = Blocks::bind(&mut kernel, draw);
    let [first, low, span] = [draw.offset / per_block as u64, low as u64, span].map(|long| kernel.long(long as i64));
    let ([end, skip], out) = (kernel.sizes([count, skipped]), kernel.output(out));
    kernel.for_each((skipped + count).div_ceil(per_block), move |thread| {
        let [a, b, c, d] = blocks.get(plus(first, thread));
        let values = match distribution {
            Distribution::Uniform => [a, b, c, d].map(unit).to_vec(),
            Distribution::Normal => [box_muller(a, b), box_muller(c, d)].concat(),
            Distribution::Integer { .. } => [Long([a, b]), Long([c, d])]
                .map(|bits| low.get(I64) + math::mul_high(bits.get(U64), span.get(U64)).cast(I64))
                .to_vec(),
        };
        for (lane, value) in values.into_iter().enumerate() {
            // Before the first element, the index wraps round to beyond the last.
            let index = thread * per_block + lane - skip;
            when(index.lt(end), || out.set(index, value));
        }
    })
}

/// Dropout's mask over the rows of a matrix, in a kernel.
#[derive(Clone, Copy)]
pub(super) struct Mask {
    blocks: Blocks,
    offset: Long,
    width: Value,
    probability: Value,
    scale: Value,
    /// Every row starts a block.
    is_aligned: bool,
}

impl Mask {
    pub(super) fn bind(kernel: &mut Kernel, Dropout { draw, probability, scale }: &Dropout, width: usize) -> Self {
        let is_aligned = draw.offset.is_multiple_of(4) && width.is_multiple_of(4);
        kernel.depend_on(is_aligned);
        Self {
            blocks: Blocks::bind(kernel, draw),
            offset: kernel.long(draw.offset as i64),
            width: kernel.size(width),
            probability: kernel.float(*probability),
            scale: kernel.float(*scale),
            is_aligned,
        }
    }

    /// What the elements of a row are multiplied by, from a column on that is a multiple of [`LANES`].
    pub(super) fn factors(self, row: Value, column: Value) -> [Value; LANES] {
        let Long([low, high]) = plus(plus(self.offset, row * self.width), column);
        let high = high + self.blocks.mul_high(row, self.width);
        let number = Long([low >> 2 | high << 30, high >> 2]);
        let mut words = self.blocks.get(number);
        if !self.is_aligned {
            let both = [words, self.blocks.get(plus(number, 1.typed(U32)))].concat();
            let shifted =
                |lane: usize| (1..4).fold(both[lane], |word, by| word.unless((low & 3).eq(by), both[lane + by]));
            words = from_fn(shifted);
        }
        words.map(|word| self.scale.unless(unit(word).lt(self.probability), 0.0))
    }
}

pub(super) fn dropout(gpu: &Gpu, dropout: &Dropout, x: &View, out: &View) -> Result<()> {
    let mut kernel = gpu.kernel("dropout");
    let mask = Mask::bind(&mut kernel, dropout, 0);
    let (values, results) = (Reader::bind(&mut kernel, x), kernel.cells(out, true, true));
    kernel.for_each(out.elements().div_ceil(LANES), move |thread| {
        let first = thread * LANES;
        let (values, factors) = (values.load(first), mask.factors(0.typed(U32), first));
        results.store_vector(first, from_fn(|lane| values[lane] * factors[lane]));
    })
}
