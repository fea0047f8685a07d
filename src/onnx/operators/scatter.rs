//! Operators that write values at indices.

use super::index::{addressed, checked};
use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Call, Kernel, along};
use crate::onnx::errors::require;
use crate::{DType, Result, Tensor};

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    let writer = || if node.choice("reduction", &["none", "add"]) == "add" { add_rows } else { replace_rows };
    Some(match op_type {
        "ScatterND" => {
            let write = writer();
            Kernel::new(move |call| {
                let (x, updates) = (call.tensor(0)?, call.tensor(2)?);
                let (rows, places, slice) = addressed(&x, &call.integer_tensor(1)?, 0)?;
                places.check()?;
                let wanted = [places.shape(), &slice].concat();
                require!(updates.shape() == wanted, Shape, "the updates must be {wanted:?}, not {:?}", updates.shape());
                let updates = updates.reshape([places.numel(), slice.iter().product()]);
                Ok(write(&rows, &places.reshape(places.numel()), &updates)?.reshape(x.shape()))
            })
        }
        "ScatterElements" | "Scatter" => {
            let (axis, write) = (node.integer("axis").unwrap_or(0), writer());
            Kernel::new(move |call| {
                let (x, indices, updates) = (call.tensor(0)?, call.integer_tensor(1)?, call.tensor(2)?);
                require!(updates.shape() == indices.shape(), Shape, "the updates and the indices differ in shape");
                scatter(&x, call.axis(axis)?, &indices, &updates, write)
            })
        }
        "TensorScatter" => {
            let axis = node.integer("axis").unwrap_or(-2);
            let wraps = node.choice("mode", &["linear", "circular"]) == "circular";
            Kernel::new(move |call| update_cache(call, call.axis(axis)?, wraps))
        }
        _ => return None,
    })
}

/// Writes the rows of `updates` at these places among `rows`.
type Writer = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;

fn add_rows(rows: &Tensor, places: &Tensor, updates: &Tensor) -> Result<Tensor> {
    Ok(rows.index_add(0, places, &updates.cast(rows.dtype())))
}

/// Of several updates to one row, the last holds.
fn replace_rows(rows: &Tensor, places: &Tensor, updates: &Tensor) -> Result<Tensor> {
    let ([height, _], [count]) = (rows.dims()?, places.dims()?);
    if count == 0 {
        return Ok(rows.clone());
    }
    let (sorted, order) = places.sort(0, false);
    let is_last = sorted.ne(sorted.pad(&[[-1, 1]], -1));
    // For each row, one more than the number of its update, or 0 if it has none.
    let none = Tensor::zeros([height], DType::I64, rows.device());
    let sources = none.index_add(0, &sorted, &is_last.where_cond(order + 1, 0));
    let updated = updates.cast(rows.dtype()).index_select(0, &(&sources - 1).clamp_min(0));
    Ok(sources.gt(0).unsqueeze(1).where_cond(updated, rows))
}

fn scatter(x: &Tensor, dim: usize, indices: &Tensor, updates: &Tensor, write: Writer) -> Result<Tensor> {
    let fits = indices.rank() == x.rank() && (0..x.rank()).all(|n| n == dim || indices.shape()[n] <= x.shape()[n]);
    require!(fits, Shape, "indices of {:?} do not fit a tensor of {:?}", indices.shape(), x.shape());
    let mut places = Tensor::zeros([], DType::I64, x.device());
    for (own, (&size, &count)) in x.shape().iter().zip(indices.shape()).enumerate() {
        let position = match own == dim {
            true => checked(indices, size),
            false => along(&Tensor::arange(0, count, 1, x.device()), own, x.rank()),
        };
        places = places * size + position;
    }
    let count = indices.numel();
    Ok(write(&x.reshape([x.numel(), 1]), &places.reshape(count), &updates.reshape([count, 1]))?.reshape(x.shape()))
}

/// Writes each sample's new keys or values at its own place in a cache.
fn update_cache(call: &Call, dim: usize, wraps: bool) -> Result<Tensor> {
    let (cache, update) = (call.tensor(0)?, call.tensor(1)?);
    require!(dim > 0 && update.rank() == cache.rank(), Shape, "the update does not fit the cache along this axis");
    let steps = along(&Tensor::arange(0, update.shape()[dim], 1, cache.device()), dim, cache.rank());
    let places = call.optional_tensor(2)?.iter().fold(steps, |steps, starts| steps + along(starts, 0, cache.rank()));
    let places = if wraps { places.remainder(cache.shape()[dim]) } else { places };
    let places = places.expand(update.shape());
    places.check()?;
    scatter(&cache, dim, &places, &update, replace_rows)
}
