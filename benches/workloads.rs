//! Times the workloads of docs/performance.md through the public API, and prints a line of JSON for each.
//!
//!     cargo bench --bench workloads -- [NAME...]
//!
//! `CONSORT_BENCH_DEVICES` lists the devices, with commas between; the default is `cpu`. `prefill` and `decode` run
//! the model in `CONSORT_BENCH_GGUF`. `gpt2-1024` and `resnet50` are for GPUs, and run only if they are named.
//!
//! `CONSORT_BENCH_SMALL=1` shrinks the large models and repeats little, to try a setup out. Those times mean nothing.

use std::time::Instant;

use consort::models::small::Classifier;
use consort::models::{Config, ImageClassifier, LanguageModel, Model, Tokens};
use consort::nn::Module;
use consort::train::{AdamW, DataParallel, Optimizer};
use consort::{DType, Device, Error, ErrorKind, Result, Tensor};
use serde_json::json;

type Workload = fn(Device) -> Result<f64>;

const WORKLOADS: [(&str, Workload); 16] = [
    ("dispatch", dispatch),
    ("tracked", tracked),
    ("roundtrip", roundtrip),
    ("chain", chain),
    ("matmul", matmul),
    ("mlp", |device| step(Classifier::mlp, device, 100)),
    ("cnn", |device| step(Classifier::cnn, device, if is_small() { 1 } else { 20 })),
    ("mlp-dp2", |_| parallel_step(Classifier::mlp, 100)),
    ("cnn-dp2", |_| parallel_step(Classifier::cnn, 20)),
    ("gpt2", gpt2_step),
    ("gpt2-bf16", |device| gpt2_in_bf16(device, gpt2_config()?.without_dropout(), [4, 64])),
    ("gpt2-1024", |device| gpt2_in_bf16(device, gpt2_config()?, if is_small() { [2, 128] } else { [8, 1024] })),
    ("resnet18", resnet18),
    ("resnet50", resnet50),
    ("prefill", |device| token(device, 128, 128)),
    ("decode", |device| token(device, 64, 1)),
];

/// These take minutes on a CPU.
const FOR_GPUS: [&str; 2] = ["gpt2-1024", "resnet50"];

fn is_small() -> bool {
    std::env::var_os("CONSORT_BENCH_SMALL").is_some_and(|value| value == "1")
}

/// How often a step of a large model is timed.
fn large_repeats(device: Device) -> usize {
    if matches!(device, Device::Cpu(_) | Device::TchCpu) { 3 } else { 15 }
}

/// The median time of `run`, after two to warm up. What it returns is kept until it has been timed.
fn median_seconds<T>(repeats: usize, mut run: impl FnMut() -> Result<T>) -> Result<f64> {
    let repeats = if is_small() { 1 } else { repeats };
    let mut times = Vec::new();
    for _ in 0..repeats + 2 {
        let start = Instant::now();
        let _result = run()?;
        times.push(start.elapsed().as_secs_f64());
    }
    times[2..].sort_by(f64::total_cmp);
    Ok(times[2 + repeats / 2])
}

fn dispatch(device: Device) -> Result<f64> {
    let y = Tensor::ones([16], DType::F32, device);
    let seconds = median_seconds(9, || {
        let x = (0..100_000).fold(Tensor::zeros([16], DType::F32, device), |x, _| &x + &y);
        assert_eq!(x.to_vec::<f32>()?[0], 100_000.0);
        Ok(())
    })?;
    Ok(seconds / 100_000.0)
}

fn tracked(device: Device) -> Result<f64> {
    let w = Tensor::ones([16], DType::F32, device).requires_grad();
    let seconds = median_seconds(9, || {
        let x = (0..20_000).fold(Tensor::ones([4, 16], DType::F32, device), |x, _| &x + &w);
        assert_eq!(x.to_vec::<f32>()?[0], 20_001.0);
        Ok(())
    })?;
    Ok(seconds / 20_000.0)
}

fn roundtrip(device: Device) -> Result<f64> {
    let y = Tensor::ones([1], DType::F32, device);
    let seconds = median_seconds(9, || {
        let mut x = Tensor::zeros([1], DType::F32, device);
        for count in 1..=10_000 {
            x = &x + &y;
            assert_eq!(x.item::<f32>()?, count as f32);
        }
        Ok(())
    })?;
    Ok(seconds / 10_000.0)
}

fn computed(tensor: Tensor) -> Result<Tensor> {
    tensor.wait().map(|()| tensor)
}

fn chain(device: Device) -> Result<f64> {
    let [x, a, b] = [(); 3].map(|()| Tensor::randn([1 << 22], device));
    median_seconds(21, || {
        let y = ((&x * &a + &b).tanh() * 0.5 + &x).relu() * &a - &b;
        computed(y)
    })
}

fn matmul(device: Device) -> Result<f64> {
    let [a, b] = [(); 2].map(|()| Tensor::randn([1024, 1024], device));
    median_seconds(21, || computed(a.matmul(&b)))
}

fn batch(device: Device) -> (Tensor, Tensor) {
    (Tensor::rand([128, 1, 28, 28], device), Tensor::randint(0..10, [128], device))
}

fn step(make: fn([usize; 2], usize, Device) -> Classifier, device: Device, steps: usize) -> Result<f64> {
    let (mut model, (images, labels)) = (make([28, 28], 10, device), batch(device));
    let mut optimizer = Optimizer::new(AdamW::new(1e-3));
    let mut step = || {
        let grads = model.logits(&images).cross_entropy(&labels).backward()?;
        optimizer.step(&mut model, &grads)
    };
    Ok(median_seconds(9, || (0..steps).try_for_each(|_| step()))? / steps as f64)
}

fn parallel_step(make: fn([usize; 2], usize, Device) -> Classifier, steps: usize) -> Result<f64> {
    let devices = [Device::Cpu(0), Device::Cpu(1)];
    let (mut trainer, batch) =
        (DataParallel::new(make([28, 28], 10, devices[0]), AdamW::new(1e-3), &devices)?, batch(devices[0]));
    let mut step = || trainer.step(&batch, |model, shard| model.logits(&shard.batch.0).cross_entropy(&shard.batch.1));
    Ok(median_seconds(9, || (0..steps).try_for_each(|_| step().map(drop)))? / steps as f64)
}

fn gpt2_config() -> Result<Config> {
    let small = json!({"model_type": "gpt2", "vocab_size": 501, "n_embd": 64, "n_head": 2, "n_layer": 2});
    Config::new(if is_small() { small } else { json!({"model_type": "gpt2"}) })
}

fn random_tokens(config: &Config, shape: [usize; 2], device: Device) -> Result<Tokens> {
    Ok(Tensor::randint(0..config.get("vocab_size")?, shape, device).into())
}

fn gpt2_step(device: Device) -> Result<f64> {
    let config = gpt2_config()?.without_dropout();
    let tokens = random_tokens(&config, [4, 64], device)?;
    let mut model = LanguageModel::new(&config, device)?;
    let mut optimizer = Optimizer::new(AdamW::new(1e-4));
    median_seconds(large_repeats(device), || {
        let grads = model.loss(&tokens)?.backward()?;
        optimizer.step(&mut model, &grads)
    })
}

/// A trainer that computes in `bf16`, and keeps its weights in `f32`.
fn in_bf16<M: Module + Clone>(model: M, device: Device) -> Result<DataParallel<M>> {
    DataParallel::new(model, AdamW::new(1e-4), &[device])?.compute_dtype(DType::BF16)
}

fn gpt2_in_bf16(device: Device, config: Config, shape: [usize; 2]) -> Result<f64> {
    let tokens = random_tokens(&config, shape, device)?;
    let mut trainer = in_bf16(LanguageModel::new(&config, device)?, device)?;
    median_seconds(large_repeats(device), || trainer.step(&tokens, |model, shard| model.loss(&shard.batch)))
}

/// A ResNet for ImageNet's classes.
fn resnet(layer_type: &str, depths: [usize; 4], width: usize, device: Device) -> Result<ImageClassifier> {
    let first = if layer_type == "basic" { width } else { 4 * width };
    let config = Config::new(json!({
        "model_type": "resnet", "layer_type": layer_type, "depths": depths, "num_labels": 1000,
        "embedding_size": width, "hidden_sizes": [first, 2 * first, 4 * first, 8 * first],
    }))?;
    ImageClassifier::new(&config, device)
}

fn resnet18(device: Device) -> Result<f64> {
    let mut model = resnet("basic", [2; 4], 64, device)?.detached();
    model.eval();
    let side = if is_small() { 32 } else { 224 };
    let image = Tensor::randn([1, 3, side, side], device);
    median_seconds(21, || model.logits(&image)?.to_vec::<f32>())
}

fn resnet50(device: Device) -> Result<f64> {
    let (blocks, width, samples, side) = if is_small() { ([1; 4], 8, 4, 64) } else { ([3, 4, 6, 3], 64, 128, 224) };
    let batch = (Tensor::randn([samples, 3, side, side], device), Tensor::randint(0..1000, [samples], device));
    let mut trainer = in_bf16(resnet("bottleneck", blocks, width, device)?, device)?;
    median_seconds(large_repeats(device), || {
        trainer.step(&batch, |model, shard| model.loss(&shard.batch.0, &shard.batch.1))
    })
}

/// The time for one of `count` tokens, which are read `batch` at a time, with the logits after each batch.
fn token(device: Device, count: u32, batch: usize) -> Result<f64> {
    let unset = || Error::new(ErrorKind::Invalid, "prefill and decode need a model's file in CONSORT_BENCH_GGUF");
    let model =
        LanguageModel::from_pretrained(std::env::var_os("CONSORT_BENCH_GGUF").ok_or_else(unset)?, device)?.detached();
    let tokens = Vec::from_iter(100..100 + count);
    let seconds = median_seconds(5, || {
        let mut cache = model.cache(256);
        tokens.chunks(batch).try_for_each(|tokens| model.next_logits(tokens, &mut cache)?.to_vec::<f32>().map(drop))
    })?;
    Ok(seconds / f64::from(count))
}

fn main() -> Result<()> {
    let asked: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    let names = WORKLOADS.map(|(name, _)| name);
    if let Some(unknown) = asked.iter().find(|name| !names.contains(&name.as_str())) {
        return Err(Error::new(ErrorKind::Invalid, format!("no workload is called {unknown}; there are {names:?}")));
    }
    for device in std::env::var("CONSORT_BENCH_DEVICES").unwrap_or("cpu".into()).split(',') {
        let device: Device = device.parse()?;
        let is_wanted =
            |name: &str| asked.iter().any(|asked| asked == name) || asked.is_empty() && !FOR_GPUS.contains(&name);
        for (name, workload) in WORKLOADS.iter().filter(|(name, _)| is_wanted(name)) {
            if asked.is_empty()
                && ["prefill", "decode"].contains(name)
                && std::env::var_os("CONSORT_BENCH_GGUF").is_none()
            {
                eprintln!("{name} is left out, since CONSORT_BENCH_GGUF is not set");
                continue;
            }
            consort::seed(0);
            let (seconds, on) =
                (workload(device)?, if name.ends_with("dp2") { "cpu:0,cpu:1".into() } else { device.to_string() });
            println!(r#"{{"peer": "consort", "workload": "{name}", "seconds": {seconds:e}, "device": "{on}"}}"#);
        }
    }
    Ok(())
}
