//! Choosing elements by tensors of indices, or by pattern. An index must be from 0 to below its dimension's size.

use super::arguments::{axes, axis};
use super::launch::{apply, apply_donating};
use super::{Integer, Integers, Slice, Tensor, operation};
use crate::error::ensure;
use crate::ops::{Dims, Op};
use crate::{DType, Result, Scalar};

impl Tensor {
    /// For each position of `indices`, the element there, but with its position along `dim` replaced by the index.
    /// `indices` has the same rank, and is no larger in the other dimensions, unless it is empty.
    #[track_caller]
    pub fn gather(&self, dim: impl Integer, indices: &Tensor) -> Tensor {
        operation("gather", &[self, indices], || {
            let (dim, lifted) = (axis(dim, self.rank())?, indices.lifted());
            let source = match corner(&self.lifted_shape(), lifted.shape(), Some(dim)) {
                Err(_) if indices.numel() == 0 => {
                    return Ok(self.reshape(self.numel()).gather(0, &indices.reshape(0)).reshape(indices.shape()));
                }
                corner => cut(&self.lifted(), &corner?),
            };
            let spec = source.spec();
            let picked = apply(Op::Gather { dim }, &[&source, &lifted])?.record(
                &[&source],
                [&lifted],
                move |_, grad, [indices]| {
                    scatter(Tensor::zeros(spec.shape, spec.dtype, grad.device()), dim, indices, grad)
                },
            );
            Ok(picked.reshape(indices.shape()))
        })
    }

    /// Adds each element of `source` at the position that [`gather`](Self::gather) would take it from.
    #[track_caller]
    pub fn scatter_add(&self, dim: impl Integer, indices: &Tensor, source: &Tensor) -> Tensor {
        operation("scatter_add", &[self, indices, source], || {
            let (dim, indices) = (axis(dim, self.rank())?, indices.lifted());
            let source = cut(&source.lifted(), &corner(&source.lifted_shape(), indices.shape(), None)?);
            let (base, corner) = (self.lifted(), corner(&self.lifted_shape(), indices.shape(), Some(dim))?);
            let part = scatter(cut(&base, &corner), dim, &indices, &source)?;
            Ok(if part.shape() == base.shape() { part } else { base.slice_assign(&*corner, &part) }
                .reshape(self.shape()))
        })
    }

    /// The slices at a list of `indices` along a dimension.
    #[track_caller]
    pub fn index_select(&self, dim: impl Integer, indices: &Tensor) -> Tensor {
        operation("index_select", &[self, indices], || {
            let dim = axis(dim, self.rank())?;
            let picked = self.gather(dim, &spread(indices, self.lifted_shape(), dim)?);
            Ok(if self.rank() == 0 { picked.reshape([]) } else { picked })
        })
    }

    /// Adds the slices of `source` at a list of `indices` along a dimension.
    #[track_caller]
    pub fn index_add(&self, dim: impl Integer, indices: &Tensor, source: &Tensor) -> Tensor {
        operation("index_add", &[self, indices, source], || {
            let dim = axis(dim, self.rank())?;
            let indices = spread(indices, self.lifted_shape(), dim)?;
            ensure!(
                *source.lifted_shape() == *indices.shaped()?.shape(),
                Shape,
                "the source must be {:?}",
                indices.shape()
            );
            Ok(self.scatter_add(dim, &indices, source))
        })
    }

    /// The rows of this `[rows, width]` table at `ids`, in the shape of `ids` followed by `width`.
    #[track_caller]
    pub fn embedding(&self, ids: &Tensor) -> Tensor {
        operation("embedding", &[self, ids], || {
            let [_, width] = self.sizes()?;
            let list = ids.reshape(ids.numel());
            Ok(self
                .packed_rows(&list)
                .unwrap_or_else(|| self.index_select(0, &list))
                .reshape([ids.shape(), &[width]].concat()))
        })
    }

    /// For each of these class ids, an `i64` row of `classes` that is 1 at the id and 0 elsewhere.
    #[track_caller]
    pub fn one_hot(&self, classes: usize) -> Tensor {
        operation("one_hot", &[self], || {
            let (zeros, ids) =
                (Tensor::zeros([self.shape(), &[classes]].concat(), DType::I64, self.device()), self.unsqueeze(-1));
            scatter(zeros, self.rank(), &ids, &Tensor::ones([], DType::I64, self.device()).expand(ids.shape()))
        })
    }

    /// Reverses these dimensions.
    #[track_caller]
    pub fn flip(&self, dims: impl Integers) -> Tensor {
        operation("flip", &[self], || {
            let dims = axes(dims, self.rank())?;
            let reversed = dims.iter().filter(|_| self.numel() > 0).fold(self.detach(), |x, &dim| {
                x.index_select(dim, &Tensor::arange(self.shape()[dim] - 1, -1, -1, self.device()))
            });
            Ok(reversed.record(&[self], [], move |_, grad, []| Ok(grad.flip(&*dims))))
        })
    }

    /// Zeroes each matrix above a diagonal: 0 is the main one, and a positive one lies above it.
    #[track_caller]
    pub fn tril(&self, diagonal: i64) -> Tensor {
        operation("tril", &[self], || {
            Ok(self.masked_fill(&self.beside_diagonal(diagonal, |column, on| column.gt(on))?, 0))
        })
    }

    /// Zeroes each matrix below a diagonal: 0 is the main one, and a positive one lies above it.
    #[track_caller]
    pub fn triu(&self, diagonal: i64) -> Tensor {
        operation("triu", &[self], || {
            Ok(self.masked_fill(&self.beside_diagonal(diagonal, |column, on| column.lt(on))?, 0))
        })
    }

    /// Compares each position's column with the one in which a diagonal meets its row.
    fn beside_diagonal(&self, diagonal: i64, compare: fn(&Tensor, Tensor) -> Tensor) -> Result<Tensor> {
        ensure!(self.rank() >= 2, Shape, "needs at least two dimensions");
        let [rows, columns] = [2, 1].map(|back| self.shape()[self.rank() - back] as i64);
        let diagonal = diagonal.clamp(-rows, columns);
        // A comparison of floats is fused with what uses it, so they are used wherever they are exact.
        let step = if rows + columns <= 1 << f32::MANTISSA_DIGITS { Scalar::Float(1.0) } else { Scalar::Int(1) };
        let on_diagonal = Tensor::arange(diagonal, diagonal + rows, step, self.device());
        Ok(compare(&Tensor::arange(0, columns, step, self.device()), on_diagonal.unsqueeze(1)))
    }
}

/// The slices that cut `shape` down to the size of the indices, in every dimension but `except`.
fn corner(shape: &[usize], indices: &[usize], except: Option<usize>) -> Result<Vec<Slice>> {
    let fits =
        shape.len() == indices.len() && (0..shape.len()).all(|dim| Some(dim) == except || indices[dim] <= shape[dim]);
    ensure!(fits, Shape, "indices of shape {indices:?} do not fit within {shape:?}");
    Ok((0..shape.len()).map(|dim| Slice::from(..if Some(dim) == except { shape[dim] } else { indices[dim] })).collect())
}

/// A corner of a tensor. If that is all of it, no slice is recorded, whose gradient would cost a fill and a copy.
fn cut(tensor: &Tensor, corner: &[Slice]) -> Tensor {
    let is_whole = corner.iter().zip(tensor.shape()).all(|(&slice, &size)| slice == Slice::from(..size));
    if is_whole { tensor.clone() } else { tensor.slice(corner) }
}

/// A list of indices along `dim`, repeated over the other dimensions of `shape`.
fn spread(indices: &Tensor, shape: Dims, dim: usize) -> Result<Tensor> {
    ensure!(indices.shaped()?.rank() <= 1, Shape, "the indices must be a list, not {:?}", indices.shape());
    let ones: Dims = shape.iter().map(|_| 1).collect();
    Ok(indices.reshape(&*ones.with(dim, indices.numel())).expand(&*shape.with(dim, indices.numel())))
}

/// `indices` and `source` have the shape of `base`, except along `dim`.
pub(super) fn scatter(base: Tensor, dim: usize, indices: &Tensor, source: &Tensor) -> Result<Tensor> {
    let lands = base.shaped()?.numel() > 0 || indices.shaped()?.numel() == 0;
    ensure!(lands, Index, "every index is out of range for a dimension of size 0");
    let sum = apply_donating(Op::ScatterAdd { dim }, &[&base, indices, source], &[true])?;
    Ok(sum.record(&[&base, source], [indices.saved_for(source)], move |input, grad, [indices]| {
        Ok(if input == 0 { grad.clone() } else { grad.gather(dim, indices) })
    }))
}
