//! The product by blocks: a block of `b` stays in the L2 cache, and strips of `a` pass over it from L1.
//!
//! An operand is copied, a block or a strip at a time, only if the kernel cannot read it well where it lies.

use std::ops::Range;

use super::super::simd::prefetch;
use super::super::vectors::Vectors;
use super::copy::{copy, transpose, widen};
use super::kernel::{self, Ahead, Panels, ROWS, Scaling, panel_width};
use super::product::{Workspace, aligned};
use super::{Matrix, MatrixMut, Offsets, ranges, with_float};
use crate::devices::interrupt;
use crate::ops::DType;

/// The most terms that are summed in one go.
const DEPTH: usize = 384;
/// The rows of `a` that are transposed together, if it lies by columns or if the result is transposed.
const GROUP: usize = 8 * ROWS;
/// The most columns in a block.
const WIDTH: usize = 1024;
/// With up to so many rows in `a`, the time goes in reading `b`, and a few of its rows at a time are read to their end.
const FEW_ROWS: usize = 12;
const SHALLOW_DEPTH: usize = 16;
/// A `b` that spans no more elements than this stays in the L1 cache as it is.
const SMALL: usize = 4096;

/// How the operands are read.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    /// Whether `b` is copied into panels.
    pub packs: bool,
    /// Whether both operands are copied as pairs of `bf16`.
    pub pairs: bool,
    /// The rows of `b` in a block, at most.
    pub depth: usize,
}

impl Blocks {
    #[inline(always)]
    pub(super) fn choose<V: Vectors>(cpu: V, a: &Matrix, b: &Matrix) -> Self {
        let has_few_rows = a.shape[0] <= FEW_ROWS;
        let pairs = V::MAY_HAVE_PAIRS && a.fits_bf16 && b.fits_bf16 && !has_few_rows && cpu.uses_pairs();
        let is_cached = match b.offsets[0] {
            Offsets::Strided(stride) => b.shape[0] * stride <= SMALL || stride <= panel_width::<V>(),
            Offsets::Listed(_) => true,
        };
        let streams = has_few_rows && !is_cached && b.lies_by_rows() && b.shape[1] >= 128;
        let is_worth_packing = !has_few_rows && (!is_cached || b.dtype != DType::F32);
        let packs = pairs || is_worth_packing || !Panels::fit_in_place::<V>(b);
        Self { packs, pairs, depth: if streams { SHALLOW_DEPTH } else { DEPTH } }
    }

    /// Whether the kernel can take the whole product as it lies, in one block.
    #[inline(always)]
    pub(super) fn are_needless(self, a: &Matrix, b: &Matrix) -> bool {
        !self.packs && a.has_f32_rows() && a.shape[0] <= 2 * GROUP && b.shape[0] <= self.depth && b.shape[1] <= WIDTH
    }
}

/// The product of operands for which [`Blocks::are_needless`].
#[inline(always)]
pub(super) fn in_place<V: Vectors>(cpu: V, out: &mut MatrixMut, a: &Matrix, b: &Matrix, scaling: Scaling) {
    let panels = Panels::in_place::<V>(b);
    for rows in ranges(a.shape[0], ROWS) {
        let mut out = out.part(rows.clone(), 0..b.shape[1]);
        kernel::pass(cpu, &mut out, &a.rows(rows), &panels, scaling, Ahead::NOTHING);
    }
}

/// A product that is not empty.
pub(super) struct Product<'a, V> {
    pub cpu: V,
    pub a: Matrix<'a>,
    pub b: Matrix<'a>,
    pub blocks: Blocks,
    /// Whether the output is the transpose of `a * b`.
    pub is_transposed: bool,
}

impl<V: Vectors> Product<'_, V> {
    pub(super) fn run(&self, out: &mut MatrixMut, scaling: Scaling, workspace: &mut Workspace) {
        let even = |total: usize, most: usize| total.div_ceil(total.div_ceil(most));
        let [k, n] = self.b.shape;
        let unit = panel_width::<V>();
        let depth = even(k, self.blocks.depth).next_multiple_of(4);
        let width = even(n, (V::CACHED / depth).min(WIDTH) / unit * unit).next_multiple_of(unit);
        let Workspace { panels, strips, sums } = workspace;
        for columns in ranges(n, width) {
            for terms in ranges(k, depth) {
                let scaling = Scaling { add: scaling.add || terms.start > 0, ..scaling };
                let a = self.a.columns(terms.clone());
                let b = self.b.rows(terms.clone()).columns(columns.clone());
                let b = if self.blocks.packs { self.pack(&b, panels) } else { Panels::in_place::<V>(&b) };
                for rows in ranges(a.shape[0], GROUP) {
                    // Shallow blocks are too quick to give way after each.
                    if (rows.start > 0 || terms.start % DEPTH < depth) && !interrupt::proceeds() {
                        return;
                    }
                    if !self.is_transposed {
                        let mut out = out.part(rows.clone(), columns.clone());
                        self.multiply_group(&mut out, &a, rows, &b, scaling, strips);
                        continue;
                    }
                    let sums = aligned(sums, rows.len() * width);
                    let mut group = MatrixMut::dense(sums, rows.len(), width);
                    let mut group = group.part(0..rows.len(), 0..columns.len());
                    self.multiply_group(&mut group, &a, rows.clone(), &b, Scaling { add: false, ..scaling }, strips);
                    let group = Matrix::dense(sums, rows.len(), width).columns(0..columns.len());
                    let mut out = out.part(columns.clone(), rows);
                    match scaling.add {
                        true => transpose::<V, true>(self.cpu, &group, &mut out),
                        false => transpose::<V, false>(self.cpu, &group, &mut out),
                    }
                }
            }
        }
    }

    /// Multiplies up to [`GROUP`] rows of `a` by the panels.
    fn multiply_group(
        &self,
        out: &mut MatrixMut,
        a: &Matrix,
        group: Range<usize>,
        b: &Panels,
        scaling: Scaling,
        memory: &mut Vec<f32>,
    ) {
        let is_ready = a.has_f32_rows() && !self.blocks.pairs;
        let width = out.shape[1];
        for part in ranges(group.len(), if a.lies_by_rows() && !is_ready { ROWS } else { GROUP }) {
            let first = group.start + part.start;
            let source = a.rows(first..first + part.len());
            let strips = if is_ready { source } else { self.copy_strips(&source, memory) };
            for rows in ranges(part.len(), ROWS) {
                let ahead = Ahead::rows(a, first + rows.end, self.blocks.pairs);
                let mut out = out.part(part.start + rows.start..part.start + rows.end, 0..width);
                kernel::pass(self.cpu, &mut out, &strips.rows(rows), b, scaling, ahead);
            }
        }
    }

    fn copy_strips<'m>(&self, a: &Matrix, memory: &'m mut Vec<f32>) -> Matrix<'m> {
        let [rows, terms] = a.shape;
        // An odd number of cache lines, so that the rows do not compete for the same places in the cache.
        let stride = (terms + 1).next_multiple_of(16) | 16;
        let memory = aligned(memory, rows * stride);
        copy(self.cpu, a, &mut MatrixMut::dense(memory, rows, stride).part(0..rows, 0..terms));
        if !self.blocks.pairs {
            return Matrix::dense(memory, rows, stride).columns(0..terms);
        }
        self.cpu.enter(
            #[inline(always)]
            || {
                for row in memory.chunks_exact_mut(stride) {
                    row[terms] = 0.0;
                    pair_neighbors(&mut row[..(terms + 1).next_multiple_of(16)]);
                }
            },
        );
        Matrix::dense(memory, rows, stride).columns(0..terms.div_ceil(2))
    }

    fn pack<'m>(&self, b: &Matrix, memory: &'m mut Vec<f32>) -> Panels<'m> {
        let cpu = self.cpu;
        let [terms, n] = b.shape;
        let width = panel_width::<V>();
        // The spare row keeps the panels from competing for the same places in the cache, and completes the last pair.
        let stride = (terms + 1) * width;
        let memory = aligned(memory, n.div_ceil(width) * stride);
        if b.lies_by_rows() {
            with_float!(b.dtype, T => cpu.enter(#[inline(always)] || {
                let width = const { panel_width::<V>() };
                for term in 0..terms {
                    prefetch(b.row::<T>((term + 4).min(terms - 1)).as_ptr(), 0..n);
                    let parts = b.row::<T>(term).chunks_exact(width);
                    let rest = parts.remainder();
                    for (panel, part) in parts.enumerate() {
                        widen(cpu, part, &mut memory[panel * stride + term * width..][..width]);
                    }
                    for (vector, part) in rest.chunks(V::LANES).enumerate() {
                        cpu.store(&mut memory[n / width * stride + term * width + vector * V::LANES..], cpu.load(part));
                    }
                }
            }));
        } else {
            for (columns, panel) in ranges(n, width).zip(memory.chunks_exact_mut(stride)) {
                let mut panel = MatrixMut::dense(panel, terms, width);
                copy(cpu, &b.columns(columns.clone()), &mut panel.part(0..terms, 0..columns.len()));
            }
        }
        if !self.blocks.pairs {
            return Panels::packed(cpu, memory, b.shape, stride, false);
        }
        cpu.enter(
            #[inline(always)]
            || {
                for panel in memory.chunks_exact_mut(stride) {
                    pair_rows::<V>(panel, terms);
                }
            },
        );
        Panels::packed(cpu, memory, [terms.div_ceil(2), n], stride, true)
    }
}

/// Two values that each fit a `bf16`, in the bits of one `f32`.
#[inline(always)]
fn pair(low: f32, high: f32) -> f32 {
    f32::from_bits(low.to_bits() >> 16 | high.to_bits() & 0xffff_0000)
}

/// Fills the first half of `row`, whose length is a multiple of 16, with pairs of its values.
#[inline(always)]
fn pair_neighbors(row: &mut [f32]) {
    for group in 0..row.len() / 16 {
        let values: [f32; 16] = row.as_chunks().0[group];
        row.as_chunks_mut::<8>().0[group] = std::array::from_fn(|i| pair(values[2 * i], values[2 * i + 1]));
    }
}

/// Fills the first half of a panel, which has a spare row after its `terms`, with pairs of its rows.
#[inline(always)]
fn pair_rows<V: Vectors>(panel: &mut [f32], terms: usize) {
    let groups = panel_width::<V>() / 8;
    let panel = panel.as_chunks_mut::<8>().0;
    panel[terms * groups..].fill([0.0; 8]);
    for row in 0..terms.div_ceil(2) {
        for group in 0..groups {
            let low = panel[2 * row * groups + group];
            let high = panel[(2 * row + 1) * groups + group];
            panel[row * groups + group] = std::array::from_fn(|i| pair(low[i], high[i]));
        }
    }
}
