//! Makes a step all or nothing, and prepares to take it again without the devices that have been lost.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::buffers::are_alike;
use super::cluster::Failure;
use super::replica::{Replica, buffers, set_buffers};
use super::verdict::ADVICE;
use super::{Batch, DataParallel, Step};
use crate::actors::Pending;
use crate::actors::unreported::{self, Caller};
use crate::devices::HostBuffer;
use crate::error::{Site, ensure, error};
use crate::nn::{Module, audited_clone};
use crate::{Device, Error, ErrorKind, Result, Tensor};

/// What a step needs in order to leave things as they were.
pub(super) struct Undo<M> {
    /// Each replica's buffers.
    pub buffers: Vec<Vec<Tensor>>,
    /// In elastic training. While these handles last, an update cannot overwrite the old state.
    replicas: Option<Vec<Replica<M>>>,
    communicators: usize,
    /// The calls that the step has made, whose failures its one error speaks for.
    pub calls: Vec<Range<Caller>>,
}

impl<M> Undo<M> {
    /// Whether the update itself can be taken back.
    pub(super) fn covers_update(&self) -> bool {
        self.replicas.is_some()
    }
}

/// A step that has failed.
pub(super) struct Setback {
    pub error: Error,
    /// It changed nothing, and may succeed on the devices that are left.
    pub is_worth_retrying: bool,
}

impl<M: Module + Clone> DataParallel<M> {
    pub(super) fn can_take_back_updates(&self) -> bool {
        self.elastic && self.partitioned.is_none()
    }

    pub(super) fn undo_point(&self) -> Undo<M> {
        Undo {
            buffers: self.replicas.iter().map(|replica| buffers(&replica.model)).collect(),
            replicas: self.can_take_back_updates().then(|| self.replicas.clone()),
            communicators: self.mesh.communicators(),
            calls: Vec::new(),
        }
    }

    /// Ends a step that failed. `was_taken` says whether any replica has been updated.
    pub(super) fn recover(&mut self, failure: Failure, undo: Undo<M>, was_taken: bool) -> Setback {
        let error = self.cluster().settle::<()>(Err(failure)).expect_err("it was given a failure");
        self.quieten(&undo.calls);
        let stands = was_taken && !undo.covers_update();
        match undo.replicas {
            Some(replicas) => self.replicas = replicas,
            None if !was_taken => self.restore_buffers(&undo.buffers),
            None => {}
        }
        // What a lost device does to the others says less than why it was lost.
        let error =
            self.replicas.iter().find_map(|replica| replica.client.loss()).cloned().map_or(error, Error::report);
        if stands {
            self.mark_damaged(&error);
        }
        self.mesh.drop_broken_nccl();
        self.share_damage();
        let is_worth_retrying = self.elastic && self.drop_lost(self.mesh.communicators() < undo.communicators);
        self.renew_views();
        if let Err(damage) = self.require_undamaged() {
            return Setback { error: damage, is_worth_retrying: false };
        }
        if stands {
            let error = Error::new(error.kind(), format!("the step was taken, but not on every replica: {error}"));
            return Setback { error, is_worth_retrying: false };
        }
        Setback { error: self.blame_unlisted(error), is_worth_retrying }
    }

    /// A layer that is left out of `module!` keeps its device and its dtype, so it fails beside those that do not.
    pub(super) fn blame_unlisted(&self, error: Error) -> Error {
        let is_suspect = matches!(error.kind(), ErrorKind::Device | ErrorKind::DType | ErrorKind::Autograd);
        match is_suspect.then(|| audited_clone(self.whole_model()).1).flatten() {
            Some(unlisted) => error.with_note(unlisted),
            None => error,
        }
    }

    /// The gradients were good and the old weights are gone, so the replicas that missed the update copy it.
    pub(super) fn catch_up(&mut self) -> Result<()> {
        while let Some(rank) = self.replicas.iter().position(|replica| replica.behind) {
            let source = self.replicas.iter().find(|replica| !replica.behind).expect("some replica took the update");
            self.replicas[rank] = self.replicas[rank].renewed(&source.model, &source.optimizer)?;
        }
        Ok(())
    }

    pub(super) fn unless_hopeless(&self, step: Step) -> Result<Step> {
        if let Some(cause) = &step.skipped {
            tracing::warn!(step = step.number, cause, "a step was skipped");
            let count = self.skipped;
            ensure!(
                count < self.skip_limit,
                NonFinite,
                "{} at step {}, and {count} in a row have been skipped{ADVICE}",
                cause.trim_end_matches(ADVICE),
                step.number
            );
        }
        Ok(step)
    }

    pub(super) fn restore_buffers(&self, values: &[Vec<Tensor>]) {
        self.replicas.iter().zip(values).for_each(|(replica, values)| set_buffers(&replica.model, values));
    }

    /// After a skipped step, puts back the buffers if the devices could not. Returns whether it had to.
    pub(super) fn restore_reshaped_buffers(&self, before: &[Vec<Tensor>]) -> bool {
        let now = self.replicas.iter().flat_map(|replica| buffers(&replica.model));
        let has_to = now.zip(before.iter().flatten()).any(|(new, old)| !are_alike(&new, old));
        if has_to {
            self.restore_buffers(before);
        }
        has_to
    }

    /// One error speaks for a step, so the same failure on other replicas must not surface in a later `sync`.
    pub(super) fn quieten(&self, calls: &[Range<Caller>]) {
        self.replicas.iter().for_each(|replica| drop(replica.client.memory()));
        calls.iter().for_each(unreported::settle);
    }

    /// A partitioned model is damaged on every rank if it is on any, as by a lost device.
    pub(super) fn share_damage(&mut self) {
        if let Some(loss) = self.replicas.iter().find_map(|replica| replica.client.loss()).cloned() {
            self.mark_damaged(&loss);
        }
        let Some(partitioned) = &self.partitioned else { return };
        let own = partitioned.damage.as_ref().map(|damage| (damage.kind(), damage.to_string()));
        let ranks = self.cluster().exchange("whether the model is whole", own).unwrap_or_default();
        if let Some((rank, Some((kind, cause)))) = ranks.into_iter().enumerate().find(|(_, damage)| damage.is_some()) {
            self.mark_damaged(&Error::new(kind, format!("on rank {rank}: {cause}")));
        }
    }

    /// Leaves out the devices that are lost, in elastic training. Returns whether the step is worth taking again:
    /// some rank has lost a device or its use of NCCL, and every rank has a device left.
    pub(super) fn drop_lost(&mut self, lost_nccl: bool) -> bool {
        let lost: Vec<_> = self
            .replicas
            .iter()
            .filter_map(|replica| Some((replica.device(), replica.client.loss()?.clone())))
            .collect();
        let own = Condition {
            has_device_left: lost.len() < self.replicas.len(),
            has_lost_device: !lost.is_empty(),
            has_lost_nccl: lost_nccl,
        };
        // If the ranks cannot be asked, the step's own error says why.
        let Ok(ranks) = self.cluster().exchange("whether to try again", own) else { return false };
        if ranks.iter().any(|rank| rank.has_lost_device) {
            self.share_damage();
        }
        if !ranks.iter().all(|rank| rank.has_device_left) {
            return false;
        }
        if !ranks.iter().any(|rank| rank.has_lost_device) {
            return ranks.iter().any(|rank| rank.has_lost_nccl);
        }
        let left = self.devices().iter().copied().filter(|device| lost.iter().all(|(lost, _)| lost != device));
        let mesh = self.mesh.reduced_to(left.collect());
        let Ok(mesh) = self.cluster().settle(mesh) else { return false };
        for (device, cause) in lost {
            tracing::warn!(%device, %cause, "a replica is lost; training goes on without it");
            cause.report();
            let number =
                self.replicas.iter().position(|replica| replica.device() == device).expect("it is a replica's");
            self.replicas.remove(number);
            self.partitioned.iter_mut().for_each(|partitioned| _ = partitioned.views.remove(number));
        }
        self.mesh = mesh;
        let shared = self.share_weights();
        self.cluster().settle(shared).is_ok()
    }
}

/// What an elastic rank tells the others after a failure.
#[derive(Serialize, Deserialize)]
struct Condition {
    has_device_left: bool,
    has_lost_device: bool,
    has_lost_nccl: bool,
}

/// A copy of a step's batches in host memory, since the device that is lost may be theirs. From a CPU it is free.
pub(super) struct Spare {
    coming: Vec<Pending<HostBuffer>>,
    copies: Vec<HostBuffer>,
}

impl Spare {
    pub(super) fn of(batches: &[impl Batch]) -> Self {
        let tensors = batches.iter().flat_map(super::batch::tensors);
        Self { coming: tensors.map(|tensor| tensor.request(Site::here("batch"))).collect(), copies: Vec::new() }
    }

    pub(super) fn rebuild<B: Batch>(&mut self, batches: &[B], device: Device) -> Result<Vec<B>> {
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
