//! A trainer among ranks: joining them, sharing out the rows, and stopping together.

use std::sync::Arc;

use super::cluster::Failure;
use super::mesh::Mesh;
use super::relay::Limits;
use super::{Cluster, DataParallel, Group, RankShare};
use crate::Result;
use crate::error::ensure;
use crate::nn::Module;

/// An elastic rank may wait for a stalled device for a quarter more than the stall limit, and must then recover.
const ELASTIC_PATIENCE: u32 = 3;

impl<M: Module + Clone> DataParallel<M> {
    /// Trains together with the same program on the cluster's other ranks, all starting from rank 0's weights. Each passes
    /// a step either the *whole* batch, of which it works on its own rows, or just its [portion](Self::rank_share).
    ///
    /// If every rank has only `cuda` or `tch-cuda` devices, all form one NCCL communicator. Otherwise gradients cross the
    /// host and MPI. Either way they travel during the backward pass.
    ///
    /// # Errors
    ///
    /// On every rank, if their models or optimizers differ. Each step checks again, and the batch's size too. A
    /// [partitioned](Self::partitioned) trainer gets its cluster when it is made.
    pub fn across(mut self, cluster: &Cluster) -> Result<Self> {
        self.require_finished()?;
        if self.partitioned.is_some() {
            ensure!(
                cluster.size() == self.cluster().size(),
                Invalid,
                "give the cluster to `DataParallel::partitioned`"
            );
        } else if cluster.size() > 1 {
            let outcome = Mesh::form(self.mesh.group.clone(), cluster).and_then(|mesh| {
                self.mesh = mesh;
                self.renew_limits();
                self.adopt(self.model().clone())?;
                self.follow_first_rank()
            });
            cluster.settle(outcome)?;
        } else if self.cluster().size() > 1 {
            self.mesh = Mesh::alone(Group::new(self.devices())?);
        }
        Ok(self)
    }

    pub(super) fn cluster(&self) -> &Cluster {
        &self.mesh.cluster
    }

    /// The last part of joining the ranks.
    pub(super) fn follow_first_rank(&mut self) -> Result<(), Failure> {
        self.seed = self.cluster().exchange("the seed", self.seed)?[0];
        self.share_weights()
    }

    pub(super) fn own_weights(&self) -> Vec<f64> {
        self.replicas.iter().map(|replica| replica.share.weight).collect()
    }

    /// Tells the ranks each other's claims on a batch. Each step does so too, for the next.
    pub(super) fn share_weights(&mut self) -> Result<(), Failure> {
        self.all_weights = self.cluster().exchange("the shards' weights", self.own_weights())?.concat().into();
        Ok(())
    }

    pub(super) fn renew_limits(&mut self) {
        let silence = self.limits.silence;
        let lateness = silence.saturating_mul(if self.elastic { ELASTIC_PATIENCE } else { 1 });
        self.limits = Arc::new(Limits { silence, lateness });
        self.cluster().0.iter().for_each(|relay| relay.set_limits(&self.limits));
    }

    /// Which rows of a batch this rank works on, so that it can load only those. They follow the
    /// [sharding](Self::sharding) and the devices as they are now.
    pub fn rank_share(&self) -> RankShare {
        let weights = if self.cluster().size() > 1 { self.all_weights.clone() } else { self.own_weights().into() };
        RankShare { weights, own: self.mesh.own() }
    }

    /// Asks all ranks to stop, as after a signal. The wish travels with the next step, so it costs no exchange of its own.
    pub fn request_stop(&mut self) {
        self.wants_stop = true;
    }

    /// Whether any rank has [asked to stop](Self::request_stop). It turns true on all of them at the same step or, in one
    /// process, at once.
    pub fn should_stop(&self) -> bool {
        self.stops || (self.wants_stop && self.cluster().size() == 1)
    }
}
