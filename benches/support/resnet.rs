//! ResNet with bottleneck blocks, whose strides are in their 3 × 3 convolutions, as in `transformers`.

use consort::nn::{BatchNorm2d, Conv2d, Linear};
use consort::{ConvOptions, DType, Device, PoolOptions, Tensor, module};

#[derive(Clone)]
pub(crate) struct NormedConv {
    conv: Conv2d,
    norm: BatchNorm2d,
}

module!(NormedConv { conv, norm });

impl NormedConv {
    pub(crate) fn new([inputs, outputs]: [usize; 2], kernel: usize, stride: usize, device: Device) -> Self {
        let options = ConvOptions::default().stride(stride).padding(kernel / 2);
        Self {
            conv: Conv2d::new(inputs, outputs, kernel, options, device).without_bias(),
            norm: BatchNorm2d::new(outputs, device),
        }
    }

    pub(crate) fn forward(&self, x: &Tensor) -> Tensor {
        self.norm.forward(&self.conv.forward(x))
    }
}

#[derive(Clone)]
struct Bottleneck {
    layers: [NormedConv; 3],
    shortcut: Option<NormedConv>,
}

module!(Bottleneck { layers, shortcut });

impl Bottleneck {
    fn new(inputs: usize, width: usize, stride: usize, device: Device) -> Self {
        let outputs = 4 * width;
        Self {
            layers: [
                NormedConv::new([inputs, width], 1, 1, device),
                NormedConv::new([width, width], 3, stride, device),
                NormedConv::new([width, outputs], 1, 1, device),
            ],
            shortcut: (inputs != outputs).then(|| NormedConv::new([inputs, outputs], 1, stride, device)),
        }
    }

    fn forward(&self, x: Tensor) -> Tensor {
        let [reduce, spread, expand] = &self.layers;
        let y = expand.forward(&spread.forward(&reduce.forward(&x).relu()).relu());
        (y + self.shortcut.iter().fold(x, |x, shortcut| shortcut.forward(&x))).relu()
    }
}

#[derive(Clone)]
pub(crate) struct ResNet {
    stem: NormedConv,
    blocks: Vec<Bottleneck>,
    head: Linear,
}

module!(ResNet { stem, blocks, head });

impl ResNet {
    /// ResNet-50 has `[3, 4, 6, 3]` blocks in its stages, and a width of 64.
    pub(crate) fn new(stages: [usize; 4], width: usize, classes: usize, device: Device) -> Self {
        let mut blocks = Vec::new();
        let mut channels = width;
        for (stage, count) in stages.into_iter().enumerate() {
            for number in 0..count {
                let stride = if stage > 0 && number == 0 { 2 } else { 1 };
                blocks.push(Bottleneck::new(channels, width << stage, stride, device));
                channels = 4 * (width << stage);
            }
        }
        Self { stem: NormedConv::new([3, width], 7, 2, device), blocks, head: Linear::new(channels, classes, device) }
    }

    /// The mean cross-entropy of images against their labels. `dtype` is that of the weights.
    pub(crate) fn loss(&self, (images, labels): &(Tensor, Tensor), dtype: DType) -> Tensor {
        let x = self.stem.forward(&images.cast(dtype)).relu().max_pool2d(PoolOptions::new(3).stride(2).padding(1));
        let x = self.blocks.iter().fold(x, |x, block| block.forward(x));
        self.head.forward(&x.adaptive_avg_pool2d(1).flatten(1, 3)).cast(DType::F32).cross_entropy(labels)
    }
}
