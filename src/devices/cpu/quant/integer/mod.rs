//! Products whose sums run along the rows of packed weights, as sums of integers.
//!
//! The input is rounded to 16 bits, with a scale for each group. Its error is far below the weights'. Each group's
//! integer sum is exact, and the groups are scaled and added in order. So a result depends neither on the instructions
//! nor on the other rows of the input.
//!
//! The lanes of a vector are rows of weights: a *strip*. Nothing is summed across lanes.

mod dots;
mod gguf;
mod instructions;
mod panels;
mod plain;
mod rounded;
mod strips;
#[cfg(test)]
mod tests;

use std::ops::Range;

use bytemuck::{Pod, bytes_of, cast_slice};

use self::instructions::Instructions;
use self::rounded::{BAND, Rounded};
use self::strips::{AHEAD, Sink, Strip};
use super::Rows;
use crate::devices::cpu::matrix::MatrixMut;
use crate::devices::cpu::pool;
use crate::devices::cpu::simd::prefetch;
use crate::devices::cpu::view::Scratch;
use crate::quant::{Code, Format};
use crate::{Result, Scheme};

/// The most rows of input in a tile.
const TILE_INPUTS: usize = 32 * BAND;
/// The least and the most work in a tile, in products. Long runs of memory are quicker to read.
const TILE_WORK: [usize; 2] = [1 << 18, 1 << 22];

/// Writes `x` times the transpose of `weights`, whose rows must not be empty, with the best instructions allowed.
pub(super) fn product(x: &[f32], weights: Rows, out: &mut [f32]) -> Result<()> {
    #[cfg(target_arch = "x86_64")]
    {
        use self::instructions::x86::{Avx2, Avx512, Avx512Vnni, AvxVnni, Pairs, Ymm, Zmm};
        use crate::devices::cpu::simd::{self, Level};

        let level = simd::chosen()?;
        let (allows_256, allows_512) = (level != Level::Portable, level == Level::Avx512);
        if allows_512 && let Some(pairs) = Avx512Vnni::detect() {
            return product_on(Zmm(pairs), x, weights, out);
        } else if allows_512 && let Some(pairs) = Avx512::detect() {
            return product_on(Zmm(pairs), x, weights, out);
        } else if allows_256 && let Some(pairs) = AvxVnni::detect() {
            return product_on(Ymm(pairs), x, weights, out);
        } else if allows_256 && let Some(pairs) = Avx2::detect() {
            return product_on(Ymm(pairs), x, weights, out);
        }
    }
    #[cfg(target_arch = "aarch64")]
    match instructions::neon::Neon::detect() {
        Some(cpu) => product_on(cpu, x, weights, out),
        None => product_on(instructions::neon::Neon::BASELINE, x, weights, out),
    }
    #[cfg(not(target_arch = "aarch64"))]
    product_on(instructions::portable::Portable, x, weights, out)
}

fn product_on<I: Instructions>(cpu: I, x: &[f32], rows: Rows, out: &mut [f32]) -> Result<()> {
    let (m, n, k) = (x.len() / rows.width, rows.count, rows.width);
    let panel = panels::STRIPS * I::LANES;
    let weights = Weights::new(rows, panel)?;
    let x = Rounded::new(cpu, x, k, weights.grouping)?;
    // Reading a weight costs about as much as eight products with it.
    let in_row = k.saturating_mul(m.min(TILE_INPUTS) + 8);
    let in_tile = (n.saturating_mul(in_row) / 8).clamp(TILE_WORK[0], TILE_WORK[1]);
    let height = (in_tile / in_row).max(1).next_multiple_of(panel);
    let mut tiles: Vec<_> = MatrixMut::dense(out, m, n).tiles([TILE_INPUTS, height]).collect();
    // Helpers take tiles from the back. This way they too go forward in memory, and use what was prefetched.
    if pool::threads()? > 1 {
        let half = tiles.len() / 2;
        tiles[half..].reverse();
    }
    pool::try_for_each((n * k).saturating_mul(m.max(4)) / 4, tiles.into_iter(), |(out, inputs, rows)| {
        let tile = Tile { x: &x, weights: &weights, out, inputs, rows };
        weights.prefetch(tile.rows.start, panel);
        if m > 1 {
            return panels::multiply(cpu, tile);
        }
        dots::multiply(cpu, tile);
        Ok(())
    })
}

/// One thread's part of a product.
struct Tile<'a> {
    x: &'a Rounded,
    weights: &'a Weights<'a>,
    out: MatrixMut<'a>,
    inputs: Range<usize>,
    rows: Range<usize>,
}

/// Fills `out` from the start of `results`. Most often it takes them all, which needs no call to copy them.
#[inline(always)]
fn write<T: Pod>(results: &T, out: &mut [f32]) {
    let results = cast_slice(bytes_of(results));
    match out.get_mut(..results.len()) {
        Some(whole) => whole.copy_from_slice(results),
        None => out.copy_from_slice(&results[..out.len()]),
    }
}

/// How rows are cut into groups, each within one block of the weights, and what the codes of the weights mean.
#[derive(Clone, Copy)]
struct Grouping {
    /// The values in a group: 8, 16 or 32. The last group of a block or a row is padded.
    size: usize,
    /// The values after which a group must end.
    block: usize,
    /// The groups in a row.
    count: usize,
    /// The code that stands for zero.
    zero: i32,
    /// The step from one code to the next, before scaling.
    unit: f32,
    /// Which of eight neighbouring values is in each place of a step.
    order: [u8; 8],
}

impl Grouping {
    #[inline]
    fn new(scheme: Scheme, width: usize) -> Self {
        let block = scheme.block_size().unwrap_or(32);
        let (size, count) = match block % 32 {
            0 => (32, width.div_ceil(32)),
            16 => (16, 2 * width.div_ceil(32)),
            _ => (8, width / block * block.div_ceil(8) + (width % block).div_ceil(8)),
        };
        let (zero, order) = match scheme.0 {
            Format::Plain(format) => (plain::zero(format.code), plain::order(format.code)),
            Format::Gguf(format) => (gguf::zero(format), plain::order(Code::Int8)),
        };
        Self { size, block, count, zero, unit: scheme.unit(), order }
    }

    /// The steps in a group.
    #[inline]
    fn steps(self) -> usize {
        self.size / 8
    }

    /// The values in each group of a row.
    #[inline(always)]
    fn ranges(self, width: usize) -> impl Iterator<Item = Range<usize>> {
        let ranges = self.starts(0).zip(self.starts(1)).take(self.count);
        ranges.map(move |(start, end)| start.min(width)..end.min(width))
    }

    /// The first value of each group from this one on, without end.
    #[inline(always)]
    fn starts(self, group: usize) -> impl Iterator<Item = usize> {
        let in_block = self.block.div_ceil(self.size);
        let (mut block, mut offset) = (group / in_block * self.block, group % in_block * self.size);
        std::iter::repeat_with(move || {
            let start = block + offset;
            offset += self.size;
            if offset >= self.block {
                (block, offset) = (block + self.block, 0);
            }
            start
        })
    }
}

/// Packed rows that can be read in whole panels. The last few may have to be copied, to have padding after them.
struct Weights<'a> {
    grouping: Grouping,
    rows: Rows<'a>,
    /// How many rows are read where they lie.
    in_place: usize,
    /// The rest, with no gaps.
    tail: Scratch<u8>,
}

impl<'a> Weights<'a> {
    fn new(rows: Rows<'a>, panel: usize) -> Result<Self> {
        let overrun = if matches!(rows.scheme.0, Format::Plain(_)) { plain::OVERRUN } else { 0 };
        let fits = |count: &usize| (count - 1) * rows.stride + rows.len + overrun <= rows.bytes.len();
        let in_place = (1..=rows.count / panel).rev().map(|panels| panels * panel).find(fits).unwrap_or(0);
        let copied = (rows.count - in_place).next_multiple_of(panel);
        let mut tail = Scratch::new(copied * rows.len + overrun)?;
        let (taken, padding) = tail.split_at_mut((rows.count - in_place) * rows.len);
        taken.chunks_mut(rows.len).zip(in_place..).for_each(|(copy, row)| copy.copy_from_slice(rows.row(row)));
        padding.fill(0);
        Ok(Self { grouping: Grouping::new(rows.scheme, rows.width), rows, in_place, tail })
    }

    /// Asks for the start of a tile. Reading its first rows asks for the later ones.
    fn prefetch(&self, row: usize, panel: usize) {
        let first = self.rows.bytes.as_ptr().wrapping_add(row * self.rows.stride);
        prefetch(first, 0..(panel * self.rows.len).min(4 * AHEAD));
    }

    /// Hands `sink` some groups of the strip that starts at this row.
    #[inline(always)]
    fn read<I: Instructions, S: Sink<I>>(&self, cpu: I, row: usize, groups: Range<usize>, sink: S) -> S {
        let Self { rows, grouping, .. } = self;
        let strip = match row.checked_sub(self.in_place) {
            None => Strip::new(cpu, &rows.bytes[row * rows.stride..], rows.stride),
            Some(row) => Strip::new(cpu, &self.tail[row * rows.len..], rows.len),
        };
        match rows.scheme.0 {
            Format::Plain(format) => plain::read(strip, format, rows.width, *grouping, groups, sink),
            Format::Gguf(format) => {
                gguf::read(strip, format, groups.start * grouping.size..groups.end * grouping.size, sink)
            }
        }
    }
}
