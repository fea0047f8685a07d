//! Algorithms that are written in tensor operations.
//!
//! They only compute new values. The step's one instruction then assigns all of them, or none.

use std::fmt;

use crate::error::{catch_panic, ensure};
use crate::tensor::users_code;
use crate::{DType, Result, Tensor};

/// An optimizer of your own, for an [`Optimizer`](super::Optimizer) or a [`ParamGroup`](crate::train::ParamGroup).
///
/// It gets schedules, groups, clipping, checkpoints and data parallelism as ours do. A step is all or nothing: if any
/// parameter's update fails or panics, none is changed. For that, the old and the new values are held side by side until
/// the step ends. `examples/optimizers.rs` has Lion and Muon.
///
/// Ranks compare their settings by its `Debug` text, which must therefore be the same in every process.
///
/// ```
/// use consort::train::{Algorithm, Optimizer, Update};
/// use consort::{Result, Tensor};
///
/// #[derive(Debug)]
/// struct Adagrad(f64);
///
/// impl Algorithm for Adagrad {
///     fn name(&self) -> &str {
///         "Adagrad"
///     }
///
///     fn learning_rate(&self) -> f64 {
///         self.0
///     }
///
///     fn initial_state(&self, weights: &Tensor) -> Vec<Tensor> {
///         vec![weights.zeros_like()]
///     }
///
///     fn update(&self, update: &Update, state: &mut [Tensor]) -> Result<Tensor> {
///         let grad = &update.grad + &update.weights * update.weight_decay;
///         state[0] += grad.pow(2);
///         Ok(&update.weights - grad / (state[0].sqrt() + 1e-10) * update.learning_rate)
///     }
/// }
///
/// let optimizer = Optimizer::new(Adagrad(0.01)).clip_norm(1.0);
/// ```
pub trait Algorithm: fmt::Debug + Send + Sync + 'static {
    /// A checkpoint's state goes only to an algorithm of the same name. So settings that change the form of the state
    /// must change the name.
    fn name(&self) -> &str;

    /// The rate before any schedule or group. It is asked for once.
    fn learning_rate(&self) -> f64;

    /// The weight decay of parameters whose group sets none. It is asked for once.
    fn weight_decay(&self) -> f64 {
        0.0
    }

    /// Refuses settings that are invalid, before any step.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Whether each element's update depends on that element alone, as in Adam or Lion and not in Muon. A
    /// [partitioned](crate::train::DataParallel::partitioned) trainer then gives each device an equal range of a parameter's
    /// elements, as a vector. Otherwise one device updates the whole parameter, which is right for any algorithm.
    fn is_elementwise(&self) -> bool {
        false
    }

    /// A parameter's state before its first update: any number of tensors on its device, of any shapes. They are kept as
    /// `f32`.
    fn initial_state(&self, weights: &Tensor) -> Vec<Tensor>;

    /// Returns a parameter's new values, and replaces its `state` by tensors of the same shapes.
    ///
    /// It is called on every replica, and may be called for a step that is then not taken. So keep all that changes in
    /// `state`. In a trainer, draws from a default generator are the same on every replica. Each piece of a
    /// partitioned parameter gets draws of its own.
    fn update(&self, update: &Update, state: &mut [Tensor]) -> Result<Tensor>;
}

/// What an [`Algorithm`] is given for one parameter. The tensors are `f32`, and are not tracked.
#[derive(Debug)]
#[non_exhaustive]
pub struct Update {
    /// The parameter's name; the first, if it is tied.
    pub name: String,
    /// Its values.
    pub weights: Tensor,
    /// Its gradient, summed over the replicas and clipped.
    pub grad: Tensor,
    /// Which of its updates this is, from 1.
    pub step: u64,
    /// With the factors of the schedule and of its group.
    pub learning_rate: f64,
    /// Its group's, or else the algorithm's own. The algorithm applies it.
    pub weight_decay: f64,
}

/// A parameter's first state.
pub(super) fn initial_state(algorithm: &dyn Algorithm, weights: &Tensor) -> Result<Vec<Tensor>> {
    let wide = weights.detach().cast(DType::F32);
    let state = catch_panic(algorithm.name(), || Ok(users_code(|| algorithm.initial_state(&wide))))?;
    Ok(state.iter().map(|tensor| tensor.detach().to(weights.device()).cast(DType::F32).contiguous()).collect())
}

/// The new values of a parameter, and then of its state.
pub(super) fn new_values(algorithm: &dyn Algorithm, update: &Update, state: &[Tensor]) -> Result<Vec<Tensor>> {
    let mut new_state = state.to_vec();
    let weights = catch_panic(algorithm.name(), || users_code(|| algorithm.update(update, &mut new_state)))?;
    let values: Vec<Tensor> = [weights].into_iter().chain(new_state).collect();
    for (number, (new, old)) in values.iter().zip([&update.weights].into_iter().chain(state)).enumerate() {
        new.queued()?;
        ensure!(
            new.shape() == old.shape() && new.device() == old.device(),
            Shape,
            "{} gives {:?} on {} for {}{}, which is {:?} on {}",
            algorithm.name(),
            new.shape(),
            new.device(),
            number.checked_sub(1).map_or(String::new(), |place| format!("state {place} of ")),
            update.name,
            old.shape(),
            old.device()
        );
    }
    Ok(values.into_iter().map(|new| new.detach().cast(DType::F32)).collect())
}
