//! Losses that compare each element with its target. They are computed and reduced in `f32`, and rounded once.

use super::launch::apply_donating;
use super::{Tensor, operation};
use crate::error::ensure;
use crate::ops::{BinaryOp, Op};
use crate::{DType, Result};

/// How the losses of a batch are combined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean, over those that count.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// They are not.
    None,
    /// Their sum over the size of the first dimension. For [`kl_div`](Tensor::kl_div) that is the mean divergence of a row.
    BatchMean,
}

impl Reduction {
    pub(super) fn apply(self, losses: Tensor, dtype: DType) -> Tensor {
        match self {
            Self::Mean => losses.mean_all(),
            Self::Sum => losses.sum_all(),
            Self::None => losses,
            Self::BatchMean => losses.sum_all() / losses.lifted_shape()[0],
        }
        .cast(dtype)
    }
}

impl Tensor {
    /// The squared error against a target of the same shape.
    #[track_caller]
    pub fn mse_loss(&self, target: &Tensor, reduction: Reduction) -> Tensor {
        operation("mse_loss", &[self, target], || {
            let (x, target) = self.against(target)?;
            Ok(reduction.apply((x - target).pow(2), self.dtype()))
        })
    }

    /// The absolute error against a target of the same shape.
    #[track_caller]
    pub fn l1_loss(&self, target: &Tensor, reduction: Reduction) -> Tensor {
        operation("l1_loss", &[self, target], || {
            let (x, target) = self.against(target)?;
            Ok(reduction.apply((x - target).abs(), self.dtype()))
        })
    }

    /// Half the squared error against a target of the same shape, up to an error of `delta`. From there it goes on as a
    /// straight line. PyTorch's `smooth_l1_loss` is this over `delta`.
    #[track_caller]
    pub fn huber_loss(&self, target: &Tensor, delta: f64, reduction: Reduction) -> Tensor {
        operation("huber_loss", &[self, target], || {
            ensure!(delta > 0.0, Invalid, "delta must be above 0, not {delta}");
            let (x, target) = self.against(target)?;
            let error = x.detach() - target.detach();
            let huber = Op::BinaryScalar { op: BinaryOp::Huber, scalar: delta.into(), reversed: false };
            let losses = apply_donating(huber, &[&error], &[true])?;
            let losses = losses.record(&[&x, &target], [&x, &target], move |input, grad, [x, target]| {
                let error = if input == 0 { x - target } else { target - x };
                let bounded = error.detach().clamp(-delta, delta);
                // An error of exactly `delta` has no curvature, as in PyTorch.
                let bounded =
                    if error.is_tracked() { bounded.abs().lt(delta).where_cond(error, &bounded) } else { bounded };
                Ok(bounded * grad)
            });
            Ok(reduction.apply(losses, self.dtype()))
        })
    }

    /// The terms of the Kullback-Leibler divergence, `target * (log(target) - self)`. As in PyTorch, this tensor holds the
    /// *logarithms* of probabilities, and the target probabilities. The usual reduction is [`Reduction::BatchMean`].
    #[track_caller]
    pub fn kl_div(&self, target: &Tensor, reduction: Reduction) -> Tensor {
        operation("kl_div", &[self, target], || {
            let (x, target) = self.against(target)?;
            let logarithm = target.masked_fill(&target.eq(0), 1).log();
            Ok(reduction.apply((logarithm - x) * target, self.dtype()))
        })
    }

    /// The binary cross-entropy of probabilities against targets of the same shape, both from 0 to 1. As in PyTorch,
    /// a logarithm is never below -100.
    #[track_caller]
    pub fn binary_cross_entropy(&self, target: &Tensor, reduction: Reduction) -> Tensor {
        operation("binary_cross_entropy", &[self, target], || {
            let unit = |x: &Tensor, message| x.checked(&x.ge(0).logical_and(x.le(1)), message);
            let (p, target) = self.against(target)?;
            let (p, target) =
                (unit(&p, "a probability is not from 0 to 1")?, unit(&target, "a target is not from 0 to 1")?);
            // The floors are applied first, so that no infinity is made on the way.
            let (x, t, never, always) = (p.detach(), target.detach(), p.eq(0), p.eq(1));
            let yes = x.masked_fill(&never, 1).log().masked_fill(&never, -100).clamp_min(-100);
            let no = (-x.masked_fill(&always, 0)).log1p().masked_fill(&always, -100);
            let losses =
                ((&t - 1) * no - t * yes).record(&[&p, &target], [&p, target.saved_for(&p)], |input, grad, [p, t]| {
                    Ok(match input {
                        0 => grad * (p - t) / (p * (1.0 - p)).clamp_min(1e-12),
                        // As in PyTorch, the target's gradient has no floor.
                        _ => grad * ((-p).log1p() - p.log()),
                    })
                });
            Ok(reduction.apply(losses, self.dtype()))
        })
    }

    /// As [`binary_cross_entropy`](Self::binary_cross_entropy) of the sigmoid of these logits, but accurate for any.
    #[track_caller]
    pub fn binary_cross_entropy_with_logits(&self, target: &Tensor, reduction: Reduction) -> Tensor {
        operation("binary_cross_entropy_with_logits", &[self, target], || {
            let (logits, target) = self.against(target)?;
            let (x, t) = (logits.detach(), target.detach());
            let losses = (1.0 - t) * &x + (-&x).relu() + (-x.abs()).exp().log1p();
            let losses =
                losses.record(&[&logits, &target], [&logits, target.saved_for(&logits)], |input, grad, [x, t]| {
                    Ok(if input == 0 { grad * (x.sigmoid() - t) } else { -grad * x })
                });
            Ok(reduction.apply(losses, self.dtype()))
        })
    }

    /// Both as `f32`. They may not broadcast: `[n, 1]` against `[n]` is nearly always a mistake.
    fn against(&self, target: &Tensor) -> Result<(Tensor, Tensor)> {
        ensure!(
            self.shape() == target.shape(),
            Shape,
            "the target must be {:?}, not {:?}",
            self.shape(),
            target.shape()
        );
        Ok((self.float()?.cast(DType::F32), target.cast(DType::F32)))
    }
}
