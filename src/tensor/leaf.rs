//! The leaves of the graph, which are the tensors that get gradients.

use std::fmt;
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use super::autograd::{Kind, Node};
use super::{Tensor, operation};
use crate::error::ensure;

/// How many views of a parameter are looked through.
const MAX_VIEWS: usize = 8;

/// The numbers under which a tensor's gradients are found.
pub(crate) type LeafIds = SmallVec<[u64; 1]>;

/// What a leaf is.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Role {
    #[default]
    Input,
    /// A parameter that no optimizer has updated.
    UntrainedParam,
    Param,
}

#[derive(Default)]
pub(super) struct Leaf {
    pub role: Role,
    /// Earlier leaves with the same values, whose gradients are this one's too.
    stands_for: OnceLock<LeafIds>,
}

/// A tensor's place in the graph, without its values.
#[derive(Clone)]
pub(crate) struct LeafHandle(Arc<Node>);

impl LeafHandle {
    /// For the result of an update that did not happen: the gradients that were meant for it still apply.
    pub(crate) fn stand_for(&self, earlier: LeafIds) {
        if let Kind::Leaf(leaf) = &self.0.kind {
            leaf.stands_for.get_or_init(|| earlier);
        }
    }
}

impl fmt::Debug for LeafHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LeafHandle").field(&self.0.id).finish()
    }
}

impl Tensor {
    /// The same values as a new leaf, for which [`backward`](Self::backward) gives a gradient. Whatever is computed
    /// from it is tracked, on any thread. A tensor that is already a leaf is returned as it is.
    #[track_caller]
    pub fn requires_grad(&self) -> Tensor {
        self.as_leaf(Role::Input)
    }

    /// As [`requires_grad`](Self::requires_grad), in any role.
    #[track_caller]
    pub(crate) fn as_leaf(&self, role: Role) -> Tensor {
        operation("requires_grad", &[self], || {
            ensure!(self.dtype().is_float(), DType, "only floats have gradients, not {}", self.dtype());
            ensure!(self.scheme().is_none(), DType, "a quantized tensor has no gradient; dequantize it first");
            let leaf = Kind::Leaf(Leaf { role, ..Leaf::default() });
            Ok(if self.leaf().is_some() { self.clone() } else { self.linked(leaf, SmallVec::new()) })
        })
    }

    fn leaf(&self) -> Option<&Leaf> {
        if let Kind::Leaf(leaf) = &self.node.as_ref()?.kind { Some(leaf) } else { None }
    }

    /// Whether it is a trainable parameter, or a view, a multiple or a cast of one that repeats no element.
    pub(super) fn is_param(&self) -> bool {
        let Some(mut node) = self.node.as_deref() else { return false };
        for _ in 0..=MAX_VIEWS {
            node = match (&node.kind, &node.inputs[..]) {
                (Kind::Leaf(leaf), _) => return leaf.role != Role::Input,
                (Kind::Free(_) | Kind::Part(_), [Some(input)])
                    if input.spec.shape.elements() >= node.spec.shape.elements() =>
                {
                    input
                }
                _ => break,
            };
        }
        false
    }

    /// There are none if it is not tracked.
    pub(crate) fn leaf_ids(&self) -> LeafIds {
        let earlier = self.leaf().and_then(|leaf| leaf.stands_for.get());
        self.node.iter().map(|node| node.id).chain(earlier.into_iter().flatten().copied()).collect()
    }

    pub(crate) fn leaf_handle(&self) -> Option<LeafHandle> {
        self.node.clone().map(LeafHandle)
    }
}
