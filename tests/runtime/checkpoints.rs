//! Saving and resuming.

use std::fs;
use std::path::Path;

use consort::library::safetensors;
use consort::nn::{Buffer, Linear, Module};
use consort::train::{AdamW, Checkpoints, DataLoader, DataParallel, Optimizer, Position, Schedule, Sgd, Shard};
use consort::{DType, Device, Tensor};

use crate::equivalence::Language;
use crate::harness::*;
use crate::training::*;

const FILE: &str = "checkpoint.safetensors";

/// Trains up to a step, from the folder's checkpoint if it has one. Returns the weights.
fn language(folder: &Path, devices: &[Device], until: u64) -> Vec<f32> {
    let (mut trainer, mut checkpoints) = (Language::trainer(devices), Checkpoints::new(folder));
    let resumed: Option<u64> = checkpoints.resume(&mut trainer).unwrap();
    assert_eq!(resumed.unwrap_or(0), trainer.steps());
    while trainer.steps() < until {
        // The data comes from a default generator, so that has to be restored too.
        let batch = (Tensor::randint(0..2200, [9], devices[0]), Tensor::randint(0..2200, [9], devices[0]));
        let step = trainer.step(&batch, Language::loss).unwrap();
        if step.number == 3 {
            trainer.set_learning_rate(0.1 / 3.0);
        }
        checkpoints.save(&trainer, &step.number).unwrap();
    }
    checkpoints.wait().unwrap();
    agreed(&trainer)
}

#[test]
fn five_steps_a_new_process_and_five_more_are_bit_equal_to_ten() {
    if let Some(folder) = role() {
        return drop(language(folder.as_ref(), &fresh::<2>(), 5));
    }
    let [whole, halves, elsewhere] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let (status, output) = rerun(halves.path().to_str().unwrap(), &[]);
    assert!(status.success(), "{output}");
    fs::copy(halves.path().join(FILE), elsewhere.path().join(FILE)).unwrap();
    let want = language(whole.path(), &fresh::<2>(), 10);
    assert_eq!(language(halves.path(), &fresh::<2>(), 10), want);
    assert_close(&language(elsewhere.path(), &fresh::<3>(), 10), &want);
    assert_eq!(fs::read_dir(whole.path()).unwrap().count(), 1);
}

#[test]
fn only_what_is_trainable_need_be_saved() {
    let (folder, [device]) = (tempfile::tempdir().unwrap(), fresh());
    let open = || {
        let mut model = classifier(device);
        model[0].freeze();
        let (mut trainer, mut checkpoints) = (
            DataParallel::new(model, Sgd::new(0.1), &[device]).unwrap(),
            Checkpoints::new(folder.path()).trainable_only(),
        );
        checkpoints.resume::<_, ()>(&mut trainer).unwrap();
        (trainer, checkpoints)
    };
    let (mut trainer, mut checkpoints) = open();
    step(&mut trainer, &rows(4, device)).unwrap();
    checkpoints.save(&trainer, &()).unwrap();
    drop(checkpoints);
    assert!(safetensors::load(folder.path().join(FILE), device).unwrap().keys().eq(["model.1.bias", "model.1.weight"]));
    assert_eq!(agreed(&open().0), agreed(&trainer));
    assert_mentions(
        Checkpoints::new(folder.path()).resume::<_, ()>(&mut self::trainer(&[device])).unwrap_err(),
        &["missing 0.weight"],
    );
}

#[test]
fn a_parameter_that_was_trained_before_it_was_frozen_is_saved() {
    let (folder, [device]) = (tempfile::tempdir().unwrap(), fresh());
    let open = |frozen: Option<usize>| {
        let mut model = trainer(&[device]).model().clone();
        frozen.into_iter().for_each(|layer| model[layer].freeze());
        let mut trainer = DataParallel::new(model, Sgd::new(0.1), &[device]).unwrap();
        let mut checkpoints = Checkpoints::new(folder.path()).trainable_only();
        checkpoints.resume::<_, ()>(&mut trainer).unwrap();
        (trainer, checkpoints)
    };
    let mut weights = Vec::new();
    for frozen in [None, Some(0)] {
        let (mut trainer, mut checkpoints) = open(frozen);
        step(&mut trainer, &rows(4, device)).unwrap();
        checkpoints.save(&trainer, &()).unwrap();
        weights = agreed(&trainer);
    }
    assert_eq!(agreed(&open(Some(0)).0), weights);
}

#[test]
fn what_does_not_fit_is_refused_by_name_and_left_untouched() {
    let (folder, [device]) = (tempfile::tempdir().unwrap(), fresh());
    let (path, mut saved, mut checkpoints) =
        (folder.path().join(FILE), trainer(&[device]), Checkpoints::new(folder.path()));
    assert_mentions(checkpoints.save(&saved, &1).unwrap_err(), &["`resume` before"]);
    assert_eq!(checkpoints.resume::<_, u8>(&mut saved).unwrap(), None);
    step(&mut saved, &rows(4, device)).unwrap();
    checkpoints.save(&saved, &1).and_then(|()| checkpoints.wait()).unwrap();
    if cfg!(unix) {
        assert_mentions(Checkpoints::new(folder.path()).resume::<_, u8>(&mut saved).unwrap_err(), &["another run"]);
    }
    drop(checkpoints);

    let good = fs::read(&path).unwrap();
    let refused = |bytes: &[u8], model: Vec<Linear>, optimizer: Optimizer, cause: &[&str]| {
        fs::write(&path, bytes).unwrap();
        let mut trainer = DataParallel::new(model, optimizer, &[device]).unwrap();
        let before = agreed(&trainer);
        assert_mentions(
            Checkpoints::new(folder.path()).resume::<_, u8>(&mut trainer).unwrap_err(),
            &[&[FILE], cause].concat(),
        );
        assert!(fs::read(&path).unwrap() == bytes && agreed(&trainer) == before && trainer.steps() == 0);
    };
    let (same, adam) = (|| classifier(device), || Optimizer::new(AdamW::new(0.01)));
    let edited = |place: usize, byte: u8| [&good[..place], &[byte], &good[place + 1..]].concat();
    let version = good.windows(11).position(|text| text == br#"version":"1"#).unwrap() + 10;
    refused(
        &good,
        vec![Linear::new(5, 9, device)],
        adam(),
        &["another model", "0.weight is [8, 5]", "unexpected 1.bias"],
    );
    refused(&good, same(), Sgd::new(0.1).into(), &["AdamW, not SGD"]);
    refused(&edited(version, b'3'), same(), adam(), &["version 3", "newer"]);
    refused(&edited(good.len() - 9, !good[good.len() - 9]), same(), adam(), &["damaged"]);
    refused(&good[..good.len() - 1], same(), adam(), &["cut off"]);
    same().save(&path).unwrap();
    refused(&fs::read(&path).unwrap(), same(), adam(), &["not a checkpoint"]);
}

/// The run that the fixtures come from, up to a step. Returns its losses and then its weights.
fn fixture_run(folder: &Path, until: u64) -> Vec<f32> {
    let devices = fresh::<2>();
    let optimizer = Optimizer::new(AdamW::new(0.05)).schedule(Schedule::default().warmup(8));
    let mut trainer = DataParallel::new(classifier(devices[0]), optimizer, &devices).unwrap();
    let (all, mut checkpoints) = (rows(10, devices[0]), Checkpoints::new(folder));
    let collate = move |rows: Vec<usize>, _: &_| {
        let rows = Tensor::from_vec(rows.iter().map(|&row| row as i64).collect(), [rows.len()], devices[0]);
        Ok((all.0.index_select(0, &rows), all.1.index_select(0, &rows)))
    };
    let (mut loader, mut losses) = (DataLoader::new(0..10, 4, collate).unwrap().shuffle(9), Vec::new());
    if let Some(position) = checkpoints.resume::<_, Position>(&mut trainer).unwrap() {
        loader.seek(position).unwrap();
    }
    while trainer.steps() < until {
        let loss = |model: &Vec<Linear>, shard: &Shard<Rows>| {
            model[1].forward(&model[0].forward(&shard.batch.0).dropout(0.2)).cross_entropy(&shard.batch.1)
        };
        losses.push(trainer.step(&loader.next().unwrap().unwrap(), loss).unwrap().loss);
    }
    checkpoints.save(&trainer, &loader.position()).unwrap();
    [losses, agreed(&trainer)].concat()
}

/// The files in `tests/fixtures` are never rewritten: every later release must open them.
#[test]
fn a_checkpoint_of_format_1_resumes_as_it_did_when_it_was_written() {
    let (folder, fixtures) = (tempfile::tempdir().unwrap(), Path::new("tests/fixtures"));
    fs::copy(fixtures.join("checkpoint-1.safetensors"), folder.path().join(FILE)).unwrap();
    let want: Vec<f32> =
        serde_json::from_slice(&fs::read(fixtures.join("checkpoint-1-continued.json")).unwrap()).unwrap();
    assert_close(&fixture_run(folder.path(), 8), &want);
}

/// Saves a value with a new trainer, and gives what another one resumes with.
fn saved_and_resumed<P: serde::Serialize + serde::de::DeserializeOwned>(progress: &P) -> consort::Result<P> {
    let folder = tempfile::tempdir().unwrap();
    let mut trainer = trainer(&fresh::<1>());
    let mut checkpoints = Checkpoints::new(folder.path());
    checkpoints.resume::<_, P>(&mut trainer).unwrap();
    checkpoints.save(&trainer, progress).and_then(|()| checkpoints.wait())?;
    drop(checkpoints);
    Ok(Checkpoints::new(folder.path()).resume(&mut trainer).unwrap().unwrap())
}

#[test]
fn progress_comes_back_bit_for_bit_or_is_refused_when_it_is_saved() {
    assert_eq!(saved_and_resumed(&(3u64, f32::INFINITY)).unwrap(), (3, f32::INFINITY));
    let others = (Some(f64::NEG_INFINITY), u128::MAX, i64::MIN, 'é', Err::<(), _>("x".to_owned()), None::<u8>);
    assert_eq!(saved_and_resumed(&others).unwrap(), others);

    let edges = [-0.0, f64::MIN_POSITIVE / 8.0, f64::MAX, -f64::NAN, f64::from_bits(0x7ff8_0000_0000_0123)];
    let doubles: Vec<f64> = (0..1000).map(|i| 0.001 * 0.99f64.powi(i)).chain(edges).collect();
    let singles: Vec<f32> = doubles.iter().map(|&x| x as f32).collect();
    let (got_doubles, got_singles) = saved_and_resumed(&(doubles.clone(), singles.clone())).unwrap();
    assert!(got_doubles.iter().map(|x| x.to_bits()).eq(doubles.iter().map(|x| x.to_bits())));
    assert!(got_singles.iter().map(|x| x.to_bits()).eq(singles.iter().map(|x| x.to_bits())));

    let document = serde_json::json!({"best": null, "losses": [], "epoch": 3, "rate": 0.1, "name": "a".repeat(10_000)});
    assert_eq!(saved_and_resumed(&document).unwrap(), document);
    let nested = |depth| (0..depth).fold(serde_json::Value::Null, |inner, _| vec![inner].into());
    assert_eq!(saved_and_resumed(&nested(100)).unwrap(), nested(100));
    assert_mentions(saved_and_resumed(&nested(1000)).unwrap_err(), &["cannot save the progress"]);
    assert_mentions(saved_and_resumed(&"\"".repeat(9_000_000)).unwrap_err(), &["limit of 90 MB"]);
}

#[test]
fn another_model_or_weights_that_are_not_finite_never_replace_a_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let devices = fresh::<1>();
    let mut good = trainer(&devices);
    let mut checkpoints = Checkpoints::new(folder.path());
    checkpoints.resume::<_, ()>(&mut good).unwrap();
    checkpoints.save(&good, &()).and_then(|()| checkpoints.wait()).unwrap();
    let before = fs::read(folder.path().join(FILE)).unwrap();

    let edited = |edit: &dyn Fn(&mut Vec<Linear>)| {
        let mut model = good.model().clone();
        edit(&mut model);
        DataParallel::new(model, AdamW::new(0.01), &devices).unwrap()
    };
    let fill = |value: f32| {
        let values = Tensor::full([3, 8], value, DType::F32, devices[0]);
        move |model: &mut Vec<Linear>| model[1].weight.set(&values).unwrap()
    };
    for (other, cause) in [
        (edited(&|model| model[1] = Linear::new(8, 4, devices[0])), ["another model", "1.bias"]),
        (edited(&|model| drop(model.pop())), ["another model", "1.bias"]),
        (trainer(&devices), ["another model", "`resume`"]),
        (edited(&fill(f32::NAN)), ["not finite", "1.weight"]),
        (edited(&fill(f32::NEG_INFINITY)), ["not finite", "1.weight"]),
    ] {
        assert_mentions(checkpoints.save(&other, &()).unwrap_err(), &cause);
        checkpoints.wait().unwrap();
        assert!(fs::read(folder.path().join(FILE)).unwrap() == before);
    }
    // A new trainer may go on with the same model.
    checkpoints.save(&edited(&fill(f32::MAX)), &()).and_then(|()| checkpoints.wait()).unwrap();
}

#[test]
fn a_buffer_may_be_infinite_only_if_it_was_from_the_start() {
    let folder = tempfile::tempdir().unwrap();
    let [device] = fresh();
    let buffers = [f32::NEG_INFINITY, 1.0].map(|value| Buffer::new(vector(&[value], device)));
    let mut trainer = DataParallel::new(buffers, Sgd::new(0.1), &[device]).unwrap();
    let mut checkpoints = Checkpoints::new(folder.path());
    checkpoints.resume::<_, ()>(&mut trainer).unwrap();
    checkpoints.save(&trainer, &()).unwrap();
    trainer.model()[1].set(&vector(&[f32::INFINITY], device));
    assert_mentions(checkpoints.save(&trainer, &()).unwrap_err(), &["1 is not finite"]);
}
