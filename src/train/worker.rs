//! One replica's forward and backward passes in a step, and the gradients that they give.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::time::Instant;

use super::buckets::Bucket;
use super::loss::Weight;
use super::params::Trainable;
use super::replica::Replica;
use super::tally::Losses;
use super::weighting::ShardLoss;
use crate::nn::Module;
use crate::tensor::Pass;
use crate::{DType, Result, Tensor};

pub(super) struct Worker<'a, M: Clone> {
    pub replica: &'a Replica<M>,
    pub model: Cow<'a, M>,
    params: Vec<Trainable>,
    /// The backward pass of the latest batch.
    pass: Option<Pass>,
    /// Whether that batch counts for anything, if only the device knows.
    counts: Option<Tensor>,
    /// The gradients from earlier batches, for each parameter.
    totals: Vec<Option<Tensor>>,
    /// One for each batch that may count.
    reaches: Vec<Reach>,
    /// The parameters that the latest loss depends on, in the order in which their gradients will be whole.
    pub order: Vec<usize>,
    pub losses: Losses,
    pub rows: usize,
    /// The weights that were given as numbers, added up.
    pub known_weight: f64,
    pub started: Option<Instant>,
}

/// Which parameters one batch's loss depends on, and whether it counts, if only the device knows.
struct Reach {
    params: Vec<bool>,
    counts: Option<Tensor>,
}

/// Whether each parameter has a gradient from a loss that counts. Counts are read only if the answer depends on them:
/// if the losses reach different parameters, or if other processes have losses too.
pub(super) fn used_params<M: Clone>(workers: &[Worker<M>], has_other_ranks: bool) -> Result<Vec<bool>> {
    let reaches: Vec<&Reach> = workers.iter().flat_map(|worker| &worker.reaches).collect();
    let counts_matter = has_other_ranks || reaches.iter().any(|reach| reach.params != reaches[0].params);
    let mut used = vec![false; workers[0].params.len()];
    for Reach { params, counts } in reaches {
        if counts.as_ref().filter(|_| counts_matter).map_or(Ok(true), |counts| counts.item())? {
            used.iter_mut().zip(params).for_each(|(used, is_reached)| *used |= is_reached);
        }
    }
    Ok(used)
}

impl<'a, M: Module + Clone> Worker<'a, M> {
    /// `model` is what the closures get.
    pub(super) fn new(replica: &'a Replica<M>, model: Cow<'a, M>) -> Result<Self> {
        let params = Trainable::all(&*model)?;
        Ok(Self {
            replica,
            model,
            totals: vec![None; params.len()],
            params,
            pass: None,
            counts: None,
            reaches: Vec::new(),
            order: Vec::new(),
            losses: Losses::new(replica.device()),
            rows: 0,
            known_weight: 0.0,
            started: None,
        })
    }

    /// How many are trained.
    pub(super) fn param_count(&self) -> usize {
        self.params.len()
    }

    /// Notes what the ranks must be told of a loss, before its weight is settled.
    pub(super) fn expect(&mut self, ShardLoss { loss, rows, .. }: &ShardLoss) -> Result<()> {
        self.rows += rows;
        match loss.weight(*rows)? {
            Weight::Known(0.0) => return Ok(()),
            Weight::Counted(count) => self.counts = Some(count.gt(0).reshape(1).to(self.replica.device())),
            Weight::Known(_) | Weight::Labels(_) => {}
        }
        self.note_reach(&loss.value);
        Ok(())
    }

    fn note_reach(&mut self, root: &Tensor) {
        let users = root.earliest_users();
        let last_visit = |param: &Trainable| param.leaves.iter().filter_map(|leaf| users.get(leaf)).min();
        let visits: Vec<_> = self.params.iter().map(last_visit).collect();
        self.order = (0..visits.len()).rev().filter(|&number| visits[number].is_some()).collect();
        self.order.sort_by_key(|&number| Reverse(visits[number]));
        self.reaches.push(Reach { params: visits.iter().map(Option::is_some).collect(), counts: self.counts.clone() });
    }

    /// The sum of the weights is not known yet, so a loss is scaled by `all_rows` for now. The mean of nothing is NaN,
    /// and must stay out of the loss and the gradients; a failure must not.
    pub(super) fn begin_backward(&mut self, shard: &ShardLoss, all_rows: usize, loss_factor: f64) -> Result<()> {
        let ShardLoss { ref loss, rows, .. } = *shard;
        let weight = loss.weight(rows)?;
        shard.lost_count().inspect(|count| self.losses.add_lost_count(count, rows));
        let mean = loss.value.cast(DType::F32);
        let share = match weight {
            Weight::Known(0.0) => {
                self.losses.depend_on(&mean);
                return Ok(());
            }
            Weight::Known(weight) => {
                self.known_weight += weight;
                let share = mean * (weight / all_rows as f64);
                self.losses.add(&share, None);
                share
            }
            Weight::Counted(ref count) | Weight::Labels(ref count) => {
                let count = count.reshape(mean.shape()).to(mean.device());
                let counts = count.gt(0);
                let share = mean * (&count / all_rows as f64);
                self.losses.add(&counts.where_cond(share.detach(), 0.0), Some(count));
                share
            }
        };
        self.start_pass(&if loss_factor == 1.0 { share } else { share * loss_factor })
    }

    /// Starts the pass from a value that has this replica's gradients, and is no part of the loss. With none, the loss does
    /// not depend on these rows.
    pub(super) fn begin_backward_from(&mut self, value: Option<Tensor>, rows: usize) -> Result<()> {
        self.rows += rows;
        let Some(value) = value else { return Ok(()) };
        self.losses.depend_on(&value);
        self.note_reach(&value);
        self.start_pass(&value)
    }

    fn start_pass(&mut self, root: &Tensor) -> Result<()> {
        self.pass = root.is_tracked().then(|| root.backward_lazily()).transpose()?;
        Ok(())
    }

    /// Keeps the device from going on with the latest backward pass until a token exists.
    pub(super) fn pause_until(&mut self, token: &Tensor) {
        self.pass.iter_mut().for_each(|pass| pass.pause_until(token));
    }

    /// Queues the latest backward pass as far as a parameter's gradient, which has the dtype of the computation.
    fn latest(&mut self, number: usize) -> Result<Option<Tensor>> {
        let Some(pass) = &mut self.pass else { return Ok(None) };
        let parts = self.params[number].leaves.iter().map(|&leaf| pass.take(leaf)).collect::<Result<Vec<_>>>()?;
        Ok(parts.into_iter().flatten().reduce(|total, part| total.cast(DType::F32) + part))
    }

    /// Adds a vector of the latest gradients to the earlier ones, in `f32`.
    fn add(&self, earlier: Option<Tensor>, latest: Option<Tensor>) -> Option<Tensor> {
        let latest = latest.map(|grad| grad.cast(DType::F32));
        let latest = latest.map(|grad| self.counts.iter().fold(grad, |grad, counts| counts.where_cond(grad, 0.0)));
        earlier.into_iter().chain(latest).reduce(|total, grad| total + grad)
    }

    pub(super) fn accumulate(&mut self, number: usize) -> Result<()> {
        let latest = self.latest(number)?.map(|grad| grad.reshape(grad.numel()));
        let earlier = self.totals[number].take();
        self.totals[number] = self.add(earlier, latest);
        Ok(())
    }

    /// Lets go of the latest backward pass, before the next batch.
    pub(super) fn end_pass(&mut self) {
        (self.pass, self.counts) = (None, None);
        self.order.clear();
    }

    /// This replica's part of a bucket, if it has a gradient for any member.
    pub(super) fn fill(&mut self, bucket: &Bucket) -> Result<Option<Tensor>> {
        let earlier = bucket.0.iter().map(|&number| self.totals[number].take()).collect();
        let latest = bucket.0.iter().map(|&number| self.latest(number)).collect::<Result<_>>()?;
        let pack = |grads: Vec<Option<Tensor>>| {
            grads.iter().any(Option::is_some).then(|| bucket.pack(&self.params, grads, self.replica.device()))
        };
        Ok(self.add(pack(earlier), pack(latest)))
    }
}

/// The bucket of each replica that has a gradient for it; if none has, the first replica's zeros.
pub(super) fn collect<M: Module + Clone>(bucket: &Bucket, workers: &mut [Worker<M>]) -> Result<Vec<Tensor>> {
    let _span = tracing::debug_span!("backward").entered();
    let mut parts =
        workers.iter_mut().filter_map(|worker| worker.fill(bucket).transpose()).collect::<Result<Vec<_>>>()?;
    if parts.is_empty() {
        parts.push(bucket.pack(&workers[0].params, vec![None; bucket.0.len()], workers[0].replica.device()));
    }
    Ok(parts)
}
