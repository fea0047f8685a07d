//! The graph of tracked operations.
//!
//! A tracked tensor points to a node, and a node to the nodes of its inputs. Nodes are numbered as they are made, so
//! an input's number is always the smaller. A gradient rule is written in ordinary tensor operations; it may return
//! a broadcast shape or another float dtype, which the backward pass puts right.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{Tensor, operation, scope};
use crate::error::{Site, ensure};
use crate::ops::{Layout, Spec};
use crate::{Device, Result};

/// From the output's gradient, and which inputs want one, to theirs.
pub(super) type Rule = Arc<dyn Fn(&Tensor, &[bool]) -> Result<Vec<Option<Tensor>>> + Send + Sync>;

pub(super) enum Kind {
    Leaf,
    /// A rule that holds no tensors, and so can run any number of times.
    Free(Rule),
    /// A rule that holds saved tensors, until a backward pass takes it.
    Saving(Mutex<Option<Rule>>),
    /// This part of the input. Its gradient is added in place, so that many slices cost no more than the whole.
    Part(Box<Layout>),
}

pub(super) struct Node {
    pub id: u64,
    pub spec: Spec,
    pub device: Device,
    pub site: Site,
    pub kind: Kind,
    pub inputs: SmallVec<[Option<Arc<Node>>; 3]>,
}

/// A number above that of every node so far.
pub(super) fn next_id() -> u64 {
    static IDS: AtomicU64 = AtomicU64::new(0);
    IDS.fetch_add(1, Ordering::Relaxed)
}

impl Drop for Node {
    /// Unlinks a long chain in a loop, where recursion would overflow the stack.
    fn drop(&mut self) {
        // Rules go first: the tracked tensors in a user's closure are inputs too, and those are still held here.
        self.kind = Kind::Leaf;
        let mut orphans = std::mem::take(&mut self.inputs);
        while let Some(input) = orphans.pop() {
            if let Some(mut node) = input.and_then(Arc::into_inner) {
                node.kind = Kind::Leaf;
                orphans.append(&mut node.inputs);
            }
        }
    }
}

impl Tensor {
    /// The same values as a new leaf, for which [`backward`](Self::backward) gives a gradient. Whatever is computed
    /// from it is tracked, on any thread. A tensor that is already a leaf is returned as it is.
    #[track_caller]
    pub fn requires_grad(&self) -> Tensor {
        operation("requires_grad", &[self], || {
            ensure!(self.dtype().is_float(), DType, "only floats have gradients, not {}", self.dtype());
            ensure!(self.scheme().is_none(), DType, "a quantized tensor has no gradient; dequantize it first");
            let is_leaf = self.node.as_ref().is_some_and(|node| matches!(node.kind, Kind::Leaf));
            Ok(if is_leaf { self.clone() } else { self.linked(Kind::Leaf, SmallVec::new()) })
        })
    }

    /// The same values, untracked.
    pub fn detach(&self) -> Tensor {
        Self { storage: self.storage.clone(), view: self.view.clone(), node: None }
    }

    /// Whether gradients flow through this tensor.
    pub fn is_tracked(&self) -> bool {
        self.node.is_some()
    }

    pub(crate) fn leaf_id(&self) -> Option<u64> {
        self.node.as_ref().map(|node| node.id)
    }

    pub(super) fn linked(&self, kind: Kind, inputs: SmallVec<[Option<Arc<Node>>; 3]>) -> Tensor {
        let node = Node { id: next_id(), spec: self.spec(), device: self.device(), site: scope::site(), kind, inputs };
        Self { node: Some(Arc::new(node)), ..self.detach() }
    }

    /// This result, tracked if any of `inputs` is. `rule` gives the gradient of one input, by its number, from the
    /// result's gradient and the `saved` tensors.
    pub(super) fn record<const N: usize>(
        &self,
        inputs: &[&Tensor],
        saved: [&Tensor; N],
        rule: impl Fn(usize, &Tensor, &[Tensor; N]) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Tensor {
        self.record_jointly(inputs, saved, move |grad, saved, wanted| {
            let gradient = |(input, wanted): (usize, &bool)| wanted.then(|| rule(input, grad, saved)).transpose();
            wanted.iter().enumerate().map(gradient).collect()
        })
    }

    /// As [`record`](Self::record), for a rule that gives all the gradients at once.
    pub(super) fn record_jointly<const N: usize>(
        &self,
        inputs: &[&Tensor],
        saved: [&Tensor; N],
        rule: impl Fn(&Tensor, &[Tensor; N], &[bool]) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
    ) -> Tensor {
        if !self.needs_rule(inputs) {
            return self.clone();
        }
        let saved = saved.map(Tensor::detach);
        let rule: Rule = Arc::new(move |grad, wanted| rule(grad, &saved, wanted));
        let kind = if N == 0 { Kind::Free(rule) } else { Kind::Saving(Mutex::new(Some(rule))) };
        self.linked(kind, inputs.iter().map(|input| input.node.clone()).collect())
    }

    /// As [`record_jointly`](Self::record_jointly), for a rule that holds untracked tensors itself.
    pub(super) fn record_holding(
        &self,
        inputs: &[&Tensor],
        rule: impl Fn(&Tensor, &[bool]) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
    ) -> Tensor {
        if !self.needs_rule(inputs) {
            return self.clone();
        }
        let kind = Kind::Saving(Mutex::new(Some(Arc::new(rule))));
        self.linked(kind, inputs.iter().map(|input| input.node.clone()).collect())
    }

    fn needs_rule(&self, inputs: &[&Tensor]) -> bool {
        self.dtype().is_float() && inputs.iter().any(|input| input.is_tracked())
    }
}
