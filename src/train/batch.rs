//! Batches, and how they are cut into shards.

use std::ops::Range;

use super::RankShare;
use crate::error::{ensure, error};
use crate::{DType, Device, Result, Tensor};

/// Tensors that share their first dimension: one, or a tuple, array or vector of batches.
pub trait Batch: Sized {
    /// The same structure, with each tensor replaced by what `f` makes of it.
    fn map(&self, f: &mut dyn FnMut(&Tensor) -> Tensor) -> Self;

    /// Some of its rows, on a device. A batch that keeps anything about its rows outside its tensors must override this.
    fn part(&self, rows: Range<usize>, device: Device) -> Self {
        self.map(&mut |tensor| tensor.narrow(0, rows.start, rows.len()).to(device))
    }

    /// If it is a [`Portion`](super::Portion): which rows it has, and how many the whole batch has. A batch that holds a
    /// portion must pass this on.
    fn portion(&self) -> Option<(Range<usize>, usize)> {
        None
    }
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

    fn part(&self, rows: Range<usize>, device: Device) -> Self {
        self.iter().map(|member| member.part(rows.clone(), device)).collect()
    }

    fn portion(&self) -> Option<(Range<usize>, usize)> {
        self.iter().find_map(Batch::portion)
    }
}

impl<B: Batch, const N: usize> Batch for [B; N] {
    fn map(&self, f: &mut dyn FnMut(&Tensor) -> Tensor) -> Self {
        std::array::from_fn(|number| self[number].map(f))
    }

    fn part(&self, rows: Range<usize>, device: Device) -> Self {
        self.each_ref().map(|member| member.part(rows.clone(), device))
    }

    fn portion(&self) -> Option<(Range<usize>, usize)> {
        self.iter().find_map(Batch::portion)
    }
}

macro_rules! tuples {
    ($(($($part:ident $number:tt),*))*) => {$(
        impl<$($part: Batch),*> Batch for ($($part,)*) {
            fn map(&self, f: &mut dyn FnMut(&Tensor) -> Tensor) -> Self {
                ($(self.$number.map(f),)*)
            }

            fn part(&self, rows: Range<usize>, device: Device) -> Self {
                ($(self.$number.part(rows.clone(), device),)*)
            }

            fn portion(&self) -> Option<(Range<usize>, usize)> {
                None$(.or_else(|| self.$number.portion()))*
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
    /// Where they start in the step's whole batch.
    pub first_row: usize,
    /// How many there are; never 0.
    pub rows: usize,
    /// The replica's device.
    pub device: Device,
    /// What the model [computes in](super::DataParallel::compute_dtype); `f32`, unless that was set.
    pub dtype: DType,
}

impl<B: Batch> Shard<B> {
    /// Some rows of a batch that follows `before` others, unless the range is empty.
    pub(super) fn cut(
        batch: &B,
        range: Range<usize>,
        before: usize,
        device: Device,
        dtype: Option<DType>,
    ) -> Option<Self> {
        let (first_row, rows, dtype) = (before + range.start, range.len(), dtype.unwrap_or(DType::F32));
        (rows > 0).then(|| Self { batch: batch.part(range, device), first_row, rows, device, dtype })
    }
}

pub(super) fn tensors(batch: &impl Batch) -> Vec<Tensor> {
    let mut tensors = Vec::new();
    batch.map(&mut |tensor| tensors.push_mut(tensor.clone()).clone());
    tensors
}

pub(super) fn rows(batch: &impl Batch) -> Result<usize> {
    let tensors = tensors(batch);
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

/// The rows of a batch that a rank works on.
pub(super) struct Extent {
    /// In the whole batch.
    pub own: Range<usize>,
    /// The whole batch's row that the tensors start with.
    pub first_held: usize,
    pub all: usize,
}

impl Extent {
    pub(super) fn of(batch: &impl Batch, share: &RankShare) -> Result<Self> {
        let held = rows(batch)?;
        let Some((own, all)) = batch.portion() else {
            return Ok(Self { own: share.rows(held), first_held: 0, all: held });
        };
        ensure!(all > 0, Shape, "the batch has no rows");
        ensure!(held == own.len().max(1), Shape, "the portion of the rows {own:?} was loaded with {held} rows");
        Ok(Self { first_held: own.start, own, all })
    }
}
