//! The graph of tracked operations.
//!
//! A tracked tensor points to a node, and a node to the nodes of its inputs. Nodes are numbered as they are made, so
//! an input's number is always the smaller. A gradient rule is written in ordinary tensor operations; it may return
//! a broadcast shape or another float dtype, which the backward pass puts right.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::leaf::Leaf;
use super::{Tensor, scope};
use crate::error::{Site, error};
use crate::ops::{Layout, Spec};
use crate::scoped::Scoped;
use crate::{DType, Device, Result};

/// From the output's gradient, and which inputs want one, to theirs.
pub(super) type Rule = Arc<dyn Fn(&Tensor, &[bool]) -> Result<Vec<Option<Tensor>>> + Send + Sync>;

/// `None` for one that is not tracked.
type Inputs = SmallVec<[Option<Arc<Node>>; 3]>;

pub(super) enum Kind {
    Leaf(Leaf),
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
    pub inputs: Inputs,
}

/// A number above that of every node so far.
pub(super) fn next_id() -> u64 {
    static IDS: AtomicU64 = AtomicU64::new(0);
    IDS.fetch_add(1, Ordering::Relaxed)
}

thread_local! {
    /// What the nodes that are being dropped have held.
    static ORPHANS: Scoped<Vec<(Kind, Inputs)>> = const { Scoped::new() };
}

impl Drop for Node {
    /// Unlinks a long chain in a loop, where recursion would overflow the stack. A chain can run through rules too,
    /// since a user's closure may hold any tracked tensor.
    fn drop(&mut self) {
        if matches!(self.kind, Kind::Leaf(_)) {
            return;
        }
        let mut held =
            Some((std::mem::replace(&mut self.kind, Kind::Leaf(Leaf::default())), std::mem::take(&mut self.inputs)));
        ORPHANS.with(|orphans| {
            if orphans.with(|outer| outer.extend(held.take())).is_none() {
                orphans.during(Vec::new(), || {
                    while let Some(next) = held.take().or_else(|| orphans.with(Vec::pop).flatten()) {
                        drop(next);
                    }
                });
            }
        });
    }
}

impl Tensor {
    /// The same values, untracked.
    pub fn detach(&self) -> Tensor {
        Self { storage: self.storage.clone(), view: self.view.clone(), node: None }
    }

    /// Whether gradients flow through this tensor.
    pub fn is_tracked(&self) -> bool {
        self.node.is_some()
    }

    pub(super) fn linked(&self, kind: Kind, inputs: Inputs) -> Tensor {
        let node = Node { id: next_id(), spec: self.spec(), device: self.device(), site: scope::site(), kind, inputs };
        Self { node: Some(Arc::new(node)), ..self.detach() }
    }

    /// This tensor, for a rule that needs it only for the gradient of `input`. If that is not wanted, it gives a
    /// stand-in that holds no memory.
    pub(super) fn saved_for<'a>(&'a self, input: &Tensor) -> &'a Tensor {
        self.saved_if(input.is_tracked())
    }

    pub(super) fn saved_if(&self, is_needed: bool) -> &Tensor {
        static NOT_SAVED: LazyLock<Tensor> = LazyLock::new(|| {
            Tensor::failed(
                error!(Autograd, "the rule read a tensor that it had not saved"),
                Device::Cpu(0),
                DType::F32,
                None,
            )
        });
        if is_needed { self } else { &NOT_SAVED }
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
