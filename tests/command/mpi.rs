//! `consort train` under `mpirun`.

use std::process::{Command, Output};

use tempfile::TempDir;

use crate::{command, train};

/// A rank for each list of flags.
fn mpirun(folder: &TempDir, ranks: &[&str]) -> Output {
    let mut launcher = Command::new("mpirun");
    launcher.args(["--allow-run-as-root", "--oversubscribe", "--timeout", "120"]).current_dir(folder);
    for (rank, flags) in ranks.iter().enumerate() {
        launcher.args((rank > 0).then_some(":")).args(["-n", "1"]).arg(command().get_program());
        launcher.args(["train", "--json"]).args(flags.split(' '));
    }
    launcher.output().unwrap()
}

#[test]
fn three_ranks_follow_one_device_and_resume_as_two() {
    let folder = tempfile::tempdir().unwrap();
    let losses = |ranks: usize, steps: usize, run: &str| -> Vec<f64> {
        let flags = format!("--model cnn --steps {steps} --checkpoint {run} --save weights");
        let output = mpirun(&folder, &[&*flags].repeat(ranks));
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let text = String::from_utf8(output.stdout).unwrap();
        let mut lines: Vec<serde_json::Value> = text.lines().map(|line| line.parse().unwrap()).collect();
        assert_eq!(lines.pop().unwrap()["ranks"], ranks);
        lines.iter().map(|line| line["loss"].as_f64().unwrap()).collect()
    };
    let assert_close = |got: Vec<f64>, want: Vec<f64>, steps: usize| {
        let close = got.iter().zip(&want).all(|(a, b)| (a - b).abs() < 1e-4);
        assert!(got.len() == steps && want.len() == steps && close, "{got:?} against {want:?}");
    };
    assert_close(losses(3, 10, "run"), train(&folder, "--model cnn --steps 10 --devices cpu").0, 10);
    assert!(folder.path().join("weights").exists());
    let [saved, copy] = ["run", "copy"].map(|run| folder.path().join(run).join("checkpoint.safetensors"));
    std::fs::create_dir(folder.path().join("copy")).and_then(|()| std::fs::copy(saved, copy)).unwrap();
    assert_close(losses(2, 14, "run"), losses(1, 14, "copy"), 4);
}

#[test]
fn the_traces_of_all_ranks_end_up_in_one_file() {
    let folder = tempfile::tempdir().unwrap();
    assert!(mpirun(&folder, &["--steps 5 --devices cpu --trace all.json"; 3]).status.success());
    let summary: serde_json::Value =
        serde_json::from_slice(&crate::consort(folder.path(), "profile all.json --json").stdout).unwrap();
    let devices = summary["devices"].as_array().unwrap().iter().map(|device| &device["device"]);
    assert!(
        devices.eq(["rank 0 cpu:0", "rank 1 cpu:0", "rank 2 cpu:0"])
            && std::fs::read_dir(&folder).unwrap().count() == 1
    );
}

#[test]
fn ranks_that_disagree_stop_with_a_message() {
    let folder = tempfile::tempdir().unwrap();
    for (other, cause) in [
        ("--model cnn", "rank 0 has --model mlp, and rank 1 has --model cnn"),
        ("--lr 0.5", "rate: 0.5"),
        ("--seed 1", "rank 1 has --seed 1"),
        ("--data nowhere", "nowhere"),
    ] {
        let output = mpirun(&folder, &["--steps 5", &format!("--steps 5 {other}")]);
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && output.stdout.is_empty() && message.contains(cause), "{message}");
    }
}

#[test]
fn a_rank_that_is_bound_to_one_of_several_cores_says_so() {
    assert!(std::thread::available_parallelism().unwrap().get() > 1, "this test needs two cores");
    for (binding, is_warned) in [("core", true), ("none", false)] {
        let mut launcher = Command::new("mpirun");
        launcher.args(["--allow-run-as-root", "-n", "1", "--bind-to", binding]).arg(command().get_program());
        let output = launcher.args(["train", "--steps", "1"]).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && message.contains("--bind-to none") == is_warned, "{message}");
    }
}

#[test]
fn an_error_in_writing_the_output_ends_a_partitioned_run_with_its_own_message() {
    let script =
        format!("exec {:?} train --json --steps 30 --partition all --devices cpu >/dev/full", command().get_program());
    let arguments = ["--allow-run-as-root", "--oversubscribe", "--timeout", "120", "-n", "2", "sh", "-c", &script];
    let message = String::from_utf8(Command::new("mpirun").args(arguments).output().unwrap().stderr).unwrap();
    assert!(message.contains("No space left") && !message.contains("out of step"), "{message}");
}
