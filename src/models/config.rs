//! A model's settings, under the keys of transformers' `config.json`.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::LoraOptions;
use super::errors::{invalid, require};
use super::family::Family;
use super::{text, vision};
use crate::Result;

/// The limit for a width, a vocabulary, a number of positions or a number of labels.
pub(super) const MAX_SIZE: usize = 1 << 24;
pub(super) const MAX_LAYERS: usize = 1024;

/// The settings of a model. Those that are left out have transformers' defaults.
///
/// ```
/// use consort::models::{Config, LanguageModel, Model};
///
/// let config: Config = r#"{"model_type": "gpt2", "vocab_size": 100, "n_embd": 16, "n_head": 2, "n_layer": 1}"#.parse()?;
/// let model = LanguageModel::new(&config, consort::Device::default())?;
/// assert_eq!(model.config().get::<usize>("n_positions")?, 1024);
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Config {
    pub(super) family: Family,
    pub(super) json: Arc<Value>,
    /// The hub name or the path that the weights came from. An adapter names it as its base.
    pub(super) origin: Option<String>,
    /// The adapter that the model has.
    pub(super) lora: Option<LoraOptions>,
    pub(super) has_dropout: bool,
}

impl Config {
    /// The settings that a `config.json` would hold, from `serde_json::json!` or any other value that serializes to them.
    ///
    /// # Errors
    ///
    /// Names an architecture or a setting that is not supported, or a value that is not possible.
    pub fn new(settings: impl Serialize) -> Result<Self> {
        Self::from_json(serde_json::to_value(settings).map_err(invalid)?)
    }

    fn from_json(json: Value) -> Result<Self> {
        let Value::Object(mut keys) = json else { return Err(invalid("the settings must be a JSON object")) };
        let model_type = keys.get("model_type").and_then(Value::as_str);
        let family = Family::named(model_type.ok_or_else(|| invalid("it names no model_type"))?)?;
        for (alias, own) in family.aliases() {
            if let Some(value) = keys.remove(*alias) {
                keys.insert((*own).into(), value);
            }
        }
        for (key, value) in family.defaults().iter().filter_map(Value::as_object).flatten() {
            keys.entry(key).or_insert_with(|| value.clone());
        }
        let config = Self { family, json: Arc::new(keys.into()), origin: None, lora: None, has_dropout: true };
        config.check()?;
        Ok(config)
    }

    fn check(&self) -> Result<()> {
        self.refuse_unless("quantization_config", &[])?;
        self.refuse_unless("add_cross_attention", &[json!(false)])?;
        self.refuse_unless("pruned_heads", &[json!({})])?;
        self.refuse_unless("per_layer_config", &[json!({})])?;
        self.refuse_unless("is_causal", &[json!(self.family.is_decoder())])?;
        self.labels()?;
        if self.family.is_vision() { vision::check(self) } else { text::Settings::read(self).map(drop) }
    }

    /// The architecture, such as `llama`.
    pub fn model_type(&self) -> &'static str {
        self.family.model_type()
    }

    /// Whether each token sees only those before it, so that the model can continue a text.
    pub fn is_decoder(&self) -> bool {
        self.family.is_decoder()
    }

    /// A setting. One that is absent reads as null, so ask for it as an `Option`.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        setting(&self.json, key)
    }

    /// The same settings, but for one.
    pub fn with(&self, key: &str, value: impl Serialize) -> Result<Self> {
        let mut json = Value::clone(&self.json);
        json[key] = serde_json::to_value(value).map_err(invalid)?;
        let Self { family, json, .. } = Self::from_json(json)?;
        Ok(Self { family, json, ..self.clone() })
    }

    /// The same settings, for a model that drops nothing in training. Its saved settings keep their dropout.
    #[must_use]
    pub fn without_dropout(self) -> Self {
        Self { has_dropout: false, ..self }
    }

    /// The names of a classifier's outputs, in order.
    pub fn labels(&self) -> Result<Vec<String>> {
        let by_id: Option<BTreeMap<String, Value>> = self.get("id2label")?;
        let by_name: BTreeMap<String, Value> = self.get::<Option<_>>("label2id")?.unwrap_or_default();
        let count = by_id.as_ref().map(BTreeMap::len).or(self.get("num_labels")?).unwrap_or(by_name.len().max(2));
        require!(count <= MAX_SIZE, "num_labels is past the limit of {MAX_SIZE}");
        let mut labels: Vec<String> = (0..count).map(placeholder_label).collect();
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let first = by_id.iter().flatten().map(|(id, name)| (id.clone(), text(name)));
        let second = by_name.iter().map(|(name, id)| (text(id), name.clone()));
        for (id, name) in first.chain(second) {
            if let Some(id) = id.parse().ok().filter(|&id| id < count && name != placeholder_label(id)) {
                labels[id] = name;
            }
        }
        Ok(labels)
    }

    /// The same settings, for a classifier with these outputs.
    pub(super) fn with_labels(&self, labels: &[impl AsRef<str>]) -> Result<Self> {
        let numbered = || labels.iter().map(AsRef::as_ref).enumerate();
        let by_id: Map<_, _> = numbered().map(|(id, name)| (id.to_string(), name.into())).collect();
        let by_name: Map<_, _> = numbered().map(|(id, name)| (name.into(), id.into())).collect();
        require!(!labels.is_empty(), "a classifier needs at least one label");
        self.without(&["num_labels", "_num_labels"]).with("id2label", by_id)?.with("label2id", by_name)
    }

    /// The most tokens that a text may have; none for a model of images.
    pub fn context(&self) -> Option<usize> {
        text::Settings::read(self).ok().map(|settings| settings.positions.context())
    }

    pub(super) fn without(&self, removed: &[&str]) -> Self {
        let kept = self.json.as_object().into_iter().flatten().filter(|(key, _)| !removed.contains(&key.as_str()));
        let json = kept.map(|(key, value)| (key.clone(), value.clone())).collect();
        Self { json: Arc::new(json), ..self.clone() }
    }

    pub(super) fn size(&self, key: &str) -> Result<usize> {
        checked_size(key, self.get(key)?)
    }

    pub(super) fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        (!self.json[key].is_null()).then(|| self.size(key)).transpose()
    }

    pub(super) fn layers(&self, key: &str) -> Result<usize> {
        let layers = self.size(key)?;
        require!(layers <= MAX_LAYERS, "{key} is {layers}, past the limit of {MAX_LAYERS}");
        Ok(layers)
    }

    /// False, unless set.
    pub(super) fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get::<Option<bool>>(key)?.unwrap_or(false))
    }

    /// A number from 0 to 1.
    pub(super) fn fraction(&self, key: &str) -> Result<f64> {
        let value: f64 = self.get(key)?;
        require!((0.0..=1.0).contains(&value), "{key} must be from 0 to 1, not {value}");
        Ok(value)
    }

    pub(super) fn dropout(&self, key: &str) -> Result<f64> {
        if self.has_dropout && !self.json[key].is_null() { self.fraction(key) } else { Ok(0.0) }
    }

    pub(super) fn refuse_unless(&self, key: &str, supported: &[Value]) -> Result<()> {
        refuse_unless(&self.json, key, supported)
    }
}

impl std::str::FromStr for Config {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_json(serde_json::from_str(text).map_err(invalid)?)
    }
}

/// What transformers calls an output that has no name.
pub(super) fn placeholder_label(id: usize) -> String {
    format!("LABEL_{id}")
}

pub(super) fn checked_size(key: &str, size: usize) -> Result<usize> {
    require!((1..=MAX_SIZE).contains(&size), "{key} must be from 1 to {MAX_SIZE}, not {size}");
    Ok(size)
}

/// A value in any of a model's JSON files.
pub(super) fn setting<T: DeserializeOwned>(json: &Value, key: &str) -> Result<T> {
    T::deserialize(&json[key]).map_err(|cause| invalid(format!("{key}: {cause}")))
}

/// Refuses a setting by name, unless it is absent, null or one of the `supported` values.
pub(super) fn refuse_unless(json: &Value, key: &str, supported: &[Value]) -> Result<()> {
    let value = &json[key];
    let equals = |other: &Value| other == value || other.as_f64().is_some_and(|number| value.as_f64() == Some(number));
    require!(value.is_null() || supported.iter().any(equals), "{key} = {:.200} is not supported", value.to_string());
    Ok(())
}

/// Refuses any of these settings that is there, and is neither null nor a boolean.
pub(super) fn require_booleans(json: &Value, keys: &[&str]) -> Result<()> {
    keys.iter().try_for_each(|key| setting::<Option<bool>>(json, key).map(drop))
}
