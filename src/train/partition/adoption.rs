//! Cutting a model, and its optimizer's state, into the replicas' pieces.

use std::collections::{HashMap, HashSet};

use super::cut::{self, Cuts};
use super::replace;
use crate::error::Site;
use crate::nn::{Module, ParamId};
use crate::train::cluster::Failure;
use crate::train::replica::Replica;
use crate::train::{DataParallel, Optimizer};
use crate::{Result, Tensor};

/// A model that has been cut, and that no replica has been given yet.
pub(in crate::train) struct Split {
    pub cuts: Cuts,
    /// One on each device.
    pieces: HashMap<ParamId, Vec<Tensor>>,
}

impl<M: Module + Clone> DataParallel<M> {
    /// Takes the partitioned parameters out of a model, and puts tensors of no elements in their place. With
    /// `follows_first_rank`, the pieces get rank 0's values.
    ///
    /// A parameter that is still this trainer's own keeps its pieces. Any other is made and cut before the next.
    pub(in crate::train) fn split(&self, model: &mut M, follows_first_rank: bool) -> Result<Split, Failure> {
        let Some(partitioned) = &self.partitioned else {
            return Ok(Split { cuts: Cuts::new(), pieces: HashMap::new() });
        };
        let optimizer = &self.replicas[0].optimizer;
        let has_state = |param: &_| optimizer.has_updated(param);
        let cuts =
            cut::plan(model, optimizer, partitioned.partition, self.mesh.places(), &partitioned.cuts, &has_state);
        let values = |model: &M| -> HashMap<ParamId, Tensor> {
            model.parameters().into_iter().map(|(_, param)| (param.id(), param.detach())).collect()
        };
        let present = partitioned.views.first().map(values).unwrap_or_default();
        let present_pieces: Vec<_> = self.replicas.iter().map(|replica| values(&replica.model)).collect();

        let mut seen = HashSet::new();
        let mut params = model.parameters();
        params.retain(|(_, param)| cuts.contains_key(&param.id()) && seen.insert(param.id()));
        let is_new = |id: ParamId, value: &Tensor| {
            !partitioned.cuts.contains_key(&id) || !present.get(&id).is_some_and(|present| present.is(value))
        };
        // Stored weights are taken to be the same everywhere, and each rank reads its own.
        let own: Vec<_> = params.iter().map(|(_, param)| (is_new(param.id(), param), param.is_stored())).collect();
        let ranks = if follows_first_rank { self.cluster().exchange("the new weights", own)? } else { vec![own] };

        let mut pieces = HashMap::new();
        for (number, (_, param)) in params.iter().enumerate() {
            let (id, cut) = (param.id(), &cuts[&param.id()]);
            let own = if !ranks.iter().any(|rank| rank[number].0) {
                present_pieces.iter().map(|pieces| pieces[&id].clone()).collect()
            } else if ranks.len() == 1 || ranks.iter().all(|rank| rank[number].1) {
                cut.pieces_of(param, &self.mesh)
            } else {
                cut.pieces_of(&self.first_ranks(param)?, &self.mesh)
            };
            own.iter().try_for_each(Tensor::wait)?;
            self.cluster().note_progress();
            pieces.insert(id, own);
        }
        replace(model.parameters_mut(), |param| match cuts.contains_key(&param.id()) {
            true => Some(Tensor::zeros([0], param.dtype(), self.devices()[0])),
            false => param.is_stored().then(|| param.forced_once()),
        });
        Ok(Split { cuts, pieces })
    }

    fn first_ranks(&self, tensor: &Tensor) -> Result<Tensor, Failure> {
        let read = || tensor.forced_once().request(Site::here("across")).wait();
        let values = self.cluster().broadcast((self.cluster().rank() == 0).then(read).transpose()?)?;
        Ok(Tensor::from_host(values, tensor.spec(), self.devices()[0]))
    }

    /// The replicas of a model that has been [split](Self::split). They get an `optimizer` whose state is whole, or else keep
    /// their own.
    pub(in crate::train) fn replicas_of(
        &self,
        model: &M,
        split: &Split,
        optimizer: Option<&Optimizer>,
    ) -> Result<Vec<Replica<M>>> {
        let params = model.parameters();
        // Initial weights are made once, and not for each replica.
        params.iter().for_each(|(_, param)| drop(param.forced()));
        // A piece of state is of no use to a parameter that is no longer partitioned, such as one that has been quantized.
        let had_cut =
            |id: &ParamId| optimizer.is_none() && self.partitioned.iter().any(|own| own.cuts.contains_key(id));
        let ids = params.iter().map(|(_, param)| param.id());
        let ids: HashSet<ParamId> = ids.filter(|id| split.cuts.contains_key(id) || !had_cut(id)).collect();
        let optimizers = match optimizer {
            Some(optimizer) => optimizer.shared_out(&split.cuts, &self.mesh)?,
            None => self.replicas.iter().map(|replica| replica.optimizer.clone()).collect(),
        };
        let renewed = |(number, (replica, mut optimizer)): (usize, (&Replica<M>, Optimizer))| {
            optimizer.keep_only(&ids);
            optimizer.pieces = split.cuts.keys().copied().collect();
            let mut renewed = replica.renewed(model, &optimizer)?;
            replace(renewed.model.parameters_mut(), |param| Some(split.pieces.get(&param.id())?[number].clone()));
            Ok(renewed)
        };
        self.replicas.iter().zip(optimizers).enumerate().map(renewed).collect()
    }

    pub(in crate::train) fn install(&mut self, replicas: Vec<Replica<M>>, split: Split) {
        self.replicas = replicas;
        if let Some(partitioned) = &mut self.partitioned {
            (partitioned.cuts, partitioned.damage) = (split.cuts, None);
        }
        self.renew_views();
    }
}
