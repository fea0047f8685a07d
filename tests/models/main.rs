//! `consort::models` and `consort::onnx`, and the commands on top of them, on tiny models of every family.
//!
//! The models, and what transformers gives for them, come from `scripts/make_models.py`.

mod chat;
mod data;
mod fixtures;
mod flight_recorder;
mod generation;
mod generator;
mod http;
#[path = "../support/devices.rs"]
mod listed;
mod loading;
mod onnx;
mod reference;
mod runs;
mod serve;
