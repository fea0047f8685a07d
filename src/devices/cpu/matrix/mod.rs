//! Matrices of floats that are known to lie within their memory, and their products.
//!
//! A product reads its operands where they lie, in any float dtype and with any strides, and sums in `f32`.

mod blocked;
mod copy;
mod dots;
mod kernel;
mod output;
mod pack;
mod product;
#[cfg(test)]
mod tests;

use std::ops::Range;

use bytemuck::cast_slice;

pub(super) use self::blocked::FEW_ROWS;
pub(super) use self::output::{MatrixMut, Tile};
use super::vectors::MAX_LANES;
use crate::ops::{DType, Layout};

/// Where each row lies, or each column. An element lies at the sum of its row's offset and its column's.
#[derive(Clone, Copy)]
enum Offsets<'a> {
    Strided(usize),
    Listed(&'a [usize]),
}

impl Offsets<'_> {
    #[inline(always)]
    fn at(self, index: usize) -> usize {
        match self {
            Self::Strided(stride) => index * stride,
            Self::Listed(offsets) => offsets[index],
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    /// From the offset 0 on.
    bytes: &'a [u8],
    dtype: DType,
    shape: [usize; 2],
    offsets: [Offsets<'a>; 2],
    /// Whether a whole vector can be read from any element on.
    is_padded: bool,
    /// Whether a `bf16` holds each value exactly.
    fits_bf16: bool,
}

/// Evaluates an expression with a name bound to the type of a matrix's elements.
macro_rules! with_float {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            $crate::DType::F16 => {
                type $T = half::f16;
                $body
            }
            $crate::DType::BF16 => {
                type $T = half::bf16;
                $body
            }
            _ => {
                type $T = f32;
                $body
            }
        }
    };
}

pub(super) use with_float;

impl<'a> Matrix<'a> {
    /// How many elements to leave after a matrix, so that products need not copy it to read its last vector.
    pub(super) const PADDING: usize = MAX_LANES;

    #[inline]
    fn new(bytes: &'a [u8], dtype: DType, shape: [usize; 2], offsets: [Offsets<'a>; 2]) -> Self {
        let farthest = |dim: usize| match offsets[dim] {
            Offsets::Strided(stride) => (shape[dim] - 1) * stride,
            Offsets::Listed(offsets) => offsets.iter().fold(0, |most, &offset| most.max(offset)),
        };
        let reach = if shape.contains(&0) { 0 } else { farthest(0) + farthest(1) + 1 };
        assert!(dtype.is_float() && reach * dtype.size() <= bytes.len());
        let is_padded = (reach + Self::PADDING) * dtype.size() <= bytes.len();
        Self { bytes, dtype, shape, offsets, is_padded, fits_bf16: dtype == DType::BF16 }
    }

    /// Row-major, at the start of `data`.
    #[inline]
    pub(super) fn dense(data: &'a [f32], rows: usize, columns: usize) -> Self {
        Self::strided(cast_slice(data), DType::F32, 0, [rows, columns], [columns, 1])
    }

    #[inline]
    pub(super) fn strided(bytes: &'a [u8], dtype: DType, first: usize, shape: [usize; 2], steps: [usize; 2]) -> Self {
        Self::new(bytes.get(first * dtype.size()..).unwrap_or(&[]), dtype, shape, steps.map(Offsets::Strided))
    }

    /// The matrix with this row-major number among the last two dimensions of a layout.
    pub(super) fn of(bytes: &'a [u8], dtype: DType, layout: &Layout, number: usize) -> Self {
        let dim = layout.shape.len() - 2;
        let pair = |values: &[usize]| [values[dim], values[dim + 1]];
        Self::strided(bytes, dtype, layout.leading(dim).position(number), pair(&layout.shape), pair(&layout.strides))
    }

    /// Rows that start at these places in `data`, and may overlap. `data` should be in the cache.
    #[inline]
    pub(super) fn listed(data: &'a [f32], starts: &'a [usize], columns: usize) -> Self {
        Self::listed_in(cast_slice(data), DType::F32, starts, columns)
    }

    /// The same, in any float dtype.
    #[inline]
    pub(super) fn listed_in(bytes: &'a [u8], dtype: DType, starts: &'a [usize], columns: usize) -> Self {
        Self::new(bytes, dtype, [starts.len(), columns], [Offsets::Listed(starts), Offsets::Strided(1)])
    }

    /// Notes that the values were widened from `dtype`, so that a product may narrow them again.
    pub(super) fn widened_from(self, dtype: DType) -> Self {
        Self { fits_bf16: dtype == DType::BF16, ..self }
    }

    pub(super) fn height(&self) -> usize {
        self.shape[0]
    }

    #[inline]
    pub(super) fn t(self) -> Self {
        Self { shape: [self.shape[1], self.shape[0]], offsets: [self.offsets[1], self.offsets[0]], ..self }
    }

    #[inline]
    pub(super) fn rows(mut self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.shape[0]);
        self.shape[0] = rows.len();
        match &mut self.offsets[0] {
            Offsets::Strided(stride) => {
                self.bytes = self.bytes.get(rows.start * *stride * self.dtype.size()..).unwrap_or(&[]);
            }
            Offsets::Listed(offsets) => *offsets = &offsets[rows],
        }
        self
    }

    #[inline]
    pub(super) fn columns(self, columns: Range<usize>) -> Self {
        self.t().rows(columns).t()
    }

    /// Whether the elements of each row lie side by side.
    #[inline(always)]
    fn lies_by_rows(&self) -> bool {
        matches!(self.offsets[1], Offsets::Strided(stride) if stride == 1 || self.shape[1] == 1)
    }

    /// The kernel is compiled for listed rows of `f32` alone.
    #[inline(always)]
    fn is_listed_half(&self) -> bool {
        matches!(self.offsets[0], Offsets::Listed(_)) && self.dtype != DType::F32
    }

    /// Whether the kernel can read its rows as they are.
    #[inline(always)]
    fn has_f32_rows(&self) -> bool {
        self.dtype == DType::F32 && self.lies_by_rows()
    }

    /// The same bytes with each two neighbours in a row as one `f32`, if they are `bf16` and lie suitably.
    fn as_pairs(&self) -> Option<Self> {
        let [Offsets::Strided(stride), Offsets::Strided(1)] = self.offsets else { return None };
        let [rows, columns] = self.shape;
        let values = bytemuck::try_cast_slice::<u8, f32>(&self.bytes[..self.bytes.len() / 4 * 4]).ok()?;
        let fits = self.dtype == DType::BF16 && stride.is_multiple_of(2) && columns.is_multiple_of(2);
        fits.then(|| Self::strided(cast_slice(values), DType::F32, 0, [rows, columns / 2], [stride / 2, 1]))
    }

    /// The elements from the offset 0 on. `T` is the matrix's dtype.
    #[inline(always)]
    fn elements<T: bytemuck::Pod>(&self) -> &'a [T] {
        assert!(size_of::<T>() == self.dtype.size());
        cast_slice(self.bytes)
    }

    /// One row of a matrix that lies by rows.
    #[inline(always)]
    fn row<T: bytemuck::Pod>(&self, row: usize) -> &'a [T] {
        &self.elements()[self.offsets[0].at(row)..][..self.shape[1]]
    }
}

/// Cuts `0..len` into ranges of `step`, and perhaps a shorter one.
#[inline(always)]
pub(super) fn ranges(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    std::iter::successors(Some(0), move |first| Some(first + step))
        .take_while(move |&first| first < len)
        .map(move |first| first..len.min(first + step))
}

/// The work of a matrix product in the pool's units. One with few rows or columns is bound by memory.
pub(super) fn work(m: usize, n: usize, k: usize) -> usize {
    m.max(8).saturating_mul(n.max(8)).saturating_mul(k) / 8
}
