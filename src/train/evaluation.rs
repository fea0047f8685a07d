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
    /// Nothing waits, and other ranks take no part.
    #[track_caller]
    pub fn evaluate<B: Batch>(&self, batch: &B, forward: impl Evaluator<M, B>) -> Result<Tensor> {
        let outcome = on_behalf_of(Site::here("evaluate"), || self.evaluate_shards(batch, forward));
        outcome.map_err(|error| self.blame_unlisted(error))
    }

    fn evaluate_shards<B: Batch>(&self, batch: &B, mut forward: impl Evaluator<M, B>) -> Result<Tensor> {
        self.share_buffer_edits();
        let weights: Vec<f64> = self.replicas.iter().map(|replica| replica.share.weight).collect();
        let cut = |(replica, rows): (&Replica<M>, _)| Shard::cut(batch, rows, 0, replica.device(), self.dtype);
        let shards: Vec<_> = self.replicas.iter().zip(sharding::cut(batch::rows(batch)?, &weights)).map(cut).collect();
        let mut parts = Vec::new();
        for (replica, shard) in self.replicas.iter().zip(&shards) {
            let Some(shard) = shard else { continue };
            let mut model = replica.snapshot(self.dtype);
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
