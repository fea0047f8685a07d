//! The part of a step that changes nothing: forward and backward on every replica, and the sum of their gradients.
//!
//! Queueing is cheap, so one thread takes the replicas in turn, a bucket at a time. A bucket leaves as soon as its
//! gradients are queued, and travels while the actors go on with the rest of the backward pass.

use std::borrow::Cow;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::buckets::{Bucket, Sum};
use super::buffers::{Change, merge};
use super::cluster::Failure;
use super::norm::{Finding, Inspection, clipping};
use super::optimizer::{ByParam, NO_GRADIENTS};
use super::params::Trainable;
use super::replica::{Replica, buffers};
use super::{Batch, DataParallel, IntoLoss, Loss, Shard, batch, sharding};
use crate::actors::trace::{Line, TARGET, nanoseconds};
use crate::actors::{Arrival, Pending};
use crate::devices::HostBuffer;
use crate::error::{Site, error};
use crate::nn::Module;
use crate::tensor::{Pass, sharded};
use crate::{DType, Generator, Result, Tensor};

pub(super) struct Gradients {
    pub rows: usize,
    pub loss: f32,
    pub weight: f64,
    pub finding: Finding,
    /// For each replica, the sums, clipped. There are none if nothing counted or they are not finite.
    pub sums: Vec<ByParam>,
    /// For each replica, its merged buffers.
    pub buffers: Vec<Vec<Tensor>>,
    /// For each replica, its rows and how long its passes took.
    pub times: Vec<(usize, Duration)>,
    pub communication: Duration,
}

/// One replica's work in a step.
struct Worker<'a, M: Clone> {
    replica: &'a Replica<M>,
    model: Cow<'a, M>,
    params: Vec<Trainable>,
    /// The backward pass of the latest batch.
    pass: Option<Pass>,
    /// The gradients from earlier batches, for each parameter.
    totals: Vec<Option<Tensor>>,
    /// Its parts of the loss.
    losses: Vec<Tensor>,
    rows: usize,
    weight: f64,
    started: Option<Instant>,
}

impl<'a, M: Module + Clone> Worker<'a, M> {
    fn new(replica: &'a Replica<M>, dtype: Option<DType>) -> Result<Self> {
        let model = dtype.map_or(Cow::Borrowed(&replica.model), |dtype| Cow::Owned(replica.rounded(dtype)));
        let params = Trainable::all(&*model)?;
        let totals = vec![None; params.len()];
        Ok(Self { replica, model, params, pass: None, totals, losses: Vec::new(), rows: 0, weight: 0.0, started: None })
    }

    /// The sum of the weights is not known yet, so a loss is scaled by `all_rows` for now.
    fn begin_backward(&mut self, loss: Loss, rows: usize, all_rows: usize) -> Result<()> {
        let weight = loss.weight(rows)?;
        (self.rows, self.weight) = (self.rows + rows, self.weight + weight);
        if weight == 0.0 {
            // The mean of nothing is NaN, and must stay out of the gradients; a failure must not.
            return loss.value.wait();
        }
        let share = loss.value.cast(DType::F32) * (weight / all_rows as f64);
        self.pass = share.is_tracked().then(|| share.backward_lazily()).transpose()?;
        self.losses.push(share.detach());
        Ok(())
    }

    fn uses(&self, number: usize) -> bool {
        let reached = |pass: &Pass| self.params[number].leaves.iter().any(|&leaf| pass.reaches(leaf));
        self.totals[number].is_some() || self.pass.as_ref().is_some_and(reached)
    }

    /// A parameter's gradient so far, in `f32`.
    fn take(&mut self, number: usize) -> Result<Option<Tensor>> {
        let mut total = self.totals[number].take();
        for &leaf in &self.params[number].leaves {
            if let Some(grad) = self.pass.as_mut().map_or(Ok(None), |pass| pass.take(leaf))? {
                let grad = grad.cast(DType::F32);
                total = Some(if let Some(total) = total { total + grad } else { grad });
            }
        }
        Ok(total)
    }

    /// Asks for the losses. They come when the device has done all that is queued so far.
    fn clock_out(&mut self) -> Vec<(Arc<Arrival>, Pending<HostBuffer>)> {
        let requests = self.losses.drain(..).map(|loss| loss.request(Site::here("loss")));
        requests.map(|loss| (loss.arrival(), loss)).collect()
    }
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
    weight: f64,
    has_linked_gpus: bool,
}

impl<M: Module + Clone> DataParallel<M> {
    /// `before` has each replica's buffers.
    pub(super) fn gradients<B: Batch, L: IntoLoss>(
        &self,
        batches: &[B],
        loss: &mut impl FnMut(&M, &Shard<B>) -> L,
        before: &[Vec<Tensor>],
        site: Site,
    ) -> Result<Gradients, Failure> {
        let (group, cluster, optimizer) = (&self.group, &self.cluster, &self.replicas[0].optimizer);
        let params = Trainable::all(&self.replicas[0].model)?;
        optimizer.check(&params)?;
        let sizes = batches.iter().map(batch::rows).collect::<Result<Vec<_>>>()?;
        let mut workers = self.forward(batches, &sizes, loss)?;

        let used: Vec<bool> =
            (0..params.len()).map(|number| workers.iter().any(|worker| worker.uses(number))).collect();
        let weight = workers.iter().map(|worker| worker.weight).sum();
        let own = Usage { used, weight, has_linked_gpus: group.is_of_linked_gpus() };
        let ranks = cluster.exchange("the parameters in use", own)?;
        let used: Vec<bool> = (0..params.len()).map(|number| ranks.iter().any(|rank| rank.used[number])).collect();
        let rows: usize = sizes.iter().sum();
        let weight: f64 = ranks.iter().map(|rank| rank.weight).sum();

        let buckets = Bucket::plan(&params, &used, ranks.iter().any(|rank| rank.has_linked_gpus));
        let mut sums = Vec::new();
        let mut losses = Vec::new();
        for (turn, bucket) in buckets.iter().enumerate() {
            let parts = collect(bucket, &params, &mut workers)?;
            if turn + 1 == buckets.len() {
                losses = workers.iter_mut().map(Worker::clock_out).collect();
            }
            sums.push(Sum::start(parts, turn, group, cluster));
        }
        if buckets.is_empty() {
            losses = workers.iter_mut().map(Worker::clock_out).collect();
        }
        let sums = sums.into_iter().map(|sum| sum.finish(group, cluster)).collect::<Result<Vec<_>, _>>()?;
        let mut inspection = Inspection::new(optimizer.clip_norm.is_some());
        sums.iter().enumerate().for_each(|(turn, copies)| inspection.add(&copies[(turn + 1) % copies.len()]));
        let deliveries: Vec<_> = (0..workers.len()).filter_map(|rank| delivery(&sums, rank)).collect();

        // A loss that has failed has the best account of what went wrong.
        let (mut own_loss, mut times, mut computed) = (0.0, Vec::new(), None);
        for (worker, losses) in workers.iter().zip(losses) {
            let mut ended = None;
            for (arrival, loss) in losses {
                own_loss += f64::from(bytemuck::pod_read_unaligned::<f32>(loss.wait()?.bytes()));
                ended = Some(arrival.time());
            }
            times
                .push(ended.zip(worker.started).map_or((0, Duration::ZERO), |(end, start)| (worker.rows, end - start)));
            if let Some([began, ended]) = worker.started.zip(ended).map(|(start, end)| [start, end].map(nanoseconds)) {
                let (device, at, id) = (worker.replica.device(), Line(&site), self.steps + 1);
                tracing::trace!(target: TARGET, kind = "pass", %device, %at, id, queued = began, began, ended, clock = "host", "ran");
            }
            computed = computed.max(ended);
        }
        if weight > 0.0 && buckets.is_empty() {
            return Err(error!(Autograd, "{NO_GRADIENTS}").into());
        }
        let unpacked = || buckets.iter().zip(&sums).flat_map(|(bucket, copies)| bucket.unpack(&params, &copies[0]));
        let finding = inspection.conclude(|| unpacked().map(|(param, grad)| (&*param.name, grad)))?;
        // No replica may update unless all of them have their gradients.
        deliveries.into_iter().try_for_each(|delivery| delivery.wait().map(drop))?;
        let communication = computed.map_or(Duration::ZERO, |computed| computed.elapsed());

        let changes = workers.iter().zip(before);
        let mut changes: Vec<_> =
            changes.map(|(w, before)| Change { before, after: buffers(&*w.model), rows: w.rows }).collect();
        merge(&mut changes, group, cluster)?;
        // JSON has no NaN.
        let losses = cluster.exchange("the loss", own_loss.to_bits())?;

        let correction = rows as f64 / weight;
        let (finding, factor) = match finding {
            Finding::Finite(norm) if weight > 0.0 => {
                let norm = norm.map(|norm| norm * correction);
                (Finding::Finite(norm), Some(correction * clipping(norm, optimizer.clip_norm)))
            }
            finding => (finding, None),
        };
        Ok(Gradients {
            rows,
            loss: (losses.into_iter().map(f64::from_bits).sum::<f64>() * correction) as f32,
            weight,
            finding,
            sums: factor.map_or_else(Vec::new, |factor| hand_out(&buckets, &params, sums, factor)),
            buffers: changes.into_iter().map(|change| change.after).collect(),
            times,
            communication,
        })
    }

    /// Queues the forward pass of every batch, and the backward pass of all but the last.
    fn forward<B: Batch, L: IntoLoss>(
        &self,
        batches: &[B],
        sizes: &[usize],
        loss: &mut impl FnMut(&M, &Shard<B>) -> L,
    ) -> Result<Vec<Worker<'_, M>>, Failure> {
        let (weights, own) = self.open_step(sizes)?;
        let mut workers =
            self.replicas.iter().map(|replica| Worker::new(replica, self.dtype)).collect::<Result<Vec<_>>>()?;
        let (generator, all_rows, mut done) = (Generator::stream(self.seed, self.steps), sizes.iter().sum(), 0);
        for (batch, &size) in batches.iter().zip(sizes) {
            for number in (0..workers[0].params.len()).rev().filter(|_| done > 0) {
                let _span = tracing::debug_span!("backward").entered();
                for worker in &mut workers {
                    worker.totals[number] = worker.take(number)?;
                }
            }
            // All shards set out before any device is given work that they would have to queue behind.
            let ranges = sharding::cut(size, &weights).into_iter().skip(own);
            let cut =
                |(worker, rows): (&Worker<M>, _)| Shard::cut(batch, rows, done, worker.replica.device(), self.dtype);
            let (shards, mut losses) = (workers.iter().zip(ranges).map(cut).collect::<Vec<_>>(), Vec::new());
            for (worker, shard) in workers.iter_mut().zip(shards) {
                worker.pass = None;
                if let Some(shard) = shard {
                    worker.started.get_or_insert_with(Instant::now);
                    let rows = shard.first_row..shard.first_row + shard.rows;
                    let _span = tracing::debug_span!("forward").entered();
                    let value = sharded(generator.clone(), rows, || loss(&worker.model, &shard).into_loss())?;
                    losses.push((worker, value, shard.rows));
                }
            }
            losses.into_iter().try_for_each(|(worker, loss, rows)| worker.begin_backward(loss, rows, all_rows))?;
            done += size;
        }
        Ok(workers)
    }

    /// Checks that the ranks are about to take the same step. Returns the weights of all their replicas, and the
    /// place among them of this rank's first.
    fn open_step(&self, sizes: &[usize]) -> Result<(Vec<f64>, usize), Failure> {
        let weights = self.replicas.iter().map(|replica| replica.share.weight).collect();
        if self.cluster.size() == 1 {
            return Ok((weights, 0));
        }
        let (description, mut hasher) =
            (format!("batches of {sizes:?} rows\n{}", self.describe()), DefaultHasher::new());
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
    let (_span, mut parts) = (tracing::debug_span!("backward").entered(), Vec::new());
    for worker in workers.iter_mut() {
        let grads = bucket.0.iter().map(|&number| worker.take(number)).collect::<Result<Vec<_>>>()?;
        if grads.iter().any(Option::is_some) {
            parts.push(bucket.pack(params, grads, worker.replica.device()));
        }
    }
    parts
        .extend(parts.is_empty().then(|| bucket.pack(params, vec![None; bucket.0.len()], workers[0].replica.device())));
    Ok(parts)
}

/// One answer that says whether all of a replica's copies have come. Joining none of their elements takes no kernel.
fn delivery(sums: &[Vec<Tensor>], rank: usize) -> Option<Pending<HostBuffer>> {
    let nothings: Vec<Tensor> = sums.iter().map(|copies| copies[rank].narrow(0, 0, 0)).collect();
    (!nothings.is_empty()).then(|| Tensor::cat(&nothings, 0).probe(Site::here("all_reduce")))
}

/// Each replica's gradients, from each bucket's copies.
fn hand_out(buckets: &[Bucket], params: &[Trainable], sums: Vec<Vec<Tensor>>, factor: f64) -> Vec<ByParam> {
    let mut replicas = vec![ByParam::new(); sums[0].len()];
    for (bucket, copies) in buckets.iter().zip(sums) {
        for (grads, flat) in replicas.iter_mut().zip(copies) {
            let flat = if factor == 1.0 { flat } else { flat * factor };
            grads.extend(bucket.unpack(params, &flat).into_iter().map(|(param, grad)| (param.id, grad)));
        }
    }
    replicas
}
