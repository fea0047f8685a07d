//! Running a test or a command on the emulator, and reading what the emulator has recorded.

use std::process::{Command, Output};

use consort::Device;
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::harness::{rerun_under, role};

pub(crate) const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/emulate-cuda");
pub(crate) const CONSORT: &str = env!("CARGO_BIN_EXE_consort");
/// Three GPUs, with NCCL and without it.
pub(crate) const BOTH_WAYS: [&str; 2] = ["--gpus 3", "--gpus 3 --without nccl"];

pub(crate) fn gpus<const N: usize>() -> [Device; N] {
    std::array::from_fn(|index| Device::Cuda(index as u32))
}

fn order() -> String {
    std::env::var("CONSORT_TEST_ORDER").unwrap_or("late".into())
}

/// The script with these options, to which a command is yet to be added. Any broken rule ends that command.
pub(crate) fn emulator(options: &str) -> Command {
    let mut command = Command::new(SCRIPT);
    command.args(["--strict", "--order", &order()]).args(options.split_whitespace()).env_remove("RUST_LOG");
    command
}

pub(crate) fn stdout(output: &Output) -> String {
    assert!(output.status.success(), "{}\n{}", output.status, stderr(output));
    String::from_utf8_lossy(&output.stdout).into()
}

pub(crate) fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

/// Runs the current test in a process of its own for each set of options, and gives `test` that set there.
pub(crate) fn on_each(machines: &[&str], test: impl FnOnce(&str)) {
    if let Some(options) = role() {
        return test(&options);
    }
    for options in machines {
        let [log, stats] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let [log, stats] = [&log, &stats].map(|file| file.path().to_str().unwrap());
        let order = order();
        let mut launcher = vec![SCRIPT, "--strict", "--order", &order, "--log", log, "--stats", stats];
        launcher.extend(options.split_whitespace());
        let (status, output) = rerun_under(&launcher, options, &[]);
        assert!(status.success(), "with {options}: {status}\n{output}");
    }
}

/// One line of the emulator's log.
#[derive(Debug)]
pub(crate) struct Call {
    pub gpu: usize,
    pub name: String,
    pub detail: String,
}

pub(crate) fn parse_log(text: &str) -> Vec<Call> {
    let parse = |line: &str| {
        let mut words = line.splitn(3, ' ');
        let gpu = words.next().unwrap().parse().unwrap();
        Call { gpu, name: words.next().unwrap().into(), detail: words.next().unwrap_or_default().into() }
    };
    text.lines().map(parse).collect()
}

/// This process's calls so far.
pub(crate) fn calls() -> Vec<Call> {
    let text = std::fs::read_to_string(std::env::var("EMULATED_CUDA_LOG").unwrap()).unwrap();
    parse_log(&text[..text.rfind('\n').unwrap_or(0)])
}

pub(crate) fn count(name: &str) -> usize {
    calls().iter().filter(|call| call.name == name).count()
}

/// What a GPU holds now, and the most that it has, by the calls that take and give back: in bytes if they name any.
pub(crate) fn held(gpu: usize, take: &str, give: &str) -> (i64, i64) {
    let mut now = 0;
    let mut most = 0;
    for call in calls().iter().filter(|call| call.gpu == gpu) {
        let sign = i64::from(call.name == take) - i64::from(call.name == give);
        now += sign * call.detail.parse().unwrap_or(1);
        most = most.max(now);
    }
    (now, most)
}

/// One of the stats for each GPU.
pub(crate) fn column(stats: &str, name: &str) -> Vec<u64> {
    let stats: Value = stats.parse().unwrap();
    stats["gpus"].as_array().unwrap().iter().map(|gpu| gpu[name].as_u64().unwrap()).collect()
}

/// The same, for this process so far. The emulator writes the file at each wait.
pub(crate) fn totals(name: &str) -> Vec<u64> {
    consort::sync_all().unwrap();
    column(&std::fs::read_to_string(std::env::var("EMULATED_CUDA_STATS").unwrap()).unwrap(), name)
}
