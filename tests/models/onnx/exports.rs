//! Models from PyTorch's exporters, against onnxruntime.

use consort::faults::Fault;
use consort::{ErrorKind, Scheme};

use super::*;
use crate::fixtures::assert_has;
use crate::listed::listed;

#[test]
fn outputs_of_exported_graphs_match_onnxruntimes_at_each_size() {
    let mut checked = 0;
    for (_, device) in listed("cpu") {
        for folder in std::fs::read_dir(case("")).unwrap() {
            let name = &folder.unwrap().file_name().into_string().unwrap();
            let model = OnnxModel::from_pretrained(case(name), device).unwrap().detached();
            for suffix in ["", "-2", "-3"].iter().filter(|x| case(name).join(format!("inputs{x}.safetensors")).exists())
            {
                let got = model.run(&stored(name, &format!("inputs{suffix}"), device)).unwrap();
                let want = stored(name, &format!("outputs{suffix}"), CPU);
                assert!(got.keys().eq(want.keys()));
                // The last bit of a float can move a quantized activation by one of its 255 steps.
                let tolerance = if name.contains("qdq") { 0.01 } else { 2e-5 };
                want.iter()
                    .for_each(|(key, want)| assert!(error(&got[key], want) < tolerance, "{name}{suffix}: {key}"));
                checked += 1;
            }
        }
    }
    assert!(checked >= 18);
}

#[test]
fn written_out_forms_run_as_fused_operations() {
    type Counts = &'static [(&'static str, u64)];
    let expected: [(&str, Counts, &[&str]); 5] = [
        (
            "bert-torchscript",
            &[("Attention", 2), ("LayerNormalization", 5), ("Gelu", 2), ("Linear", 12)],
            &["Softmax", "Erf"],
        ),
        ("bert-dynamo", &[("Attention", 2), ("Linear", 12)], &["Softmax"]),
        ("gpt2-torchscript", &[("Attention", 2), ("Gelu", 2)], &["Softmax", "Tanh"]),
        ("llama-dynamo", &[("Attention", 2), ("RMSNormalization", 5), ("Silu", 2)], &["Softmax", "ReduceMean"]),
        ("cnn-torchscript", &[("Conv", 3)], &["BatchNormalization", "Conv weights"]),
    ];
    for (name, present, absent) in expected {
        let ran = spans(&exported(name), &stored(name, "inputs", CPU), "op");
        present.iter().for_each(|(op, count)| assert_eq!(ran.get(&format!("op={op}")), Some(count), "{name}: {ran:?}"));
        absent.iter().for_each(|op| assert!(!ran.contains_key(&format!("op={op}")), "{name}: {ran:?}"));
    }
}

#[test]
fn a_trace_names_the_nodes() {
    let nodes = spans(&exported("cnn-torchscript"), &stored("cnn-torchscript", "inputs", CPU), "node");
    assert_eq!(nodes.get("node=/model/head/Gemm"), Some(&1), "{nodes:?}");
}

#[test]
fn sizes_are_computed_with_no_read_from_the_device() {
    let device = Device::Cpu(7);
    for name in ["bert-torchscript", "bert-dynamo", "gpt2-torchscript", "llama-dynamo", "cnn-torchscript"] {
        let (model, inputs) = (OnnxModel::from_pretrained(case(name), device).unwrap(), stored(name, "inputs", device));
        let stall = Fault::stall().times(1).inject(device);
        let held = Tensor::ones([1], DType::F32, device).exp();
        // If `run` read anything, it would wait for the stalled device.
        let (sender, receiver) = std::sync::mpsc::channel();
        std::thread::spawn(move || sender.send(model.run(&inputs).unwrap()));
        let outputs = receiver.recv_timeout(std::time::Duration::from_secs(60)).unwrap();
        drop(stall);
        outputs.values().chain([&held]).for_each(|output| output.wait().unwrap());
    }
}

#[test]
fn inputs_that_do_not_fit_are_named() {
    let model = exported("cnn-torchscript");
    let refusal = |inputs: &[(&str, &Tensor)]| model.run(inputs.iter().copied()).unwrap_err();
    let images = Tensor::zeros([1, 3, 8, 8], DType::F32, CPU);
    let declared = "pixel_values: f32 [batch, 3, height, width]";
    assert_has(refusal(&[("pixels", &images)]), &format!("{declared} is missing; the model has no input \"pixels\""));
    assert_has(refusal(&[("pixel_values", &images.cast(DType::U8))]), &format!("{declared}, not u8"));
    assert_has(refusal(&[("pixel_values", &images.narrow(1, 0, 1))]), &format!("{declared}, not [1, 1, 8, 8]"));
    assert_has(refusal(&[("pixel_values", &images.to(Device::Cpu(1)))]), "is on cpu:1, but the model is on cpu:0");
}

#[test]
fn a_bad_index_that_the_device_finds_names_its_node() {
    let mut inputs = stored("bert-torchscript", "inputs", CPU);
    inputs.insert("input_ids".into(), inputs["input_ids"].full_like(-41));
    let run = exported("bert-torchscript").run(&inputs);
    let error = run.and_then(|outputs| outputs["last_hidden_state"].wait()).unwrap_err();
    assert_eq!((error.kind(), error.module()), (ErrorKind::Index, Some("/model/embeddings/word_embeddings/Gather")));
    assert_has(error, "-41");
}

#[test]
fn a_model_moves_converts_and_quantizes_as_any_module_does() {
    let name = "bert-dynamo";
    let want = &stored(name, "outputs", CPU)["last_hidden_state"];
    let model = exported(name).detached();
    let moved = model.to_device(Device::Cpu(1)).run(&stored(name, "inputs", Device::Cpu(1))).unwrap();
    assert!(error(&moved["last_hidden_state"], want) < 2e-5);

    let halved = error(&output(&model.to_dtype(DType::F16), name, "last_hidden_state"), want);
    let mut packed = model.clone();
    assert_eq!(packed.quantize("int8-b8".parse::<Scheme>().unwrap()).unwrap().layers.len(), 16);
    let rounded = error(&output(&packed, name, "last_hidden_state"), want);
    assert!((1e-5..0.01).contains(&halved) && (1e-5..0.05).contains(&rounded), "{halved} {rounded}");
}
