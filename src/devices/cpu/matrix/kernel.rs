//! The product of a few rows of `a`, a *strip*, with the panels of `b`, summed in registers.

use super::super::simd::prefetch;
use super::super::vectors::{Float, Vectors};
use super::{Matrix, MatrixMut, Offsets, ranges, with_float};
use crate::ops::DType;

/// The most rows in a strip.
pub(super) const ROWS: usize = 6;
/// How many terms of the next strip are prefetched at a time.
const PREFETCHED: usize = 32;

/// How many vectors of each row of a whole strip the registers hold.
const fn across<V: Vectors>() -> usize {
    V::REGISTERS / 8
}

pub(super) const fn panel_width<V: Vectors>() -> usize {
    across::<V>() * V::LANES
}

/// What becomes of the sums.
#[derive(Clone, Copy)]
pub(super) struct Scaling {
    pub scale: f32,
    /// Whether they are added to the output, or replace it.
    pub add: bool,
}

/// The columns of `b` in groups of [`panel_width`]. A whole vector can be read wherever one starts within a row.
#[derive(Clone, Copy)]
pub(super) struct Panels<'a> {
    bytes: &'a [u8],
    dtype: DType,
    shape: [usize; 2],
    /// Where each row starts, within a panel.
    rows: Offsets<'a>,
    /// From one panel to the next.
    stride: usize,
    /// Whether each element is two `bf16`, of consecutive terms. The strip's elements then are too.
    has_pairs: bool,
    /// If the panels stream from memory, the elements from each one that is read to the one that is prefetched.
    lead: Option<usize>,
}

impl<'a> Panels<'a> {
    #[inline(always)]
    pub(super) fn fit_in_place<V: Vectors>(b: &Matrix) -> bool {
        b.lies_by_rows() && !b.is_listed_half() && (b.is_padded || b.shape[1].is_multiple_of(V::LANES))
    }

    #[inline(always)]
    pub(super) fn in_place<V: Vectors>(b: &Matrix<'a>) -> Self {
        assert!(Self::fit_in_place::<V>(b));
        let Matrix { bytes, dtype, shape, offsets: [rows, _], .. } = *b;
        Self { bytes, dtype, shape, rows, stride: panel_width::<V>(), has_pairs: false, lead: None }
    }

    /// Fetches the rows that follow these panels while they are read. Those are too far apart for the processor to foresee.
    #[inline(always)]
    pub(super) fn streamed(self) -> Self {
        let Offsets::Strided(stride) = self.rows else { return self };
        Self { lead: Some(self.shape[0] * stride), ..self }
    }

    /// Panels that are each a dense matrix, `stride` apart.
    pub(super) fn packed<V: Vectors>(cpu: V, data: &'a [f32], shape: [usize; 2], stride: usize, pairs: bool) -> Self {
        let width = panel_width::<V>();
        assert!(shape[0] * width <= stride && shape[1].div_ceil(width) * stride <= data.len());
        assert!(!pairs || cpu.uses_pairs());
        Self {
            bytes: bytemuck::cast_slice(data),
            dtype: DType::F32,
            shape,
            rows: Offsets::Strided(width),
            stride,
            has_pairs: pairs,
            lead: None,
        }
    }
}

/// Rows to fetch into the cache during a pass, since the next one will read them.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    start: *const u8,
    /// In bytes.
    row_stride: usize,
    term_stride: usize,
    /// How many of them are left, and how many are fetched with each panel. Memory could not keep up with all at once.
    rows: usize,
    rows_per_panel: usize,
}

impl Ahead {
    pub(super) const NOTHING: Self =
        Self { start: std::ptr::null(), row_stride: 0, term_stride: 0, rows: 0, rows_per_panel: 0 };

    /// The rows of `a` from `first` on, which need not exist, during a pass over so many panels.
    #[inline(always)]
    pub(super) fn rows(a: &Matrix, first: usize, pairs: bool, panels: usize) -> Self {
        let size = a.dtype.size();
        match a.offsets {
            [Offsets::Strided(stride), Offsets::Strided(1)] => Self {
                start: a.bytes.as_ptr().wrapping_add(first * stride * size),
                row_stride: stride * size,
                term_stride: size << usize::from(pairs),
                rows: ROWS,
                rows_per_panel: ROWS.div_ceil(panels),
            },
            _ => Self::NOTHING,
        }
    }
}

/// Multiplies a strip, which has rows of `f32`, by each panel. The panels must have been made for `V`.
#[inline(always)]
pub(super) fn pass<V: Vectors>(cpu: V, out: &mut MatrixMut, strip: &Matrix, b: &Panels, by: Scaling, ahead: Ahead) {
    assert!(strip.has_f32_rows() && strip.shape[1] == b.shape[0] && out.shape == [strip.shape[0], b.shape[1]]);
    macro_rules! run {
        ($($rows:literal)*) => {
            match strip.shape[0] {
                $($rows => Pass::<V, $rows>::run(cpu, out, strip, b, by, ahead),)*
                _ => unreachable!("a strip has 1 to {ROWS} rows"),
            }
        };
    }
    run!(1 2 3 4 5 6);
}

struct Pass<'a, V, const M: usize> {
    cpu: V,
    rows: [*const f32; M],
    b: &'a Panels<'a>,
    scaling: Scaling,
    ahead: Ahead,
}

impl<V: Vectors, const M: usize> Pass<'_, V, M> {
    fn run(cpu: V, out: &mut MatrixMut, strip: &Matrix, b: &Panels, scaling: Scaling, ahead: Ahead) {
        cpu.enter(
            #[inline(always)]
            || {
                let mut pass = Pass { cpu, rows: [std::ptr::null(); M], b, scaling, ahead };
                for (row, start) in pass.rows.iter_mut().enumerate() {
                    *start = strip.row(row).as_ptr();
                }
                match b.rows {
                    Offsets::Strided(stride) if V::MAY_HAVE_PAIRS && b.has_pairs => {
                        pass.across::<f32, true>(out, |term| term * stride);
                    }
                    Offsets::Strided(stride) => {
                        with_float!(b.dtype, T => pass.across::<T, false>(out, |term| term * stride));
                    }
                    Offsets::Listed(offsets) => {
                        assert!(b.dtype == DType::F32 && offsets.len() == b.shape[0]);
                        // SAFETY: each term is a row, and so has an offset.
                        pass.across::<f32, false>(out, |term| unsafe { *offsets.get_unchecked(term) });
                    }
                }
            },
        );
    }

    /// `T` is the panels' dtype, and `offset` gives where each of their rows starts.
    #[inline(always)]
    fn across<T: Float, const PAIRS: bool>(&mut self, out: &mut MatrixMut, offset: impl Fn(usize) -> usize + Copy) {
        let mut first = 0;
        while first < self.b.shape[1] {
            // With few rows, more vectors are taken at once, to keep enough sums in flight.
            first += match (self.b.shape[1] - first).div_ceil(V::LANES) {
                8.. if const { M == 1 } => self.multiply::<T, 8, PAIRS>(out, first, offset),
                4.. if const { M <= 2 || across::<V>() == 4 } => self.multiply::<T, 4, PAIRS>(out, first, offset),
                3 if const { across::<V>() == 4 } => self.multiply::<T, 3, PAIRS>(out, first, offset),
                2.. => self.multiply::<T, 2, PAIRS>(out, first, offset),
                _ => self.multiply::<T, 1, PAIRS>(out, first, offset),
            };
            self.ahead.start = self.ahead.start.wrapping_add(self.ahead.rows_per_panel * self.ahead.row_stride);
            self.ahead.rows = self.ahead.rows.saturating_sub(self.ahead.rows_per_panel);
        }
    }

    /// Computes `W` vectors of each row from the column `first` on, where a panel starts, and gives their width.
    #[inline(always)]
    fn multiply<T: Float, const W: usize, const PAIRS: bool>(
        &self,
        out: &mut MatrixMut,
        first: usize,
        offset: impl Fn(usize) -> usize,
    ) -> usize {
        let cpu = self.cpu;
        let end = self.b.shape[1].min(first + W * V::LANES);
        let mut out = out.part(0..M, first..end);
        for row in 0..M {
            prefetch(out.row(row).as_ptr(), 0..W * V::LANES);
        }
        let sums = self.sums::<T, W, PAIRS>(first, offset);
        let scale = cpu.splat(self.scaling.scale);
        for (row, sums) in sums.into_iter().enumerate() {
            let row = out.row(row);
            for (vector, sum) in sums.into_iter().enumerate() {
                let out = if vector + 1 < W {
                    &mut row[vector * V::LANES..][..V::LANES]
                } else {
                    &mut row[vector * V::LANES..]
                };
                let old = if self.scaling.add { cpu.load(out) } else { cpu.splat(0.0) };
                cpu.store(out, cpu.mul_add(scale, sum, old));
            }
        }
        W * V::LANES
    }

    #[inline(always)]
    fn sums<T: Float, const W: usize, const PAIRS: bool>(
        &self,
        first: usize,
        offset: impl Fn(usize) -> usize,
    ) -> [[V::Vector; W]; M] {
        let panel = self.b.bytes.as_ptr().cast::<T>().wrapping_add(first / panel_width::<V>() * self.b.stride);
        let Ahead { start, row_stride, term_stride, rows, rows_per_panel } = self.ahead;
        let prefetched_rows = rows.min(rows_per_panel);
        let depth = self.b.shape[0];
        let mut sums = [[self.cpu.splat(0.0); W]; M];
        if let Some(lead) = self.b.lead {
            for term in 0..depth {
                prefetch(panel.wrapping_add(offset(term) + lead), 0..W * V::LANES);
                // SAFETY: the panels have this row, and `W` vectors start within it.
                unsafe { self.add_term::<T, W, PAIRS>(&mut sums, term, panel.add(offset(term))) };
            }
            return sums;
        }
        for terms in ranges(depth, if prefetched_rows == 0 { depth } else { PREFETCHED }) {
            for row in 0..prefetched_rows {
                let start = start.wrapping_add(row * row_stride + terms.start * term_stride);
                prefetch(start, 0..PREFETCHED * size_of::<f32>());
            }
            for term in terms {
                // SAFETY: the panels have this row, and `W` vectors start within it.
                unsafe { self.add_term::<T, W, PAIRS>(&mut sums, term, panel.add(offset(term))) };
            }
        }
        sums
    }

    /// # Safety
    ///
    /// `values` must point into the panels' row `term`, where a panel starts, and `W` vectors must start within the row.
    #[inline(always)]
    unsafe fn add_term<T: Float, const W: usize, const PAIRS: bool>(
        &self,
        sums: &mut [[V::Vector; W]; M],
        term: usize,
        values: *const T,
    ) {
        let cpu = self.cpu;
        let mut vectors = [cpu.splat(0.0); W];
        for (number, vector) in vectors.iter_mut().enumerate() {
            let place = number / across::<V>() * self.b.stride + number % across::<V>() * V::LANES;
            // SAFETY: a vector that starts within a row of the panels can be read whole.
            *vector = unsafe { T::load(cpu, values.add(place)) };
        }
        for (row, sums) in self.rows.iter().zip(sums) {
            // SAFETY: the strip has as many columns as the panels have rows.
            let value = cpu.splat(unsafe { *row.add(term) });
            for (sum, vector) in sums.iter_mut().zip(vectors) {
                *sum = match PAIRS {
                    // SAFETY: panels have pairs only if the processor uses them.
                    true => unsafe { cpu.add_pair_products(value, vector, *sum) },
                    false => cpu.mul_add(value, vector, *sum),
                };
            }
        }
    }
}
