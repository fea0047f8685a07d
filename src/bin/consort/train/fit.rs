//! The training loop: batches, progress, checkpoints and signals.

use std::fmt;
use std::io::{Write, stderr, stdout};
use std::time::Instant;

use consort::train::{Checkpoints, Cluster, DataLoader, DataParallel, Interrupt, Position, Step};
use consort::{Device, ErrorKind, Tensor};
use indicatif::{ProgressBar, ProgressStyle};

use super::{Options, fingerprint, logits};
use crate::Outcome;
use crate::dataset::Dataset;
use crate::models::Classifier;

/// The digits are few, so they take more passes than a data set from a folder.
const DIGIT_EPOCHS: u64 = 40;
const FOLDER_EPOCHS: u64 = 3;

/// A signal has ended the run. It holds the exit code.
#[derive(Debug)]
pub(crate) struct Interrupted(pub u8);

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}

/// Returns the number of samples seen, and the seconds that took.
pub(super) fn fit<M: Classifier>(
    trainer: &mut DataParallel<M>,
    options: &Options,
    data: &Dataset,
    cluster: &Cluster,
) -> Outcome<(usize, f64)> {
    let epochs = options.epochs.unwrap_or(if options.data.is_some() { FOLDER_EPOCHS } else { DIGIT_EPOCHS });
    let mut loader = loader(options, data)?.epochs(if options.steps.is_some() { u64::MAX } else { epochs });
    let mut checkpoints = options.checkpoint.as_ref().map(Checkpoints::new);
    let interrupt = (checkpoints.is_some() || options.trace.is_some()).then(Interrupt::catch).transpose()?;
    let images = checkpoints.as_ref().map(|_| fingerprint(data)).transpose()?.unwrap_or_default();
    if let Some((checkpoints, folder)) = checkpoints.as_mut().zip(options.checkpoint.as_ref())
        && let Some((saved_images, position)) = checkpoints.resume::<_, (String, Position)>(trainer)?
    {
        let refuse = |cause: &dyn fmt::Display| format!("{} is of another run: {cause}", folder.display());
        loader.seek(position).map_err(|cause| refuse(&cause))?;
        if saved_images != images {
            return Err(refuse(&format!("it was trained on {saved_images}, not on {images}")).into());
        }
    }
    let planned = options.steps.unwrap_or(epochs.saturating_mul(loader.batches_per_epoch() as u64));
    let mut report = Report::new(options, cluster, trainer, data, planned)?;

    let (start, mut samples, mut saved, mut stop) = (Instant::now(), 0, trainer.steps(), None);
    // Each step is queued while the one before it still runs.
    let mut queued = trainer.steps();
    while queued < options.steps.unwrap_or(u64::MAX) && stop.is_none() && report.written.is_ok() {
        let epoch = loader.position().epoch + 1;
        let Some(batch) = loader.next().transpose()? else { break };
        let previous = trainer
            .step_deferred(&batch, |model, shard| logits(model, &shard.batch.0, data).cross_entropy(&shard.batch.1));
        report.outcome(previous, trainer.devices())?;
        (queued, report.epoch) = (queued + 1, epoch);
        samples += batch.1.numel();
        let is_due = checkpoints.is_some() && queued.is_multiple_of(options.checkpoint_every);
        if is_due || trainer.steps() == queued {
            report.outcome(trainer.finish_step(), trainer.devices())?;
        }
        if let Some(checkpoints) = checkpoints.as_mut().filter(|_| is_due) {
            require_finite(trainer, report.updates)?;
            checkpoints.save(trainer, &(&images, loader.position()))?;
            saved = queued;
        }
        if let Some(interrupt) = &interrupt {
            stop = cluster.any(interrupt.exit_code().is_some())?.then(|| interrupt.exit_code().unwrap_or(1));
        }
    }
    report.outcome(trainer.finish_step(), trainer.devices())?;
    let seconds = start.elapsed().as_secs_f64();
    report.bar.finish_and_clear();
    require_finite(trainer, report.updates)?;
    if let Some(checkpoints) = &mut checkpoints {
        if saved != trainer.steps() {
            checkpoints.save(trainer, &(&images, loader.position()))?;
        }
        checkpoints.wait()?;
    }
    let Some(code) = stop else { return report.written.map(|()| (samples, seconds)) };
    let step = trainer.steps();
    // After SIGHUP there may be no terminal to tell.
    let _ = report.note(&match checkpoints {
        Some(_) => format!("interrupted; step {step} is saved, and the same command goes on from it"),
        None => format!("interrupted after step {step}"),
    });
    Err(Interrupted(code).into())
}

fn loader(options: &Options, data: &Dataset) -> Outcome<DataLoader<(Tensor, Tensor)>> {
    let split = data.train.clone();
    let loader = DataLoader::new(0..split.len(), options.batch_size, move |rows: Vec<usize>, _: &_| {
        let rows: Vec<i64> = rows.into_iter().map(|row| row as i64).collect();
        Ok(split.select(&Tensor::from_slice(&rows, [rows.len()], split.images.device())))
    })?;
    // A batch is two operations, which an actor runs: a thread for them would only take a core from the replicas.
    Ok(if options.no_shuffle { loader } else { loader.shuffle(options.seed) }.workers(0))
}

/// Weights that an update has spoilt are never saved.
fn require_finite<M: Classifier>(trainer: &DataParallel<M>, updates: u64) -> Outcome {
    let spoilt = || -> consort::Result<Option<String>> {
        for (name, weights) in trainer.model().parameters() {
            if !weights.abs().lt(f32::INFINITY).all_all().item::<bool>()? {
                return Ok(Some(name));
            }
        }
        Ok(None)
    };
    // If a device has just been lost, `model` now gives another replica.
    match spoilt().or_else(|error| if error.kind() == ErrorKind::DeviceLost { spoilt() } else { Err(error) })? {
        Some(name) => Err(format!("{name} is not finite after step {}; {}", trainer.steps(), remedy(updates)).into()),
        None => Ok(()),
    }
}

/// What to do about numbers that are not finite after this many updates.
fn remedy(updates: u64) -> &'static str {
    if updates == 0 { "check the --init weights" } else { "try a smaller --lr" }
}

/// What `--json` prints for a step.
#[derive(serde::Serialize)]
struct StepLine<'a> {
    step: u64,
    loss: f64,
    epoch: u64,
    rate: f64,
    communication_seconds: f64,
    slowest: Device,
    skipped: Option<&'a str>,
}

/// What the user sees of the run.
struct Report {
    speaks: bool,
    json: bool,
    bar: ProgressBar,
    devices: Vec<Device>,
    /// The steps that were not skipped.
    updates: u64,
    /// That of the step that is to be reported next.
    epoch: u64,
    /// Ctrl-C also ends whatever reads our output, and that must not cost the save.
    written: Outcome,
}

impl Report {
    fn new<M: Classifier>(
        options: &Options,
        cluster: &Cluster,
        trainer: &DataParallel<M>,
        data: &Dataset,
        planned: u64,
    ) -> Outcome<Self> {
        let (speaks, json, done) = (cluster.rank() == 0, options.json, trainer.steps());
        let bar = if speaks && !json { ProgressBar::new(planned) } else { ProgressBar::hidden() };
        let bar = bar
            .with_style(ProgressStyle::with_template("{bar:32} step {pos}/{len}  {msg}  {eta} left")?)
            .with_position(done);
        let devices = trainer.devices().to_vec();
        let report = Self { speaks, json, bar, devices, updates: done, epoch: 0, written: Ok(()) };
        if !json {
            let ([height, width], count) = (data.image, data.train.len());
            let devices = report.devices.iter().map(Device::to_string).collect::<Vec<_>>().join(", ");
            let ranks =
                if cluster.size() > 1 { format!(" and {} more ranks", cluster.size() - 1) } else { String::new() };
            report.note(&format!("training on {count} images of {height}x{width}, over {devices}{ranks}"))?;
        }
        if done > 0 {
            report.note(&format!("resuming after step {done}"))?;
        }
        Ok(report)
    }

    fn note(&self, text: &str) -> Outcome {
        if self.speaks { Ok(self.bar.suspend(|| writeln!(stderr(), "{text}"))?) } else { Ok(()) }
    }

    /// Reports a step that has finished, or returns its error.
    fn outcome(&mut self, outcome: consort::Result<Option<Step>>, devices: &[Device]) -> Outcome {
        match outcome {
            Ok(Some(step)) if self.written.is_ok() => self.written = self.step(&step, devices),
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::NonFinite => Err(format!("{error}; {}", remedy(self.updates)))?,
            Err(error) => Err(error)?,
        }
        Ok(())
    }

    fn step(&mut self, step: &Step, devices: &[Device]) -> Outcome {
        let epoch = self.epoch;
        for lost in self.devices.extract_if(.., |device| !devices.contains(device)).collect::<Vec<_>>() {
            self.bar.suspend(|| writeln!(stderr(), "{lost} was lost at step {}; going on without it", step.number))?;
        }
        match &step.skipped {
            Some(cause) => self.note(&format!("step {} is skipped: {cause}", step.number))?,
            None => self.updates += 1,
        }
        self.bar.set_message(format!("epoch {epoch}  loss {:.4}", step.loss));
        self.bar.inc(1);
        if self.json && self.speaks {
            let line = StepLine {
                step: step.number,
                loss: step.loss.into(),
                epoch,
                rate: step.samples_per_second,
                communication_seconds: step.communication.as_secs_f64(),
                slowest: step.slowest,
                skipped: step.skipped.as_deref(),
            };
            writeln!(stdout(), "{}", serde_json::to_string(&line)?)?;
        }
        Ok(())
    }
}
