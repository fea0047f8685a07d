//! What all the models can do.

use std::path::Path;

use super::errors::{invalid, require};
use super::family::Family;
use super::layers::Stack;
use super::{Config, LoraOptions, Pretrained, formats, lora};
use crate::nn::{Module, Param, init};
use crate::{DType, Device, Reduction, Result, Tensor};

/// A model of this module. It is a [`Module`], so it can be trained, moved, cast and quantized.
///
/// Its parameters have the names that they have in transformers, without the prefix of the base model:
/// `layers.0.mlp.up_proj.weight`, `lm_head.weight`.
pub trait Model: Architecture + Clone + Send + Sync + 'static {
    /// A model with random weights, in training mode.
    fn new(config: &Config, device: Device) -> Result<Self> {
        let mut model = Self::build(config, device)?;
        initialize(&mut model, &|_| true)?;
        Ok(model)
    }

    /// Loads a model in `f32` and in evaluation mode, by its name on the hub or its path. [`Pretrained`] has the options.
    fn from_pretrained(source: impl AsRef<Path>, device: Device) -> Result<Self> {
        Pretrained::find(source)?.load(device)
    }

    /// Its settings.
    fn config(&self) -> &Config {
        self.settings()
    }

    /// Whether each block keeps only its input, and runs again in the backward pass. See [`recompute`](crate::recompute).
    fn set_recompute(&mut self, recomputes: bool) {
        *self.recomputes() = recomputes;
    }

    /// Freezes the model, but for a classifier's head, and adds a trainable correction of low rank to its blocks.
    ///
    /// # Errors
    ///
    /// If it has an adapter already, or a target is not a linear layer of its blocks.
    fn add_lora(&mut self, options: &LoraOptions) -> Result<()> {
        lora::add(self, options)
    }

    /// Adds the adapter's corrections to the weights, which are then not quantized, and makes the model trainable again.
    fn merge_lora(&mut self) {
        lora::merge(self);
    }

    /// Writes the settings and the weights in a folder that transformers loads, with quantized weights as floats. For a
    /// model with an adapter, it writes only that, as PEFT does. [`Pretrained::save`] adds the tokenizer.
    fn save_pretrained(&self, folder: impl AsRef<Path>) -> Result<()> {
        formats::save(self, folder.as_ref())
    }
}

/// What lies on top of the base model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Head {
    None,
    Language,
    Classifier,
}

/// What the loaders need of a model. Users cannot name this trait, and its methods may change in any release.
#[doc(hidden)]
pub trait Architecture: Module {
    /// The layers, whose weights have yet to be drawn or loaded.
    fn build(config: &Config, device: Device) -> Result<Self>
    where
        Self: Sized;

    fn load_pretrained(pretrained: &Pretrained, device: Device) -> Result<Self>
    where
        Self: Clone,
    {
        pretrained.load_weights(pretrained.config(), device).map(|(model, _)| model)
    }

    fn head(&self) -> Head;

    fn settings(&self) -> &Config;

    fn settings_mut(&mut self) -> &mut Config;

    /// The transformer blocks, if it has any.
    fn stack(&mut self) -> Option<&mut Stack>;

    fn recomputes(&mut self) -> &mut bool;
}

/// Whether a parameter is a classifier's last layers'.
pub(super) fn is_classifier(name: &str) -> bool {
    ["classifier.", "pre_classifier.", "score."].iter().any(|start| name.starts_with(start))
}

/// Whether a parameter belongs to the layer that only BERT's classifier uses. Many files of base models lack it.
pub(super) fn is_pooler(name: &str) -> bool {
    name.starts_with("pooler.")
}

/// Draws the chosen parameters as transformers does. Norms keep the values that they start with.
pub(super) fn initialize(model: &mut dyn Architecture, chosen: &dyn Fn(&str) -> bool) -> Result<()> {
    let config = model.settings().clone();
    let deviation = config.get::<Option<f64>>("initializer_range")?.unwrap_or(0.02);
    let draw = |name: &str, param: &mut Param| match (config.family, param.rank()) {
        (Family::ResNet, 4) => init::kaiming_normal(param, init::Fan::Out, init::RELU_GAIN),
        (Family::ResNet, _) => Ok(()),
        (_, 1) if name.ends_with(".bias") => init::constant(param, 0.0),
        (_, 1) => Ok(()),
        (Family::Gpt2, _) if name.ends_with("c_proj.weight") => {
            init::normal(param, 0.0, deviation / (2.0 * config.layers("n_layer")? as f64).sqrt())
        }
        _ => init::normal(param, 0.0, deviation),
    };
    model.parameters_mut().into_iter().filter(|(name, _)| chosen(name)).try_for_each(|(name, param)| draw(&name, param))
}

/// The loss that transformers gives a classifier: by its `problem_type`, or else by its outputs and the labels' dtype.
pub(super) fn classifier_loss(config: &Config, logits: &Tensor, labels: &Tensor) -> Result<Tensor> {
    let logits = logits.cast(DType::F32);
    let inferred = match (logits.dims()?, labels.dtype().is_float()) {
        ([_, 1], _) => "regression",
        (_, false) => "single_label_classification",
        (_, true) => "multi_label_classification",
    };
    let targets = || {
        require!(labels.numel() == logits.numel(), "labels of {:?} do not fit {:?}", labels.shape(), logits.shape());
        Ok(labels.cast(DType::F32).reshape(logits.shape()))
    };
    match config.get::<Option<String>>("problem_type")?.as_deref().unwrap_or(inferred) {
        "single_label_classification" => Ok(logits.cross_entropy(labels)),
        "regression" => targets().map(|targets| logits.mse_loss(&targets, Reduction::Mean)),
        "multi_label_classification" => {
            targets().map(|targets| logits.binary_cross_entropy_with_logits(&targets, Reduction::Mean))
        }
        other => Err(invalid(format!("problem_type = {other:?} is not supported"))),
    }
}
