//! Applying gradients to a model, all or nothing.
//!
//! A step is one instruction that reads every gradient, so it runs only if none has failed. It is given the weights
//! and the state by value, and so updates them in place; if it does not run, the actor hands them back unchanged.

use std::collections::{BTreeMap, HashMap};

use super::algorithms::Algorithm;
use super::{AdamW, Sgd};
use crate::actors::Pending;
use crate::devices::HostBuffer;
use crate::error::{Site, ensure};
use crate::nn::{Module, Param, ParamId};
use crate::{DType, Device, Gradients, Result, Tensor};

/// An algorithm, and its state for each parameter that it has updated.
///
/// ```
/// use consort::nn::Linear;
/// use consort::train::{AdamW, Optimizer};
/// use consort::{Device, Reduction, Tensor};
///
/// let mut model = Linear::new(3, 1, Device::default());
/// let mut optimizer = Optimizer::new(AdamW::new(0.05));
/// let x = Tensor::randn([64, 3], Device::default());
/// let loss = |model: &Linear| model.forward(&x).mse_loss(&x.sum_keepdim(1), Reduction::Mean);
/// for _ in 0..300 {
///     let grads = loss(&model).backward()?;
///     optimizer.step(&mut model, &grads)?;
/// }
/// assert!(loss(&model).item::<f32>()? < 0.01);
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Optimizer {
    pub(super) algorithm: Algorithm,
    state: HashMap<ParamId, State>,
}

#[derive(Clone, Debug, Default)]
struct State {
    steps: u64,
    /// `f32`, whatever the parameter is. They mean nothing until a step has been confirmed.
    tensors: Vec<Tensor>,
}

impl From<Sgd> for Optimizer {
    fn from(settings: Sgd) -> Self {
        Self { algorithm: Algorithm::Sgd(settings), state: HashMap::new() }
    }
}

impl From<AdamW> for Optimizer {
    fn from(settings: AdamW) -> Self {
        Self { algorithm: Algorithm::AdamW(settings), state: HashMap::new() }
    }
}

pub(super) const NO_GRADIENTS: &str =
    "no parameter has a gradient: all are frozen or unused, or the gradients are of another model or an earlier step";

/// A gradient for each parameter that has one.
pub(super) type ByParam = BTreeMap<ParamId, Tensor>;

/// A step that has been queued on one device.
pub(super) struct Queued {
    params: Vec<ParamId>,
    receipt: Pending<HostBuffer>,
}

impl Optimizer {
    /// An optimizer with the settings of an [`Sgd`] or an [`AdamW`].
    pub fn new(settings: impl Into<Self>) -> Self {
        settings.into()
    }

    /// The learning rate of the next step.
    pub fn learning_rate(&self) -> f64 {
        let (Algorithm::Sgd(Sgd { rate, .. }) | Algorithm::AdamW(AdamW { rate, .. })) = self.algorithm;
        rate
    }

    /// Sets the learning rate of the steps to come.
    pub fn set_learning_rate(&mut self, learning_rate: f64) {
        let (Algorithm::Sgd(Sgd { rate, .. }) | Algorithm::AdamW(AdamW { rate, .. })) = &mut self.algorithm;
        *rate = learning_rate;
    }

    /// Updates each parameter that has a gradient, and waits until that is done. Others, and their state, are left
    /// alone.
    ///
    /// # Errors
    ///
    /// If any gradient has failed, or none belongs to the model. The model and the optimizer are then unchanged.
    #[track_caller]
    pub fn step(&mut self, model: &mut impl Module, grads: &Gradients) -> Result<()> {
        self.algorithm.check()?;
        let mut by_device = BTreeMap::<Device, ByParam>::new();
        for (id, grad) in by_param(model, grads)? {
            by_device.entry(grad.device()).or_default().insert(id, grad);
        }
        ensure!(!by_device.is_empty(), Autograd, "{NO_GRADIENTS}");
        if by_device.len() > 1 {
            // No one instruction sees the gradients of a model that spans devices.
            by_device.values().flat_map(ByParam::values).try_for_each(Tensor::wait)?;
        }
        let mut queued = Vec::new();
        for grads in by_device.into_values() {
            queued.push(self.queue(model, grads));
        }
        queued.into_iter().map(|step| self.confirm(step)).fold(Ok(()), Result::and)
    }

    /// `grads` are on one device, as [`by_param`] gave them.
    #[track_caller]
    pub(super) fn queue(&mut self, model: &mut impl Module, grads: ByParam) -> Queued {
        let mut places = BTreeMap::<ParamId, Vec<&mut Param>>::new();
        for (_, param) in model.parameters_mut().into_iter().filter(|(_, param)| grads.contains_key(&param.id())) {
            places.entry(param.id()).or_default().push(param);
        }
        let (mut rules, mut inputs) = (Vec::new(), Vec::new());
        for ((id, grad), ties) in grads.iter().zip(places.values_mut()) {
            let state = self.state.entry(*id).or_default();
            let rule = self.algorithm.rule(state.steps);
            // The gradient stands in while the weights are away, so that theirs is the only handle.
            inputs.extend(
                ties.iter_mut().map(|param| std::mem::replace(&mut param.value, grad.clone())).reduce(|a, _| a),
            );
            if state.steps == 0 {
                state.tensors =
                    (1..rule.tensors()).map(|_| Tensor::zeros(grad.shape(), DType::F32, grad.device())).collect();
            }
            inputs.extend(state.tensors.drain(..).map(|tensor| tensor.to(grad.device())));
            rules.push(rule);
        }
        let (updated, receipt) = Tensor::update(rules.clone(), inputs, &grads.into_values().collect::<Vec<_>>());
        let mut updated = updated.into_iter();
        for ((id, ties), rule) in places.iter_mut().zip(rules) {
            let weights = Param::leaf(&updated.next().expect("one for each parameter"), true);
            ties.iter_mut().for_each(|param| param.value = weights.clone());
            self.state.entry(*id).or_default().tensors.extend(updated.by_ref().take(rule.tensors() - 1));
        }
        Queued { params: places.into_keys().collect(), receipt: receipt.probe(Site::here("wait")) }
    }

    /// Waits for a step, and counts it if it happened.
    pub(super) fn confirm(&mut self, step: Queued) -> Result<()> {
        step.receipt.wait()?;
        step.params.into_iter().for_each(|id| self.state.entry(id).or_default().steps += 1);
        Ok(())
    }

    /// A copy with its state on another device.
    pub(super) fn to_device(&self, device: Device) -> Self {
        let mut copy = self.clone();
        copy.state.retain(|_, state| state.steps > 0);
        copy.state.values_mut().flat_map(|state| &mut state.tensors).for_each(|tensor| *tensor = tensor.to(device));
        copy
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.state.values().flat_map(|state| &state.tensors)
    }
}

/// The gradients of a model's parameters, with one for each tie.
pub(super) fn by_param(model: &impl Module, grads: &Gradients) -> Result<ByParam> {
    let (mut found, mut first, mut leaves) = (ByParam::new(), HashMap::new(), std::collections::HashSet::new());
    let params = model.parameters();
    for (name, param) in &params {
        let (other_name, other) = *first.entry(param.id()).or_insert((name, param));
        ensure!(
            other.is(param) && other.is_frozen() == param.is_frozen(),
            Invalid,
            "{other_name} and {name} are tied, but only one was set or frozen; change both, or use `untied`"
        );
        if let Some(grad) = grads.get(param).filter(|_| leaves.insert(param.leaf_id())) {
            grad.queued().map_err(crate::Error::report)?;
            found.entry(param.id()).and_modify(|total| *total += grad).or_insert_with(|| grad.clone());
        }
    }
    Ok(found)
}
