//! `consort train`.

use std::io::{Write, stderr, stdout};
use std::path::{Path, PathBuf};
use std::time::Instant;

use consort::train::{AdamW, DataParallel};
use consort::{DType, Device, Generator, Tensor};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use crate::Outcome;
use crate::dataset::Dataset;
use crate::models::{Classifier, Cnn, Mlp};

/// The digits are few, so they take more passes than a data set from a folder.
const DIGIT_EPOCHS: usize = 40;
const FOLDER_EPOCHS: usize = 3;
const EVALUATION_BATCH: usize = 256;
const MAX_DEVICES: usize = 1024;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Model {
    /// Three linear layers.
    Mlp,
    /// Two convolutions, then two linear layers.
    Cnn,
}

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub(crate) struct Options {
    /// A folder with the four IDX files of MNIST or a relative, gzipped or not [default: the built-in UCI digits]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// The model, which is sized to the images.
    #[arg(long, value_enum, default_value = "mlp")]
    model: Model,
    /// The devices that share each batch.
    #[arg(long, value_name = "A,B,...", value_delimiter = ',', default_value = "cpu:0,cpu:1")]
    devices: Vec<Device>,
    /// Passes over the data [default: 40 for the digits, 3 with --data]
    #[arg(long, value_name = "N")]
    epochs: Option<usize>,
    /// The step to stop at, however many epochs that takes.
    #[arg(long, value_name = "N")]
    steps: Option<usize>,
    /// Rows in each step, over all devices.
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = batch_size)]
    batch_size: usize,
    /// AdamW's learning rate.
    #[arg(long, value_name = "X", default_value_t = 1e-3)]
    lr: f64,
    /// The seed of the initial weights and of the shuffling.
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Take the images in the order of the files.
    #[arg(long)]
    no_shuffle: bool,
    /// Start from the weights in this safetensors file.
    #[arg(long, value_name = "FILE")]
    init: Option<PathBuf>,
    /// Write the trained weights to this safetensors file.
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Print a line of JSON for each step, then one for the result.
    #[arg(long)]
    json: bool,
}

fn batch_size(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&size| size > 0).ok_or("the batch size must be a whole number, at least 1")
}

pub(crate) fn run(options: &Options) -> Outcome {
    if options.devices.len() > MAX_DEVICES {
        return Err(format!("{} devices are more than the limit of {MAX_DEVICES}", options.devices.len()).into());
    }
    for &device in &options.devices {
        consort::get_client(device)?;
    }
    options.save.as_deref().map(check_writable).transpose()?;
    let data = match &options.data {
        Some(folder) => Dataset::read(folder, Device::default())?,
        None => Dataset::digits(Device::default())?,
    };
    match options.model {
        Model::Mlp => train::<Mlp>(options, &data),
        Model::Cnn => train::<Cnn>(options, &data),
    }
}

/// Finds out before training, rather than after, that the weights could not be saved.
fn check_writable(path: &Path) -> Outcome {
    let refuse = |cause: &str| format!("cannot save to {}: {cause}", path.display());
    if path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator) {
        return Err(refuse("it is a folder").into());
    }
    if path.exists() && !path.is_file() {
        return Err(refuse("it is not a regular file").into());
    }
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    if !folder.is_dir() {
        return Err(refuse(&format!("there is no folder {}", folder.display())).into());
    }
    tempfile::tempfile_in(folder).map(drop).map_err(|cause| refuse(&cause.to_string()).into())
}

fn train<M: Classifier>(options: &Options, data: &Dataset) -> Outcome {
    let [height, width] = data.image;
    if height.min(width) < M::LEAST_SIZE {
        return Err(
            format!("the images are {height}x{width}, but this model needs at least {0}x{0}", M::LEAST_SIZE).into()
        );
    }
    consort::seed(options.seed);
    let mut model = M::new(data.image, data.classes, options.devices[0]);
    options.init.as_ref().map(|path| model.load(path)).transpose()?;
    let mut trainer = DataParallel::new(model, AdamW::new(options.lr), &options.devices)?;

    let devices: Vec<String> = options.devices.iter().map(Device::to_string).collect();
    if !options.json {
        writeln!(stderr(), "training on {} images of {height}x{width}, over {}", data.train.len(), devices.join(", "))?;
    }
    let start = Instant::now();
    let (steps, samples) = fit(&mut trainer, options, data)?;
    let seconds = start.elapsed().as_secs_f64();
    for (name, weights) in trainer.model().parameters() {
        if !weights.abs().lt(f32::INFINITY).all_all().item::<bool>()? {
            return Err(format!("{name} is not finite after step {steps}; {}", remedy(steps)).into());
        }
    }
    options.save.as_ref().map(|path| trainer.model().save(path)).transpose()?;

    let (accuracy, rate, tested) =
        (accuracy(&trainer, data)?, samples as f64 / seconds.max(f64::MIN_POSITIVE), data.test.len());
    if options.json {
        writeln!(
            stdout(),
            "{}",
            json!({"accuracy": accuracy, "samples_per_second": rate, "steps": steps, "seconds": seconds, "devices": devices})
        )?;
    } else {
        let percent = 100.0 * accuracy;
        writeln!(
            stdout(),
            "accuracy {percent:.2}% on {tested} held-out images; step {steps} reached in {seconds:.2} s, {rate:.0} samples/s"
        )?;
    }
    Ok(())
}

/// What to do about numbers that are not finite after this many updates.
fn remedy(updates: usize) -> &'static str {
    if updates == 0 { "check the --init weights" } else { "try a smaller --lr" }
}

fn logits(model: &impl Classifier, images: &Tensor, data: &Dataset) -> Tensor {
    model.logits(&(images.unsqueeze(1).cast(DType::F32) / data.white))
}

/// Returns the number of steps taken and of samples seen.
fn fit<M: Classifier>(trainer: &mut DataParallel<M>, options: &Options, data: &Dataset) -> Outcome<(usize, usize)> {
    let (rows, device) = (data.train.len(), data.train.images.device());
    let epochs = options.epochs.unwrap_or(if options.data.is_some() { FOLDER_EPOCHS } else { DIGIT_EPOCHS });
    let per_epoch = rows.div_ceil(options.batch_size);
    let steps = options.steps.unwrap_or(epochs.saturating_mul(per_epoch));
    // A stream apart from that of the weights.
    let shuffler = Generator::new(!options.seed);
    let progress = if options.json { ProgressBar::hidden() } else { ProgressBar::new(steps as u64) };
    progress.set_style(ProgressStyle::with_template("{bar:32} step {pos}/{len}  {msg}  {eta} left")?);
    let (mut order, mut samples) = (Tensor::arange(0, rows, 1, device), 0);
    for step in 1..=steps {
        let (epoch, first) = ((step - 1) / per_epoch + 1, (step - 1) % per_epoch * options.batch_size);
        if first == 0 && !options.no_shuffle {
            order = shuffler.randperm(rows, device);
        }
        let chosen = order.narrow(0, first, options.batch_size.min(rows - first));
        let report = trainer.step(&data.train.select(&chosen), |model, shard| {
            let (images, labels) = &shard.batch;
            logits(model, images, data).cross_entropy(labels)
        })?;
        if !report.loss.is_finite() {
            return Err(format!("the loss is {} at step {step}; {}", report.loss, remedy(step - 1)).into());
        }
        samples += chosen.numel();
        progress.set_message(format!("epoch {epoch}  loss {:.4}", report.loss));
        progress.inc(1);
        if options.json {
            writeln!(stdout(), "{}", json!({"step": step, "loss": report.loss, "epoch": epoch}))?;
        }
    }
    progress.finish_and_clear();
    Ok((steps, samples))
}

fn accuracy<M: Classifier>(trainer: &DataParallel<M>, data: &Dataset) -> Outcome<f64> {
    let mut correct = 0;
    for batch in
        data.test.images.split(EVALUATION_BATCH, 0).into_iter().zip(data.test.labels.split(EVALUATION_BATCH, 0))
    {
        let hits = trainer.evaluate(&batch, |model, shard| {
            let (images, labels) = &shard.batch;
            logits(model, images, data).argmax(1).eq(labels)
        })?;
        correct += hits.sum_all().item::<i64>()?;
    }
    Ok(correct as f64 / data.test.len() as f64)
}
