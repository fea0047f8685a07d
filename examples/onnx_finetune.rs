//! Fine-tunes a classifier that was exported from PyTorch, on two devices, with no port of its code.
//!
//!     cargo run --release --example onnx_finetune -- MODEL.onnx DATA.safetensors TUNED.onnx [DEVICE...]
//!
//! The data has a tensor for each of the graph's inputs, and `labels`. The graph's first output is the logits.
//! `scripts/check_onnx_finetune.py` exports two models, and checks that the losses here are PyTorch's.

use consort::Device;
use consort::library::FileLibrary;
use consort::onnx::OnnxModel;
use consort::train::{AdamW, DataParallel};

const BATCH_SIZE: usize = 8;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, model, data, tuned, devices @ ..] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give an ONNX file, a safetensors file of data, and the ONNX file to write".into());
    };
    let devices: Vec<Device> = match devices {
        [] => vec![Device::Cpu(0), Device::Cpu(1)],
        names => names.iter().map(|name| name.parse()).collect::<Result<_, _>>()?,
    };

    let model = OnnxModel::from_pretrained(model, devices[0])?;
    let data = FileLibrary::open(data, devices[0])?;
    let names: Vec<String> = model.inputs().iter().map(|input| input.name.clone()).collect();
    let inputs = names.iter().map(|name| data.tensor(name)).collect::<Result<Vec<_>, _>>()?;
    let labels = data.tensor("labels")?;
    let logits = model.outputs().first().ok_or("the graph has no output")?.name.clone();

    let mut trainer = DataParallel::new(model, AdamW::new(5e-5), &devices)?;
    for start in (0..labels.numel()).step_by(BATCH_SIZE) {
        let rows = start..start + BATCH_SIZE;
        let batch = (inputs.iter().map(|input| input.slice(rows.clone())).collect::<Vec<_>>(), labels.slice(rows));
        let step = trainer.step(&batch, |model, shard| -> consort::Result<_> {
            let (inputs, labels) = &shard.batch;
            Ok(model.run(names.iter().zip(inputs))?[&logits].cross_entropy(labels))
        })?;
        println!("step {}: loss {:.6}", trainer.steps(), step.loss);
    }
    Ok(trainer.model().save_onnx(tuned)?)
}
