//! The graph of tracked operations.
//!
//! A tracked tensor points to a node, and a node to the nodes of its inputs. Nodes are numbered as they are made, so
//! an input's number is always the smaller. A gradient rule is written in ordinary tensor operations; it may return
//! a broadcast shape or another float dtype, which the backward pass puts right.
//!
//! In a *tracked* pass, a rule is given its saved tensors with their places in the graph, so the gradients that it makes
//! are tracked like any other result. That is all that a second derivative needs. A rule that runs a backward kernel must
//! therefore record that kernel's own gradient, or use ordinary operations when [`any_tracked`] is true.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::launch::list;
use super::leaf::Leaf;
use super::{Tensor, scope};
use crate::error::{Site, error};
use crate::ops::{Layout, Spec};
use crate::scoped::Scoped;
use crate::{DType, Device, Result};

/// Gives a gradient for each input that is wanted.
pub(super) type Rule = Arc<dyn Fn(Visit) -> Result<Vec<Option<Tensor>>> + Send + Sync>;

/// What a backward pass gives a rule.
#[derive(Clone, Copy)]
pub(super) struct Visit<'a> {
    /// The output's gradient.
    pub grad: &'a Tensor,
    /// Which inputs need a gradient.
    pub wanted: &'a [bool],
    /// The output's node, if the pass is tracked.
    pub node: Option<&'a Arc<Node>>,
}

impl Visit<'_> {
    /// A saved tensor as the rule is to see it: tracked only if the pass is.
    pub(super) fn restore(&self, saved: &Tensor) -> Tensor {
        if self.node.is_some() { saved.clone() } else { saved.detach() }
    }
}

/// Whether a rule's result must be tracked, given the gradient and the saved tensors that it is made of.
pub(super) fn any_tracked<const N: usize>(tensors: [&Tensor; N]) -> bool {
    tensors.iter().any(|tensor| tensor.is_tracked())
}

/// `None` for one that is not tracked.
type Inputs = SmallVec<[Option<Arc<Node>>; 2]>;

#[inline(always)]
fn nodes_of(inputs: &[&Tensor]) -> Inputs {
    list(inputs, |_, input| input.node.clone())
}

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
    /// A backward pass keeps its gradient, though it is not a leaf.
    pub retains_grad: AtomicBool,
}

/// A number above that of every node so far.
pub(super) fn next_id() -> u64 {
    // It has a cache line to itself, or the actors would keep taking the line to read its neighbours.
    static IDS: CachePadded<AtomicU64> = CachePadded::new(AtomicU64::new(0));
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

    /// Makes backward passes keep this tensor's gradient, for [`Gradients::get`](crate::Gradients::get), even though it is
    /// not a leaf. That holds for every clone of it, and for a view that changes nothing, but not
    /// inside a block that is [recomputed](crate::recompute).
    ///
    /// # Errors
    ///
    /// If it is not tracked.
    pub fn retain_grad(&self) -> Result<()> {
        self.queued().map_err(crate::Error::report)?;
        let node = self.node.as_ref().ok_or_else(|| error!(Autograd, "retain_grad: the tensor is not tracked"))?;
        node.retains_grad.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub(super) fn linked(&self, kind: Kind, inputs: Inputs) -> Tensor {
        let node = Node {
            id: next_id(),
            spec: self.spec(),
            device: self.device(),
            site: scope::site(),
            kind,
            inputs,
            retains_grad: AtomicBool::new(false),
        };
        Self { node: Some(Arc::new(node)), ..self.detach() }
    }

    /// The same gradient, which counts as a function of `x` whose slope is zero. So the second derivative of an
    /// activation such as ReLU is zero, as in PyTorch, and not missing.
    pub(super) fn flat_in(self, x: &Tensor) -> Tensor {
        if !x.is_tracked() {
            return self;
        }
        self.record(&[&self, x], [], |input, grad, []| Ok(if input == 0 { grad.clone() } else { grad.zeros_like() }))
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
    /// result's gradient and the `saved` tensors, among which this result may be.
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
        // The result is saved without its node, which would otherwise hold itself.
        let saved = saved.map(|saved| (saved.clone(), std::ptr::eq(saved, self)));
        let rule: Rule = Arc::new(move |visit| {
            let restore = |(saved, is_result): &(Tensor, bool)| match is_result {
                true => Tensor { node: visit.node.cloned(), ..saved.clone() },
                false => visit.restore(saved),
            };
            rule(visit.grad, &saved.each_ref().map(restore), visit.wanted)
        });
        let kind = if N == 0 { Kind::Free(rule) } else { Kind::Saving(Mutex::new(Some(rule))) };
        self.linked(kind, nodes_of(inputs))
    }

    /// As [`record_jointly`](Self::record_jointly), for a rule that holds tensors itself.
    pub(super) fn record_holding(
        &self,
        inputs: &[&Tensor],
        rule: impl Fn(Visit) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
    ) -> Tensor {
        self.record_rule(inputs, || Kind::Saving(Mutex::new(Some(Arc::new(rule)))))
    }

    pub(super) fn record_rule(&self, inputs: &[&Tensor], kind: impl FnOnce() -> Kind) -> Tensor {
        if !self.needs_rule(inputs) {
            return self.clone();
        }
        self.linked(kind(), nodes_of(inputs))
    }

    fn needs_rule(&self, inputs: &[&Tensor]) -> bool {
        self.dtype().is_float() && inputs.iter().any(|input| input.is_tracked())
    }
}
