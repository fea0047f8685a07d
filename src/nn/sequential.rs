//! Layers that are applied one after another.

use std::fmt;
use std::sync::Arc;

use super::{
    BatchNorm1d, BatchNorm2d, Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, Dropout, Embedding, GroupNorm,
    LayerNorm, Linear, Lora, Module, Parts, PartsMut, RmsNorm,
};
use crate::Tensor;

/// A module from one tensor to another, which a [`Sequential`] can hold.
pub trait Forward: Module {
    /// Applies the module.
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor;
}

macro_rules! forwards {
    ($($layer:ty),*) => {$(
        impl Forward for $layer {
            fn forward(&self, x: &Tensor) -> Tensor {
                <$layer>::forward(self, x)
            }
        }
    )*};
}

forwards!(BatchNorm1d, BatchNorm2d, Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, Dropout, Embedding);
forwards!(GroupNorm, LayerNorm, Linear, Lora, RmsNorm, Sequential);

/// Layers and functions, each of which is given the result of the one before.
///
/// Functions are numbered along with the layers, so the parameters have the names that they have in PyTorch.
///
/// ```
/// use consort::nn::{Linear, Module, Sequential};
/// use consort::{Device, Tensor};
///
/// let device = Device::default();
/// let model = Sequential::new().layer(Linear::new(4, 8, device)).function(Tensor::relu).layer(Linear::new(8, 2, device));
/// assert!(model.state_dict().keys().eq(["0.bias", "0.weight", "2.bias", "2.weight"]));
/// assert_eq!(model.forward(&Tensor::randn([3, 4], device)).shape(), [3, 2]);
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Sequential(Vec<Stage>);

enum Stage {
    Layer(Box<dyn Layer>),
    Function(Arc<dyn Fn(&Tensor) -> Tensor + Send + Sync>),
}

/// What a box needs of the layer in it.
trait Layer: Forward + std::any::Any + Send + Sync {
    fn cloned(&self) -> Box<dyn Layer>;
}

impl<L: Forward + Clone + Send + Sync + 'static> Layer for L {
    fn cloned(&self) -> Box<dyn Layer> {
        Box::new(self.clone())
    }
}

impl Clone for Stage {
    fn clone(&self) -> Self {
        match self {
            Self::Layer(layer) => Self::Layer(layer.cloned()),
            Self::Function(function) => Self::Function(function.clone()),
        }
    }
}

impl Sequential {
    /// With no layers, it gives its input back.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a layer at the end.
    pub fn layer(mut self, layer: impl Forward + Clone + Send + Sync + 'static) -> Self {
        self.0.push(Stage::Layer(Box::new(layer)));
        self
    }

    /// Adds a function at the end, such as an activation. Whatever it captures is not trained, moved or saved.
    pub fn function(mut self, function: impl Fn(&Tensor) -> Tensor + Send + Sync + 'static) -> Self {
        self.0.push(Stage::Function(Arc::new(function)));
        self
    }

    /// The layer with this number, if there is one and it is an `L`.
    pub fn get<L: Forward + 'static>(&self, number: usize) -> Option<&L> {
        let Stage::Layer(layer) = self.0.get(number)? else { return None };
        <dyn std::any::Any>::downcast_ref(&**layer)
    }

    /// As [`get`](Self::get), for changing the layer.
    pub fn get_mut<L: Forward + 'static>(&mut self, number: usize) -> Option<&mut L> {
        let Stage::Layer(layer) = self.0.get_mut(number)? else { return None };
        <dyn std::any::Any>::downcast_mut(&mut **layer)
    }

    /// Applies each in turn.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let mut x = x.clone();
        for stage in &self.0 {
            x = match stage {
                Stage::Layer(layer) => layer.forward(&x),
                Stage::Function(function) => function(&x),
            };
        }
        x
    }
}

impl Module for Sequential {
    fn parts<'a>(&'a self, parts: &mut Parts<'a>) {
        for (number, stage) in self.0.iter().enumerate() {
            if let Stage::Layer(layer) = stage {
                parts.add(&number.to_string(), layer);
            }
        }
    }

    fn parts_mut<'a>(&'a mut self, parts: &mut PartsMut<'a>) {
        for (number, stage) in self.0.iter_mut().enumerate() {
            if let Stage::Layer(layer) = stage {
                parts.add(&number.to_string(), layer);
            }
        }
    }
}

impl fmt::Debug for Sequential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Sequential ")?;
        f.debug_map().entries(self.state_dict()).finish()
    }
}
