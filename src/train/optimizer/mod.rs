//! An optimizer's settings and state, and the forms of step that a user calls.

mod composed;
mod partitioned;
mod saved;
mod update;

use std::collections::{BTreeMap, HashMap, HashSet};

pub use self::composed::{Algorithm, Update};
pub(super) use self::saved::Progress;
use super::algorithms::Method;
use super::receipt::Receipt;
use super::schedule::OwnSchedule;
use super::verdict::{self, ADVICE};
use super::{AdamW, IntoAlgorithm, ParamGroup, Schedule, Sgd};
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
    method: Method,
    /// The learning rate that it was made with.
    first_rate: f64,
    schedule: Schedule,
    own_schedule: Option<OwnSchedule>,
    groups: Vec<ParamGroup>,
    pub(super) clip_norm: Option<f64>,
    updates: u64,
    state: HashMap<ParamId, State>,
    unfinished: Option<Unfinished>,
    /// The leaves in the last step's gradients that were parameters of no optimizer's.
    strays: HashSet<u64>,
    /// The parameters that had gradients in the last step.
    latest: Vec<ParamId>,
    /// The parameters of which its device has only a piece, and the seed of an algorithm's draws for those.
    pub(super) pieces: HashSet<ParamId>,
    pub(super) seed_of_pieces: u64,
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
    /// The name of the method that made it.
    method: String,
    /// `f32`, whatever the parameter is. They mean nothing until a step has been confirmed.
    tensors: Vec<Tensor>,
}

impl From<Sgd> for Optimizer {
    fn from(settings: Sgd) -> Self {
        Self::of(settings)
    }
}

impl From<AdamW> for Optimizer {
    fn from(settings: AdamW) -> Self {
        Self::of(settings)
    }
}

impl<A: Algorithm> From<A> for Optimizer {
    fn from(algorithm: A) -> Self {
        Self::of(algorithm)
    }
}

pub(super) const NO_GRADIENTS: &str = "no parameter has a gradient: all are frozen, unused or left out of `module!`, \
                                       or the gradients are of another model or an earlier step";

/// A gradient for each parameter that has one.
pub(super) type ByParam = BTreeMap<ParamId, Tensor>;

/// Each parameter that an update was given, with its new leaf.
pub(super) type Leaves = Vec<(ParamId, Option<LeafHandle>)>;

/// A step that has been queued on one device.
#[derive(Clone, Debug)]
pub(super) struct Queued {
    params: Leaves,
    pub receipt: Receipt,
}

impl Queued {
    pub(super) fn new(params: Leaves, receipt: &Tensor, site: Site) -> Self {
        Self { params, receipt: Receipt::of(receipt, site) }
    }
}

impl Optimizer {
    /// An optimizer with the settings of an [`Sgd`], an [`AdamW`], an [`RmsProp`](super::RmsProp) or an [`Algorithm`].
    pub fn new(settings: impl Into<Self>) -> Self {
        settings.into()
    }

    fn of(algorithm: impl IntoAlgorithm) -> Self {
        let method = algorithm.into_method();
        Self {
            first_rate: method.rate(),
            method,
            schedule: Schedule::default(),
            own_schedule: None,
            groups: Vec::new(),
            clip_norm: None,
            updates: 0,
            state: HashMap::new(),
            unfinished: None,
            strays: HashSet::new(),
            latest: Vec::new(),
            pieces: HashSet::new(),
            seed_of_pieces: 0,
        }
    }

    /// Multiplies the learning rate by the schedule's factor, at each update.
    #[must_use]
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Multiplies the learning rate by what `factor` gives for the number of updates that have been made, as PyTorch's
    /// `LambdaLR` does. Any [`schedule`](Self::schedule) multiplies it too.
    #[must_use]
    pub fn schedule_with(self, factor: impl Fn(u64) -> f64 + Send + Sync + 'static) -> Self {
        Self { own_schedule: Some(OwnSchedule(std::sync::Arc::new(factor))), ..self }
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
        self.method.rate() * self.scheduled_factor()
    }

    fn scheduled_factor(&self) -> f64 {
        let updates = self.updates + u64::from(self.unfinished.is_some());
        self.schedule.factor(updates) * self.own_schedule.as_ref().map_or(1.0, |own| (own.0)(updates))
    }

    /// Sets the learning rate of the steps to come, which any schedule then multiplies. The rate of a group's own
    /// algorithm changes in proportion.
    pub fn set_learning_rate(&mut self, learning_rate: f64) {
        self.method = self.method.with(learning_rate, None);
    }

    /// How many steps it has taken, those before a checkpoint included. A deferred step counts once it has finished.
    pub fn steps(&self) -> u64 {
        self.updates
    }

    /// The next step's settings for a parameter.
    fn settings(&self, name: &str) -> Method {
        let groups = || self.groups.iter().rev().filter(|group| (group.members)(name));
        let factor = groups().find_map(|group| group.learning_rate_factor).unwrap_or(1.0);
        let weight_decay = groups().find_map(|group| group.weight_decay);
        let Some(own) = groups().find_map(|group| group.method.as_ref()) else {
            return self.method.with(self.learning_rate() * factor, weight_decay);
        };
        let change = if self.first_rate > 0.0 { self.method.rate() / self.first_rate } else { 1.0 };
        own.with(own.rate() * change * self.scheduled_factor() * factor, weight_decay)
    }

    /// Its own, and those of its groups.
    fn methods(&self) -> impl Iterator<Item = &Method> {
        [&self.method].into_iter().chain(self.groups.iter().filter_map(|group| group.method.as_ref()))
    }

    pub(super) fn check_settings(&self) -> Result<()> {
        self.methods().try_for_each(Method::check)?;
        self.schedule.check()?;
        super::algorithms::require_setting("schedule's factor", self.scheduled_factor())?;
        let limit = self.clip_norm.unwrap_or(1.0);
        ensure!(limit > 0.0, Invalid, "the norm to clip to must be above 0, not {limit}");
        let adjusted =
            |group: &ParamGroup| self.method.with(group.learning_rate_factor.unwrap_or(1.0), group.weight_decay);
        self.groups.iter().try_for_each(|group| adjusted(group).check())
    }

    /// A group whose members are all frozen is no mistake, since they may be unfrozen later.
    pub(super) fn check(&self, model: &impl Module) -> Result<()> {
        let params = if self.groups.is_empty() { Vec::new() } else { model.parameters() };
        for (number, group) in (1..).zip(&self.groups) {
            let used = params.iter().any(|(name, _)| (group.members)(name));
            ensure!(used || params.is_empty(), Invalid, "parameter group {number} has none of the model's parameters");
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
            "{:?}\n{:?}, now at {}\nclipping to {:?}{}",
            self.method,
            self.schedule,
            self.scheduled_factor(),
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

    /// Drops the state of parameters that are not among these.
    pub(super) fn keep_only(&mut self, params: &HashSet<ParamId>) {
        self.state.retain(|id, _| params.contains(id));
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.state.values().flat_map(|state| &state.tensors)
    }
}
