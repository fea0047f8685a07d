//! Reading whole rows on the host, in loops that the compiler vectorizes.

use std::array::from_fn;

use bytemuck::{cast_slice, cast_slice_mut};

use super::codebook::{self, Codebook};
use super::{Code, Format, Gguf, Halves, Plain, ScaleType, Scheme, Span};

/// Rows of integer codes come in multiples of this many, so that no loop over them has a remainder.
const RUN: usize = 32;

/// A row as integers. Element `i` is `codes[i] * unit * scales[i / group] - minimums[i / group]`.
pub(crate) struct Unpacked {
    scheme: Scheme,
    width: usize,
    group: usize,
    /// Any past the width are padding.
    pub codes: Vec<i16>,
    /// Room for the codes as bytes.
    runs: Vec<Run>,
    pub scales: Vec<f32>,
    pub minimums: Vec<f32>,
}

impl Unpacked {
    pub(crate) fn new(scheme: Scheme, width: usize) -> Self {
        let group = scheme.group(width);
        let padded = width.next_multiple_of(RUN);
        let groups = vec![0.0; padded.div_ceil(group)];
        Self {
            scheme,
            width,
            group,
            codes: vec![0; padded],
            runs: vec![[0; 4]; padded / RUN],
            scales: groups.clone(),
            minimums: groups,
        }
    }

    #[inline(always)]
    pub(crate) fn read(&mut self, row: &[u8]) {
        match self.scheme.0 {
            Format::Plain(plain) => self.read_plain(plain, row),
            Format::Gguf(format) => self.read_gguf(format, row),
        }
    }

    /// The row that was read last, without the factor.
    #[inline(always)]
    pub(crate) fn decode(&self, out: &mut [f32]) {
        let done = match self.group {
            8 => self.decode_short_groups::<8>(out),
            16 => self.decode_short_groups::<16>(out),
            32 => self.decode_short_groups::<32>(out),
            _ => 0,
        };
        let unit = self.scheme.unit();
        let groups = out.chunks_mut(self.group).zip(self.codes.chunks(self.group));
        for ((out, codes), (scale, minimum)) in groups.zip(self.scales.iter().zip(&self.minimums)).skip(done) {
            for (out, &code) in out.iter_mut().zip(codes) {
                *out = f32::from(code) * unit * scale - minimum;
            }
        }
    }

    /// Decodes the whole groups, and gives their count. A loop over so few values is slow unless its length is known.
    #[inline(always)]
    fn decode_short_groups<const GROUP: usize>(&self, out: &mut [f32]) -> usize {
        let unit = self.scheme.unit();
        let groups = out.as_chunks_mut::<GROUP>().0.iter_mut().zip(self.codes.as_chunks::<GROUP>().0);
        for ((out, &codes), (&scale, &minimum)) in groups.zip(self.scales.iter().zip(&self.minimums)) {
            for (out, code) in out.iter_mut().zip(codes) {
                *out = f32::from(code) * unit * scale - minimum;
            }
            // This keeps the compiler from running its vectors across the groups.
            std::hint::black_box(());
        }
        out.len() / GROUP
    }

    #[inline(always)]
    fn read_plain(&mut self, Plain { code, span, scale, .. }: Plain, row: &[u8]) {
        let (bytes, scales) = row.split_at(code.bytes(self.width));
        // Each code first goes to the top of a byte of its own.
        let tops: &mut [u8] = cast_slice_mut(&mut self.runs);
        match code {
            Code::Int8 => tops[..bytes.len()].copy_from_slice(bytes),
            Code::Int4 | Code::Fp4 => {
                let pairs = cast_slice_mut::<_, u16>(tops).iter_mut().zip(bytes);
                pairs.for_each(|(pair, &byte)| *pair = u16::from(byte) << 4 & 0xf0 | u16::from(byte) << 8);
            }
            Code::Int2 => {
                let fours = cast_slice_mut::<_, u32>(tops).iter_mut().zip(bytes);
                fours.for_each(|(four, &byte)| {
                    *four = (0..4).fold(0, |four, i| four | u32::from(byte) << (6 + 6 * i) & 0xc0 << (8 * i))
                });
            }
        }
        let codes = self.codes.iter_mut().zip(cast_slice::<_, i8>(tops));
        if code == Code::Fp4 {
            for (code, &top) in codes {
                let size = i16::from(top) >> 4 & 7;
                let size = size.max(2 * size - 4).max(4 * size - 16);
                *code = if top < 0 { -size } else { size };
            }
        } else {
            let shift = 8 - code.bits();
            codes.for_each(|(code, &top)| *code = i16::from(top) >> shift);
        }
        if span == Span::Tensor {
            return self.scales.fill(1.0);
        }
        match scale {
            ScaleType::F32 => self.read_scales(scales, f32::from_le_bytes),
            ScaleType::F16 => {
                let halves = Halves::table();
                self.read_scales(scales, |bytes: [u8; 2]| halves.read(&bytes, 0));
            }
            ScaleType::BF16 => {
                self.read_scales(scales, |bytes| ScaleType::BF16.value(u16::from_le_bytes(bytes).into()))
            }
            ScaleType::Fp8 => self.read_scales(scales, |[byte]| ScaleType::Fp8.value(byte.into())),
        }
    }

    #[inline(always)]
    fn read_scales<const SIZE: usize>(&mut self, bytes: &[u8], value: impl Fn([u8; SIZE]) -> f32) {
        self.scales.iter_mut().zip(bytes.as_chunks().0).for_each(|(scale, &bytes)| *scale = value(bytes));
    }

    /// The codes are sorted out eight at a time, as the bytes of a word, and then widened all together.
    #[inline(always)]
    fn read_gguf(&mut self, format: Gguf, row: &[u8]) {
        let halves = Halves::table();
        // Visits each block with its runs of codes, its scales and its minimums.
        macro_rules! blocks {
            ($format:ident, $groups:literal, |$block:ident, $runs:ident, $scales:ident, $minimums:pat_param| $body:block) => {{
                const SIZES: (usize, usize) = Gguf::$format.block();
                let (blocks, runs) = (row.as_chunks::<{ SIZES.1 }>().0, self.runs.as_chunks_mut::<{ SIZES.0 / RUN }>().0);
                let scales = self.scales.as_chunks_mut::<$groups>().0.iter_mut();
                let groups = scales.zip(self.minimums.as_chunks_mut::<$groups>().0);
                for (($block, $runs), ($scales, $minimums)) in blocks.iter().zip(runs).zip(groups) $body
            }};
        }
        match format {
            Gguf::Q8_0 => blocks!(Q8_0, 1, |block, runs, scales, _| {
                (runs[0], scales[0]) = (field(block, 2, 0, 8), halves.read(block, 0));
            }),
            Gguf::Q4_0 => blocks!(Q4_0, 1, |block, runs, scales, _| {
                (runs[0], scales[0]) = (nibbles(block, 2), halves.read(block, 0));
            }),
            Gguf::Q4_1 => blocks!(Q4_1, 1, |block, runs, scales, minimums| {
                runs[0] = nibbles(block, 4);
                (scales[0], minimums[0]) = (halves.read(block, 0), -halves.read(block, 2));
            }),
            Gguf::Q5_0 => blocks!(Q5_0, 1, |block, runs, scales, _| {
                (runs[0], scales[0]) = (topped(nibbles(block, 6), fifths(block, 2)), halves.read(block, 0));
            }),
            Gguf::Q5_1 => blocks!(Q5_1, 1, |block, runs, scales, minimums| {
                runs[0] = topped(nibbles(block, 8), fifths(block, 4));
                (scales[0], minimums[0]) = (halves.read(block, 0), -halves.read(block, 2));
            }),
            Gguf::Q2_K => blocks!(Q2_K, 16, |block, runs, scales, minimums| {
                [*scales, *minimums] = q2_k_scales(block, halves);
                for (i, run) in runs.iter_mut().enumerate() {
                    *run = field(block, 16 + i / 4 * 32, i % 4 * 2, 2);
                }
            }),
            Gguf::Q3_K => blocks!(Q3_K, 16, |block, runs, scales, _| {
                *scales = q3_k_scales(block, halves);
                for (i, run) in runs.iter_mut().enumerate() {
                    let low = field(block, 32 + i / 4 * 32, i % 4 * 2, 2);
                    let high = field(block, 0, i, 1);
                    *run = from_fn(|word| low[word] | high[word] << 2);
                }
            }),
            Gguf::Q4_K => blocks!(Q4_K, 8, |block, runs, scales, minimums| {
                [*scales, *minimums] = k_scales(block, halves);
                for (i, run) in runs.iter_mut().enumerate() {
                    *run = field(block, 16 + i / 2 * 32, i % 2 * 4, 4);
                }
            }),
            Gguf::Q5_K => blocks!(Q5_K, 8, |block, runs, scales, minimums| {
                [*scales, *minimums] = k_scales(block, halves);
                for (i, run) in runs.iter_mut().enumerate() {
                    *run = topped(field(block, 48 + i / 2 * 32, i % 2 * 4, 4), field(block, 16, i, 1));
                }
            }),
            Gguf::Q6_K => blocks!(Q6_K, 16, |block, runs, scales, _| {
                *scales = q6_k_scales(block, halves);
                for (i, run) in runs.iter_mut().enumerate() {
                    let low = field(block, i / 4 * 64 + i % 2 * 32, i % 4 / 2 * 4, 4);
                    *run = topped(low, field(block, 128 + i / 4 * 32, i % 4 * 2, 2));
                }
            }),
            Gguf::IQ4_NL => blocks!(IQ4_NL, 1, |block, runs, scales, _| {
                scales[0] = halves.read(block, 0);
                runs[0] = nibbles(block, 2);
            }),
            Gguf::IQ4_XS => blocks!(IQ4_XS, 8, |block, runs, scales, _| {
                *scales = iq4_xs_scales(block, halves);
                for (i, run) in runs.iter_mut().enumerate() {
                    *run = nibbles(block, 8 + 16 * i);
                }
            }),
            Gguf::MXFP4 => blocks!(MXFP4, 1, |block, runs, scales, _| {
                scales[0] = mxfp4_scale(block[0]);
                runs[0] = nibbles(block, 1);
            }),
        }
        match format {
            Gguf::IQ4_NL | Gguf::IQ4_XS => look_up(cast_slice_mut(&mut self.runs), &codebook::IQ4),
            Gguf::MXFP4 => look_up(cast_slice_mut(&mut self.runs), &codebook::MXFP4),
            _ => {}
        }
        let zero = match format {
            Gguf::Q3_K => 4,
            Gguf::Q4_0 => 8,
            Gguf::Q5_0 => 16,
            Gguf::Q6_K => 32,
            _ => 0,
        };
        for (code, &byte) in self.codes.iter_mut().zip(cast_slice::<_, i8>(&self.runs)) {
            *code = i16::from(byte) - zero;
        }
    }
}

/// A byte for each of 32 codes.
type Run = [u64; 4];

const EACH_BYTE: u64 = u64::MAX / 255;

/// Some bits of each of the 32 bytes from `at`.
#[inline(always)]
fn field(block: &[u8], at: usize, shift: usize, bits: usize) -> Run {
    let words: Run = bytemuck::pod_read_unaligned(&block[at..at + RUN]);
    words.map(|word| word >> shift & (EACH_BYTE * ((1 << bits) - 1)))
}

/// The 16 bytes from `at` hold the first 16 codes in their low halves, and the rest in their high ones.
#[inline(always)]
fn nibbles(block: &[u8], at: usize) -> Run {
    let [a, b]: [u64; 2] = bytemuck::pod_read_unaligned(&block[at..at + 16]);
    [a, b, a >> 4, b >> 4].map(|word| word & (EACH_BYTE * 15))
}

/// Each bit of the four bytes from `at`.
#[inline(always)]
fn fifths(block: &[u8], at: usize) -> Run {
    static SPREAD: [[u8; 8]; 256] = {
        let (mut table, mut i) = ([[0; 8]; 256], 0);
        while i < 8 * 256 {
            table[i / 8][i % 8] = ((i / 8) >> (i % 8) & 1) as u8;
            i += 1;
        }
        table
    };
    from_fn(|i| u64::from_ne_bytes(SPREAD[usize::from(block[at + i])]))
}

/// Nibbles with more bits above them.
#[inline(always)]
fn topped(low: Run, high: Run) -> Run {
    from_fn(|i| low[i] | high[i] << 4)
}

/// Replaces four-bit codes with their values. Adding up the steps below each is vectorized, and indexing is not.
#[inline(always)]
fn look_up(codes: &mut [i8], codebook: &Codebook) {
    for code in codes {
        let step = |i: usize| codebook[i].wrapping_sub(codebook[i - 1]) & -i8::from(*code >= i as i8);
        *code = (1..16).map(step).fold(codebook[0], i8::wrapping_add);
    }
}

/// Sixteen scales and sixteen minimums. Each byte has a scale in its low half and a minimum in its high one.
#[inline(always)]
fn q2_k_scales(block: &[u8], halves: Halves) -> [[f32; 16]; 2] {
    let scale_unit = halves.read(block, 80);
    let minimum_unit = halves.read(block, 82);
    [from_fn(|i| scale_unit * f32::from(block[i] & 15)), from_fn(|i| minimum_unit * f32::from(block[i] >> 4))]
}

/// Sixteen scales of six bits, stored with 32 added. Eight bytes hold their low four bits, and four bytes the rest.
#[inline(always)]
fn q3_k_scales(block: &[u8], halves: Halves) -> [f32; 16] {
    let unit = halves.read(block, 108);
    let words: [u32; 3] = bytemuck::pod_read_unaligned(&block[96..108]);
    let joined: [u32; 4] = from_fn(|i| {
        let low = words[i % 2] >> (i / 2 * 4) & 0x0f0f_0f0f;
        let high = words[2] >> (2 * i) & 0x0303_0303;
        low | high << 4
    });
    bytemuck::cast::<_, [i8; 16]>(joined).map(|scale| unit * f32::from(scale - 32))
}

/// Eight scales and eight minimums of six bits each, in twelve bytes.
#[inline(always)]
fn k_scales(block: &[u8], halves: Halves) -> [[f32; 8]; 2] {
    let units = [halves.read(block, 0), halves.read(block, 2)];
    let word = |at: usize| u32::from_le_bytes(from_fn(|i| block[at + i]));
    let part = |kind: usize| {
        let (first, rest) = (word(4 + 4 * kind), word(12) >> (4 * kind));
        let later = rest & 0x0f0f_0f0f | (first & 0xc0c0_c0c0) >> 2;
        (u64::from(first & 0x3f3f_3f3f) | u64::from(later) << 32).to_le_bytes()
    };
    [part(0).map(|x| units[0] * f32::from(x)), part(1).map(|x| units[1] * f32::from(x))]
}

/// Sixteen scales of a signed byte each.
#[inline(always)]
fn q6_k_scales(block: &[u8], halves: Halves) -> [f32; 16] {
    let unit = halves.read(block, 208);
    from_fn(|i| unit * f32::from(block[192 + i] as i8))
}

/// Eight scales of six bits, stored with 32 added. Two bytes hold their high two bits, and four bytes the rest.
#[inline(always)]
fn iq4_xs_scales(block: &[u8], halves: Halves) -> [f32; 8] {
    let unit = halves.read(block, 0);
    from_fn(|i| {
        let low = block[4 + i / 2] >> (i % 2 * 4) & 15;
        let high = block[2 + i / 4] >> (i % 4 * 2) & 3;
        unit * f32::from((low | high << 4) as i8 - 32)
    })
}

/// Two to the power of the exponent less 128: half of the E8M0 scale, because the codebook's values are doubled.
/// The two smallest are subnormal. GGUF reads 255 as a power like any other, though E8M0 makes it a NaN.
#[inline(always)]
pub(crate) fn mxfp4_scale(exponent: u8) -> f32 {
    static SCALES: [f32; 256] = {
        let (mut table, mut exponent) = ([0.0; 256], 0);
        while exponent < 256 {
            table[exponent as usize] =
                f32::from_bits(if exponent < 2 { 1 << (21 + exponent) } else { (exponent - 1) << 23 });
            exponent += 1;
        }
        table
    };
    SCALES[usize::from(exponent)]
}
