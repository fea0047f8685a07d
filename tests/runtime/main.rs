//! Actors, devices, errors, training and files, through the public API.

mod actors;
mod agreement;
mod allocator;
mod asynchrony;
mod bundles;
mod chains;
mod checkpoints;
mod collectives;
mod deferred;
mod devices;
mod elastic;
mod engines;
mod equivalence;
mod errors;
mod events;
mod failed_steps;
mod files;
mod findings;
mod flight_recorder;
mod harness;
mod interruption;
mod jobs;
mod label_counts;
mod layers;
mod libraries;
#[path = "../support/devices.rs"]
mod listed;
mod loader;
mod loss_scaling;
mod memory;
mod messages;
#[cfg(feature = "mpi")]
mod mpi;
mod open_trainer;
mod optimizers;
mod partitioned;
mod partitioned_checkpoints;
mod priorities;
mod process;
mod profiling;
#[path = "../support/program.rs"]
mod program;
mod questions;
mod random;
mod replicas;
mod scheduler;
mod sessions;
mod sharing;
mod steps;
mod streams;
mod supervision;
mod totals;
mod training;
mod unlisted;
mod weights;
#[cfg(feature = "wgpu")]
mod wgpu;
