//! What a loss closure returns.

use crate::error::ensure;
use crate::{DType, Result, Tensor};

/// A shard's mean loss, and how much it counts for beside the other shards'.
#[derive(Clone, Debug)]
pub struct Loss {
    pub(super) value: Tensor,
    /// `None` for the shard's rows.
    pub(super) weight: Option<Weight>,
}

#[derive(Clone, Debug)]
pub(super) enum Weight {
    Known(f64),
    Counted(Tensor),
    /// The labels of a cross-entropy that count, in rows. If there are none, its gradients are zero.
    Labels(Tensor),
}

impl Loss {
    /// A mean over `weight` things, where that is not the shard's rows.
    pub fn weighted(mean: Tensor, weight: f64) -> Self {
        Self { value: mean, weight: Some(Weight::Known(weight)) }
    }

    /// A mean over a number of things that is counted on the device, such as `labels.ne(-100).sum_all()`. The count
    /// stays there, unless the losses of a step depend on different parameters, or there are several machines.
    pub fn counted(mean: Tensor, count: &Tensor) -> Self {
        Self { value: mean, weight: Some(Weight::Counted(count.detach().cast(DType::F32))) }
    }

    /// A count's value is checked on the device, with the step's tally.
    pub(super) fn weight(&self, rows: usize) -> Result<Weight> {
        self.value.check()?;
        ensure!(
            self.value.numel() == 1,
            Shape,
            "a loss must be one value, the shard's mean, not {:?}",
            self.value.shape()
        );
        let weight = self.weight.clone().unwrap_or(Weight::Known(rows as f64));
        match &weight {
            Weight::Known(weight) => {
                let is_weight = weight.is_finite() && *weight >= 0.0;
                ensure!(is_weight, Invalid, "a loss's weight must be finite and not negative, not {weight}");
            }
            Weight::Counted(count) | Weight::Labels(count) => {
                count.check()?;
                ensure!(count.numel() == 1, Shape, "a loss's count must be one value, not {:?}", count.shape());
            }
        }
        Ok(weight)
    }
}

/// A [`Loss`], a `Tensor`, or a `Result` of either.
///
/// A tensor is a mean over the shard's rows. One from [`cross_entropy`](Tensor::cross_entropy) is a mean over the
/// labels that are not ignored, and stays so if it is cast, multiplied by the same number in every shard, or added to a
/// number, to a penalty on the weights, or to another for the same labels.
pub trait IntoLoss: sealed::IntoLoss {}

impl<L: sealed::IntoLoss> IntoLoss for L {}

mod sealed {
    pub trait IntoLoss {
        fn into_loss(self) -> crate::Result<super::Loss>;
    }
}

impl sealed::IntoLoss for Loss {
    fn into_loss(self) -> Result<Loss> {
        Ok(self)
    }
}

impl sealed::IntoLoss for Tensor {
    fn into_loss(self) -> Result<Loss> {
        Ok(Loss { value: self, weight: None })
    }
}

impl<L: IntoLoss> sealed::IntoLoss for Result<L> {
    fn into_loss(self) -> Result<Loss> {
        self?.into_loss()
    }
}
