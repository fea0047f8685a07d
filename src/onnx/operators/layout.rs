//! Operators that give a tensor's elements another shape or order.

use crate::onnx::array::{Array, MAX_RANK, Shape, broadcast};
use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Call, Kernel, Outputs, dimension, dimensions, resized, sizes};
use crate::onnx::errors::{invalid, require};
use crate::onnx::value::Value;
use crate::{DType, PadMode, Result, Scalar, Slice, Tensor};

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    Some(match op_type {
        "Identity" => super::identity(),
        "Shape" => {
            let bounds = [node.integer("start").unwrap_or(0), node.integer("end").unwrap_or(i64::MAX)];
            Kernel::new(move |call| {
                let shape = call.shape(0)?;
                let (start, count) = slice_range(shape.len(), bounds[0], bounds[1], 1);
                Ok(Array::new(DType::I64, &[count], shape[start..][..count].iter().map(|&size| size.into())))
            })
        }
        "Size" => Kernel::new(|call| Ok(Value::scalar(call.shape(0)?.iter().product::<usize>(), DType::I64))),
        "Reshape" => {
            let allows_zero = node.flag("allowzero", false);
            Kernel::new(move |call| reshape(call, allows_zero))
        }
        "Flatten" => {
            let axis = node.integer("axis").unwrap_or(1);
            Kernel::new(move |call| {
                let shape = call.shape(0)?;
                let (outer, inner) =
                    shape.split_at(if axis == shape.len() as i64 { shape.len() } else { call.axis(axis)? });
                call.reshape(call.value(0)?, &[outer.iter().product(), inner.iter().product()])
            })
        }
        "Squeeze" => {
            let axes = node.integers("axes");
            Kernel::new(move |call| squeeze(call, call.value(0)?, call.list(1, &axes)?.as_deref()))
        }
        "Unsqueeze" => {
            let axes = node.integers("axes");
            Kernel::new(move |call| {
                let axes = call.list(1, &axes)?.ok_or_else(|| invalid("it has no axes"))?;
                unsqueeze(call, call.value(0)?, &axes)
            })
        }
        "Transpose" => {
            let order = node.integers("perm");
            Kernel::new(move |call| {
                let rank = call.shape(0)?.len();
                let order = order.as_ref().map_or_else(|| Ok((0..rank).rev().collect()), |x| dimensions(x, rank))?;
                require!(order.len() == rank, Shape, "{order:?} does not name all {rank} dimensions");
                call.either(call.value(0)?, |x| x.permute(&order), |x| x.permute(&order))
            })
        }
        "Expand" => Kernel::new(|call| {
            let (own, wanted) = (call.shape(0)?, sizes(&call.integers(1)?)?);
            let shape =
                broadcast([own, &wanted]).ok_or_else(|| invalid(format!("{own:?} cannot become {wanted:?}")))?;
            call.either(call.value(0)?, |x| x.expand(&shape), |x| x.expand(&shape[..]))
        }),
        "Tile" => Kernel::new(|call| {
            let counts = sizes(&call.integers(1)?)?;
            require!(counts.len() == call.shape(0)?.len(), Shape, "it needs a count for each dimension");
            match counts.iter().all(|&count| count == 1) {
                true => call.value(0).cloned(),
                false => Ok(call.tensor(0)?.repeat(counts).into()),
            }
        }),
        "Concat" => {
            let axis = node.required("axis", Attributes::integer);
            Kernel::new(move |call| call.cat(&call.inputs.iter().flatten().copied().collect::<Vec<_>>(), axis))
        }
        "Split" => {
            let (axis, lengths) = (node.integer("axis").unwrap_or(0), node.integers("split"));
            let count = node.size("num_outputs").unwrap_or(node.outputs.max(1));
            if count != node.outputs {
                node.refuse("num_outputs other than its number of outputs");
            }
            Kernel::with_outputs(count, move |call| {
                let size = call.shape(0)?[call.axis(axis)?];
                let even =
                    || (0..count).map(|n| size.div_ceil(count).min(size.saturating_sub(n * size.div_ceil(count))));
                split(call, axis, &call.list(1, &lengths)?.unwrap_or_else(|| even().map(|n| n as i64).collect()))
            })
        }
        "Slice" => {
            let lists = ["starts", "ends", "axes"].map(|name| node.integers(name));
            Kernel::new(move |call| slice(call, &lists))
        }
        "Pad" => {
            let mode = node.choice("mode", &["constant", "reflect", "edge", "wrap"]);
            let (widths, value) = (node.integers("pads"), node.float("value").unwrap_or(0.0));
            Kernel::new(move |call| pad(call, mode, &widths, call.item(2)?.unwrap_or(value.into())))
        }
        "CenterCropPad" => {
            let axes = node.integers("axes");
            Kernel::new(move |call| {
                let x = call.tensor(0)?;
                let mut widths = vec![[0; 2]; x.rank()];
                for (dim, size) in listed_or_all(&axes, x.rank())?.into_iter().zip(sizes(&call.integers(1)?)?) {
                    let added = size as i64 - x.shape()[dim] as i64;
                    widths[dim] = [added / 2, added - added / 2];
                }
                Ok(x.pad(&widths, 0))
            })
        }
        "DepthToSpace" | "SpaceToDepth" => {
            let block = node.required("blocksize", Attributes::size).max(1);
            let is_depth_first = node.choice("mode", &["DCR", "CRD"]) == "DCR";
            let shuffle = if op_type == "DepthToSpace" { depth_to_space } else { space_to_depth };
            Kernel::new(move |call| shuffle(&call.tensor(0)?, block, is_depth_first))
        }
        _ => return None,
    })
}

pub(super) fn listed_or_all(axes: &Option<Vec<i64>>, rank: usize) -> Result<Vec<usize>> {
    axes.as_ref().map_or_else(|| Ok((0..rank).collect()), |axes| dimensions(axes, rank))
}

fn reshape(call: &Call, allows_zero: bool) -> Result<Value> {
    let old = call.shape(0)?;
    let mut wanted = call.integers(1)?;
    for (size, &own) in wanted.iter_mut().zip(old).filter(|(size, _)| **size == 0 && !allows_zero) {
        *size = own as i64;
    }
    if let Some(open) = wanted.iter().position(|&size| size == -1) {
        let known = wanted.iter().filter(|&&size| size != -1).fold(1i64, |count, &size| count.saturating_mul(size));
        let count = old.iter().product::<usize>() as i64;
        require!(known > 0 && count % known == 0, Shape, "{old:?} cannot be reshaped to {wanted:?}");
        wanted[open] = count / known;
    }
    call.reshape(call.value(0)?, &sizes(&wanted)?)
}

pub(super) fn squeeze(call: &Call, x: &Value, axes: Option<&[i64]>) -> Result<Value> {
    let (_, shape) = x.layout()?;
    let dims = match axes.filter(|axes| !axes.is_empty()) {
        Some(axes) => dimensions(axes, shape.len())?,
        None => (0..shape.len()).filter(|&dim| shape[dim] == 1).collect(),
    };
    require!(dims.iter().all(|&dim| shape[dim] == 1), Shape, "the axes {dims:?} of {shape:?} do not have size 1");
    let kept: Shape = (0..shape.len()).filter(|dim| !dims.contains(dim)).map(|dim| shape[dim]).collect();
    call.reshape(x, &kept)
}

pub(super) fn unsqueeze(call: &Call, x: &Value, axes: &[i64]) -> Result<Value> {
    let mut shape = Shape::from(x.layout()?.1);
    let rank = shape.len() + axes.len();
    require!(rank <= MAX_RANK, Shape, "{rank} dimensions are past the limit of {MAX_RANK}");
    let mut dims = dimensions(axes, rank)?;
    dims.sort_unstable();
    dims.into_iter().for_each(|dim| shape.insert(dim, 1));
    call.reshape(x, &shape)
}

pub(super) fn split(call: &Call, axis: i64, lengths: &[i64]) -> Result<Outputs> {
    let dim = call.axis(axis)?;
    let size = call.shape(0)?[dim];
    let total = lengths.iter().try_fold(0usize, |total, &length| total.checked_add(length.try_into().ok()?));
    require!(total == Some(size), Shape, "the lengths {lengths:?} do not add up to {size}");
    if call.array(0).is_none() {
        let lengths: Vec<usize> = lengths.iter().map(|&length| length as usize).collect();
        return Ok(call.tensor(0)?.split_sizes(&lengths, dim).into_iter().map(Value::from).collect());
    }
    let mut start = 0;
    let part = |&length: &i64| {
        start += length as usize;
        strided(call, call.value(0)?, dim, start - length as usize, length as usize, 1)
    };
    lengths.iter().map(part).collect()
}

/// The first place and the number of places in a slice, whose bounds are cut to fit as in Python.
fn slice_range(size: usize, start: i64, end: i64, step: i64) -> (usize, usize) {
    let (size, step) = (size as i128, i128::from(step));
    let [start, end] = [start, end].map(|bound| i128::from(bound) + if bound < 0 { size } else { 0 });
    let (start, span) = match step > 0 {
        true => (start.clamp(0, size), end.clamp(0, size) - start.clamp(0, size)),
        false if size == 0 => (0, 0),
        false => (start.clamp(0, size - 1), start.clamp(0, size - 1) - end.clamp(-1, size - 1)),
    };
    (start as usize, (span.max(0) as u128).div_ceil(step.unsigned_abs()) as usize)
}

/// `count` places along a dimension, `step` apart.
pub(super) fn strided(call: &Call, x: &Value, dim: usize, start: usize, count: usize, step: i64) -> Result<Value> {
    let place = |number: usize| (start as i64 + number as i64 * step) as usize;
    let on_device = |x: Tensor| {
        if count <= 1 || step == 1 {
            return x.narrow(dim, start.min(x.shape()[dim] - count), count);
        }
        let last = place(count - 1);
        let mut slices = vec![Slice::from(..); dim + 1];
        slices[dim] = Slice::stepped(start.min(last)..start.max(last) + 1, step.unsigned_abs() as usize);
        if step > 0 { x.slice(&slices[..]) } else { x.slice(&slices[..]).flip(dim) }
    };
    call.either(x, |x| x.select(dim, &(0..count).map(place).collect::<Shape>()), on_device)
}

fn slice(call: &Call, attributes: &[Option<Vec<i64>>; 3]) -> Result<Value> {
    let shape = call.shape(0)?;
    let starts = call.list(1, &attributes[0])?.ok_or_else(|| invalid("it has no starts"))?;
    let ends = call.list(2, &attributes[1])?.ok_or_else(|| invalid("it has no ends"))?;
    let axes = call.list(3, &attributes[2])?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = call.list(4, &None)?.unwrap_or_else(|| vec![1; starts.len()]);
    let are_even = [&ends, &axes, &steps].iter().all(|list| list.len() == starts.len());
    require!(are_even, Invalid, "its starts, ends, axes and steps differ in number");
    require!(!steps.contains(&0), Invalid, "a step cannot be 0");
    let mut x = call.value(0)?.clone();
    for (number, dim) in dimensions(&axes, shape.len())?.into_iter().enumerate() {
        let (start, count) = slice_range(shape[dim], starts[number], ends[number], steps[number]);
        if count < shape[dim] || steps[number] < 0 {
            x = strided(call, &x, dim, start, count, steps[number])?;
        }
    }
    Ok(x)
}

fn pad(call: &Call, mode: &str, attribute: &Option<Vec<i64>>, value: Scalar) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let listed = call.list(1, attribute)?.ok_or_else(|| invalid("it has no pads"))?;
    let dims = listed_or_all(&call.list(3, &None)?, x.rank())?;
    require!(listed.len() == 2 * dims.len(), Shape, "it needs {} pads, not {}", 2 * dims.len(), listed.len());
    let mut widths = vec![[0; 2]; x.rank()];
    dims.iter().enumerate().for_each(|(number, &dim)| widths[dim] = [listed[number], listed[dims.len() + number]]);
    Ok(match mode {
        _ if listed.iter().all(|&width| width == 0) => x,
        "reflect" => x.pad_with(&widths, PadMode::Reflect),
        "edge" => x.pad_with(&widths, PadMode::Replicate),
        "wrap" => x.pad_with(&widths, PadMode::Circular),
        _ => padded(x, &widths, value),
    })
}

/// A negative width cuts, and may cut into what is added at the other end. Cutting alone takes no copy.
pub(super) fn padded(x: Tensor, widths: &[[i64; 2]], value: Scalar) -> Tensor {
    let added: Vec<[i64; 2]> = widths.iter().map(|ends| ends.map(|width| width.max(0))).collect();
    let mut x = if added.iter().any(|ends| *ends != [0; 2]) { x.pad(&added, value) } else { x };
    for (dim, ends) in widths.iter().enumerate().filter(|(_, ends)| ends.iter().any(|&width| width < 0)) {
        let [before, after] = ends.map(|width| width.min(0).unsigned_abs() as usize);
        // A length that is out of range makes `narrow` report the mistake.
        let kept = x.shape().get(dim).and_then(|size| size.checked_sub(before)?.checked_sub(after));
        x = x.narrow(dim, before, kept.unwrap_or(usize::MAX));
    }
    x
}

fn depth_to_space(x: &Tensor, block: usize, is_depth_first: bool) -> Result<Tensor> {
    let [batch, channels, height, width] = x.dims()?;
    let depth = channels / (block * block);
    let blocks = match is_depth_first {
        true => x.reshape([batch, block, block, depth, height, width]).permute([0, 3, 4, 1, 5, 2]),
        false => x.reshape([batch, depth, block, block, height, width]).permute([0, 1, 4, 2, 5, 3]),
    };
    Ok(blocks.reshape([batch, depth, height.saturating_mul(block), width.saturating_mul(block)]))
}

fn space_to_depth(x: &Tensor, block: usize, is_depth_first: bool) -> Result<Tensor> {
    let [batch, channels, height, width] = x.dims()?;
    let blocks = x.reshape([batch, channels, height / block, block, width / block, block]);
    let order = if is_depth_first { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    Ok(blocks.permute(order).reshape([batch, channels.saturating_mul(block * block), height / block, width / block]))
}

/// The tensor as `[outer, size, inner]` around a dimension, and what gives a result of that form the other dimensions.
pub(super) fn around(x: &Tensor, axis: i64) -> Result<(Tensor, impl Fn(&Tensor) -> Result<Tensor> + use<>)> {
    let shape = Shape::from(x.shape());
    let dim = dimension(axis, shape.len())?;
    let three = x.reshape([shape[..dim].iter().product(), shape[dim], shape[dim + 1..].iter().product::<usize>()]);
    Ok((three, move |y: &Tensor| Ok(y.reshape(&resized(&shape, dim, y.dims::<3>()?[1])[..]))))
}
