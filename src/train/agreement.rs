//! The one exchange in which the ranks agree on a step, after a batch's forward passes have been queued. It waits for the
//! other ranks' threads, and until the collectives that were queued before it have been launched.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::batch::Extent;
use super::cluster::{Cluster, Failure};
use super::weighting::Form;
use crate::error::error;

/// What a rank tells the others of one batch.
#[derive(Serialize, Deserialize)]
pub(super) struct Statement {
    /// A hash of the step's description.
    pub digest: u64,
    pub rows: Range<usize>,
    pub forms: Vec<Form>,
    /// If the model is partitioned: the parameters that the losses depend on, in the order in which their gradients are whole.
    pub order: Vec<usize>,
    /// With the step's last batch.
    pub closing: Option<Closing>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Closing {
    /// Whether each parameter has a gradient.
    pub used: Vec<bool>,
    /// For each buffer, the rows that went into each replica's new value.
    pub buffer_rows: Vec<Vec<usize>>,
    /// The replicas' claims on the next batch.
    pub weights: Vec<f64>,
    pub wants_stop: bool,
}

/// What all ranks have said.
pub(super) struct Agreement {
    pub forms: Vec<Form>,
    /// The first rank's order, and then what only later ranks have.
    pub order: Vec<usize>,
    /// One for each rank, after the last batch.
    pub closings: Vec<Closing>,
}

pub(super) fn digest(description: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    description.hash(&mut hasher);
    hasher.finish()
}

/// `description` has a line for each thing that the ranks must have in common.
pub(super) fn agree(
    own: Statement,
    extent: &Extent,
    description: &str,
    cluster: &Cluster,
) -> Result<Agreement, Failure> {
    let ranks = cluster.exchange("a step", own)?;
    if ranks.iter().any(|rank| rank.digest != ranks[0].digest) {
        cluster.compare("the step", description.into())?;
    }
    let end = ranks.iter().try_fold(0, |end, rank| (rank.rows.start == end).then_some(rank.rows.end));
    if end != Some(extent.all) {
        let rows: Vec<_> = ranks.iter().map(|rank| &rank.rows).collect();
        let all = extent.all;
        return Err(Failure::Shared(error!(
            Invalid,
            "the ranks' portions are the rows {rows:?} of {all}; load each with this trainer's `rank_share`"
        )));
    }
    let order = merged(ranks.iter().flat_map(|rank| &rank.order));
    let (forms, closings): (Vec<_>, Vec<_>) = ranks.into_iter().map(|rank| (rank.forms, rank.closing)).unzip();
    Ok(Agreement {
        forms: forms.into_iter().flatten().collect(),
        order,
        closings: closings.into_iter().flatten().collect(),
    })
}

/// Each number, where it first comes.
pub(super) fn merged<'a>(numbers: impl Iterator<Item = &'a usize>) -> Vec<usize> {
    let mut seen = HashSet::new();
    numbers.copied().filter(|&number| seen.insert(number)).collect()
}
