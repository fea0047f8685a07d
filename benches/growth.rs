//! How time and memory grow with the work, and how the rate of queueing holds up with many threads.
//!
//!     cargo bench --bench growth

use std::task::{Context, Waker};
use std::time::Instant;

use consort::faults::Fault;
use consort::models::small::Classifier;
use consort::train::{AdamW, Optimizer};
use consort::{DType, Device, Job, Priority, Result, Tensor, get_client};

/// Does some work of a size on a device, and gives the seconds for one run of it.
type Work = fn(usize, Device) -> Result<f64>;

fn median_seconds(mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    let timed = |_| {
        let start = Instant::now();
        run().map(|()| start.elapsed().as_secs_f64())
    };
    median((0..11).map(timed))
}

/// The first two runs only warm up.
fn median(runs: impl Iterator<Item = Result<f64>>) -> Result<f64> {
    let mut times = runs.collect::<Result<Vec<_>>>()?.split_off(2);
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

fn step(make: fn([usize; 2], usize, Device) -> Classifier, batch: usize, device: Device) -> Result<f64> {
    let (images, labels) = (Tensor::rand([batch, 1, 28, 28], device), Tensor::randint(0..10, [batch], device));
    let (mut model, mut optimizer) = (make([28, 28], 10, device), Optimizer::new(AdamW::new(1e-3)));
    median_seconds(|| {
        let grads = model.logits(&images).cross_entropy(&labels).backward()?;
        optimizer.step(&mut model, &grads)
    })
}

fn chain(elements: usize, device: Device) -> Result<f64> {
    let [x, a] = [(); 2].map(|()| Tensor::randn([elements], device));
    median_seconds(|| {
        let y = (&x * &a).sigmoid() * 2 - &x;
        y.wait()
    })
}

/// Shares `count` additions among threads.
fn additions(count: usize, threads: usize, device: Device) -> Result<f64> {
    let add = || {
        let y = Tensor::ones([16], DType::F32, device);
        (0..count / threads).fold(y.zeros_like(), |x, _| &x + &y).wait()
    };
    median_seconds(|| {
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..threads).map(|_| scope.spawn(add)).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("additions do not panic"))
        })
    })
}

/// Cancels `count` jobs of low priority that are queued behind an operation, and then answers an urgent one.
fn cancellations(count: usize, device: Device) -> Result<f64> {
    get_client(device)?.set_queue_bounds(1 << 20, 1 << 30)?;
    let x = Tensor::ones([16], DType::F32, device);
    let low = Job::new().priority(Priority::Low);
    let round = |_| {
        let stall = Fault::stall().on("neg").inject(device);
        let _long = -&x;
        while stall.strikes() == 0 {
            std::thread::yield_now();
        }
        let mut jobs: Vec<_> =
            (0..count).map(|_| Box::pin(low.run(async { (&x + 1).exp().wait_async().await }))).collect();
        jobs.iter_mut().for_each(|job| drop(job.as_mut().poll(&mut Context::from_waker(Waker::noop()))));
        let start = Instant::now();
        drop((jobs, stall));
        Job::new().priority(Priority::High).run_blocking(|| (&x * 2).wait())?;
        Ok(start.elapsed().as_secs_f64())
    };
    median((0..11).map(round))
}

fn main() -> Result<()> {
    let works: [(&str, Work, usize); 6] = [
        ("mlp, by batch", |batch, device| step(Classifier::mlp, batch, device), 128),
        ("cnn, by batch", |batch, device| step(Classifier::cnn, batch, device), 128),
        ("chain, by elements", chain, 1 << 22),
        ("additions, by number", |count, device| additions(count, 1, device), 100_000),
        ("cancelled jobs, by number", cancellations, 1_600),
        ("cancelled jobs, by number", cancellations, 16_000),
    ];
    let mut devices = (1..).map(Device::Cpu);
    for (name, work, size) in works {
        let [small, large] = [size, 10 * size].map(|size| {
            let device = devices.next().expect("there is no end of them");
            Ok::<_, consort::Error>((work(size, device)?, get_client(device)?.memory()?.peak_bytes as f64))
        });
        let (small, large) = (small?, large?);
        println!(
            "{name}: ten times {size} takes {:.1} ms, {:.1} times the time, and {:.1} times the memory",
            1e3 * large.0,
            large.0 / small.0,
            large.1 / small.1
        );
    }
    let [one, eight] = [1, 8].map(|threads| additions(400_000, threads, Device::Cpu(0)));
    println!("eight threads queue at {:.2} times the rate of one", one? / eight?);
    Ok(())
}
