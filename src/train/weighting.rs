//! How much each shard's loss counts for, when the closure has not said.

use serde::{Deserialize, Serialize};

use super::Loss;
use super::loss::Weight;
use crate::Tensor;
use crate::tensor::LabelUse;

/// What a loss closure has given for a shard.
pub(super) struct ShardLoss {
    pub loss: Loss,
    pub rows: usize,
    pub labels: LabelUse,
}

/// What the ranks tell each other of a shard whose loss has labels in it.
#[derive(Serialize, Deserialize)]
pub(super) enum Form {
    Mean { labels: usize, rows: usize, factors: Vec<u64> },
    Mixed,
}

/// It lasts for one step.
#[derive(Default)]
pub(super) struct Weighting {
    /// From the first mean over labels: how many of them weigh as much as a row, and what it was multiplied by.
    first: Option<(f64, Vec<u64>)>,
}

impl Weighting {
    /// Weights the shards of one batch by their labels, if every loss that has any is the same multiple of their mean.
    /// A closure that multiplies each by its own number has done some weighting itself.
    /// `forms` are those of all ranks.
    pub(super) fn apply<'a>(&mut self, shards: impl Iterator<Item = &'a mut ShardLoss>, forms: Vec<Form>) {
        let mut is_uniform = true;
        for form in forms {
            is_uniform &= match form {
                Form::Mean { labels: 0, .. } => true,
                Form::Mean { labels, rows, factors } => {
                    self.first.get_or_insert_with(|| (labels as f64 / rows as f64, factors.clone())).1 == factors
                }
                Form::Mixed => false,
            };
        }
        let labels_per_row = self.first.as_ref().map_or(1.0, |first| first.0);
        for ShardLoss { loss, labels, .. } in shards.filter(|_| is_uniform) {
            if let LabelUse::Mean { count, .. } = std::mem::take(labels) {
                loss.weight = Some(Weight::Labels(count / labels_per_row));
            }
        }
    }
}

impl ShardLoss {
    pub(super) fn form(&self) -> Option<Form> {
        match &self.labels {
            LabelUse::None => None,
            LabelUse::Mean { labels, factors, .. } => {
                Some(Form::Mean { labels: *labels, rows: self.rows, factors: factors.clone() })
            }
            LabelUse::Mixed { .. } => Some(Form::Mixed),
        }
    }

    /// The labels that count, if its weight takes no account of them.
    pub(super) fn lost_count(&self) -> Option<&Tensor> {
        match &self.labels {
            LabelUse::None => None,
            LabelUse::Mean { count, .. } | LabelUse::Mixed { count } => Some(count),
        }
    }
}
