//! What a step minimizes, and how that starts each replica's backward pass.

use std::collections::BTreeMap;
use std::time::Instant;

use super::cluster::{Cluster, Failure};
use super::weighting::ShardLoss;
use super::worker::Worker;
use super::{IntoLoss, Shard};
use crate::nn::Module;
use crate::tensor::{LabelUse, noting_labels, sharded, users_code};
use crate::{Generator, Result, Tensor};

/// A user's function of the summed gradients, by their parameters' names.
pub(super) type Hook<'a> = dyn FnMut(&mut BTreeMap<String, Tensor>) -> Result<()> + 'a;

/// The closures of a step.
pub(super) trait Objective<M: Clone, B> {
    /// Queues the forward passes of one batch. Each worker has a shard, or has no rows. Returns the losses that backward
    /// passes are to start from, with their workers' numbers; it may have readied other workers' passes itself.
    fn begin(
        &mut self,
        workers: &mut [Worker<M>],
        shards: Vec<Option<Shard<B>>>,
        step: &Context,
    ) -> Result<Vec<(usize, ShardLoss)>, Failure>;

    fn hook(&mut self) -> Option<&mut Hook<'_>> {
        None
    }
}

/// What the batches of a step have in common.
pub(super) struct Context<'a> {
    pub cluster: &'a Cluster,
    /// Each shard draws from a clone of it.
    pub for_shards: Generator,
    /// A closure that sees the whole batch draws from it.
    pub for_batch: Generator,
    pub all_rows: usize,
    pub loss_factor: f64,
}

impl Context<'_> {
    /// Runs a user's closure on a worker's shard.
    pub(super) fn forward<M: Clone, B, T>(
        &self,
        worker: &mut Worker<M>,
        shard: &Shard<B>,
        closure: impl FnOnce(&M, &Shard<B>) -> T,
    ) -> T {
        let _span = tracing::debug_span!("forward").entered();
        worker.started.get_or_insert_with(Instant::now);
        let rows = shard.first_row..shard.first_row + shard.rows;
        sharded(self.for_shards.clone(), rows, || users_code(|| closure(&worker.model, shard)))
    }
}

/// Runs a user's closure that must draw the same numbers on every replica and rank.
pub(super) fn alike_everywhere<T>(generator: Generator, closure: impl FnOnce() -> T) -> T {
    sharded(generator, 0..1, closure)
}

/// A closure that gives each shard's loss.
pub(super) struct PerShard<F>(pub F);

impl<M: Module + Clone, B, L: IntoLoss, F: FnMut(&M, &Shard<B>) -> L> Objective<M, B> for PerShard<F> {
    fn begin(
        &mut self,
        workers: &mut [Worker<M>],
        shards: Vec<Option<Shard<B>>>,
        step: &Context,
    ) -> Result<Vec<(usize, ShardLoss)>, Failure> {
        let mut losses = Vec::new();
        for (number, (worker, shard)) in workers.iter_mut().zip(shards).enumerate() {
            let Some(shard) = shard else { continue };
            let (loss, notes) = noting_labels(|| step.forward(worker, &shard, &mut self.0).into_loss());
            let loss = loss?;
            let labels = if loss.weight.is_some() { LabelUse::None } else { notes.label_use(&loss.value) };
            losses.push((number, ShardLoss { loss, rows: shard.rows, labels }));
        }
        Ok(losses)
    }
}

/// An objective, and a function of its summed gradients.
pub(super) struct Hooked<O, H>(pub O, pub H);

impl<M: Clone, B, O, H> Objective<M, B> for Hooked<O, H>
where
    O: Objective<M, B>,
    H: FnMut(&mut BTreeMap<String, Tensor>) -> Result<()>,
{
    fn begin(
        &mut self,
        workers: &mut [Worker<M>],
        shards: Vec<Option<Shard<B>>>,
        step: &Context,
    ) -> Result<Vec<(usize, ShardLoss)>, Failure> {
        self.0.begin(workers, shards, step)
    }

    fn hook(&mut self) -> Option<&mut Hook<'_>> {
        Some(&mut self.1)
    }
}
