//! The core operations that are more than one call to libtorch.

use tch::{Kind, Tensor};

use super::Outcome;
use super::convert::{beside, copied, distinct, kind, longs, widened};
use super::elementwise::numeric;
use crate::ops::{ReduceOp, Spec, ValueCheck, Window};

/// The most products that an integer matmul holds at once.
const PRODUCTS: usize = 1 << 22;

pub(super) fn reduce(op: ReduceOp, dims: u8, x: &Tensor, out: &Spec) -> Outcome {
    // libtorch takes no dimensions to mean all of them, so it is always given one more, of size 1.
    let dims: Vec<i64> = (0..x.dim() as i64).filter(|dim| dims >> dim & 1 == 1).chain([-1]).collect();
    let x = x.f_unsqueeze(-1)?;
    match op {
        ReduceOp::Sum => x.f_sum_dim_intlist(&*dims, true, kind(out.dtype)),
        ReduceOp::Mean => x.f_mean_dim(&*dims, true, None),
        ReduceOp::Max => x.f_amax(&*dims, true),
        ReduceOp::Min => x.f_amin(&*dims, true),
        ReduceOp::ArgMax => numeric(&x)?.f_argmax(dims[0], true),
        ReduceOp::ArgMin => numeric(&x)?.f_argmin(dims[0], true),
    }
}

/// libtorch's `topk` is not stable, so the first few come from a whole sort.
pub(super) fn sort(dim: i64, descending: bool, keep: i64, x: &Tensor) -> Outcome<Vec<Tensor>> {
    let (values, indices) = numeric(x)?.f_sort_stable(true, dim, descending)?;
    let first = |all: Tensor| copied(&all.f_narrow(dim, 0, keep)?, all.kind(), all.device());
    Ok(if keep == x.size()[dim as usize] { vec![values, indices] } else { vec![first(values)?, first(indices)?] })
}

pub(super) fn matmul(a: &Tensor, b: &Tensor, out: &Spec) -> Outcome {
    if out.dtype.is_float() {
        return a.f_matmul(b);
    }
    // libtorch multiplies integer matrices only on the CPU.
    let (depth, step) = (a.size()[a.dim() - 1], (PRODUCTS / out.shape.elements()).max(1));
    let zeros = Tensor::f_zeros(longs(&out.shape), (Kind::Int64, a.device()))?;
    (0..depth).step_by(step).try_fold(zeros, |total, start| {
        let length = (depth - start).min(step as i64);
        let (a, b) = (a.f_narrow(-1, start, length)?.f_unsqueeze(-1)?, b.f_narrow(-2, start, length)?.f_unsqueeze(-3)?);
        total.f_add(&a.f_mul(&b)?.f_sum_dim_intlist(-2, false, Kind::Int64)?)
    })
}

/// As `i64`, with what repeats still repeating.
fn indices(x: &Tensor) -> Outcome {
    distinct(x)?.f_to_kind(Kind::Int64)?.f_expand(x.size(), false)
}

/// The indices as a list, if they vary only along `dim`, as an embedding's do. libtorch then moves whole slices, and
/// its deterministic sum sorts one index for each slice, not one for each element.
fn as_list(dim: i64, x: &Tensor) -> Outcome<Option<Tensor>> {
    let (values, length) = (distinct(x)?, x.size()[dim as usize]);
    let is_list = values.numel() as i64 == length && values.size()[dim as usize] == length;
    is_list.then(|| values.f_reshape([length])?.f_to_kind(Kind::Int64)).transpose()
}

pub(super) fn gather(dim: i64, source: &Tensor, picks: &Tensor) -> Outcome {
    // `index_select` would first copy all of a source that is not contiguous.
    match as_list(dim, picks)?.filter(|_| source.is_contiguous()) {
        Some(list) => source.f_index_select(dim, &list),
        None => source.f_gather(dim, &indices(picks)?, false),
    }
}

pub(super) fn scatter_add(dim: i64, base: &Tensor, places: &Tensor, source: &Tensor) -> Outcome {
    match as_list(dim, places)? {
        Some(list) => widened(base)?.f_index_add_(dim, &list, &widened(source)?),
        None => widened(base)?.f_scatter_add_(dim, &indices(places)?, &widened(source)?),
    }
}

/// A view of the padded image, since libtorch's own `im2col` takes only floats.
pub(super) fn unfold(window: &Window, image: &Tensor) -> Outcome {
    let Window { kernel, stride, padding: [top, left], dilation } = *window;
    let mut patches = image.f_constant_pad_nd(longs(&[left, left, top, top]))?;
    for axis in 0..2 {
        let span = dilation[axis] * (kernel[axis] - 1) + 1;
        patches = patches.f_unfold(axis as i64 + 2, span as i64, stride[axis] as i64)?;
        patches = patches.f_slice(-1, None, None, dilation[axis] as i64)?;
    }
    copied(&patches.f_permute([0, 1, 4, 5, 2, 3])?, image.kind(), image.device())
}

pub(super) fn fold(window: &Window, patches: &Tensor, out: &Spec) -> Outcome {
    let [kernel, dilation, padding, stride] =
        [window.kernel, window.dilation, window.padding, window.stride].map(|pair| longs(&pair));
    widened(patches)?.f_flatten(1, 2)?.f_col2im(longs(&out.shape[2..]), kernel, dilation, padding, stride)
}

/// Two `i64`: whether there is a value that the check does not allow, and the first such. Nothing waits for the device.
pub(super) fn offender(x: &Tensor, check: ValueCheck) -> Outcome {
    let x = widened(x)?.f_reshape([-1])?;
    let outside =
        |bound: usize| x.f_lt_tensor(&beside(&x, 0)?)?.f_logical_or(&x.f_ge_tensor(&beside(&x, bound as i64)?)?);
    let bad = match check {
        ValueCheck::Index { bound } => outside(bound)?,
        ValueCheck::Label { classes, ignore } => {
            outside(classes)?.f_logical_and(&x.f_ne_tensor(&beside(&x, ignore)?)?)?
        }
        ValueCheck::Divisor | ValueCheck::Condition(_) => x.f_logical_not()?,
    };
    let (found, first) = numeric(&bad)?.f_max_dim(0, true)?;
    Tensor::f_cat(&[widened(&found)?, x.f_gather(0, &first, false)?], 0)
}
