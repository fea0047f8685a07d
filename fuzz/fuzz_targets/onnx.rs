//! An ONNX file is refused, or else it loads, and running it on small inputs gives outputs or an error.
#![no_main]

use consort::nn::Module;
use consort::onnx::{Dimension, OnnxFile, ValueInfo};
use consort::{Device, ErrorKind, Result, Tensor, get_client};

/// A valid graph may ask for any amount of memory, which would only slow the search.
const BUDGET: usize = 16 << 20;

fn input(info: &ValueInfo) -> Tensor {
    let size = |dimension: &Dimension| if let Dimension::Fixed(size) = dimension { *size } else { 2 };
    let shape: Vec<usize> = info.shape.iter().flatten().map(size).collect();
    Tensor::ones(shape, info.dtype, Device::default())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    get_client(Device::default()).unwrap().set_memory_budget(Some(BUDGET));
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    std::fs::write(&path, bytes).unwrap();
    let run = || -> Result<()> {
        let file = OnnxFile::find(&path)?;
        file.metadata();
        let model = file.load(Device::default())?.detached();
        let inputs: Vec<Tensor> = model.inputs().iter().map(input).collect();
        let outputs = model.run(model.inputs().iter().map(|info| &info.name).zip(&inputs))?;
        outputs.values().try_for_each(Tensor::wait)
    };
    // A panic in a kernel would come back as an engine's error.
    assert!(run().err().is_none_or(|error| error.kind() != ErrorKind::Engine));
});
