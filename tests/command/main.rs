//! The `consort` command, run as a user would.

mod checkpoints;
mod devices;
mod formats;
mod hub;
#[path = "../support/devices.rs"]
mod listed;
mod log;
#[cfg(feature = "mpi")]
mod mpi;
mod new;
mod profile;
mod weights;

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::Path;
use std::process::{Command, Output};

use consort::library::safetensors;
use consort::{Device, Tensor};
use serde_json::Value;
use tempfile::TempDir;

const IMAGES: &[u8] = include_bytes!("../../data/digits-images.idx.gz");
const LABELS: &[u8] = include_bytes!("../../data/digits-labels.idx.gz");

/// The variable lets these tests run on another machine than built them.
fn command() -> Command {
    Command::new(std::env::var_os("CARGO_BIN_EXE_consort").unwrap_or(env!("CARGO_BIN_EXE_consort").into()))
}

fn consort(folder: &Path, arguments: &str) -> Output {
    command().args(arguments.split(' ')).current_dir(folder).env("RUST_BACKTRACE", "1").output().unwrap()
}

/// The losses and the last line of a training run.
fn train(folder: &TempDir, arguments: &str) -> (Vec<f64>, Value) {
    let output = consort(folder.path(), &format!("train --json {arguments}"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let mut lines: Vec<Value> =
        String::from_utf8(output.stdout).unwrap().lines().map(|line| line.parse().unwrap()).collect();
    let summary = lines.pop().unwrap();
    assert!(lines.iter().zip(1..).all(|(line, step)| line["step"] == step));
    (lines.iter().map(|line| line["loss"].as_f64().unwrap()).collect(), summary)
}

fn unzipped(bytes: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    flate2::read::GzDecoder::new(bytes).read_to_end(&mut plain).unwrap();
    plain
}

/// A folder with the digits as both splits. `name` spells a file's name, given its split and the rest.
fn data(name: impl Fn(&str, &str) -> String, bytes: impl Fn(&[u8]) -> Vec<u8>) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for split in ["train", "t10k"] {
        fs::write(folder.path().join(name(split, "images-idx3-ubyte")), bytes(IMAGES)).unwrap();
        fs::write(folder.path().join(name(split, "labels-idx1-ubyte")), bytes(LABELS)).unwrap();
    }
    folder
}

fn plain_data() -> TempDir {
    data(|split, rest| format!("{split}-{rest}"), unzipped)
}

#[test]
fn the_digits_train_to_95_percent_and_the_weights_load_again() {
    let folder = tempfile::tempdir().unwrap();
    let devices: Vec<String> = listed::listed("cpu:0,cpu:1").into_iter().map(|(_, device)| device.into()).collect();
    let flag = if devices == ["cpu:0", "cpu:1"] { String::new() } else { format!(" --devices {}", devices.join(",")) };
    let (_, trained) = train(&folder, &format!("--save digits.safetensors{flag}"));
    assert!(
        trained["accuracy"].as_f64().unwrap() >= 0.95 && trained["samples_per_second"].as_f64().unwrap() > 0.0,
        "{trained}"
    );
    assert_eq!(trained["devices"], serde_json::json!(devices));
    assert_eq!(
        train(&folder, &format!("--init digits.safetensors --steps 0{flag}")).1["accuracy"],
        trained["accuracy"]
    );
}

#[test]
fn losses_follow_pytorch_on_one_device_and_on_several() {
    let reference: Value = include_str!("pytorch_losses.json").parse().unwrap();
    let folder = plain_data();
    for model in ["mlp", "cnn"] {
        // The same weights as in scripts/reference_losses.py, which wrote the reference.
        let initial = |(name, shape): (&String, &Value)| {
            let shape: Vec<usize> = serde_json::from_value(shape.clone()).unwrap();
            let values = (0..shape.iter().product::<usize>() as u64)
                .map(|i| ((i * i * 31 + i * 17) % 1009) as f32 / 2048.0 - 0.25);
            (name.clone(), Tensor::from_vec(values.collect(), shape, Device::default()))
        };
        let weights: BTreeMap<_, _> = reference[model]["shapes"].as_object().unwrap().iter().map(initial).collect();
        safetensors::save(folder.path().join("init"), &weights).unwrap();
        let want: Vec<f64> = serde_json::from_value(reference[model]["losses"].clone()).unwrap();
        let together: Vec<String> = listed::listed("cpu:0,cpu:1,cpu:2").into_iter().map(|(name, _)| name).collect();
        for devices in ["cpu", &together.join(",")] {
            let (got, _) = train(
                &folder,
                &format!(
                    "--data . --model {model} --devices {devices} --init init --no-shuffle --steps {}",
                    want.len()
                ),
            );
            assert!(
                got.len() == want.len() && got.iter().zip(&want).all(|(a, b)| (a - b).abs() < 1e-4),
                "{model} on {devices}: {got:?}"
            );
        }
    }
}

#[test]
fn a_run_depends_on_its_seed_and_not_on_how_the_files_were_saved() {
    let losses = |folder: TempDir, seed| train(&folder, &format!("--data . --steps 3 --seed {seed}")).0;
    let want = losses(plain_data(), 1);
    assert_ne!(losses(plain_data(), 2), want);
    for folder in [
        data(|split, rest| format!("{split}-{rest}.gz"), <[u8]>::to_vec),
        data(|split, rest| format!("{split}-{rest}.gz"), unzipped),
        data(|split, rest| format!("{split}-{}", rest.replace("-idx", ".idx")), unzipped),
        data(|split, rest| format!("emnist-digits-{}-{rest}.gz", split.replace("t10k", "test")), <[u8]>::to_vec),
    ] {
        assert_eq!(losses(folder, 1), want);
    }
}

#[test]
fn steps_outlast_epochs_and_an_epoch_keeps_its_short_last_batch() {
    let folder = plain_data();
    assert_eq!(train(&folder, "--data . --epochs 2 --batch-size 1796").0.len(), 4);
    assert_eq!(train(&folder, "--data . --epochs 1 --batch-size 5000 --steps 3").0.len(), 3);
}

#[track_caller]
fn assert_refused(folder: &TempDir, arguments: &str, cause: &[&str]) {
    let output = consort(folder.path(), &format!("train --json {arguments}"));
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(
        matches!(output.status.code(), Some(1 | 2)) && message.matches("error:").count() == 1,
        "{arguments}: {message}"
    );
    assert!(
        cause.iter().all(|part| message.contains(part)) && !message.contains("backtrace"),
        "{arguments}: {message}"
    );
}

#[test]
fn a_mistake_in_the_flags_gets_one_clear_message() {
    let folder = plain_data();
    train(&folder, "--steps 0 --save mlp");
    fs::write(folder.path().join("cut"), &fs::read(folder.path().join("mlp")).unwrap()[..5000]).unwrap();
    assert_refused(&folder, "--batch-size 0", &["--batch-size", "at least 1"]);
    assert_refused(&folder, "--devices cpu,cpu:0", &["cpu:0 is named twice"]);
    assert_refused(&folder, "--devices cpu,vulkan:99", &["vulkan:99", "Usable devices"]);
    assert_refused(&folder, "--devices gpu0", &["gpu0", "Usable devices"]);
    assert_refused(&folder, "--lr -1", &["learning rate"]);
    assert_refused(&folder, "--lr 1e30", &["is not finite", "5 in a row", "--lr"]);
    assert_refused(&folder, "--lr 3e38 --steps 1 --save lost", &["not finite", "--lr"]);
    assert!(!folder.path().join("lost").exists());
    assert_refused(&folder, "--shards 1,2,3", &["3 shard weights for 2 devices"]);
    assert_refused(&folder, "--clip-norm 0", &["norm to clip to"]);
    assert_refused(&folder, "--stall-limit 0", &["stall limit"]);
    assert_refused(&folder, "--nccl", &["NCCL", "cpu:0"]);
    assert_refused(&folder, "--checkpoint-every 5", &["--checkpoint"]);
    assert_refused(&folder, "--checkpoint cut", &["cut: cannot keep checkpoints"]);
    assert_refused(&folder, "--data nowhere", &["nowhere"]);
    assert_refused(&folder, "--save nowhere/weights", &["no folder nowhere"]);
    assert_refused(&folder, "--init nothing", &["nothing: "]);
    assert_refused(&folder, "--init cut", &["cut: ", "cut off"]);
    assert_refused(
        &folder,
        "--init mlp --model cnn",
        &["mlp: ", "missing conv1.weight", "unexpected fc3.bias", "fc1.weight is [256, 64]"],
    );
}

#[test]
fn a_broken_data_file_gets_one_clear_message() {
    let (images, labels) = (unzipped(IMAGES), unzipped(LABELS));
    let fewer = [&[0, 0, 8, 1, 0, 0, 0, 2][..], &[1, 2]].concat();
    let mut reshaped = images.clone();
    (reshaped[11], reshaped[15]) = (4, 16);
    let cases: [(&str, &[u8], &[&str]); 5] = [
        ("train-images-idx3-ubyte", &images[..1000], &["train-images", "cut off"]),
        ("t10k-images-idx3-ubyte", &IMAGES[..1000], &["t10k-images", "cut off"]),
        ("train-labels-idx1-ubyte", &fewer, &["1797 images", "2 labels"]),
        ("train-images-idx3-ubyte", &labels, &["train-images", "should be images"]),
        ("t10k-images-idx3-ubyte", &reshaped, &["8x8", "4x16"]),
    ];
    for (name, bytes, cause) in cases {
        let folder = plain_data();
        fs::write(folder.path().join(name), bytes).unwrap();
        assert_refused(&folder, "--data .", cause);
        fs::remove_file(folder.path().join(name)).unwrap();
        assert_refused(&folder, "--data .", &["has no", name]);
    }
}
