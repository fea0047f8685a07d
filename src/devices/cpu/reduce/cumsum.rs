//! Running sums. As in PyTorch, the running total of floats is an `f64`.

use bytemuck::Pod;

use crate::Result;
use crate::devices::cpu::number::Number;
use crate::devices::cpu::pieces::{BLOCK, Reader, Spare};
use crate::devices::cpu::pool;
use crate::devices::cpu::simd::vectorized;
use crate::devices::cpu::view::{Out, View};

/// Each addition along a row waits for the one before it, so this many rows are summed side by side.
const ROWS: usize = 4;
/// Fewer columns than this are summed one at a time, with the total in a register.
const NARROWEST_VECTORIZED: usize = 8;

pub(in crate::devices::cpu) fn cumsum(dim: usize, x: View, out: &mut Out) -> Result<()> {
    if x.dtype.is_float() {
        running(dim, x, out, |total: f64, x: f32| (total + f64::from(x), (total + f64::from(x)) as f32))
    } else {
        running(dim, x, out, |total: i64, x: i64| (total.wrapping_add(x), total.wrapping_add(x)))
    }
}

/// `add` gives the new total, and the result to store for it.
fn running<C: Number, T: Pod>(
    dim: usize,
    x: View,
    out: &mut Out,
    add: impl Fn(T, C) -> (T, C) + Copy + Sync,
) -> Result<()> {
    let [outer, len, inner] = x.shape().around(dim);
    let x = Reader::<C>::new(x)?;
    let dtype = out.dtype;
    let size = dtype.size();
    let slab = len * inner;
    let piece = pool::per_piece(slab).next_multiple_of(if inner == 1 { ROWS } else { 1 }) * slab;
    let block =
        if inner == 1 { (BLOCK / len).max(1).next_multiple_of(ROWS) * len } else { (BLOCK / inner).max(1) * inner };
    pool::try_for_each(4 * outer * slab, out.bytes.chunks_mut(piece * size).enumerate(), |(number, bytes)| {
        let [mut spare, mut results] = [Spare::new(), Spare::new()];
        let mut totals = Spare::new();
        for (start, bytes) in (number * piece..).step_by(block).zip(bytes.chunks_mut(block * size)) {
            let values = x.get(start, bytes.len() / size, &mut spare)?;
            if inner == 1 {
                results.write(bytes, dtype, |out| along_rows(values, len, add, out))?;
            } else {
                let totals = totals.take(inner)?;
                results
                    .write(bytes, dtype, |out| down_columns(values, [start / inner % len, len], totals, add, out))?;
            }
        }
        Ok(())
    })
}

fn along_rows<C: Number, T: Pod>(values: &[C], len: usize, add: impl Fn(T, C) -> (T, C), out: &mut [C]) {
    let mut bands = values.chunks_exact(ROWS * len);
    let mut out_bands = out.chunks_exact_mut(ROWS * len);
    vectorized!(for (values, out) in (&mut bands).zip(&mut out_bands) {
        let rows: [&[C]; ROWS] = std::array::from_fn(|row| &values[row * len..][..len]);
        let mut out_rows = out.chunks_exact_mut(len);
        let out: [&mut [C]; ROWS] = std::array::from_fn(|_| out_rows.next().expect("a band has that many rows"));
        let mut totals = [T::zeroed(); ROWS];
        for i in 0..len {
            for row in 0..ROWS {
                (totals[row], out[row][i]) = add(totals[row], rows[row][i]);
            }
        }
    });
    for (values, out) in bands.remainder().chunks(len).zip(out_bands.into_remainder().chunks_mut(len)) {
        let mut total = T::zeroed();
        out.iter_mut().zip(values).for_each(|(out, &value)| (total, *out) = add(total, value));
    }
}

/// The values start at row `first` of a slab of `len` rows, and may go on into the next slabs.
fn down_columns<C: Number, T: Pod>(
    values: &[C],
    [first, len]: [usize; 2],
    totals: &mut [T],
    add: impl Fn(T, C) -> (T, C),
    out: &mut [C],
) {
    let width = totals.len();
    let next = |row: usize| if row + 1 == len { 0 } else { row + 1 };
    if width < NARROWEST_VECTORIZED {
        for (column, stored) in totals.iter_mut().enumerate() {
            let mut total = *stored;
            let mut row = first;
            for (values, out) in values.chunks_exact(width).zip(out.chunks_exact_mut(width)) {
                (total, out[column]) = add(if row == 0 { T::zeroed() } else { total }, values[column]);
                row = next(row);
            }
            *stored = total;
        }
        return;
    }
    let rows = values.chunks(width).zip(out.chunks_mut(width));
    let mut row = first;
    vectorized!(for (values, out) in rows {
        if row == 0 {
            totals.fill(T::zeroed());
        }
        for ((total, out), &value) in totals.iter_mut().zip(out).zip(values) {
            (*total, *out) = add(*total, value);
        }
        row = next(row);
    });
}
