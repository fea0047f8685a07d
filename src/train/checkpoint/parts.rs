//! What a checkpoint needs of a trainer and of a module, whatever their types.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::error::error;
use crate::library::checkpoint::Piece;
use crate::nn::{Module, Param};
use crate::train::cluster::Failure;
use crate::train::loss_scale::LossScale;
use crate::train::{Cluster, DataParallel, Optimizer, optimizer};
use crate::{Generator, Result, Tensor};

pub(super) type Tensors = BTreeMap<String, Tensor>;

/// Puts in place values that have been made ready, and cannot fail.
pub(super) type Commit<'a> = Box<dyn FnOnce() + 'a>;

#[derive(Clone, Copy)]
pub(super) enum Part<'a> {
    Trainer(&'a dyn Trainer),
    Module(&'a dyn Module),
    Optimizer(&'a Optimizer),
}

pub(super) enum PartMut<'a> {
    Trainer(&'a mut dyn Trainer),
    Module(&'a mut dyn Restorable),
    Optimizer(&'a mut Optimizer),
}

impl PartMut<'_> {
    pub(super) fn shared(&self) -> Part<'_> {
        match self {
            Self::Trainer(trainer) => Part::Trainer(&**trainer),
            Self::Module(module) => Part::Module(&**module),
            Self::Optimizer(optimizer) => Part::Optimizer(optimizer),
        }
    }
}

impl<'a> Part<'a> {
    pub(super) fn model(self) -> Option<&'a dyn Module> {
        match self {
            Self::Trainer(trainer) => Some(trainer.model()),
            Self::Module(module) => Some(module),
            Self::Optimizer(_) => None,
        }
    }

    pub(super) fn trainer(self) -> Option<&'a dyn Trainer> {
        if let Self::Trainer(trainer) = self { Some(trainer) } else { None }
    }

    pub(super) fn optimizer(self) -> Option<&'a Optimizer> {
        if let Self::Optimizer(optimizer) = self { Some(optimizer) } else { None }
    }

    pub(super) fn require_finished(self) -> Result<()> {
        self.trainer().map_or(Ok(()), Trainer::require_finished)?;
        self.optimizer().map_or(Ok(()), Optimizer::require_finished)
    }

    /// Those of its parameters and buffers that a checkpoint holds. `all` are the checkpoint's parts.
    pub(super) fn saved_weights(self, all: &[(&str, Part)], trainable_only: bool) -> Tensors {
        let Some(model) = self.model() else { return Tensors::new() };
        let params = model.parameters();
        // A module that is wholly frozen, such as an average of another, is there because something else changes it.
        let saves_all =
            !trainable_only || (self.trainer().is_none() && params.iter().all(|(_, param)| param.is_frozen()));
        // A frozen parameter that has been changed before differs from what the program starts with.
        let has_changed = |param: &Param| match self {
            Self::Trainer(trainer) => trainer.has_changed(param),
            _ => all.iter().filter_map(|(_, part)| part.optimizer()).any(|optimizer| optimizer.has_updated(param)),
        };
        let mut weights = model.state_dict();
        let mut seen = HashSet::new();
        for (name, param) in params {
            if !seen.insert(param.id()) || !(saves_all || !param.is_frozen() || has_changed(param)) {
                weights.remove(&name);
            }
        }
        weights
    }
}

/// A trainer's state, apart from its tensors. It is part of the format.
#[derive(Serialize, Deserialize)]
pub(super) struct TrainerState {
    pub steps: u64,
    skipped: u32,
    seed: u64,
    /// The default generator of each replica's device.
    generators: Vec<Generator>,
    trainable_only: bool,
    optimizer: optimizer::Progress,
    /// The first release had none.
    #[serde(default)]
    loss_scale: LossScale,
}

pub(super) trait Trainer {
    fn model(&self) -> &dyn Module;
    fn cluster(&self) -> &Cluster;
    fn steps(&self) -> u64;
    fn is_elastic(&self) -> bool;
    fn require_finished(&self) -> Result<()>;
    /// Whether training or an edit has changed a parameter.
    fn has_changed(&self, param: &Param) -> bool;
    fn is_partitioned(&self) -> bool;
    fn require_undamaged(&self) -> Result<()>;
    /// Its state, its optimizer's whole tensors, and this process's pieces of the others. If it is partitioned, every rank
    /// calls this.
    fn export(&self, trainable_only: bool) -> Result<(TrainerState, Tensors, Vec<Piece>), Failure>;
    fn prepare(&mut self, state: TrainerState, weights: &Tensors, moments: &Tensors) -> Result<Commit<'_>>;
}

impl<M: Module + Clone> Trainer for DataParallel<M> {
    fn model(&self) -> &dyn Module {
        DataParallel::<M>::model(self)
    }

    fn cluster(&self) -> &Cluster {
        DataParallel::cluster(self)
    }

    fn steps(&self) -> u64 {
        self.steps
    }

    fn is_elastic(&self) -> bool {
        self.elastic
    }

    fn require_finished(&self) -> Result<()> {
        DataParallel::require_finished(self)
    }

    fn has_changed(&self, param: &Param) -> bool {
        // An elastic trainer could not get a frozen weight back from anywhere else, once it has lost a piece of it.
        let may_be_lost = self.elastic && param.source().is_some();
        let is_updated = self.replicas.iter().any(|replica| replica.optimizer.has_updated(param));
        is_updated || may_be_lost || self.edited.contains(&param.id())
    }

    fn is_partitioned(&self) -> bool {
        self.partitioned.is_some() && self.mesh.places() > 1
    }

    fn require_undamaged(&self) -> Result<()> {
        DataParallel::require_undamaged(self)
    }

    fn export(&self, trainable_only: bool) -> Result<(TrainerState, Tensors, Vec<Piece>), Failure> {
        let replica = self.survivor();
        let cut_of = |param: &Param| self.partitioned.as_ref()?.cuts.get(&param.id());
        let (cut, whole): (Vec<_>, Vec<_>) =
            replica.model.parameters().into_iter().partition(|(_, param)| cut_of(param).is_some());
        let (mut optimizer, moments) = replica.optimizer.export(&whole);
        let (mut pieces, mut seen) = (Vec::new(), HashSet::new());
        for named in cut.iter().filter(|(_, param)| seen.insert(param.id())) {
            let cut = cut_of(named.1).expect("it is partitioned");
            for (replica, range) in self.replicas.iter().zip(self.mesh.ranges(&cut.lengths)) {
                let (progress, own) = replica.optimizer.export(std::slice::from_ref(named));
                optimizer = optimizer.merged(progress);
                pieces.extend(own.into_iter().map(|(name, values)| match cut.has_one_owner {
                    true => Piece { name, shape: values.spec().shape, start: 0, values },
                    false => Piece { name, shape: cut.shape, start: range.start, values },
                }));
            }
        }
        if self.is_partitioned() {
            self.cluster().compare("the checkpoint", format!("step {}", self.steps))?;
            let ranks = self.cluster().exchange("the optimizer's progress", optimizer)?;
            optimizer = ranks.into_iter().reduce(optimizer::Progress::merged).expect("there is a rank");
        }
        let Self { steps, skipped, seed, loss_scale, .. } = *self;
        let generators = self.replicas.iter().map(|replica| replica.client.generator().clone()).collect();
        Ok((TrainerState { steps, skipped, seed, generators, trainable_only, optimizer, loss_scale }, moments, pieces))
    }

    fn prepare(&mut self, state: TrainerState, weights: &Tensors, moments: &Tensors) -> Result<Commit<'_>> {
        // A damaged trainer has lazy stand-ins for the weights that it has lost.
        let params = self.whole_model().parameters();
        let given: HashSet<_> =
            params.iter().filter(|(name, _)| weights.contains_key(name)).map(|(_, param)| param.id()).collect();
        let is_lost = |param: &Param| self.needs_resume() && param.is_stored() && !given.contains(&param.id());
        if let Some((name, _)) = params.iter().find(|(_, param)| is_lost(param)) {
            return Err(error!(File, "it has left out {name}, which the trainer has lost; resume with a new trainer"));
        }
        let mut model = loaded(self.whole_model(), weights, state.trainable_only)?;
        let params = model.parameters();
        let optimizer = self.survivor().optimizer.import(&params, &state.optimizer, moments)?;
        // Frozen weights that are in this checkpoint must be in later ones too.
        let held = params.iter().filter(|(name, _)| state.trainable_only && weights.contains_key(name));
        let held: Vec<_> = held.map(|(_, param)| param.id()).collect();
        let split = self.split(&mut model, false).map_err(Failure::into_error)?;
        let replicas = self.replicas_of(&model, &split, Some(&optimizer))?;
        Ok(Box::new(move || {
            self.steps = state.steps;
            self.install(replicas, split);
            self.edited.extend(held);
            self.skipped = state.skipped;
            self.seed = state.seed;
            self.loss_scale = state.loss_scale;
            self.replicas
                .iter()
                .zip(state.generators)
                .for_each(|(replica, saved)| replica.client.generator().follow(saved));
        }))
    }
}

pub(super) trait Restorable: Module {
    fn prepare(&mut self, weights: &Tensors, trainable_only: bool) -> Result<Commit<'_>>;
}

impl<M: Module + Clone> Restorable for M {
    fn prepare(&mut self, weights: &Tensors, trainable_only: bool) -> Result<Commit<'_>> {
        let module = loaded(self, weights, trainable_only)?;
        Ok(Box::new(move || *self = module))
    }
}

/// A copy of a model, with a checkpoint's weights.
fn loaded<M: Module + Clone>(model: &M, weights: &Tensors, trainable_only: bool) -> Result<M> {
    let mut model = model.clone();
    let outcome =
        if trainable_only { model.load_trainable_state_dict(weights) } else { model.load_state_dict(weights) };
    outcome.map(|()| model).map_err(|cause| match cause.operation() {
        None => error!(File, "it is of another model: {cause}"),
        Some(_) => cause,
    })
}
