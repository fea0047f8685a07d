//! Operations that rearrange dimensions. They change only the handle, except for a reshape that strides cannot express.

use super::arguments::{self, axes, axis};
use super::{Integer, Integers, Tensor, operation};
use crate::Result;
use crate::error::{ensure, error};
use crate::ops::{Dims, Layout};

impl Tensor {
    /// The same elements in row-major order, in another shape. One size may be -1, to be worked out.
    #[track_caller]
    pub fn reshape(&self, shape: impl Integers) -> Tensor {
        operation("reshape", &[self], || {
            let (sizes, old) = (shape.list(), self.spec().shape);
            let mismatch = || error!(Shape, "{} elements do not have the shape {sizes:?}", old.elements());
            ensure!(sizes.iter().filter(|&&size| size == -1).count() <= 1, Shape, "only one size may be -1");
            let known = arguments::shape(&sizes, |_| Ok(1))?.elements();
            let shape = arguments::shape(&sizes, |_| old.elements().checked_div(known).ok_or_else(mismatch))?;
            if shape.elements() != old.elements() {
                return Err(mismatch());
            }
            if shape == old {
                return Ok(self.clone());
            }
            let reshaped = match self.layout().reshape(shape) {
                Some(layout) => self.viewed(layout),
                None => self.detach().copied(self.dtype()).viewed(Layout::dense(shape)),
            };
            Ok(reshaped.record(&[self], [], move |_, grad, []| Ok(grad.reshape(&*old))))
        })
    }

    /// Repeats dimensions of size 1, and adds leading ones, without a copy. A size of -1 is left as it is.
    #[track_caller]
    pub fn expand(&self, shape: impl Integers) -> Tensor {
        operation("expand", &[self], || {
            let sizes = shape.list();
            let refusal = || error!(Shape, "cannot expand {:?} to {sizes:?}", self.shape());
            let added = sizes.len().checked_sub(self.rank()).ok_or_else(refusal)?;
            let shape = arguments::shape(&sizes, |dim| Ok(self.shape()[dim.checked_sub(added).ok_or_else(refusal)?]))?;
            if self.shape().iter().zip(&shape[added..]).any(|(&old, &new)| old != new && old != 1) {
                return Err(refusal());
            }
            Ok(self.viewed(self.layout().expand(shape)).record(&[self], [], |_, grad, []| Ok(grad.clone())))
        })
    }

    /// The dimensions in another order.
    #[track_caller]
    pub fn permute(&self, dims: impl Integers) -> Tensor {
        operation("permute", &[self], || {
            let order = axes(dims, self.rank())?;
            ensure!(order.len() == self.rank(), Shape, "{order:?} does not name all {} dimensions", self.rank());
            let mut inverse = order;
            order.iter().enumerate().for_each(|(place, &dim)| inverse[dim] = place);
            Ok(self
                .viewed(self.layout().permute(&order))
                .record(&[self], [], move |_, grad, []| Ok(grad.permute(&*inverse))))
        })
    }

    /// Swaps two dimensions.
    #[track_caller]
    pub fn transpose(&self, a: impl Integer, b: impl Integer) -> Tensor {
        operation("transpose", &[self], || {
            let (a, b) = (axis(a, self.rank())?, axis(b, self.rank())?);
            if a == b {
                return Ok(self.clone());
            }
            Ok(self
                .viewed(self.layout().transpose(a, b))
                .record(&[self], [], move |_, grad, []| Ok(grad.transpose(a, b))))
        })
    }

    /// Removes those of these dimensions that have size 1.
    #[track_caller]
    pub fn squeeze(&self, dims: impl Integers) -> Tensor {
        operation("squeeze", &[self], || {
            let dims = axes(dims, self.rank())?;
            let kept = self.shape().iter().enumerate().filter(|&(dim, &size)| size != 1 || !dims.contains(&dim));
            Ok(self.reshape(&*kept.map(|(_, &size)| size).collect::<Dims>()))
        })
    }

    /// Inserts a dimension of size 1.
    #[track_caller]
    pub fn unsqueeze(&self, dim: impl Integer) -> Tensor {
        operation("unsqueeze", &[self], || {
            let (before, after) = self.shape().split_at(axis(dim, self.rank() + 1)?);
            Ok(self.reshape([before, &[1], after].concat()))
        })
    }

    /// Merges the dimensions from `first` to `last`, both included.
    #[track_caller]
    pub fn flatten(&self, first: impl Integer, last: impl Integer) -> Tensor {
        operation("flatten", &[self], || {
            let (first, last, shape) = (axis(first, self.rank())?, axis(last, self.rank())?, self.lifted_shape());
            ensure!(first <= last, Shape, "dimension {first} comes after dimension {last}");
            Ok(self.reshape([&shape[..first], &[shape[first..=last].iter().product()], &shape[last + 1..]].concat()))
        })
    }

    /// The shape, with rank 0 counted as `[1]`.
    pub(super) fn lifted_shape(&self) -> Dims {
        Dims::of(if self.rank() == 0 { &[1] } else { self.shape() })
    }

    /// The tensor with at least one dimension, as operations along a dimension treat it.
    pub(super) fn lifted(&self) -> Tensor {
        self.reshape(&*self.lifted_shape())
    }

    /// As rows of the last dimension.
    pub(super) fn as_rows(&self) -> Result<Tensor> {
        ensure!(self.shaped()?.rank() > 0, Shape, "needs at least one dimension");
        Ok(self.reshape(&self.spec().shape.around(self.rank() - 1)[..2]))
    }
}
