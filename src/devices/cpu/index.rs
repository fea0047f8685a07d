//! Gathering and scattering by index. The indices have been validated.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::copy::read_run;
use super::number::{Number, with_bits, with_number};
use super::simd::vectorized;
use super::view::{Out, View, for_each_run};
use super::{lanes, pool};
use crate::Result;
use crate::ops::{Dims, Layout, ValueCheck};

pub(super) fn validate(values: View, check: ValueCheck) -> Result<()> {
    let values = values.dense::<i64>()?;
    values.iter().find(|&&value| !check.allows(value)).map_or(Ok(()), |&value| Err(check.refusal(value)))
}

/// Whether the index is the same throughout each slice after `dim`, as it is for `index_select` and embeddings.
fn picks_slices(indices: &Layout, dim: usize) -> bool {
    (dim + 1..indices.shape.len()).all(|inner| indices.strides[inner] == 0 || indices.shape[inner] == 1)
}

/// The dimensions after `dim`, from position 0.
fn after(layout: &Layout, dim: usize) -> Layout {
    layout.permute(&(dim + 1..layout.shape.len()).collect::<Dims>()).rebased().coalesce()
}

pub(super) fn gather(dim: usize, source: View, indices: View, out: &mut Out) -> Result<()> {
    let (indices, layout) = indices.strided::<i64>()?;
    with_bits!(out.dtype, T => gather_as::<T>(dim, source, &indices, &layout, cast_slice_mut(out.bytes)));
    Ok(())
}

fn gather_as<T: Pod + Send + Sync>(dim: usize, source: View, indices: &[i64], layout: &Layout, out: &mut [T]) {
    let (data, step): (&[T], _) = (cast_slice(source.bytes), source.layout.strides[dim]);
    // Where each output element would come from if its index were 0.
    let origins = source.layout.narrow(dim, 0, 1).expand(layout.shape);
    let inner = layout.shape.around(dim)[2];
    if inner > 1 && picks_slices(layout, dim) {
        let (slice, origins, layout) = (after(&origins, dim), origins.leading(dim + 1), layout.leading(dim + 1));
        return pool::for_each_row(out, inner, inner, |row, out| {
            let data = &data[origins.position(row) + indices[layout.position(row)] as usize * step..];
            for_each_run(&slice, 0, inner, |position, stride, run| read_run(&data[position..], stride, &mut out[run]));
        });
    }
    let last = layout.shape.len() - 1;
    let (width, along, index_stride) = (layout.shape[last], origins.strides[last], layout.strides[last]);
    let (origins, layout) = (origins.leading(last), layout.leading(last));
    pool::for_each_row(out, width, 4 * width, |row, out| {
        let (data, indices) = (&data[origins.position(row)..], &indices[layout.position(row)..]);
        for (i, out) in out.iter_mut().enumerate() {
            *out = data[i * along + indices[i * index_stride] as usize * step];
        }
    });
}

pub(super) fn scatter_add(dim: usize, indices: View, source: View, out: &mut Out) -> Result<()> {
    let [_, size, inner] = out.shape.around(dim);
    let (indices, layout) = indices.strided::<i64>()?;
    let (count, slice) = (layout.shape[dim], after(&layout, dim));
    let (whole_slices, starts) = (picks_slices(&layout, dim), layout.leading(dim + 1));
    with_number!(out.dtype, C => {
        let source = source.dense::<C>()?;
        pool::for_each_row(&mut out.loaded::<C>()?, size * inner, 4 * count * inner, |outer, out| {
            for row in outer * count..(outer + 1) * count {
                let (values, indices) = (&source[row * inner..][..inner], &indices[starts.position(row)..]);
                if whole_slices {
                    let out = &mut out[indices[0] as usize * inner..][..inner];
                    vectorized!(lanes::edit(out, [values], |total, [value]| total.plus(value)));
                    continue;
                }
                for_each_run(&slice, 0, inner, |position, stride, run| {
                    for (i, column) in run.enumerate() {
                        let total = &mut out[indices[position + i * stride] as usize * inner + column];
                        *total = total.plus(values[column]);
                    }
                });
            }
        });
    });
    Ok(())
}
