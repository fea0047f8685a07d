//! One pass of a reduction: it combines groups of neighbours along the middle of `[outer, len, inner]`.
//!
//! Integers are read in their own width, and half types are widened a block at a time.

use std::slice::Chunks;

use bytemuck::{Pod, cast_slice_mut};

use crate::devices::cpu::columns::{SPAN, merge, rows_per_span, transpose};
use crate::devices::cpu::lanes::{LANES, accumulate, fold};
use crate::devices::cpu::pieces::{BLOCK, Reader, Spare};
use crate::devices::cpu::pool;
use crate::devices::cpu::simd::vectorized;
use crate::devices::cpu::view::View;
use crate::ops::ReduceOp;
use crate::{DType, Result};

/// How many values one pass combines along a row, where they are spread over lanes.
const ROW_FAN: usize = 2048;
/// How many spans of rows it combines down a column.
const COLUMN_FAN: usize = 128;

/// The dtype of a pass's results. No group of bytes is long enough to overflow an `i32`.
pub(super) fn total_dtype(op: ReduceOp, dtype: DType) -> DType {
    match op {
        _ if dtype.is_float() => DType::F32,
        ReduceOp::Sum if dtype.size() == 1 => DType::I32,
        ReduceOp::Sum => DType::I64,
        _ => dtype,
    }
}

/// `x`, or NaN if `other` is. Written with `if`, it would compile to masked stores, which are slow on some processors.
#[inline(always)]
fn or_nan(x: f32, other: f32) -> f32 {
    f32::from_bits(x.to_bits() | (u32::from(other.is_nan()).wrapping_neg() >> 1))
}

pub(super) struct Pass {
    outer: usize,
    len: usize,
    inner: usize,
    /// The rows in a group. The last group of a slab may have fewer.
    fan: usize,
    /// The groups in a slab, which is the length that the pass leaves.
    pub groups: usize,
}

impl Pass {
    pub(super) fn new([outer, len, inner]: [usize; 3]) -> Self {
        let fan = len.min(if inner == 1 { ROW_FAN } else { COLUMN_FAN * rows_per_span(len, inner) });
        Self { outer, len, inner, fan, groups: len.div_ceil(fan) }
    }

    pub(super) fn results(&self) -> usize {
        self.outer * self.groups * self.inner
    }

    /// Fills `out` with values of the [`total_dtype`].
    pub(super) fn run(&self, op: ReduceOp, x: View, out: &mut [u8]) -> Result<()> {
        #[cfg(target_arch = "x86_64")]
        if let (ReduceOp::Sum | ReduceOp::Mean, 1) = (op, self.inner)
            && let Some(rows) = super::half_rows::HalfRows::new(x.dtype, self.len)
        {
            return self.for_each_block(&Reader::stored(x)?, cast_slice_mut(out), |groups, out| {
                groups.zip(out).for_each(|(group, out)| *out = rows.sum(group));
            });
        }
        macro_rules! integers {
            ($stored:ty, $sum:ty) => {{
                let x = Reader::<$stored>::stored(x)?;
                match op {
                    ReduceOp::Max => self.combine(&x, <$stored>::MIN, Ord::max, out),
                    ReduceOp::Min => self.combine(&x, <$stored>::MAX, Ord::min, out),
                    _ => self.combine(&x, 0, <$sum>::wrapping_add, out),
                }
            }};
        }
        match x.dtype {
            DType::Bool | DType::U8 => integers!(u8, i32),
            DType::I8 => integers!(i8, i32),
            DType::I32 => integers!(i32, i64),
            DType::I64 => integers!(i64, i64),
            DType::F32 | DType::F16 | DType::BF16 => {
                let x = Reader::<f32>::new(x)?;
                match op {
                    ReduceOp::Max => {
                        self.combine(&x, f32::NEG_INFINITY, |a, b| or_nan(if b > a { b } else { a }, b), out)
                    }
                    ReduceOp::Min => self.combine(&x, f32::INFINITY, |a, b| or_nan(if b < a { b } else { a }, b), out),
                    _ => self.combine(&x, 0f32, |a, b| a + b, out),
                }
            }
        }
    }

    fn combine<T: Pod + Sync, A: Total<T>>(
        &self,
        x: &Reader<T>,
        start: A,
        combine: impl Combine<A>,
        out: &mut [u8],
    ) -> Result<()> {
        let combiner = Combiner { start, combine };
        let out = cast_slice_mut(out);
        let group = self.fan * self.inner;
        let is_small = if self.inner == 1 { group < LANES } else { self.inner < 16 && group < SPAN };
        if is_small {
            self.by_small_slabs(x, combiner, out)
        } else if group <= COLUMN_FAN * SPAN {
            self.by_groups(x, combiner, out)
        } else {
            self.by_strips(x, combiner, out)
        }
    }

    fn work(&self) -> usize {
        self.outer * self.len * self.inner
    }

    /// The row, counted through all the slabs, at which a group starts.
    fn first_row(&self, group: usize) -> usize {
        group / self.groups * self.len + group % self.groups * self.fan
    }

    /// Transposes many slabs together, so that there is a lane for each.
    fn by_small_slabs<T: Pod + Sync, A: Total<T>>(
        &self,
        x: &Reader<T>,
        combiner: Combiner<A, impl Combine<A>>,
        out: &mut [A],
    ) -> Result<()> {
        let Self { len, inner, .. } = *self;
        let slab = len * inner;
        let block_slabs = (BLOCK / 2 / slab).next_multiple_of(8);
        let piece_slabs = pool::per_piece(2 * slab).next_multiple_of(block_slabs);
        pool::try_for_each(2 * self.work(), out.chunks_mut(piece_slabs * inner).enumerate(), |(piece, out)| {
            let [mut spare, mut tile] = [Spare::new(), Spare::new()];
            let mut totals = Spare::new();
            for (block, out) in out.chunks_mut(block_slabs * inner).enumerate() {
                let slabs = out.len() / inner;
                let tile = tile.take(slabs * slab)?;
                transpose(
                    x.get((piece * piece_slabs + block * block_slabs) * slab, tile.len(), &mut spare)?,
                    slab,
                    tile,
                );
                if inner == 1 {
                    combiner.columns(tile, out);
                } else {
                    let totals = totals.take(out.len())?;
                    combiner.columns(tile, totals);
                    transpose(totals, slabs, out);
                }
            }
            Ok(())
        })
    }

    /// Reads whole groups, which lie one after another. `task` gets a few of them at a time, and their results.
    fn for_each_block<T: Pod + Sync, A: Send>(
        &self,
        x: &Reader<T>,
        out: &mut [A],
        task: impl Fn(Chunks<T>, &mut [A]) + Sync,
    ) -> Result<()> {
        let Self { len, inner, fan, groups, .. } = *self;
        let block_groups = if groups == 1 { (BLOCK / (len * inner)).max(1) } else { 1 };
        let piece_groups = pool::per_piece(fan * inner).next_multiple_of(block_groups);
        pool::try_for_each(self.work(), out.chunks_mut(piece_groups * inner).enumerate(), |(piece, out)| {
            let mut spare = Spare::new();
            for (block, out) in out.chunks_mut(block_groups * inner).enumerate() {
                let first = piece * piece_groups + block * block_groups;
                let [start, end] = [first, first + out.len() / inner].map(|group| self.first_row(group) * inner);
                task(x.get(start, end - start, &mut spare)?.chunks(fan * inner), out);
            }
            Ok(())
        })
    }

    /// Combines a group at a time. Narrow rows are taken several to a span.
    fn by_groups<T: Pod + Sync, A: Total<T>>(
        &self,
        x: &Reader<T>,
        combiner: Combiner<A, impl Combine<A>>,
        out: &mut [A],
    ) -> Result<()> {
        let inner = self.inner;
        let span = inner * rows_per_span(self.len, inner);
        self.for_each_block(x, out, |groups, out| {
            if inner == 1 {
                vectorized!(for (group, out) in groups.zip(out) {
                    *out = combiner.row(group);
                });
            } else if span == inner {
                groups.zip(out.chunks_mut(inner)).for_each(|(group, out)| combiner.columns(group, out));
            } else {
                let totals = &mut [combiner.start; SPAN][..span];
                for (group, out) in groups.zip(out.chunks_mut(inner)) {
                    combiner.columns(group, totals);
                    vectorized!(merge(totals, inner, combiner.combine));
                    out.copy_from_slice(&totals[..inner]);
                }
            }
        })
    }

    /// Reads a strip of a wide group's columns at a time.
    fn by_strips<T: Pod + Sync, A: Total<T>>(
        &self,
        x: &Reader<T>,
        combiner: Combiner<A, impl Combine<A>>,
        out: &mut [A],
    ) -> Result<()> {
        let inner = self.inner;
        let width = pool::per_piece(self.fan).clamp(BLOCK / 4, BLOCK).next_multiple_of(SPAN);
        let strips = out.chunks_mut(inner).enumerate().flat_map(|(group, out)| {
            out.chunks_mut(width).enumerate().map(move |(strip, out)| (group, strip * width, out))
        });
        pool::try_for_each(self.work(), strips, |(group, column, out)| {
            let [a, b, c, d] = &mut std::array::from_fn(|_| Spare::new());
            let width = out.len();
            let end = self.first_row(group + 1);
            let mut next = self.first_row(group);
            out.fill(combiner.start);
            while next + 4 <= end {
                let at = |row: usize| (next + row) * inner + column;
                let rows = [
                    x.get(at(0), width, a)?,
                    x.get(at(1), width, b)?,
                    x.get(at(2), width, c)?,
                    x.get(at(3), width, d)?,
                ];
                vectorized!(combiner.add_four(out, rows));
                next += 4;
            }
            for row in next..end {
                let row = x.get(row * inner + column, width, a)?;
                vectorized!(combiner.add(out, row));
            }
            Ok(())
        })
    }
}

/// A type that values of `T` are combined in.
trait Total<T>: Pod + Send + Sync + From<T> {}

impl<T, A: Pod + Send + Sync + From<T>> Total<T> for A {}

trait Combine<A>: Fn(A, A) -> A + Copy + Sync {}

impl<A, F: Fn(A, A) -> A + Copy + Sync> Combine<A> for F {}

#[derive(Clone, Copy)]
struct Combiner<A, F> {
    /// It does not change a total that it is combined with.
    start: A,
    combine: F,
}

impl<A: Copy, F: Combine<A>> Combiner<A, F> {
    #[inline(always)]
    fn row<T: Copy + Into<A>>(self, row: &[T]) -> A {
        match size_of::<T>() {
            // The order of integers does not matter, and for bytes the compiler picks a better one.
            1 => row.iter().fold(self.start, |total, &x| (self.combine)(total, x.into())),
            _ => fold([row], self.start, |[x]| x.into(), self.combine),
        }
    }

    #[inline(always)]
    fn add<T: Copy + Into<A>>(self, totals: &mut [A], row: &[T]) {
        accumulate(totals, [row], |[x]| x.into(), self.combine);
    }

    /// Taking rows together saves most of the loads and stores of the totals.
    #[inline(always)]
    fn add_four<T: Copy + Into<A>>(self, totals: &mut [A], rows: [&[T]; 4]) {
        let combine = self.combine;
        let term = |[a, b, c, d]: [T; 4]| combine(combine(a.into(), b.into()), combine(c.into(), d.into()));
        accumulate(totals, rows, term, combine);
    }

    /// Combines each column of a matrix that is as wide as `totals`. Its last row may be cut short.
    fn columns<T: Copy + Into<A>>(self, matrix: &[T], totals: &mut [A]) {
        let width = totals.len();
        vectorized! {
            totals.fill(self.start);
            let mut rest = matrix;
            while let Some(rows) = rest.split_off(..4 * width) {
                self.add_four(totals, [rows, &rows[width..], &rows[2 * width..], &rows[3 * width..]]);
            }
            for row in rest.chunks(width) {
                self.add(&mut totals[..row.len()], row);
            }
        }
    }
}
