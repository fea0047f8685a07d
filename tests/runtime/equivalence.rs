//! Several devices follow one, whatever the step does.

use std::time::Duration;

use consort::faults::Fault;
use consort::nn::{BatchNorm2d, Embedding, Linear, Param};
use consort::train::{AdamW, DataParallel, Loss, Optimizer, ParamGroup, Schedule, Sgd, Shard, Sharding};
use consort::{DType, Device, ErrorKind, Generator, Tensor, get_client, module};

use crate::harness::*;
use crate::training::*;

/// A tied table that is large enough to travel alone and in pieces, dropout, and a head that is never used.
#[derive(Clone)]
pub(crate) struct Language {
    table: Embedding,
    mixer: Linear,
    head: Linear,
    idle: Linear,
}

module!(Language { table, mixer, head, idle });

impl Language {
    pub(crate) fn new(device: Device) -> Self {
        get_client(device).unwrap().seed(3);
        let table = Embedding::new(2200, 32, device);
        let head = Linear::from_weights(table.weight.clone(), None);
        Self { table, mixer: Linear::new(32, 32, device), head, idle: Linear::new(2, 2, device) }
    }

    pub(crate) fn loss(&self, shard: &Shard<Rows>) -> Loss {
        let (tokens, labels) = &shard.batch;
        let logits = self.head.forward(&self.mixer.forward(&self.table.forward(tokens)).tanh().dropout(0.3));
        Loss::counted(logits.cast(DType::F32).cross_entropy(labels), &labels.ne(-100).sum_all())
    }

    /// The first third of the labels are ignored.
    pub(crate) fn batch(rows: usize, step: u64) -> Rows {
        let [tokens, labels] =
            [0, 1].map(|part| Generator::new(2 * step + part).randint(0..2200, [rows], Device::Cpu(0)));
        (tokens, labels.masked_fill(&Tensor::arange(0, rows, 1, Device::Cpu(0)).lt(rows / 3), -100))
    }

    pub(crate) fn trainer(devices: &[Device]) -> DataParallel<Self> {
        let optimizer = Optimizer::new(AdamW::new(0.01).eps(1e-3))
            .group(ParamGroup::new(|name| name.ends_with("bias")).weight_decay(0.0).learning_rate_factor(2.0))
            .schedule(Schedule::default().warmup(2).cosine(10, 0.1))
            .clip_norm(0.5);
        DataParallel::new(Self::new(devices[0]), optimizer, devices).unwrap()
    }
}

#[test]
fn any_devices_shards_and_accumulation_follow_one_device() {
    let run = |devices: &[Device], sharding, parts: usize| {
        let mut trainer = Language::trainer(devices).sharding(sharding).unwrap();
        let mut trace = Vec::new();
        for (step, rows) in [13, 1, 4, 9, 2].into_iter().enumerate() {
            let (tokens, labels) = Language::batch(rows, step as u64);
            let batches: Vec<Rows> = tokens.chunk(parts, 0).into_iter().zip(labels.chunk(parts, 0)).collect();
            let report = trainer.step_accumulating(&batches, Language::loss).unwrap();
            assert!(report.grad_norm.unwrap() > 0.5 && report.number == step as u64 + 1, "{report:?}");
            trace.extend([report.loss / 10.0, report.weight as f32, report.grad_norm.unwrap() as f32 / 100.0]);
        }
        assert_eq!(state(&trainer.model().idle), state(&Language::new(devices[0]).idle));
        [trace, agreed(&trainer)].concat()
    };
    let want = run(&fresh::<1>(), Sharding::Even, 1);
    assert_close(&run(&fresh::<1>(), Sharding::Even, 3), &want);
    assert_close(&run(&fresh::<5>(), Sharding::Even, 1), &want);
    assert_close(&run(&fresh::<3>(), Sharding::Weighted(vec![1.0, 7.0, 0.01]), 2), &want);
    assert_close(&run(&fresh::<2>(), Sharding::Measured, 4), &want);
}

#[test]
fn a_last_row_over_four_devices_counts_once() {
    let devices = fresh::<4>();
    let mut trainer = DataParallel::new(Param::new(vector(&[0.0], devices[0])), Sgd::new(1.0), &devices).unwrap();
    let report = trainer.step(&vector(&[5.0], devices[0]), |w, shard| (w * &shard.batch).mean_all()).unwrap();
    assert_eq!((report.weight, report.slowest, agreed(&trainer)), (1.0, devices[0], vec![-5.0]));
}

#[test]
fn shards_of_one_and_three_rows_give_the_mean_as_devices_and_as_accumulation() {
    let trainer =
        |devices: &[Device]| DataParallel::new(Param::new(vector(&[0.0], devices[0])), Sgd::new(1.0), devices).unwrap();
    let (mut two, mut one) =
        (trainer(&fresh::<2>()).sharding(Sharding::Weighted(vec![1.0, 3.0])).unwrap(), trainer(&fresh::<1>()));
    let (x, mut seen) = (vector(&[1.0, 3.0, 3.0, 3.0], Device::Cpu(0)), Vec::new());
    let mut loss = |w: &Param, shard: &Shard<Tensor>| {
        seen.push((shard.first_row, shard.rows));
        (w * &shard.batch).mean_all()
    };
    two.step(&x, &mut loss).unwrap();
    one.step_accumulating(&x.split_sizes(&[1, 3], 0), &mut loss).unwrap();
    assert_eq!((agreed(&two), agreed(&one), seen), (vec![-2.5], vec![-2.5], [(0, 1), (1, 3)].repeat(2)));
}

#[test]
fn a_head_is_updated_only_in_steps_that_use_it_on_some_replica_or_micro_step() {
    let devices = fresh::<2>();
    let heads = || [0, 1].map(|_| Param::new(vector(&[1.0], devices[0])));
    let mut trainer = DataParallel::new(heads(), AdamW::new(0.1).weight_decay(0.5), &devices).unwrap();
    let (x, first_update) = (vector(&[1.0, 1.0], devices[0]), 1.0 - 0.1 * 0.5 - 0.1);
    trainer.step(&x, |heads, shard| (&heads[0] * &shard.batch).mean_all()).unwrap();
    assert_close(&agreed(&trainer), &[first_update, 1.0]);
    // Its first update is a whole step of the learning rate, so its moments and their count were untouched too.
    trainer.step(&x, |heads, shard| (&heads[shard.first_row] * &shard.batch).mean_all()).unwrap();
    assert_close(&agreed(&trainer)[1..], &[first_update]);

    let mut trainer = DataParallel::new(heads(), Sgd::new(1.0), &devices).unwrap();
    trainer
        .step_accumulating(&[x.clone(), x * 3], |heads, shard| (&heads[shard.first_row / 2] * &shard.batch).mean_all())
        .unwrap();
    assert_eq!(agreed(&trainer), [0.5, -0.5]);
}

#[test]
fn clipping_is_by_the_global_norm_even_when_its_square_overflows() {
    let devices = fresh::<2>();
    for (grads, want) in [([vec![3.0], vec![4.0]], vec![-0.6, -0.8]), ([vec![1e20; 99], vec![1e20]], vec![-0.1; 100])] {
        let mut model = grads.each_ref().map(|grad| Param::new(Tensor::zeros([grad.len()], DType::F32, devices[0])));
        let loss = |model: &[Param; 2], device| {
            (0..2).map(|i| (&model[i] * vector(&grads[i], device)).sum_all()).reduce(|a, b| a + b).unwrap()
        };
        let mut optimizer = Optimizer::new(Sgd::new(1.0)).clip_norm(1.0);
        let mut trainer = DataParallel::new(model.clone(), optimizer.clone(), &devices).unwrap();
        trainer.step(&vector(&[0.0; 2], devices[0]), |model, shard| loss(model, shard.device)).unwrap();
        assert_close(&agreed(&trainer), &want);
        let alone = loss(&model, devices[0]).backward().unwrap();
        optimizer.step(&mut model, &alone).unwrap();
        assert_close(&state(&model), &want);
    }
}

#[test]
fn a_step_with_a_gradient_that_is_not_finite_is_skipped_everywhere_and_several_are_an_error() {
    for optimizer in [Optimizer::new(AdamW::new(0.1)), Optimizer::new(AdamW::new(0.1)).clip_norm(1.0)] {
        let devices = fresh::<2>();
        let trainer =
            || DataParallel::new(BatchNorm2d::new(1, devices[0]), optimizer.clone(), &devices).unwrap().skip_limit(3);
        let (mut troubled, mut calm) = (trainer(), trainer());
        let step = |trainer: &mut DataParallel<BatchNorm2d>, second_scale: f32| {
            let batch = (
                vector(&[1.0, 2.0, 3.0, 5.0], devices[0]).reshape([2, 1, 1, 2]),
                vector(&[1.0, second_scale], devices[0]),
            );
            trainer.step(&batch, |norm, shard| {
                norm.forward(&shard.batch.0).pow(2).mean_all() + &norm.bias * &shard.batch.1
            })
        };
        for poison in [f32::INFINITY, f32::NAN] {
            for _ in 0..2 {
                assert_mentions(
                    step(&mut troubled, poison).unwrap().skipped.unwrap(),
                    &["the gradient of bias is not finite"],
                );
            }
            assert_eq!(
                (step(&mut troubled, 1.0).unwrap().skipped, step(&mut calm, 1.0).unwrap().skipped),
                (None, None)
            );
            assert_eq!(agreed(&troubled), agreed(&calm));
        }
        let error = (0..3).try_for_each(|_| step(&mut troubled, f32::NAN).map(drop)).unwrap_err();
        assert_eq!((error.kind(), troubled.steps(), agreed(&troubled)), (ErrorKind::NonFinite, 9, agreed(&calm)));
        assert_mentions(error, &["bias", "3 in a row"]);
    }
}

#[test]
fn a_batch_too_large_for_memory_leaves_no_trace() {
    let (mut troubled, mut calm, batch) = (trainer(&fresh::<2>()), trainer(&fresh::<2>()), rows(4, Device::Cpu(0)));
    let huge = (batch.0.narrow(0, 0, 1).expand([1usize << 45, 5]), batch.1.narrow(0, 0, 1).expand([1usize << 45]));
    assert_eq!(step(&mut troubled, &huge).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(step(&mut troubled, &batch).unwrap(), step(&mut calm, &batch).unwrap());
    assert_eq!(agreed(&troubled), agreed(&calm));
}

#[test]
fn schedules_and_groups_set_each_parameters_rate() {
    let device = Device::Cpu(0);
    let model = [0, 1].map(|_| Param::new(vector(&[0.0], device)));
    let optimizer = |name: &'static str| {
        let group = ParamGroup::new(move |other| other == name).learning_rate_factor(0.5);
        Optimizer::new(Sgd::new(8.0)).schedule(Schedule::default().warmup(2).cosine(4, 0.25)).group(group)
    };
    let step = |trainer: &mut DataParallel<[Param; 2]>| {
        trainer.step(&vector(&[1.0], device), |model, _| &model[0] + &model[1])
    };
    let mut trainer = DataParallel::new(model.clone(), optimizer("1"), &[device]).unwrap();
    assert_close(&[(); 6].map(|()| step(&mut trainer).unwrap().learning_rate as f32), &[4.0, 8.0, 8.0, 5.0, 2.0, 2.0]);
    assert_close(&agreed(&trainer), &[-29.0, -14.5]);
    let mut mistyped = DataParallel::new(model, optimizer("one"), &[device]).unwrap();
    assert_mentions(step(&mut mistyped).unwrap_err(), &["group 1 has none"]);
}

#[test]
fn master_weights_keep_updates_that_bf16_would_lose() {
    let devices = fresh::<2>();
    let trainer = DataParallel::new(Param::new(vector(&[1.0], devices[0])), Sgd::new(1.0 / 4096.0), &devices).unwrap();
    let (mut trainer, x) = (trainer.compute_dtype(DType::BF16).unwrap(), vector(&[1.0, 1.0], devices[0]));
    for _ in 0..3 {
        let loss = |w: &Param, shard: &Shard<Tensor>| {
            assert_eq!((w.dtype(), shard.dtype), (DType::BF16, DType::BF16));
            (w * shard.batch.cast(shard.dtype)).mean_all()
        };
        assert_eq!(trainer.step(&x, loss).unwrap().loss, 1.0);
    }
    assert_eq!((trainer.model().dtype(), agreed(&trainer)), (DType::F32, vec![1.0 - 3.0 / 4096.0]));

    let trainer = DataParallel::new(BatchNorm2d::new(1, devices[0]), Sgd::new(0.1), &devices).unwrap();
    let (mut trainer, images) =
        (trainer.compute_dtype(DType::BF16).unwrap(), vector(&[0.0, 0.0, 10.0, 10.0], devices[0]));
    trainer
        .step(&images.reshape([2, 1, 1, 2]), |norm, shard| norm.forward(&shard.batch.cast(shard.dtype)).mean_all())
        .unwrap();
    assert_close(&floats(&trainer.model().running_mean.get()), &[0.5]);
}

#[test]
fn measured_shards_move_away_from_a_slow_device() {
    let devices = fresh::<2>();
    let _slow = Fault::delay(Duration::from_millis(100)).on("tanh").inject(devices[1]);
    let (mut trainer, batch) = (trainer(&devices).sharding(Sharding::Measured).unwrap(), rows(64, devices[0]));
    let mut step = || {
        let mut slow_rows = 0;
        let counting = |model: &Vec<Linear>, shard: &Shard<Rows>| {
            slow_rows += if shard.device == devices[1] { shard.rows } else { 0 };
            loss(model, shard)
        };
        (trainer.step(&batch, counting).unwrap().slowest, slow_rows)
    };
    assert_eq!(step(), (devices[1], 32));
    assert!((0..10).any(|_| step().1 < 8));
}

#[test]
fn a_large_gradient_leaves_before_the_backward_pass_has_ended() {
    watched(|| {
        let devices = fresh::<2>();
        let model = vec![Linear::new(5, 300, devices[0]), Linear::new(300, 300, devices[0])];
        let (mut trainer, batch) =
            (DataParallel::new(model, Sgd::new(0.1), &devices).unwrap(), rows(4, Device::Cpu(0)));
        // Both replicas stop at the gradient of `tanh`, which lies between the layers. Two uploads come before.
        let stalls = devices.map(|device| Fault::stall().on("tanh").after(1).inject(device));
        let sent = Fault::delay(Duration::ZERO).on("to").after(2).inject(devices[1]);
        std::thread::scope(|threads| {
            threads.spawn(|| step(&mut trainer, &batch).unwrap());
            wait_until(|| stalls.iter().all(|stall| stall.strikes() == 1));
            let early = sent.strikes();
            drop(stalls);
            assert!(early > 0);
        });
    });
}
