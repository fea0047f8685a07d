//! Training in `f16`, whose gradients would underflow or overflow without a scale.

use consort::nn::Param;
use consort::train::{Checkpoints, DataParallel, Optimizer, Sgd, Shard};
use consort::{DType, Device, ErrorKind, Tensor};

use crate::harness::*;
use crate::training::agreed;

fn in_f16(optimizer: impl Into<Optimizer>, devices: &[Device]) -> DataParallel<Param> {
    let weight = Param::new(Tensor::zeros([1, 1], DType::F32, devices[0]));
    DataParallel::new(weight, optimizer, devices).unwrap().compute_dtype(DType::F16).unwrap()
}

fn mean_product(weight: &Param, shard: &Shard<Tensor>) -> Tensor {
    shard.batch.cast(shard.dtype).matmul(weight).mean_all()
}

fn rows_of(value: f32) -> Tensor {
    Tensor::full([8192, 1], value, DType::F32, Device::Cpu(0))
}

#[test]
fn a_gradient_too_small_for_f16_is_applied_on_every_engine() {
    for devices in
        [vec![fresh::<1>()[0]], fresh::<2>().into()].into_iter().chain(engines().into_iter().map(|x| vec![x]))
    {
        if !consort::get_client(devices[0]).unwrap().supports_dtype(DType::F16) {
            eprintln!("{} has no f16, so it is left out", devices[0]);
            continue;
        }
        let mut trainer = in_f16(Optimizer::new(Sgd::new(1000.0)).clip_norm(1.0), &devices);
        let small =
            |weight: &Param, shard: &Shard<Tensor>| (shard.batch.cast(shard.dtype).matmul(weight) * 1e-4).mean_all();
        let step = trainer.step(&rows_of(1.0), small).unwrap();
        assert!((step.grad_norm.unwrap() - 1e-4).abs() < 1e-6, "{step:?}");
        assert!((agreed(&trainer)[0] + 0.1).abs() < 1e-3, "{:?}", agreed(&trainer));
    }
}

#[test]
fn overflows_lower_the_scale_in_every_form_of_step_and_a_checkpoint_keeps_it() {
    let batch = rows_of(1000.0);
    let mut plain = in_f16(Sgd::new(1e-6), &fresh::<1>());
    let skips: Vec<bool> = (0..12).map(|_| plain.step(&batch, mean_product).unwrap().skipped.is_some()).collect();
    // 1,000 times 2¹⁵ overflows until the scale is 2⁶.
    assert_eq!(skips, [[true; 9].as_slice(), &[false; 3]].concat());
    assert!((agreed(&plain)[0] + 0.003).abs() < 1e-6);

    let folder = tempfile::tempdir().unwrap();
    let mut weights = Vec::new();
    for _ in 0..2 {
        let mut trainer = in_f16(Sgd::new(1e-6), &fresh::<1>());
        let mut checkpoints = Checkpoints::new(folder.path());
        checkpoints.resume::<_, ()>(&mut trainer).unwrap();
        (0..6).for_each(|_| drop(trainer.step_deferred(&batch, mean_product).unwrap()));
        trainer.finish_step().unwrap();
        checkpoints.save(&trainer, &()).and_then(|()| checkpoints.wait()).unwrap();
        weights = agreed(&trainer);
    }
    assert_eq!(weights, agreed(&plain));
}

#[test]
fn a_loss_that_is_not_finite_is_not_blamed_on_the_scale() {
    let mut trainer = in_f16(Sgd::new(0.1), &fresh::<1>());
    let outcomes: Vec<_> = (0..5).map(|_| trainer.step(&rows_of(f32::NAN), mean_product)).collect();
    assert_eq!(outcomes[4].as_ref().unwrap_err().kind(), ErrorKind::NonFinite);
}
