//! Weights and IDX files.

use std::collections::BTreeMap;
use std::fs;

use consort::library::{idx, safetensors};
use consort::nn::{Linear, Module};
use consort::{DType, Device, Tensor};

use crate::harness::*;

const CPU: Device = Device::Cpu(0);

#[test]
fn every_dtype_and_view_survives_a_file() {
    let (folder, ramp) = (tempfile::tempdir().unwrap(), Tensor::arange(0, 6, 1, CPU).reshape([2, 3]));
    let mut tensors: BTreeMap<_, _> =
        DType::ALL.iter().map(|&dtype| (format!("\"{dtype}\"\n"), ramp.cast(dtype).transpose(0, 1))).collect();
    tensors.extend([("scalar".into(), ramp.slice((1, 1))), ("empty".into(), ramp.narrow(0, 0, 0))]);
    let path = folder.path().join("weights.safetensors");
    safetensors::save(&path, &tensors).unwrap();
    let loaded = safetensors::load(&path, Device::Cpu(1)).unwrap();
    let contents =
        |(name, x): (&String, &Tensor)| (name.clone(), x.dtype(), x.shape().to_vec(), floats(&x.cast(DType::F32)));
    assert!(loaded.iter().map(contents).eq(tensors.iter().map(contents)));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    fs::write(folder.path().join("plain"), "").unwrap();
    assert_eq!(
        fs::metadata(path).unwrap().permissions(),
        fs::metadata(folder.path().join("plain")).unwrap().permissions()
    );
}

#[test]
fn a_failed_save_or_load_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights.safetensors");
    Linear::new(3, 2, CPU).save(&path).unwrap();
    let saved = fs::read(&path).unwrap();
    assert!(safetensors::save(&path, &BTreeMap::from([("x".into(), vector(&[1.0], CPU).reshape([2]))])).is_err());
    assert_eq!(fs::read(&path).unwrap(), saved);

    let mut wider = Linear::new(4, 2, CPU);
    let bias = floats(wider.bias.as_ref().unwrap());
    assert_mentions(wider.load(&path).unwrap_err(), &["weights.safetensors", "weight is [2, 3], not [2, 4]"]);
    assert_eq!(floats(wider.bias.as_ref().unwrap()), bias);
    assert_mentions(Linear::new(3, 2, CPU).without_bias().load(&path).unwrap_err(), &["unexpected bias"]);
    for len in 0..saved.len() {
        fs::write(&path, &saved[..len]).unwrap();
        assert_mentions(wider.load(&path).unwrap_err(), &["weights.safetensors", "cut off"]);
    }
}

#[cfg(unix)]
#[test]
fn saving_follows_a_link_and_replaces_only_regular_files() {
    let (folder, model) = (tempfile::tempdir().unwrap(), Linear::new(3, 2, CPU));
    let [link, target, socket] = ["link", "target", "socket"].map(|name| folder.path().join(name));
    std::os::unix::fs::symlink("target", &link).unwrap();
    model.save(&link).unwrap();
    assert!(link.is_symlink() && safetensors::load(target, CPU).unwrap().len() == 2);
    let _listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    assert_mentions(model.save(&socket).unwrap_err(), &["not a regular file"]);
}

#[test]
fn a_foreign_weights_file_is_named_for_what_it_is() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let header = br#"{"w":{"dtype":"C64","shape":[1],"data_offsets":[0,8]}}"#;
    let complex = [&(header.len() as u64).to_le_bytes()[..], header, &[0; 8]].concat();
    let cases: [(&[u8], _); 4] = [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04 and so on", "torch.save"),
        (b"<!DOCTYPE html>", "not a valid safetensors file"),
        (&complex, "\"w\": its type, \"c64\""),
    ];
    for (bytes, cause) in cases {
        fs::write(&file, bytes).unwrap();
        assert_mentions(safetensors::load(&file, CPU).unwrap_err(), &[cause]);
    }
}

#[cfg(not(feature = "python-formats"))]
#[test]
fn without_its_feature_a_file_of_python_names_the_feature() {
    for name in ["checkpoint.pt", "checkpoint-legacy.bin", "fortran.npy", "arrays.npz"] {
        let refusal = safetensors::load(format!("tests/fixtures/python/{name}"), CPU).unwrap_err();
        assert_mentions(refusal, &[name, "`python-formats`"]);
    }
}

#[test]
fn idx_data_is_read_whole_or_refused() {
    let good = [0, 0, 8, 2, 0, 0, 0, 2, 0, 0, 0, 3, 1, 2, 3, 4, 5, 6];
    let tensor = idx::read(&good[..], CPU).unwrap();
    assert_eq!((tensor.shape(), tensor.to_vec::<u8>().unwrap()), (&[2, 3][..], vec![1, 2, 3, 4, 5, 6]));
    let refusal = |bytes: &[u8]| idx::read(bytes, CPU).unwrap_err();
    let gzipped = include_bytes!("../../data/digits-labels.idx.gz");
    for bytes in (0..good.len()).map(|len| &good[..len]).chain((2..gzipped.len()).map(|len| &gzipped[..len])) {
        assert_mentions(refusal(bytes), &["cut off"]);
    }
    assert_mentions(refusal(&[&good[..], &[7]].concat()), &["goes on"]);
    assert_mentions(refusal(b"label,pixel0"), &["not an IDX file"]);
    assert_mentions(refusal(&[0, 0, 0x0d, 0]), &["unsigned bytes"]);
    assert_mentions(refusal(&[&[0, 0, 8, 3][..], &[255; 12]].concat()), &["limit"]);
}
