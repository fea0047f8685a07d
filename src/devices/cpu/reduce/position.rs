//! The position of the first greatest or least value along a dimension, or of the first NaN.

use std::hint::select_unpredictable;

use bytemuck::cast_slice_mut;

use super::{memory_order, store_results};
use crate::devices::cpu::columns::transpose;
use crate::devices::cpu::lanes::{fold, map};
use crate::devices::cpu::number::{Number, with_number};
use crate::devices::cpu::pieces::{BLOCK, Reader, Spare};
use crate::devices::cpu::pool;
use crate::devices::cpu::simd::vectorized;
use crate::devices::cpu::view::{Out, View};
use crate::ops::ReduceOp;
use crate::{DType, Result};

/// Fewer columns than this are transposed into rows.
const FEWEST_LANES: usize = 16;
/// The columns that are searched together.
const STRIP: usize = 512;
/// A row is searched for its best value this many at a time. Rows that are no longer are transposed into columns.
const STRETCH: usize = 64;

pub(super) fn of_best(op: ReduceOp, dim: usize, x: View, out: &mut Out) -> Result<()> {
    let len = x.shape()[dim];
    let mut order = memory_order(x.layout);
    let place = order.iter().position(|&other| other == dim).expect("every dimension is listed");
    let mut inner = order[place + 1..].iter().map(|&other| x.shape()[other]).product();
    if inner < FEWEST_LANES || u32::try_from(len).is_err() {
        order[place..].rotate_left(1);
        inner = 1;
    }
    let layout = x.layout.permute(&order);
    let search_into = |out: &mut [u8]| {
        with_number!(x.dtype, C => {
            let x = Reader::<C>::new(x.with_layout(&layout))?;
            match op {
                ReduceOp::ArgMax => search(&x, len, inner, |a, b| a > b, cast_slice_mut(out)),
                _ => search(&x, len, inner, |a, b| a < b, cast_slice_mut(out)),
            }
        })
    };
    store_results(&order, DType::I64, out, search_into)
}

/// Searches the middle dimension of `[outer, len, inner]`. `beats` is a strict comparison.
fn search<C: Number>(
    x: &Reader<C>,
    len: usize,
    inner: usize,
    beats: impl Fn(C, C) -> bool + Copy + Sync,
    out: &mut [i64],
) -> Result<()> {
    let work = 2 * len * out.len();
    if inner == 1 {
        let block_rows = (BLOCK / len).clamp(1, STRIP);
        let piece_rows = pool::per_piece(2 * len).next_multiple_of(block_rows);
        return pool::try_for_each(work, out.chunks_mut(piece_rows).enumerate(), |(piece, out)| {
            let [mut spare, mut tile] = [Spare::new(), Spare::new()];
            let mut leaders = None;
            for (block, out) in out.chunks_mut(block_rows).enumerate() {
                let rows = x.get((piece * piece_rows + block * block_rows) * len, out.len() * len, &mut spare)?;
                if len <= STRETCH && out.len() >= FEWEST_LANES {
                    let tile = tile.take(rows.len())?;
                    transpose(rows, len, tile);
                    let leaders = leaders.get_or_insert_with(Leaders::new);
                    leaders.challenge(tile, 0, out.len(), beats);
                    leaders.report(out);
                } else {
                    vectorized!(for (row, out) in rows.chunks(len).zip(out) {
                        *out = search_row(row, beats) as i64;
                    });
                }
            }
            Ok(())
        });
    }
    let piece_slabs = if inner <= STRIP { pool::per_piece(2 * len * inner) } else { 1 };
    let width = inner.min(STRIP);
    let pieces = out.chunks_mut(piece_slabs * inner).enumerate().flat_map(|(piece, out)| {
        let strips = out.chunks_mut(piece_slabs * width).enumerate();
        strips.map(move |(strip, out)| (piece * piece_slabs, strip * width, out))
    });
    // Rows lie one after another only if the strip is the whole slab.
    let block_rows = if width == inner { BLOCK / width } else { 1 };
    pool::try_for_each(work, pieces, |(first_slab, column, out)| {
        let mut spare = Spare::new();
        let mut leaders = Leaders::new();
        for (slab, out) in (first_slab..).zip(out.chunks_mut(width)) {
            for first in (0..len).step_by(block_rows) {
                let count = block_rows.min(len - first) * out.len();
                let rows = x.get((slab * len + first) * inner + column, count, &mut spare)?;
                leaders.challenge(rows, first as u32, out.len(), beats);
            }
            leaders.report(out);
        }
        Ok(())
    })
}

#[inline(always)]
fn search_row<C: Number>(row: &[C], beats: impl Fn(C, C) -> bool + Copy) -> usize {
    let best = fold([row], row[0], |[x]| x, |best, x| if beats(x, best) | x.is_nan() { x } else { best });
    let wins = |x: &C| (*x == best) | x.is_nan();
    // Looking through a stretch without stopping vectorizes, so only the winner's is searched singly.
    let mut start = 0;
    while start + STRETCH < row.len() && !row[start..start + STRETCH].iter().fold(false, |found, x| found | wins(x)) {
        start += STRETCH;
    }
    start + row[start..].iter().position(wins).unwrap_or(0)
}

/// The best value so far in each column, and its row.
struct Leaders<C> {
    /// Each is kept twice, and rows take turns to read one and write the other. Editing them in place would compile to
    /// masked stores, which are slow on some processors.
    values: [[C; STRIP]; 2],
    rows: [[u32; STRIP]; 2],
    /// Which of the two is up to date.
    latest: usize,
}

impl<C: Number> Leaders<C> {
    fn new() -> Self {
        Self { values: [[C::default(); STRIP]; 2], rows: [[0; STRIP]; 2], latest: 0 }
    }

    /// Takes in the rows of a matrix, which are numbered from `first`. Row 0 starts a new search.
    fn challenge(&mut self, matrix: &[C], first: u32, width: usize, beats: impl Fn(C, C) -> bool) {
        vectorized!(for (row, challengers) in (first..).zip(matrix.chunks_exact(width)) {
            let turn = [self.latest, 1 - self.latest];
            let [values, new_values] = self.values.get_disjoint_mut(turn).expect("they differ");
            let [rows, new_rows] = self.rows.get_disjoint_mut(turn).expect("they differ");
            self.latest = turn[1];
            if row == 0 {
                new_values[..width].copy_from_slice(challengers);
                new_rows[..width].fill(0);
                continue;
            }
            let old = values.iter().zip(rows.iter());
            for ((&x, (&best, &best_row)), new) in challengers.iter().zip(old).zip(new_values.iter_mut().zip(new_rows))
            {
                let wins = (beats(x, best) | x.is_nan()) & !best.is_nan();
                *new.0 = select_unpredictable(wins, x, best);
                *new.1 = select_unpredictable(wins, row, best_row);
            }
        });
    }

    fn report(&self, out: &mut [i64]) {
        vectorized!(map(out, [&self.rows[self.latest]], |[row]| row.into()));
    }
}
