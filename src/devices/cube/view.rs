//! Device memory, and the views of it that kernels take.

use std::cell::Cell;
use std::rc::Rc;

use super::driver::Handle;
use crate::DType;
use crate::ops::{Dims, Extremes, Layout, Spec};

pub(crate) struct Memory {
    /// Padded, so that the last vector of any dtype is whole.
    pub(super) handle: Handle,
    pub(super) bytes: usize,
    /// Of all its elements, if they are known. A kernel that writes to it clears them.
    pub(super) extremes: Cell<Option<Extremes>>,
    /// It holds the log-sum-exps of an attention whose dropout a library drew, so that library must do the backward pass.
    #[cfg(feature = "cuda")]
    pub(super) has_library_dropout: Cell<bool>,
}

pub(super) type Buffer = Rc<Memory>;

#[derive(Clone)]
pub(super) struct View {
    pub buffer: Buffer,
    pub dtype: DType,
    pub layout: Layout,
}

impl View {
    pub(super) fn whole(buffer: &Buffer, spec: &Spec) -> Self {
        Self { buffer: buffer.clone(), dtype: spec.dtype, layout: Layout::dense(spec.shape) }
    }

    pub(super) fn with(&self, layout: Layout) -> Self {
        Self { layout, ..self.clone() }
    }

    pub(super) fn shape(&self) -> Dims {
        self.layout.shape
    }

    pub(super) fn elements(&self) -> usize {
        self.layout.elements()
    }

    /// How many rows there are along the last dimension, and their width.
    pub(super) fn rows(&self) -> [usize; 2] {
        let [rows, width, _] = self.shape().around(self.shape().len() - 1);
        [rows, width]
    }

    /// Whether this is all of its buffer, in order.
    pub(super) fn is_whole(&self) -> bool {
        self.layout.covers(self.buffer.bytes / self.dtype.size())
    }

    pub(super) fn shares_buffer(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.buffer, &other.buffer)
    }

    pub(super) fn expand(&self, shape: Dims) -> Self {
        self.with(self.layout.expand(shape))
    }

    pub(super) fn narrow(&self, dim: usize, start: usize, length: usize) -> Self {
        self.with(self.layout.narrow(dim, start, length))
    }

    pub(super) fn permute(&self, order: &[usize]) -> Self {
        self.with(self.layout.permute(order))
    }

    /// With `dim` moved to the end.
    pub(super) fn along(&self, dim: usize) -> Self {
        self.permute(&(0..self.shape().len()).filter(|&other| other != dim).chain([dim]).collect::<Dims>())
    }

    /// With a dimension cut in two, of which the outer has size `parts`.
    pub(super) fn cut(&self, dim: usize, parts: usize) -> Self {
        let order: Dims = (0..=dim).chain(dim..self.shape().len()).collect();
        let mut layout = self.layout.permute(&order);
        layout.shape[dim + 1] /= parts.max(1);
        (layout.shape[dim], layout.strides[dim]) = (parts, layout.strides[dim] * layout.shape[dim + 1]);
        self.with(layout)
    }

    /// A vector, repeated so that it runs along dimension `dim` of `shape`.
    pub(super) fn spread(&self, dim: usize, shape: Dims) -> Self {
        let strides = (0..shape.len()).map(|other| if other == dim { self.layout.strides[0] } else { 0 }).collect();
        self.with(Layout { shape, strides, offset: self.layout.offset })
    }
}
