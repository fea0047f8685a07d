//! Timing with events: no more waits than without it, a lane for each stream, and ranges for Nsight.

use std::collections::BTreeSet;

use consort::nn::Linear;
use consort::profile::{FindingKind, Profiler};
use consort::train::{DataParallel, Sgd};
use consort::{Device, Job, Tensor};
use tracing_subscriber::prelude::*;

use crate::emulation::*;

fn installed() -> Profiler {
    let profiler = Profiler::new();
    tracing_subscriber::registry().with(profiler.layer()).init();
    profiler
}

#[test]
fn a_recording_adds_no_wait_and_no_launch_and_has_a_lane_for_each_stream() {
    on_each(&["--gpus 2", "--gpus 2 --without nccl"], |options| {
        let profiler = installed();
        let mut trainer = DataParallel::new(Linear::new(16, 4, Device::Cpu(0)), Sgd::new(0.1), &gpus::<2>()).unwrap();
        let batch = Tensor::rand([8, 16], Device::Cpu(0));
        let mut steps = || {
            let before = [count("wait"), count("launch")];
            (0..3).for_each(|_| {
                drop(trainer.step(&batch, |model, shard| model.forward(&shard.batch).tanh().mean_all()).unwrap())
            });
            consort::sync_all().unwrap();
            [count("wait") - before[0], count("launch") - before[1]]
        };
        steps();
        let plain = steps();
        profiler.start().unwrap();
        assert_eq!(steps(), plain);
        let trace = profiler.stop().unwrap();

        let folder = tempfile::tempdir().unwrap();
        trace.save(folder.path().join("trace.json")).unwrap();
        let file: serde_json::Value =
            std::fs::read_to_string(folder.path().join("trace.json")).unwrap().parse().unwrap();
        let names = file["traceEvents"].as_array().unwrap().iter().filter(|event| event["name"] == "thread_name");
        let lanes: BTreeSet<&str> = names.map(|event| event["args"]["name"].as_str().unwrap()).collect();
        let exchange = if options.contains("nccl") { "cuda:1 copies to peers" } else { "cuda:1 collectives" };
        assert!(
            ["cuda:1", "cuda:1 uploads", "cuda:1 downloads", exchange].iter().all(|lane| lanes.contains(lane)),
            "{lanes:?}"
        );
        let summary = trace.summary();
        assert_eq!(summary.operations.iter().find(|row| row.name == "optimizer step").unwrap().clocks, ["device"]);
    });
}

#[test]
fn every_operation_is_timed_when_there_are_more_than_one_collection_takes() {
    on_each(&["--gpus 1"], |_| {
        let profiler = installed();
        let x = Tensor::rand([4, 4], Device::Cuda(0));
        x.softmax(1).wait().unwrap();
        let waits = count("wait");
        profiler.start().unwrap();
        (0..600).fold(x.clone(), |y, _| y.softmax(1)).wait().unwrap();
        let summary = profiler.stop().unwrap().summary();
        let softmax = summary.operations.iter().find(|row| row.name == "softmax").unwrap();
        assert!(softmax.calls == 600 && softmax.clocks == ["device"] && count("wait") == waits + 1, "{summary}");

        let job = Job::new().run_blocking(|| x.softmax(1).wait().map(|()| Job::current().unwrap())).unwrap();
        assert!(job.totals().operations == 1 && job.totals().run <= job.totals().elapsed);
    });
}

#[test]
fn kernels_that_are_compiled_in_every_step_are_a_finding() {
    on_each(&["--gpus 1"], |_| {
        let profiler = installed();
        let x = Tensor::rand([1 << 14], Device::Cuda(0));
        let is_found = |length: fn(usize) -> usize| {
            profiler.start().unwrap();
            for number in 1..=6 {
                let _span = tracing::info_span!("step", number).entered();
                (0..length(number)).fold(x.cos(), |y, _| y.sin()).wait().unwrap();
            }
            let findings = profiler.stop().unwrap().summary().findings;
            findings.iter().any(|finding| finding.kind == FindingKind::Recompilation && finding.line.contains(file!()))
        };
        assert_eq!([is_found(|_| 3), is_found(|number| number)], [false, true]);
    });
}

/// NVIDIA's own library passes the ranges on to a tool of ours, as it does to Nsight.
#[test]
fn an_attached_tool_gets_a_range_for_each_operation() {
    let folder = tempfile::tempdir().unwrap();
    let tool = folder.path().join("tool.so");
    let build = format!(
        "gcc -shared -fPIC -isystem \"$EMULATED_CUDA_TOOLKIT/include\" tests/emulator/nvtx_tool.c -o '{}'",
        tool.display()
    );
    stdout(&emulator("").args(["sh", "-c", &build]).output().unwrap());
    let run = "CUDA_HOME=$EMULATED_CUDA_TOOLKIT exec \"$0\" train --steps 1 --devices cuda:0";
    let output = emulator("").args(["sh", "-c", run, CONSORT]).env("NVTX_INJECTION64_PATH", &tool).output().unwrap();
    stdout(&output);
    let log = stderr(&output);
    assert!(log.contains("push linear backward in fc1 at src/models/small.rs:"), "{log}");
    assert_eq!(log.matches("nvtx push ").count(), log.matches("nvtx pop").count());
}
