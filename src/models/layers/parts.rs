//! The small parts of a block that come in several kinds: activations, norms and projections.

use super::flat_module;
use crate::models::Config;
use crate::models::errors::invalid;
use crate::nn::{LayerNorm, Linear, Lora, Module, Param, RmsNorm};
use crate::{Device, Result, Tensor};

#[derive(Clone, Copy, Debug)]
pub(in crate::models) struct Activation(pub fn(&Tensor) -> Tensor);

impl Activation {
    /// The function that a setting names.
    pub(in crate::models) fn read(config: &Config, key: &str) -> Result<Self> {
        Ok(Self(match config.get::<String>(key)?.as_str() {
            "gelu" | "gelu_python" => Tensor::gelu,
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" | "gelu_accurate" => Tensor::gelu_tanh,
            "quick_gelu" => |x| x * (x * 1.702).sigmoid(),
            "relu" => Tensor::relu,
            "relu2" => |x| x.relu().pow(2),
            "silu" | "swish" => Tensor::silu,
            "mish" => Tensor::mish,
            "tanh" => Tensor::tanh,
            other => return Err(invalid(format!("{key} = {other:?} is not supported"))),
        }))
    }

    pub(in crate::models) fn apply(self, x: &Tensor) -> Tensor {
        self.0(x)
    }
}

/// A kind of norm, with its epsilon.
#[derive(Clone, Copy, Debug)]
pub(in crate::models) enum NormKind {
    Layer(f64),
    Rms(f64),
}

#[derive(Clone, Debug)]
pub(in crate::models) enum Norm {
    Layer(LayerNorm),
    Rms(RmsNorm),
}

flat_module!(Norm: Layer | Rms);

impl Norm {
    pub(in crate::models) fn new(kind: NormKind, width: usize, device: Device) -> Self {
        match kind {
            NormKind::Layer(eps) => Self::Layer(LayerNorm::new(width, device).eps(eps)),
            NormKind::Rms(eps) => Self::Rms(RmsNorm::new(width, device).eps(eps)),
        }
    }

    pub(in crate::models) fn forward(&self, x: &Tensor) -> Tensor {
        match self {
            Self::Layer(norm) => norm.forward(x),
            Self::Rms(norm) => norm.forward(x),
        }
    }

    /// It is never quantized, so it has the dtype that the model computes in.
    pub(in crate::models) fn weight(&self) -> &Tensor {
        match self {
            Self::Layer(norm) => &norm.weight,
            Self::Rms(norm) => &norm.weight,
        }
    }
}

/// A linear layer that can take an adapter.
#[derive(Clone, Debug)]
pub(in crate::models) enum Projection {
    Plain(Linear),
    Adapted(Box<Lora>),
}

flat_module!(Projection: Plain | Adapted);

impl Projection {
    pub(super) fn new([inputs, outputs]: [usize; 2], has_bias: bool, device: Device) -> Self {
        let layer = Linear::new(inputs, outputs, device);
        Self::Plain(if has_bias { layer } else { layer.without_bias() })
    }

    pub(super) fn forward(&self, x: &Tensor) -> Tensor {
        match self {
            Self::Plain(layer) => layer.forward(x),
            Self::Adapted(layer) => layer.forward(x),
        }
    }

    pub(in crate::models) fn adapt(&mut self, rank: usize, alpha: f64) {
        if let Self::Plain(layer) = self {
            *self = Self::Adapted(Box::new(Lora::new(layer.clone(), rank, alpha)));
        }
    }

    /// With `is_lazy`, the weight is computed only when it is used, and the adapter is kept for that.
    pub(in crate::models) fn merge(&mut self, is_lazy: bool) {
        let Self::Adapted(layer) = self else { return };
        if !is_lazy {
            *self = Self::Plain(layer.merged());
            return;
        }
        let adapted = layer.clone();
        let merged = move || Ok(adapted.merged().weight.detach());
        let params = layer.parameters();
        let find = |wanted: &str| params.iter().find(|(name, _)| name == wanted).map(|&(_, param)| param);
        let base = find("weight").expect("a linear layer has a weight");
        let weight = Param::new(Tensor::lazy(base.shape(), base.dtype(), base.device(), merged));
        *self = Self::Plain(Linear::from_weights(weight, find("bias").cloned()));
    }
}
