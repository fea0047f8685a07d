//! Batched matrix products, cut into tiles for the threads.

use std::ops::Range;

use super::chain::{CACHED_BYTES, Epilogue};
use super::matrix::{self, Matrix, MatrixMut};
use super::pool;
use super::view::{Out, Scratch, View};
use crate::Result;
use crate::ops::{DType, Dims, Layout};

const FEW_ROWS: usize = 16;
/// A tile keeps at least this many rows, or packing its columns again would cost more than the cache saves.
const TALL: usize = 384;
/// The elements of a half operand that are converted at a time, when there are few rows.
const CONVERTED: usize = 1 << 15;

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
fn tile_size(batch: usize, [m, n, k]: [usize; 3]) -> [usize; 2] {
    let work = matrix::work(m, n, k).saturating_mul(batch);
    let wanted = if work < 1 << 16 { 1 } else { 2usize << ((work.ilog2() - 16) / 4).min(6) };
    let (mut tile, mut count) = ([m, n], batch);
    while count < wanted && tile[0].max(tile[1]) > 32 {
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

/// An epilogue runs on each tile as it is finished, and needs an output of `f32`.
pub(super) fn floats(a: View, b: View, bias: Option<&[f32]>, out: &mut Out, epilogue: Option<&Epilogue>) -> Result<()> {
    let shape = out.shape;
    let [m, n, k] = sizes(a, shape);
    let (a, a_layout) = a.strided::<f32>()?;
    // Few rows use each value of `b` few times, so converting a half type is then most of the work: do it in cache.
    let whole = (b.dtype == DType::F32 || m > FEW_ROWS).then(|| b.strided::<f32>()).transpose()?;
    let a_layout = batched(a_layout, shape);
    let b_layout = batched(whole.as_ref().map_or(*b.layout, |whole| whole.1), shape);
    let mut out = out.staged::<f32>()?;
    let batch = out.len() / (m * n);
    let size = if whole.is_some() {
        tile_size(batch, [m, n, k])
    } else {
        [m, (CONVERTED / k.max(1)).max(1).next_multiple_of(16)]
    };
    let tiles = out.chunks_mut(m * n).enumerate();
    let tiles = tiles.flat_map(|(number, out)| MatrixMut::dense(out, m, n).tiles(size).map(move |tile| (number, tile)));
    pool::try_for_each(matrix::work(m, n, k).saturating_mul(batch), tiles, |(number, (mut tile, rows, columns))| {
        if let Some(bias) = bias {
            (0..rows.len()).for_each(|row| tile.row(row).copy_from_slice(&bias[columns.clone()]));
        }
        let mut multiply =
            |b: Matrix| tile.product(Matrix::of(&a, &a_layout, number).rows(rows.clone()), b, 1.0, bias.is_some());
        match &whole {
            Some((b, _)) => multiply(Matrix::of(b, &b_layout, number).columns(columns)),
            None => converted(b.with_layout(&b_layout), number, columns, multiply)?,
        }
        if let Some(epilogue) = epilogue {
            epilogue.finish_tile(&mut tile);
        }
        Ok(())
    })
}

/// Calls `then` with some columns of one of the matrices in `b`, converted in the order in which they lie.
fn converted(b: View, number: usize, columns: Range<usize>, then: impl FnOnce(Matrix)) -> Result<()> {
    let dim = b.shape().len() - 2;
    let matrix = Layout { offset: b.layout.leading(dim).position(number), ..b.layout.permute(&[dim, dim + 1]) };
    let (part, by_columns) = (matrix.narrow(1, columns.start, columns.len()), matrix.strides[0] < matrix.strides[1]);
    let part = if by_columns { part.transpose(0, 1) } else { part };
    let mut values = Scratch::new(part.elements())?;
    b.with_layout(&part.coalesce()).read(0, &mut values);
    let values = Matrix::dense(&values, part.shape[0], part.shape[1]);
    then(if by_columns { values.t() } else { values });
    Ok(())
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
