//! A long operation gives way to urgent work, and stops when nobody wants it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::scope;

use consort::Priority::{High, Low, Normal};
use consort::custom::{CustomOp, TensorSpec};
use consort::faults::Fault;
use consort::{AttentionOptions, ConvOptions, DType, Device, ErrorKind, Generator, Job, Tensor, get_client};

use crate::harness::*;
use crate::priorities::at;
use crate::profiling::{events, installed, record};

fn is_running(operation: &str, device: Device) -> bool {
    get_client(device).unwrap().status().running.is_some_and(|running| running.operation == operation)
}

/// An operation that gives way again and again until it is released, and then gives 1.
#[derive(Default)]
struct Endless(Arc<AtomicBool>);

impl Endless {
    fn queue(&self, name: &'static str, elements: usize, device: Device) -> Tensor {
        let released = self.0.clone();
        let op = CustomOp::new(name, move |_| Ok(vec![TensorSpec::new(DType::F32, [elements])])).cpu(move |call| {
            while !released.load(SeqCst) {
                call.give_way()?;
                std::thread::yield_now();
            }
            call.output::<f32>(0).map(|output| output.fill(1.0))
        });
        let [output] = op.apply_on(device, &[]);
        wait_until(|| is_running(name, device));
        output
    }

    fn release(&self) {
        self.0.store(true, SeqCst);
    }
}

#[test]
fn each_priority_interrupts_those_below_it_and_no_other() {
    watched(|| {
        let [device] = fresh();
        let [low, normal] = [(); 2].map(|()| Endless::default());
        let x = vector(&[2.0], device);
        let first = at(Low, || low.queue("low", 1, device));
        let peer = at(Low, || x.neg().to_vec_async::<f32>());
        let second = at(Normal, || normal.queue("normal", 1, device));
        assert_eq!(at(High, || floats(&(&x * 3))), [6.0]);
        wait_until(|| is_running("normal", device));
        normal.release();
        assert_eq!(floats(&second), [1.0]);
        wait_until(|| is_running("low", device));
        let peer = begun(peer);
        low.release();
        assert_eq!((floats(&first), pollster::block_on(peer).unwrap()), (vec![1.0], vec![-2.0]));
    });
}

#[test]
fn urgent_work_that_needs_the_result_waits_for_it_and_its_memory_counts_meanwhile() {
    watched(|| {
        let [device] = fresh();
        let endless = Endless::default();
        get_client(device).unwrap().set_memory_budget(6000);
        let long = at(Low, || endless.queue("long", 1000, device));
        let error = at(High, || Tensor::zeros([1000], DType::F32, device).wait().unwrap_err());
        assert_eq!(error.shortage().unwrap().live_bytes, 4000);
        let total = begun(Job::new().priority(High).run(async { long.sum_all().item_async::<f32>().await }));
        let barrier = begun(get_client(device).unwrap().sync_async());
        endless.release();
        assert_eq!(pollster::block_on(total).unwrap(), 1000.0);
        pollster::block_on(barrier).unwrap();
    });
}

#[test]
fn an_operation_stops_once_it_is_cancelled_and_its_result_is_dropped() {
    watched(|| {
        let [device] = fresh();
        let client = get_client(device).unwrap();
        let endless = Endless::default();
        let (job, shared) = at(Low, || (Job::current().unwrap(), endless.queue("long", 1000, device)));
        job.cancel();
        at(High, || floats(&vector(&[1.0], device)));
        wait_until(|| is_running("long", device));
        drop(shared);
        assert_eq!(client.memory().unwrap().live_bytes, 0);
        wait_until(|| client.status().cancelled == 1);
        assert_eq!(client.status().failures, 0);
    });
}

#[test]
fn an_interrupted_operation_is_not_starved_and_ends_with_its_device() {
    watched(|| {
        let [device] = fresh();
        let client = get_client(device).unwrap();
        let endless = Endless::default();
        let long = at(Low, || endless.queue("long", 1, device));
        let x = Tensor::rand([100, 100], device);
        let done = AtomicBool::new(false);
        scope(|threads| {
            threads.spawn(|| {
                at(High, || std::iter::repeat_with(|| drop(x.matmul(&x).remainder(2))).any(|()| done.load(SeqCst)))
            });
            wait_until(|| client.status().queued > 500);
            endless.release();
            assert_eq!(at(Low, || floats(&long)), [1.0]);
            done.store(true, SeqCst);
        });
        let doomed = Endless::default().queue("doomed", 1, device);
        assert_eq!(client.shutdown(std::time::Duration::ZERO).unwrap_err().kind(), ErrorKind::Timeout);
        assert_eq!(doomed.wait().unwrap_err().kind(), ErrorKind::DeviceLost);
        wait_until(|| client.status().running.is_none());
    });
}

#[test]
fn an_urgent_job_that_fills_its_queue_gets_room_again_while_the_operation_is_interrupted() {
    watched(|| {
        let [device] = fresh();
        let endless = Endless::default();
        let x = vector(&[0.0], device);
        get_client(device).unwrap().set_queue_bounds(4, 1 << 20).unwrap();
        let _long = at(Low, || endless.queue("long", 1, device));
        let _slow = Fault::delay(std::time::Duration::from_micros(200)).on("add").inject(device);
        assert_eq!(at(High, || floats(&(0..500).fold(x, |x, _| x + 1))), [500.0]);
        endless.release();
    });
}

#[test]
fn a_closure_that_holds_a_lock_never_runs_inside_itself() {
    watched(|| {
        let [device] = fresh();
        let released = Arc::new(AtomicBool::new(false));
        let state = (std::sync::Mutex::new(0), released.clone());
        let op = CustomOp::new("locked", |_| Ok(vec![TensorSpec::new(DType::I32, [])])).cpu(move |call| {
            let mut calls = state.0.try_lock().expect("the closure is not under way");
            while !state.1.load(SeqCst) {
                call.give_way()?;
            }
            *calls += 1;
            call.output::<i32>(0).map(|output| output[0] = *calls)
        });
        let [first] = at(Low, || op.apply_on(device, &[]));
        wait_until(|| is_running("locked", device));
        let [second] = at(High, || op.apply_on(device, &[]));
        std::thread::sleep(std::time::Duration::from_millis(50));
        released.store(true, SeqCst);
        assert_eq!([first, second].map(|count| count.item::<i32>().unwrap()), [1, 2]);
    });
}

#[test]
fn a_job_that_goes_on_still_gets_the_error_of_a_running_closure_whose_result_it_dropped() {
    watched(|| {
        let [device] = fresh();
        let released = Arc::new(AtomicBool::new(false));
        let is_released = released.clone();
        let op = CustomOp::new("doomed", |_| Ok(vec![TensorSpec::new(DType::I32, [])])).cpu(move |call| {
            while !is_released.load(SeqCst) {
                call.give_way()?;
            }
            Err(consort::Error::new(ErrorKind::Invalid, "it fails in the end"))
        });
        let outcome = Job::new().run_blocking(|| {
            let part =
                begun(Job::current().unwrap().run(async { op.apply_on::<1>(device, &[])[0].wait_async().await }));
            wait_until(|| is_running("doomed", device));
            drop(part);
            at(High, || floats(&vector(&[1.0], device)));
            released.store(true, SeqCst);
            get_client(device)?.sync()
        });
        assert_mentions(outcome.unwrap_err(), &["it fails in the end"]);
    });
}

type Long = fn(&Generator, Device) -> Tensor;

/// Each is the name of a long operation, and a function that queues it. Attention's has a backward pass too.
const LONG: [(&str, Long); 3] = [
    ("matmul", |random, device| random.randn([1024, 1024], device).matmul(&random.randn([1024, 1024], device)).relu()),
    ("attention", |random, device| {
        let [query, key, value] = [(); 3].map(|()| random.randn([1, 2, 1024, 64], device).requires_grad());
        let loss = query.attention(&key, &value, AttentionOptions::default()).sum_all();
        loss.backward().unwrap().get(&key).unwrap().clone()
    }),
    ("conv2d", |random, device| {
        let weight = random.randn([96, 96, 3, 3], device);
        random.randn([4, 96, 56, 56], device).conv2d(&weight, None, ConvOptions::default())
    }),
];

#[test]
fn products_attention_and_convolutions_give_way_with_the_same_bits() {
    alone(&[], || {
        let [device] = fresh();
        let profiler = installed();
        let small = Tensor::rand([128, 128], device);
        let product = floats(&small.matmul(&small));
        for (name, long) in LONG {
            let wanted = floats(&long(&Generator::new(1), device));
            let trace = record(&profiler, || {
                let mut read = Box::pin(at(Low, || long(&Generator::new(1), device).to_vec_async::<f32>()));
                let got = loop {
                    assert!(at(High, || floats(&small.matmul(&small))) == product);
                    std::thread::sleep(std::time::Duration::from_millis(1));
                    if let Some(got) = pollster::block_on(futures_lite::future::poll_once(&mut read)) {
                        break got.unwrap();
                    }
                };
                assert!(got == wanted, "{name}");
            });
            let events = events(&trace);
            let low = events.iter().filter(|event| event["args"]["priority"] == "low" && event["name"] == name);
            let (parts, ends): (Vec<_>, Vec<_>) = low.partition(|event| event["args"]["interrupted"] == true);
            assert!(
                !parts.is_empty() && ends.len() == 1 + usize::from(name == "attention"),
                "{name}: {} parts, {} ends",
                parts.len(),
                ends.len()
            );
        }
    });
}

/// Run to its end, the product would outlast the test's watchdog.
#[test]
fn a_huge_product_stops_between_its_tiles() {
    watched(|| {
        let [device] = fresh();
        let client = get_client(device).unwrap();
        let x = Tensor::ones([1, 1], DType::F32, device).expand([2048, 1 << 24]);
        let job = begun(Job::new().run(async { x.matmul(&x.transpose(0, 1)).wait_async().await }));
        wait_until(|| is_running("matmul", device));
        drop(job);
        assert_eq!(client.memory().unwrap().live_bytes, 4);
        wait_until(|| client.status().cancelled == 1);
    });
}

#[test]
fn every_engine_of_ours_cuts_a_large_product_for_an_urgent_job_with_the_same_bits() {
    alone(&[], || {
        let profiler = installed();
        let is_ours =
            |device: &Device| matches!(device, Device::Cuda(_) | Device::Vulkan(_) | Device::Metal(_) | Device::Cpu(_));
        for device in engines().into_iter().filter(is_ours) {
            let [batch, side] = if matches!(device, Device::Cpu(_)) { [4, 1024] } else { [4096, 16] };
            let x = Tensor::rand([batch, side, side], device);
            let small = vector(&[1.0, 2.0], device);
            let wanted = floats(&x.matmul(&x));
            floats(&small.sum_all());
            let mut interruptions = 0;
            // Urgent work may happen to come only before the product and after it.
            wait_until(|| {
                let trace = record(&profiler, || {
                    let mut read = Box::pin(at(Low, || x.matmul(&x).to_vec_async::<f32>()));
                    let got = loop {
                        assert_eq!(at(High, || floats(&small.sum_all())), [3.0]);
                        if let Some(got) = pollster::block_on(futures_lite::future::poll_once(&mut read)) {
                            break got.unwrap();
                        }
                    };
                    assert!(got == wanted, "{device}");
                });
                interruptions += events(&trace).iter().filter(|event| event["args"]["interrupted"] == true).count();
                interruptions > 0
            });
        }
    });
}
