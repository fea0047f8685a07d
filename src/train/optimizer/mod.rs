//! An optimizer's settings and state, and the forms of step that a user calls.

mod saved;
mod update;

use std::collections::{BTreeMap, HashMap, HashSet};

pub(super) use self::saved::Progress;
use super::algorithms::Algorithm;
use super::params::Trainable;
use super::receipt::Receipt;
use super::verdict::{self, ADVICE};
use super::{AdamW, ParamGroup, Schedule, Sgd};
use crate::error::{Site, ensure, error};
use crate::nn::{Module, Param, ParamId};
use crate::tensor::{LeafHandle, LeafIds, on_behalf_of};
use crate::{Device, Gradients, Result, Tensor};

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

pub(super) const NO_GRADIENTS: &str = "no parameter has a gradient: all are frozen, unused or left out of `module!`, \
                                       or the gradients are of another model or an earlier step";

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
