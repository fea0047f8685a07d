//! Trains a Wasserstein GAN on digits: two models with an optimizer each, and a penalty on the critic's gradient.
//!
//!     cargo run --release --example wgan_gp -- [--devices A,B] [--steps N] [--checkpoint DIR]
//!
//! Each step prints the critic's loss and the generator's.

#[path = "support/digits.rs"]
mod digits;

use clap::Parser;
use consort::nn::{Conv2d, ConvTranspose2d, Linear, Sequential};
use consort::train::{AdamW, Bundle, DataParallel, RmsProp};
use consort::{ConvOptions, Device, Generator, Result, Tensor};
use digits::{Options, Training};

const LATENT: usize = 16;

fn generator(device: Device) -> Sequential {
    let doubling = ConvOptions::default().stride(2).padding(1);
    Sequential::new()
        .layer(Linear::new(LATENT, 32 * 2 * 2, device))
        .function(|x| x.elu(1.0).reshape([-1, 32, 2, 2]))
        .layer(ConvTranspose2d::new(32, 16, 4, doubling, device))
        .function(|x| x.elu(1.0))
        .layer(ConvTranspose2d::new(16, 1, 4, doubling, device))
        .function(Tensor::tanh)
}

fn critic(device: Device) -> Sequential {
    let halving = ConvOptions::default().stride(2).padding(1);
    Sequential::new()
        .layer(Conv2d::new(1, 16, 4, halving, device))
        .function(Tensor::silu)
        .layer(Conv2d::new(16, 32, 4, halving, device))
        .function(|x| x.silu().flatten(1, 3))
        .layer(Linear::new(32 * 2 * 2, 1, device).without_bias())
}

struct Gan {
    generator: DataParallel<Sequential>,
    critic: DataParallel<Sequential>,
}

impl Training for Gan {
    type Batch = [Tensor; 3];

    fn collate(images: Tensor, labels: Tensor, generator: &Generator) -> [Tensor; 3] {
        let latents = generator.randn([labels.numel(), LATENT], images.device());
        let shares = generator.rand([labels.numel(), 1, 1, 1], images.device());
        [images, latents, shares]
    }

    fn step(&mut self, batch: &[Tensor; 3]) -> Result<Vec<f32>> {
        let critic_step = self.critic.step(batch, |critic, shard| {
            let [real, latents, shares] = &shard.batch;
            let fake = self.generator.snapshot(shard.device).forward(latents);
            let between = (real * shares + &fake * (1.0 - shares)).requires_grad();
            let [slope] = critic.forward(&between).sum_all().grad([&between])?;
            let penalty = (slope.vector_norm(2.0, [1, 2, 3]) - 1).pow(2).mean_all();
            Ok((critic.forward(&fake) - critic.forward(real)).mean_all() + penalty * 10)
        })?;
        let generator_step = self.generator.step(&batch[1], |generator, shard| {
            -self.critic.snapshot(shard.device).forward(&generator.forward(&shard.batch)).mean_all()
        })?;
        Ok(vec![critic_step.loss, generator_step.loss])
    }

    fn bundle(&mut self) -> Bundle<'_> {
        Bundle::new().trainer("generator", &mut self.generator).trainer("critic", &mut self.critic)
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    let devices = &options.devices;
    consort::seed(0);
    let generator = DataParallel::new(generator(devices[0]), RmsProp::new(2e-4), devices)?;
    let critic = DataParallel::new(critic(devices[0]), AdamW::new(1e-3).betas(0.5, 0.9), devices)?;
    digits::train(&mut Gan { generator, critic }, &options)
}
