//! A model on the hub or on disk: its settings, its weights and the files that go with them.

use std::path::Path;

use serde_json::Value;

use super::errors::{at, in_file, require};
use super::files::{optional_json, read_json, read_text, write};
use super::formats::{self, Adapter, Format, Plan, gguf, timm};
use super::model::{Architecture, Head, is_classifier};
use super::text::{RANKING, SentenceSettings, Vocabulary};
use super::{Config, GenerationOptions, ImageProcessor, LanguageModel, Model, Tokenizer};
use crate::library::{FileLibrary, ModelFiles};
use crate::{DType, Device, Result, Scheme};

const GENERATION: &str = "generation_config.json";
const PREPROCESSOR: &str = "preprocessor_config.json";

/// A model's files, and how to load it. Each file is fetched from the hub when it is first needed.
///
/// ```no_run
/// use consort::Device;
/// use consort::models::{Pretrained, TextClassifier};
///
/// let pretrained = Pretrained::find("distilbert/distilbert-base-uncased")?.new_head(&["ham", "spam"])?;
/// let model: TextClassifier = pretrained.load(Device::default())?;
/// pretrained.save(&model, "spam-filter")?;
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Pretrained {
    files: ModelFiles,
    config: Config,
    /// The file, if the settings and the tokenizer are in a GGUF file's metadata.
    gguf: Option<FileLibrary>,
    adapter: Option<Adapter>,
    plan: Plan,
}

impl Pretrained {
    /// Reads the settings of a model: a name on the Hugging Face hub, a folder, a weights file in one, or a GGUF file. A
    /// folder with an adapter of PEFT's leads to its base model. See [`ModelFiles::find`] for the hub.
    ///
    /// # Errors
    ///
    /// Names an architecture or a setting that is not supported. No weights have been fetched then, except for GGUF.
    pub fn find(source: impl AsRef<Path>) -> Result<Self> {
        let source = source.as_ref();
        let files = ModelFiles::find(source)?;
        let may_be_adapter = !source.is_file() && files.optional_file(formats::CONFIG)?.is_none();
        let Some(adapter) = may_be_adapter.then(|| Adapter::find(&files)).transpose()?.flatten() else {
            return Self::of_whole_model(source, files);
        };
        let base = ModelFiles::find(&adapter.base).and_then(|files| Self::of_whole_model(&adapter.base, files));
        let mut base = base.map_err(|cause| at(format!("the base model of {}", source.display()), &cause))?;
        if let Some(config) = adapter.classifier_config(&base.config)? {
            base.config = config;
            base.plan.has_new_head = true;
        }
        Ok(Self { adapter: Some(adapter), ..base })
    }

    fn of_whole_model(source: &Path, files: ModelFiles) -> Result<Self> {
        let settings = files.optional_file(formats::CONFIG)?;
        let names_gguf = source.to_string_lossy().to_lowercase().contains(".gguf");
        let weights = match &settings {
            None => Some(files.weights(Device::default())?),
            // Weights that are broken or absent are reported when they are loaded.
            Some(_) => (names_gguf || source.exists()).then(|| files.weights(Device::default()).ok()).flatten(),
        };
        let gguf = weights.filter(|weights| weights.metadata_keys().contains(&"general.architecture"));
        let (mut config, format) = match &gguf {
            Some(file) => gguf::config(file).map_err(|cause| at(file.path().display(), &cause))?,
            None => {
                require!(
                    settings.is_some() || !source.join(formats::CHECKPOINT).is_file(),
                    "{} has a checkpoint but no config.json; if fine-tuning was stopped, run it again to finish it",
                    source.display()
                );
                let path = files.file(formats::CONFIG)?;
                let json = read_json(&path)?;
                let read = match timm::is_timm(&json) {
                    true => timm::config(&json).map(|config| (config, Format::Timm)),
                    false => Config::new(json).map(|config| (config, Format::Transformers)),
                };
                read.map_err(|cause| at(path.display(), &cause))?
            }
        };
        if format == Format::Transformers && !config.family.is_vision() && config.labels()?.len() == 1 {
            // A cross-encoder's activation can be in either file.
            let activation = &optional_json(&files, "config_sentence_transformers.json")?["activation_fn"];
            if activation.is_string() {
                config = config.with(RANKING, serde_json::json!({"activation_fn": activation}))?;
            }
        }
        let whole_path = source.exists().then(|| std::path::absolute(source).ok()).flatten();
        config.origin = Some(whole_path.as_deref().unwrap_or(source).to_string_lossy().into_owned());
        Ok(Self { files, config, gguf, adapter: None, plan: Plan::new(format) })
    }

    /// The model's settings.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The model's files; for an adapter, those of its base model.
    pub fn files(&self) -> &ModelFiles {
        &self.files
    }

    /// Loads the model with other settings, such as [`without_dropout`](Config::without_dropout).
    pub fn with_config(self, config: Config) -> Self {
        Self { config, ..self }
    }

    /// Gives a classifier a head with random weights and these outputs, in place of any that the model has.
    pub fn new_head(mut self, labels: &[impl AsRef<str>]) -> Result<Self> {
        self.config = self.config.without(&["problem_type"]).with_labels(labels)?;
        self.plan.has_new_head = true;
        self.adapter.iter_mut().for_each(|adapter| adapter.has_classifier = false);
        Ok(self)
    }

    /// Loads the floats in this dtype; in `f32`, unless set. Weights that are quantized in the file stay so.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.plan.dtype = dtype;
        self
    }

    /// Quantizes each matrix as it is loaded, except for a classifier's head and for rows that do not fit the scheme.
    pub fn quantize(mut self, scheme: Scheme) -> Result<Self> {
        scheme.check_writable()?;
        self.plan.scheme = Some(scheme);
        Ok(self)
    }

    /// Loads quantized weights as floats, so that they can be trained.
    pub fn dequantize(mut self) -> Self {
        self.plan.dequantizes = true;
        self
    }

    /// Leaves each weight in its file until it is [first used](crate::Tensor::lazy), so that a
    /// [partitioned](crate::train::DataParallel::partitioned) trainer reads the model straight into its pieces.
    pub fn lazy(mut self) -> Self {
        self.plan.is_lazy = true;
        self
    }

    /// Loads the model, in evaluation mode. Call [`train`](crate::nn::Module::train) on it before training.
    ///
    /// # Errors
    ///
    /// If the architecture cannot be an `M`; or names the weights that are missing, of another shape, or of no use to it.
    pub fn load<M: Model>(&self, device: Device) -> Result<M> {
        tracing::debug_span!("load_model").in_scope(|| M::load_pretrained(self, device))
    }

    /// The model, and a checksum that tells its weights from another's.
    pub(super) fn load_weights<M: Architecture + Clone>(&self, config: &Config, device: Device) -> Result<(M, u32)> {
        let mut model = M::build(config, device)?;
        require!(self.plan.dtype.is_float(), "a model can be loaded only as floats, not as {}", self.plan.dtype);
        if self.plan.dtype != DType::F32 {
            model = model.to_dtype(self.plan.dtype);
        }
        let checksum = self.fill(&mut model, device)?;
        Ok((model, checksum))
    }

    fn fill(&self, model: &mut dyn Architecture, device: Device) -> Result<u32> {
        let lacks_head = model.head() == Head::Classifier && !self.plan.has_new_head && !self.has_classifier()?;
        require!(!lacks_head, "the model has no head for classifying; give it one with `Pretrained::new_head`");
        let weights = self.files.weights(device)?;
        let checksum =
            formats::load(model, &weights, &self.plan).map_err(|cause| at(weights.path().display(), &cause))?;
        self.adapter.iter().try_for_each(|adapter| adapter.load(model, device))?;
        model.eval();
        Ok(checksum)
    }

    /// As in transformers, an output layer that differs from the embeddings is used even if the settings tie the two.
    pub(super) fn load_language_model(&self, device: Device) -> Result<(LanguageModel, u32)> {
        let is_tied = self.config.family.is_decoder() && self.config.flag("tie_word_embeddings")?;
        if is_tied && formats::has_own_output(&self.files.weights(Device::default())?)? {
            return self.load_weights(&self.config.with("tie_word_embeddings", false)?, device);
        }
        self.load_weights(&self.config, device)
    }

    /// Whether the model has a head that classifies a whole text or image.
    pub fn has_classifier(&self) -> Result<bool> {
        if self.adapter.as_ref().is_some_and(|adapter| adapter.has_classifier) {
            return Ok(true);
        }
        if let Some(class) = self.config.json["architectures"][0].as_str() {
            return Ok(class.ends_with("ForSequenceClassification") || class.ends_with("ForImageClassification"));
        }
        Ok(self.files.weights(Device::default())?.tensors().any(|tensor| is_classifier(&tensor.name)))
    }

    /// The files that have the tokenizer or the preprocessing.
    pub(super) fn companions(&self) -> &ModelFiles {
        self.adapter.as_ref().filter(|adapter| adapter.has_companions).map_or(&self.files, |adapter| &adapter.files)
    }

    fn vocabulary(&self) -> Result<Vocabulary> {
        require!(
            !self.config.family.is_vision(),
            "{} is a model of images, with no tokenizer",
            self.config.model_type()
        );
        match &self.gguf {
            Some(file) => gguf::vocabulary(file).map_err(|cause| at(file.path().display(), &cause)),
            None => Vocabulary::read(self.companions(), Some(self.config.family)),
        }
    }

    fn whole_tokenizer(&self) -> Result<Tokenizer> {
        let _span = tracing::debug_span!("load_tokenizer").entered();
        Tokenizer::new(self.vocabulary()?, self.companions().path())
    }

    /// The model's tokenizer. An encoder's cuts texts to the length that the model takes.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let tokenizer = self.whole_tokenizer()?;
        match self.config.context().filter(|_| !self.config.family.is_decoder()) {
            Some(context) => tokenizer.within(context),
            None => Ok(tokenizer),
        }
    }

    /// The tokenizer for a [`TextEmbedder`](super::TextEmbedder), with sentence-transformers' settings: its limit, its
    /// lower case, and the prompt with this name, such as `query`, or else its default prompt.
    pub fn sentence_tokenizer(&self, prompt: Option<&str>) -> Result<Tokenizer> {
        let settings = SentenceSettings::read(self.companions(), &self.config.json)?;
        self.whole_tokenizer()?.for_sentences(&settings, prompt, self.config.context().unwrap_or(usize::MAX))
    }

    /// How the model's images are resized and normalized.
    pub fn image_processor(&self) -> Result<ImageProcessor> {
        let json = self.preprocessing()?;
        ImageProcessor::new(&json, &self.config)
            .map_err(|cause| in_file(self.companions().path(), format!("{PREPROCESSOR}: {cause}")))
    }

    fn preprocessing(&self) -> Result<Value> {
        require!(self.config.family.is_vision(), "{} is a model of text, not of images", self.config.model_type());
        match self.plan.format {
            Format::Timm => timm::preprocessing(&read_json(&self.files.file(formats::CONFIG)?)?),
            _ => read_json(&self.companions().file(PREPROCESSOR)?),
        }
    }

    /// The settings in the model's `generation_config.json`, or if it has none, in its own.
    ///
    /// # Errors
    ///
    /// Names a setting that is not supported, such as `num_beams`.
    pub fn generation_options(&self) -> Result<GenerationOptions> {
        let path = self.gguf.is_none().then(|| self.files.optional_file(GENERATION)).transpose()?.flatten();
        let json = path.as_deref().map_or_else(|| Ok(Value::clone(&self.config.json)), read_json)?;
        GenerationOptions::read(&json)
            .map_err(|cause| at(path.as_deref().unwrap_or(self.files.path()).display(), &cause))
    }

    /// As [`Model::save_pretrained`], with this model's tokenizer or preprocessing and its settings for generating.
    pub fn save(&self, model: &impl Model, folder: impl AsRef<Path>) -> Result<()> {
        let companions = self.companion_texts()?;
        model.save_pretrained(&folder)?;
        companions.iter().try_for_each(|(name, text)| write(&folder.as_ref().join(name), text))
    }

    /// The names and the contents of the files that a saved model needs beside its settings and weights.
    pub(super) fn companion_texts(&self) -> Result<Vec<(&'static str, String)>> {
        // An adapter has no `config.json` from which transformers could tell the class.
        let class = self.config.family.processor_class();
        if self.config.family.is_vision() {
            let mut settings = self.preprocessing()?;
            if settings.is_object()
                && settings["image_processor_type"].is_null()
                && settings["feature_extractor_type"].is_null()
            {
                settings["image_processor_type"] = class.into();
            }
            return Ok(vec![(PREPROCESSOR, format!("{settings:#}\n"))]);
        }
        let Vocabulary { pipeline, mut settings } = self.vocabulary()?;
        if settings["tokenizer_class"].is_null() {
            settings["tokenizer_class"] = self.config.json["tokenizer_class"].as_str().unwrap_or(class).into();
        }
        let mut texts =
            vec![("tokenizer.json", pipeline.to_string()), ("tokenizer_config.json", format!("{settings:#}\n"))];
        if self.config.family.is_decoder() && self.gguf.is_none() {
            texts.extend(
                self.files
                    .optional_file(GENERATION)?
                    .map(|path| read_text(&path))
                    .transpose()?
                    .map(|text| (GENERATION, text)),
            );
        }
        Ok(texts)
    }
}
