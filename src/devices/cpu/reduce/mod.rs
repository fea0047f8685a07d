//! Sums, means and extremes over any dimensions, the positions of extremes, and running sums.
//!
//! A reduction is a tree of [passes](pass), each of which combines a fixed number of neighbours. That bounds the
//! rounding error of long sums, and gives parallel work whose order does not depend on the threads. Dimensions are taken
//! in the order in which they lie in memory, so a permuted view is not copied.

mod cumsum;
#[cfg(target_arch = "x86_64")]
mod half_rows;
mod pass;
mod position;
mod recurrence;

use std::cmp::Reverse;

use bytemuck::cast_slice_mut;
use smallvec::SmallVec;

pub(super) use self::cumsum::cumsum;
use self::pass::{Pass, total_dtype};
pub(super) use self::recurrence::recurrence;
use super::pieces::{Reader, map_rows};
use super::simd::vectorized;
use super::view::{Out, Scratch, View};
use super::{lanes, pool};
use crate::ops::{Dims, Layout, Op, ReduceOp};
use crate::{DType, Result};

pub(super) fn reduce(op: ReduceOp, dims: u8, x: View, out: &mut Out) -> Result<()> {
    let count = x.layout.elements() / out.shape.elements();
    match op {
        ReduceOp::Sum | ReduceOp::Mean if count == 0 => {
            super::generate::fill(if op == ReduceOp::Sum { 0.0 } else { f32::NAN }.into(), out)
        }
        ReduceOp::ArgMax | ReduceOp::ArgMin => position::of_best(op, dims.trailing_zeros() as usize, x, out),
        _ if count == 1 => convert(x, out),
        _ => tree(op, dims, count, x, out),
    }
}

pub(super) fn row_squares(x: View, out: &mut Out) -> Result<()> {
    let width = x.shape()[1];
    map_rows([&Reader::new(x)?], out, [width, 1], 1, |_, [rows], sums| {
        vectorized!(for (row, sum) in rows.chunks(width).zip(sums) {
            *sum = lanes::sum([row], |[x]| x * x);
        });
    })
}

/// The dimensions from the outermost in memory to the innermost. Those that repeat a value come first.
fn memory_order(layout: &Layout) -> Dims {
    let mut order: Dims = (0..layout.shape.len()).collect();
    order.sort_by_key(|&dim| Reverse(layout.strides[dim].wrapping_sub(1)));
    order
}

/// Stores in `out` the results that `compute` gives as `dtype`, with their dimensions in `order`.
fn store_results(
    order: &[usize],
    dtype: DType,
    out: &mut Out,
    compute: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<()> {
    let permuted = Layout::dense(order.iter().map(|&dim| out.shape[dim]).collect());
    let mut layout = Layout::dense(*out.shape);
    order.iter().zip(permuted.strides.iter()).for_each(|(&dim, &stride)| layout.strides[dim] = stride);
    if dtype == out.dtype && layout.is_contiguous() {
        return compute(out.bytes);
    }
    let mut results = Scratch::new(layout.elements() * dtype.size())?;
    compute(&mut results)?;
    convert(View { bytes: &results, dtype, layout: &layout }, out)
}

fn convert(x: View, out: &mut Out) -> Result<()> {
    super::run(&Op::Copy(out.dtype), &[x], &mut [out.reborrow()])
}

/// The passes that reduce `dims`, from the innermost out. Neighbouring reduced dimensions are reduced as one.
fn plan(shape: &Dims, order: &[usize], dims: u8) -> SmallVec<[Pass; 2]> {
    let is_reduced = |dim: usize| dims >> dim & 1 == 1;
    let order: Dims = order.iter().copied().filter(|&dim| shape[dim] > 1).collect();
    let mut passes = SmallVec::new();
    let mut outer = shape.elements();
    let mut inner = 1;
    for neighbours in order.chunk_by(|&a, &b| is_reduced(a) == is_reduced(b)).rev() {
        let mut len: usize = neighbours.iter().map(|&dim| shape[dim]).product();
        outer /= len;
        while is_reduced(neighbours[0]) && len > 1 {
            let pass = Pass::new([outer, len, inner]);
            len = pass.groups;
            passes.push(pass);
        }
        inner *= len;
    }
    passes
}

/// `count` is the number of values that make each result.
fn tree(op: ReduceOp, dims: u8, count: usize, x: View, out: &mut Out) -> Result<()> {
    let order = memory_order(x.layout);
    let passes = plan(x.shape(), &order, dims);
    let (last, earlier) = passes.split_last().expect("there is something to reduce");
    let mut layout = x.layout.permute(&order);
    let mut dtype = x.dtype;
    let mut totals: Option<Scratch<u8>> = None;
    for pass in earlier {
        let values = View { bytes: totals.as_deref().unwrap_or(x.bytes), dtype, layout: &layout };
        dtype = total_dtype(op, dtype);
        let mut next = Scratch::new(pass.results() * dtype.size())?;
        pass.run(op, values, &mut next)?;
        layout = Layout::dense(Dims::of(&[pass.results()]));
        totals = Some(next);
    }

    let values = View { bytes: totals.as_deref().unwrap_or(x.bytes), dtype, layout: &layout };
    store_results(&order, total_dtype(op, dtype), out, |bytes| {
        last.run(op, values, bytes)?;
        if op == ReduceOp::Mean {
            divide(cast_slice_mut(bytes), count as f32);
        }
        Ok(())
    })
}

fn divide(sums: &mut [f32], count: f32) {
    pool::for_each(sums.len(), sums.chunks_mut(pool::per_piece(1)), |sums| {
        vectorized!(sums.iter_mut().for_each(|sum| *sum /= count));
    });
}
