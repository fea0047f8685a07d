//! Losses. They are computed and reduced in `f32`, and rounded once.

use super::launch::apply;
use super::{Tensor, label_counts, operation};
use crate::error::ensure;
use crate::ops::{Dims, Op};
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
}

impl Reduction {
    fn apply(self, losses: Tensor, dtype: DType) -> Tensor {
        match self {
            Self::Mean => losses.mean_all(),
            Self::Sum => losses.sum_all(),
            Self::None => losses,
        }
        .cast(dtype)
    }
}

/// The settings of [`Tensor::cross_entropy_with`]. The defaults are PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct CrossEntropyOptions {
    reduction: Reduction,
    ignore_index: i64,
}

impl Default for CrossEntropyOptions {
    fn default() -> Self {
        Self { reduction: Reduction::Mean, ignore_index: -100 }
    }
}

impl CrossEntropyOptions {
    /// How to combine the losses; by their mean, unless set.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// The label that does not count; -100, unless set.
    pub fn ignore_index(self, ignore_index: i64) -> Self {
        Self { ignore_index, ..self }
    }
}

impl Tensor {
    /// The mean cross-entropy of logits `[batch, classes, ..]` against integer labels `[batch, ..]`, or of logits
    /// `[classes]` against one label. A label of -100 does not count; any other outside the classes is an error.
    #[track_caller]
    pub fn cross_entropy(&self, labels: &Tensor) -> Tensor {
        self.cross_entropy_with(labels, CrossEntropyOptions::default())
    }

    /// As [`cross_entropy`](Self::cross_entropy), with other settings.
    #[track_caller]
    pub fn cross_entropy_with(&self, labels: &Tensor, options: CrossEntropyOptions) -> Tensor {
        operation("cross_entropy", &[self, labels], || {
            let ((classes, _), ignore) = (self.dimension(i32::from(self.rank() > 1))?, options.ignore_index);
            let order: Dims = (0..self.rank()).filter(|&dim| dim != classes).chain([classes]).collect();
            let logits = self.permute(&*order);
            let expected = &logits.shape()[..self.rank() - 1];
            let classes_last = labels.shape() != expected && labels.shape() == &self.shape()[..self.rank() - 1];
            ensure!(
                !classes_last,
                Shape,
                "the classes must be dimension 1; flatten the logits to rows, and the labels too"
            );
            ensure!(labels.shape() == expected, Shape, "the labels must be {expected:?}, not {:?}", labels.shape());
            let rows = match self.rank() > 2 && self.has_strided_lines_on_cpu(1) {
                true => self.reshape(self.spec().shape.around(1)),
                false => logits.as_rows()?,
            };
            let list = labels.reshape(labels.numel());
            let losses = apply(Op::CrossEntropy { ignore }, &[&rows, &list])?;
            let losses = losses.record(&[&rows], [&rows, &list, &losses], move |_, grad, [rows, labels, losses]| {
                apply(Op::CrossEntropyBackward { ignore }, &[grad, rows, labels, losses])
            });
            let count = (options.reduction == Reduction::Mean).then(|| label_counts::count(&list, ignore));
            let loss = match &count {
                Some(count) => (losses.sum_all() / count).cast(self.dtype()),
                None => options.reduction.apply(losses.reshape(expected), self.dtype()),
            };
            label_counts::note_cross_entropy(&loss, labels, ignore, count);
            Ok(loss)
        })
    }

    /// The squared error against a target of the same shape.
    #[track_caller]
    pub fn mse_loss(&self, target: &Tensor, reduction: Reduction) -> Tensor {
        operation("mse_loss", &[self, target], || {
            let (x, target) = self.against(target)?;
            Ok(reduction.apply((x - target).pow(2), self.dtype()))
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
        ensure!(self.dtype().is_float(), DType, "needs floats, not {}", self.dtype());
        ensure!(
            self.shape() == target.shape(),
            Shape,
            "the target must be {:?}, not {:?}",
            self.shape(),
            target.shape()
        );
        Ok((self.cast(DType::F32), target.cast(DType::F32)))
    }
}
