//! Reaching into a trainer: edits, hooks, joined steps and several models.

use std::collections::BTreeMap;

use consort::faults::Fault;
use consort::nn::{Linear, Module};
use consort::train::{AdamW, Checkpoints, DataParallel, Optimizer, ParamGroup, Sgd, Shard, Sharding};
use consort::{CrossEntropyOptions, DType, Device, Error, ErrorKind, Tensor};

use crate::equivalence::Language;
use crate::harness::*;
use crate::training::*;

pub(crate) type Layers = Vec<Linear>;

fn shard_loss(model: &Layers, shard: &Shard<Rows>) -> Tensor {
    loss(model, shard)
}

fn plain_loss(model: &[Linear], (x, labels): &Rows) -> Tensor {
    model[1].forward(&model[0].forward(x).tanh()).cross_entropy(labels)
}

#[test]
fn an_edit_reaches_every_replica_and_keeps_the_optimizers_state() {
    let devices = fresh::<3>();
    let edit = |model: &mut Layers, step: usize| {
        match step {
            0 => model[0].freeze(),
            2 => model.unfreeze(),
            3 => model[1] = classifier(devices[0]).remove(1),
            _ => {
                return model
                    .map_parameters(|name, x| if name.ends_with("bias") { x.clone() } else { x.clamp(-0.2, 0.2) });
            }
        }
        Ok(())
    };
    let backbone = ParamGroup::new(|name| name.starts_with("0.")).learning_rate_factor(0.1);
    let mut optimizer = Optimizer::new(AdamW::new(0.01)).group(backbone);
    let mut trainer = DataParallel::new(classifier(devices[0]), optimizer.clone(), &devices).unwrap();
    let mut model = classifier(devices[0]);
    let mut numbers = Vec::new();
    for step in 0..6 {
        let batch = rows(7 + step, devices[0]);
        trainer.edit_model(|model| edit(model, step)).and(edit(&mut model, step)).unwrap();
        numbers.extend(trainer.step_deferred(&batch, shard_loss).unwrap().map(|step| step.number));
        let grads = plain_loss(&model, &batch).backward().unwrap();
        optimizer.step(&mut model, &grads).unwrap();
    }
    numbers.extend(trainer.finish_step().unwrap().map(|step| step.number));
    assert_eq!(numbers, [1, 2, 3, 4, 5, 6]);
    assert_close(&agreed(&trainer), &state(&model));
}

#[test]
fn an_edit_that_fails_anywhere_changes_nothing() {
    let devices = fresh::<2>();
    let mut trainer = trainer(&devices);
    let before = agreed(&trainer);
    let halve = |model: &mut Layers| model.map_parameters(|_, x| x / 2);
    let refusal = trainer.edit_model(|model| halve(model).and(Err::<(), _>(Error::new(ErrorKind::Invalid, "no"))));
    assert_mentions(refusal.unwrap_err(), &["no"]);
    assert_mentions(trainer.edit_model(|model| model.map_parameters(|_, x| x.sum_all())).unwrap_err(), &["0.weight"]);
    let fault = Fault::fail("no room").inject(devices[1]);
    assert_mentions(trainer.edit_model(halve).unwrap_err(), &["no room"]);
    drop(fault);
    assert_eq!(agreed(&trainer), before);

    let mut trainer = trainer.elastic(true);
    let _fault = Fault::lose_device().inject(devices[0]);
    (-vector(&[1.0], devices[0])).wait().unwrap_err();
    trainer.edit_model(halve).unwrap();
    assert_eq!((trainer.devices(), agreed(&trainer)[0]), (&devices[1..], before[0] / 2.0));
}

#[test]
fn a_frozen_parameter_that_was_edited_stays_in_every_later_checkpoint() {
    let (folder, [device]) = (tempfile::tempdir().unwrap(), fresh());
    let run = |edits: bool| {
        let mut trainer = trainer(&[device]);
        let mut model = trainer.model().clone();
        model[0].freeze();
        trainer = DataParallel::new(model, Sgd::new(0.1), &[device]).unwrap();
        let mut checkpoints = Checkpoints::new(folder.path()).trainable_only();
        checkpoints.resume::<_, ()>(&mut trainer).unwrap();
        if edits {
            trainer.edit_model(|model| model[0].map_parameters(|_, x| x * 2)).unwrap();
        }
        checkpoints.save(&trainer, &()).unwrap();
        agreed(&trainer)
    };
    assert_eq!(
        [run(false), run(true), run(false), run(false)].map(|state| state[0] / run(false)[0]),
        [0.5, 1.0, 1.0, 1.0]
    );
}

#[test]
fn a_hook_sees_the_whole_batchs_gradients_and_what_it_leaves_is_clipped_and_applied() {
    let devices = fresh::<3>();
    let optimizer = || Optimizer::new(Sgd::new(0.1).weight_decay(0.5)).clip_norm(0.3);
    let mut trainer = DataParallel::new(classifier(devices[0]), optimizer(), &devices).unwrap();
    let (x, labels) = rows(9, devices[0]);
    // With ignored labels the sums are not yet the mean's gradients.
    let batch = (x, labels.slice_assign(..4, &Tensor::full([], -100, DType::I64, devices[0])));

    let mut model = classifier(devices[0]);
    model[1].bias.freeze();
    let mut grads = plain_loss(&model, &batch).backward().unwrap();
    let want = grads.get(&model[0].weight).unwrap().clone();
    grads.set(&model[0].weight, &want * -3).unwrap();
    assert_mentions(grads.set(&model[0].weight, want.slice(0)).unwrap_err(), &["must be [8, 5]"]);
    optimizer().step(&mut model, &grads).unwrap();

    let mut calls = 0;
    let hook = |grads: &mut BTreeMap<String, Tensor>| {
        calls += 1;
        assert_close(&floats(&grads["0.weight"]), &floats(&want));
        grads.entry("0.weight".into()).and_modify(|grad| *grad *= -3);
        grads.remove("1.bias");
        Ok(())
    };
    trainer.with_gradients(hook).step(&batch, shard_loss).unwrap();
    assert_eq!(calls, 1);
    assert_close(&agreed(&trainer), &state(&model));
}

#[test]
fn a_hook_sees_unscaled_gradients_and_can_mend_or_spoil_them() {
    let devices = fresh::<2>();
    let batch = rows(6, devices[0]);
    let mut trainer = trainer(&devices).compute_dtype(DType::F16).unwrap();
    let half = |model: &Layers, shard: &Shard<Rows>| {
        plain_loss(model, &(shard.batch.0.cast(shard.dtype), shard.batch.1.clone()))
    };
    let model = classifier(devices[0]);
    let want = plain_loss(&model, &batch).backward().unwrap().get(&model[1].weight).unwrap().clone();
    let before = agreed(&trainer);
    let mut change = |name: &str, new: &dyn Fn(&Tensor) -> Tensor| {
        let hook = |grads: &mut BTreeMap<String, Tensor>| {
            assert!(floats(&(&grads["1.weight"] - &want).abs().amax_all())[0] < 2e-3);
            grads.insert(name.into(), new(&grads["1.weight"]));
            Ok(())
        };
        trainer.with_gradients(hook).step(&batch, half)
    };
    assert_mentions(change("1.weight", &|grad| grad / 0).unwrap().skipped.unwrap(), &["1.weight"]);
    assert_mentions(change("1.weight", &Tensor::sum_all).unwrap_err(), &["1.weight", "not [3, 8]"]);
    assert_mentions(change("1.wieght", &Tensor::clone).unwrap_err(), &["1.wieght"]);
    assert_mentions(change("1.weight", &|grad| grad.matmul(grad)).unwrap_err(), &["matmul"]);
    assert_eq!(agreed(&trainer), before);

    let clip = |grads: &mut BTreeMap<String, Tensor>| {
        grads.values_mut().for_each(|grad| *grad = grad.sign());
        Ok(())
    };
    let overflowed =
        trainer.with_gradients(clip).step(&batch, |model, shard| half(model, shard).cast(DType::F32) * 1e4);
    assert_mentions(overflowed.unwrap().skipped.unwrap(), &["scale is halved"]);
    let clear = |grads: &mut BTreeMap<String, Tensor>| {
        grads.clear();
        Ok(())
    };
    trainer.with_gradients(clear).step(&batch, half).unwrap();
    assert_eq!(agreed(&trainer), before);

    let mut trainer = self::trainer(&devices);
    let mend = |grads: &mut BTreeMap<String, Tensor>| {
        grads.values_mut().for_each(|grad| *grad = grad.masked_fill(&grad.isnan(), 0));
        Ok(())
    };
    let step = trainer.with_gradients(mend).step(&batch, |model, shard| loss(model, shard) * f32::NAN).unwrap();
    assert!(step.skipped.is_none() && agreed(&trainer).iter().all(|x| x.is_finite()));
}

pub(crate) fn embed(model: &Layers, shard: &Shard<Rows>) -> Rows {
    (model[0].forward(&shard.batch.0.cast(shard.dtype)).tanh().dropout(0.2), shard.batch.1.clone())
}

/// It mixes the rows, uses parameters that the forward pass uses too and others, and draws numbers.
pub(crate) fn whole_loss(model: &Layers, (embedded, labels): &Rows) -> Tensor {
    let mixed = embedded.linear(embedded, None).softmax(1).matmul(embedded).dropout(0.2);
    model[1].forward(&mixed).cast(DType::F32).cross_entropy(labels) + model[0].weight.cast(DType::F32).pow(2).mean_all()
}

#[test]
fn a_joined_step_follows_one_device_with_any_shards() {
    let run = |devices: &[Device], sharding: Sharding, defers: bool| {
        let trainer = DataParallel::new(classifier(devices[0]), Sgd::new(0.5), devices).unwrap();
        let mut trainer = trainer.sharding(sharding).unwrap();
        let mut steps = Vec::new();
        for batch in [9, 1, 2, 14].map(|count| rows(count, devices[0])) {
            match defers {
                true => steps.extend(trainer.step_joined_deferred(&batch, embed, whole_loss).unwrap()),
                false => steps.push(trainer.step_joined(&batch, embed, whole_loss).unwrap()),
            }
        }
        steps.extend(trainer.finish_step().unwrap());
        steps.iter().map(|step| step.loss).chain(agreed(&trainer)).collect::<Vec<f32>>()
    };
    let want = run(&fresh::<1>(), Sharding::Even, false);
    assert_close(&run(&fresh::<3>(), Sharding::Even, true), &want);
    assert_close(&run(&fresh::<3>(), Sharding::Weighted(vec![0.01, 2.0, 1.0]), false), &want);
}

#[test]
fn a_joined_step_is_a_plain_one_if_its_loss_is_and_scales_in_f16() {
    for (dtype, tolerance) in [(DType::F32, 1e-6), (DType::F16, 2e-3)] {
        let devices = fresh::<2>();
        let batch = rows(7, devices[0]);
        let [mut joined, mut plain] = [(); 2].map(|()| {
            DataParallel::new(classifier(devices[0]), Sgd::new(1.0), &devices).unwrap().compute_dtype(dtype).unwrap()
        });
        let head = |model: &Layers, (x, labels): &Rows| model[1].forward(x).cast(DType::F32).cross_entropy(labels);
        assert!(joined.step_joined(&batch, embed, head).unwrap().skipped.is_none());
        plain.step(&batch, |model, shard| head(model, &embed(model, shard))).unwrap();
        assert!(agreed(&joined).iter().zip(agreed(&plain)).all(|(a, b)| (a - b).abs() < tolerance), "{dtype}");
    }
}

#[test]
fn a_joined_step_that_fails_changes_nothing_and_an_elastic_one_goes_on() {
    let devices = fresh::<3>();
    let batch = rows(7, Device::Cpu(0));
    let mut trainer = trainer(&devices).elastic(true);
    let before = agreed(&trainer);
    let pooled = |model: &Layers, shard: &Shard<Rows>| embed(model, shard).0.sum_keepdim(0);
    assert_mentions(trainer.step_joined(&batch, pooled, |_, x| x.sum_all()).unwrap_err(), &["each of 3 rows"]);
    assert_mentions(trainer.step_joined(&batch, embed, |_, (x, _)| x.clone()).unwrap_err(), &["one value"]);
    assert_mentions(
        trainer.step_joined(&batch, embed, |_, (x, _)| x.detach().sum_all()).unwrap_err(),
        &["no parameter"],
    );
    assert_mentions(trainer.step_joined(&batch, embed, |_, (x, y)| x.cross_entropy(&(y + 8))).unwrap_err(), &["label"]);
    assert_eq!(agreed(&trainer), before);

    let _fault = Fault::lose_device().on("softmax").inject(devices[0]);
    let [got, want] = [&mut trainer, &mut self::trainer(&fresh::<1>())]
        .map(|own| own.step_joined(&batch, embed, whole_loss).unwrap());
    assert_close(&[got.loss, trainer.devices().len() as f32], &[want.loss, 2.0]);
}

#[test]
fn class_weights_smoothing_and_a_gradient_penalty_follow_one_device() {
    let weighted = |smoothing: f64| {
        move |model: &Layers, shard: &Shard<Rows>| {
            let weights = vector(&[if smoothing > 0.0 { 0.5 } else { 0.0 }, 1.0, 5.0], shard.device);
            let options = CrossEntropyOptions::default().label_smoothing(smoothing);
            Ok(model[1].forward(&model[0].forward(&shard.batch.0)).cross_entropy_weighted(
                &shard.batch.1,
                &weights,
                options,
            ))
        }
    };
    let penalty = |model: &Layers, shard: &Shard<Rows>| {
        let x = shard.batch.0.requires_grad();
        let [slope] = model[1].forward(&model[0].forward(&x).gelu()).sum_all().grad([&x])?;
        Ok(slope.vector_norm(2.0, 1).mean_all())
    };
    type Closure<'a> = &'a dyn Fn(&Layers, &Shard<Rows>) -> consort::Result<Tensor>;
    for closure in [&weighted(0.0) as Closure, &weighted(0.2), &penalty] {
        let [want, got] = [&fresh::<1>()[..], &fresh::<3>()].map(|devices| {
            let mut trainer = DataParallel::new(classifier(devices[0]), Sgd::new(0.5), devices).unwrap();
            // The first shard has only ignored labels, and the second only those of the lightest class.
            let batch = (rows(6, devices[0]).0, Tensor::from_vec(vec![-100i64, -100, 0, 0, 1, 2], [6], devices[0]));
            let step = trainer.step(&batch, closure).unwrap();
            assert!(step.skipped.is_none());
            [vec![step.loss], agreed(&trainer)].concat()
        });
        assert_close(&got, &want);
    }
}

#[test]
fn a_snapshot_is_frozen_on_any_device_and_a_steps_error_names_its_layer() {
    let [first, second, other] = fresh();
    let mut trainer = Language::trainer(&[first, second]);
    for device in [second, other] {
        let snapshot = trainer.snapshot(device);
        assert!(snapshot.parameters().iter().all(|(_, param)| param.is_frozen() && param.device() == device));
        assert_eq!(state(&snapshot), agreed(&trainer));
    }
    let (tokens, labels) = Language::batch(4, 0);
    trainer.step(&(tokens.clone(), labels.clone()), Language::loss).unwrap();
    // The table is tied to the head, and the error is the table's.
    assert_eq!(trainer.step(&(tokens + 2200, labels), Language::loss).unwrap_err().module(), Some("table"));
}
