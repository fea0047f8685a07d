//! The training loop: resuming, steps, validation, checkpoints and signals.

use super::data::Data;
use super::description::{Description, Difference};
use super::optimizer::optimizer;
use super::output::Output;
use super::plan::{self, Plan};
use super::report::{Report, Watch, note};
use super::trained::{Rows, Trained};
use super::{FineTune, FineTuneProgress, FineTuneReport, Validation};
use crate::models::Pretrained;
use crate::models::errors::in_file;
use crate::train::{Checkpoints, DataLoader, DataParallel, Interrupt, Partition, Portion, Position, Shard};
use crate::{DType, Error, ErrorKind, Result};

pub(super) fn run(run: &FineTune, watch: Watch) -> Result<FineTuneReport> {
    train(run, watch).map_err(|error| match error.kind() {
        ErrorKind::OutOfMemory => Error::new(error.kind(), format!("{error}\n{}", ways_to_save_memory(run))),
        ErrorKind::NonFinite => Error::new(error.kind(), format!("{error}; try a smaller --lr")),
        _ => error,
    })
}

/// The flags that would help, and that the run does not have yet.
fn ways_to_save_memory(run: &FineTune) -> String {
    let has_images = run.data.iter().any(|path| path.is_dir());
    let rows = run.batch_size.div_ceil(run.accumulate).div_ceil(run.devices.len());
    let accumulate = format!("--accumulate {}, for the same results", (2 * run.accumulate).min(run.batch_size));
    let ways = [
        (rows > 1, accumulate.as_str()),
        (!run.recompute, "--recompute, for the same results"),
        (
            run.partition != Partition::All && run.devices.len() * run.cluster.size() > 1,
            "--partition all, for the same results",
        ),
        (run.dtype == DType::F32, "--dtype bf16"),
        (rows > 1, "a smaller --batch-size"),
        (!has_images, "a smaller --context"),
        (run.lora.is_none() && !has_images, "--lora 8"),
        (run.lora.is_some() && run.quantize.is_none(), "--quant q8_0"),
        (true, "a smaller model"),
    ];
    let open: Vec<&str> = ways.into_iter().filter(|(helps, _)| *helps).map(|(_, way)| way).collect();
    format!("to use less memory, try {}", open.join("; "))
}

fn train(run: &FineTune, watch: Watch) -> Result<FineTuneReport> {
    run.check()?;
    let pretrained = Pretrained::find(&run.model)?;
    plan::check(run, &pretrained)?;
    let output = Output::prepare(run, &pretrained)?;
    let Plan { model, identity, data, validation } = Plan::new(run, pretrained)?;

    let steps = run.steps.unwrap_or(run.epochs.saturating_mul(data.len().div_ceil(run.batch_size) as u64));
    let description = Description::new(run, identity, data.fingerprint.clone());
    let order = run.shuffle.then_some(run.seed);
    let plan = (steps, run.accumulate, run.checkpoint_every, run.validation.len(), order);
    run.cluster.require_same("the run", format!("{}\n--partition {}\n{plan:?}", description.text(), run.partition))?;

    crate::seed(run.seed);
    let mut trainer =
        DataParallel::partitioned(model, optimizer(run, steps), &run.devices, run.partition, &run.cluster)?;
    if run.dtype != DType::F32 {
        trainer = trainer.compute_dtype(run.dtype)?;
    }
    let trainer = run.stall_limit.into_iter().try_fold(trainer, DataParallel::stall_limit)?;
    let loader = order.into_iter().fold(data.training_loader(run, trainer.rank_share())?, DataLoader::shuffle);
    let checkpoints = Checkpoints::new(&run.out).trainable_only();
    let mut training = Training { run, trainer, loader, validation, checkpoints, description };
    let summary = match training.resume(steps)? {
        Some(done) if done >= steps => {
            note(run, &format!("nothing is left to train: step {done} is saved; raise --epochs or --steps to go on"));
            training.without_steps(false)?
        }
        None if steps == 0 => training.without_steps(true)?,
        done => {
            let devices = run.devices.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
            note(run, &format!("training on {} up to step {steps}, over {devices}", data.summary));
            if let Some(done) = done {
                note(run, &format!("resuming after step {done}"));
            }
            training.fit(steps, watch)?
        }
    };
    if !summary.is_finished {
        note(run, &format!("interrupted; step {} is saved, and the same command goes on from it", summary.steps));
    } else if run.partition != Partition::None {
        training.trainer.with_whole_model(|trainer| output.write(run, trainer.model(), summary.steps))?;
    } else {
        let model = training.trainer.model().clone();
        drop(training.trainer);
        output.write(run, &model, summary.steps)?;
    }
    Ok(summary)
}

struct Training<'a> {
    run: &'a FineTune,
    trainer: DataParallel<Trained>,
    loader: DataLoader<Vec<Portion<Rows>>>,
    validation: Option<Data>,
    checkpoints: Checkpoints,
    description: Description,
}

impl Training<'_> {
    /// Returns the checkpoint's step, if there is one. The run is to have `steps` in all.
    fn resume(&mut self, steps: u64) -> Result<Option<u64>> {
        let run = self.run;
        let refuse = |cause: &dyn std::fmt::Display| {
            in_file(&run.out, format!("its checkpoint is of another run: {cause}; name another --out"))
        };
        let resumed = self.checkpoints.resume::<_, (String, Position)>(&mut self.trainer).map_err(|error| {
            let is_misfit = error.to_string().contains("it is of another model");
            if is_misfit { refuse(&"its model, head or adapter has other weights") } else { error }
        });
        let Some((saved, position)) = resumed? else { return Ok(None) };
        let done = self.trainer.steps();
        match self.description.compare(&saved, run) {
            Some(Difference::OtherRun(cause)) => return Err(refuse(&cause)),
            Some(Difference::Settings(then)) if done >= steps => {
                return Err(refuse(&format!("it has ended, with {then}")));
            }
            Some(Difference::Settings(then)) => {
                note(run, &format!("the settings have changed; up to step {done} they were {then}"))
            }
            None => {}
        }
        self.loader.seek(position).map_err(|cause| refuse(&cause))?;
        Ok(Some(done))
    }

    fn save(&mut self) -> Result<()> {
        self.checkpoints.save(&self.trainer, &(self.description.text(), self.loader.position()))
    }

    /// Ends a run that has no step to take. A new one gets a checkpoint, so that it can be continued.
    fn without_steps(&mut self, is_new: bool) -> Result<FineTuneReport> {
        if is_new {
            self.save()?;
            self.checkpoints.wait()?;
        }
        let validation = self.validate(&|| false)?;
        if let Some(validation) = validation {
            note(self.run, &validation.to_string());
        }
        Ok(FineTuneReport { steps: self.trainer.steps(), validation, is_finished: true, exit_code: None })
    }

    fn fit(&mut self, steps: u64, watch: Watch) -> Result<FineTuneReport> {
        let run = self.run;
        let interrupt = run.catch_signals.then(Interrupt::catch).transpose()?;
        let exit_code = || interrupt.as_ref().and_then(Interrupt::exit_code);
        let mut report = Report::new(run, watch, self.trainer.steps(), steps)?;
        let mut queued = self.trainer.steps();
        // The epoch of the step that was queued last.
        let mut epoch = 0;
        let mut stops = false;
        // Each step is queued while the one before it still runs.
        while queued < steps && !stops {
            let next_epoch = self.loader.position().epoch + 1;
            let Some(parts) = self.loader.next().transpose()? else { break };
            if let Some(step) =
                self.trainer.step_accumulating_deferred(&parts, |model, shard| model.loss(&shard.batch))?
            {
                report.step(&FineTuneProgress { step, epoch, validation: None });
            }
            queued += 1;
            epoch = next_epoch;
            if report.wants_stop || exit_code().is_some() {
                self.trainer.request_stop();
            }
            stops = self.trainer.should_stop();
            let saves = stops || queued == steps || queued.is_multiple_of(run.checkpoint_every);
            let validates =
                self.validation.is_some() && !stops && (queued == steps || self.loader.position().epoch == epoch);
            if !saves && !validates {
                continue;
            }
            let Some(step) = self.trainer.finish_step()? else { continue };
            // Single steps may be skipped, but a run must not end with weights that give no finite loss.
            if queued == steps && step.skipped.is_some() && !step.loss.is_finite() {
                return Err(Error::new(ErrorKind::NonFinite, format!("the loss of the last step is {}", step.loss)));
            }
            if saves {
                self.save()?;
            }
            let validation = if validates { self.validate(&|| exit_code().is_some())? } else { None };
            report.step(&FineTuneProgress { step, epoch, validation });
        }
        self.checkpoints.wait()?;
        let is_finished = queued >= steps;
        Ok(FineTuneReport {
            steps: queued,
            validation: report.validation,
            is_finished,
            exit_code: exit_code().filter(|_| !is_finished),
        })
    }

    /// Gives nothing if there is no data for it, on other ranks than the first, or once `is_interrupted`.
    fn validate(&self, is_interrupted: &dyn Fn() -> bool) -> Result<Option<Validation>> {
        let Some(data) = &self.validation else { return Ok(None) };
        let leads = self.run.cluster.rank() == 0;
        self.trainer.with_whole_model(|_| if leads { self.measure(data, is_interrupted) } else { Ok(None) })
    }

    fn measure(&self, data: &Data, is_interrupted: &dyn Fn() -> bool) -> Result<Option<Validation>> {
        let mut sums = [0.0; 2];
        let mut weight = 0;
        for batch in data.loader(self.run.batch_size.div_ceil(self.run.accumulate))?.epochs(1) {
            if is_interrupted() {
                return Ok(None);
            }
            let batch = batch?;
            let measured =
                self.trainer.evaluate(&batch, |model: &Trained, shard: &Shard<Rows>| model.measure(&shard.batch))?;
            sums.iter_mut().zip(measured.sum(0).to_vec::<f32>()?).for_each(|(sum, part)| *sum += f64::from(part));
            weight += batch.weight();
        }
        let [loss, accuracy] = sums.map(|sum| sum / weight as f64);
        let models_language = matches!(self.trainer.model(), Trained::Language(_));
        let accuracy = data.has_classes().then_some(accuracy);
        Ok(Some(Validation { loss, accuracy, perplexity: models_language.then(|| loss.exp()) }))
    }
}
