//! Reductions, running sums, and the order of elements along a dimension.

use super::arithmetic::quotient;
use super::layout::around;
use crate::onnx::array::{Array, Shape, integer};
use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Kernel, along, as_floats, dimensions, in_f32, outputs};
use crate::onnx::errors::require;
use crate::{DType, Scalar, Tensor};

/// Reduces dimensions to size 1.
type Reducer = fn(&Tensor, &[usize]) -> Tensor;

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    let on_device = |reducer: Reducer| reduction(node, reducer, None);
    Some(match op_type {
        "ReduceSum" => reduction(node, |x, dims| x.sum_keepdim(dims), Some(i64::wrapping_add)),
        "ReduceProd" => reduction(node, product, Some(i64::wrapping_mul)),
        "ReduceMax" => reduction(node, |x, dims| extreme(x, dims, true), Some(i64::max)),
        "ReduceMin" => reduction(node, |x, dims| extreme(x, dims, false), Some(i64::min)),
        "ReduceMean" => on_device(mean),
        "ReduceL1" => on_device(|x, dims| x.abs().sum_keepdim(dims)),
        "ReduceL2" => on_device(|x, dims| as_floats(x).vector_norm_keepdim(2.0, dims)),
        "ReduceSumSquare" => on_device(|x, dims| (x * x).sum_keepdim(dims)),
        "ReduceLogSum" => on_device(|x, dims| x.sum_keepdim(dims).log()),
        "ReduceLogSumExp" => on_device(|x, dims| x.logsumexp_keepdim(dims)),
        "ArgMax" | "ArgMin" => {
            let (axis, keeps) = (node.integer("axis").unwrap_or(0), node.flag("keepdims", true));
            let takes_last = node.flag("select_last_index", false);
            let find = if op_type == "ArgMax" { Tensor::argmax_keepdim } else { Tensor::argmin_keepdim };
            Kernel::new(move |call| {
                let (x, dim) = (call.tensor(0)?, call.axis(axis)?);
                let found =
                    if takes_last { x.shape()[dim] as i64 - 1 - find(&x.flip(dim), dim) } else { find(&x, dim) };
                Ok(if keeps { found } else { found.squeeze(dim) })
            })
        }
        "CumSum" => running(node, |x, dim| x.cumsum(dim), 0),
        "CumProd" => running(node, |x, dim| x.cumprod(dim), 1),
        "TopK" => {
            let (axis, is_largest) = (node.integer("axis").unwrap_or(-1), node.flag("largest", true));
            // Sorted results are always allowed.
            node.ignore(&["sorted"]);
            Kernel::with_outputs(2, move |call| {
                let (x, dim, count) = (call.tensor(0)?, call.axis(axis)?, call.integer(1)?);
                require!((0..=x.shape()[dim] as i64).contains(&count), Invalid, "k = {count} is out of range");
                let (values, indices) = if is_largest { x.topk(count as usize, dim) } else { x.sort(dim, false) };
                outputs([values, indices].map(|sorted| sorted.narrow(dim, 0, count as usize)))
            })
        }
        "Softmax" => along_one_axis(node, |x, dim| x.softmax(dim)),
        "LogSoftmax" => along_one_axis(node, log_softmax),
        "Hardmax" => along_one_axis(node, |x, dim| {
            let places = along(&Tensor::arange(0, x.shape()[dim], 1, x.device()), dim, x.rank());
            x.argmax_keepdim(dim).eq(places).cast(x.dtype())
        }),
        _ => return None,
    })
}

/// ONNX asks for a log-probability near zero to full relative precision, so the largest term's 1 is left out of the sum.
pub(in crate::onnx) fn log_softmax(x: &Tensor, dim: usize) -> Tensor {
    if x.numel() == 0 {
        return x.clone();
    }
    in_f32(x, |x| {
        let largest = x.argmax_keepdim(dim);
        let is_largest = along(&Tensor::arange(0, x.shape()[dim], 1, x.device()), dim, x.rank()).eq(&largest);
        let shifted = x - x.gather(dim, &largest);
        &shifted - is_largest.where_cond(0, shifted.exp()).sum_keepdim(dim).log1p()
    })
}

fn mean(x: &Tensor, dims: &[usize]) -> Tensor {
    if x.dtype().is_float() {
        return x.mean_keepdim(dims);
    }
    let sums = x.sum_keepdim(dims);
    quotient(&sums, &sums.full_like(dims.iter().map(|&dim| x.shape()[dim]).product::<usize>()))
}

/// `on_host` combines two integers, for the reductions that sizes are computed with.
fn reduction(node: &Attributes, reducer: Reducer, on_host: Option<fn(i64, i64) -> i64>) -> Kernel {
    let (axes, keeps) = (node.integers("axes"), node.flag("keepdims", true));
    let may_be_none = node.flag("noop_with_empty_axes", false);
    Kernel::new(move |call| {
        let shape = call.shape(0)?;
        let mut dims = dimensions(&call.list(1, &axes)?.unwrap_or_default(), shape.len())?;
        if dims.is_empty() && !may_be_none {
            dims.extend(0..shape.len());
        }
        let left = |(dim, &size): (usize, &usize)| if dims.contains(&dim) { keeps.then_some(1) } else { Some(size) };
        let reduced: Shape = shape.iter().enumerate().filter_map(left).collect();
        let whole = |x: &Array| {
            let total = x.values.iter().copied().map(integer).reduce(on_host?)?;
            (!x.dtype.is_float() && dims.len() == shape.len()).then(|| Array::new(x.dtype, &reduced, [total.into()]))
        };
        // With no dimension to reduce, the elementwise steps still apply, so a new one is reduced.
        let on_device =
            |x: Tensor| if dims.is_empty() { reducer(&x.reshape([1, x.numel()]), &[0]) } else { reducer(&x, &dims) };
        let dtype = call.dtype(0)?;
        call.either(call.value(0)?, whole, |x| on_device(x).cast(dtype).reshape(&reduced[..]))
    })
}

fn product(x: &Tensor, dims: &[usize]) -> Tensor {
    let multiply = |product: Tensor, &dim: &usize| match x.shape()[dim] {
        0 => product.sum_keepdim(dim) + 1,
        _ => product.cumprod(dim).narrow(dim, -1, 1),
    };
    dims.iter().fold(x.clone(), multiply)
}

/// The greatest of nothing is the least value of the dtype, and the other way round.
fn extreme(x: &Tensor, dims: &[usize], is_greatest: bool) -> Tensor {
    if x.numel() > 0 {
        return if is_greatest { x.amax_keepdim(dims) } else { x.amin_keepdim(dims) };
    }
    let bounds: [Scalar; 2] = match x.dtype() {
        DType::Bool => [true.into(), false.into()],
        DType::U8 => [u8::MAX.into(), u8::MIN.into()],
        DType::I8 => [i8::MAX.into(), i8::MIN.into()],
        DType::I32 => [i32::MAX.into(), i32::MIN.into()],
        DType::I64 => [i64::MAX.into(), i64::MIN.into()],
        _ => [f64::INFINITY.into(), f64::NEG_INFINITY.into()],
    };
    x.sum_keepdim(dims).cast(x.dtype()).full_like(bounds[usize::from(is_greatest)])
}

/// A running sum or product, which starts from `first`.
fn running(node: &Attributes, accumulate: fn(&Tensor, usize) -> Tensor, first: i64) -> Kernel {
    let (is_exclusive, is_reversed) = (node.flag("exclusive", false), node.flag("reverse", false));
    Kernel::new(move |call| {
        let (x, restore) = around(&call.tensor(0)?, call.integer(1)?)?;
        let turned = |x: Tensor| if is_reversed { x.flip(1) } else { x };
        let shifted =
            |x: Tensor| if is_exclusive && x.numel() > 0 { x.pad(&[[0, 0], [1, -1], [0, 0]], first) } else { x };
        restore(&turned(accumulate(&shifted(turned(x.clone())), 1).cast(x.dtype())))
    })
}

/// Before opset 13, these take all the dimensions from the axis on as one.
fn along_one_axis(node: &Attributes, apply: fn(&Tensor, usize) -> Tensor) -> Kernel {
    let merges = node.opset < 13;
    let axis = node.integer("axis").unwrap_or(if merges { 1 } else { -1 });
    Kernel::new(move |call| {
        let (x, dim) = (call.tensor(0)?, call.axis(axis)?);
        Ok(if merges { apply(&x.flatten(dim, -1), dim).reshape(x.shape()) } else { apply(&x, dim) })
    })
}
