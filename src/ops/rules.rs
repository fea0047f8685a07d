//! Shape rules: which inputs each operation accepts, and the outputs that it gives for them.
//!
//! Kernels rely on these checks. Gradient kernels and the operations that make a tensor from nothing have no rule:
//! their caller names the outputs.

use smallvec::{SmallVec, smallvec};

use super::{BinaryOp, Conv, DType, Dims, Op, ReduceOp, Regions, Spec, Window};
use crate::Result;
use crate::error::{ensure, error};

pub(crate) type Specs = SmallVec<[Spec; 3]>;

pub(crate) fn outputs(op: &Op, inputs: &[Spec]) -> Result<Specs> {
    let x = &inputs[0];
    let like = |shape: &[usize]| Dims::checked(shape).map(|shape| Spec { dtype: x.dtype, shape });
    let retyped = |dtype, spec: Spec| Spec { dtype, ..spec };
    let output = match op {
        Op::Unary(_) | Op::Cumsum { .. } | Op::Assign(_) | Op::Check(_) => *x,
        Op::Binary(op) => binary(*op, x.dtype, Dims::broadcast(&x.shape, &inputs[1].shape)?)?,
        Op::BinaryScalar { op, .. } => binary(*op, x.dtype, x.shape)?,
        Op::Select => {
            ensure!(x.dtype == DType::Bool, DType, "the condition must be bool, not {}", x.dtype);
            let values = Dims::broadcast(&inputs[1].shape, &inputs[2].shape)?;
            Spec { dtype: inputs[1].dtype, shape: Dims::broadcast(&x.shape, &values)? }
        }
        Op::Reduce { op, dims } => reduce(*op, *dims, x)?,
        Op::Sort { dim, keep, .. } => {
            ensure!(*keep <= x.shape[*dim], Shape, "cannot take {keep} of {} values", x.shape[*dim]);
            let values = like(&x.shape.with(*dim, *keep))?;
            return Ok(smallvec![values, retyped(DType::I64, values)]);
        }
        Op::Matmul => matmul(x, &inputs[1])?,
        Op::Gather { .. } => {
            indices(&inputs[1])?;
            like(&inputs[1].shape)?
        }
        Op::ScatterAdd { .. } => {
            indices(&inputs[1])?;
            same_dtype([x, &inputs[2]])?;
            *x
        }
        Op::Concat { dim } => concat(inputs, *dim)?,
        Op::Unfold(window) => {
            let [n, c, h, w] = x.shape.array();
            let [rows, columns] = window.places([h, w])?;
            like(&[n, c, window.kernel[0] * window.kernel[1], rows.saturating_mul(columns)])?
        }
        Op::Linear => {
            same_floats(inputs)?;
            like(&[x.shape[0], inputs[1].shape[0]])?
        }
        Op::Softmax { .. } | Op::Norm(_) | Op::Rope(_) => {
            floats(inputs)?;
            *x
        }
        Op::BatchNorm { .. } => {
            floats(inputs)?;
            let statistic = retyped(DType::F32, like(&x.shape[1..2])?);
            return Ok(smallvec![*x, statistic, statistic]);
        }
        Op::CrossEntropy { .. } => {
            floats([x])?;
            indices(&inputs[1])?;
            retyped(DType::F32, inputs[1])
        }
        Op::Attention(_) => attention(inputs)?,
        Op::Conv(conv) => convolution(conv, inputs)?,
        Op::MaxPool(window) => {
            ensure!(x.dtype != DType::Bool, DType, "not defined for bool");
            ensure!(x.shape[2] * x.shape[3] <= i32::MAX as usize, Shape, "an image may have at most 2^31 - 1 pixels");
            let maxima = like(&[x.shape[..2].to_vec(), pooled(window, x)?.to_vec()].concat())?;
            return Ok(smallvec![maxima, retyped(DType::I32, maxima)]);
        }
        Op::AvgPool(regions) => {
            floats([x])?;
            let [n, c, h, w] = x.shape.array();
            ensure!(h > 0 && w > 0, Shape, "the image is empty");
            let [rows, columns] = match &**regions {
                Regions::Sliding(window) => pooled(window, x)?,
                Regions::Adaptive(cells) => *cells,
            };
            like(&[n, c, rows, columns])?
        }
        _ => return Err(error!(Invalid, "{op:?} has no shape rule")),
    };
    Ok(smallvec![output])
}

fn binary(op: BinaryOp, dtype: DType, shape: Dims) -> Result<Spec> {
    ensure!(!(op.is_bitwise() && dtype.is_float()), DType, "not defined for {dtype}");
    let numeric = matches!(op, BinaryOp::Sub | BinaryOp::Pow | BinaryOp::Remainder);
    ensure!(!(numeric && dtype == DType::Bool), DType, "not defined for bool");
    Ok(Spec { dtype: if op.is_comparison() { DType::Bool } else { dtype }, shape })
}

fn reduce(op: ReduceOp, dims: u8, x: &Spec) -> Result<Spec> {
    let mut shape = x.shape;
    for (dim, size) in shape.iter_mut().enumerate().filter(|(dim, _)| dims >> dim & 1 == 1) {
        ensure!(*size > 0 || matches!(op, ReduceOp::Sum | ReduceOp::Mean), Shape, "dimension {dim} is empty");
        *size = 1;
    }
    let dtype = match op {
        ReduceOp::Sum if !x.dtype.is_float() => DType::I64,
        ReduceOp::ArgMax | ReduceOp::ArgMin => DType::I64,
        ReduceOp::Mean => floats([x]).map(|()| x.dtype)?,
        _ => x.dtype,
    };
    Ok(Spec { dtype, shape })
}

fn matmul(a: &Spec, b: &Spec) -> Result<Spec> {
    same_dtype([a, b])?;
    ensure!(a.dtype != DType::Bool, DType, "not defined for bool");
    let ([left @ .., m, k], [right @ .., depth, n]) = (&*a.shape, &*b.shape) else {
        return Err(error!(Shape, "both operands must be matrices"));
    };
    ensure!(k == depth, Shape, "the inner sizes {k} and {depth} differ");
    let mut shape = Dims::broadcast(left, right)?;
    shape.push(*m);
    shape.push(*n);
    Ok(Spec { dtype: a.dtype, shape: Dims::checked(&shape)? })
}

fn concat(parts: &[Spec], dim: usize) -> Result<Spec> {
    let first = parts[0].shape;
    let mut total = 0usize;
    for (number, part) in parts.iter().enumerate() {
        let fits = part.shape.len() == first.len() && part.shape.with(dim, 0) == first.with(dim, 0);
        ensure!(
            fits,
            Shape,
            "tensor {number} is {:?}, which does not join {first:?} along dimension {dim}",
            part.shape
        );
        total = total.saturating_add(part.shape[dim]);
    }
    Ok(Spec { dtype: parts[0].dtype, shape: Dims::checked(&first.with(dim, total))? })
}

fn attention(inputs: &[Spec]) -> Result<Spec> {
    same_floats(&inputs[..3])?;
    let (&[batch, heads, queries, width], &[_, shared, keys, _], &[.., value_width]) =
        (&*inputs[0].shape, &*inputs[1].shape, &*inputs[2].shape)
    else {
        return Err(error!(Shape, "query, key and value must be [batch, heads, length, width]"));
    };
    ensure!(
        *inputs[1].shape == [batch, shared, keys, width],
        Shape,
        "key and query must have the same batch and width"
    );
    ensure!(*inputs[2].shape == [batch, shared, keys, value_width], Shape, "value and key may differ only in width");
    ensure!(heads.is_multiple_of(shared), Shape, "{heads} query heads cannot share {shared} key heads evenly");
    let scores = Dims::checked(&[batch, heads, queries, keys])?;
    if let Some(mask) = inputs.get(3) {
        floats([mask])?;
        let fits = Dims::broadcast(&mask.shape, &scores).is_ok_and(|shape| shape == scores);
        ensure!(fits, Shape, "the mask {:?} does not broadcast to the scores {scores:?}", mask.shape);
    }
    Ok(Spec { dtype: inputs[0].dtype, shape: Dims::checked(&scores.with(3, value_width))? })
}

fn convolution(conv: &Conv, inputs: &[Spec]) -> Result<Spec> {
    same_floats(inputs)?;
    let (groups, [n, channels, h, w], [filters, depth, ..]) =
        (conv.groups, inputs[0].shape.array(), inputs[1].shape.array::<4>());
    ensure!(groups > 0 && filters.is_multiple_of(groups), Shape, "{filters} filters cannot form {groups} groups");
    ensure!(filters > 0 && depth > 0, Shape, "the weight is empty");
    ensure!(
        depth.checked_mul(groups) == Some(channels),
        Shape,
        "the input has {channels} channels, but the weight wants {depth} for each of {groups} group(s)"
    );
    if let Some(bias) = inputs.get(2) {
        ensure!(*bias.shape == [filters], Shape, "the bias must be [{filters}], not {:?}", bias.shape);
    }
    let [rows, columns] = conv.window.places([h, w])?;
    Ok(Spec { dtype: inputs[0].dtype, shape: Dims::checked(&[n, filters, rows, columns])? })
}

fn pooled(window: &Window, x: &Spec) -> Result<[usize; 2]> {
    let Window { kernel, padding, .. } = *window;
    let places = window.places([x.shape[2], x.shape[3]])?;
    let covered = padding[0] <= kernel[0] / 2 && padding[1] <= kernel[1] / 2;
    ensure!(covered, Invalid, "padding {padding:?} is more than half of the kernel {kernel:?}");
    Ok(places)
}

fn indices(spec: &Spec) -> Result<()> {
    ensure!(spec.dtype.is_integer(), DType, "indices must be integers, not {}", spec.dtype);
    Ok(())
}

fn floats<'a>(specs: impl IntoIterator<Item = &'a Spec>) -> Result<()> {
    match specs.into_iter().find(|spec| !spec.dtype.is_float()) {
        Some(spec) => Err(error!(DType, "needs floats, not {}", spec.dtype)),
        None => Ok(()),
    }
}

fn same_dtype([a, b]: [&Spec; 2]) -> Result<()> {
    ensure!(a.dtype == b.dtype, DType, "the operands are {} and {}; cast one of them", a.dtype, b.dtype);
    Ok(())
}

fn same_floats(specs: &[Spec]) -> Result<()> {
    floats(specs)?;
    specs.iter().try_for_each(|spec| same_dtype([&specs[0], spec]))
}
