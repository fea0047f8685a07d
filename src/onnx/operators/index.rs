//! Operators that pick elements by index or by a mask.

use super::layout::squeeze;
use crate::onnx::array::{Array, Shape, integer};
use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Call, Kernel, along, dimension, position};
use crate::onnx::errors::{invalid, require};
use crate::onnx::value::Value;
use crate::{DType, Result, Tensor};

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    Some(match op_type {
        "Gather" => {
            let axis = node.integer("axis").unwrap_or(0);
            Kernel::new(move |call| gather(call, call.axis(axis)?))
        }
        "GatherElements" => {
            let axis = node.integer("axis").unwrap_or(0);
            Kernel::new(move |call| {
                let (x, dim) = (call.tensor(0)?, call.axis(axis)?);
                Ok(x.gather(dim, &indices(call, 1, x.shape()[dim])?))
            })
        }
        "GatherND" => {
            let batch_dims = node.integer("batch_dims").map_or(0, |count| node.within("batch_dims", count, 0));
            Kernel::new(move |call| {
                let (rows, places, slice) = addressed(&call.tensor(0)?, &call.integer_tensor(1)?, batch_dims)?;
                Ok(rows.index_select(0, &places.reshape(places.numel())).reshape([places.shape(), &slice].concat()))
            })
        }
        "OneHot" => {
            let axis = node.integer("axis").unwrap_or(-1);
            Kernel::new(move |call| {
                // The indices and the depth may be floats.
                let (ids, values) = (call.tensor(0)?.cast(DType::I64), call.tensor(2)?);
                let depth = integer(call.value(1)?.item()?);
                let dim = dimension(axis, ids.rank() + 1)?;
                let classes = along(&Tensor::arange(0, depth, 1, ids.device()), dim, ids.rank() + 1);
                let is_hot = ids.lt(0).where_cond(&ids + depth, &ids).unsqueeze(dim).eq(classes);
                Ok(is_hot.where_cond(values.slice(1), values.slice(0)))
            })
        }
        "Trilu" => {
            let triangle = if node.flag("upper", true) { Tensor::triu } else { Tensor::tril };
            Kernel::new(move |call| Ok(triangle(&call.tensor(0)?, call.integer_or(1, 0)?)))
        }
        "NonZero" => Kernel::new(|call| {
            let shape = call.shape(0)?;
            let places = nonzero(&call.tensor(0)?)?;
            let stride = |dim: usize| shape[dim + 1..].iter().product::<usize>() as i64;
            let row = |dim: usize| places.iter().map(move |place| place / stride(dim) % shape[dim] as i64);
            Ok(Tensor::from_vec((0..shape.len()).flat_map(row).collect(), [shape.len(), places.len()], call.device()?))
        }),
        "Compress" => {
            let axis = node.integer("axis");
            Kernel::new(move |call| {
                let x = call.tensor(0)?;
                let places = nonzero(&call.tensor(1)?)?;
                let places = Tensor::from_slice(&places, [places.len()], x.device());
                Ok(axis.map_or_else(
                    || x.reshape(x.numel()).index_select(0, &places),
                    |axis| x.index_select(axis, &places),
                ))
            })
        }
        "ReverseSequence" => {
            let [batch, time] = [node.one_of("batch_axis", &[1, 0]), node.one_of("time_axis", &[0, 1])];
            Kernel::new(move |call| {
                reverse_sequences(&call.tensor(0)?, &call.tensor(1)?, call.axis(batch)?, call.axis(time)?)
            })
        }
        _ => return None,
    })
}

/// An input's indices into a dimension of this size. Negative ones have been counted from the end.
pub(super) fn indices(call: &Call, input: usize, size: usize) -> Result<Tensor> {
    call.require_integers(input)?;
    match call.array(input) {
        Some(array) => {
            let places = positions(array, size)?.into_iter().map(|place| place as i64).collect();
            Ok(Tensor::from_vec(places, &array.shape, call.device()?))
        }
        None => Ok(from_the_end(&call.tensor(input)?, size)),
    }
}

/// An index that is out of range stays as it is, for the error to name it.
pub(super) fn from_the_end(indices: &Tensor, size: usize) -> Tensor {
    let indices = indices.cast(DType::I64);
    let moved = &indices + size;
    indices.lt(0).logical_and(moved.ge(0)).where_cond(moved, indices)
}

fn positions(indices: &Array, size: usize) -> Result<Shape> {
    let mut places = Shape::new();
    for index in indices.values.iter().copied().map(integer) {
        let place = position(index, size);
        require!(place.is_some(), Index, "the index {index} is out of range for a size of {size}");
        places.extend(place);
    }
    Ok(places)
}

fn gather(call: &Call, dim: usize) -> Result<Value> {
    call.require_integers(1)?;
    let (x, shape) = (call.value(0)?, call.shape(0)?);
    let picked = [&shape[..dim], call.shape(1)?, &shape[dim + 1..]].concat();
    if let Some(array) = call.array(1) {
        let places = positions(array, shape[dim])?;
        if let Some(result) = x.array().and_then(|x| x.select(dim, &places)?.reshape(&picked)) {
            return Ok(result.into());
        }
        if array.shape.is_empty() {
            return squeeze(call, &call.upload(x)?.narrow(dim, places[0], 1).into(), Some(&[dim as i64]));
        }
    }
    let (x, indices) = (call.upload(x)?, indices(call, 1, shape[dim])?);
    Ok(match (x.rank(), dim) {
        (2, 0) => x.embedding(&indices),
        _ => x.index_select(dim, &indices.reshape(indices.numel())).reshape(picked),
    }
    .into())
}

/// Indices that fail unless they are below `size`. Once they are part of a larger index, that can no longer be told.
pub(super) fn checked(indices: &Tensor, size: usize) -> Tensor {
    let list = from_the_end(indices, size).reshape(indices.numel());
    Tensor::arange(0, size, 1, indices.device()).index_select(0, &list).reshape(indices.shape())
}

/// For the last dimension of `indices`, which addresses slices of `x`: those slices as the rows of a matrix, the row at
/// each address, and the shape of a slice.
pub(super) fn addressed(x: &Tensor, indices: &Tensor, batch_dims: usize) -> Result<(Tensor, Tensor, Vec<usize>)> {
    let (shape, given) = (x.shape(), indices.shape());
    let misfit = || invalid(format!("indices of {given:?} do not address a tensor of {shape:?}"));
    let (&depth, outer) = given.split_last().ok_or_else(misfit)?;
    let (leading, slice) = shape.split_at_checked(batch_dims + depth).ok_or_else(misfit)?;
    let batch = outer.get(..batch_dims).filter(|batch| *batch == &shape[..batch_dims]).ok_or_else(misfit)?;
    let batches = Tensor::arange(0, batch.iter().product::<usize>(), 1, x.device());
    let mut places = batches.reshape([batch, &vec![1; outer.len() - batch_dims]].concat()).expand(outer);
    for (number, &size) in leading[batch_dims..].iter().enumerate() {
        places = places * size + checked(&indices.narrow(-1, number, 1).squeeze(-1), size);
    }
    Ok((x.reshape([leading.iter().product::<usize>(), slice.iter().product()]), places, slice.into()))
}

/// The row-major places of the elements that are not zero. It waits for the device.
fn nonzero(x: &Tensor) -> Result<Vec<i64>> {
    let flags = x.cast(DType::Bool).read::<bool>()?;
    Ok((0..).zip(flags.iter()).filter(|(_, flag)| **flag).map(|(place, _)| place).collect())
}

/// Reverses the first `lengths` steps of each sequence, and leaves the rest.
pub(super) fn reverse_sequences(x: &Tensor, lengths: &Tensor, batch: usize, time: usize) -> Result<Tensor> {
    x.check()?;
    let steps = along(&Tensor::arange(0, x.shape()[time], 1, x.device()), time, x.rank());
    let lengths = along(&lengths.cast(DType::I64), batch, x.rank());
    Ok(x.gather(time, &steps.lt(&lengths).where_cond(lengths - 1 - &steps, &steps).expand(x.shape())))
}
