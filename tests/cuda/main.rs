//! The CUDA engine on emulated GPUs: what only the emulator can count, or make go wrong.
//!
//! Each test starts its own `scripts/emulate-cuda`. `CONSORT_TEST_ORDER` is the streams' order, `late` by default.

#![cfg(target_os = "linux")]

mod budgets;
mod collectives;
mod emulation;
mod emulator;
mod faults;
mod generation;
#[allow(dead_code, reason = "the runtime's tests use the rest")]
#[path = "../runtime/harness.rs"]
mod harness;
mod installation;
mod libraries;
#[path = "../support/devices.rs"]
mod listed;
mod machine_code;
mod memory;
mod partitioned;
mod profiling;
#[path = "../support/program.rs"]
mod program;
mod training;
