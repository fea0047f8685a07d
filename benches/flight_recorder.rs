//! What it costs to leave the flight recorder on, and what a job's totals cost.
//!
//!     cargo bench --bench flight_recorder -- [MINUTES]
//!
//! It times decoding steps of SmolLM2-135M in Q8_0, from the hub or from `CONSORT_BENCH_GGUF`. With `MINUTES`, it instead
//! records a stream of requests for that long, and prints its resident memory every minute.

use std::time::{Duration, Instant};

use consort::models::{LanguageModel, Model};
use consort::nn::Module;
use consort::profile::{FlightRecorderOptions, Profiler};
use consort::{Batching, Device, Job, Result, SchedulerOptions, Tensor};
use serde_json::json;
use tracing::dispatcher::with_default;
use tracing::{Dispatch, info_span};
use tracing_subscriber::prelude::*;

const CPU: Device = Device::Cpu(0);
/// A text's length, and how many texts are decoded for each ratio.
const TOKENS: u32 = 64;
const TEXTS: usize = 12;

type Step<'a> = &'a mut dyn FnMut() -> Result<()>;

fn timed(step: Step) -> Result<f64> {
    let start = Instant::now();
    step().map(|()| start.elapsed().as_secs_f64())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The time of a step as `with` runs it, over its time as `without` does: the median of neighbouring steps, in
/// alternating order. The second number is the step's own time.
fn ratio(
    model: &LanguageModel,
    with: impl Fn(Step) -> Result<f64>,
    without: impl Fn(Step) -> Result<f64>,
) -> Result<[f64; 2]> {
    let [mut ratios, mut plain] = [Vec::new(), Vec::new()];
    for _ in 0..TEXTS {
        let mut cache = model.cache(256);
        let mut step = || model.next_logits(&[100], &mut cache)?.to_vec::<f32>().map(drop);
        for pair in 0..TOKENS / 2 {
            let first = (pair % 2 == 0).then(|| without(&mut step)).transpose()?;
            let changed = with(&mut step)?;
            let unchanged = first.map_or_else(|| without(&mut step), Ok)?;
            ratios.push(changed / unchanged);
            plain.push(unchanged);
        }
    }
    Ok([median(ratios), median(plain)])
}

fn costs(profiler: &Profiler, subscriber: &Dispatch, options: FlightRecorderOptions) -> Result<()> {
    let model = match std::env::var_os("CONSORT_BENCH_GGUF") {
        Some(file) => LanguageModel::from_pretrained(file, CPU)?,
        None => {
            let mut model = LanguageModel::from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", CPU)?;
            model.quantize("q8_0".parse()?)?;
            model
        }
    };
    let model = model.detached();
    let in_a_job = |step: Step| timed(&mut || Job::new().name("step").run_blocking(&mut *step));
    let [itself, seconds] = ratio(&model, timed, timed)?;
    let [totals, _] = ratio(&model, in_a_job, timed)?;

    let recorded = |step: Step| {
        with_default(subscriber, || {
            profiler.start()?;
            let time = in_a_job(step);
            profiler.stop().and(time)
        })
    };
    let [fresh, _] = ratio(&model, recorded, in_a_job)?;

    // The ring stays on, so that it is full and forgets as much as it takes in. Only a thread with its subscriber is heard.
    let _recorder = with_default(subscriber, || profiler.flight_recorder(options))?;
    let heard = |step: Step| with_default(subscriber, || in_a_job(step));
    ratio(&model, heard, heard)?;
    let [ring, _] = ratio(&model, heard, in_a_job)?;
    let line = json!({
        "step_seconds": seconds, "over_itself": itself, "in_a_job_over_not": totals,
        "new_recording_over_none": fresh, "full_ring_over_unheard": ring,
    });
    println!("{line}");
    Ok(())
}

fn resident_mebibytes() -> u64 {
    let process = sysinfo::get_current_pid().expect("the system has processes");
    let mut system = sysinfo::System::new();
    system.refresh_processes(sysinfo::ProcessesToUpdate::Some(&[process]), false);
    system.process(process).map_or(0, |process| process.memory() >> 20)
}

/// Every request has a name, a span and a size of its own, and some fail, so that traces are saved too.
fn endure(profiler: &Profiler, options: FlightRecorderOptions, minutes: u64) -> Result<()> {
    let _recorder = profiler.flight_recorder(options.interval(Duration::from_secs(60)).files(2))?;
    let pool = SchedulerOptions::new(&[CPU]).start(|device| Ok(Tensor::rand([16, 16], device)))?;
    let batcher = pool.batcher(Batching::new(8, Duration::ZERO), |weights, rows: &[usize]| {
        let layer = |x: Tensor, index: usize| info_span!("layer", index).in_scope(|| x.matmul(weights).softmax(-1));
        let answer = |&rows: &usize| (0..20).fold(Tensor::rand([rows, 16], CPU), layer).sum_all().item::<f32>();
        rows.iter().map(answer).collect()
    })?;
    let start = Instant::now();
    let mut requests = 0;
    for minute in 1..=minutes {
        while start.elapsed() < Duration::from_secs(60 * minute) {
            requests += 1;
            let job = Job::new().name(format!("request {requests}"));
            let job = if requests % 5000 == 0 { job.timeout(Duration::ZERO) } else { job };
            drop(info_span!("http", requests).in_scope(|| batcher.submit_blocking(&job, 1 + requests % 97)));
            std::thread::sleep(Duration::from_millis(5));
        }
        println!("{}", json!({"minute": minute, "requests": requests, "resident_mib": resident_mebibytes()}));
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let options = FlightRecorderOptions::new(folder.path());
    let profiler = Profiler::new();
    let subscriber = Dispatch::new(tracing_subscriber::registry().with(profiler.layer()));
    match std::env::args().skip(1).find(|argument| !argument.starts_with("--")) {
        Some(minutes) => {
            tracing::dispatcher::set_global_default(subscriber)?;
            Ok(endure(&profiler, options, minutes.parse()?)?)
        }
        None => Ok(costs(&profiler, &subscriber, options)?),
    }
}
