//! Copying operands into the form that the kernel reads: `f32`, or pairs of `bf16` from consecutive terms.

use super::super::lanes::map;
use super::super::simd::prefetch;
use super::super::vectors::{Float, Vectors};
use super::copy::{copy, widen};
use super::kernel::{Panels, panel_width};
use super::product::aligned;
use super::{Matrix, MatrixMut, ranges, with_float};

/// How many rows ahead of the one being copied to prefetch.
const AHEAD: usize = 4;
/// Short rows are prefetched further ahead, so that about this many bytes are on their way.
const AHEAD_BYTES: usize = 8 << 10;

/// Copies some rows of `a`.
pub(super) fn strips<'m, V: Vectors>(cpu: V, a: &Matrix, pairs: bool, memory: &'m mut Vec<f32>) -> Matrix<'m> {
    let [rows, terms] = a.shape;
    // An odd number of cache lines, so that the rows do not compete for the same places in the cache.
    let stride = (terms + 1).next_multiple_of(16) | 16;
    let memory = aligned(memory, rows * stride);
    copy(cpu, a, &mut MatrixMut::dense(memory, rows, stride).part(0..rows, 0..terms));
    if !pairs {
        return Matrix::dense(memory, rows, stride).columns(0..terms);
    }
    cpu.enter(
        #[inline(always)]
        || {
            for row in memory.chunks_exact_mut(stride) {
                row[terms] = 0.0;
                pair_neighbors(&mut row[..(terms + 1).next_multiple_of(16)]);
            }
        },
    );
    Matrix::dense(memory, rows, stride).columns(0..terms.div_ceil(2))
}

/// Copies a block of `b`.
pub(super) fn panels<'m, V: Vectors>(cpu: V, b: &Matrix, pairs: bool, memory: &'m mut Vec<f32>) -> Panels<'m> {
    let [terms, n] = b.shape;
    let width = panel_width::<V>();
    let rows = if pairs { terms.div_ceil(2) } else { terms };
    let paired_columns = b.t().as_pairs().filter(|_| pairs);
    let pairs_afterwards = pairs && paired_columns.is_none() && !b.lies_by_rows();
    // The spare row keeps the panels from competing for the same places in the cache, and completes the last pair.
    let stride = (if pairs_afterwards { terms } else { rows } + 1) * width;
    let memory = aligned(memory, n.div_ceil(width) * stride);
    if let Some(columns) = paired_columns {
        copy_panels(cpu, &columns.t(), memory, stride);
    } else if !b.lies_by_rows() {
        copy_panels(cpu, b, memory, stride);
    } else if V::MAY_HAVE_PAIRS && pairs {
        with_float!(b.dtype, T => pair_rows::<V, T>(cpu, b, memory, stride));
    } else {
        with_float!(b.dtype, T => widen_rows::<V, T>(cpu, b, memory, stride));
    }
    if pairs_afterwards {
        memory.chunks_exact_mut(stride).for_each(|panel| pair_in_place(cpu, panel, terms));
    }
    Panels::packed(cpu, memory, [rows, n], stride, pairs)
}

fn copy_panels<V: Vectors>(cpu: V, b: &Matrix, memory: &mut [f32], stride: usize) {
    let [terms, n] = b.shape;
    for (columns, panel) in ranges(n, panel_width::<V>()).zip(memory.chunks_exact_mut(stride)) {
        let mut panel = MatrixMut::dense(panel, terms, panel_width::<V>());
        copy(cpu, &b.columns(columns.clone()), &mut panel.part(0..terms, 0..columns.len()));
    }
}

/// Reads `b`, which lies by rows, in memory order.
fn widen_rows<V: Vectors, T: Float>(cpu: V, b: &Matrix, memory: &mut [f32], stride: usize) {
    let [terms, n] = b.shape;
    cpu.enter(
        #[inline(always)]
        || {
            let width = const { panel_width::<V>() };
            let ahead = AHEAD.max(AHEAD_BYTES / (n * size_of::<T>()).max(256));
            for term in 0..terms {
                prefetch(b.row::<T>((term + ahead).min(terms - 1)).as_ptr(), 0..n);
                let parts = b.row::<T>(term).chunks_exact(width);
                let rest = parts.remainder();
                for (panel, part) in parts.enumerate() {
                    widen(cpu, part, &mut memory[panel * stride + term * width..][..width]);
                }
                for (vector, part) in rest.chunks(V::LANES).enumerate() {
                    cpu.store(&mut memory[n / width * stride + term * width + vector * V::LANES..], cpu.load(part));
                }
            }
        },
    );
}

/// As [`widen_rows`], but joins each two rows into one of pairs.
fn pair_rows<V: Vectors, T: Float>(cpu: V, b: &Matrix, memory: &mut [f32], stride: usize) {
    let [terms, n] = b.shape;
    cpu.enter(
        #[inline(always)]
        || {
            let width = const { panel_width::<V>() };
            for (row, both) in ranges(terms, 2).enumerate() {
                both.clone().for_each(|term| prefetch(b.row::<T>((term + AHEAD).min(terms - 1)).as_ptr(), 0..n));
                let low = b.row::<T>(both.start);
                let high = b.row::<T>(both.end - 1);
                // An odd last row is paired with zeros.
                let kept = if both.len() == 2 { u32::MAX } else { 0xffff };
                for (panel, columns) in ranges(n, width).enumerate() {
                    let out = &mut memory[panel * stride + row * width..][..columns.len()];
                    map(out, [&low[columns.clone()], &high[columns]], |[low, high]| {
                        f32::from_bits(pair(low.to_f32(), high.to_f32()).to_bits() & kept)
                    });
                }
            }
        },
    );
}

/// Two values that each fit a `bf16`, in the bits of one `f32`.
#[inline(always)]
fn pair(low: f32, high: f32) -> f32 {
    f32::from_bits(low.to_bits() >> 16 | high.to_bits() & 0xffff_0000)
}

/// Fills the first half of `row`, whose length is a multiple of 16, with pairs of its values.
#[inline(always)]
fn pair_neighbors(row: &mut [f32]) {
    for group in 0..row.len() / 16 {
        let values: [f32; 16] = row.as_chunks().0[group];
        row.as_chunks_mut::<8>().0[group] = std::array::from_fn(|i| pair(values[2 * i], values[2 * i + 1]));
    }
}

/// Fills the first half of a panel, which has a spare row after its `terms`, with pairs of its rows.
fn pair_in_place<V: Vectors>(cpu: V, panel: &mut [f32], terms: usize) {
    cpu.enter(
        #[inline(always)]
        || {
            let groups = panel_width::<V>() / 8;
            let panel = panel.as_chunks_mut::<8>().0;
            panel[terms * groups..].fill([0.0; 8]);
            for row in 0..terms.div_ceil(2) {
                for group in 0..groups {
                    let low = panel[2 * row * groups + group];
                    let high = panel[(2 * row + 1) * groups + group];
                    panel[row * groups + group] = std::array::from_fn(|i| pair(low[i], high[i]));
                }
            }
        },
    );
}
