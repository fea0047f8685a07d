//! Where a tensor's elements lie in a buffer.
//!
//! The view methods trust their arguments, which the tensor layer has checked, and never reach outside the elements
//! of the layout that they start from.

use super::{DType, Dims};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Layout {
    pub shape: Dims,
    /// In elements. A stride of 0 repeats a value.
    pub strides: Dims,
    pub offset: usize,
}

impl Layout {
    /// Row-major order from the start of the buffer.
    #[inline]
    pub(crate) fn dense(shape: Dims) -> Self {
        let mut strides = shape;
        let mut step = 1;
        for stride in strides.iter_mut().rev() {
            let size = std::mem::replace(stride, step);
            step *= size.max(1);
        }
        Self { shape, strides, offset: 0 }
    }

    pub(crate) fn elements(&self) -> usize {
        self.shape.elements()
    }

    /// Whether the elements are one run in row-major order, at any offset.
    pub(crate) fn is_contiguous(&self) -> bool {
        let mut step = 1;
        for (&size, &stride) in self.shape.iter().zip(self.strides.iter()).rev() {
            if size != 1 && stride != step {
                return self.elements() == 0;
            }
            step *= size;
        }
        true
    }

    /// Whether this is all of a buffer of `elements`, in order.
    pub(crate) fn covers(&self, elements: usize) -> bool {
        self.elements() == elements && self.is_contiguous()
    }

    /// The dimensions listed, in that order. Any left out must have size 1, or are read at index 0.
    pub(crate) fn permute(&self, order: &[usize]) -> Self {
        Self {
            shape: order.iter().map(|&dim| self.shape[dim]).collect(),
            strides: order.iter().map(|&dim| self.strides[dim]).collect(),
            offset: self.offset,
        }
    }

    pub(crate) fn transpose(mut self, a: usize, b: usize) -> Self {
        self.shape.swap(a, b);
        self.strides.swap(a, b);
        self
    }

    /// `length` indices of a dimension, `step` apart.
    pub(crate) fn slice(mut self, dim: usize, start: usize, length: usize, step: usize) -> Self {
        self.offset += start * self.strides[dim];
        self.shape[dim] = length;
        if length > 1 {
            self.strides[dim] *= step;
        }
        self
    }

    pub(crate) fn narrow(self, dim: usize, start: usize, length: usize) -> Self {
        self.slice(dim, start, length, 1)
    }

    /// Repeats dimensions of size 1, and adds leading ones, to reach `shape`.
    pub(crate) fn expand(&self, shape: Dims) -> Self {
        let added = shape.len() - self.shape.len();
        let stride = |dim: usize| match dim.checked_sub(added) {
            Some(own) if self.shape[own] == shape[dim] => self.strides[own],
            _ => 0,
        };
        Self { shape, strides: (0..shape.len()).map(stride).collect(), offset: self.offset }
    }

    /// The same steps, from position 0.
    pub(crate) fn rebased(self) -> Self {
        Self { offset: 0, ..self }
    }

    /// Each repeating dimension cut down to size 1.
    pub(crate) fn without_repeats(&self) -> Self {
        let sizes = self.shape.iter().zip(self.strides.iter());
        Self { shape: sizes.map(|(&size, &stride)| if stride == 0 { size.min(1) } else { size }).collect(), ..*self }
    }

    /// The same elements in the same order, in the fewest dimensions.
    pub(crate) fn coalesce(&self) -> Self {
        let [merged] = Self::coalesce_all([self]);
        merged
    }

    /// Layouts of one shape, with the dimensions merged that can be in all of them.
    #[inline]
    pub(crate) fn coalesce_all<const N: usize>(layouts: [&Self; N]) -> [Self; N] {
        let mut merged = layouts.map(|layout| Self { offset: layout.offset, ..Self::default() });
        for (dim, &size) in layouts[0].shape.iter().enumerate().filter(|(_, size)| **size != 1) {
            let continues =
                |number: usize| merged[number].strides.last() == Some(&(size * layouts[number].strides[dim]));
            let merges = (0..N).all(continues);
            for (merged, layout) in merged.iter_mut().zip(layouts) {
                if merges {
                    let last = merged.shape.len() - 1;
                    merged.shape[last] *= size;
                    merged.strides[last] = layout.strides[dim];
                } else {
                    merged.shape.push(size);
                    merged.strides.push(layout.strides[dim]);
                }
            }
        }
        merged
    }

    /// The same elements under another shape, if strides can express it.
    pub(crate) fn reshape(&self, shape: Dims) -> Option<Self> {
        if self.is_contiguous() {
            return Some(Self { offset: self.offset, ..Self::dense(shape) });
        }
        // Each evenly strided run must be cut into whole new dimensions.
        let runs = self.coalesce();
        let mut runs = runs.shape.iter().copied().zip(runs.strides.iter().copied()).rev();
        let mut strides = shape;
        let (mut left, mut step) = (1, 1);
        for (stride, &size) in strides.iter_mut().zip(shape.iter()).rev() {
            if left == 1 && size != 1 {
                (left, step) = runs.next()?;
            }
            if left % size != 0 {
                return None;
            }
            *stride = step;
            (left, step) = (left / size, step * size);
        }
        Some(Self { shape, strides, offset: self.offset })
    }

    /// Where the element with this row-major index lies.
    pub(crate) fn position(&self, mut index: usize) -> usize {
        let mut position = self.offset;
        for (&size, &stride) in self.shape.iter().zip(self.strides.iter()).rev() {
            position += index % size * stride;
            index /= size;
        }
        position
    }

    /// The first `rank` dimensions alone.
    pub(crate) fn leading(&self, rank: usize) -> Self {
        Self { shape: Dims::of(&self.shape[..rank]), strides: Dims::of(&self.strides[..rank]), offset: self.offset }
    }

    /// The dimensions from `first` on alone.
    pub(crate) fn trailing(&self, first: usize) -> Self {
        Self { shape: Dims::of(&self.shape[first..]), strides: Dims::of(&self.strides[first..]), offset: self.offset }
    }
}

/// The dtype and shape of a dense buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Spec {
    pub dtype: DType,
    pub shape: Dims,
}

impl Spec {
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.shape.elements() * self.dtype.size()
    }
}
