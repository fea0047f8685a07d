//! An optimizer's state as a checkpoint holds it.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::{Optimizer, composed};
use crate::error::{ensure, error};
use crate::nn::Param;
use crate::ops::Dims;
use crate::train::algorithms::{Method, Plan};
use crate::warning::warn_once;
use crate::{DType, Result, Tensor};

impl Optimizer {
    /// What it has learnt of these parameters, for a checkpoint.
    pub(in crate::train) fn export(&self, params: &[(String, &Param)]) -> (Progress, BTreeMap<String, Tensor>) {
        let mut progress = Progress {
            algorithm: self.method.name().into(),
            rates: [self.first_rate, self.method.rate()].map(|rate| rate.to_string()),
            updates: self.updates,
            steps: BTreeMap::new(),
            algorithms: BTreeMap::new(),
        };
        let mut tensors = BTreeMap::new();
        let mut seen = HashSet::new();
        for (name, param) in params.iter().filter(|(_, param)| seen.insert(param.id())) {
            let Some(state) = self.state.get(&param.id()).filter(|state| state.steps > 0) else { continue };
            progress.steps.insert(name.clone(), state.steps);
            if state.method != progress.algorithm {
                progress.algorithms.insert(name.clone(), state.method.clone());
            }
            tensors.extend(state.tensors.iter().enumerate().map(|(i, tensor)| (format!("{name}.{i}"), tensor.clone())));
        }
        (progress, tensors)
    }

    pub(in crate::train) fn has_updated(&self, param: &Param) -> bool {
        self.state.get(&param.id()).is_some_and(|state| state.steps > 0)
    }

    pub(in crate::train) fn require_finished(&self) -> Result<()> {
        ensure!(self.unfinished.is_none(), Invalid, "a deferred step is under way; call `finish_step` first");
        Ok(())
    }

    /// Checks that a checkpoint of these parameters would hold its state. Older state of others may be that of a layer which
    /// has been replaced, so it only warns of that.
    pub(in crate::train) fn require_among(&self, name: &str, params: &[(String, &Param)]) -> Result<()> {
        let ids: HashSet<_> = params.iter().map(|(_, param)| param.id()).collect();
        let is_whole = self.latest.iter().all(|id| ids.contains(id));
        ensure!(is_whole, Invalid, "the optimizer {name:?} trains parameters that no module of the bundle has");
        if self.state.iter().any(|(id, state)| state.steps > 0 && !ids.contains(id)) {
            warn_once(format!("state of {name}"), || {
                format!(
                    "the optimizer {name:?} has trained parameters that no module of the bundle has; their state is not saved"
                )
            });
        }
        Ok(())
    }

    /// These settings with the state that was exported. A learning rate that had been changed stays so, unless this
    /// optimizer was made with a new one.
    pub(in crate::train) fn import(
        &self,
        params: &[(String, &Param)],
        saved: &Progress,
        tensors: &BTreeMap<String, Tensor>,
    ) -> Result<Self> {
        let (own, theirs) = (self.method.name(), saved.algorithm.escape_debug());
        ensure!(saved.algorithm == own, File, "it is of another optimizer: {theirs}, not {own}");
        let mut imported = Self { updates: saved.updates, state: HashMap::new(), latest: Vec::new(), ..self.clone() };
        if let [Ok(first), Ok(last)] = saved.rates.each_ref().map(|rate| rate.parse::<f64>())
            && first == self.first_rate
        {
            imported.set_learning_rate(last);
        }
        for (name, param) in params {
            let Some(&steps) = saved.steps.get(name) else { continue };
            let theirs = saved.algorithms.get(name).unwrap_or(&saved.algorithm);
            let method = self.methods().find(|method| method.name() == theirs);
            let method = method.ok_or_else(|| error!(File, "it is of another optimizer: {name} was under {theirs}"))?;
            let moment = |(i, shape): (usize, Dims)| {
                let fitting = |moment: &&Tensor| *moment.shape() == *shape && moment.dtype() == DType::F32;
                let moment = tensors.get(&format!("{name}.{i}")).filter(fitting).cloned();
                moment.ok_or_else(|| error!(File, "it lacks the optimizer's state for {name}"))
            };
            let tensors = state_shapes(method, param)?.into_iter().enumerate().map(moment).collect::<Result<_>>()?;
            imported.state.insert(param.id(), super::State { steps, method: theirs.clone(), tensors });
        }
        Ok(imported)
    }
}

fn state_shapes(method: &Method, param: &Param) -> Result<Vec<Dims>> {
    Ok(match method.plan(0) {
        Plan::Kernel(rule) => vec![param.spec().shape; rule.tensors() - 1],
        Plan::Composed { algorithm, .. } => {
            // The parameter itself may be partitioned, or not yet read.
            let stand_in = Tensor::zeros(param.shape(), DType::F32, param.device());
            composed::initial_state(algorithm, &stand_in)?.iter().map(|state| state.spec().shape).collect()
        }
    })
}

/// An optimizer's state, apart from its tensors. It is part of the checkpoint format.
#[derive(Serialize, Deserialize)]
pub(in crate::train) struct Progress {
    algorithm: String,
    /// The learning rate that it was made with, and the one that it has now. As text, they keep every bit.
    rates: [String; 2],
    updates: u64,
    /// How many updates each parameter has had.
    steps: BTreeMap<String, u64>,
    /// The algorithm of each parameter whose group has another.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    algorithms: BTreeMap<String, String>,
}

impl Progress {
    /// Adds what another device knows, which has updated other parameters.
    pub(in crate::train) fn merged(mut self, other: Self) -> Self {
        self.steps.extend(other.steps);
        self.algorithms.extend(other.algorithms);
        self
    }
}
