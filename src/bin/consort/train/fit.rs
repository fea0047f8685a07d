//! The training loop: batches, progress, checkpoints and signals.

use std::fmt;
use std::time::{Duration, Instant};

use consort::ErrorKind;
use consort::models::small::Classifier;
use consort::nn::Module;
use consort::train::{Checkpoints, Cluster, DataLoader, DataParallel, Interrupt, Partition, Position};

use super::report::{Report, remedy};
use super::{Options, fingerprint, logits};
use crate::Outcome;
use crate::dataset::Dataset;

/// The digits are few, so they take more passes than a data set from a folder.
const DIGIT_EPOCHS: u64 = 40;
const FOLDER_EPOCHS: u64 = 3;
/// How often an elastic run goes back to one checkpoint. A failure that comes again and again is no accident.
const MAX_REWINDS: u32 = 8;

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
    let is_partitioned = options.partition != Partition::None;
    // An elastic run must have a checkpoint to go back to.
    let rewinds = options.elastic && is_partitioned;
    if let Some(checkpoints) = &mut checkpoints
        && !resume(checkpoints, trainer, &mut loader, &images, options)?
        && rewinds
    {
        checkpoints.save(trainer, &(&images, loader.position()))?;
    }
    let planned = options.steps.unwrap_or(epochs.saturating_mul(loader.batches_per_epoch() as u64));
    let mut report = Report::new(options, cluster, trainer, data, planned)?;

    let (start, mut samples, mut saved, mut stop) = (Instant::now(), 0, trainer.steps(), None);
    // Each step is queued while the one before it still runs.
    let mut queued = trainer.steps();
    let mut between_epochs = Duration::ZERO;
    let mut rewinds_left = MAX_REWINDS;
    while queued < options.steps.unwrap_or(u64::MAX) && !trainer.should_stop() {
        let epoch = loader.position().epoch + 1;
        let Some(rows) = loader.next().transpose()? else { break };
        let batch = trainer.rank_share().load(rows.len(), |own| Ok(data.train.rows(&rows[own])))?;
        let previous = trainer
            .step_deferred(&batch, |model, shard| logits(model, &shard.batch.0, data).cross_entropy(&shard.batch.1));
        if let (Err(cause), Some(checkpoints)) = (&previous, &mut checkpoints)
            && rewinds
            && rewinds_left > 0
            && trainer.needs_resume()
        {
            rewinds_left -= 1;
            match resume(checkpoints, trainer, &mut loader, &images, options) {
                Ok(true) => report.rewind(trainer, cause)?,
                Ok(false) => return Err(format!("{cause}\nthere is no checkpoint to go back to").into()),
                Err(refusal) => {
                    return Err(format!("{cause}\ngoing back to the checkpoint has failed: {refusal}").into());
                }
            }
            (queued, saved) = (trainer.steps(), trainer.steps());
            continue;
        }
        report.outcome(previous, trainer.devices())?;
        (queued, report.epoch) = (queued + 1, epoch);
        samples += rows.len();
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
            // A partitioned save checks each piece where it lies.
            if !is_partitioned {
                require_finite(trainer, report.updates)?;
            }
            checkpoints.save(trainer, &(&images, loader.position()))?;
            (saved, rewinds_left) = (queued, MAX_REWINDS);
        }
        let exit_code = interrupt.as_ref().and_then(Interrupt::exit_code);
        if exit_code.is_some() || report.written.is_err() {
            trainer.request_stop();
        }
        // With no signal and no error of its own, this rank stops for another's.
        stop = exit_code.or(report.written.is_ok().then_some(1)).filter(|_| trainer.should_stop());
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

/// Restores the trainer and the position in the data, and returns whether there was a checkpoint.
fn resume(
    checkpoints: &mut Checkpoints,
    trainer: &mut DataParallel<Classifier>,
    loader: &mut DataLoader<Vec<usize>>,
    images: &str,
    options: &Options,
) -> Outcome<bool> {
    let Some((saved_images, position)) = checkpoints.resume::<_, (String, Position)>(trainer)? else {
        return Ok(false);
    };
    let folder = options.checkpoint.clone().unwrap_or_default();
    let refuse = |cause: &dyn fmt::Display| format!("{} is of another run: {cause}", folder.display());
    loader.seek(position).map_err(|cause| refuse(&cause))?;
    if saved_images != images {
        return Err(refuse(&format!("it was trained on {saved_images}, not on {images}")).into());
    }
    Ok(true)
}

/// The numbers of each batch's rows.
fn loader(options: &Options, data: &Dataset) -> Outcome<DataLoader<Vec<usize>>> {
    let loader = DataLoader::new(0..data.train.len(), options.batch_size, |rows, _: &_| Ok(rows))?;
    // A thread for so little would only take a core from the replicas.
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
