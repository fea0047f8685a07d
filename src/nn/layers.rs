//! Linear maps, convolutions, embeddings and dropout.

use super::{Mode, Param};
use crate::error::error;
use crate::ops::Distribution;
use crate::tensor::operation;
use crate::{ConvOptions, DType, Device, Pair, Tensor, module};

/// A tensor that a layer starts with. If it fails, the error names the `constructor` that the user called.
#[track_caller]
pub(super) fn initial(constructor: &'static str, make: impl FnOnce() -> Tensor) -> Tensor {
    operation(constructor, &[], || Ok(make()))
}

/// A parameter drawn uniformly from `-bound` to `bound`.
#[track_caller]
pub(super) fn uniform(constructor: &'static str, shape: &[usize], bound: f64, device: Device) -> Param {
    let spread = move |unit: Tensor| unit * (2.0 * bound) - bound;
    Param::new(initial(constructor, || Tensor::drawn_lazily(Distribution::Uniform, shape, device, spread)))
}

/// An `f32` vector with one value everywhere.
#[track_caller]
pub(super) fn constant(constructor: &'static str, width: usize, value: i64, device: Device) -> Tensor {
    initial(constructor, || Tensor::full([width], value, DType::F32, device))
}

/// PyTorch's default for a weight and its bias: within one over the root of the fan-in, which it takes to be the product
/// of all the weight's sizes but the first.
#[track_caller]
fn weight_and_bias(
    constructor: &'static str,
    shape: &[usize],
    outputs: usize,
    device: Device,
) -> (Param, Option<Param>) {
    let fan_in: f64 = shape[1..].iter().map(|&size| size as f64).product();
    let bound = if fan_in > 0.0 { fan_in.sqrt().recip() } else { 0.0 };
    (uniform(constructor, shape, bound, device), Some(uniform(constructor, &[outputs], bound, device)))
}

/// The channels in one group. A count that does not divide is reported when the layer is used.
fn per_group(channels: usize, options: ConvOptions) -> usize {
    channels / options.groups.max(1)
}

/// `x * weightᵀ + bias`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Param,
    /// `[outputs]`.
    pub bias: Option<Param>,
}

module!(Linear { weight, bias });

impl Linear {
    /// A layer with random weights and bias.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize, device: Device) -> Self {
        let (weight, bias) = weight_and_bias("Linear::new", &[outputs, inputs], outputs, device);
        Self { weight, bias }
    }

    /// A layer with these parameters; for example, with a weight that is tied to an embedding's.
    pub fn from_weights(weight: Param, bias: Option<Param>) -> Self {
        Self { weight, bias }
    }

    /// The layer without its bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// From `[.., inputs]` to `[.., outputs]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.linear(&self.weight, self.bias.as_deref())
    }
}

macro_rules! convolution {
    ($(#[$doc:meta])* $name:ident, $method:ident, $kernel:ty, $sizes:expr, transposed: $transposed:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name {
            /// `[outputs, inputs / groups, ..kernel]`; or if it is transposed, `[inputs, outputs / groups, ..kernel]`.
            pub weight: Param,
            /// `[outputs]`.
            pub bias: Option<Param>,
            options: ConvOptions,
            outputs: usize,
        }

        module!($name { weight, bias });

        impl $name {
            /// A layer from `inputs` channels to `outputs`, with random weights and bias.
            #[track_caller]
            pub fn new(inputs: usize, outputs: usize, kernel: $kernel, options: ConvOptions, device: Device) -> Self {
                let [whole, grouped] = if $transposed { [inputs, outputs] } else { [outputs, inputs] };
                let shape = [&[whole, per_group(grouped, options)][..], &$sizes(kernel)].concat();
                let (weight, bias) = weight_and_bias(concat!(stringify!($name), "::new"), &shape, outputs, device);
                Self { weight, bias, options, outputs }
            }

            /// The layer without its bias.
            #[must_use]
            pub fn without_bias(self) -> Self {
                Self { bias: None, ..self }
            }

            #[doc = concat!("See [`Tensor::", stringify!($method), "`].")]
            #[track_caller]
            pub fn forward(&self, x: &Tensor) -> Tensor {
                let Self { outputs, options: options @ ConvOptions { groups, .. }, .. } = *self;
                if $transposed && !outputs.is_multiple_of(groups) {
                    let refusal = || Err(error!(Shape, "{outputs} filters cannot form {groups} groups"));
                    return operation(stringify!($method), &[x, &self.weight], refusal);
                }
                x.$method(&self.weight, self.bias.as_deref(), options)
            }
        }
    };
}

convolution! {
    /// A convolution over `[batch, channels, length]`.
    Conv1d, conv1d, usize, |width| [width], transposed: false
}

convolution! {
    /// A convolution over `[batch, channels, height, width]`.
    Conv2d, conv2d, impl Pair, crate::tensor::pair, transposed: false
}

convolution! {
    /// A transposed convolution over `[batch, channels, length]`.
    ConvTranspose1d, conv_transpose1d, usize, |width| [width], transposed: true
}

convolution! {
    /// A transposed convolution over `[batch, channels, height, width]`.
    ConvTranspose2d, conv_transpose2d, impl Pair, crate::tensor::pair, transposed: true
}

/// A table of vectors, looked up by id.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Embedding {
    /// `[count, width]`.
    pub weight: Param,
}

module!(Embedding { weight });

impl Embedding {
    /// A table of your own, `[count, width]`.
    pub fn from_weight(weight: Param) -> Self {
        Self { weight }
    }

    /// A table of standard normal values.
    #[track_caller]
    pub fn new(count: usize, width: usize, device: Device) -> Self {
        let table = || Tensor::drawn_lazily(Distribution::Normal, &[count, width], device, |table| table);
        Self { weight: Param::new(initial("Embedding::new", table)) }
    }

    /// From integer ids `[..]` to `[.., width]`.
    #[track_caller]
    pub fn forward(&self, ids: &Tensor) -> Tensor {
        self.weight.embedding(ids)
    }
}

/// [`Tensor::dropout`] in training, and nothing in evaluation.
#[derive(Clone, Debug)]
pub struct Dropout {
    p: f64,
    mode: Mode,
}

module!(Dropout { mode });

impl Dropout {
    /// A layer that drops elements with probability `p`.
    pub fn new(p: f64) -> Self {
        Self { p, mode: Mode::default() }
    }

    /// The probability in the current mode.
    pub(super) fn p(&self) -> f64 {
        if self.mode.is_training() { self.p } else { 0.0 }
    }

    /// Keeps the shape.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.dropout(self.p())
    }
}
