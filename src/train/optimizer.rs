//! Applying gradients to a model, all or nothing.
//!
//! A step is one instruction that reads every gradient, so it runs only if none has failed. It is given the weights
//! and the state by value, and so updates them in place; if it does not run, the actor hands them back unchanged.
//!
//! Over several devices, each first rehearses its instruction with a verdict that changes nothing. That takes all the
//! memory that the real one needs, and the real ones run only if every rehearsal has.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use serde::{Deserialize, Serialize};

use super::algorithms::Algorithm;
use super::params::Trainable;
use super::receipt::Receipt;
use super::verdict::{self, ADVICE, nothing_of};
use super::{AdamW, ParamGroup, Schedule, Sgd};
use crate::error::{Site, ensure, error};
use crate::nn::{Module, Param, ParamId};
use crate::ops::UpdateRule;
use crate::tensor::{LeafHandle, LeafIds, Role, on_behalf_of, operation};
use crate::warning::warn_once;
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
    algorithm: Algorithm,
    /// The learning rate that it was made with.
    first_rate: f64,
    schedule: Schedule,
    groups: Vec<ParamGroup>,
    pub(super) clip_norm: Option<f64>,
    updates: u64,
    state: HashMap<ParamId, State>,
    unfinished: Option<Unfinished>,
    /// The leaves in the last step's gradients that were parameters of no optimizer's.
    strays: HashSet<u64>,
}

/// A step that has been queued, and not confirmed.
#[derive(Clone, Debug)]
struct Unfinished {
    /// One for each device of the model.
    updates: Vec<Queued>,
    /// Of the parameters, in the order of their sums of squares.
    names: Vec<String>,
    /// The leaves whose gradients each parameter was given.
    sources: HashMap<ParamId, LeafIds>,
}

#[derive(Clone, Debug, Default)]
struct State {
    steps: u64,
    /// `f32`, whatever the parameter is. They mean nothing until a step has been confirmed.
    tensors: Vec<Tensor>,
}

impl From<Sgd> for Optimizer {
    fn from(settings: Sgd) -> Self {
        Self::of(Algorithm::Sgd(settings))
    }
}

impl From<AdamW> for Optimizer {
    fn from(settings: AdamW) -> Self {
        Self::of(Algorithm::AdamW(settings))
    }
}

pub(super) const NO_GRADIENTS: &str = "no parameter has a gradient: all are frozen, unused or left out of `module!`, or the \
                                       gradients are of another model or an earlier step";

/// A gradient for each parameter that has one.
pub(super) type ByParam = BTreeMap<ParamId, Tensor>;

/// A step that has been queued on one device.
#[derive(Clone, Debug)]
pub(super) struct Queued {
    /// Each with its new leaf.
    params: Vec<(ParamId, Option<LeafHandle>)>,
    pub receipt: Receipt,
}

impl Optimizer {
    /// An optimizer with the settings of an [`Sgd`] or an [`AdamW`].
    pub fn new(settings: impl Into<Self>) -> Self {
        settings.into()
    }

    fn of(algorithm: Algorithm) -> Self {
        Self {
            algorithm,
            first_rate: algorithm.rate(),
            schedule: Schedule::default(),
            groups: Vec::new(),
            clip_norm: None,
            updates: 0,
            state: HashMap::new(),
            unfinished: None,
            strays: HashSet::new(),
        }
    }

    /// Multiplies the learning rate by the schedule's factor, at each update.
    #[must_use]
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Adds a group. A parameter in several takes each setting from the last that has it.
    #[must_use]
    pub fn group(mut self, group: ParamGroup) -> Self {
        self.groups.push(group);
        self
    }

    /// Scales all the gradients down together whenever their global norm is above `limit`.
    #[must_use]
    pub fn clip_norm(self, limit: f64) -> Self {
        Self { clip_norm: Some(limit), ..self }
    }

    /// The learning rate of the next step, with the schedule's factor.
    pub fn learning_rate(&self) -> f64 {
        self.algorithm.rate() * self.schedule.factor(self.updates + u64::from(self.unfinished.is_some()))
    }

    /// Sets the learning rate of the steps to come, which any schedule then multiplies.
    pub fn set_learning_rate(&mut self, learning_rate: f64) {
        self.algorithm = self.algorithm.with(learning_rate, None);
    }

    /// The next step's settings for a parameter.
    fn settings(&self, name: &str) -> Algorithm {
        let groups = || self.groups.iter().rev().filter(|group| (group.members)(name));
        let factor = groups().find_map(|group| group.learning_rate_factor).unwrap_or(1.0);
        self.algorithm.with(self.learning_rate() * factor, groups().find_map(|group| group.weight_decay))
    }

    pub(super) fn check_settings(&self) -> Result<()> {
        self.algorithm.check().and_then(|()| self.schedule.check())?;
        let limit = self.clip_norm.unwrap_or(1.0);
        ensure!(limit > 0.0, Invalid, "the norm to clip to must be above 0, not {limit}");
        let adjusted =
            |group: &ParamGroup| self.algorithm.with(group.learning_rate_factor.unwrap_or(1.0), group.weight_decay);
        self.groups.iter().try_for_each(|group| adjusted(group).check())
    }

    pub(super) fn check(&self, params: &[Trainable]) -> Result<()> {
        for (number, group) in (1..).zip(&self.groups) {
            let used = params.iter().any(|param| (group.members)(&param.name));
            ensure!(
                used || params.is_empty(),
                Invalid,
                "parameter group {number} has none of the trainable parameters"
            );
        }
        self.check_settings()
    }

    /// A line for each setting that decides the next step.
    pub(super) fn describe(&self, params: &[(String, &Param)]) -> String {
        let own = params
            .iter()
            .filter(|_| !self.groups.is_empty())
            .map(|(name, _)| format!("\n{name} under {:?}", self.settings(name)));
        format!(
            "{:?}\n{:?}\nclipping to {:?}{}",
            self.algorithm,
            self.schedule,
            self.clip_norm,
            own.collect::<String>()
        )
    }

    /// Updates each parameter that has a gradient, and waits until that is done. Others, and their state, are left
    /// alone. Unless it clips, it does not look at the values, and applies a NaN as PyTorch does.
    ///
    /// # Errors
    ///
    /// If any gradient has failed, or none belongs to the model, or one that is to be clipped is not finite. The model
    /// and the optimizer are then unchanged, on every device, and the same gradients can be given again.
    #[track_caller]
    pub fn step(&mut self, model: &mut impl Module, grads: &Gradients) -> Result<()> {
        self.step_deferred(model, grads)?;
        self.finish_step()
    }

    /// Queues a [`step`](Self::step), and waits only for the deferred step before it. A loop of these keeps a GPU busy,
    /// because each forward pass is queued while the last step still runs. End it with [`finish_step`](Self::finish_step).
    ///
    /// ```
    /// # use consort::{Device, Tensor, nn::Linear, train::{Optimizer, Sgd}};
    /// # let (mut model, x) = (Linear::new(3, 1, Device::default()), Tensor::randn([8, 3], Device::default()));
    /// let mut optimizer = Optimizer::new(Sgd::new(0.1));
    /// for _ in 0..10 {
    ///     let grads = model.forward(&x).abs().mean_all().backward()?;
    ///     optimizer.step_deferred(&mut model, &grads)?;
    /// }
    /// optimizer.finish_step()?;
    /// # Ok::<(), consort::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the step before failed, or this one cannot be queued. These gradients are then not applied.
    #[track_caller]
    pub fn step_deferred(&mut self, model: &mut impl Module, grads: &Gradients) -> Result<()> {
        self.finish_step()?;
        let site = Site::here("step");
        on_behalf_of(site, || self.start(model, grads, site))
    }

    /// As [`step`](Self::step), on any executor. If the future is dropped once the step has been queued, that is a
    /// [deferred](Self::step_deferred) step.
    #[track_caller]
    pub fn step_async<M: Module>(&mut self, model: &mut M, grads: &Gradients) -> impl Future<Output = Result<()>> {
        let site = Site::here("step");
        async move {
            self.finish_step_async().await?;
            on_behalf_of(site, || self.start(model, grads, site))?;
            self.finish_step_async().await
        }
    }

    /// Waits for the [deferred](Self::step_deferred) step, if there is one.
    ///
    /// # Errors
    ///
    /// As for [`step`](Self::step).
    pub fn finish_step(&mut self) -> Result<()> {
        let Some(Unfinished { updates, names, mut sources }) = self.unfinished.take() else { return Ok(()) };
        let before = self.updates;
        let verdicts: Vec<_> = updates.iter().map(|update| self.confirm(update)).collect();
        self.updates = self.updates.min(before + 1);
        let was_taken = self.updates > before;
        let outcome = verdicts.into_iter().collect::<Result<Vec<_>>>().and_then(|verdicts| match &verdicts[0][..] {
            [] => Ok(()),
            [_, squares @ ..] => {
                verdict::norm(squares, &names).map(drop).map_err(|cause| error!(NonFinite, "{cause}{ADVICE}"))
            }
        });
        if was_taken {
            return outcome.map_err(|error| error.with_note("the step was taken on the other devices"));
        }
        for (id, leaf) in updates.iter().flat_map(|update| &update.params) {
            leaf.iter().zip(sources.remove(id)).for_each(|(leaf, sources)| leaf.stand_for(sources));
        }
        self.state.retain(|_, state| state.steps > 0);
        outcome
    }

    async fn finish_step_async(&mut self) -> Result<()> {
        for update in self.unfinished.iter().flat_map(|step| &step.updates) {
            let _ = update.receipt.get().await;
        }
        self.finish_step()
    }

    fn start(&mut self, model: &mut impl Module, grads: &Gradients, site: Site) -> Result<()> {
        let params = Trainable::all(model)?;
        self.check(&params)?;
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
        by_device.values().for_each(|grads| self.make_state(grads));
        // No one instruction sees all the gradients of a model that spans devices, so a verdict joins them.
        let mut verdict = (self.clip_norm.is_some() || by_device.len() > 1).then(|| self.verdict(&by_device, &params));
        if by_device.len() > 1 {
            verdict = verdict.map(|verdict| self.rehearse(model, &by_device, verdict));
        }
        let queue =
            |(&device, grads)| self.queue(model, grads, verdict.as_ref().map(|all| all.to(device)).as_ref(), site);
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
            let refusal = Tensor::full(verdict.shape(), -1, DType::F32, device);
            parts.push(nothing_of(&self.update(model, grads, Some(&refusal)).0).to(verdict.device()));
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

    /// Gives their first state to those of these parameters that have never been updated.
    pub(super) fn make_state(&mut self, grads: &ByParam) {
        let count = self.algorithm.rule(0).tensors() - 1;
        for (&id, grad) in grads {
            let zeros = || Ok(Tensor::zeros(grad.shape(), DType::F32, grad.device()));
            let state = self.state.entry(id).or_default();
            if state.steps == 0 {
                state.tensors = (0..count).map(|_| operation("optimizer state", &[grad], zeros)).collect();
            }
        }
    }

    /// `grads` and the verdict are on one device, and the [state](Self::make_state) has been made.
    pub(super) fn queue(
        &mut self,
        model: &mut impl Module,
        grads: &ByParam,
        verdict: Option<&Tensor>,
        site: Site,
    ) -> Queued {
        let (receipt, params) = match verdict {
            Some(verdict) if grads.is_empty() => (verdict.clone(), Vec::new()),
            _ => self.update(model, grads, verdict),
        };
        Queued { params, receipt: Receipt::of(&receipt, site) }
    }

    /// Queues the instruction. Returns its receipt, and the parameters' new leaves.
    fn update(
        &mut self,
        model: &mut impl Module,
        grads: &ByParam,
        verdict: Option<&Tensor>,
    ) -> (Tensor, Vec<(ParamId, Option<LeafHandle>)>) {
        let mut places = BTreeMap::<ParamId, (UpdateRule, Vec<&mut Param>)>::new();
        for (name, param) in model.parameters_mut().into_iter().filter(|(_, param)| grads.contains_key(&param.id())) {
            let rule = || self.settings(&name).rule(self.state[&param.id()].steps);
            places.entry(param.id()).or_insert_with(|| (rule(), Vec::new())).1.push(param);
        }
        let mut values = Vec::new();
        let mut recipes = Vec::new();
        for ((id, grad), (_, ties)) in grads.iter().zip(places.values_mut()) {
            // The gradient stands in while the weights are away, so that theirs is the only handle.
            let weights = ties.iter_mut().map(|param| std::mem::replace(&mut param.value, grad.clone()));
            let weights = weights.reduce(|first, _| first).expect("a parameter has a place");
            let state = self.state.entry(*id).or_default();
            // Until a step has succeeded, making the initial weights may have failed, and must be tried again.
            recipes.push(weights.recipe().filter(|_| state.steps == 0));
            values.push(weights.forced());
            values.append(&mut state.tensors);
        }
        let rules = places.values().map(|&(rule, _)| rule).collect();
        let grads: Vec<Tensor> = grads.values().cloned().collect();
        // `CONSORT_CHECK=panic` can unwind from here, and the model must get its weights back even then.
        let receipt = catch_unwind(AssertUnwindSafe(|| Tensor::update(rules, &mut values, &grads, verdict)));
        let mut values = values.into_iter();
        let mut leaves = Vec::new();
        for ((id, (rule, ties)), recipe) in places.into_iter().zip(recipes) {
            let weights = values.next().expect("one for each parameter").as_leaf(Role::Param);
            let weights = recipe.into_iter().fold(weights, |weights, recipe| recipe.behind(weights));
            ties.into_iter().for_each(|param| param.value = weights.clone());
            self.state.entry(id).or_default().tensors.extend(values.by_ref().take(rule.tensors() - 1));
            leaves.push((id, weights.leaf_handle()));
        }
        (receipt.unwrap_or_else(|panic| resume_unwind(panic)), leaves)
    }

    /// Waits for a step, and counts it if it happened. Returns its verdict, which is empty if it had none.
    pub(super) fn confirm(&mut self, step: &Queued) -> Result<Vec<f32>> {
        let verdict = step.receipt.wait()?;
        if !verdict.first().is_some_and(|&factor| factor < 0.0) {
            step.params.iter().for_each(|&(id, _)| self.state.entry(id).or_default().steps += 1);
            self.updates += 1;
        }
        Ok(verdict)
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

    /// What it has learnt of these parameters, for a checkpoint.
    pub(super) fn export(&self, params: &[(String, &Param)]) -> (Progress, BTreeMap<String, Tensor>) {
        let (mut steps, mut tensors, mut seen) = (BTreeMap::new(), BTreeMap::new(), HashSet::new());
        for (name, param) in params.iter().filter(|(_, param)| seen.insert(param.id())) {
            if let Some(state) = self.state.get(&param.id()).filter(|state| state.steps > 0) {
                steps.insert(name.clone(), state.steps);
                tensors.extend(
                    state.tensors.iter().enumerate().map(|(i, tensor)| (format!("{name}.{i}"), tensor.clone())),
                );
            }
        }
        let rates = [self.first_rate, self.algorithm.rate()].map(|rate| rate.to_string());
        (Progress { algorithm: self.algorithm.name().into(), rates, updates: self.updates, steps }, tensors)
    }

    pub(super) fn has_updated(&self, param: &Param) -> bool {
        self.state.get(&param.id()).is_some_and(|state| state.steps > 0)
    }

    /// These settings with the state that was exported. A learning rate that had been changed stays so, unless this
    /// optimizer was made with a new one.
    pub(super) fn import(
        &self,
        params: &[(String, &Param)],
        saved: Progress,
        tensors: &BTreeMap<String, Tensor>,
    ) -> Result<Self> {
        let (own, theirs) = (self.algorithm.name(), saved.algorithm.escape_debug());
        ensure!(saved.algorithm == own, File, "it is of another optimizer: {theirs}, not {own}");
        let mut imported = Self { updates: saved.updates, state: HashMap::new(), ..self.clone() };
        if let [Ok(first), Ok(last)] = saved.rates.map(|rate| rate.parse::<f64>())
            && first == self.first_rate
        {
            imported.set_learning_rate(last);
        }
        for (name, param) in params {
            let Some(&steps) = saved.steps.get(name) else { continue };
            let moment = |i| {
                let fitting = |moment: &&Tensor| moment.shape() == param.shape() && moment.dtype() == DType::F32;
                let moment = tensors.get(&format!("{name}.{i}")).filter(fitting).cloned();
                moment.ok_or_else(|| error!(File, "it lacks the optimizer's state for {name}"))
            };
            let tensors = (0..self.algorithm.rule(0).tensors() - 1).map(moment).collect::<Result<_>>()?;
            imported.state.insert(param.id(), State { steps, tensors });
        }
        Ok(imported)
    }
}

/// An optimizer's state, apart from its tensors. It is part of the checkpoint format.
#[derive(Serialize, Deserialize)]
pub(super) struct Progress {
    algorithm: String,
    /// The learning rate that it was made with, and the one that it has now. As text, they keep every bit.
    rates: [String; 2],
    updates: u64,
    /// How many updates each parameter has had.
    steps: BTreeMap<String, u64>,
}
