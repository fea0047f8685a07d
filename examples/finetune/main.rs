//! Fine-tunes GPT-2 on a text file, over any devices, and writes a folder that `transformers` loads.
//!
//!     cargo run --release --example finetune -- book.txt --out book-gpt2 --devices cpu:0,cpu:1
//!
//! Stop it at any time. The same command goes on from its last checkpoint.

mod corpus;
#[path = "../support/files.rs"]
mod files;
mod gpt2;
mod source;

use std::io::{Write, stderr, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use clap::builder::RangedU64ValueParser as Whole;
use consort::profile::Recording;
use consort::train::{
    AdamW, Checkpoints, Cluster, DataLoader, DataParallel, Interrupt, Optimizer, ParamGroup, Position, Schedule, Step,
};
use consort::{DType, Device, Tensor};
use corpus::Corpus;
use gpt2::Gpt2;
use indicatif::{ProgressBar, ProgressStyle};
use source::Source;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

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

fn loader(options: &Options, corpus: Corpus) -> Outcome<DataLoader<Tensor>> {
    let collate = |rows: Vec<Vec<i64>>, _: &_| {
        Ok(Tensor::from_vec(rows.concat(), [rows.len(), rows[0].len()], Device::default()))
    };
    let loader = DataLoader::new(corpus, options.batch_size, collate)?;
    Ok(if options.no_shuffle { loader } else { loader.shuffle(options.seed) })
}

fn trainer(options: &Options, source: &Source, steps: u64) -> Outcome<DataParallel<Gpt2>> {
    let config = if options.no_dropout { source.config.clone().without_dropout() } else { source.config.clone() };
    let optimizer = Optimizer::new(AdamW::new(options.lr))
        .group(ParamGroup::new(|name| name.ends_with(".bias") || name.contains("ln_")).weight_decay(0.0))
        .schedule(Schedule::default().warmup(options.warmup).cosine(steps, 0.1))
        .clip_norm(1.0);
    let model = source.model(&config, options.devices[0])?;
    consort::seed(options.seed);
    let trainer = DataParallel::new(model, optimizer, &options.devices)?;
    Ok(if options.bf16 { trainer.compute_dtype(DType::BF16)? } else { trainer })
}

fn run(options: &Options, cluster: &Cluster) -> Outcome<ExitCode> {
    // Before anything is downloaded.
    std::fs::metadata(&options.text).map_err(|cause| files::at(&options.text, cause))?;
    let (source, leads) = (Source::find(&options.model)?, cluster.rank() == 0);
    if options.context > source.config.n_positions {
        return Err(format!("--context is past the model's {} positions", source.config.n_positions).into());
    }
    let corpus = Corpus::read(&options.text, &source.tokenizer()?, options.context)?;
    leads.then(|| source.prepare(&options.out)).transpose()?;
    let text = format!("{} on {} in batches of {}", options.model, corpus.fingerprint(), options.batch_size);
    let mut loader = loader(options, corpus)?;
    let steps = options.steps.unwrap_or(options.epochs.saturating_mul(loader.batches_per_epoch() as u64));
    cluster.require_same("the data", format!("{text}\n{:?}\ndropout {}", loader.position(), !options.no_dropout))?;
    let recording = options.trace.as_ref().map(consort::profile::to_file).transpose()?.map(|own| own.across(cluster));
    let mut trainer = trainer(options, &source, steps)?.across(cluster)?;

    let (mut checkpoints, interrupt) = (Checkpoints::new(&options.out), Interrupt::catch()?);
    if let Some((saved_text, position)) = checkpoints.resume::<_, (String, Position)>(&mut trainer)? {
        if saved_text != text {
            return Err(files::at(
                &options.out,
                format!("its checkpoint is of {saved_text}, not {text}; name another --out"),
            )
            .into());
        }
        loader.seek(position).map_err(|cause| files::at(&options.out, cause))?;
        leads.then(|| writeln!(stderr(), "resuming after step {}", trainer.steps())).transpose()?;
    }
    let bar = if leads && !options.json { ProgressBar::new(steps) } else { ProgressBar::hidden() };
    let bar = bar.with_style(ProgressStyle::with_template("{bar:32} step {pos}/{len}  {msg}  {eta} left")?);
    let bar = bar.with_position(trainer.steps());
    let report = |step: Step| {
        bar.set_message(format!(
            "loss {:.3}  {:.0} tokens/s",
            step.loss,
            step.samples_per_second * options.context as f64
        ));
        bar.inc(1);
        if leads && options.json {
            let line = serde_json::json!({"step": step.number, "loss": step.loss, "skipped": step.skipped});
            return writeln!(stdout(), "{line}");
        }
        step.skipped.iter().for_each(|cause| bar.println(format!("step {} is skipped: {cause}", step.number)));
        Ok(())
    };

    // Each step is queued while the one before it still runs.
    let (mut queued, mut stopped) = (trainer.steps(), false);
    while queued < steps && !stopped {
        let Some(batch) = loader.next().transpose()? else { break };
        let parts = batch.chunk(options.accumulate, 0);
        let previous = trainer.step_accumulating_deferred(&parts, |model, shard| model.loss(&shard.batch))?;
        let mut reported = previous.map_or(Ok(()), report);
        queued += 1;
        stopped = cluster.any(interrupt.exit_code().is_some())?;
        // Ctrl-C also ends whatever reads our output, and that must not cost the save.
        if stopped || reported.is_err() || queued == steps || queued.is_multiple_of(options.checkpoint_every) {
            reported = reported.and(trainer.finish_step()?.map_or(Ok(()), report));
            checkpoints.save(&trainer, &(&text, loader.position()))?;
        }
        reported?;
    }
    trainer.finish_step()?.map_or(Ok(()), report)?;
    bar.finish_and_clear();
    checkpoints.wait()?;
    recording.map(Recording::finish).transpose()?;
    if leads && stopped {
        writeln!(stderr(), "interrupted; step {} is saved, and the same command goes on from it", trainer.steps())?;
    } else if leads {
        source.write(trainer.model(), &options.out)?;
        writeln!(stderr(), "wrote {} at step {}", options.out.display(), trainer.steps())?;
    }
    Ok(if stopped { interrupt.exit_code().unwrap_or(1).into() } else { ExitCode::SUCCESS })
}

fn main() -> ExitCode {
    let (options, cluster) = (Options::parse(), Cluster::current());
    let outcome = cluster.clone().map_err(Into::into).and_then(|cluster| run(&options, &cluster));
    outcome.unwrap_or_else(|error| {
        let _ = writeln!(stderr(), "error: {error}");
        ExitCode::FAILURE
    })
}
