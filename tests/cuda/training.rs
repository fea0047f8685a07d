//! Data-parallel training on GPUs: its results, its traffic, and its overlap.

use std::time::Duration;

use consort::faults::Fault;
use consort::nn::{Linear, Module};
use consort::train::{DataParallel, Sgd, Shard};
use consort::{Device, Generator, Reduction, Tensor};
use serde_json::Value;

use crate::emulation::*;
use crate::harness::{assert_mentions, floats, wait_until};

/// The losses, the last line and the warnings of `consort train`.
fn train(options: &str, arguments: &str) -> (Vec<f64>, Value, String) {
    let output = emulator(options).args([CONSORT, "train", "--json"]).args(arguments.split(' ')).output().unwrap();
    let mut lines: Vec<Value> = stdout(&output).lines().map(|line| line.parse().unwrap()).collect();
    let summary = lines.pop().unwrap();
    (lines.iter().map(|line| line["loss"].as_f64().unwrap()).collect(), summary, stderr(&output))
}

#[track_caller]
fn assert_close(got: &[f64], want: &[f64]) {
    assert!(got.len() == want.len() && got.iter().zip(want).all(|(a, b)| (a - b).abs() < 1e-4), "{got:?}\n{want:?}");
}

#[test]
fn two_gpus_learn_the_digits() {
    let (_, summary, warnings) = train("--gpus 2", "--devices cuda:0,cuda:1");
    assert!(summary["accuracy"].as_f64().unwrap() >= 0.95 && warnings.is_empty(), "{summary} {warnings}");
}

#[test]
fn losses_are_the_cpus_on_every_path_and_a_slower_one_is_warned_of_once() {
    let (want, ..) = train("", "--model cnn --steps 4 --devices cpu");
    for (options, warned) in [
        ("--without cublaslt", &["libcublasLt"][..]),
        ("--inject cublaslt-wrong", &["cuBLASLt fails its check"]),
        ("--inject cublaslt-declines", &["cuBLASLt has no algorithm"]),
        ("", &[]),
        ("--no-contraction --inject no-peer-access", &[]),
        ("--without nccl", &["libnccl.so.2"]),
        ("--without nccl --inject no-peer-access", &["libnccl.so.2"]),
        ("--without nccl --inject zeros", &["libnccl.so.2", "gives wrong data"]),
        ("--inject nccl-refuses", &["unhandled system error"]),
        ("--inject nccl-zeros", &["wrong sum"]),
    ] {
        let (got, _, warnings) =
            train(&format!("--gpus 3 {options}"), "--model cnn --steps 4 --devices cuda:0,cuda:1,cuda:2");
        assert_close(&got, &want);
        // The emulator has no cuDNN.
        let warned = [warned, &["libcudnn"]].concat();
        assert_mentions(&warnings, &warned);
        assert_eq!(warnings.lines().count(), warned.len(), "{options}: {warnings}");
    }
}

type Batch = (Tensor, Tensor);

/// Layers of `width` by `width`.
fn trainer(width: usize, layers: usize, devices: &[Device]) -> DataParallel<Vec<Linear>> {
    consort::seed(1);
    let model: Vec<Linear> = (0..layers).map(|_| Linear::new(width, width, Device::Cpu(0))).collect();
    DataParallel::new(model, Sgd::new(0.5), devices).unwrap()
}

fn batch(rows: usize, width: usize) -> Batch {
    let generator = Generator::new(2);
    (generator.randn([rows, width], Device::Cpu(0)), generator.randn([rows, width], Device::Cpu(0)))
}

/// Only the first layer's gradient passes through `sigmoid`.
#[allow(clippy::ptr_arg, reason = "it is the model's type")]
fn loss(model: &Vec<Linear>, shard: &Shard<Batch>) -> Tensor {
    let (x, y) = &shard.batch;
    let first = model[0].forward(x).sigmoid();
    model[1..].iter().fold(first, |x, layer| layer.forward(&x).tanh()).mse_loss(y, Reduction::Mean)
}

#[test]
fn a_steady_step_keeps_its_gradients_off_the_host() {
    on_each(&BOTH_WAYS, |options| {
        let mut trainer = trainer(600, 3, &gpus::<3>());
        let batch = batch(6, 600);
        let names = ["bytes_to_host", "bytes_from_host", "bytes_to_peers", "launches", "host_waits"];
        let mut step = || {
            let before = names.map(totals);
            trainer.step(&batch, loss).unwrap();
            let after = names.map(totals);
            std::array::from_fn(|name| (0..3).map(|gpu| after[name][gpu] - before[name][gpu]).max().unwrap())
        };
        step();
        let [to_host, from_host, to_peers, _, waits]: [u64; 5] = step();
        let gradient_bytes = 3 * 601 * 600 * 4;
        let tally_bytes = 4 * (3 + 2 * 6);
        assert!(to_host <= 4 << 10, "{to_host}");
        assert_eq!(from_host, 2 * 2 * 600 * 4, "only the shard is uploaded");
        assert!(to_peers.abs_diff(gradient_bytes * 4 / 3) <= 2 * tally_bytes, "{to_peers}");
        // Reading the stats waits five times.
        assert!(options.contains("nccl") || waits - 5 == 1, "{waits}");
    });
}

#[test]
fn buckets_are_25_mib_after_a_small_first_one() {
    on_each(&["--gpus 2"], |_| {
        let mut trainer = trainer(512, 30, &gpus::<2>());
        let before = calls().len();
        trainer.step(&batch(2, 512), loss).unwrap();
        let sums = calls().into_iter().skip(before).filter(|call| call.gpu == 0 && call.name == "all-reduce");
        let (layer, tally) = (513 * 512 * 4, 4 * (3 + 2 * 60));
        let bytes: Vec<usize> = sums.map(|call| call.detail.parse().unwrap()).collect();
        assert_eq!(bytes, [layer, 25 * layer, 4 * layer, tally]);
    });
}

#[test]
fn a_buckets_sum_is_launched_before_the_backward_pass_ends() {
    on_each(&BOTH_WAYS, |options| {
        let mut trainer = trainer(600, 3, &gpus::<3>());
        let batch = batch(6, 600);
        trainer.step(&batch, loss).unwrap();
        let leaving = if options.contains("nccl") { "copy-to" } else { "all-reduce" };
        let before = calls().len();
        // Every actor stops at its second `sigmoid`, which is the gradient's.
        let stalls = gpus::<3>().map(|gpu| Fault::stall().on("sigmoid").after(1).inject(gpu));
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let has_left = |gpu| calls()[before..].iter().any(|call| call.gpu == gpu && call.name == leaving);
                wait_until(|| stalls.iter().all(|stall| stall.strikes() == 1) && (0..3).all(has_left));
            });
            trainer.step(&batch, loss).unwrap();
        });
    });
}

/// Four losses, and then some weights.
fn four_steps(trainer: &mut DataParallel<Vec<Linear>>) -> Vec<f64> {
    let batch = batch(6, 600);
    let losses: Vec<f64> = (0..4).map(|_| trainer.step(&batch, loss).unwrap().loss.into()).collect();
    let biases = floats(&trainer.model().state_dict()["0.bias"]);
    [losses, biases.into_iter().map(f64::from).collect()].concat()
}

#[test]
fn an_elastic_run_goes_on_by_copies_when_nccl_fails_or_stalls_with_no_gpu_lost() {
    on_each(&["--gpus 2 --inject nccl-error:1:4", "--gpus 2 --inject nccl-stall:0:5"], |_| {
        let mut on_gpus = trainer(600, 2, &gpus::<2>()).elastic(true);
        assert_close(&four_steps(&mut on_gpus), &four_steps(&mut trainer(600, 2, &[Device::Cpu(0)])));
        assert_eq!((on_gpus.devices(), count("abort"), count("communicator")), (&gpus::<2>()[..], 2, 2));
        on_gpus.nccl().unwrap();
        assert_eq!(count("communicator"), 4, "to insist is to connect anew");
    });
}

#[test]
fn an_elastic_run_goes_on_when_a_gpu_dies_or_hangs_inside_a_sum() {
    let machines = [
        "--gpus 3 --inject death:0:4",
        "--gpus 3 --inject death:2:5",
        "--gpus 3 --inject hang:1:4",
        "--gpus 3 --inject fault:1:70",
        "--gpus 3 --without nccl --inject death:0:14",
        "--gpus 3 --without nccl --inject hang:2:15",
    ];
    on_each(&machines, |options| {
        let want = four_steps(&mut trainer(600, 2, &[Device::Cpu(0)]));
        let limit = Duration::from_secs(if options.contains("hang") { 20 } else { 600 });
        let mut trainer = trainer(600, 2, &gpus::<3>()).elastic(true).stall_limit(limit).unwrap();
        assert_close(&four_steps(&mut trainer), &want);

        let victim: u32 = options.split(':').nth(1).unwrap().parse().unwrap();
        assert!(trainer.devices().len() == 2 && !trainer.devices().contains(&Device::Cuda(victim)));
        if !options.contains("nccl") {
            assert_eq!(count("communicator"), 3 + 2, "the survivors go on with NCCL");
            wait_until(|| count("abort") == 3);
        }
    });
}
