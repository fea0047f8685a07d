//! The part of a step that changes nothing: forward and backward on every replica, and the sum of their gradients.
//!
//! Queueing is cheap, so one thread takes the replicas in turn, a bucket at a time. A bucket leaves as soon as its
//! gradients are queued, and travels while the actors go on with the rest of the backward pass. Within one
//! process, an ordinary step waits for nothing here. Across ranks it waits in `agreement`.

use std::borrow::Cow;

use super::agreement::{self, Closing, Statement, agree};
use super::batch::Extent;
use super::buckets::{Bucket, Summed};
use super::buffers::{Change, merge, rows_by_buffer};
use super::cluster::Failure;
use super::hook;
use super::objective::{Context, Objective};
use super::optimizer::{ByParam, NO_GRADIENTS};
use super::params::Trainable;
use super::partition::Pieces;
use super::replica::{Replica, buffers};
use super::tally::Tally;
use super::timing::Stamps;
use super::verdict::nothing_of;
use super::weighting::Weighting;
use super::worker::{Worker, collect, used_params};
use super::{Batch, DataParallel, Shard, sharding};
use crate::error::{Site, error};
use crate::nn::Module;
use crate::{Generator, Result, Tensor};

/// All that the replicas need for their updates.
pub(super) struct Gradients {
    pub tally: Tally,
    pub replicas: Vec<ReplicaGradients>,
    pub stamps: Vec<Stamps>,
    /// What each rank has said.
    pub closings: Vec<Closing>,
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

impl<M: Module + Clone> DataParallel<M> {
    /// `before` has each replica's buffers.
    pub(super) fn gradients<B: Batch>(
        &self,
        batches: &[B],
        objective: &mut impl Objective<M, B>,
        before: &[Vec<Tensor>],
        site: Site,
    ) -> Result<Gradients, Failure> {
        let (mesh, optimizer) = (&self.mesh, &self.replicas[0].optimizer);
        let params = Trainable::all(self.whole_model())?;
        optimizer.check(self.whole_model())?;
        let share = self.rank_share();
        let extents = batches.iter().map(|batch| Extent::of(batch, &share)).collect::<Result<Vec<_>>>()?;
        let (mut workers, mut pieces) = self.workers(&params)?;
        let closings = self.passes(batches, &extents, objective, before, &mut workers, &mut pieces)?;

        let is_used = |number: usize| closings.iter().any(|rank| rank.used[number]);
        let is_in_bucket = |number: usize| is_used(number) && !pieces.iter().any(|pieces| pieces.has(number));
        let buckets =
            Bucket::plan(&params, &(0..params.len()).map(is_in_bucket).collect::<Vec<_>>(), mesh.has_linked_gpus);
        let mut tally = self.tally(&mut workers, &extents);
        let clock_out = |worker: &Worker<M>| Some((worker.started?, worker.losses.last()?.timestamp(site)));
        let (mut sums, mut passes) = (Vec::new(), None);
        for (turn, bucket) in buckets.iter().enumerate() {
            let parts = collect(bucket, &mut workers)?;
            passes = (turn + 1 == buckets.len()).then(|| workers.iter().map(clock_out).collect::<Vec<_>>());
            sums.push(mesh.sum(parts, turn));
        }
        let passes = passes.unwrap_or_else(|| workers.iter().map(clock_out).collect());
        let mut summed = Summed::unpack(&buckets, &params, sums);
        summed.extend(pieces.into_iter().flat_map(|pieces| pieces.finish(is_used)));
        let has_gradients = !summed.is_empty();
        if let Some(hook) = objective.hook() {
            let weights = workers.iter().map(|worker| worker.losses.tally(&[], false)).collect();
            let (_, correction) = tally.correction(&mesh.sum(weights, buckets.len())[0]);
            let scaling = hook::Scaling { correction, may_overflow: tally.loss_factor > 1.0 };
            self.apply_hook(hook, &mut summed, &scaling, &mut workers)?;
        }
        tally.names = summed.iter().map(|sum| sum.param.name.clone()).collect();
        let mut changes = changes(&workers, before);
        merge(&mut changes, &closings.iter().map(|rank| &*rank.buffer_rows).collect::<Vec<_>>(), mesh);

        let (mut grads, mut tallies, mut stamps) = (Vec::new(), Vec::new(), Vec::new());
        for (number, ((worker, change), passes)) in workers.iter_mut().zip(&changes).zip(passes).enumerate() {
            let (mut own, mut measured) = (ByParam::new(), Vec::new());
            for Summed { param, bucket, copies } in &summed {
                let grad = &copies[number];
                // Each bucket is measured at one place. The others only make sure that they have it.
                let measures = bucket.is_none_or(|bucket| (bucket + 1) % mesh.places() == mesh.own().start + number);
                measured.push(if measures { grad.clone() } else { nothing_of(grad) });
                own.extend((bucket.is_some() || grad.numel() > 0).then(|| (param.id, grad.clone())));
            }
            change.changed().into_iter().for_each(|number| worker.losses.depend_on(&change.after[number]));
            tallies.push(worker.losses.tally(&measured, tally.has_lost_counts));
            grads.push(own);
            let summed = tallies[number].timestamp(site);
            stamps.push(Stamps { device: worker.replica.device(), rows: worker.rows, passes, summed });
        }
        let tallies = mesh.sum(tallies, buckets.len());
        if !has_gradients && tally.totals(&tallies[0].to_vec()?)?.weight > 0.0 {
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
        Ok(Gradients { tally, replicas, stamps, closings })
    }

    /// A worker for each replica and, if the model is partitioned, what sums the gradients into their pieces.
    fn workers<'a>(&'a self, params: &'a [Trainable]) -> Result<(Vec<Worker<'a, M>>, Option<Pieces<'a>>)> {
        let computing = |replica: &'a Replica<M>| match self.dtype {
            Some(dtype) => Cow::Owned(replica.rounded(dtype)),
            None => Cow::Borrowed(&replica.model),
        };
        let mut models: Vec<Cow<M>> = self.replicas.iter().map(computing).collect();
        let pieces = self.partitioned.as_ref().map(|partitioned| {
            partitioned.begin_step(models.iter_mut().map(Cow::to_mut), params, &self.mesh, self.steps_queued())
        });
        let workers = self.replicas.iter().zip(models).map(|(replica, model)| Worker::new(replica, model));
        Ok((workers.collect::<Result<_>>()?, pieces))
    }

    /// Queues the forward pass of every batch and the backward pass of all but the last, which goes only as far as the
    /// partitioned gradients need. Returns what each rank has said of the whole step.
    fn passes<B: Batch>(
        &self,
        batches: &[B],
        extents: &[Extent],
        objective: &mut impl Objective<M, B>,
        before: &[Vec<Tensor>],
        workers: &mut [Worker<M>],
        pieces: &mut Option<Pieces>,
    ) -> Result<Vec<Closing>, Failure> {
        let cluster = self.cluster();
        let sizes: Vec<usize> = extents.iter().map(|extent| extent.all).collect();
        let describe = || format!("batches of {sizes:?} rows\n{}", self.describe(self.whole_model()));
        let description = if cluster.size() > 1 { describe() } else { String::new() };
        let context = Context {
            cluster,
            for_shards: self.generator(Draws::Shards),
            for_batch: self.generator(Draws::JoinedLoss),
            all_rows: sizes.iter().sum(),
            loss_factor: self.loss_factor(),
        };
        let (mut weighting, mut done) = (Weighting::default(), 0);
        for (batch, extent) in batches.iter().zip(extents) {
            // All shards set out before any device is given work that they would have to queue behind.
            let shards = self.shards(batch, extent, done);
            workers.iter_mut().for_each(Worker::end_pass);
            let mut losses = objective.begin(workers, shards, &context)?;
            losses.iter().try_for_each(|(worker, loss)| workers[*worker].expect(loss))?;
            done += extent.all;
            let is_last = done == context.all_rows;

            let statement = Statement {
                digest: agreement::digest(&description),
                rows: extent.own.clone(),
                forms: losses.iter().filter_map(|(_, loss)| loss.form()).collect(),
                order: agreement::merged(workers.iter().filter(|_| pieces.is_some()).flat_map(|worker| &worker.order)),
                closing: is_last.then(|| self.closing(workers, before)).transpose()?,
            };
            let agreed = agree(statement, extent, &description, cluster)?;
            weighting.apply(losses.iter_mut().map(|(_, loss)| loss), agreed.forms);
            for (worker, loss) in losses {
                workers[worker].begin_backward(&loss, context.all_rows, context.loss_factor)?;
            }
            pieces.iter_mut().try_for_each(|pieces| pieces.add(&agreed.order, workers, is_last))?;
            if is_last {
                return Ok(agreed.closings);
            }
            let _span = tracing::debug_span!("backward").entered();
            for number in (0..workers[0].param_count()).rev() {
                workers.iter_mut().try_for_each(|worker| worker.accumulate(number))?;
            }
        }
        unreachable!("a step has a batch")
    }

    /// Each replica's shard of a batch that follows `done` rows, if it gets any.
    fn shards<B: Batch>(&self, batch: &B, extent: &Extent, done: usize) -> Vec<Option<Shard<B>>> {
        let start = extent.own.start - extent.first_held;
        let ranges = sharding::cut(extent.own.len(), &self.own_weights());
        let cut = |(replica, rows): (&Replica<M>, std::ops::Range<usize>)| {
            Shard::cut(
                batch,
                start + rows.start..start + rows.end,
                done + extent.first_held,
                replica.device(),
                self.dtype,
            )
        };
        self.replicas.iter().zip(ranges).map(cut).collect()
    }

    fn closing(&self, workers: &[Worker<M>], before: &[Vec<Tensor>]) -> Result<Closing> {
        Ok(Closing {
            used: used_params(workers, self.cluster().size() > 1)?,
            buffer_rows: rows_by_buffer(&changes(workers, before)),
            weights: self.own_weights(),
            wants_stop: self.wants_stop,
        })
    }

    /// A rank's weights are settled only after the exchange, so across ranks they go into the tally's sum.
    fn tally(&self, workers: &mut [Worker<M>], extents: &[Extent]) -> Tally {
        let has_other_ranks = self.cluster().size() > 1;
        let mut known_weight = workers.iter().map(|worker| worker.known_weight).sum();
        if has_other_ranks {
            workers[0].losses.add_known_weight(std::mem::take(&mut known_weight));
        }
        Tally {
            rows: extents.iter().map(|extent| extent.all).sum(),
            known_weight,
            names: Vec::new(),
            clip_norm: self.replicas[0].optimizer.clip_norm,
            loss_factor: self.loss_factor(),
            has_lost_counts: has_other_ranks || workers.iter().any(|worker| worker.losses.has_lost_counts()),
        }
    }

    /// The generator of one of the next step's closures.
    pub(super) fn generator(&self, draws: Draws) -> Generator {
        let seed = if draws == Draws::Shards { self.seed } else { Generator::mix(!self.seed, draws as u64) };
        Generator::stream(seed, self.steps_queued())
    }
}

fn changes<'a, M: Module + Clone>(workers: &[Worker<M>], before: &'a [Vec<Tensor>]) -> Vec<Change<'a>> {
    let workers = workers.iter().zip(before);
    workers.map(|(worker, before)| Change { before, after: buffers(&*worker.model), rows: worker.rows }).collect()
}
