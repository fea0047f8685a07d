//! How long a small urgent job takes behind one long operation, and how long that operation takes alone.
//!
//!     cargo bench --bench interruption -- [NAME...]
//!
//! `CONSORT_BENCH_DEVICES` lists the devices. It prints a line of JSON for each operation, with times in milliseconds.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use consort::{AttentionOptions, ConvOptions, Device, Job, Priority, Result, Tensor};

const URGENT_JOBS: usize = 500;
/// The urgent jobs end sooner if they take this long together.
const PATIENCE: Duration = Duration::from_secs(30);
const RUNS_ALONE: usize = 5;

/// An operation's name, its inputs' shapes, and a function that queues it.
type Long = (&'static str, &'static [&'static [usize]], fn(&[Tensor]) -> Tensor);

const LONG: [Long; 3] = [
    ("matmul", &[&[4096, 4096], &[4096, 4096]], |x| x[0].matmul(&x[1])),
    ("attention", &[&[1, 8, 8192, 64]], |x| x[0].attention(&x[0], &x[0], AttentionOptions::default())),
    ("conv", &[&[16, 256, 56, 56], &[256, 256, 3, 3]], |x| x[0].conv2d(&x[1], None, ConvOptions::default().padding(1))),
];

fn milliseconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64() * 1e3)
}

fn percentile(times: &mut [f64], percent: usize) -> f64 {
    times.sort_by(f64::total_cmp);
    times[(times.len() * percent).div_ceil(100) - 1]
}

/// Times small requests, each an upload, a layer and a read, at uneven intervals.
fn urgent_jobs(weight: &Tensor) -> Result<Vec<f64>> {
    let start = Instant::now();
    let job = Job::new().priority(Priority::High);
    let request = || Tensor::from_vec(vec![1.0f32; 64], [1, 64], weight.device()).matmul(weight).relu().to_vec::<f32>();
    let timed = |number: usize| {
        thread::sleep(Duration::from_micros(5_000 + number as u64 * 7919 % 10_000));
        milliseconds(|| job.run_blocking(request).map(drop))
    };
    (0..URGENT_JOBS).take_while(|_| start.elapsed() < PATIENCE).map(timed).collect()
}

fn measure(device: Device, (name, shapes, long): Long) -> Result<serde_json::Value> {
    let inputs: Vec<Tensor> = shapes.iter().map(|shape| Tensor::randn(shape, device)).collect();
    let weight = Tensor::randn([64, 64], device);
    let run = || Job::new().run_blocking(|| long(&inputs).wait());
    run()?;
    let mut alone = (0..RUNS_ALONE).map(|_| milliseconds(run)).collect::<Result<Vec<f64>>>()?;

    let stop = AtomicBool::new(false);
    let mut urgent = thread::scope(|scope| {
        let bulk =
            scope.spawn(|| std::iter::repeat_with(run).take_while(|_| !stop.load(Relaxed)).collect::<Result<()>>());
        let urgent = urgent_jobs(&weight);
        stop.store(true, Relaxed);
        bulk.join().expect("the bulk job does not panic").and(urgent)
    })?;
    Ok(serde_json::json!({
        "device": device, "operation": name, "alone_min": percentile(&mut alone, 1), "alone_p50": percentile(&mut alone, 50),
        "urgent_jobs": urgent.len(), "urgent_p50": percentile(&mut urgent, 50), "urgent_p99": percentile(&mut urgent, 99),
        "urgent_max": percentile(&mut urgent, 100),
    }))
}

fn main() -> Result<()> {
    let asked: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    for device in std::env::var("CONSORT_BENCH_DEVICES").unwrap_or("cpu".into()).split(',') {
        for long in LONG.into_iter().filter(|(name, ..)| asked.is_empty() || asked.iter().any(|asked| asked == name)) {
            println!("{}", measure(device.parse()?, long)?);
        }
    }
    Ok(())
}
