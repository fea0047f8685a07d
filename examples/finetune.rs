//! Fine-tunes GPT-2 on a text file, over any devices, and writes a folder that `transformers` loads. It shows
//! `FineTune` with an optimizer and a report of its own; `consort finetune` has the rest.
//!
//!     cargo run --release --example finetune -- book.txt --out book-gpt2 --devices cpu:0,cpu:1
//!
//! Stop it at any time. The same command goes on from its last checkpoint.

use std::io::{Write, stderr, stdout};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use clap::builder::RangedU64ValueParser as Whole;
use consort::models::{FineTune, Task};
use consort::profile::Recording;
use consort::train::{AdamW, Cluster, Optimizer, ParamGroup, Schedule};
use consort::{DType, Device};

/// Fine-tunes GPT-2 on a text file.
#[derive(Parser)]
struct Options {
    /// The text to learn.
    text: PathBuf,
    /// A name on the Hugging Face hub, or a folder with config.json, tokenizer.json and model.safetensors.
    #[arg(long, default_value = "distilbert/distilgpt2")]
    model: String,
    /// The folder for the fine-tuned model and the checkpoint.
    #[arg(long, default_value = "finetuned")]
    out: PathBuf,
    /// The devices that share each batch.
    #[arg(long, value_name = "A,B,...", value_delimiter = ',', default_value = "auto")]
    devices: Vec<Device>,
    /// Passes over the text.
    #[arg(long, default_value_t = 1)]
    epochs: u64,
    /// The step to stop at, however many epochs that takes.
    #[arg(long)]
    steps: Option<u64>,
    /// Rows in a batch, over all devices.
    #[arg(long, default_value_t = 8, value_parser = Whole::<usize>::new().range(1..))]
    batch_size: usize,
    /// Works through each batch in this many parts, which takes less memory.
    #[arg(long, default_value_t = 1, value_parser = Whole::<usize>::new().range(1..))]
    accumulate: usize,
    /// Tokens in a row.
    #[arg(long, default_value_t = 128, value_parser = Whole::<usize>::new().range(2..))]
    context: usize,
    /// AdamW's highest learning rate. After the warm-up it falls along a cosine, to a tenth.
    #[arg(long, default_value_t = 5e-5)]
    lr: f64,
    /// Steps over which the learning rate rises.
    #[arg(long, default_value_t = 10)]
    warmup: u64,
    /// The seed of the shuffling and of dropout.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Take the rows in the text's order.
    #[arg(long)]
    no_shuffle: bool,
    /// Turn the model's dropout off.
    #[arg(long)]
    no_dropout: bool,
    /// Compute in bf16, with f32 master weights.
    #[arg(long)]
    bf16: bool,
    /// The steps between checkpoints.
    #[arg(long, default_value_t = 100, value_parser = Whole::<u64>::new().range(1..))]
    checkpoint_every: u64,
    /// Print a line of JSON for each step, instead of a progress bar.
    #[arg(long)]
    json: bool,
    /// Record what the devices do, for `consort profile` or Perfetto.
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

fn settings(options: &Options, cluster: &Cluster) -> FineTune {
    let mut run = FineTune::new(&options.model, &options.text, &options.out);
    run.task = Some(Task::LanguageModeling);
    run.plain_text = true;
    run.devices.clone_from(&options.devices);
    run.cluster = cluster.clone();
    run.epochs = options.epochs;
    run.steps = options.steps;
    run.batch_size = options.batch_size;
    run.accumulate = options.accumulate;
    run.context = Some(options.context);
    run.seed = options.seed;
    run.shuffle = !options.no_shuffle;
    run.dropout = !options.no_dropout;
    run.dtype = if options.bf16 { DType::BF16 } else { DType::F32 };
    run.checkpoint_every = options.checkpoint_every;
    run.log = None;
    run.catch_signals = true;
    run.progress_bar = !options.json;
    let Options { lr, warmup, .. } = *options;
    run.set_optimizer(move |steps| {
        Optimizer::new(AdamW::new(lr))
            .group(ParamGroup::new(|name| name.ends_with(".bias") || name.contains("ln_")).weight_decay(0.0))
            .schedule(Schedule::default().warmup(warmup).cosine(steps, 0.1))
            .clip_norm(1.0)
    });
    run
}

fn run(options: &Options, cluster: &Cluster) -> consort::Result<ExitCode> {
    let recording = options.trace.as_ref().map(consort::profile::to_file).transpose()?.map(|own| own.across(cluster));
    let summary = settings(options, cluster).run_with(|progress| {
        let step = &progress.step;
        let line = serde_json::json!({"step": step.number, "loss": step.loss, "skipped": step.skipped});
        if options.json && writeln!(stdout(), "{line}").is_err() {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    })?;
    recording.map(Recording::finish).transpose()?;
    Ok(if summary.is_finished { ExitCode::SUCCESS } else { summary.exit_code.unwrap_or(1).into() })
}

fn main() -> ExitCode {
    let options = Options::parse();
    let cluster = Cluster::current();
    let outcome = cluster.clone().and_then(|cluster| run(&options, &cluster));
    outcome.unwrap_or_else(|error| {
        let _ = writeln!(stderr(), "error: {error}");
        ExitCode::FAILURE
    })
}
