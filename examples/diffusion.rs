//! Trains a small U-Net to take the noise out of digits, and keeps a moving average of its weights.
//!
//!     cargo run --release --example diffusion -- [--devices A,B] [--steps N] [--checkpoint DIR]
//!
//! Each step prints the loss of the model, and that of its average.

#[path = "support/digits.rs"]
mod digits;

use clap::Parser;
use consort::nn::{Conv2d, ConvTranspose2d, GroupNorm, Linear, Sequential};
use consort::train::{AdamW, Bundle, DataParallel, Ema, Optimizer, Schedule};
use consort::{ConvOptions, DType, Device, Generator, Interpolation, Reduction, Result, Tensor};
use digits::{Options, Training};

const NOISE_LEVELS: usize = 100;
const WIDTH: usize = 16;

#[derive(Clone)]
struct UNet {
    time: Linear,
    top: Sequential,
    down: Sequential,
    bottom: Sequential,
    up: ConvTranspose2d,
    head: Sequential,
}

consort::module!(UNet { time, top, down, bottom, up, head });

impl UNet {
    fn new(device: Device) -> Self {
        let same = ConvOptions::default().padding(1);
        let block = |inputs, outputs, options| {
            let conv = Conv2d::new(inputs, outputs, 3, options, device);
            Sequential::new().layer(conv).layer(GroupNorm::new(4, outputs, device)).function(Tensor::silu)
        };
        Self {
            time: Linear::new(WIDTH, WIDTH, device),
            top: block(1, WIDTH, same),
            down: block(WIDTH, 2 * WIDTH, same.stride(2)),
            bottom: block(2 * WIDTH, 2 * WIDTH, same.stride(2)),
            up: ConvTranspose2d::new(2 * WIDTH, WIDTH, 4, same.stride(2), device),
            head: block(2 * WIDTH, WIDTH, same).layer(Conv2d::new(WIDTH, 1, 3, same, device)),
        }
    }

    /// The noise that it finds in images that have this level of it.
    fn forward(&self, images: &Tensor, levels: &Tensor) -> Tensor {
        let angles =
            levels.cast(DType::F32).unsqueeze(1) * Tensor::linspace(0.0, -5.0, WIDTH / 2, levels.device()).exp();
        let time = self.time.forward(&Tensor::cat(&[angles.sin(), angles.cos()], 1));
        let top = self.top.forward(images) + time.unsqueeze(2).unsqueeze(3);
        let down = self.down.forward(&top);
        let bottom = self.bottom.forward(&down).interpolate([4, 4], Interpolation::Linear { align_corners: false });
        self.head.forward(&Tensor::cat(&[self.up.forward(&(bottom + down)), top], 1))
    }

    fn loss(&self, [images, levels, noise]: &[Tensor; 3]) -> Tensor {
        let signal = (1.0 - Tensor::linspace(1e-3, 0.1, NOISE_LEVELS, images.device())).cumprod(0);
        let signal = signal.index_select(0, levels).reshape([-1, 1, 1, 1]);
        let noisy = images * signal.sqrt() + noise * (1.0 - signal).sqrt();
        self.forward(&noisy, levels).mse_loss(noise, Reduction::Mean)
    }
}

struct Diffusion {
    trainer: DataParallel<UNet>,
    ema: Ema<UNet>,
}

impl Training for Diffusion {
    type Batch = [Tensor; 3];

    fn collate(images: Tensor, labels: Tensor, generator: &Generator) -> [Tensor; 3] {
        let levels = generator.randint(0..NOISE_LEVELS as i64, labels.shape(), images.device());
        let noise = generator.randn(images.shape(), images.device());
        [images, levels, noise]
    }

    fn step(&mut self, batch: &[Tensor; 3]) -> Result<Vec<f32>> {
        let step = self.trainer.step(batch, |model, shard| model.loss(&shard.batch))?;
        self.ema.update(self.trainer.model(), 0.9)?;
        let batch = batch.each_ref().map(|tensor| tensor.to(self.trainer.devices()[0]));
        Ok(vec![step.loss, self.ema.model().loss(&batch).item()?])
    }

    fn bundle(&mut self) -> Bundle<'_> {
        Bundle::new().trainer("unet", &mut self.trainer).module("ema", &mut self.ema)
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    consort::seed(0);
    let optimizer = Optimizer::new(AdamW::new(2e-3)).schedule(Schedule::default().linear(1000, 0.1)).clip_norm(1.0);
    let trainer = DataParallel::new(UNet::new(options.devices[0]), optimizer, &options.devices)?;
    digits::train(&mut Diffusion { ema: Ema::new(trainer.model()), trainer }, &options)
}
