//! Training a model that no one device holds whole.
//!
//! A replica's own model has *pieces* in place of the partitioned parameters, so its optimizer updates them as it would any
//! others. Closures and users get *views* instead: copies of the model whose parameters have their whole shapes, and are
//! gathered when they are used. `cut` decides on the pieces, `whole` gathers them, `pieces` sums the gradients into them, and
//! `adoption` gives the replicas a new model.

mod adoption;
mod cut;
mod pieces;
mod whole;

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

pub(super) use self::cut::Cut;
use self::cut::Cuts;
pub(super) use self::pieces::Pieces;
pub(super) use self::whole::Whole;
use super::cluster::Failure;
use super::mesh::Mesh;
use super::params::Trainable;
use super::{Cluster, DataParallel, Group, Optimizer};
use crate::error::{Site, error};
use crate::nn::{Module, Param, ParamId};
use crate::tensor::{Role, on_behalf_of};
use crate::{DType, Device, Error, Result, Tensor};

const DAMAGED: &str = "part of the partitioned model is lost, so training must resume from a checkpoint";

/// What each device of a [`DataParallel`] keeps only its part of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Partition {
    /// Nothing: every device has all the weights, gradients and optimizer state.
    #[default]
    None,
    /// The gradients and the optimizer's state, as in ZeRO-2. Every device has the whole weights during a step.
    State,
    /// The weights too, as in FSDP. Each is gathered just before it is used, and then dropped.
    All,
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::State => "state",
            Self::All => "all",
        })
    }
}

impl FromStr for Partition {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = [Self::None, Self::State, Self::All].into_iter().find(|partition| partition.to_string() == text);
        found.ok_or_else(|| error!(Invalid, "there is no partitioning {text:?}; write none, state or all"))
    }
}

/// What a partitioned trainer has besides its replicas.
pub(super) struct Partitioned<M> {
    pub partition: Partition,
    pub cuts: Cuts,
    /// One for each replica. They hold the pieces, so they are let go of while an update is queued.
    pub views: Vec<M>,
    weights: Option<Weights>,
    /// Why the pieces no longer make a model.
    pub damage: Option<Error>,
}

/// The partitioned parameters of some views.
struct Weights {
    whole: Arc<Whole>,
    indices: HashMap<ParamId, usize>,
}

impl Weights {
    /// Turns each replica's model of pieces into a view.
    fn behind<'a, M: Module + 'a>(
        models: impl Iterator<Item = &'a mut M>,
        partitioned: &Partitioned<M>,
        mesh: &Mesh,
        steps: u64,
    ) -> Self {
        let mut models: Vec<_> = models.map(|model| model.parameters_mut()).collect();
        let (mut indices, mut tensors) = (HashMap::new(), Vec::new());
        for (number, (_, param)) in models[0].iter().enumerate() {
            let Some(cut) = partitioned.cuts.get(&param.id()) else { continue };
            indices.entry(param.id()).or_insert_with(|| {
                tensors.push((cut.clone(), models.iter().map(|params| params[number].1.detach()).collect()));
                tensors.len() - 1
            });
        }
        let weights =
            Self { whole: Whole::new(tensors, mesh, partitioned.partition == Partition::State, steps), indices };
        for (replica, params) in models.drain(..).enumerate() {
            weights.put_in(params, replica, None);
        }
        weights
    }

    fn put_in(&self, params: Vec<(String, &mut Param)>, replica: usize, dtype: Option<DType>) {
        replace(params, |param| Some(self.whole.tensor(*self.indices.get(&param.id())?, replica, dtype)));
    }

    fn release(&self, id: ParamId) {
        self.whole.release(self.indices[&id]);
    }
}

/// Gives some parameters other values, of any shape. They stay frozen or trainable, and tied.
fn replace(params: Vec<(String, &mut Param)>, mut values: impl FnMut(&Param) -> Option<Tensor>) {
    let mut done = HashMap::new();
    for (_, param) in params {
        let new = done.entry(param.id()).or_insert_with(|| {
            values(param).map(|values| if param.is_frozen() { values.detach() } else { values.as_leaf(Role::Param) })
        });
        if let Some(new) = new {
            param.value = new.clone();
        }
    }
}

impl<M: Module + Clone> Partitioned<M> {
    /// Turns the models that a step computes with into views.
    pub(super) fn begin_step<'a, 'b>(
        &'a self,
        models: impl Iterator<Item = &'b mut M>,
        params: &'a [Trainable],
        mesh: &'a Mesh,
        steps: u64,
    ) -> Pieces<'a>
    where
        M: 'b,
    {
        self.weights.iter().for_each(|weights| weights.whole.forget());
        Pieces::new(params, &self.cuts, mesh, Weights::behind(models, self, mesh, steps))
    }

    pub(super) fn drop_views(&mut self) {
        (self.views, self.weights) = (Vec::new(), None);
    }

    /// Makes a replica's copy of its model whole, with the partitioned weights perhaps in another dtype.
    pub(super) fn complete(&self, model: &mut M, replica: usize, dtype: Option<DType>) {
        match &self.weights {
            Some(weights) => weights.put_in(model.parameters_mut(), replica, dtype),
            None => *model = self.views[replica].detached(),
        }
    }
}

impl<M> fmt::Debug for Partitioned<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Partitioned")
            .field("partition", &self.partition)
            .field("damage", &self.damage)
            .finish_non_exhaustive()
    }
}

impl<M: Module + Clone> DataParallel<M> {
    /// As [`new`](Self::new) and then [`across`](Self::across), but each device of each rank keeps only its part of the
    /// gradients and the optimizer's state, and with [`Partition::All`] of the weights. The results are the same, to rounding.
    ///
    /// Weights that have yet to be made, as those of a new layer or a [lazy](Tensor::lazy) tensor, are made one at a time, so
    /// the model is never whole on a device. The smallest parameters and quantized ones stay whole.
    ///
    /// The closures, and [`model`](Self::model), get an ordinary `M`, whose weights are gathered when they are used. Across
    /// ranks that needs all of them: outside a step, either every rank uses the same weights in the same order, or all call
    /// [`with_whole_model`](Self::with_whole_model).
    ///
    /// ```
    /// use consort::nn::Linear;
    /// use consort::train::{AdamW, Cluster, DataParallel, Partition};
    /// use consort::{Device, Tensor};
    ///
    /// let devices = [Device::Cpu(0), Device::Cpu(1)];
    /// let model = Linear::new(256, 256, devices[0]);
    /// let mut trainer = DataParallel::partitioned(model, AdamW::new(1e-3), &devices, Partition::All, &Cluster::current()?)?;
    /// let batch = Tensor::randn([8, 256], devices[0]);
    /// trainer.step(&batch, |model, shard| model.forward(&shard.batch).abs().mean_all())?;
    /// assert_eq!(trainer.model().weight.shape(), [256, 256]);
    /// # Ok::<(), consort::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for those two, on every rank.
    #[track_caller]
    pub fn partitioned(
        model: M,
        optimizer: impl Into<Optimizer>,
        devices: &[Device],
        partition: Partition,
        cluster: &Cluster,
    ) -> Result<Self> {
        if partition == Partition::None {
            return Self::new(model, optimizer, devices)?.across(cluster);
        }
        let (site, mut optimizer) = (Site::here("partitioned"), optimizer.into());
        let attempt = || -> Result<Self, Failure> {
            optimizer.finish_step()?;
            optimizer.check_settings()?;
            Trainable::all(&model)?;
            let mut trainer = Self::unfilled(&model, &optimizer, Mesh::form(Group::of_transfers(devices)?, cluster)?)?;
            trainer.renew_limits();
            let partitioned =
                Partitioned { partition, cuts: Cuts::new(), views: Vec::new(), weights: None, damage: None };
            trainer.partitioned = Some(partitioned);
            trainer.adopt_with(model, Some(&optimizer))?;
            trainer.follow_first_rank().map(|()| trainer)
        };
        cluster.settle(on_behalf_of(site, attempt))
    }

    /// Lets each rank use the model as it likes in `work`, or not at all: as when rank 0 alone validates or saves it. Every
    /// rank calls this, and lends its pieces of the weights meanwhile. Without partitioning it just calls `work`.
    pub fn with_whole_model<T>(&self, work: impl FnOnce(&Self) -> T) -> T {
        let offer = self.offer();
        let result = work(self);
        offer.into_iter().for_each(whole::Offer::end);
        result
    }

    pub(super) fn offer(&self) -> Option<whole::Offer> {
        Some(self.partitioned.as_ref()?.weights.as_ref()?.whole.offer())
    }

    /// A copy of the model that is whole on one device, and needs the trainer no more. If the model is partitioned, every rank
    /// calls this, unless that is inside [`with_whole_model`](Self::with_whole_model).
    ///
    /// # Errors
    ///
    /// If it does not fit, or a device or a rank has been lost.
    #[track_caller]
    pub fn gathered(&self, device: Device) -> Result<M> {
        self.require_undamaged()?;
        let mut model = self.model().clone();
        let mut outcome = Ok(());
        replace(model.parameters_mut(), |param| {
            let values = param.source().map(|_| param.detach().forced().to(device))?;
            outcome = outcome.clone().and_then(|()| values.wait());
            Some(values)
        });
        outcome.map(|()| model.to_device(device))
    }

    /// Whether a partitioned trainer has lost part of its model, with a device or in an update that only some devices took.
    /// Its steps then fail until it has been [resumed](super::Checkpoints::resume). If it is [elastic](Self::elastic), that is
    /// on the devices that are left. A failed step gives every rank the same answer.
    pub fn needs_resume(&self) -> bool {
        self.require_undamaged().is_err()
    }

    pub(super) fn require_undamaged(&self) -> Result<()> {
        let damage = self.partitioned.as_ref().and_then(|partitioned| partitioned.damage.as_ref());
        damage.map_or(Ok(()), |cause| Err(Error::new(cause.kind(), format!("{cause}; {DAMAGED}"))))
    }

    /// A model whose parameters have their whole shapes.
    pub(super) fn whole_model(&self) -> &M {
        self.partitioned.as_ref().map_or_else(|| &self.survivor().model, |partitioned| &partitioned.views[0])
    }

    /// Makes the views of the replicas' present pieces.
    pub(super) fn renew_views(&mut self) {
        let steps = self.steps_queued();
        let Some(partitioned) = self.partitioned.as_mut().filter(|partitioned| partitioned.damage.is_none()) else {
            return;
        };
        let mut views: Vec<M> = self.replicas.iter().map(|replica| replica.model.clone()).collect();
        partitioned.weights = Some(Weights::behind(views.iter_mut(), partitioned, &self.mesh, steps));
        partitioned.views = views;
    }

    /// Gives up the pieces, which frees their memory for those of a checkpoint. Every use of a partitioned weight then fails.
    pub(super) fn mark_damaged(&mut self, cause: &Error) {
        let Some(partitioned) = self.partitioned.as_mut().filter(|partitioned| partitioned.damage.is_none()) else {
            return;
        };
        let damage = Error::new(cause.kind(), cause.to_string());
        let cuts = std::mem::take(&mut partitioned.cuts);
        for replica in &mut self.replicas {
            let device = replica.device();
            replace(replica.model.parameters_mut(), |param| {
                let damage = damage.clone();
                let shape = cuts.get(&param.id())?.shape;
                Some(Tensor::lazy(&*shape, param.dtype(), device, move || Err(error!(Device, "{damage}; {DAMAGED}"))))
            });
            replica.optimizer.keep_only(&Default::default());
        }
        (partitioned.weights, partitioned.damage) = (None, Some(damage));
        partitioned.views = self.replicas.iter().map(|replica| replica.model.clone()).collect();
    }
}
