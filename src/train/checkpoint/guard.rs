//! What must not replace a checkpoint: another model, or weights that training has spoilt.

use std::collections::{BTreeMap, BTreeSet};

use super::parts::Part;
use crate::error::{ensure, error};
use crate::nn::ParamId;
use crate::{Device, Result, Tensor};

/// Tells one model from another. Training, freezing, moving and loading leave it as it is.
#[derive(Debug)]
pub(super) struct Identity {
    /// The parameters' shapes. Buffers may change theirs, so they have only names.
    parts: BTreeMap<String, Option<Vec<usize>>>,
    /// Those of each part's parameters.
    ids: Vec<BTreeSet<ParamId>>,
}

impl Identity {
    pub(super) fn of(parts: &[(&str, Part)]) -> Self {
        let mut identity = Self { parts: BTreeMap::new(), ids: Vec::new() };
        for (part, model) in parts.iter().map(|(name, part)| (*name, part.model())).collect::<BTreeMap<_, _>>() {
            identity.parts.insert(part.into(), None);
            let Some(model) = model else { continue };
            let params = model.parameters();
            let shapes = params.iter().map(|(name, param)| (qualified(part, name), Some(param.shape().to_vec())));
            identity.parts.extend(shapes.chain(model.buffers().iter().map(|(name, _)| (qualified(part, name), None))));
            identity.ids.push(params.iter().map(|(_, param)| param.id()).collect());
        }
        identity
    }

    pub(super) fn require_same(&self, other: &Self) -> Result<()> {
        let mut names = self.parts.keys().chain(other.parts.keys()).filter(|name| !name.is_empty());
        if let Some(name) = names.find(|&name| self.parts.get(name) != other.parts.get(name)) {
            return Err(error!(Invalid, "it is of another model, which differs in {name}; use another folder"));
        }
        ensure!(
            self.ids.iter().zip(&other.ids).all(|(own, other)| own == other || !own.is_disjoint(other)),
            Invalid,
            "it is of another model of the same shape; `resume` this trainer from it first, or use another folder"
        );
        Ok(())
    }
}

/// The name of a weight among those of all the parts.
pub(super) fn qualified(part: &str, name: &str) -> String {
    if part.is_empty() { name.into() } else { format!("{part}.{name}") }
}

/// The names of those weights that have a NaN or an infinity. Of a partitioned one, this process's pieces are checked.
pub(super) fn not_finite(weights: &BTreeMap<String, Tensor>) -> Result<BTreeSet<String>> {
    let mut by_device = BTreeMap::<Device, (Vec<&String>, Vec<Tensor>)>::new();
    for (name, weight) in weights.iter().filter(|(_, x)| x.dtype().is_float() && x.scheme().is_none()) {
        for (_, values) in weight.source().map_or_else(|| vec![(0, weight.clone())], |source| source.pieces()) {
            let (names, all) = by_device.entry(values.device()).or_default();
            names.push(name);
            all.push(values);
        }
    }
    let mut spoilt = BTreeSet::new();
    for (names, values) in by_device.values() {
        let squares = Tensor::sum_squares(values).to_vec::<f32>()?;
        // The second row of sums is scaled down so that it never overflows.
        let sums = names.iter().zip(&squares[names.len()..]);
        spoilt.extend(sums.filter(|(_, sum)| !sum.is_finite()).map(|(&name, _)| name.clone()));
    }
    Ok(spoilt)
}
