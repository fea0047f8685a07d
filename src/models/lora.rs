//! Adding low-rank adapters to a model's blocks, and merging them.

use super::errors::{invalid, require};
use super::layers::Stack;
use super::model::{Architecture, Head, is_classifier, is_pooler};
use crate::Result;
use crate::nn::Module;

const MAX_RANK: usize = 4096;

/// The settings of [`Model::add_lora`](super::Model::add_lora).
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct LoraOptions {
    pub(super) rank: usize,
    pub(super) alpha: f64,
    pub(super) targets: Vec<String>,
}

impl LoraOptions {
    /// Corrections of this rank, for every linear layer of the blocks.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: 2.0 * rank as f64, targets: Vec::new() }
    }

    /// The corrections are multiplied by `alpha / rank`. It is twice the rank, unless set.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Adapts only the layers whose names end in one of these, such as `q_proj` or `mlp.down_proj`.
    pub fn targets(self, targets: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { targets: targets.into_iter().map(Into::into).collect(), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { rank, alpha, .. } = *self;
        require!((1..=MAX_RANK).contains(&rank), "LoRA's rank must be from 1 to {MAX_RANK}, not {rank}");
        require!(alpha.is_finite() && alpha > 0.0, "LoRA's alpha must be above 0, not {alpha}");
        Ok(())
    }
}

fn is_named(layer: &str, target: &str) -> bool {
    layer.strip_suffix(target).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

fn stack_of(model: &mut dyn Architecture) -> Result<&mut Stack> {
    let model_type = model.settings().model_type();
    model.stack().ok_or_else(|| invalid(format!("LoRA adapts transformer blocks, and {model_type} has none")))
}

pub(super) fn add(model: &mut dyn Architecture, options: &LoraOptions) -> Result<()> {
    options.check()?;
    require!(model.settings().lora.is_none(), "the model has an adapter already; merge that first");
    let layers = stack_of(model)?.projection_names();
    for target in &options.targets {
        let exists = layers.iter().any(|layer| is_named(layer, target));
        require!(exists, "LoRA cannot adapt {target:?}; the blocks have {}", layers.join(", "));
    }
    let is_target = |layer: &str| options.targets.is_empty() || options.targets.iter().any(|end| is_named(layer, end));
    let targets = layers.into_iter().filter(|layer| is_target(layer));
    add_where(model, options.clone().targets(targets), &is_target)
}

/// Adapts the layers for whose whole names `chosen` is true. The options' targets only say so in the saved adapter.
pub(super) fn add_where(
    model: &mut dyn Architecture,
    options: LoraOptions,
    chosen: &dyn Fn(&str) -> bool,
) -> Result<()> {
    stack_of(model)?;
    let has_classifier = model.head() == Head::Classifier;
    for (name, param) in model.parameters_mut() {
        if !(has_classifier && (is_classifier(&name) || is_pooler(&name))) {
            param.freeze();
        }
    }
    for (name, projection) in stack_of(model)?.projections() {
        if chosen(&name) {
            projection.adapt(options.rank, options.alpha);
        }
    }
    model.settings_mut().lora = Some(options);
    Ok(())
}

pub(super) fn merge(model: &mut dyn Architecture) {
    merge_projections(model, false);
}

/// Each weight is merged only when it is used. So saving the model needs memory for one of them at a time.
pub(super) fn merge_lazily(model: &mut dyn Architecture) {
    merge_projections(model, true);
}

fn merge_projections(model: &mut dyn Architecture, is_lazy: bool) {
    if model.settings_mut().lora.take().is_some() {
        model.stack().into_iter().flat_map(Stack::projections).for_each(|(_, projection)| projection.merge(is_lazy));
        model.unfreeze();
    }
}
