//! The part of a step that changes nothing: forward and backward on every replica, and the sum of their gradients.
//!
//! Queueing is cheap, so one thread takes the replicas in turn, a bucket at a time. A bucket leaves as soon as its
//! gradients are queued, and travels while the actors go on with the rest of the backward pass. Within one
//! process, an ordinary step waits for nothing here.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};

use super::buckets::{Bucket, Sum, Summed};
use super::buffers::{Change, merge};
use super::cluster::Failure;
use super::hook;
use super::objective::{Context, Objective};
use super::optimizer::{ByParam, NO_GRADIENTS};
use super::params::Trainable;
use super::replica::buffers;
use super::tally::Tally;
use super::timing::Stamps;
use super::verdict::nothing_of;
use super::weighting::Weighting;
use super::worker::{Worker, used_params};
use super::{Batch, DataParallel, Shard, batch, sharding};
use crate::error::{Site, error};
use crate::nn::Module;
use crate::{Generator, Result, Tensor};

/// All that the replicas need for their updates.
pub(super) struct Gradients {
    pub tally: Tally,
    pub replicas: Vec<ReplicaGradients>,
    pub stamps: Vec<Stamps>,
}

pub(super) struct ReplicaGradients {
    pub sums: ByParam,
    /// The factor of the sums, and then the summed tallies.
    pub verdict: Tensor,
    /// The merged buffers, or the old ones if a gradient is not finite.
    pub buffers: Vec<Tensor>,
}

/// The closures of a step, which each have random numbers of their own. A resumed run relies on their order.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Draws {
    Shards,
    JoinedLoss,
    Hook,
    Optimizer,
}

/// What a rank tells the others before a step.
#[derive(Serialize, Deserialize)]
struct Opening {
    digest: u64,
    weights: Vec<f64>,
}

/// What a rank tells the others after its forward passes, so that all plan the same buckets.
#[derive(Serialize, Deserialize)]
struct Usage {
    /// Whether each parameter has a gradient.
    used: Vec<bool>,
    known_weight: f64,
    has_linked_gpus: bool,
    has_lost_counts: bool,
}

impl<M: Module + Clone> DataParallel<M> {
    /// `before` has each replica's buffers.
    pub(super) fn gradients<B: Batch>(
        &self,
        batches: &[B],
        objective: &mut impl Objective<M, B>,
        before: &[Vec<Tensor>],
        site: Site,
    ) -> Result<Gradients, Failure> {
        let (group, cluster, optimizer) = (&self.group, &self.cluster, &self.replicas[0].optimizer);
        let params = Trainable::all(&self.replicas[0].model)?;
        optimizer.check(&self.replicas[0].model)?;
        let sizes = batches.iter().map(batch::rows).collect::<Result<Vec<_>>>()?;
        let mut workers = self.forward(batches, &sizes, params.len(), objective)?;

        let used = used_params(&workers, cluster.size() > 1)?;
        let known_weight = workers.iter().map(|worker| worker.known_weight).sum();
        let has_lost_counts = workers.iter().any(|worker| worker.losses.has_lost_counts());
        let own = Usage { used, known_weight, has_lost_counts, has_linked_gpus: group.is_of_linked_gpus() };
        let ranks = cluster.exchange("the parameters in use", own)?;
        let used: Vec<bool> = (0..params.len()).map(|number| ranks.iter().any(|rank| rank.used[number])).collect();
        let buckets = Bucket::plan(&params, &used, ranks.iter().any(|rank| rank.has_linked_gpus));
        let mut tally = Tally {
            rows: sizes.iter().sum(),
            known_weight: ranks.iter().map(|rank| rank.known_weight).sum(),
            names: Vec::new(),
            clip_norm: optimizer.clip_norm,
            loss_factor: self.loss_factor(),
            has_lost_counts: ranks.iter().any(|rank| rank.has_lost_counts),
        };

        let clock_out = |worker: &Worker<M>| Some((worker.started?, worker.losses.last()?.timestamp(site)));
        let (mut sums, mut passes) = (Vec::new(), None);
        for (turn, bucket) in buckets.iter().enumerate() {
            let parts = collect(bucket, &params, &mut workers)?;
            passes = (turn + 1 == buckets.len()).then(|| workers.iter().map(clock_out).collect::<Vec<_>>());
            sums.push(Sum::start(parts, turn, group, cluster));
        }
        let passes = passes.unwrap_or_else(|| workers.iter().map(clock_out).collect());
        let sums = sums.into_iter().map(|sum| sum.finish(group, cluster)).collect::<Result<Vec<_>, _>>()?;
        let mut summed = Summed::unpack(&buckets, &params, sums);
        if let Some(hook) = objective.hook() {
            let weights = workers.iter().map(|worker| worker.losses.tally(&[], false)).collect();
            let weights = Sum::start(weights, buckets.len(), group, cluster).finish(group, cluster)?;
            let (_, correction) = tally.correction(&weights[0]);
            let scaling = hook::Scaling { correction, may_overflow: tally.loss_factor > 1.0 };
            hook::apply(hook, &mut summed, &scaling, self.generator(Draws::Hook), &mut workers)?;
        }
        tally.names = summed.iter().map(|sum| sum.param.name.clone()).collect();
        let changes = workers.iter().zip(before);
        let mut changes: Vec<_> =
            changes.map(|(w, before)| Change { before, after: buffers(&*w.model), rows: w.rows }).collect();
        merge(&mut changes, group, cluster)?;

        let (mut grads, mut tallies, mut stamps) = (Vec::new(), Vec::new(), Vec::new());
        for (rank, ((worker, change), passes)) in workers.iter_mut().zip(&changes).zip(passes).enumerate() {
            let (mut own, mut measured) = (ByParam::new(), Vec::new());
            for Summed { param, bucket, copies } in &summed {
                // Each bucket is measured by one replica of one rank. The others only make sure that they have it.
                let measures = bucket % cluster.size() == cluster.rank() && (bucket + 1) % copies.len() == rank;
                measured.push(if measures { copies[rank].clone() } else { nothing_of(&copies[rank]) });
                own.insert(param.id, copies[rank].clone());
            }
            change.changed().into_iter().for_each(|number| worker.losses.depend_on(&change.after[number]));
            tallies.push(worker.losses.tally(&measured, tally.has_lost_counts));
            grads.push(own);
            let summed = tallies[rank].timestamp(site);
            stamps.push(Stamps { device: worker.replica.device(), rows: worker.rows, passes, summed });
        }
        let tallies = Sum::start(tallies, buckets.len(), group, cluster).finish(group, cluster)?;
        if buckets.is_empty() && tally.totals(&tallies[0].to_vec()?)?.weight > 0.0 {
            return Err(error!(Autograd, "{NO_GRADIENTS}").into());
        }

        let decide = |((sums, sum), mut change): ((ByParam, Tensor), Change)| {
            let (are_finite, factor) = tally.decide(&sum);
            change.keep_if(&are_finite);
            let buffers = change.changed().into_iter().map(|number| nothing_of(&change.after[number]).to(sum.device()));
            let verdict = Tensor::cat(&[factor, sum.clone()].into_iter().chain(buffers).collect::<Vec<_>>(), 0);
            ReplicaGradients { sums, verdict, buffers: change.after }
        };
        let replicas = grads.into_iter().zip(tallies).zip(changes).map(decide).collect();
        Ok(Gradients { tally, replicas, stamps })
    }

    /// Queues the forward pass of every batch, and the backward pass of all but the last. `params` is how many are trained.
    fn forward<B: Batch>(
        &self,
        batches: &[B],
        sizes: &[usize],
        params: usize,
        objective: &mut impl Objective<M, B>,
    ) -> Result<Vec<Worker<'_, M>>, Failure> {
        let (weights, own) = self.open_step(sizes)?;
        let mut workers =
            self.replicas.iter().map(|replica| Worker::new(replica, self.dtype)).collect::<Result<Vec<_>>>()?;
        let mut context = Context {
            cluster: &self.cluster,
            for_shards: self.generator(Draws::Shards),
            for_batch: self.generator(Draws::JoinedLoss),
            all_rows: sizes.iter().sum(),
            loss_factor: self.loss_factor(),
            weighting: Weighting::default(),
        };
        let mut done = 0;
        for (batch, &size) in batches.iter().zip(sizes) {
            for number in (0..params).rev().filter(|_| done > 0) {
                let _span = tracing::debug_span!("backward").entered();
                workers.iter_mut().try_for_each(|worker| worker.accumulate(number))?;
            }
            // All shards set out before any device is given work that they would have to queue behind.
            let ranges = sharding::cut(size, &weights).into_iter().skip(own);
            let cut =
                |(worker, rows): (&Worker<M>, _)| Shard::cut(batch, rows, done, worker.replica.device(), self.dtype);
            let shards: Vec<_> = workers.iter().zip(ranges).map(cut).collect();
            workers.iter_mut().for_each(Worker::end_pass);
            objective.begin(&mut workers, shards, &mut context)?;
            done += size;
        }
        Ok(workers)
    }

    /// The generator of one of the next step's closures.
    pub(super) fn generator(&self, draws: Draws) -> Generator {
        let seed = if draws == Draws::Shards { self.seed } else { Generator::mix(!self.seed, draws as u64) };
        Generator::stream(seed, self.steps_queued())
    }

    /// Checks that the ranks are about to take the same step. Returns the weights of all their replicas, and the
    /// place among them of this rank's first.
    fn open_step(&self, sizes: &[usize]) -> Result<(Vec<f64>, usize), Failure> {
        let weights = self.replicas.iter().map(|replica| replica.share.weight).collect();
        if self.cluster.size() == 1 {
            return Ok((weights, 0));
        }
        let (description, mut hasher) =
            (format!("batches of {sizes:?} rows\n{}", self.describe(&self.replicas[0].model)), DefaultHasher::new());
        description.hash(&mut hasher);
        let ranks = self.cluster.exchange("the start of a step", Opening { digest: hasher.finish(), weights })?;
        if ranks.iter().any(|rank| rank.digest != ranks[0].digest) {
            self.cluster.compare("the step", description)?;
        }
        let own = ranks[..self.cluster.rank()].iter().map(|rank| rank.weights.len()).sum();
        Ok((ranks.into_iter().flat_map(|rank| rank.weights).collect(), own))
    }
}

/// The bucket of each replica that has a gradient for it; if none has, the first replica's zeros.
fn collect<M: Module + Clone>(bucket: &Bucket, params: &[Trainable], workers: &mut [Worker<M>]) -> Result<Vec<Tensor>> {
    let _span = tracing::debug_span!("backward").entered();
    let mut parts =
        workers.iter_mut().filter_map(|worker| worker.fill(bucket).transpose()).collect::<Result<Vec<_>>>()?;
    if parts.is_empty() {
        parts.push(bucket.pack(params, vec![None; bucket.0.len()], workers[0].replica.device()));
    }
    Ok(parts)
}
