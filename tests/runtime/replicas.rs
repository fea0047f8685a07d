//! What replicas share, and what they must not.

use consort::nn::{Buffer, Param};
use consort::train::{DataParallel, Sgd, Shard};
use consort::{DType, Device, Tensor, module};

use crate::harness::*;
use crate::training::agreed;

#[derive(Clone)]
struct Scaled {
    weight: Param,
    scale: Buffer,
}

module!(Scaled { weight, scale });

fn scaled(devices: &[Device]) -> DataParallel<Scaled> {
    let one = || vector(&[1.0], devices[0]);
    DataParallel::new(Scaled { weight: Param::new(one()), scale: Buffer::new(one()) }, Sgd::new(0.5), devices).unwrap()
}

fn scale_rows(model: &Scaled, shard: &Shard<Tensor>) -> Tensor {
    &shard.batch * &model.weight * model.scale.get()
}

#[test]
fn a_buffer_that_is_set_between_steps_reaches_every_replica() {
    let devices = fresh::<3>();
    let batch = Tensor::ones([6], DType::F32, devices[0]);
    let loss = |model: &Scaled, shard: &Shard<Tensor>| scale_rows(model, shard).mean_all();
    let mut trainer = scaled(&devices);
    trainer.model().scale.set(&vector(&[4.0], devices[0]));
    assert!((trainer.step(&batch, loss).unwrap().loss - 4.0).abs() < 1e-6);
    assert_eq!(agreed(&trainer)[0], 4.0);

    let mut trainer = scaled(&devices);
    trainer.replicas().last().unwrap().scale.set(&vector(&[3.0], devices[0]));
    assert_eq!(floats(&trainer.evaluate(&batch, scale_rows).unwrap()), [3.0; 6]);
    trainer.step_deferred(&batch, loss).unwrap();
    trainer.model().scale.set(&vector(&[0.0], devices[0]));
    trainer.step_deferred(&batch, loss).unwrap();
    assert_eq!(trainer.finish_step().unwrap().unwrap().loss, 0.0);
    assert_eq!(agreed(&trainer)[0], 0.0);
}

/// What `draw` gives in each of two shards of four rows.
fn drawn(draw: fn(&Tensor, Device) -> Tensor) -> Vec<Vec<f32>> {
    let devices = fresh::<2>();
    let weight = Param::new(Tensor::ones([8, 16], DType::F32, devices[0]));
    let mut trainer = DataParallel::new(weight, Sgd::new(0.0), &devices).unwrap();
    let mut draws = Vec::new();
    let loss = |weight: &Param, shard: &Shard<Tensor>| {
        draws.push(floats(&draw(weight, shard.device).detach()));
        weight.sum_all()
    };
    trainer.step(&Tensor::ones([8], DType::F32, devices[0]), loss).unwrap();
    draws
}

#[test]
fn shards_draw_different_masks_wherever_their_rows_are() {
    let draws: [fn(&Tensor, Device) -> Tensor; 5] = [
        |weight, _| weight.narrow(0, 0, 1).expand([4, 16]).dropout(0.5),
        |_, device| Tensor::ones([7, 4, 9], DType::F32, device).dropout(0.5),
        |_, device| Tensor::ones([8, 4, 9], DType::F32, device).dropout(0.5),
        |_, device| Tensor::ones([13, 9], DType::F32, device).dropout(0.5),
        |_, device| Tensor::randn([7, 4, 9], device),
    ];
    for (number, masks) in draws.map(drawn).iter().enumerate() {
        assert_ne!(masks[0], masks[1], "draw {number}");
    }
}

#[test]
fn shards_share_a_draw_that_is_for_the_whole_batch() {
    let draws: [fn(&Tensor, Device) -> Tensor; 3] = [
        |weight, _| weight.dropout(0.5),
        |weight, _| weight.transpose(0, 1).narrow(0, 0, 7).dropout(0.5),
        |_, device| Tensor::rand([], device),
    ];
    for (number, masks) in draws.map(drawn).iter().enumerate() {
        assert_eq!(masks[0], masks[1], "draw {number}");
    }
}
