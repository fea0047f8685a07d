//! Queueing the replicas' updates so that all of them succeed or fail together, as far as that can be had.

use super::DataParallel;
use super::gradients::{Draws, ReplicaGradients};
use super::objective::alike_everywhere;
use super::optimizer::Queued;
use super::receipt::Receipt;
use super::replica::{Replica, set_buffers};
use super::verdict::nothing_of;
use crate::error::Site;
use crate::nn::Module;
use crate::ops::{Dims, Spec};
use crate::{DType, Generator, Tensor};

/// The updates of this process's replicas.
pub(super) struct Updates {
    pub own: Vec<Queued>,
    /// If each receipt in `own` also fails when another rank's update does: the receipts without that.
    plain_receipts: Option<Vec<Tensor>>,
}

impl Updates {
    /// Each replica's update with its own receipt, and whether the update is known to have succeeded on every rank. If it is
    /// not, the ranks must ask each other.
    pub(super) fn wait(mut self, site: Site) -> (Vec<Queued>, bool) {
        let Some(plain) = self.plain_receipts else { return (self.own, false) };
        let all_have_updated = self.own.iter().all(|update| update.receipt.wait().is_ok());
        if !all_have_updated {
            self.own.iter_mut().zip(&plain).for_each(|(update, plain)| update.receipt = Receipt::of(plain, site));
        }
        (self.own, all_have_updated)
    }
}

impl<M: Module + Clone> DataParallel<M> {
    pub(super) fn queue_updates(&mut self, mut gradients: Vec<ReplicaGradients>, site: Site) -> Updates {
        for (replica, own) in self.replicas.iter_mut().zip(&gradients) {
            replica.optimizer.forget_unconfirmed(&own.sums);
        }
        if self.partitioned.is_some() {
            self.rehearse(&mut gradients);
        }
        let generator = self.generator(Draws::Optimizer);
        let update = |(replica, own): (&mut Replica<M>, ReplicaGradients)| {
            set_buffers(&replica.model, &own.buffers);
            alike_everywhere(generator.clone(), || {
                replica.optimizer.enqueue(&mut replica.model, &own.sums, Some(&own.verdict))
            })
        };
        let updates = self.replicas.iter_mut().zip(gradients).map(update);
        // An elastic step ends with an exchange in any case, since a device may be lost after the last sum.
        if self.elastic || self.mesh.cluster.size() == 1 {
            let own = updates.map(|(receipt, params)| Queued::new(params, &receipt, site)).collect();
            return Updates { own, plain_receipts: None };
        }
        // One more small sum tells every rank of a failure, so that a good step needs no exchange at its end.
        let (receipts, params): (Vec<Tensor>, Vec<_>) = updates.unzip();
        let joined = self.all_or_none(&receipts, &receipts);
        let own = params.into_iter().zip(joined).map(|(params, receipt)| Queued::new(params, &receipt, site)).collect();
        Updates { own, plain_receipts: Some(receipts) }
    }

    /// Makes every verdict fail unless all devices can update their pieces, since none could catch up from another.
    fn rehearse(&mut self, gradients: &mut [ReplicaGradients]) {
        let mut rehearsals = Vec::new();
        for (number, ReplicaGradients { sums, verdict, .. }) in gradients.iter().enumerate() {
            let generator = self.generator(Draws::Optimizer);
            let Replica { model, optimizer, .. } = &mut self.replicas[number];
            optimizer.seed_of_pieces = Generator::mix(self.seed, (self.mesh.own().start + number) as u64);
            let rehearsal =
                alike_everywhere(generator, || optimizer.rehearsal(model, sums, verdict.shape(), verdict.device()));
            rehearsals.push(Tensor::cat(&[nothing_of(verdict), rehearsal], 0));
        }
        let verdicts: Vec<Tensor> = gradients.iter().map(|own| own.verdict.clone()).collect();
        gradients
            .iter_mut()
            .zip(self.all_or_none(&verdicts, &rehearsals))
            .for_each(|(own, verdict)| own.verdict = verdict);
    }

    /// The same vectors, one on each device, which fail if a condition has on any device of any rank.
    fn all_or_none(&self, vectors: &[Tensor], conditions: &[Tensor]) -> Vec<Tensor> {
        let part = |(condition, &device): (&Tensor, _)| {
            let part = Tensor::cat(&[Tensor::zeros([1], DType::F32, device), nothing_of(condition)], 0);
            // The other devices expect this shape even from an update that could not be queued.
            let failed =
                |error| Tensor::from_outcome(Err(error), Spec { dtype: DType::F32, shape: Dims::of(&[1]) }, device);
            part.queued().err().map_or(part, failed)
        };
        let sums = self.mesh.sum(conditions.iter().zip(self.devices()).map(part).collect(), 0);
        vectors.iter().zip(sums).map(|(vector, sum)| Tensor::cat(&[vector.clone(), nothing_of(&sum)], 0)).collect()
    }
}
