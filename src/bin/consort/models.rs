//! The two classifiers that `consort train` offers, which the benchmarks share.

use consort::nn::{Conv2d, Linear, Module};
use consort::{ConvOptions, Device, Tensor, module};

pub(crate) trait Classifier: Module + Clone {
    /// The least height and width of an image.
    const LEAST_SIZE: usize;

    fn new(image: [usize; 2], classes: usize, device: Device) -> Self;

    /// From `[batch, 1, height, width]` to `[batch, classes]`.
    fn logits(&self, images: &Tensor) -> Tensor;
}

#[derive(Clone)]
pub(crate) struct Mlp {
    fc1: Linear,
    fc2: Linear,
    fc3: Linear,
}

module!(Mlp { fc1, fc2, fc3 });

impl Classifier for Mlp {
    const LEAST_SIZE: usize = 1;

    fn new([height, width]: [usize; 2], classes: usize, device: Device) -> Self {
        Self {
            fc1: Linear::new(height * width, 256, device),
            fc2: Linear::new(256, 128, device),
            fc3: Linear::new(128, classes, device),
        }
    }

    fn logits(&self, images: &Tensor) -> Tensor {
        let x = self.fc1.forward(&images.flatten(1, -1)).relu();
        self.fc3.forward(&self.fc2.forward(&x).relu())
    }
}

#[derive(Clone)]
pub(crate) struct Cnn {
    conv1: Conv2d,
    conv2: Conv2d,
    fc1: Linear,
    fc2: Linear,
}

module!(Cnn { conv1, conv2, fc1, fc2 });

impl Classifier for Cnn {
    const LEAST_SIZE: usize = 4;

    fn new([height, width]: [usize; 2], classes: usize, device: Device) -> Self {
        let padded = ConvOptions::default().padding(1);
        Self {
            conv1: Conv2d::new(1, 16, 3, padded, device),
            conv2: Conv2d::new(16, 32, 3, padded, device),
            fc1: Linear::new(32 * (height / 4) * (width / 4), 128, device),
            fc2: Linear::new(128, classes, device),
        }
    }

    fn logits(&self, images: &Tensor) -> Tensor {
        let x = self.conv1.forward(images).relu().max_pool2d(2);
        let x = self.conv2.forward(&x).relu().max_pool2d(2);
        self.fc2.forward(&self.fc1.forward(&x.flatten(1, -1)).relu())
    }
}
