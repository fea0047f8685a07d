//! Cross-entropy, against labels or probabilities. It is computed and reduced in `f32`, and rounded once.

use super::autograd::any_tracked;
use super::label_counts::{self, Labels};
use super::launch::apply;
use super::{Reduction, Tensor, operation};
use crate::error::ensure;
use crate::ops::{Dims, Op};
use crate::{DType, Result};

/// The settings of [`Tensor::cross_entropy_with`]. The defaults are PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct CrossEntropyOptions {
    reduction: Reduction,
    ignore_index: i64,
    label_smoothing: f64,
}

impl Default for CrossEntropyOptions {
    fn default() -> Self {
        Self { reduction: Reduction::Mean, ignore_index: -100, label_smoothing: 0.0 }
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

    /// The share of each target, from 0 to 1, that is spread evenly over all the classes; none, unless set.
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self { label_smoothing, ..self }
    }
}

impl Tensor {
    /// The mean cross-entropy of logits `[batch, classes, ..]` against integer labels `[batch, ..]`, or of logits
    /// `[classes]` against one label. A label of -100 does not count; any other outside the classes is an error.
    ///
    /// In place of labels it takes probabilities, as floats in the shape of the logits.
    #[track_caller]
    pub fn cross_entropy(&self, labels: &Tensor) -> Tensor {
        self.cross_entropy_with(labels, CrossEntropyOptions::default())
    }

    /// As [`cross_entropy`](Self::cross_entropy), with other settings.
    #[track_caller]
    pub fn cross_entropy_with(&self, labels: &Tensor, options: CrossEntropyOptions) -> Tensor {
        operation("cross_entropy", &[self, labels], || cross_entropy(self, labels, None, options))
    }

    /// As [`cross_entropy_with`](Self::cross_entropy_with), with each class's terms multiplied by its weight in `[classes]`.
    /// As in PyTorch, a mean over labels is then divided by the sum of their weights.
    #[track_caller]
    pub fn cross_entropy_weighted(&self, labels: &Tensor, weights: &Tensor, options: CrossEntropyOptions) -> Tensor {
        operation("cross_entropy", &[self, labels, weights], || cross_entropy(self, labels, Some(weights), options))
    }
}

fn cross_entropy(
    logits: &Tensor,
    labels: &Tensor,
    weights: Option<&Tensor>,
    options: CrossEntropyOptions,
) -> Result<Tensor> {
    let CrossEntropyOptions { reduction, ignore_index, label_smoothing } = options;
    let (dim, classes) = logits.float()?.dimension(i32::from(logits.rank() > 1))?;
    let is_share = (0.0..=1.0).contains(&label_smoothing);
    ensure!(is_share, Invalid, "label smoothing must be from 0 to 1, not {label_smoothing}");
    if let Some(weights) = weights {
        ensure!(weights.shape() == [classes], Shape, "the weights must be [{classes}], not {:?}", weights.shape());
    }
    let spread = label_smoothing / classes as f64;
    // The logarithms of the probabilities, each times its class's weight.
    let terms = || {
        let shape = logits.spec().shape.iter().map(|_| 1).collect::<Dims>().with(dim, classes);
        let terms = logits.cast(DType::F32).log_softmax(dim);
        weights.into_iter().fold(terms, |terms, weights| terms * weights.reshape(&*shape))
    };
    if labels.dtype().is_float() && labels.shape() == logits.shape() {
        ensure!(ignore_index < 0, Invalid, "probabilities cannot be ignored, so they take no `ignore_index`");
        let target = labels.cast(DType::F32);
        let target = if label_smoothing > 0.0 { target * (1.0 - label_smoothing) + spread } else { target };
        return Ok(reduction.apply(-(terms() * target).sum(dim), logits.dtype()));
    }

    let mut losses = against_labels(logits, dim, labels, ignore_index)?;
    let is_ignored = || labels.cast(DType::I64).eq(ignore_index);
    let label_weights = weights.map(|weights| {
        let is_ignored = is_ignored();
        let own = weights.cast(DType::F32).gather(0, &labels.masked_fill(&is_ignored, 0).reshape(labels.numel()));
        own.reshape(labels.shape()).masked_fill(&is_ignored, 0)
    });
    if let Some(label_weights) = &label_weights {
        // If no label counts, the mean's gradient is NaN, and the mask keeps that from the logits.
        losses = (losses * label_weights).masked_fill(&label_weights.eq(0), 0);
    }
    if label_smoothing > 0.0 {
        losses = losses * (1.0 - label_smoothing) - terms().sum(dim).masked_fill(&is_ignored(), 0) * spread;
    }
    let count = (reduction == Reduction::Mean)
        .then(|| label_weights.map_or_else(|| label_counts::count(labels, ignore_index), |weights| weights.sum_all()));
    let loss = match &count {
        Some(count) => (losses.sum_all() / count).cast(logits.dtype()),
        None => reduction.apply(losses, logits.dtype()),
    };
    label_counts::note_cross_entropy(&loss, || Labels {
        labels: labels.clone(),
        weights: weights.cloned(),
        ignore_index,
        count: count.as_ref().map(Tensor::detach),
    });
    Ok(loss)
}

/// The `f32` loss for each label, in the labels' shape. The classes are along `dim`.
fn against_labels(logits: &Tensor, dim: usize, labels: &Tensor, ignore: i64) -> Result<Tensor> {
    let last = logits.rank() - 1;
    let order: Dims = (0..logits.rank()).filter(|&other| other != dim).chain([dim]).collect();
    let classes_last = logits.permute(&*order);
    let expected = &classes_last.shape()[..last];
    let is_misplaced = labels.shape() != expected && labels.shape() == &logits.shape()[..last];
    ensure!(!is_misplaced, Shape, "the classes must be dimension 1; flatten the logits to rows, and the labels too");
    ensure!(labels.shape() == expected, Shape, "the labels must be {expected:?}, not {:?}", labels.shape());
    let rows = match logits.rank() > 2 && logits.has_strided_lines_on_cpu(1) {
        true => logits.reshape(logits.spec().shape.around(1)),
        false => classes_last.as_rows()?,
    };
    let list = labels.reshape(labels.numel());
    let losses = apply(Op::CrossEntropy { ignore }, &[&rows, &list])?;
    let losses = losses.record(&[&rows], [&rows, &list, &losses], move |_, grad, [rows, labels, losses]| {
        if !any_tracked([grad, rows]) {
            return apply(Op::CrossEntropyBackward { ignore }, &[grad, rows, labels, losses]);
        }
        let shape = rows.spec().shape.with(1, 1);
        let labels = labels.cast(DType::I64).reshape(&*shape);
        let classes = Tensor::arange(0, rows.shape()[1], 1, rows.device());
        let is_label = classes.reshape(&[rows.shape()[1], 1][..rows.rank() - 1]).eq(&labels);
        let is_ignored = labels.eq(ignore);
        let probabilities = rows.cast(DType::F32).masked_fill(&is_ignored, 0).softmax(1);
        Ok((probabilities - is_label.cast(DType::F32)) * grad.reshape(&*shape).masked_fill(&is_ignored, 0))
    });
    Ok(losses.reshape(expected))
}
