//! Moving elements without looking at them.
//!
//! Every copy is from one layout to another. Their dimensions are merged where both allow it, the destination is cut
//! into pieces, and each piece is copied as matrices over the two dimensions that are quickest to walk.

mod block;
mod transpose;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use self::block::copy_block;
pub(super) use self::block::{Strides, copy_rows, for_each_block};
use super::number::with_bits;
use super::pool;
use super::view::{Out, Scratch, Values, View};
use crate::Result;
use crate::devices::interrupt;
use crate::ops::Layout;

/// A matrix of fewer elements takes longer to set up than to copy.
const SMALL_BLOCK: usize = 64;
/// The rows that are transposed together if a band of [`transpose::TILE`] would leave too few pieces to share out.
const NARROW_BAND: usize = 16;

pub(super) fn copy(x: View, out: &mut Out) -> Result<()> {
    // With no bytes of its own, the input is already in the output.
    if !x.bytes.is_empty() {
        pack(x, out.bytes);
    }
    Ok(())
}

/// Writes a view's elements in row-major order.
pub(super) fn pack(x: View, out: &mut [u8]) {
    write(x, &Layout::dense(*x.shape()), out);
}

/// A view's elements as they are stored, copied only if they do not lie in order.
pub(super) fn in_order<'a, T: Pod>(x: View<'a, '_>) -> Result<Values<'a, T>> {
    if let Some(values) = x.contiguous() {
        return Ok(Values::Borrowed(values));
    }
    let mut values = Scratch::<T>::new(x.layout.elements())?;
    pack(x, cast_slice_mut(&mut values));
    Ok(Values::Owned(values))
}

/// A buffer with a view's elements, and their layout in it. They are copied if they are transposed, because reading
/// those in order would fetch a cache line for each. The copy only saves time, so it is left out if memory is short.
pub(super) fn untransposed<'a>(x: View<'a, '_>) -> (Values<'a, u8>, Layout) {
    let distinct = x.layout.without_repeats();
    let transposed = with_bits!(x.dtype, T => transposed_dim::<T>(&distinct.coalesce()));
    let Some(mut bytes) = transposed.and_then(|_| Scratch::new(distinct.elements() * x.dtype.size()).ok()) else {
        return (Values::Borrowed(x.bytes), *x.layout);
    };
    pack(x.with_layout(&distinct), &mut bytes);
    (Values::Owned(bytes), Layout::dense(distinct.shape).expand(*x.shape()))
}

pub(super) fn assign(part: &Layout, source: View, out: &mut Out) -> Result<()> {
    write(source, part, out.bytes);
    Ok(())
}

pub(super) fn concat(dim: usize, parts: &[View], out: &mut Out) -> Result<()> {
    let [outer, size, inner] = out.shape.around(dim);
    let width = size * inner;
    let parts = parts.iter().filter(|part| part.layout.elements() > 0);
    // Narrow parts share cache lines of the output, so all of them are copied to one band of rows before the next.
    let band = pool::per_piece(width);
    if band >= NARROW_BAND && outer > band {
        let matrix = |part: &View| part.layout.reshape([outer, part.shape()[dim] * inner].into_iter().collect());
        if let Some(matrices) = parts.clone().map(|part| Some((part.bytes, matrix(part)?))).collect::<Option<Vec<_>>>()
        {
            with_bits!(out.dtype, T => concat_columns::<T>(&matrices, width, band, cast_slice_mut(out.bytes)));
            return Ok(());
        }
    }
    let whole = Layout::dense(*out.shape);
    let mut first = 0;
    for part in parts {
        write(*part, &whole.narrow(dim, first, part.shape()[dim]), out.bytes);
        first += part.shape()[dim];
    }
    Ok(())
}

/// Puts matrices side by side in rows of this `width`, `band` rows at a time.
fn concat_columns<T: Pod + Send + Sync>(matrices: &[(&[u8], Layout)], width: usize, band: usize, out: &mut [T]) {
    pool::for_each(out.len(), out.chunks_mut(band * width).enumerate(), |(number, out)| {
        let rows = out.len() / width;
        let mut first = 0;
        for (bytes, layout) in matrices {
            let [row, column] = layout.strides.array();
            let from = Strides { start: layout.offset + number * band * row, row, column };
            copy_block(cast_slice(bytes), from, out, Strides::dense(first, width), [rows, layout.shape[1]]);
            first += layout.shape[1];
        }
    });
}

/// Fills `out` with a view's elements as they are stored, from row-major index `start` on.
pub(super) fn read(x: &View, start: usize, out: &mut [u8]) {
    with_bits!(x.dtype, T => read_as::<T>(cast_slice(x.bytes), x.layout, start, cast_slice_mut(out)));
}

fn read_as<T: Pod>(data: &[T], layout: &Layout, start: usize, out: &mut [T]) {
    for_each_block([layout], start, out.len(), |[from], shape, done| {
        copy_block(data, from, out, Strides::dense(done, shape[1]), shape);
    });
}

/// Writes a view's elements to a `part` of `out`: a slice of a dense layout, with the view's shape.
fn write(x: View, part: &Layout, out: &mut [u8]) {
    if part.elements() > 0 {
        let [from, to] = Layout::coalesce_all([x.layout, part]);
        with_bits!(x.dtype, T => write_as::<T>(cast_slice(x.bytes), &from, cast_slice_mut(out), &to));
    }
}

fn write_as<T: Pod + Send + Sync>(data: &[T], from: &Layout, mut out: &mut [T], to: &Layout) {
    let elements = from.elements();
    let piece = pool::per_piece(1);
    if elements <= piece {
        return write_piece(data, *from, out, *to);
    }
    // A piece is a band of indices along `dim`, at one index of the dimensions before it.
    let (dim, band) = bands::<T>(from, piece);
    let [outer, size, inner] = from.shape.around(dim);
    let mut pieces = Vec::new();
    for index in (0..outer).rev() {
        for first in (0..size).step_by(band).rev() {
            let start = (index * size + first) * inner;
            let out = out.split_off_mut(to.position(start)..).expect("the part's positions ascend");
            pieces.push((from.position(start), band.min(size - first), out));
        }
    }
    pool::for_each(elements, pieces.into_iter().rev(), |(offset, len, out)| {
        let from = Layout { offset, ..from.trailing(dim) }.narrow(0, 0, len);
        let to = to.trailing(dim).rebased().narrow(0, 0, len);
        if inner <= piece {
            return write_piece(data, from, out, to);
        }
        // A transposed band can be of any length, so it gives way as it goes.
        let step = (piece / from.shape.around(1)[2]).max(1);
        for first in (0..from.shape[1]).step_by(step).take_while(|_| interrupt::proceeds()) {
            let len = step.min(from.shape[1] - first);
            write_piece(data, from.narrow(1, first, len), out, to.narrow(1, first, len));
        }
    });
}

/// The dimension along which a copy is cut into pieces of about `piece` elements, and how many indices each takes.
fn bands<T>(from: &Layout, piece: usize) -> (usize, usize) {
    let inner = |dim: usize| from.shape.around(dim)[2];
    let dim = (0..from.shape.len()).find(|&dim| inner(dim) <= piece).expect("nothing is inside the last dimension");
    match transposed_dim::<T>(from) {
        Some(across) if across <= dim => {
            let has_enough_pieces = from.elements() / inner(across) >= 8 * transpose::TILE;
            let least = if has_enough_pieces { transpose::TILE } else { NARROW_BAND };
            (across, (piece / inner(across)).max(1).next_multiple_of(least))
        }
        _ => (dim, piece / inner(dim)),
    }
}

/// The dimension along which elements lie side by side, if it is not the last and both are long enough to transpose.
fn transposed_dim<T>(layout: &Layout) -> Option<usize> {
    let last = layout.shape.len().checked_sub(1)?;
    let is_long = |dim: usize| layout.shape[dim] >= transpose::side::<T>();
    (0..last).find(|&dim| layout.strides[dim] == 1 && is_long(dim) && layout.strides[last] > 1 && is_long(last))
}

/// Copies on this thread.
fn write_piece<T: Pod>(data: &[T], mut from: Layout, out: &mut [T], mut to: Layout) {
    // The rows of the matrices are along the dimension that is transposed, or else along a long one.
    if let Some(rows @ 1..) = from.shape.len().checked_sub(2) {
        let is_large = |dim: &usize| from.shape[*dim] * from.shape[rows + 1] >= SMALL_BLOCK;
        let longest = || (0..=rows).max_by_key(|&dim| from.shape[dim]).unwrap_or(rows);
        let chosen = Some(transposed_dim::<T>(&from).unwrap_or(rows)).filter(is_large).unwrap_or_else(longest);
        from = from.transpose(chosen, rows);
        to = to.transpose(chosen, rows);
    }
    for_each_block([&from, &to], 0, from.elements(), |[from, to], shape, _| copy_block(data, from, out, to, shape));
}
