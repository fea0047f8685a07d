//! Remembers which losses are means over the labels that count, so that a trainer can weight its shards by those labels.

use std::collections::BTreeMap;

use super::Tensor;
use super::autograd::{Kind, Node};
use crate::scoped::Scoped;

/// A tracked mean cross-entropy.
#[derive(Clone, Debug)]
pub(crate) struct LabelMean {
    node: u64,
    pub labels: Tensor,
    /// How many of them are not ignored.
    pub count: Tensor,
}

thread_local!(static MEANS: Scoped<Vec<LabelMean>> = const { Scoped::new() });

/// Runs `body`, and also returns the means that it has taken.
pub(crate) fn noting_label_means<T>(body: impl FnOnce() -> T) -> (T, Vec<LabelMean>) {
    MEANS.with(|means| means.during(Vec::new(), body))
}

pub(super) fn note(mean: &Tensor, labels: &Tensor, count: Tensor) {
    if let Some(node) = &mean.node {
        MEANS.with(|means| means.with(|means| means.push(LabelMean { node: node.id, labels: labels.clone(), count })));
    }
}

impl LabelMean {
    /// One of `means` over whose labels `loss` is a mean too: it is made of them by adding, scaling and converting.
    pub(crate) fn behind<'a>(loss: &Tensor, means: &'a [Self]) -> Option<&'a Self> {
        let root = loss.node.as_deref()?;
        let mut unseen: BTreeMap<u64, &Node> = BTreeMap::from([(root.id, root)]);
        let mut found: Option<&Self> = None;
        while let Some((id, node)) = unseen.pop_last() {
            if let Ok(place) = means.binary_search_by_key(&id, |mean| mean.node) {
                if !found.get_or_insert(&means[place]).labels.is(&means[place].labels) {
                    return None;
                }
                continue;
            }
            // A rule that saves nothing does not depend on the values, so its operation is linear.
            if !matches!(node.kind, Kind::Free(_)) || node.spec.shape.elements() != 1 {
                return None;
            }
            for input in &node.inputs {
                let input = input.as_deref()?;
                unseen.insert(input.id, input);
            }
        }
        found
    }
}
