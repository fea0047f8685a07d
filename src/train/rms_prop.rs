//! RMSprop, written in tensor operations as a user's algorithm is.

use super::algorithms::require_setting;
use super::{Algorithm, Update};
use crate::error::ensure;
use crate::{Result, Tensor};

/// RMSprop, for an [`Optimizer`](super::Optimizer). The defaults are PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct RmsProp {
    rate: f64,
    alpha: f64,
    eps: f64,
    weight_decay: f64,
    momentum: f64,
    centered: bool,
}

impl RmsProp {
    /// With this learning rate, no momentum and no decay.
    pub fn new(learning_rate: f64) -> Self {
        Self { rate: learning_rate, alpha: 0.99, eps: 1e-8, weight_decay: 0.0, momentum: 0.0, centered: false }
    }

    /// How much of the mean square is kept at a step; 0.99, unless set.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// What is added to the root of the mean square; 1e-8, unless set.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// How much of each weight is added to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// How much of the last step's velocity is kept.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Whether it divides by the gradient's deviation from its mean, and not by its root mean square.
    pub fn centered(self, centered: bool) -> Self {
        Self { centered, ..self }
    }
}

/// The state is the mean square, then the mean if it is centered, and then the velocity if it has momentum.
impl Algorithm for RmsProp {
    fn name(&self) -> &str {
        match (self.centered, self.momentum != 0.0) {
            (false, false) => "RMSprop",
            (false, true) => "RMSprop with momentum",
            (true, false) => "centered RMSprop",
            (true, true) => "centered RMSprop with momentum",
        }
    }

    fn learning_rate(&self) -> f64 {
        self.rate
    }

    fn weight_decay(&self) -> f64 {
        self.weight_decay
    }

    fn check(&self) -> Result<()> {
        ensure!((0.0..=1.0).contains(&self.alpha), Invalid, "alpha must be from 0 to 1, not {}", self.alpha);
        require_setting("eps", self.eps).and_then(|()| require_setting("momentum", self.momentum))
    }

    fn is_elementwise(&self) -> bool {
        true
    }

    fn initial_state(&self, weights: &Tensor) -> Vec<Tensor> {
        vec![weights.zeros_like(); 1 + usize::from(self.centered) + usize::from(self.momentum != 0.0)]
    }

    fn update(&self, update: &Update, state: &mut [Tensor]) -> Result<Tensor> {
        let Update { weights, grad, weight_decay, .. } = update;
        let grad = if *weight_decay == 0.0 { grad.clone() } else { weights * *weight_decay + grad };
        state[0] = grad.pow(2) * (1.0 - self.alpha) + &state[0] * self.alpha;
        let mut variance = state[0].clone();
        if self.centered {
            state[1] = (&grad - &state[1]) * (1.0 - self.alpha) + &state[1];
            variance -= state[1].pow(2);
        }
        let mut direction = grad / (variance.sqrt() + self.eps);
        if let Some(velocity) = state.last_mut().filter(|_| self.momentum != 0.0) {
            direction += &*velocity * self.momentum;
            *velocity = direction.clone();
        }
        Ok(weights - direction * update.learning_rate)
    }
}
