//! Gradients on their way between replicas. Small ones travel together, since each transfer has a fixed cost.

use super::params::Trainable;
use crate::{DType, Device, Tensor};

/// How many elements make a bucket.
struct Sizes {
    /// A gradient of this many travels alone, which saves copying it.
    alone: usize,
    /// The first bucket of smaller ones leaves when it has this many, so that the links get work early.
    first: usize,
    /// So does each later one.
    full: usize,
}

/// A transfer through host memory costs little more than its bytes.
const THROUGH_HOST: Sizes = Sizes { alone: 64 << 10, first: 256 << 10, full: 256 << 10 };
/// Links between GPUs reach their speed only with large messages: 25 MiB, after a first of 1 MiB, as in PyTorch.
const BETWEEN_GPUS: Sizes = Sizes { alone: 25 << 18, first: 1 << 18, full: 25 << 18 };

/// The parameters whose gradients are sent as one vector of `f32`, by their places in the model's list.
pub(super) struct Bucket(pub Vec<usize>);

impl Bucket {
    /// Last parameters first, which is about the order in which a backward pass gets to them.
    pub(super) fn plan(params: &[Trainable], used: &[bool], between_gpus: bool) -> Vec<Self> {
        let sizes = if between_gpus { BETWEEN_GPUS } else { THROUGH_HOST };
        let mut buckets = Vec::new();
        let mut open = Vec::new();
        let mut room = sizes.first;
        for number in (0..params.len()).rev().filter(|&number| used[number]) {
            let elements = params[number].shape.elements();
            if elements >= sizes.alone {
                // The open bucket must not wait for a gradient that may be the last of all to be ready.
                if between_gpus && !open.is_empty() {
                    buckets.push(Self(std::mem::take(&mut open)));
                    room = sizes.full;
                }
                buckets.push(Self(vec![number]));
                continue;
            }
            open.push(number);
            room = room.saturating_sub(elements);
            if room == 0 {
                buckets.push(Self(std::mem::take(&mut open)));
                room = sizes.full;
            }
        }
        buckets.extend((!open.is_empty()).then_some(Self(open)));
        buckets
    }

    /// Joins a replica's gradients, one for each member, with zeros for those that it lacks. They keep their dtype.
    pub(super) fn pack(&self, params: &[Trainable], grads: Vec<Option<Tensor>>, device: Device) -> Tensor {
        let dtype = grads.iter().flatten().next().map_or(DType::F32, Tensor::dtype);
        let flat = |(grad, &number): (Option<Tensor>, &usize)| {
            let elements = params[number].shape.elements();
            grad.map_or_else(|| Tensor::zeros([elements], dtype, device), |grad| grad.reshape(elements))
        };
        let mut parts: Vec<Tensor> = grads.into_iter().zip(&self.0).map(flat).collect();
        if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(&parts, 0) }
    }

    fn split(&self, params: &[Trainable], flat: &Tensor) -> Vec<Tensor> {
        let members = self.0.iter().map(|&number| &params[number]);
        let parts = flat.split_sizes(&members.clone().map(|param| param.shape.elements()).collect::<Vec<_>>(), 0);
        members.zip(parts).map(|(param, part)| part.reshape(&*param.shape)).collect()
    }
}

/// One parameter's gradient, summed over all replicas of all ranks.
pub(super) struct Summed<'a> {
    pub param: &'a Trainable,
    /// The number of the bucket that it came in; none if it is partitioned.
    pub bucket: Option<usize>,
    /// One on each of this process's replicas, or else their pieces.
    pub copies: Vec<Tensor>,
}

impl<'a> Summed<'a> {
    /// `sums` has each replica's copy of each bucket.
    pub(super) fn unpack(buckets: &[Bucket], params: &'a [Trainable], sums: Vec<Vec<Tensor>>) -> Vec<Self> {
        let mut all = Vec::new();
        for (number, (bucket, copies)) in buckets.iter().zip(sums).enumerate() {
            let start = all.len();
            all.extend(bucket.0.iter().map(|&member| Self {
                param: &params[member],
                bucket: Some(number),
                copies: Vec::new(),
            }));
            for copy in copies {
                all[start..].iter_mut().zip(bucket.split(params, &copy)).for_each(|(sum, grad)| sum.copies.push(grad));
            }
        }
        all
    }
}
