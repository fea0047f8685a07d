//! Layers that were left out of `module!`.

use consort::nn::{Dropout, Linear, Module};
use consort::train::{DataParallel, Optimizer, Sgd, Shard};
use consort::{Device, Tensor, module};

use crate::harness::*;

#[derive(Clone)]
struct Forgetful {
    listed: Linear,
    linear: Option<Linear>,
    dropout: Option<Dropout>,
}

module!(Forgetful { listed });

impl Forgetful {
    fn new(role: &str, device: Device) -> Self {
        let mut linear = Linear::new(2, 2, device);
        if role.contains("frozen") {
            linear.freeze();
        }
        Self {
            listed: Linear::new(2, 1, device),
            linear: role.contains("linear").then_some(linear),
            dropout: role.contains("dropout").then(|| Dropout::new(0.5)),
        }
    }

    fn loss(&self, x: &Tensor) -> Tensor {
        let x = self.linear.iter().fold(x.clone(), |x, layer| layer.forward(&x));
        let x = self.dropout.iter().fold(x, |x, layer| layer.forward(&x));
        self.listed.forward(&x).abs().mean_all()
    }
}

fn step(trainer: &mut DataParallel<Forgetful>) -> consort::Result<consort::train::Step> {
    let batch = Tensor::rand([4, 2], trainer.devices()[0]);
    trainer.step(&batch, |model, shard: &Shard<Tensor>| model.loss(&shard.batch))
}

#[test]
fn training_that_works_goes_on_with_one_warning_that_needs_no_subscriber() {
    if let Some(role) = role() {
        let [device] = fresh();
        let mut model = Forgetful::new(&role, device);
        if role.contains("trainer") {
            let mut trainer = DataParallel::new(model, Sgd::new(0.1), &[device]).unwrap();
            return (0..3).for_each(|_| drop(step(&mut trainer).unwrap()));
        }
        let mut optimizer = Optimizer::new(Sgd::new(0.1));
        for _ in 0..4 {
            let grads = model.loss(&Tensor::rand([4, 2], device).requires_grad()).backward().unwrap();
            optimizer.step(&mut model, &grads).unwrap();
        }
        return;
    }
    let warned = ["trainer linear", "trainer dropout", "trainer linear dropout", "optimizer linear"];
    let quiet = ["trainer", "optimizer", "trainer frozen linear", "optimizer frozen linear"];
    for role in warned.into_iter().chain(quiet) {
        let (status, output) = rerun(role, &[]);
        let warnings = output.lines().filter(|line| line.contains("`module!`")).count();
        assert!(status.success() && warnings == usize::from(warned.contains(&role)), "{role}: {output}");
        assert!(!role.ends_with("r linear") || output.contains(file!()), "{output}");
    }
}

#[test]
fn two_models_that_have_an_optimizer_each_get_no_warning() {
    if role().is_none() {
        let (status, output) = rerun("adversaries", &[]);
        return assert!(status.success() && !output.contains("warning:"), "{output}");
    }
    let [device] = fresh();
    let mut models = [(); 2].map(|()| Linear::new(2, 2, device));
    let mut optimizers = [(); 2].map(|()| Optimizer::new(Sgd::new(0.1)));
    for turn in [0, 1, 0, 0, 0, 1, 1, 1] {
        let loss = models[1].forward(&models[0].forward(&Tensor::rand([4, 2], device))).mean_all();
        optimizers[turn].step(&mut models[turn], &loss.backward().unwrap()).unwrap();
    }
}

#[test]
fn a_step_that_fails_on_such_a_layer_names_the_macro() {
    for role in ["linear", "frozen linear"] {
        let devices = fresh::<2>();
        let mut trainer = DataParallel::new(Forgetful::new(role, devices[0]), Sgd::new(0.1), &devices).unwrap();
        assert_mentions(step(&mut trainer).unwrap_err(), &["`module!`", "Forgetful", file!()]);
    }
    let mut model = Forgetful::new("linear", Device::Cpu(0));
    let grads = model.linear.as_ref().unwrap().weight.sum_all().backward().unwrap();
    assert_mentions(Optimizer::new(Sgd::new(0.1)).step(&mut model, &grads).unwrap_err(), &["`module!`"]);
}
