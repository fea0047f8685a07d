//! Which kernels a device is asked to run, when operations are joined.

use std::time::Duration;

use consort::faults::Fault;
use consort::{ConvOptions, DType, Device, Generator, Job, Tensor, get_client};
use serde_json::Value;

use crate::harness::*;
use crate::profiling::{events, installed, record};

fn joins(device: Device) -> bool {
    !matches!(device, Device::TchCpu | Device::TchCuda(_) | Device::Mps | Device::TchVulkan)
}

fn compiles(device: Device) -> bool {
    matches!(device, Device::Cuda(_) | Device::Vulkan(_) | Device::Metal(_))
}

fn operations(events: &[Value]) -> impl Iterator<Item = &Value> {
    events.iter().filter(|event| event["cat"] == "operation" && event["args"]["kernel"] != "Neg")
}

/// Each chain's members, and each other kernel's name.
fn kernels(events: &[Value]) -> Vec<&str> {
    let name = |event: &'_ Value| if event["args"]["kernel"] == "Chain" { "members" } else { "kernel" };
    operations(events).map(|event| event["args"][name(event)].as_str().unwrap()).collect()
}

/// Queues a step of a small residual network, with `pause` called between its operations. Gives the gradients.
fn step(inputs: &[Tensor], pause: impl Fn()) -> Vec<Tensor> {
    let [image, filters, weight, bias] = inputs else { unreachable!() };
    let then = |x: Tensor| (pause(), x).1;
    let x = then(image.conv2d(filters, None, ConvOptions::default().padding(1)));
    let x = then(x.relu()).reshape([4, 16, 64]);
    drop(then(x.exp()));
    let hidden = then(x.linear(weight, Some(bias)));
    let hidden = then(hidden.gelu());
    let y = then(then(hidden.linear(weight, Some(bias))) + &x);
    let half = then(y.cast(DType::BF16));
    let positive = then(half.gt(0));
    let y = then(positive.where_cond(&half, 0.5));
    drop((half, positive));
    let grads = then(y.sum_all()).backward().unwrap();
    [filters, weight, bias].map(|leaf| grads.get(leaf).unwrap().clone()).into()
}

fn inputs(device: Device) -> Vec<Tensor> {
    let random = Generator::new(3);
    let leaves =
        [&[16, 3, 3, 3][..], &[64, 64], &[64]].map(|shape| (random.randn(shape, device) * 0.1).requires_grad());
    let inputs: Vec<Tensor> = [random.randn([4, 3, 8, 8], device)].into_iter().chain(leaves).collect();
    get_client(device).unwrap().sync().unwrap();
    inputs
}

#[test]
fn every_engine_repeats_its_bits_and_a_gpu_its_kernels_however_the_work_arrives() {
    alone(&[], || {
        let profiler = installed();
        for device in engines() {
            let inputs = inputs(device);
            let run = |is_frozen: bool, pause: Duration| {
                let mut grads = Vec::new();
                let trace = record(&profiler, || {
                    let frozen = is_frozen.then(|| freeze(device));
                    let queued = step(&inputs, || std::thread::sleep(pause));
                    let reads: Vec<_> = queued.iter().map(Tensor::to_vec_async::<f32>).collect();
                    drop(frozen);
                    grads.extend(reads.into_iter().flat_map(|read| pollster::block_on(read).unwrap()));
                });
                (grads, events(&trace))
            };
            let (wanted, at_once) = run(true, Duration::ZERO);
            let joined = ["Conv, Relu", "Linear, Gelu", "Linear, Add, Copy, Gt, Fill, Select", "Matmul, GeluBackward"];
            let missing: Vec<_> =
                joined.iter().filter(|chain| !kernels(&at_once).iter().any(|ran| ran.starts_with(**chain))).collect();
            assert!(!joins(device) || missing.is_empty(), "{device} lacks {missing:?} in {:?}", kernels(&at_once));
            for pause in [Duration::ZERO, Duration::from_millis(30)] {
                let (grads, events) = run(false, pause);
                assert!(grads == wanted, "{device}");
                if compiles(device) {
                    assert_eq!(kernels(&events), kernels(&at_once));
                    assert!(events.iter().all(|event| event["cat"] != "compile"));
                }
            }
        }
    });
}

#[test]
fn every_engine_lets_a_fault_strike_one_step_of_a_chain_and_fails_only_what_follows_it() {
    alone(&[], || {
        let profiler = installed();
        for device in engines() {
            let x = Tensor::rand([64, 64], device);
            let kept = floats(&x.matmul(&x).sin());
            let run = |fault: Fault| {
                let fault = fault.on("tanh").inject(device);
                let mut results = Vec::new();
                let trace = record(&profiler, || {
                    let frozen = freeze(device);
                    let sine = x.matmul(&x).sin();
                    let last = sine.tanh() * 2;
                    let reads = [sine, last].map(|x| x.to_vec_async::<f32>());
                    drop(frozen);
                    results.extend(reads.map(pollster::block_on));
                });
                assert_eq!((fault.strikes(), results[0].as_ref().unwrap()), (1, &kept));
                (results[1].clone().err().and_then(|error| error.operation()), kernels(&events(&trace)).join("; "))
            };
            let [delayed, failed, panicked] =
                [Fault::delay(Duration::ZERO), Fault::fail("ray"), Fault::panic("ray")].map(run);
            assert_eq!([delayed.0, failed.0, panicked.0], [None, Some("tanh"), Some("tanh")]);
            if joins(device) {
                assert_eq!([&*delayed.1, &*failed.1], ["Matmul, Sin, Tanh, Mul", "Matmul, Sin; Tanh; Mul"]);
            }
        }
    });
}

#[test]
fn every_engine_runs_a_callers_last_operations_once_somebody_needs_them() {
    alone(&[], || {
        for device in engines() {
            let client = get_client(device).unwrap();
            let x = Tensor::ones([64, 64], DType::F32, device);
            client.set_queue_bounds(1, 1).unwrap();
            let from_a_thread = std::thread::scope(|threads| threads.spawn(|| (&x + 1) * 2 - 1).join().unwrap());
            assert_eq!(floats(&from_a_thread), [3.0; 4096]);
            let _from_a_job = Job::new().run_blocking(|| Ok(x.matmul(&x) + 1)).unwrap();
            wait_until(|| client.status().live_bytes == 3 * x.nbytes());
            let _before_a_barrier = &x * 2;
            assert_eq!(client.memory().unwrap().live_bytes, 4 * x.nbytes());
        }
    });
}
