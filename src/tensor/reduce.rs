//! Reductions, norms, running sums and products, and sorting. As in PyTorch, an empty list of dimensions means all of them.

use std::ops::RangeInclusive;

use super::arguments::{axes, axis};
use super::index::scatter;
use super::launch::{apply, apply_all};
use super::{Integer, Integers, Tensor, operation};
use crate::error::ensure;
use crate::ops::{Dims, Op, ReduceOp};
use crate::{DType, Result};

/// The rows that [`Op::RowSquares`] takes. A plain sum is quicker: it takes shorter ones side by side, and shares a longer
/// one between threads.
const FUSED_ROWS: RangeInclusive<usize> = 32..=1 << 16;

macro_rules! reductions {
    ($($(#[$doc:meta])* $name:ident, $keepdim:ident, $all:ident => $reduce:expr;)*) => {
        impl Tensor {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $name(&self, dims: impl Integers) -> Tensor {
                operation(stringify!($name), &[self], || self.reduced(dims, false, $reduce))
            }

            #[doc = concat!("As [`", stringify!($name), "`](Self::", stringify!($name), "), leaving each dimension with size 1.")]
            #[track_caller]
            pub fn $keepdim(&self, dims: impl Integers) -> Tensor {
                operation(stringify!($keepdim), &[self], || self.reduced(dims, true, $reduce))
            }

            #[doc = concat!("As [`", stringify!($name), "`](Self::", stringify!($name), "), over every dimension.")]
            #[track_caller]
            pub fn $all(&self) -> Tensor {
                operation(stringify!($all), &[self], || self.reduced([], false, $reduce))
            }
        )*}
    };
}

reductions! {
    /// The sum over dimensions. Integers and booleans sum to `i64`.
    sum, sum_keepdim, sum_all => |x, dims| reduce(ReduceOp::Sum, x, dims);
    /// The mean of floats over dimensions.
    mean, mean_keepdim, mean_all => |x, dims| reduce(ReduceOp::Mean, x, dims);
    /// The greatest value over dimensions, or NaN if there is one. Equal maxima share the gradient.
    amax, amax_keepdim, amax_all => |x, dims| reduce(ReduceOp::Max, x, dims);
    /// The least value over dimensions, or NaN if there is one. Equal minima share the gradient.
    amin, amin_keepdim, amin_all => |x, dims| reduce(ReduceOp::Min, x, dims);
    /// The logarithm of the sum of the exponentials over dimensions, which does not overflow.
    logsumexp, logsumexp_keepdim, logsumexp_all => log_sum_exp;
    /// Whether any value is nonzero, over dimensions. As in PyTorch, `u8` gives `u8` and the rest `bool`.
    any, any_keepdim, any_all => |x, dims| Ok(reduce(ReduceOp::Sum, &x.cast(DType::Bool), dims)?.gt(0).cast(truth(x)));
    /// Whether every value is nonzero, over dimensions. As in PyTorch, `u8` gives `u8` and the rest `bool`.
    all, all_keepdim, all_all => |x, dims| Ok(reduce(ReduceOp::Sum, &x.logical_not(), dims)?.eq(0).cast(truth(x)));
}

impl Tensor {
    /// The variance over dimensions: the squared deviations over their number less `correction`, which is 1 by
    /// default in PyTorch.
    #[track_caller]
    pub fn var(&self, dims: impl Integers, correction: f64) -> Tensor {
        operation("var", &[self], || self.reduced(dims, false, |x, dims| variance(x, dims, correction)))
    }

    /// As [`var`](Self::var), leaving each dimension with size 1.
    #[track_caller]
    pub fn var_keepdim(&self, dims: impl Integers, correction: f64) -> Tensor {
        operation("var_keepdim", &[self], || self.reduced(dims, true, |x, dims| variance(x, dims, correction)))
    }

    /// The norm of this `order` over dimensions: 2 is the length, infinity the greatest magnitude, and 0 counts what is
    /// not zero. Where a norm is zero, so is its gradient.
    #[track_caller]
    pub fn vector_norm(&self, order: f64, dims: impl Integers) -> Tensor {
        operation("vector_norm", &[self], || self.reduced(dims, false, |x, dims| vector_norm(x, order, dims)))
    }

    /// As [`vector_norm`](Self::vector_norm), leaving each dimension with size 1.
    #[track_caller]
    pub fn vector_norm_keepdim(&self, order: f64, dims: impl Integers) -> Tensor {
        operation("vector_norm_keepdim", &[self], || self.reduced(dims, true, |x, dims| vector_norm(x, order, dims)))
    }

    /// Divides by the [norm](Self::vector_norm) over dimensions, or by 1e-12 if that is greater.
    #[track_caller]
    pub fn normalize(&self, order: f64, dims: impl Integers) -> Tensor {
        operation("normalize", &[self], || {
            let wide = self.float()?.cast(DType::F32);
            let norm = wide.vector_norm_keepdim(order, dims).clamp_min(1e-12);
            Ok((wide / norm).cast(self.dtype()))
        })
    }

    /// The `i64` index of the first greatest value along a dimension, or of the first NaN.
    #[track_caller]
    pub fn argmax(&self, dim: impl Integer) -> Tensor {
        operation("argmax", &[self], || self.position(ReduceOp::ArgMax, dim, false))
    }

    /// As [`argmax`](Self::argmax), leaving the dimension with size 1.
    #[track_caller]
    pub fn argmax_keepdim(&self, dim: impl Integer) -> Tensor {
        operation("argmax_keepdim", &[self], || self.position(ReduceOp::ArgMax, dim, true))
    }

    /// The `i64` index of the first least value along a dimension, or of the first NaN.
    #[track_caller]
    pub fn argmin(&self, dim: impl Integer) -> Tensor {
        operation("argmin", &[self], || self.position(ReduceOp::ArgMin, dim, false))
    }

    /// As [`argmin`](Self::argmin), leaving the dimension with size 1.
    #[track_caller]
    pub fn argmin_keepdim(&self, dim: impl Integer) -> Tensor {
        operation("argmin_keepdim", &[self], || self.position(ReduceOp::ArgMin, dim, true))
    }

    /// The running sum along a dimension. Integers and booleans sum to `i64`.
    #[track_caller]
    pub fn cumsum(&self, dim: impl Integer) -> Tensor {
        operation("cumsum", &[self], || {
            let dim = axis(dim, self.rank())?;
            let x = self.lifted().cast(if self.dtype().is_float() { self.dtype() } else { DType::I64 });
            let sums = apply(Op::Cumsum { dim }, &[&x])?;
            Ok(sums
                .record(&[&x], [], move |_, grad, []| Ok(grad.flip(dim).cumsum(dim).flip(dim)))
                .reshape(self.shape()))
        })
    }

    /// The running product along a dimension. Integers and booleans give `i64`.
    #[track_caller]
    pub fn cumprod(&self, dim: impl Integer) -> Tensor {
        operation("cumprod", &[self], || {
            let x = self.lifted().cast(if self.dtype().is_float() { self.dtype() } else { DType::I64 });
            Ok(recurrence(axis(dim, self.rank())?, &x, None)?.reshape(self.shape()))
        })
    }

    /// The values in order along a dimension, and their `i64` indices. Equal values keep their order, and NaN is
    /// the greatest.
    #[track_caller]
    pub fn sort(&self, dim: impl Integer, descending: bool) -> (Tensor, Tensor) {
        operation("sort", &[self], || self.sorted(axis(dim, self.rank())?, descending, None))
    }

    /// The `k` greatest values along a dimension, greatest first, and their `i64` indices.
    #[track_caller]
    pub fn topk(&self, k: usize, dim: impl Integer) -> (Tensor, Tensor) {
        operation("topk", &[self], || self.sorted(axis(dim, self.rank())?, true, Some(k)))
    }

    fn sorted(&self, dim: usize, descending: bool, keep: Option<usize>) -> Result<(Tensor, Tensor)> {
        let (x, shape) = (self.lifted(), self.lifted_shape());
        let [values, indices] = apply_all(Op::Sort { dim, descending, keep: keep.unwrap_or(shape[dim]) }, &[&x])?;
        let values = values.record(&[&x], [&indices], move |_, grad, [indices]| {
            scatter(Tensor::zeros(shape, grad.dtype(), grad.device()), dim, indices, grad)
        });
        Ok(if self.rank() == 0 && keep != Some(0) {
            (values.reshape([]), indices.reshape([]))
        } else {
            (values, indices)
        })
    }

    fn position(&self, op: ReduceOp, dim: impl Integer, keepdim: bool) -> Result<Tensor> {
        let positions = self.lifted().reduced(axis(dim, self.rank())?, keepdim, |x, dims| reduce(op, x, dims))?;
        Ok(if self.rank() == 0 { positions.reshape([]) } else { positions })
    }

    fn reduced(
        &self,
        dims: impl Integers,
        keepdim: bool,
        reduce: impl FnOnce(&Tensor, Dims) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let dims = Some(axes(dims, self.rank())?)
            .filter(|dims| !dims.is_empty())
            .unwrap_or_else(|| (0..self.rank()).collect());
        let kept = reduce(self, dims)?;
        Ok(if keepdim { kept } else { kept.squeeze(&*dims) })
    }
}

/// The dtype that `any` and `all` give.
fn truth(x: &Tensor) -> DType {
    if x.dtype() == DType::U8 { DType::U8 } else { DType::Bool }
}

fn count(x: &Tensor, dims: Dims) -> usize {
    dims.iter().map(|&dim| x.shape()[dim]).product()
}

/// Keeps the dimensions.
fn reduce(op: ReduceOp, x: &Tensor, dims: Dims) -> Result<Tensor> {
    let y = apply(Op::Reduce { op, dims: dims.iter().map(|dim| 1 << dim).sum() }, &[x])?;
    let (shape, count) = (x.spec().shape, count(x, dims).max(1));
    Ok(match op {
        ReduceOp::Sum => y.record(&[x], [], move |_, grad, []| Ok(grad.expand(&*shape))),
        ReduceOp::Mean => y.record(&[x], [], move |_, grad, []| Ok((grad / count).expand(&*shape))),
        _ => y.record(&[x], [x, &y], move |_, grad, [x, y]| {
            let winners = x.eq(y);
            Ok(grad.cast(DType::F32) / winners.sum_keepdim(&*dims) * winners)
        }),
    })
}

fn variance(x: &Tensor, dims: Dims, correction: f64) -> Result<Tensor> {
    let wide = x.float()?.detach().cast(DType::F32);
    let mean = reduce(ReduceOp::Mean, &wide, dims)?;
    let freedom = (count(x, dims) as f64 - correction).max(0.0);
    // Shrinking by a power of two is exact, and keeps the squares from overflowing unless the variance does.
    let shrink = 0.5f64.powi(freedom.max(1.0).sqrt().log2().ceil() as i32);
    let squares = reduce(ReduceOp::Sum, &((wide - &mean) * shrink).pow(2), dims)?;
    let variance = (squares / (freedom * shrink * shrink)).cast(x.dtype());
    Ok(variance.record(&[x], [x, &mean], move |_, grad, [x, mean]| {
        let wide = x.cast(DType::F32);
        let mean = if x.is_tracked() { reduce(ReduceOp::Mean, &wide, dims)? } else { mean.clone() };
        let slope = grad.cast(DType::F32) * (2.0 / freedom);
        Ok((wide - mean) * slope)
    }))
}

fn log_sum_exp(x: &Tensor, dims: Dims) -> Result<Tensor> {
    let wide = x.detach().cast(DType::F32);
    let peak = reduce(if count(x, dims) == 0 { ReduceOp::Sum } else { ReduceOp::Max }, &wide, dims)?;
    let peak = peak.masked_fill(&peak.isinf(), 0);
    let y = reduce(ReduceOp::Sum, &(wide - &peak).exp(), dims)?.log() + peak;
    let y = y.record(&[x], [x, &y], |_, grad, [x, y]| Ok((x.cast(DType::F32) - y).exp() * grad));
    Ok(y.cast(x.dtype().or_f32()))
}

fn vector_norm(x: &Tensor, order: f64, dims: Dims) -> Result<Tensor> {
    ensure!(!order.is_nan(), Invalid, "the order is NaN");
    let sum = |terms: &Tensor| reduce(ReduceOp::Sum, terms, dims);
    if order.is_infinite() {
        return reduce(if order > 0.0 { ReduceOp::Max } else { ReduceOp::Min }, &x.float()?.abs(), dims);
    }
    let wide = x.float()?.detach().cast(DType::F32);
    let norm = match order {
        0.0 => sum(&wide.ne(0).cast(DType::F32))?,
        1.0 => sum(&wide.abs())?,
        2.0 => sum_of_squares(&wide, dims)?.sqrt(),
        _ => sum(&wide.abs().pow(order))?.pow(order.recip()),
    };
    let norm = norm.record(&[x], [x, &norm], move |_, grad, [x, norm]| {
        let x = x.cast(DType::F32);
        let is_zero = norm.eq(0);
        let divisor = norm.masked_fill(&is_zero, 1);
        let grad = grad.masked_fill(&is_zero, 0);
        Ok(match order {
            0.0 => x.zeros_like(),
            1.0 => x.sign() * grad,
            2.0 => x * (grad / divisor),
            _ => (x.abs() / divisor).masked_fill(&x.eq(0), 1).pow(order - 1.0) * x.sign() * grad,
        })
    });
    Ok(norm.cast(x.dtype()))
}

/// Keeps the dimensions. Over the last ones it stores no squares.
fn sum_of_squares(x: &Tensor, dims: Dims) -> Result<Tensor> {
    let kept = x.rank() - dims.len();
    let width = count(x, dims);
    let sums = if dims.iter().all(|&dim| dim >= kept) && FUSED_ROWS.contains(&width) {
        apply(Op::RowSquares, &[&x.reshape([x.numel() / width, width])])?
    } else if width == x.numel() && width > *FUSED_ROWS.end() {
        apply(Op::SumSquares, &[x])?.narrow(0, 0, 1)
    } else {
        return reduce(ReduceOp::Sum, &x.pow(2), dims);
    };
    Ok(sums.reshape(&*dims.iter().fold(x.spec().shape, |shape, &dim| shape.with(dim, 1))))
}

/// See [`Op::Recurrence`]. Its gradient is the same recurrence run backward, so it divides by nothing.
fn recurrence(dim: usize, factors: &Tensor, addends: Option<&Tensor>) -> Result<Tensor> {
    let inputs: Vec<&Tensor> = [factors].into_iter().chain(addends).collect();
    let y = apply(Op::Recurrence { dim }, &inputs)?;
    // What the first factor is multiplied by.
    let start = i32::from(addends.is_none());
    Ok(y.record_jointly(&inputs, [factors, &y], move |grad, [factors, y], _| {
        let Some(rest) = y.shape()[dim].checked_sub(1) else { return Ok(vec![Some(grad.clone()); 2]) };
        let delayed = |x: &Tensor, first: i32| {
            Tensor::cat(&[x.narrow(dim, 0, 1).full_like(first), x.narrow(dim, 0, rest)], dim).cast(DType::F32)
        };
        let reversed = grad.flip(dim).cast(DType::F32);
        let carried = recurrence(dim, &delayed(&factors.flip(dim), 0), Some(&reversed))?.flip(dim);
        Ok(vec![Some(delayed(y, start) * &carried), Some(carried)])
    }))
}
