//! A copy on the host of a model's LoRA adapter. It outlives any device, so a rebuilt replica can have it again.

use std::collections::BTreeMap;

use crate::models::errors::{invalid, require};
use crate::models::{LanguageModel, LoraOptions, Model, lora};
use crate::nn::Module;
use crate::{DType, Result, Tensor, get_client};

#[derive(Debug)]
pub(super) struct Adapter {
    /// Tells it from the generator's other adapters, and is not 0.
    pub version: u32,
    options: LoraOptions,
    /// The shape and the values of each of its parameters.
    weights: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
}

impl Adapter {
    pub(super) fn of(model: &LanguageModel, version: u32) -> Result<Self> {
        let options = model.config().lora.clone().ok_or_else(|| invalid("the model has no adapter; see `add_lora`"))?;
        let mut weights = BTreeMap::new();
        for (name, param) in model.parameters().into_iter().filter(|(name, _)| name.contains(".lora_")) {
            let values = param.detach().cast(DType::F32).to_vec::<f32>()?;
            require!(values.iter().all(|value| value.is_finite()), "the adapter's {name} is not finite");
            weights.insert(name, (param.shape().to_vec(), values));
        }
        Ok(Self { version, options, weights })
    }

    /// The model with this adapter. It shares the weights of `base`.
    pub(super) fn on(&self, base: &LanguageModel) -> Result<LanguageModel> {
        require!(base.config().lora.is_none(), "the model that is served has an adapter already; merge that first");
        let mut model = base.clone();
        let is_adapted = |layer: &str| self.weights.contains_key(&format!("{layer}.lora_A.weight"));
        lora::add_where(&mut model, self.options.clone(), &is_adapted)?;
        let mut params: BTreeMap<_, _> = model.parameters_mut().into_iter().collect();
        for (name, (shape, values)) in &self.weights {
            let param = params.get_mut(name).filter(|param| param.shape() == shape);
            let param =
                param.ok_or_else(|| invalid(format!("the adapter's {name} does not fit the model that is served")))?;
            param.set(&Tensor::from_slice(values, &shape[..], base.device()))?;
        }
        get_client(base.device())?.sync()?;
        Ok(model.for_inference())
    }
}
