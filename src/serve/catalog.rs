//! The models that are served: loading them, and finding the one that a request names.

use std::path::Path;
use std::time::Duration;

use axum::http::StatusCode;

use super::encoder::{Encoder, Forward, PIECES_AT_ONCE};
use super::exported::Exported;
use super::refusal::{Answer, Refusal};
use super::{ModelKind, ServedModel, ServerOptions, invalid};
use crate::models::{
    GenerationOptions, LanguageModel, Model, Pretrained, TextClassifier, TextEmbedder, TextGenerator, Tokenizer,
};
use crate::{Device, Error, Priority, ReplicaStatus, Result, SchedulerOptions, WhenFull};

pub(super) struct Served<M> {
    pub name: String,
    pub priority: Priority,
    pub vocabulary: usize,
    pub model: M,
}

/// A language model.
pub(super) struct Writer {
    pub generator: TextGenerator,
    /// What a request leaves unsaid.
    pub defaults: GenerationOptions,
}

/// A model that gives each text a score for each of its labels.
pub(super) struct Classifier {
    pub encoder: Encoder,
    pub labels: Vec<String>,
    /// Whether each label has a probability of its own, so that they need not add up to 1.
    pub is_multi_label: bool,
    /// Whether its outputs are plain numbers, and no probabilities.
    pub is_regression: bool,
}

#[derive(Default)]
pub(super) struct Catalog {
    /// In the order in which they were given.
    pub names: Vec<String>,
    pub writers: Vec<Served<Writer>>,
    pub embedders: Vec<Served<Encoder>>,
    pub classifiers: Vec<Served<Classifier>>,
    /// The classifiers that have one output.
    pub rankers: Vec<Served<Encoder>>,
}

/// A model whose files have been fetched.
struct Found {
    pretrained: Pretrained,
    kind: ModelKind,
    tokenizer: Tokenizer,
}

impl Found {
    fn new(model: &ServedModel, options: &ServerOptions) -> Result<Self> {
        let pretrained = Pretrained::find(&model.source)?.dtype(options.dtype);
        let pretrained = options.quantize.into_iter().try_fold(pretrained, Pretrained::quantize)?;
        if pretrained.config().context().is_none() {
            return Err(invalid(format!("{} is a model of images, and only models of text are served", model.source)));
        }
        let kind = model.kind.map_or_else(|| kind_of(&pretrained), Ok)?;
        if kind == ModelKind::Reranking && pretrained.config().labels()?.len() != 1 {
            let source = &model.source;
            return Err(invalid(format!(
                "{source} is a classifier with several labels; only one with a single score can rerank"
            )));
        }
        let tokenizer =
            if kind == ModelKind::Embedding { pretrained.sentence_tokenizer(None)? } else { pretrained.tokenizer()? };
        let tokenizer = if options.parse_special_tokens { tokenizer } else { tokenizer.for_user_text() };
        // Fetching the weights can take longer than a replica may take to start.
        pretrained.files().weights(Device::default())?;
        Ok(Self { pretrained, kind, tokenizer })
    }
}

fn kind_of(pretrained: &Pretrained) -> Result<ModelKind> {
    if pretrained.has_classifier()? {
        let has_one_output = pretrained.config().labels()?.len() == 1;
        return Ok(if has_one_output { ModelKind::Reranking } else { ModelKind::Classification });
    }
    let is_writer = pretrained.config().is_decoder() && pretrained.files().optional_file("modules.json")?.is_none();
    Ok(if is_writer { ModelKind::Generation } else { ModelKind::Embedding })
}

/// Loads a model for inference. An adapter is merged, unless that would unpack the weights.
fn load<M: Model>(pretrained: &Pretrained, device: Device) -> Result<M> {
    let mut model: M = pretrained.load(device)?;
    if model.parameters().iter().all(|(_, param)| param.scheme().is_none()) {
        model.merge_lora();
    }
    Ok(model.detached())
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|cause| Error::new(crate::ErrorKind::Engine, cause.to_string()))?
}

impl Catalog {
    pub(super) async fn load(models: &[ServedModel], options: &ServerOptions) -> Result<Self> {
        if models.is_empty() {
            return Err(invalid("a server needs at least one model"));
        }
        let mut catalog = Self::default();
        for model in models {
            if catalog.names.contains(&model.source) {
                return Err(invalid(format!("{} is named twice", model.source)));
            }
            catalog.add(model, options).await?;
        }
        Ok(catalog)
    }

    async fn add(&mut self, model: &ServedModel, options: &ServerOptions) -> Result<()> {
        let name = model.source.clone();
        let priority = model.priority;
        // The server's own capacity is the one that refuses requests.
        let capacity = (options.capacity * PIECES_AT_ONCE).max(options.capacity + super::completions::MAX_CHOICES);
        let pool = SchedulerOptions::new(&options.devices).capacity(capacity).when_full(WhenFull::Refuse);
        self.names.push(name.clone());
        let wanted = (model.clone(), options.clone());
        if let Some(exported) = blocking(move || Exported::find(&wanted.0, &wanted.1)).await? {
            let (tokenizer, vocabulary) = (exported.tokenizer.clone(), exported.vocabulary);
            let pool = pool.start_async(move |device| exported.replica(device)).await?;
            let model = Encoder::on(pool, tokenizer, options).await?;
            self.embedders.push(Served { name, priority, vocabulary, model });
            return Ok(());
        }
        let wanted = (model.clone(), options.clone());
        let Found { pretrained, kind, tokenizer } = blocking(move || Found::new(&wanted.0, &wanted.1)).await?;
        let vocabulary = pretrained.config().get("vocab_size")?;
        if kind == ModelKind::Generation {
            let mut defaults = pretrained.generation_options()?;
            if defaults.temperature == 0.0 {
                defaults.temperature = 1.0;
            }
            let pool = pool.start_async(move |device| load::<LanguageModel>(&pretrained, device)).await?;
            let generator = TextGenerator::from_scheduler(&pool, &tokenizer, options.generation).await?;
            self.writers.push(Served { name, priority, vocabulary, model: Writer { generator, defaults } });
            return Ok(());
        }
        let window =
            pretrained.config().context().unwrap_or(usize::MAX).min(tokenizer.max_length().unwrap_or(usize::MAX));
        let config = pretrained.config().clone();
        let build = move |device| -> Result<Forward> {
            if kind == ModelKind::Embedding {
                let model = load::<TextEmbedder>(&pretrained, device)?.normalized();
                return Ok(Forward { width: model.dimensions(), run: Box::new(move |tokens| model.embed(tokens)) });
            }
            let model = load::<TextClassifier>(&pretrained, device)?;
            Ok(Forward { width: model.config().labels()?.len(), run: Box::new(move |tokens| model.logits(tokens)) })
        };
        let model = Encoder::on(pool.start_async(build).await?, tokenizer.truncating(window)?, options).await?;
        if kind == ModelKind::Embedding {
            self.embedders.push(Served { name, priority, vocabulary, model });
            return Ok(());
        }
        if model.width == 1 {
            self.rankers.push(Served { name: name.clone(), priority, vocabulary, model: model.clone() });
        }
        let problem = config.get::<Option<String>>("problem_type")?.unwrap_or_default();
        let is_multi_label = problem == "multi_label_classification";
        let is_regression = problem == "regression" || model.width == 1 && !is_multi_label;
        let model = Classifier { encoder: model, labels: config.labels()?, is_multi_label, is_regression };
        self.classifiers.push(Served { name, priority, vocabulary, model });
        Ok(())
    }

    fn encoders(&self) -> impl Iterator<Item = &Encoder> {
        let classifiers = self.classifiers.iter().map(|served| &served.model.encoder);
        self.embedders.iter().map(|served| &served.model).chain(classifiers)
    }

    /// The highest priority that a request for a model of this kind has unasked.
    pub(super) fn priority_of(&self, kind: ModelKind) -> Priority {
        fn highest<M>(models: &[Served<M>]) -> Priority {
            models.iter().map(|served| served.priority).max().unwrap_or_default()
        }
        match kind {
            ModelKind::Generation => highest(&self.writers),
            ModelKind::Embedding => highest(&self.embedders),
            ModelKind::Reranking => highest(&self.rankers),
            ModelKind::Classification => highest(&self.classifiers),
        }
    }

    /// Each device, over all the models. It has a problem if any model has one there.
    pub(super) fn replicas(&self) -> Vec<ReplicaStatus> {
        let writers = self.writers.iter().map(|served| served.model.generator.scheduler().status());
        let merge = |mut merged: Vec<ReplicaStatus>, pool: Vec<ReplicaStatus>| {
            for (all, own) in merged.iter_mut().zip(pool) {
                all.problem = all.problem.take().or(own.problem);
                all.jobs += own.jobs;
                all.rebuilds = all.rebuilds.max(own.rebuilds);
            }
            merged
        };
        writers.chain(self.encoders().map(|encoder| encoder.pool.status())).reduce(merge).unwrap_or_default()
    }

    /// Cancels whatever is left, and drops the replicas.
    pub(super) async fn shut_down(&self) {
        for served in &self.writers {
            drop(served.model.generator.scheduler().shutdown_async(Duration::ZERO).await);
        }
        for encoder in self.encoders() {
            drop(encoder.pool.shutdown_async(Duration::ZERO).await);
        }
    }
}

fn not_found(message: String) -> Refusal {
    Refusal::new(StatusCode::NOT_FOUND, message).about("model").code("model_not_found")
}

/// The number of the model that a request means, among those that can `work`. If there is only one, any name will do.
pub(super) fn choose<M>(models: &[Served<M>], name: Option<&str>, work: &str) -> Answer<usize> {
    let names: Vec<&str> = models.iter().map(|served| served.name.as_str()).collect();
    match (models, name) {
        ([], _) => Err(not_found(format!("this server has no model for {work}"))),
        ([_], _) => Ok(0),
        (_, None) => Err(Refusal::of("model", format!("is missing; name one of {}", names.join(", ")))),
        (_, Some(name)) => find(&names, name),
    }
}

/// The number of a name, or of the only one that ends in it.
pub(super) fn find(names: &[&str], name: &str) -> Answer<usize> {
    let by_last_part: Vec<usize> =
        (0..names.len()).filter(|&number| Path::new(names[number]).ends_with(name)).collect();
    match (names.iter().position(|own| *own == name), &by_last_part[..]) {
        (Some(number), _) | (None, &[number]) => Ok(number),
        _ => Err(not_found(format!("the model {name:?} is none of {}", names.join(", ")))),
    }
}
