//! Batched matrix products, cut into tiles for the threads.

use bytemuck::{cast_slice, cast_slice_mut};

use super::chain::{CACHED_BYTES, Epilogue};
use super::lanes::edit;
use super::matrix::{self, Matrix, MatrixMut, with_float};
use super::pool;
use super::simd::vectorized;
use super::vectors::Float;
use super::view::{Out, Scratch, View};
use crate::Result;
use crate::ops::{DType, Dims, Layout};

/// A tile keeps at least this many rows, or packing its columns again would cost more than the cache saves.
const TALL: usize = 384;
/// A tile of a half type is summed in working memory, and has no more elements than this.
const HALF_TILE: usize = 3 << 16;
/// If a result has no more elements than this, the inner dimension is cut into parts of at least [`SHORTEST_PART`].
const SMALL_RESULT: usize = 1 << 14;
const SHORTEST_PART: usize = 2048;
const MOST_PARTS: usize = 16;
/// A few rows times a matrix of at least so many elements are bound by reading it. If its rows lie in order and are not too
/// long, the inner dimension is cut too, into parts of at least [`SHORTEST_STREAMED_PART`], so that each thread reads whole rows.
const STREAMED: usize = 1 << 17;
const LONGEST_STREAMED_ROW: usize = 8192;
const SHORTEST_STREAMED_PART: usize = 96;
/// A product of no more multiplications than this is done in plain loops, before a kernel could have started.
const TINY: usize = 32;

pub(super) fn matmul(a: View, b: View, out: &mut Out) -> Result<()> {
    if out.dtype.is_float() { floats(a, b, None, out, None) } else { integers(a, b, out) }
}

pub(super) fn linear(x: View, weight: View, bias: View, out: &mut Out, epilogue: Option<&Epilogue>) -> Result<()> {
    floats(x, weight.with_layout(&weight.layout.transpose(0, 1)), Some(&bias.dense()?), out, epilogue)
}

/// Gives an operand the leading dimensions of the output.
fn batched(operand: Layout, output: &Dims) -> Layout {
    let (own, dim) = (operand.shape.len() - 2, output.len() - 2);
    operand.expand(output.with(dim, operand.shape[own]).with(dim + 1, operand.shape[own + 1]))
}

fn sizes(a: View, output: &Dims) -> [usize; 3] {
    [output[output.len() - 2], output[output.len() - 1], a.shape()[a.shape().len() - 1]]
}

/// Each tile packs its operands again, so the number of tiles grows more slowly than the work.
fn tile_size(batch: usize, [m, n, k]: [usize; 3], dtype: DType) -> [usize; 2] {
    let work = matrix::work(m, n, k).saturating_mul(batch);
    let wanted = if work < 1 << 16 { 1 } else { 2usize << ((work.ilog2() - 16) / 4).min(6) };
    let (mut tile, mut count) = ([m, n], batch);
    let is_too_large = |tile: [usize; 2]| dtype != DType::F32 && tile[0] * tile[1] > HALF_TILE;
    while (count < wanted && tile[0].max(tile[1]) > 32) || is_too_large(tile) {
        // Columns cost more to pack than rows, so they are shared out first.
        let (side, unit) = if tile[1] > 32 && 3 * tile[1] > tile[0] { (1, 16) } else { (0, 6) };
        tile[side] = tile[side].div_ceil(2).next_multiple_of(unit);
        count *= 2;
    }
    // A short sum is bound by the result's memory, so the tile should stay in the cache from its bias to its epilogue.
    while k <= 256 && tile[0] >= 2 * TALL && tile[0] * tile[1] * size_of::<f32>() > CACHED_BYTES {
        tile[0] = tile[0].div_ceil(2).next_multiple_of(6);
    }
    tile
}

/// An operand's matrix for each of the output's.
struct Batch<'a> {
    view: View<'a, 'a>,
    /// Where each matrix starts.
    starts: Layout,
    shape: [usize; 2],
    strides: [usize; 2],
}

impl<'a> Batch<'a> {
    fn new(view: View<'a, 'a>, output: &Dims) -> Self {
        let layout = batched(*view.layout, output);
        let dim = output.len() - 2;
        let last_two = |values: &[usize]| [values[dim], values[dim + 1]];
        let starts = layout.leading(dim).coalesce();
        Self { view, starts, shape: last_two(&layout.shape), strides: last_two(&layout.strides) }
    }

    #[inline]
    fn matrix(&self, number: usize) -> Matrix<'a> {
        Matrix::strided(self.view.bytes, self.view.dtype, self.starts.position(number), self.shape, self.strides)
    }
}

/// An epilogue runs on each tile as it is finished, and needs an output of `f32`.
pub(super) fn floats(a: View, b: View, bias: Option<&[f32]>, out: &mut Out, epilogue: Option<&Epilogue>) -> Result<()> {
    let [a, b] = [a, b].map(|view| Batch::new(view, out.shape));
    let [m, k] = a.shape;
    let n = b.shape[1];
    let is_streamed = m <= matrix::FEW_ROWS && b.strides[1] == 1 && (128..=LONGEST_STREAMED_ROW).contains(&n);
    let parts = match is_streamed && k.saturating_mul(n) >= STREAMED {
        true => k / SHORTEST_STREAMED_PART,
        false if m * n <= SMALL_RESULT => k / SHORTEST_PART.max(8 * m.max(n)),
        false => 1,
    };
    if out.shape.elements() == m * n && parts >= 2 {
        return by_parts_of_the_sum([a.matrix(0), b.matrix(0)], [m, n, k], parts.min(MOST_PARTS), bias, out, epilogue);
    }
    with_float!(out.dtype, T => by_tiles::<T>(&a, &b, bias, out, epilogue))
}

/// Tiles of a small result would be few, and each would read a whole operand again. So a long sum is cut instead.
fn by_parts_of_the_sum(
    [a, b]: [Matrix; 2],
    [m, n, k]: [usize; 3],
    count: usize,
    bias: Option<&[f32]>,
    out: &mut Out,
    epilogue: Option<&Epilogue>,
) -> Result<()> {
    let depth = k.div_ceil(1 << count.ilog2()).next_multiple_of(16);
    let mut parts = Scratch::new(k.div_ceil(depth) * m * n)?;
    pool::for_each(matrix::work(m, n, k), parts.chunks_mut(m * n).enumerate(), |(number, part)| {
        let terms = number * depth..k.min((number + 1) * depth);
        MatrixMut::dense(part, m, n).product(a.columns(terms.clone()), b.rows(terms), 1.0, false);
    });
    let mut out = out.staged::<f32>()?;
    match bias {
        Some(bias) => out.chunks_mut(n).for_each(|row| row.copy_from_slice(bias)),
        None => out.fill(0.0),
    }
    vectorized!(for part in parts.chunks(m * n) {
        edit(&mut out, [part], |total, [x]| total + x);
    });
    epilogue.iter().for_each(|epilogue| epilogue.finish_tile(&mut MatrixMut::dense(&mut out, m, n)));
    Ok(())
}

/// A tile is part of one product, or several small ones.
fn by_tiles<T: Float>(
    a: &Batch,
    b: &Batch,
    bias: Option<&[f32]>,
    out: &mut Out,
    epilogue: Option<&Epilogue>,
) -> Result<()> {
    let [m, k] = a.shape;
    let n = b.shape[1];
    let values: &mut [T] = cast_slice_mut(out.bytes);
    let batch = values.len() / (m * n);
    let work = matrix::work(m, n, k.max(8));
    let size = tile_size(batch, [m, n, k], out.dtype);
    let together = if size == [m, n] { pool::per_piece(work) } else { 1 };
    let tiles = values.chunks_mut(together * m * n).enumerate().flat_map(|(number, out)| {
        let tiles = MatrixMut::dense(out, out.len() / n, n).tiles([together * size[0], size[1]]);
        tiles.map(move |tile| (number * together, tile))
    });
    pool::try_for_each(work.saturating_mul(batch), tiles, |(first, (mut tile, rows, columns))| {
        tile.as_f32(|tile| {
            if let Some(bias) = bias {
                (0..rows.len()).for_each(|row| tile.row(row).copy_from_slice(&bias[columns.clone()]));
            }
            if size == [m, n] && (1..=TINY).contains(&(m * n * k)) {
                tiny_products::<T>(a, b, first, tile, rows.len() / m, bias.is_some());
            } else if together == 1 {
                tile.product(a.matrix(first).rows(rows), b.matrix(first).columns(columns), 1.0, bias.is_some());
            } else {
                for (number, rows) in (first..).zip(matrix::ranges(rows.len(), m)) {
                    tile.part(rows, 0..n).product(a.matrix(number), b.matrix(number), 1.0, bias.is_some());
                }
            }
            epilogue.iter().for_each(|epilogue| epilogue.finish_tile(tile));
        })
    })
}

/// Computes `count` products from the one numbered `first` on, or adds them to `out`.
fn tiny_products<T: Float>(a: &Batch, b: &Batch, first: usize, out: &mut MatrixMut, count: usize, add: bool) {
    let [m, k] = a.shape;
    let [a_values, b_values] = [a, b].map(|batch| cast_slice::<u8, T>(batch.view.bytes));
    for number in 0..count {
        let [a_start, b_start] = [a, b].map(|batch| batch.starts.position(first + number));
        for row in 0..m {
            for (column, out) in out.row(number * m + row).iter_mut().enumerate() {
                let a_value = |term: usize| a_values[a_start + row * a.strides[0] + term * a.strides[1]].to_f32();
                let b_value = |term: usize| b_values[b_start + term * b.strides[0] + column * b.strides[1]].to_f32();
                *out = (0..k).fold(if add { *out } else { 0.0 }, |sum, term| sum + a_value(term) * b_value(term));
            }
        }
    }
}

fn integers(a: View, b: View, out: &mut Out) -> Result<()> {
    let [m, n, k] = sizes(a, out.shape);
    let [a_layout, b_layout] = [a, b].map(|view| batched(Layout::dense(*view.shape()), out.shape));
    let (a, b) = (a.dense::<i64>()?, b.dense::<i64>()?);
    pool::for_each_row(&mut out.staged::<i64>()?, n, n * k, |row, out| {
        out.fill(0);
        for depth in 0..k {
            let (factor, b) =
                (a[a_layout.position(row * k + depth)], &b[b_layout.position((row / m * k + depth) * n)..]);
            out.iter_mut().zip(b).for_each(|(total, b)| *total = total.wrapping_add(factor.wrapping_mul(*b)));
        }
    });
    Ok(())
}
