//! Larger tensors from smaller ones.

use super::launch::apply;
use super::{Integer, Slice, Tensor, operation};
use crate::error::{ensure, error};
use crate::ops::{Dims, Op};
use crate::{DType, Scalar};

impl Tensor {
    /// Joins tensors along a dimension. As in PyTorch, one of shape `[0]` is passed over.
    #[track_caller]
    pub fn cat(tensors: &[Tensor], dim: impl Integer) -> Tensor {
        operation("cat", &tensors.iter().collect::<Vec<_>>(), || {
            let dtype = tensors.iter().map(Tensor::dtype).reduce(DType::promote);
            let dtype = dtype.ok_or_else(|| error!(Invalid, "needs at least one tensor"))?;
            let model = tensors.iter().find(|tensor| tensor.shape() != [0]).unwrap_or(&tensors[0]);
            let (dim, _) = model.dimension(dim)?;
            let fitted = |tensor: &Tensor| match tensor.shape() {
                [0] => tensor.reshape(&*model.spec().shape.with(dim, 0)).cast(dtype),
                _ => tensor.cast(dtype),
            };
            let parts: Vec<Tensor> = tensors.iter().map(fitted).collect();
            let parts: Vec<&Tensor> = parts.iter().collect();
            let joined = apply(Op::Concat { dim }, &parts)?;
            let sizes: Vec<usize> = parts.iter().map(|part| part.shape()[dim]).collect();
            Ok(joined.record_jointly(&parts, [], move |grad, [], _| {
                Ok(grad.split_sizes(&sizes, dim).into_iter().map(Some).collect())
            }))
        })
    }

    /// Joins tensors of one shape along a new dimension.
    #[track_caller]
    pub fn stack(tensors: &[Tensor], dim: impl Integer) -> Tensor {
        operation("stack", &tensors.iter().collect::<Vec<_>>(), || {
            if let Some(odd) = tensors.iter().find(|tensor| tensor.shape() != tensors[0].shape()) {
                return Err(error!(Shape, "shapes {:?} and {:?} differ", tensors[0].shape(), odd.shape()));
            }
            Ok(Tensor::cat(&tensors.iter().map(|tensor| tensor.unsqueeze(dim)).collect::<Vec<_>>(), dim))
        })
    }

    /// Tiles the tensor this many times along each dimension. Extra counts add leading dimensions.
    #[track_caller]
    pub fn repeat(&self, counts: impl AsRef<[usize]>) -> Tensor {
        operation("repeat", &[self], || {
            let counts = counts.as_ref();
            ensure!(counts.len() >= self.rank(), Shape, "needs a count for each of {} dimensions", self.rank());
            let mut shape = Dims::checked(&[&vec![1; counts.len() - self.rank()], self.shape()].concat())?;
            Dims::checked(
                &shape.iter().zip(counts).map(|(size, &count)| size.max(&1).saturating_mul(count)).collect::<Dims>(),
            )?;
            let mut tiled = self.reshape(&*shape);
            for (dim, &count) in counts.iter().enumerate().rev().filter(|(_, count)| **count != 1) {
                let [outer, size, inner] = shape.around(dim);
                shape[dim] *= count;
                tiled = tiled.reshape([outer, 1, size * inner]).expand([outer, count, size * inner]).reshape(&*shape);
            }
            Ok(tiled)
        })
    }

    /// Adds `[before, after]` positions of `value` to each dimension, in order. A negative width cuts instead.
    #[track_caller]
    pub fn pad(&self, widths: &[[impl Integer; 2]], value: impl Into<Scalar>) -> Tensor {
        operation("pad", &[self], || {
            ensure!(
                widths.len() == self.rank(),
                Shape,
                "needs widths for each of {} dimensions, not {}",
                self.rank(),
                widths.len()
            );
            let (mut shape, mut kept, mut place) = (Dims::default(), Vec::new(), Vec::new());
            for (widths, &size) in widths.iter().zip(self.shape()) {
                let ([before, after], size) = (widths.map(|width| i128::from(width.get())), size as i128);
                let (start, end) = ((-before).max(0), size + after.min(0));
                ensure!(start <= end, Shape, "widths of {before} and {after} cut more than a size of {size}");
                let size_of = |value: i128| usize::try_from(value).unwrap_or(usize::MAX);
                shape.push(size_of(before + size + after));
                kept.push(Slice::from(size_of(start)..size_of(end)));
                place.push(Slice::from(size_of(before + start)..size_of(before + end)));
            }
            Ok(Tensor::full(shape, value, self.dtype(), self.device()).slice_assign(&*place, &self.slice(&*kept)))
        })
    }
}
