//! `consort finetune`: its flags, and its lines of JSON. Under `mpirun`, rank 0 alone prints and saves.

use std::io::{Write, stdout};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Duration;

use consort::models::{FineTune, FineTuneProgress, LoraOptions, ScheduleKind, Task};
use consort::profile::Profiler;
use consort::train::{Cluster, Partition};
use consort::{DType, Device, Scheme};

use crate::Outcome;
use crate::overwriting::require_other_file;
use crate::train::Interrupted;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A name on the Hugging Face hub, a folder or a GGUF file.
    model: PathBuf,
    /// Plain text, JSONL, CSV, TSV or Parquet; or a folder of images, with a folder for each class. Repeat it for more.
    #[arg(long, value_name = "PATH", required = true)]
    data: Vec<PathBuf>,
    /// The folder for the model and the checkpoint. If it holds a checkpoint of this run, the run goes on from that.
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Data to measure the model on, after each epoch and at the end.
    #[arg(long, value_name = "PATH")]
    validation: Vec<PathBuf>,
    /// Print a line of JSON for each step, in place of a progress bar.
    #[arg(long)]
    json: bool,
    /// Record what the devices do, for `consort profile` or Perfetto; gzipped if FILE ends in .gz.
    #[arg(long, value_name = "FILE")]
    pub(crate) trace: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) flight: crate::flight::Options,
    /// The folder of the log for TensorBoard [default: runs, in --out]
    #[arg(long, value_name = "DIR")]
    log: Option<PathBuf>,
    /// The steps between checkpoints.
    #[arg(long, value_name = "N", default_value_t = 500)]
    checkpoint_every: u64,

    /// What to learn [default: by the model's head, or the data's columns]
    #[arg(long, help_heading = "Data")]
    task: Option<TaskName>,
    /// The column of the texts [default: text]
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    text_column: Option<String>,
    /// The column of the second texts of pairs [default: text_pair, if there is one]
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    pair_column: Option<String>,
    /// The column of the labels [default: label]
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    label_column: Option<String>,
    /// The column of the prompts, such as questions [default: prompt]
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    prompt_column: Option<String>,
    /// The column of the completions to learn, such as answers [default: completion]
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    completion_column: Option<String>,
    /// Read the data as plain text, even if its name or its first line is a table's or JSON's.
    #[arg(long, help_heading = "Data")]
    plain_text: bool,
    /// Read a table in which a quote is a character like any other, as in GLUE's files.
    #[arg(long, help_heading = "Data")]
    no_quoting: bool,
    /// Give a classifier a new head for the data's labels, even if it has one.
    #[arg(long, help_heading = "Data")]
    new_head: bool,
    /// The most tokens in a row [default: the model's limit, up to 1024]
    #[arg(long, value_name = "N", help_heading = "Data")]
    context: Option<usize>,
    /// Train on random parts of the images, mirrored half of the time.
    #[arg(long, help_heading = "Data")]
    augment: bool,
    /// Take the rows in the order of the files.
    #[arg(long, help_heading = "Data")]
    no_shuffle: bool,

    /// The devices that share each batch.
    #[arg(long, value_name = "A,B,...", value_delimiter = ',', default_value = "auto", help_heading = "Training")]
    devices: Vec<Device>,
    /// Passes over the data.
    #[arg(long, value_name = "N", default_value_t = 3, help_heading = "Training")]
    epochs: u64,
    /// The step to stop at, however many epochs that takes.
    #[arg(long, value_name = "N", help_heading = "Training")]
    steps: Option<u64>,
    /// Rows in a step, over all devices.
    #[arg(long, value_name = "N", default_value_t = 8, help_heading = "Training")]
    batch_size: usize,
    /// AdamW's highest learning rate.
    #[arg(long, value_name = "X", default_value = "5e-5", help_heading = "Training")]
    lr: f64,
    /// How the learning rate falls to 0 after the warm-up, if it does.
    #[arg(long, default_value = "linear", help_heading = "Training")]
    schedule: ScheduleName,
    /// The steps over which the learning rate rises from 0.
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Training")]
    warmup: u64,
    /// The decay of all the weights but biases and layer norms.
    #[arg(long, value_name = "X", default_value_t = 0.0, help_heading = "Training")]
    weight_decay: f64,
    /// Clip the gradients to this global norm; 0 turns that off.
    #[arg(long, value_name = "X", default_value_t = 1.0, help_heading = "Training")]
    clip_norm: f64,
    /// The seed of the order, of new weights, of dropout and of augmentation.
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Training")]
    seed: u64,
    /// How long a device or a rank may hang before the run ends [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = crate::train::seconds, help_heading = "Training")]
    stall_limit: Option<Duration>,
    /// Turn the model's dropout off.
    #[arg(long, help_heading = "Training")]
    no_dropout: bool,
    /// Keep the statistics that batch norm came with, so that the result does not depend on the devices.
    #[arg(long, help_heading = "Training")]
    freeze_batch_norm: bool,

    /// Work through each batch in this many parts.
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = "Memory")]
    accumulate: usize,
    /// What each device keeps only its part of: none, state (gradients and optimizer state), or all (the weights too).
    #[arg(long, value_name = "WHAT", default_value_t, help_heading = "Memory")]
    partition: Partition,
    /// Run each block again in the backward pass, in place of keeping its activations.
    #[arg(long, help_heading = "Memory")]
    recompute: bool,
    /// Compute in f32, bf16 or f16. The weights that are trained stay in f32.
    #[arg(long, default_value = "f32", help_heading = "Memory")]
    dtype: DType,
    /// Train only a LoRA adapter of this rank, and save it as PEFT does.
    #[arg(long, value_name = "RANK", help_heading = "Memory")]
    lora: Option<usize>,
    /// The adapter is multiplied by this over its rank [default: twice the rank]
    #[arg(long, value_name = "X", requires = "lora", help_heading = "Memory")]
    lora_alpha: Option<f64>,
    /// The layers to adapt, such as q_proj,v_proj [default: all the linear layers of the blocks]
    #[arg(long, value_name = "A,B,...", value_delimiter = ',', requires = "lora", help_heading = "Memory")]
    lora_targets: Vec<String>,
    /// Quantize the weights under the adapter: q8_0, q4_0, nvfp4 and so on.
    #[arg(long, value_name = "SCHEME", help_heading = "Memory")]
    quant: Option<Scheme>,
    /// Save the whole model with the adapter merged into it.
    #[arg(long, help_heading = "Memory")]
    merge: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum TaskName {
    Lm,
    Classify,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ScheduleName {
    Constant,
    Linear,
    Cosine,
}

impl Options {
    /// Refuses a trace that would replace another file of the run.
    pub(crate) fn require_distinct(&self) -> Outcome {
        let Some(trace) = &self.trace else { return Ok(()) };
        let written =
            ["checkpoint.safetensors", "model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"];
        let written =
            written.into_iter().chain(["adapter_model.safetensors", "adapter_config.json", "preprocessor_config.json"]);
        let written = written.flat_map(|name| [&self.out, &self.model].map(|folder| folder.join(name)));
        let named = self.data.iter().chain(&self.validation).chain([&self.model, &self.out]);
        require_other_file("--trace", trace, named.cloned().chain(written))?;
        // The trace is opened before the run makes its folder.
        if trace.starts_with(&self.out) {
            std::fs::create_dir_all(&self.out).map_err(|cause| format!("{}: {cause}", self.out.display()))?;
        }
        Ok(())
    }

    fn settings(&self, cluster: &Cluster) -> FineTune {
        let mut run = FineTune::new(&self.model, "", &self.out);
        run.data.clone_from(&self.data);
        run.validation.clone_from(&self.validation);
        run.task = self.task.map(|task| match task {
            TaskName::Lm => Task::LanguageModeling,
            TaskName::Classify => Task::Classification,
        });
        run.text_column.clone_from(&self.text_column);
        run.pair_column.clone_from(&self.pair_column);
        run.label_column.clone_from(&self.label_column);
        run.prompt_column.clone_from(&self.prompt_column);
        run.completion_column.clone_from(&self.completion_column);
        run.plain_text = self.plain_text;
        run.quoting = !self.no_quoting;
        run.new_head = self.new_head;
        run.context = self.context;
        run.augment = self.augment;
        run.shuffle = !self.no_shuffle;
        run.devices.clone_from(&self.devices);
        run.cluster = cluster.clone();
        run.partition = self.partition;
        run.stall_limit = self.stall_limit;
        run.epochs = self.epochs;
        run.steps = self.steps;
        run.batch_size = self.batch_size;
        run.learning_rate = self.lr;
        run.schedule = match self.schedule {
            ScheduleName::Constant => ScheduleKind::Constant,
            ScheduleName::Linear => ScheduleKind::Linear,
            ScheduleName::Cosine => ScheduleKind::Cosine,
        };
        run.warmup = self.warmup;
        run.weight_decay = self.weight_decay;
        run.clip_norm = Some(self.clip_norm);
        run.seed = self.seed;
        run.dropout = !self.no_dropout;
        run.freeze_batch_norm = self.freeze_batch_norm;
        run.accumulate = self.accumulate;
        run.recompute = self.recompute;
        run.dtype = self.dtype;
        if let Some(rank) = self.lora {
            let lora = LoraOptions::new(rank).targets(&self.lora_targets);
            run.lora = Some(if let Some(alpha) = self.lora_alpha { lora.alpha(alpha) } else { lora });
        }
        run.quantize = self.quant;
        run.merge = self.merge;
        run.checkpoint_every = self.checkpoint_every;
        run.log = self.log.clone().or(run.log);
        run.catch_signals = true;
        run.progress_bar = !self.json;
        run
    }
}

/// What `--json` prints for a step.
#[derive(serde::Serialize)]
struct StepLine<'a> {
    step: u64,
    loss: f64,
    epoch: u64,
    rate: f64,
    learning_rate: f64,
    skipped: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    validation_loss: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    validation_accuracy: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    validation_perplexity: Option<f64>,
}

fn print(FineTuneProgress { step, epoch, validation, .. }: &FineTuneProgress) -> Outcome {
    let line = StepLine {
        step: step.number,
        loss: step.loss.into(),
        epoch: *epoch,
        rate: step.samples_per_second,
        learning_rate: step.learning_rate,
        skipped: step.skipped.as_deref(),
        validation_loss: validation.map(|validation| validation.loss),
        validation_accuracy: validation.and_then(|validation| validation.accuracy),
        validation_perplexity: validation.and_then(|validation| validation.perplexity),
    };
    Ok(writeln!(stdout(), "{}", serde_json::to_string(&line)?)?)
}

pub(crate) fn run(options: &Options, cluster: &Cluster, profiler: &Profiler) -> Outcome {
    // The recorder measures the peaks of the devices that are open. The run reports one that does not open.
    if options.flight.is_wanted() && cluster.size() == 1 {
        options.devices.iter().for_each(|&device| drop(consort::get_client(device)));
    }
    let recorder = options.flight.start(profiler, cluster.rank())?;
    let outcome = fine_tune(options, cluster);
    let has_failed = outcome.as_ref().is_err_and(|error| !error.is::<crate::train::Interrupted>());
    if let Some(recorder) =
        recorder.filter(|recorder| has_failed && recorder.snapshot().is_ok_and(|trace| !trace.is_empty()))
    {
        crate::flight::save(&recorder);
    }
    outcome
}

fn fine_tune(options: &Options, cluster: &Cluster) -> Outcome {
    // Ctrl-C also ends whatever reads our output, and that must not cost the checkpoint.
    let mut printed = Ok(());
    let summary = options.settings(cluster).run_with(|progress| {
        if options.json {
            printed = print(progress);
        }
        if printed.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    match summary.exit_code {
        Some(code) => Err(Interrupted(code).into()),
        None if summary.is_finished || printed.is_err() => printed,
        None => Err(Interrupted(1).into()),
    }
}
