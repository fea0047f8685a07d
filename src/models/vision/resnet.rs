//! ResNet, with basic or bottleneck blocks.

use crate::models::Config;
use crate::models::config::{MAX_LAYERS, checked_size};
use crate::models::errors::require;
use crate::models::layers::{Activation, Named, flat_module, in_layer};
use crate::nn::{BatchNorm2d, Conv2d};
use crate::{ConvOptions, Device, PoolOptions, Result, Tensor, module, recompute};

pub(super) struct Settings {
    channels: usize,
    stem: usize,
    /// Each stage's channels and number of blocks.
    stages: Vec<(usize, usize)>,
    has_bottlenecks: bool,
    first_stage_downsamples: bool,
    /// Whether a bottleneck's stride is in its first convolution, or in its second.
    downsamples_early: bool,
    activation: Activation,
}

impl Settings {
    pub(super) fn read(config: &Config) -> Result<Self> {
        let widths: Vec<usize> = config.get("hidden_sizes")?;
        let depths: Vec<usize> = config.get("depths")?;
        require!(
            !depths.is_empty() && widths.len() == depths.len(),
            "hidden_sizes and depths must have a number for each stage"
        );
        let blocks = depths.iter().map(|&depth| checked_size("each of depths", depth)).sum::<Result<usize>>()?;
        require!(blocks <= MAX_LAYERS, "depths has {blocks} blocks, past the limit of {MAX_LAYERS}");
        widths.iter().try_for_each(|&width| checked_size("each of hidden_sizes", width).map(drop))?;
        config.refuse_unless("layer_type", &["basic".into(), "bottleneck".into()])?;
        Ok(Self {
            channels: config.size("num_channels")?,
            stem: config.size("embedding_size")?,
            stages: widths.into_iter().zip(depths).collect(),
            has_bottlenecks: config.json["layer_type"] == "bottleneck",
            first_stage_downsamples: config.flag("downsample_in_first_stage")?,
            downsamples_early: config.flag("downsample_in_bottleneck")?,
            activation: Activation::read(config, "hidden_act")?,
        })
    }
}

#[derive(Clone, Debug)]
struct NormedConv {
    convolution: Conv2d,
    normalization: BatchNorm2d,
}

module!(NormedConv { convolution, normalization });

impl NormedConv {
    fn new([inputs, outputs]: [usize; 2], kernel: usize, stride: usize, device: Device) -> Self {
        let options = ConvOptions::default().stride(stride).padding(kernel / 2);
        Self {
            convolution: Conv2d::new(inputs, outputs, kernel, options, device).without_bias(),
            normalization: BatchNorm2d::new(outputs, device),
        }
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        self.normalization.forward(&self.convolution.forward(x))
    }
}

#[derive(Clone, Debug)]
struct Block {
    shortcut: Option<NormedConv>,
    layer: Vec<NormedConv>,
    /// The one between the layers, and the one after the sum.
    activations: [Activation; 2],
}

module!(Block { shortcut, layer });

impl Block {
    fn new(settings: &Settings, sizes @ [inputs, outputs]: [usize; 2], stride: usize, device: Device) -> Self {
        let conv = |sizes, kernel, stride| NormedConv::new(sizes, kernel, stride, device);
        let narrow = outputs / 4;
        let [early, late] = if settings.downsamples_early { [stride, 1] } else { [1, stride] };
        let layer = match settings.has_bottlenecks {
            true => {
                vec![conv([inputs, narrow], 1, early), conv([narrow, narrow], 3, late), conv([narrow, outputs], 1, 1)]
            }
            false => vec![conv(sizes, 3, stride), conv([outputs, outputs], 3, 1)],
        };
        Self {
            shortcut: (inputs != outputs || stride != 1).then(|| conv(sizes, 1, stride)),
            layer,
            // In transformers, `hidden_act` does not reach the inside of a block.
            activations: [Activation(Tensor::relu), settings.activation],
        }
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let [inner, last] = self.activations;
        let shortcut = self.shortcut.as_ref().map_or_else(|| x.clone(), |shortcut| shortcut.forward(x));
        let y = self.layer[1..].iter().fold(self.layer[0].forward(x), |y, layer| layer.forward(&inner.apply(&y)));
        last.apply(&(y + shortcut))
    }
}

#[derive(Clone, Debug)]
pub(super) struct ResNet {
    stem: Named<NormedConv>,
    stages: Named<Vec<Named<Vec<Block>>>>,
    activation: Activation,
    pub recomputes: bool,
}

flat_module!(ResNet { stem, stages });

impl ResNet {
    /// The model, and how many features it gives.
    pub(super) fn new(config: &Config, device: Device) -> Result<(Self, usize)> {
        let settings = Settings::read(config)?;
        let stem = Named::new("embedder.embedder", NormedConv::new([settings.channels, settings.stem], 7, 2, device));
        let mut channels = settings.stem;
        let mut stages = Vec::new();
        for (stage, &(width, depth)) in settings.stages.iter().enumerate() {
            let stride = if stage > 0 || settings.first_stage_downsamples { 2 } else { 1 };
            let first = Block::new(&settings, [channels, width], stride, device);
            let others = (1..depth).map(|_| Block::new(&settings, [width, width], 1, device));
            stages.push(Named::new("layers", [first].into_iter().chain(others).collect()));
            channels = width;
        }
        let stages = Named::new("encoder.stages", stages);
        Ok((Self { stem, stages, activation: settings.activation, recomputes: false }, channels))
    }

    pub(super) fn forward(&self, images: &Tensor) -> Tensor {
        let x = self.activation.apply(&self.stem.forward(images)).max_pool2d(PoolOptions::new(3).stride(2).padding(1));
        let run = |x: Tensor, (index, block): (usize, &Block)| {
            in_layer(index, || match self.recomputes {
                true => recompute(block, &[&x], |block, inputs| block.forward(&inputs[0])),
                false => block.forward(&x),
            })
        };
        self.stages.iter().flat_map(|stage| stage.iter()).enumerate().fold(x, run).adaptive_avg_pool2d(1).flatten(1, 3)
    }
}
