//! Actors, devices, errors, training and files, through the public API.

mod actors;
mod agreement;
mod allocator;
mod asynchrony;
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
mod files;
mod findings;
mod harness;
mod interruption;
mod jobs;
mod layers;
mod libraries;
#[path = "../support/devices.rs"]
mod listed;
mod loader;
#[cfg(feature = "mpi")]
mod mpi;
mod priorities;
mod profiling;
mod random;
mod scheduler;
mod supervision;
mod training;
mod weights;
#[cfg(feature = "wgpu")]
mod wgpu;
