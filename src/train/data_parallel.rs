//! One model, trained on several devices by one thread: the settings, and what a user calls.
//!
//! `gradients` has the arithmetic of a step, `stepping` applies it, and `recovery` deals with its failure.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::loss_scale::LossScale;
use super::mesh::Mesh;
use super::objective::PerShard;
use super::partition::Partitioned;
use super::relay::Limits;
use super::replica::Replica;
use super::sharding::Share;
use super::stepping::Deferred;
use super::{Batch, Group, IntoLoss, Optimizer, Partition, Shard, Sharding};
use crate::actors::Watchdog;
use crate::error::{Site, ensure};
use crate::nn::{Module, ParamId};
use crate::tensor::on_behalf_of;
use crate::warning::warn;
use crate::{DType, Device, Priority, Result, get_client};

const STALL_LIMIT: Duration = Duration::from_secs(600);
const SKIP_LIMIT: u32 = 5;

/// A model and its optimizer, replicated on a list of devices.
///
/// Each step shards the batch, runs the loss closure on every replica, sums the gradients and updates every replica
/// alike. Replicas on one kind of device stay bit-identical, and all follow a single device to rounding, except for:
///
/// - anything that mixes a batch's rows, which sees only its shard's: batch norm and, outside a
///   [joined step](Self::step_joined), in-batch negatives or a loss that is not a mean;
/// - a loss whose terms are means over different things, unless it is a [`Loss`](super::Loss) that says what counts;
/// - buffers that are not means: floats are averaged over the shards by rows, and integers are the first shard's;
/// - random numbers for a tensor whose first dimension is not the batch's rows, and those that only some shards draw;
/// - which steps overflow in `f16`.
///
/// ```
/// use consort::nn::Linear;
/// use consort::train::{DataParallel, Sgd};
/// use consort::{Device, Reduction, Tensor};
///
/// let devices = [Device::Cpu(0), Device::Cpu(1)];
/// let mut trainer = DataParallel::new(Linear::new(3, 1, devices[0]), Sgd::new(0.1), &devices)?.elastic(true);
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
    pub(super) replicas: Vec<Replica<M>>,
    pub(super) mesh: Mesh,
    pub(super) partitioned: Option<Partitioned<M>>,
    /// The claims on a batch of the replicas of all ranks, as they last told each other.
    pub(super) all_weights: Arc<[f64]>,
    /// How long the ranks wait for each other.
    pub(super) limits: Arc<Limits>,
    /// This rank has been asked to stop.
    pub(super) wants_stop: bool,
    /// Some rank has said so in a step.
    pub(super) stops: bool,
    /// With the step's number, it gives the draws of the loss closure.
    pub(super) seed: u64,
    pub(super) steps: u64,
    /// How many of the last steps were skipped.
    pub(super) skipped: u32,
    pub(super) skip_limit: u32,
    pub(super) elastic: bool,
    pub(super) measured: bool,
    pub(super) dtype: Option<DType>,
    /// It is used only in `f16`.
    pub(super) loss_scale: LossScale,
    pub(super) deferred: Option<Deferred<M>>,
    /// The parameters that an edit has changed or added, which a checkpoint must hold even if they are frozen.
    pub(super) edited: HashSet<ParamId>,
    /// When the devices finished the last step.
    pub(super) idle_since: Instant,
    _watchdog: Watchdog,
}

/// What a step did.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// Its number, from 1.
    pub number: u64,
    /// The loss of the whole batch, before the update.
    pub loss: f32,
    /// The shards' weights added up: their rows, less the share of labels that are ignored, or as the
    /// [`Loss`](super::Loss) says. If it is 0, nothing counted: the loss is NaN and there was no update.
    pub weight: f64,
    /// The gradients' global norm before clipping, if the optimizer clips.
    pub grad_norm: Option<f64>,
    /// The optimizer's learning rate for this step, with its schedule.
    pub learning_rate: f64,
    /// Why there was no update, if a gradient was not finite. It names the parameter.
    pub skipped: Option<String>,
    /// The batch's rows over the time that the step took.
    pub samples_per_second: f64,
    /// The communication that the backward pass did not hide: from its end on this process's last replica until the
    /// sums were there. It includes waiting for other ranks.
    pub communication: Duration,
    /// This process's replica whose forward and backward passes took longest.
    pub slowest: Device,
}

impl<M: Module + Clone> DataParallel<M> {
    /// Copies the model and the optimizer to each device. The seed of the steps' random numbers is drawn from the first
    /// device's default generator. A model whose layers lie on several devices is moved too, with a warning; see
    /// [`partitioned`](Self::partitioned) for one that is too large for a device.
    ///
    /// # Errors
    ///
    /// If there is no device, one is named twice or unavailable, or the optimizer's settings are invalid.
    #[track_caller]
    pub fn new(model: M, optimizer: impl Into<Optimizer>, devices: &[Device]) -> Result<Self> {
        let (mesh, mut optimizer) = (Mesh::alone(Group::new(devices)?), optimizer.into());
        optimizer.finish_step()?;
        optimizer.check_settings()?;
        let mut trainer = Self::unfilled(&model, &optimizer, mesh)?;
        trainer.replicas = on_behalf_of(Site::here("new"), || {
            // Initial weights are made once, and not for each replica.
            model.parameters().iter().for_each(|(_, param)| drop(param.forced()));
            trainer.replicas.iter().map(|replica| replica.renewed(&model, &optimizer)).collect::<Result<_>>()
        })?;
        Ok(trainer)
    }

    /// A trainer whose replicas have yet to be given their own copies of the model.
    pub(super) fn unfilled(model: &M, optimizer: &Optimizer, mesh: Mesh) -> Result<Self> {
        warn_if_spread(model);
        let devices = mesh.devices();
        let replica = |&device| Replica::placeholder(model, optimizer, device);
        Ok(Self {
            _watchdog: watch(devices, STALL_LIMIT)?,
            replicas: devices.iter().map(replica).collect::<Result<_>>()?,
            seed: get_client(devices[0])?.generator().next_seed(),
            mesh,
            partitioned: None,
            all_weights: Arc::default(),
            limits: Arc::new(Limits { silence: STALL_LIMIT, lateness: STALL_LIMIT }),
            wants_stop: false,
            stops: false,
            steps: 0,
            skipped: 0,
            skip_limit: SKIP_LIMIT,
            elastic: false,
            measured: false,
            dtype: None,
            loss_scale: LossScale::default(),
            deferred: None,
            edited: HashSet::new(),
            idle_since: Instant::now(),
        })
    }

    /// How each batch is shared out; evenly, unless set. If one rank of a partitioned trainer calls this, all must.
    pub fn sharding(mut self, sharding: Sharding) -> Result<Self> {
        let weights = sharding.weights(self.replicas.len())?;
        self.replicas.iter_mut().zip(weights).for_each(|(replica, weight)| replica.share = Share::new(weight));
        if self.partitioned.is_some() {
            let shared = self.share_weights();
            self.cluster().settle(shared)?;
        }
        Ok(Self { measured: sharding == Sharding::Measured, ..self })
    }

    /// Whether a step in which a device is lost, or stalls, is taken again on the others, which then go on alone. The
    /// old weights and optimizer state are kept until every replica has confirmed a step, which takes memory.
    ///
    /// A [partitioned](Self::partitioned) trainer loses its pieces with a device. The step then fails, and the trainer
    /// [needs to be resumed](Self::needs_resume), on the others.
    #[must_use]
    pub fn elastic(mut self, elastic: bool) -> Self {
        self.elastic = elastic;
        self.renew_limits();
        self
    }

    /// How long a device may take over the work in its queue before it counts as lost, for every user of it;
    /// ten minutes, unless set. Allow for a whole step, and for compiling kernels.
    ///
    /// It is also how long a rank may be silent, or keep the others waiting while its devices do nothing, before all of them
    /// stop with an error that names it. An elastic rank that is not silent gets three times as long.
    pub fn stall_limit(mut self, limit: Duration) -> Result<Self> {
        self._watchdog = watch(self.devices(), limit)?;
        self.limits = Arc::new(Limits { silence: limit, ..*self.limits });
        self.renew_limits();
        Ok(self)
    }

    /// How many skipped steps in a row are an error; five, unless set.
    #[must_use]
    pub fn skip_limit(self, steps: u32) -> Self {
        Self { skip_limit: steps, ..self }
    }

    /// Gives the closures a copy of the model with its weights in `dtype`, such as `bf16`. The model's own weights, in
    /// `f32`, get the gradients and the updates. Cast float inputs to [`Shard::dtype`], and the logits to `f32`.
    ///
    /// In `f16` the loss is scaled, so that small gradients do not vanish. A step that overflows is
    /// [skipped](Step::skipped), and halves the scale; it does not count toward the [`skip_limit`](Self::skip_limit)
    /// while the scale is above 1.
    pub fn compute_dtype(self, dtype: DType) -> Result<Self> {
        ensure!(dtype.is_float(), DType, "a model can compute only in floats, not in {dtype}");
        Ok(Self { dtype: Some(dtype), ..self })
    }

    /// Insists on NCCL; see [`Group::nccl`]. That is among this process's devices or, if the trainer is
    /// [partitioned](Self::partitioned), those of all ranks.
    pub fn nccl(mut self) -> Result<Self> {
        self.mesh.insist_on_nccl(self.partitioned.is_some()).map(|()| self)
    }

    /// What the loss is multiplied by for the backward pass.
    pub(super) fn loss_factor(&self) -> f64 {
        if self.dtype == Some(DType::F16) { self.loss_scale.factor() } else { 1.0 }
    }

    /// A line for each thing that the ranks must have in common, if this is the model.
    pub(super) fn describe(&self, model: &M) -> String {
        let optimizer = &self.replicas[0].optimizer;
        let mut text = String::new();
        let (params, mut firsts) = (model.parameters(), HashMap::new());
        for (name, param) in &params {
            let first = Some(*firsts.entry(param.id()).or_insert(name)).filter(|first| *first != name);
            let notes = [param.is_frozen().then(|| ", frozen".into()), first.map(|first| format!(", tied to {first}"))];
            let _ = writeln!(
                text,
                "{name} as {} {:?}{}",
                param.encoding(),
                param.shape(),
                notes.into_iter().flatten().collect::<String>()
            );
        }
        for (name, buffer) in model.buffers() {
            let _ = writeln!(text, "the buffer {name} as {} {:?}", buffer.get().dtype(), buffer.get().shape());
        }
        let Self { steps, elastic, measured, dtype, skip_limit, .. } = self;
        let partition = self.partitioned.as_ref().map_or(Partition::None, |partitioned| partitioned.partition);
        text + &format!(
            "{}\npartition {partition}\n{steps} steps taken\nelastic {elastic}\nmeasured sharding {measured}\ncompute dtype {dtype:?}\nskip limit {skip_limit}",
            optimizer.describe(&params)
        )
    }

    /// The devices, in the order of their shards. In elastic training, those that are lost drop out.
    pub fn devices(&self) -> &[Device] {
        self.mesh.devices()
    }

    /// How many steps have been taken or skipped, those before a checkpoint included. A deferred step counts once it
    /// is known to have finished.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The trained model: the first replica whose device has not been lost. [Partitioned](Self::partitioned) weights are
    /// gathered on the first device at each use, and a clone still needs all the devices; see [`gathered`](Self::gathered).
    pub fn model(&self) -> &M {
        self.share_buffer_edits();
        self.whole_model()
    }

    pub(super) fn survivor(&self) -> &Replica<M> {
        self.replicas
            .iter()
            .find(|replica| replica.client.loss().is_none() && !replica.behind)
            .unwrap_or(&self.replicas[0])
    }

    /// Each device's copy of the model.
    pub fn replicas(&self) -> impl ExactSizeIterator<Item = &M> {
        self.share_buffer_edits();
        let views = self.partitioned.as_ref().map(|partitioned| &partitioned.views);
        self.replicas
            .iter()
            .enumerate()
            .map(move |(number, replica)| views.map_or(&replica.model, |views| &views[number]))
    }

    /// A frozen copy of the model on a device, for the closure of *another* trainer, such as a GAN's critic in its
    /// generator's step. Gradients flow through it to its inputs.
    ///
    /// It has the model's mode and its [compute dtype](Self::compute_dtype), and shares the memory of that device's replica,
    /// if there is one. What it does to its buffers, such as running statistics, stays in the copy.
    #[track_caller]
    pub fn snapshot(&self, device: Device) -> M {
        self.share_buffer_edits();
        let survivor = self.survivor().device();
        let find = |device| self.replicas.iter().position(|replica| replica.device() == device && !replica.behind);
        match find(device) {
            Some(number) => self.snapshot_of(number),
            None => self.snapshot_of(find(survivor).unwrap_or(0)).to_device(device),
        }
    }

    /// A frozen copy of a replica's model, as the closures of a step would get it.
    pub(super) fn snapshot_of(&self, number: usize) -> M {
        let replica = &self.replicas[number];
        let mut model = self.dtype.map_or_else(|| replica.model.detached(), |dtype| replica.rounded(dtype).detached());
        self.partitioned.iter().for_each(|partitioned| partitioned.complete(&mut model, number, self.dtype));
        model
    }

    /// Sets the learning rate of the steps to come, which any schedule then multiplies.
    pub fn set_learning_rate(&mut self, learning_rate: f64) {
        self.replicas.iter_mut().for_each(|replica| replica.optimizer.set_learning_rate(learning_rate));
    }

    /// Trains on one batch, which may be on any device, and waits until every replica has been updated.
    ///
    /// `loss` is called for each replica that has rows, and returns its shard's mean loss; see [`IntoLoss`]. In it,
    /// dropout and other draws from a default generator give each row what it would get in the whole batch. If a
    /// gradient is NaN or infinite, the step is [skipped](Step::skipped) on every replica.
    ///
    /// # Errors
    ///
    /// If too many steps in a row are skipped, or anything fails on any replica. Weights, buffers and optimizer state
    /// are then as they were, on all of them, and training can go on with another batch. Without
    /// [`elastic`](Self::elastic) there is an exception: if the update itself fails on some replicas, the others have
    /// taken the step, and the error says so. The next step first copies it to those that missed it. A
    /// [partitioned](Self::partitioned) trainer rehearses the update on every device first, and if it fails on some even so,
    /// [needs to be resumed](Self::needs_resume).
    #[track_caller]
    pub fn step<B: Batch, L: IntoLoss>(&mut self, batch: &B, loss: impl FnMut(&M, &Shard<B>) -> L) -> Result<Step> {
        self.take_step(std::slice::from_ref(batch), PerShard(loss), Site::here("step"))
    }

    /// One [`step`](Self::step) on all of these batches, as if they were joined. They are worked through one at a time,
    /// and their gradients accumulate on each device. They are summed over the devices once, or for each batch if the
    /// trainer is partitioned.
    #[track_caller]
    pub fn step_accumulating<B: Batch, L: IntoLoss>(
        &mut self,
        batches: &[B],
        loss: impl FnMut(&M, &Shard<B>) -> L,
    ) -> Result<Step> {
        ensure!(!batches.is_empty(), Shape, "a step needs at least one batch");
        self.take_step(batches, PerShard(loss), Site::here("step"))
    }

    /// Queues a [`step`](Self::step), and waits only for the deferred step before it, which it returns. A loop of these
    /// keeps GPUs busy, because each step is queued while the last still runs, and gives the same results as `step`.
    /// End it with [`finish_step`](Self::finish_step).
    ///
    /// ```
    /// # use consort::{Device, Tensor, nn::Linear, train::{DataParallel, Sgd}};
    /// # let devices = [Device::Cpu(0), Device::Cpu(1)];
    /// # let batches = vec![Tensor::randn([8, 3], devices[0]); 3];
    /// let mut trainer = DataParallel::new(Linear::new(3, 1, devices[0]), Sgd::new(0.1), &devices)?;
    /// let mut steps = Vec::new();
    /// for batch in &batches {
    ///     steps.extend(trainer.step_deferred(batch, |model, shard| model.forward(&shard.batch).abs().mean_all())?);
    /// }
    /// steps.extend(trainer.finish_step()?);
    /// assert_eq!(steps.len(), batches.len());
    /// # Ok::<(), consort::Error>(())
    /// ```
    ///
    /// An [elastic](Self::elastic) trainer, and one [across](Self::across) machines, may have to take a step again, so
    /// they wait for this step too. They still return the one before it.
    ///
    /// # Errors
    ///
    /// If the step before failed, or this one cannot be queued. This batch is then not trained on.
    #[track_caller]
    pub fn step_deferred<B: Batch, L: IntoLoss>(
        &mut self,
        batch: &B,
        loss: impl FnMut(&M, &Shard<B>) -> L,
    ) -> Result<Option<Step>> {
        self.defer_step(std::slice::from_ref(batch), PerShard(loss), Site::here("step"))
    }

    /// As [`step_deferred`](Self::step_deferred), for a step that [accumulates](Self::step_accumulating).
    #[track_caller]
    pub fn step_accumulating_deferred<B: Batch, L: IntoLoss>(
        &mut self,
        batches: &[B],
        loss: impl FnMut(&M, &Shard<B>) -> L,
    ) -> Result<Option<Step>> {
        ensure!(!batches.is_empty(), Shape, "a step needs at least one batch");
        self.defer_step(batches, PerShard(loss), Site::here("step"))
    }

    /// Waits for the [deferred](Self::step_deferred) step, if there is one. The other forms of step do this first, and
    /// return only its error. A [checkpoint](super::Checkpoints) needs it.
    ///
    /// # Errors
    ///
    /// As for [`step`](Self::step).
    pub fn finish_step(&mut self) -> Result<Option<Step>> {
        self.finish_deferred()
    }

    /// As [`step`](Self::step), on any executor. If the future is dropped once the step has been queued, that is a
    /// [deferred](Self::step_deferred) step.
    ///
    /// It awaits the step's end. It still blocks its thread to recover from a failure, to exchange data with other
    /// machines and, outside an async [`Job`](crate::Job), to wait for room in a full mailbox.
    #[track_caller]
    pub fn step_async<B: Batch, L: IntoLoss>(
        &mut self,
        batch: &B,
        loss: impl FnMut(&M, &Shard<B>) -> L,
    ) -> impl Future<Output = Result<Step>> {
        self.take_step_async(std::slice::from_ref(batch), PerShard(loss), Site::here("step"))
    }
}

fn watch(devices: &[Device], limit: Duration) -> Result<Watchdog> {
    Watchdog::start(devices.iter().map(|&device| get_client(device)).collect::<Result<_>>()?, limit, Priority::Normal)
}

fn warn_if_spread(model: &impl Module) {
    let params = model.parameters();
    let Some((first, home)) = params.first() else { return };
    if let Some((other, param)) = params.iter().find(|(_, param)| param.device() != home.device()) {
        warn(&format!(
            "the model has {first} on {} and {other} on {}, but a trainer moves all of it to each of its devices; for a model \
             that is too large for one, use `DataParallel::partitioned`",
            home.device(),
            param.device()
        ));
    }
}
