//! What a run shows: its notes, its progress bar and its log, and what its caller is told.

use std::fmt;
use std::io::{Write, stderr};
use std::ops::ControlFlow;

use indicatif::{ProgressBar, ProgressStyle};

use super::FineTune;
use crate::Result;
use crate::models::errors::invalid;
use crate::train::{Step, SummaryWriter};

/// How a model does on the validation data.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Validation {
    /// The mean loss of a row or, for a language model, of a token.
    pub loss: f64,
    /// The share of rows that get their class.
    pub accuracy: Option<f64>,
    /// A language model's perplexity, which is the exponential of the loss.
    pub perplexity: Option<f64>,
}

impl fmt::Display for Validation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "validation loss {:.4}", self.loss)?;
        if let Some(accuracy) = self.accuracy {
            write!(f, ", accuracy {:.2}%", 100.0 * accuracy)?;
        }
        self.perplexity.map_or(Ok(()), |perplexity| write!(f, ", perplexity {perplexity:.3}"))
    }
}

/// A step that has finished.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct FineTuneProgress {
    /// Its number, its loss and its rates.
    pub step: Step,
    /// The pass over the data that it belongs to, from 1.
    pub epoch: u64,
    /// After an epoch's last step and the run's, if there is data for it.
    pub validation: Option<Validation>,
}

/// How a run has ended.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct FineTuneReport {
    /// The steps that have been taken, with those before it was resumed.
    pub steps: u64,
    /// The last validation that this call made.
    pub validation: Option<Validation>,
    /// Whether it has reached its last step and saved the model. If not, the same settings go on from its checkpoint.
    pub is_finished: bool,
    /// If a signal has stopped it, the status that a shell expects the process to end with.
    pub exit_code: Option<u8>,
}

/// After SIGHUP there may be no terminal to tell, so a failure is ignored.
pub(super) fn note(run: &FineTune, text: &str) {
    if run.cluster.rank() == 0 {
        let _ = writeln!(stderr(), "{text}");
    }
}

pub(super) type Watch<'a> = &'a mut dyn FnMut(&FineTuneProgress) -> ControlFlow<()>;

pub(super) struct Report<'a> {
    run: &'a FineTune,
    watch: Watch<'a>,
    bar: ProgressBar,
    log: Option<SummaryWriter>,
    pub validation: Option<Validation>,
    pub wants_stop: bool,
}

impl<'a> Report<'a> {
    pub(super) fn new(run: &'a FineTune, watch: Watch<'a>, done: u64, steps: u64) -> Result<Self> {
        let leads = run.cluster.rank() == 0;
        let mut log = run.log.as_ref().filter(|_| leads).map(SummaryWriter::new).transpose()?;
        if let Some(log) = log.as_mut().filter(|_| done > 0) {
            log.purge_from(done + 1)?;
        }
        let style = ProgressStyle::with_template("{bar:32} step {pos}/{len}  {msg}  {eta} left").map_err(invalid)?;
        let bar = if leads && run.progress_bar { ProgressBar::new(steps) } else { ProgressBar::hidden() };
        let bar = bar.with_style(style).with_position(done);
        bar.reset_eta();
        Ok(Self { run, watch, bar, log, validation: None, wants_stop: false })
    }

    fn note(&self, text: &str) {
        self.bar.suspend(|| note(self.run, text));
    }

    pub(super) fn step(&mut self, progress: &FineTuneProgress) {
        let FineTuneProgress { step, epoch, validation } = progress;
        self.bar.set_message(format!("epoch {epoch}  loss {:.4}  {:.1} rows/s", step.loss, step.samples_per_second));
        self.bar.inc(1);
        if let Some(cause) = &step.skipped {
            self.note(&format!("step {} is skipped: {cause}", step.number));
        }
        if let Some(validation) = validation {
            self.note(&format!("step {}, epoch {epoch}: {validation}", step.number));
            self.validation = Some(*validation);
        }
        if let Err(error) = self.write_log(progress) {
            self.log = None;
            self.note(&format!("going on without the log: {error}"));
        }
        if self.run.cluster.rank() == 0 && !self.wants_stop {
            self.wants_stop = self.bar.suspend(|| (self.watch)(progress)).is_break();
        }
    }

    fn write_log(&mut self, FineTuneProgress { step, validation, .. }: &FineTuneProgress) -> Result<()> {
        let Some(log) = &mut self.log else { return Ok(()) };
        let scalars = [
            ("train/loss", Some(step.loss.into())),
            ("train/learning_rate", Some(step.learning_rate)),
            ("train/samples_per_second", Some(step.samples_per_second)),
            ("train/grad_norm", step.grad_norm),
            ("validation/loss", validation.map(|validation| validation.loss)),
            ("validation/accuracy", validation.and_then(|validation| validation.accuracy)),
            ("validation/perplexity", validation.and_then(|validation| validation.perplexity)),
        ];
        let mut known = scalars.into_iter().filter_map(|(tag, value)| Some((tag, value?)));
        known.try_for_each(|(tag, value)| log.add_scalar(tag, value, step.number))
    }
}

impl Drop for Report<'_> {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
