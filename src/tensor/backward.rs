//! The ways to ask for gradients. `walk` has the pass that computes them.

use std::collections::{BTreeMap, HashMap};
use std::panic::Location;

use super::autograd::{Kind, Node, next_id};
use super::launch::apply;
use super::walk::{Mode, Walk};
use super::{Tensor, scope};
use crate::error::{Site, ensure, error};
use crate::ops::{Dims, Op, Spec};
use crate::{Device, Result};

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
    /// The gradient of a parameter, of a tensor from [`Tensor::requires_grad`] or of one that
    /// [retains](Tensor::retain_grad) it, if the result depended on it.
    pub fn get(&self, leaf: &Tensor) -> Option<&Tensor> {
        leaf.leaf_ids().into_iter().find_map(|id| self.of_leaf(id))
    }

    /// Replaces the gradient of a parameter, or gives it one, before an optimizer's step.
    ///
    /// # Errors
    ///
    /// If it is not tracked, or the gradient has another shape or device, or is known to have failed.
    pub fn set(&mut self, leaf: &Tensor, grad: Tensor) -> Result<()> {
        grad.check()?;
        let ids = leaf.leaf_ids();
        ensure!(!ids.is_empty(), Autograd, "a tensor that is not tracked has no gradient");
        let (shape, device) = (leaf.shape(), leaf.device());
        let fits = grad.shape() == shape && grad.device() == device;
        ensure!(fits, Shape, "the gradient must be {shape:?} on {device}, not {:?} on {}", grad.shape(), grad.device());
        ids.iter().for_each(|id| _ = self.by_leaf.remove(id));
        self.by_leaf.insert(ids[0], grad.cast(leaf.dtype()));
        Ok(())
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
    /// an error. The gradients are not tracked; for second derivatives, see [`grad`](Self::grad).
    ///
    /// # Errors
    ///
    /// If the tensor is not tracked, has several elements, or failed before it could be queued. A failure that the
    /// device finds later shows in the gradients.
    #[track_caller]
    pub fn backward(&self) -> Result<Gradients> {
        self.differentiate(None, Mode::Releasing)
    }

    /// The gradients of `(self * cotangent).sum_all()`, for a `cotangent` of the same shape.
    #[track_caller]
    pub fn backward_with(&self, cotangent: &Tensor) -> Result<Gradients> {
        self.differentiate(Some(cotangent), Mode::Releasing)
    }

    /// As [`backward`](Self::backward), but keeps what is saved, so that another pass can follow.
    #[track_caller]
    pub fn backward_retaining(&self) -> Result<Gradients> {
        self.differentiate(None, Mode::Retaining)
    }

    /// As [`backward_retaining`](Self::backward_retaining), but the gradients are tracked, and so have gradients of their
    /// own. This is PyTorch's `create_graph=True`.
    #[track_caller]
    pub fn backward_tracked(&self) -> Result<Gradients> {
        self.differentiate(None, Mode::Tracked)
    }

    /// The gradients of a tensor of one element for these inputs alone, which need not be leaves. They are tracked, unless
    /// they are constants, and nothing is released. This is `torch.autograd.grad` with `create_graph=True`.
    ///
    /// An operation that changes nothing, such as a reshape to the same shape, gives the tensor itself, and so its gradient.
    ///
    /// ```
    /// # use consort::{Device, Tensor};
    /// let x = Tensor::from_vec(vec![1.0f32, 2.0], [2], Device::default()).requires_grad();
    /// let [slope] = x.pow(3).sum_all().grad([&x])?;
    /// let [curvature] = slope.sum_all().grad([&x])?;
    /// assert_eq!((slope.to_vec::<f32>()?, curvature.to_vec::<f32>()?), (vec![3.0, 12.0], vec![6.0, 12.0]));
    /// # Ok::<(), consort::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`backward`](Self::backward), or if it was not computed from one of the inputs.
    #[track_caller]
    pub fn grad<const N: usize>(&self, inputs: [&Tensor; N]) -> Result<[Tensor; N]> {
        let site = Site::here("grad");
        let grads = self.gradients_for(&inputs, Mode::Tracked)?;
        if let Some(number) = grads.iter().position(Option::is_none) {
            let cause = match inputs[number].is_tracked() {
                true => "the result was not computed from that input",
                false => "that input is not tracked; call `requires_grad` before using it",
            };
            return Err(error!(Autograd, "there is no gradient for input {number}: {cause}"))
                .inspect_err(scope::explain(site, self));
        }
        let mut grads = grads.into_iter().flatten();
        Ok(std::array::from_fn(|_| grads.next().expect("each input has one")))
    }

    /// The untracked gradients for these inputs alone. Nothing is released.
    #[track_caller]
    pub(crate) fn partial_backward(&self, inputs: &[&Tensor]) -> Result<Vec<Option<Tensor>>> {
        self.gradients_for(inputs, Mode::Retaining)
    }

    #[track_caller]
    fn gradients_for(&self, inputs: &[&Tensor], mode: Mode) -> Result<Vec<Option<Tensor>>> {
        let walk = self.start_walk(None, mode)?;
        walk_to(walk, inputs).inspect_err(scope::explain(Site::here("grad"), self))
    }

    #[track_caller]
    fn differentiate(&self, cotangent: Option<&Tensor>, mode: Mode) -> Result<Gradients> {
        let mut walk = self.start_walk(cotangent, mode)?;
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
        Ok(Pass { walk: self.start_walk(None, Mode::Releasing)?, earliest_users: self.earliest_users() })
    }

    /// For each leaf that it was computed from, the last node that a backward pass visits before its gradient is whole.
    pub(crate) fn earliest_users(&self) -> HashMap<u64, u64> {
        let mut earliest_users = HashMap::new();
        let mut unseen: BTreeMap<u64, &Node> = self.node.iter().map(|root| (root.id, &**root)).collect();
        while let Some((id, node)) = unseen.pop_last() {
            if matches!(node.kind, Kind::Leaf(_)) {
                earliest_users.insert(id, id);
            }
            for input in node.inputs.iter().flatten() {
                match input.kind {
                    Kind::Leaf(_) => _ = earliest_users.insert(input.id, id),
                    _ => _ = unseen.insert(input.id, input),
                }
            }
        }
        earliest_users
    }

    #[track_caller]
    fn start_walk(&self, cotangent: Option<&Tensor>, mode: Mode) -> Result<Walk> {
        let site = Site::here("backward");
        let run = || {
            self.queued()?;
            let seed = scope::framed(site, &[self], None, || {
                let Some(cotangent) = cotangent else {
                    let remedy =
                        if mode == Mode::Tracked { "sum it first" } else { "reduce it, or use `backward_with`" };
                    ensure!(self.numel() == 1, Autograd, "needs a single value; {remedy}");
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
            Ok(Walk::new(root, seed, 0, mode))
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
    /// Keeps the device from going on with the pass until a [token](Tensor::token) exists.
    pub(crate) fn pause_until(&mut self, token: &Tensor) {
        self.walk.pause_until(token);
    }

    pub(crate) fn take(&mut self, leaf: u64) -> Result<Option<Tensor>> {
        let Some(&earliest) = self.earliest_users.get(&leaf) else { return Ok(None) };
        self.walk.down_to(earliest)?;
        Ok(self.walk.take(leaf))
    }
}

fn walk_to(walk: Walk, inputs: &[&Tensor]) -> Result<Vec<Option<Tensor>>> {
    let ids = || inputs.iter().map(|input| input.node.as_ref().map(|node| node.id));
    let reached = walk.toward(ids().flatten().collect()).finish()?;
    Ok(ids().map(|id| reached.get(&id?).cloned()).collect())
}

/// The tracked gradients of a fused operation, from a `formula` that computes its result in ordinary operations.
pub(super) fn by_formula(
    grad: &Tensor,
    inputs: &[Tensor],
    formula: impl FnOnce(&[Tensor]) -> Result<Tensor>,
) -> Result<Vec<Option<Tensor>>> {
    let floor = next_id();
    // Each input gets a node of its own, since two may be one tensor, or one may be computed from another.
    let apart = |input: &Tensor| input.record(&[input], [], |_, grad, []| Ok(grad.clone()));
    let inputs: Vec<Tensor> = inputs.iter().map(apart).collect();
    let result = formula(&inputs)?;
    let Some(root) = result.shaped()?.node.clone() else { return Ok(vec![None; inputs.len()]) };
    walk_to(Walk::new(root, grad.cast(result.dtype()), floor, Mode::Tracked), &inputs.iter().collect::<Vec<_>>())
}
