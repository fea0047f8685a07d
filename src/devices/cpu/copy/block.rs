//! Walking layouts a matrix at a time, so that a short last dimension costs little, and copying one such matrix.

use std::array::from_fn;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::transpose::{side, transpose};
use crate::devices::cpu::simd::vectorized;
use crate::ops::{Layout, MAX_RANK};

/// Where the elements of a matrix lie in a buffer.
#[derive(Clone, Copy)]
pub(in crate::devices::cpu) struct Strides {
    pub start: usize,
    pub row: usize,
    pub column: usize,
}

impl Strides {
    /// Rows of this width, one after the other.
    pub(super) fn dense(start: usize, width: usize) -> Self {
        Self { start, row: width, column: 1 }
    }

    #[inline(always)]
    pub(in crate::devices::cpu) fn at(self, row: usize, column: usize) -> usize {
        self.start + row * self.row + column * self.column
    }

    fn transposed(self) -> Self {
        Self { row: self.column, column: self.row, ..self }
    }
}

/// Walks `len` elements from row-major index `start` of layouts that have one shape, as blocks of the last two
/// dimensions. `visit` gets where a block lies in each layout, its shape, and how many of the `len` came before it.
#[inline(always)]
pub(in crate::devices::cpu) fn for_each_block<const N: usize>(
    layouts: [&Layout; N],
    start: usize,
    len: usize,
    mut visit: impl FnMut([Strides; N], [usize; 2], usize),
) {
    let shape = &*layouts[0].shape;
    let last_two = |values: &[usize], missing| match *values {
        [.., before, last] => [before, last],
        [last] => [missing, last],
        [] => [missing; 2],
    };
    let [height, width] = last_two(shape, 1);
    let leading = shape.len().saturating_sub(2);
    let mut matrices: [Strides; N] = from_fn(|number| {
        let [row, column] = last_two(&layouts[number].strides, 0);
        Strides { start: layouts[number].offset, row, column }
    });
    let mut index = [0; MAX_RANK];
    let mut row = 0;
    let mut column = 0;
    if start > 0 && len > 0 {
        column = start % width;
        row = start / width % height;
        let mut rest = start / width / height;
        for dim in (0..leading).rev() {
            index[dim] = rest % shape[dim];
            rest /= shape[dim];
            (0..N).for_each(|number| matrices[number].start += index[dim] * layouts[number].strides[dim]);
        }
    }
    let mut done = 0;
    while done < len {
        let left = len - done;
        let [rows, columns] = if column > 0 || left < width {
            [1, left.min(width - column)]
        } else if left < (height - row) * width {
            [left / width, width]
        } else {
            [height - row, width]
        };
        visit(
            from_fn(|number| Strides { start: matrices[number].at(row, column), ..matrices[number] }),
            [rows, columns],
            done,
        );
        done += rows * columns;
        column = 0;
        row += rows;
        if row < height {
            continue;
        }
        row = 0;
        for dim in (0..leading).rev() {
            index[dim] += 1;
            (0..N).for_each(|number| matrices[number].start += layouts[number].strides[dim]);
            if index[dim] < shape[dim] {
                break;
            }
            index[dim] = 0;
            (0..N).for_each(|number| matrices[number].start -= shape[dim] * layouts[number].strides[dim]);
        }
    }
}

/// Copies a matrix, with the loop that suits its shape and strides.
pub(super) fn copy_block<T: Pod>(data: &[T], from: Strides, out: &mut [T], to: Strides, [rows, columns]: [usize; 2]) {
    if columns == 1 && rows > 1 {
        return copy_block(data, from.transposed(), out, to.transposed(), [1, rows]);
    }
    match (from.column, to.column) {
        (1, 1) => copy_rows(data, out, [rows, columns], |row| [from.at(row, 0), to.at(row, 0)]),
        (0, 1) => fill_rows(data, from, out, to, [rows, columns]),
        (_, 1) if from.row == 1 && rows.min(columns) >= side::<T>() => transpose(data, from, out, to, [rows, columns]),
        _ if columns < rows.min(8) => copy_singly(data, from.transposed(), out, to.transposed(), [columns, rows]),
        _ => copy_singly(data, from, out, to, [rows, columns]),
    }
}

/// Copies rows whose elements lie side by side. `starts` gives a row's position in `data` and in `out`.
#[inline(always)]
pub(in crate::devices::cpu) fn copy_rows<T: Pod>(
    data: &[T],
    out: &mut [T],
    [rows, columns]: [usize; 2],
    starts: impl Fn(usize) -> [usize; 2],
) {
    let data: &[u8] = cast_slice(data);
    let out: &mut [u8] = cast_slice_mut(out);
    let width = columns * size_of::<T>();
    let starts = (0..rows).map(|row| starts(row).map(|start| start * size_of::<T>()));
    // A short row is two moves of a fixed size, which may overlap. A call to `memcpy` would take longer.
    macro_rules! in_two_moves {
        ($size:literal) => {
            for [from, to] in starts {
                let row = &data[from..from + width];
                let out = &mut out[to..to + width];
                out[..$size].copy_from_slice(&row[..$size]);
                out[width - $size..].copy_from_slice(&row[width - $size..]);
            }
        };
    }
    match width {
        2..4 => in_two_moves!(2),
        4..8 => in_two_moves!(4),
        8..16 => in_two_moves!(8),
        16..32 => in_two_moves!(16),
        32..64 => in_two_moves!(32),
        64..=128 => in_two_moves!(64),
        _ => starts.for_each(|[from, to]| out[to..to + width].copy_from_slice(&data[from..from + width])),
    }
}

/// Fills each row with one value.
fn fill_rows<T: Pod>(data: &[T], from: Strides, out: &mut [T], to: Strides, [rows, columns]: [usize; 2]) {
    // The last store overlaps the one before it, so that no element is left for a scalar loop.
    macro_rules! in_stores_of {
        ($count:literal) => {
            for row in 0..rows {
                let values = [data[from.at(row, 0)]; $count];
                let out = &mut out[to.at(row, 0)..][..columns];
                out[..$count].copy_from_slice(&values);
                if $count == 32 {
                    out.as_chunks_mut().0[1..].fill(values);
                }
                out[columns - $count..].copy_from_slice(&values);
            }
        };
    }
    vectorized!(match columns {
        ..2 => in_stores_of!(1),
        2..4 => in_stores_of!(2),
        4..8 => in_stores_of!(4),
        8..16 => in_stores_of!(8),
        16..32 => in_stores_of!(16),
        32.. => in_stores_of!(32),
    });
}

/// Copies with any strides, in bands of columns that stay in the cache from one row to the next.
fn copy_singly<T: Pod>(data: &[T], from: Strides, out: &mut [T], to: Strides, [rows, columns]: [usize; 2]) {
    const BAND: usize = 256;
    for first in (0..columns).step_by(BAND) {
        let len = BAND.min(columns - first);
        for row in 0..rows {
            let data = &data[from.at(row, first)..];
            let out = &mut out[to.at(row, first)..];
            match (from.column, to.column) {
                (2, 1) => read_every::<T, 2>(data, &mut out[..len]),
                (3, 1) => read_every::<T, 3>(data, &mut out[..len]),
                (4, 1) => read_every::<T, 4>(data, &mut out[..len]),
                _ => (0..len).for_each(|i| out[i * to.column] = data[i * from.column]),
            }
        }
    }
}

/// A loop whose stride is known when it is compiled can use vectors.
fn read_every<T: Pod, const STRIDE: usize>(data: &[T], out: &mut [T]) {
    let Some((last, out)) = out.split_last_mut() else { return };
    *last = data[out.len() * STRIDE];
    vectorized!(out.iter_mut().zip(data.as_chunks::<STRIDE>().0).for_each(|(out, group)| *out = group[0]));
}
