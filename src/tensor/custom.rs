//! Gradients that the user shapes: a rule of their own, and recomputing a block instead of saving its insides.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::autograd::{Kind, Rule, Visit, next_id};
use super::walk::{Mode, Walk};
use super::{Tensor, operation, random, scope};
use crate::error::{Site, ensure};
use crate::ops::{Dims, Layout};
use crate::{Device, Result};

impl Tensor {
    /// The same values, with a gradient of your own. `rule` gets the gradient of this tensor, and returns one for
    /// each of `inputs`, in its shape. It replaces whatever was tracked in computing this tensor.
    ///
    /// A second derivative goes through the operations of `rule`, and through the tracked tensors that it has captured.
    /// One that was detached counts as a constant.
    ///
    /// ```
    /// # use consort::{Device, Tensor};
    /// let x = Tensor::from_vec(vec![0.4f32, 1.7], [2], Device::default()).requires_grad();
    /// let straight_through = x.round().with_gradient(&[&x], |grad| vec![grad.clone()]);
    /// let grads = straight_through.sum_all().backward()?;
    /// assert_eq!(grads.get(&x).unwrap().to_vec::<f32>()?, [1.0, 1.0]);
    /// # Ok::<(), consort::Error>(())
    /// ```
    #[track_caller]
    pub fn with_gradient(
        &self,
        inputs: &[&Tensor],
        rule: impl Fn(&Tensor) -> Vec<Tensor> + Send + Sync + 'static,
    ) -> Tensor {
        operation("with_gradient", &[&[self], inputs].concat(), || {
            let expected: Vec<_> = inputs.iter().map(|input| (input.spec().shape, input.device())).collect();
            let rule: Rule = Arc::new(move |visit| {
                let grads = scope::users_code(|| rule(visit.grad));
                checked_gradients(visit, grads.into_iter().map(Some).collect(), &expected)
            });
            Ok(self.detach().record_rule(inputs, || Kind::Free(rule)))
        })
    }
}

/// What a user's rule gave, if it has the shapes and the devices of the inputs.
pub(super) fn checked_gradients(
    visit: Visit,
    given: Vec<Option<Tensor>>,
    inputs: &[(Dims, Device)],
) -> Result<Vec<Option<Tensor>>> {
    ensure!(
        given.len() == inputs.len(),
        Autograd,
        "the rule gave {} gradients for {} inputs",
        given.len(),
        inputs.len()
    );
    for (number, (given, (shape, device))) in given.iter().zip(inputs).enumerate() {
        let Some(given) = given else { continue };
        let fits = given.shaped()?.shape() == &**shape && given.device() == *device;
        ensure!(
            fits,
            Autograd,
            "gradient {number} is {:?} on {}, but its input is {shape:?} on {device}",
            given.shape(),
            given.device()
        );
    }
    // Zero, unless `grad` fails: a rule that ignores it must not lose its error.
    let zero = visit.grad.viewed(Layout::dense(Dims::of(&[0]))).sum_all();
    let guarded = |given: Tensor| {
        let zero = zero.to(given.device());
        let float = visit.restore(&given).cast(given.dtype().or_f32());
        drop(given);
        float - zero
    };
    Ok(given.into_iter().map(|given| given.map(guarded)).collect())
}

/// Runs `block`, but keeps only its inputs, and runs it again in the backward pass: time for memory.
///
/// The result and its gradients are those of `block(module, inputs)`. The second run draws the same random numbers,
/// and uses a clone of `module` from before the first, so buffers are updated once. `block` must do the same thing
/// both times.
///
/// ```
/// use consort::{Device, Tensor, nn::Linear, recompute};
///
/// let layer = Linear::new(8, 8, Device::default());
/// let x = Tensor::randn([4, 8], Device::default());
/// let y = recompute(&layer, &[&x], |layer, inputs| layer.forward(&inputs[0]).gelu().dropout(0.1));
/// assert!(y.sum_all().backward()?.get(&layer.weight).is_some());
/// # Ok::<(), consort::Error>(())
/// ```
#[track_caller]
pub fn recompute<M: Clone + Send + Sync + 'static>(
    module: &M,
    inputs: &[&Tensor],
    block: impl Fn(&M, &[Tensor]) -> Tensor + Send + Sync + 'static,
) -> Tensor {
    let (before, inputs, floor) = (module.clone(), inputs.iter().copied().cloned().collect::<Vec<_>>(), next_id());
    let (output, draws) = random::recording(|| block(module, &inputs));
    // The tracked tensors from outside that the block used, whether as inputs, parameters or captures.
    let (mut inside, mut outside) = (BTreeMap::new(), Vec::new());
    inside.extend(output.node.iter().map(|node| (node.id, node.clone())));
    while let Some((id, node)) = inside.pop_last() {
        if id < floor {
            outside.push(node);
        } else {
            inside.extend(node.inputs.iter().flatten().map(|input| (input.id, input.clone())));
        }
    }
    if outside.is_empty() {
        return output;
    }
    let (ids, spec): (Vec<u64>, _) = (outside.iter().map(|node| node.id).collect(), output.spec());
    let rule: Rule = Arc::new(move |visit| {
        let floor = next_id();
        let mode = if visit.node.is_some() { Mode::Tracked } else { Mode::Releasing };
        let again = scope::users_code(|| random::replaying(&draws, || block(&before.clone(), &inputs)));
        let root = again.shaped()?.node.clone().filter(|_| again.spec() == spec);
        let mut reached = match root {
            Some(root) => scope::users_code(|| Walk::new(root, visit.grad.clone(), floor, mode).finish())?,
            None => Default::default(),
        };
        reached.retain(|&id, _| id < floor);
        let same = !reached.is_empty() && reached.keys().all(|id| ids.binary_search_by(|other| id.cmp(other)).is_ok());
        ensure!(same, Autograd, "the block did something else when it was run again");
        Ok(ids.iter().map(|id| reached.remove(id)).collect())
    });
    let (site, kind) = (Site::here("recompute"), Kind::Saving(Mutex::new(Some(rule))));
    scope::within(site, || output.linked(kind, outside.into_iter().map(Some).collect()))
}
