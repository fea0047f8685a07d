//! Products of floats with a packed matrix, of which a few rows at a time are unpacked, in cache.

use super::super::matrix::{self, Matrix, MatrixMut};
use super::super::pool;
use super::super::view::{Out, Scratch, View};
use super::{Rows, integer};
use crate::Result;
use crate::ops::PackedProduct;

/// About how many weights a thread decodes at a time.
const PIECE: usize = 1 << 17;
/// With smaller blocks than this, integer products are mostly padding.
const LEAST_BLOCK: usize = 6;
/// Even so, they are quicker than decoding for this many rows of input.
const FEW: usize = 16;

pub(in super::super) fn product(settings: PackedProduct, x: View, view: View, out: &mut Out) -> Result<()> {
    let PackedProduct { scheme, width, along_rows } = settings;
    let [m, k] = x.shape().array();
    let weights = Rows::new(scheme, width, view);
    let (x, mut out) = (x.dense::<f32>()?, out.staged::<f32>()?);
    if k == 0 {
        out.fill(0.0);
        Ok(())
    } else if along_rows && (m <= FEW || scheme.block_size().is_none_or(|size| size >= LEAST_BLOCK)) {
        integer::product(&x, weights, &mut out)
    } else {
        by_floats(Matrix::dense(&x, m, k), weights, along_rows, &mut out)
    }
}

/// Decodes a slab of rows at a time, and multiplies by it as by any matrix.
fn by_floats(x: Matrix, weights: Rows, along_rows: bool, out: &mut [f32]) -> Result<()> {
    let (m, count, width) = (x.height(), weights.count, weights.width);
    let (height, work) = ((PIECE / width).max(32).min(count), matrix::work(m, count, width));
    if along_rows {
        return pool::try_for_each(work, MatrixMut::dense(out, m, count).tiles([m, height]), |(mut tile, _, rows)| {
            let mut slab = Scratch::new(rows.len() * width)?;
            weights.decode(rows.clone(), &mut slab);
            tile.product(x, Matrix::dense(&slab, rows.len(), width).t(), 1.0, false);
            Ok(())
        });
    }
    let height = (4 * height).min(count);
    let mut slab = Scratch::new(height * width)?;
    for rows in matrix::ranges(count, height) {
        pool::for_each(slab.len(), slab[..rows.len() * width].chunks_mut(16 * width).enumerate(), |(piece, slab)| {
            weights.decode(rows.start + 16 * piece..rows.end, slab);
        });
        let tiles = MatrixMut::dense(out, m, width).tiles([256, width.div_ceil(4).next_multiple_of(16).min(512)]);
        pool::for_each(work / count * rows.len(), tiles, |(mut tile, inputs, columns)| {
            let slab = Matrix::dense(&slab, rows.len(), width).columns(columns);
            tile.product(x.rows(inputs).columns(rows.clone()), slab, 1.0, rows.start > 0);
        });
    }
    Ok(())
}
