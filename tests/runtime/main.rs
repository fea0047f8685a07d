//! Actors, devices, errors, training and files, through the public API.

mod actors;
mod allocator;
mod devices;
mod errors;
mod events;
mod files;
mod harness;
mod random;
mod training;
