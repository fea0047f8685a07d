//! Finds out whether a loss is a mean over the labels that are not ignored, so that a trainer can weight it by those.
//!
//! While a loss closure runs, each cross-entropy leaves a note. The loss's graph is then read back to those notes.

use std::collections::BTreeMap;

use super::autograd::{Kind, Node};
use super::{Role, Tensor};
use crate::DType;
use crate::scoped::Scoped;

/// Operations whose nodes list all that their results depend on. What they make of parameters alone, such as a penalty
/// on the weights, is the same in every shard.
const SELF_CONTAINED: [&str; 17] = [
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "pow",
    "abs",
    "sqrt",
    "sum",
    "sum_all",
    "mean",
    "mean_all",
    "cast",
    "reshape",
    "flatten",
    "transpose",
    "to",
];

/// What a loss has to do with labels.
#[derive(Clone, Debug, Default)]
pub(crate) enum LabelUse {
    #[default]
    None,
    /// It is a mean over those that count, of this many `labels`, times some `factors`.
    Mean { count: Tensor, labels: usize, factors: Vec<u64> },
    /// It has such a mean in it, over this many, and other things too.
    Mixed { count: Tensor },
}

/// What a cross-entropy was given.
pub(super) struct Labels {
    pub labels: Tensor,
    /// The classes' weights.
    pub weights: Option<Tensor>,
    pub ignore_index: i64,
    /// What the labels count for together, if it is their mean.
    pub count: Option<Tensor>,
}

impl Labels {
    fn count_alike(&self, other: &Self) -> bool {
        let have_same_weights = match (&self.weights, &other.weights) {
            (Some(own), Some(other)) => own.is(other),
            (own, other) => own.is_none() && other.is_none(),
        };
        self.labels.is(&other.labels) && self.ignore_index == other.ignore_index && have_same_weights
    }
}

/// Each by the number of its node.
#[derive(Default)]
pub(crate) struct Notes {
    losses: BTreeMap<u64, Labels>,
    /// The bits of the numbers that single values were multiplied or divided by.
    factors: BTreeMap<u64, u64>,
}

thread_local!(static NOTES: Scoped<Notes> = const { Scoped::new() });

/// Runs a loss closure, and also returns its notes.
pub(crate) fn noting_labels<T>(closure: impl FnOnce() -> T) -> (T, Notes) {
    NOTES.with(|notes| notes.during(Notes::default(), closure))
}

fn note(result: &Tensor, add: impl FnOnce(&mut Notes, u64)) {
    if let Some(node) = &result.node {
        NOTES.with(|notes| notes.with(|notes| add(notes, node.id)));
    }
}

pub(super) fn note_cross_entropy(loss: &Tensor, labels: impl FnOnce() -> Labels) {
    note(loss, |notes, id| _ = notes.losses.insert(id, labels()));
}

pub(super) fn note_factor(product: &Tensor, factor: f64) {
    if product.is_tracked() && product.numel() == 1 {
        note(product, |notes, id| _ = notes.factors.insert(id, factor.to_bits()));
    }
}

pub(super) fn count(labels: &Tensor, ignore_index: i64) -> Tensor {
    labels.cast(DType::I64).ne(ignore_index).sum_all()
}

impl Notes {
    pub(crate) fn label_use(&self, loss: &Tensor) -> LabelUse {
        let Some(root) = loss.node.as_deref().filter(|_| !self.losses.is_empty()) else { return LabelUse::None };
        self.mean(root).or_else(|| self.mixed(root)).unwrap_or_default()
    }

    /// If the loss is a linear function of means over one tensor of labels, and of parameters otherwise.
    fn mean(&self, root: &Node) -> Option<LabelUse> {
        // Each with whether the loss is linear in it.
        let mut unseen = BTreeMap::from([(root.id, (root, true))]);
        let mut first: Option<&Labels> = None;
        let mut factors = Vec::new();
        while let Some((id, (node, is_linear))) = unseen.pop_last() {
            if let Some(found) = self.losses.get(&id) {
                let first = first.get_or_insert(found);
                if !is_linear || !first.count_alike(found) || found.count.is_none() {
                    return None;
                }
            } else if !matches!(&node.kind, Kind::Leaf(leaf) if leaf.role != Role::Input) {
                if !SELF_CONTAINED.contains(&node.site.operation) {
                    return None;
                }
                factors.extend(self.factors.get(&id));
                // Of these operations, those whose rules save nothing are the linear ones.
                let is_linear = is_linear && matches!(node.kind, Kind::Free(_));
                for input in &node.inputs {
                    let input = input.as_deref()?;
                    unseen.entry(input.id).or_insert((input, true)).1 &= is_linear;
                }
            }
        }
        let Labels { labels, count, .. } = first?;
        Some(LabelUse::Mean { count: count.clone()?, labels: labels.numel(), factors })
    }

    /// If the loss depends on a mean over labels, or on a sum over them that it divides by a tensor.
    fn mixed(&self, root: &Node) -> Option<LabelUse> {
        let (&earliest, _) = self.losses.first_key_value()?;
        // Each with whether it is divided by a tensor.
        let mut unseen = BTreeMap::from([(root.id, (root, false))]);
        while let Some((id, (node, is_divided))) = unseen.pop_last().filter(|&(id, _)| id >= earliest) {
            // A recomputed block hides the nodes that it has made, which come just before its own.
            let is_block = node.site.operation == "recompute";
            let start =
                if is_block { node.inputs.iter().flatten().map(|input| input.id).max().unwrap_or(0) } else { id };
            for Labels { labels, ignore_index, count: known, .. } in self.losses.range(start..=id).map(|(_, loss)| loss)
            {
                if let Some(count) = known.clone().or_else(|| is_divided.then(|| count(labels, *ignore_index))) {
                    return Some(LabelUse::Mixed { count });
                }
            }
            let divides = node.site.operation == "div" && node.inputs.len() == 2;
            for input in node.inputs.iter().flatten() {
                unseen.entry(input.id).or_insert((input, false)).1 |= is_divided || divides;
            }
        }
        None
    }
}
