//! LoRA adapters, in the files that PEFT writes and reads.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, names, saving};
use crate::library::{FileLibrary, ModelFiles, safetensors};
use crate::models::config::{refuse_unless, require_booleans, setting};
use crate::models::errors::{at, in_file, invalid, require};
use crate::models::family::Family;
use crate::models::files::{optional_json, read_json, write_json};
use crate::models::model::{Architecture, Head, is_classifier, is_pooler};
use crate::models::{Config, LoraOptions, lora};
use crate::nn::LoadOptions;
use crate::{Device, Result};

const PREFIX: &str = "base_model.model.";
/// PEFT does not keep the names of a new head's outputs, so they have a file of their own.
const LABELS: &str = "labels.json";

/// An adapter's files, and its settings.
#[derive(Clone, Debug)]
pub(in crate::models) struct Adapter {
    pub files: ModelFiles,
    pub base: PathBuf,
    pub has_classifier: bool,
    /// Whether its folder has a tokenizer or preprocessing of its own.
    pub has_companions: bool,
    options: LoraOptions,
    weights: PathBuf,
}

fn options(json: &Value) -> Result<LoraOptions> {
    refuse_unless(json, "peft_type", &[json!("LORA")])?;
    refuse_unless(json, "bias", &[json!("none")])?;
    // Other initializations change the base model's weights.
    refuse_unless(
        json,
        "init_lora_weights",
        &[json!(true), json!(false), json!("gaussian"), json!("eva"), json!("orthogonal")],
    )?;
    let variants = ["use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "arrow_config"];
    let patterns =
        ["rank_pattern", "alpha_pattern", "layer_replication", "target_parameters", "trainable_token_indices"];
    for key in variants.into_iter().chain(patterns) {
        refuse_unless(json, key, &[json!(false), json!({}), json!([])])?;
    }
    for key in ["kasa_config", "velora_config", "monteclora_config", "megatron_config"] {
        refuse_unless(json, key, &[])?;
    }
    for module in setting::<Option<Vec<String>>>(json, "modules_to_save")?.into_iter().flatten() {
        let name = format!("{}.", module.trim_start_matches("bert."));
        require!(
            is_classifier(&name) || is_pooler(&name),
            "{module:?} in modules_to_save is not supported; merge the adapter with PEFT"
        );
    }
    require_booleans(json, &["use_rslora"])?;
    let rank = setting::<Option<usize>>(json, "r")?.unwrap_or(8);
    let alpha = setting::<Option<f64>>(json, "lora_alpha")?.unwrap_or(8.0);
    let options =
        LoraOptions::new(rank).alpha(if json["use_rslora"] == true { alpha * (rank as f64).sqrt() } else { alpha });
    options.check().map(|()| options)
}

impl Adapter {
    pub(in crate::models) fn find(files: &ModelFiles) -> Result<Option<Self>> {
        let Some(path) = files.optional_file(ADAPTER_CONFIG)? else { return Ok(None) };
        let json = read_json(&path)?;
        let options = options(&json).map_err(|cause| at(path.display(), &cause))?;
        let base = json["base_model_name_or_path"].as_str().filter(|base| !base.is_empty());
        let base = base.ok_or_else(|| in_file(&path, "it has no base_model_name_or_path"))?;
        let revision = json["revision"].as_str().filter(|_| !Path::new(base).exists());
        let base = revision.map_or_else(|| base.into(), |revision| format!("{base}@{revision}").into());
        let weights = match files.optional_file(ADAPTER_WEIGHTS)? {
            Some(weights) => weights,
            None => files.file("adapter_model.bin")?,
        };
        let has_classifier = outputs(&FileLibrary::open(&weights, Device::default())?).is_some();
        let has = |name| files.optional_file(name).map(|found| found.is_some());
        let has_companions = has("tokenizer.json")? || has("preprocessor_config.json")?;
        Ok(Some(Self { files: files.clone(), base, has_classifier, has_companions, options, weights }))
    }

    /// The settings of the base model with the adapter's head, if it has one.
    pub(in crate::models) fn classifier_config(&self, base: &Config) -> Result<Option<Config>> {
        let Some(count) = outputs(&FileLibrary::open(&self.weights, Device::default())?) else { return Ok(None) };
        let saved = optional_json(&self.files, LABELS)?;
        let labels = setting::<Option<Vec<String>>>(&saved, "labels")?;
        match labels {
            Some(labels) => base.with_labels(&labels)?.with("problem_type", saved["problem_type"].clone()),
            None if base.labels()?.len() == count => Ok(base.clone()),
            None => base.without(&["id2label", "label2id"]).with("num_labels", count),
        }
        .map(Some)
    }

    pub(in crate::models) fn load(&self, model: &mut dyn Architecture, device: Device) -> Result<()> {
        self.add_to(model, &FileLibrary::open(&self.weights, device)?)
            .map_err(|cause| at(self.weights.display(), &cause))
    }

    fn add_to(&self, model: &mut dyn Architecture, weights: &FileLibrary) -> Result<()> {
        let family = model.settings().family;
        let takes_head = self.has_classifier && model.head() == Head::Classifier;
        let own_name = |stored: &str| names::from_file(family, stored.strip_prefix(PREFIX).unwrap_or(stored));
        let adapted = weights
            .tensors()
            .filter_map(|tensor| own_name(&tensor.name).strip_suffix(".lora_A.weight").map(String::from));
        let adapted: BTreeSet<String> = adapted.collect();
        let head = model.head();
        let targets = adapted.iter().map(|name| names::in_transformers(family, head, name));
        let is_outside_blocks = |name: &String| name.contains(".lora_embedding_") || name.contains("lm_head.lora_");
        if let Some(name) = weights.tensors().map(|tensor| tensor.name).find(is_outside_blocks) {
            return Err(invalid(format!(
                "{name:?} adapts a layer outside the blocks, which is not supported; merge it with PEFT"
            )));
        }
        lora::add_where(model, self.options.clone().targets(targets), &|name| adapted.contains(name))?;

        let rename = |stored: String| {
            Some(own_name(&stored)).filter(|name| takes_head || !(is_classifier(name) || is_pooler(name)))
        };
        let mut report = model.load_from(weights, LoadOptions::default().rename_with(rename).partial())?;
        report.missing.retain(|name| name.contains(".lora_") || takes_head && is_classifier(name));
        require!(report.is_exact(), "the adapter does not fit its base model: {report}");
        Ok(())
    }
}

/// How many outputs the classifier in an adapter's file has, if there is one.
fn outputs(weights: &FileLibrary) -> Option<usize> {
    let lasts = ["classifier.weight", "classifier.out_proj.weight", "score.weight"];
    lasts.iter().find_map(|name| weights.info(&[PREFIX, name].concat())?.shape.first().copied())
}

pub(super) fn save(model: &dyn Architecture, options: &LoraOptions, folder: &Path) -> Result<()> {
    let config = model.settings();
    let head = model.head();
    let mut weights = BTreeMap::new();
    let mut whole_modules = BTreeSet::new();
    for (name, x) in model.state_dict() {
        let is_in_head = head == Head::Classifier && (is_classifier(&name) || is_pooler(&name));
        if is_in_head {
            whole_modules.extend(name.split('.').next().map(String::from));
        }
        if is_in_head || name.contains(".lora_") {
            weights.insert([PREFIX, &names::in_transformers(config.family, head, &name)].concat(), x.dequantize());
        }
    }
    safetensors::save(folder.join(ADAPTER_WEIGHTS), &weights)?;
    if head == Head::Classifier {
        write_json(
            &folder.join(LABELS),
            &json!({"labels": config.labels()?, "problem_type": config.json["problem_type"]}),
        )?;
    }
    let task = match head {
        Head::None => Some("FEATURE_EXTRACTION"),
        Head::Language => Some("CAUSAL_LM"),
        Head::Classifier => (!config.family.is_vision()).then_some("SEQ_CLS"),
    };
    // PEFT finds the class of a model that has no task by this.
    let class = json!({"base_model_class": saving::class(config.family, head), "parent_library": "transformers"});
    let origin = config.origin.as_deref();
    let on_hub = origin.filter(|origin| !Path::new(origin).exists() && !origin.ends_with(".gguf"));
    let (base, revision) = on_hub.and_then(|name| name.split_once('@')).unzip();
    let is_whole = options.alpha.fract() == 0.0;
    let settings = json!({
        "peft_type": "LORA",
        "task_type": task,
        "auto_mapping": task.is_none().then_some(class),
        "base_model_name_or_path": base.or(origin),
        "revision": revision,
        "r": options.rank,
        "lora_alpha": if is_whole { json!(options.alpha as u64) } else { json!(options.alpha) },
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": config.family == Family::Gpt2,
        "target_modules": options.targets,
        "modules_to_save": (!whole_modules.is_empty()).then_some(whole_modules),
        "inference_mode": true,
    });
    write_json(&folder.join(ADAPTER_CONFIG), &settings)
}
