//! The few numbers that decide a data-parallel step. They are summed over the replicas like one more bucket.
//!
//! A replica's tally depends on its losses, its merged buffers and its copy of every bucket. So if any of those has
//! failed anywhere, the sum fails everywhere, and no replica updates.

use super::verdict::{self, nothing_of};
use crate::error::ensure;
use crate::{DType, Device, Result, Tensor};

/// A tally has the loss, the weight that was counted on the device, and the sum of the counts that are no weights. Then
/// come the gradients' [sums of squares](Tensor::sum_squares). If some shards' losses have lost their counts of labels,
/// it ends with the sum of those counts, and the sum of their squares over the shards' rows.
const SCALARS: usize = 3;

/// What the host knows of a step before the device has answered.
#[derive(Debug)]
pub(super) struct Tally {
    pub rows: usize,
    /// The weights that were given as numbers, added up. Across ranks they are counted on the devices instead.
    pub known_weight: f64,
    /// Of the parameters that have gradients, in the order of their sums of squares.
    pub names: Vec<String>,
    pub clip_norm: Option<f64>,
    /// What the gradients have been multiplied by.
    pub loss_factor: f64,
    pub has_lost_counts: bool,
}

/// What a tally says.
pub(super) struct Totals {
    pub loss: f32,
    pub weight: f64,
    pub grad_norm: Option<f64>,
    pub skipped: Option<String>,
    /// Shards have counted by their rows, though the labels that count were not in proportion to those.
    pub is_misweighted: bool,
}

/// One replica's part of the loss and of the counted weight.
pub(super) struct Losses {
    /// Vectors of one element, or of none.
    shares: Vec<Tensor>,
    counts: Vec<Tensor>,
    /// The two sums of the counts that have been lost.
    lost: Option<Tensor>,
    device: Device,
}

impl Losses {
    pub(super) fn new(device: Device) -> Self {
        Self { shares: Vec::new(), counts: Vec::new(), lost: None, device }
    }

    pub(super) fn add(&mut self, share: &Tensor, count: Option<Tensor>) {
        self.shares.push(share.detach().reshape(1).to(self.device));
        self.counts.extend(count.map(|count| count.reshape(1).to(self.device)));
    }

    /// Counts a weight that only this rank knows.
    pub(super) fn add_known_weight(&mut self, weight: f64) {
        self.counts.push(Tensor::full([1], weight, DType::F32, self.device));
    }

    pub(super) fn add_lost_count(&mut self, count: &Tensor, rows: usize) {
        let count = count.cast(DType::F32).reshape(1).to(self.device);
        let sums = Tensor::cat(&[count.clone(), count.pow(2) / rows], 0);
        self.lost = self.lost.take().into_iter().chain([sums]).reduce(|total, sums| total + sums);
    }

    pub(super) fn has_lost_counts(&self) -> bool {
        self.lost.is_some()
    }

    /// Makes the tally fail if this tensor has.
    pub(super) fn depend_on(&mut self, tensor: &Tensor) {
        self.shares.push(nothing_of(tensor).to(self.device));
    }

    pub(super) fn last(&self) -> Option<&Tensor> {
        self.shares.last()
    }

    /// The replica's tally, with the sums of squares of these gradients.
    pub(super) fn tally(&self, grads: &[Tensor], with_lost_counts: bool) -> Tensor {
        let zeros = |count: usize| Tensor::zeros([count], DType::F32, self.device);
        let loss = match &self.shares[..] {
            [] => zeros(1),
            [only] if only.numel() == 1 => only.clone(),
            shares => Tensor::cat(shares, 0).sum_keepdim(0),
        };
        let mut parts = vec![loss];
        if self.counts.is_empty() {
            parts.push(zeros(2));
        } else {
            let counts = Tensor::cat(&self.counts, 0);
            let is_weight = counts.ge(0).logical_and(counts.lt(f32::INFINITY));
            parts.extend([counts.sum_keepdim(0), counts.masked_fill(&is_weight, 0).sum_keepdim(0)]);
        }
        if !grads.is_empty() {
            parts.push(Tensor::sum_squares(grads).reshape(2 * grads.len()));
        }
        if with_lost_counts {
            parts.push(self.lost.clone().unwrap_or_else(|| zeros(2)));
        }
        Tensor::cat(&parts, 0)
    }
}

impl Tally {
    fn squares(&self, sum: &Tensor) -> Tensor {
        sum.narrow(0, SCALARS, 2 * self.names.len()).reshape([2, self.names.len()])
    }

    /// Whether the gradients are finite, and the factor of the update, from a replica's copy of the summed tallies.
    pub(super) fn decide(&self, sum: &Tensor) -> (Tensor, Tensor) {
        let squares = self.squares(sum);
        let (counts, correction) = self.correction(sum);
        let are_finite = verdict::are_finite(&squares);
        let applies = are_finite.logical_and(&counts).logical_and(sum.narrow(0, 2, 1).eq(0));
        (are_finite, verdict::factor(&squares, correction, self.clip_norm, &applies))
    }

    /// Whether anything counts, and what makes the summed gradients those of the whole batch's mean loss. Each loss was
    /// scaled by the rows, because the sum of the weights was not known yet.
    pub(super) fn correction(&self, sum: &Tensor) -> (Tensor, Tensor) {
        let weight = sum.narrow(0, 1, 1) + self.known_weight;
        let counts = weight.gt(0);
        let correction = (self.rows as f64 / self.loss_factor) as f32 / counts.where_cond(weight, 1.0);
        (counts, correction)
    }

    /// Reads the summed tallies on the host.
    pub(super) fn totals(&self, sum: &[f32]) -> Result<Totals> {
        let ([loss, counted, invalid], rest) = sum.split_first_chunk().expect("a tally has its scalars");
        let (squares, lost) = rest.split_at(2 * self.names.len());
        ensure!(*invalid == 0.0, Invalid, "a loss's weight must be finite and not negative, not {invalid}");
        let weight = self.known_weight + f64::from(*counted);
        let correction = self.rows as f64 / weight;
        let norm = verdict::norm(squares, &self.names);
        let scale = if weight > 0.0 { correction } else { 1.0 } / self.loss_factor;
        // This is 1 if every shard has as many labels for each row, and otherwise more.
        let unevenness = match *lost {
            [counts, squares] => f64::from(squares) * self.rows as f64 / f64::from(counts).powi(2),
            _ => 1.0,
        };
        Ok(Totals {
            loss: (f64::from(*loss) * correction) as f32,
            weight,
            grad_norm: self.clip_norm.and(norm.as_ref().ok()).map(|norm| norm * scale),
            skipped: norm.err(),
            is_misweighted: unevenness > 1.0 + 1e-5,
        })
    }
}
