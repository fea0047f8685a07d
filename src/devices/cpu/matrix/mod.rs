//! Strided matrices of `f32`, which are known to lie within their memory.

#[cfg(target_arch = "x86_64")]
mod blocked;
mod product;

use std::marker::PhantomData;
use std::ops::Range;

use crate::ops::Layout;

#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    /// From its first element to its last.
    data: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

impl<'a> Matrix<'a> {
    fn new(data: &'a [f32], offset: usize, shape: [usize; 2], strides: [usize; 2]) -> Self {
        let reach = || (shape[0] - 1) * strides[0] + (shape[1] - 1) * strides[1];
        Self { data: if shape.contains(&0) { &[] } else { &data[offset..=offset + reach()] }, shape, strides }
    }

    /// Row-major, at the start of `data`.
    pub(super) fn dense(data: &'a [f32], rows: usize, columns: usize) -> Self {
        Self::new(data, 0, [rows, columns], [columns, 1])
    }

    /// The matrix with this row-major number among the last two dimensions of a layout.
    pub(super) fn of(data: &'a [f32], layout: &Layout, number: usize) -> Self {
        let dim = layout.shape.len() - 2;
        let pair = |values: &[usize]| [values[dim], values[dim + 1]];
        Self::new(data, layout.leading(dim).position(number), pair(&layout.shape), pair(&layout.strides))
    }

    pub(super) fn height(&self) -> usize {
        self.shape[0]
    }

    pub(super) fn t(self) -> Self {
        Self { data: self.data, shape: [self.shape[1], self.shape[0]], strides: [self.strides[1], self.strides[0]] }
    }

    pub(super) fn rows(self, rows: Range<usize>) -> Self {
        Self::new(self.data, rows.start * self.strides[0], [rows.len(), self.shape[1]], self.strides)
    }

    pub(super) fn columns(self, columns: Range<usize>) -> Self {
        self.t().rows(columns).t()
    }
}

/// A rectangle of a row-major matrix, borrowed exclusively.
pub(super) struct MatrixMut<'a> {
    start: *mut f32,
    shape: [usize; 2],
    stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: it is an exclusive borrow of its elements, like `&mut [f32]`.
unsafe impl Send for MatrixMut<'_> {}

/// A part of a matrix, and which rows and columns it is.
pub(super) type Tile<'a> = (MatrixMut<'a>, Range<usize>, Range<usize>);

impl<'a> MatrixMut<'a> {
    pub(super) fn dense(data: &'a mut [f32], rows: usize, columns: usize) -> Self {
        Self {
            start: data[..rows * columns].as_mut_ptr(),
            shape: [rows, columns],
            stride: columns,
            borrow: PhantomData,
        }
    }

    /// Cuts the matrix into disjoint tiles of at most this size.
    pub(super) fn tiles(
        self,
        [height, width]: [usize; 2],
    ) -> impl DoubleEndedIterator<Item = Tile<'a>> + ExactSizeIterator + Send {
        let across = self.shape[1].div_ceil(width);
        (0..self.shape[0].div_ceil(height) * across).map(move |number| {
            let (whole, row, column) = (&self, number / across * height, number % across * width);
            let shape = [height.min(whole.shape[0] - row), width.min(whole.shape[1] - column)];
            let start = whole.start.wrapping_add(row * whole.stride + column);
            (Self { start, shape, ..*whole }, row..row + shape[0], column..column + shape[1])
        })
    }

    pub(super) fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.shape[0]);
        // SAFETY: the row lies within the rectangle, which we borrow exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.shape[1]) }
    }

    /// Calls `visit` with each stretch of elements that lie side by side: each row, or else all of them at once.
    pub(super) fn for_each_run(&mut self, mut visit: impl FnMut(&mut [f32])) {
        let [rows, columns] = self.shape;
        if columns < self.stride {
            return (0..rows).for_each(|row| visit(self.row(row)));
        }
        // SAFETY: the rows are whole, so the rectangle is one run, which we borrow exclusively.
        visit(unsafe { std::slice::from_raw_parts_mut(self.start, rows * columns) });
    }

    pub(super) fn part(&mut self, rows: Range<usize>, columns: Range<usize>) -> MatrixMut<'_> {
        assert!(rows.end <= self.shape[0] && columns.end <= self.shape[1]);
        let start = self.start.wrapping_add(rows.start * self.stride + columns.start);
        MatrixMut { start, shape: [rows.len(), columns.len()], ..*self }
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn rows<const N: usize>(&mut self) -> [&mut [f32]; N] {
        assert!(N == self.shape[0]);
        // SAFETY: as in `row`, and no two rows overlap.
        std::array::from_fn(|row| unsafe {
            std::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.shape[1])
        })
    }
}

/// The work of a matrix product in the pool's units. One with few rows or columns is bound by memory.
pub(super) fn work(m: usize, n: usize, k: usize) -> usize {
    m.max(8).saturating_mul(n.max(8)).saturating_mul(k) / 8
}
