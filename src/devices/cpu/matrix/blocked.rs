//! The product by blocks: a block of `b` stays in the L2 cache, and strips of `a` pass over it from L1.
//!
//! An operand is copied, a block or a strip at a time, only if the kernel cannot read it well where it lies.

use std::ops::Range;

use super::super::vectors::Vectors;
use super::copy::transpose;
use super::kernel::{self, Ahead, Panels, ROWS, Scaling, panel_width};
use super::product::{Workspace, aligned};
use super::{Matrix, MatrixMut, Offsets, pack, ranges};
use crate::devices::interrupt;
use crate::ops::DType;

/// The most terms, or pairs of terms, that are summed in one go.
const DEPTH: usize = 384;
/// The rows of `a` that are transposed together, if it lies by columns or if the result is transposed.
const GROUP: usize = 8 * ROWS;
/// The most columns in a block.
const WIDTH: usize = 1024;
/// With up to so many rows in `a`, the time goes in reading `b`, and a few of its rows at a time are read to their end.
pub(in super::super) const FEW_ROWS: usize = 12;
const SHALLOW_DEPTH: usize = 16;
/// With up to so many, memory is quickest in fewer and longer runs, which the processor prefetches by itself.
const FEWEST_ROWS: usize = 2;
const LONGEST_RUN: usize = 4096;
/// A `b` that spans no more elements than this stays in the L1 cache as it is.
const SMALL: usize = 4096;

/// How the operands are read.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    /// Whether `b` is worth copying into panels. It is also copied if its last vector would end outside its buffer, but
    /// that must not sway the choice of a method: the result's bits would depend on what lies after `b`.
    pub packs: bool,
    /// Whether both operands are copied as pairs of `bf16`.
    pub pairs: bool,
    /// The rows of `b` in a block, at most.
    pub depth: usize,
    /// Whether `b` is read once, from memory, a few rows at a time.
    streams: bool,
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
        let packs = pairs || is_worth_packing || !b.lies_by_rows();
        let depth = match streams {
            true if a.shape[0] <= FEWEST_ROWS => SHALLOW_DEPTH / 2,
            true => SHALLOW_DEPTH,
            false => DEPTH << usize::from(pairs),
        };
        Self { packs, pairs, depth, streams }
    }

    /// Whether the kernel can take the whole product as it lies, in one block.
    #[inline(always)]
    pub(super) fn are_needless(self, a: &Matrix, b: &Matrix) -> bool {
        !self.packs && a.has_f32_rows() && a.shape[0] <= 2 * GROUP && b.shape[0] <= self.depth && b.shape[1] <= WIDTH
    }
}

/// The product of operands for which [`Blocks::are_needless`], if `b` can be read in place.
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
        let panel_rows = depth >> usize::from(self.blocks.pairs);
        let has_long_runs = self.blocks.streams && self.a.shape[0] <= FEWEST_ROWS;
        let widest = if has_long_runs { LONGEST_RUN } else { WIDTH };
        let width = even(n, (V::CACHED / panel_rows).min(widest) / unit * unit).next_multiple_of(unit);
        let Workspace { panels, strips, sums } = workspace;
        for columns in ranges(n, width) {
            for terms in ranges(k, depth) {
                let scaling = Scaling { add: scaling.add || terms.start > 0, ..scaling };
                let a = self.a.columns(terms.clone());
                let b = self.b.rows(terms.clone()).columns(columns.clone());
                let packs = self.blocks.packs || !Panels::fit_in_place::<V>(&b);
                let b = if packs {
                    pack::panels(self.cpu, &b, self.blocks.pairs, panels)
                } else if self.blocks.streams && !has_long_runs {
                    Panels::in_place::<V>(&b).streamed()
                } else {
                    Panels::in_place::<V>(&b)
                };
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
        let pairs = self.blocks.pairs;
        let ready = if pairs { a.as_pairs() } else { a.has_f32_rows().then_some(*a) };
        let width = out.shape[1];
        for part in ranges(group.len(), if a.lies_by_rows() && ready.is_none() { ROWS } else { GROUP }) {
            let first = group.start + part.start;
            let source = first..first + part.len();
            let strips = match ready {
                Some(ready) => ready.rows(source),
                None => pack::strips(self.cpu, &a.rows(source), pairs, memory),
            };
            for rows in ranges(part.len(), ROWS) {
                let ahead = Ahead::rows(a, first + rows.end, pairs, width.div_ceil(panel_width::<V>()));
                let mut out = out.part(part.start + rows.start..part.start + rows.end, 0..width);
                kernel::pass(self.cpu, &mut out, &strips.rows(rows), b, scaling, ahead);
            }
        }
    }
}
