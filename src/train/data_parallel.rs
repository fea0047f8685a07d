//! One model, trained on several devices by one thread.
//!
//! Queueing is cheap, so the caller queues each replica's work in turn and the actors run side by side.

use std::collections::BTreeMap;

use super::batch::shard;
use super::collective::all_reduce;
use super::optimizer::{ByParam, NO_GRADIENTS, by_param};
use super::{Batch, IntoLoss, Optimizer, Shard};
use crate::actors::ledger::{self, Caller};
use crate::error::{Site, ensure};
use crate::nn::Module;
use crate::tensor::sharded;
use crate::{DType, Device, Error, Result, Tensor, get_client};

/// A model and its optimizer, replicated on a list of devices.
///
/// Each step shards the batch, runs the loss closure on every replica, sums the gradients and updates every replica
/// alike. The replicas stay bit-identical, and follow a single device to rounding. Batch norm is an exception: it
/// normalizes each shard by itself, and the running statistics are averaged.
///
/// ```
/// use consort::nn::Linear;
/// use consort::train::{DataParallel, Sgd};
/// use consort::{Device, Reduction, Tensor};
///
/// let devices = [Device::Cpu(0), Device::Cpu(1)];
/// let mut trainer = DataParallel::new(Linear::new(3, 1, devices[0]), Sgd::new(0.1), &devices)?;
/// let x = Tensor::randn([64, 3], devices[0]);
/// let batch = (x.clone(), x.sum_keepdim(1));
/// let mut loss = f32::MAX;
/// for _ in 0..100 {
///     loss = trainer.step(&batch, |model, shard| {
///         let (x, y) = &shard.batch;
///         model.forward(x).mse_loss(y, Reduction::Mean)
///     })?.loss;
/// }
/// assert!(loss < 0.01);
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Debug)]
pub struct DataParallel<M> {
    devices: Vec<Device>,
    replicas: Vec<Replica<M>>,
}

#[derive(Debug)]
struct Replica<M> {
    model: M,
    optimizer: Optimizer,
}

impl<M: Module + Clone> Replica<M> {
    fn copy_to(&self, device: Device) -> Result<Self> {
        let copy = Self { model: self.model.to_device(device), optimizer: self.optimizer.to_device(device) };
        copy.model.state_dict().values().chain(copy.optimizer.tensors()).try_for_each(Tensor::wait)?;
        Ok(copy)
    }

    fn buffers(&self) -> Vec<Tensor> {
        self.model.buffers().iter().map(|(_, buffer)| buffer.get()).collect()
    }

    fn set_buffers(&self, values: &[Tensor]) {
        self.model.buffers().iter().zip(values).for_each(|((_, buffer), value)| buffer.set(value));
    }
}

/// What a step did.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// The loss of the whole batch, before the update.
    pub loss: f32,
    /// The shards' weights added up. If it is 0, nothing counted: the loss is NaN and there was no update.
    pub weight: f64,
}

impl<M: Module + Clone> DataParallel<M> {
    /// Copies the model and the optimizer to each device.
    ///
    /// # Errors
    ///
    /// If there is no device, one is named twice or unavailable, or the optimizer's settings are invalid.
    pub fn new(model: M, optimizer: impl Into<Optimizer>, devices: &[Device]) -> Result<Self> {
        ensure!(!devices.is_empty(), Invalid, "data-parallel training needs at least one device");
        for (rank, &device) in devices.iter().enumerate() {
            ensure!(
                !devices[..rank].contains(&device),
                Invalid,
                "{device} is named twice; each replica needs a device of its own"
            );
            get_client(device)?;
        }
        let original = Replica { model, optimizer: optimizer.into() };
        original.optimizer.algorithm.check()?;
        let replicas = devices.iter().map(|&device| original.copy_to(device)).collect::<Result<_>>()?;
        Ok(Self { devices: devices.to_vec(), replicas })
    }

    /// The devices, in the order of their shards.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// The trained model: the first replica whose device has not been lost.
    pub fn model(&self) -> &M {
        let whole = |model: &&M| model.parameters().iter().all(|(_, param)| param.check().is_ok());
        self.replicas().find(whole).unwrap_or(&self.replicas[0].model)
    }

    /// Each device's copy of the model.
    pub fn replicas(&self) -> impl ExactSizeIterator<Item = &M> {
        self.replicas.iter().map(|replica| &replica.model)
    }

    /// Sets the learning rate of the steps to come.
    pub fn set_learning_rate(&mut self, learning_rate: f64) {
        self.replicas.iter_mut().for_each(|replica| replica.optimizer.set_learning_rate(learning_rate));
    }

    /// Trains on one batch, which may be on any device, and waits until every replica has been updated.
    ///
    /// `loss` is called for each replica that has rows, and returns its shard's mean loss; see [`IntoLoss`]. In it,
    /// dropout and other draws from a default generator give each row what it would get in the whole batch.
    /// A NaN is a value, not a failure: it shows in the loss, and spoils the weights as it does in PyTorch.
    ///
    /// # Errors
    ///
    /// If anything fails on any replica. Weights, buffers and optimizer state are then as they were, on all of them,
    /// and training can go on with another batch. The exception is a device that is lost during the update itself:
    /// then the others have taken the step, and the error says so.
    #[track_caller]
    pub fn step<B: Batch, L: IntoLoss>(&mut self, batch: &B, loss: impl FnMut(&M, &Shard<B>) -> L) -> Result<Step> {
        let (start, buffers) = (Caller::current(), self.replicas.iter().map(Replica::buffers).collect::<Vec<_>>());
        let (step, outcomes) = match self.attempt(batch, loss, &buffers) {
            Ok((step, outcomes)) if outcomes.iter().all(Result::is_ok) => return Ok(step),
            Ok((step, outcomes)) => (Ok(step), outcomes),
            Err(error) => (Err(error), Vec::new()),
        };
        // One error speaks for the step, so the same failure on other replicas must not surface in a later `sync`.
        self.devices.iter().for_each(|&device| drop(get_client(device).and_then(|client| client.memory())));
        ledger::settle(start);
        let Some(updated) = outcomes.iter().position(Result::is_ok) else {
            self.replicas.iter().zip(&buffers).for_each(|(replica, buffers)| replica.set_buffers(buffers));
            return outcomes.into_iter().collect::<Result<()>>().and(step);
        };
        // The gradients were good and the old weights are gone, so the replicas that missed the update catch up.
        for (rank, error) in outcomes.into_iter().enumerate().filter_map(|(rank, outcome)| Some((rank, outcome.err()?)))
        {
            let device = self.devices[rank];
            tracing::warn!(%device, %error, "a replica missed its update; copying it from another");
            let behind =
                |cause: Error| Error::new(cause.kind(), format!("the step was taken, but not on {device}: {cause}"));
            self.replicas[rank] = self.replicas[updated].copy_to(device).map_err(behind)?;
        }
        step
    }

    /// Returns how each replica's update went, or an error if none was tried.
    #[track_caller]
    fn attempt<B: Batch, L: IntoLoss>(
        &mut self,
        batch: &B,
        mut loss: impl FnMut(&M, &Shard<B>) -> L,
        buffers: &[Vec<Tensor>],
    ) -> Result<(Step, Vec<Result<()>>)> {
        self.replicas[0].optimizer.algorithm.check()?;
        let shards = shard(batch, self.devices.iter().copied())?;
        let generator = get_client(self.devices[0])?.generator().fork();
        let forward = |(shard, model): (&Shard<B>, &M)| {
            sharded(generator.clone(), shard.first_row..shard.first_row + shard.rows, || loss(model, shard).into_loss())
        };
        let losses = shards.iter().zip(self.replicas()).map(forward).collect::<Result<Vec<_>>>()?;
        let rows: Vec<usize> = shards.into_iter().map(|shard| shard.rows).collect();
        let weights = losses.iter().zip(&rows).map(|(loss, &rows)| loss.weight(rows)).collect::<Result<Vec<_>>>()?;
        let total: f64 = weights.iter().sum();
        self.merge_buffers(buffers, &rows)?;

        let (mut grads, mut shares) = (BTreeMap::<_, Vec<Tensor>>::new(), Vec::new());
        for ((loss, weight), model) in losses.into_iter().zip(weights).zip(self.replicas()) {
            if weight == 0.0 {
                // The mean of nothing is NaN, and must stay out of the gradients; a failure must not.
                loss.value.wait()?;
                continue;
            }
            let share = loss.value.cast(DType::F32) * (weight / total);
            shares.push(share.request(Site::here("loss")));
            if share.is_tracked() {
                by_param(model, &share.backward()?)?
                    .into_iter()
                    .for_each(|(id, grad)| grads.entry(id).or_default().push(grad));
            }
        }
        let (ids, grads): (Vec<_>, Vec<_>) = grads.into_iter().unzip();
        let sums = all_reduce(grads, &self.devices);
        // The losses come first in each queue, so waiting for them leaves the actors the backward pass to get on with.
        let mut loss = if shares.is_empty() { f32::NAN } else { 0.0 };
        for share in shares {
            loss += bytemuck::pod_read_unaligned::<f32>(share.wait()?.bytes());
        }
        ensure!(total == 0.0 || !ids.is_empty(), Autograd, "{NO_GRADIENTS}");
        let mut queued = Vec::new();
        for (replica, sums) in self.replicas.iter_mut().zip(sums).filter(|_| total > 0.0) {
            queued
                .push(replica.optimizer.queue(&mut replica.model, ids.iter().copied().zip(sums).collect::<ByParam>()));
        }
        let outcomes =
            self.replicas.iter_mut().zip(queued).map(|(replica, step)| replica.optimizer.confirm(step)).collect();
        Ok((Step { loss, weight: total }, outcomes))
    }

    /// Gives every replica the same value of each buffer that a forward pass changed: for floats, the mean by rows
    /// over the replicas that changed it; otherwise, the first of theirs.
    fn merge_buffers(&self, before: &[Vec<Tensor>], rows: &[usize]) -> Result<()> {
        let mut after: Vec<Vec<Tensor>> = self.replicas.iter().map(Replica::buffers).collect();
        let (mut numbers, mut lists) = (Vec::new(), Vec::new());
        for number in 0..before[0].len() {
            let changed: Vec<usize> =
                (0..rows.len()).filter(|&rank| !after[rank][number].is(&before[rank][number])).collect();
            let (Some(&first), total) = (changed.first(), changed.iter().map(|&rank| rows[rank]).sum::<usize>()) else {
                continue;
            };
            let share = |&rank: &usize| after[rank][number].cast(DType::F32) * (rows[rank] as f64 / total as f64);
            let dtype = after[first][number].dtype();
            lists.push(if dtype.is_float() {
                changed.iter().map(share).collect()
            } else {
                vec![after[first][number].clone()]
            });
            numbers.push((number, dtype));
        }
        let mut merged = Vec::new();
        for ((replica, buffers), values) in self.replicas.iter().zip(&mut after).zip(all_reduce(lists, &self.devices)) {
            for (&(number, dtype), value) in numbers.iter().zip(values) {
                buffers[number] = value.cast(dtype);
                merged.push(buffers[number].probe(Site::here("wait")));
            }
            replica.set_buffers(buffers);
        }
        merged.into_iter().try_for_each(|done| done.wait().map(drop))
    }

    /// Runs `forward` on each shard of a batch, with the replicas untracked and in evaluation mode. It returns
    /// something for each of the shard's rows, and these are joined, in order, on the first device. Nothing waits.
    pub fn evaluate<B: Batch>(&self, batch: &B, mut forward: impl FnMut(&M, &Shard<B>) -> Tensor) -> Result<Tensor> {
        let mut parts = Vec::new();
        for (shard, model) in shard(batch, self.devices.iter().copied())?.iter().zip(self.replicas()) {
            let mut model = model.detached();
            model.eval();
            let part = forward(&model, shard);
            part.check()?;
            let fits = part.shape().first() == Some(&shard.rows);
            ensure!(
                fits,
                Shape,
                "evaluation must give a result for each of the shard's {} rows, not {:?}",
                shard.rows,
                part.shape()
            );
            parts.push(part.to(self.devices[0]));
        }
        Ok(Tensor::cat(&parts, 0))
    }
}
