//! Reading strips in GGUF's formats. `quant::unpack` reads the same formats a row at a time.

use std::ops::Range;

use bytemuck::cast;

use super::instructions::{Instructions, array, enabled};
use super::strips::{Sink, Strip, look_up, unsigned};
use crate::quant::Gguf;
use crate::quant::codebook::{self, Codebook};
use crate::quant::unpack::mxfp4_scale;

/// The code that stands for zero, as this module gives codes.
pub(super) fn zero(format: Gguf) -> i32 {
    match format {
        Gguf::Q4_1 | Gguf::Q5_1 | Gguf::Q2_K | Gguf::Q4_K | Gguf::Q5_K => 0,
        Gguf::Q3_K => 4,
        Gguf::Q4_0 => 8,
        Gguf::Q5_0 => 16,
        Gguf::Q6_K => 32,
        Gguf::Q8_0 | Gguf::IQ4_NL | Gguf::IQ4_XS | Gguf::MXFP4 => 128,
    }
}

/// Hands these values of the rows to `sink`.
pub(super) fn read<I: Instructions, S: Sink<I>>(strip: Strip<I>, format: Gguf, values: Range<usize>, sink: S) -> S {
    macro_rules! blocks {
        ($($format:ident => $read:ident),*) => {
            match format {
                $(Gguf::$format => enabled!(strip.cpu, {
                    let (size, bytes) = Gguf::$format.block();
                    let mut sink = sink;
                    for number in values.start / size..values.end / size {
                        strip.prefetch::<S>(number * bytes, bytes);
                        $read(strip.cpu, strip.part(number * bytes, bytes), &mut sink);
                    }
                    sink
                }),)*
            }
        };
    }
    blocks!(
        Q8_0 => q8_0, Q4_0 => q4_0, Q4_1 => q4_1, Q5_0 => q5_0, Q5_1 => q5_1, Q2_K => q2_k, Q3_K => q3_k, Q4_K => q4_k,
        Q5_K => q5_k, Q6_K => q6_k, IQ4_NL => iq4_nl, IQ4_XS => iq4_xs, MXFP4 => mxfp4
    )
}

#[inline(always)]
fn q8_0<I: Instructions>(cpu: I, block: Strip<I>, sink: &mut impl Sink<I>) {
    let words = block.words::<8>(2);
    sink.group(array!(|i| unsigned(cpu, words[i]); 8), block.f16(0), None);
}

#[inline(always)]
fn q4_0<I: Instructions>(cpu: I, block: Strip<I>, sink: &mut impl Sink<I>) {
    sink.group(nibbles(cpu, block, 2), block.f16(0), None);
}

#[inline(always)]
fn q4_1<I: Instructions>(cpu: I, block: Strip<I>, sink: &mut impl Sink<I>) {
    sink.group(nibbles(cpu, block, 4), block.f16(0), Some(negated(cpu, block.f16(2))));
}

#[inline(always)]
fn q5_0<I: Instructions>(cpu: I, block: Strip<I>, sink: &mut impl Sink<I>) {
    sink.group(five_bits(cpu, block, 2), block.f16(0), None);
}

#[inline(always)]
fn q5_1<I: Instructions>(cpu: I, block: Strip<I>, sink: &mut impl Sink<I>) {
    sink.group(five_bits(cpu, block, 4), block.f16(0), Some(negated(cpu, block.f16(2))));
}

#[inline(always)]
fn iq4_nl<I: Instructions>(cpu: I, block: Strip<I>, sink: &mut impl Sink<I>) {
    sink.group(coded(cpu, block, 2, &codebook::IQ4), block.f16(0), None);
}

#[inline(always)]
fn mxfp4<I: Instructions>(cpu: I, block: Strip<I>, sink: &mut impl Sink<I>) {
    sink.group(coded(cpu, block, 1, &codebook::MXFP4), block.byte(0, mxfp4_scale), None);
}

#[inline(always)]
fn iq4_xs<I: Instructions>(cpu: I, block: Strip<I>, sink: &mut impl Sink<I>) {
    let unit = block.f16(0);
    let [high, low, ..] = block.words::<4>(0);
    for group in 0..8 {
        let top = cpu.shift_left(bits(cpu, high, 16 + 2 * group, 2), 4);
        let scale = centred(cpu, cpu.or(bits(cpu, low, 4 * group, 4), top), 32.0);
        sink.group(coded(cpu, block, 8 + 16 * group, &codebook::IQ4), cpu.multiply(unit, scale), None);
    }
}

#[inline(always)]
fn q2_k<I: Instructions>(cpu: I, block: Strip<I>, sink: &mut impl Sink<I>) {
    let (scale_unit, minimum_unit) = (block.f16(80), block.f16(82));
    let factors = block.words::<4>(0);
    let codes = block.words::<16>(16);
    for group in 0..16 {
        let scale = cpu.to_floats(bits(cpu, factors[group / 4], group % 4 * 8, 4));
        let minimum = cpu.to_floats(bits(cpu, factors[group / 4], group % 4 * 8 + 4, 4));
        let quads = array!(|i| two_bits(cpu, &codes, group, i); 4);
        sink.group(quads, cpu.multiply(scale_unit, scale), Some(cpu.multiply(minimum_unit, minimum)));
    }
}

#[inline(always)]
fn q3_k<I: Instructions>(cpu: I, block: Strip<I>, sink: &mut impl Sink<I>) {
    let unit = block.f16(108);
    let [_, first, second, tops] = block.words::<4>(92);
    let scales =
        array!(|i| cpu.or(cpu.field([first, second][i % 2], i / 2 * 4, 4, 0), cpu.field(tops, 2 * i, 2, 4)); 4);
    let high = block.words::<8>(0);
    let low = block.words::<16>(32);
    for group in 0..16 {
        let scale = centred(cpu, byte(cpu, &scales, group), 32.0);
        let quads =
            array!(|i| cpu.or(two_bits(cpu, &low, group, i), cpu.field(high[group % 2 * 4 + i], group / 2, 1, 2)); 4);
        sink.group(quads, cpu.multiply(unit, scale), None);
    }
}

#[inline(always)]
fn q4_k<I: Instructions>(cpu: I, block: Strip<I>, sink: &mut impl Sink<I>) {
    let factors = Factors::of(block);
    for pair in 0..4 {
        let words = block.words::<8>(16 + 32 * pair);
        for half in 0..2 {
            let [scale, minimum] = factors.of_group(cpu, 2 * pair + half);
            sink.group(array!(|i| cpu.field(words[i], 4 * half, 4, 0); 8), scale, Some(minimum));
        }
    }
}

#[inline(always)]
fn q5_k<I: Instructions>(cpu: I, block: Strip<I>, sink: &mut impl Sink<I>) {
    let factors = Factors::of(block);
    let high = block.words::<8>(16);
    for pair in 0..4 {
        let low = block.words::<8>(48 + 32 * pair);
        for half in 0..2 {
            let group = 2 * pair + half;
            let [scale, minimum] = factors.of_group(cpu, group);
            let quads = array!(|i| cpu.or(cpu.field(low[i], 4 * half, 4, 0), cpu.field(high[i], group, 1, 4)); 8);
            sink.group(quads, scale, Some(minimum));
        }
    }
}

#[inline(always)]
fn q6_k<I: Instructions>(cpu: I, block: Strip<I>, sink: &mut impl Sink<I>) {
    let unit = block.f16(208);
    let scales = block.words::<4>(192);
    let scales = array!(|i| unsigned(cpu, scales[i]); 4);
    for half in 0..2 {
        let low = block.words::<16>(64 * half);
        let high = block.words::<8>(128 + 32 * half);
        for group in 0..8 {
            let scale = centred(cpu, byte(cpu, &scales, 8 * half + group), 128.0);
            let quads = array!(|i| {
                let top = cpu.field(high[group % 2 * 4 + i], group / 2 * 2, 2, 4);
                cpu.or(cpu.field(low[group % 4 * 4 + i], group / 4 * 4, 4, 0), top)
            }; 4);
            sink.group(quads, cpu.multiply(unit, scale), None);
        }
    }
}

/// The scales and the minimums of a block of `q4_k` or `q5_k`: eight of each, as multiples of a unit.
struct Factors<I: Instructions> {
    units: [I::Floats; 2],
    multiples: [[I::Words; 2]; 2],
}

impl<I: Instructions> Factors<I> {
    #[inline(always)]
    fn of(block: Strip<I>) -> Self {
        let cpu = block.cpu;
        let words = block.words::<4>(0);
        let multiples = array!(|kind| {
            let first = words[1 + kind];
            [cpu.field(first, 0, 6, 0), cpu.or(cpu.field(words[3], 4 * kind, 4, 0), cpu.field(first, 6, 2, 4))]
        }; 2);
        Self { units: [block.f16(0), block.f16(2)], multiples }
    }

    #[inline(always)]
    fn of_group(&self, cpu: I, group: usize) -> [I::Floats; 2] {
        array!(|kind| cpu.multiply(self.units[kind], cpu.to_floats(byte(cpu, &self.multiples[kind], group))); 2)
    }
}

/// The 16 bytes from `at` hold the first 16 codes in their low halves, and the rest in their high ones.
#[inline(always)]
fn nibbles<I: Instructions>(cpu: I, block: Strip<I>, at: usize) -> [I::Words; 8] {
    let words = block.words::<4>(at);
    array!(|i| cpu.field(words[i % 4], i / 4 * 4, 4, 0); 8)
}

/// The values that such codes have in a codebook.
#[inline(always)]
fn coded<I: Instructions>(cpu: I, block: Strip<I>, at: usize, codebook: &Codebook) -> [I::Words; 8] {
    let codes = nibbles(cpu, block, at);
    array!(|i| look_up(cpu, codes[i], codebook); 8)
}

/// The word at `at` has the fifth bit of each code, and their nibbles follow it.
#[inline(always)]
fn five_bits<I: Instructions>(cpu: I, block: Strip<I>, at: usize) -> [I::Words; 8] {
    const SIXTEEN_UNLESS_ZERO: [u8; 16] = [0, 16, 16, 0, 16, 0, 0, 0, 16, 0, 0, 0, 0, 0, 0, 0];
    let high = block.word(at);
    let low = nibbles(cpu, block, at + 4);
    array!(|i| {
        // The byte with this quad's bits is copied to all four places, each of which then keeps its own bit.
        let places = array!(|lane| [(4 * lane + i / 2) as u8; 4]; 4);
        let copies = cpu.shuffle(high, cpu.repeat(cast(places)));
        let own = cpu.and(cpu.shift_right(copies, i % 2 * 4), cpu.splat(0x0804_0201));
        cpu.or(low[i], cpu.shuffle(cpu.repeat(SIXTEEN_UNLESS_ZERO), own))
    }; 8)
}

/// One quad of a group of 16 two-bit codes. Each 32 bytes hold four runs of 32 codes, the first in their lowest bits.
#[inline(always)]
fn two_bits<I: Instructions>(cpu: I, words: &[I::Words; 16], group: usize, quad: usize) -> I::Words {
    cpu.field(words[group / 8 * 8 + group % 2 * 4 + quad], group / 2 % 4 * 2, 2, 0)
}

/// So many bits of a word, from the bit `first` on.
#[inline(always)]
fn bits<I: Instructions>(cpu: I, word: I::Words, first: usize, count: usize) -> I::Words {
    cpu.and(cpu.shift_right(word, first), cpu.splat((1 << count) - 1))
}

#[inline(always)]
fn byte<I: Instructions>(cpu: I, words: &[I::Words], number: usize) -> I::Words {
    bits(cpu, words[number / 4], number % 4 * 8, 8)
}

/// The values of integers that are stored with `zero` added.
#[inline(always)]
fn centred<I: Instructions>(cpu: I, stored: I::Words, zero: f32) -> I::Floats {
    cpu.subtract(cpu.to_floats(stored), cpu.splat_float(zero))
}

#[inline(always)]
fn negated<I: Instructions>(cpu: I, x: I::Floats) -> I::Floats {
    cast(cpu.xor(cast(x), cpu.splat(1 << 31)))
}
