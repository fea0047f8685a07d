//! The training loop: batches, progress, checkpoints and signals.

use std::fmt;
use std::time::{Duration, Instant};

use consort::models::small::Classifier;
use consort::nn::Module;
use consort::train::{Checkpoints, Cluster, DataLoader, DataParallel, Interrupt, Position};
use consort::{ErrorKind, Tensor};

use super::report::{Report, remedy};
use super::{Options, fingerprint, logits};
use crate::Outcome;
use crate::dataset::Dataset;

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
pub(super) fn fit(
    trainer: &mut DataParallel<Classifier>,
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
    let mut between_epochs = Duration::ZERO;
    while queued < options.steps.unwrap_or(u64::MAX) && stop.is_none() && report.written.is_ok() {
        let epoch = loader.position().epoch + 1;
        let Some(batch) = loader.next().transpose()? else { break };
        let previous = trainer
            .step_deferred(&batch, |model, shard| logits(model, &shard.batch.0, data).cross_entropy(&shard.batch.1));
        report.outcome(previous, trainer.devices())?;
        (queued, report.epoch) = (queued + 1, epoch);
        samples += batch.1.numel();
        let is_due = checkpoints.is_some() && queued.is_multiple_of(options.checkpoint_every);
        if loader.position().epoch == epoch && (options.validate || options.log.is_some()) {
            let last = trainer.finish_step();
            let pause = Instant::now();
            report.end_of_epoch(last, trainer, options.validate.then_some(data))?;
            between_epochs += pause.elapsed();
        } else if is_due || trainer.steps() == queued {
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
    let seconds = (start.elapsed() - between_epochs).as_secs_f64();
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
fn require_finite(trainer: &DataParallel<Classifier>, updates: u64) -> Outcome {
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
