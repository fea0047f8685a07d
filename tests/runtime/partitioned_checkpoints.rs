//! Checkpoints in parts: resuming on other devices, damage, and going on after the loss of a device.

use std::fs;
use std::path::{Path, PathBuf};

use consort::faults::Fault;
use consort::nn::{Linear, Module};
use consort::train::{Checkpoints, Cluster, DataParallel, Partition};
use consort::{Device, ErrorKind};

use crate::harness::*;
use crate::partitioned::*;
use crate::training::{agreed, assert_close, state};

fn resumed(folder: &Path, trainer: &mut DataParallel<Stack>) -> Checkpoints {
    let mut checkpoints = Checkpoints::new(folder);
    checkpoints.resume::<_, ()>(trainer).unwrap();
    checkpoints
}

fn parts(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.join("checkpoint.parts").read_dir().into_iter().flatten();
    entries.map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_run_resumes_on_any_devices_with_any_partitioning() {
    let forms = [
        (3, Partition::All),
        (2, Partition::State),
        (2, Partition::None),
        (4, Partition::All),
        (1, Partition::All),
        (5, Partition::State),
    ];
    for optimizer in optimizers() {
        let trainer = |count: usize, partition| {
            Stack::trainer(optimizer.clone(), &fresh::<5>()[..count], partition, &Cluster::default())
        };
        let mut alone = trainer(1, Partition::None);
        let folder = tempfile::tempdir().unwrap();
        for (step, (count, partition)) in (1..).zip(forms) {
            let mut trainer = trainer(count, partition);
            let mut checkpoints = resumed(folder.path(), &mut trainer).trainable_only();
            assert_close(&train_to(&mut trainer, 2 * step), &train_to(&mut alone, 2 * step));
            checkpoints.save(&trainer, &()).and_then(|()| checkpoints.wait()).unwrap();
            assert_eq!(parts(folder.path()).len(), usize::from(count > 1 && partition != Partition::None));
        }
        let mut loaded = Stack::new(fresh::<1>()[0]);
        loaded.load(folder.path()).unwrap();
        assert_close(&state(&loaded), &agreed(&alone));
    }
}

#[test]
fn the_same_devices_resume_bit_for_bit_and_within_their_budget() {
    let folder = tempfile::tempdir().unwrap();
    let start = || {
        let devices = with_budget::<4>(1.25);
        let mut trainer =
            DataParallel::partitioned(deep(devices[0]), adam(), &devices, Partition::All, &Cluster::default()).unwrap();
        let mut checkpoints = Checkpoints::new(folder.path());
        checkpoints.resume::<_, ()>(&mut trainer).unwrap();
        (trainer, checkpoints)
    };
    let (mut first, mut checkpoints) = start();
    deep_step(&mut first).and_then(|_| checkpoints.save(&first, &())).unwrap();
    drop(checkpoints);
    let (mut second, _) = start();
    assert_eq!([(); 2].map(|()| deep_step(&mut second).unwrap()), [(); 2].map(|()| deep_step(&mut first).unwrap()));
}

#[test]
fn kept_checkpoints_keep_their_parts() {
    let folder = tempfile::tempdir().unwrap();
    let mut trainer = stack(&fresh::<2>(), Partition::All);
    let mut checkpoints = resumed(folder.path(), &mut trainer).keep_last(2);
    let mut states = Vec::new();
    fs::create_dir_all(folder.path().join("checkpoint.parts/step-9-killed")).unwrap();
    fs::write(folder.path().join("junk.safetensors"), "no tensors").unwrap();
    for (step, score) in (1..).zip([1.0, 2.0, 3.0, 4.0, 5.0]) {
        train_to(&mut trainer, step);
        checkpoints.scored(score).save(&trainer, &()).unwrap();
        states.push(agreed(&trainer));
        if step == 2 {
            fs::copy(folder.path().join("checkpoint.safetensors"), folder.path().join("mine.safetensors.bak")).unwrap();
        }
    }
    assert_eq!(parts(folder.path()).len(), 4);
    for (name, step) in [
        ("kept/best.safetensors", 1),
        ("mine.safetensors.bak", 2),
        ("kept/step-4.safetensors", 4),
        ("checkpoint.safetensors", 5),
    ] {
        let mut model = Stack::new(Device::Cpu(0));
        model.load(folder.path().join(name)).unwrap();
        assert_eq!(state(&model), states[step - 1], "{name}");
    }
}

#[test]
fn a_part_that_is_damaged_cut_off_or_missing_is_named_and_nothing_changes() {
    let folder = tempfile::tempdir().unwrap();
    let mut trainer = stack(&fresh::<2>(), Partition::All);
    let mut checkpoints = resumed(folder.path(), &mut trainer);
    train_to(&mut trainer, 2);
    checkpoints.save(&trainer, &()).unwrap();
    drop(checkpoints);
    let part = parts(folder.path())[0].join("rank-0.safetensors");
    let whole = fs::read(&part).unwrap();
    let mut flipped = whole.clone();
    *flipped.last_mut().unwrap() ^= 1;
    let refuse = |cause: &str| {
        for partition in [Partition::All, Partition::None] {
            let mut other = stack(&fresh::<3>(), partition);
            let before = agreed(&other);
            let error = Checkpoints::new(folder.path()).resume::<_, ()>(&mut other).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::File, "{error}");
            assert_mentions(error, &[cause]);
            assert!(other.steps() == 0 && agreed(&other) == before);
        }
    };
    fs::write(&part, flipped).unwrap();
    refuse("rank-0.safetensors: it is damaged");
    fs::write(&part, &whole[..whole.len() - 1]).unwrap();
    refuse("cut off");
    fs::remove_dir_all(part.parent().unwrap()).unwrap();
    refuse("its parts are missing");
}

#[test]
fn a_lost_device_or_a_torn_update_costs_the_steps_since_the_checkpoint() {
    let mut alone = stack(&fresh::<1>(), Partition::None);
    train_to(&mut alone, 6);
    // The first update of a step is the rehearsal.
    let faults = [
        (Fault::lose_device().on("tanh"), 2),
        (Fault::fail("a planted failure").on("optimizer step").after(1).times(1), 3),
    ];
    for ((fault, devices_left), partition) in faults.into_iter().flat_map(|fault| BOTH.map(|x| (fault.clone(), x))) {
        let (folder, devices) = (tempfile::tempdir().unwrap(), fresh::<3>());
        let mut trainer = stack(&devices, partition).elastic(true);
        let mut checkpoints = resumed(folder.path(), &mut trainer).trainable_only();
        train_to(&mut trainer, 2);
        checkpoints.save(&trainer, &()).unwrap();
        train_to(&mut trainer, 4);
        let _fault = fault.inject(devices[0]);
        for _ in 0..2 {
            assert_mentions(trainer.step(&Stack::batch(9, 0), Stack::loss).unwrap_err(), &["resume from a checkpoint"]);
        }
        assert!(trainer.needs_resume() && trainer.devices().len() == devices_left);
        assert_mentions(checkpoints.save(&trainer, &()).unwrap_err(), &["resume from a checkpoint"]);
        assert!(trainer.gathered(Device::Cpu(0)).is_err());
        assert_mentions(trainer.model().table.weight.wait().unwrap_err(), &["resume from a checkpoint"]);

        checkpoints.resume::<_, ()>(&mut trainer).unwrap();
        assert!(!trainer.needs_resume() && trainer.steps() == 2);
        train_to(&mut trainer, 6);
        assert_close(&agreed(&trainer), &agreed(&alone));
    }
}

/// The fixture was saved by three devices, after four steps. Every later release must resume from it.
#[test]
fn a_checkpoint_of_format_2_resumes() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/checkpoint-2");
    let want: Vec<f32> = serde_json::from_slice(&fs::read(fixture.join("continued.json")).unwrap()).unwrap();
    for partition in [Partition::None, Partition::All] {
        let folder = tempfile::tempdir().unwrap();
        let part = parts(&fixture)[0].join("rank-0.safetensors");
        for file in [fixture.join("checkpoint.safetensors"), part] {
            let copy = folder.path().join(file.strip_prefix(&fixture).unwrap());
            fs::create_dir_all(copy.parent().unwrap()).and_then(|()| fs::copy(file, copy)).unwrap();
        }
        let mut trainer = Stack::trainer(optimizers()[3].clone(), &fresh::<2>(), partition, &Cluster::default());
        resumed(folder.path(), &mut trainer);
        assert_close(&train_to(&mut trainer, 7), &want);
    }
}

#[test]
fn a_parameter_that_is_quantized_after_training_leaves_a_checkpoint_that_resumes() {
    let folder = tempfile::tempdir().unwrap();
    let quantize = |model: &mut Vec<Linear>| model[0].quantize("q8_0".parse()?).map(drop);
    let start =
        || DataParallel::partitioned(deep(Device::Cpu(0)), adam(), &fresh::<2>(), Partition::All, &Cluster::default());
    let [mut first, mut second] = [start().unwrap(), start().unwrap()];
    let mut checkpoints = Checkpoints::new(folder.path());
    checkpoints.resume::<_, ()>(&mut first).unwrap();
    deep_step(&mut first).and_then(|_| first.edit_model(quantize)).unwrap();
    checkpoints.save(&first, &()).unwrap();
    drop(checkpoints);
    Checkpoints::new(folder.path()).resume::<_, ()>(&mut second).unwrap();
    assert_close(&[deep_step(&mut second).unwrap() / 100.0], &[deep_step(&mut first).unwrap() / 100.0]);
}
