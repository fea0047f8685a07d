//! `consort::onnx`. The exported models, and what onnxruntime and PyTorch give for them, come from
//! `scripts/make_onnx_models.py --tiny`. `scripts/test-all onnx` runs ONNX's own cases and real models.

mod commands;
mod exports;
mod files;
mod graphs;
mod training;
mod writer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use consort::library::safetensors;
use consort::nn::Module;
use consort::onnx::OnnxModel;
use consort::profile::Profiler;
use consort::{DType, Device, Tensor};
use tracing_subscriber::layer::SubscriberExt;

use crate::fixtures::{CPU, distance};

type Tensors = BTreeMap<String, Tensor>;

fn case(name: &str) -> PathBuf {
    Path::new("tests/fixtures/onnx").join(name).canonicalize().unwrap()
}

fn exported(name: &str) -> OnnxModel {
    OnnxModel::from_pretrained(case(name), CPU).unwrap()
}

fn stored(name: &str, file: &str, device: Device) -> Tensors {
    safetensors::load(case(name).join(format!("{file}.safetensors")), device).unwrap()
}

fn floats(x: &Tensor) -> Vec<f32> {
    x.cast(DType::F32).to_vec().unwrap()
}

/// The largest error, over the largest magnitude that is expected or 1.
#[track_caller]
fn error(got: &Tensor, want: &Tensor) -> f64 {
    assert_eq!((got.dtype(), got.shape()), (want.dtype(), want.shape()));
    let want = floats(want);
    distance(&floats(got), &want) / want.iter().fold(1f32, |most, x| most.max(x.abs())) as f64
}

/// Inference on a fixture's first inputs, as one of its outputs.
fn output(model: &OnnxModel, name: &str, output: &str) -> Tensor {
    model.run(&stored(name, "inputs", CPU)).unwrap()[output].clone()
}

/// How often each value of a span's field occurs in a run after the first.
fn spans(model: &OnnxModel, inputs: &Tensors, field: &str) -> BTreeMap<String, u64> {
    let model = model.detached();
    let run = || model.run(inputs).unwrap().values().for_each(|output| output.wait().unwrap());
    run();
    let profiler = Profiler::new();
    let trace = tracing::subscriber::with_default(tracing_subscriber::registry().with(profiler.layer()), || {
        profiler.start().unwrap();
        run();
        profiler.stop().unwrap()
    });
    trace.group_by(field).unwrap().rows.into_iter().map(|row| (row.name, row.span_count)).collect()
}
