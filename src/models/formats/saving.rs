//! Writing a model as transformers does.

use std::collections::BTreeMap;
use std::path::Path;

use super::{ADAPTER_CONFIG, CONFIG, WEIGHTS, names, peft};
use crate::library::safetensors;
use crate::models::Config;
use crate::models::errors::{in_file, require};
use crate::models::family::Family;
use crate::models::files::write_json;
use crate::models::layers::Rope;
use crate::models::model::{Architecture, Head};
use crate::{DType, Result};

/// Finds out whether transformers has words for a model's settings.
pub(in crate::models) fn check_savable(config: &Config) -> Result<()> {
    require!(
        config.json[Rope::DIVISORS].is_null(),
        "the model cannot be saved whole: transformers has no setting for the rope_freqs of its GGUF file"
    );
    Ok(())
}

pub(in crate::models) fn save(model: &dyn Architecture, folder: &Path) -> Result<()> {
    let config = model.settings();
    let (other, kind) = if config.lora.is_some() { (CONFIG, "a whole model") } else { (ADAPTER_CONFIG, "an adapter") };
    if folder.join(other).exists() {
        return Err(in_file(
            folder,
            format!("it holds {kind}, which loaders would mix up with this; use another folder"),
        ));
    }
    std::fs::create_dir_all(folder).map_err(|cause| in_file(folder, cause))?;
    if let Some(lora) = &config.lora {
        return peft::save(model, lora, folder);
    }
    check_savable(config)?;

    let state = model.state_dict();
    let floats = || state.values().filter(|x| x.dtype().is_float() && x.scheme().is_none());
    let dtype = floats().next().map_or(DType::F32, |x| x.dtype());
    let mut weights = BTreeMap::new();
    for (name, x) in &state {
        let x = if x.scheme().is_some() { x.dequantize().cast(dtype) } else { x.clone() };
        let x = if names::is_transposed(config.family, name) { x.transpose(0, 1) } else { x };
        weights.insert(names::to_file(config.family, model.head(), name), x);
    }
    safetensors::save(folder.join(WEIGHTS), &weights)?;

    let config = config.without(&["torch_dtype", "_name_or_path", "auto_map", "transformers_version"]);
    let mut json = serde_json::Value::clone(&config.json);
    json["architectures"] = [class(config.family, model.head())].into();
    json["dtype"] = match dtype {
        DType::BF16 => "bfloat16",
        DType::F16 => "float16",
        _ => "float32",
    }
    .into();
    write_json(&folder.join(CONFIG), &json)
}

/// The name of transformers' class.
pub(super) fn class(family: Family, head: Head) -> String {
    let task = match head {
        Head::None => "Model",
        Head::Language if family == Family::Gpt2 => "LMHeadModel",
        Head::Language => "ForCausalLM",
        Head::Classifier if family.is_vision() => "ForImageClassification",
        Head::Classifier => "ForSequenceClassification",
    };
    [family.class(), task].concat()
}
