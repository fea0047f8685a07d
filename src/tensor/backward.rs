//! The backward pass: visits nodes from the newest down, so that each has its whole gradient when its turn comes.

use std::collections::{BTreeMap, HashMap};
use std::panic::Location;
use std::sync::Arc;

use super::autograd::{Kind, Node};
use super::launch::apply;
use super::{Role, Tensor, scope};
use crate::error::{Site, ensure, error};
use crate::ops::{Dims, Layout, Op, Spec};
use crate::{Device, Result};

const RELEASED: &str = "an earlier pass released its saved tensors; `detach` what is carried from one step to the next, \
                        such as recurrent state, or else use `backward_retaining` in that pass";

/// A cotangent of this many elements takes longer to copy than the gradients take to tie to the result.
const LARGE_COTANGENT: usize = 1 << 16;

/// The gradients from one backward pass, for each leaf that the result depends on.
#[derive(Clone, Debug, Default)]
pub struct Gradients {
    by_leaf: HashMap<u64, Tensor>,
    /// The leaves among them that are parameters which no optimizer has updated, and where those were made.
    pub(crate) untrained: Vec<(u64, &'static Location<'static>)>,
}

impl Gradients {
    /// The gradient of a parameter or of a tensor from [`Tensor::requires_grad`], if the result depended on it.
    pub fn get(&self, leaf: &Tensor) -> Option<&Tensor> {
        leaf.leaf_ids().into_iter().find_map(|id| self.of_leaf(id))
    }

    pub(crate) fn of_leaf(&self, id: u64) -> Option<&Tensor> {
        self.by_leaf.get(&id)
    }

    /// Adds the gradients of another pass to these.
    #[track_caller]
    pub fn accumulate(&mut self, other: Gradients) {
        self.untrained.extend(other.untrained.into_iter().filter(|(id, _)| !self.by_leaf.contains_key(id)));
        for (id, grad) in other.by_leaf {
            let total = match self.by_leaf.remove(&id) {
                Some(total) => total + grad,
                None => grad,
            };
            self.by_leaf.insert(id, total);
        }
    }
}

impl Tensor {
    /// The gradients of a tensor of one element. This only queues work; it never waits for a device.
    ///
    /// Tensors that were saved for it are released along the way, so a second pass through the same operations is
    /// an error. Gradients are not themselves tracked.
    ///
    /// # Errors
    ///
    /// If the tensor is not tracked, has several elements, or failed before it could be queued. A failure that the
    /// device finds later shows in the gradients.
    #[track_caller]
    pub fn backward(&self) -> Result<Gradients> {
        self.differentiate(None, false)
    }

    /// The gradients of `(self * cotangent).sum_all()`, for a `cotangent` of the same shape.
    #[track_caller]
    pub fn backward_with(&self, cotangent: &Tensor) -> Result<Gradients> {
        self.differentiate(Some(cotangent), false)
    }

    /// As [`backward`](Self::backward), but keeps what is saved, so that another pass can follow.
    #[track_caller]
    pub fn backward_retaining(&self) -> Result<Gradients> {
        self.differentiate(None, true)
    }

    #[track_caller]
    fn differentiate(&self, cotangent: Option<&Tensor>, retain: bool) -> Result<Gradients> {
        let mut walk = self.start_walk(cotangent, retain)?;
        let site = Site::here("backward");
        walk.down_to(0).inspect_err(scope::explain(site, self))?;
        let mut by_leaf = walk.reached;
        if cotangent.is_some_and(|cotangent| self.starts_from(cotangent)) {
            let tied = |grad: Tensor| scope::framed(site, &[], Some(grad.device()), || self.tie(grad));
            by_leaf = by_leaf.into_iter().map(|(leaf, grad)| (leaf, tied(grad))).collect();
        }
        Ok(Gradients { by_leaf, untrained: walk.untrained })
    }

    /// Whether a pass starts from the cotangent itself, since a copy would take long. Each gradient must then be
    /// [tied](Self::tie) to this result.
    fn starts_from(&self, cotangent: &Tensor) -> bool {
        matches!(self.device(), Device::Cpu(_))
            && cotangent.device() == self.device()
            && self.numel() >= LARGE_COTANGENT
    }

    /// The same gradient, which fails if this result does.
    fn tie(&self, grad: Tensor) -> Result<Tensor> {
        let ones = |shape: &[usize]| {
            let spec = Spec { dtype: grad.dtype(), shape: Dims::of(shape) };
            apply(Op::Fill(1.into(), Box::new(spec)), &[self])
        };
        if grad.device() != self.device() {
            let one = ones(&[])?.to(grad.device());
            return Ok(grad * one);
        }
        // Assigning no elements leaves the gradient where it is.
        let nothing = ones(&[0])?;
        grad.assign(nothing.layout(), &nothing)
    }

    /// As [`backward`](Self::backward), but queues work only as gradients are asked for.
    #[track_caller]
    pub(crate) fn backward_lazily(&self) -> Result<Pass> {
        let (walk, mut earliest_users) = (self.start_walk(None, false)?, HashMap::new());
        let mut unseen: BTreeMap<u64, &Node> = self.node.iter().map(|root| (root.id, &**root)).collect();
        while let Some((id, node)) = unseen.pop_last() {
            for input in node.inputs.iter().flatten() {
                match input.kind {
                    Kind::Leaf(_) => _ = earliest_users.insert(input.id, id),
                    _ => _ = unseen.insert(input.id, input),
                }
            }
        }
        Ok(Pass { walk, earliest_users })
    }

    #[track_caller]
    fn start_walk(&self, cotangent: Option<&Tensor>, retain: bool) -> Result<Walk> {
        let site = Site::here("backward");
        let run = || {
            self.queued()?;
            let seed = scope::framed(site, &[self], None, || {
                let Some(cotangent) = cotangent else {
                    ensure!(self.numel() == 1, Autograd, "needs a single value; reduce it, or use `backward_with`");
                    return Ok(self.ones_like());
                };
                ensure!(cotangent.shaped()?.shape() == self.shape(), Shape, "the cotangent is {:?}", cotangent.shape());
                let seed = cotangent.detach().cast(self.dtype());
                // The product makes the gradients fail if the result does.
                Ok(if self.starts_from(cotangent) { seed } else { self.ones_like() * seed })
            });
            seed.queued()?;
            let root = self.node.clone();
            let root =
                root.ok_or_else(|| error!(Autograd, "nothing that it depends on is tracked; see `requires_grad`"))?;
            Ok(Walk::new(root, seed, 0, retain))
        };
        run().inspect_err(scope::explain(site, self))
    }
}

/// A backward pass that goes only as far as it is asked to, so that a gradient can be sent on as soon as it is whole.
pub(crate) struct Pass {
    walk: Walk,
    /// For each leaf, the last node that will add to its gradient.
    earliest_users: HashMap<u64, u64>,
}

impl Pass {
    pub(crate) fn reaches(&self, leaf: u64) -> bool {
        self.earliest_users.contains_key(&leaf)
    }

    pub(crate) fn take(&mut self, leaf: u64) -> Result<Option<Tensor>> {
        let Some(&earliest) = self.earliest_users.get(&leaf) else { return Ok(None) };
        self.walk.down_to(earliest)?;
        Ok(self.walk.frontier.0.remove(&leaf).map(|(_, grad)| grad).or_else(|| self.walk.reached.remove(&leaf)))
    }
}

/// Carries a gradient from a root down to the leaves, and to any nodes numbered below `floor`.
pub(super) struct Walk {
    frontier: Frontier,
    reached: HashMap<u64, Tensor>,
    untrained: Vec<(u64, &'static Location<'static>)>,
    floor: u64,
    retain: bool,
}

impl Walk {
    pub(super) fn new(root: Arc<Node>, seed: Tensor, floor: u64, retain: bool) -> Self {
        let frontier = Frontier(BTreeMap::from([(root.id, (root, seed))]));
        Self { frontier, reached: HashMap::new(), untrained: Vec::new(), floor, retain }
    }

    pub(super) fn finish(mut self) -> Result<HashMap<u64, Tensor>> {
        self.down_to(0).map(|()| self.reached)
    }

    /// Visits every node whose number is at least `last`.
    fn down_to(&mut self, last: u64) -> Result<()> {
        let Self { ref mut frontier, ref mut reached, ref mut untrained, floor, retain } = *self;
        while let Some(newest) = frontier.0.last_entry().filter(|newest| *newest.key() >= last) {
            let (id, (node, grad)) = newest.remove_entry();
            let site = Site { backward: true, ..node.site };
            let rule = match &node.kind {
                Kind::Free(rule) if id >= floor => Some(rule.clone()),
                Kind::Saving(rule) if id >= floor && retain => rule.lock().clone(),
                Kind::Saving(rule) if id >= floor => rule.lock().take(),
                Kind::Part(part) if id >= floor => {
                    node.inputs.iter().flatten().for_each(|whole| frontier.add(whole, grad.clone(), Some(part), site));
                    continue;
                }
                kind => {
                    if matches!(kind, Kind::Leaf(leaf) if leaf.role == Role::UntrainedParam) {
                        untrained.push((id, node.site.location));
                    }
                    reached.insert(id, grad);
                    continue;
                }
            };
            let wanted: Vec<bool> = node.inputs.iter().map(Option::is_some).collect();
            let released = || error!(Autograd, "{RELEASED}");
            let grads = scope::within(site, || rule.ok_or_else(released)?(grad.shaped()?, &wanted));
            let grads = grads.inspect_err(scope::explain(site, &grad))?;
            for error in grads.iter().flatten().filter_map(|failed| failed.queued().err()) {
                scope::raise(&error, site, node.device, &[&grad]);
            }
            drop(grad);
            for (input, grad) in node.inputs.iter().zip(grads) {
                if let (Some(input), Some(grad)) = (input, grad) {
                    frontier.add(input, grad, None, site);
                }
            }
        }
        Ok(())
    }
}

/// Nodes that have some of their gradient, and have not been visited.
struct Frontier(BTreeMap<u64, (Arc<Node>, Tensor)>);

impl Frontier {
    fn add(&mut self, node: &Arc<Node>, grad: Tensor, part: Option<&Layout>, site: Site) {
        let earlier = self.0.remove(&node.id).map(|(_, total)| total);
        let total = scope::framed(site, &[], Some(node.device), move || match (earlier, part) {
            (None, Some(part)) => Tensor::zeros(node.spec.shape, node.spec.dtype, node.device).assign(part, &grad),
            (Some(total), Some(part)) => {
                let total = total.into_dense();
                let sum = total.viewed(*part) + grad;
                total.assign(part, &sum)
            }
            (earlier, None) => {
                let grad = sum_to(grad, &node.spec.shape)?.cast(node.spec.dtype);
                Ok(match earlier {
                    Some(total) => total + grad,
                    None => grad,
                })
            }
        });
        self.0.insert(node.id, (node.clone(), total));
    }
}

/// Sums a gradient over the dimensions that its tensor was broadcast along.
fn sum_to(grad: Tensor, shape: &[usize]) -> Result<Tensor> {
    if grad.shaped()?.shape() == shape {
        return Ok(grad);
    }
    let added = grad.rank() - shape.len();
    let repeated: Vec<usize> =
        (0..grad.rank()).filter(|&dim| dim < added || shape[dim - added] != grad.shape()[dim]).collect();
    Ok(grad.sum_keepdim(repeated).reshape(shape))
}
