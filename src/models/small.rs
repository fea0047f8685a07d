//! The two classifiers that `consort train` offers, which the benchmarks share. They are not part of the stable API.

use super::layers::flat_module;
use crate::nn::{Conv2d, Linear};
use crate::{ConvOptions, Device, Tensor, module};

#[derive(Clone, Debug)]
pub enum Classifier {
    Mlp(Box<Mlp>),
    Cnn(Box<Cnn>),
}

flat_module!(Classifier: Mlp | Cnn);

#[derive(Clone, Debug)]
pub struct Mlp {
    fc1: Linear,
    fc2: Linear,
    fc3: Linear,
}

module!(Mlp { fc1, fc2, fc3 });

#[derive(Clone, Debug)]
pub struct Cnn {
    conv1: Conv2d,
    conv2: Conv2d,
    fc1: Linear,
    fc2: Linear,
}

module!(Cnn { conv1, conv2, fc1, fc2 });

impl Classifier {
    pub fn mlp([height, width]: [usize; 2], classes: usize, device: Device) -> Self {
        Self::Mlp(Box::new(Mlp {
            fc1: Linear::new(height * width, 256, device),
            fc2: Linear::new(256, 128, device),
            fc3: Linear::new(128, classes, device),
        }))
    }

    /// The images must be at least 4 pixels high and wide.
    pub fn cnn([height, width]: [usize; 2], classes: usize, device: Device) -> Self {
        let padded = ConvOptions::default().padding(1);
        Self::Cnn(Box::new(Cnn {
            conv1: Conv2d::new(1, 16, 3, padded, device),
            conv2: Conv2d::new(16, 32, 3, padded, device),
            fc1: Linear::new(32 * (height / 4) * (width / 4), 128, device),
            fc2: Linear::new(128, classes, device),
        }))
    }

    /// From `[batch, 1, height, width]` to `[batch, classes]`.
    pub fn logits(&self, images: &Tensor) -> Tensor {
        match self {
            Self::Mlp(model) => {
                let x = model.fc1.forward(&images.flatten(1, -1)).relu();
                model.fc3.forward(&model.fc2.forward(&x).relu())
            }
            Self::Cnn(model) => {
                let x = model.conv1.forward(images).relu().max_pool2d(2);
                let x = model.conv2.forward(&x).relu().max_pool2d(2);
                model.fc2.forward(&model.fc1.forward(&x.flatten(1, -1)).relu())
            }
        }
    }
}
