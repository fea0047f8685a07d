//! What the profiler costs, and how well it measures.
//!
//!     cargo bench --bench profiling -- [TRACE]
//!
//! For each of `CONSORT_BENCH_DEVICES` it prints a line of JSON. With `TRACE`, it also writes a million operations there.

use std::time::Instant;

use consort::models::small::Classifier;
use consort::profile::Profiler;
use consort::train::{AdamW, Optimizer};
use consort::{DType, Device, Result, Tensor, get_client};
use tracing_subscriber::prelude::*;

fn timed(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The time of `work` while it is recorded, over its time while it is not: the median of pairs in alternating order.
fn slowdown(profiler: &Profiler, pairs: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut ratios = Vec::new();
    for pair in 0..pairs {
        let mut times = [0.0; 2];
        for recorded in [pair % 2, 1 - pair % 2] {
            (recorded == 1).then(|| profiler.start()).transpose()?;
            times[recorded] = timed(&mut work)?;
            (recorded == 1).then(|| profiler.stop()).transpose()?;
        }
        ratios.push(times[1] / times[0]);
    }
    Ok(median(ratios))
}

fn additions(count: usize, device: Device) -> Result<()> {
    let y = Tensor::ones([16], DType::F32, device);
    (0..count).fold(y.clone(), |x, _| &x + &y).wait()
}

/// A large matmul's reported time, over the time between a barrier before it and one after.
fn accuracy(profiler: &Profiler, device: Device) -> Result<(f64, String)> {
    let (x, client, mut ratios, mut clock) =
        (Tensor::rand([1024, 1024], device), get_client(device)?, Vec::new(), String::new());
    x.matmul(&x).wait()?;
    for _ in 0..5 {
        profiler.start().and_then(|()| client.sync())?;
        let wall = timed(|| (x.matmul(&x), client.sync()).1)?;
        let row = profiler.stop()?.summary().operations.remove(0);
        ratios.push(row.self_seconds / wall);
        clock = row.clocks.concat();
    }
    Ok((median(ratios), clock))
}

fn main() -> Result<()> {
    let profiler = Profiler::new().capacity(1_000_010);
    tracing_subscriber::registry().with(profiler.layer()).init();
    for device in std::env::var("CONSORT_BENCH_DEVICES").unwrap_or("cpu".into()).split(',') {
        let device: Device = device.parse()?;
        let (mut model, mut optimizer) = (Classifier::cnn([28, 28], 10, device), Optimizer::new(AdamW::new(1e-3)));
        let (images, labels) = (Tensor::rand([128, 1, 28, 28], device), Tensor::randint(0..10, [128], device));
        let mut step = || {
            let grads = model.logits(&images).cross_entropy(&labels).backward()?;
            optimizer.step(&mut model, &grads)
        };
        step()?;
        let (pairs, (reported, clock)) = ((2.0 / timed(&mut step)?) as usize + 1, accuracy(&profiler, device)?);
        let line = serde_json::json!({
            "device": device, "cnn_recorded_over_not": slowdown(&profiler, pairs, || (0..5).try_for_each(|_| step()))?,
            "dispatch_recorded_over_not": slowdown(&profiler, 5, || additions(10_000, device))?,
            "matmul_reported_over_wall": reported, "clock": clock,
        });
        println!("{line}");
    }
    if let Some(path) = std::env::args().skip(1).find(|argument| !argument.starts_with("--")) {
        let _recording = profiler.record_to(path)?;
        additions(1_000_000, Device::default())?;
    }
    Ok(())
}
