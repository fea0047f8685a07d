//! A matrix to write, which can be cut into tiles for the threads.

use std::marker::PhantomData;
use std::ops::Range;

use super::super::vectors::Float;
use super::super::view::Scratch;
use crate::Result;

/// A rectangle of a row-major matrix, borrowed exclusively.
pub(in super::super) struct MatrixMut<'a, T = f32> {
    start: *mut T,
    pub(super) shape: [usize; 2],
    stride: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it is an exclusive borrow of its elements, like `&mut [T]`.
unsafe impl<T: Send> Send for MatrixMut<'_, T> {}

/// A part of a matrix, and which rows and columns it is.
pub(in super::super) type Tile<'a, T = f32> = (MatrixMut<'a, T>, Range<usize>, Range<usize>);

impl<'a, T: Send> MatrixMut<'a, T> {
    #[inline]
    pub(in super::super) fn dense(data: &'a mut [T], rows: usize, columns: usize) -> Self {
        let start = data[..rows * columns].as_mut_ptr();
        Self { start, shape: [rows, columns], stride: columns, borrow: PhantomData }
    }

    /// Cuts the matrix into disjoint tiles of at most this size.
    pub(in super::super) fn tiles(
        self,
        [height, width]: [usize; 2],
    ) -> impl DoubleEndedIterator<Item = Tile<'a, T>> + ExactSizeIterator + Send {
        let across = self.shape[1].div_ceil(width);
        (0..self.shape[0].div_ceil(height) * across).map(move |number| {
            let (whole, row, column) = (&self, number / across * height, number % across * width);
            let shape = [height.min(whole.shape[0] - row), width.min(whole.shape[1] - column)];
            let start = whole.start.wrapping_add(row * whole.stride + column);
            (Self { start, shape, ..*whole }, row..row + shape[0], column..column + shape[1])
        })
    }

    #[inline(always)]
    pub(in super::super) fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.shape[0]);
        // SAFETY: the row lies within the rectangle, which we borrow exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.shape[1]) }
    }

    /// Calls `visit` with each stretch of elements that lie side by side: each row, or else all of them at once.
    pub(in super::super) fn for_each_run(&mut self, mut visit: impl FnMut(&mut [T])) {
        let [rows, columns] = self.shape;
        if columns < self.stride {
            return (0..rows).for_each(|row| visit(self.row(row)));
        }
        // SAFETY: the rows are whole, so the rectangle is one run, which we borrow exclusively.
        visit(unsafe { std::slice::from_raw_parts_mut(self.start, rows * columns) });
    }

    #[inline(always)]
    pub(in super::super) fn part(&mut self, rows: Range<usize>, columns: Range<usize>) -> MatrixMut<'_, T> {
        assert!(rows.end <= self.shape[0] && columns.end <= self.shape[1]);
        let start = self.start.wrapping_add(rows.start * self.stride + columns.start);
        MatrixMut { start, shape: [rows.len(), columns.len()], ..*self }
    }
}

impl<T: Float> MatrixMut<'_, T> {
    /// Calls `compute` with the matrix itself or, for a half type, with a stand-in that is then rounded into it.
    #[inline]
    pub(in super::super) fn as_f32(&mut self, compute: impl FnOnce(&mut MatrixMut)) -> Result<()> {
        let Self { start, shape: [rows, columns], stride, .. } = *self;
        if size_of::<T>() == size_of::<f32>() {
            compute(&mut MatrixMut { start: start.cast(), shape: [rows, columns], stride, borrow: PhantomData });
            return Ok(());
        }
        let mut sums = Scratch::new(rows * columns)?;
        compute(&mut MatrixMut::dense(&mut sums, rows, columns));
        let mut rest = &sums[..];
        self.for_each_run(|run| T::narrow(rest.split_off(..run.len()).expect("the sizes are equal"), run));
        Ok(())
    }
}
