//! Checkpoints of several parts, those that are kept, and loading weights from them.

use std::fs;
use std::path::Path;

use consort::nn::{Linear, Module};
use consort::train::{AdamW, Bundle, Checkpoints, DataParallel, Ema, Optimizer, RmsProp};
use consort::{Device, Tensor};

use crate::harness::*;
use crate::training::*;

const FILE: &str = "checkpoint.safetensors";

/// A trainer, and a plain model with an optimizer for each layer and an average.
struct Run {
    trainer: DataParallel<Vec<Linear>>,
    model: Vec<Linear>,
    optimizers: [Optimizer; 2],
    ema: Ema<Vec<Linear>>,
}

impl Run {
    fn new() -> Self {
        let model = classifier(fresh::<1>()[0]);
        let optimizers = [AdamW::new(0.01).into(), RmsProp::new(0.01).momentum(0.5).into()];
        Self { trainer: trainer(&fresh::<2>()), ema: Ema::new(&model), model, optimizers }
    }

    fn bundle(&mut self) -> Bundle<'_> {
        let [first, second] = &mut self.optimizers;
        let plain =
            Bundle::new().module("model", &mut self.model).optimizer("first", first).optimizer("second", second);
        plain.module("ema", &mut self.ema).trainer("teacher", &mut self.trainer)
    }

    fn step(&mut self) {
        step(&mut self.trainer, &rows(5, Device::Cpu(0))).unwrap();
        let x = Tensor::randn([4, 5], self.model[0].weight.device());
        let grads = self.model[1].forward(&self.model[0].forward(&x)).pow(2).mean_all().backward().unwrap();
        self.optimizers
            .iter_mut()
            .zip(&mut self.model)
            .for_each(|(optimizer, layer)| optimizer.step(layer, &grads).unwrap());
        self.ema.update(&self.model, 0.5).unwrap();
    }

    fn state(&self) -> Vec<f32> {
        [agreed(&self.trainer), state(&self.model), state(&self.ema)].concat()
    }

    fn after(steps: usize) -> Self {
        let mut run = Self::new();
        (0..steps).for_each(|_| run.step());
        run
    }

    fn save(&mut self, folder: &Path) {
        let mut checkpoints = Checkpoints::new(folder).trainable_only();
        assert_eq!(checkpoints.resume_bundle::<u8>(self.bundle()).unwrap(), None);
        checkpoints.save_bundle(self.bundle(), &2).and_then(|()| checkpoints.wait()).unwrap();
    }
}

/// Resuming sets the default device's generator, so these tests have a process each.
#[test]
fn a_bundle_resumes_bit_for_bit_and_so_does_the_one_that_a_release_saved() {
    alone(&[], || {
        let [own, released] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        Run::after(2).save(own.path());
        fs::copy("tests/fixtures/checkpoint-1-bundle.safetensors", released.path().join(FILE)).unwrap();
        let [own, released] = [own, released].map(|folder| {
            let mut run = Run::new();
            assert_eq!(Checkpoints::new(folder.path()).resume_bundle(run.bundle()).unwrap(), Some(2));
            (0..2).for_each(|_| run.step());
            run.state()
        });
        assert_eq!(own, Run::after(4).state());
        assert_close(&released, &own);
    });
}

#[test]
fn a_bundle_that_does_not_fit_is_refused_and_no_part_changes() {
    let folder = tempfile::tempdir().unwrap();
    Run::after(1).save(folder.path());
    let mut run = Run::new();
    let resume = |bundle: Bundle| Checkpoints::new(folder.path()).resume_bundle::<u8>(bundle).unwrap_err();
    run.trainer.edit_model(|model| Ok(model.pop())).unwrap();
    let before = run.state();
    assert_mentions(resume(run.bundle()), &["\"teacher\"", "another model"]);
    run.optimizers.reverse();
    assert_mentions(resume(run.bundle()), &["\"first\"", "another optimizer"]);
    assert_mentions(resume(Bundle::new().module("model", &mut run.model)), &["holds [\"ema\", ", "not [\"model\"]"]);
    assert_mentions(resume(Bundle::new().module("a.b", &mut run.model)), &["\"a.b\" is not"]);
    assert_mentions(resume(Bundle::new().module("a", &mut run.model).module("a", &mut run.ema)), &["twice"]);
    assert_mentions(resume(Bundle::new()), &["empty"]);
    assert_mentions(
        Checkpoints::new(folder.path()).resume::<_, u8>(&mut run.trainer).unwrap_err(),
        &["not one trainer"],
    );
    assert_eq!((run.state(), run.optimizers[0].steps()), (before, 0));
}

#[test]
fn a_save_that_would_lose_an_optimizers_state_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let mut run = Run::after(1);
    let mut checkpoints = Checkpoints::new(folder.path());
    checkpoints.resume_bundle::<()>(run.bundle()).unwrap();
    let lacking = Bundle::new().module("ema", &mut run.ema).optimizer("first", &mut run.optimizers[0]);
    assert_mentions(checkpoints.save_bundle(lacking, &()).unwrap_err(), &["\"first\" trains parameters"]);
    let grads = run.model[0].weight.sum_all().backward().unwrap();
    run.optimizers[0].step_deferred(&mut run.model[0], &grads).unwrap();
    assert_mentions(checkpoints.save_bundle(run.bundle(), &()).unwrap_err(), &["finish_step"]);
}

#[test]
fn weights_load_straight_from_a_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let mut run = Run::after(1);
    run.save(folder.path());
    let mut model = classifier(fresh::<1>()[0]);
    for (name, want) in [("ema", state(&run.ema)), ("teacher", agreed(&run.trainer)), ("model", state(&run.model))] {
        model.load_part(folder.path(), name).unwrap();
        assert_eq!(state(&model), want);
    }
    assert_mentions(model.load(folder.path()).unwrap_err(), &["\"ema\", \"model\", \"teacher\"", "load_part"]);
    assert_mentions(model.load_part(folder.path(), "first").unwrap_err(), &["no model \"first\""]);
    let mut bytes = fs::read(folder.path().join(FILE)).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(folder.path().join(FILE), bytes).unwrap();
    assert_mentions(model.load_part(folder.path(), "ema").unwrap_err(), &["damaged"]);
}

#[test]
fn the_last_few_and_the_best_are_kept_across_runs() {
    let folder = tempfile::tempdir().unwrap();
    let devices = fresh::<1>();
    let mut weights = Vec::new();
    for scores in [[5.0, 2.0, f64::NAN], [3.0, 2.0, 4.0]] {
        let mut trainer = trainer(&devices);
        let mut checkpoints = Checkpoints::new(folder.path()).keep_last(2);
        checkpoints.resume::<_, ()>(&mut trainer).unwrap();
        for score in scores {
            step(&mut trainer, &rows(4, devices[0])).unwrap();
            checkpoints.scored(score).save(&trainer, &()).unwrap();
            weights.push(agreed(&trainer));
        }
        let (best, score) = checkpoints.best().unwrap().unwrap();
        trainer.edit_model(|model| model.load(best)).unwrap();
        assert_eq!((agreed(&trainer), score), (weights[1].clone(), 2.0));
    }
    let mut kept: Vec<_> =
        fs::read_dir(folder.path().join("kept")).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    kept.sort();
    assert_eq!(kept, ["best.safetensors", "step-5.safetensors", "step-6.safetensors"]);
    let mut model = classifier(devices[0]);
    for (path, step) in [("kept/step-5.safetensors", 5), ("", 6)] {
        model.load(folder.path().join(path)).unwrap();
        assert_eq!(state(&model), weights[step - 1]);
    }
    fs::copy(folder.path().join("kept/best.safetensors"), folder.path().join(FILE)).unwrap();
    model.load(folder.path().join("kept/step-6.safetensors")).unwrap();
    assert_eq!(state(&model), weights[5]);
}

#[test]
fn a_tie_between_two_modules_outlasts_a_resume_and_a_lost_module_is_an_error() {
    alone(&[], || {
        let (folder, [device]) = (tempfile::tempdir().unwrap(), fresh());
        let layer = Linear::new(2, 2, device);
        let mut model = (layer.clone(), layer);
        let mut checkpoints = Checkpoints::new(folder.path());
        fn bundle((first, second): &mut (Linear, Linear)) -> Bundle<'_> {
            Bundle::new().module("first", first).module("second", second)
        }
        for _ in 0..2 {
            checkpoints.resume_bundle::<()>(bundle(&mut model)).unwrap();
            let grads = (model.0.weight.sum_all() + model.1.weight.sum_all()).backward().unwrap();
            Optimizer::new(AdamW::new(0.1)).step(&mut model, &grads).unwrap();
            checkpoints.save_bundle(bundle(&mut model), &()).and_then(|()| checkpoints.wait()).unwrap();
        }
        let _fault = consort::faults::Fault::lose_device().inject(device);
        (-vector(&[1.0], device)).wait().unwrap_err();
        assert_mentions(
            checkpoints.save_bundle(bundle(&mut model), &()).unwrap_err(),
            &["first.weight cannot be saved"],
        );
    });
}
