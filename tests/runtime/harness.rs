//! Keeping tests apart, and keeping them from hanging.

use std::pin::Pin;
use std::process::{ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::task::{Context, Waker};
use std::thread;
use std::time::{Duration, Instant};

use consort::faults::{Fault, Injected};
use consort::{Device, Tensor};

use crate::program::this_program;

const WATCHDOG: Duration = Duration::from_secs(120);
const ROLE: &str = "CONSORT_TEST_ROLE";

/// Devices that no other test uses.
pub(crate) fn fresh<const N: usize>() -> [Device; N] {
    static NEXT: AtomicU32 = AtomicU32::new(100);
    std::array::from_fn(|_| Device::Cpu(NEXT.fetch_add(1, Ordering::Relaxed)))
}

/// The devices in `CONSORT_TEST_DEVICES`; by default, one for each engine in the build that needs no GPU.
pub(crate) fn engines() -> Vec<Device> {
    let built = [(true, "cpu"), (cfg!(feature = "wgpu"), "wgpu"), (cfg!(feature = "tch"), "tch-cpu")];
    let default: Vec<&str> = built.into_iter().filter_map(|(present, name)| present.then_some(name)).collect();
    crate::listed::listed(&default.join(",")).into_iter().map(|(_, device)| device).collect()
}

pub(crate) fn vector(values: &[f32], device: Device) -> Tensor {
    Tensor::from_slice(values, [values.len()], device)
}

#[track_caller]
pub(crate) fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

#[track_caller]
pub(crate) fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}

/// Runs a test on a thread of its own, and fails if it hangs.
pub(crate) fn watched(test: impl FnOnce() + Send + 'static) {
    let (alive, ended) = channel::<()>();
    let thread = thread::spawn(move || (test(), drop(alive)));
    assert_ne!(ended.recv_timeout(WATCHDOG), Err(RecvTimeoutError::Timeout), "the test hung");
    if let Err(panic) = thread.join() {
        std::panic::resume_unwind(panic);
    }
}

pub(crate) fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < WATCHDOG, "the condition never came true");
        thread::sleep(Duration::from_millis(1));
    }
}

/// What this process was started to do, if it is a child of [`rerun`].
pub(crate) fn role() -> Option<String> {
    std::env::var(ROLE).ok()
}

/// Runs the current test again in a new process, in which [`role`] gives `role`. Returns its status and output.
pub(crate) fn rerun(role: &str, variables: &[(&str, &str)]) -> (ExitStatus, String) {
    rerun_under(&[], role, variables)
}

/// The same, through a launcher.
pub(crate) fn rerun_under(launcher: &[&str], role: &str, variables: &[(&str, &str)]) -> (ExitStatus, String) {
    let (name, log) = (thread::current().name().unwrap().to_owned(), tempfile::NamedTempFile::new().unwrap());
    let mut command = this_program(launcher);
    command
        .args([&name, "--exact", "--nocapture"])
        .env(ROLE, role)
        .env("RUST_BACKTRACE", "0")
        .envs(variables.iter().copied());
    let mut child = command
        .stdin(Stdio::null())
        .stdout(log.as_file().try_clone().unwrap())
        .stderr(log.as_file().try_clone().unwrap())
        .spawn()
        .unwrap();
    let start = Instant::now();
    while child.try_wait().unwrap().is_none() && start.elapsed() < WATCHDOG {
        thread::sleep(Duration::from_millis(1));
    }
    child.kill().unwrap();
    let (status, output) = (child.wait().unwrap(), std::fs::read_to_string(log.path()).unwrap());
    assert_mentions(&output, &["running 1 test"]);
    (status, output)
}

/// Runs a test that needs the whole process to itself.
pub(crate) fn alone(variables: &[(&str, &str)], test: impl FnOnce()) {
    if role().is_some() {
        return test();
    }
    let (status, output) = rerun("alone", variables);
    assert!(status.success(), "{output}");
}

/// Keeps an actor inside one operation until the result is dropped, so that what is queued meanwhile stays queued.
pub(crate) fn freeze(device: Device) -> Injected {
    let stall = Fault::stall().on("neg").times(1).inject(device);
    drop(-vector(&[0.0], device));
    wait_until(|| stall.strikes() == 1);
    stall
}

/// Counts the steps of an operation that a device runs.
pub(crate) fn count(operation: &str, device: Device) -> Injected {
    Fault::delay(Duration::ZERO).on(operation).inject(device)
}

/// Polls a future once, and keeps it, unfinished.
pub(crate) fn begun<F: Future>(future: F) -> Pin<Box<F>> {
    let mut future = Box::pin(future);
    assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    future
}
