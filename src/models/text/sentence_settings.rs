//! The files that sentence-transformers adds to a model's folder.

use serde_json::{Value, json};

use crate::library::ModelFiles;
use crate::models::Config;
use crate::models::config::{checked_size, refuse_unless, require_booleans, setting};
use crate::models::errors::{at, in_file, invalid, require};
use crate::models::files::{optional_json, read_json};
use crate::models::layers::Activation;
use crate::{Result, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Pooling {
    First,
    Max,
    Mean,
    /// The sum over the root of the count.
    RootMean,
    /// Each token is weighted by its position.
    WeightedMean,
    Last,
}

/// Each way of pooling has a name, and in older files a flag.
const POOLINGS: [(Pooling, &str, &str); 6] = [
    (Pooling::First, "cls", "pooling_mode_cls_token"),
    (Pooling::Max, "max", "pooling_mode_max_tokens"),
    (Pooling::Mean, "mean", "pooling_mode_mean_tokens"),
    (Pooling::RootMean, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (Pooling::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (Pooling::Last, "lasttoken", "pooling_mode_lasttoken"),
];

/// The key in a model's settings for the pooling that its GGUF file asks for.
pub(in crate::models) const POOLING: &str = "pooling_mode";
const POOLING_FILE: &str = "1_Pooling/config.json";

/// A linear layer after the pooling.
#[derive(Clone, Debug)]
pub(super) struct DenseSettings {
    /// Its folder within the model's.
    pub folder: String,
    pub sizes: [usize; 2],
    pub has_bias: bool,
    pub activation: Activation,
}

#[derive(Clone, Debug)]
pub(in crate::models) struct SentenceSettings {
    /// Their results are joined.
    pub(super) poolings: Vec<Pooling>,
    pub(super) pools_prompt: bool,
    pub(super) dense: Vec<DenseSettings>,
    pub(super) normalizes: bool,
    /// How many of a vector's values are kept.
    pub(super) dimensions: Option<usize>,
    pub(super) max_length: Option<usize>,
    pub(super) lowercases: bool,
    /// The contents of `config_sentence_transformers.json`, which has the prompts.
    model: Value,
    /// The files that these settings were read from, with their contents.
    files: Vec<(String, Value)>,
}

impl SentenceSettings {
    /// What that library does with a model that lacks its files, given the contents of its `config.json`.
    pub(super) fn plain(config: &Value) -> Self {
        let is_causal = config["architectures"][0].as_str().is_some_and(|class| class.ends_with("ForCausalLM"));
        let own = POOLINGS.iter().find(|pooling| config[POOLING] == pooling.1).map(|pooling| pooling.0);
        Self {
            poolings: vec![own.unwrap_or(if is_causal { Pooling::Last } else { Pooling::Mean })],
            pools_prompt: true,
            dense: Vec::new(),
            normalizes: false,
            dimensions: None,
            max_length: None,
            lowercases: false,
            model: Value::Null,
            files: Vec::new(),
        }
    }

    pub(in crate::models) fn read(files: &ModelFiles, config: &Value) -> Result<Self> {
        let mut settings = Self::plain(config);
        let modules = optional_json(files, "modules.json")?;
        let usual = json!([{"type": "Transformer"}, {"type": "Pooling", "path": "1_Pooling"}]);
        let listed = if modules.is_null() { &usual } else { &modules };
        let mut kinds = Vec::new();
        for module in listed.as_array().into_iter().flatten() {
            let kind = module["type"].as_str().and_then(|class| class.rsplit('.').next()).unwrap_or_default();
            let folder = module["path"].as_str().unwrap_or_default();
            let name = format!("{folder}/config.json");
            match (kinds.last().copied(), kind) {
                (None, "Transformer") if folder.is_empty() => {
                    // Early versions named the file after the architecture.
                    for name in ["bert", config["model_type"].as_str().unwrap_or("bert")]
                        .map(|kind| format!("sentence_{kind}_config.json"))
                    {
                        if settings.files.is_empty() {
                            settings.take(files, &name, false, Self::take_transformer)?;
                        }
                    }
                }
                (Some("Transformer"), "Pooling") => {
                    settings.take(files, &name, !modules.is_null(), Self::take_pooling)?
                }
                (Some("Pooling" | "Dense"), "Dense") => {
                    settings.take(files, &name, true, |settings, json| settings.take_dense(folder, json))?;
                }
                (Some("Pooling" | "Dense"), "Normalize") => settings.normalizes = true,
                _ => {
                    return Err(in_file(
                        &files.path().join("modules.json"),
                        format!("{module} is not supported there"),
                    ));
                }
            }
            kinds.push(kind);
        }
        if kinds.len() < 2 {
            return Err(in_file(&files.path().join("modules.json"), "it must list a Transformer and a Pooling"));
        }
        settings.take(files, "config_sentence_transformers.json", false, Self::take_model)?;
        Ok(settings)
    }

    fn take(
        &mut self,
        files: &ModelFiles,
        name: &str,
        is_required: bool,
        take: impl FnOnce(&mut Self, &Value) -> Result<()>,
    ) -> Result<()> {
        let Some(path) = (if is_required { Some(files.file(name)?) } else { files.optional_file(name)? }) else {
            return Ok(());
        };
        let json = read_json(&path)?;
        take(self, &json).map_err(|cause| at(path.display(), &cause))?;
        self.files.push((name.into(), json));
        Ok(())
    }

    fn take_transformer(&mut self, json: &Value) -> Result<()> {
        refuse_unless(json, "transformer_task", &[json!("feature-extraction")])?;
        refuse_unless(&json["modality_config"], "message", &[])?;
        refuse_unless(&json["modality_config"]["text"], "method_output_name", &[json!("last_hidden_state")])?;
        let passed_on =
            ["config_args", "config_kwargs", "model_args", "model_kwargs", "tokenizer_args", "processor_kwargs"];
        for key in
            ["processing_kwargs", "query_length", "document_length", "query_expansion"].into_iter().chain(passed_on)
        {
            refuse_unless(json, key, &[json!({})])?;
        }
        self.max_length = setting(json, "max_seq_length")?;
        require_booleans(json, &["do_lower_case"])?;
        self.lowercases = json["do_lower_case"] == true;
        Ok(())
    }

    fn take_pooling(&mut self, json: &Value) -> Result<()> {
        let named = |name: &Value| {
            let found = POOLINGS.iter().find(|pooling| name == pooling.1).map(|pooling| pooling.0);
            found.ok_or_else(|| invalid(format!("pooling_mode = {name} is not supported")))
        };
        require_booleans(json, &POOLINGS.map(|pooling| pooling.2))?;
        self.poolings = match &json["pooling_mode"] {
            Value::Null => POOLINGS.iter().filter(|pooling| json[pooling.2] == true).map(|pooling| pooling.0).collect(),
            Value::Array(names) => names.iter().map(named).collect::<Result<_>>()?,
            name => vec![named(name)?],
        };
        if self.poolings.is_empty() {
            self.poolings.push(Pooling::Mean);
        }
        self.pools_prompt = json["include_prompt"] != false;
        Ok(())
    }

    fn take_dense(&mut self, folder: &str, json: &Value) -> Result<()> {
        refuse_unless(json, "use_residual", &[json!(false)])?;
        for key in ["module_input_name", "module_output_name"] {
            refuse_unless(json, key, &[json!("sentence_embedding")])?;
        }
        let size = |key| checked_size(key, setting(json, key)?);
        self.dense.push(DenseSettings {
            folder: folder.into(),
            sizes: [size("in_features")?, size("out_features")?],
            has_bias: json["bias"] != false,
            activation: activation(json["activation_function"].as_str().unwrap_or("Tanh"))?,
        });
        Ok(())
    }

    fn take_model(&mut self, json: &Value) -> Result<()> {
        let dimensions: Option<usize> = setting(json, "truncate_dim")?;
        self.dimensions = dimensions.map(|size| checked_size("truncate_dim", size)).transpose()?;
        self.model = json.clone();
        self.prompt(None).map(drop)
    }

    /// The files that give these settings again, for a model of this width.
    pub(super) fn files_to_save(&self, width: usize) -> Vec<(String, Value)> {
        let name = |own: &Pooling| POOLINGS.iter().find(|pooling| pooling.0 == *own).map(|pooling| pooling.1);
        let modes: Vec<_> = self.poolings.iter().map(name).collect();
        let modes = if let [only] = modes[..] { json!(only) } else { json!(modes) };
        let pooling =
            json!({"word_embedding_dimension": width, "pooling_mode": modes, "include_prompt": self.pools_prompt});
        let dense = self.dense.iter().map(|dense| ("Dense", dense.folder.as_str()));
        let steps = [("Transformer", ""), ("Pooling", "1_Pooling")]
            .into_iter()
            .chain(dense)
            .chain(self.normalizes.then_some(("Normalize", "Normalize")));
        let module = |(number, (kind, path)): (usize, _)| json!({"idx": number, "name": number.to_string(), "path": path, "type": format!("sentence_transformers.models.{kind}")});
        let mut files = self.files.clone();
        files.push((POOLING_FILE.into(), pooling));
        files.push(("modules.json".into(), steps.enumerate().map(module).collect()));
        files
    }

    /// The prompt with this name, or else the default one.
    pub(super) fn prompt(&self, name: Option<&str>) -> Result<&str> {
        let Some(name) = name.or(self.model["default_prompt_name"].as_str()) else { return Ok("") };
        let prompts = &self.model["prompts"];
        // That library gives every model these two.
        let prompt = prompts[name].as_str().or(["query", "document"].contains(&name).then_some(""));
        prompt.ok_or_else(|| invalid(format!("the model has no prompt called {name:?}; its prompts are {prompts}")))
    }
}

/// The activation that has this class in PyTorch.
fn activation(class: &str) -> Result<Activation> {
    Ok(Activation(match class.rsplit('.').next() {
        Some("Identity") => Tensor::clone,
        Some("Sigmoid") => Tensor::sigmoid,
        Some("Tanh") => Tensor::tanh,
        Some("ReLU") => Tensor::relu,
        Some("GELU") => Tensor::gelu,
        _ => return Err(invalid(format!("the activation {class:?} is not supported"))),
    }))
}

/// The key in a cross-encoder's `config.json` under which its activation is kept.
pub(in crate::models) const RANKING: &str = "sentence_transformers";

pub(super) fn ranking_activation(config: &Config) -> Result<Activation> {
    let outputs = config.labels()?.len();
    require!(outputs == 1, "ranking needs a model with one output, not {outputs}; use `logits`");
    let named = config.json[RANKING]["activation_fn"].as_str();
    activation(named.or(config.json["sbert_ce_default_activation_function"].as_str()).unwrap_or("Sigmoid"))
}
