//! Reading strips in the plain schemes, whose rows are their codes and then their scales.

use std::ops::Range;

use bytemuck::cast;

use super::Grouping;
use super::instructions::{Instructions, array, enabled};
use super::strips::{Sink, Strip, look_up, unsigned};
use crate::Scheme;
use crate::quant::{Code, Format, Plain, ScaleType, Span, codebook};

/// How many bytes may be read after a row's codes. The inputs that they meet are zeros.
pub(super) const OVERRUN: usize = 32;

/// The code that stands for zero, as this module gives codes.
pub(super) fn zero(code: Code) -> i32 {
    match code {
        Code::Int2 => 2,
        Code::Int4 => 8,
        Code::Int8 | Code::Fp4 => 128,
    }
}

/// Which of eight neighbouring codes is in each place of their two quads.
pub(super) fn order(code: Code) -> [u8; 8] {
    match code {
        Code::Int8 => [0, 1, 2, 3, 4, 5, 6, 7],
        Code::Int4 | Code::Fp4 => [0, 2, 4, 6, 1, 3, 5, 7],
        Code::Int2 => [0, 4, 2, 6, 1, 5, 3, 7],
    }
}

/// Hands these groups of the rows to `sink`.
pub(super) fn read<I: Instructions, S: Sink<I>>(
    strip: Strip<I>,
    format: Plain,
    width: usize,
    grouping: Grouping,
    groups: Range<usize>,
    sink: S,
) -> S {
    let scales = Scales::new(strip, format, width, grouping, groups.start);
    macro_rules! codes {
        ($($code:ident),*) => {
            match (format.code, grouping.size) {
                $((Code::$code, 8) => enabled!(strip.cpu, read_narrow(Code::$code, scales, grouping, groups, sink)),)*
                $((Code::$code, size) => enabled!(strip.cpu, read_wide(Code::$code, scales, size, groups, sink)),)*
            }
        };
    }
    codes!(Int8, Int4, Int2, Fp4)
}

/// Reads groups of 16 or 32 codes, 32 at a time.
#[inline(always)]
fn read_wide<I: Instructions, S: Sink<I>>(
    code: Code,
    mut scales: Scales<I>,
    size: usize,
    groups: Range<usize>,
    mut sink: S,
) -> S {
    let (strip, bytes) = (scales.strip, code.bytes(32));
    for run in groups.start * size / 32..groups.end * size / 32 {
        // The scales take up to eight bytes more.
        strip.prefetch::<S>(run * (bytes + scales.bytes_in_run), bytes + 8);
        let quads = quads(code, strip.part(run * bytes, 32));
        if size == 32 {
            sink.group(quads, scales.next(), None);
        } else {
            sink.group(array!(|i| quads[i]; 4), scales.next(), None);
            sink.group(array!(|i| quads[4 + i]; 4), scales.next(), None);
        }
    }
    sink
}

/// Reads groups of up to eight codes, which may start anywhere in a byte.
#[inline(always)]
fn read_narrow<I: Instructions, S: Sink<I>>(
    code: Code,
    mut scales: Scales<I>,
    grouping: Grouping,
    groups: Range<usize>,
    mut sink: S,
) -> S {
    let (strip, cpu) = (scales.strip, scales.strip.cpu);
    for first in grouping.starts(groups.start).take(groups.len()) {
        let (at, skip) = (first * code.bits() / 8, first * code.bits() % 8);
        let [low, high, ..] = strip.words::<4>(at);
        let word = if skip == 0 { low } else { cpu.or(cpu.shift_right(low, skip), cpu.shift_left(high, 32 - skip)) };
        sink.group(step(cpu, code, [word, high]), scales.next(), None);
    }
    sink
}

/// The first 32 codes.
#[inline(always)]
fn quads<I: Instructions>(code: Code, run: Strip<I>) -> [I::Words; 8] {
    let (cpu, words) = (run.cpu, run.words::<8>(0));
    cast(array!(|i| {
        let first = 8 * i * code.bits();
        step(cpu, code, [cpu.shift_right(words[first / 32], first % 32), words[first / 32 + 1]])
    }; 4))
}

/// The first eight codes in two words, in their [`order`].
#[inline(always)]
fn step<I: Instructions>(cpu: I, code: Code, [first, second]: [I::Words; 2]) -> [I::Words; 2] {
    match code {
        Code::Int8 => [unsigned(cpu, first), unsigned(cpu, second)],
        Code::Int4 => array!(|i| cpu.field(cpu.xor(first, cpu.splat(0x8888_8888)), 4 * i, 4, 0); 2),
        Code::Fp4 => array!(|i| look_up(cpu, cpu.field(first, 4 * i, 4, 0), &codebook::MXFP4); 2),
        Code::Int2 => {
            let codes = cpu.xor(first, cpu.splat(0xaaaa_aaaa));
            let low = cpu.and(codes, cpu.splat(0x0000_0f0f));
            let high = cpu.and(cpu.shift_left(codes, 12), cpu.splat(0x0f0f_0000));
            array!(|i| cpu.field(cpu.or(low, high), 2 * i, 2, 0); 2)
        }
    }
}

/// The scale of each group in turn.
struct Scales<'a, I: Instructions> {
    strip: Strip<'a, I>,
    /// `None` if the rows have no scales.
    stored: Option<ScaleType>,
    /// Where the next block's scale is, and where the last block's is.
    at: usize,
    last: usize,
    groups_in_block: usize,
    /// How many more groups have the `present` scale.
    left: usize,
    present: I::Floats,
    /// The bytes of scales for each 32 codes, rounded down.
    bytes_in_run: usize,
}

impl<'a, I: Instructions> Scales<'a, I> {
    fn new(strip: Strip<'a, I>, format: Plain, width: usize, grouping: Grouping, first_group: usize) -> Self {
        let Plain { code, span, scale, .. } = format;
        let block = Scheme(Format::Plain(format)).group(width);
        let groups_in_block = block.div_ceil(grouping.size);
        let stored = (span != Span::Tensor).then_some(scale);
        enabled!(strip.cpu, {
            let mut scales = Self {
                strip,
                stored,
                at: code.bytes(width) + first_group / groups_in_block * scale.size(),
                last: code.bytes(width) + (width - 1) / block * scale.size(),
                groups_in_block,
                left: 0,
                present: strip.cpu.splat_float(1.0),
                bytes_in_run: 32 * scale.size() / block,
            };
            scales.load();
            scales.left -= first_group % groups_in_block;
            scales
        })
    }

    /// Goes on to the next block. The groups that pad a row have its last scale.
    #[inline(always)]
    fn load(&mut self) {
        self.left = self.groups_in_block;
        let Some(stored) = self.stored else { return };
        let at = self.at.min(self.last);
        self.at += stored.size();
        self.present = match stored {
            ScaleType::F32 => cast(self.strip.word(at)),
            ScaleType::F16 => self.strip.f16(at),
            ScaleType::BF16 => self.strip.bf16(at),
            ScaleType::Fp8 => self.strip.byte(at, |bits| ScaleType::Fp8.value(bits.into())),
        };
    }

    #[inline(always)]
    fn next(&mut self) -> I::Floats {
        if self.left == 0 {
            self.load();
        }
        self.left -= 1;
        self.present
    }
}
