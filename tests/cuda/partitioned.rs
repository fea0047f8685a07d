//! Partitioned training, and training over ranks, on emulated GPUs.

use std::process::Output;

use serde_json::Value;
use tempfile::NamedTempFile;

use crate::emulation::*;

/// `consort train` with each rank's devices, and the emulator's stats.
fn train(options: &str, ranks: &[&str], flags: &str) -> (Output, String) {
    let stats = NamedTempFile::new().unwrap();
    let mut command = emulator(&format!("--gpus 4 --stats {} {options}", stats.path().display()));
    if ranks.len() > 1 {
        command.args(["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
    }
    for (rank, devices) in ranks.iter().enumerate() {
        command.args((rank > 0).then_some(":")).args(["-n", "1"].into_iter().filter(|_| ranks.len() > 1));
        command.args([CONSORT, "train", "--json", "--batch-size", "30", "--devices", devices]).args(flags.split(' '));
    }
    (command.output().unwrap(), std::fs::read_to_string(&stats).unwrap())
}

/// The loss of each step, the last time that it was taken.
fn losses(output: &Output) -> Vec<f64> {
    let mut losses = Vec::new();
    for line in stdout(output).lines().map(|line| line.parse::<Value>().unwrap()) {
        if let Some((step, loss)) = line["step"].as_u64().zip(line["loss"].as_f64()) {
            losses.truncate(step as usize - 1);
            losses.push(loss);
        }
    }
    losses
}

#[track_caller]
fn assert_follows_the_cpu(output: &Output, steps: usize) {
    let (got, want) = (losses(output), losses(&train("", &["cpu"], &format!("--steps {steps}")).0));
    assert!(got.len() == steps && got.iter().zip(&want).all(|(a, b)| (a - b).abs() < 1e-4), "{got:?} {want:?}");
}

/// Runs two steps and then five, and checks what each GPU does in one of the last three.
fn assert_steady_steps_stay_on_the_gpus(ranks: &[&str], partition: &str) {
    let [(_, short), (output, long)] =
        [2, 5].map(|steps| train("", ranks, &format!("--steps {steps} --partition {partition}")));
    assert_follows_the_cpu(&output, 5);
    let in_a_step = |name| column(&long, name).into_iter().zip(column(&short, name)).map(|(a, b)| (a - b) as f64 / 3.0);
    let counts = ["host_waits", "bytes_to_host", "collectives"].map(|name| in_a_step(name).collect::<Vec<_>>());
    let [waits, bytes_to_host, collectives] = &counts;
    let is_within = waits.iter().all(|&waits| waits <= 2.0) && bytes_to_host.iter().all(|&bytes| bytes < 200.0);
    assert!(is_within && collectives.iter().all(|&count| count >= 2.0), "{partition}: {counts:?}");
}

#[test]
fn partitioned_steps_wait_for_each_gpu_at_most_twice() {
    for partition in ["state", "all"] {
        assert_steady_steps_stay_on_the_gpus(&["cuda:2,cuda:0,cuda:1,cuda:3"], partition);
    }
}

#[test]
fn partitioning_works_with_uneven_pieces_and_without_nccl_or_direct_copies() {
    for options in ["", "--without nccl", "--inject zeros", "--inject no-peer-access"] {
        assert_follows_the_cpu(&train(options, &["cuda:0,cuda:1,cuda:2"], "--steps 3 --partition all").0, 3);
    }
}

#[test]
fn an_elastic_partitioned_run_goes_on_from_its_checkpoint_unasked() {
    for (fault, note) in [("death:1:20", "going on from the checkpoint"), ("nccl-error:1:20", "do without NCCL")] {
        let folder = tempfile::tempdir().unwrap();
        let flags = format!(
            "--steps 8 --partition all --elastic --checkpoint-every 2 --checkpoint {}",
            folder.path().display()
        );
        let (output, _) = train(&format!("--inject {fault}"), &["cuda:0,cuda:1,cuda:2"], &flags);
        assert_follows_the_cpu(&output, 8);
        assert!(stderr(&output).contains(note), "{}", stderr(&output));
    }
}

#[cfg(feature = "mpi")]
#[test]
fn ranks_with_two_gpus_each_wait_for_each_at_most_twice() {
    for partition in ["none", "state", "all"] {
        assert_steady_steps_stay_on_the_gpus(&["cuda:0,cuda:1", "cuda:2,cuda:3"], partition);
    }
}

#[cfg(feature = "mpi")]
#[test]
fn ranks_with_unequal_devices_or_no_nccl_follow_the_cpu() {
    let machines = [("", "cuda:2"), ("", "cpu:0"), ("--without nccl", "cuda:2"), ("--inject nccl-refuses", "cuda:2")];
    for ((options, second), partition) in machines.into_iter().flat_map(|machine| [(machine, "none"), (machine, "all")])
    {
        let (output, _) = train(options, &["cuda:0,cuda:1", second], &format!("--steps 3 --partition {partition}"));
        assert_follows_the_cpu(&output, 3);
    }
    let (output, _) = train("--without nccl", &["cuda:0", "cuda:1"], "--steps 1 --partition all --nccl");
    assert!(!output.status.success() && stderr(&output).contains("there is no NCCL"), "{}", stderr(&output));
}

#[cfg(feature = "mpi")]
#[test]
fn ranks_with_elastic_training_outlast_a_gpu_and_nccl() {
    for partition in ["none", "all"] {
        for fault in ["death:3:9", "nccl-error:1:9"] {
            let folder = tempfile::tempdir().unwrap();
            let flags = format!("--steps 8 --partition {partition} --elastic --checkpoint {}", folder.path().display());
            let (output, _) = train(&format!("--inject {fault}"), &["cuda:0,cuda:1", "cuda:2,cuda:3"], &flags);
            assert_follows_the_cpu(&output, 8);
            assert!(["lost", "NCCL"].iter().any(|word| stderr(&output).contains(word)), "{}", stderr(&output));
        }
    }
}

#[test]
fn a_gpu_that_dies_at_any_point_around_a_validation_takes_no_other_with_it() {
    for exchange in 10..20 {
        let folder = tempfile::tempdir().unwrap();
        let mut command = emulator(&format!("--gpus 2 --inject death:1:{exchange}"));
        command.args([
            CONSORT,
            "train",
            "--json",
            "--devices",
            "cuda:0,cuda:1",
            "--steps",
            "4",
            "--batch-size",
            "1437",
        ]);
        let output = command.args(["--validate", "--partition", "all", "--elastic", "--checkpoint"]).arg(folder.path());
        let output = output.output().unwrap();
        assert!(losses(&output).len() == 4 && stderr(&output).contains("going on from"), "{}", stderr(&output));
    }
}

#[test]
fn a_faulting_kernel_loses_only_its_own_gpu() {
    for kernel in (200..240).step_by(4) {
        let folder = tempfile::tempdir().unwrap();
        let flags = format!("--steps 8 --partition all --elastic --checkpoint {}", folder.path().display());
        let (output, _) = train(&format!("--inject fault:1:{kernel}"), &["cuda:0,cuda:1,cuda:2"], &flags);
        assert!(stdout(&output).contains(r#""devices":["cuda:0","cuda:2"]"#), "{}", stderr(&output));
    }
}
