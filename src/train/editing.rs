//! Giving every replica another model between steps: one that the user has changed, or rank 0's.

use std::collections::HashMap;

use super::cluster::Failure;
use super::params::Trainable;
use super::stepping::Deferred;
use super::{DataParallel, Optimizer};
use crate::Result;
use crate::error::Site;
use crate::library::safetensors::Snapshot;
use crate::nn::{Module, ParamId};
use crate::tensor::on_behalf_of;

impl<M: Module + Clone> DataParallel<M> {
    /// Changes the model on every replica: to unfreeze layers, clip weights, load the best ones, or replace a head.
    ///
    /// `edit` is called once, on a copy of the first replica's model, and the others then get what it leaves. Across
    /// machines, every rank calls this and gets rank 0's values. A parameter keeps its optimizer state, and a new one
    /// starts without. It first waits for a deferred step, which the next call of a deferred form still returns.
    ///
    /// In a [partitioned](Self::partitioned) model, the weights that `edit` sets are whole on the first device until it returns,
    /// unless they are [lazy](crate::Tensor::lazy).
    ///
    /// A model with other names or shapes is another model to [`Checkpoints`](super::Checkpoints), and needs a new folder.
    ///
    /// ```
    /// # use consort::{Device, nn::{Linear, Module}, train::{DataParallel, Sgd}};
    /// # let devices = [Device::Cpu(0), Device::Cpu(1)];
    /// let mut trainer = DataParallel::new(Linear::new(3, 1, devices[0]), Sgd::new(0.1), &devices)?;
    /// trainer.edit_model(|model| model.map_parameters(|_, weights| weights.clamp(-0.01, 0.01)))?;
    /// # Ok::<(), consort::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// That of the deferred step or of `edit`, or if a copy fails. No replica has then changed. An
    /// [elastic](Self::elastic) trainer leaves out the devices that were lost before the call, but not during it.
    #[track_caller]
    pub fn edit_model<T>(&mut self, edit: impl FnOnce(&mut M) -> Result<T>) -> Result<T> {
        let site = Site::here("edit_model");
        self.deferred = self.finish_deferred()?.map(Deferred::Finished);
        if self.elastic {
            self.drop_lost(false);
        }
        let cluster = self.cluster().clone();
        let attempt = || {
            self.require_undamaged()?;
            self.catch_up()?;
            let offer = self.offer();
            let mut model = self.model().clone();
            let result = edit(&mut model)?;
            Trainable::all(&model)?;
            let changed = changed_params(self.model(), &model);
            on_behalf_of(site, || self.adopt(model))?;
            offer.into_iter().for_each(|offer| offer.end());
            self.edited.extend(changed);
            Ok(result)
        };
        cluster.settle(attempt())
    }

    /// Gives every replica of every rank this model, with rank 0's values; or changes none of them.
    pub(super) fn adopt(&mut self, model: M) -> Result<(), Failure> {
        self.adopt_with(model, None)
    }

    /// The same, and perhaps an optimizer in place of the replicas' own.
    pub(super) fn adopt_with(&mut self, mut model: M, optimizer: Option<&Optimizer>) -> Result<(), Failure> {
        let cluster = self.cluster().clone();
        if cluster.size() > 1 {
            cluster.compare("the model or its settings", self.describe(&model))?;
        }
        let split = self.split(&mut model, true)?;
        if cluster.size() > 1 {
            let mut state = Snapshot::of(&model.state_dict(), Site::here("across"))?.wait()?;
            for (_, data) in state.tensors.values_mut().filter(|(spec, _)| spec.bytes() > 0) {
                *data = cluster.broadcast(Some(data.clone()))?;
            }
            model.load_state_dict(&state.into_tensors(self.replicas[0].device())?)?;
        }
        let replicas = self.replicas_of(&model, &split, optimizer)?;
        cluster.exchange("the end of a change to the model", ())?;
        self.install(replicas, split);
        Ok(())
    }
}

/// The parameters of `new` that `old` lacks, or has with other values.
fn changed_params(old: &impl Module, new: &impl Module) -> Vec<ParamId> {
    let before: HashMap<ParamId, _> = old.parameters().into_iter().map(|(_, param)| (param.id(), param)).collect();
    let params = new.parameters().into_iter().map(|(_, param)| param);
    params.filter(|param| !before.get(&param.id()).is_some_and(|old| old.is(param))).map(|param| param.id()).collect()
}
