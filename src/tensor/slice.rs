//! Parts of a tensor by position: reading them, which is a view, and replacing them.

use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use smallvec::smallvec;

use super::arguments::axis;
use super::autograd::Kind;
use super::launch::apply_donating;
use super::{Integer, Tensor, operation};
use crate::Result;
use crate::error::ensure;
use crate::ops::{Dims, Layout, Op};

/// `split` and `chunk` give no more parts than this.
const MAX_PARTS: usize = 1 << 24;

/// What to take along one dimension: any range, or one index, which removes the dimension.
///
/// As in Python, a negative position counts from the end, and a range is cut to fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice {
    start: i64,
    /// `None` for one index.
    end: Option<i64>,
    step: usize,
}

impl Slice {
    /// Every `step`th position of a range.
    pub fn stepped(range: impl Into<Slice>, step: usize) -> Self {
        Self { step, ..range.into() }
    }

    fn range(start: i64, end: i64) -> Self {
        Self { start, end: Some(end), step: 1 }
    }

    fn through(start: i64, last: i64) -> Self {
        Self::range(start, if last == -1 { i64::MAX } else { last.saturating_add(1) })
    }
}

macro_rules! slices {
    ($([$($generics:tt)*] $type:ty, |$value:pat_param| $slice:expr;)*) => {$(
        impl<$($generics)*> From<$type> for Slice {
            fn from($value: $type) -> Self {
                $slice
            }
        }
    )*};
}

slices! {
    [T: Integer] T, |index| Slice { start: index.get(), end: None, step: 1 };
    [T: Integer] Range<T>, |range| Slice::range(range.start.get(), range.end.get());
    [T: Integer] RangeFrom<T>, |range| Slice::range(range.start.get(), i64::MAX);
    [T: Integer] RangeTo<T>, |range| Slice::range(0, range.end.get());
    [T: Integer] RangeInclusive<T>, |range| Slice::through(range.start().get(), range.end().get());
    [T: Integer] RangeToInclusive<T>, |range| Slice::through(0, range.end.get());
    [] RangeFull, |_| Slice::range(0, i64::MAX);
}

/// A [`Slice`] for each of the first dimensions: one alone, a tuple such as `(.., 1..3, -1)`, or a list.
pub trait Slices: sealed::Slices {}

impl<S: sealed::Slices> Slices for S {}

mod sealed {
    pub trait Slices {
        fn into_slices(self) -> Vec<super::Slice>;
    }
}

impl<T: Into<Slice>> sealed::Slices for T {
    fn into_slices(self) -> Vec<Slice> {
        vec![self.into()]
    }
}

impl<T: Into<Slice>, const N: usize> sealed::Slices for [T; N] {
    fn into_slices(self) -> Vec<Slice> {
        self.map(Into::into).into()
    }
}

impl sealed::Slices for &[Slice] {
    fn into_slices(self) -> Vec<Slice> {
        self.into()
    }
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first: Into<Slice>, $($rest: Into<Slice>),*> sealed::Slices for ($first, $($rest),*) {
            #[allow(non_snake_case, reason = "each member is named for its type")]
            fn into_slices(self) -> Vec<Slice> {
                let ($first, $($rest),*) = self;
                vec![$first.into(), $($rest.into()),*]
            }
        }
        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H);

fn sliced(mut layout: Layout, slices: &[Slice]) -> Result<Layout> {
    let rank = layout.shape.len();
    ensure!(slices.len() <= rank, Shape, "{} slices are too many for rank {rank}", slices.len());
    for (dim, &Slice { start, end, step }) in slices.iter().enumerate() {
        let size = layout.shape[dim] as i64;
        let place = |position: i64| (if position < 0 { position + size } else { position }).clamp(0, size) as usize;
        ensure!(step > 0, Invalid, "a step must be at least 1");
        let in_range = end.is_some() || (-size..size).contains(&start);
        ensure!(in_range, Index, "index {start} is out of range for dimension {dim} of size {size}");
        let length = end.map_or(1, |end| place(end).saturating_sub(place(start)).div_ceil(step));
        layout = layout.slice(dim, place(start), length, step);
    }
    Ok(layout
        .permute(&(0..rank).filter(|&dim| slices.get(dim).is_none_or(|slice| slice.end.is_some())).collect::<Dims>()))
}

impl Tensor {
    /// A view of part of the tensor.
    ///
    /// ```
    /// # use consort::{Device, Slice, Tensor};
    /// let x = Tensor::arange(0, 12, 1, Device::default()).reshape([3, 4]);
    /// assert_eq!(x.slice((1.., -1)).to_vec::<i64>()?, [7, 11]);
    /// assert_eq!(x.slice((0, Slice::stepped(.., 2))).to_vec::<i64>()?, [0, 2]);
    /// # Ok::<(), consort::Error>(())
    /// ```
    #[track_caller]
    pub fn slice(&self, slices: impl Slices) -> Tensor {
        let slices = slices.into_slices();
        operation("slice", &[self], || self.part(|layout| sliced(layout, &slices)))
    }

    /// A view of `length` positions along a dimension, which must all exist.
    #[track_caller]
    pub fn narrow(&self, dim: impl Integer, start: impl Integer, length: usize) -> Tensor {
        operation("narrow", &[self], || {
            let (dim, size) = self.dimension(dim)?;
            let first = usize::try_from(if start.get() < 0 { start.get() + size as i64 } else { start.get() })
                .unwrap_or(usize::MAX);
            let fits = first.saturating_add(length) <= size;
            ensure!(fits, Index, "{length} positions from {} do not fit dimension {dim} of size {size}", start.get());
            if length == size { Ok(self.clone()) } else { self.part(|layout| Ok(layout.narrow(dim, first, length))) }
        })
    }

    /// Views of `size` positions each along a dimension; the last may be shorter. A failure gives one failed tensor.
    #[track_caller]
    pub fn split(&self, size: usize, dim: impl Integer) -> Vec<Tensor> {
        operation("split", &[self], || {
            let (dim, total) = self.dimension(dim)?;
            ensure!(size > 0 || total == 0, Invalid, "the size of a part must be at least 1");
            let count = total.div_ceil(size.max(1)).max(1);
            ensure!(count <= MAX_PARTS, Invalid, "{count} parts are more than the limit of {MAX_PARTS}");
            Ok((0..count).map(|part| self.narrow(dim, part * size, size.min(total - part * size))).collect())
        })
    }

    /// Views of these sizes along a dimension, which they must add up to. There is always a tensor for each size.
    #[track_caller]
    pub fn split_sizes(&self, sizes: &[usize], dim: impl Integer) -> Vec<Tensor> {
        let mut parts: Vec<Tensor> = operation("split_sizes", &[self], || {
            let (dim, total) = self.dimension(dim)?;
            let sum = sizes.iter().fold(0usize, |sum, &size| sum.saturating_add(size));
            ensure!(sum == total, Shape, "the sizes {sizes:?} do not add up to {total}");
            let starts = sizes.iter().scan(0, |next, &size| Some(std::mem::replace(next, *next + size)));
            Ok(starts.zip(sizes).map(|(start, &size)| self.narrow(dim, start, size)).collect())
        });
        if let Some(failed) = parts.first().filter(|_| parts.len() < sizes.len()) {
            parts = vec![failed.clone(); sizes.len()];
        }
        parts
    }

    /// At most `count` views of equal size along a dimension; the last may be shorter. A failure gives `count` failed
    /// tensors, so that indexing them is safe.
    #[track_caller]
    pub fn chunk(&self, count: usize, dim: impl Integer) -> Vec<Tensor> {
        let parts: Vec<Tensor> = operation("chunk", &[self], || {
            ensure!((1..=MAX_PARTS).contains(&count), Invalid, "the number of chunks must be from 1 to {MAX_PARTS}");
            let (dim, total) = self.dimension(dim)?;
            Ok(if total == 0 { vec![self.clone(); count] } else { self.split(total.div_ceil(count), dim) })
        });
        if parts[0].shaped().is_err() && (1..=MAX_PARTS).contains(&count) {
            vec![parts[0].clone(); count]
        } else {
            parts
        }
    }

    /// The tensor with a part replaced by `values`, which broadcast to it and are cast to this dtype.
    ///
    /// It takes the tensor by value: if that was its only handle, the part is written in place, with no copy.
    #[track_caller]
    pub fn slice_assign(self, slices: impl Slices, values: &Tensor) -> Tensor {
        let slices = slices.into_slices();
        operation("slice_assign", &[&self, values], || {
            let part = sliced(Layout::dense(self.spec().shape), &slices)?;
            self.assign_donating(&part, &values.cast(self.dtype()).expand(&*part.shape))
        })
    }

    /// Replaces a part of the dense layout of this shape by `values`, of the part's shape and this dtype.
    pub(super) fn assign(self, part: &Layout, values: &Tensor) -> Result<Tensor> {
        self.assign_donating(part, values)
    }

    /// The caller owns this handle, and will not use it again.
    fn assign_donating(&self, part: &Layout, values: &Tensor) -> Result<Tensor> {
        let part = *part;
        Ok(apply_donating(Op::Assign(Box::new(part)), &[self, values], &[true])?.record(
            &[self, values],
            [],
            move |input, grad, []| match input {
                0 => grad.clone().assign(&part, &Tensor::zeros([], grad.dtype(), grad.device()).expand(&*part.shape)),
                _ => grad.clone().into_dense().dense_part(part),
            },
        ))
    }

    /// A part of a tensor that is [dense](Self::into_dense).
    pub(super) fn dense_part(&self, part: Layout) -> Result<Tensor> {
        self.part(|_| Ok(part))
    }

    /// The view that `cut` makes of any layout of this shape. It must not repeat an element.
    pub(super) fn part(&self, cut: impl Fn(Layout) -> Result<Layout>) -> Result<Tensor> {
        let view = self.viewed(cut(*self.layout())?);
        if !self.is_tracked() {
            return Ok(view);
        }
        Ok(view.linked(Kind::Part(Box::new(cut(Layout::dense(self.spec().shape))?)), smallvec![self.node.clone()]))
    }

    /// A dimension that really exists, and its size.
    pub(super) fn dimension(&self, dim: impl Integer) -> Result<(usize, usize)> {
        ensure!(self.shaped()?.rank() > 0, Shape, "needs at least one dimension");
        axis(dim, self.rank()).map(|dim| (dim, self.shape()[dim]))
    }
}
