//! Copying a matrix into rows of `f32`, whatever its dtype and however it lies.

use super::super::number::Stored;
use super::super::vectors::{Float, MAX_LANES, Vectors, with_vectors};
use super::{Matrix, MatrixMut, ranges, with_float};
use crate::ops::DType;

/// The half values of each column that are widened at a time, before they are transposed.
const WIDENED: usize = 256;

impl MatrixMut<'_> {
    pub(in super::super) fn copy_from(&mut self, source: Matrix) {
        with_vectors!(cpu => copy(cpu, &source, self));
    }
}

/// Sets `out` to `source`.
pub(super) fn copy<V: Vectors>(cpu: V, source: &Matrix, out: &mut MatrixMut) {
    assert!(source.shape == out.shape);
    with_float!(source.dtype, T => if source.lies_by_rows() {
        cpu.enter(
            #[inline(always)]
            || {
                for row in 0..source.shape[0] {
                    widen(cpu, source.row::<T>(row), out.row(row));
                }
            },
        );
    } else if !source.t().lies_by_rows() {
        gather::<T>(source, out);
    } else if source.dtype == DType::F32 {
        transpose::<V, false>(cpu, &source.t(), out);
    } else {
        transpose_halves(cpu, &source.t(), out);
    })
}

#[inline(always)]
pub(super) fn widen<V: Vectors, T: Float>(cpu: V, values: &[T], out: &mut [f32]) {
    let values = &values[..out.len()];
    let whole = values.len() / V::LANES * V::LANES;
    for (values, out) in values.chunks_exact(V::LANES).zip(out.chunks_exact_mut(V::LANES)) {
        cpu.store(out, cpu.load(values));
    }
    if whole < values.len() {
        // The last vector overlaps the one before it, if there is one.
        let last = values.len().saturating_sub(V::LANES);
        cpu.store(&mut out[last..], cpu.load(&values[last..]));
    }
}

fn gather<T: Stored>(source: &Matrix, out: &mut MatrixMut) {
    let [rows, columns] = source.offsets;
    for row in 0..source.shape[0] {
        let values = &source.elements::<T>()[rows.at(row)..];
        out.row(row).iter_mut().enumerate().for_each(|(column, out)| *out = values[columns.at(column)].to_f32());
    }
}

fn transpose_halves<V: Vectors>(cpu: V, source: &Matrix, out: &mut MatrixMut) {
    let mut widened = [0.0; MAX_LANES * WIDENED];
    for rows in ranges(source.shape[0], V::LANES) {
        for columns in ranges(source.shape[1], WIDENED) {
            let part = source.rows(rows.clone()).columns(columns.clone());
            copy(cpu, &part, &mut MatrixMut::dense(&mut widened, rows.len(), columns.len()));
            let part = Matrix::dense(&widened, rows.len(), columns.len());
            transpose::<V, false>(cpu, &part, &mut out.part(columns, rows.clone()));
        }
    }
}

/// Sets `out` to the transpose of `source`, which has rows of `f32`, or adds that to it.
pub(super) fn transpose<V: Vectors, const ADD: bool>(cpu: V, source: &Matrix, out: &mut MatrixMut) {
    let [height, width] = source.shape;
    assert!(source.has_f32_rows() && out.shape == [width, height]);
    let values = source.elements::<f32>().as_ptr();
    let offsets = source.offsets[0];
    let whole_columns = width / 4 * 4;
    cpu.enter(
        #[inline(always)]
        || {
            for rows in ranges(height, V::LANES) {
                let mut out = out.part(0..width, rows.clone());
                // Lanes past the last row repeat it, and are not stored.
                let mut lanes = [values; MAX_LANES];
                for (lane, start) in lanes[..V::LANES].iter_mut().enumerate() {
                    *start = values.wrapping_add(offsets.at((rows.start + lane).min(height - 1)));
                }
                // SAFETY: each lane is a row of the source, which has these columns.
                unsafe {
                    match rows.len() == V::LANES {
                        true => transpose_lanes::<V, ADD>(cpu, &lanes, whole_columns, V::LANES, &mut out),
                        false => transpose_lanes::<V, ADD>(cpu, &lanes, whole_columns, rows.len(), &mut out),
                    }
                }
                for column in whole_columns..width {
                    for (out, start) in out.row(column).iter_mut().zip(&lanes) {
                        // SAFETY: as above.
                        let value = unsafe { *start.add(column) };
                        *out = if ADD { *out + value } else { value };
                    }
                }
            }
        },
    );
}

/// Transposes `count` lanes, and a multiple of four columns. It is inlined apart for a whole vector of lanes.
///
/// # Safety
///
/// Each of the vector's lanes must point to that many columns.
#[inline(always)]
unsafe fn transpose_lanes<V: Vectors, const ADD: bool>(
    cpu: V,
    lanes: &[*const f32; MAX_LANES],
    columns: usize,
    count: usize,
    out: &mut MatrixMut,
) {
    let mut out = out.part(0..columns, 0..count);
    for group in 0..columns / 4 {
        // SAFETY: the caller promises the columns.
        let vectors = cpu.transpose(|lane| unsafe { lanes[lane].add(4 * group).cast::<[f32; 4]>().read() });
        let mut out = out.part(4 * group..4 * group + 4, 0..count);
        for (row, vector) in vectors.into_iter().enumerate() {
            let out = out.row(row);
            cpu.store(out, if ADD { cpu.add(vector, cpu.load(out)) } else { vector });
        }
    }
}
