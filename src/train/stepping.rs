//! The order of a data-parallel step: queue its passes, queue its update, and learn how it went.
//!
//! At most one update is unconfirmed at a time. A deferred step queues its passes behind that update, and confirms it
//! before queueing its own. So a failure never has a later update on top of it, and the devices always have work.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Instant;

use tracing::{Instrument, Span};

use super::cluster::Failure;
use super::gradients::Gradients;
use super::objective::Objective;
use super::partition::Partitioned;
use super::recovery::{Setback, Spare, Undo};
use super::tally::{Tally, Totals};
use super::timing::{self, Stamps};
use super::updates::Updates;
use super::verdict::ADVICE;
use super::{Batch, DataParallel, Step};
use crate::actors::context;
use crate::error::{Site, ensure};
use crate::nn::Module;
use crate::tensor::on_behalf_of;
use crate::warning::warn_once;
use crate::{DType, Result};

const MISWEIGHTED: &str = "weights its shards by their rows, but its loss includes a cross-entropy whose labels are \
                           ignored unevenly, so the result may depend on the devices; return `Loss::counted` or \
                           `Loss::weighted` to say what the loss is a mean over";

/// A step that has not been returned to the caller.
pub(super) enum Deferred<M> {
    Running(Box<Running<M>>),
    Finished(Step),
}

/// A step whose passes have been queued. They change nothing.
struct Passes<M> {
    gradients: Gradients,
    undo: Undo<M>,
    started: Instant,
    site: Site,
}

/// A step whose update has been queued too.
pub(super) struct Running<M> {
    updates: Updates,
    tally: Tally,
    stamps: Vec<Stamps>,
    learning_rate: f64,
    undo: Undo<M>,
    started: Instant,
    site: Site,
}

/// A step that has been taken.
struct Taken {
    step: Step,
    /// The host had to put some replica's weights or buffers right, or has changed the loss scale, so passes that
    /// were queued meanwhile are stale.
    was_amended: bool,
}

impl<M: Module + Clone> DataParallel<M> {
    pub(super) fn take_step<B: Batch>(
        &mut self,
        batches: &[B],
        mut objective: impl Objective<M, B>,
        site: Site,
    ) -> Result<Step> {
        self.finish_deferred()?;
        let _span = self.span().entered();
        let mut retries = Retries::new(self.can_take_back_updates(), batches);
        loop {
            let outcome = self.start(batches, &mut retries, &mut objective, site).and_then(|()| self.conclude());
            if let Some(taken) = retries.judge(outcome)? {
                return self.unless_hopeless(taken.step);
            }
        }
    }

    pub(super) async fn take_step_async<B: Batch>(
        &mut self,
        batches: &[B],
        mut objective: impl Objective<M, B>,
        site: Site,
    ) -> Result<Step> {
        self.await_receipts().await;
        self.finish_deferred()?;
        let span = self.span();
        let attempts = async {
            let mut retries = Retries::new(self.can_take_back_updates(), batches);
            loop {
                let started = self.start(batches, &mut retries, &mut objective, site);
                self.await_receipts().await;
                if let Some(taken) = retries.judge(started.and_then(|()| self.conclude()))? {
                    return self.unless_hopeless(taken.step);
                }
            }
        };
        attempts.instrument(span).await
    }

    pub(super) fn defer_step<B: Batch>(
        &mut self,
        batches: &[B],
        mut objective: impl Objective<M, B>,
        site: Site,
    ) -> Result<Option<Step>> {
        if self.elastic || self.cluster().size() > 1 {
            let previous = self.finish_deferred()?;
            let outcome = self.take_step(batches, objective, site);
            self.deferred = outcome.as_ref().ok().or(previous.as_ref()).cloned().map(Deferred::Finished);
            return outcome.map(|_| previous);
        }
        let _span = self.span().entered();
        loop {
            // If the passes fail, the step before may be the cause, through its buffers.
            let passes = self.queue_passes(batches, &mut objective, site).map_err(|setback| setback.error);
            if self.is_running() {
                let is_stale = self.conclude().map_err(|setback| setback.error).and_then(|taken| {
                    self.deferred = Some(Deferred::Finished(self.unless_hopeless(taken.step)?));
                    Ok(taken.was_amended)
                });
                if !matches!(is_stale, Ok(false)) {
                    passes.iter().for_each(|passes| self.quieten(&passes.undo.calls));
                    is_stale?;
                    continue;
                }
            }
            let passes = passes?;
            // The schedule has moved on since the passes were queued.
            self.replicas[0].optimizer.check_settings().inspect_err(|_| self.quieten(&passes.undo.calls))?;
            let previous = self.finish_deferred()?;
            self.queue_update(passes);
            return Ok(previous);
        }
    }

    pub(super) fn finish_deferred(&mut self) -> Result<Option<Step>> {
        if self.is_running() {
            let taken = self.conclude().map_err(|setback| setback.error)?;
            return self.unless_hopeless(taken.step).map(Some);
        }
        Ok(if let Some(Deferred::Finished(step)) = self.deferred.take() { Some(step) } else { None })
    }

    pub(super) fn require_finished(&self) -> Result<()> {
        ensure!(!self.is_running(), Invalid, "a deferred step is under way; call `finish_step` first");
        Ok(())
    }

    fn is_running(&self) -> bool {
        matches!(self.deferred, Some(Deferred::Running(_)))
    }

    /// How many steps come before the next one.
    pub(super) fn steps_queued(&self) -> u64 {
        self.steps + u64::from(self.is_running())
    }

    fn span(&self) -> Span {
        tracing::debug_span!("step", number = self.steps_queued() + 1)
    }

    async fn await_receipts(&mut self) {
        if let Some(Deferred::Running(running)) = &mut self.deferred {
            for update in &running.updates.own {
                let _ = update.receipt.get().await;
            }
        }
    }

    /// Queues a whole step.
    fn start<B: Batch>(
        &mut self,
        batches: &[B],
        retries: &mut Retries,
        objective: &mut impl Objective<M, B>,
        site: Site,
    ) -> Result<(), Setback> {
        let spare = retries.spare.as_mut().filter(|_| retries.has_failed);
        let rescued = spare.map(|spare| spare.rebuild(batches, self.replicas[0].device())).transpose();
        let rescued = rescued.map_err(|error| self.recover(error.into(), self.undo_point(), false))?;
        let passes = self.queue_passes(rescued.as_deref().unwrap_or(batches), objective, site)?;
        self.queue_update(passes);
        Ok(())
    }

    fn queue_passes<B: Batch>(
        &mut self,
        batches: &[B],
        objective: &mut impl Objective<M, B>,
        site: Site,
    ) -> Result<Passes<M>, Setback> {
        let (started, first_call) = (Instant::now(), context::caller());
        on_behalf_of(site, || self.share_buffer_edits());
        let caught_up = self.require_undamaged().and_then(|()| self.catch_up());
        let mut undo = self.undo_point();
        let gradients = caught_up
            .map_err(Failure::from)
            .and_then(|()| on_behalf_of(site, || self.gradients(batches, objective, &undo.buffers, site)));
        undo.calls.push(first_call..context::caller());
        match gradients {
            Ok(gradients) => {
                self.restore_buffers(&undo.buffers);
                self.all_weights = gradients.closings.iter().flat_map(|rank| &rank.weights).copied().collect();
                self.stops |= gradients.closings.iter().any(|rank| rank.wants_stop);
                Ok(Passes { gradients, undo, started, site })
            }
            Err(failure) => Err(self.recover(failure, undo, false)),
        }
    }

    fn queue_update(&mut self, Passes { gradients, mut undo, started, site }: Passes<M>) {
        let _span = tracing::debug_span!("update").entered();
        let Gradients { tally, replicas, stamps, .. } = gradients;
        let (first_call, learning_rate) = (context::caller(), self.replicas[0].optimizer.learning_rate());
        self.partitioned.iter_mut().for_each(Partitioned::drop_views);
        // `CONSORT_CHECK=panic` can unwind from here, and the trainer must get its views back even then.
        let updates = catch_unwind(AssertUnwindSafe(|| on_behalf_of(site, || self.queue_updates(replicas, site))));
        let updates = updates.unwrap_or_else(|panic| {
            self.renew_views();
            resume_unwind(panic)
        });
        undo.calls.push(first_call..context::caller());
        let running = Running { updates, tally, stamps, learning_rate, undo, started, site };
        self.deferred = Some(Deferred::Running(Box::new(running)));
        self.renew_views();
    }

    /// Waits for the step that is running, and counts it if any replica has taken it.
    fn conclude(&mut self) -> Result<Taken, Setback> {
        let Some(Deferred::Running(running)) = self.deferred.take() else { unreachable!("a step is running") };
        let Running { updates, tally, stamps, learning_rate, mut undo, started, site } = *running;
        let (updates, all_have_updated) = updates.wait(site);
        let replicas = self.replicas.iter_mut().zip(&updates);
        let verdicts: Vec<_> = replicas.map(|(replica, update)| replica.optimizer.confirm(update)).collect();
        let began = started.max(self.idle_since);
        self.idle_since = updates.iter().map(|update| update.receipt.time()).fold(began, Instant::max);

        // Elastic and partitioned training need every replica's update, and other training any.
        let needs_all = self.elastic || self.partitioned.is_some();
        let verdict = verdicts.iter().find(|verdict| verdict.is_err() == needs_all).unwrap_or(&verdicts[0]);
        let totals = verdict.clone().and_then(|verdict| tally.totals(&verdict[1..]));
        let Totals { loss, weight, grad_norm, skipped, is_misweighted } = match totals {
            Ok(totals) => totals,
            Err(error) => {
                let is_torn = self.partitioned.is_some() && verdicts.iter().flatten().any(|verdict| verdict[0] >= 0.0);
                return Err(self.recover(error.into(), undo, is_torn));
            }
        };
        for (replica, verdict) in self.replicas.iter_mut().zip(&verdicts) {
            if let Err(error) = verdict {
                tracing::warn!(device = %replica.device(), %error, "a replica missed its update; copying it from another");
                replica.behind = true;
            }
        }
        let had_to_catch_up = verdicts.iter().any(Result::is_err);
        if had_to_catch_up {
            self.quieten(&undo.calls);
        }
        let had_to_restore = skipped.is_some() && self.restore_reshaped_buffers(&undo.buffers);
        let first_call = context::caller();
        let ending = self.catch_up().map_err(Failure::from).and_then(|()| match all_have_updated {
            true => Ok(()),
            false => self.cluster().exchange("the end of a step", ()).map(drop),
        });
        // A loss that is not finite owes nothing to the scale.
        let has_overflowed = skipped.is_some() && loss.is_finite() && tally.loss_factor > 1.0;
        if ending.is_ok() || !undo.covers_update() {
            self.count_step(skipped.is_some(), has_overflowed);
        }
        if let Err(failure) = ending {
            undo.calls.push(first_call..context::caller());
            return Err(self.recover(failure, undo, true));
        }

        if is_misweighted {
            warn_once(site.location.to_string(), || format!("the step at {} {MISWEIGHTED}", site.location));
        }
        let skipped = skipped.map(|cause| match has_overflowed {
            true => format!("{cause} in f16 with a loss scale of {}, so the scale is halved", tally.loss_factor),
            false => cause + ADVICE,
        });

        let times = timing::read(stamps, [began, self.idle_since], self.steps, site);
        let slowest = (0..times.passes.len()).max_by_key(|&rank| times.passes[rank].1).unwrap_or(0);
        if self.measured {
            self.replicas
                .iter_mut()
                .zip(times.passes)
                .for_each(|(replica, (rows, time))| replica.share.learn(rows, time));
        }
        let step = Step {
            number: self.steps,
            loss,
            weight,
            grad_norm,
            learning_rate,
            skipped,
            samples_per_second: tally.rows as f64 / (self.idle_since - began).as_secs_f64(),
            communication: times.communication,
            slowest: self.replicas[slowest].device(),
        };
        Ok(Taken { step, was_amended: had_to_catch_up || had_to_restore || self.loss_factor() != tally.loss_factor })
    }

    fn count_step(&mut self, was_skipped: bool, has_overflowed: bool) {
        self.steps += 1;
        if has_overflowed {
            self.loss_scale.halve();
        } else if was_skipped {
            self.skipped += 1;
        } else {
            self.skipped = 0;
            if self.dtype == Some(DType::F16) {
                self.loss_scale.count_step();
            }
        }
    }
}

/// What an elastic step keeps from one attempt to the next.
struct Retries {
    spare: Option<Spare>,
    has_failed: bool,
}

impl Retries {
    fn new(may_retry: bool, batches: &[impl Batch]) -> Self {
        Self { spare: may_retry.then(|| Spare::of(batches)), has_failed: false }
    }

    /// An attempt's result, or `None` if there is to be another.
    fn judge(&mut self, outcome: Result<Taken, Setback>) -> Result<Option<Taken>> {
        self.has_failed = outcome.is_err();
        outcome.map(Some).or_else(|setback| if setback.is_worth_retrying { Ok(None) } else { Err(setback.error) })
    }
}

impl<M> fmt::Debug for Deferred<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Running(_) => f.write_str("Running"),
            Self::Finished(step) => step.fmt(f),
        }
    }
}
