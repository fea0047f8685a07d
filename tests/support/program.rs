//! How a test starts its own program again.

use std::ffi::OsString;
use std::process::Command;

/// This program, behind the words of `launcher`. A program that was built for another processor cannot start by itself,
/// so `CONSORT_TEST_RUNNER` may name the emulator that cargo runs it with.
pub(crate) fn this_program(launcher: &[&str]) -> Command {
    let runner = std::env::var_os("CONSORT_TEST_RUNNER").filter(|runner| !runner.is_empty());
    let program = std::env::current_exe().unwrap().into_os_string();
    let mut words = launcher.iter().map(OsString::from).chain(runner).chain([program]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}
