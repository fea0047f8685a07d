//! Layers that normalize each sample by itself.

use super::Param;
use super::layers::constant;
use crate::{Device, Tensor, module};

/// [`Tensor::layer_norm`] with a learned scale and shift.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    /// `[width]`, ones at first.
    pub weight: Param,
    /// `[width]`, zeros at first.
    pub bias: Option<Param>,
    eps: f64,
}

module!(LayerNorm { weight, bias });

impl LayerNorm {
    /// A layer for a last dimension of this width.
    #[track_caller]
    pub fn new(width: usize, device: Device) -> Self {
        Self {
            weight: Param::new(constant("LayerNorm::new", width, 1, device)),
            bias: Some(Param::new(constant("LayerNorm::new", width, 0, device))),
            eps: 1e-5,
        }
    }

    /// What is added to the variance; 1e-5, unless set.
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// The layer without its bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Keeps the shape.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.layer_norm(Some(&self.weight), self.bias.as_deref(), self.eps)
    }
}

/// [`Tensor::rms_norm`] with a learned scale.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    /// `[width]`, ones at first.
    pub weight: Param,
    eps: f64,
}

module!(RmsNorm { weight });

impl RmsNorm {
    /// A layer for a last dimension of this width.
    #[track_caller]
    pub fn new(width: usize, device: Device) -> Self {
        Self { weight: Param::new(constant("RmsNorm::new", width, 1, device)), eps: f32::EPSILON.into() }
    }

    /// What is added to the mean square; `f32::EPSILON`, unless set.
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Keeps the shape.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.rms_norm(Some(&self.weight), self.eps)
    }
}

/// [`Tensor::group_norm`] with a learned scale and shift for each channel.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    /// `[channels]`, ones at first.
    pub weight: Param,
    /// `[channels]`, zeros at first.
    pub bias: Param,
    groups: usize,
    eps: f64,
}

module!(GroupNorm { weight, bias });

impl GroupNorm {
    /// A layer for this many channels, which `groups` must divide.
    #[track_caller]
    pub fn new(groups: usize, channels: usize, device: Device) -> Self {
        Self {
            weight: Param::new(constant("GroupNorm::new", channels, 1, device)),
            bias: Param::new(constant("GroupNorm::new", channels, 0, device)),
            groups,
            eps: 1e-5,
        }
    }

    /// What is added to the variance; 1e-5, unless set.
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Keeps the shape `[batch, channels, ..]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.group_norm(self.groups, Some(&self.weight), Some(&self.bias), self.eps)
    }
}
