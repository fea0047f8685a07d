//! Makes a step all or nothing, and takes it again without the devices that have been lost.

use std::time::Instant;

use super::cluster::Failure;
use super::gradients::Gradients;
use super::norm::Finding;
use super::replica::{Replica, buffers, set_buffers};
use super::{Batch, DataParallel, Group, IntoLoss, Shard, Step};
use crate::actors::unreported::{self, Caller};
use crate::actors::{Pending, context};
use crate::devices::HostBuffer;
use crate::error::{Site, ensure, error};
use crate::nn::Module;
use crate::{Device, Error, Result, Tensor};

impl<M: Module + Clone> DataParallel<M> {
    pub(super) fn take_step<B: Batch, L: IntoLoss>(
        &mut self,
        batches: &[B],
        mut loss: impl FnMut(&M, &Shard<B>) -> L,
        site: Site,
    ) -> Result<Step> {
        let _span = tracing::debug_span!("step", number = self.steps + 1).entered();
        let (started, mut spare, mut again) = (Instant::now(), self.elastic.then(|| Spare::of(batches)), false);
        loop {
            let (caller, steps, cluster) = (context::caller(), self.steps, self.cluster.clone());
            let had_nccl = self.group.uses_nccl();
            let caught_up = self.catch_up();
            let before: Vec<_> = self.replicas.iter().map(|replica| buffers(&replica.model)).collect();
            // While these handles last, an update cannot overwrite the old state.
            let kept = self.elastic.then(|| (self.replicas.clone(), self.skipped));
            let outcome = caught_up.map_err(Failure::from).and_then(|()| {
                let rescued =
                    spare.as_mut().filter(|_| again).map(|spare| spare.rebuild(batches, self.replicas[0].device()));
                let gradients =
                    self.gradients(rescued.transpose()?.as_deref().unwrap_or(batches), &mut loss, &before, site)?;
                let step = self.update(gradients, &before, started, caller)?;
                cluster.exchange("the end of a step", ()).map(|_| step)
            });
            let error = match cluster.settle(outcome) {
                Ok(step) => return self.unless_hopeless(step),
                Err(error) => error,
            };
            self.quieten(caller);
            match kept {
                Some(kept) => ((self.replicas, self.skipped), self.steps) = (kept, steps),
                None if self.steps == steps => self.restore_buffers(&before),
                None => {}
            }
            // What a lost device does to the others says less than why it was lost.
            let error =
                self.replicas.iter().find_map(|replica| replica.client.loss()).cloned().map_or(error, Error::report);
            again = self.drop_lost(had_nccl && !self.group.uses_nccl());
            if self.steps > steps {
                return Err(Error::new(error.kind(), format!("the step was taken, but not on every replica: {error}")));
            } else if !again {
                return Err(error);
            }
        }
    }

    /// Applies the gradients, and counts the step if any replica has.
    fn update(
        &mut self,
        gradients: Gradients,
        before: &[Vec<Tensor>],
        started: Instant,
        caller: Caller,
    ) -> Result<Step, Failure> {
        let Gradients { rows, loss, weight, finding, sums, buffers, times, communication } = gradients;
        let (_span, learning_rate) =
            (tracing::debug_span!("update").entered(), self.replicas[0].optimizer.learning_rate());
        let (grad_norm, skipped) = match finding {
            Finding::Finite(norm) => (norm, None),
            Finding::NotFinite(name) => (None, Some(format!("the gradient of {name} is not finite"))),
        };
        self.restore_buffers(if skipped.is_some() { before } else { &buffers });
        let updates =
            self.replicas.iter_mut().zip(sums).map(|(replica, sums)| replica.optimizer.queue(&mut replica.model, sums));
        let updates: Vec<_> = updates.collect();
        let outcomes: Vec<_> =
            self.replicas.iter_mut().zip(updates).map(|(replica, update)| replica.optimizer.confirm(update)).collect();
        if self.elastic || outcomes.iter().all(Result::is_err) {
            outcomes.iter().cloned().collect::<Result<()>>()?;
        }
        (self.steps, self.skipped) = (self.steps + 1, if skipped.is_some() { self.skipped + 1 } else { 0 });
        for (replica, outcome) in self.replicas.iter_mut().zip(&outcomes) {
            if let Err(error) = outcome {
                tracing::warn!(device = %replica.device(), %error, "a replica missed its update; copying it from another");
                replica.behind = true;
            }
        }
        if outcomes.iter().any(Result::is_err) {
            self.quieten(caller);
            self.catch_up()?;
        }

        let slowest = (0..times.len()).max_by_key(|&rank| times[rank].1).unwrap_or(0);
        if self.measured {
            self.replicas.iter_mut().zip(&times).for_each(|(replica, &(rows, time))| replica.share.learn(rows, time));
        }
        let (samples_per_second, slowest) =
            (rows as f64 / started.elapsed().as_secs_f64(), self.replicas[slowest].device());
        Ok(Step {
            number: self.steps,
            loss,
            weight,
            grad_norm,
            learning_rate,
            skipped,
            samples_per_second,
            communication,
            slowest,
        })
    }

    /// The gradients were good and the old weights are gone, so the replicas that missed the update copy it.
    fn catch_up(&mut self) -> Result<()> {
        while let Some(rank) = self.replicas.iter().position(|replica| replica.behind) {
            let source = self.replicas.iter().find(|replica| !replica.behind).expect("some replica took the update");
            self.replicas[rank] = self.replicas[rank].renewed(&source.model, &source.optimizer)?;
        }
        Ok(())
    }

    fn unless_hopeless(&self, step: Step) -> Result<Step> {
        if let Some(cause) = &step.skipped {
            tracing::warn!(step = step.number, cause, "a step was skipped");
            let count = self.skipped;
            ensure!(
                count < self.skip_limit,
                NonFinite,
                "{cause} at step {}, and {count} in a row have been skipped",
                step.number
            );
        }
        Ok(step)
    }

    fn restore_buffers(&self, values: &[Vec<Tensor>]) {
        self.replicas.iter().zip(values).for_each(|(replica, values)| set_buffers(&replica.model, values));
    }

    /// One error speaks for a step, so the same failure on other replicas must not surface in a later `sync`.
    fn quieten(&self, since: Caller) {
        self.replicas.iter().for_each(|replica| drop(replica.client.memory()));
        unreported::settle(since);
    }

    /// If training is elastic, leaves out the devices that are lost. Returns whether the step is worth taking again:
    /// some rank has lost a device or its use of NCCL, and every rank has a device left.
    fn drop_lost(&mut self, lost_nccl: bool) -> bool {
        let lost: Vec<_> =
            self.replicas.iter().filter_map(|replica| Some((replica.device(), replica.client.loss()?))).collect();
        let able = self.elastic && lost.len() < self.replicas.len();
        for &(device, cause) in lost.iter().filter(|_| able) {
            tracing::warn!(%device, %cause, "a replica is lost; training goes on without it");
            cause.clone().report();
            self.replicas.retain(|replica| replica.device() != device);
        }
        if self.replicas.len() < self.devices().len() {
            self.group = Group::of_started(self.replicas.iter().map(Replica::device).collect());
        }
        // If the ranks cannot be asked, the step's own error says why.
        let changed = lost_nccl || !lost.is_empty();
        let ranks = self.cluster.exchange("whether to try again", (able, changed)).unwrap_or_default();
        ranks.iter().all(|&(able, _)| able) && ranks.iter().any(|&(_, changed)| changed)
    }
}

/// A copy of a step's batches in host memory, since the device that is lost may be theirs. From a CPU it is free.
struct Spare {
    coming: Vec<Pending<HostBuffer>>,
    copies: Vec<HostBuffer>,
}

impl Spare {
    fn of(batches: &[impl Batch]) -> Self {
        let tensors = batches.iter().flat_map(super::batch::tensors);
        Self { coming: tensors.map(|tensor| tensor.request(Site::here("batch"))).collect(), copies: Vec::new() }
    }

    fn rebuild<B: Batch>(&mut self, batches: &[B], device: Device) -> Result<Vec<B>> {
        for copy in self.coming.drain(..) {
            self.copies
                .push(copy.wait().map_err(|cause| error!(DeviceLost, "the batch was lost with its device: {cause}"))?);
        }
        let mut copies = self.copies.iter();
        let mut upload = |old: &Tensor| {
            copies.next().map_or(old.clone(), |copy| Tensor::from_host(copy.clone(), old.spec(), device))
        };
        Ok(batches.iter().map(|batch| batch.map(&mut upload)).collect())
    }
}
