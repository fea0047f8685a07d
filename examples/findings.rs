//! Plants each kind of finding, shows what the profiler says of it, and then mends it.
//!
//!     cargo run --release --example findings -- [--gpu DEVICE] [--traces DIR] [NAME...]
//!
//! It fails if a fault is not found, or if a mended program has any finding. Three of the faults need `--gpu`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use clap::Parser;
use consort::nn::Linear;
use consort::profile::{FindingKind, Profiler, Trace};
use consort::train::{DataParallel, Sgd};
use consort::{Device, Job, Priority, Result, Tensor, get_client};
use tracing::info_span;
use tracing_subscriber::prelude::*;

const CPU: Device = Device::Cpu(0);

/// Plants each kind of finding, and mends it.
#[derive(Parser)]
struct Options {
    /// The faults to try [default: all]
    names: Vec<String>,
    /// A GPU, for the faults that the CPU cannot have.
    #[arg(long, value_name = "DEVICE")]
    gpu: Option<Device>,
    /// Save each trace in this folder, as NAME.json and NAME-mended.json.
    #[arg(long, value_name = "DIR")]
    traces: Option<PathBuf>,
}

/// A program that is told its device, and whether to be mended.
type Program = fn(Device, bool) -> Result<()>;

const ON_THE_CPU: [(&str, FindingKind, Program); 8] = [
    ("blocked", FindingKind::BlockedUrgentWork, blocked),
    ("starved", FindingKind::StarvedDevice, starved),
    ("communication", FindingKind::ExposedCommunication, communication),
    ("growth", FindingKind::GrowingMemory, growth),
    ("shortage", FindingKind::OutOfMemory, shortage),
    ("stall", FindingKind::StallingRead, stall),
    ("copy", FindingKind::HiddenCopy, copy),
    ("straggler", FindingKind::Straggler, straggler),
];
const ON_A_GPU: [(&str, FindingKind, Program); 3] = [
    ("recompiled", FindingKind::Recompilation, recompiled),
    ("decomposed", FindingKind::Decomposed, decomposed),
    ("transfer", FindingKind::HostTransfer, transfer),
];

/// Keeps a device busy for a while.
fn products(x: &Tensor, count: usize) -> Tensor {
    (0..count).fold(x.clone(), |y, _| y.matmul(x).softmax(-1))
}

/// An urgent request looks at a table that a background job is still rebuilding. Mended, it uses the old table.
fn blocked(device: Device, is_mended: bool) -> Result<()> {
    let old = Tensor::rand([512, 512], device);
    old.wait()?;
    let new = Job::new().name("reindex").priority(Priority::Low).run_blocking(|| Ok(products(&old, 48)))?;
    let table = if is_mended { &old } else { &new };
    Job::new().name("request").priority(Priority::High).run_blocking(|| table.amax_all().wait())?;
    new.wait()
}

/// Every step reads its batch from a slow disk. Mended, the batch is read once.
fn starved(device: Device, is_mended: bool) -> Result<()> {
    let read = || {
        let _span = info_span!("load").entered();
        thread::sleep(Duration::from_millis(60));
        Tensor::rand([128, 128], device)
    };
    let kept = read();
    for number in 1..=6 {
        let _span = info_span!("step", number).entered();
        products(&if is_mended { kept.clone() } else { read() }, 4).wait()?;
    }
    Ok(())
}

/// Four devices exchange a million gradients after every row. Mended, they do so after many rows.
fn communication(device: Device, is_mended: bool) -> Result<()> {
    let mut trainer =
        DataParallel::new(Linear::new(1024, 1024, device), Sgd::new(0.1), &[0, 1, 2, 3].map(Device::Cpu))?;
    let (rows, steps) = if is_mended { (4096, 2) } else { (4, 40) };
    let batch = Tensor::rand([rows, 1024], device);
    (0..steps).try_for_each(|_| trainer.step(&batch, |model, shard| model.forward(&shard.batch).mean_all()).map(drop))
}

/// A running sum of losses keeps every step's graph. Mended, it sums their values alone.
fn growth(device: Device, is_mended: bool) -> Result<()> {
    let weights = Tensor::rand([256, 256], device).requires_grad();
    let mut total = Tensor::rand([], device);
    for number in 1..=16 {
        let _span = info_span!("step", number).entered();
        let loss = products(&weights, 2).sum_all();
        total += if is_mended { loss.detach() } else { loss };
        total.wait()?;
    }
    Ok(())
}

/// The same, under a budget.
fn shortage(device: Device, is_mended: bool) -> Result<()> {
    let client = get_client(device)?;
    client.set_memory_budget(6 << 20);
    if let Err(error) = Job::new().name("training").run_blocking(|| growth(device, is_mended)) {
        println!("   The program is told: {error}");
    }
    client.set_memory_budget(None);
    Ok(())
}

/// A loop reads each result before it prepares the next batch. Mended, it reads them at the end.
fn stall(device: Device, is_mended: bool) -> Result<()> {
    let x = Tensor::rand([512, 512], device);
    let mut scores = Vec::new();
    for _ in 0..10 {
        let began = std::time::Instant::now();
        let score = products(&x, 2).sum_all();
        if !is_mended {
            score.item::<f32>()?;
        }
        scores.push(score);
        thread::sleep(began.elapsed() / 4);
    }
    Tensor::stack(&scores, 0).wait()
}

/// No view has the layout that `reshape` is asked for, so each call copies. Mended, it is copied once.
fn copy(device: Device, is_mended: bool) -> Result<()> {
    let table = Tensor::rand([32, 1024, 64], device).transpose(0, 1);
    let table = if is_mended { table.contiguous() } else { table };
    let sums: Vec<Tensor> = (0..20).map(|_| table.reshape([1024, 2048]).sum_all()).collect();
    Tensor::stack(&sums, 0).wait()
}

/// One replica also computes a costly penalty. Mended, both share it.
fn straggler(device: Device, is_mended: bool) -> Result<()> {
    let mut trainer = DataParallel::new(Linear::new(8, 1, device), Sgd::new(0.1), &[device, Device::Cpu(1)])?;
    let batch = Tensor::rand([2, 8], device);
    for _ in 0..8 {
        trainer.step(&batch, |model, shard| {
            let share = if is_mended { 8 } else { 1 + 14 * shard.first_row };
            model.forward(&shard.batch).mean_all() + products(&Tensor::rand([256, 256], shard.device), share).mean_all()
        })?;
    }
    Ok(())
}

/// Each step joins another number of operations, which is another kernel. Mended, all join the same.
fn recompiled(device: Device, is_mended: bool) -> Result<()> {
    let x = Tensor::rand([512, 512], device);
    let step = |number: usize| {
        let _span = info_span!("step", number).entered();
        (0..if is_mended { 4 } else { number }).fold(x.cos(), |y, _| y.sin()).sum_all()
    };
    Tensor::stack(&(1..=8).map(step).collect::<Vec<_>>(), 0).wait()
}

/// GPUs have no kernel for group norm. With one group, a layer norm over the same elements does the same.
fn decomposed(device: Device, is_mended: bool) -> Result<()> {
    let x = Tensor::rand([256, 4, 256], device);
    match is_mended {
        true => x.reshape([256, 1024]).layer_norm(None, None, 1e-5).wait(),
        false => x.group_norm(1, None, None, 1e-5).wait(),
    }
}

/// Each step brings its sum to the CPU's device, to add it there. Mended, all stays on the GPU.
fn transfer(device: Device, is_mended: bool) -> Result<()> {
    let x = Tensor::rand([1024, 1024], device);
    let sums: Vec<Tensor> = (0..8).map(|_| x.to(if is_mended { device } else { CPU }).sum_all()).collect();
    Tensor::stack(&sums, 0).wait()
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let profiler = Profiler::new();
    tracing_subscriber::registry().with(profiler.layer()).init();
    let record = |name: &str, run: &dyn Fn() -> Result<()>| -> Result<Trace> {
        profiler.start()?;
        run()?;
        let trace = profiler.stop()?;
        options.traces.iter().try_for_each(|folder| trace.save(folder.join(format!("{name}.json"))))?;
        Ok(trace)
    };

    let on_a_gpu = options.gpu.into_iter().flat_map(|gpu| ON_A_GPU.map(|case| (gpu, case)));
    let mut cases: Vec<_> = ON_THE_CPU.map(|case| (CPU, case)).into_iter().chain(on_a_gpu).collect();
    if let Some(unknown) = options.names.iter().find(|name| cases.iter().all(|(_, case)| case.0 != *name)) {
        eprintln!("error: there is no fault {unknown:?}, or it needs --gpu");
        return Ok(ExitCode::FAILURE);
    }
    cases.retain(|(_, case)| options.names.is_empty() || options.names.iter().any(|name| name == case.0));

    let mut is_right = true;
    for (device, (name, kind, program)) in cases {
        println!("{name}:");
        // This starts the devices, and compiles the kernels unless that is the fault.
        program(device, true)?;
        if device != CPU && kind != FindingKind::Recompilation {
            program(device, false)?;
        }
        let faulty = record(name, &|| program(device, false))?.summary();
        let mended = record(&format!("{name}-mended"), &|| program(device, true))?.summary();
        match faulty.findings.iter().find(|finding| finding.kind == kind) {
            Some(finding) => println!("   {}\n   at {}", finding.message, finding.line),
            None => println!("   It was not found:\n{faulty}"),
        }
        println!("   Mended, it has {} findings.", mended.findings.len());
        mended.findings.iter().for_each(|finding| println!("   {}", finding.message));
        is_right &= faulty.findings.iter().any(|finding| finding.kind == kind) && mended.findings.is_empty();
    }
    if options.gpu.is_none() && options.names.is_empty() {
        println!("Left out, since they need --gpu: {}.", ON_A_GPU.map(|case| case.0).join(", "));
    }
    Ok(if is_right { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
