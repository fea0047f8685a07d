//! What a run shows: its progress bar, its lines of JSON and its log.

use std::io::{Write, stderr, stdout};

use consort::models::small::Classifier;
use consort::nn::Module;
use consort::train::{Cluster, DataParallel, Step, SummaryWriter};
use consort::{Device, ErrorKind};
use indicatif::{ProgressBar, ProgressStyle};

use super::Options;
use super::validation::{Validation, validate};
use crate::Outcome;
use crate::dataset::Dataset;

/// What to do about numbers that are not finite after this many updates.
pub(super) fn remedy(updates: u64) -> &'static str {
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
    #[serde(flatten)]
    validation: Option<Validation>,
}

/// What the user sees of the run.
pub(super) struct Report {
    speaks: bool,
    json: bool,
    pub bar: ProgressBar,
    log: Option<SummaryWriter>,
    devices: Vec<Device>,
    /// The steps that were not skipped.
    pub updates: u64,
    /// That of the step that is to be reported next.
    pub epoch: u64,
    /// The validation to report with the next step.
    validation: Option<Validation>,
    /// Ctrl-C also ends whatever reads our output, and that must not cost the save.
    pub written: Outcome,
}

impl Report {
    pub(super) fn new(
        options: &Options,
        cluster: &Cluster,
        trainer: &DataParallel<Classifier>,
        data: &Dataset,
        planned: u64,
    ) -> Outcome<Self> {
        let (speaks, json, done) = (cluster.rank() == 0, options.json, trainer.steps());
        let bar = if speaks && !json { ProgressBar::new(planned) } else { ProgressBar::hidden() };
        let bar = bar
            .with_style(ProgressStyle::with_template("{bar:32} step {pos}/{len}  {msg}  {eta} left")?)
            .with_position(done);
        let devices = trainer.devices().to_vec();
        let mut log = options.log.as_ref().filter(|_| speaks).map(SummaryWriter::new).transpose()?;
        log.iter_mut().filter(|_| done > 0).try_for_each(|log| log.purge_from(done + 1))?;
        let report =
            Self { speaks, json, bar, log, devices, updates: done, epoch: 0, validation: None, written: Ok(()) };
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

    pub(super) fn note(&self, text: &str) -> Outcome {
        if self.speaks { Ok(self.bar.suspend(|| writeln!(stderr(), "{text}"))?) } else { Ok(()) }
    }

    /// Reports that training has gone back to a checkpoint.
    pub(super) fn rewind(&mut self, trainer: &DataParallel<Classifier>, cause: &consort::Error) -> Outcome {
        let done = trainer.steps();
        self.devices = trainer.devices().to_vec();
        self.updates = self.updates.min(done);
        self.bar.set_position(done);
        self.log.iter_mut().try_for_each(|log| log.purge_from(done + 1))?;
        self.note(&format!("{cause}\ngoing on from the checkpoint of step {done}"))
    }

    /// Reports a step that has finished, or returns its error.
    pub(super) fn outcome(&mut self, outcome: consort::Result<Option<Step>>, devices: &[Device]) -> Outcome {
        match outcome {
            Ok(Some(step)) if self.written.is_ok() => self.written = self.step(&step, devices),
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::NonFinite => Err(format!("{error}; {}", remedy(self.updates)))?,
            Err(error) => Err(error)?,
        }
        Ok(())
    }

    /// Reports an epoch's last step, with a validation if there is data for one, and logs the weights.
    pub(super) fn end_of_epoch(
        &mut self,
        last: consort::Result<Option<Step>>,
        trainer: &DataParallel<Classifier>,
        data: Option<&Dataset>,
    ) -> Outcome {
        let mut examine = || {
            self.validation = data.filter(|_| self.speaks).map(|data| validate(trainer, data)).transpose()?;
            let Some(log) = &mut self.log else { return Ok(()) };
            let mut weights = trainer.model().parameters().into_iter();
            weights
                .try_for_each(|(name, weights)| log.add_histogram(&format!("weights/{name}"), weights, trainer.steps()))
        };
        let examined: consort::Result<()> = if last.is_ok() { trainer.with_whole_model(|_| examine()) } else { Ok(()) };
        self.outcome(last, trainer.devices())?;
        match examined {
            // The next step, or the end of the run, deals with these.
            Err(error) if matches!(error.kind(), ErrorKind::DeviceLost | ErrorKind::Device | ErrorKind::NonFinite) => {
                self.note(&format!("the end of epoch {} is not fully reported: {error}", self.epoch))?;
            }
            Err(error) if self.written.is_ok() => self.written = Err(error.into()),
            _ => {}
        }
        Ok(())
    }

    fn step(&mut self, step: &Step, devices: &[Device]) -> Outcome {
        let epoch = self.epoch;
        let validation = self.validation.take();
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
                validation,
            };
            writeln!(stdout(), "{}", serde_json::to_string(&line)?)?;
        } else if let Some(Validation { loss, accuracy }) = validation {
            self.note(&format!("epoch {epoch}: validation loss {loss:.4}, accuracy {:.2}%", 100.0 * accuracy))?;
        }
        let scalars = [
            ("train/loss", Some(step.loss.into())),
            ("train/learning_rate", Some(step.learning_rate)),
            ("train/samples_per_second", Some(step.samples_per_second)),
            ("train/grad_norm", step.grad_norm),
            ("validation/loss", validation.map(|validation| validation.loss)),
            ("validation/accuracy", validation.map(|validation| validation.accuracy)),
        ];
        for (tag, value) in scalars {
            self.log.as_mut().zip(value).map(|(log, value)| log.add_scalar(tag, value, step.number)).transpose()?;
        }
        Ok(())
    }
}
