//! Fine-tuning a pretrained model on a data file, from its settings to the saved folder.

mod data;
mod description;
mod fit;
mod optimizer;
mod output;
mod plan;
mod report;
mod trained;

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use self::optimizer::OwnOptimizer;
pub use self::optimizer::ScheduleKind;
pub use self::report::{FineTuneProgress, FineTuneReport, Validation};
use super::LoraOptions;
use super::errors::require;
use crate::train::{Cluster, Optimizer, Partition};
use crate::{DType, Device, Result, Scheme};

/// What a model is trained to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// To continue a text, complete a prompt or answer in a chat.
    LanguageModeling,
    /// To give a text, a pair of texts or an image its label, which is a class or a number.
    Classification,
}

/// A fine-tuning run: `consort finetune`, with a field for each of its flags. The optimizer and its schedule have
/// the defaults of transformers' `Trainer`. See `docs/finetuning.md` for the forms of data.
///
/// ```no_run
/// use consort::models::FineTune;
///
/// let mut run = FineTune::new("distilbert/distilbert-base-uncased", "reviews.csv", "reviews-model");
/// run.devices = vec!["cuda:0".parse()?, "cuda:1".parse()?];
/// run.validation = vec!["held-out.csv".into()];
/// println!("{:?}", run.run()?.validation);
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FineTune {
    /// A name on the hub, a folder or a GGUF file.
    pub model: PathBuf,
    /// Files of one form, or a folder of images.
    pub data: Vec<PathBuf>,
    /// Data that the model is measured on after each epoch, and at the end.
    pub validation: Vec<PathBuf>,
    /// The folder for the checkpoint and the model. If it holds a checkpoint of this run, the run goes on from that.
    pub out: PathBuf,
    /// By default, the task follows the model's head or the data's columns.
    pub task: Option<Task>,
    /// Whether the data is plain text, even if its name or its first line is a table's or JSON's.
    pub plain_text: bool,
    /// Whether a table's cells can be in quotes. If not, a quote is a character like any other.
    pub quoting: bool,
    /// The column of the texts; `text`, unless set.
    pub text_column: Option<String>,
    /// The column of the second texts of pairs; `text_pair`, if the data has that.
    pub pair_column: Option<String>,
    /// The column of the labels; `label`, unless set.
    pub label_column: Option<String>,
    /// The column of the prompts; `prompt`, unless set.
    pub prompt_column: Option<String>,
    /// The column of the completions, which are learned; `completion`, unless set.
    pub completion_column: Option<String>,
    /// Whether a classifier gets a new head even if it has one that fits the labels.
    pub new_head: bool,
    /// The most tokens in a row; the model's limit up to 1,024, unless set.
    pub context: Option<usize>,
    /// Whether each training image is a random part of its file, mirrored half of the time.
    pub augment: bool,
    /// The devices that share each batch; the default one, unless set.
    pub devices: Vec<Device>,
    /// The ranks that train together; this process alone, unless set.
    pub cluster: Cluster,
    /// What each device keeps only its part of; nothing, unless set.
    pub partition: Partition,
    /// How long a device or a rank may hang before the run ends; ten minutes, unless set.
    pub stall_limit: Option<Duration>,
    /// Passes over the data; 3, unless set.
    pub epochs: u64,
    /// The step to stop at, however many epochs that takes.
    pub steps: Option<u64>,
    /// Rows in a step, over all devices; 8, unless set.
    pub batch_size: usize,
    /// Each batch is worked through in this many parts, which takes less memory.
    pub accumulate: usize,
    /// Whether each pass takes the rows in a random order.
    pub shuffle: bool,
    /// The seed of that order, of new weights, of dropout and of augmentation.
    pub seed: u64,
    /// AdamW's highest learning rate; 5e-5, unless set.
    pub learning_rate: f64,
    /// How the learning rate falls after the warm-up; along a line, unless set.
    pub schedule: ScheduleKind,
    /// The steps over which the learning rate rises from 0.
    pub warmup: u64,
    /// The decay of all the weights but biases and layer norms; 0, unless set.
    pub weight_decay: f64,
    /// The global norm that gradients are clipped to; 1, unless set.
    pub clip_norm: Option<f64>,
    /// Whether the model's dropout is on.
    pub dropout: bool,
    /// Whether batch norm keeps the statistics that it came with, in place of using each device's own.
    pub freeze_batch_norm: bool,
    /// What the model computes in. The weights that are trained stay in `f32`.
    pub dtype: DType,
    /// Whether each block runs again in the backward pass, which takes less memory.
    pub recompute: bool,
    /// Trains an adapter, and leaves the model's own weights as they are.
    pub lora: Option<LoraOptions>,
    /// Quantizes the weights under the adapter.
    pub quantize: Option<Scheme>,
    /// Whether the adapter is merged into the model, and the whole model is saved.
    pub merge: bool,
    /// The steps between checkpoints; 500, unless set.
    pub checkpoint_every: u64,
    /// The folder of the log for TensorBoard; `runs` in `out`, unless set.
    pub log: Option<PathBuf>,
    /// Whether Ctrl-C, SIGTERM and SIGHUP stop the run after a checkpoint, once it is training. They then stay caught.
    pub catch_signals: bool,
    /// Whether a progress bar is shown on stderr. Notes, such as that some texts were cut, go there in any case.
    pub progress_bar: bool,
    optimizer: Option<OwnOptimizer>,
}

impl FineTune {
    /// A run with the default settings.
    pub fn new(model: impl Into<PathBuf>, data: impl Into<PathBuf>, out: impl Into<PathBuf>) -> Self {
        let out = out.into();
        Self {
            model: model.into(),
            data: vec![data.into()],
            validation: Vec::new(),
            task: None,
            plain_text: false,
            quoting: true,
            text_column: None,
            pair_column: None,
            label_column: None,
            prompt_column: None,
            completion_column: None,
            new_head: false,
            context: None,
            augment: false,
            devices: vec![Device::default()],
            cluster: Cluster::default(),
            partition: Partition::None,
            stall_limit: None,
            epochs: 3,
            steps: None,
            batch_size: 8,
            accumulate: 1,
            shuffle: true,
            seed: 0,
            learning_rate: 5e-5,
            schedule: ScheduleKind::Linear,
            warmup: 0,
            weight_decay: 0.0,
            clip_norm: Some(1.0),
            dropout: true,
            freeze_batch_norm: false,
            dtype: DType::F32,
            recompute: false,
            lora: None,
            quantize: None,
            merge: false,
            checkpoint_every: 500,
            log: Some(out.join("runs")),
            catch_signals: false,
            progress_bar: true,
            optimizer: None,
            out,
        }
    }

    fn names_completions(&self) -> bool {
        self.prompt_column.is_some() || self.completion_column.is_some()
    }

    /// Trains with the optimizer that `make` gives for a run of so many steps. It replaces the fields from `learning_rate`
    /// to `clip_norm`.
    pub fn set_optimizer(&mut self, make: impl Fn(u64) -> Optimizer + Send + Sync + 'static) {
        self.optimizer = Some(OwnOptimizer(Arc::new(make)));
    }

    /// Reads all the data, trains, and saves the model in `out`. It [seeds](crate::seed) the devices' default generators.
    ///
    /// # Errors
    ///
    /// Before training starts: a bad row, by its file and line; a model or a setting that is not supported; or an `out`
    /// that holds another model or another run's checkpoint. Later errors leave the last checkpoint whole.
    pub fn run(&self) -> Result<FineTuneReport> {
        self.run_with(|_| ControlFlow::Continue(()))
    }

    /// As [`run`](Self::run), and calls `watch` after each step, on rank 0. If that breaks, the run takes a checkpoint and
    /// stops, without saving the model.
    pub fn run_with(&self, mut watch: impl FnMut(&FineTuneProgress) -> ControlFlow<()>) -> Result<FineTuneReport> {
        fit::run(self, &mut watch)
    }

    /// What can be refused before anything is fetched.
    fn check(&self) -> Result<()> {
        require!(!self.data.is_empty(), "there is no data to train on");
        require!(!self.devices.is_empty(), "there is no device to train on");
        let counts = [
            ("--batch-size", self.batch_size as u64),
            ("--accumulate", self.accumulate as u64),
            ("--checkpoint-every", self.checkpoint_every),
        ];
        for (flag, count) in counts {
            require!(count > 0, "{flag} must be at least 1");
        }
        require!(self.context.is_none_or(|context| context > 1), "--context must be at least 2");
        require!(self.dtype.is_float(), "--dtype must be f32, bf16 or f16, not {}", self.dtype);
        require!(
            self.quantize.is_none() || self.lora.is_some(),
            "quantized weights cannot be trained, so --quant needs --lora"
        );
        require!(!self.merge || self.lora.is_some(), "--merge needs --lora");
        self.lora.iter().try_for_each(LoraOptions::check)?;
        optimizer::check(self)?;
        for path in self.data.iter().chain(&self.validation) {
            std::fs::metadata(path).map_err(|cause| super::errors::in_file(path, cause))?;
        }
        self.devices.iter().try_for_each(|&device| crate::get_client(device).map(drop))
    }
}
