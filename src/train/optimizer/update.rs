//! Applying gradients to a model, all or nothing.
//!
//! A step is one instruction that reads every gradient, so it runs only if none has failed. It is given the weights
//! and the state by value, and so updates them in place; if it does not run, the actor hands them back unchanged.
//!
//! Over several devices, each first rehearses its instruction with a verdict that changes nothing. That takes all the
//! memory that the real one needs, and the real ones run only if every rehearsal has.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::{ByParam, Leaves, NO_GRADIENTS, Optimizer, Queued, State, Unfinished, Update, composed};
use crate::error::{Site, ensure};
use crate::nn::{Module, Param, ParamId};
use crate::ops::UpdateRule;
use crate::tensor::{LeafIds, Role, operation};
use crate::train::algorithms::{Method, Plan};
use crate::train::objective::alike_everywhere;
use crate::train::params::Trainable;
use crate::train::verdict::{self, nothing_of};
use crate::warning::warn_once;
use crate::{DType, Device, Generator, Gradients, Result, Tensor};

impl Optimizer {
    pub(super) fn start(&mut self, model: &mut impl Module, grads: &Gradients, site: Site) -> Result<()> {
        let params = Trainable::all(model)?;
        self.check(model)?;
        let mut by_device = BTreeMap::<Device, ByParam>::new();
        let mut sources = HashMap::new();
        for param in &params {
            let leaves: LeafIds = param.leaves.iter().copied().filter(|&leaf| grads.of_leaf(leaf).is_some()).collect();
            let parts = leaves.iter().filter_map(|&leaf| grads.of_leaf(leaf));
            parts.clone().try_for_each(|grad| grad.queued().map_err(crate::Error::report))?;
            if let Some(grad) = parts.cloned().reduce(|total, grad| total + grad) {
                by_device.entry(grad.device()).or_default().insert(param.id, grad);
                sources.insert(param.id, leaves);
            }
        }
        ensure!(!by_device.is_empty(), Autograd, "{NO_GRADIENTS}");
        self.warn_of_strays(&params, grads);

        by_device.values().try_for_each(|grads| self.move_state(grads))?;
        self.latest = sources.keys().copied().collect();
        // No one instruction sees all the gradients of a model that spans devices, or those that a composed algorithm is
        // given, so a verdict joins them.
        let is_composed = self.methods().any(|method| matches!(method, Method::Composed { .. }));
        let needs_verdict = self.clip_norm.is_some() || by_device.len() > 1 || is_composed;
        by_device.values().for_each(|grads| self.forget_unconfirmed(grads));
        let mut verdict = needs_verdict.then(|| self.verdict(&by_device, &params));
        if by_device.len() > 1 {
            verdict = verdict.map(|verdict| self.rehearse(model, &by_device, verdict));
        }
        let queue = |(&device, grads)| {
            let (receipt, params) = self.enqueue(model, grads, verdict.as_ref().map(|all| all.to(device)).as_ref());
            Queued::new(params, &receipt, site)
        };
        let updates = by_device.iter().map(queue).collect();
        let measured = by_device.values().flat_map(|grads| params.iter().filter(|param| grads.contains_key(&param.id)));
        let names = measured.map(|param| param.name.clone()).collect();
        self.unfinished = Some(Unfinished { updates, names, sources });
        Ok(())
    }

    /// An update gives a parameter a new leaf. So one that has its first leaf in two steps running is trained by
    /// nobody.
    fn warn_of_strays(&mut self, params: &[Trainable], grads: &Gradients) {
        let before = std::mem::take(&mut self.strays);
        if grads.untrained.is_empty() {
            return;
        }
        let own: HashSet<u64> = params.iter().flat_map(|param| param.leaves.clone()).collect();
        let strays = grads.untrained.iter().filter(|(leaf, _)| !own.contains(leaf));
        self.strays = strays.clone().map(|&(leaf, _)| leaf).collect();
        if let Some(origin) = strays.filter(|(leaf, _)| before.contains(leaf)).map(|(_, origin)| origin).min() {
            warn_once(origin.to_string(), || {
                format!(
                    "the parameter that was made at {origin} gets gradients, but no optimizer has updated it; list its \
                     field in `module!` or, if it is not to be trained by this loss, freeze it or `detach` its outputs"
                )
            });
        }
    }

    /// The factor of the gradients, and then their sums of squares, by device and then in the order of `params`. Unless
    /// it clips, it looks at none of their values.
    fn verdict(&self, by_device: &BTreeMap<Device, ByParam>, params: &[Trainable]) -> Tensor {
        let home = *by_device.keys().next().expect("some parameter has a gradient");
        let measured = |grad: &Tensor| if self.clip_norm.is_some() { grad.clone() } else { nothing_of(grad) };
        let squares = |grads: &ByParam| {
            let grads: Vec<Tensor> = params.iter().filter_map(|param| grads.get(&param.id)).map(measured).collect();
            Tensor::sum_squares(&grads).to(home)
        };
        let squares = Tensor::cat(&by_device.values().map(squares).collect::<Vec<_>>(), 1);
        let one = Tensor::ones([1], DType::F32, home);
        let factor = verdict::factor(&squares, one, self.clip_norm, &verdict::are_finite(&squares));
        Tensor::cat(&[factor, squares.reshape(squares.numel())], 0)
    }

    /// The same verdict, which fails if any device could not take its step.
    fn rehearse(&mut self, model: &mut impl Module, by_device: &BTreeMap<Device, ByParam>, verdict: Tensor) -> Tensor {
        let mut parts = vec![verdict.clone()];
        for (&device, grads) in by_device {
            parts.push(self.rehearsal(model, grads, verdict.shape(), device).to(verdict.device()));
        }
        Tensor::cat(&parts, 0)
    }

    /// Has the state follow parameters that were moved. It waits, so that a move that fails replaces nothing.
    fn move_state(&mut self, grads: &ByParam) -> Result<()> {
        for (id, grad) in grads {
            let tensors = self.state.get_mut(id).into_iter().flat_map(|state| &mut state.tensors);
            for tensor in tensors.filter(|tensor| tensor.device() != grad.device()) {
                let moved = tensor.to(grad.device());
                moved.wait()?;
                *tensor = moved;
            }
        }
        Ok(())
    }

    /// Drops what a step that was not taken has left as the state of these parameters, since making it may have failed.
    pub(in crate::train) fn forget_unconfirmed(&mut self, grads: &ByParam) {
        self.state.retain(|id, state| state.steps > 0 || !grads.contains_key(id));
    }

    /// Queues an update, and returns its receipt and the parameters' new leaves. `grads` and the verdict are on one device, and
    /// [unconfirmed](Self::forget_unconfirmed) state is gone.
    pub(in crate::train) fn enqueue(
        &mut self,
        model: &mut impl Module,
        grads: &ByParam,
        verdict: Option<&Tensor>,
    ) -> (Tensor, Leaves) {
        match verdict {
            Some(verdict) if grads.is_empty() => (verdict.clone(), Vec::new()),
            _ => self.update(model, grads, verdict),
        }
    }

    fn update(&mut self, model: &mut impl Module, grads: &ByParam, verdict: Option<&Tensor>) -> (Tensor, Leaves) {
        let mut places = BTreeMap::<ParamId, (String, Vec<&mut Param>)>::new();
        for (name, param) in model.parameters_mut().into_iter().filter(|(_, param)| grads.contains_key(&param.id())) {
            places.entry(param.id()).or_insert_with(|| (name, Vec::new())).1.push(param);
        }
        // Making initial weights, and users' code, can fail or unwind. So they come before anything leaves the model.
        let weights: Vec<Tensor> = places.values().map(|(_, ties)| ties[0].value.forced()).collect();
        let mut steps = Vec::new();
        for ((&id, (name, _)), weights) in places.iter().zip(&weights) {
            match self.rules(id, name, [weights, &grads[&id]], verdict) {
                Ok(own) => steps.extend(own),
                Err(error) => return (operation("optimizer step", &[], || Err(error)), Vec::new()),
            }
        }
        let (rules, operands): (Vec<UpdateRule>, Vec<Tensor>) = steps.into_iter().unzip();
        let mut values = Vec::new();
        let mut taken = Vec::new();
        for (((id, grad), (_, ties)), weights) in grads.iter().zip(places.values_mut()).zip(weights) {
            let state = self.state.entry(*id).or_default();
            // Until a step has succeeded, making the initial weights may have failed, and must be tried again.
            taken.push((ties[0].value.recipe().filter(|_| state.steps == 0), state.tensors.len()));
            // The gradient stands in while the weights are away, so that theirs is the only handle.
            ties.iter_mut().for_each(|param| param.value = grad.clone());
            values.push(weights);
            values.append(&mut state.tensors);
        }
        // `CONSORT_CHECK=panic` can unwind from here, and the model must get its weights back even then.
        let receipt = catch_unwind(AssertUnwindSafe(|| Tensor::update(rules, &mut values, &operands, verdict)));
        let mut values = values.into_iter();
        let mut leaves = Vec::new();
        for ((id, (_, ties)), (recipe, count)) in places.into_iter().zip(taken) {
            let weights = values.next().expect("one for each parameter").as_leaf(Role::Param);
            let weights = recipe.into_iter().fold(weights, |weights, recipe| recipe.behind(weights));
            for param in ties {
                param.value = weights.clone();
                param.mark();
            }
            self.state.entry(id).or_default().tensors.extend(values.by_ref().take(count));
            leaves.push((id, weights.leaf_handle()));
        }
        (receipt.unwrap_or_else(|panic| resume_unwind(panic)), leaves)
    }

    /// The rules that update a parameter and its state, each with its operand. It makes the state, if there is none.
    fn rules(
        &mut self,
        id: ParamId,
        name: &str,
        [weights, grad]: [&Tensor; 2],
        verdict: Option<&Tensor>,
    ) -> Result<Vec<(UpdateRule, Tensor)>> {
        let method = self.settings(name);
        let state = match self.state.entry(id) {
            Entry::Occupied(state) => state.into_mut(),
            Entry::Vacant(place) => place.insert(State::initial(&method, weights)?),
        };
        let (theirs, own) = (&state.method, method.name());
        ensure!(theirs == own, Invalid, "{name} has the state of {theirs} from a checkpoint, but is now under {own}");
        let (algorithm, learning_rate, weight_decay) = match method.plan(state.steps) {
            Plan::Kernel(rule) => return Ok(vec![(rule, grad.clone())]),
            Plan::Composed { algorithm, rate, weight_decay } => (algorithm, rate, weight_decay),
        };
        let grad = grad.detach().cast(DType::F32);
        let update = Update {
            name: name.into(),
            weights: weights.detach().cast(DType::F32),
            grad: verdict.into_iter().fold(grad, |grad, verdict| grad * verdict.slice(0)),
            step: state.steps + 1,
            learning_rate,
            weight_decay,
        };
        let new_values = || composed::new_values(algorithm, &update, &state.tensors);
        // Devices have different pieces. Those must draw different numbers, and leave the same ones to whole parameters.
        let values = if self.pieces.contains(&id) {
            let seed = name.bytes().fold(self.seed_of_pieces, |seed, byte| Generator::mix(seed, byte.into()));
            alike_everywhere(Generator::stream(seed, state.steps), new_values)?
        } else {
            new_values()?
        };
        Ok(values.into_iter().map(|new| (UpdateRule::Assign, new)).collect())
    }

    /// Waits for a step, and counts it if it happened. Returns its verdict, which is empty if it had none.
    pub(in crate::train) fn confirm(&mut self, step: &Queued) -> Result<Vec<f32>> {
        let verdict = step.receipt.wait()?;
        if !verdict.first().is_some_and(|&factor| factor < 0.0) {
            step.params.iter().for_each(|&(id, _)| self.state.entry(id).or_default().steps += 1);
            self.updates += 1;
        }
        Ok(verdict)
    }
}

impl State {
    /// That of a parameter which has never been updated.
    fn initial(method: &Method, weights: &Tensor) -> Result<Self> {
        let zeros = || Ok(Tensor::zeros(weights.shape(), DType::F32, weights.device()));
        let tensors = match method.plan(0) {
            Plan::Kernel(rule) => {
                (1..rule.tensors()).map(|_| operation("optimizer state", &[weights], zeros)).collect()
            }
            Plan::Composed { algorithm, .. } => composed::initial_state(algorithm, weights)?,
        };
        Ok(Self { steps: 0, method: method.name().into(), tensors })
    }
}
