//! `--validate` and `--log`. `scripts/check_research.py` gives the log to TensorBoard's own reader.

use std::fs;

use consort::train::SummaryWriter;
use consort::{Device, Tensor};
use serde_json::Value;

use crate::{consort, train};

/// The records of a folder's only file, each of which is a length, 4 bytes, the data and 4 more.
fn records(folder: &std::path::Path) -> Vec<Vec<u8>> {
    let [file] = &fs::read_dir(folder).unwrap().collect::<Vec<_>>()[..] else { panic!("there is not one file") };
    let bytes = fs::read(file.as_ref().unwrap().path()).unwrap();
    let mut rest = &bytes[..];
    std::iter::from_fn(|| {
        let len = u64::from_le_bytes(*rest.first_chunk()?) as usize;
        Some(rest.split_off(..len + 16).unwrap().to_vec())
    })
    .collect()
}

#[test]
fn validation_joins_each_epochs_last_line_and_changes_no_loss() {
    let folder = tempfile::tempdir().unwrap();
    for flags in ["", " --elastic"] {
        let output = consort(folder.path(), &format!("train --json --epochs 2 --validate{flags}"));
        let lines: Vec<Value> =
            String::from_utf8(output.stdout).unwrap().lines().map(|line| line.parse().unwrap()).collect();
        let validated: Vec<&Value> = lines.iter().filter(|line| line.get("validation_loss").is_some()).collect();
        assert_eq!((lines.len(), validated.len()), (25, 2));
        assert!(validated[0]["step"] == 12 && validated[1]["step"] == 24);
        assert!(validated[1]["validation_loss"].as_f64().unwrap() < validated[0]["validation_loss"].as_f64().unwrap());
        assert_eq!(validated[1]["validation_accuracy"], lines[24]["accuracy"]);
        assert!(lines.iter().filter_map(|line| line["loss"].as_f64()).eq(train(&folder, "--epochs 2").0));
    }
}

#[test]
fn the_log_has_every_step_and_a_checkpoint_serves_as_initial_weights() {
    let folder = tempfile::tempdir().unwrap();
    let (losses, trained) = train(&folder, "--epochs 1 --validate --log runs/one --checkpoint saved");
    let records = records(&folder.path().join("runs/one"));
    let tagged = |tag: &'static str| {
        records.iter().filter(move |record| record.windows(tag.len()).any(|part| part == tag.as_bytes()))
    };
    let logged =
        tagged("train/loss").map(|record| f32::from_le_bytes(*record[..record.len() - 4].last_chunk().unwrap()));
    assert!(logged.map(f64::from).eq(losses));
    assert_eq!(["validation/accuracy", "weights/"].map(|tag| tagged(tag).count()), [1, 6]);
    // The checksum of the first record's length, 24, as TensorFlow writes it.
    assert_eq!(records[0][..12], [24, 0, 0, 0, 0, 0, 0, 0, 0xa3, 0x7f, 0x4b, 0x22]);
    assert_eq!(train(&folder, "--init saved --steps 0").1["accuracy"], trained["accuracy"]);

    let refused = consort(folder.path(), "train --log saved/checkpoint.safetensors");
    assert!(!refused.status.success() && String::from_utf8_lossy(&refused.stderr).contains("cannot write a log there"));
}

#[test]
fn a_value_that_cannot_be_logged_is_refused_and_leaves_the_log_whole() {
    let folder = tempfile::tempdir().unwrap();
    let mut log = SummaryWriter::new(folder.path()).unwrap();
    let values = |values: &[f32]| Tensor::from_slice(values, [values.len()], Device::default());
    assert!(
        log.add_histogram("x", &values(&[1.0, f32::NAN]), 0).is_err()
            && log.add_histogram("x", &values(&[]), 0).is_err()
    );
    assert!(log.add_scalar("", 1.0, 0).is_err() && log.add_scalar("x", 1.0, u64::MAX).is_err());
    log.add_histogram("alike", &values(&[2.0, 2.0]), 0).and(log.add_scalar("a\nb", f32::NAN, 0)).unwrap();
    assert_eq!(records(folder.path()).len(), 3);
}
