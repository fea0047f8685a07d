//! The emulator itself: it must catch each mistake in `tests/emulator/mistakes.cpp`, and keep its contract.

use std::os::unix::process::ExitStatusExt;
use std::process::Output;

use serde_json::{Value, json};

use crate::emulation::*;
use crate::harness::assert_mentions;

/// Some mistakes show only in the late order.
fn make(mistake: &str, options: &str) -> Output {
    let mut command = emulator(&format!("--gpus 2 --order late --patience 1 {options}"));
    command.args(["sh", "-c", r#"exec "$EMULATED_CUDA_HOME/mistakes" "$0""#, mistake]).output().unwrap()
}

#[test]
fn a_right_program_passes_in_every_order_and_is_counted() {
    let stats = tempfile::NamedTempFile::new().unwrap();
    for order in ["late", "eager", "1", "2", "3"] {
        let output = make("none", &format!("--order {order} --stats {}", stats.path().display()));
        assert_eq!(stdout(&output), "the sum is right\n");
        let gpu = |waits: u64, bytes_to_host: u64| {
            json!({
                "launches": 1, "library_calls": 0, "collectives": 1, "host_waits": waits,
                "bytes_to_host": bytes_to_host, "bytes_from_host": 256, "bytes_to_peers": 256,
            })
        };
        let written: Value = std::fs::read_to_string(&stats).unwrap().parse().unwrap();
        assert_eq!(written, json!({"gpus": [gpu(2, 256), gpu(1, 0)]}));
    }
}

#[test]
fn each_mistake_is_caught() {
    for (mistake, complaint) in [
        ("no-event-wait", "the sum is wrong"),
        ("no-host-wait", "the sum is wrong"),
        ("no-barrier", "the sum is wrong"),
        ("never-written", "the sum is wrong"),
        ("staging-reused", "the sum is wrong"),
        ("split-barrier", "at different barriers"),
        ("overrun", "goes outside its memory"),
        ("use-after-free", "memory that has been freed"),
        ("free-on-other-stream", "memory that has been freed"),
        ("foreign-pointer", "GPU 0 is given a pointer from GPU 1"),
        ("private-pool", "has not been shared"),
        ("no-context", "no current context"),
        ("wrong-context", "not loaded in the current context"),
        ("tall-grid", "past the limit on a grid's sizes"),
        ("much-shared", "past the limit on shared memory"),
        ("not-cuda", "nvrtcCompileProgram"),
        ("absent-rank", "rank 1 has not queued it"),
        ("crossed-order", "rank 1 has it behind other work"),
        ("blocking-call", "a deadlock is possible"),
    ] {
        let output = make(mistake, "");
        assert!(!output.status.success() && stderr(&output).contains(complaint), "{mistake}: {output:?}");
    }
    assert_eq!(make("host-access", "").status.signal(), Some(libc::SIGSEGV));
}

#[test]
fn the_commands_output_and_status_are_passed_on_and_a_bad_option_is_named() {
    let output = emulator("").args(["sh", "-c", "echo \"$0\"; exit 3", "two words"]).output().unwrap();
    assert_eq!((output.status.code(), &*output.stdout), (Some(3), &b"two words\n"[..]));
    for (options, cause) in [("--gpus many true", "--gpus"), ("--inject ants true", "ants"), ("--gpus 2", "command")] {
        let output = emulator(options).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert_mentions(stderr(&output), &[cause]);
    }
}
