//! `consort tensors` and `consort convert`.

use std::fs;

use consort::library::safetensors;
use consort::{DType, Device, Tensor};
use serde_json::Value;
use tempfile::TempDir;

use crate::consort;

const FORMATS: &[u8] = include_bytes!("../fixtures/formats.gguf");

fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("in.gguf"), FORMATS).unwrap();
    folder
}

/// Both of its streams.
#[track_caller]
pub(crate) fn run(folder: &TempDir, arguments: &str, succeeds: bool) -> String {
    let output = consort(folder.path(), arguments);
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success() == succeeds && !text.contains("panicked"), "{text}");
    text
}

pub(crate) fn described(folder: &TempDir, arguments: &str) -> Value {
    run(folder, &format!("tensors --json {arguments}"), true).parse().unwrap()
}

#[test]
fn tensors_lists_a_file_and_shows_one() {
    let folder = folder();
    let list = run(&folder, "tensors in.gguf", true);
    assert!(list.lines().any(|line| line.split_whitespace().eq(["q4_k", "q4_k", "[2,", "512]", "576", "B"])), "{list}");
    assert!(list.contains("nested = [[1,2],[3]]") && list.contains("17 tensors, 17408 values"), "{list}");
    assert!(run(&folder, "tensors . source", true).contains("max 127\ntensor([["));
    assert!(run(&folder, "tensors in.gguf q4", false).contains("it has [\"q4_0\""));
    assert!(run(&folder, "tensors absent.gguf", false).contains("absent.gguf: No such file"));
}

#[test]
fn convert_keeps_names_shapes_and_metadata() {
    let folder = folder();
    let column = |file: &str, key: &str| {
        described(&folder, file)["tensors"].as_array().unwrap().iter().map(|x| x[key].clone()).collect::<Vec<_>>()
    };
    for (flags, key, value) in [("", "", ""), (" --dtype bf16", "dtype", "bf16"), (" --quant nvfp4", "scheme", "nvfp4")]
    {
        run(&folder, &format!("convert in.gguf out.safetensors{flags}"), true);
        assert!(["name", "shape"].iter().all(|key| column("out.safetensors", key) == column("in.gguf", key)));
        assert!(key.is_empty() || column("out.safetensors", key).iter().all(|found| found == value));
        assert_eq!(described(&folder, "out.safetensors")["metadata"]["nested"], "[[1,2],[3]]");
        let source = &safetensors::load(folder.path().join("in.gguf"), Device::default()).unwrap()["q5_k"];
        let expected = match key {
            "dtype" => source.cast(DType::BF16).cast(DType::F32),
            "scheme" => source.quantize(value.parse().unwrap()),
            _ => source.clone(),
        };
        let values: Vec<f32> =
            serde_json::from_value(described(&folder, "out.safetensors q5_k")["values"].take()).unwrap();
        assert_eq!(values, expected.to_vec::<f32>().unwrap());
    }
}

#[test]
fn a_conversion_that_fails_leaves_every_file_as_it_was() {
    let (folder, full) = (folder(), |shape, value| Tensor::full(shape, value, DType::F32, Device::default()));
    let tensors = [("huge".into(), full([1, 32], 1e9)), ("odd".into(), full([2, 5], 1.0))];
    safetensors::save(folder.path().join("in.safetensors"), &tensors.into()).unwrap();
    fs::write(folder.path().join("out"), "precious").unwrap();
    for (arguments, cause) in [
        ("out --dtype f16", "\"huge\": it has values that are too large for f16"),
        ("out --quant q8_0", "\"huge\": block 0 of row 0"),
        ("out --quant q4_k", "read but not made"),
        ("out --quant int8 --dtype f16", "cannot be used with"),
        ("out.gguf", "only safetensors"),
        ("./in.safetensors", "what is being converted"),
    ] {
        let text = run(&folder, &format!("convert in.safetensors {arguments}"), false);
        assert!(text.contains(cause), "{text}");
    }
    assert_eq!(
        (fs::read(folder.path().join("out")).unwrap(), fs::read_dir(&folder).unwrap().count()),
        (b"precious".into(), 3)
    );
}
