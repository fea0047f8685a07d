//! Tensor operations, autograd and layers, through the public API.
//!
//! They run on the first device in `CONSORT_TEST_DEVICES`, which is `cpu` by default.
//! Any `cpu:N` is a device of its own. A test that injects a fault, seeds or measures memory takes an N that no other
//! test uses.

mod along;
mod arguments;
mod arithmetic;
mod autograd;
mod batching;
mod check_modes;
mod choices;
mod custom;
mod differences;
mod display;
mod edge_cases;
mod fusion;
mod halves;
mod host_memory;
mod initializers;
mod kv_cache;
mod layers;
mod layouts;
#[path = "../support/devices.rs"]
mod listed;
mod look_ahead;
mod modules;
mod paged_cache;
mod products;
#[path = "../support/program.rs"]
mod program;
mod promotion;
mod quantization;
mod random;
mod recurrent;
mod research;
mod second_derivatives;
mod values;
