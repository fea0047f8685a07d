//! Which of a model's parameters are trained, and how.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use super::IntoAlgorithm;
use super::algorithms::Method;
use crate::Result;
use crate::error::ensure;
use crate::nn::{Module, ParamId};
use crate::ops::Dims;
use crate::tensor::LeafIds;

/// Parameters, chosen by name, that an [`Optimizer`](super::Optimizer) treats differently from the rest.
///
/// ```
/// use consort::train::{AdamW, Optimizer, ParamGroup};
///
/// let optimizer = Optimizer::new(AdamW::new(3e-4))
///     .group(ParamGroup::new(|name| name.ends_with("bias")).weight_decay(0.0))
///     .group(ParamGroup::new(|name| name.starts_with("backbone.")).learning_rate_factor(0.1));
/// ```
#[derive(Clone)]
#[must_use]
pub struct ParamGroup {
    pub(super) members: Arc<dyn Fn(&str) -> bool + Send + Sync>,
    pub(super) learning_rate_factor: Option<f64>,
    pub(super) weight_decay: Option<f64>,
    pub(super) method: Option<Method>,
}

impl ParamGroup {
    /// The parameters for whose name `members` is true. One that is tied goes by its first name.
    pub fn new(members: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self { members: Arc::new(members), learning_rate_factor: None, weight_decay: None, method: None }
    }

    /// What their learning rate is multiplied by.
    pub fn learning_rate_factor(self, factor: f64) -> Self {
        Self { learning_rate_factor: Some(factor), ..self }
    }

    /// An algorithm for them in place of the optimizer's, with its own learning rate and weight decay. The schedule and
    /// the clipping still cover them, and the step is still one.
    pub fn algorithm(self, algorithm: impl IntoAlgorithm) -> Self {
        Self { method: Some(algorithm.into_method()), ..self }
    }

    /// Their weight decay.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay: Some(weight_decay), ..self }
    }
}

impl fmt::Debug for ParamGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { learning_rate_factor, weight_decay, method, .. } = self;
        f.debug_struct("ParamGroup")
            .field("learning_rate_factor", learning_rate_factor)
            .field("weight_decay", weight_decay)
            .field("algorithm", method)
            .finish_non_exhaustive()
    }
}

/// A parameter that is not frozen. This holds no handle to its values, which can therefore be updated in place.
pub(super) struct Trainable {
    pub id: ParamId,
    /// The first, if it is tied.
    pub name: String,
    pub shape: Dims,
    /// Its nodes in the graph of gradients.
    pub leaves: LeafIds,
}

impl Trainable {
    /// In the model's own order.
    pub(super) fn all(model: &impl Module) -> Result<Vec<Self>> {
        let (params, mut firsts, mut all) = (model.parameters(), HashMap::new(), Vec::<Self>::new());
        for (name, param) in &params {
            let (first_name, first, place) = *firsts.entry(param.id()).or_insert((name, param, all.len()));
            ensure!(
                first.is(param) && first.is_frozen() == param.is_frozen(),
                Invalid,
                "{first_name} and {name} are tied, but one was set or frozen apart from the other; change one and clone it to \
                 the other, or use `untied`"
            );
            if param.is_frozen() {
                continue;
            }
            if place == all.len() {
                all.push(Self {
                    id: param.id(),
                    name: name.clone(),
                    shape: param.spec().shape,
                    leaves: LeafIds::new(),
                });
            }
            let leaves = &mut all[place].leaves;
            leaves.extend(param.leaf_ids());
            leaves.sort_unstable();
            leaves.dedup();
        }
        Ok(all)
    }
}
