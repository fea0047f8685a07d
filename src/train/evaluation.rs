//! Running a trainer's replicas on a batch, without training them.

use super::replica::Replica;
use super::{Batch, DataParallel, Shard, batch, sharding};
use crate::error::{Site, ensure};
use crate::nn::Module;
use crate::tensor::{on_behalf_of, users_code};
use crate::{Result, Tensor};

/// A closure for [`DataParallel::evaluate`]. It returns a `Tensor`, or a `Result` of one.
pub trait Evaluator<M, B>: FnMut(&M, &Shard<B>) -> <Self as Evaluator<M, B>>::Returned {
    /// What it returns.
    type Returned: IntoTensor;
}

impl<M, B, R: IntoTensor, F: FnMut(&M, &Shard<B>) -> R> Evaluator<M, B> for F {
    type Returned = R;
}

/// A `Tensor`, or a `Result` of one.
pub trait IntoTensor: sealed::IntoTensor {}

impl<T: sealed::IntoTensor> IntoTensor for T {}

mod sealed {
    pub trait IntoTensor {
        fn into_tensor(self) -> crate::Result<crate::Tensor>;
    }
}

impl sealed::IntoTensor for Tensor {
    fn into_tensor(self) -> Result<Tensor> {
        Ok(self)
    }
}

impl sealed::IntoTensor for Result<Tensor> {
    fn into_tensor(self) -> Result<Tensor> {
        self
    }
}

impl<M: Module + Clone> DataParallel<M> {
    /// Runs `forward` on each shard of a batch, with the replicas untracked and in evaluation mode. It returns
    /// something for each of the shard's rows, or an error, and these are joined, in order, on the first device.
    /// Nothing waits. Other ranks take no part unless the model is [partitioned](Self::partitioned): then all call this, each
    /// with any batch, or else [`with_whole_model`](Self::with_whole_model) around it.
    #[track_caller]
    pub fn evaluate<B: Batch>(&self, batch: &B, forward: impl Evaluator<M, B>) -> Result<Tensor> {
        let evaluate = || self.with_whole_model(|trainer| trainer.evaluate_shards(batch, forward));
        let outcome = on_behalf_of(Site::here("evaluate"), evaluate);
        outcome.map_err(|error| self.blame_unlisted(error))
    }

    fn evaluate_shards<B: Batch>(&self, batch: &B, mut forward: impl Evaluator<M, B>) -> Result<Tensor> {
        self.share_buffer_edits();
        let weights = self.own_weights();
        let cut = |(replica, rows): (&Replica<M>, _)| Shard::cut(batch, rows, 0, replica.device(), self.dtype);
        let shards: Vec<_> = self.replicas.iter().zip(sharding::cut(batch::rows(batch)?, &weights)).map(cut).collect();
        let mut parts = Vec::new();
        for (number, shard) in shards.iter().enumerate() {
            let Some(shard) = shard else { continue };
            let mut model = self.snapshot_of(number);
            model.eval();
            let part = sealed::IntoTensor::into_tensor(users_code(|| forward(&model, shard)))?;
            part.check()?;
            ensure!(
                part.shape().first() == Some(&shard.rows),
                Shape,
                "evaluation must give a result for each of the shard's {} rows, not {:?}",
                shard.rows,
                part.shape()
            );
            parts.push(part.to(self.devices()[0]));
        }
        Ok(Tensor::cat(&parts, 0))
    }
}
