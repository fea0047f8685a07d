//! A kernel's inputs and outputs, and ways to see them as plain slices of the type that it computes in.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::number::{Number, with_stored};
use super::{copy, pool};
use crate::Result;
use crate::devices::scratch::{self, Charge};
use crate::devices::{Block, HostBuffer, Input, Output};
use crate::ops::{DType, Dims, Layout, MAX_RANK};

#[derive(Clone, Copy)]
pub(super) struct View<'a, 'l> {
    /// The whole buffer.
    pub bytes: &'a [u8],
    pub dtype: DType,
    pub layout: &'l Layout,
}

impl<'a, 'l> View<'a, 'l> {
    #[inline]
    pub(super) fn of(input: &'a Input<HostBuffer>) -> View<'a, 'a> {
        View {
            bytes: input.buffer.as_ref().map_or(&[], |buffer| buffer.bytes()),
            dtype: input.dtype(),
            layout: input.layout(),
        }
    }

    pub(super) fn shape(&self) -> &'l Dims {
        &self.layout.shape
    }

    pub(super) fn with_layout<'b>(&self, layout: &'b Layout) -> View<'a, 'b> {
        View { bytes: self.bytes, dtype: self.dtype, layout }
    }

    /// The elements, if they lie in order.
    pub(super) fn contiguous<T: Pod>(&self) -> Option<&'a [T]> {
        match self.layout.elements() {
            0 => Some(&[]),
            len => self.layout.is_contiguous().then(|| &cast_slice(self.bytes)[self.layout.offset..][..len]),
        }
    }

    /// Converts the elements from row-major index `start` on, to fill `out`. Quickest on a coalesced layout.
    pub(super) fn read<C: Number>(&self, start: usize, out: &mut [C]) {
        /// A shorter run is quicker to convert after it has been put together with others.
        const LONG_RUN: usize = 64;
        if out.is_empty() {
            return;
        }
        if C::stores(self.dtype) {
            return copy::read(self, start, cast_slice_mut(out));
        }
        let size = self.dtype.size();
        if let (&[.., width], [.., 1]) = (&*self.layout.shape, &*self.layout.strides)
            && width >= LONG_RUN.min(out.len())
        {
            return for_each_run(self.layout, start, out.len(), |position, _, run| {
                load(&self.bytes[position * size..][..run.len() * size], self.dtype, &mut out[run]);
            });
        }
        let mut gathered = [0u64; 256];
        let chunk = size_of_val(&gathered) / size;
        for (first, out) in (start..).step_by(chunk).zip(out.chunks_mut(chunk)) {
            let bytes = &mut cast_slice_mut::<_, u8>(&mut gathered)[..out.len() * size];
            copy::read(self, first, bytes);
            load(bytes, self.dtype, out);
        }
    }

    /// The elements in order, copied only if they have to be.
    pub(super) fn dense<C: Number>(&self) -> Result<Values<'a, C>> {
        if C::stores(self.dtype) {
            return copy::in_order(*self);
        }
        let (bytes, layout) = copy::untransposed(*self);
        let view = View { bytes: &bytes, dtype: self.dtype, layout: &layout.coalesce() };
        let mut values = Scratch::new(layout.elements())?;
        let piece = pool::per_piece(1);
        pool::for_each(values.len(), values.chunks_mut(piece).enumerate(), |(number, out)| {
            view.read(number * piece, out)
        });
        Ok(Values::Owned(values))
    }

    /// A buffer of `C` and the view's layout in it, copied only for another dtype.
    pub(super) fn strided<C: Number>(&self) -> Result<(Values<'a, C>, Layout)> {
        if self.dtype == C::DTYPE && !self.bytes.is_empty() {
            return Ok((Values::Borrowed(cast_slice(self.bytes)), *self.layout));
        }
        let distinct = self.layout.without_repeats();
        Ok((self.with_layout(&distinct).dense()?, Layout::dense(distinct.shape).expand(self.layout.shape)))
    }
}

/// Walks `len` elements from row-major index `start`, as runs along the last dimension. `visit` gets each run's
/// first position, its stride, and its place among the `len`.
#[inline(always)]
pub(super) fn for_each_run(
    layout: &Layout,
    start: usize,
    len: usize,
    mut visit: impl FnMut(usize, usize, Range<usize>),
) {
    let (shape, strides) = (&*layout.shape, &*layout.strides);
    if len == 0 {
        return;
    }
    let Some(last) = shape.len().checked_sub(1) else {
        return visit(layout.offset, 0, 0..len);
    };
    let (mut index, mut rest, mut row) = ([0; MAX_RANK], start / shape[last], layout.offset);
    for dim in (0..last).rev() {
        (index[dim], rest) = (rest % shape[dim], rest / shape[dim]);
        row += index[dim] * strides[dim];
    }
    let (mut column, mut done) = (start % shape[last], 0);
    while done < len {
        let run = (shape[last] - column).min(len - done);
        visit(row + column * strides[last], strides[last], done..done + run);
        (column, done) = (0, done + run);
        for dim in (0..last).rev() {
            index[dim] += 1;
            row += strides[dim];
            if index[dim] < shape[dim] {
                break;
            }
            row -= std::mem::take(&mut index[dim]) * strides[dim];
        }
    }
}

/// Working memory with any contents. Unlike a `Vec`, it is cached, it counts against the device's budget, and running
/// out is an error.
pub(super) struct Scratch<T> {
    block: Block,
    _charge: Option<Charge>,
    element: PhantomData<T>,
}

impl<T: Pod> Scratch<T> {
    pub(super) fn new(len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<T>());
        Ok(Self { _charge: scratch::charge(bytes)?, block: Block::new(bytes)?, element: PhantomData })
    }
}

impl<T: Pod> Deref for Scratch<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        cast_slice(self.block.bytes())
    }
}

impl<T: Pod> DerefMut for Scratch<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        cast_slice_mut(self.block.bytes_mut())
    }
}

pub(super) enum Values<'a, T> {
    Borrowed(&'a [T]),
    Owned(Scratch<T>),
}

impl<T: Pod> Deref for Values<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::Borrowed(values) => values,
            Self::Owned(values) => values,
        }
    }
}

pub(super) struct Out<'a> {
    pub bytes: &'a mut [u8],
    pub dtype: DType,
    pub shape: &'a Dims,
}

impl<'a> Out<'a> {
    #[inline]
    pub(super) fn of(Output { buffer, meta }: &'a mut Output<HostBuffer>) -> Self {
        let bytes = std::sync::Arc::get_mut(buffer).expect("outputs are exclusive").bytes_mut();
        Self { bytes, dtype: meta.spec.dtype, shape: &meta.spec.shape }
    }

    pub(super) fn reborrow(&mut self) -> Out<'_> {
        Out { bytes: self.bytes, dtype: self.dtype, shape: self.shape }
    }

    /// The elements as `C`, to be overwritten.
    pub(super) fn staged<C: Number>(&mut self) -> Result<Staged<'_, C>> {
        let copy = (self.dtype != C::DTYPE).then(|| Scratch::new(self.shape.elements())).transpose()?;
        Ok(Staged { bytes: self.bytes, dtype: self.dtype, copy })
    }

    /// The elements as `C`, to be edited.
    pub(super) fn loaded<C: Number>(&mut self) -> Result<Staged<'_, C>> {
        let mut staged = self.staged()?;
        if let Some(copy) = &mut staged.copy {
            let piece = pool::per_piece(1);
            let pieces = staged.bytes.chunks(piece * staged.dtype.size());
            pool::for_each(copy.len(), pieces.zip(copy.chunks_mut(piece)), |(bytes, out)| {
                load(bytes, staged.dtype, out)
            });
        }
        Ok(staged)
    }
}

/// An output itself if it has the dtype of `C`, or else a stand-in that is converted and stored when dropped.
pub(super) struct Staged<'a, C: Number> {
    bytes: &'a mut [u8],
    dtype: DType,
    copy: Option<Scratch<C>>,
}

impl<C: Number> Deref for Staged<'_, C> {
    type Target = [C];

    fn deref(&self) -> &[C] {
        self.copy.as_deref().unwrap_or_else(|| cast_slice(self.bytes))
    }
}

impl<C: Number> DerefMut for Staged<'_, C> {
    fn deref_mut(&mut self) -> &mut [C] {
        self.copy.as_deref_mut().unwrap_or_else(|| cast_slice_mut(self.bytes))
    }
}

impl<C: Number> Drop for Staged<'_, C> {
    fn drop(&mut self) {
        if let Some(copy) = &self.copy {
            let (piece, dtype) = (pool::per_piece(1), self.dtype);
            let pieces = copy.chunks(piece).zip(self.bytes.chunks_mut(piece * dtype.size()));
            pool::for_each(copy.len(), pieces, |(values, bytes)| store(values, dtype, bytes));
        }
    }
}

pub(super) fn load<C: Number>(bytes: &[u8], dtype: DType, out: &mut [C]) {
    with_stored!(dtype, T => C::load::<T>(cast_slice(bytes), out))
}

pub(super) fn store<C: Number>(values: &[C], dtype: DType, bytes: &mut [u8]) {
    with_stored!(dtype, T => C::store::<T>(values, cast_slice_mut(bytes)))
}
