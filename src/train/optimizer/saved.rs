//! An optimizer's state as a checkpoint holds it.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::{Optimizer, State};
use crate::error::{ensure, error};
use crate::nn::Param;
use crate::{DType, Result, Tensor};

impl Optimizer {
    /// What it has learnt of these parameters, for a checkpoint.
    pub(in crate::train) fn export(&self, params: &[(String, &Param)]) -> (Progress, BTreeMap<String, Tensor>) {
        let (mut steps, mut tensors, mut seen) = (BTreeMap::new(), BTreeMap::new(), HashSet::new());
        for (name, param) in params.iter().filter(|(_, param)| seen.insert(param.id())) {
            if let Some(state) = self.state.get(&param.id()).filter(|state| state.steps > 0) {
                steps.insert(name.clone(), state.steps);
                tensors.extend(
                    state.tensors.iter().enumerate().map(|(i, tensor)| (format!("{name}.{i}"), tensor.clone())),
                );
            }
        }
        let rates = [self.first_rate, self.algorithm.rate()].map(|rate| rate.to_string());
        (Progress { algorithm: self.algorithm.name().into(), rates, updates: self.updates, steps }, tensors)
    }

    pub(in crate::train) fn has_updated(&self, param: &Param) -> bool {
        self.state.get(&param.id()).is_some_and(|state| state.steps > 0)
    }

    /// These settings with the state that was exported. A learning rate that had been changed stays so, unless this
    /// optimizer was made with a new one.
    pub(in crate::train) fn import(
        &self,
        params: &[(String, &Param)],
        saved: Progress,
        tensors: &BTreeMap<String, Tensor>,
    ) -> Result<Self> {
        let (own, theirs) = (self.algorithm.name(), saved.algorithm.escape_debug());
        ensure!(saved.algorithm == own, File, "it is of another optimizer: {theirs}, not {own}");
        let mut imported = Self { updates: saved.updates, state: HashMap::new(), ..self.clone() };
        if let [Ok(first), Ok(last)] = saved.rates.map(|rate| rate.parse::<f64>())
            && first == self.first_rate
        {
            imported.set_learning_rate(last);
        }
        for (name, param) in params {
            let Some(&steps) = saved.steps.get(name) else { continue };
            let moment = |i| {
                let fitting = |moment: &&Tensor| moment.shape() == param.shape() && moment.dtype() == DType::F32;
                let moment = tensors.get(&format!("{name}.{i}")).filter(fitting).cloned();
                moment.ok_or_else(|| error!(File, "it lacks the optimizer's state for {name}"))
            };
            let tensors = (0..self.algorithm.rule(0).tensors() - 1).map(moment).collect::<Result<_>>()?;
            imported.state.insert(param.id(), State { steps, tensors });
        }
        Ok(imported)
    }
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
}
