//! What must not replace a checkpoint: another model, or weights that training has spoilt.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::{ensure, error};
use crate::nn::{Module, ParamId};
use crate::{Result, Tensor};

/// Tells one model from another. Training, freezing, moving and loading leave it as it is.
#[derive(Debug)]
pub(super) struct Identity {
    /// The parameters' shapes. Buffers may change theirs, so they have only names.
    parts: BTreeMap<String, Option<Vec<usize>>>,
    ids: BTreeSet<ParamId>,
}

impl Identity {
    pub(super) fn of(model: &impl Module) -> Self {
        let params = model.parameters();
        let shapes = params.iter().map(|(name, param)| (name.clone(), Some(param.shape().to_vec())));
        let parts = shapes.chain(model.buffers().into_iter().map(|(name, _)| (name, None))).collect();
        Self { parts, ids: params.iter().map(|(_, param)| param.id()).collect() }
    }

    pub(super) fn require_same(&self, other: &Self) -> Result<()> {
        let mut names = self.parts.keys().chain(other.parts.keys());
        if let Some(name) = names.find(|&name| self.parts.get(name) != other.parts.get(name)) {
            return Err(error!(Invalid, "it is of another model, which differs in {name}; use another folder"));
        }
        ensure!(
            self.ids == other.ids || !self.ids.is_disjoint(&other.ids),
            Invalid,
            "it is of another model of the same shape; `resume` this trainer from it first, or use another folder"
        );
        Ok(())
    }
}

/// The names of those weights that have a NaN or an infinity.
pub(super) fn not_finite(weights: &BTreeMap<String, Tensor>) -> Result<BTreeSet<String>> {
    let is_checked = |x: &Tensor| x.dtype().is_float() && x.scheme().is_none();
    let (names, values): (Vec<&String>, Vec<&Tensor>) = weights.iter().filter(|(_, x)| is_checked(x)).unzip();
    let Some(device) = values.first().map(|first| first.device()) else { return Ok(BTreeSet::new()) };
    let values: Vec<Tensor> = values.iter().map(|x| x.to(device)).collect();
    let squares = Tensor::sum_squares(&values).to_vec::<f32>()?;
    // The second row of sums is scaled down so that it never overflows.
    let sums = names.iter().zip(&squares[names.len()..]);
    Ok(sums.filter(|(_, sum)| !sum.is_finite()).map(|(&name, _)| name.clone()).collect())
}
