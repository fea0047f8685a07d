//! ResNet-18, for inference.

use consort::nn::Linear;
use consort::{Device, PoolOptions, Tensor, module};

use crate::resnet::NormedConv;

#[derive(Clone)]
struct BasicBlock {
    layers: [NormedConv; 2],
    shortcut: Option<NormedConv>,
}

module!(BasicBlock { layers, shortcut });

impl BasicBlock {
    fn new(inputs: usize, outputs: usize, device: Device) -> Self {
        let stride = outputs / inputs;
        Self {
            layers: [
                NormedConv::new([inputs, outputs], 3, stride, device),
                NormedConv::new([outputs, outputs], 3, 1, device),
            ],
            shortcut: (stride > 1).then(|| NormedConv::new([inputs, outputs], 1, stride, device)),
        }
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let [first, second] = &self.layers;
        let shortcut = self.shortcut.as_ref().map_or_else(|| x.clone(), |shortcut| shortcut.forward(x));
        (second.forward(&first.forward(x).relu()) + shortcut).relu()
    }
}

#[derive(Clone)]
pub(crate) struct ResNet18 {
    stem: NormedConv,
    blocks: Vec<BasicBlock>,
    head: Linear,
}

module!(ResNet18 { stem, blocks, head });

impl ResNet18 {
    pub(crate) fn new(device: Device) -> Self {
        let widths = [64, 64, 64, 128, 128, 256, 256, 512, 512];
        Self {
            stem: NormedConv::new([3, 64], 7, 2, device),
            blocks: widths.windows(2).map(|pair| BasicBlock::new(pair[0], pair[1], device)).collect(),
            head: Linear::new(512, 1000, device),
        }
    }

    pub(crate) fn logits(&self, images: &Tensor) -> Tensor {
        let x = self.stem.forward(images).relu().max_pool2d(PoolOptions::new(3).stride(2).padding(1));
        let x = self.blocks.iter().fold(x, |x, block| block.forward(&x));
        self.head.forward(&x.adaptive_avg_pool2d(1).flatten(1, 3))
    }
}
