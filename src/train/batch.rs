//! Batches, and how they are cut into shards.

use std::ops::Range;

use crate::error::{ensure, error};
use crate::{Device, Result, Tensor};

/// Tensors that share their first dimension: one, or a tuple, array or vector of batches.
pub trait Batch: Sized {
    /// The same structure, with each tensor replaced by what `f` makes of it.
    fn map(&self, f: &mut dyn FnMut(&Tensor) -> Tensor) -> Self;
}

impl Batch for Tensor {
    fn map(&self, f: &mut dyn FnMut(&Tensor) -> Tensor) -> Self {
        f(self)
    }
}

impl<B: Batch> Batch for Vec<B> {
    fn map(&self, f: &mut dyn FnMut(&Tensor) -> Tensor) -> Self {
        self.iter().map(|part| part.map(f)).collect()
    }
}

impl<B: Batch, const N: usize> Batch for [B; N] {
    fn map(&self, f: &mut dyn FnMut(&Tensor) -> Tensor) -> Self {
        std::array::from_fn(|number| self[number].map(f))
    }
}

macro_rules! tuples {
    ($(($($part:ident $number:tt),*))*) => {$(
        impl<$($part: Batch),*> Batch for ($($part,)*) {
            fn map(&self, f: &mut dyn FnMut(&Tensor) -> Tensor) -> Self {
                ($(self.$number.map(f),)*)
            }
        }
    )*};
}

tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3));

/// One replica's part of a batch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Shard<B> {
    /// The rows, on the replica's device.
    pub batch: B,
    /// Where they start in the whole batch.
    pub first_row: usize,
    /// How many there are; never 0.
    pub rows: usize,
    /// The replica's device.
    pub device: Device,
}

/// Cuts a batch into consecutive shards that differ by at most one row. The last devices get none if rows run out.
pub(super) fn shard<B: Batch>(batch: &B, devices: impl ExactSizeIterator<Item = Device>) -> Result<Vec<Shard<B>>> {
    let (total, count) = (rows(batch)?, devices.len());
    let start = |rank: usize| rank * (total / count) + rank.min(total % count);
    let cut = |(rank, device)| {
        let Range { start: first_row, end } = start(rank)..start(rank + 1);
        let rows = end - first_row;
        Shard { batch: batch.map(&mut |tensor| tensor.narrow(0, first_row, rows).to(device)), first_row, rows, device }
    };
    Ok(devices.take(total).enumerate().map(cut).collect())
}

fn rows(batch: &impl Batch) -> Result<usize> {
    let mut tensors = Vec::new();
    batch.map(&mut |tensor| {
        tensors.push(tensor.clone());
        tensor.clone()
    });
    tensors.iter().try_for_each(Tensor::check)?;
    let shapes: Vec<&[usize]> = tensors.iter().map(Tensor::shape).collect();
    let rows = shapes
        .first()
        .and_then(|shape| shape.first())
        .filter(|rows| shapes.iter().all(|shape| shape.first() == Some(rows)));
    let rows = *rows
        .ok_or_else(|| error!(Shape, "the tensors of a batch must share their first dimension, but are {shapes:?}"))?;
    ensure!(rows > 0, Shape, "the batch has no rows");
    Ok(rows)
}
