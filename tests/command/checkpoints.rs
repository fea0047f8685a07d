//! `consort train --checkpoint`, through signals, kills and a full disk.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::time::Duration;

use tempfile::TempDir;

use crate::{assert_refused, command, train};

/// Starts a run, and returns once it has printed this many steps.
fn start(folder: &TempDir, arguments: &str, steps: usize) -> Child {
    let mut run = command();
    run.args(["train", "--json"]).args(arguments.split(' ')).current_dir(folder).stderr(Stdio::null());
    let mut child = run.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    lines.by_ref().take(steps).for_each(drop);
    std::thread::spawn(|| lines.for_each(drop));
    child
}

#[cfg(unix)]
fn send(signal: &str, child: &Child) {
    let mut kill = std::process::Command::new("sh");
    assert!(kill.args(["-c", &format!("kill {signal} {}", child.id())]).status().unwrap().success());
}

fn resume(folder: &TempDir, arguments: &str) -> Vec<serde_json::Value> {
    let output = crate::consort(folder.path(), &format!("train --json {arguments}"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn a_run_that_is_killed_again_and_again_ends_bit_equal_to_one_that_is_not() {
    let folder = tempfile::tempdir().unwrap();
    train(&folder, "--steps 300 --save calm");
    // It saves at every step, so most kills come during a save.
    let troubled = "--steps 300 --save troubled --checkpoint run --checkpoint-every 1";
    for kill in 0..25 {
        let mut child = start(&folder, troubled, kill % 7);
        std::thread::sleep(Duration::from_micros(kill as u64 * 370));
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    let lines = resume(&folder, troubled);
    assert!(lines.len() < 290, "nothing had been saved");
    assert!(fs::read(folder.path().join("troubled")).unwrap() == fs::read(folder.path().join("calm")).unwrap());
    assert_eq!(fs::read_dir(folder.path().join("run")).unwrap().count(), 1);
    assert_eq!(resume(&folder, troubled).len(), 1);
}

#[cfg(unix)]
#[test]
fn ctrl_c_sigterm_and_sighup_save_before_the_exit() {
    for (signal, code) in [("-INT", 130), ("-TERM", 143), ("-HUP", 129)] {
        let folder = tempfile::tempdir().unwrap();
        let mut child = start(&folder, "--steps 100000000 --checkpoint run --checkpoint-every 100000000", 3);
        send(signal, &child);
        assert_eq!(child.wait().unwrap().code(), Some(code));
        let saved = resume(&folder, "--steps 0 --checkpoint run")[0]["steps"].as_u64().unwrap();
        let next = resume(&folder, &format!("--steps {} --checkpoint run --devices cpu", saved + 1));
        let want = train(&folder, &format!("--steps {}", saved + 1)).0[saved as usize];
        assert!(saved >= 3 && next[0]["step"] == saved + 1 && (next[0]["loss"].as_f64().unwrap() - want).abs() < 1e-5);
    }
}

#[cfg(unix)]
#[test]
fn a_run_under_nohup_goes_on_after_sighup() {
    let folder = tempfile::tempdir().unwrap();
    let mut shell = std::process::Command::new("sh");
    // So many lines overfill the pipe, so the run cannot end before the signal has come.
    shell.args([
        "-c",
        r#"trap '' HUP; exec "$0" train --json --steps 2000 --batch-size 1 --devices cpu --checkpoint run"#,
    ]);
    let mut child = shell.arg(command().get_program()).current_dir(&folder).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    lines.next();
    send("-HUP", &child);
    assert!(lines.count() == 2000 && child.wait().unwrap().success());
}

#[cfg(unix)]
#[test]
fn ctrl_c_writes_the_trace_so_far() {
    let folder = tempfile::tempdir().unwrap();
    let mut child = start(&folder, "--steps 100000000 --trace run.json", 3);
    send("-INT", &child);
    assert_eq!(child.wait().unwrap().code(), Some(130));
    let summary = crate::consort(folder.path(), "profile run.json");
    assert!(summary.status.success() && String::from_utf8(summary.stdout).unwrap().contains("linear"));
}

#[test]
fn an_output_never_replaces_another_file_of_the_run() {
    let folder = crate::plain_data();
    train(&folder, "--steps 1 --checkpoint run --save kept");
    #[cfg(unix)]
    std::os::unix::fs::symlink("new", folder.path().join("link")).unwrap();
    let files = ["kept", "run/checkpoint.safetensors", "train-labels-idx1-ubyte"];
    let contents = || files.map(|file| fs::read(folder.path().join(file)).unwrap());
    let before = contents();
    for (arguments, flags) in [
        ("--save kept --trace kept", ["--save", "--trace"]),
        ("--save new --trace ./run/../new", ["--save", "--trace"]),
        #[cfg(unix)]
        ("--save link --trace new", ["--save", "--trace"]),
        ("--init kept --trace kept", ["--init", "--trace"]),
        ("--checkpoint run --save run/checkpoint.safetensors", ["--checkpoint", "--save"]),
        ("--checkpoint run --trace run/checkpoint.safetensors", ["--checkpoint", "--trace"]),
        ("--checkpoint new --save new", ["--checkpoint", "--save"]),
        ("--data . --save train-labels-idx1-ubyte", ["--data", "--save"]),
    ] {
        assert_refused(&folder, &format!("--steps 2 {arguments}"), &flags);
        assert!(contents() == before && !folder.path().join("new").exists(), "{arguments}");
    }
    train(&folder, "--steps 1 --init kept --save kept --trace run/trace.json");
}

#[test]
fn a_reader_that_goes_away_does_not_cost_the_save() {
    let (folder, mut run) = (tempfile::tempdir().unwrap(), command());
    run.args("train --json --steps 100000000 --checkpoint run --checkpoint-every 100000000".split(' '));
    let mut child = run.current_dir(&folder).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).lines().take(3).for_each(drop);
    child.wait().unwrap();
    assert!(resume(&folder, "--steps 0 --checkpoint run")[0]["steps"].as_u64().unwrap() >= 3);
}

/// A limit on the size of files stands in for the disk.
#[cfg(unix)]
#[test]
fn a_full_disk_leaves_the_last_checkpoint_whole() {
    let folder = tempfile::tempdir().unwrap();
    train(&folder, "--steps 2 --checkpoint run");
    let (path, mut shell) = (folder.path().join("run/checkpoint.safetensors"), std::process::Command::new("sh"));
    let before = fs::read(&path).unwrap();
    let script = r#"trap '' XFSZ; ulimit -f 100; exec "$0" train --steps 6 --checkpoint run --checkpoint-every 1"#;
    let output = shell.args(["-c", script]).arg(command().get_program()).current_dir(&folder).output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && message.contains("cannot write it"), "{message}");
    assert!(fs::read(&path).unwrap() == before && fs::read_dir(folder.path().join("run")).unwrap().count() == 1);
}

#[test]
fn a_checkpoint_of_another_run_is_refused_and_left_untouched() {
    let folder = crate::plain_data();
    train(&folder, "--steps 2 --checkpoint run");
    let read = || fs::read(folder.path().join("run/checkpoint.safetensors")).unwrap();
    let before = read();
    assert_refused(
        &folder,
        "--checkpoint run --model cnn",
        &["run/checkpoint.safetensors", "another model", "conv1.weight"],
    );
    assert_refused(&folder, "--checkpoint run --seed 1", &["run is of another run", "seed 0"]);
    assert_refused(&folder, "--checkpoint run --data .", &["run is of another run", "1437 examples"]);
    assert_refused(&folder, "--checkpoint run --lr 3e38 --steps 3", &["not finite"]);
    assert!(read() == before);
}

#[cfg(not(feature = "mpi"))]
#[test]
fn a_build_without_mpi_refuses_to_be_one_of_several_ranks() {
    let output = command().arg("train").env("OMPI_COMM_WORLD_SIZE", "2").output().unwrap();
    assert!(!output.status.success() && String::from_utf8(output.stderr).unwrap().contains("`mpi`"));
}

#[test]
fn one_of_several_tasks_never_trains_alone_in_silence() {
    let run = |variables: &[(&str, &str)]| {
        let output = command().args(["train", "--steps", "1"]).envs(variables.iter().copied()).output().unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    };
    let refused: [&[(&str, &str)]; 5] = [
        &[("SLURM_STEP_NUM_TASKS", "4")],
        &[("PMIX_RANK", "0")],
        &[("PMI_RANK", "1")],
        &[("PMI_SIZE", "many")],
        &[("WORLD_SIZE", "2"), ("RANK", "0"), ("SLURM_STEP_NUM_TASKS", "1")],
    ];
    for variables in refused {
        let (succeeded, message) = run(variables);
        assert!(!succeeded && message.contains(variables[0].0) && message.contains("mpirun"), "{message}");
    }
    assert!(
        run(&[("SLURM_STEP_NUM_TASKS", "1"), ("PMIX_RANK", "0")]).0 && run(&[("WORLD_SIZE", "1"), ("RANK", "0")]).0
    );
}

/// A run in three legs: the step that each ends at, its devices, and its partition.
const LEGS: [(usize, &str, &str); 3] =
    [(5, "cpu:0,cpu:1,cpu:2", "all"), (9, "cpu:0,cpu:1", "none"), (14, "cpu:0,cpu:1", "state")];

#[test]
fn a_partitioned_run_that_resumes_on_other_devices_follows_one_device() {
    let folder = tempfile::tempdir().unwrap();
    let (want, _) = train(&folder, "--steps 14 --devices cpu");
    let lines = LEGS.iter().flat_map(|(steps, devices, partition)| {
        resume(&folder, &format!("--checkpoint run --steps {steps} --devices {devices} --partition {partition}"))
    });
    let got: Vec<_> = lines.filter_map(|line| line["loss"].as_f64()).collect();
    assert!(got.len() == 14 && got.iter().zip(&want).all(|(a, b)| (a - b).abs() < 1e-4), "{got:?} {want:?}");
}

/// The reference has the same devices, and so the same order of sums. With another order, rounding can take a ReLU's
/// input across zero, and the losses then drift apart.
#[test]
fn a_partitioned_run_resumes_on_other_devices_bit_equal_to_a_replicated_one() {
    let folder = tempfile::tempdir().unwrap();
    let mut done = 0;
    for (steps, devices, partition) in LEGS {
        let run = |name: &str, partition: &str| {
            let files = format!("--checkpoint {name} --save {name}.safetensors");
            let flags = format!("--model cnn --validate --steps {steps} --devices {devices} --partition {partition}");
            let lines = resume(&folder, &format!("{files} {flags}"));
            let losses: Vec<_> = lines.iter().filter_map(|line| line["loss"].as_f64()).collect();
            let weights = fs::read(folder.path().join(format!("{name}.safetensors"))).unwrap();
            (losses, lines.last().unwrap()["accuracy"].as_f64().unwrap(), weights)
        };
        let (got, want) = (run("partitioned", partition), run("replicated", "none"));
        assert_eq!(done + got.0.len(), steps, "it did not resume: {:?}", got.0);
        done = steps;
        assert_eq!((got.0, got.1), (want.0, want.1));
        assert!(got.2 == want.2, "the weights differ after step {steps}");
    }
    let refusal = crate::consort(folder.path(), "train --partition all --elastic").stderr;
    assert!(String::from_utf8(refusal).unwrap().contains("--elastic needs --checkpoint"));
}
