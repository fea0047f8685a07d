//! Shape rules: which inputs each operation accepts, and the outputs that it gives for them.
//!
//! `table.rs` names each operation's rule. Kernels rely on these checks.

use smallvec::{SmallVec, smallvec};

use super::{BinaryOp, Conv, DType, Dims, NormOp, PackedProduct, PagedOp, ReduceOp, Regions, Spec, UpdateRule, Window};
use crate::error::{ensure, error};
use crate::{Result, Scheme};

pub(crate) type Specs = SmallVec<[Spec; 1]>;

/// The outputs of an operation that has just one.
#[inline(always)]
pub(super) fn one(output: Result<Spec>) -> Result<Specs> {
    output.map(|output| Specs::from_buf([output]))
}

/// For an operation on floats whose output is like its first input.
pub(super) fn float_map(inputs: &[Spec]) -> Result<Spec> {
    floats(inputs).map(|()| inputs[0])
}

/// `inputs` has one entry if the other operand is a number.
#[inline(always)]
pub(super) fn binary(op: BinaryOp, inputs: &[Spec]) -> Result<Spec> {
    let dtype = inputs[0].dtype;
    let shape = match inputs {
        [a, b] if a.shape != b.shape => Dims::broadcast(&a.shape, &b.shape)?,
        _ => inputs[0].shape,
    };
    ensure!(!(op.is_bitwise() && dtype.is_float()), DType, "not defined for {dtype}");
    let numeric = matches!(op, BinaryOp::Sub | BinaryOp::Pow | BinaryOp::Remainder);
    ensure!(!(numeric && dtype == DType::Bool), DType, "not defined for bool");
    Ok(Spec { dtype: if op.is_comparison() { DType::Bool } else { dtype }, shape })
}

pub(super) fn select(condition: &Spec, yes: &Spec, no: &Spec) -> Result<Spec> {
    ensure!(condition.dtype == DType::Bool, DType, "the condition must be bool, not {}", condition.dtype);
    let values = Dims::broadcast(&yes.shape, &no.shape)?;
    Ok(Spec { dtype: yes.dtype, shape: Dims::broadcast(&condition.shape, &values)? })
}

pub(super) fn sort(dim: usize, keep: usize, x: &Spec) -> Result<Specs> {
    ensure!(keep <= x.shape[dim], Shape, "cannot take {keep} of {} values", x.shape[dim]);
    let values = like(x, &x.shape.with(dim, keep))?;
    Ok(smallvec![values, Spec { dtype: DType::I64, ..values }])
}

pub(super) fn gather(source: &Spec, picks: &Spec) -> Result<Spec> {
    indices(picks)?;
    like(source, &picks.shape)
}

pub(super) fn scatter_add(base: &Spec, places: &Spec, source: &Spec) -> Result<Spec> {
    indices(places)?;
    same_dtype([base, source]).map(|()| *base)
}

pub(super) fn scatter_rows(inputs: &[Spec]) -> Result<Specs> {
    indices(&inputs[1])?;
    same_dtype([&inputs[0], &inputs[2]])?;
    let [_, width] = sizes(&inputs[0])?;
    let [count] = sizes(&inputs[1])?;
    ensure!(*inputs[2].shape == [count, width], Shape, "the new rows must be [{count}, {width}]");
    Ok(smallvec![inputs[0], in_f32(&[0])?])
}

pub(super) fn unfold(window: &Window, x: &Spec) -> Result<Spec> {
    let [n, c, h, w] = sizes(x)?;
    let [rows, columns] = window.places([h, w])?;
    like(x, &[n, c, window.kernel[0] * window.kernel[1], rows.saturating_mul(columns)])
}

/// For an operation that gives an image of this size, with its input's samples and channels.
pub(super) fn image(x: &Spec, [height, width]: [usize; 2]) -> Result<Spec> {
    let [n, c, _, _] = sizes(x)?;
    like(x, &[n, c, height, width])
}

pub(super) fn dequantize(width: usize, rows: &Spec) -> Result<Spec> {
    let [count, _] = sizes(rows)?;
    in_f32(&[count, width])
}

/// Packed rows and their factor.
pub(super) fn pack(scheme: Scheme, values: &Spec) -> Result<Specs> {
    let [count, width] = sizes(values)?;
    let rows = Spec { dtype: DType::U8, shape: Dims::checked(&[count, scheme.row_bytes(width)?])? };
    Ok(smallvec![rows, in_f32(&[])?])
}

pub(super) fn unpack(scheme: Scheme, width: usize, rows: &Spec) -> Result<Specs> {
    let values = dequantize(width, rows)?;
    let dtype = if scheme.unit() < 1.0 { DType::F32 } else { DType::I8 };
    let per_group = in_f32(&[values.shape[0], scheme.groups(width)])?;
    Ok(smallvec![Spec { dtype, ..values }, per_group, per_group])
}

pub(super) fn packed_matmul(product: &PackedProduct, x: &Spec, rows: &Spec) -> Result<Spec> {
    let [m, k] = sizes(x)?;
    let [count, _] = sizes(rows)?;
    let [depth, n] = if product.along_rows { [product.width, count] } else { [count, product.width] };
    ensure!(k == depth, Shape, "the inner sizes {k} and {depth} differ");
    in_f32(&[m, n])
}

pub(super) fn rope(inputs: &[Spec]) -> Result<Spec> {
    let [x, cos, sin] = [0, 1, 2].map(|number| inputs[number].shape);
    let last = x.len().checked_sub(1).ok_or_else(|| error!(Shape, "needs at least one dimension"))?;
    ensure!(x[last] % 2 == 0, Shape, "the width {} is odd", x[last]);
    let pairs = x.with(last, x[last] / 2);
    let fits = cos.last() == pairs.last() && Dims::broadcast(&cos, &pairs).is_ok_and(|shape| shape == pairs);
    ensure!(
        fits && sin == cos,
        Shape,
        "cos and sin must have one shape, which ends in {} and broadcasts to {pairs:?}",
        pairs[last]
    );
    float_map(inputs)
}

pub(super) fn linear(inputs: &[Spec]) -> Result<Spec> {
    same_floats(inputs)?;
    like(&inputs[0], &[inputs[0].shape[0], inputs[1].shape[0]])
}

pub(super) fn softmax_backward(grad: &Spec, y: &Spec) -> Result<Spec> {
    gradient_of(grad, y).map(|()| *y)
}

pub(super) fn cast_all(dtype: DType, inputs: &[Spec]) -> Result<Specs> {
    floats(inputs).map(|()| inputs.iter().map(|&input| Spec { dtype, ..input }).collect())
}

pub(super) fn sum_squares(inputs: &[Spec]) -> Result<Spec> {
    floats(inputs).and_then(|()| in_f32(&[2, inputs.len()]))
}

pub(super) fn norm(norm: NormOp, inputs: &[Spec]) -> Result<Specs> {
    let y = float_map(inputs)?;
    let rows = if y.shape.elements() == 0 { 0 } else { y.shape[0] };
    Ok(smallvec![y, in_f32(&[if norm.centered { rows } else { 0 }])?, in_f32(&[rows])?])
}

pub(super) fn norm_backward(grad: &Spec, rows: &Spec, weight: &Spec) -> Result<Specs> {
    gradient_of(grad, rows).map(|()| smallvec![*rows, *weight])
}

pub(super) fn batch_norm(inputs: &[Spec]) -> Result<Specs> {
    let y = float_map(inputs)?;
    let per_channel = in_f32(&y.shape[1..2])?;
    Ok(smallvec![y, per_channel, per_channel])
}

pub(super) fn group_norm(groups: usize, inputs: &[Spec]) -> Result<Specs> {
    let y = float_map(inputs)?;
    let per_group = in_f32(&[if y.shape.elements() == 0 { 0 } else { y.shape[0] * groups }])?;
    Ok(smallvec![y, per_group, per_group])
}

pub(super) fn batch_norm_backward(inputs: &[Spec]) -> Result<Specs> {
    gradient_of(&inputs[0], &inputs[1])?;
    batch_norm(&inputs[1..])
}

/// For an operation on floats that gives its input's second dimension this size.
pub(super) fn resized(x: &Spec, size: usize) -> Result<Spec> {
    floats([x])?;
    like(x, &x.shape.with(1, size))
}

pub(super) fn lstm_step(inputs: &[Spec]) -> Result<Specs> {
    floats(inputs)?;
    let [batch, width] = sizes(&inputs[2])?;
    let gates = in_f32(&[batch, 4 * width])?;
    for part in &inputs[..2] {
        ensure!(part.shape == gates.shape, Shape, "the gates must be {:?}, not {:?}", gates.shape, part.shape);
    }
    let state = in_f32(&[batch, width])?;
    Ok(smallvec![state, state, gates])
}

pub(super) fn lstm_step_backward(inputs: &[Spec]) -> Result<Specs> {
    floats(inputs)?;
    Ok(smallvec![in_f32(&inputs[2].shape)?, in_f32(&inputs[3].shape)?])
}

pub(super) fn cross_entropy(logits: &Spec, labels: &Spec) -> Result<Spec> {
    floats([logits])?;
    indices(labels)?;
    in_f32(&labels.shape)
}

pub(super) fn cross_entropy_backward(grad: &Spec, logits: &Spec, labels: &Spec) -> Result<Spec> {
    gradient_of(grad, &cross_entropy(logits, labels)?).map(|()| *logits)
}

pub(super) fn attention_backward(gives_scores: bool, grad: &Spec, inputs: &[Spec]) -> Result<Specs> {
    gradient_of(grad, &attention(inputs)?[0])?;
    let mut outputs = inputs[..3].iter().map(|x| by_token(x, x.shape[3])).collect::<Result<Specs>>()?;
    if gives_scores {
        outputs.push(in_f32(&inputs[0].shape.with(3, inputs[1].shape[2]))?);
    }
    Ok(outputs)
}

pub(super) fn conv_backward_input(conv: &Conv, image: [usize; 2], grad: &Spec, weight: &Spec) -> Result<Spec> {
    let [samples, _, _, _] = sizes(grad)?;
    let [_, depth, _, _] = sizes(weight)?;
    let input = like(grad, &[samples, depth.saturating_mul(conv.groups), image[0], image[1]])?;
    gradient_of(grad, &convolution(conv, &[input, *weight])?).map(|()| input)
}

pub(super) fn conv_backward_weight(conv: &Conv, grad: &Spec, image: &Spec) -> Result<Spec> {
    let [_, filters, _, _] = sizes(grad)?;
    let [_, channels, _, _] = sizes(image)?;
    let [height, width] = conv.window.kernel;
    let weight = like(grad, &[filters, channels / conv.groups.max(1), height, width])?;
    gradient_of(grad, &convolution(conv, &[*image, weight])?).map(|()| weight)
}

pub(super) fn max_pool(window: &Window, x: &Spec) -> Result<Specs> {
    ensure!(x.dtype != DType::Bool, DType, "not defined for bool");
    ensure!(x.shape[2] * x.shape[3] <= i32::MAX as usize, Shape, "an image may have at most 2^31 - 1 pixels");
    let maxima = image(x, pooled(window, x)?)?;
    Ok(smallvec![maxima, Spec { dtype: DType::I32, ..maxima }])
}

pub(super) fn avg_pool(regions: &Regions, x: &Spec) -> Result<Spec> {
    floats([x])?;
    let [_, _, h, w] = sizes(x)?;
    ensure!(h > 0 && w > 0, Shape, "the image is empty");
    match regions {
        Regions::Sliding(window) => image(x, pooled(window, x)?),
        Regions::Adaptive(cells) => image(x, *cells),
    }
}

/// How many of an optimizer step's inputs are parameters and their state.
pub(super) fn state_count(rules: &[UpdateRule]) -> usize {
    rules.iter().map(UpdateRule::tensors).sum()
}

pub(super) fn update(rules: &[UpdateRule], inputs: &[Spec]) -> Result<Specs> {
    let mut outputs = Specs::from_slice(&inputs[..state_count(rules)]);
    outputs.push(UpdateRule::operands(rules, inputs).1.copied().map_or_else(|| in_f32(&[0]), Ok)?);
    Ok(outputs)
}

pub(super) fn reduce(op: ReduceOp, dims: u8, x: &Spec) -> Result<Spec> {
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

pub(super) fn matmul(a: &Spec, b: &Spec) -> Result<Spec> {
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

pub(super) fn concat(parts: &[Spec], dim: usize) -> Result<Spec> {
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

pub(super) fn attention(inputs: &[Spec]) -> Result<Specs> {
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
        let is_mask = mask.dtype.is_float() || mask.dtype == DType::Bool;
        ensure!(
            is_mask,
            DType,
            "the mask is {}; cast a mask of ones and zeros to `bool`, since a float mask is added to the scores",
            mask.dtype
        );
        let fits = Dims::broadcast(&mask.shape, &scores).is_ok_and(|shape| shape == scores);
        ensure!(fits, Shape, "the mask {:?} does not broadcast to the scores {scores:?}", mask.shape);
    }
    let output = by_token(&inputs[0], value_width)?;
    Ok(smallvec![output, in_f32(if output.shape.elements() == 0 { &[0] } else { &scores[..3] })?])
}

pub(super) fn paged_attention(settings: &PagedOp, inputs: &[Spec]) -> Result<Spec> {
    floats(&inputs[..2])?;
    let [tokens, heads, width] = sizes(&inputs[0])?;
    let [_, _, key_heads, _, key_width] = sizes(&inputs[1])?;
    let queries: usize = settings.sequences.iter().map(|sequence| sequence.queries).sum();
    ensure!([tokens, width] == [queries, key_width], Shape, "the queries must be [{queries}, heads, {key_width}]");
    ensure!(heads.is_multiple_of(key_heads), Shape, "{heads} query heads cannot share {key_heads} key heads evenly");
    Ok(inputs[0])
}

/// `[batch, length, heads, width]`, for an `x` that starts with batch, heads and length.
fn by_token(x: &Spec, width: usize) -> Result<Spec> {
    like(x, &[x.shape[0], x.shape[2], x.shape[1], width])
}

pub(super) fn convolution(conv: &Conv, inputs: &[Spec]) -> Result<Spec> {
    same_floats(inputs)?;
    let groups = conv.groups;
    let [n, channels, h, w] = sizes(&inputs[0])?;
    let [filters, depth, _, _] = sizes(&inputs[1])?;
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
    window.check_for_pooling()?;
    window.places([x.shape[2], x.shape[3]])
}

fn like(x: &Spec, shape: &[usize]) -> Result<Spec> {
    Ok(Spec { dtype: x.dtype, shape: Dims::checked(shape)? })
}

fn in_f32(shape: &[usize]) -> Result<Spec> {
    Ok(Spec { dtype: DType::F32, shape: Dims::checked(shape)? })
}

fn sizes<const N: usize>(spec: &Spec) -> Result<[usize; N]> {
    let shape = spec.shape;
    (*shape).try_into().map_err(|_| error!(Shape, "expected {N} dimensions, but the shape is {shape:?}"))
}

/// Requires a gradient to be that of this output.
fn gradient_of(grad: &Spec, output: &Spec) -> Result<()> {
    floats([grad])?;
    ensure!(grad.shape == output.shape, Shape, "the gradient is {:?}, but the output {:?}", grad.shape, output.shape);
    Ok(())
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
