//! Operators against PyTorch's results, on any engine and through the public API alone.
//!
//! The cases in `cases/`, which `scripts/make_cases.py` writes, always run. `CONSORT_CASES` is a path list of more
//! folders in that format, and `CONSORT_TEST_DEVICES` a comma-separated list of devices, `cpu` by default. A case is
//! skipped only if the device lacks one of its dtypes.

mod arguments;
mod array;
mod case;
mod determinism;
#[path = "../support/devices.rs"]
mod listed;
#[cfg(feature = "wgpu")]
mod metal;
mod operators;
mod placement;
#[path = "../support/program.rs"]
mod program;
mod runner;
mod workloads;

use consort::Device;
use consort::faults::Fault;

use placement::Placement;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

#[test]
fn operators_match_pytorch() {
    runner::run(&runner::devices(), Placement::Dense, runner::announce);
}

#[test]
fn operators_take_permuted_views() {
    runner::run(&runner::devices(), Placement::Permuted, |summary| println!("{summary}"));
}

#[test]
fn operators_take_offset_views() {
    runner::run(&runner::devices(), Placement::Offset, |summary| println!("{summary}"));
}

#[test]
fn operators_take_stepped_views() {
    runner::run(&runner::devices(), Placement::Stepped, |summary| println!("{summary}"));
}

#[test]
fn decompositions_match_pytorch() {
    // An index that nobody is likely to list in `CONSORT_TEST_DEVICES`.
    let device = Device::Cpu(97);
    let fault = Fault::no_fused_kernels().inject(device);
    for placement in [Placement::Dense, Placement::Stepped] {
        runner::run(&[("decomposed".into(), device)], placement, |summary| println!("{summary}"));
    }
    assert!(fault.strikes() > 0, "no operation was decomposed");
}
