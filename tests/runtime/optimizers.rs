//! Optimizers that are written in tensor operations, schedules, and averages of weights.

use consort::faults::Fault;
use consort::nn::{BatchNorm1d, Linear, Module, Param};
use consort::train::{
    AdamW, Algorithm, Checkpoints, DataParallel, Ema, Optimizer, ParamGroup, RmsProp, Schedule, Sgd, Update,
};
use consort::{DType, Device, Error, ErrorKind, Result, Tensor};

use crate::harness::*;
use crate::training::*;

/// SGD with a momentum of a half. It also keeps the weights from before the step, and a number that it never changes.
#[derive(Debug)]
struct Own(fn(&Update, Tensor) -> Result<Tensor>);

const PLAIN: Own = Own(|_, new| Ok(new));

impl Algorithm for Own {
    fn name(&self) -> &str {
        "Own"
    }

    fn learning_rate(&self) -> f64 {
        0.1
    }

    fn initial_state(&self, weights: &Tensor) -> Vec<Tensor> {
        vec![weights.zeros_like(), weights.clone(), weights.sum_all()]
    }

    fn update(&self, update: &Update, state: &mut [Tensor]) -> Result<Tensor> {
        state[0] = &state[0] * 0.5 + &update.grad + &update.weights * update.weight_decay;
        state[1] = update.weights.clone();
        (self.0)(update, &state[1] - &state[0] * update.learning_rate)
    }
}

fn tuned(optimizer: impl Into<Optimizer>) -> Optimizer {
    let biases = ParamGroup::new(|name| name.ends_with("bias")).weight_decay(0.2).learning_rate_factor(2.0);
    optimizer.into().group(biases).schedule(Schedule::default().linear(8, 0.2)).clip_norm(0.2)
}

fn trained(devices: &[Device], optimizer: Optimizer, steps: usize) -> DataParallel<Vec<Linear>> {
    let mut trainer = DataParallel::new(classifier(devices[0]), optimizer, devices).unwrap();
    (0..steps).for_each(|number| _ = step(&mut trainer, &rows(5 + number, Device::Cpu(0))).unwrap());
    trainer
}

#[test]
fn rms_prop_takes_the_steps_of_pytorch_on_every_engine() {
    // Four steps on sum(w³) from [1, -2, 0.5].
    let full = RmsProp::new(0.01).momentum(0.5).centered(true).weight_decay(0.1).alpha(0.9);
    for device in engines() {
        for (settings, want) in
            [(RmsProp::new(0.01), [0.749309, -2.292033, 0.279452]), (full, [0.844598, -2.164974, 0.351447])]
        {
            let mut optimizer = Optimizer::new(settings);
            let mut weights = Param::new(vector(&[1.0, -2.0, 0.5], device));
            for _ in 0..4 {
                let grads = weights.pow(3).sum_all().backward().unwrap();
                optimizer.step(&mut weights, &grads).unwrap();
            }
            assert_close(&floats(&weights), &want);
        }
    }
    let refusal =
        DataParallel::new(classifier(fresh::<1>()[0]), RmsProp::new(0.1).alpha(2.0), &fresh::<1>()).unwrap_err();
    assert_mentions(refusal, &["alpha"]);
}

#[test]
fn an_own_algorithm_follows_ours_and_skips_what_is_not_finite_on_every_engine() {
    alone(&[], || {
        let want = agreed(&trained(&fresh::<1>(), tuned(Sgd::new(0.1).momentum(0.5)), 4));
        let last_layer = || ParamGroup::new(|name| name.starts_with('1')).algorithm(PLAIN);
        for devices in engines().into_iter().map(|device| vec![device]).chain([fresh::<3>().into()]) {
            for optimizer in [tuned(PLAIN), tuned(Sgd::new(0.1).momentum(0.5)).group(last_layer())] {
                let mut trainer = trained(&devices, optimizer, 3);
                let batch = rows(8, Device::Cpu(0));
                assert!(trainer.step(&batch, |model, shard| loss(model, shard) * f32::NAN).unwrap().skipped.is_some());
                step(&mut trainer, &batch).unwrap();
                assert_close(&agreed(&trainer), &want);
            }
        }
    });
}

#[test]
fn a_mistake_in_one_parameters_update_changes_none() {
    fn strikes(update: &Update) -> bool {
        update.name == "1.weight" && update.step == 2 && update.learning_rate > 0.5
    }
    let mistakes: [(Own, &str); 4] = [
        (
            Own(|update, new| if strikes(update) { Err(Error::new(ErrorKind::Invalid, "refused")) } else { Ok(new) }),
            "refused",
        ),
        (Own(|update, new| if strikes(update) { panic!("on purpose") } else { Ok(new) }), "on purpose"),
        (Own(|update, new| Ok(if strikes(update) { new.slice(0) } else { new })), "[8] on"),
        (
            Own(|update, new| {
                Ok(if strikes(update) { new.index_select(0, &Tensor::arange(1, 4, 1, new.device())) } else { new })
            }),
            "index 3",
        ),
    ];
    let want = agreed(&trained(&fresh::<2>(), PLAIN.into(), 2));
    for (algorithm, cause) in mistakes {
        let mut trainer = trained(&fresh::<2>(), algorithm.into(), 1);
        let before = agreed(&trainer);
        trainer.set_learning_rate(1.0);
        assert_mentions(step(&mut trainer, &rows(6, Device::Cpu(0))).unwrap_err(), &[cause]);
        assert_eq!(agreed(&trainer), before);
        trainer.set_learning_rate(0.1);
        step(&mut trainer, &rows(6, Device::Cpu(0))).unwrap();
        assert_eq!(agreed(&trainer), want);
    }
}

#[test]
fn a_failed_step_of_a_plain_optimizer_over_two_devices_can_be_given_again() {
    let devices = fresh::<2>();
    let mut model = devices.map(|device| Param::new(vector(&[1.0, 2.0], device).cast(DType::BF16)));
    let mut optimizer = Optimizer::new(Own(|_, new| Ok(new.abs())));
    let grads = (model[0].sum_all().to(devices[1]) + model[1].sum_all()).backward().unwrap();
    let fault = Fault::fail("no room").on("abs").inject(devices[1]);
    assert_mentions(optimizer.step(&mut model, &grads).unwrap_err(), &["no room"]);
    assert_eq!(state(&model), [1.0, 2.0, 1.0, 2.0]);
    drop(fault);
    optimizer.step(&mut model, &grads).unwrap();
    assert_eq!((state(&model), model[1].dtype()), ([0.8984375, 1.8984375].repeat(2), DType::BF16));
}

#[test]
fn an_own_algorithm_draws_alike_on_every_replica_and_resumes_bit_for_bit() {
    let noisy = || {
        let algorithm = Own(|_, new| Ok(Tensor::randn(new.shape(), new.device()) * 0.01 + new));
        tuned(algorithm).group(ParamGroup::new(|name| name == "0.weight").algorithm(AdamW::new(0.01)))
    };
    let folder = tempfile::tempdir().unwrap();
    let mut first = trained(&fresh::<2>(), noisy(), 2);
    let mut checkpoints = Checkpoints::new(folder.path());
    checkpoints.resume::<_, ()>(&mut first).and(checkpoints.save(&first, &())).unwrap();
    let mut second = trained(&fresh::<2>(), noisy(), 0);
    checkpoints.resume::<_, ()>(&mut second).unwrap();
    let [want, got] =
        [&mut first, &mut second].map(|trainer| (step(trainer, &rows(4, Device::Cpu(0))).unwrap(), agreed(trainer)));
    assert_eq!(got, want);

    let refusal = checkpoints.resume::<_, ()>(&mut trained(&fresh::<1>(), PLAIN.into(), 0)).unwrap_err();
    assert_mentions(refusal, &["0.weight was under AdamW"]);
    let mut moved = trained(
        &fresh::<1>(),
        tuned(PLAIN).group(ParamGroup::new(|name| name == "1.weight").algorithm(AdamW::new(0.01))),
        0,
    );
    checkpoints.resume::<_, ()>(&mut moved).unwrap();
    assert_mentions(step(&mut moved, &rows(4, Device::Cpu(0))).unwrap_err(), &["0.weight has the state of AdamW"]);
}

#[test]
fn schedules_multiply_and_a_bad_factor_is_refused() {
    let schedule = Schedule::default().warmup(2).linear(6, 0.2);
    assert_close(&[0, 1, 2, 4, 6, 9].map(|updates| schedule.factor(updates) as f32), &[0.5, 1.0, 1.0, 0.6, 0.2, 0.2]);
    let optimizer = Optimizer::new(Sgd::new(0.1)).schedule(schedule).schedule_with(|updates| 1.5 - updates as f64);
    let mut trainer = trained(&fresh::<1>(), optimizer, 0);
    let mut rate = || {
        trainer.step(&rows(4, Device::Cpu(0)), |model, shard| loss(model, shard)).map(|step| step.learning_rate as f32)
    };
    assert_close(&[rate().unwrap(), rate().unwrap()], &[0.075, 0.05]);
    assert_mentions(rate().unwrap_err(), &["schedule's factor", "-0.5"]);

    let optimizer = Optimizer::new(Sgd::new(0.1)).schedule_with(|updates| (0.5 - updates as f64).sqrt());
    let mut trainer = trained(&fresh::<1>(), optimizer, 0);
    let mut defer = || trainer.step_deferred(&rows(4, Device::Cpu(0)), |model, shard| loss(model, shard));
    assert_mentions(defer().and_then(|_| defer()).unwrap_err(), &["schedule's factor", "NaN"]);
    assert!(trainer.finish_step().unwrap().is_some() && agreed(&trainer).iter().all(|x| x.is_finite()));
}

#[test]
fn an_average_trails_weights_in_f32_and_copies_buffers_on_every_engine() {
    for device in engines() {
        let tied = Param::new(vector(&[1.0], device).cast(DType::BF16));
        let mut model = (tied.clone(), tied, BatchNorm1d::new(1, device));
        model.2.freeze();
        model.2.bias.set(&vector(&[f32::MIN], device)).unwrap();
        let mut ema = Ema::new(&model);
        let earlier = ema.model().clone();
        model.map_parameters(|name, x| if name == "0" { x + 1 } else { x.clone() }).unwrap();
        model.2.bias.set(&vector(&[3.0], device)).unwrap();
        model.2.running_mean.set(&vector(&[7.0], device));
        (0..2).for_each(|_| ema.update(&model, 0.999).unwrap());
        assert_close(&state(&ema), &[1.001999, 1.001999, 3.0, 0.0, 7.0, 1.0, 1.0]);
        assert_eq!((floats(&earlier.0), ema.model().0.is_frozen()), (vec![1.0], true));

        assert_mentions(ema.update(&model, 1.5).unwrap_err(), &["from 0 to 1"]);
        model.2 = BatchNorm1d::new(2, device);
        assert_mentions(ema.update(&model, 0.5).unwrap_err(), &["shapes"]);
    }
}
