//! Two optimizers that are written outside the crate. Muon trains a classifier's hidden matrices, and Lion the rest.
//!
//!     cargo run --release --example optimizers -- [--devices A,B] [--steps N] [--checkpoint DIR]

#[path = "support/digits.rs"]
mod digits;

use clap::Parser;
use consort::nn::{Linear, Sequential};
use consort::train::{Algorithm, Bundle, DataParallel, Optimizer, ParamGroup, Update};
use consort::{Generator, Result, Tensor};
use digits::{Options, Training};

/// Chen and others, 2023: a step of one size for every weight, in the direction of its momentum.
#[derive(Debug)]
struct Lion {
    learning_rate: f64,
    betas: [f64; 2],
}

impl Algorithm for Lion {
    fn name(&self) -> &str {
        "Lion"
    }

    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn initial_state(&self, weights: &Tensor) -> Vec<Tensor> {
        vec![weights.zeros_like()]
    }

    fn is_elementwise(&self) -> bool {
        true
    }

    fn update(&self, update: &Update, state: &mut [Tensor]) -> Result<Tensor> {
        let [direction, momentum] = self.betas.map(|beta| &state[0] * beta + &update.grad * (1.0 - beta));
        state[0] = momentum;
        Ok(decayed(update) - direction.sign() * update.learning_rate)
    }
}

/// Jordan and others, 2024: a matrix's momentum, made nearly orthogonal by Newton-Schulz steps.
#[derive(Debug)]
struct Muon {
    learning_rate: f64,
    momentum: f64,
}

impl Algorithm for Muon {
    fn name(&self) -> &str {
        "Muon"
    }

    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn initial_state(&self, weights: &Tensor) -> Vec<Tensor> {
        vec![weights.zeros_like()]
    }

    fn update(&self, update: &Update, state: &mut [Tensor]) -> Result<Tensor> {
        let [rows, columns] = update.weights.dims()?;
        state[0] = &state[0] * self.momentum + &update.grad;
        let mut x = (&state[0] * self.momentum + &update.grad).normalize(2.0, []);
        let turned = |x: Tensor| if rows > columns { x.transpose(0, 1) } else { x };
        x = turned(x);
        for _ in 0..5 {
            let gram = x.matmul(&x.transpose(0, 1));
            x = (&gram * -4.7750 + gram.matmul(&gram) * 2.0315).matmul(&x) + &x * 3.4445;
        }
        let scale = (rows as f64 / columns as f64).max(1.0).sqrt();
        Ok(decayed(update) - turned(x) * (update.learning_rate * scale))
    }
}

fn decayed(update: &Update) -> Tensor {
    &update.weights * (1.0 - update.learning_rate * update.weight_decay)
}

impl Training for DataParallel<Sequential> {
    type Batch = (Tensor, Tensor);

    fn collate(images: Tensor, labels: Tensor, _: &Generator) -> (Tensor, Tensor) {
        (images.flatten(1, 3), labels)
    }

    fn step(&mut self, batch: &(Tensor, Tensor)) -> Result<Vec<f32>> {
        Ok(vec![self.step(batch, |model, shard| model.forward(&shard.batch.0).cross_entropy(&shard.batch.1))?.loss])
    }

    fn bundle(&mut self) -> Bundle<'_> {
        Bundle::new().trainer("classifier", self)
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    consort::seed(0);
    let linear = |inputs, outputs| Linear::new(inputs, outputs, options.devices[0]);
    let model = Sequential::new().layer(linear(64, 96)).function(Tensor::mish).layer(linear(96, 32));
    let model = model.function(Tensor::mish).layer(linear(32, 10));

    let hidden = ParamGroup::new(|name| matches!(name, "0.weight" | "2.weight"));
    let optimizer = Optimizer::new(Lion { learning_rate: 1e-3, betas: [0.9, 0.99] })
        .group(hidden.algorithm(Muon { learning_rate: 0.02, momentum: 0.95 }).weight_decay(0.1))
        .schedule_with(|updates| 1.0 / (1.0 + updates as f64 / 100.0));
    digits::train(&mut DataParallel::new(model, optimizer, &options.devices)?, &options)
}
