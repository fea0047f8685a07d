//! The settings of the optimizers that have kernels, and the constants that they give a step. Defaults are PyTorch's.

use std::sync::Arc;

use super::Algorithm;
use crate::Result;
use crate::error::ensure;
use crate::ops::{AdamWStep, SgdStep, UpdateRule};

/// Stochastic gradient descent, for an [`Optimizer`](super::Optimizer).
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Sgd {
    rate: f64,
    momentum: f64,
    weight_decay: f64,
    nesterov: bool,
}

impl Sgd {
    /// With this learning rate, no momentum and no decay.
    pub fn new(learning_rate: f64) -> Self {
        Self { rate: learning_rate, momentum: 0.0, weight_decay: 0.0, nesterov: false }
    }

    /// How much of the last step's velocity is kept.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// How much of each weight is added to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// Whether the momentum is Nesterov's.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }
}

/// Adam with decoupled weight decay, for an [`Optimizer`](super::Optimizer).
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct AdamW {
    rate: f64,
    betas: [f64; 2],
    eps: f64,
    weight_decay: f64,
}

impl AdamW {
    /// With this learning rate.
    pub fn new(learning_rate: f64) -> Self {
        Self { rate: learning_rate, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.01 }
    }

    /// How much of each moment is kept at a step; 0.9 and 0.999, unless set.
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: [first, second], ..self }
    }

    /// What is added to the root of the second moment; 1e-8, unless set.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// The share of each weight that is taken off at a step, times the learning rate; 0.01, unless set.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }
}

/// An [`Sgd`], an [`AdamW`], or any [`Algorithm`].
pub trait IntoAlgorithm: sealed::IntoMethod {}

impl<A: sealed::IntoMethod> IntoAlgorithm for A {}

mod sealed {
    use super::{AdamW, Algorithm, Arc, Sgd};

    pub trait IntoMethod {
        fn into_method(self) -> Method;
    }

    /// An algorithm, with the learning rate and the weight decay that it is to use.
    #[derive(Clone, Debug)]
    pub enum Method {
        Sgd(Sgd),
        AdamW(AdamW),
        Composed { algorithm: Arc<dyn Algorithm>, rate: f64, weight_decay: f64 },
    }
}

pub(super) use sealed::Method;

impl sealed::IntoMethod for Sgd {
    fn into_method(self) -> Method {
        Method::Sgd(self)
    }
}

impl sealed::IntoMethod for AdamW {
    fn into_method(self) -> Method {
        Method::AdamW(self)
    }
}

impl<A: Algorithm> sealed::IntoMethod for A {
    fn into_method(self) -> Method {
        Method::Composed { rate: self.learning_rate(), weight_decay: self.weight_decay(), algorithm: Arc::new(self) }
    }
}

/// How a step updates one parameter.
pub(super) enum Plan<'a> {
    Kernel(UpdateRule),
    Composed { algorithm: &'a dyn Algorithm, rate: f64, weight_decay: f64 },
}

impl Method {
    /// It decides the form of the state, and is part of the checkpoint format.
    pub(super) fn name(&self) -> &str {
        match self {
            Self::Sgd(Sgd { momentum: 0.0, .. }) => "SGD",
            Self::Sgd(_) => "SGD with momentum",
            Self::AdamW(_) => "AdamW",
            Self::Composed { algorithm, .. } => algorithm.name(),
        }
    }

    pub(super) fn rate(&self) -> f64 {
        let (Self::Sgd(Sgd { rate, .. }) | Self::AdamW(AdamW { rate, .. }) | Self::Composed { rate, .. }) = *self;
        rate
    }

    /// With another learning rate, and perhaps another weight decay.
    pub(super) fn with(&self, new_rate: f64, new_decay: Option<f64>) -> Self {
        let mut method = self.clone();
        let (Self::Sgd(Sgd { rate, weight_decay, .. })
        | Self::AdamW(AdamW { rate, weight_decay, .. })
        | Self::Composed { rate, weight_decay, .. }) = &mut method;
        (*rate, *weight_decay) = (new_rate, new_decay.unwrap_or(*weight_decay));
        method
    }

    pub(super) fn check(&self) -> Result<()> {
        let weight_decay = match self {
            Self::Sgd(sgd) => require_setting("momentum", sgd.momentum).map(|()| sgd.weight_decay)?,
            Self::AdamW(adam) => {
                let valid = adam.betas.iter().all(|beta| (0.0..1.0).contains(beta));
                ensure!(valid, Invalid, "the betas must be at least 0 and below 1, not {:?}", adam.betas);
                require_setting("eps", adam.eps).map(|()| adam.weight_decay)?
            }
            Self::Composed { algorithm, weight_decay, .. } => algorithm.check().map(|()| *weight_decay)?,
        };
        require_setting("learning rate", self.rate())?;
        require_setting("weight decay", weight_decay)
    }

    /// The plan for a parameter that has had this many steps before.
    pub(super) fn plan(&self, steps: u64) -> Plan<'_> {
        match *self {
            Self::Sgd(Sgd { rate, momentum, weight_decay, nesterov }) => Plan::Kernel(UpdateRule::Sgd(SgdStep {
                rate: rate as f32,
                momentum: momentum as f32,
                weight_decay: weight_decay as f32,
                nesterov,
            })),
            Self::AdamW(AdamW { rate, betas, eps, weight_decay }) => {
                let [first, second] = betas.map(|beta| 1.0 - beta.powf(steps as f64 + 1.0));
                Plan::Kernel(UpdateRule::AdamW(AdamWStep {
                    shrink: (1.0 - rate * weight_decay) as f32,
                    blend: betas.map(|beta| (1.0 - beta) as f32),
                    step_size: (rate / first) as f32,
                    correction: second.sqrt().recip() as f32,
                    eps: eps as f32,
                }))
            }
            Self::Composed { ref algorithm, rate, weight_decay } => {
                Plan::Composed { algorithm: &**algorithm, rate, weight_decay }
            }
        }
    }
}

pub(super) fn require_setting(name: &str, value: f64) -> Result<()> {
    let is_valid = (value as f32).is_finite() && value >= 0.0;
    ensure!(is_valid, Invalid, "the {name} must be finite and not negative, not {value}");
    Ok(())
}
