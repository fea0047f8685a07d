//! Batch normalization: in training by the batch's statistics, and in evaluation by running ones.

use super::layers::{constant, initial};
use super::{Buffer, Mode, Param};
use crate::error::ensure;
use crate::tensor::layer_operation;
use crate::{DType, Device, Tensor, module};

macro_rules! batch_norm {
    ($(#[$doc:meta])* $name:ident, $ranks:pat, $shapes:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name {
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

        module!($name { weight, bias, running_mean, running_var, num_batches_tracked, mode });

        impl $name {
            /// A layer for this many channels.
            #[track_caller]
            pub fn new(channels: usize, device: Device) -> Self {
                const NAME: &str = concat!(stringify!($name), "::new");
                Self {
                    weight: Param::new(constant(NAME, channels, 1, device)),
                    bias: Param::new(constant(NAME, channels, 0, device)),
                    running_mean: Buffer::new(constant(NAME, channels, 0, device)),
                    running_var: Buffer::new(constant(NAME, channels, 1, device)),
                    num_batches_tracked: Buffer::new(initial(NAME, || Tensor::zeros([], DType::I64, device))),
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

            #[doc = concat!("Keeps the shape, which is ", $shapes, ".")]
            /// A batch that is empty, or fails, leaves the running statistics as they were.
            #[track_caller]
            pub fn forward(&self, x: &Tensor) -> Tensor {
                layer_operation("batch_norm", &self.weight, &[x], || {
                    ensure!(matches!(x.rank(), $ranks), Shape, "the input must be {}", $shapes);
                    let [mean, variance] = [&self.running_mean, &self.running_var].map(Buffer::get);
                    let channels = self.weight.sizes::<1>()?;
                    for statistic in [&mean, &variance] {
                        ensure!(statistic.sizes()? == channels, Shape, "the running statistics must be {channels:?}");
                    }
                    let (weight, bias) = (Some(&*self.weight), Some(&*self.bias));
                    if !self.mode.is_training() {
                        return Ok(x.batch_norm_with(&mean, &variance, weight, bias, self.eps));
                    }
                    let (y, mean, variance) = x.batch_norm(weight, bias, self.eps);
                    if x.numel() > 0 {
                        let running = [&self.running_mean, &self.running_var, &self.num_batches_tracked];
                        track(running, [mean, variance], x.numel() / x.shape()[1], self.momentum);
                    }
                    Ok(y)
                })
            }
        }
    };
}

batch_norm! {
    /// Normalizes each feature of vectors, or each channel of sequences: in training by the batch's statistics, and in
    /// evaluation by running ones.
    BatchNorm1d, 2 | 3, "`[batch, channels]` or `[batch, channels, length]`"
}

batch_norm! {
    /// Normalizes each channel of images: in training by the batch's statistics, and in evaluation by running ones.
    BatchNorm2d, 4, "`[batch, channels, height, width]`"
}

/// Moves the running statistics toward a batch's, which are of `count` values each, and counts the batch.
fn track(
    [running_mean, running_var, batches]: [&Buffer; 3],
    [mean, variance]: [Tensor; 2],
    count: usize,
    momentum: f64,
) {
    let unbiased = variance * (count as f64 / (count as f64 - 1.0));
    for (buffer, batch) in [(running_mean, mean.clone()), (running_var, unbiased)] {
        let old = buffer.get();
        buffer.set(&old.replaced_by(&(old.cast(DType::F32) * (1.0 - momentum) + batch * momentum)));
    }
    let old = batches.get();
    batches.set(&old.replaced_by(&(&old + mean.slice(0).ones_like().cast(DType::I64))));
}
