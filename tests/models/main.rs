//! `consort::models`, `consort finetune` and `consort generate`, on tiny models of every family.
//!
//! The models, and what transformers gives for them, come from `scripts/make_models.py`.

mod chat;
mod data;
mod fixtures;
mod generation;
#[path = "../support/devices.rs"]
mod listed;
mod loading;
mod reference;
mod runs;
