//! Trains an encoder to tell two noisy views of a digit from those of the batch's other digits. The loss needs the whole
//! batch, so the step is a joined one, and any number of devices follows one.
//!
//!     cargo run --release --example contrastive -- [--devices A,B] [--steps N] [--checkpoint DIR]

#[path = "support/digits.rs"]
mod digits;

use clap::Parser;
use consort::nn::{Linear, Lstm, Param, RnnOptions};
use consort::train::{AdamW, Bundle, DataParallel};
use consort::{CrossEntropyOptions, DType, Device, Generator, Result, Tensor};
use digits::{Options, Training};

/// It reads a digit row by row.
#[derive(Clone)]
struct Encoder {
    lstm: Lstm,
    projection: Linear,
    log_scale: Param,
}

consort::module!(Encoder { lstm, projection, log_scale });

impl Encoder {
    fn new(device: Device) -> Self {
        Self {
            lstm: Lstm::new(8, 32, RnnOptions::default().layers(2).bidirectional(true), device),
            projection: Linear::new(64, 16, device),
            log_scale: Param::new(Tensor::full([], 2.0, DType::F32, device)),
        }
    }

    fn forward(&self, images: &Tensor) -> Tensor {
        let (rows, _) = self.lstm.forward(&images.squeeze(1), None, None);
        self.projection.forward(&rows.mean(1)).normalize(2.0, 1)
    }

    fn loss(&self, [left, right]: &[Tensor; 2]) -> Tensor {
        let scores = Tensor::einsum("id,jd->ij", &[left, right]) * self.log_scale.exp();
        let matches = Tensor::arange(0, left.shape()[0], 1, left.device());
        let loss =
            |scores: &Tensor| scores.cross_entropy_with(&matches, CrossEntropyOptions::default().label_smoothing(0.1));
        (loss(&scores) + loss(&scores.transpose(0, 1))) / 2
    }
}

impl Training for DataParallel<Encoder> {
    type Batch = [Tensor; 2];

    fn collate(images: Tensor, _: Tensor, generator: &Generator) -> [Tensor; 2] {
        [(); 2].map(|()| &images + generator.randn(images.shape(), images.device()) * 0.3)
    }

    fn step(&mut self, views: &[Tensor; 2]) -> Result<Vec<f32>> {
        let step = self.step_joined(
            views,
            |model, shard| shard.batch.each_ref().map(|view| model.forward(view)),
            Encoder::loss,
        )?;
        Ok(vec![step.loss])
    }

    fn bundle(&mut self) -> Bundle<'_> {
        Bundle::new().trainer("encoder", self)
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    consort::seed(0);
    digits::train(
        &mut DataParallel::new(Encoder::new(options.devices[0]), AdamW::new(2e-3), &options.devices)?,
        &options,
    )
}
