//! How well `DataParallel` scales on `cuda`, as a MODEL: the devices are simulated, compute nothing and only take time.
//!
//!     cargo bench --bench scaling
//!
//! The trainer, its buckets, the actors and the all-reduce thread are the real ones. Each replica trains GPT-2 124M in
//! `bf16` on 8 rows of 1,024 tokens, and sums 498 MB of `f32` gradients: by a ring, as NCCL does, or by direct copies.
//! Efficiency is one device's time for a step over that of N devices, with N times the rows.

use std::time::{Duration, Instant};

use consort::faults::Fault;
use consort::models::{Config, LanguageModel, Model, Tokens};
use consort::train::{AdamW, DataParallel};
use consort::{DType, Device, Result, Tensor};

const ROWS: usize = 8;
const TOKENS: usize = 1024;
const STEPS: usize = 15;
/// What a kernel, or a hop of a ring, costs beyond its work.
const LATENCY: Duration = Duration::from_micros(5);
const MEMORY_BYTES_PER_SECOND: u64 = 2_500_000_000_000;
/// On an H100: about what kernels without tensor cores are forecast to reach, and what NVIDIA's libraries do.
const TERAFLOPS: [u64; 2] = [40, 400];
/// In GB/s: PCIe 4 and NVLink.
const LINKS: [u64; 2] = [25, 300];

#[derive(Clone, Copy)]
struct Machine {
    teraflops: u64,
    link: u64,
    nccl: bool,
}

/// The median seconds for a step, and for the communication in it that was not hidden.
fn step_seconds(devices: &[Device], Machine { teraflops, link, nccl }: Machine) -> Result<[f64; 2]> {
    let simulation = Fault::simulate(LATENCY, link * 1_000_000_000);
    let simulation = simulation.like_cuda(teraflops * 1_000_000_000_000, MEMORY_BYTES_PER_SECOND, nccl);
    for &device in devices {
        let _simulated = simulation.clone().inject(device);
        consort::get_client(device)?;
    }
    let config = Config::new(serde_json::json!({"model_type": "gpt2"}))?.without_dropout();
    let model = LanguageModel::new(&config, devices[0])?;
    let mut trainer = DataParallel::new(model, AdamW::new(1e-4), devices)?.compute_dtype(DType::BF16)?;
    // The batch comes from the host, as a loader's would.
    let tokens = Tokens::from(Tensor::zeros([ROWS * devices.len(), TOKENS], DType::I64, Device::default()));
    let mut times = Vec::new();
    for _ in 0..STEPS {
        let start = Instant::now();
        let step = trainer.step(&tokens, |model, shard| model.loss(&shard.batch))?;
        times.push([start.elapsed(), step.communication].map(|time| time.as_secs_f64()));
    }
    times.sort_by(|a, b| a[0].total_cmp(&b[0]));
    Ok(times[times.len() / 2])
}

fn main() -> Result<()> {
    let mut unused = (1..).map(Device::Cpu);
    let mut devices = |count| unused.by_ref().take(count).collect::<Vec<_>>();
    for teraflops in TERAFLOPS {
        for link in LINKS {
            let [alone, _] = step_seconds(&devices(1), Machine { teraflops, link, nccl: false })?;
            for (nccl, count) in [true, false].into_iter().flat_map(|nccl| [2, 4, 8].map(|count| (nccl, count))) {
                let [seconds, communication] = step_seconds(&devices(count), Machine { teraflops, link, nccl })?;
                let line = serde_json::json!({
                    "simulated": true, "teraflops": teraflops, "link_gb_per_second": link, "nccl": nccl,
                    "devices": count, "seconds": seconds, "seconds_alone": alone,
                    "communication_seconds": communication, "efficiency": alone / seconds,
                });
                println!("{line}");
            }
        }
    }
    Ok(())
}
