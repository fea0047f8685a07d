//! Moving elements without looking at them.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::number::with_bits;
use super::pool;
use super::view::{Out, Scratch, Values, View, for_each_run};
use crate::Result;
use crate::ops::Layout;

/// Rows of a transposed matrix that are gathered together, so that each cache line is fetched once.
const BAND: usize = 16;

pub(super) fn copy(x: View, out: &mut Out) -> Result<()> {
    // With no bytes of its own, the input is already in the output.
    if !x.bytes.is_empty() {
        pack(x, out.bytes);
    }
    Ok(())
}

/// Writes a view's elements in row-major order.
pub(super) fn pack(x: View, out: &mut [u8]) {
    if !out.is_empty() {
        with_bits!(x.dtype, T => pack_as::<T>(cast_slice(x.bytes), &x.layout.coalesce(), cast_slice_mut(out)));
    }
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

fn pack_as<T: Pod + Send + Sync>(data: &[T], layout: &Layout, out: &mut [T]) {
    if let (&[.., rows, columns], &[.., 1, stride]) = (&*layout.shape, &*layout.strides)
        && stride >= BAND
        && rows >= BAND
    {
        let work = 2 * out.len();
        let matrices = out.chunks_mut(rows * columns).enumerate();
        let bands = matrices.flat_map(|(matrix, out)| {
            out.chunks_mut(BAND * columns).enumerate().map(move |(band, out)| (matrix * rows + band * BAND, out))
        });
        return pool::for_each(work, bands, |(row, out)| {
            let data = &data[layout.position(row * columns)..];
            let (height, mut square) = (out.len() / columns, [[T::zeroed(); BAND]; BAND]);
            for first in (0..columns).step_by(BAND) {
                let width = BAND.min(columns - first);
                for (column, line) in (first..first + width).zip(&mut square) {
                    match data[column * stride..].first_chunk() {
                        Some(values) => *line = *values,
                        None => line[..height].copy_from_slice(&data[column * stride..][..height]),
                    }
                }
                for (row, out) in (0..BAND).zip(out.chunks_mut(columns)) {
                    out[first..first + width].iter_mut().zip(&square).for_each(|(out, line)| *out = line[row]);
                }
            }
        });
    }
    let piece = pool::per_piece(1);
    pool::for_each(out.len(), out.chunks_mut(piece).enumerate(), |(number, out)| {
        read(data, layout, number * piece, out)
    });
}

/// Fills `out` with the elements from row-major index `start` on.
fn read<T: Pod>(data: &[T], layout: &Layout, start: usize, out: &mut [T]) {
    for_each_run(layout, start, out.len(), |position, stride, run| read_run(&data[position..], stride, &mut out[run]));
}

#[inline(always)]
pub(super) fn read_run<T: Pod>(data: &[T], stride: usize, out: &mut [T]) {
    match stride {
        0 => out.fill(data[0]),
        1 => out.copy_from_slice(&data[..out.len()]),
        _ => out.iter_mut().enumerate().for_each(|(i, out)| *out = data[i * stride]),
    }
}

pub(super) fn assign(part: &Layout, source: View, out: &mut Out) -> Result<()> {
    with_bits!(out.dtype, T => {
        let values = in_order::<T>(source)?;
        let out: &mut [T] = cast_slice_mut(out.bytes);
        for_each_run(&part.coalesce(), 0, values.len(), |position, stride, run| match stride {
            0 | 1 => out[position..][..run.len()].copy_from_slice(&values[run]),
            _ => out[position..].iter_mut().step_by(stride).zip(&values[run]).for_each(|(out, value)| *out = *value),
        });
    });
    Ok(())
}

pub(super) fn concat(dim: usize, parts: &[View], out: &mut Out) -> Result<()> {
    let [_, total, inner] = out.shape.around(dim);
    let parts: Vec<_> =
        parts.iter().map(|part| (part.bytes, part.layout.coalesce(), part.shape()[dim] * inner)).collect();
    with_bits!(out.dtype, T => {
        pool::for_each_row::<T>(cast_slice_mut(out.bytes), total * inner, total * inner, |row, mut out| {
            for (bytes, layout, width) in parts.iter().filter(|part| part.2 > 0) {
                let part = out.split_off_mut(..*width).expect("the parts fill a row");
                read(cast_slice(bytes), layout, row * width, part);
            }
        })
    });
    Ok(())
}
