//! The backward pass: visits nodes from the newest down, so that each has its whole gradient when its turn comes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use smallvec::SmallVec;

use super::autograd::{Kind, Node, Visit};
use super::{Role, Tensor, scope};
use crate::Result;
use crate::error::{Site, error};
use crate::ops::Layout;

const RELEASED: &str = "an earlier pass released its saved tensors; `detach` what is carried from one step to the next, \
                        such as recurrent state, or else use `backward_retaining` in that pass";

/// A branch of up to this many nodes is taken to prepare a weight, as a view or a cast does.
const SHORT_BRANCH: usize = 4;

/// What a pass does besides computing gradients.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    /// It drops each rule's saved tensors once it has used them.
    Releasing,
    /// It keeps them, for another pass.
    Retaining,
    /// It keeps them, and its gradients are tracked.
    Tracked,
}

/// Carries a gradient from a root down to the leaves, and to any nodes numbered below `floor`.
pub(super) struct Walk {
    frontier: Frontier,
    /// The gradients that have been kept, by the numbers of their nodes.
    pub reached: HashMap<u64, Tensor>,
    /// The leaves among them that are parameters which no optimizer has updated, and where those were made.
    pub untrained: Vec<(u64, &'static Location<'static>)>,
    floor: u64,
    mode: Mode,
    route: Option<Route>,
}

/// The part of the graph that some gradients need.
struct Route {
    targets: HashSet<u64>,
    /// The targets, and the nodes between them and the root.
    nodes: HashSet<u64>,
}

impl Walk {
    pub(super) fn new(root: Arc<Node>, seed: Tensor, floor: u64, mode: Mode) -> Self {
        let frontier = Frontier(BTreeMap::from([(root.id, (root, seed))]));
        Self { frontier, reached: HashMap::new(), untrained: Vec::new(), floor, mode, route: None }
    }

    /// Leaves out whatever the gradients of these nodes do not need, and keeps theirs even if they are not leaves.
    pub(super) fn toward(mut self, targets: HashSet<u64>) -> Self {
        let earliest = targets.iter().copied().min().unwrap_or(u64::MAX);
        let mut unseen: BTreeMap<u64, &Node> = self.frontier.0.iter().map(|(&id, (root, _))| (id, &**root)).collect();
        let mut seen = Vec::new();
        while let Some((_, node)) = unseen.pop_last().filter(|&(id, _)| id > earliest) {
            unseen.extend(node.inputs.iter().flatten().map(|input| (input.id, &**input)));
            seen.push(node);
        }
        let mut nodes = targets.clone();
        for node in seen.into_iter().rev() {
            if node.inputs.iter().flatten().any(|input| nodes.contains(&input.id)) {
                nodes.insert(node.id);
            }
        }
        self.route = Some(Route { targets, nodes });
        self
    }

    pub(super) fn finish(mut self) -> Result<HashMap<u64, Tensor>> {
        self.down_to(0).map(|()| self.reached)
    }

    /// A leaf's gradient, once every node that adds to it has been visited.
    pub(super) fn take(&mut self, leaf: u64) -> Option<Tensor> {
        self.frontier.0.remove(&leaf).map(|(_, grad)| grad).or_else(|| self.reached.remove(&leaf))
    }

    /// Ties the next gradient to a token, passing over [short branches](SHORT_BRANCH). Most of what follows in the pass needs that gradient.
    pub(super) fn pause_until(&mut self, token: &Tensor) {
        let is_next = |node: &Node| is_deeper_than(node, SHORT_BRANCH) && node.device == token.device();
        let next = self.frontier.0.values().rev().find(|(node, _)| is_next(node)).map(|(node, _)| node.id);
        if let Some((node, grad)) = next.and_then(|id| self.frontier.0.remove(&id)) {
            self.frontier.0.insert(node.id, (node, grad.after(token)));
        }
    }

    /// Visits every node whose number is at least `last`.
    pub(super) fn down_to(&mut self, last: u64) -> Result<()> {
        while let Some(newest) = self.frontier.0.last_entry().filter(|newest| *newest.key() >= last) {
            let (node, grad) = newest.remove();
            self.visit(&node, grad)?;
        }
        Ok(())
    }

    fn visit(&mut self, node: &Arc<Node>, grad: Tensor) -> Result<()> {
        let route = self.route.as_ref();
        let is_wanted = |input: &Node| route.is_none_or(|route| route.nodes.contains(&input.id));
        let wanted: SmallVec<[bool; 8]> =
            node.inputs.iter().map(|input| input.as_deref().is_some_and(is_wanted)).collect();
        let is_end = node.id < self.floor || !wanted.contains(&true);
        let is_target = route.is_some_and(|route| route.targets.contains(&node.id));
        if is_end || is_target || node.retains_grad.load(Ordering::Relaxed) {
            self.reached.insert(node.id, grad.clone());
        }
        let site = Site { backward: true, ..node.site };
        let rule = match &node.kind {
            Kind::Leaf(leaf) => {
                self.untrained.extend((leaf.role == Role::UntrainedParam).then_some((node.id, node.site.location)));
                return Ok(());
            }
            _ if is_end => return Ok(()),
            Kind::Free(rule) => Some(rule.clone()),
            Kind::Saving(rule) if self.mode == Mode::Releasing => rule.lock().take(),
            Kind::Saving(rule) => rule.lock().clone(),
            Kind::Part(part) => {
                node.inputs.iter().flatten().for_each(|whole| self.frontier.add(whole, grad.clone(), Some(part), site));
                return Ok(());
            }
        };
        let grads = scope::within(site, || {
            let rule = rule.ok_or_else(|| error!(Autograd, "{RELEASED}"))?;
            rule(Visit { grad: grad.shaped()?, wanted: &wanted, node: (self.mode == Mode::Tracked).then_some(node) })
        });
        let grads = grads.inspect_err(scope::explain(site, &grad))?;
        for error in grads.iter().flatten().filter_map(|failed| failed.queued().err()) {
            scope::raise(&error, site, node.device, &[&grad]);
        }
        drop(grad);
        for ((input, grad), is_wanted) in node.inputs.iter().zip(grads).zip(wanted) {
            if let (Some(input), Some(grad), true) = (input, grad, is_wanted) {
                self.frontier.add(input, grad, None, site);
            }
        }
        Ok(())
    }
}

/// Whether some leaf lies more than so many steps below a node.
fn is_deeper_than(node: &Node, steps: usize) -> bool {
    node.inputs.iter().flatten().any(|input| steps == 0 || is_deeper_than(input, steps - 1))
}

/// Nodes that have some of their gradient, and have not been visited.
struct Frontier(BTreeMap<u64, (Arc<Node>, Tensor)>);

impl Frontier {
    fn add(&mut self, node: &Arc<Node>, grad: Tensor, part: Option<&Layout>, site: Site) {
        let earlier = self.0.remove(&node.id).map(|(_, total)| total);
        let total = scope::framed(site, &[], Some(node.device), move || match (earlier, part) {
            (None, Some(part)) => Tensor::zeros(node.spec.shape, node.spec.dtype, node.device).assign(part, &grad),
            (Some(total), Some(part)) => add_to_part(total, *part, grad),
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

/// It is one node in a tracked pass, since the gradient of an assignment would copy the whole for each part.
fn add_to_part(mut total: Tensor, part: Layout, mut addend: Tensor) -> Result<Tensor> {
    let inputs = [total.node.take(), addend.node.take()];
    let total = total.into_dense();
    let sum = total.viewed(part) + addend;
    let total = total.assign(&part, &sum)?;
    if inputs.iter().all(Option::is_none) {
        return Ok(total);
    }
    let rule = move |visit: Visit| {
        let grad = visit.grad.clone().into_dense();
        let own = grad.dense_part(part)?;
        Ok(vec![Some(grad), Some(own)])
    };
    Ok(total.linked(Kind::Free(Arc::new(rule)), inputs.into_iter().collect()))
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
