//! A step whose loss is over the whole batch's outputs.
//!
//! Each rank's first replica gets all the outputs, and computes the loss. On rank 0 that replica's backward pass starts
//! from the loss, so a parameter that the loss itself uses is counted once. Every other replica's pass starts from the
//! gradients of its own outputs.

use std::sync::Arc;

use super::cluster::{Cluster, Failure};
use super::evaluation::IntoTensor;
use super::objective::{Context, Objective, alike_everywhere};
use super::weighting::ShardLoss;
use super::worker::Worker;
use super::{Batch, DataParallel, Loss, Shard, Step, batch};
use crate::devices::Block;
use crate::error::{Site, ensure, error};
use crate::nn::Module;
use crate::ops::Spec;
use crate::tensor::{LabelUse, users_code};
use crate::{DType, Device, Result, Tensor};

/// What the forward closure of a [joined step](DataParallel::step_joined) returns: a [`Batch`], or a `Result` of one.
pub trait IntoBatch: sealed::IntoBatch {}

impl<B: sealed::IntoBatch> IntoBatch for B {}

mod sealed {
    pub trait IntoBatch {
        type Batch: super::Batch;

        fn into_batch(self) -> crate::Result<Self::Batch>;
    }
}

impl<B: Batch> sealed::IntoBatch for B {
    type Batch = B;

    fn into_batch(self) -> Result<B> {
        Ok(self)
    }
}

impl<B: Batch> sealed::IntoBatch for Result<B> {
    type Batch = B;

    fn into_batch(self) -> Result<B> {
        self
    }
}

impl<M: Module + Clone> DataParallel<M> {
    /// A [`step`](Self::step) for a loss that mixes the batch's rows, as in-batch negatives do. Any number of devices and
    /// ranks then follows one to rounding.
    ///
    /// `forward` is called for each replica that has rows, and gives tensors with a row for each of its shard's. These are
    /// joined on the first device. `loss` gets that device's model and all the rows, and returns one value, as a `Tensor` or
    /// a `Result` of one. To have labels there too, return them from `forward`.
    ///
    /// ```
    /// # use consort::{Device, Tensor, nn::Linear, train::{DataParallel, Sgd}};
    /// # let devices = [Device::Cpu(0), Device::Cpu(1)];
    /// # let pairs = (Tensor::randn([8, 3], devices[0]), Tensor::randn([8, 3], devices[0]));
    /// let mut trainer = DataParallel::new(Linear::new(3, 4, devices[0]), Sgd::new(0.1), &devices)?;
    /// trainer.step_joined(
    ///     &pairs,
    ///     |model, shard| (model.forward(&shard.batch.0), model.forward(&shard.batch.1)),
    ///     |_, (left, right)| left.linear(right, None).cross_entropy(&Tensor::arange(0, 8, 1, left.device())),
    /// )?;
    /// # Ok::<(), consort::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`step`](Self::step). Across machines, rank 0 must have a row.
    #[track_caller]
    pub fn step_joined<B: Batch, O: IntoBatch, L: IntoTensor>(
        &mut self,
        batch: &B,
        forward: impl FnMut(&M, &Shard<B>) -> O,
        loss: impl FnMut(&M, &O::Batch) -> L,
    ) -> Result<Step> {
        self.take_step(std::slice::from_ref(batch), Joined(forward, loss), Site::here("step"))
    }

    /// As [`step_deferred`](Self::step_deferred), for a [joined](Self::step_joined) step.
    #[track_caller]
    pub fn step_joined_deferred<B: Batch, O: IntoBatch, L: IntoTensor>(
        &mut self,
        batch: &B,
        forward: impl FnMut(&M, &Shard<B>) -> O,
        loss: impl FnMut(&M, &O::Batch) -> L,
    ) -> Result<Option<Step>> {
        self.defer_step(std::slice::from_ref(batch), Joined(forward, loss), Site::here("step"))
    }
}

/// The forward closure and the loss.
pub(super) struct Joined<F, G>(pub F, pub G);

/// One replica's outputs.
struct Part {
    worker: usize,
    rows: usize,
    outputs: Vec<Tensor>,
    /// The same on the first device, as the loss gets them.
    copies: Vec<Tensor>,
}

impl<M, B, O, L, F, G> Objective<M, B> for Joined<F, G>
where
    M: Module + Clone,
    O: IntoBatch,
    L: IntoTensor,
    F: FnMut(&M, &Shard<B>) -> O,
    G: FnMut(&M, &O::Batch) -> L,
{
    fn begin(
        &mut self,
        workers: &mut [Worker<M>],
        shards: Vec<Option<Shard<B>>>,
        step: &Context,
    ) -> Result<Vec<(usize, ShardLoss)>, Failure> {
        let home = workers[0].replica.device();
        let leads = step.cluster.rank() == 0;
        let mut parts = Vec::new();
        let mut form = None;
        for (number, (worker, shard)) in workers.iter_mut().zip(shards).enumerate() {
            let Some(shard) = shard else { continue };
            let outputs = form.insert(step.forward(worker, &shard, &mut self.0).into_batch()?);
            parts.push(Part::new(number, shard.rows, batch::tensors(outputs), home, leads && number == 0)?);
        }
        let mut whole = across_ranks(join(&parts)?, step.cluster)?.into_iter();
        let Some(form) = form else { return Ok(Vec::new()) };
        let whole = form.map(&mut |own| whole.next().unwrap_or_else(|| own.clone()));
        drop(form);
        let loss = alike_everywhere(step.for_batch.clone(), || users_code(|| (self.1)(&workers[0].model, &whole)));
        Ok(begin_backward(workers, parts, loss.into_tensor()?, leads, step)?)
    }
}

impl Part {
    /// The copies are leaves, unless this replica's pass starts from the loss.
    fn new(worker: usize, rows: usize, outputs: Vec<Tensor>, home: Device, leads: bool) -> Result<Self> {
        let given = batch::rows(&outputs)?;
        ensure!(given == rows, Shape, "the forward closure must give a result for each of {rows} rows, not {given}");
        let copy = |output: &Tensor| match output.is_tracked() && !leads {
            true => output.detach().to(home).requires_grad(),
            false => output.to(home),
        };
        Ok(Self { worker, rows, copies: outputs.iter().map(copy).collect(), outputs })
    }
}

/// This process's rows of each output.
fn join(parts: &[Part]) -> Result<Vec<Tensor>> {
    let count = parts.first().map_or(0, |part| part.copies.len());
    let are_alike = parts.iter().all(|part| part.copies.len() == count);
    ensure!(are_alike, Shape, "the forward closure must give as many tensors for every shard");
    let joined = |number: usize| {
        let joined = Tensor::cat(&parts.iter().map(|part| part.copies[number].clone()).collect::<Vec<_>>(), 0);
        joined.check().map(|()| joined)
    };
    (0..count).map(joined).collect()
}

/// Every rank's rows of each output. The others' come through the host, and are not tracked.
fn across_ranks(own: Vec<Tensor>, cluster: &Cluster) -> Result<Vec<Tensor>, Failure> {
    if cluster.size() == 1 {
        return Ok(own);
    }
    let mut bytes = Vec::new();
    for output in &own {
        bytes.extend_from_slice(output.request(Site::here("step")).wait()?.bytes());
    }
    let row_form: Vec<String> =
        own.iter().map(|output| format!("{} {:?}", output.dtype(), &output.shape()[1..])).collect();
    let ranks = cluster.exchange("the outputs", (own.first().map_or(0, |first| first.shape()[0]), row_form))?;
    let (_, first) = &ranks[0];
    if let Some(rank) = ranks.iter().position(|(rows, form)| *rows > 0 && form != first) {
        let cause =
            error!(Shape, "the rows of the outputs are {first:?} on rank 0, and {:?} on rank {rank}", ranks[rank].1);
        return Err(Failure::Shared(cause));
    }
    let all = cluster.gather("the outputs", &bytes).map_err(Failure::Shared)?;
    let mut unread: Vec<&[u8]> = all.iter().map(Vec::as_slice).collect();
    let mut whole = Vec::new();
    for output in own {
        let mut pieces = Vec::new();
        for (rank, (&(rows, _), unread)) in ranks.iter().zip(&mut unread).enumerate() {
            let spec = Spec { dtype: output.dtype(), shape: output.spec().shape.with(0, rows) };
            let mut block = Block::new(spec.bytes())?;
            block.bytes_mut().copy_from_slice(unread.split_off(..spec.bytes()).expect("the ranks agree on the rows"));
            let is_own = rank == cluster.rank();
            pieces.push(if is_own {
                output.clone()
            } else {
                Tensor::from_host(Arc::new(block), spec, output.device())
            });
        }
        whole.push(Tensor::cat(&pieces, 0));
    }
    Ok(whole)
}

/// Readies the passes that start from their outputs' gradients, and returns the loss if this rank's first starts from it.
fn begin_backward<M: Module + Clone>(
    workers: &mut [Worker<M>],
    mut parts: Vec<Part>,
    loss: Tensor,
    leads: bool,
    step: &Context,
) -> Result<Vec<(usize, ShardLoss)>> {
    loss.check()?;
    ensure!(loss.numel() == 1, Shape, "a loss must be one value, not {:?}", loss.shape());
    let own_rows = parts.extract_if(.., |part| leads && part.worker == 0).map(|part| part.rows).sum();
    let copies: Vec<&Tensor> = parts.iter().flat_map(|part| &part.copies).collect();
    let mut grads = match loss.is_tracked() && !copies.is_empty() {
        true => (loss.cast(DType::F32) * step.loss_factor).partial_backward(&copies)?,
        false => Vec::new(),
    }
    .into_iter();
    for part in &parts {
        // The gradient of this sum for each output is the loss's.
        let term = |(output, grad): (&Tensor, Option<Tensor>)| {
            Some(
                (output.cast(DType::F32) * grad?.to(output.device()))
                    .sum_all()
                    .to(workers[part.worker].replica.device()),
            )
        };
        let sum = part.outputs.iter().zip(grads.by_ref()).filter_map(term).reduce(|total, term| total + term);
        workers[part.worker].begin_backward_from(sum, part.rows)?;
    }
    let loss = ShardLoss { loss: Loss::weighted(loss, step.all_rows as f64), rows: own_rows, labels: LabelUse::None };
    Ok(leads.then_some((0, loss)).into_iter().collect())
}
