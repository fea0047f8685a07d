//! Normalization layers.

use super::layers::{constant, initial};
use super::{Buffer, Mode, Param};
use crate::error::ensure;
use crate::tensor::operation;
use crate::{DType, Device, Tensor, module};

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

/// Normalizes each channel of images: in training by the batch's statistics, and in evaluation by running ones.
#[derive(Clone, Debug)]
pub struct BatchNorm2d {
    /// `[channels]`, ones at first.
    pub weight: Param,
    /// `[channels]`, zeros at first.
    pub bias: Param,
    /// `[channels]`.
    pub running_mean: Buffer,
    /// `[channels]`, of the unbiased variance.
    pub running_var: Buffer,
    /// One `i64`.
    pub num_batches_tracked: Buffer,
    eps: f64,
    momentum: f64,
    mode: Mode,
}

module!(BatchNorm2d { weight, bias, running_mean, running_var, num_batches_tracked, mode });

impl BatchNorm2d {
    /// A layer for this many channels.
    #[track_caller]
    pub fn new(channels: usize, device: Device) -> Self {
        Self {
            weight: Param::new(constant("BatchNorm2d::new", channels, 1, device)),
            bias: Param::new(constant("BatchNorm2d::new", channels, 0, device)),
            running_mean: Buffer::new(constant("BatchNorm2d::new", channels, 0, device)),
            running_var: Buffer::new(constant("BatchNorm2d::new", channels, 1, device)),
            num_batches_tracked: Buffer::new(initial("BatchNorm2d::new", || Tensor::zeros([], DType::I64, device))),
            eps: 1e-5,
            momentum: 0.1,
            mode: Mode::default(),
        }
    }

    /// What is added to the variance; 1e-5, unless set.
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// How far the running statistics move toward each batch's; 0.1, unless set.
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Keeps the shape `[batch, channels, height, width]`. A batch that is empty, or fails, leaves the running
    /// statistics as they were.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        operation("batch_norm", &[x], || {
            let ([samples, _, height, width], channels) = (x.sizes()?, self.weight.sizes::<1>()?);
            for statistic in [&self.running_mean, &self.running_var].map(Buffer::get) {
                ensure!(statistic.sizes()? == channels, Shape, "the running statistics must be {channels:?}");
            }
            let (weight, bias) = (Some(&*self.weight), Some(&*self.bias));
            if !self.mode.is_training() {
                return Ok(x.batch_norm_with(
                    &self.running_mean.get(),
                    &self.running_var.get(),
                    weight,
                    bias,
                    self.eps,
                ));
            }
            let ((y, mean, variance), count) =
                (x.batch_norm(weight, bias, self.eps), (samples * height * width) as f64);
            if x.numel() > 0 {
                for (buffer, batch) in
                    [(&self.running_mean, mean.clone()), (&self.running_var, variance * (count / (count - 1.0)))]
                {
                    let old = buffer.get();
                    buffer
                        .set(&old.replaced_by(&(old.cast(DType::F32) * (1.0 - self.momentum) + batch * self.momentum)));
                }
                let old = self.num_batches_tracked.get();
                self.num_batches_tracked.set(&old.replaced_by(&(&old + mean.slice(0).ones_like().cast(DType::I64))));
            }
            Ok(y)
        })
    }
}
