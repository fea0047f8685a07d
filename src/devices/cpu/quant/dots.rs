//! The product for few rows of input, where reading the weights is most of the work.
//!
//! Each half of a vector runs along the sum for one of two rows of weights. The common GGUF formats go from memory
//! straight to registers, and other schemes are unpacked a row at a time.

use std::array::from_fn;

use bytemuck::{cast, cast_slice, pod_read_unaligned};

use super::super::simd::prefetch;
use super::integers::{Instructions, Kernel, Shorts, Step};
use super::product::Tile;
use crate::quant::unpack::{iq4_xs_scales, k_scales, mxfp4_scale, q2_k_scales, q3_k_scales, q6_k_scales};
use crate::quant::{Format, Gguf, Halves, codebook};

/// How many bytes ahead weights are asked for. The hardware stops fetching at the end of each page.
const AHEAD: usize = 3072;

pub(super) struct Dots<'a, const STEPS: usize>(pub Tile<'a, STEPS>);

impl<const STEPS: usize> Kernel for Dots<'_, STEPS> {
    #[inline(always)]
    fn run<I: Instructions>(self, cpu: I) {
        let halves = Halves::table();
        // Takes a block's scales and minimums, and one of the steps of two blocks' codes.
        macro_rules! direct {
            ($format:ident, |$block:ident| $scales:expr, |$blocks:ident, $step:ident| $codes:expr) => {
                self.direct::<{ Gguf::$format.block().1 }, { Gguf::$format.block().0 / 16 }, _, I>(
                    cpu,
                    #[inline(always)]
                    |$block| $scales,
                    #[inline(always)]
                    |$blocks, $step| $codes,
                )
            };
        }
        match (self.0.weights.scheme.0, STEPS) {
            (Format::Gguf(Gguf::Q8_0), 2) => {
                direct!(Q8_0, |block| ([halves.read(block, 0)], None), |blocks, step| blocks.bytes(2 + 16 * step))
            }
            (Format::Gguf(Gguf::Q4_0), 2) => direct!(Q4_0, |block| ([halves.read(block, 0)], None), |blocks, step| {
                cpu.add(blocks.nibbles(2, step), cpu.repeat([-8; 2]))
            }),
            (Format::Gguf(Gguf::Q5_0), 2) => direct!(Q5_0, |block| ([halves.read(block, 0)], None), |blocks, step| {
                cpu.add_unless(blocks.nibbles(6, step), blocks.bits(2 + 2 * step), -16)
            }),
            (Format::Gguf(Gguf::Q2_K), 1) => {
                direct!(Q2_K, |block| with_minimums(q2_k_scales(block, halves)), |blocks, step| {
                    blocks.two_bits(16, step, 0)
                })
            }
            (Format::Gguf(Gguf::Q3_K), 1) => {
                direct!(Q3_K, |block| (q3_k_scales(block, halves), None), |blocks, step| {
                    let high = cpu.field(blocks.bytes(step % 2 * 16), step / 2, 1, 2);
                    cpu.add(cpu.add(blocks.two_bits(32, step, 0), high), cpu.repeat([-4; 2]))
                })
            }
            (Format::Gguf(Gguf::Q4_K), 2) => {
                direct!(Q4_K, |block| with_minimums(k_scales(block, halves)), |blocks, step| blocks
                    .nibbles(16 + step / 4 * 32 + step % 2 * 16, step / 2 % 2))
            }
            (Format::Gguf(Gguf::Q5_K), 2) => {
                direct!(Q5_K, |block| with_minimums(k_scales(block, halves)), |blocks, step| {
                    let high = cpu.field(blocks.bytes(16 + step % 2 * 16), step / 2, 1, 4);
                    cpu.add(blocks.nibbles(48 + step / 4 * 32 + step % 2 * 16, step / 2 % 2), high)
                })
            }
            (Format::Gguf(Gguf::Q6_K), 1) => {
                direct!(Q6_K, |block| (q6_k_scales(block, halves), None), |blocks, step| {
                    let low = blocks.nibbles(step / 8 * 64 + step % 4 * 16, step / 4 % 2);
                    cpu.add(cpu.add(low, blocks.two_bits(128, step, 4)), cpu.repeat([-32; 2]))
                })
            }
            (Format::Gguf(Gguf::IQ4_NL), 2) => {
                direct!(IQ4_NL, |block| ([halves.read(block, 0)], None), |blocks, step| {
                    cpu.look_up(blocks.nibbles(2, step), &codebook::IQ4)
                })
            }
            (Format::Gguf(Gguf::IQ4_XS), 2) => {
                direct!(IQ4_XS, |block| (iq4_xs_scales(block, halves), None), |blocks, step| {
                    cpu.look_up(blocks.nibbles(8 + step / 2 * 16, step % 2), &codebook::IQ4)
                })
            }
            (Format::Gguf(Gguf::MXFP4), 2) => direct!(MXFP4, |block| ([mxfp4_scale(block)], None), |blocks, step| {
                cpu.look_up(blocks.nibbles(1, step), &codebook::MXFP4)
            }),
            _ => self.unpacking(cpu),
        }
    }
}

#[inline(always)]
fn with_minimums<const GROUPS: usize>(
    [scales, minimums]: [[f32; GROUPS]; 2],
) -> ([f32; GROUPS], Option<[f32; GROUPS]>) {
    (scales, Some(minimums))
}

/// A block of each of two rows.
#[derive(Clone, Copy)]
struct Blocks<'a, I, const BYTES: usize>(I, [&'a [u8; BYTES]; 2]);

impl<I: Instructions, const BYTES: usize> Blocks<'_, I, BYTES> {
    #[inline(always)]
    fn bytes(self, at: usize) -> Shorts {
        let Self(cpu, [a, b]) = self;
        cpu.widen([&a[at..].as_chunks().0[0], &b[at..].as_chunks().0[0]])
    }

    /// The bytes' low halves, numbered 0, or their high ones.
    #[inline(always)]
    fn nibbles(self, at: usize, number: usize) -> Shorts {
        self.0.field(self.bytes(at), 4 * number, 15, 0)
    }

    /// One step's two-bit fields, shifted left by `up`. Of the 64 bytes from `at`, each 32 hold four runs of codes.
    #[inline(always)]
    fn two_bits(self, at: usize, step: usize, up: usize) -> Shorts {
        self.0.field(self.bytes(at + step / 8 * 32 + step % 2 * 16), step / 2 % 4 * 2, 3, up)
    }

    #[inline(always)]
    fn bits(self, at: usize) -> [u16; 2] {
        self.1.map(|block| u16::from_le(pod_read_unaligned(&block[at..at + 2])))
    }
}

impl<const STEPS: usize> Dots<'_, STEPS> {
    /// The tile's rows two at a time, each pair with its first column. An odd last row is paired with itself.
    #[inline(always)]
    fn pairs(&self) -> impl Iterator<Item = (usize, [usize; 2])> + use<STEPS> {
        let (first, end) = (self.0.rows.start, self.0.rows.end);
        (first..end).step_by(2).map(move |row| (row - first, [row, (row + 1).min(end - 1)]))
    }

    /// Writes the results for a pair of rows, from their lanes' totals and what their minimums take away.
    #[inline(always)]
    fn finish(&mut self, input: usize, column: usize, totals: [[f32; 8]; 2], taken: [[f32; 8]; 2]) {
        for (out, (totals, taken)) in self.0.out.row(input)[column..].iter_mut().zip(totals.iter().zip(taken)) {
            let x: [f32; 8] = from_fn(|i| totals[i] - taken[i]);
            *out = ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
        }
    }

    #[inline(always)]
    fn direct<const BYTES: usize, const LENGTH: usize, const GROUPS: usize, I: Instructions>(
        mut self,
        cpu: I,
        scales_of: impl Fn(&[u8; BYTES]) -> ([f32; GROUPS], Option<[f32; GROUPS]>),
        codes_of: impl Fn(Blocks<I, BYTES>, usize) -> Shorts,
    ) {
        let (x, weights) = (self.0.x, self.0.weights);
        for input in self.0.inputs.clone() {
            let (codes, scales, sums) = x.part::<STEPS>(input, 1);
            let groups = scales.as_chunks::<GROUPS>().0.iter().zip(sums.as_chunks::<GROUPS>().0);
            let inputs = codes.as_chunks::<LENGTH>().0.iter().zip(groups);
            for (column, [a, b]) in self.pairs() {
                let (a, b) = (weights.row(a).as_chunks::<BYTES>().0, weights.row(b).as_chunks::<BYTES>().0);
                let (mut totals, mut taken, mut next) = ([0.0; 16], [[0.0; 8]; 2], a.as_flattened().as_ptr());
                for ((a, b), (codes, (scales, sums))) in a.iter().zip(b).zip(inputs.clone()) {
                    // Memory is asked for in its own order, though the two rows are read side by side.
                    prefetch(next, AHEAD..AHEAD + 2 * BYTES);
                    next = next.wrapping_add(2 * BYTES);
                    let own = [scales_of(a), scales_of(b)];
                    for (group, (codes, &scale)) in codes.as_chunks::<STEPS>().0.iter().zip(scales).enumerate() {
                        let mut sums = [0; 16];
                        for (step, &codes) in codes.iter().enumerate() {
                            let weights = codes_of(Blocks(cpu, [a, b]), group * STEPS + step);
                            sums = cpu.multiply(sums, cpu.join([codes; 2]), weights);
                        }
                        let own = cpu.join([[own[0].0[group]; 8], [own[1].0[group]; 8]]);
                        totals = cpu.settle(totals, sums, own, scale);
                    }
                    for (taken, (_, minimums)) in taken.iter_mut().zip(&own) {
                        if let Some(minimums) = minimums {
                            take(taken, sums, minimums);
                        }
                    }
                }
                self.finish(input, column, cast(totals), taken);
            }
        }
    }

    #[inline(always)]
    fn unpacking(mut self, cpu: impl Instructions) {
        let (x, weights, mut rows) = (self.0.x, self.0.weights, [self.0.unpacked(), self.0.unpacked()]);
        for (column, numbers) in self.pairs() {
            for (number, row) in numbers.into_iter().zip(&mut rows) {
                let bytes = weights.row(number);
                prefetch(bytes.as_ptr(), AHEAD..AHEAD + bytes.len());
                weights.read(number, row);
            }
            let [a, b] = rows
                .each_ref()
                .map(|row| cast_slice::<_, Step>(&row.codes).as_chunks::<STEPS>().0.iter().zip(&row.scales));
            for input in self.0.inputs.clone() {
                let (codes, scales, sums) = x.part::<STEPS>(input, 1);
                let (mut totals, mut taken) = ([0.0; 16], [[0.0; 8]; 2]);
                let groups = codes.as_chunks::<STEPS>().0.iter().zip(scales);
                for ((codes, &scale), (a, b)) in groups.zip(a.clone().zip(b.clone())) {
                    let mut sums = [0; 16];
                    for (step, &codes) in codes.iter().enumerate() {
                        sums = cpu.multiply(sums, cpu.join([codes; 2]), cpu.join([a.0[step], b.0[step]]));
                    }
                    totals = cpu.settle(totals, sums, cpu.join([[*a.1; 8], [*b.1; 8]]), scale);
                }
                if weights.scheme.has_minimums() {
                    taken.iter_mut().zip(&rows).for_each(|(taken, row)| take(taken, sums, &row.minimums));
                }
                self.finish(input, column, cast(totals), taken);
            }
        }
    }
}

/// Adds each group's minimum times the sum of its inputs to one of the lanes.
#[inline(always)]
fn take(taken: &mut [f32; 8], sums: &[f32], minimums: &[f32]) {
    for (sums, minimums) in sums.chunks(8).zip(minimums.chunks(8)) {
        (0..sums.len()).for_each(|i| taken[i] += sums[i] * minimums[i]);
    }
}
