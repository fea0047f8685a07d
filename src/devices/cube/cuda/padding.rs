//! Large products of half types whose rows do not all start at multiples of 16 bytes, as with GPT-2's 50,257 logits.
//!
//! cuBLASLt runs those on its oldest kernels, at about a sixth of the speed on an H200. So they are multiplied in padded
//! copies.

use super::super::elementwise::{copy, map};
use super::super::gpu::{Gpu, MAX_ELEMENTS};
use super::super::libraries::{Addend, Product};
use super::super::storage::LANES;
use super::super::view::View;
use crate::ops::{Dims, Layout};
use crate::{DType, Result};

/// In elements.
const ALIGNMENT: usize = 8;
/// With a shorter side, the copies would cost about what they save.
const MIN_SIDE: usize = 256;
/// With less arithmetic, launching the copies would cost about what they save.
const MIN_FLOPS: usize = 1 << 32;

/// Has `run` compute the product, in aligned copies if that pays.
pub(super) fn with_alignment(gpu: &Gpu, product: &Product, run: &dyn Fn(&Product) -> Result<()>) -> Result<()> {
    let Some(aligned) = aligned(gpu, product)? else { return run(product) };
    run(&aligned)?;
    if aligned.out.shares_buffer(&product.out) {
        return Ok(());
    }
    let results = aligned.out.with(Layout { shape: product.out.shape(), ..aligned.out.layout });
    let order = memory_order(&product.out);
    copy(gpu, &results.permute(&order), &product.out.permute(&order))
}

/// The same product in aligned operands, if it needs them and is worth it.
fn aligned(gpu: &Gpu, product: &Product) -> Result<Option<Product>> {
    let Product { left, right, out, addend } = product;
    let [batch, rows, columns] = out.shape().array();
    let mut sizes = [rows, left.shape()[2], columns];
    let is_large = sizes.iter().all(|&size| size >= MIN_SIDE) && product.flops() >= MIN_FLOPS;
    if left.dtype == DType::F32 || !is_large || [left, right, out].into_iter().all(is_aligned) {
        return Ok(None);
    }
    // Each operand, with which of the sizes are those of its rows and of its columns.
    let operands = [(left, [0, 1]), (right, [1, 2]), (out, [0, 2])];
    for (view, sides) in operands {
        let side = sides[usize::from(is_row_major(view))];
        sizes[side] = sizes[side].next_multiple_of(ALIGNMENT);
    }
    let shapes = operands.map(|(_, [rows, columns])| Dims::of(&[batch, sizes[rows], sizes[columns]]));
    if shapes.iter().any(|shape| shape.elements() > MAX_ELEMENTS) {
        return Ok(None);
    }
    let addend = match addend {
        Addend::Bias(bias) if sizes[2] > columns => {
            let row = bias.with(Layout { offset: bias.layout.offset, ..Layout::dense(Dims::of(&[1, 1, columns])) });
            Addend::Bias(staged(gpu, &row, Dims::of(&[1, 1, sizes[2]]), true)?.permute(&[2]))
        }
        other => other.clone(),
    };
    Ok(Some(Product {
        left: staged(gpu, left, shapes[0], true)?,
        right: staged(gpu, right, shapes[1], true)?,
        out: staged(gpu, out, shapes[2], matches!(addend, Addend::Output))?,
        addend,
    }))
}

fn is_row_major(view: &View) -> bool {
    view.layout.strides[2] == 1
}

/// The dimensions from the outermost in memory to the innermost. The order is its own inverse.
fn memory_order(view: &View) -> [usize; 3] {
    if is_row_major(view) { [0, 1, 2] } else { [0, 2, 1] }
}

fn is_aligned(view: &View) -> bool {
    let Layout { shape, strides, offset } = view.layout.permute(&memory_order(view));
    let batch_stride = if shape[0] > 1 { strides[0] } else { 0 };
    [offset, batch_stride, strides[1], shape[2]].iter().all(|number| number.is_multiple_of(ALIGNMENT))
}

/// The view itself if it is aligned and has this shape. Otherwise new memory that does, which holds the view's elements
/// and then zeros if it `is_read`.
fn staged(gpu: &Gpu, view: &View, shape: Dims, is_read: bool) -> Result<View> {
    if view.shape() == shape && is_aligned(view) {
        return Ok(view.clone());
    }
    if shape[0] > 1 && view.layout.strides[0] == 0 {
        return Ok(staged(gpu, &view.narrow(0, 0, 1), shape.with(0, 1), is_read)?.expand(shape));
    }
    let order = memory_order(view);
    let padded = gpu.scratch(view.dtype, &order.map(|dim| shape[dim]))?;
    if is_read {
        pad(gpu, &view.permute(&order), &padded)?;
    }
    Ok(padded.permute(&order))
}

/// The rows of `out` are whole vectors.
fn pad(gpu: &Gpu, x: &View, out: &View) -> Result<()> {
    const LANE_BITS: u32 = LANES as u32 - 1;
    let mut kernel = gpu.kernel("pad");
    let values = kernel.grid(x);
    let [last_row, last_column] = kernel.sizes([x.shape()[1] - 1, x.shape()[2] - 1]);
    let coordinates = kernel.coordinates::<3>(out.shape().array());
    map(kernel, [], [out], move |index, []| {
        let [matrix, row, first] = coordinates(index & !LANE_BITS);
        let column = first + (index & LANE_BITS);
        let value = values.get([matrix, row.min(last_row), column.min(last_column)]);
        [value.unless(row.gt(last_row) | column.gt(last_column), 0.0)]
    })
}
