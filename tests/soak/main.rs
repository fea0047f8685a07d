//! Threads, tasks, sessions and partitioned trainers share devices and preempt each other, while jobs are cancelled and
//! devices are starved, broken and lost. Whatever survives must be right, nothing may hang, and memory must not grow.
//!
//! `CONSORT_SOAK_SECONDS` is 6 by default, `CONSORT_SOAK_SEED` is 0, and `CONSORT_TEST_DEVICES` adds to three CPU devices.

#[path = "../support/devices.rs"]
mod listed;
mod program;
mod sessions;
mod training;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::{Duration, Instant};

use consort::faults::Fault;
use consort::{Device, Error, ErrorKind, Job, Priority, Result, get_client};
use futures_util::future::join_all;
use program::{Dice, Known, Shelves, queue};

const PROGRAMS: usize = 40;
const INJECTED: &str = "an injected fault";
/// A lost actor's record is kept, for its tensors to name.
const BYTES_FOR_A_LOSS: usize = 8 << 10;

static HEAP: AtomicUsize = AtomicUsize::new(0);
static RIGHT: AtomicUsize = AtomicUsize::new(0);
static FAILED: AtomicUsize = AtomicUsize::new(0);
static LOSSES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every block comes from the system allocator, and goes back to it.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

fn judge(outcome: Result<(Vec<f32>, Vec<f32>)>) {
    match outcome {
        Ok((got, expected)) => assert_eq!((RIGHT.fetch_add(1, Relaxed), got).1, expected),
        Err(error) => require_provoked(&error),
    }
}

fn require_provoked(error: &Error) {
    use ErrorKind::*;
    let provoked = matches!(error.kind(), OutOfMemory | DeviceLost | Timeout | Cancelled | Overloaded);
    assert!(provoked || error.to_string().contains(INJECTED), "{error}");
    FAILED.fetch_add(1, Relaxed);
}

fn read(Known { tensor, values }: Known) -> Result<(Vec<f32>, Vec<f32>)> {
    Ok((tensor.to_vec()?, values))
}

fn job(dice: &mut Dice) -> Job {
    job_with_timeout(dice).0
}

fn job_with_timeout(dice: &mut Dice) -> (Job, Duration) {
    let timeout = Duration::from_millis(dice.pick(&[1, 5, 600_000, 600_000]));
    (Job::new().priority(dice.pick(&[Priority::Low, Priority::Normal, Priority::High])).timeout(timeout), timeout)
}

/// For work on state that outlives its jobs. A timeout in a job with time to spare is one that an earlier job left there.
fn on_lasting_state<T>(dice: &mut Dice, work: impl FnOnce(&Job) -> Result<T>) -> Result<T> {
    let (job, timeout) = job_with_timeout(dice);
    work(&job).inspect_err(|error| {
        let has_given_up = matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Cancelled);
        assert!(!has_given_up || timeout < Duration::from_secs(1), "{error}");
    })
}

fn in_thread(mut dice: Dice, devices: &[Device], shelves: &Shelves) {
    for _ in 0..PROGRAMS {
        match dice.below(4) {
            0 => drop(queue(&mut dice, devices, shelves)),
            1 => judge(job(&mut dice).run_blocking(|| read(queue(&mut dice, devices, shelves)))),
            _ => judge(read(queue(&mut dice, devices, shelves))),
        }
    }
}

async fn in_task(mut dice: Dice, devices: &[Device], shelves: &Shelves) {
    for _ in 0..PROGRAMS {
        let (job, patience) = (job(&mut dice), Duration::from_millis(dice.pick(&[0, 2, 600_000])));
        let work = job.run(async {
            let Known { tensor, values } = queue(&mut dice, devices, shelves);
            Ok((tensor.to_vec_async().await?, values))
        });
        tokio::time::timeout(patience, work).await.into_iter().for_each(judge);
    }
}

fn make_trouble(dice: &mut Dice, device: Device) {
    let (client, pause) = (get_client(device).unwrap(), Duration::from_micros(dice.below(4000) as u64));
    let roll = dice.below(40);
    let loses_device = roll == 0 && matches!(device, Device::Cpu(_));
    let fault = match roll {
        _ if loses_device => Some(Fault::lose_device().times(1)),
        1 => Some(Fault::panic(INJECTED).after(dice.below(9)).times(1)),
        2 => Some(Fault::fail(INJECTED).after(dice.below(9)).times(2)),
        3..9 => Some(Fault::stall()),
        _ => None,
    };
    client.set_memory_budget((dice.below(20) == 0).then(|| dice.below(1 << 20)));
    client.set_queue_bounds(dice.pick(&[8, 1024]), dice.pick(&[1 << 15, 32 << 20])).unwrap();
    client.set_look_ahead(dice.below(4) > 0);
    consort::set_threads(1 + dice.below(3)).unwrap();
    let fault = fault.map(|fault| fault.inject(device));
    thread::sleep(pause);
    // A scheduler may reopen the device before `mend` sees that it was lost.
    LOSSES.fetch_add(fault.filter(|_| loses_device).map_or(0, |fault| fault.strikes()), Relaxed);
    client.set_memory_budget(None);
    mend(device);
}

fn mend(device: Device) {
    if get_client(device).map_or(true, |client| client.memory().is_err()) {
        consort::reopen(device).unwrap();
    }
}

/// Returns the size of the heap once all is quiet again.
fn round(seed: u64, devices: &[Device]) -> usize {
    let (shelves, over, dice) = (Shelves::default(), AtomicBool::new(false), |worker: u64| Dice(seed << 8 | worker));
    thread::scope(|scope| {
        let (shelves, over) = (&shelves, &over);
        scope.spawn(move || {
            let mut dice = dice(0);
            while !over.load(Relaxed) {
                let device = dice.pick(devices);
                make_trouble(&mut dice, device);
            }
        });
        let threads = [1, 2, 3, 4].map(|worker| scope.spawn(move || in_thread(dice(worker), devices, shelves)));
        let executors = [16, 32].map(|first| {
            let tasks = (first..first + 4).map(move |worker| in_task(dice(worker), devices, shelves));
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
            scope.spawn(move || drop(runtime.block_on(join_all(tasks))))
        });
        let others = [
            scope.spawn(move || sessions::take_turns(dice(5), devices)),
            scope.spawn(move || training::train(dice(6), devices)),
        ];
        let ended: Vec<_> =
            threads.into_iter().chain(executors).chain(others).map(|worker| worker.join().is_ok()).collect();
        over.store(true, Relaxed);
        assert!(!ended.contains(&false));
    });
    shelves.into_all().for_each(|known| judge(read(known)));
    // A transfer that nobody reads may be under way until both ends have answered once.
    devices.iter().for_each(|&device| mend(device));
    for client in devices.iter().map(|&device| get_client(device).unwrap()) {
        client.trim();
        assert_eq!(client.memory().unwrap().live_bytes, 0, "{client:?}");
    }
    HEAP.load(Relaxed).saturating_sub(LOSSES.load(Relaxed) * BYTES_FOR_A_LOSS)
}

#[test]
fn what_survives_is_right_and_nothing_hangs_or_grows() {
    let setting = |name, default: u64| std::env::var(name).map_or(default, |text| text.parse().expect(name));
    let (seconds, seed) = (setting("CONSORT_SOAK_SECONDS", 6), setting("CONSORT_SOAK_SEED", 0));
    let others = listed::listed("").into_iter().map(|(_, device)| device);
    let devices: Vec<Device> = (1..=3).map(Device::Cpu).chain(others).collect();
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if panic.payload_as_str() != Some(INJECTED) {
            report(panic);
        }
    }));

    let (start, mut heaps) = (Instant::now(), Vec::new());
    while start.elapsed().as_secs() < seconds || heaps.len() < 6 {
        let ((done, heap), devices, seed) = (channel(), devices.clone(), seed << 32 | heaps.len() as u64);
        thread::spawn(move || done.send(round(seed, &devices)));
        match heap.recv_timeout(Duration::from_secs(300)) {
            Ok(heap) => heaps.push(heap),
            Err(RecvTimeoutError::Timeout) => panic!("round {} hung: {:#?}", heaps.len(), consort::statuses()),
            Err(_) => panic!("round {} failed", heaps.len()),
        }
    }
    let [right, failed, losses] = [&RIGHT, &FAILED, &LOSSES].map(|count| count.load(Relaxed));
    // Tables and compiled kernels fill up at first.
    let (middle, last) = (heaps[..heaps.len() * 2 / 3].iter().max().unwrap(), heaps[heaps.len() - 1]);
    let heap = HEAP.load(Relaxed);
    println!("{} rounds: {right} right, {failed} failed, {losses} devices lost; a heap of {heap} bytes", heaps.len());
    let [turns, steps] = [&sessions::TURNS, &training::STEPS].map(|count| count.load(Relaxed));
    println!("{turns} turns of sessions and {steps} training steps were right");
    assert!(right > failed / 4 && failed > 0 && turns > 0 && steps > 0);
    assert!(last <= middle + middle / 4 + (2 << 20), "the heap grew from {middle} to {last} bytes");
}
